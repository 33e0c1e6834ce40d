//! Dates and timestamps. Where either number could be the month, the first is, unless dots separate them.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::calendar::{day_of_month, is_day, is_month, month};
use super::context::Context;
use super::numbers::{cardinal, ordinal, two_digits, year};
use super::patterns::{int, is_digit, is_number, pattern, text};
use super::tables::is_among;
use super::times::{is_half_of_day, is_time, of_24_hours};
use super::units::is_counted;

pub const TIMESTAMP: &str =
    r"(\d{4})-?(\d\d)-?(\d\d)[Tt](\d\d):?(\d\d)(?::?(\d\d)(?:[.,]\d+)?)?(?:([Zz])|([-+])(\d\d)(?::?(\d\d))?)?";
pub const NUMERIC: &str = r"(\d{4}|\d\d?)([-/.])(\d\d?)([-/.])(\d{4}|\d\d?)\b";

/// What follows one of these is a date if it can be.
const SURE_CUES: &str = "due dated date dates birth birthday born dob appointment appt visit booked scheduled \
    rescheduled until till today tomorrow expires expiry expiration exp effective deadline starting closed";
/// What follows one of these may as well be a common fraction.
const WEAK_CUES: &str = "by for from to before after since through about between";
/// After "on", a common fraction is a date only before these: "on 1/2 at noon", but "on 1/2 power".
const AFTER_DATE: &str = "at and or to through with for in from if is then so but because when as please too instead \
    after before by works";
const MEASURED: &str = "a an the cup inch mile pound ounce teaspoon tablespoon tank acre hour day price off full time";

pub fn timestamp(found: &Captures, _: &Context) -> Option<String> {
    let date = format!("{} , {}", month_and_day(int(found, 2), int(found, 3))?, year(int(found, 1)));
    let (hours, minutes) = (int(found, 9), int(found, 10));
    let zone = match text(found, 8) {
        "" if found.get(7).is_none() => String::new(),
        _ if hours + minutes == 0 => "U.T.C.".into(),
        sign => {
            let minutes = if minutes == 0 { String::new() } else { two_digits(minutes) };
            format!(", U.T.C. {} {} {minutes}", if sign == "+" { "plus" } else { "minus" }, cardinal(hours))
        }
    };
    Some(format!("{date} at {} {zone}", of_24_hours(int(found, 4), int(found, 5), int(found, 6))))
}

/// Three numbers, in any usual order.
pub fn numeric(found: &Captures, context: &Context) -> Option<String> {
    let is_sure = has_full_year(found) || &found[2] == "/";
    // "1.2.10" is a version, and "10-5-12" may be a score.
    let is_padded = found[1].starts_with('0') || (&found[2] == "-" && found[3].starts_with('0'));
    let is_cued = || (&found[2] == "-" || found[0].len() == 8) && matches!(cue(context), Some(Cue::Sure | Cue::On));
    let date = full_date(found).filter(|_| is_sure || is_padded || is_cued())?;
    let is_timed = context.next.contains(':') && context.next.starts_with(is_digit);
    Some(if is_timed { date + " at" } else { date })
}

/// Whether a word starts with what can only be a date.
pub fn is_date(word: &str) -> bool {
    static PATTERNS: LazyLock<[Regex; 2]> =
        LazyLock::new(|| [format!("^{TIMESTAMP}"), format!("^{NUMERIC}$")].map(|source| pattern(&source)));
    let [timestamp, numeric] = &*PATTERNS;
    timestamp.is_match(word)
        || numeric.captures(word).is_some_and(|found| has_full_year(&found) && full_date(&found).is_some())
}

/// "09/2027".
pub fn month_and_year(found: &Captures, context: &Context) -> Option<String> {
    let name = month(int(found, 1)).filter(|_| found[1].len() == 2 || cue(context).is_some())?;
    Some(format!("{name} {}", year(int(found, 2))))
}

/// "2027-03", but not the years "2004-05".
pub fn year_and_month(found: &Captures, _: &Context) -> Option<String> {
    let name = month(int(found, 2)).filter(|_| int(found, 2) <= int(found, 1) % 100)?;
    Some(format!("{name} {}", year(int(found, 1))))
}

