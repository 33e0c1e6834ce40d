//! Calls for a thinker that cannot be trusted to make them.
//!
//! Shown a list of functions, a small model calls one for any question or for none, and makes its arguments up. So rules
//! find what the caller has asked for and which values they have given. The thinker is asked only for what rules cannot
//! do: to name a request's topic, and to pick free text out of it.

mod candidates;
mod filling;
mod questions;
mod requests;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value};

use super::field::{Field, Kind};
use super::grounding::ground;
use super::profile::Profile;
use super::reading::words::{Word, shares_stem, split};
use super::record::{Record, Speaker};
use super::{Tool, Tools, manner};
use filling::{Filling, asked_field};
use requests::{CLEAR, Request, Requests};

const MAX_REQUEST_CHARS: usize = 1000;

pub struct Planner {
    record: Record,
    tools: Tools,
    topics: Option<Vec<f32>>,
    /// What the thinker has written, by the tool's name.
    drafts: Vec<(String, Value)>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// The thinker is to give the probability of each declared tool's topic, for these words.
    FindTopic(String),
    /// It is to write arguments for this tool from these words. The tool has only the fields that are still empty.
    Draft(Box<Tool>, String),
    Call(Vec<(String, Value)>),
    Ask(String),
    /// It is to answer in its own words.
    Talk,
}

impl Planner {
    pub fn new(record: Record, tools: Tools) -> Self {
        Self { record, tools, topics: None, drafts: Vec::new() }
    }

    pub fn take_topics(&mut self, topics: Vec<f32>) {
        self.topics = Some(topics);
    }

    pub fn take_draft(&mut self, name: String, arguments: Value) {
        self.drafts.push((name, arguments));
    }

    pub fn next(&self) -> Step {
        let (record, callable, must_call) = (&self.record, self.tools.callable(), self.tools.must_call());
        let turn = record.last_said().unwrap_or(0);
        let later = &record.turns[turn + 1..];
        if !must_call
            && (turn == 0
                || later.last().is_some_and(|last| last.speaker == Speaker::Assistant || last.text.words.is_empty()))
        {
            return Step::Talk;
        }
        let profiles = Vec::from_iter(self.tools.declared.iter().map(|tool| Profile::new(tool, record.instructions())));
        let mut open = Requests::find(record, &profiles, self.topics.as_deref().unwrap_or_default()).open;
        open.retain(|request| callable.contains(&request.tool));
        let mut due = self.due(&profiles, &open, turn);
        let is_clear = due.iter().any(|request| request.strength >= CLEAR || request.last < turn)
            || (must_call && callable.len() == 1);
        if !is_clear && self.topics.is_none() && (later.is_empty() || must_call) {
            return Step::FindTopic(self.words_of([turn].into_iter().filter(|turn| *turn > 0)));
        }
        if due.is_empty() && must_call {
            let chance =
                |tool: &usize| self.topics.as_ref().and_then(|topics| topics.get(*tool).copied()).unwrap_or(0.0);
            let tool = open
                .first()
                .map(|open| open.tool)
                .or(callable.iter().copied().max_by(|a, b| chance(a).total_cmp(&chance(b))));
            due.extend(tool.map(|tool| Request { tool, start: turn, last: turn, strength: 0.0, needs_yes: false }));
        }
        let (mut calls, mut question) = (Vec::new(), None);
        for request in due {
            match self.pursue(&profiles[request.tool], request, turn) {
                Step::Call(more) => calls.extend(more),
                Step::Ask(own) => question = question.or(Some(own)),
                Step::Talk => {}
                other => return other,
            }
        }
        calls.truncate(self.tools.max_calls());
        match question.filter(|_| later.is_empty()) {
            _ if !calls.is_empty() => Step::Call(calls),
            Some(question) => Step::Ask(question),
            None => Step::Talk,
        }
    }

