//! Dates and times of day, as callers say them in English and as programs write them.

use std::ops::Range;

use chrono::{Datelike, Days, Months, NaiveDate};

use super::numbers::{cardinal, duration, ordinal, small};
use super::words::{Word, has_phrase, is_at, phrase_at};

const MONTHS: [&str; 2] = [
    "january february march april may june july august september october november december",
    "jan feb mar apr may jun jul aug sep oct nov dec",
];
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";
/// A date with no year is the next such, unless it was this few days ago.
const RECENT_DAYS: u64 = 60;
/// In seconds. Months are not counted ahead, since their lengths differ.
const DAYS_AHEAD: Range<f64> = 86_400.0..30.0 * 86_400.0;

pub fn is_calendar_word(word: &Word) -> bool {
    word.is(MONTHS[0]) || word.is(WEEKDAYS) || word.is("today tonight tomorrow yesterday pm")
}

/// `earlier` is the date last mentioned, from which "the fifth" takes its month.
pub fn date(words: &[Word], at: usize, today: NaiveDate, earlier: Option<NaiveDate>) -> Option<(NaiveDate, usize)> {
    let exact = |at: usize| in_figures(words, at, today).or_else(|| with_month(words, at, today));
    let relative = [
        ("day after tomorrow", 2),
        ("tomorrow", 1),
        ("today, tonight, this morning, this afternoon, this evening", 0),
        ("yesterday, last night", -1),
        ("day before yesterday", -2),
    ];
    let near = relative.iter().find_map(|(phrases, days)| Some((*days, phrase_at(words, at, phrases)?)));
    let weekday = words[at].place_in(WEEKDAYS).map(|day| {
        let ahead = i64::from((day + 6 - today.weekday().num_days_from_monday()) % 7 + 1);
        let is_past = is_at(words, at.wrapping_sub(1), "last since past");
        (if is_past { (ahead - 1) % 7 - 6 - 7 * i64::from(ahead == 7) } else { ahead }, at + 1)
    });
    if let Some((days, end)) = near.or(weekday) {
        let next = end + usize::from(is_at(words, end, "the"));
        let exact = words
            .get(next)
            .filter(|next| !next.opens_sentence)
            .and_then(|_| exact(next).or(day_alone(words, next, today)));
        return exact.or(Some((today.checked_add_signed(chrono::Duration::days(days))?, end)));
    }
    let later = || {
        let is_in = words[at].is("in");
        let (seconds, end) = duration(words, at + usize::from(is_in)).filter(|(own, _)| DAYS_AHEAD.contains(own))?;
        let froms = [("from today, from now", 0), ("from tomorrow", 1)];
        let from = froms.iter().find_map(|(phrases, more)| Some((*more, phrase_at(words, end, phrases)?)));
        let (more, end) = from.or(is_in.then_some((0, end)))?;
        Some((today.checked_add_days(Days::new((seconds / 86_400.0) as u64 + more))?, end))
    };
    // "June 6 to 10".
    let range_end = || {
        let is_after_day = is_at(words, at.wrapping_sub(1), "to through until till")
            && (2..=5).any(|back| words.get(at.wrapping_sub(back)).is_some_and(|word| word.is(MONTHS[0])));
        let (day, end) = ordinal(words, at).or(small(words, at)).filter(|_| is_after_day)?;
        Some((earlier?.with_day(day).filter(|date| Some(*date) > earlier && is_bare(words, end))?, end))
    };
    let from = earlier
        .and_then(|day| Some(day.with_day(1)?.max(if day < today { NaiveDate::MIN } else { today })))
        .unwrap_or(today);
    exact(at).or_else(later).or_else(range_end).or_else(|| day_alone(words, at, from))
}

/// A month with no day. With no year either it is the latest such, as months are mostly named to look back.
pub fn month(words: &[Word], at: usize, today: NaiveDate) -> Option<(NaiveDate, usize)> {
    let this = today.with_day(1)?;
    if is_at(words, at + 1, "month month's") {
        let first = match words[at].place_in("last this next")? {
            0 => this.checked_sub_months(Months::new(1)),
            ahead => this.checked_add_months(Months::new(ahead - 1)),
        };
        return Some((first?, at + 2));
    }
    let month = MONTHS.iter().find_map(|names| words[at].place_in(names))? + 1;
    let is_other_word = words[at].is("may mar") && (!words[at].is_capital || words[at].opens_sentence);
    let near = &words[at..words.len().min(at + 8)];
    let named = ["last year", "this year", "next year"].iter().position(|phrase| has_phrase(near, phrase));
    let stated = year(words, at + 1);
    let year = stated.map(|(year, _)| year as i32).or(named.map(|place| today.year() + place as i32 - 1));
    let first = NaiveDate::from_ymd_opt(year.unwrap_or(today.year() - i32::from(month > today.month())), month, 1)?;
    (!is_other_word).then_some((first, stated.map_or(at + 1, |(_, end)| end)))
}

