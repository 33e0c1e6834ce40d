//! The form of an identifier or a telephone number, as a field's description gives it.

use super::reading::small;
use super::reading::words::{Word, has_phrase, is_at, phrase_at};

/// Letters in an example that stand for any others.
const PLACEHOLDERS: [&str; 5] = ["AA", "AB", "ABC", "AAA", "XYZ"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    Wrong,
    Possible,
    Exact,
}

pub struct CodeForm<'a> {
    /// Such as "ORD-12345".
    examples: Vec<&'a str>,
    /// How many digits it is said to have, if it has nothing else.
    digits: Option<usize>,
    /// How many letters and digits it is said to have in all.
    length: Option<usize>,
    /// It is the last few digits of something longer.
    is_end: bool,
    is_international: bool,
}

impl<'a> CodeForm<'a> {
    /// `about` are the words of `description`.
    pub fn new(description: &'a str, about: &[Word]) -> Self {
        let tokens: Vec<&str> = description
            .split_whitespace()
            .map(|token| token.trim_matches(|own: char| !own.is_alphanumeric()))
            .collect();
        let is_example = |&at: &usize| {
            let token = tokens[at];
            let is_announced =
                at > 0 && ["e.g", "eg", "like", "as", "example"].contains(&&*tokens[at - 1].to_lowercase());
            token.chars().all(|own| own.is_ascii_uppercase() || own.is_ascii_digit() || "-#".contains(own))
                && (token.contains(|own: char| own.is_ascii_digit()) || token.contains("XXX") || token.contains("-NNN"))
                && (is_announced || token.contains(char::is_alphabetic) || token.matches('-').count() > 1)
        };
        let digits = (0..about.len()).find_map(|at| {
            let (count, end) = small(about, at)?;
            let is_range = at > 0 && (about[at - 1].is("to or least most") || about[at - 1].is_digits());
            (is_at(about, end, "digit digits") && !is_range).then_some(count as usize)
        });
        let examples: Vec<&str> = (0..tokens.len()).filter(is_example).map(|at| tokens[at]).collect();
        let has_letters =
            has_phrase(about, "letter, letters") || examples.iter().any(|own| own.contains(char::is_alphabetic));
        Self {
            examples,
            digits: digits.filter(|_| !has_letters),
            length: (0..about.len()).find_map(|at| {
                let (count, end) = small(about, at)?;
                phrase_at(about, end, "character, characters, letters or digits, letters and digits, alphanumeric")
                    .map(|_| count as usize)
            }),
            is_end: has_phrase(about, "last"),
            is_international: has_phrase(about, "e 164, country code"),
        }
    }

    pub fn has_lettered_example(&self) -> bool {
        self.examples.iter().any(|example| example.contains(char::is_alphabetic))
    }

    pub fn fit(&self, code: &str) -> Fit {
        let bare = bare(code);
        let is_other = |example: &&str| {
            let (own, prefix) = (self::bare(example), prefix(example));
            let has_letters = bare.contains(char::is_alphabetic);
            let counts =
                |code: &str| [code.matches(char::is_alphabetic).count(), code.matches(char::is_numeric).count()];
            if has_letters && !prefix.is_empty() {
                // In "BIOL101" the letters are an example too.
                !bare.starts_with(prefix) && (counts(&bare)[1] != counts(&own)[1] || counts(&bare)[0] < 2)
            } else if example.contains('-') && counts(&bare).iter().zip(counts(&own)).all(|(a, b)| *a != b) {
                true
            } else {
                has_letters != own.contains(char::is_alphabetic) || bare.len().abs_diff(own.len()) > 2
            }
        };
        match self.digits {
            Some(count) if shape(&bare) == "0".repeat(count) => Fit::Exact,
            _ if self.length.is_some_and(|length| length != bare.len()) && self.examples.is_empty() => Fit::Wrong,
            _ if self.length == Some(bare.len()) && self.examples.is_empty() => Fit::Exact,
            _ if self.examples.iter().any(|example| is_like(example, &bare)) => Fit::Exact,
            _ if self.examples.iter().any(|example| poured(example, &bare).is_some()) => Fit::Possible,
            _ if !self.examples.is_empty() && self.examples.iter().all(is_other) => Fit::Wrong,
            _ => Fit::Possible,
        }
    }

    /// The ways to write a code that was said, the likeliest first: as an example has it, as it was said, and bare.
    pub fn spellings(&self, code: &str, is_phone: bool) -> Vec<String> {
        let mut bare = bare(code);
        let digits = bare.chars().filter(char::is_ascii_digit).count();
        match self.digits {
            Some(count) if digits > count && (self.is_end || (is_phone && digits == count + 1)) => {
                bare = bare.chars().filter(char::is_ascii_digit).skip(digits - count).collect();
            }
            Some(count) if count != digits => return Vec::new(),
            _ if is_phone && (digits < 7 || digits != bare.len()) => return Vec::new(),
            _ => {}
        }
        let is_international = is_phone && self.digits.is_none() && (code.starts_with('+') || self.is_international);
        let international = format!("+{}{bare}", if digits == 10 && !code.starts_with('+') { "1" } else { "" });
        let mut forms = Vec::from_iter(is_international.then(|| international.clone()));
        forms.extend(self.examples.iter().find_map(|example| poured(example, &bare)));
        forms.extend((!is_phone && self.digits.is_none()).then(|| code.to_owned()));
        forms.push(bare.clone());
        // A pattern may want "LT-4417".
        forms.extend(
            bare.find(char::is_numeric).filter(|at| *at > 0).map(|at| format!("{}-{}", &bare[..at], &bare[at..])),
        );
        forms.extend([Some(international), poured("000-000-0000", &bare)].into_iter().flatten().filter(|_| is_phone));
        forms
    }
}

fn bare(code: &str) -> String {
    code.chars().filter(|own| own.is_alphanumeric() || *own == '#').collect()
}

/// "AA000" for "KP123".
fn shape(bare: &str) -> String {
    bare.chars().map(|own| if own.is_alphabetic() { 'A' } else { '0' }).collect()
}

/// The letters that every code of an example's kind starts with.
fn prefix(example: &str) -> &str {
    let rest = example.trim_start_matches(|own: char| own.is_ascii_uppercase());
    let prefix = &example[..example.len() - rest.len()];
    let is_open = PLACEHOLDERS.contains(&prefix) || prefix.starts_with("XX");
    if is_open { "" } else { prefix }
}

fn is_like(example: &str, code: &str) -> bool {
    let (own, prefix) = (bare(example), prefix(example));
    let is_same = |(own, given): (char, char)| "XN".contains(own) || own.is_alphabetic() == given.is_alphabetic();
    own.len() == code.len() && code.starts_with(prefix) && own.chars().zip(code.chars()).all(is_same)
}

/// A code with the hyphens of an example, and with its prefix if only the rest was said.
fn poured(example: &str, bare: &str) -> Option<String> {
    let whole =
        [bare.to_owned(), format!("{}{bare}", prefix(example))].into_iter().find(|own| is_like(example, own))?;
    let mut letters = whole.chars();
    example.chars().map(|own| if own == '-' { Some(own) } else { letters.next() }).collect()
}
