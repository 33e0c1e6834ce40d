//! Follows a server's events: what it has said and called, and what is still to come from it.

use serde_json::{Value, json};

use super::scenario::{Scenario, Script};
use super::transcript::{Entry, FunctionCall};
use crate::client::check_status;

pub struct Progress<'a> {
    scenario: &'a Scenario,
    script: &'a Script,
    pub transcript: Vec<Entry>,
    line: usize,
    /// Items with results, to be sent.
    pub outputs: Vec<Value>,
    pub failure: Option<anyhow::Error>,
    /// Since the line began, the server has taken a turn of the caller's.
    pub has_noticed: bool,
    /// A function has returned, and no response has begun since.
    pub has_unread_result: bool,
    pub untranscribed: usize,
    is_hearing: bool,
    is_response_due: bool,
    open_responses: usize,
}

impl<'a> Progress<'a> {
    pub fn new(scenario: &'a Scenario, script: &'a Script) -> Self {
        Self {
            scenario,
            script,
            transcript: Vec::new(),
            line: 0,
            outputs: Vec::new(),
            failure: None,
            has_noticed: false,
            has_unread_result: false,
            untranscribed: 0,
            is_hearing: false,
            is_response_due: false,
            open_responses: 0,
        }
    }

    pub fn begin_line(&mut self, text: &str) {
        self.transcript.push(Entry::Said { text: text.into() });
        (self.line, self.has_noticed, self.untranscribed) = (self.line + 1, false, 0);
    }

    pub fn expect_response(&mut self) {
        (self.is_response_due, self.has_noticed) = (true, true);
    }

    pub fn is_busy(&self) -> bool {
        self.is_hearing || self.is_response_due || self.open_responses > 0
    }

    /// With `detects_turns`, the server answers a turn without being asked.
    pub fn handle(&mut self, event: &Value, detects_turns: bool) {
        match event["type"].as_str().unwrap_or_default() {
            "input_audio_buffer.speech_started" => self.is_hearing = true,
            "input_audio_buffer.speech_stopped" => self.is_hearing = false,
            "input_audio_buffer.committed" => {
                self.untranscribed += 1;
                if detects_turns {
                    self.expect_response();
                }
            }
            "conversation.item.input_audio_transcription.completed"
            | "conversation.item.input_audio_transcription.failed" => {
                let text = event["transcript"].as_str().unwrap_or_default().trim();
                self.untranscribed = self.untranscribed.saturating_sub(1);
                // A turn with no words may get no reply.
                self.is_response_due &= !(detects_turns && text.is_empty() && self.untranscribed == 0);
                self.transcript.push(Entry::Heard { text: text.into() });
            }
            "response.created" => {
                (self.is_response_due, self.has_unread_result) = (false, false);
                self.open_responses += 1;
            }
            "response.done" => {
                self.open_responses = self.open_responses.saturating_sub(1);
                self.failure = self.failure.take().or(check_status(event).err());
                event["response"]["output"].as_array().into_iter().flatten().for_each(|item| self.note(item));
            }
            _ => {}
        }
    }

    fn note(&mut self, item: &Value) {
        if item["type"] != "function_call" {
            let parts = item["content"].as_array().into_iter().flatten();
            let text: String = parts.filter_map(|part| part["transcript"].as_str().or(part["text"].as_str())).collect();
            self.transcript.extend((!text.is_empty()).then_some(Entry::Replied { text }));
        } else if item["status"].as_str().is_none_or(|status| status == "completed") {
            let [name, arguments] = ["name", "arguments"].map(|key| item[key].as_str().unwrap_or_default());
            let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.into());
            let result = self.scenario.result(self.script, name);
            let output = result.as_str().map_or_else(|| result.to_string(), String::from);
            self.outputs.push(json!({"type": "function_call_output", "call_id": item["call_id"], "output": output}));
            self.has_unread_result = true;
            self.transcript.push(Entry::Called(FunctionCall { name: name.into(), arguments, result, line: self.line }));
        }
    }
}
