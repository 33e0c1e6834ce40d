//! The thinker reads a turn that has none of the usual wordings, and puts any request in it into plain words.

use super::condition::{self, Condition};
use super::request::{Alert, MAX_BYTES, looks_ahead, one_is_enough, parse};
use super::words::{pattern, plain, stem};
use crate::engine::{JobId, Message, Role};

pub const MAX_TOKENS: usize = 10;
const ALERT: &str = "later: ";
/// A small model names the event well, but finds one in most turns. So it is given only those that look ahead.
const EXAMPLES: [(&str, &str); 16] = [
    ("What colour is my shirt?", "now"),
    ("Give me a nudge should the cat wander off.", "later: cat leaves"),
    ("When did the Titanic sink?", "now"),
    ("I want to know the second a truck pulls in.", "later: truck appears"),
    ("Is there a dog on the sofa?", "now"),
    ("Holler if anyone swipes my wallet.", "later: wallet is removed"),
    ("Sound off once a plate has been picked up.", "later: plate is removed"),
    ("Thanks, that is great.", "now"),
    ("Keep me posted on whether the oven gets opened.", "later: oven is open"),
    ("What happens if I drop this glass?", "now"),
    ("Be on the lookout for deer.", "later: deer appears"),
    ("Once the box has been carried out, I need to hear about it.", "later: box is removed"),
    ("He left when the rain stopped.", "now"),
    ("Beep the moment that lamp goes red.", "later: lamp turns red"),
    ("I would like to hear if the moth flutters away.", "later: moth leaves"),
    ("Tell me about this plant.", "now"),
];

pub struct Reading {
    pub item_id: String,
    pub job: Option<JobId>,
    pub answer: String,
    /// On one line.
    text: String,
}

impl Reading {
    /// `None` for a turn that is plainly something else, so that its answer is not held up.
    pub fn of(item_id: &str, text: &str) -> Option<Self> {
        let is_open = text.len() <= MAX_BYTES && looks_ahead(text) && parse(text, true).is_none();
        is_open.then(|| {
            let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
            Self { item_id: item_id.into(), job: None, answer: String::new(), text }
        })
    }

    /// The examples are instructions, so that all sessions share their cache.
    pub fn prompt(&self) -> Vec<Message> {
        let examples = EXAMPLES.map(|(text, label)| format!("\nUser: {text}\nAssistant: {label}")).concat();
        vec![Message::new(Role::System, format!("Label each message.{examples}")), Message::new(Role::User, &self.text)]
    }

    pub fn alert(&self) -> Option<Alert> {
        let (event, words) = (plain(self.answer.trim().lines().next()?.strip_prefix(ALERT)?), plain(&self.text));
        let event = pattern!("^(?:the|an?) ").replace(&event, "");
        // The thinker may take its subject from an example.
        let subject = event.split(' ').next()?;
        words.split(' ').find(|word| stem(word) == stem(subject))?;
        let article = if pattern!("^(?:some|any)(?:one|body|thing)$").is_match(subject) { "" } else { "the " };
        let Condition { trigger, remark, .. } = condition::parse(&format!("{article}{event}"), None)?;
        let repeats = pattern!(r"\b(?:whenever|(?:every|each|any) ?time)\b").is_match(&words);
        Some(Alert { trigger, remark, repeats, one_is_enough: one_is_enough(&words), may_be_a_question: false })
    }
}
