//! The next thing to do for one request: have free text drafted, ask for a value, ask for a yes, or call.

use serde_json::{Map, Value};

use super::Step;
use super::context::Context;
use super::filling::Filling;
use super::questions::{self, lead};
use super::requests::Request;
use crate::functions::field::{Field, Kind};
use crate::functions::grounding::ground;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, shares_stem, split};
use crate::functions::record::Speaker;
use crate::functions::{Call, manner};

const MAX_REQUEST_CHARS: usize = 1000;

pub struct Pursuit<'a> {
    cx: Context<'a>,
    profile: &'a Profile<'a>,
    request: &'a Request,
    filling: Filling,
    /// The client demands a call, so nothing can be asked.
    must_call: bool,
}

impl<'a> Pursuit<'a> {
    pub fn new(cx: Context<'a>, profile: &'a Profile<'a>, request: &'a Request, must_call: bool) -> Self {
        Self { cx, profile, request, filling: Filling::new(cx, profile, &request.scope), must_call }
    }

    /// `draft` is what the thinker has written for this function, if it has been asked.
    pub fn next(&self, draft: Option<&Value>) -> Step {
        let (fields, tool) = (&self.profile.fields, self.profile.tool);
        let (empty, sources) = (self.for_thinker(), self.sources());
        let is_open = tool.parameters.get("properties").is_none();
        let mut drafted = Map::new();
        if is_open || (!empty.is_empty() && (self.must_call || !sources.is_empty())) {
            let partial = tool.with_only(&Vec::from_iter(empty.iter().map(|field| field.name)));
            let said = self.words_of(if sources.is_empty() { std::slice::from_ref(&self.cx.turn) } else { &sources });
            let Some(draft) = draft else { return Step::Draft(partial.into(), said) };
            let (said, spare) = (split(&said), self.filling.spare_words(self.cx, self.profile, &self.request.scope));
            let spare = Vec::from_iter(spare.filter(|(turn, _)| sources.contains(turn)).map(|(_, word)| word.clone()));
            for (name, value) in draft.as_object().into_iter().flatten() {
                let grounded = ground(&partial, Value::from_iter([(name.clone(), value.clone())]), self.cx.record);
                let is_given = |value: &&Value| grounded.missing.is_empty() && is_quoted(value, &said, &spare);
                let value = grounded.arguments.get(name).filter(|value| self.must_call || is_given(value));
                drafted.extend(value.map(|value| (name.clone(), value.clone())));
            }
        }
        let value = |place: usize, field: &Field| self.filling.value(place, field).or(drafted.get(field.name).cloned());
        let values =
            fields.iter().enumerate().filter_map(|(place, field)| Some((field.name.into(), value(place, field)?)));
        let arguments = Value::Object(if is_open { drafted.clone() } else { values.collect() });
        self.instead_of_calling(&arguments).unwrap_or_else(|| Step::Call(vec![(tool.name.clone(), arguments)]))
    }

