//! The values that one of the caller's turns offers a field, each with how well its surroundings suit that field.

use std::ops::Range;

use serde_json::{Value, json};

use crate::functions::field::{Field, Kind};
use crate::functions::manner;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, is_at, phrase_at, shares_stem, split_name};
use crate::functions::reading::{Mention, Said, Text};
use crate::functions::record::Record;

/// A score this high means that the caller said which field the value is for.
pub const CUED: f32 = 3.0;
const MONEY: &str = "amount price cost budget total payment fee tip dollars dollar bucks euros euro pounds usd cents";
const HEADS: &str = "people person persons guests party size adults passengers travelers travellers seats attendees us";
const SOURCES: &str = "from origin source start starting pickup departure depart begin in checkin old current min";
const TARGETS: &str = "to destination end ending dropoff drop arrival return out checkout new target until max";
const ANSWER_LEADS: &str = "it's for, it is for, it's about, it's, it is, that's, that would be, i'd like, i want, i need, \
    let's say, just say, say that, say, make it, just, because, for, in, at, to, from, the, a, an";

pub struct Candidate {
    pub value: Value,
    pub words: Range<usize>,
    pub score: f32,
}

pub struct Setting<'a> {
    pub record: &'a Record,
    pub profile: &'a Profile<'a>,
    pub turn: usize,
    /// The assistant has just asked for this field.
    pub is_asked: bool,
}

