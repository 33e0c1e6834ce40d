//! Times of day.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::calendar::{is_day, is_month};
use super::context::Context;
use super::letters::spell;
use super::numbers::{cardinal, two_digits};
use super::patterns::{int, is_name, pattern, text};
use super::tables::is_among;
use super::units::is_counted;

pub const CLOCK: &str = r"(\d\d?)(?:([:.])([0-5]\d)(?::([0-5]\d))?)?(?:(?i:([ap])\.?m)|(Z))?\b";

/// "14:15" after one of these is a duration, a score or a ratio.
const BEFORE_OTHER: &str = "in took lasts lasted ran ratio odds scale score scored won lost verse chapter";
/// After any other capital it may be a chapter and a verse.
const BEFORE_TIME: &str = "At By From Until Till Around About Before After Between Open Today Tomorrow Tonight Try Is \
    Or And It's That's Does Would";

/// Whether a word could be a time of day, or the end of one: "9", "9:30", "5pm", "p.m", "noon".
pub fn is_time(word: &str) -> bool {
    static TIME: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?i)^(?:\d\d?(?::[0-5]\d)?|(?:\d\d?(?:[:.][0-5]\d)?)?[ap]\.?m|noon|midnight)$"));
    TIME.is_match(word)
}

pub fn is_half_of_day(word: &str) -> bool {
    is_among("am pm a.m p.m", &word.to_lowercase())
}

pub fn clock(found: &Captures, context: &Context) -> Option<String> {
    let Context { previous, next, .. } = *context;
    let (hour, minute, second, half) = (int(found, 1), int(found, 3), int(found, 4), text(found, 5));
    let has_half = !half.is_empty() || is_half_of_day(next);
    let is_time = match text(found, 2) {
        ":" => next != "ratio",
        "." => has_half,
        _ => !half.is_empty(),
    };
    if !is_time {
        return None;
    }
    let is_cued = is_day(previous) || is_month(previous) || is_among(BEFORE_TIME, previous);
    let is_other = is_among(BEFORE_OTHER, previous) || (is_name(previous) && !is_cued) || is_counted(next);
    let is_24_hour = (13..24).contains(&hour) || (&found[1] == "00" && found.get(4).is_none());
    Some(if has_half {
        let half = if half.is_empty() { String::new() } else { spell(&format!("{half}m")) };
        format!("{} {half}", say(if is_24_hour { on_dial(hour) } else { hour }, minute, second, ""))
    } else if found.get(6).is_some() {
        of_24_hours(hour, minute, second) + " U.T.C."
    } else if is_24_hour && !is_other {
        of_24_hours(hour, minute, second)
    } else {
        say(hour, minute, second, if (1..=12).contains(&hour) { "o'clock" } else { "hundred" })
    })
}

/// A time that is written by the 24-hour clock is said by the 12-hour one.
pub fn of_24_hours(hour: u64, minute: u64, second: u64) -> String {
    format!("{} {}", say(on_dial(hour), minute, second, ""), if hour % 24 < 12 { "A.M." } else { "P.M." })
}

fn on_dial(hour: u64) -> u64 {
    (hour + 11) % 12 + 1
}

fn say(hour: u64, minute: u64, second: u64, on_the_hour: &str) -> String {
    let minutes = if minute == 0 { on_the_hour.into() } else { two_digits(minute) };
    let seconds = match second {
        0 => String::new(),
        1 => "and one second".into(),
        _ => format!("and {} seconds", cardinal(second)),
    };
    format!("{} {minutes} {seconds}", cardinal(hour))
}
