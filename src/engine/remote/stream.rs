//! From the bytes of a streamed chat completion to a thinker's pieces.

use serde_json::Value;

use crate::engine::job::{CallPiece, Completion, Ending, Usage};
use crate::engine::thinker::Piece;
use crate::functions::Tools;
use crate::speech::HiddenSpans;

const MAX_EVENT_BYTES: usize = 1 << 20;
/// For an endpoint that ignores the limit on tokens.
const MAX_REPLY_BYTES: usize = 256 << 10;
const MAX_EVENTS: usize = 1 << 18;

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
    calls: Vec<Call>,
    /// It has begun a call past the limit, as an endpoint that ignores `parallel_tool_calls` may.
    has_spare_calls: bool,
    finish_reason: Option<String>,
    usage: Usage,
    pub is_done: bool,
    pub pieces: Vec<Piece>,
}

struct Call {
    index: Option<u64>,
    id: Option<String>,
    arguments: String,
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
            calls: Vec::new(),
            has_spare_calls: false,
            finish_reason: None,
            usage: Usage::default(),
            is_done: false,
            pieces: Vec::new(),
        }
    }

    /// Says whether the bytes completed an event.
    pub fn push(&mut self, bytes: &[u8]) -> Result<bool, Failure> {
        let before = self.events;
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if self.line.len() + self.data.len() > MAX_EVENT_BYTES {
                return Err(format!("sent an event of more than {MAX_EVENT_BYTES} bytes").into());
            } else if piece.ends_with(b"\n") {
                self.end_line()?;
            }
        }
        Ok(self.events > before)
    }

    /// Once the stream has ended, by `[DONE]` or otherwise.
    pub fn finish(&mut self) -> Result<Ending, Failure> {
        if self.events == 0 {
            return Err("did not answer with a stream of events".into());
        } else if self.finish_reason.is_none() && !self.is_done {
            return Err("broke off its stream".into());
        }
        let out_of_tokens = match self.finish_reason.as_deref() {
            Some("error" | "abort") => return Err("gave up on the reply".into()),
            reason => reason == Some("length"),
        };
        if self.calls.is_empty() {
            self.pieces.push(Piece::Words(self.hidden.push("", true)));
        }
        if !out_of_tokens {
            self.close_call()?;
            if self.calls.is_empty() && (self.tools.must_call() || self.has_unparsed_call) {
                return Err("made no call that its server could parse; it may need tool calling turned on".into());
            }
        }
        Ok(Ending { out_of_tokens, usage: self.usage, ..Ending::default() })
    }

    fn end_line(&mut self) -> Result<(), Failure> {
        let line = std::mem::take(&mut self.line);
        if let Some(data) = line.strip_prefix(b"data:") {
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
        let text = choice["delta"]["content"].as_str().or(choice["delta"]["refusal"].as_str()).unwrap_or_default();
        // Words after a call could only be a guess at its result.
        if !text.is_empty() && self.calls.is_empty() && !self.has_unparsed_call {
            let mut words = self.hidden.push(text, false);
            let brace = words.find('{').filter(|_| self.shuns_braces);
            words.truncate(brace.unwrap_or(words.len()));
            self.pieces.push(Piece::Words(words));
            self.has_unparsed_call = brace.is_some() || (self.hidden.has_had_call && !self.tools.offered().is_empty());
        }
        for piece in choice["delta"]["tool_calls"].as_array().into_iter().flatten() {
            self.take_call(piece)?;
        }
        self.finish_reason = choice["finish_reason"].as_str().map(Into::into).or(self.finish_reason.take());
        (self.events, self.reply_bytes) = (self.events + 1, self.reply_bytes + text.len());
        if self.reply_bytes > MAX_REPLY_BYTES || self.events > MAX_EVENTS {
            return Err("went on past any limit on a reply".into());
        }
        Ok(())
    }

    fn take_call(&mut self, piece: &Value) -> Result<(), Failure> {
        let (index, id) = (piece["index"].as_u64(), piece["id"].as_str().filter(|id| !id.is_empty()));
        let name = piece["function"]["name"].as_str().filter(|name| !name.is_empty());
        // Some servers give every call one index, and tell them apart by id.
        let has_new_id = |call: &Call| name.is_some() && id.is_some() && id != call.id.as_deref();
        let is_new = self.calls.last().is_none_or(|last| last.index != index || has_new_id(last));
        self.has_spare_calls |= is_new && self.calls.len() == self.tools.max_calls();
        if self.has_spare_calls {
            return Ok(());
        } else if is_new {
            let name = name.ok_or("sent a part of a call out of order")?;
            if !self.tools.callable().into_iter().any(|place| self.tools.declared[place].name == name) {
                return Err(Failure { cause: "called a function that it was not offered".into(), quote: name.into() });
            }
            self.close_call()?;
            self.calls.push(Call { index, id: id.map(Into::into), arguments: String::new() });
            self.pieces.push(Piece::Call(CallPiece::Name(name.into())));
        }
        match &piece["function"]["arguments"] {
            Value::Null => {}
            Value::String(text) => self.add_arguments(text),
            whole => self.add_arguments(&whole.to_string()),
        }
        Ok(())
    }

    fn add_arguments(&mut self, text: &str) {
        self.calls.last_mut().into_iter().for_each(|call| call.arguments += text);
        self.reply_bytes += text.len();
        self.pieces.push(Piece::Call(CallPiece::Arguments(text.into())));
    }

    fn close_call(&mut self) -> Result<(), Failure> {
        match self.calls.last().map(|call| call.arguments.trim()) {
            Some("") => self.add_arguments("{}"),
            Some(text) if !serde_json::from_str::<Value>(text).is_ok_and(|value| value.is_object()) => {
                return Err("made a call whose arguments are no JSON object".into());
            }
            _ => {}
        }
        Ok(())
    }
}

/// The message of an error, in any of the shapes that servers give it.
pub fn complaint(body: &Value) -> Option<String> {
    [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]]
        .into_iter()
        .find_map(|message| Some(message.as_str()?.into()))
}
