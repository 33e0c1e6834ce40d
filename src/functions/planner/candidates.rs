//! The values that one of the caller's turns offers a field, each with how well its surroundings suit that field.

use std::ops::Range;

use serde_json::{Value, json};

use super::choices::{self, Found};
use super::glossary::Entry;
use super::implied::UNTIL;
use crate::functions::codes::Fit;
use crate::functions::field::{Field, Kind};
use crate::functions::manner;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, is_at, joined, phrase_at, shares_stem};
use crate::functions::reading::{Mention, Said, Text, Time, small};
use crate::functions::record::Record;

/// A score this high means that the caller said which field the value is for.
pub const CUED: f32 = 3.0;
const MONEY: &str = "amount price cost budget total payment fee tip dollars dollar bucks euros euro pounds usd cents";
const HEADS: &str = "people person persons guests party size adults passengers travelers travellers seats attendees us";
/// Fields with these names hold the caller's own sentences, and those with the next the name of something.
const PROSE: &str =
    "description details summary problem issue reason note notes comment comments message text body requests query";
const TITLES: &str = "title name film movie song album artist book product item show event restaurant company store";
const CHILDREN: &str = "child children kid kids";
const RELATIVES: &str = "my dad, my father, my mom, my mum, my mother, my son, my daughter";
const SOURCES: &str = "from origin source start starting pickup departure depart begin in checkin old current min";
const TARGETS: &str = "to destination end ending dropoff drop arrival return out checkout new target until max";
const ANSWER_LEADS: &str = "it's for, it is for, it's about, it's, it is, that's, that would be, i'd like, i want, i need, \
    let's say, just say, say that, say, make it, just, because, for, in, at, to, from, the, a, an";

pub struct Candidate {
    pub value: Value,
    pub words: Range<usize>,
    pub score: f32,
    /// How much it tells of which function is meant.
    pub weight: f32,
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

    pub fn candidates(&self, field: &Field, glossary: &[Entry]) -> Vec<Candidate> {
        let text = self.text();
        let mut found: Vec<Found> = match field.kind {
            Kind::Choice => choices::named(field, self.profile, text),
            Kind::Flag => Vec::from_iter(choices::flag(field, self.profile, &text.words, self.is_asked)),
            _ => text.mentions.iter().filter_map(|mention| self.mentioned(field, mention)).collect(),
        };
        found.extend(self.labelled(field).filter(|_| field.kind == Kind::Text));
        found.extend(self.landmarks(field).into_iter().filter(|_| field.kind == Kind::Place));
        let glossed = choices::glossed(glossary, field, text);
        found.extend(Vec::from_iter(
            glossed.into_iter().filter(|(value, ..)| found.iter().all(|(own, ..)| own != value)),
        ));
        found.retain(|(_, at, _)| field.kind == Kind::Flag || !is_rejected(&text.words, at));
        found.retain(|(_, at, _)| at.start < text.words.len());
        found.sort_by_key(|(_, at, _)| at.start);
        let candidate = |(value, words, score): Found| {
            let score = score + self.cue(field, &words);
            Candidate { value, words, weight: weight(field, score), score: score + 2.0 * f32::from(self.is_asked) }
        };
        found.into_iter().map(candidate).filter(|own| own.score > 0.0).collect()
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
        // "My login is".
        let subject =
            words[start..end].iter().take(4).position(|word| word.is("is")).filter(|_| is_at(words, start, "my our"));
        let start = start + subject.map_or(0, |is| is + 1);
        let is_name = matches!(field.kind, Kind::Person | Kind::Place);
        let is_value = |word: &Word| word.is_content() && !self.profile.knows(word);
        let fits = if is_name {
            end - start <= 3 && words[start..end].iter().all(|word| is_value(word) && !word.is_digits())
        } else {
            true
        };
        let is_answer =
            !self.text().source.contains('?') && !manner::is_yes(&words[start..]) && manner::is_reply(words);
        let is_spelled = end - start > 2 && words[start..end].iter().all(Word::is_letter);
        let value = json!(if is_spelled {
            joined(&words[start..end]).replace(' ', "")
        } else {
            self.text().quote(start..end).into()
        });
        let is_sound =
            is_answer && fits && (is_spelled || words[start..end].iter().any(is_value)) && field.allows(&value);
        is_sound.then_some(Candidate { value, words: start..end, score: CUED, weight: 0.3 })
    }

