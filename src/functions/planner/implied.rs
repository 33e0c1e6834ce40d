//! Values that follow from others that the caller gave, and accounts of a problem.

use std::ops::Range;

use chrono::{Days, NaiveDate};
use serde_json::{Value, json};

use super::context::{Context, Scope};
use crate::functions::field::{Field, Kind};
use crate::functions::manner;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{has_phrase, is_at};
use crate::functions::reading::{Mention, Said, Text};

const DAY: f64 = 86_400.0;
/// What stands before the end of a span of time.
pub const UNTIL: &str = "to until till through leaving returning back out ending";

/// "From the 14th to the 18th" is four nights, and "from the 14th, for four nights" ends on the 18th.
pub fn from_span(cx: Context, profile: &Profile, scope: &Scope, field: &Field) -> Option<Value> {
    let said = || cx.said(scope).flat_map(|(turn, _)| cx.text(turn).mentions.iter().map(move |own| (turn, own)));
    let ends = |(turn, own): &(usize, &Mention)| {
        (1..=3).any(|back| is_at(&cx.text(*turn).words, own.words.start.wrapping_sub(back), UNTIL))
    };
    let as_date = |(_, own): (usize, &Mention)| if let Said::Date(date) = own.said { Some(date) } else { None };
    let as_minutes = |(turn, own): (usize, &Mention)| match own.said {
        Said::Time(time) => Some(cx.record.settle(time, turn).minutes),
        _ => None,
    };
    let first: Option<NaiveDate> = said().filter(|own| !ends(own)).filter_map(as_date).next_back();
    let length = |seconds: f64| field.write(&Said::Seconds(seconds)).filter(|_| seconds > 0.0);
    match field.kind {
        Kind::Number if field.unit()? >= DAY => {
            length((said().filter(ends).filter_map(as_date).next_back()? - first?).num_days() as f64 * DAY)
        }
        Kind::Number => {
            let is_start =
                |(turn, own): &(usize, &Mention)| is_at(&cx.text(*turn).words, own.words.end, "to until till");
            let start = said().filter(is_start).filter_map(as_minutes).next_back()?;
            length((f64::from(said().filter(ends).filter_map(as_minutes).next_back()?) - f64::from(start)) * 60.0)
        }
        Kind::Date if profile.fields.iter().any(|other| other.kind == Kind::Date && other.name != field.name) => {
            let is_one_day = cx
                .said(scope)
                .any(|(turn, _)| has_phrase(&cx.text(turn).words, "that day, same day, the day off, one day"));
            let as_days = |(_, own): (usize, &Mention)| match own.said {
                Said::Seconds(seconds) if seconds >= DAY => Some((seconds / DAY) as u64),
                _ => None,
            };
            let is_inclusive = u64::from(field.is_about("inclusive last"));
            let days =
                said().filter_map(as_days).next_back().map(|days| days - is_inclusive).or(is_one_day.then_some(0))?;
            let is_end = field.is_named("end until return out to last");
            field.write(&Said::Date(first?.checked_add_days(Days::new(days)).filter(|_| is_end)?))
        }
        _ => None,
    }
}

/// The whole of the turn that has the most to say, for a field that wants the caller's account of something.
pub fn account(cx: Context, field: &Field, spare_turns: &[usize]) -> Option<Value> {
    let is_account = field.kind == Kind::Text
        && field.is_named("description details summary problem issue complaint symptoms topic question");
    let fullest = spare_turns.chunk_by(|a, b| a == b).rev().max_by_key(|words| words.len())?;
    Some(json!(cx.text(fullest[0]).source.trim()))
        .filter(|value| is_account && fullest.len() > 1 && field.allows(value))
}

/// "Sorry, the last four are 0163" corrects a number. Words before `from` are in use, and `is_last` if it was given last.
pub fn with_new_end(
    text: &Text,
    from: usize,
    field: &Field,
    known: &Value,
    is_last: bool,
) -> Option<(Value, Range<usize>)> {
    let (words, known) = (&text.words[from..], known.as_str()?.replace('-', ""));
    let is_of_end = has_phrase(words, "the last, at the end, ends in, ends with, ending in");
    let mention = text.mentions.iter().filter(|own| own.words.start >= from).rev().find_map(|own| match &own.said {
        Said::Code(end) if end.len() == 4 || (is_of_end && (2..4).contains(&end.len())) => {
            Some((end, own.words.clone()))
        }
        _ => None,
    });
    let is_meant =
        (field.kind == Kind::Phone || (field.kind == Kind::Code && is_of_end)) && is_last && manner::corrects(words);
    let (end, at) = mention.filter(|(end, _)| is_meant && known.len() > end.len() + 1)?;
    Some((field.write(&Said::Code(format!("{}{end}", known.get(..known.len() - end.len())?)))?, at))
}
