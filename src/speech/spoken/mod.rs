//! Spoken forms: what a person would say on reading English text aloud.
//!
//! The written words are found, rid of the dots of abbreviations, and taken apart where they hold several. Then each is
//! offered with its neighbours to one reader after another, from the most particular kind of word to the least.

mod abbreviations;
mod boundaries;
mod calendar;
mod compounds;
mod context;
mod dates;
mod identifiers;
mod internet;
mod labels;
mod letters;
mod markup;
mod numbers;
mod patterns;
mod pieces;
mod postal;
mod quantities;
mod roman;
mod symbols;
mod tables;
#[cfg(test)]
mod tests;
mod times;
mod units;

pub use boundaries::{FullStop, awaits_year, continues, full_stop};
use context::Context;
pub use markup::{CLOSERS, is_list_number, written_words};
pub use tables::is_among;

/// What is said for one written word.
#[derive(Debug)]
pub struct Word {
    pub text_end: usize,
    /// ASCII words separated by spaces, and commas for pauses. `F.B.I.` is spelled out; `NASA` is left to the lexicon.
    pub said: String,
    /// The punctuation mark that follows.
    pub pause: Option<char>,
}

/// The words of `clause`. `before` is the text that led up to it, which may decide how they are read.
pub fn words(before: &str, clause: &str) -> Vec<Word> {
    let start = before.len() + 1;
    let mut written = written_words(&format!("{before} {clause}"));
    written.iter_mut().for_each(|word| word.core = letters::fold(&word.core));
    boundaries::settle_dots(&mut written);
    let mut written = compounds::split(written);
    calendar::write_out(&mut written);
    let in_equation = clause.contains('=') || clause.contains(" equals ");
    let mut words: Vec<Word> = Vec::new();
    for (at, word) in written.iter().enumerate().filter(|(_, word)| word.end > start) {
        let said = say(&Context::new(&written, at, in_equation)).split_whitespace().collect::<Vec<_>>().join(" ");
        let (text_end, pause) = (word.end - start, word.pause);
        let is_silent = !said.contains(|c: char| c.is_ascii_alphabetic());
        match words.last_mut() {
            Some(last) if is_silent => last.pause = last.pause.or(pause).or(said.contains(',').then_some(',')),
            Some(last) if last.text_end == text_end => {
                last.said.extend([if last.pause.is_some() { " , " } else { " " }, &said]);
                last.pause = pause;
            }
            None if is_silent => {}
            _ => words.push(Word { text_end, said, pause }),
        }
    }
    words
}

fn say(context: &Context) -> String {
    internet::read(&context.word.core)
        .or_else(|| postal::read(context))
        .or_else(|| letters::read(context))
        .or_else(|| identifiers::read(context))
        .or_else(|| abbreviations::read(context))
        .or_else(|| units::after_number(context))
        .or_else(|| roman::read(context))
        .or_else(|| symbols::lone(context).map(String::from))
        .unwrap_or_else(|| pieces::read(context))
}
