//! What happened in a call, in order.

use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Entry {
    /// A line of the script.
    Said {
        text: String,
    },
    /// The server's transcript of the caller.
    Heard {
        text: String,
    },
    Replied {
        text: String,
    },
    Called(FunctionCall),
}

#[derive(Serialize)]
pub struct FunctionCall {
    pub name: String,
    /// The server's own text, if that is not JSON.
    pub arguments: Value,
    pub result: Value,
    /// How many of the caller's lines had begun.
    pub line: usize,
}

pub fn function_calls(transcript: &[Entry]) -> impl Iterator<Item = &FunctionCall> {
    transcript.iter().filter_map(|entry| if let Entry::Called(call) = entry { Some(call) } else { None })
}