/// "3/9", where its neighbours show that it is neither a fraction nor a score.
pub fn without_year(found: &Captures, context: &Context) -> Option<String> {
    let (first, second, next) = (int(found, 1), int(found, 2), context.next);
    if context.in_equation || is_counted(next) || is_among(MEASURED, next) || &found[0] == "24/7" {
        return None;
    }
    let is_common = (first < second && (second <= 4 || (second == 8 && first % 2 == 1)))
        || (first == 1 && second <= 10)
        || &found[0] == "9/11";
    let is_padded = found[1].starts_with('0') || found[2].starts_with('0');
    let is_timed = context.ahead().take(2).any(|later| is_time(&later.word.core) && !is_number(&later.word.core));
    let is_date = match cue(context) {
        Some(Cue::Sure) => true,
        _ if is_padded || is_timed => true,
        Some(Cue::On) => !is_common || !next.starts_with(char::is_lowercase) || is_among(AFTER_DATE, next),
        Some(Cue::Weak) => !is_common,
        None => !is_common && is_among("at work works", next),
    };
    let is_expiry = context.behind().take(3).any(|earlier| earlier.word.core.to_lowercase().starts_with("exp"));
    if is_date && is_expiry && found[1].len() == 2 && second > 12 {
        // A card's month and year look like a month and a day, and a plain number is right for both.
        return Some(format!("{} {}", month(first)?, cardinal(second)));
    }
    month_and_day(first, second).or_else(|| month_and_day(second, first)).filter(|_| is_date)
}

/// The numbers in "March 9", "March 9-12", "March 9 or 10" and "9 March".
pub fn days_of_month(found: &Captures, context: &Context) -> Option<String> {
    let Context { word, previous, next, .. } = *context;
    if found[0].len() != word.core.len() || is_counted(next) || is_half_of_day(next) || next == "o'clock" {
        return None;
    }
    let day = day_of_month(&found[1])?;
    let said = match found.get(2) {
        Some(last) => format!("{} to {}", ordinal(day), ordinal(day_of_month(last.as_str())?)),
        None => ordinal(day),
    };
    let first = context.first_in_list(|word| day_of_month(word).is_some());
    // "March 9, 10 to 12" and "March 3, 8-5" go on with hours.
    let is_hours = context.is_after(',') && (found.get(2).is_some() || is_among("to - –", next));
    let is_listed = !is_hours && day_of_month(&first.word.core).is_some_and(|earlier| earlier < day);
    let has_day_already = context.behind().next().is_some_and(|month| day_of_month(month.previous).is_some());
    if (is_month(previous) && !has_day_already) || (is_listed && is_month(first.previous) && context.back(2) != "to") {
        Some(said)
    } else {
        is_month(next).then(|| format!("{} {said} of", if previous == "the" { "" } else { "the" }))
    }
}

enum Cue {
    Sure,
    On,
    Weak,
}

fn cue(context: &Context) -> Option<Cue> {
    let first = context.first_in_list(|word| word.contains('/'));
    let mut before = first.behind().take_while(|earlier| !matches!(earlier.word.pause, Some('.' | '!' | '?')));
    let mut next_cue = || before.find(|earlier| !is_among("is was are be will as", &earlier.word.core));
    let nearest = next_cue()?;
    let lower = nearest.word.core.to_lowercase();
    let is_sure = |word: &str| is_day(word) || is_among(SURE_CUES, &word.to_lowercase());
    if lower == "on" || is_among(WEAK_CUES, &lower) {
        let own = if lower == "on" { Cue::On } else { Cue::Weak };
        Some(if next_cue().is_some_and(|earlier| is_sure(&earlier.word.core)) { Cue::Sure } else { own })
    } else {
        is_sure(&nearest.word.core).then_some(Cue::Sure)
    }
}

fn has_full_year(found: &Captures) -> bool {
    [1, 5].into_iter().any(|group| (1000..2200).contains(&int(found, group)))
}

fn full_date(found: &Captures) -> Option<String> {
    let [first, second, third] = [1, 3, 5].map(|group| int(found, group));
    let (date, in_year) = match (found[1].len(), found[5].len()) {
        _ if found[2] != found[4] => return None,
        (4, 1 | 2) => (month_and_day(second, third)?, year(first)),
        (1 | 2, length @ (2 | 4)) => {
            let (first, second) = if &found[2] == "." { (second, first) } else { (first, second) };
            let date = month_and_day(first, second).or_else(|| month_and_day(second, first))?;
            (date, if length == 2 { two_digits(third) } else { year(third) })
        }
        _ => return None,
    };
    Some(format!("{date} , {in_year}"))
}

fn month_and_day(number: u64, day: u64) -> Option<String> {
    month(number).filter(|_| (1..=31).contains(&day)).map(|name| format!("{name} {}", ordinal(day)))
}
