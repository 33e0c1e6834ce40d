//! From the bytes of a streamed chat completion to a thinker's pieces.

use serde_json::Value;

use super::calls::Calls;
use crate::engine::job::{Completion, Ending, Usage};
use crate::engine::thinker::Piece;
use crate::functions::Tools;
use crate::speech::HiddenSpans;

const MAX_EVENT_BYTES: usize = 1 << 20;
/// For an endpoint that ignores the limit on tokens.
const MAX_REPLY_BYTES: usize = 256 << 10;
const MAX_EVENTS: usize = 1 << 18;
const SPENT: &str = "used up the reply's tokens before it said anything; if it reasons first, turn that off in \
    remote.extra_body, or raise session.max_reply_tokens";

/// Why a request failed. Only the cause is logged, since the endpoint's own words may quote the conversation.
#[derive(Debug)]
pub struct Failure {
    pub cause: String,
    pub quote: String,
}

impl<T: Into<String>> From<T> for Failure {
    fn from(cause: T) -> Self {
        Self { cause: cause.into(), quote: String::new() }
    }
}

pub struct Stream<'a> {
    tools: &'a Tools,
    line: Vec<u8>,
    /// The data of the event whose lines are coming.
    data: Vec<u8>,
    events: usize,
    reply_bytes: usize,
    hidden: HiddenSpans,
    /// A server that cannot parse its model's calls passes them on as words.
    has_unparsed_call: bool,
    /// The reply is spoken and may call, so JSON in it can only be such a call.
    shuns_braces: bool,
    has_words: bool,
    calls: Calls<'a>,
    /// How many events have added something, if only reasoning.
    signs_of_life: usize,
    finish_reason: Option<String>,
    usage: Usage,
    pub is_done: bool,
    pub pieces: Vec<Piece>,
}

impl<'a> Stream<'a> {
    pub fn new(Completion { tools, delivery, .. }: &'a Completion, opens_reasoning: bool) -> Self {
        Self {
            tools,
            line: Vec::new(),
            data: Vec::new(),
            events: 0,
            reply_bytes: 0,
            hidden: HiddenSpans::after_prompt(if opens_reasoning { "<think>" } else { "" }),
            has_unparsed_call: false,
            shuns_braces: delivery.is_some() && !tools.declared.is_empty(),
            has_words: false,
            calls: Calls::new(tools),
            signs_of_life: 0,
            finish_reason: None,
            usage: Usage::default(),
            is_done: false,
            pieces: Vec::new(),
        }
    }

