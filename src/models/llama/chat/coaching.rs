//! The prompt by which the [planner](crate::functions::Planner) asks a thinker for arguments.
//! The thinker's own conversation sees only the calls' results.

use super::{BREAK, CallStyle, Chat, Message, PromptError, Role};
use crate::functions::Tool;
use crate::text::spaced;

const CALLS: &str = r#"Function: send_message(to, text): Send a text message.
Request: Tell Sam that I am late.
Call: {"name": "send_message", "arguments": {"to": "Sam", "text": "I am late."}}

Function: play_song(title): Play a song.
Request: Could you put on yellow submarine for me, please?
Call: {"name": "play_song", "arguments": {"title": "yellow submarine"}}

Function:"#;
const LISTED: &str = "Answer the question with function calls and nothing else, in this format:
<tool_call>[{\"name\": \"function\", \"arguments\": {\"argument\": \"value\"}}]</tool_call>

These are the tools:
";

pub struct FewShot {
    pub tokens: Vec<u32>,
    /// How many of them are the same for every request.
    pub examples: usize,
}

impl Chat {
    /// Stops before the call that a request, which is on one line, asks for.
    pub fn call_few_shot(&self, request: &str, tool: &Tool, budget: usize) -> Result<FewShot, PromptError> {
        if self.call_style == CallStyle::Listed {
            let tools = spaced(&[tool.declaration()].into());
            let messages = [
                Message::new(Role::System, format!("{LISTED}<tools>{tools}</tools>")),
                Message::new(Role::User, request),
            ];
            return Ok(FewShot { tokens: self.prompt(&messages, budget)?, examples: 0 });
        }
        let names = tool.parameters["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str());
        let names = names.collect::<Vec<_>>().join(", ");
        self.few_shot(CALLS, &format!(" {}({names}): {}\nRequest: {request}\nCall:", tool.name, purpose(tool)), budget)
    }

    fn few_shot(&self, examples: &str, case: &str, budget: usize) -> Result<FewShot, PromptError> {
        let mut tokens = self.encode(&format!("{}{BREAK}{}", self.templates.bos, self.as_text(examples)))?;
        let examples = tokens.len();
        tokens.extend(self.encode(&self.as_text(case))?);
        if tokens.len() > budget { Err(PromptError::TooLong(budget)) } else { Ok(FewShot { tokens, examples }) }
    }
}

/// A call and its result, as the user might tell of them. JSON loses its marks, which the model would repeat aloud.
pub fn told(message: &Message) -> Option<String> {
    let call = message.call.as_ref()?;
    let plain = |text: &str| match text.trim_start().starts_with(['{', '[']) {
        true => text.replace(['{', '}', '[', ']', '"'], "").replace('_', " "),
        false => text.into(),
    };
    let advice = if message.text.is_empty() { "" } else { "Answer me with this result." };
    Some(format!("Result of {} ({}): {}\n{advice}", call.name, plain(&call.arguments), plain(message.result())))
}

fn purpose(tool: &Tool) -> String {
    tool.summary().unwrap_or_else(|| tool.name.replace('_', " "))
}
