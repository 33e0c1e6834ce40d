//! Text as words, and the small classes of English words that the rules lean on.

use std::ops::Range;

use crate::text::spaced_name;

/// Words that name nothing.
const FUNCTION_WORDS: &str = "a about actually after again all also am an and any anything are as at be because been \
    before but by can can't could did do does don't else for from get give go going good got had has have he hello her \
    here hey hi him his how i i'd i'll i'm i've if in instead into is isn't it it's its just know let let's like may me \
    might more much my need no not now of off oh ok okay on one only or our out over please really right she should so \
    some something sorry sure tell than thank thanks that that's the their them then there there's these they this those \
    to too uh um up us very want was we we'd we're well were what what's when where where's which who why will with \
    would yeah yes you you're your he's hm hmm oops ugh pls she's they're we'll we've when's whats wheres who's won't \
    yep nope wait pardon bye goodbye huh she'll he'll they'll it'll you'll you've doesn't didn't haven't hasn't aren't couldn't wouldn't";
const TITLES: &str = "dr mr mrs ms prof st";

#[derive(Clone, Debug)]
pub struct Word {
    /// In lower case. Letters and digits are never in one word.
    pub text: String,
    pub stem: String,
    pub bytes: Range<usize>,
    /// The marks between it and the word before.
    pub gap: String,
    /// No space parts it from the word before.
    pub is_joined: bool,
    pub is_capital: bool,
    /// All its letters are capitals.
    pub is_acronym: bool,
    pub opens_sentence: bool,
    is_content: bool,
}

impl Word {
    /// `list` has spaces between its words.
    pub fn is(&self, list: &str) -> bool {
        self.place_in(list).is_some()
    }

    pub fn place_in(&self, list: &str) -> Option<u32> {
        place_in(list, &self.text)
    }

    pub fn is_digits(&self) -> bool {
        self.text.starts_with(|letter: char| letter.is_ascii_digit())
    }

    pub fn is_letter(&self) -> bool {
        self.text.len() == 1 && !self.is_digits()
    }

    pub fn is_content(&self) -> bool {
        self.is_content
    }

    /// Nothing but a space or a hyphen stands before it.
    pub fn runs_on(&self) -> bool {
        self.gap.is_empty() || (self.is_joined && self.gap == "-")
    }
}

/// Most of the planner's time goes here, so it looks only where the first letter stands after a space.
fn place_in(list: &str, word: &str) -> Option<u32> {
    let start =
        starts(list, word).find(|start| list.as_bytes().get(start + word.len()).is_none_or(|next| *next == b' '))?;
    Some(list[..start].matches(' ').count() as u32)
}

/// Where a word of `list` begins with `word`.
fn starts<'a>(list: &'a str, word: &'a str) -> impl Iterator<Item = usize> {
    let (list, word) = (list.as_bytes(), word.as_bytes());
    let candidates = memchr::memchr_iter(word.first().copied().unwrap_or(0), list);
    candidates.filter(move |&at| (at == 0 || list[at - 1] == b' ') && list[at..].starts_with(word))
}

/// Whether there is a word at `at`, and it is in `list`.
pub fn is_at(words: &[Word], at: usize, list: &str) -> bool {
    words.get(at).is_some_and(|word| word.is(list))
}

/// Whether the words hold any of the phrases, which have commas between them.
pub fn has_phrase(words: &[Word], phrases: &str) -> bool {
    (0..words.len()).any(|at| phrase_at(words, at, phrases).is_some())
}

/// Where the first of the phrases that starts at `at` ends.
pub fn phrase_at(words: &[Word], at: usize, phrases: &str) -> Option<usize> {
    let opening =
        starts(phrases, &words.get(at)?.text).filter(|start| *start == 0 || phrases[..*start].ends_with(", "));
    opening.filter_map(|start| phrases[start..].split(',').next()).find_map(|phrase| {
        phrase.split(' ').try_fold(at, |next, part| words.get(next).filter(|word| word.text == part).map(|_| next + 1))
    })
}

pub fn split(text: &str) -> Vec<Word> {
    let (mut words, mut letters) = (Vec::<Word>::new(), text.char_indices().peekable());
    while let Some((start, first)) = letters.find(|(_, letter)| letter.is_alphanumeric()) {
        let belongs = |&(at, letter): &(usize, char)| match letter {
            '\'' | '’' => !first.is_ascii_digit() && text[at + letter.len_utf8()..].starts_with(char::is_alphabetic),
            _ => letter.is_alphanumeric() && letter.is_ascii_digit() == first.is_ascii_digit(),
        };
        while letters.next_if(belongs).is_some() {}
        let bytes = start..letters.peek().map_or(text.len(), |(at, _)| *at);
        let between = &text[words.last().map_or(0, |last| last.bytes.end)..start];
        let is_joined = !words.is_empty() && !between.contains(char::is_whitespace);
        let ends = |last: &Word| between.contains(['?', '!', '\n']) || (between.contains('.') && !last.is(TITLES));
        let lower = text[bytes.clone()].to_lowercase().replace('’', "'");
        words.push(Word {
            stem: stem(&lower),
            is_content: place_in(FUNCTION_WORDS, &lower).is_none(),
            text: lower,
            is_acronym: text[bytes.clone()].chars().all(char::is_uppercase),
            bytes,
            gap: between.split_whitespace().collect(),
            is_joined,
            is_capital: first.is_uppercase(),
            opens_sentence: !is_joined && words.last().is_none_or(ends),
        });
    }
    words
}

pub fn split_name(name: &str) -> Vec<Word> {
    split(&spaced_name(name))
}

pub fn sentences(words: &[Word]) -> impl Iterator<Item = &[Word]> {
    words.chunk_by(|_, next| !next.opens_sentence)
}

/// In lower case, with spaces between them.
pub fn joined(words: &[Word]) -> String {
    words.iter().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" ")
}

pub fn shares_stem(words: &[Word], word: &Word) -> bool {
    words.iter().any(|own| own.stem == word.stem)
}

/// The same for "book", "books", "booked" and "booking".
pub fn stem(word: &str) -> String {
    let mut stem = word.strip_suffix("'s").unwrap_or(word);
    for endings in [&["ies", "s"][..], &["ation", "ing", "ed", "ility", "le", "y"], &["e"]] {
        let shorter = endings.iter().filter_map(|ending| stem.strip_suffix(ending)).find(|rest| rest.len() >= 3);
        stem = shorter.unwrap_or(stem);
    }
    let mut letters: Vec<char> = stem.chars().collect();
    letters.dedup_by(|a, b| a == b && a.is_alphabetic());
    letters.into_iter().collect()
}