    /// The empty fields that hold free text.
    fn for_thinker(&self) -> Vec<&Field<'a>> {
        let fields = &self.profile.fields;
        let is_wanted = |field: &Field| match field.kind {
            _ if self.must_call => field.is_required,
            Kind::Text | Kind::Translated | Kind::Place | Kind::List | Kind::Object => {
                field.is_required || fields.len() == 1
            }
            _ => false,
        };
        let empty = fields.iter().enumerate().filter(|(place, field)| self.filling.value(*place, field).is_none());
        empty.map(|(_, field)| field).filter(|field| is_wanted(field)).collect()
    }

    /// The turns that free text may come from.
    fn sources(&self) -> Vec<usize> {
        let spare = self.filling.spare_words(self.cx, self.profile, &self.request.scope);
        let mut turns = Vec::from_iter(spare.map(|(turn, _)| turn));
        turns.dedup();
        let first = self.cx.said(&self.request.scope).next().map(|(turn, _)| turn);
        let is_aside =
            |words: &[Word]| manner::asks_to_know(words) || manner::is_yes(words) || manner::holds_back(words);
        turns.retain(|turn| {
            Some(*turn) == first || *turn == self.cx.turn && !self.was_asked() || !is_aside(&self.cx.text(*turn).words)
        });
        turns
    }

    /// Whether the assistant has already spoken of this request.
    fn was_asked(&self) -> bool {
        let lead = lead(self.profile);
        let mut turns = self.cx.record.turns[self.request.scope.start..].iter();
        turns.any(|turn| turn.speaker == Speaker::Assistant && turn.text.source.trim_start().starts_with(&lead))
    }

    fn instead_of_calling(&self, arguments: &Value) -> Option<Step> {
        let (Self { cx, profile, request, .. }, words) = (self, self.cx.words());
        let (was_asked, gives) = (self.was_asked(), self.filling.weight_of(cx.turn) > 0.0);
        // Who it is for is asked last, since the rest may turn out not to be possible.
        let empty = profile.fields.iter().filter(|field| field.is_required && arguments.get(field.name).is_none());
        let missing = empty.min_by_key(|field| matches!(field.kind, Kind::Person | Kind::Phone | Kind::Email));
        let is_same = |call: &Call| call.parsed_arguments() == *arguments;
        let earlier = cx.calls(0..cx.turn).rfind(|call| call.name == profile.tool.name);
        let is_repeat = !profile.only_reads && earlier.is_some_and(is_same);
        let is_done = is_repeat && !was_asked && !has_phrase(words, "again, another, one more");
        let is_doubted = manner::is_doubtful(&words[request.scope.focus.clone()]);
        let is_changed = self.filling.has_changed(cx.turn) && !manner::is_request(words);
        let is_ordered = was_asked
            && profile.weigh(words).has_verb
            && !gives
            && manner::is_order(words, |word| profile.is_verb(word));
        let is_confirmed = is_ordered || (manner::is_yes(words) && request.scope.start < cx.turn && !is_changed);
        let is_called_off = words.iter().any(|word| word.is("cancel stop") && !profile.is_verb(word));
        let is_released = manner::is_go_ahead(words) || is_ordered;
        let needs_yes = is_doubted
            || (was_asked && is_called_off && !gives)
            || (profile.needs_yes && !is_confirmed)
            || ((request.needs_yes || is_repeat) && !is_released);
        match missing {
            _ if self.must_call => None,
            _ if is_done || (was_asked && manner::pauses(words) && !gives && !is_ordered) => Some(Step::Talk),
            Some(field) => Some(Step::Say(questions::ask(profile, field, !was_asked))),
            None if needs_yes && !profile.only_reads => Some(Step::Say(questions::read_back(profile, arguments))),
            None => None,
        }
    }

    /// On one line, and only their end if they are long.
    fn words_of(&self, turns: &[usize]) -> String {
        let words = turns.iter().flat_map(|turn| self.cx.text(*turn).source.split_whitespace());
        let line = words.collect::<Vec<_>>().join(" ");
        line[line.char_indices().nth_back(MAX_REQUEST_CHARS).map_or(0, |(at, _)| at)..].into()
    }
}

/// Whether a drafted value is in the caller's own words, some of which serve for nothing else.
fn is_quoted(value: &Value, said: &[Word], spare: &[Word]) -> bool {
    match value {
        Value::String(text) => {
            let words = Vec::from_iter(split(text).into_iter().filter(Word::is_content));
            let is_in = |list: &[Word], word: &Word| {
                shares_stem(list, word) || (word.is_acronym && list.iter().any(|own| own.text.starts_with(&word.text)))
            };
            words.iter().all(|word| is_in(said, word)) && words.iter().any(|word| is_in(spare, word))
        }
        Value::Array(values) => !values.is_empty() && values.iter().all(|value| is_quoted(value, said, spare)),
        Value::Object(fields) => fields.values().all(|value| value.is_number() || is_quoted(value, said, spare)),
        _ => false,
    }
}