/// A time of day that stands for the last part of one that the words name.
pub fn part_of_day(words: &[Word]) -> Option<u32> {
    let parts = [
        ("before noon, before lunch, before midday, morning, first thing", 9),
        ("after noon, after lunch, afternoon", 14),
        ("evening, tonight, after work, after dinner", 19),
    ];
    let named = |at: usize| parts.iter().find(|(phrases, _)| phrase_at(words, at, phrases).is_some());
    let is_greeting = |at: usize| {
        is_at(words, at.wrapping_sub(1), "good all") || (at == 0 && !words.get(1).is_none_or(Word::runs_on))
    };
    (0..words.len()).rev().filter(|at| !is_greeting(*at)).find_map(named).map(|(_, hour)| hour * 60)
}

/// "2027-03-09", "3/9" or "3/9/27".
fn in_figures(words: &[Word], at: usize, today: NaiveDate) -> Option<(NaiveDate, usize)> {
    let mark = words.get(at + 1).map(|next| next.gap.as_str()).filter(|mark| ["-", "/"].contains(mark))?;
    let run = words[at + 1..].iter().take(3).take_while(|next| next.is_joined && next.gap == mark && next.is_digits());
    let parts: Vec<u32> =
        words[at..=at + run.count()].iter().map(|word| word.text.parse().ok()).collect::<Option<_>>()?;
    let either = |year, a, b| on(year, a, b, today).or_else(|| on(year, b, a, today));
    let date = match parts[..] {
        [year @ 1900..2200, month, day] => on(Some(year), month, day, today),
        [a, b, year @ 1900..2200] => either(Some(year), a, b),
        [a, b, year @ 0..100] if mark == "/" => either(Some(year + if year < 50 { 2000 } else { 1900 }), a, b),
        [a, b] if mark == "/" => on(None, a, b, today),
        _ => None,
    };
    Some((date?, at + parts.len()))
}

/// "March ninth" or "the 9th of March", with any year.
fn with_month(words: &[Word], at: usize, today: NaiveDate) -> Option<(NaiveDate, usize)> {
    let month = |at: usize| Some(MONTHS.iter().find_map(|names| words.get(at)?.place_in(names))? + 1);
    let day = |at: usize| ordinal(words, at).or_else(|| small(words, at));
    let (month, day, end) = match month(at) {
        Some(month) => day(at + 1 + usize::from(is_at(words, at + 1, "the"))).map(|(day, end)| (month, day, end))?,
        None => {
            let (day, end) = day(at)?;
            let next = end + usize::from(is_at(words, end, "of"));
            let is_verb = is_at(words, end, "may") && !words[end].is_capital;
            (month(next).filter(|_| words[next].runs_on() && !is_verb)?, day, next + 1)
        }
    };
    let year = year(words, end);
    Some((on(year.map(|(year, _)| year), month, day, today)?, year.map_or(end, |(_, end)| end)))
}

fn year(words: &[Word], at: usize) -> Option<(u32, usize)> {
    let in_pairs = || {
        let (century, end) = small(words, at).filter(|(century, _)| (19..=20).contains(century))?;
        let (year, end) = small(words, end + usize::from(is_at(words, end, "oh")))?;
        Some((100 * century + year, end))
    };
    cardinal(words, at)
        .map(|(year, end)| (year as u32, end))
        .filter(|(year, _)| (1900..2200).contains(year))
        .or_else(in_pairs)
}

/// "the ninth", unless it is the ninth of something: the first such day from `from` on.
fn day_alone(words: &[Word], at: usize, from: NaiveDate) -> Option<(NaiveDate, usize)> {
    let (day, end) = ordinal(words, at).filter(|_| is_at(words, at.wrapping_sub(1), "the"))?;
    let dates = (0..3).filter_map(|months| from.checked_add_months(Months::new(months))?.with_day(day));
    Some((dates.filter(|date| is_bare(words, end) && *date >= from).min()?, end))
}

/// Whether the number that ends at `end` counts nothing that follows it.
fn is_bare(words: &[Word], end: usize) -> bool {
    let links = "at to until till through and for from instead please then in works is if would around with but or";
    words.get(end).is_none_or(|next| !next.runs_on() || next.is(links))
}

