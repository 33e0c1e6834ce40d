//! Values that are picked from a list: an `enum`, a yes or a no, or something that the instructions name.

use std::ops::Range;

use serde_json::Value;

use super::context::Context;
use super::glossary::Entry;
use crate::functions::field::{Field, Kind};
use crate::functions::manner;
use crate::functions::profile::Profile;
use crate::functions::reading::words::{Word, has_phrase, is_at, joined, shares_stem, split_name};
use crate::functions::reading::{Said, Text, part_of_day};

/// The score of a choice that was said by its name.
pub const NAMED: f32 = 2.0;
/// How like the caller's words a choice must be that they did not name, and by how much it must lead the others.
/// Between the two, about three guesses in five were right, which is too few to act on.
const SURE: (f32, f32) = (0.35, 0.1);
const LIKELY: (f32, f32) = (0.25, 0.03);
const MAX_COMPARED: usize = 32;

/// A value, where it was said, and its score.
pub type Found = (Value, Range<usize>, f32);

pub fn named(field: &Field, profile: &Profile, text: &Text) -> Vec<Found> {
    let names = Vec::from_iter(field.choices().iter().map(|value| split_name(&plain(value))));
    if let Some(found) = by_time_of_day(field, text) {
        return vec![found];
    }
    let find = |(value, own): (&Value, &Vec<Word>)| {
        if let Ok(number) = plain(value).parse::<f64>() {
            let is_it = |said: &Said| match said {
                Said::Seconds(seconds) => field.unit().is_some_and(|unit| seconds / unit == number),
                said => *said == Said::Number(number),
            };
            return text
                .mentions
                .iter()
                .rfind(|own| is_it(&own.said))
                .map(|own| (value.clone(), own.words.clone(), 1.0));
        }
        let is_small = own.iter().all(|word| !word.is_content());
        let is_meant = |at: &Range<usize>| match &own[..] {
            [letter] if letter.is_letter() => {
                text.words[..at.start].last().is_some_and(|last| shares_stem(&field.label, last))
                    || text.words.len() <= 2
            }
            // "My phone is" leads to another field's value.
            [word]
                if profile.fields.iter().any(|other| {
                    other.name != field.name && other.kind != Kind::Choice && shares_stem(&other.label, word)
                }) =>
            {
                !text.words[at.start].text.ends_with("'s") && !is_at(&text.words, at.end, "is number")
            }
            _ => {
                !is_small
                    || !text
                        .mentions
                        .iter()
                        .any(|date| matches!(date.said, Said::Date(_)) && date.words.start == at.end)
            }
        };
        if let Some(at) = text.find(own).filter(is_meant).last() {
            return Some((value.clone(), at, if is_small { 1.0 } else { NAMED } + 0.1 * own.len() as f32));
        }
        let is_own = |word: &&Word| {
            word.is_content()
                && !word.is_letter()
                && !profile.knows(word)
                && names.iter().filter(|other| shares_stem(other, word)).count() == 1
        };
        hinted(value, &Vec::from_iter(own.iter().filter(is_own)), field, text)
    };
    field.choices().iter().zip(&names).filter_map(find).collect()
}

/// By the words that stand for them.
pub fn glossed(entries: &[Entry], field: &Field, text: &Text) -> Vec<Found> {
    let is_enough = |(_, at, score): &Found| {
        matches!(field.kind, Kind::Choice | Kind::Flag)
            || *score > 1.0
            || entries.len() > 1
            || text.words[at.start].is_capital
    };
    entries.iter().filter_map(|entry| hinted(&entry.value, &entry.words, field, text)).filter(is_enough).collect()
}

