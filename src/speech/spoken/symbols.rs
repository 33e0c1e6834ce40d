//! Signs that stand inside a word or between words.

use super::calendar;
use super::context::Context;
use super::patterns::is_digit;
use super::tables::{SYMBOLS, find, is_among};
use super::times::is_time;

pub fn inner(before: &str, symbol: &str, after: &str) -> &'static str {
    let between_numbers = before.ends_with(char::is_numeric) && after.starts_with(char::is_numeric);
    match symbol {
        "*" | "x" if between_numbers => "times",
        "/" if between_numbers => "over",
        "." if between_numbers => "point",
        "." if after.starts_with(char::is_lowercase) && !before.is_empty() => "dot",
        "#" if after.starts_with(char::is_numeric) => "number",
        "#" if before.len() == 1 && after.is_empty() => "sharp",
        "~" if after.starts_with(|c: char| c.is_numeric() || c == '$') => "about",
        "<" if after.starts_with(char::is_numeric) => "less than",
        ">" if after.starts_with(char::is_numeric) => "greater than",
        "--" | "---" | "..." | "," | ";" => ",",
        _ => find(SYMBOLS, symbol).unwrap_or_default(),
    }
}

/// A symbol with spaces around it, which may be arithmetic, a dash or markup.
pub fn lone(context: &Context) -> Option<&'static str> {
    let is_operand = |word: &str| word.contains(char::is_numeric) || (word.len() == 1 && !is_among("a A I", word));
    let in_sum = is_operand(context.previous) && is_operand(context.next);
    Some(match context.word.core.as_str() {
        "*" if in_sum => "times",
        "x" if context.previous.ends_with(char::is_numeric) && context.next.starts_with(char::is_numeric) => "times",
        "/" if in_sum => "divided by",
        "-" if in_sum && context.in_equation => "minus",
        "-" | "–" if in_sum || is_span(context) => "to",
        "#" if context.word.starts_line || context.previous.eq_ignore_ascii_case("number") => "",
        "#" if context.next.contains(is_digit) => "number",
        "-" | "–" | "->" | "=>" | "→" => ",",
        "<" if !context.previous.is_empty() => "is less than",
        ">" if !context.previous.is_empty() => "is greater than",
        "+" if context.word.starts_line => "",
        "<=" => "is at most",
        ">=" => "is at least",
        "!=" => "is not equal to",
        _ => return None,
    })
}

/// "9 AM - noon", "Mon - Fri", "May 30 - June 2".
fn is_span(context: &Context) -> bool {
    let (from, to) = (context.back(1), context.next);
    let is_date = |word: &str| calendar::is_month(word) || calendar::day_of_month(word).is_some();
    (is_time(from) && is_time(to))
        || (calendar::is_day(from) && calendar::is_day(to))
        || (is_date(from) && calendar::is_month(to))
}