    /// The requests that the caller's last turn makes or carries on.
    fn due(&self, profiles: &[Profile], open: &[Request], turn: usize) -> Vec<Request> {
        let (record, words) = (&self.record, &self.record.turns[turn].text.words);
        let called = |tool: usize, turns: std::ops::Range<usize>| {
            record.turns[turns]
                .iter()
                .any(|turn| turn.call.as_ref().is_some_and(|call| call.name == profiles[tool].tool.name))
        };
        let gives = |request: &Request| Filling::new(record, &profiles[request.tool], request.start).has_from(turn);
        let before = record.turns[..turn].iter().rposition(|turn| turn.speaker == Speaker::Caller).unwrap_or(0);
        // "Yes, book it" just after the booking asks for no second one.
        let is_repeat = |own: &Request| {
            !profiles[own.tool].only_reads
                && called(own.tool, before..turn)
                && !gives(own)
                && !manner::follows_up(words)
        };
        let made: Vec<Request> = open.iter().filter(|own| own.last == turn && !is_repeat(own)).copied().collect();
        if !made.is_empty() || manner::holds_back(words) {
            return made;
        }
        let was_asked = |own: &Request| {
            record.question_before(turn).is_some_and(|question| asked_field(question, &profiles[own.tool]).is_some())
        };
        let is_reply = !manner::asks_to_know(words) && !manner::pauses(words) && !manner::is_thanks(words);
        let carries_on = |own: &&Request| own.last < turn && (gives(own) || manner::is_yes(words));
        let carried = open.iter().find(carries_on).or(open.first().filter(|own| {
            self.topics.is_some() && is_reply && was_asked(own) && self.wants_draft(&profiles[own.tool])
        }));
        if let Some(request) = carried {
            return vec![*request];
        }
        let unasked = |tool, start| Request { tool, start, last: before, strength: 1.0, needs_yes: false };
        let tools = || self.tools.callable().into_iter().filter(|tool| !called(*tool, turn..record.turns.len()));
        let again = tools()
            .filter(|tool| manner::follows_up(words) && called(*tool, before..turn))
            .map(|tool| unasked(tool, turn))
            .find(gives);
        // A caller who has given most of an act's details may never have named it.
        let is_implied = |request: &Request| {
            let (profile, filling) =
                (&profiles[request.tool], Filling::new(record, &profiles[request.tool], request.start));
            let required = || (0..profile.fields.len()).filter(|place| profile.fields[*place].is_required);
            let given = required().filter(|place| filling.has(*place)).count();
            let is_answer =
                record.question_before(turn).is_some() && manner::is_yes(words) && given == required().count();
            !profile.only_reads
                && profile.creates()
                && given >= 3.max(required().count().div_ceil(2))
                && (filling.has_from(turn) || is_answer)
                && !called(request.tool, 0..turn)
        };
        let implied = || tools().map(|tool| Request { needs_yes: true, ..unasked(tool, turn) }).find(is_implied);
        Vec::from_iter(again.or_else(implied))
    }

    fn wants_draft(&self, profile: &Profile) -> bool {
        profile
            .fields
            .iter()
            .any(|field| field.is_required && matches!(field.kind, Kind::Choice | Kind::List | Kind::Object))
    }