    fn mentioned(&self, field: &Field, Mention { said, words: at }: &Mention) -> Option<Found> {
        let words = &self.text().words;
        let before = &words[at.start.saturating_sub(4)..at.start];
        let score = match (field.kind, said) {
            (Kind::Date | Kind::DateTime, Said::Date(date)) => {
                let is_birth = has_phrase(before, "birth, born, birthday") && !has_phrase(before, "on");
                let value =
                    if field.kind == Kind::Date { field.write(said)? } else { json!({"date": date.to_string()}) };
                let is_ruled_out = manner::is_negated(words, at.start) || has_phrase(before, "nobody, nobody's, not");
                let score = if is_birth && !field.is_about("birth dob birthday") { -1.5 } else { 1.0 };
                return Some((value, at.clone(), score - 0.5 * f32::from(is_ruled_out)));
            }
            (Kind::Time | Kind::DateTime, Said::Time(time)) => return self.time(field, *time, at),
            (Kind::Number, Said::Seconds(_)) => CUED + 1.0,
            (Kind::Number, Said::Number(adults)) if is_at(words, at.end, "adult adults") && field.is_about(HEADS) => {
                let others = self.text().mentions.iter().filter(|own| is_at(words, own.words.end, CHILDREN));
                let has_own_field = self.profile.fields.iter().any(|other| other.is_named(CHILDREN));
                let children = others
                    .filter(|_| !has_own_field)
                    .map(|own| if let Said::Number(count) = own.said { count } else { 0.0 });
                return Some((field.write(&Said::Number(adults + children.sum::<f64>()))?, at.clone(), CUED));
            }
            (Kind::Number, Said::Number(_)) => self.number(field, at)?,
            (Kind::Phone, Said::Code(code)) => {
                0.02 * code.len() as f32
                    + if has_phrase(before, "number, call, reach, cell, phone") { CUED } else { 2.0 }
            }
            (Kind::Code, Said::Code(code)) => self.code(field, code, at)?,
            (Kind::Person | Kind::Place | Kind::Text, Said::Name(name)) => return self.name(field, name, at),
            // With fields of their own for them, the town and the postcode are left out.
            (Kind::Address, Said::Address(_)) => {
                let is_short = field.is_about("street") && !field.is_about("city town full zip postcode");
                2.0 + at.len() as f32 * if is_short || self.has_kind(Kind::Place) { -0.05 } else { 0.05 }
            }
            (Kind::Place, Said::Address(_)) if field.is_named("city town country state region") => return None,
            (Kind::Month, Said::Date(_)) => 0.5,
            _ => 2.0,
        };
        Some((field.write(said)?, at.clone(), score))
    }

    fn has_kind(&self, kind: Kind) -> bool {
        self.profile.fields.iter().any(|field| field.kind == kind)
    }

    /// Whether the word at `at` can also be read as such a value.
    fn is_within(&self, at: usize, test: impl Fn(&Said) -> bool) -> bool {
        self.text().mentions.iter().any(|other| other.words.contains(&at) && test(&other.said))
    }

    /// The "one" of "that one".
    fn is_pronoun(&self, at: &Range<usize>) -> bool {
        let words = &self.text().words;
        let follows = |list: &str| is_at(words, at.start.wrapping_sub(1), list);
        // "The large one, please".
        let is_described = has_phrase(&words[at.start.saturating_sub(3)..at.start], "that, this, the, no, wrong")
            && words.get(at.end).is_none_or(|next| !next.runs_on() || !next.is_content());
        let is_so = follows("that this the which another no") || is_described || is_at(words, at.end, "of on");
        at.len() == 1 && words[at.start].is("one") && is_so
    }

    fn is_money(&self, at: &Range<usize>) -> bool {
        let words = &self.text().words;
        words[at.start].gap.ends_with(['$', '€', '£'])
            || is_at(words, at.end, MONEY)
            || is_at(words, at.end - 1, "cents")
    }

