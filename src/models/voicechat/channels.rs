//! The thinker's two channels of tokens. The text opens and ends its turns, and the other carries calls and results.

use std::collections::VecDeque;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::functions::{MAX_CALLS, Tool};
use crate::models::error::ModelError;
use crate::models::roles::{DuplexFrame, DuplexUnit, Turn, WrittenCalls};
use crate::text::spaced;

pub const BOS: u32 = 1;
pub const EOS: u32 = 2;
pub const PAD: u32 = 12;
pub const OPEN_CALL: u32 = 20;
pub const CLOSE_CALL: u32 = 21;
/// Text is refused unread if it has more than this many bytes for each position of the context.
const LONGEST_TOKEN: usize = 32;

/// The model was trained on these very words, before its tools and after.
const TOOL_PROMPT: [&str; 2] = [
    "\n\nYou can use the following tools to assist the user if required:\n<AVAILABLE_TOOLS>",
    "</AVAILABLE_TOOLS>\n\nIf you decide to call any tool(s), use the following format:\n\
     <TOOLCALL>[{\"name\": \"tool_name1\", \"arguments\": \"tool_args1\"}, \
     {\"name\": \"tool_name2\", \"arguments\": \"tool_args2\"}]</TOOLCALL>\n\n\
     The user will execute tool-calls and return responses from tool(s) in this format:\n\
     <TOOL_RESPONSE>[{\"tool_response1\"}, {\"tool_response2\"}]</TOOL_RESPONSE>\n\n\
     Based on the tool responses, you can call additional tools if needed, correct tool calls if any errors are \
     found, or just respond to the user.",
];

pub struct Vocabulary {
    tokenizer: Tokenizer,
    /// The positions of a context.
    limit: usize,
}

impl Vocabulary {
    pub fn new(mut tokenizer: Tokenizer, limit: usize) -> Self {
        // No text of a client's becomes a control token.
        tokenizer.set_encode_special_tokens(true);
        Self { tokenizer, limit }
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        let encoded = self.tokenizer.encode_fast(text, false).map_err(|cause| ModelError::Prompt(cause.to_string()))?;
        Ok(encoded.get_ids().into())
    }

    /// It leaves half of the context for the conversation.
    pub fn prompt(&self, instructions: &str, tools: &[Tool]) -> Result<Vec<u32>, ModelError> {
        let mut signatures = Value::from_iter(tools.iter().map(Tool::signature));
        signatures.sort_all_objects();
        let tools = if tools.is_empty() { String::new() } else { TOOL_PROMPT.join(&spaced(&signatures)) };
        let (text, most) = (format!("{instructions}{tools}"), self.limit / 2);
        match (text.len() <= LONGEST_TOKEN * most).then(|| self.encode(&text)).transpose()? {
            Some(tokens) if tokens.len() <= most => Ok([&[BOS], &tokens[..], &[EOS]].concat()),
            _ => Err(ModelError::TooLong(format!(
                "the instructions and the tools may take {most} tokens, half of the context"
            ))),
        }
    }
}

/// In compact ASCII JSON.
fn result_text(output: &str) -> String {
    let value = serde_json::from_str(output).unwrap_or_else(|_| Value::from(output));
    let escaped = |unit: u16| {
        u8::try_from(unit)
            .ok()
            .filter(u8::is_ascii)
            .map_or_else(|| format!("\\u{unit:04x}"), |own| char::from(own).into())
    };
    format!(
        "<TOOL_RESPONSE>{}</TOOL_RESPONSE>",
        String::from_iter(json!([value]).to_string().encode_utf16().map(escaped))
    )
}

fn read_calls(text: &str) -> Result<WrittenCalls, String> {
    #[derive(Deserialize)]
    struct Written {
        name: String,
        #[serde(default)]
        arguments: Value,
    }
    let bare = text.trim().trim_start_matches("<TOOLCALL>").trim_end_matches("</TOOLCALL>");
    let calls: Vec<Written> = serde_json::from_str(bare).map_err(|cause| format!("{cause}, in {bare:.200}"))?;
    if !(1..=MAX_CALLS).contains(&calls.len()) {
        return Err(format!("it lists {} calls", calls.len()));
    }
    let call = |Written { name, arguments }| match arguments {
        Value::String(json) if serde_json::from_str::<Value>(&json).is_ok_and(|own| own.is_object()) => {
            Ok((name, json))
        }
        Value::Object(_) => Ok((name, arguments.to_string())),
        Value::Null => Ok((name, "{}".into())),
        other => Err(format!("the arguments of {name:.80} are {:.200}, which is no object", other.to_string())),
    };
    calls.into_iter().map(call).collect()
}

