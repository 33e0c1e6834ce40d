//! The words that a client expects, and the bonus that a search earns by spelling them.
//!
//! They are matched by their letters, since the model may split a word that is new to it in any way.

use std::collections::BTreeMap;

use super::vocabulary::Vocabulary;

/// Added to the log-probability for each letter of a keyword, and of a word of the prompt.
const KEYWORD_BONUS: f32 = 3.0;
const PROMPT_BONUS: f32 = 2.0;
/// Of a long prompt, only this many of the last words count.
const MAX_PROMPT_WORDS: usize = 200;

#[derive(Default)]
pub struct Phrases {
    /// Each with a space before it, and its bonus for a letter.
    bonuses: BTreeMap<String, f32>,
    beginnings: Vec<u32>,
}

/// How far some tokens have got in spelling phrases.
#[derive(Clone, Default)]
pub struct Match {
    /// The start of a phrase that they end in.
    begun: String,
    /// For that. It is lost unless the phrase is finished.
    pub promised: f32,
    /// For the whole phrases before it.
    pub earned: f32,
}

impl Phrases {
    pub fn new(vocabulary: &Vocabulary, keywords: &[String], prompt: &str) -> Self {
        let words = prompt.split_whitespace().rev().take(MAX_PROMPT_WORDS);
        let words = words.map(|word| word.trim_matches(|letter: char| !letter.is_alphanumeric()));
        // The model needs no help with a word that is common enough to be one or two tokens.
        let rare = words.filter(|word| !is_common(vocabulary, &format!(" {}", word.to_lowercase())));
        let keywords = keywords.iter().map(|keyword| (keyword.as_str(), KEYWORD_BONUS));
        let mut bonuses = BTreeMap::new();
        for (text, bonus) in rare.map(|word| (word, PROMPT_BONUS)).chain(keywords) {
            let text = Vec::from_iter(text.split_whitespace()).join(" ");
            let mut letters = text.chars();
            let Some(first) = letters.next() else { continue };
            bonuses.insert(format!(" {}{}", first.to_uppercase(), letters.as_str()), bonus);
            bonuses.insert(format!(" {text}"), bonus);
        }
        let mut beginnings = Vec::from_iter(bonuses.keys().flat_map(|phrase| vocabulary.beginnings(phrase)));
        beginnings.sort_unstable();
        beginnings.dedup();
        Self { bonuses, beginnings }
    }

    pub fn is_empty(&self) -> bool {
        self.bonuses.is_empty()
    }

    /// The tokens that would begin a phrase, or go on with one.
    pub fn candidates(&self, vocabulary: &Vocabulary, Match { begun, .. }: &Match) -> Vec<u32> {
        let going_on = self.starting_with(begun).filter(|_| !begun.is_empty());
        let mut tokens = Vec::from_iter(going_on.flat_map(|(phrase, _)| vocabulary.beginnings(&phrase[begun.len()..])));
        tokens.extend(&self.beginnings);
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }

    /// After one more token. An empty piece stands for the end of the speech.
    pub fn advance(&self, before: &Match, piece: &str) -> Match {
        let promise = |begun: String| {
            let bonus =
                self.starting_with(&begun).map(|(_, bonus)| *bonus).reduce(f32::max).filter(|_| !piece.is_empty());
            bonus.map(|bonus| (worth(&begun, bonus), begun))
        };
        if let Some((promised, begun)) = promise(format!("{}{piece}", before.begun)) {
            return Match { begun, promised, earned: before.earned };
        }
        let whole = self.bonuses.get(&before.begun).filter(|_| !piece.starts_with(char::is_alphanumeric));
        let earned = before.earned + whole.map_or(0.0, |bonus| worth(&before.begun, *bonus));
        let (promised, begun) = promise(piece.into()).unwrap_or_default();
        Match { begun, promised, earned }
    }

    fn starting_with<'a>(&'a self, start: &'a str) -> impl Iterator<Item = (&'a String, &'a f32)> {
        let from = (std::ops::Bound::Included(start), std::ops::Bound::Unbounded);
        self.bonuses.range::<str, _>(from).take_while(move |(phrase, _)| phrase.starts_with(start))
    }
}

fn worth(text: &str, bonus: f32) -> f32 {
    bonus * text.chars().filter(|letter| *letter != ' ').count() as f32
}

fn is_common(vocabulary: &Vocabulary, word: &str) -> bool {
    let after = |text: &str, token: u32| text.len() - vocabulary.piece(token).len();
    vocabulary
        .beginnings(word)
        .map(|first| &word[vocabulary.piece(first).len()..])
        .any(|rest| rest.is_empty() || vocabulary.beginnings(rest).any(|second| after(rest, second) == 0))
}