    fn time(&self, field: &Field, time: Time, at: &Range<usize>) -> Option<Found> {
        let words = &self.text().words;
        let before = &words[at.start.saturating_sub(4)..at.start];
        let is_in_code =
            |least: usize| self.is_within(at.start, |said| matches!(said, Said::Code(code) if code.len() > least));
        let is_offered = self.record.offered(time, self.turn).is_some() && !is_in_code(5);
        let is_alone = words.get(at.end).is_none_or(|next| !next.runs_on() || !next.is_content() || next.is("works"));
        let is_changed =
            is_alone && has_phrase(before, "make it, make that, how about") && !self.has_kind(Kind::Number);
        let is_start = is_at(words, at.start.wrapping_sub(1), "from") && is_at(words, at.end, "to until till");
        let score = match () {
            _ if !time.is_doubtful || is_offered || is_changed || is_start || is_at(words, at.end, "works suits") => {
                2.0
            }
            _ if self.is_asked && is_alone && !(at.len() < words.len().min(3) && is_in_code(4)) => 0.0,
            _ => return None,
        };
        let time = self.record.settle(time, self.turn);
        let value =
            if field.kind == Kind::Time { field.write(&Said::Time(time))? } else { json!({"minutes": time.minutes}) };
        Some((value, at.clone(), score))
    }

    fn number(&self, field: &Field, at: &Range<usize>) -> Option<f32> {
        let words = &self.text().words;
        let before = &words[at.start.saturating_sub(4)..at.start];
        let is_other = self.is_within(at.start, |said| match said {
            Said::Code(code) => code.len() > 6 || code.contains(char::is_alphabetic),
            said => matches!(said, Said::Address(_)),
        });
        // "Seventy-five fifty" is neither number.
        let is_number = |place: usize| small(words, place).is_some() && !words[place].is_digits();
        let runs_on = (is_number(at.end) && words[at.end].runs_on())
            || (is_number(at.start.wrapping_sub(1)) && words[at.start].runs_on());
        let is_digits = has_phrase(&words[at.start.saturating_sub(4)..at.end], "last two, last three, last four");
        let is_counted = field.is_about(HEADS)
            && (is_at(words, at.end, HEADS)
                || phrase_at(words, at.end, "of us").is_some()
                || has_phrase(before, "party of, table for"));
        let is_length = self.is_within(at.start, |said| matches!(said, Said::Seconds(_)));
        let is_noun = |next: &Word| next.runs_on() && next.is_content() && !next.is("degrees percent works instead");
        let counts_other = words.get(at.end).is_some_and(is_noun);
        let mut counted = words[at.end..].iter().take(2).take_while(|next| next.runs_on() && next.is_content());
        let counts_its_own = counted.any(|next| shares_stem(&field.about, next) || self.profile.is_named_by(next));
        Some(match () {
            _ if self.is_pronoun(at) || runs_on || is_digits || (is_length && field.unit().is_some()) => return None,
            _ if self.is_money(at) && field.is_about(MONEY) => CUED + 1.0,
            _ if self.is_money(at) => -3.0,
            _ if is_counted => CUED,
            _ if (is_at(words, at.end, HEADS) || phrase_at(words, at.end, "of us").is_some())
                && field.unit().is_some() =>
            {
                return None;
            }
            _ if is_other || is_length => -2.5,
            _ if counts_its_own => CUED,
            _ if counts_other && (field.is_about(HEADS) || !field.is_named("num count quantity qty number items")) => {
                return None;
            }
            _ => 1.0,
        })
    }

    fn code(&self, field: &Field, code: &str, at: &Range<usize>) -> Option<f32> {
        let before = &self.text().words[at.start.saturating_sub(4)..at.start];
        let is_house =
            self.text().mentions.iter().any(|own| matches!(own.said, Said::Address(_)) && own.words.start == at.start);
        let is_other = self.is_money(at)
            || self.is_within(at.start, |said| matches!(said, Said::Seconds(_)))
            || has_phrase(before, "phone number, cell")
            || (is_house && !field.is_named("house street building"));
        let is_named = before
            .iter()
            .rev()
            .take(2)
            .any(|word| word.is("number id code reference ending") || self.profile.is_named_by(word));
        let is_telling = code.len() > 3 || code.contains(char::is_alphabetic);
        let score = match field.form.fit(code) {
            Fit::Wrong => return None,
            _ if self.is_pronoun(at) => return None,
            _ if is_other => -3.0,
            _ if is_house => CUED,
            Fit::Exact if is_telling => CUED + 0.01 * code.len() as f32,
            _ if field.schema["pattern"].is_string() => CUED,
            Fit::Exact => 1.5,
            Fit::Possible if is_telling => 1.2 + 0.01 * code.len() as f32,
            Fit::Possible if self.text().words.len() > at.len() + 3 && code.len() < 3 => -2.5,
            Fit::Possible => -0.5,
        };
        Some(score + f32::from(is_named && code.len() > 1))
    }

