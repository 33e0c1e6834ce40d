//! A conversation as a source of values: who said what.

use chrono::{Local, NaiveDate};
use serde_json::Value;

use super::reading::words::{Word, has_phrase, sentences};
use super::reading::{Mention, Said, Text, Time};
use super::{Call, fragments};

/// The most that is read of any one turn. Of all the turns after the instructions, twice as much is.
const MAX_BYTES: usize = 64 << 10;
/// The same for the planner, which reads each many times: of the instructions or a result, and of anything else.
const MAX_BRIEF_BYTES: [usize; 2] = [16 << 10, 1 << 10];
/// Longer turns are not taken for parts of one.
const MAX_JOINED_BYTES: usize = 400;
const ENGLISH: &str = "the a an i i'd i'm my is it it's to for you please what what's yes and of can";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    Instructions,
    Caller,
    Assistant,
    Function,
}

pub struct Turn {
    pub speaker: Speaker,
    pub text: Text,
    /// What a function's turn is the result of.
    pub call: Option<Call>,
    /// That result, if it is JSON.
    pub data: Value,
}

pub struct Record {
    /// All the instructions come first, as one turn.
    pub turns: Vec<Turn>,
    pub today: NaiveDate,
}

impl Record {
    pub fn new<'a>(messages: impl IntoIterator<Item = (Speaker, &'a str, Option<&'a Call>)>) -> Self {
        Self::within([MAX_BYTES; 2], messages)
    }

    pub fn brief<'a>(messages: impl IntoIterator<Item = (Speaker, &'a str, Option<&'a Call>)>) -> Self {
        Self::within(MAX_BRIEF_BYTES, messages)
    }

    fn within<'a>(
        limits: [usize; 2],
        messages: impl IntoIterator<Item = (Speaker, &'a str, Option<&'a Call>)>,
    ) -> Self {
        let mut said: Vec<(Speaker, String, Option<&Call>)> = vec![(Speaker::Instructions, String::new(), None)];
        for (speaker, text, call) in messages {
            if let [.., before, last, between] = &said[..]
                && [last.0, between.0, speaker] == [Speaker::Caller, Speaker::Assistant, Speaker::Caller]
                && last.1.len() + text.len() <= MAX_JOINED_BYTES
                && fragments::is_continued(&before.1, &last.1, &between.1, text)
            {
                said.pop();
            }
            let last = if speaker == Speaker::Instructions { said.first_mut() } else { said.last_mut() };
            match last.filter(|last| last.0 == speaker && call.is_none()) {
                Some((_, earlier, _)) => {
                    earlier.extend([if speaker == Speaker::Instructions { "\n" } else { " " }, text])
                }
                None => said.push((speaker, text.into(), call)),
            }
        }
        for (speaker, text, _) in &mut said {
            if matches!(speaker, Speaker::Instructions | Speaker::Function) {
                text.truncate((0..=limits[0].min(text.len())).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0));
            } else {
                // A refusal comes at the end.
                let start = (text.len().saturating_sub(limits[1])..text.len()).find(|at| text.is_char_boundary(*at));
                text.drain(..start.unwrap_or(0));
            }
        }
        let mut bytes = 0;
        let recent = said[1..].iter().rev().take_while(|(_, text, _)| {
            bytes += text.len() + 64;
            bytes <= 2 * limits[0]
        });
        let first = said.len() - recent.count();
        said.drain(1..first);
        let today = stated_date(&said[0].1).unwrap_or_else(|| Local::now().date_naive());
        let mut callers_date = None;
        let turn = |(speaker, text, call): (Speaker, String, Option<&Call>)| Turn {
            speaker,
            text: match speaker {
                Speaker::Caller => Text::read_after(&text, today, &mut callers_date),
                _ => Text::read(&text, today),
            },
            data: call.and_then(|_| serde_json::from_str(&text).ok()).unwrap_or_default(),
            call: call.cloned(),
        };
        Self { turns: said.into_iter().map(turn).collect(), today }
    }

    pub fn instructions(&self) -> &Text {
        &self.turns[0].text
    }

    /// The place of the caller's last turn.
    pub fn last_said(&self) -> Option<usize> {
        self.turns.iter().rposition(|turn| turn.speaker == Speaker::Caller)
    }

    /// The last sentence before a turn, if the assistant asked something with it.
    pub fn question_before(&self, turn: usize) -> Option<&[Word]> {
        let Turn { text, .. } = self.turns[..turn].last().filter(|turn| turn.speaker == Speaker::Assistant)?;
        let asks = |words: &&[Word]| {
            let rest = &text.source[words[words.len() - 1].bytes.end..];
            rest.starts_with('?') || has_phrase(words, "please, i need, i'll need")
        };
        sentences(&text.words).filter(asks).last()
    }

    /// Dates and numbers in words are read in English alone.
    pub fn is_english(&self) -> bool {
        let words =
            || self.turns.iter().filter(|turn| turn.speaker == Speaker::Caller).flat_map(|turn| &turn.text.words);
        words().count() < 4 || 8 * words().filter(|word| word.is(ENGLISH)).count() >= words().count()
    }

    /// Every mention by one speaker, with its turn's place, the latest last.
    pub fn mentions(&self, speaker: Speaker) -> impl DoubleEndedIterator<Item = (usize, &Mention)> {
        let turns = self.turns.iter().enumerate().filter(move |(_, turn)| turn.speaker == speaker);
        turns.flat_map(|(place, turn)| turn.text.mentions.iter().map(move |mention| (place, mention)))
    }

    /// The time that a function offered before this turn, if the one said may be it.
    pub fn offered(&self, time: Time, turn: usize) -> Option<u32> {
        self.mentions(Speaker::Function).rev().find_map(|(place, mention)| match mention.said {
            Said::Time(own) if place < turn && !own.is_doubtful => {
                let minutes = own.on_24_hour_clock();
                time.may_be(minutes).then_some(minutes)
            }
            _ => None,
        })
    }

    /// Chooses between morning and evening: by what was offered, by the caller's other words, or else by working hours.
    pub fn settle(&self, time: Time, turn: usize) -> Time {
        let is_later = |text: &Text| {
            let clear = text.mentions.iter().find_map(|mention| match mention.said {
                Said::Time(own) if !own.is_ambiguous && !own.is_doubtful => Some(own.minutes),
                _ => None,
            });
            let nearer = clear.map(|other| other.abs_diff(time.minutes + 720) <= other.abs_diff(time.minutes));
            let is_evening = has_phrase(&text.words, "tonight, evening, afternoon, night, dinner").then_some(true);
            is_evening.or(has_phrase(&text.words, "morning, breakfast, wake, alarm").then_some(false)).or(nearer)
        };
        let said = self.turns[..=turn].iter().rev().filter(|turn| turn.speaker == Speaker::Caller);
        let is_greeting = |text: &&Text| has_phrase(&text.words, "good morning, good afternoon, good evening");
        let is_later = said.map(|turn| &turn.text).filter(|text| !is_greeting(text)).find_map(is_later);
        let guess = time.minutes + 720 * u32::from(time.is_ambiguous && is_later.unwrap_or(time.minutes < 8 * 60));
        Time { minutes: self.offered(time, turn).unwrap_or(guess), is_ambiguous: false, ..time }
    }
}

/// From a sentence such as "Today is Monday, March 1, 2027."
fn stated_date(instructions: &str) -> Option<NaiveDate> {
    let text = Text::read(instructions, Local::now().date_naive());
    text.mentions.iter().find_map(|Mention { said, words }| {
        let before = &text.words[words.start.saturating_sub(5)..words.start];
        let is_stated = has_phrase(before, "today, today's, current date, date is, now, it is")
            || before.last().is_some_and(|word| word.is("date"));
        if let Said::Date(date) = said { Some(*date).filter(|_| is_stated && words.len() > 1) } else { None }
    })
}
