//! Takes apart what is written as one word and read as several, so that each part is a neighbour of the next.

use super::calendar::{day_named, day_of_month, month_named};

use super::markup::Written;
use super::patterns::{is_digit, is_number};
use super::tables::{NUMBERED, find, is_among};
use super::times::is_time;

const DASHES: [char; 2] = ['-', '–'];

/// The parts of a word all keep its end. A part that is a mark is the punctuation of the one before.
pub fn split(written: Vec<Written>) -> Vec<Written> {
    let mut words: Vec<Written> = Vec::with_capacity(written.len());
    for word in written {
        let (text, previous) = (word.core.as_str(), words.last().map_or("", |word| &word.core));
        let parts = days(text)
            .or_else(|| date(text, previous))
            .or_else(|| range(text))
            .or_else(|| extension(text, previous))
            .or_else(|| labelled(text));
        let Some((last, parts)) = parts.as_ref().and_then(|parts| parts.split_last()) else {
            words.push(word);
            continue;
        };
        for &part in parts {
            match (part, words.last_mut()) {
                (",", Some(before)) => before.pause = Some(','),
                (".", Some(before)) => before.dotted = true,
                _ => words.push(Written { core: part.into(), end: word.end, ..Written::default() }),
            }
        }
        words.push(Written { core: (*last).into(), starts_line: false, ..word });
    }
    words
}

/// "Mon-Fri", "tue/thu", "Jan-Mar".
fn days(text: &str) -> Option<Vec<&str>> {
    if is_among("M-F M–F", text) {
        return Some(vec!["Monday", "to", "Friday"]);
    }
    let links = text.matches(['-', '–', '/', '&', ',']).map(|link| match link {
        "&" => "and",
        "/" | "," => ",",
        _ => "to",
    });
    let names = |named: fn(&str) -> Option<&'static str>| -> Option<Vec<&str>> {
        text.split(['-', '–', '/', '&', ',']).map(|part| named(part.trim_end_matches('.'))).collect()
    };
    let names = names(day_named).or_else(|| names(month_named)).filter(|names| names.len() > 1)?;
    Some(names[..1].iter().copied().chain(links.zip(&names[1..]).flat_map(|(link, &name)| [link, name])).collect())
}

/// "14-Mar-2026", "Mar-14", and the middle of "May 30-June 2".
fn date<'a>(text: &'a str, previous: &str) -> Option<Vec<&'a str>> {
    let is_day = |part| day_of_month(part).is_some();
    let is_year = |part: &str| is_number(part) && matches!(part.len(), 2 | 4);
    let parts: Vec<_> = text.splitn(4, ['-', '–', '/']).collect();
    match parts[..] {
        [day, month] if is_day(day) && month_named(previous).is_some() => Some(vec![day, "to", month_named(month)?]),
        [day, month] if is_day(day) => Some(vec![day, month_named(month)?]),
        [month, number] if is_day(number) || is_year(number) => Some(vec![month_named(month)?, number]),
        [day, month, year] if is_day(day) && is_year(year) => Some(vec![day, month_named(month)?, ",", year]),
        [month, day, year] if is_day(day) && is_year(year) => Some(vec![month_named(month)?, day, ",", year]),
        [year, month, day] if is_day(day) && is_year(year) => Some(vec![month_named(month)?, day, ",", year]),
        _ => None,
    }
}

/// "9-5pm", "3/9-3/12", and the middle of "9 a.m.-5 p.m.".
fn range(text: &str) -> Option<Vec<&str>> {
    let (from, to) = text.split_once(DASHES)?;
    let from = from.trim_end_matches('.');
    let is_slashed = |part: &str| part.contains('/') && part.split('/').all(is_number);
    let are_times = is_time(from) && is_time(to) && !(is_number(from) && is_number(to));
    // "5-pm" is one time.
    let is_whole = to.starts_with(is_digit) || to.len() > 3;
    ((are_times && is_whole) || (is_slashed(from) && is_slashed(to))).then(|| vec![from, "to", to])
}

/// "555-0142x12", and the end of "555-0142 x12".
fn extension<'a>(text: &'a str, previous: &str) -> Option<Vec<&'a str>> {
    let (phone, number) = text.rsplit_once('x').filter(|(_, number)| is_number(number))?;
    let is_phone = |word: &str| word.ends_with(is_digit) && word.matches(is_digit).count() >= 7;
    match phone {
        "" => is_phone(previous).then(|| vec!["ext", number]),
        _ => (is_phone(phone) && phone.contains('-')).then(|| vec![phone, "ext", number]),
    }
}

/// "PIN:1042", "#48213", "ext.12".
fn labelled(text: &str) -> Option<Vec<&str>> {
    let (label, rest) = text.split_at(text.find(|c: char| !c.is_ascii_alphabetic())?);
    let (mark, value) = rest.split_at_checked(1)?;
    let starts_number = value.trim_start_matches(['+', '(']).starts_with(is_digit);
    match mark {
        "#" if label.is_empty() && value.contains(is_digit) => Some(vec!["#", value]),
        "#" if label.len() > 1 && value.contains(is_digit) => Some(vec![label, "#", value]),
        ":" if label.len() > 1 && starts_number => Some(vec![label, value]),
        "." if starts_number && find(NUMBERED, &label.to_lowercase()).or(month_named(label)).is_some() => {
            Some(vec![label, ".", value])
        }
        _ => None,
    }
}