impl Setting<'_> {
    fn text(&self) -> &Text {
        &self.record.turns[self.turn].text
    }

    pub fn candidates(&self, field: &Field) -> Vec<Candidate> {
        let words = &self.text().words;
        let mut found: Vec<Candidate> = match field.kind {
            Kind::Choice => field.choices().iter().filter_map(|value| self.choice(field, value)).collect(),
            Kind::Flag => Vec::from_iter(self.flag(field)),
            Kind::Text => Vec::from_iter(self.labelled(field)),
            _ => self.text().mentions.iter().filter_map(|mention| self.mentioned(field, mention)).collect(),
        };
        found.retain(|own| field.kind == Kind::Flag || !is_rejected(words, &own.words));
        found.sort_by_key(|own| own.words.start);
        for own in &mut found {
            own.score += self.cue(field, &own.words) + 2.0 * f32::from(self.is_asked);
        }
        found.retain(|own| own.score > 0.0);
        found
    }

    /// The whole turn as the answer to a question, without the words that lead into it.
    pub fn answer(&self, field: &Field) -> Option<Candidate> {
        let words = &self.text().words;
        let mut start =
            words.iter().take_while(|word| word.is("yes yeah sure ok okay oh um uh well actually sorry no")).count();
        while let Some(next) = phrase_at(words, start, ANSWER_LEADS) {
            start = next;
        }
        let end = words.len() - words[start..].iter().rev().take_while(|word| word.is("please thanks thank")).count();
        let is_name = matches!(field.kind, Kind::Person | Kind::Place);
        let is_value = |word: &Word| word.is_content() && !self.profile.knows(word);
        let fits = if is_name {
            end - start <= 3 && words[start..end].iter().all(|word| is_value(word) && !word.is_digits())
        } else {
            true
        };
        let is_answer = !self.text().source.contains('?')
            && !manner::is_yes(&words[start..])
            && !has_phrase(
                words,
                "don't know, don't have, don't remember, can't remember, can't find, bye, goodbye, that's all",
            );
        let value = json!(self.text().quote(start..end));
        (is_answer && fits && words[start..end].iter().any(is_value) && field.allows(&value)).then_some(Candidate {
            value,
            words: start..end,
            score: CUED,
        })
    }

    fn mentioned(&self, field: &Field, Mention { said, words: at }: &Mention) -> Option<Candidate> {
        let Text { words, mentions, .. } = self.text();
        let within =
            |test: fn(&Said) -> bool| mentions.iter().any(|other| test(&other.said) && other.words.contains(&at.start));
        let is_money = words[at.start].gap.ends_with(['$', '€', '£'])
            || is_at(words, at.end, MONEY)
            || is_at(words, at.end - 1, "cents");
        let is_for = |list: &str| field.label.iter().chain(&field.about).any(|word| word.is(list));
        let before = &words[at.start.saturating_sub(4)..at.start];
        let (value, score) = match (field.kind, said) {
            (Kind::Date | Kind::DateTime, Said::Date(date)) => {
                let score = if has_phrase(before, "birth, born, birthday") == is_for("birth dob birthday") {
                    1.0
                } else {
                    -1.5
                };
                (if field.kind == Kind::Date { field.write(said)? } else { json!({"date": date.to_string()}) }, score)
            }
            (Kind::Time | Kind::DateTime, Said::Time(time)) => {
                let is_offered = self.record.offered(*time, self.turn).is_some()
                    && !within(|said| matches!(said, Said::Code(code) if code.len() > 5));
                let is_alone =
                    words.get(at.end).is_none_or(|next| !next.runs_on() || !next.is_content() || next.is("works"));
                let is_changed = is_alone
                    && has_phrase(before, "make it, make that, how about")
                    && self.profile.fields.iter().all(|own| own.kind != Kind::Number);
                let is_likely = !time.is_doubtful || is_offered || is_changed;
                let is_code =
                    at.len() < words.len().min(3) && within(|said| matches!(said, Said::Code(code) if code.len() > 4));
                let time = self.record.settle(*time, self.turn);
                let value = if field.kind == Kind::Time {
                    field.write(&Said::Time(time))?
                } else {
                    json!({"minutes": time.minutes})
                };
                (
                    value,
                    if is_likely {
                        2.0
                    } else if self.is_asked && is_alone && !is_code {
                        0.0
                    } else {
                        return None;
                    },
                )
            }
            (Kind::Number, Said::Seconds(_)) => (field.write(said)?, CUED + 1.0),
            (Kind::Number, Said::Number(_)) => {
                let is_other = within(
                    |said| matches!(said, Said::Code(code) if code.len() > 6 || code.contains(char::is_alphabetic)),
                );
                let is_pronoun = at.len() == 1
                    && words[at.start].is("one")
                    && is_at(words, at.start.wrapping_sub(1), "that this the which another");
                let is_counted = is_for(HEADS)
                    && (is_at(words, at.end, HEADS)
                        || phrase_at(words, at.end, "of us").is_some()
                        || has_phrase(before, "party of, table for"));
                let is_length = within(|said| matches!(said, Said::Seconds(_)));
                let score = match () {
                    _ if is_pronoun || (is_length && field.unit().is_some()) => return None,
                    _ if is_money => {
                        if is_for(MONEY) {
                            CUED + 1.0
                        } else {
                            -3.0
                        }
                    }
                    _ if is_counted => CUED,
                    _ if is_other || is_length => -2.5,
                    _ => 1.0,
                };
                (field.write(said)?, score)
            }
            (Kind::Phone, Said::Code(_)) => {
                (field.write(said)?, if has_phrase(before, "my number, call, reach, cell, phone") { CUED } else { 1.5 })
            }
            (Kind::Code, Said::Code(code)) => {
                let is_other =
                    is_money || within(|said| matches!(said, Said::Seconds(_))) || has_phrase(before, "phone, cell");
                let is_named = before
                    .iter()
                    .rev()
                    .take(2)
                    .any(|word| word.is("number id code reference ending") || self.profile.is_named_by(word));
                let score = if is_other {
                    -3.0
                } else if code.len() > 3 {
                    1.2
                } else {
                    -0.5
                } + f32::from(is_named && code.len() > 1);
                (field.write(said)?, score)
            }
            (Kind::Person | Kind::Place, Said::Name(name)) => return self.name(field, name, at),
            _ => (field.write(said)?, 2.0),
        };
        Some(Candidate { value, words: at.clone(), score })
    }

    fn name(&self, field: &Field, name: &str, at: &Range<usize>) -> Option<Candidate> {
        let words = &self.text().words;
        // A sentence's first word has a capital whatever it is: "Text Sam".
        let skipped = usize::from(
            words[at.start].opens_sentence
                && (self.profile.is_verb(&words[at.start]) || self.profile.knows(&words[at.start])),
        );
        let (at, name) = (at.start + skipped..at.end, if skipped == 1 { name.split_once(' ')?.1 } else { name });
        let last = words[..at.start].last().filter(|_| !words[at.start].opens_sentence);
        let follows = |phrases: &str| {
            (1..=3).any(|back| {
                at.start.checked_sub(back).is_some_and(|start| phrase_at(words, start, phrases) == Some(at.start))
            })
        };
        let is_introduced = follows("name is, name's, this is, i'm, i am, under, name of, name");
        let is_own = !field.label.iter().any(|word| word.is("recipient to contact doctor provider employee"));
        let is_alone = at.len() > 1 || words.get(at.end).is_none_or(|next| !next.runs_on());
        let score = match field.kind {
            _ if last.is_none() && !is_alone => return None,
            Kind::Person if is_introduced => {
                if is_own {
                    CUED + 1.0
                } else {
                    return None;
                }
            }
            Kind::Person if follows("in, at, near, from") => return None,
            Kind::Person if follows("for, to, with") || last.is_some_and(|last| self.profile.is_verb(last)) => {
                if is_own && follows("with") { -1.0 } else { 1.0 }
            }
            Kind::Person => {
                if at.len() > 1 && last.is_none_or(|last| !last.runs_on() || last.is("it's is")) {
                    0.5
                } else {
                    -0.5
                }
            }
            _ if is_introduced => return None,
            _ if follows("in, at, near, to, from, around") => 1.5,
            _ => {
                if last.is_some() {
                    0.8
                } else {
                    0.2
                }
            }
        };
        let has = |list: &str| field.kind == Kind::Person && field.label.iter().any(|word| word.is(list));
        let (name, words) = match name.split_once(' ') {
            Some((first, _)) if has("first given") => (first, at.start..at.start + 1),
            Some((_, rest)) if has("last family surname") => (rest, at.start + 1..at.end),
            None if has("last family surname") && !self.is_asked && !follows("last name is, surname is, under") => {
                return None;
            }
            _ => (name, at),
        };
        Some(Candidate { value: field.write(&Said::Name(name.into()))?, words, score })
    }

    fn choice(&self, field: &Field, value: &Value) -> Option<Candidate> {
        let Text { words, mentions, .. } = self.text();
        let found = |words: Range<usize>, score| Candidate { value: value.clone(), words, score };
        let name = value.as_str().map_or_else(|| value.to_string(), String::from);
        if let Ok(number) = name.parse() {
            return mentions
                .iter()
                .rfind(|own| own.said == Said::Number(number))
                .map(|own| found(own.words.clone(), 1.0));
        }
        let own = split_name(&name);
        let is_small = own.iter().all(|word| !word.is_content());
        if let Some(at) = self.text().find(&own).filter(|at| {
            !is_small || !is_at(words, at.start + 1, "monday tuesday wednesday thursday friday saturday sunday")
        }) {
            return Some(found(at, if is_small { 1.0 } else { 2.0 } + 0.1 * own.len() as f32));
        }
        let others: Vec<Word> = field
            .choices()
            .iter()
            .filter(|other| *other != value)
            .filter_map(Value::as_str)
            .flat_map(split_name)
            .collect();
        let is_kin = |a: &Word, b: &Word| {
            let common = a.text.bytes().zip(b.text.bytes()).take_while(|(a, b)| a == b).count();
            a.stem == b.stem || common >= 5 || (a.is_acronym && common == a.text.len() && common > 2)
        };
        let hints: Vec<&Word> = own
            .iter()
            .filter(|word| word.is_content() && !shares_stem(&others, word))
            .chain(self.profile.cases_for(&name))
            .collect();
        let is_hint =
            |at: &usize| hints.iter().any(|hint| is_kin(hint, &words[*at])) && !shares_stem(&field.label, &words[*at]);
        let places: Vec<usize> = (0..words.len()).filter(is_hint).collect();
        places.first().map(|&at| found(at..at + 1, 0.6 + 0.4 * places.len() as f32))
    }

    fn flag(&self, field: &Field) -> Option<Candidate> {
        let words = &self.text().words;
        let named = words
            .iter()
            .position(|word| word.is_content() && shares_stem(&field.label, word) && !self.profile.is_named_by(word));
        let value = match named {
            Some(at) => !manner::is_negated(words, at) && !has_phrase(&words[at.saturating_sub(2)..at], "not, isn't"),
            None if self.is_asked && (manner::is_yes(words) || is_at(words, 0, "no nope")) => manner::is_yes(words),
            None => return None,
        };
        Some(Candidate { value: value.into(), words: named.map_or(0..0, |at| at..at + 1), score: CUED })
    }

    /// Text in quotation marks, or after "the reason is" or "saying".
    fn labelled(&self, field: &Field) -> Option<Candidate> {
        let words = &self.text().words;
        let is_for = |list: &str| field.label.iter().any(|word| word.is(list));
        let quoted = words.iter().position(|word| word.gap.ends_with(['"', '“']));
        let announced = (2..words.len()).find(|&at| {
            (words[at - 1].is("is") && shares_stem(&field.label, &words[at - 2]))
                || (words[at - 1].is("saying says say") && is_for("message text body content note"))
                || (words[at - 1].is("because") && is_for("reason"))
                || (words[at - 1].is("called titled named") && is_for("name title"))
        });
        let start = quoted.or(announced.map(|at| at + usize::from(words[at].is("that"))))?;
        let is_over =
            |word: &Word| if quoted.is_some() { word.gap.contains(['"', '”']) } else { word.opens_sentence };
        let end = (start + 1..words.len()).find(|&at| is_over(&words[at])).unwrap_or(words.len());
        let value = json!(self.text().quote(start..end));
        (start < end && field.allows(&value)).then_some(Candidate { value, words: start..end, score: 2.0 })
    }

    /// What the words around a value add: the field's own name, or a "from" or a "to".
    fn cue(&self, field: &Field, at: &Range<usize>) -> f32 {
        let words = &self.text().words;
        let Some(first) = words.get(at.start).filter(|_| !at.is_empty()) else { return 0.0 };
        let siblings =
            || self.profile.fields.iter().filter(|other| other.kind == field.kind && other.name != field.name);
        let is_own = |word: &Word| {
            word.is_content()
                && !word.is("number name")
                && shares_stem(&field.label, word)
                && !siblings().any(|other| shares_stem(&other.label, word))
        };
        let before = words[..at.start].iter().rev().take(if first.opens_sentence { 0 } else { 3 });
        let after = words.get(at.end).filter(|next| next.runs_on() && field.kind == Kind::Number);
        let named = if after.is_some_and(is_own) {
            CUED + 1.0
        } else if before.clone().any(is_own) {
            CUED - 0.5
        } else {
            0.0
        };
        let side = |list: &str| field.label.iter().any(|word| word.is(list));
        let lead = before.clone().find(|word| !word.is("the my on at our"));
        let is_source = lead.is_some_and(|word| word.is("from between leaving starting departing"))
            || before.clone().take(2).any(|word| word.is("in") && field.kind == Kind::Date);
        let is_target = lead.is_some_and(|word| word.is("to into until till through returning back ending out"));
        let has_sides = siblings().next().is_some() && side(SOURCES) != side(TARGETS) && is_source != is_target;
        named
            + if !has_sides {
                0.0
            } else if is_source == side(SOURCES) {
                CUED
            } else {
                -CUED
            }
    }
}

/// "Not Tuesday", or "Tuesday won't work".
fn is_rejected(words: &[Word], at: &Range<usize>) -> bool {
    let lead = at.start - usize::from(is_at(words, at.start.wrapping_sub(1), "on at the for in a to from"));
    let before = &words[lead.saturating_sub(2)..lead];
    is_at(words, lead.wrapping_sub(1), "not")
        || has_phrase(before, "instead of, rather than, can't do, can't make")
        || phrase_at(words, at.end, "doesn't work, won't work, is no good, is too").is_some()
}