pub struct Channels {
    /// The text and the function token of the last frame.
    pub last: [u32; 2],
    is_in_turn: bool,
    /// The turn is to end as soon as the text is free.
    must_end: bool,
    must_wait: bool,
    /// The tokens of the call that it is writing.
    call: Option<Vec<u32>>,
    drops_call: bool,
    /// They are forced on the function channel, one in each frame.
    results: VecDeque<u32>,
    /// The tokens of a character that is not yet whole.
    unwritten: Vec<u32>,
}

impl Default for Channels {
    fn default() -> Self {
        let ([is_in_turn, must_end, must_wait, drops_call], call, results, unwritten) = Default::default();
        Self { last: [PAD; 2], is_in_turn, must_end, must_wait, call, drops_call, results, unwritten }
    }
}

impl Channels {
    /// Comes before each frame.
    pub fn instruct(&mut self, vocabulary: &Vocabulary, unit: &DuplexUnit) -> Result<(), ModelError> {
        self.must_wait = unit.must_yield || unit.must_listen;
        self.must_end |= unit.must_yield && self.is_in_turn;
        self.drops_call = (self.drops_call || unit.must_yield) && self.is_in_call();
        for output in &unit.results {
            self.results.extend(vocabulary.encode(&result_text(output))?);
            // The context ends before any more could be read.
            self.results.truncate(vocabulary.limit);
        }
        Ok(())
    }

    /// The only token that the text may be drawn as.
    pub fn forced_text(&self) -> Option<u32> {
        match self {
            Self { results, .. } if !results.is_empty() => Some(PAD),
            Self { must_end: true, .. } => Some(EOS),
            _ => self.must_wait.then_some(PAD),
        }
    }

    /// From a call's opening until its close, the text is padding whatever was drawn.
    pub fn is_in_call(&self) -> bool {
        self.call.is_some()
    }

    /// Takes the tokens that were drawn, and says what they come to.
    pub fn follow(&mut self, vocabulary: &Vocabulary, function: u32, text: u32) -> DuplexFrame {
        let (forced, mut frame) = (self.results.pop_front(), DuplexFrame::default());
        let decode =
            |tokens: &[u32], hides_controls| vocabulary.tokenizer.decode(tokens, hides_controls).unwrap_or_default();
        match forced.map_or(function, |_| PAD) {
            OPEN_CALL => self.call = Some(Vec::new()),
            CLOSE_CALL => {
                frame.calls =
                    self.call.take().filter(|_| !self.drops_call).map(|tokens| read_calls(&decode(&tokens, false)))
            }
            PAD => {}
            token => self.call.iter_mut().for_each(|call| call.push(token)),
        }
        let text = if self.is_in_call() { PAD } else { text };
        self.last = [text, forced.unwrap_or(function)];
        if ![BOS, EOS, PAD].contains(&text) {
            self.unwritten.push(text);
            frame.text = decode(&self.unwritten, true);
            match frame.text.ends_with(char::REPLACEMENT_CHARACTER) && self.unwritten.len() < 4 {
                true => frame.text.clear(),
                false => self.unwritten.clear(),
            }
        }
        let is_heard = (self.is_in_turn || text == BOS || !frame.text.is_empty()) && !self.must_end;
        frame.turn = [Turn::Listening, if text == EOS { Turn::Ending } else { Turn::Speaking }][usize::from(is_heard)];
        self.is_in_turn = (self.is_in_turn || is_heard) && text != EOS;
        self.must_end &= self.is_in_turn;
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_compact_ascii_json_and_text_that_is_not_json_is_a_string() {
        assert_eq!(
            result_text(r#"{"sky": "☀ 😀"}"#),
            r#"<TOOL_RESPONSE>[{"sky":"\u2600 \ud83d\ude00"}]</TOOL_RESPONSE>"#
        );
        assert_eq!(result_text("it is \"fine\""), r#"<TOOL_RESPONSE>["it is \"fine\""]</TOOL_RESPONSE>"#);
    }

    #[test]
    fn calls_are_read_with_or_without_their_tags_and_bad_ones_are_explained() {
        let calls = r#"[{"name": "a", "arguments": {"x": 1}}, {"name": "b", "arguments": "{\"y\":2}"}, {"name": "c"}]"#;
        let expected =
            [("a", r#"{"x":1}"#), ("b", r#"{"y":2}"#), ("c", "{}")].map(|(name, json)| (name.into(), json.into()));
        for text in [calls.into(), format!(" <TOOLCALL>{calls}</TOOLCALL>")] {
            assert_eq!(read_calls(&text), Ok(expected.to_vec()));
        }
        for (text, cause) in [("[{", "EOF"), ("[]", "0 calls"), (r#"[{"name": "a", "arguments": "x"}]"#, "no object")] {
            assert!(read_calls(text).unwrap_err().contains(cause));
        }
    }
}