    fn name(&self, field: &Field, name: &str, at: &Range<usize>) -> Option<Found> {
        let words = &self.text().words;
        // A sentence's first word has a capital whatever it is: "Text Sam".
        let first = &words[at.start];
        let skipped = usize::from(first.opens_sentence && (self.profile.is_verb(first) || self.profile.knows(first)));
        let (at, name) =
            (at.start + skipped..at.end, if skipped == 1 { name.split_once(' ')?.1.trim_start() } else { name });
        let last = words[..at.start].last().filter(|_| !words[at.start].opens_sentence);
        let follows = |phrases: &str| {
            (1..=3)
                .filter_map(|back| at.start.checked_sub(back))
                .any(|start| phrase_at(words, start, phrases) == Some(at.start))
        };
        let is_introduced =
            follows("name is, name is is, name's, this is, i'm, i am, under, name of, name, she's, he's");
        let is_own = !field.is_named("recipient to contact doctor provider employee");
        let is_alone = at.len() > 1
            || (field.kind == Kind::Place && is_at(words, at.end, "to"))
            || words.get(at.end).is_none_or(|next| {
                next.opens_sentence
                    || (!next.runs_on()
                        && (next.is_capital && next.is_content()
                            || next.is("please")
                            || small(words, at.end).is_some()))
            });
        let is_spelled = words[at.end..].iter().take(5).filter(|word| word.is_letter()).count() >= 3;
        let is_stated = || self.record.instructions().source.contains(name);
        let is_in_other =
            self.is_within(at.start, |said| matches!(said, Said::Street(_) | Said::Code(_) | Said::Month(_)));
        let score = match field.kind {
            _ if (last.is_none() && !is_alone) || (is_in_other && !(field.kind == Kind::Text && is_stated())) => {
                return None;
            }
            Kind::Text if field.is_named(PROSE) || is_introduced => return None,
            Kind::Text if words[at.end - 1].text.ends_with("'s") => return None,
            Kind::Text if is_stated() => 2.0,
            Kind::Text if last.is_some() && field.is_named(TITLES) => 1.0,
            Kind::Text => return None,
            Kind::Person
                if follows("this is, i'm, i am")
                    && has_phrase(words, RELATIVES)
                    && !field.is_about("caller caller's") =>
            {
                return None;
            }
            Kind::Person if is_introduced && is_own => CUED + 1.0,
            Kind::Person if is_introduced || follows("in, at, near, from") || (is_own && is_stated()) => return None,
            Kind::Person if is_own && follows("with") => -1.0,
            Kind::Person if follows("for, to, with") || last.is_some_and(|last| self.profile.is_verb(last)) => 1.0,
            Kind::Person if at.len() > 1 || is_spelled => 1.0,
            Kind::Person => -0.5,
            _ if is_introduced => return None,
            _ if follows("in, at, near, to, from, around") => 1.5,
            _ if follows("and") => 1.2,
            _ if last.is_some() => 0.8,
            _ => 0.2,
        };
        if field.kind == Kind::Text {
            let start = at.start
                - usize::from(
                    is_at(words, at.start.wrapping_sub(1), "the a")
                        && words[at.start - 1].is_capital
                        && !words[at.start - 1].opens_sentence,
                );
            return Some((json!(self.text().quote(start..at.end)), at, score))
                .filter(|(value, ..)| field.allows(value));
        }
        let has = |list: &str| field.kind == Kind::Person && field.is_named(list);
        let (name, at) = match name.split_once(' ') {
            Some((first, _)) if has("first given") => (first, at.start..at.start + 1),
            Some((_, rest)) if has("last family surname") => (rest, at.start + 1..at.end),
            None if has("last family surname")
                && !self.is_asked
                && !is_spelled
                && !follows("last name is, last name, surname is, surname, under, name of") =>
            {
                return None;
            }
            _ => (name, at),
        };
        Some((field.write(&Said::Name(name.into()))?, at, score))
    }