    /// Says whether the bytes took the reply any further.
    pub fn push(&mut self, bytes: &[u8]) -> Result<bool, Failure> {
        let before = self.signs_of_life;
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if self.line.len() + self.data.len() > MAX_EVENT_BYTES {
                return Err(format!("sent an event of more than {MAX_EVENT_BYTES} bytes").into());
            } else if piece.ends_with(b"\n") {
                self.end_line()?;
            }
        }
        Ok(self.signs_of_life > before)
    }

    /// Once the stream has ended, by `[DONE]` or otherwise.
    pub fn finish(&mut self) -> Result<Ending, Failure> {
        if self.events == 0 {
            return Err("did not answer with a stream of events".into());
        } else if self.finish_reason.is_none() && !self.is_done {
            return Err("broke off its stream".into());
        }
        let [out_of_tokens, is_filtered] = match self.finish_reason.as_deref() {
            Some("error" | "abort") => return Err("gave up on the reply".into()),
            reason => ["length", "content_filter"].map(|own| reason == Some(own)),
        };
        if self.calls.is_empty() {
            let rest = self.hidden.push("", true);
            self.say(rest);
        }
        if !out_of_tokens && !is_filtered {
            self.calls.finish(&mut self.pieces)?;
            if self.calls.is_empty() && (self.tools.must_call() || self.has_unparsed_call) {
                return Err("made no call that its server could parse; it may need tool calling turned on".into());
            }
        }
        match (self.has_words || !self.calls.is_empty() || is_filtered, out_of_tokens) {
            (true, _) => Ok(Ending { out_of_tokens, is_filtered, usage: self.usage, ..Ending::default() }),
            (false, true) => Err(SPENT.into()),
            (false, false) => Err("gave an empty reply".into()),
        }
    }

    fn say(&mut self, words: String) {
        self.has_words |= !words.trim().is_empty();
        self.pieces.push(Piece::Words(words));
    }

    fn end_line(&mut self) -> Result<(), Failure> {
        let line = std::mem::take(&mut self.line);
        if let Some(data) = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).strip_prefix(b"data:") {
            self.data.extend(data);
        } else if line.trim_ascii().is_empty() {
            match std::mem::take(&mut self.data).trim_ascii() {
                b"" => {}
                _ if self.is_done => {}
                b"[DONE]" => self.is_done = true,
                data => self.take(&serde_json::from_slice(data).map_err(|_| "sent an event that is not JSON")?)?,
            }
        }
        Ok(())
    }

    /// Reasoning that comes in a field of its own is passed over.
    fn take(&mut self, event: &Value) -> Result<(), Failure> {
        if !event["error"].is_null() || event["object"] == "error" {
            return Err(Failure { cause: "failed in mid-reply".into(), quote: complaint(event).unwrap_or_default() });
        }
        let (choice, usage) = (&event["choices"][0], &event["usage"]);
        let count = |value: &Value| value.as_u64().unwrap_or(0).min(u32::MAX.into()) as usize;
        if usage.is_object() {
            self.usage = Usage {
                input_tokens: count(&usage["prompt_tokens"]),
                cached_tokens: count(&usage["prompt_tokens_details"]["cached_tokens"]),
                output_tokens: count(&usage["completion_tokens"]),
            };
        }
        let (delta, bytes_before) = (&choice["delta"], self.reply_bytes);
        let text = words(delta);
        // Words after a call could only be a guess at its result.
        if !text.is_empty() && self.calls.is_empty() && !self.has_unparsed_call {
            let mut words = self.hidden.push(&text, false);
            let brace = words.find('{').filter(|_| self.shuns_braces);
            words.truncate(brace.unwrap_or(words.len()));
            self.say(words);
            self.has_unparsed_call = brace.is_some() || (self.hidden.has_had_call && !self.tools.offered().is_empty());
        }
        for piece in delta["tool_calls"].as_array().into_iter().flatten() {
            self.reply_bytes += self.calls.take(piece, &mut self.pieces)?;
        }
        self.finish_reason = choice["finish_reason"].as_str().map(Into::into).or(self.finish_reason.take());
        (self.events, self.reply_bytes) = (self.events + 1, self.reply_bytes + text.len());
        let is_filled = |key: &&str| ![Value::Null, "".into(), Value::Array(Vec::new())].contains(&delta[key]);
        let may_reason = ["reasoning_content", "reasoning", "reasoning_details", "content"].iter().any(is_filled);
        self.signs_of_life += usize::from(self.reply_bytes > bytes_before || may_reason);
        if self.reply_bytes > MAX_REPLY_BYTES || self.events > MAX_EVENTS {
            return Err("went on past any limit on a reply".into());
        }
        Ok(())
    }
}

/// Mistral's content is a list of parts when it reasons.
fn words(delta: &Value) -> String {
    match &delta["content"] {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::Array(parts) => {
            parts.iter().filter(|part| part["type"] == "text").filter_map(|part| part["text"].as_str()).collect()
        }
        _ => delta["refusal"].as_str().unwrap_or_default().into(),
    }
}

/// The message of an error, in any of the shapes that servers give it.
pub fn complaint(body: &Value) -> Option<String> {
    [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]]
        .into_iter()
        .find_map(|message| Some(message.as_str()?.into()))
}
