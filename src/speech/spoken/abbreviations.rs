//! Titles and other abbreviations.

use super::context::Context;
use super::letters::{is_letter, spell};
use super::patterns::is_capitalised;
use super::tables::{ABBREVIATIONS, NUMBERED, TITLES, find, is_among};

pub fn read(context: &Context) -> Option<String> {
    let Context { word, previous, next, .. } = *context;
    let lower = word.core.to_lowercase();
    if lower == "ext" && next.starts_with(char::is_numeric) && previous.ends_with(char::is_numeric) {
        return Some(", extension".into());
    }
    let is_title = is_capitalised(&word.core) && (word.dotted || is_among("mr mrs ms dr st mt", &lower));
    let is_numbered = (word.dotted || lower == "ext") && next.starts_with(char::is_numeric);
    let is_spelled = is_dotted(&word.core)
        || (word.dotted && is_letter(&lower))
        || (is_among("am pm", &lower) && previous.ends_with(char::is_numeric));
    find(TITLES, &lower)
        .filter(|_| is_title)
        .or_else(|| find(NUMBERED, &lower).filter(|_| is_numbered || (lower == "ext" && word.pause == Some(':'))))
        .or_else(|| find(ABBREVIATIONS, &lower))
        .map(String::from)
        .or_else(|| is_spelled.then(|| spell(&lower)))
}

/// "U.S" or "a.m", whose last dot has been taken off.
pub fn is_dotted(word: &str) -> bool {
    word.contains('.') && word.split('.').all(is_letter)
}
