//! Notices one of several things come or go, which leaves "is there one?" with the same answer.

use super::words::{pattern, plain};

pub const MAX_TOKENS: usize = 3;
/// Counts beyond these are guesses, and differ from frame to frame.
const NUMBERS: [&str; 5] = ["zero", "one", "two", "three", "four"];

/// `thing` has its article.
pub fn question(thing: &str) -> Option<String> {
    let noun = thing.strip_prefix("a ").or(thing.strip_prefix("an "))?;
    let nouns = match noun {
        "person" => "people".into(),
        _ if pattern!(r"\b(?:wo)?man$").is_match(noun) => format!("{}men", noun.strip_suffix("man")?),
        _ if pattern!("(?:s|x|ch|sh)$").is_match(noun) => format!("{noun}es"),
        _ => format!("{noun}s"),
    };
    Some(format!("Question: How many {nouns} are there in the image?\nGive a very brief answer."))
}

#[derive(Default)]
pub struct Tally {
    /// The count that a change is measured from.
    settled: Option<usize>,
    last: Option<usize>,
    /// There have been too many to count.
    is_crowded: bool,
}

impl Tally {
    /// Takes the thinker's answer about a frame in which it has seen the thing.
    pub fn has_moved(&mut self, answer: &str, upwards: bool) -> bool {
        let number = |word: &str| word.parse().ok().or(NUMBERS.iter().position(|name| *name == word));
        let count = plain(answer).split(' ').find_map(number).filter(|count| *count < NUMBERS.len());
        self.is_crowded |= count.is_none();
        let Some(count) = count.filter(|count| *count > 0) else { return false };
        let settled = *self.settled.get_or_insert(count);
        let has_moved = if upwards { count > settled } else { count < settled };
        // One frame's miscount the other way would make an event of the next frame's right count.
        if self.last.replace(count) == Some(count) || has_moved {
            self.settled = Some(count);
        }
        has_moved
    }

    pub fn is_useful(&self) -> bool {
        !self.is_crowded
    }
}
