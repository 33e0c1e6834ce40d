//! A function's arguments, as far as the conversation has given them. A later value replaces an earlier one.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;

use super::candidates::{CUED, Candidate, Setting};
use super::context::{Context, Scope};
use super::glossary::{self, Entry};
use super::questions::asked_field;
use super::results::Returned;
use super::{choices, implied};
use crate::functions::field::{Field, Kind};
use crate::functions::manner;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase};
use crate::functions::record::{Speaker, Turn};
use crate::text::merged;

/// Values in turns before these are forgotten.
const MAX_TURNS: usize = 64;
/// What a value loses for standing in a part of the turn that asks for something else.
const ELSEWHERE: f32 = 10.0;
/// The weight of picking one of a result's entries.
const PICKED: f32 = 1.0;

#[derive(Default)]
pub struct Filling {
    /// By the field's place, each with the turn that gave it. A date and time is an object of the parts given so far.
    values: HashMap<usize, (Value, usize)>,
    used: Vec<Used>,
    /// Where the last turn goes on to a second set of values, as in "Paris and Rome".
    pub cut: Option<usize>,
}

/// Words of the caller's that gave a value.
struct Used {
    turn: usize,
    words: Range<usize>,
    /// How much it tells of which function is meant.
    weight: f32,
    is_change: bool,
}

/// What a [`Filling`] is made from.
struct Sources<'a> {
    cx: Context<'a>,
    profile: &'a Profile<'a>,
    scope: &'a Scope,
    /// For each field.
    glossary: Vec<Vec<Entry<'a>>>,
}

impl Filling {
    pub fn new(cx: Context, profile: &Profile, scope: &Scope) -> Self {
        let (turns, instructions, mut filling) = (&cx.record.turns, cx.record.instructions(), Self::default());
        let glossary = profile.fields.iter().map(|field| glossary::entries(field, profile, instructions)).collect();
        let sources = Sources { cx, profile, scope, glossary };
        for (place, field) in profile.fields.iter().enumerate().filter(|(_, field)| field.is_required) {
            glossary::callers_own(field, instructions).into_iter().for_each(|value| filling.set(place, value, 0));
        }
        let is_done = |turn: &Turn| turn.call.as_ref().is_some_and(|call| call.name == profile.tool.name);
        let done = turns[..scope.start].iter().rposition(is_done).unwrap_or(0);
        let opening = cx.said(scope).next().map_or(&[][..], |(turn, _)| &cx.text(turn).words);
        let first = if has_phrase(opening, "another, different, other") { scope.start } else { 0 };
        for (place, turn) in turns.iter().enumerate().skip(first.max(cx.turn.saturating_sub(MAX_TURNS))) {
            match turn.speaker {
                Speaker::Caller => filling.take_turn(&sources, place, |kind, score| match kind {
                    _ if place >= scope.start => true,
                    Kind::Email | Kind::Phone => true,
                    Kind::Person | Kind::Code => score >= CUED,
                    Kind::Date | Kind::Time | Kind::DateTime | Kind::Place | Kind::Address | Kind::Text => place > done,
                    _ => place > done && score >= choices::NAMED,
                }),
                Speaker::Function if !is_done(turn) => filling.take_result(Returned { cx, profile, turn: place }),
                _ => {}
            }
        }
        // "And in Lima?" repeats the rest of the call before it.
        let is_follow_up = manner::follows_up(opening)
            && done + 3 >= scope.start
            && filling.used.iter().any(|own| own.turn >= scope.start);
        let repeated = turns[done].call.as_ref().filter(|_| is_follow_up).map(|call| call.parsed_arguments());
        filling.complete(&sources, &repeated.unwrap_or_default());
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

    /// The required fields with no value, other than those that the thinker may yet fill.
    pub fn missing<'a>(&'a self, profile: &'a Profile) -> impl Iterator<Item = &'a Field<'a>> {
        let is_free = |field: &Field| matches!(field.kind, Kind::Text | Kind::Translated | Kind::List | Kind::Object);
        let empty = profile.fields.iter().enumerate().filter(|(place, field)| self.value(*place, field).is_none());
        empty.map(|(_, field)| field).filter(move |field| field.is_required && !is_free(field))
    }

