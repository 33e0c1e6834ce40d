//! One reply from start to end. It may take several prompts, since no call goes out until it is held to what was said.

use serde_json::Value;

use super::emitter::{Emitter, Piece};
use crate::engine::job::{CallPiece, Completion, Ending, Message, Role, Usage};
use crate::engine::message::Item;
use crate::functions::{Call, Grounded, Planner, Record, Speaker, Step, Tool, ground, is_refused};
use crate::models::llama::Chat;
use crate::models::roles::{Prompt, Text};
use crate::text::spaced;

pub struct Reply {
    completion: Completion,
    caller: Caller,
    emitter: Emitter,
    /// The calls of the latest generation, each a name and its arguments.
    drafts: Vec<(String, String)>,
    usage: Usage,
}

/// Who decides on calls.
enum Caller {
    Nobody,
    Thinker(Record),
    Planner(Planner),
}

/// What a reply needs of the thinker.
pub enum Need {
    /// With any calls to the tools at these places.
    Words(Vec<usize>),
    /// Arguments for a tool, from a request.
    Draft(Box<Tool>, String),
}

impl Reply {
    pub fn new(completion: Completion, chat: &Chat) -> Self {
        let caller = match completion.tools.offered() {
            [] => Caller::Nobody,
            _ if chat.call_style.is_planned() => {
                let (tools, similarity) = (completion.tools.clone(), chat.similarity.clone());
                Caller::Planner(Planner::new(Record::brief(turns(&completion.messages)), tools, similarity))
            }
            _ => Caller::Thinker(Record::new(turns(&completion.messages))),
        };
        let emitter = Emitter::new(completion.delivery);
        Self { completion, caller, emitter, drafts: Vec::new(), usage: Usage::default() }
    }

    /// With the tokens that are left.
    pub fn completion(&self) -> Completion {
        Completion {
            max_tokens: self.completion.max_tokens.saturating_sub(self.usage.output_tokens),
            ..self.completion.clone()
        }
    }

    pub fn start(&mut self, prompt: Option<Prompt>, out: &mut Vec<Item<Text>>) {
        self.emitter.start(|| prompt.unwrap_or_default(), out);
    }

    pub fn send(&mut self, piece: Piece, out: &mut Vec<Item<Text>>) {
        self.emitter.send(piece, out);
    }

    /// Takes the end of a generation, and says whether there is more to do.
    pub fn take_generated(
        &mut self,
        drafts: Vec<(String, String)>,
        usage: Usage,
        is_cut: bool,
        out: &mut Vec<Item<Text>>,
    ) -> bool {
        self.usage = Usage { output_tokens: self.usage.output_tokens + usage.output_tokens, ..usage };
        if is_cut || drafts.is_empty() {
            // A client sees that a call was begun, but no value that has not been checked.
            drafts.into_iter().for_each(|(name, _)| self.send(Piece::Call(CallPiece::Name(name)), out));
            self.finish(is_cut, out);
            return false;
        }
        self.drafts = drafts;
        true
    }

