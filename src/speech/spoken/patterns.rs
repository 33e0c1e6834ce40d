//! Small tests of text, and helpers for regular expressions.

use regex_lite::{Captures, Regex};

pub fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a pattern in this module is malformed")
}

pub fn text<'a>(found: &'a Captures, group: usize) -> &'a str {
    found.get(group).map_or("", |group| group.as_str())
}

pub fn int(found: &Captures, group: usize) -> u64 {
    text(found, group).replace(',', "").parse().unwrap_or(0)
}

pub fn is_digit(c: char) -> bool {
    c.is_ascii_digit()
}

/// Whether a word has digits and nothing else.
pub fn is_number(word: &str) -> bool {
    !word.is_empty() && word.chars().all(is_digit)
}

pub fn is_name(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
}

/// "Sat", but not "sat" or "SAT".
pub fn is_capitalised(word: &str) -> bool {
    is_name(word) && !word.ends_with(char::is_uppercase)
}
