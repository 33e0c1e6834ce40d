//! Whether a value can be found in a text, however it was spoken or spelled.
//!
//! It shares no code with the server's own grounding, which it is there to check. In doubt, a value is found.

use std::collections::HashSet;

use chrono::{Datelike, NaiveDate, NaiveTime, Timelike};

use super::numbers;

/// Words for the punctuation that values are compared without.
const SYMBOLS: [&str; 10] = ["at", "dot", "point", "dash", "hyphen", "underscore", "slash", "plus", "minus", "and"];
const SPELLING_ALPHABET: &str = "alpha alfa bravo charlie delta echo foxtrot golf hotel india juliet juliett kilo \
    lima mike november oscar papa quebec romeo sierra tango uniform victor whiskey xray yankee zulu";
const MONTHS: &str = "january february march april may june july august september october november december";
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";
/// Only the instructions' prose says what day it is, so after one of these any date may be meant.
const RELATIVE_DAYS: [&str; 9] =
    ["today", "tonight", "tomorrow", "yesterday", "days", "week", "weeks", "weekend", "month"];
/// A value of this many words may be a paraphrase.
const PROSE_WORDS: usize = 4;

pub struct Evidence {
    words: Vec<String>,
    /// For each word, the ways to write what begins there, each with the word that follows it.
    readings: Vec<Vec<(String, usize)>>,
    /// The first words are the caller's, who may name a day loosely. Opening hours name weekdays too.
    caller_words: usize,
}

impl Evidence {
    pub fn new(caller: &str, written: &str) -> Self {
        let caller = words(caller);
        let (caller_words, words) = (caller.len(), [caller, words(written)].concat());
        Self { readings: (0..words.len()).map(|at| readings(&words, at)).collect(), words, caller_words }
    }

    pub fn has_number(&self, number: f64) -> bool {
        // A price of 12.5 is said as "twelve fifty".
        self.spells(&number.to_string()) || self.spells(&format!("{number:.2}"))
    }

    pub fn has_text(&self, value: &str) -> bool {
        let value = value.trim();
        if self.spells(value) {
            return true;
        }
        if let Ok((date, rest)) = NaiveDate::parse_and_remainder(value, "%Y-%m-%d") {
            let time = time(rest.trim_start_matches(['T', ' '])).filter(|time| *time != NaiveTime::MIN);
            return self.has_date(date) && time.is_none_or(|time| self.has_time(time));
        }
        if let Some(time) = time(value) {
            return self.has_time(time);
        }
        if let Some(number) = value.strip_prefix('+') {
            // A country code is seldom said.
            return (1..=3).filter_map(|code| number.get(code..)).any(|rest| self.spells(rest));
        }
        // An address that is put together from the caller's name is an invention, so one word is never taken apart.
        let parts: Vec<_> = value.split_whitespace().collect();
        let missing: Vec<_> = parts.iter().filter(|part| !self.has_word(part)).collect();
        let may_be_paraphrase = parts.len() >= PROSE_WORDS
            && missing.len() * 2 <= parts.len()
            && !missing.iter().any(|part| part.contains(char::is_numeric));
        missing.is_empty() || may_be_paraphrase
    }

    fn has_word(&self, word: &str) -> bool {
        self.spells(word)
            || self.spells(&format!("{word}s"))
            || word.strip_suffix('s').is_some_and(|one| self.spells(one))
    }

    /// The year is not checked, since callers seldom say it.
    fn has_date(&self, date: NaiveDate) -> bool {
        let name = |names: &'static str, index: u32| names.split(' ').nth(index as usize).unwrap_or_default();
        let (month, day) = (name(MONTHS, date.month0()), date.day());
        let is_named = [month, &month[..3]].iter().any(|month| {
            let ways = ["", "the"].map(|link| format!("{month} {link} {day}"));
            ways.into_iter().chain(["", "of"].map(|link| format!("{day} {link} {month}"))).any(|way| self.spells(&way))
        });
        let (weekday, day) = (name(WEEKDAYS, date.weekday().num_days_from_monday()), day.to_string());
        let is_ordinal = |word: &str| numbers::is_ordinal(word) || ["st", "nd", "rd", "th"].contains(&word);
        let is_implied = self.words[..self.caller_words].iter().zip(&self.readings).any(|(word, readings)| {
            word == weekday
                || RELATIVE_DAYS.contains(&word.as_str())
                || readings.iter().any(|(text, next)| *text == day && is_ordinal(&self.words[next - 1]))
        });
        is_named || is_implied || self.spells(&date.to_string())
    }