    /// Gives what it needs next, or else finishes.
    pub fn advance(&mut self, chat: &Chat, out: &mut Vec<Item<Text>>) -> Option<Need> {
        let drafts = std::mem::take(&mut self.drafts).into_iter();
        let mut drafts = drafts
            .map(|(name, arguments)| (name, serde_json::from_str::<Value>(&arguments).unwrap_or_default()))
            .peekable();
        let tools = self.completion.tools.clone();
        match std::mem::replace(&mut self.caller, Caller::Nobody) {
            Caller::Nobody => return Some(Need::Words(Vec::new())),
            Caller::Thinker(record) if drafts.peek().is_none() => {
                self.caller = Caller::Thinker(record);
                return Some(Need::Words(tools.callable()));
            }
            Caller::Thinker(record) => {
                let (mut calls, mut faults) = (Vec::new(), Vec::new());
                for (name, draft) in drafts {
                    let Some(tool) = tools.declared.iter().find(|tool| tool.name == name) else { continue };
                    let Grounded { arguments, missing } = ground(tool, draft, &record);
                    match fault(is_refused(tool, &record), &missing).filter(|_| !tools.must_call()) {
                        Some(fault) => faults.push(failed_call(name, fault)),
                        None => calls.push((name, arguments)),
                    }
                }
                // After the results of the sound calls, it gets another chance at the rest.
                if calls.is_empty() {
                    self.completion.messages.extend(faults);
                    return Some(Need::Words(Vec::new()));
                }
                self.send_calls(calls, usize::MAX, chat, out);
            }
            Caller::Planner(mut planner) => {
                drafts.for_each(|(name, arguments)| planner.take_draft(name, arguments));
                let need = match planner.next() {
                    Step::Draft(tool, request) => Need::Draft(tool, request),
                    Step::Talk => {
                        // Drafts that came to nothing are not charged to the reply.
                        self.usage.output_tokens = 0;
                        return Some(Need::Words(Vec::new()));
                    }
                    Step::Say(words) => {
                        self.send_words(&words, chat, out);
                        return None;
                    }
                    Step::Call(calls) => {
                        let tokens = calls.iter().map(|(_, arguments)| count(chat, &spaced(arguments))).sum();
                        self.usage.output_tokens = self.completion.max_tokens.min(tokens);
                        self.send_calls(calls, self.completion.max_tokens, chat, out);
                        return None;
                    }
                };
                self.caller = Caller::Planner(planner);
                return Some(need);
            }
        }
        None
    }

    /// Sends as many of its words as the token limit allows, and finishes.
    fn send_words(&mut self, words: &str, chat: &Chat, out: &mut Vec<Item<Text>>) {
        let ends = Vec::from_iter(words.match_indices(' ').map(|(at, _)| at).chain([words.len()]));
        let fitting = ends.partition_point(|end| count(chat, &words[..*end]) <= self.completion.max_tokens);
        let end = ends[..fitting].last().copied().unwrap_or(0);
        self.usage.output_tokens = count(chat, &words[..end]);
        self.send(Piece::Words(words[..end].into()), out);
        self.finish(end < words.len(), out);
    }

    /// Sends at most `allowance` tokens of arguments, and finishes.
    fn send_calls(
        &mut self,
        calls: Vec<(String, Value)>,
        mut allowance: usize,
        chat: &Chat,
        out: &mut Vec<Item<Text>>,
    ) {
        for (name, arguments) in calls {
            let arguments = spaced(&arguments);
            self.send(Piece::Call(CallPiece::Name(name)), out);
            let Some(left) = allowance.checked_sub(count(chat, &arguments)) else { return self.finish(true, out) };
            allowance = left;
            for piece in arguments.split_inclusive(": ") {
                self.send(Piece::Call(CallPiece::Arguments(piece.into())), out);
            }
        }
        self.finish(false, out);
    }

    fn finish(&mut self, out_of_tokens: bool, out: &mut Vec<Item<Text>>) {
        self.emitter.finish(Ending { out_of_tokens, usage: self.usage, ..Ending::default() }, out);
    }
}

fn count(chat: &Chat, text: &str) -> usize {
    chat.encode_text(text).map_or(0, |tokens| tokens.len())
}

fn turns(messages: &[Message]) -> impl Iterator<Item = (Speaker, &str, Option<&Call>)> {
    messages.iter().map(|message| {
        let speaker = match message.role {
            Role::System => Speaker::Instructions,
            Role::User => Speaker::Caller,
            Role::Assistant => Speaker::Assistant,
            Role::Tool => Speaker::Function,
        };
        let words = if message.text.is_empty() { &message.transcript } else { &message.text };
        (speaker, words.as_str(), message.call.as_ref())
    })
}

/// What the thinker is told in place of a result.
fn fault(is_refused: bool, missing: &[String]) -> Option<String> {
    match missing.first() {
        _ if is_refused => {
            Some("Not done, since the user does not want it now. Say briefly that you will wait.".into())
        }
        Some(name) => Some(format!("Not done, since the user has not given the {name}. Ask the user for the {name}.")),
        None => None,
    }
}

/// Without its arguments, which the thinker would otherwise say back as if they were true.
fn failed_call(name: String, fault: String) -> Message {
    let call = Call { id: "unchecked".into(), name, arguments: "{}".into(), extra: None };
    Message { call: Some(call), ..Message::new(Role::Tool, fault) }
}
