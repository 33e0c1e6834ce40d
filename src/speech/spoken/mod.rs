//! Spoken forms: what a person would say on reading English text aloud.

mod markup;
mod numbers;
mod quantities;
mod tables;

use std::sync::LazyLock;

use regex_lite::Regex;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

pub use markup::{CLOSERS, Written, is_list_number, written_words};
pub use tables::is_among;
use tables::{ABBREVIATIONS, MONTHS, NUMBERED, SYMBOLS, TITLES, find};

/// What is said for one written word.
#[derive(Debug)]
pub struct Word {
    pub text_end: usize,
    /// ASCII words separated by spaces, and commas for pauses. `F.B.I.` is spelled out; `NASA` is left to the lexicon.
    pub said: String,
    /// The punctuation mark that follows.
    pub pause: Option<char>,
}

/// A written word with its neighbours, which are empty where punctuation or the clause's edge intervenes.
struct Context<'a> {
    word: &'a Written,
    earlier: &'a str,
    previous: &'a str,
    next: &'a str,
}

/// When the dot after a word ends the sentence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FullStop {
    Always,
    Never,
    /// "etc.", "p.m."
    BeforeCapital,
    /// "No. 5"
    UnlessNumberFollows,
}

pub fn full_stop(word: &str) -> FullStop {
    let word = word.trim_start_matches(|c: char| !c.is_alphanumeric());
    let lower = word.to_lowercase();
    let is_initial = word.len() == 1 && word != "I" && word.starts_with(|c: char| c.is_ascii_uppercase());
    let is_title = find(TITLES, &lower).is_some() && word.starts_with(char::is_uppercase);
    if is_initial || is_title || is_among("e.g i.e vs cf approx u.s u.k u.n", &lower) {
        FullStop::Never
    } else if find(NUMBERED, &lower).is_some() || (word.len() <= 4 && month(word).is_some()) {
        FullStop::UnlessNumberFollows
    } else if find(ABBREVIATIONS, &lower).is_some() || is_dotted(word) || is_among("oz lb lbs ft tsp tbsp", word) {
        FullStop::BeforeCapital
    } else {
        FullStop::Always
    }
}

pub fn words(clause: &str) -> Vec<Word> {
    let mut written = written_words(clause);
    written.iter_mut().for_each(|word| word.core = fold(&word.core));
    let runs_on = |word: &Written| word.pause.is_none() || (word.dotted && full_stop(&word.core) != FullStop::Always);
    let before = |at: usize, back| at.checked_sub(back).map(|at| &written[at]).filter(|word| runs_on(word));
    let mut words: Vec<Word> = Vec::new();
    for (at, word) in written.iter().enumerate() {
        let following = written.get(at + 1);
        let context = Context {
            word,
            earlier: before(at, 2).map_or("", |word| &word.core),
            previous: before(at, 1).map_or("", |word| &word.core),
            next: following.filter(|_| runs_on(word) || word.bracketed).map_or("", |word| &word.core),
        };
        let said = say(&context).split_whitespace().collect::<Vec<_>>().join(" ");
        let pause = match following {
            Some(following) if word.pause == Some('.') && word.dotted => match full_stop(&word.core) {
                FullStop::Always if word.numbers_a_list => Some(','),
                FullStop::Always => Some('.'),
                FullStop::Never => None,
                FullStop::BeforeCapital => following.core.starts_with(char::is_uppercase).then_some('.'),
                FullStop::UnlessNumberFollows => (!following.core.starts_with(char::is_numeric)).then_some('.'),
            },
            _ => word.pause,
        };
        if said.contains(|c: char| c.is_ascii_alphabetic()) {
            words.push(Word { text_end: word.end, said, pause });
        } else if let Some(last) = words.last_mut() {
            last.pause = last.pause.or(pause).or(said.contains(',').then_some(','));
        }
    }
    words
}

