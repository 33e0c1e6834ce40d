//! Letters: their plain forms, and when they are said one by one.

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::context::Context;
use super::numbers::digits;
use super::patterns::{is_digit, is_name};
use super::tables::{self, find, is_among};

/// Strips accents and brings look-alike characters to one form.
pub fn fold(text: &str) -> String {
    let mut folded = String::new();
    for c in text.chars() {
        match c {
            '²' | '³' | 'µ' | '°' => folded.push(c),
            'º' | '˚' => folded.push('°'),
            'μ' => folded.push('µ'),
            '¼'..='¾' | '⅐'..='⅞' => {
                folded.push_str(if folded.ends_with(|c: char| c.is_ascii_digit()) { "&" } else { "" });
                folded.extend(c.nfkd().map(|c| if c == '⁄' { '/' } else { c }));
            }
            _ => match find(tables::LETTERS, c.encode_utf8(&mut [0; 4])) {
                Some(plain) => folded.push_str(plain),
                None => folded.extend(c.nfkd().filter(|&c| !is_combining_mark(c))),
            },
        }
    }
    folded
}

pub fn spell(letters: &str) -> String {
    letters.chars().filter(char::is_ascii_alphabetic).flat_map(|c| [c.to_ascii_uppercase(), '.']).collect()
}

/// A name that is being spelled, as in "L-E-E" or "L E E", or a letter that could be taken for the article.
pub fn read(context: &Context) -> Option<String> {
    let Context { word, previous, next, .. } = *context;
    let text = word.core.as_str();
    let parts = text.split(['-', '–']);
    if text.len() >= 5 && !text.chars().all(|c| is_digit(c) || c == '-') && parts.clone().all(is_character) {
        return Some(parts.map(|part| spell(part) + &digits(part)).collect::<Vec<_>>().join(" , "));
    }
    let is_alike = |other: &str| is_letter(other) && is_name(other) == is_name(text);
    let is_spelled = match text {
        "A" => is_alike(next) || (!previous.is_empty() && !is_name(next)) || is_among("as for", next),
        "a" => is_alike(next) || next == "as",
        "I" => is_alike(previous) && is_alike(next),
        _ => false,
    };
    is_spelled.then(|| spell(text))
}

pub fn is_letter(word: &str) -> bool {
    word.len() == 1 && word.starts_with(char::is_alphabetic)
}

fn is_character(word: &str) -> bool {
    word.len() == 1 && word.starts_with(char::is_alphanumeric)
}

/// "OpenAI" is "Open AI" and "XMLParser" is "XML Parser", but "McCoy" and "CPUs" stay whole.
pub fn split_camel_case(word: &str) -> String {
    let bytes = word.as_bytes();
    let is_lower = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_lowercase);
    let mut said = String::new();
    for (at, c) in word.char_indices() {
        let follows_word = at > 0 && is_lower(at - 1) && &word[..at] != "Mc";
        let follows_capitals = at > 1 && bytes[at - 1].is_ascii_uppercase() && is_lower(at + 1) && is_lower(at + 2);
        if c.is_ascii_uppercase() && (follows_word || follows_capitals) {
            said.push(' ');
        }
        said.push(c);
    }
    said
}