    /// How much the values that a turn gave tell of which function is meant.
    pub fn weight_of(&self, turn: usize) -> f32 {
        self.used.iter().filter(|own| own.turn == turn).map(|own| own.weight).sum()
    }

    /// Whether a turn gave a value that was not there before it.
    pub fn has_changed(&self, turn: usize) -> bool {
        self.used.iter().any(|own| own.turn == turn && own.is_change)
    }

    /// The caller's words that neither name the function nor gave a value, each with its turn.
    pub fn spare_words<'a>(
        &'a self,
        cx: Context<'a>,
        profile: &'a Profile,
        scope: &'a Scope,
    ) -> impl Iterator<Item = (usize, &'a Word)> {
        let places = cx.said(scope).flat_map(|(turn, part)| part.map(move |at| (turn, at)));
        let unused =
            places.filter(|(turn, at)| !self.used.iter().any(|own| own.turn == *turn && own.words.contains(at)));
        let words = unused.map(move |(turn, at)| (turn, &cx.text(turn).words[at]));
        words.filter(|(_, word)| word.is_content() && !profile.knows(word) && !profile.is_verb(word))
    }

    fn has(&self, place: usize) -> bool {
        self.values.contains_key(&place)
    }

    fn set(&mut self, place: usize, value: Value, turn: usize) {
        let earlier = self.values.remove(&place).map(|(earlier, _)| earlier);
        let earlier = earlier.filter(|earlier| earlier.is_object() && value.is_object());
        self.values.insert(place, (earlier.map_or(value.clone(), |earlier| merged(earlier, value)), turn));
    }

    /// Every field's candidates in a turn, the best first.
    fn offers(&self, sources: &Sources, turn: usize, counts: &impl Fn(Kind, f32) -> bool) -> Vec<(usize, Candidate)> {
        let (fields, words, mut offers) = (&sources.profile.fields, &sources.cx.text(turn).words, Vec::new());
        for (place, field) in fields.iter().enumerate() {
            let mut candidates = sources.setting(turn, place).candidates(field, &sources.glossary[place]);
            // With one field for them, the last of several values is a correction. With more, they come in order.
            if fields.iter().filter(|other| other.kind == field.kind).count() == 1 {
                let corrects =
                    |own: &Candidate| manner::corrects(&words[own.words.start.saturating_sub(4)..own.words.start]);
                for (order, own) in candidates.iter_mut().enumerate() {
                    own.score += 0.01 * order as f32 + 2.5 * f32::from(corrects(own) && (order > 0 || self.has(place)));
                }
            }
            let is_plain = !matches!(field.kind, Kind::Number | Kind::Code | Kind::Person | Kind::Place | Kind::Text);
            let is_open = match self.values.get(&place) {
                Some((_, given)) => {
                    *given < sources.scope.start || manner::corrects(words) || manner::follows_up(words)
                }
                None => field.is_required,
            };
            let least = if field.kind == Kind::Number { CUED } else { 1.2 };
            // A hint does not overrule an earlier choice.
            let is_hint = |own: &Candidate| {
                field.kind == Kind::Choice
                    && own.score < choices::NAMED
                    && own.value.is_string()
                    && self.has(place)
                    && !is_open
            };
            candidates.retain(|own| {
                counts(field.kind, own.score) && !is_hint(own) && (is_plain || is_open || own.score >= least)
            });
            // An empty field comes before a full one, and the one last filled before the rest.
            let bonus = self.values.get(&place).map_or(0.5, |(_, given)| 0.001 * (*given as f32 + 0.1 * place as f32));
            for own in candidates {
                let is_elsewhere =
                    turn == sources.cx.turn && !own.words.is_empty() && !sources.scope.focus.contains(&own.words.start);
                let score =
                    own.score + bonus + 0.2 * f32::from(field.is_required) - ELSEWHERE * f32::from(is_elsewhere);
                let weight = if is_elsewhere { 0.0 } else { own.weight };
                let is_spare = (field.is_required || sources.profile.only_reads)
                    && self.values.get(&place).is_none_or(|(_, given)| *given == 0);
                offers.extend((is_spare || !is_elsewhere).then_some((place, Candidate { score, weight, ..own })));
            }
        }
        offers.sort_by(|(_, a), (_, b)| b.score.total_cmp(&a.score));
        offers
    }

    /// Gives each field its best candidate, and each word to one field.
    fn take_turn(&mut self, sources: &Sources, turn: usize, counts: impl Fn(Kind, f32) -> bool) {
        let (fields, words) = (&sources.profile.fields, &sources.cx.text(turn).words);
        let (mut taken, mut seconds) = (Vec::<(usize, Candidate)>::new(), Vec::new());
        for (place, offer) in self.offers(sources, turn, &counts) {
            let overlaps = |(own, other): &(usize, Candidate)| {
                let is_shared = [fields[*own].kind, fields[place].kind].contains(&Kind::Year);
                other.words.start < offer.words.end && offer.words.start < other.words.end && !is_shared
            };
            let is_rival = |(own, other): &&(usize, Candidate)| {
                *own == place && other.value.get("date").is_some() == offer.value.get("date").is_some()
            };
            match taken.iter().find(is_rival) {
                _ if taken.iter().any(overlaps) => {}
                None => taken.push((place, offer)),
                Some((_, first))
                    if first.value != offer.value
                        && offer.weight >= 0.4
                        && (offer.score >= CUED || first.score - offer.score < 3.0) =>
                {
                    seconds.push((place, first.words.clone(), offer.words));
                }
                Some(_) => {}
            }
        }
        if turn == sources.cx.turn {
            seconds.retain(|(_, _, own)| taken.iter().all(|(_, other)| other.words != *own));
            self.cut = cut(sources.profile, words, &seconds);
        }
        let is_free = |field: &Field| {
            matches!(
                field.kind,
                Kind::Text | Kind::Translated | Kind::Person | Kind::Place | Kind::Address | Kind::Street
            )
        };
        let asked = sources.asked(turn).filter(|place| is_free(&fields[*place]) && counts(fields[*place].kind, CUED));
        if let Some(place) = asked.filter(|_| taken.is_empty()) {
            taken.extend(sources.setting(turn, place).answer(&fields[place]).map(|answer| (place, answer)));
        }
        for (place, Candidate { value, words, weight, .. }) in taken {
            let is_change = self.values.get(&place).is_none_or(|(earlier, _)| *earlier != value);
            self.used.push(Used { turn, words, weight, is_change });
            self.set(place, value, turn);
        }
        for (place, field) in fields.iter().enumerate().filter(|_| turn >= sources.scope.start) {
            let Some((known, given)) = self.values.get(&place) else { continue };
            let unused = self.used.iter().filter(|own| own.turn == turn).map(|own| own.words.end).max().unwrap_or(0);
            let is_last = self.values.values().all(|(_, other)| other <= given);
            if let Some((value, words)) = implied::with_new_end(sources.cx.text(turn), unused, field, known, is_last) {
                self.used.push(Used { turn, words, weight: 0.7, is_change: true });
                self.set(place, value, turn);
            }
        }
    }

    fn take_result(&mut self, result: Returned) {
        for (place, field) in result.profile.fields.iter().enumerate().filter(|(_, field)| field.is_required) {
            let is_replaced = matches!(field.kind, Kind::Code | Kind::Date) || !self.has(place);
            let inherited = || result.argument(field).filter(|_| !self.has(place) && !field.is_named("new"));
            let offered = result.value(field).filter(|_| is_replaced);
            let Some((value, is_picked)) = offered.or_else(|| Some((inherited()?, false))) else { continue };
            let next = result.cx.record.turns[result.turn..].iter().position(|turn| turn.speaker == Speaker::Caller);
            let picked = next.filter(|_| is_picked).map(|later| result.turn + later);
            self.used.extend(picked.map(|turn| Used { turn, words: 0..0, weight: PICKED, is_change: true }));
            self.set(place, value, result.turn);
        }
    }

    /// Fills what no single word gave. `repeated` are the arguments of a call that this one follows up.
    fn complete(&mut self, sources: &Sources, repeated: &Value) {
        let Sources { cx, profile, scope, glossary } = sources;
        let spare = Vec::from_iter(self.spare_words(*cx, profile, scope).map(|(turn, word)| (turn, word.text.clone())));
        let turns = Vec::from_iter(spare.iter().map(|(turn, _)| *turn));
        let by_turn = spare.chunk_by(|a, b| a.0 == b.0).rev().take(4);
        let lines =
            Vec::from_iter(by_turn.map(|words| Vec::from_iter(words.iter().map(|(_, own)| own.as_str())).join(" ")));
        // With no other value, nothing but the guess itself would show that an act is wanted.
        let is_shown = sources.asked(cx.turn).is_some() || !self.values.is_empty();
        let may_guess = |field: &Field| profile.only_reads || (field.is_required && is_shown);
        for (place, field) in profile.fields.iter().enumerate() {
            let only = Some(field.choices()).filter(|all| all.len() == 1).map(|all| &all[0]);
            let known = repeated.get(field.name).or(field.schema.get("default").filter(|_| field.is_required)).or(only);
            let value = || {
                known.cloned().or_else(|| match field.kind {
                    Kind::Choice if may_guess(field) => {
                        let is_safe =
                            field.is_required && (profile.only_reads || sources.asked(cx.turn) == Some(place));
                        choices::likeliest(*cx, &glossary[place], &lines, !is_safe)
                    }
                    _ if !field.is_required => None,
                    Kind::Text => implied::account(*cx, field, &turns),
                    _ => implied::from_span(*cx, profile, scope, field),
                })
            };
            if !self.has(place)
                && let Some(value) = value()
            {
                self.set(place, value, 0);
            }
        }
    }
}