/// Strips accents and brings look-alike characters to one form.
fn fold(text: &str) -> String {
    let mut folded = String::new();
    for c in text.chars() {
        match c {
            '²' | '³' | 'µ' | '°' => folded.push(c),
            'º' | '˚' => folded.push('°'),
            'μ' => folded.push('µ'),
            '¼'..='¾' | '⅐'..='⅞' => {
                folded.push_str(if folded.ends_with(|c: char| c.is_ascii_digit()) { "&" } else { "" });
                folded.extend(c.nfkd().map(|c| if c == '⁄' { '/' } else { c }));
            }
            _ => match find(tables::LETTERS, c.encode_utf8(&mut [0; 4])) {
                Some(plain) => folded.push_str(plain),
                None => folded.extend(c.nfkd().filter(|&c| !is_combining_mark(c))),
            },
        }
    }
    folded
}

fn say(context: &Context) -> String {
    let text = context.word.core.as_str();
    address(text)
        .or_else(|| abbreviation(context))
        .or_else(|| quantities::after_number(context))
        .or_else(|| quantities::roman(context))
        .or_else(|| lone_symbol(context).map(String::from))
        .unwrap_or_else(|| pieces(text, context))
}

/// Reads a word from left to right as quantities, runs of letters and symbols.
fn pieces(text: &str, context: &Context) -> String {
    let mut said = String::new();
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        let before = &text[..text.len() - rest.len()];
        let (piece, length) = if let Some(quantity) = quantities::read(before, rest, context) {
            quantity
        } else if c.is_ascii_alphabetic() {
            let length = rest.find(|c: char| !c.is_ascii_alphabetic() && c != '\'').unwrap_or(rest.len());
            let letters = rest[..length].trim_end_matches('\'');
            let is_article = before.ends_with('-') && rest.starts_with("a-");
            let is_letter = letters.len() == 1 && length < text.len() && !is_article;
            (if is_letter { spell(letters) } else { split_camel_case(letters) }, length)
        } else {
            let length = rest.len() - rest.trim_start_matches(c).len();
            (inner_symbol(before, &rest[..length], &rest[length..]).into(), length)
        };
        said.extend([&piece, " "]);
        rest = &rest[length..];
    }
    said
}

fn inner_symbol(before: &str, symbol: &str, after: &str) -> &'static str {
    let between_numbers = before.ends_with(char::is_numeric) && after.starts_with(char::is_numeric);
    match symbol {
        "*" | "x" if between_numbers => "times",
        "/" if between_numbers => "over",
        "." if between_numbers => "point",
        "." if after.starts_with(char::is_lowercase) && !before.is_empty() => "dot",
        "#" if after.starts_with(char::is_numeric) => "number",
        "#" if before.len() == 1 && after.is_empty() => "sharp",
        "~" if after.starts_with(|c: char| c.is_numeric() || c == '$') => "about",
        "<" if after.starts_with(char::is_numeric) => "less than",
        ">" if after.starts_with(char::is_numeric) => "greater than",
        "—" | "--" | "---" | "..." | "," | ";" => ",",
        _ => find(SYMBOLS, symbol).unwrap_or_default(),
    }
}

/// A symbol with spaces around it, which may be arithmetic, a dash or markup.
fn lone_symbol(context: &Context) -> Option<&'static str> {
    let is_operand = |word: &str| word.contains(char::is_numeric) || (word.len() == 1 && !is_among("a A I", word));
    let in_sum = is_operand(context.previous) && is_operand(context.next);
    Some(match context.word.core.as_str() {
        "*" if in_sum => "times",
        "x" if context.previous.ends_with(char::is_numeric) && context.next.starts_with(char::is_numeric) => "times",
        "/" if in_sum => "divided by",
        "-" if in_sum && context.word.in_equation => "minus",
        "-" | "–" if in_sum => "to",
        "-" | "–" | "->" | "=>" | "→" => ",",
        "<" if !context.previous.is_empty() => "is less than",
        ">" if !context.previous.is_empty() => "is greater than",
        "+" if context.word.starts_line => "",
        "<=" => "is at most",
        ">=" => "is at least",
        "!=" => "is not equal to",
        _ => return None,
    })
}

