//! A function's arguments, as far as the conversation has given them. A later value replaces an earlier one.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::{Value, json};

use super::candidates::{CUED, Candidate, Setting};
use crate::functions::field::{Field, Kind};
use crate::functions::manner;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, shares_stem, split_name};
use crate::functions::reading::{Said, Text, ordinal};
use crate::functions::record::{Record, Speaker, Turn};
use crate::text::merged;

const MAX_RESULT_OBJECTS: usize = 64;

#[derive(Default)]
pub struct Filling {
    /// By the field's place, each with the turn that gave it. A date and time is an object of the parts given so far.
    values: HashMap<usize, (Value, usize)>,
    /// The caller's words that gave a value, by turn.
    pub used: Vec<(usize, Range<usize>)>,
    /// The same field's other values in "Paris and Rome".
    pub others: Vec<(usize, Value)>,
}

impl Filling {
    /// For a request that was made in the turn `start`.
    pub fn new(record: &Record, profile: &Profile, start: usize) -> Self {
        let mut filling = Self::default();
        let is_done = |turn: &Turn| turn.call.as_ref().is_some_and(|call| call.name == profile.tool.name);
        let done = record.turns[..start].iter().rposition(is_done).unwrap_or(0);
        let is_another = has_phrase(&record.turns[start].text.words, "another, different, other, else");
        for (place, turn) in record.turns.iter().enumerate().skip(if is_another { start } else { 0 }) {
            match turn.speaker {
                Speaker::Caller => filling.take_turn(record, profile, place, |kind, score| match kind {
                    _ if place >= start => true,
                    Kind::Email | Kind::Phone => true,
                    Kind::Person | Kind::Code => score >= CUED,
                    Kind::Date | Kind::Time | Kind::DateTime | Kind::Place | Kind::Address | Kind::Choice => {
                        place > done
                    }
                    _ => place > done && score >= CUED,
                }),
                Speaker::Function if !is_done(turn) => filling.take_result(record, profile, place),
                Speaker::Instructions => filling.take_instructions(&turn.text, profile),
                _ => {}
            }
        }
        filling
    }

    /// From one turn alone.
    pub fn of_turn(record: &Record, profile: &Profile, turn: usize) -> Self {
        let mut filling = Self::default();
        filling.take_turn(record, profile, turn, |_, _| true);
        filling
    }

    pub fn value(&self, place: usize, field: &Field) -> Option<Value> {
        let (value, _) = self.values.get(&place)?;
        match field.kind {
            Kind::DateTime if value.is_object() => {
                field.write_date_time(value["date"].as_str()?.parse().ok()?, value["minutes"].as_u64()? as u32)
            }
            _ => Some(value.clone()),
        }
    }

    pub fn has(&self, place: usize) -> bool {
        self.values.contains_key(&place)
    }

    /// Whether this turn gave any of the values.
    pub fn has_from(&self, turn: usize) -> bool {
        self.values.values().any(|(_, own)| *own == turn)
    }

    pub fn set(&mut self, place: usize, value: Value, turn: usize) {
        let earlier = self
            .values
            .remove(&place)
            .map(|(earlier, _)| earlier)
            .filter(|earlier| earlier.is_object() && value.is_object());
        self.values.insert(place, (earlier.map_or(value.clone(), |earlier| merged(earlier, value)), turn));
    }

