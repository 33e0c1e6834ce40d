//! The thinker reads a turn that has none of the usual wordings, and puts any request in it into plain words.

use super::condition::{self, Condition};
use super::request::{Alert, MAX_BYTES, is_inquiry, one_is_enough, parse};
use super::words::{pattern, plain, stem};
use crate::engine::{JobId, Message, Role};

pub const MAX_TOKENS: usize = 10;
const ALERT: &str = "alert: ";
/// Each request has a near miss beside it. With one label for all the rest, a small model finds requests everywhere.
const EXAMPLES: [(&str, &str); 18] = [
    ("What colour is my shirt?", "question"),
    ("Give me a nudge should the cat wander off.", "alert: cat leaves"),
    ("I lost my hat when the wind blew.", "statement"),
    ("Tell me when the Titanic sank.", "question"),
    ("I want to know the second a truck pulls in.", "alert: truck appears"),
    ("Write a poem about the sea.", "task"),
    ("The kids laugh every time the clown falls.", "statement"),
    ("Holler if anyone swipes my wallet.", "alert: wallet is removed"),
    ("Could you tell me if this fruit is ripe?", "question"),
    ("Keep me posted on whether the oven gets opened.", "alert: oven is open"),
    ("Thanks, I will ask if I need anything.", "statement"),
    ("If I drop this glass, will it break?", "question"),
    ("Be on the lookout for deer.", "alert: deer appears"),
    ("Can you translate this label?", "task"),
    ("Once the box has been carried out, I need to hear about it.", "alert: box is removed"),
    ("A man came to the door.", "statement"),
    ("Beep the moment that lamp goes red.", "alert: lamp turns red"),
    ("I would like to know when to water this plant.", "question"),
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
        let is_short = text.len() <= MAX_BYTES;
        let is_open = is_short && plain(text).contains(' ') && !is_inquiry(&plain(text)) && parse(text, true).is_none();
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
