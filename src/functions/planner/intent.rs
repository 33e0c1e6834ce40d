//! How strongly some words ask for a function, whatever values come with them.

use std::ops::Range;

use super::context::{Context, sentence_places};
use crate::functions::manner;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, joined, shares_stem, split_name};

// These weights were fitted on typed dialogues in twenty domains.
const MEANING: f32 = 4.0;
const WORDING: f32 = 0.5;
const VERB: f32 = 0.4;
const ASKS_TO_READ: f32 = 0.4;
const ASKS_ABOUT_ACT: f32 = 1.0;
const WANTS_ACT: f32 = 0.2;
const CASE_MEANING: f32 = 0.8;
const CHOICE_MEANING: f32 = 0.9;
/// Things that need no function, written as a function's purpose is, and the least by which one must be likelier.
const OTHER_TALK: [&str; 5] = [
    "geography: Give a country's capital, size, population or distance.",
    "history: Say when something happened or was founded.",
    "general knowledge: Answer a question about a person, a language or a fact.",
    "arithmetic: Count, add or convert numbers.",
    "small talk: Listen to the user's story about their day.",
];
const OVER_OTHER_TALK: f32 = 0.1;
/// Of a long turn, only this many of the last sentences are weighed.
const MAX_SENTENCES: usize = 6;
const MAX_EXAMPLES: usize = 16;
/// The most sentences of the instructions that a question is compared with.
const MAX_FACTS: usize = 64;

#[derive(Clone, Copy, Default)]
pub struct Intent {
    pub strength: f32,
    pub has_verb: bool,
    /// The words name it as something not to do.
    pub is_refused: bool,
}

pub struct Matcher<'a> {
    cx: Context<'a>,
    profile: &'a Profile<'a>,
    /// What a request for it is like, each with its weight.
    examples: Vec<(String, f32)>,
}

impl<'a> Matcher<'a> {
    /// With many functions, `is_brief` keeps the texts to be encoded to one for each.
    pub fn new(cx: Context<'a>, profile: &'a Profile<'a>, is_brief: bool) -> Self {
        let name = joined(&split_name(&profile.tool.name));
        let choices = profile.fields.iter().flat_map(|field| field.choices()).filter_map(|value| value.as_str());
        let choices = choices.map(|value| (format!("{name}: {}", joined(&split_name(value))), CHOICE_MEANING));
        let cases = profile.cases().map(|case| (joined(case), CASE_MEANING));
        let examples = [(profile.purpose(), 1.0)].into_iter().chain(cases).chain(choices);
        Self { cx, profile, examples: examples.take(if is_brief { 1 } else { MAX_EXAMPLES }).collect() }
    }

    /// That of the strongest sentence among some of a turn's words, or of them all.
    pub fn intent(&self, turn: usize, within: Range<usize>) -> Intent {
        let words = &self.cx.text(turn).words;
        let mut parts = Vec::from_iter(sentence_places(words, within.clone()));
        parts.drain(..parts.len().saturating_sub(MAX_SENTENCES));
        parts.extend((parts.len() > 1).then(|| parts[0].start..within.end));
        let weighed = parts.into_iter().filter(|part| !manner::is_thanks(&words[part.clone()]));
        let strongest = weighed.map(|part| self.weigh(turn, part)).reduce(|a, b| Intent {
            strength: a.strength.max(b.strength),
            has_verb: a.has_verb || b.has_verb,
            ..a
        });
        let evidence = |clause: Range<usize>| self.profile.weigh(&words[within.clone()][clause]);
        let is_refused = manner::clauses(&words[within.clone()])
            .into_iter()
            .map(evidence)
            .fold(false, |was_refused, own| own.is_refused || (was_refused && !own.has_verb));
        Intent { is_refused, ..strongest.unwrap_or_default() }
    }

    fn weigh(&self, turn: usize, part: Range<usize>) -> Intent {
        let words = &self.cx.text(turn).words[part.clone()];
        let evidence = self.profile.weigh(words);
        let manner = match (self.profile.only_reads, manner::asks_to_know(words)) {
            (true, true) => ASKS_TO_READ,
            (true, false) => 0.0,
            (false, true) if !evidence.is_ruled => -ASKS_ABOUT_ACT,
            (false, _) => VERB * f32::from(evidence.has_verb) + WANTS_ACT * f32::from(manner::is_request(words)),
        };
        let strength = MEANING * self.meaning(turn, part) + WORDING * evidence.strength.min(2.5) + manner;
        Intent { strength, has_verb: evidence.has_verb && !manner::asks_to_know(words), is_refused: false }
    }

    fn meaning(&self, turn: usize, part: Range<usize>) -> f32 {
        let text = self.cx.text(turn);
        if !text.words[part.clone()].iter().any(Word::is_content) {
            return 0.0;
        }
        let each = self
            .examples
            .iter()
            .map(|(own, weight)| weight * self.cx.similarity.between(text.quote(part.clone()), own));
        each.fold(0.0, f32::max)
    }

    /// Whether some of the last turn's words lack the function's name, and are as like talk that needs no function.
    pub fn is_other_talk(&self, within: Range<usize>) -> bool {
        let text = self.cx.text(self.cx.turn);
        let is_other = |part: Range<usize>| {
            let other = OTHER_TALK.map(|own| self.cx.similarity.between(text.quote(part.clone()), own));
            self.meaning(self.cx.turn, part) < other.into_iter().fold(0.0, f32::max) + OVER_OTHER_TALK
        };
        let mut parts = sentence_places(&text.words, within.clone()).take(MAX_SENTENCES);
        self.profile.weigh(&text.words[within]).strength < 1.0 && parts.all(is_other)
    }

    /// Whether the last turn is a question that a sentence of the instructions answers better than this function would.
    /// If the caller `has_given` all its values, the question must be in that sentence's words and in none of its own.
    pub fn is_answered_already(&self, has_given: bool) -> bool {
        let (instructions, text) = (self.cx.record.instructions(), self.cx.text(self.cx.turn));
        let is_question = |part: &Range<usize>| manner::asks_to_know(&text.words[part.clone()]);
        let Some(part) = sentence_places(&text.words, 0..text.words.len()).filter(is_question).last() else {
            return false;
        };
        let wording = self.profile.weigh(&text.words[part.clone()]).strength;
        let own = MEANING * self.meaning(self.cx.turn, part.clone()) + WORDING * wording;
        let is_value = |at: &usize| has_given && text.mentions.iter().any(|mention| mention.words.contains(at));
        let topic = Vec::from_iter(part.clone().filter(|at| !is_value(at)).map(|at| &text.words[at]));
        sentence_places(&instructions.words, 0..instructions.words.len()).take(MAX_FACTS).any(|fact| {
            let stated = &instructions.words[fact.clone()];
            let shared = topic.iter().filter(|word| word.is_content() && shares_stem(stated, word)).count();
            let meaning = || self.cx.similarity.between(text.quote(part.clone()), instructions.quote(fact));
            (!has_given || (shared > 0 && wording == 0.0))
                && !has_phrase(stated, "you, your, caller, callers, today is, never, ask")
                && MEANING * meaning() + WORDING * shared as f32 > own
        })
    }
}