    /// Gives each field its best candidate, and each word to one field.
    fn take_turn(&mut self, record: &Record, profile: &Profile, turn: usize, counts: impl Fn(Kind, f32) -> bool) {
        let (fields, words) = (&profile.fields, &record.turns[turn].text.words);
        let asked = record.question_before(turn).and_then(|question| asked_field(question, profile));
        let setting = |place: usize| Setting { record, profile, turn, is_asked: asked == Some(place) };
        let mut offers: Vec<(usize, Candidate)> = Vec::new();
        for (place, field) in fields.iter().enumerate() {
            let mut candidates = setting(place).candidates(field);
            // With one field for them, the last of several values is a correction. With more, they come in order.
            if fields.iter().filter(|other| other.kind == field.kind).count() == 1 {
                candidates.iter_mut().enumerate().for_each(|(order, own)| {
                    own.score += order as f32 * if manner::corrects(words) { 2.0 } else { 0.01 }
                });
            }
            let is_plain = matches!(
                field.kind,
                Kind::Date | Kind::Time | Kind::DateTime | Kind::Email | Kind::Phone | Kind::Choice | Kind::Address
            );
            let is_open =
                if self.has(place) { manner::corrects(words) || manner::follows_up(words) } else { field.is_required };
            candidates.retain(|own| {
                counts(field.kind, own.score)
                    && (is_plain || is_open || own.score >= if field.kind == Kind::Number { CUED } else { 1.2 })
            });
            // An empty field comes before a full one, and the one last filled before the rest.
            let bonus = self.values.get(&place).map_or(0.5, |(_, given)| 0.001 * (*given as f32 + 0.1 * place as f32));
            offers.extend(candidates.into_iter().map(|own| {
                (place, Candidate { score: own.score + bonus + 0.2 * f32::from(field.is_required), ..own })
            }));
        }
        offers.sort_by(|(_, a), (_, b)| b.score.total_cmp(&a.score));
        let mut taken: Vec<(usize, Candidate)> = Vec::new();
        self.others.clear();
        for (place, offer) in offers {
            let overlaps = |(_, other): &(usize, Candidate)| {
                other.words.start < offer.words.end && offer.words.start < other.words.end
            };
            let is_same_part =
                |other: &Value| !other.is_object() || other.get("date").is_some() == offer.value.get("date").is_some();
            match taken.iter().find(|(own, other)| *own == place && is_same_part(&other.value)) {
                _ if taken.iter().any(overlaps) => {}
                None => taken.push((place, offer)),
                Some((_, first)) => {
                    let between =
                        &words[first.words.end.min(offer.words.end)..first.words.start.max(offer.words.start)];
                    let is_only = fields.iter().filter(|other| other.kind == fields[place].kind).count() == 1;
                    if is_only
                        && has_phrase(between, "and")
                        && !manner::corrects(words)
                        && first.value != offer.value
                        && !offer.value.is_object()
                    {
                        self.others.push((place, offer.value));
                    }
                }
            }
        }
        let is_free = |place: &usize| {
            matches!(fields[*place].kind, Kind::Text | Kind::Translated | Kind::Person | Kind::Place | Kind::Address)
        };
        if let Some(place) = asked
            .filter(is_free)
            .filter(|place| taken.is_empty() && counts(fields[*place].kind, CUED) && !manner::holds_back(words))
        {
            taken.extend(setting(place).answer(&fields[place]).map(|answer| (place, answer)));
        }
        for (place, Candidate { value, words, .. }) in taken {
            self.used.push((turn, words));
            self.set(place, value, turn);
        }
    }

    /// Takes identifiers from another function's result, and what that function was given.
    fn take_result(&mut self, record: &Record, profile: &Profile, turn: usize) {
        let Turn { call: Some(call), data, text, .. } = &record.turns[turn] else { return };
        let (arguments, mut objects) = (call.parsed_arguments(), Vec::new());
        collect_objects(data, &mut objects);
        for (place, field) in profile.fields.iter().enumerate().filter(|(_, field)| field.is_required) {
            // The address that is to be changed is not the one on file.
            let is_subject =
                !profile.only_reads && field.label.iter().any(|word| word.is("new") || profile.is_named_by(word));
            let is_about_caller =
                matches!(field.kind, Kind::Email | Kind::Phone | Kind::Person | Kind::Address | Kind::Place)
                    && !is_subject;
            let holds = |object: &Value| {
                let is_its_id = field.label.iter().any(|word| {
                    shares_stem(&split_name(&call.name), word) || shares_stem(&text.words, word) && !word.is("id")
                });
                object.get(field.name).or(object.get("id").filter(|_| field.kind == Kind::Code && is_its_id)).cloned()
            };
            let holders: Vec<&Value> = objects.iter().copied().filter(|object| holds(object).is_some()).collect();
            let in_prose = || {
                let is_named = |start: usize| {
                    text.words[start.saturating_sub(3)..start].iter().any(|word| shares_stem(&field.label, word))
                };
                text.mentions
                    .iter()
                    .filter(|own| data.is_null() && is_named(own.words.start))
                    .find_map(|own| field.write(&own.said))
            };
            let from_result = chosen(&holders, record, turn).and_then(holds).or_else(in_prose);
            let from_result = from_result.filter(|_| field.kind == Kind::Code || (is_about_caller && !self.has(place)));
            let inherited = arguments.get(field.name).filter(|_| {
                !self.has(place) && field.kind != Kind::Number && !field.label.iter().any(|word| word.is("new"))
            });
            let fits =
                |value: &Value| field.allows(value) && (field.kind != Kind::Choice || field.choices().contains(value));
            let forms = from_result
                .or(inherited.cloned())
                .into_iter()
                .flat_map(|value| [value.clone(), json!(value.to_string())]);
            forms.into_iter().find(fits).into_iter().for_each(|value| self.set(place, value, turn));
        }
    }

