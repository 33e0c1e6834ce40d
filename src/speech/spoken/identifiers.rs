//! Codes and the numbers of phones, cards and orders, which are said a character at a time, in their groups.

use super::context::Context;
use super::dates::is_date;
use super::labels::{Label, label};
use super::letters::spell;
use super::numbers::digits;
use super::patterns::{is_digit, is_number};
use super::tables::is_among;
use super::units::{is_counted, unit};

/// The lengths of the groups of phone, social security and card numbers.
const SHAPES: [&[usize]; 4] = [&[3, 3, 4], &[1, 3, 3, 4], &[3, 2, 4], &[4, 6, 5]];

pub fn read(context: &Context) -> Option<String> {
    let text = context.word.core.as_str();
    if is_digit_groups(text) { numeric(context) } else { is_lettered_code(context).then(|| in_groups(text)) }
}

/// Every letter and digit, with a pause between groups.
pub fn in_groups(text: &str) -> String {
    let groups = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|group| !group.is_empty());
    let said: Vec<_> = groups.flat_map(regroup).map(characters).collect();
    format!("{} {}", if text.starts_with('+') { "plus" } else { "" }, said.join(" , "))
}

/// A long group is broken up, as a phone number is if it has the length of one.
fn regroup(mut group: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    while !group.is_empty() {
        let length = match group.len() {
            length @ ..=5 => length,
            length @ ..=8 if !is_number(group) => length,
            11 if group.starts_with('1') => 1,
            6 | 7 | 9 | 10 | 13 => 3,
            _ => 4,
        };
        let part;
        (part, group) = group.split_at(length);
        parts.push(part);
    }
    parts
}

fn characters(group: &str) -> String {
    group.split_inclusive(|_| true).map(|c| spell(c) + &digits(c)).collect::<Vec<_>>().join(" ")
}

fn is_digit_groups(word: &str) -> bool {
    word.trim_start_matches('+').starts_with(is_digit)
        && word.ends_with(is_digit)
        && word.trim_start_matches('+').chars().all(|c| is_digit(c) || "-–.()".contains(c))
        && !is_date(word)
}

/// A word of digits is judged with the others of its run, as in "415 555 0132", and failing that by itself.
fn numeric(context: &Context) -> Option<String> {
    // The 24 of "555 0132 24 hours a day" is no part of it.
    let is_part =
        |part: &Context| is_digit_groups(&part.word.core) && !(part.word.core.len() <= 2 && is_counted(part.next));
    let mut run: Vec<_> = context.behind().take_while(|part| part.word.pause.is_none() && is_part(part)).collect();
    let (place, text) = (run.len(), &context.word.core);
    run.reverse();
    run.push(*context);
    run.extend(context.ahead().take_while(is_part));
    if run.len() > 1 && is_part(context) && is_identifier(&run) {
        let pauses = place + 1 < run.len() && (text.len() > 1 || context.next.len() > 1);
        return Some(in_groups(text) + if pauses { " ," } else { "" });
    }
    is_identifier(&[*context]).then(|| in_groups(text))
}

fn is_identifier(run: &[Context]) -> bool {
    let (first, last) = (&run[0], &run[run.len() - 1]);
    let text = run.iter().map(|part| part.word.core.as_str()).collect::<Vec<_>>().join(" ");
    let groups: Vec<_> = text.split(|c| !is_digit(c)).filter(|group| !group.is_empty()).collect();
    let shape: Vec<_> = groups.iter().map(|group| group.len()).collect();
    let length: usize = shape.iter().sum();
    if length < 3 {
        return false;
    }
    let is_round = groups.iter().all(|group| group.ends_with("00") || (groups.len() > 1 && group.ends_with("50")));
    let is_padded = groups.iter().any(|group| group.len() > 1 && group.starts_with('0'));
    let are_years = groups.iter().all(|group| group.parse().is_ok_and(|n: u32| (1000..2100).contains(&n)));
    let is_international = text.starts_with('+') && length >= 7 && !is_round;
    if SHAPES.contains(&&shape[..]) && !is_round {
        return true;
    }
    if text.contains('.') {
        return (is_international && groups.len() > 2) || (is_padded && shape == [2; 5]);
    }
    let is_count = is_counted(last.next);
    let is_hyphenated = run.len() == 1 && !first.in_equation;
    let is_shaped = match shape[..] {
        [_] => (length > 9 && !text.ends_with("000000")) || (is_padded && length > 5),
        [3, 4] | [5, 4] if is_hyphenated => !is_round && !is_count,
        // No range runs downwards.
        [from, to] if is_hyphenated && to >= 4 => from > to || (from == to && groups[0] > groups[1] && !are_years),
        [_, _, _, ..] if is_hyphenated => shape.iter().any(|&length| length > 2) && !is_round,
        [4, 4, 4, ..] => !are_years && !is_round,
        // "1 050 000" is a quantity.
        [..=3, ref thousands @ ..] if thousands.iter().all(|&length| length == 3) => false,
        _ => is_padded && length >= 7,
    };
    let is_alike = |word: &str| is_digit_groups(word) && word.matches(is_digit).count() == length;
    is_international
        || is_shaped
        || match label(&first.first_in_list(is_alike)) {
            Some(Label::Code) => !is_count || (length > 4 && !is_round && unit(last.next, false).is_none()),
            _ if is_count => false,
            Some(Label::Dialled) => groups.len() == 1 || length >= 6,
            _ if is_round => false,
            Some(Label::Thing) => length >= if groups.len() == 1 { 4 } else { 6 },
            Some(Label::LinkedThing) => length >= 5 && !are_years,
            Some(Label::Phone) => length >= 7 || (first.previous == "at" && is_among("911 999 112 988", &text)),
            Some(Label::Ending) => length == 4 && !are_years,
            None => false,
        }
}

/// "K7Q42" and "INV-2041" are codes anywhere, while "B12" or "k7" needs a label, and "10am" is never one.
fn is_lettered_code(context: &Context) -> bool {
    let text = context.word.core.as_str();
    let is_capitals = !text.contains(char::is_lowercase);
    if !text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_') {
        return false;
    }
    if !text.contains(is_digit) {
        let could_be = is_capitals && (5..=8).contains(&text.len()) && context.next.is_empty();
        return could_be && label(context) == Some(Label::Code);
    }
    if !text.contains(char::is_alphabetic)
        || is_date(text)
        || text.get(..3).is_some_and(|code| is_among("USD EUR GBP", code))
    {
        return false;
    }
    let parts = text.split(['-', '_']);
    let is_amount = |part: &str| unit(part.trim_start_matches(is_digit), false).is_some();
    let changes = |part: &str| part.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).count();
    let longest_number = text.split(|c| !is_digit(c)).map(str::len).max().unwrap_or(0);
    let starts_with_letter = !text.starts_with(is_digit);
    let is_product = text.split(['x', 'X']).all(is_number);
    let is_mixed = !is_product && parts.clone().any(|part| part.len() >= 5 && changes(part) >= 3);
    if is_capitals && (is_mixed || (starts_with_letter && longest_number >= 3)) {
        return true;
    }
    if starts_with_letter && parts.clone().any(|part| changes(part) >= 4) {
        return true;
    }
    let could_be = if is_capitals { !parts.clone().any(is_amount) } else { starts_with_letter || is_mixed };
    let is_time = ["AM", "PM"].iter().any(|half| text.strip_suffix(half).is_some_and(is_number));
    could_be
        && !is_time
        && match label(context) {
            Some(Label::Code) => true,
            Some(Label::Thing | Label::LinkedThing) => is_mixed || (is_capitals && text.len() >= 4),
            _ => false,
        }
}
