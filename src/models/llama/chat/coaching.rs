//! Calls from a model that was never taught to make them.
//!
//! Shown a list of functions, a small model calls one for any question, or for none. But it names a request's topic
//! well, and fills in a call after two examples. So it is asked for the one, and then for the other if the topic is a
//! tool's. Its conversation sees only the results.

use super::{BREAK, CallStyle, Chat, Message, PromptError, Role};
use crate::functions::Tool;

const TOPICS_BEFORE: [(&str, &str); 4] = [
    ("Play Yesterday, please.", "music"),
    ("What is the largest ocean?", "geography"),
    ("Hi there!", "greeting"),
    ("Who painted the Mona Lisa?", "art"),
];
const TOPICS_AFTER: [(&str, &str); 2] = [("Tell me a story.", "story"), ("That's great, thanks.", "thanks")];
const CALLS: &str = r#"Function: send_message(to, text): Send a text message.
Request: Tell Sam that I am late.
Call: {"name": "send_message", "arguments": {"to": "Sam", "text": "I am late."}}

Function: set_volume(level): Set the volume.
Request: Turn it down to three, please.
Call: {"name": "set_volume", "arguments": {"level": 3}}

Function:"#;
/// The words of a function's name that say nothing of its topic.
const FILLERS: [&str; 24] = [
    "a", "by", "check", "current", "do", "fetch", "find", "for", "from", "function", "get", "in", "info", "look",
    "lookup", "my", "of", "query", "retrieve", "set", "the", "to", "tool", "up",
];
const MAX_REQUEST_CHARS: usize = 1000;
const MAX_DESCRIPTION_CHARS: usize = 200;

pub struct FewShot {
    pub tokens: Vec<u32>,
    /// How many of them are the same for every request.
    pub examples: usize,
}

impl Chat {
    /// Asks for the topic of the user's last words.
    pub fn topic_few_shot(&self, messages: &[Message], tools: &[Tool], budget: usize) -> Result<FewShot, PromptError> {
        let example = |request: &str, topic: &str| format!(" {request}\nTopic: {topic}\n\nRequest:");
        let mut examples = String::from("Request:");
        examples.extend(TOPICS_BEFORE.map(|(request, topic)| example(request, topic)));
        examples.extend(tools.iter().map(|tool| example(&purpose(tool), &topic(&tool.name).join(" "))));
        examples.extend(TOPICS_AFTER.map(|(request, topic)| example(request, topic)));
        let (earlier, request) = last_request(messages);
        let earlier = last_call(earlier).map(|(request, name, _)| example(&request, &topic(name).join(" ")));
        self.few_shot(&examples, &format!("{} {request}\nTopic:", earlier.unwrap_or_default()), budget)
    }

    /// The tokens with which the tool's topic may be named.
    pub fn topic_tokens(&self, tool: &Tool) -> Vec<u32> {
        let first = |word: &String| self.encode(&format!(" {word}")).ok()?.first().copied();
        let mut tokens: Vec<u32> = topic(&tool.name).iter().filter_map(first).collect();
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }

    /// Stops before the call to one of `tools` that the user's last words ask for.
    pub fn call_few_shot(&self, messages: &[Message], tools: &[&Tool], budget: usize) -> Result<FewShot, PromptError> {
        let signature = |tool: &&Tool| {
            let names = tool.parameters["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str());
            format!(" {}({}): {}\n", tool.name, names.collect::<Vec<_>>().join(", "), purpose(tool))
        };
        let mut case = tools.iter().map(signature).collect::<Vec<_>>().join("Function:");
        let (earlier, request) = last_request(messages);
        if let Some((request, name, arguments)) = last_call(earlier) {
            let (opening, middle) = (CallStyle::OPENING, CallStyle::Coached.middle());
            case += &format!("Request: {request}\nCall: {opening}{name}\",{middle} {arguments}}}\n");
        }
        self.few_shot(CALLS, &format!("{case}Request: {request}\nCall:"), budget)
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

/// The words of a name in `snake_case` or `camelCase`, without fillers unless it has no others.
fn topic(name: &str) -> Vec<String> {
    let (mut spaced, mut follows_lowercase) = (String::new(), false);
    for letter in name.chars() {
        spaced.extend((follows_lowercase && letter.is_uppercase()).then_some(' '));
        spaced.push(if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
        follows_lowercase = letter.is_lowercase();
    }
    let words = spaced.split_whitespace().map(String::from);
    let (fillers, telling): (Vec<_>, Vec<_>) = words.partition(|word| FILLERS.contains(&word.as_str()));
    if telling.is_empty() { fillers } else { telling }
}

fn purpose(tool: &Tool) -> String {
    let line = tool.description.trim().lines().next().map_or_else(|| tool.name.replace('_', " "), String::from);
    line.chars().take(MAX_DESCRIPTION_CHARS).collect()
}

/// The user's last words on one line, and the messages before them.
fn last_request(messages: &[Message]) -> (&[Message], String) {
    let end = messages.iter().rposition(|message| message.role == Role::User).map_or(0, |last| last + 1);
    let start = messages[..end].iter().rposition(|message| message.role != Role::User).map_or(0, |before| before + 1);
    let words = messages[start..end].iter().flat_map(|message| message.text.split_whitespace());
    let line = words.collect::<Vec<_>>().join(" ");
    let cut = line.char_indices().nth_back(MAX_REQUEST_CHARS).map_or(0, |(at, _)| at);
    (&messages[..start], line[cut..].into())
}

/// The request, name and arguments of a call in the last exchange, which "And in Rome?" would refer to.
fn last_call(messages: &[Message]) -> Option<(String, &str, &str)> {
    let answer = messages.iter().rev().take_while(|message| message.role != Role::User);
    let call =
        answer.filter_map(|message| message.call.as_ref()).find(|call| call.arguments.len() <= MAX_REQUEST_CHARS)?;
    Some((last_request(messages).1, &call.name, &call.arguments))
}