    /// From a sentence such as "The caller's account number is 4471."
    fn take_instructions(&mut self, text: &Text, profile: &Profile) {
        for (place, field) in profile.fields.iter().enumerate() {
            let is_callers = |start: usize| {
                let opens = text.words[..=start].iter().rposition(|word| word.opens_sentence).unwrap_or(0);
                let before = &text.words[opens.max(start.saturating_sub(8))..start];
                let is_owner =
                    |word: &Word| ["caller", "customer", "user", "their"].contains(&word.text.trim_end_matches("'s"));
                before.iter().any(is_owner)
                    && field.label.iter().all(|word| shares_stem(before, word) || word.is("number"))
            };
            let is_fact = matches!(field.kind, Kind::Code | Kind::Phone | Kind::Email | Kind::Person | Kind::Address);
            let given = text.mentions.iter().filter(|own| {
                is_fact && !shares_stem(&field.label, &text.words[own.words.start]) && is_callers(own.words.start)
            });
            given.filter_map(|own| field.write(&own.said)).take(1).for_each(|value| self.set(place, value, 0));
        }
    }
}

fn collect_objects<'a>(value: &'a Value, objects: &mut Vec<&'a Value>) {
    objects.extend(Some(value).filter(|value| value.is_object() && objects.len() < MAX_RESULT_OBJECTS));
    let inner =
        value.as_object().into_iter().flat_map(|fields| fields.values()).chain(value.as_array().into_iter().flatten());
    inner.for_each(|inner| collect_objects(inner, objects));
}

/// The one of a result's entries that the caller has since picked out, by its place or by something in it.
fn chosen<'a>(entries: &[&'a Value], record: &Record, turn: usize) -> Option<&'a Value> {
    if let [only] = entries {
        return Some(only);
    }
    let entry_texts: Vec<Text> = entries.iter().map(|entry| Text::read(&entry.to_string(), record.today)).collect();
    let mut later = record.turns[turn..].iter().rev().filter(|turn| turn.speaker == Speaker::Caller);
    later.find_map(|Turn { text, .. }| {
        let is_same = |a: &Said, b: &Said| match (a, b) {
            (Said::Time(said), Said::Time(own)) => !own.is_doubtful && said.may_be(own.minutes),
            _ => a == b,
        };
        let shared = |entry: &Text| {
            text.words.iter().filter(|word| word.is_content() && shares_stem(&entry.words, word)).count()
                + text
                    .mentions
                    .iter()
                    .filter(|said| entry.mentions.iter().any(|own| is_same(&said.said, &own.said)))
                    .count()
        };
        let counts: Vec<usize> = entry_texts.iter().map(shared).collect();
        let best = (0..counts.len()).find(|&at| counts.iter().filter(|count| **count >= counts[at]).count() == 1);
        let is_in_date =
            |at: usize| text.mentions.iter().any(|own| matches!(own.said, Said::Date(_)) && own.words.contains(&at));
        let counted = (0..text.words.len())
            .filter(|at| !is_in_date(*at))
            .find_map(|at| (ordinal(&text.words, at)?.0 as usize).checked_sub(1));
        let last = has_phrase(&text.words, "the last").then(|| entries.len().saturating_sub(1));
        entries.get(counted.or(last).or(best)?).copied()
    })
}

/// The field that a question asks for.
pub fn asked_field(question: &[Word], profile: &Profile) -> Option<usize> {
    // "To track the order, what is the postcode?" does not ask for the order.
    let question = &question
        [question.iter().position(|word| word.is("what what's which how when where who shall should")).unwrap_or(0)..];
    let score = |field: &Field| {
        let names = [&field.label[..], &split_name(&field.spoken_name())].concat();
        let usual = match field.kind {
            Kind::Date => "when, day",
            Kind::Time | Kind::DateTime => "when, time",
            Kind::Number => "how many, how much, how long",
            Kind::Place | Kind::Address => "where",
            Kind::Person => "who",
            _ => "",
        };
        let named = question
            .iter()
            .filter(|word| shares_stem(&names, word) && (word.is_content() || word.is("from to in out")));
        2 * named.count() + usize::from(has_phrase(question, usual))
    };
    let scores = profile.fields.iter().map(score).enumerate().rev();
    scores
        .filter(|(_, score)| *score > 0 && !has_phrase(question, "shall i, anything else"))
        .max_by_key(|(_, score)| *score)
        .map(|(place, _)| place)
}
