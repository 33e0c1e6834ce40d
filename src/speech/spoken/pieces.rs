//! Reads a word that no rule takes whole, from left to right, as numbers, runs of letters and symbols.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::context::Context;
use super::letters::{spell, split_camel_case};
use super::numbers::{decimal, ordinal};
use super::patterns::{int, is_digit, pattern};
use super::{dates, identifiers, quantities, symbols, times};

/// Says what a pattern matched, or declines so that a later rule may try.
type Reader = fn(&Captures, &Context) -> Option<String>;

/// Tried in order. `NUM` stands for a number with optional thousands separators and decimals.
const RULES: [(&str, Reader); 17] = [
    (dates::TIMESTAMP, dates::timestamp),
    (dates::NUMERIC, dates::numeric),
    (r"(?:\+\d{1,3}[-.]?|1-)?\d{3}[-.)/]\d{3}[-.]\d{4}\b|1-8\d\d-", |m, _| Some(identifiers::in_groups(&m[0]))),
    (r"\d+(?:\.\d+){2,}", |m, _| Some(m[0].split('.').map(decimal).collect::<Vec<_>>().join(" point "))),
    (r"\d\d?(?:-\d\d?){2,}\b", |m, _| Some(m[0].split('-').map(decimal).collect::<Vec<_>>().join(" "))),
    (times::CLOCK, times::clock),
    (r"(\d+):(\d+)", |m, _| Some(format!("{} to {}", decimal(&m[1]), decimal(&m[2])))),
    (r"([$€£¥₹])(NUM)(?:[-–][$€£¥₹]?(NUM))?(?:([kKmMBT]|bn)\b)?(/\b)?", quantities::price),
    (r"(\d{1,3}(?:,\d{3})+|\d{1,12})(?i:st|nd|rd|th)\b([-–]\d\d?(?:st|nd|rd|th)\b)?", ordinals),
    (r"(\d{3}0|\d0)'?s\b", quantities::decades),
    (r"(\d\d?)/((?:19|20)\d\d)\b", dates::month_and_year),
    (r"(20\d\d)-(\d\d)$", dates::year_and_month),
    (r"(\d\d?)/(\d\d?)\b", dates::without_year),
    (r"(\d{1,3})/(\d{1,3})\b", quantities::slashed),
    (r#"(\d)'(\d\d?)\b"?"#, |m, _| Some(format!("{} foot {}", decimal(&m[1]), decimal(&m[2])))),
    (r"(\d\d?)(?:[-–](\d\d?))?$", dates::days_of_month),
    (r"(NUM)(?:[-–](NUM))?(?:(-?)([A-Za-z°µ%¢€£][A-Za-z/²³]*)|(\^[23]\b|[²³]))?", quantities::measure),
];

pub fn read(context: &Context) -> String {
    let text = context.word.core.as_str();
    let mut said = String::new();
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        let before = &text[..text.len() - rest.len()];
        let (piece, length) = if let Some(number) = number(before, rest, context) {
            number
        } else if c.is_ascii_alphabetic() {
            let length = rest.find(|c: char| !c.is_ascii_alphabetic() && c != '\'').unwrap_or(rest.len());
            let letters = rest[..length].trim_end_matches('\'');
            let is_article = before.ends_with('-') && rest.starts_with("a-");
            let is_letter = letters.len() == 1 && length < text.len() && !is_article;
            (if is_letter { spell(letters) } else { split_camel_case(letters) }, length)
        } else {
            let length = rest.len() - rest.trim_start_matches(c).len();
            (symbols::inner(before, &rest[..length], &rest[length..]).into(), length)
        };
        said.extend([&piece, " "]);
        rest = &rest[length..];
    }
    said
}

/// Reads the number at the start of `rest`, giving its words and its length in bytes. `before` is the part of the
/// written word that has been read.
fn number(before: &str, rest: &str, context: &Context) -> Option<(String, usize)> {
    static PATTERNS: LazyLock<[Regex; RULES.len()]> = LazyLock::new(|| {
        let number = r"(?:\d{1,3}(?:,\d{3})+\b|\d+)(?:\.\d+)?|\.\d+";
        RULES.map(|(source, _)| pattern(&format!("^(?:{})", source.replace("NUM", number))))
    });
    let starts_number = |text: &str| text.trim_start_matches(['$', '€', '£', '¥', '₹', '.', '+']).starts_with(is_digit);
    let follows_word = before.ends_with(|c: char| c.is_alphanumeric() || c == '%' || c == '.');
    if let Some(unsigned) = rest.strip_prefix('-').filter(|unsigned| starts_number(unsigned)) {
        let is_range = before.ends_with(['%', 'C', 'F']) && before.starts_with(is_digit);
        let said = if is_range {
            "to"
        } else if follows_word {
            ""
        } else {
            "minus"
        };
        return Some((said.into(), rest.len() - unsigned.len()));
    }
    if !starts_number(rest) || (follows_word && rest.starts_with('.')) {
        return None;
    }
    PATTERNS.iter().zip(RULES).find_map(|(pattern, (_, reader))| {
        let found = pattern.captures(rest)?;
        Some((reader(&found, context)?, found[0].len()))
    })
}

/// "3rd", or "3rd-5th".
fn ordinals(found: &Captures, _: &Context) -> Option<String> {
    let last = found.get(2).and_then(|last| last.as_str().trim_matches(|c| !is_digit(c)).parse().ok());
    Some(ordinal(int(found, 1)) + &last.map_or(String::new(), |last| format!(" to {}", ordinal(last))))
}
