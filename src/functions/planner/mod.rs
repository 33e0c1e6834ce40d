//! Calls for a thinker that cannot be trusted to make them.
//!
//! Shown a list of functions, a small model calls one for any question or for none, and makes its arguments up. So a
//! sentence encoder and rules find what the caller has asked for ([`requests`]) and which values they have given
//! ([`filling`]). The thinker is asked only to pick out free text ([`pursuit`]).

mod candidates;
mod choices;
mod context;
mod filling;
mod glossary;
mod implied;
mod intent;
mod pursuit;
mod questions;
mod reports;
mod requests;
mod results;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::Value;

use super::profile::Profile;
use super::record::{Record, Speaker};
use super::{Similarity, Tool, Tools, manner};
use context::Context;
use pursuit::Pursuit;
use requests::Ranker;

pub struct Planner {
    record: Record,
    tools: Tools,
    similarity: Arc<dyn Similarity>,
    /// What the thinker has written, by the tool's name.
    drafts: Vec<(String, Value)>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// The thinker is to write arguments for this tool from these words. The tool has only the fields that are empty.
    Draft(Box<Tool>, String),
    Call(Vec<(String, Value)>),
    /// A question, or a report of a result.
    Say(String),
    /// It is to answer in its own words.
    Talk,
}

impl Planner {
    pub fn new(record: Record, tools: Tools, similarity: Arc<dyn Similarity>) -> Self {
        Self { record, tools, similarity, drafts: Vec::new() }
    }

    pub fn take_draft(&mut self, name: String, arguments: Value) {
        self.drafts.push((name, arguments));
    }

    pub fn next(&self) -> Step {
        let (record, callable, must_call) = (&self.record, self.tools.callable(), self.tools.must_call());
        let cx = Context { record, similarity: &*self.similarity, turn: record.last_said().unwrap_or(0) };
        let latest = record.turns[cx.turn + 1..].last();
        let is_answered = latest.is_some_and(|last| last.speaker == Speaker::Assistant || last.text.words.is_empty());
        if !must_call && (cx.turn == 0 || is_answered) {
            return Step::Talk;
        }
        let profiles = Vec::from_iter(self.tools.declared.iter().map(|tool| Profile::new(tool, record.instructions())));
        let ranker = Ranker::new(cx, &profiles, &callable);
        let mut due = ranker.due();
        if due.is_empty() && must_call {
            due.extend(ranker.likeliest());
        }
        let (mut calls, mut question) = (Vec::new(), None);
        for request in &due {
            let profile = &profiles[request.tool];
            let draft = self.drafts.iter().find(|(name, _)| *name == profile.tool.name).map(|(_, draft)| draft);
            match Pursuit::new(cx, profile, request, must_call).next(draft) {
                Step::Call(more) => calls.extend(more),
                Step::Say(own) => question = question.or(Some(own)),
                Step::Talk => {}
                draft @ Step::Draft(..) => return draft,
            }
        }
        calls.dedup();
        calls.truncate(self.tools.max_calls());
        let report = || {
            // The caller may have gone on speaking before it was told.
            let told = record.turns.iter().rposition(|turn| turn.speaker == Speaker::Assistant).unwrap_or(0);
            let untold = Vec::from_iter(record.turns[told..].iter().filter(|turn| turn.call.is_some()));
            let [result] = untold[..] else { return None };
            if latest.is_none() && (manner::asks_to_know(cx.words())) {
                return None;
            }
            let profile =
                profiles.iter().find(|own| result.call.as_ref().is_some_and(|call| call.name == own.tool.name))?;
            reports::report(&result.data, profile.only_reads).filter(|_| record.is_english())
        };
        match question.filter(|_| latest.is_none()).or_else(report) {
            _ if !calls.is_empty() => Step::Call(calls),
            Some(words) => Step::Say(words),
            None => Step::Talk,
        }
    }
}
