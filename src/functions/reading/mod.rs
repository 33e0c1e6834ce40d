//! The values that a text mentions: dates, times, numbers, codes, addresses and names.

mod calendar;
mod emails;
mod names;
mod numbers;
#[cfg(test)]
mod tests;
pub mod words;

use std::ops::Range;

use chrono::NaiveDate;

pub use calendar::{Time, part_of_day};
pub use numbers::{ordinal, seconds_in, small};
use words::Word;

/// A new mention is compared with this many before it, which keeps a long text's reading linear.
const MAX_COMPARED: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Said {
    Date(NaiveDate),
    /// By its first day.
    Month(NaiveDate),
    Time(Time),
    Email(String),
    /// Digits, with any letters and hyphens.
    Code(String),
    Number(f64),
    Seconds(f64),
    /// Of a person, a place or a thing.
    Name(String),
    /// A house in a street, with or without its town.
    Address(String),
    Street(String),
}

#[derive(Clone, Debug)]
pub struct Mention {
    pub said: Said,
    pub words: Range<usize>,
}

pub struct Text {
    pub source: String,
    pub words: Vec<Word>,
    /// Words that can be read in several ways have a mention for each.
    pub mentions: Vec<Mention>,
}

impl Text {
    pub fn read(source: &str, today: NaiveDate) -> Self {
        Self::read_after(source, today, &mut None)
    }

    /// `earlier` is the date last mentioned, from which "the fifth" takes its month.
    pub fn read_after(source: &str, today: NaiveDate, earlier: &mut Option<NaiveDate>) -> Self {
        let words = words::split(source);
        let mut finder = Finder { taken: vec![false; words.len()], mentions: Vec::new() };
        let from = |at: usize, (said, end): (Said, usize)| Mention { said, words: at..end };
        finder
            .find(true, |at| emails::email(&words, at).map(|(text, words)| Mention { said: Said::Email(text), words }));
        finder.find(true, |at| {
            let (date, end) = calendar::date(&words, at, today, *earlier)?;
            *earlier = Some(date);
            Some(from(at, (Said::Date(date), end)))
        });
        finder.find(false, |at| {
            calendar::month(&words, at, today).map(|(first, end)| from(at, (Said::Month(first), end)))
        });
        finder
            .find(false, |at| names::street(source, &words, at).map(|(text, end)| from(at, (Said::Street(text), end))));
        for has_town in [true, false] {
            let address = |at| names::address(source, &words, at, has_town);
            finder.find(false, |at| address(at).map(|(text, end)| from(at, (Said::Address(text), end))));
        }
        for is_doubtful in [false, true] {
            let time = |at| calendar::time(&words, at).filter(|(time, _)| time.is_doubtful == is_doubtful);
            finder.find(!is_doubtful, |at| time(at).map(|(time, end)| from(at, (Said::Time(time), end))));
        }
        let free = finder.taken.clone();
        // A code or a name stops short of words that are already read.
        let before_taken =
            |at: usize| &words[..(at..words.len().min(at + 80)).find(|&next| free[next]).unwrap_or(words.len())];
        finder
            .find(false, |at| numbers::code(before_taken(at), at).map(|(code, end)| from(at, (Said::Code(code), end))));
        finder.find(false, |at| {
            numbers::written_code(before_taken(at), at).map(|(code, end)| from(at, (Said::Code(code), end)))
        });
        finder.find(false, |at| numbers::duration(&words, at).map(|(time, end)| from(at, (Said::Seconds(time), end))));
        finder.find(false, |at| numbers::amount(&words, at).map(|(number, end)| from(at, (Said::Number(number), end))));
        finder.find(false, |at| {
            names::name(source, before_taken(at), at).map(|(name, end)| from(at, (Said::Name(name), end)))
        });
        Self { source: source.into(), words, mentions: finder.mentions }
    }

    /// Some of its words, as they were written.
    pub fn quote(&self, words: Range<usize>) -> &str {
        quote(&self.source, &self.words[words])
    }

    /// Each place where it has these words in a row.
    pub fn find<'a>(&'a self, wanted: &'a [Word]) -> impl Iterator<Item = Range<usize>> {
        let is_same = move |own: &[Word]| {
            !wanted.is_empty() && own.iter().zip(wanted).all(|(own, wanted)| own.stem == wanted.stem)
        };
        let runs = self.words.windows(wanted.len().max(1)).enumerate();
        runs.filter(move |(_, run)| is_same(run)).map(|(start, _)| start..start + wanted.len())
    }
}

fn quote<'a>(source: &'a str, words: &[Word]) -> &'a str {
    words.first().zip(words.last()).map_or("", |(first, last)| &source[first.bytes.start..last.bytes.end])
}

struct Finder {
    /// The words that can be read in no other way.
    taken: Vec<bool>,
    mentions: Vec<Mention>,
}

impl Finder {
    fn find(&mut self, is_certain: bool, mut read: impl FnMut(usize) -> Option<Mention>) {
        let mut at = 0;
        while at < self.taken.len() {
            let mention = if self.taken[at] { None } else { read(at) };
            let mention = mention.filter(|own| !self.taken[own.words.clone()].contains(&true));
            at = mention.as_ref().map_or(at + 1, |own| own.words.end.max(at + 1));
            if let Some(mention) = mention {
                self.taken[mention.words.clone()].fill(is_certain);
                let is_same = |other: &Mention| other.words == mention.words && other.said == mention.said;
                if !self.mentions.iter().rev().take(MAX_COMPARED).any(is_same) {
                    self.mentions.push(mention);
                }
            }
        }
    }
}