    /// "From the station to the town hall", where a function goes from one place to another.
    fn landmarks(&self, field: &Field) -> Vec<Found> {
        let words = &self.text().words;
        let landmark = |start: usize| {
            let is_led = start >= 2 && words[start - 2].is("from to") && words[start - 1].is("the");
            let is_part = |at: &usize| {
                words[*at].runs_on()
                    && words[*at].is_content()
                    && !self.is_within(*at, |said| !matches!(said, Said::Name(_)))
            };
            let end = (start..words.len()).take(3).take_while(is_part).last()? + 1;
            let value = json!(self.text().quote(start..end));
            (is_led && field.allows(&value)).then_some((value, start..end, 0.6))
        };
        let has_sides = self.profile.fields.iter().filter(|other| other.kind == Kind::Place).count() > 1;
        (0..words.len()).filter(|_| has_sides).filter_map(landmark).collect()
    }

    /// Text in quotation marks, or after "the reason is" or "saying".
    fn labelled(&self, field: &Field) -> Option<Found> {
        let words = &self.text().words;
        let is_for = |list: &str| field.is_named(list);
        let quoted = words.iter().position(|word| word.gap.ends_with(['"', '“']));
        let announced = (2..words.len()).find(|&at| {
            (words[at - 1].is("is") && shares_stem(&field.label, &words[at - 2]))
                || (words[at - 1].is("saying says say")
                    && !words[at - 2].is("let's")
                    && is_for("message text body content note"))
                || (words[at - 1].is("because") && is_for("reason"))
                || (words[at - 1].is("called titled named") && is_for("name title"))
        });
        let start = quoted.or(announced.map(|at| at + usize::from(words[at].is("that"))))?;
        let is_over =
            |word: &Word| if quoted.is_some() { word.gap.contains(['"', '”']) } else { word.opens_sentence };
        let end = (start + 1..words.len()).find(|&at| is_over(&words[at])).unwrap_or(words.len());
        let value = json!(self.text().quote(start..end));
        (start < end && field.allows(&value)).then_some((value, start..end, 2.5))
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
            || (field.kind == Kind::Place
                && is_at(words, at.end, "to")
                && words.get(at.end + 1).is_some_and(|next| next.is_capital))
            || before.clone().any(|word| word.is("out")) && lead.is_some_and(|word| word.is("of"))
            || before.clone().take(2).any(|word| word.is("in") && field.kind == Kind::Date);
        let is_target = lead.is_some_and(|word| {
            word.is("to into until till through returning back ending")
                || (word.is("out") && has_phrase(&words[..at.start], "check out, checking out"))
        });
        let has_sides = siblings().next().is_some() && side(SOURCES) != side(TARGETS) && is_source != is_target;
        // The end of a span is not the day or the time that it starts.
        let is_moment = |mention: &Mention| mention.words.end < at.start && field.write(&mention.said).is_some();
        let ends_span = matches!(field.kind, Kind::Date | Kind::Time)
            && lead.is_some_and(|word| word.is(UNTIL))
            && self.profile.fields.iter().any(|other| other.unit().is_some() && other.kind == Kind::Number)
            && self.text().mentions.iter().any(is_moment);
        named
            + match () {
                _ if has_sides && is_source == side(SOURCES) => CUED,
                _ if has_sides => -CUED,
                _ if ends_span => -0.9,
                _ => 0.0,
            }
    }
}

/// Values of a rare form, and those that were said to be for this field, tell the most.
fn weight(field: &Field, score: f32) -> f32 {
    let weight = match field.kind {
        Kind::Email | Kind::Address | Kind::Street => 1.0,
        Kind::Code | Kind::Phone if score >= CUED => 1.0,
        Kind::Date | Kind::Time | Kind::DateTime | Kind::Phone | Kind::Month => 0.7,
        Kind::Choice | Kind::Text if score >= choices::NAMED => 0.8,
        _ if score >= CUED => 0.7,
        Kind::Code | Kind::Place | Kind::Person | Kind::Choice if score >= 1.0 => 0.45,
        _ => 0.25,
    };
    if field.is_required { weight } else { 0.7 * weight }
}

/// "Not Tuesday", or "Tuesday won't work".
fn is_rejected(words: &[Word], at: &Range<usize>) -> bool {
    let lead = at.start - usize::from(is_at(words, at.start.wrapping_sub(1), "on at the for in a to from"));
    let before = &words[lead.saturating_sub(2)..lead];
    is_at(words, lead.wrapping_sub(1), "not")
        || has_phrase(&words[at.start.saturating_sub(3)..at.start], "keep, except")
        || has_phrase(before, "instead of, rather than, can't do, can't make")
        || phrase_at(words, at.end, "doesn't work, won't work, is no good, is too").is_some()
}
