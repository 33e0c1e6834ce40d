//! Which functions a caller has asked for, and not yet had.

use super::filling::Filling;
use super::questions::lead;
use crate::functions::field::Kind;
use crate::functions::manner;
use crate::functions::profile::{Evidence, Profile};
use crate::functions::reading::words::{Word, has_phrase, sentences, shares_stem};
use crate::functions::record::{Record, Speaker};

/// The thinker's probability for a function's topic that is enough by itself.
const ON_TOPIC: f32 = 0.35;
/// Words this telling need no second opinion from the thinker.
pub const CLEAR: f32 = 1.5;
const MAX_OPEN: usize = 8;
/// Requests in turns before these are forgotten.
const MAX_TURNS: usize = 48;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub tool: usize,
    /// The turns in which it was first and last asked for.
    pub start: usize,
    pub last: usize,
    pub strength: f32,
    /// The caller has held it back, or never quite asked for it.
    pub needs_yes: bool,
}

pub struct Requests<'a> {
    record: &'a Record,
    profiles: &'a [Profile<'a>],
    /// The latest first.
    pub open: Vec<Request>,
}

impl<'a> Requests<'a> {
    /// `topics` are for the caller's last turn, and may be empty.
    pub fn find(record: &'a Record, profiles: &'a [Profile<'a>], topics: &[f32]) -> Self {
        let (mut requests, mut said) = (Self { record, profiles, open: Vec::new() }, 0);
        for (place, turn) in record.turns.iter().enumerate().skip(record.turns.len().saturating_sub(MAX_TURNS)) {
            match (turn.speaker, &turn.call) {
                (Speaker::Caller, _) => {
                    requests.take_turn(place, if Some(place) == record.last_said() { topics } else { &[] });
                    said = place;
                }
                (Speaker::Assistant, _) => {
                    let asked = profiles
                        .iter()
                        .position(|profile| turn.text.source.trim_start().starts_with(&format!("{},", lead(profile))));
                    if let Some(tool) =
                        asked.filter(|tool| requests.open.first().is_none_or(|first| first.tool != *tool))
                    {
                        requests.open.retain(|other| other.start != said);
                        requests.add(Request { tool, start: said, last: said, strength: CLEAR, needs_yes: false });
                    }
                }
                (_, Some(call)) => requests.open.retain(|own| profiles[own.tool].tool.name != call.name),
                _ => {}
            }
        }
        requests
    }

    fn add(&mut self, mut request: Request) {
        let earlier = self.open.iter().position(|own| own.tool == request.tool).map(|at| self.open.remove(at));
        request.start = earlier.map_or(request.start, |earlier| earlier.start);
        self.open.insert(0, request);
        self.open.truncate(MAX_OPEN);
    }

    fn take_turn(&mut self, turn: usize, topics: &[f32]) {
        let words = &self.record.turns[turn].text.words;
        let fillings: Vec<Filling> =
            self.profiles.iter().map(|profile| Filling::of_turn(self.record, profile, turn)).collect();
        let current = self.open.first().map(|open| open.tool).filter(|_| self.record.question_before(turn).is_some());
        // An answer asks for nothing else just by the words that it shares with the question.
        let answered = current.filter(|&tool| fillings[tool].has_from(turn) && !manner::asks_to_know(words));
        let mut found: Vec<Request> = Vec::new();
        let clauses = manner::clauses(words);
        for (index, clause) in clauses.iter().map(|clause| &words[clause.clone()]).chain([&words[..]]).enumerate() {
            let is_whole = index == clauses.len();
            if manner::holds_back(clause) && !is_whole {
                found.iter_mut().chain(&mut self.open).for_each(|own| own.needs_yes = true);
                found.retain(|own| self.profiles[own.tool].only_reads);
            }
            if manner::holds_back(clause)
                || manner::is_thanks(clause)
                || (is_whole && found.iter().any(|own| own.strength >= CLEAR))
            {
                continue;
            }
            let mut best: Option<(usize, f32)> = None;
            for (tool, profile) in self.profiles.iter().enumerate() {
                let is_expected =
                    |word: &Word| answered.is_some_and(|open| open != tool && self.profiles[open].knows(word));
                let evidence = profile.weigh(clause, |word| !is_expected(word));
                if evidence.is_refused {
                    self.open.iter_mut().filter(|own| own.tool == tool).for_each(|own| own.needs_yes = true);
                    found.retain(|own| own.tool != tool);
                    continue;
                }
                let topic = topics.get(tool).filter(|_| is_whole).map_or(0.0, |chance| (chance / ON_TOPIC).min(1.2));
                let is_aside =
                    answered.is_some_and(|open| open != tool) && !evidence.has_verb && !manner::is_request(clause);
                let strength = self.strength(profile, clause, evidence, topic, &fillings[tool], turn);
                if strength >= 1.0
                    && !is_aside
                    && (is_whole || evidence.strength >= 1.0)
                    && best.is_none_or(|(_, other)| strength > other)
                {
                    best = Some((tool, strength));
                }
            }
            if let Some((tool, strength)) = best {
                found.retain(|own| own.tool != tool && !is_whole);
                found.push(Request { tool, start: turn, last: turn, strength, needs_yes: false });
            }
        }
        // Beside a clear request, a passing word asks for nothing more.
        let strongest = found.iter().map(|own| own.strength).fold(0.0, f32::max);
        found.retain(|own| own.strength >= strongest.min(CLEAR));
        found.into_iter().rev().for_each(|request| self.add(request));
    }

    /// Adds to the words' evidence the values that came with them, and asks whether they are put as a request at all.
    fn strength(
        &self,
        profile: &Profile,
        clause: &[Word],
        evidence: Evidence,
        topic: f32,
        filling: &Filling,
        turn: usize,
    ) -> f32 {
        let (asks, wants) = (manner::asks_to_know(clause), manner::is_request(clause));
        let required = || profile.fields.iter().enumerate().filter(|(_, field)| field.is_required);
        let given = required().filter(|(place, field)| filling.has(*place) && field.kind != Kind::Choice).count();
        let is_complete = required().all(|(place, _)| filling.has(place));
        let is_exact = given > 0
            && is_complete
            && required().all(|(_, field)| !matches!(field.kind, Kind::Place | Kind::Person | Kind::Number));
        let is_order =
            clause.get(manner::opening(clause)).is_some_and(|first| first.is_content() || first.is("get give"));
        let strength = evidence.strength + topic + 0.4 * given.min(2) as f32;
        if profile.only_reads {
            let is_put = asks
                || wants
                || is_order
                || evidence.has_verb
                || given > 0
                || self.record.turns[turn].text.source.contains('?');
            let is_known = asks
                && self.known(clause)
                    > evidence.strength + if is_complete && evidence.strength >= 1.0 { 9.0 } else { 0.0 };
            let strength = strength + 0.6 * f32::from(is_exact && asks) + 0.3 * f32::from(asks && strength >= 1.0);
            return if is_put && !is_known && !has_phrase(clause, "what if, what happens") { strength } else { 0.0 };
        }
        let is_put = evidence.has_verb
            || evidence.is_ruled
            || (profile.creates() && (wants || is_order))
            || (evidence.strength >= 2.0 && wants);
        if is_put && (!asks || evidence.is_ruled && !has_phrase(clause, "what if")) {
            strength + f32::from(evidence.has_verb) * if evidence.strength >= 1.0 { 0.5 } else { 0.2 }
        } else {
            0.0
        }
    }

    /// How many of a question's words stand together in a fact that the instructions give.
    fn known(&self, question: &[Word]) -> f32 {
        let is_fact = |words: &&[Word]| !has_phrase(words, "you, your, caller, callers, call, help, today is");
        let shared =
            |fact: &[Word]| question.iter().filter(|word| word.is_content() && shares_stem(fact, word)).count();
        sentences(&self.record.instructions().words).filter(is_fact).map(shared).max().unwrap_or(0) as f32
    }
}
