//! The names of days and months, and when "Sat" or "mar" stands for one.

use super::context::Context;
use super::markup::Written;
use super::patterns::{is_capitalised, is_digit, is_name, is_number};
use super::tables::is_among;
use super::times::is_time;
use super::units::is_counted;

const DAYS: &str = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday";
const MONTHS: &str = "January February March April May June July August September October November December";

const BEFORE_DAY: &str = "on next this last every each until till by for from through thru is open closed except";
const AFTER_DAY: &str = "morning mornings afternoon afternoons evening evenings night at from through thru closed";
const BEFORE_MONTH: &str = "in early mid late until since next last";

/// The day that a name or its abbreviation could stand for, in any case of letters.
pub fn day_named(word: &str) -> Option<&'static str> {
    named(DAYS, word, "tues weds thur thurs")
}

pub fn month_named(word: &str) -> Option<&'static str> {
    named(MONTHS, word, "sept")
}

fn named(names: &'static str, word: &str, longer_forms: &str) -> Option<&'static str> {
    let start = word.get(..3)?;
    let name = names.split(' ').find(|name| name[..3].eq_ignore_ascii_case(start))?;
    (word.len() == 3 || name.eq_ignore_ascii_case(word) || is_among(longer_forms, &word.to_lowercase())).then_some(name)
}

/// Whether this is a day's name in full, as [`write_out`] leaves it.
pub fn is_day(word: &str) -> bool {
    is_among(DAYS, word)
}

pub fn is_month(word: &str) -> bool {
    is_among(MONTHS, word)
}

/// January is 1.
pub fn month(number: u64) -> Option<&'static str> {
    MONTHS.split(' ').nth((number as usize).checked_sub(1)?)
}

/// "9", "09" or "9th".
pub fn day_of_month(word: &str) -> Option<u64> {
    let number = ["st", "nd", "rd", "th"].iter().find_map(|ending| word.strip_suffix(ending)).unwrap_or(word);
    number.parse().ok().filter(|day| (1..=31).contains(day) && number.len() <= 2 && is_number(number))
}

/// Puts the full name in place of each word that stands for a day or a month.
pub fn write_out(words: &mut [Written]) {
    for at in 0..words.len() {
        let context = Context::new(words, at, false);
        let day = day_named(&context.word.core).filter(|_| means_day(&context));
        if let Some(name) = day.or_else(|| month_named(&context.word.core).filter(|_| means_month(&context))) {
            words[at].core = name.into();
        }
    }
}

fn means_day(context: &Context) -> bool {
    let Context { word, previous, next, .. } = *context;
    if !is_among("mon wed sat sun", &word.core.to_lowercase()) {
        return true;
    }
    let is_listed = is_day(&context.first_in_list(is_day).word.core);
    let after_link = context.ahead().nth(1).filter(|_| is_among("- – & and or to through thru", next));
    let leads_list = after_link.is_some_and(|other| day_named(&other.word.core).is_some());
    let before_date = (month_named(next).is_some() && next != "may") || (is_name(&word.core) && next.contains('/'));
    let before_hours = is_time(next) && !is_number(next);
    if is_among("the a an our", &previous.to_lowercase()) {
        return is_capitalised(&word.core) && (before_date || before_hours);
    }
    if !is_capitalised(&word.core) {
        let is_cued = is_among("on next every until", previous) && !word.core.eq_ignore_ascii_case("sun");
        return is_listed || leads_list || before_date || if is_name(&word.core) { before_hours } else { is_cued };
    }
    if is_listed || leads_list || before_date || next.starts_with(is_digit) {
        return true;
    }
    // "Sun Valley", "Dr. Sun".
    let is_cued = is_among(BEFORE_DAY, &previous.to_lowercase());
    let after_opener = context.behind().next().is_some_and(|first| first.starts_sentence() && !first.word.dotted);
    if (is_name(next) && next != "I") || (is_name(previous) && !is_cued && !after_opener) {
        return false;
    }
    let among_dates = context.behind().any(|earlier| is_day(&earlier.word.core) || is_month(&earlier.word.core));
    let opens = word.pause == Some(':') || (word.pause == Some(',') && (among_dates || context.starts_sentence()));
    is_cued || opens || is_among(AFTER_DAY, next) || (word.core != "Sun" && !context.starts_sentence())
}

fn means_month(context: &Context) -> bool {
    let Context { word, previous, next, .. } = *context;
    let counts = context.ahead().nth(1).is_some_and(|after| is_counted(&after.word.core));
    let first_number = next.split(['-', '–']).next().unwrap_or_default();
    let before_number = !counts && (day_of_month(first_number).is_some() || (next.len() == 4 && is_number(next)));
    let after_day = day_of_month(previous.rsplit(['-', '–']).next().unwrap_or_default()).is_some();
    if is_among("mar march may", &word.core) {
        let is_cued = is_day(context.back(1)) || is_among("on for until by from is", previous);
        return before_number && (is_cued || after_day);
    }
    let is_listed = is_month(&context.first_in_list(is_month).word.core);
    let after_link = context.ahead().nth(1).filter(|_| is_among("- – to through", next));
    let leads_range = after_link.is_some_and(|other| month_named(&other.word.core).is_some());
    let is_cued = is_among(BEFORE_MONTH, previous) && !is_name(next);
    before_number || after_day || (is_capitalised(&word.core) && (is_listed || leads_range || is_cued))
}
