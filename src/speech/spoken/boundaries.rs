//! Where a sentence ends, and where text may be cut without changing how it is read.

use super::abbreviations::is_dotted;
use super::calendar::{day_named, day_of_month, month_named};
use super::letters::is_letter;
use super::markup::Written;
use super::patterns::{is_capitalised, is_digit, is_name, is_number};
use super::tables::{ABBREVIATIONS, NUMBERED, ROOMS, STREETS, TITLES, find, is_among};

/// After an initial these begin a sentence, where any other capital would be a name.
const SENTENCE_STARTS: &str = "The It It's This That That's There We We're We'll You You're Your Our My I I'll I'm \
    I've Is Are Was Did Does Can Could Would Shall Please Thank Thanks What When Where Which How If And But Or";

/// When the dot after a word ends the sentence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FullStop {
    Always,
    Never,
    /// "etc.", "p.m."
    BeforeCapital,
    /// "No. 5"
    UnlessNumberFollows,
    /// "Tue. Mar 9"
    BeforeCapitalButMonth,
}

pub fn full_stop(word: &str) -> FullStop {
    let word = word.trim_start_matches(|c: char| !c.is_alphanumeric());
    // The last part of "Mon.-Fri" or "9am-5p.m" has the dot.
    let word = word.rsplit(['-', '–', '/']).next().filter(|last| last.len() > 1).unwrap_or(word);
    let lower = word.to_lowercase();
    let is_initial = word.len() == 1 && word != "I" && is_name(word);
    let is_title = is_capitalised(word) && find(TITLES, &lower).or(find(ROOMS, &lower)).is_some();
    let is_street = is_capitalised(word) && find(STREETS, &lower).is_some();
    if is_initial || is_title || is_among("e.g i.e vs cf approx u.s u.k u.n p.o", &lower) {
        FullStop::Never
    } else if find(NUMBERED, &lower).is_some() || (is_name(word) && is_short_month(word)) {
        FullStop::UnlessNumberFollows
    } else if is_name(word) && is_short_day(word) {
        FullStop::BeforeCapitalButMonth
    } else if find(ABBREVIATIONS, &lower).is_some()
        || is_street
        || is_dotted(word.trim_start_matches(|c| is_digit(c) || c == ':'))
        || is_among("oz lb lbs ft tsp tbsp min mins hr hrs", word)
    {
        FullStop::BeforeCapital
    } else {
        FullStop::Always
    }
}

/// Takes away the pause at each dot that only marks an abbreviation.
pub fn settle_dots(words: &mut [Written]) {
    for at in 1..words.len() {
        let [word, following] = &mut words[at - 1..=at] else { continue };
        if word.pause != Some('.') || !word.dotted {
            continue;
        }
        let can_end = is_letter(&word.core) || is_among("St Dr U.S U.K", &word.core);
        word.pause = match full_stop(&word.core) {
            FullStop::Always if word.numbers_a_list => Some(','),
            _ if following.starts_line => Some('.'),
            FullStop::Always => Some('.'),
            FullStop::Never => (can_end && is_among(SENTENCE_STARTS, &following.core)).then_some('.'),
            FullStop::BeforeCapitalButMonth if month_named(&following.core).is_some() => None,
            FullStop::BeforeCapital | FullStop::BeforeCapitalButMonth => is_name(&following.core).then_some('.'),
            FullStop::UnlessNumberFollows => (!following.core.starts_with(char::is_numeric)).then_some('.'),
        };
    }
}

/// Whether a word that starts with `next` may be part of one form with the end of `text`, or decide how that is read:
/// "5 kg", "415 555 0132", "Dr. Smith", "Sat at 9", "212 North Elm St".
pub fn continues(text: &str, next: char) -> bool {
    let words = text.split_whitespace().rev().map(|word| word.trim_matches(['*', '_', '`']));
    let last = words.clone().next().unwrap_or_default();
    let lower = last.to_lowercase();
    let is_short = is_short_day(last) || is_letter(last) || find(TITLES, &lower).or(find(ROOMS, &lower)).is_some();
    let in_address = words.take(5).find(|word| !is_name(word)).is_some_and(|word| word.starts_with(is_digit));
    next.is_numeric()
        || matches!(next, '-' | '–' | '#')
        || last.ends_with(|c: char| c.is_numeric() || matches!(c, '.' | '-' | '–' | '#'))
        || (is_short && is_name(last) && last != "I")
        || (in_address && next.is_uppercase())
        || awaits_label(text)
}

/// Whether `text` ends like "March 9,", where a year would belong to the same date.
pub fn awaits_year(text: &str) -> bool {
    let mut words = text.split_whitespace().rev();
    words.next().and_then(|day| day_of_month(day.strip_suffix(',')?)).is_some()
        && words.next().and_then(|month| month_named(month.trim_matches(|c: char| !c.is_alphabetic()))).is_some()
}

/// "4821 is your".
fn awaits_label(text: &str) -> bool {
    let words = text.split_whitespace().rev().take(5);
    words.clone().zip(words.skip(1)).any(|(word, before)| word == "is" && before.len() > 3 && is_number(before))
}

fn is_short_day(word: &str) -> bool {
    day_named(word).is_some_and(|name| word.len() < name.len())
}

fn is_short_month(word: &str) -> bool {
    month_named(word).is_some_and(|name| word.len() < name.len())
}