impl Sources<'_> {
    /// The field that the assistant asked for just before a turn.
    fn asked(&self, turn: usize) -> Option<usize> {
        self.cx.record.question_before(turn).and_then(|question| asked_field(question, self.profile))
    }

    fn setting(&self, turn: usize, place: usize) -> Setting<'_> {
        Setting { record: self.cx.record, profile: self.profile, turn, is_asked: self.asked(turn) == Some(place) }
    }
}

/// The word that parts two sets of values. `seconds` has, for some fields, where two different values stand.
fn cut(profile: &Profile, words: &[Word], seconds: &[(usize, Range<usize>, Range<usize>)]) -> Option<usize> {
    let gaps = seconds.iter().map(|(_, a, b)| a.end.min(b.end)..words.len().min(a.start.max(b.start) + 1));
    let between = gaps.reduce(|a, b| a.start.max(b.start)..a.end.min(b.end)).filter(|own| !own.is_empty())?;
    let is_listed = |(place, ..): &(usize, _, _)| {
        let field = &profile.fields[*place];
        let is_only = profile.fields.iter().filter(|other| other.kind == field.kind).count() == 1;
        match field.kind {
            _ if profile.only_reads => is_only,
            Kind::Code | Kind::Email | Kind::Month => true,
            Kind::Choice => !field.is_named("reason category type problem issue") && between.len() <= 3,
            _ => false,
        }
    };
    let has_pairs = seconds.iter().any(|(place, ..)| *place != seconds[0].0);
    let joins = between.clone().rfind(|at| words[*at].is("and"));
    let parts = between.clone().find(|at| words[*at].gap.contains([',', ';']) && has_pairs);
    joins
        .or(parts)
        .filter(|_| (has_pairs || seconds.iter().any(is_listed)) && !manner::corrects(&words[between.clone()]))
}