    fn has_time(&self, time: NaiveTime) -> bool {
        let (hour, minute) = (time.hour12().1, time.minute());
        let next = hour % 12 + 1;
        let mut ways = vec![format!("{minute} past {hour}"), format!("{} to {next}", 60 - minute)];
        ways.extend([hour, time.hour()].map(|hour| format!("{hour}:{minute:02}")));
        match minute {
            0 if hour == 12 => ways.extend(["12", "noon", "midday", "midnight"].map(String::from)),
            0 => ways.extend([hour, time.hour()].map(|hour| hour.to_string())),
            15 => ways.extend(["past", "after"].map(|link| format!("quarter {link} {hour}"))),
            30 => ways.extend(["past", ""].map(|link| format!("half {link} {hour}"))),
            45 => ways.push(format!("quarter to {next}")),
            _ => {}
        }
        ways.iter().any(|way| self.spells(way))
    }

    /// Whether some run of whole words can be read as the value's letters and digits.
    fn spells(&self, value: &str) -> bool {
        let value = words(value).concat();
        let (mut open, mut seen): (Vec<_>, _) = ((0..self.words.len()).map(|at| (at, 0)).collect(), HashSet::new());
        while let Some((at, matched)) = open.pop() {
            if matched == value.len() {
                return true;
            }
            let fitting =
                self.readings.get(at).into_iter().flatten().filter(|way| value[matched..].starts_with(&way.0));
            open.extend(fitting.map(|(text, next)| (*next, matched + text.len())).filter(|state| seen.insert(*state)));
        }
        value.is_empty()
    }
}

fn time(text: &str) -> Option<NaiveTime> {
    NaiveTime::parse_and_remainder(text, "%H:%M").ok().map(|(time, _)| time)
}

/// Runs of letters and runs of digits, in lower case. A character of an unspaced script is a word.
fn words(text: &str) -> Vec<String> {
    let letters: Vec<char> = text.to_lowercase().chars().collect();
    let joins = |a: &char, b: &char| {
        a.is_numeric() == b.is_numeric() && [a, b].iter().all(|c| c.is_alphanumeric() && !crate::text::is_unspaced(**c))
    };
    letters.chunk_by(joins).filter(|run| run[0].is_alphanumeric()).map(String::from_iter).collect()
}

fn readings(words: &[String], at: usize) -> Vec<(String, usize)> {
    let (word, next) = (words[at].as_str(), words.get(at + 1).map_or("", String::as_str));
    let mut ways = vec![(word.to_string(), at + 1)];
    ways.extend(numbers::leading(&words[at..]).into_iter().map(|(number, count)| (number.to_string(), at + count)));
    if let Ok(number) = word.parse::<u64>() {
        ways.push((number.to_string(), at + 1 + usize::from(["st", "nd", "rd", "th"].contains(&next))));
    }
    if SYMBOLS.contains(&word) {
        ways.push((String::new(), at + 1));
    }
    if SPELLING_ALPHABET.split(' ').any(|name| name == word) {
        ways.push((word[..1].into(), at + 1));
    }
    if let Some(extra) = ["double", "triple"].iter().position(|name| *name == word).filter(|_| !next.is_empty()) {
        let signs = numbers::small(next).map(|digit| digit.to_string()).into_iter().chain([next.to_string()]);
        ways.extend(signs.map(|sign| (sign.repeat(2 + extra), at + 2)));
    }
    ways
}