fn hinted(value: &Value, hints: &[&Word], field: &Field, text: &Text) -> Option<Found> {
    let is_kin = |a: &Word, b: &Word| {
        let common = a.text.bytes().zip(b.text.bytes()).take_while(|(a, b)| a == b).count();
        a.stem == b.stem
            || common >= 5
            || a.text.strip_suffix("ly") == Some(&b.text)
            || (common == a.text.len() && common > 3 - usize::from(a.is_acronym))
    };
    let is_hint = |at: &usize| {
        let word = &text.words[*at];
        hints.iter().any(|hint| is_kin(hint, word)) && !shares_stem(&field.label, word) && word.is_content()
    };
    let places: Vec<usize> = (0..text.words.len()).filter(is_hint).collect();
    let start = |end: usize| (0..=end).rev().take_while(|at| places.contains(at)).last().unwrap_or(end);
    places.last().map(|&at| (value.clone(), start(at)..at + 1, 0.6 + 0.4 * places.len().min(3) as f32))
}

/// For choices such as "morning" and "afternoon".
fn by_time_of_day(field: &Field, text: &Text) -> Option<Found> {
    let hours = [("morning am", 0), ("afternoon pm", 12), ("evening night", 17)];
    let from = |value: &Value| {
        let name = split_name(value.as_str()?);
        hours.iter().find(|(names, _)| is_at(&name, 0, names) && name.len() == 1).map(|(_, hour)| hour * 60)
    };
    let parts = Vec::from_iter(field.choices().iter().filter_map(|value| Some((from(value)?, value))));
    let said = text.mentions.iter().rev().find_map(|mention| match mention.said {
        Said::Time(time) if !time.is_doubtful => {
            let minutes = time.minutes + 720 * u32::from(time.is_ambiguous && time.minutes < 7 * 60);
            Some(minutes.saturating_sub(is_at(&text.words, mention.words.start.wrapping_sub(1), "before by").into()))
        }
        _ => None,
    });
    let minutes = part_of_day(&text.words).or(said).filter(|_| parts.len() > 1)?;
    let (_, value) = parts.into_iter().filter(|(from, _)| *from <= minutes).max_by_key(|(from, _)| *from)?;
    Some((value.clone(), 0..0, NAMED))
}

pub fn flag(field: &Field, profile: &Profile, words: &[Word], is_asked: bool) -> Option<Found> {
    let is_undone = |word: &Word| field.label.iter().any(|own| word.stem.strip_prefix("un") == Some(&own.stem));
    let is_named = |word: &Word| {
        let is_own = shares_stem(&field.label, word) && !word.is("need needed needs want wants is has");
        word.is_content() && (is_undone(word) || (is_own && (field.is_required || !profile.is_named_by(word))))
    };
    match words.iter().rposition(is_named) {
        Some(at) => {
            let is_denied = manner::is_negated(words, at) || has_phrase(&words[at.saturating_sub(2)..at], "not, isn't");
            Some(((is_denied == is_undone(&words[at])).into(), at..at + 1, NAMED))
        }
        None if is_asked && (manner::is_yes(words) || is_at(words, 0, "no nope")) => {
            Some((manner::is_yes(words).into(), 0..0, NAMED))
        }
        None => None,
    }
}

/// The choice that is most like words of the caller's that serve for nothing else, if one clearly is.
pub fn likeliest(cx: Context, entries: &[Entry], spare: &[String], must_be_sure: bool) -> Option<Value> {
    let likeness = |entry: &Entry| {
        let name = joined(&split_name(entry.value.as_str()?));
        let gloss = Vec::from_iter(entry.words.iter().take(8).map(|word| word.text.as_str())).join(" ");
        let texts = [name, gloss].into_iter().filter(|text| !text.is_empty());
        let each = texts.flat_map(|own| spare.iter().map(move |said| cx.similarity.between(said, &own)));
        Some((each.fold(0.0, f32::max), entry.value.clone()))
    };
    let mut ranked: Vec<_> = entries.iter().filter(|_| entries.len() <= MAX_COMPARED).filter_map(likeness).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (like, lead) = if must_be_sure { SURE } else { LIKELY };
    match &ranked[..] {
        [(best, value), (next, _), ..] if *best >= like && best - next >= lead => Some(value.clone()),
        _ => None,
    }
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}