fn abbreviation(context: &Context) -> Option<String> {
    let Context { word, previous, next, .. } = *context;
    let lower = word.core.to_lowercase();
    let is_name = |word: &str| word.starts_with(char::is_uppercase);
    let ends_address = (is_name(previous) || previous.starts_with(char::is_numeric)) && !is_name(next);
    let is_capitalised = is_name(&word.core) && !word.core.ends_with(char::is_uppercase);
    let expansion = match lower.as_str() {
        "st" if ends_address || (is_name(previous) && is_among("The It This There We You I", next)) => Some("street"),
        "dr" if ends_address => Some("drive"),
        "a" if word.core == "A" && !previous.is_empty() && !is_name(next) => Some("A."),
        "am" | "pm" if previous.ends_with(char::is_numeric) => return Some(spell(&lower)),
        _ => None,
    };
    let is_title = is_capitalised && (word.dotted || is_among("mr mrs ms dr st mt", &lower));
    let by_number = next.starts_with(char::is_numeric);
    expansion
        .or_else(|| find(TITLES, &lower).filter(|_| is_title))
        .or_else(|| find(NUMBERED, &lower).filter(|_| word.dotted && by_number))
        .or_else(|| month(&word.core).filter(|_| by_number || previous.starts_with(char::is_numeric)))
        .or_else(|| find(ABBREVIATIONS, &lower))
        .map(String::from)
        .or_else(|| (is_dotted(&word.core) || (word.dotted && lower.len() == 1)).then(|| spell(&lower)))
        .filter(|said| !said.is_empty())
}

/// "U.S" or "a.m", whose last dot has been taken off.
fn is_dotted(word: &str) -> bool {
    word.contains('.') && word.split('.').all(|part| part.len() == 1 && part.starts_with(char::is_alphabetic))
}

/// The month that a capitalised name or abbreviation stands for.
fn month(word: &str) -> Option<&'static str> {
    MONTHS.into_iter().find(|name| *name == word || ((word.len() == 3 || word == "Sept") && name.starts_with(word)))
}

/// A web or e-mail address, without the scheme and query that nobody reads out.
fn address(text: &str) -> Option<String> {
    static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?i)^(?:https?://([^?#]+)|((?:[\w.+-]+@[\w.-]+\.\w+|[\w.-]+\.(?:com|org|net|edu|gov|io|ai|uk)\b)[^?#]*))",
        )
    });
    static PART: LazyLock<Regex> = LazyLock::new(|| pattern(r"[a-z]+|."));
    let found = ADDRESS.captures(text)?;
    let address = found.get(1).or(found.get(2))?.as_str().trim_end_matches('/').to_lowercase();
    let parts = PART.find_iter(&address).map(|part| match part.as_str() {
        part if is_among("a www io ai uk edu", part) => spell(part),
        part if part.starts_with(|c: char| c.is_ascii_lowercase()) => part.into(),
        part => find(tables::ADDRESS_SYMBOLS, part).map_or_else(|| numbers::digits(part), String::from),
    });
    Some(parts.collect::<Vec<_>>().join(" "))
}

fn spell(letters: &str) -> String {
    letters.chars().filter(char::is_ascii_alphabetic).flat_map(|c| [c.to_ascii_uppercase(), '.']).collect()
}

/// "OpenAI" is "Open AI" and "XMLParser" is "XML Parser", but "McCoy" and "CPUs" stay whole.
fn split_camel_case(word: &str) -> String {
    let bytes = word.as_bytes();
    let is_lower = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_lowercase);
    let mut said = String::new();
    for (at, c) in word.char_indices() {
        let follows_word = at > 0 && is_lower(at - 1) && &word[..at] != "Mc";
        let follows_capitals = at > 1 && bytes[at - 1].is_ascii_uppercase() && is_lower(at + 1) && is_lower(at + 2);
        if c.is_ascii_uppercase() && (follows_word || follows_capitals) {
            said.push(' ');
        }
        said.push(c);
    }
    said
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a pattern in this module is malformed")
}