fn on(year: Option<u32>, month: u32, day: u32, today: NaiveDate) -> Option<NaiveDate> {
    let Some(year) = year else {
        let from = today.checked_sub_days(Days::new(RECENT_DAYS))?;
        return (0..5)
            .filter_map(|more| NaiveDate::from_ymd_opt(from.year() + more, month, day))
            .find(|date| *date >= from);
    };
    NaiveDate::from_ymd_opt(year as i32, month, day)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time {
    /// Since midnight.
    pub minutes: u32,
    /// It could as well be twelve hours later.
    pub is_ambiguous: bool,
    /// It could as well be no time at all, as "seven" could.
    pub is_doubtful: bool,
}

impl Time {
    /// As a program means it, to which 12:30 is just after noon.
    pub fn on_24_hour_clock(self) -> u32 {
        if self.is_ambiguous && self.minutes < 60 { self.minutes + 720 } else { self.minutes }
    }

    pub fn may_be(self, minutes: u32) -> bool {
        self.minutes == minutes || (self.is_ambiguous && self.minutes + 720 == minutes)
    }
}

pub fn time(words: &[Word], at: usize) -> Option<(Time, usize)> {
    if let Some(hour) = words[at].place_in("midnight noon midday") {
        return Some((Time { minutes: 720 * hour.min(1), is_ambiguous: false, is_doubtful: false }, at + 1));
    }
    let (hour, minute, mut end, mut is_clear) = past_or_to(words, at).or_else(|| hour_first(words, at))?;
    if let Some(after) = phrase_at(words, end, "o'clock, o clock, oclock") {
        (end, is_clear) = (after, true);
    }
    let morning = phrase_at(words, end, "am, a m, in the morning");
    let evening = phrase_at(words, end, "pm, p m, in the afternoon, in the evening, at night");
    let half = morning.or(evening).filter(|_| (1..=12).contains(&hour));
    let follows_at = is_at(words, at.wrapping_sub(1), "at around")
        && words
            .get(end)
            .is_none_or(|next| !next.runs_on() || !next.is_content() || is_calendar_word(next) || next.is("works"));
    let is_ambiguous = half.is_none() && (1..=12).contains(&hour) && !words[at].text.starts_with('0');
    let hour = if half.is_some() || is_ambiguous {
        hour % 12 + 12 * u32::from(half.is_some() && evening.is_some())
    } else {
        hour
    };
    let is_doubtful = !(is_clear || half.is_some() || follows_at);
    (hour < 24 && minute < 60)
        .then(|| (Time { minutes: 60 * hour + minute, is_ambiguous, is_doubtful }, half.unwrap_or(end)))
}

/// The hour, the minute, where they end, and whether they can only be a time.
type Clock = (u32, u32, usize, bool);

/// "half past ten", "half ten" or "a quarter to three".
fn past_or_to(words: &[Word], at: usize) -> Option<Clock> {
    let named = words[at].place_in("quarter half").map(|place| (15 + 15 * place, at + 1));
    if let Some((hour, end)) = small(words, at + 1).filter(|(hour, _)| words[at].is("half") && *hour <= 12) {
        return Some((hour, 30, end, true));
    }
    let (minute, next) = named.or_else(|| small(words, at))?;
    let (hour, end) = small(words, next + 1).filter(|(hour, _)| (1..=12).contains(hour))?;
    match words[next].text.as_str() {
        "past" => Some((hour, minute, end, true)),
        "to" if named.is_some() => Some(((hour + 10) % 12 + 1, 60 - minute, end, true)),
        _ => None,
    }
}

/// "10:30", "ten thirty", "1030" or "ten".
fn hour_first(words: &[Word], at: usize) -> Option<Clock> {
    let word = &words[at];
    if word.is_digits() && (3..=4).contains(&word.text.len()) {
        return word.text.parse().ok().map(|both: u32| (both / 100, both % 100, at + 1, false));
    }
    let (hour, next) = small(words, at)?;
    let is_figures = |at: usize, marks: &[&str]| {
        words.get(at).is_some_and(|own| {
            own.is_joined && own.is_digits() && own.text.len() == 2 && marks.contains(&own.gap.as_str())
        })
    };
    if is_figures(next, &[":", "."]) {
        let end = next + 1 + usize::from(is_figures(next + 1, &[":"]));
        return Some((hour, words[next].text.parse().ok()?, end, words[next].gap == ":"));
    }
    let has_oh = is_at(words, next, "oh o");
    let minute = small(words, next + usize::from(has_oh))
        .filter(|(minute, _)| words[next].runs_on() && has_oh == (*minute < 10));
    let Some((minute, end)) = minute else { return Some((hour, 0, next, false)) };
    // Among other numbers it is part of a code, and before a noun it is two numbers.
    let is_alone = small(words, at.wrapping_sub(1)).is_none()
        && words.get(end).is_none_or(|next| {
            (small(words, end).is_none() || (next.is("one") && is_at(words, at.wrapping_sub(1), "the")))
                && (!next.runs_on()
                    || !next.is_content()
                    || is_calendar_word(next)
                    || next.is("works sounds suits show slot"))
        });
    let is_in_code = words.get(at.wrapping_sub(1)).is_some_and(|last| {
        last.is("number room flight is")
            || (last.is_letter() && last.is_capital)
            || (last.is_acronym && last.is_content())
    });
    Some((hour, minute, end, is_alone && minute % 5 == 0 && !is_in_code))
}