    /// The next thing to do for one request.
    fn pursue(&self, profile: &Profile, request: Request, turn: usize) -> Step {
        let (record, name, must_call) = (&self.record, &profile.tool.name, self.tools.must_call());
        let mut filling = Filling::new(record, profile, request.start);
        let words = &record.turns[turn].text.words;
        let earlier = record.turns[..request.start]
            .iter()
            .rev()
            .take(3)
            .find_map(|turn| turn.call.as_ref().filter(|call| call.name == *name));
        let repeated = earlier
            .filter(|_| filling.has_from(request.start) && manner::follows_up(&record.turns[request.start].text.words));
        let repeated = repeated.map(|call| call.parsed_arguments()).unwrap_or_default();
        for (place, field) in profile.fields.iter().enumerate() {
            let known = repeated.get(field.name).or(field.schema.get("default").filter(|_| field.is_required));
            if let Some(value) = known
                .or(Some(field.choices()).filter(|all| all.len() == 1).map(|all| &all[0]))
                .filter(|_| !filling.has(place))
            {
                filling.set(place, value.clone(), 0);
            }
        }
        let values = profile
            .fields
            .iter()
            .enumerate()
            .filter_map(|(place, field)| Some((field.name.into(), filling.value(place, field)?)));
        let mut arguments: Map<String, Value> = values.collect();

        let asked = record.question_before(turn).and_then(|question| asked_field(question, profile));
        let is_for_thinker = |place: usize, field: &Field| match field.kind {
            _ if arguments.contains_key(field.name) => false,
            _ if must_call => field.is_required,
            // It would pick one whatever was said, so it does only when the caller has been asked.
            Kind::Choice => asked == Some(place) && !filling.has_from(turn) && words.iter().any(Word::is_content),
            Kind::Text | Kind::Translated | Kind::Place | Kind::List | Kind::Object => {
                field.is_required || profile.fields.len() == 1
            }
            _ => false,
        };
        let empty: Vec<&Field> = profile
            .fields
            .iter()
            .enumerate()
            .filter(|(place, field)| is_for_thinker(*place, field))
            .map(|(_, field)| field)
            .collect();
        let is_spare = |place: usize, at: usize, word: &Word| {
            word.is_content()
                && !profile.knows(word)
                && !profile.is_verb(word)
                && !filling.used.iter().any(|(own, words)| *own == place && words.contains(&at))
        };
        let spare = |place: usize| {
            record.turns[place]
                .text
                .words
                .iter()
                .enumerate()
                .filter(move |(at, word)| is_spare(place, *at, word))
                .map(|(_, word)| word)
        };
        let is_source = |place: &usize| {
            let words = &record.turns[*place].text.words;
            let is_aside = *place > request.start
                && (manner::asks_to_know(words) || manner::is_yes(words) || manner::holds_back(words));
            record.turns[*place].speaker == Speaker::Caller && !is_aside && spare(*place).next().is_some()
        };
        let sources: Vec<usize> = (request.start..=turn).filter(is_source).collect();
        let has_no_list = profile.tool.parameters.get("properties").is_none();
        if has_no_list || (!empty.is_empty() && (must_call || !sources.is_empty())) {
            let partial = profile.tool.with_only(&Vec::from_iter(empty.iter().map(|field| field.name)));
            let Some((_, draft)) = self.drafts.iter().find(|(own, _)| own == name) else {
                return Step::Draft(
                    partial.into(),
                    self.words_of(if sources.is_empty() { vec![turn] } else { sources }),
                );
            };
            let spare: Vec<Word> = sources.iter().flat_map(|place| spare(*place)).cloned().collect();
            let said = split(&self.words_of(sources));
            for (key, value) in draft.as_object().into_iter().flatten() {
                let grounded =
                    ground(&partial, Value::Object([(key.clone(), value.clone())].into_iter().collect()), record);
                let is_choice = empty.iter().any(|field| field.name == key && field.kind == Kind::Choice);
                let value = grounded.arguments.get(key).filter(|value| {
                    must_call || is_choice || (grounded.missing.is_empty() && is_quoted(value, &said, &spare))
                });
                arguments.extend(value.map(|value| (key.clone(), value.clone())));
            }
        }

        let in_order =
            profile.fields.iter().filter_map(|field| Some((field.name.into(), arguments.get(field.name)?.clone())));
        let arguments = Value::Object(if has_no_list { arguments.clone() } else { in_order.collect() });
        let is_paused = manner::pauses(words) && !filling.has_from(turn) && request.last < turn;
        let is_confirmed = manner::is_yes(words) || (request.last == turn && request.start < turn);
        let is_changed = filling.has_from(turn) && request.start < turn;
        let missing = profile.fields.iter().find(|field| field.is_required && arguments.get(field.name).is_none());
        let lead = questions::lead(profile);
        let is_first = !record.turns[request.start..]
            .iter()
            .any(|turn| turn.speaker == Speaker::Assistant && turn.text.source.trim_start().starts_with(&lead));
        match missing {
            _ if must_call => {}
            _ if is_paused => return Step::Talk,
            Some(field) => return Step::Ask(questions::ask(profile, field, is_first)),
            None if (profile.needs_yes && (!is_confirmed || is_changed && !manner::is_request(words)))
                || (request.needs_yes && !is_confirmed) =>
            {
                return Step::Ask(questions::read_back(profile, &arguments));
            }
            None => {}
        }
        let others = filling.others.iter().rev().filter(|_| profile.only_reads).map(|(place, value)| {
            let mut arguments = arguments.clone();
            arguments[profile.fields[*place].name] = value.clone();
            arguments
        });
        Step::Call([arguments.clone()].into_iter().chain(others).map(|arguments| (name.clone(), arguments)).collect())
    }

    /// On one line, and only their end if they are long.
    fn words_of(&self, turns: impl IntoIterator<Item = usize>) -> String {
        let words = turns.into_iter().flat_map(|turn| self.record.turns[turn].text.source.split_whitespace());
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
