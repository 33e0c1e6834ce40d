//! English phonemes with no system package: CMUdict, written the way espeak-ng writes IPA.

mod guess;
mod heteronyms;
mod lexicon;
mod phones;
mod respell;

use std::collections::HashMap;
use std::sync::LazyLock;

use super::spoken::{Word, is_among};
use super::{Phonemes, WordEnd};
use guess::{Guesser, MAX_LETTERS};
use lexicon::{BOUNDARY, Lexicon, SPELLED};
pub use phones::Accent;
use phones::{Phone, Stress, parse};

const LETTER_NAMES: &str = "EY1,B IY1,S IY1,D IY1,IY1,EH1 F,JH IY1,EY1 CH,AY1,JH EY1,K EY1,EH1 L,EH1 M,EH1 N,OW1,\
    P IY1,K Y UW1,AA1 R,EH1 S,T IY1,Y UW1,V IY1,D AH1 B AH0 L Y UW0,EH1 K S,W AY1,Z IY1";

/// In capitals these are initials, although the lexicon has them as words.
const INITIALS: &str = "us it ai am pm id eu un la ad os ui ip ma ba pa ca il al ar ir er io api ceo cia ira eta ide \
    iso sat usa uae ups doe dod epa ela roi seo sos est pac cio abs ami ect ets ios ott suv ufo et pt po";

const PREFIXES: [(&str, &str); 9] = [
    ("un", "AH3 N"),
    ("re", "R IY3"),
    ("non", "N OH2 N"),
    ("pre", "P R IY3"),
    ("mis", "M IH0 S"),
    ("anti", "AE2 N T IY0"),
    ("multi", "M AH2 L T IY0"),
    ("micro", "M AY2 K R OW3"),
    ("over", "OW2 V ER0"),
];
const SUFFIXES: [(&str, &str); 13] = [
    ("'ll", "AH0 L"),
    ("'ve", "AH0 V"),
    ("'re", "ER0"),
    ("ing", "IH0 NG"),
    ("ness", "N AH0 S"),
    ("less", "L AH0 S"),
    ("ment", "M AH0 N T"),
    ("ful", "F AH0 L"),
    ("able", "AH0 B AH0 L"),
    ("ly", "L IY0"),
    ("er", "ER0"),
    ("est", "IH0 S T"),
    ("ish", "IH0 SH"),
];

/// Pairs of function words that are said as one.
const JOINED: &str = "in_the on_the with_the from_the of_the that_the for_the of_a of_an for_a";

/// The lexicon's words that have only letters, and are not said letter by letter.
pub fn english_words() -> impl Iterator<Item = String> {
    let entries = Lexicon::shared().graphones().split(|&graphone| graphone == BOUNDARY);
    let words =
        entries.filter(|entry| entry.iter().all(|&[letter, sound]| letter.is_ascii_lowercase() && sound != SPELLED));
    words.filter(|entry| !entry.is_empty()).map(|entry| entry.iter().map(|&[letter, _]| char::from(letter)).collect())
}

pub struct English {
    accent: Accent,
    lexicon: &'static Lexicon,
    guesser: &'static Guesser,
    /// From `words.txt`: the usual form, and the form before a pause.
    listed: HashMap<&'static str, (&'static str, &'static str)>,
}

/// One spoken word. A written word such as "$3.50" has several.
struct Token<'a> {
    text: &'a str,
    lower: String,
    pause: Option<char>,
    /// Set on the last token of a written word.
    text_end: Option<usize>,
}

impl English {
    pub fn new(accent: Accent) -> Self {
        static GUESSER: LazyLock<Guesser> = LazyLock::new(|| {
            let all = Lexicon::shared().graphones();
            // Every word that a fuzzer makes is unknown, and each costs a pass over these.
            Guesser::new(Lexicon::shared(), if cfg!(fuzzing) { &all[..5000] } else { all })
        });
        let entries = include_str!("words.txt").lines().filter(|line| !line.starts_with('#'));
        let entries = entries.filter_map(|line| line.split_once(" = "));
        let listed = entries.map(|(word, forms)| (word, forms.split_once(" | ").unwrap_or((forms, forms)))).collect();
        Self { accent, lexicon: Lexicon::shared(), guesser: &GUESSER, listed }
    }

    pub fn phonemize(&self, words: &[Word]) -> Phonemes {
        let mut out = Phonemes::default();
        for phrase in tokens(words).split_inclusive(|token| token.pause.is_some()) {
            let sounds = self.phrase(phrase);
            for (at, (token, word)) in phrase.iter().zip(&sounds).enumerate() {
                let is_joined = at > 0 && is_among(JOINED, &format!("{}_{}", phrase[at - 1].lower, token.lower));
                if !out.symbols.is_empty() && !is_joined {
                    out.symbols.push(' ');
                }
                phones::write_ipa(word, self.accent, starts_with_vowel(sounds.get(at + 1)), &mut out.symbols);
                out.words.extend(token.text_end.map(|text_end| WordEnd { text_end, symbols_end: out.symbols.len() }));
                out.symbols.extend(token.pause);
            }
        }
        out
    }

    /// The phones of each word between two pauses.
    fn phrase(&self, tokens: &[Token]) -> Vec<Vec<Phone>> {
        let is_capitals = |token: &Token| !token.text.contains(|c: char| c.is_ascii_lowercase());
        let is_shouted = tokens.len() > 2 && tokens.iter().all(is_capitals);
        let mut sounds = Vec::new();
        for (at, token) in tokens.iter().enumerate() {
            let previous = at.checked_sub(1).map_or("", |at| &tokens[at].lower);
            let initials = if is_shouted && !token.text.contains('.') { None } else { self.initials(token.text) };
            let listed = self.listed.get(token.lower.as_str());
            let phones = initials
                .or_else(|| heteronyms::heteronym(previous, &token.lower))
                .or_else(|| listed.map(|(usual, last)| parse(if at + 1 == tokens.len() { last } else { usual })));
            sounds.push(phones.unwrap_or_else(|| self.word(&token.lower)));
        }
        for (at, pair) in tokens.windows(2).enumerate() {
            let before_vowel = starts_with_vowel(sounds.get(at + 1));
            sounds[at] = parse(match (pair[0].lower.as_str(), pair[1].lower.as_str()) {
                ("the", _) if before_vowel => "DH IH0",
                ("to", _) if before_vowel => "T UH0",
                ("of", "a" | "an") => "AH0 V",
                ("for", "a" | "the") => "F ER0",
                _ => continue,
            });
        }
        // Every phrase has a main stress somewhere.
        if !sounds.iter().flatten().any(|phone| phone.is_main())
            && let Some(vowel) = sounds.iter_mut().rev().find_map(|word| word.iter_mut().find(|p| p.is_vowel()))
        {
            vowel.stress = Some(Stress::Main);
        }
        sounds
    }

    /// The letter names for "F.B.I.", "GPU" or "CPUs", but not for "NASA" or "STOP".
    fn initials(&self, text: &str) -> Option<Vec<Phone>> {
        if text.contains('.') {
            return Some(self.spell(text));
        }
        let stem = text.strip_suffix("'s").or(text.strip_suffix('s')).unwrap_or(text);
        if stem.len() < 2 || !stem.bytes().all(|letter| letter.is_ascii_uppercase()) {
            return None;
        }
        let lower = stem.to_ascii_lowercase();
        let is_word = match self.lexicon.find(&lower) {
            Some(entry) => entry[0][1] != SPELLED && lower.contains(is_vowel_letter) && !is_among(INITIALS, &lower),
            None => self.listed.contains_key(lower.as_str()) || (lower.len() > 3 && is_pronounceable(&lower)),
        };
        (!is_word).then(|| if stem == text { self.spell(stem) } else { with_s(self.spell(stem)) })
    }

    fn spell(&self, letters: &str) -> Vec<Phone> {
        let names = letters.bytes().filter(u8::is_ascii_alphabetic).filter_map(|c| match c.to_ascii_lowercase() {
            b'z' if self.accent == Accent::British => Some("Z EH1 D"),
            letter => LETTER_NAMES.split(',').nth(usize::from(letter - b'a')),
        });
        let mut phones: Vec<Phone> = names.flat_map(parse).collect();
        phones.iter_mut().rev().filter(|p| p.is_main()).skip(1).for_each(|p| p.stress = Some(Stress::Secondary));
        phones
    }

    fn word(&self, word: &str) -> Vec<Phone> {
        if let Some(phones) = self.known(word).or_else(|| self.derived(word, 2)) {
            return phones;
        }
        if let Some(stem) = word.strip_suffix("'s").filter(|stem| !stem.contains('\'')) {
            return with_s(self.word(stem));
        }
        let guess = |part: &[u8]| respell::respell(self.lexicon, &self.guesser.guess(&String::from_utf8_lossy(part)));
        let parts = word.as_bytes().chunks(MAX_LETTERS).filter(|_| word.len() > 2 && word.contains(is_vowel_letter));
        let phones: Vec<Phone> = parts.flat_map(guess).collect();
        if phones.iter().any(|phone| phone.is_vowel()) { phones } else { self.spell(word) }
    }

    fn known(&self, word: &str) -> Option<Vec<Phone>> {
        if let Some((_, stressed)) = self.listed.get(word) {
            return Some(parse(stressed));
        }
        let entry = self.lexicon.find(word)?;
        Some(if entry[0][1] == SPELLED { self.spell(word) } else { respell::respell(self.lexicon, entry) })
    }

    /// A word made of a known one and up to `affixes` prefixes and suffixes, or of two known ones.
    fn derived(&self, word: &str, affixes: usize) -> Option<Vec<Phone>> {
        let affixes = affixes.checked_sub(1).filter(|_| word.len() <= MAX_LETTERS)?;
        let root = |root: &str| (root.len() > 2).then(|| self.known(root).or_else(|| self.derived(root, affixes)))?;
        let stem = |suffix: &str| stems(word.strip_suffix(suffix)?, suffix).iter().find_map(|stem| root(stem));
        let prefixed = |&(prefix, sound)| {
            let rest = word.strip_prefix::<&str>(prefix).filter(|rest| rest.len() > 3)?;
            Some([parse(sound), root(rest)?].concat())
        };
        let compound = |at: usize| {
            let (first, mut second) = (self.known(&word[..at])?, self.known(&word[at..])?);
            second.iter_mut().filter(|p| p.is_main()).for_each(|p| p.stress = Some(Stress::Plain));
            Some([first, second].concat())
        };
        ["'s", "s", "es"]
            .into_iter()
            .filter(|_| !word.ends_with("ss"))
            .find_map(stem)
            .map(with_s)
            .or_else(|| ["ed", "'d"].into_iter().find_map(stem).map(with_d))
            .or_else(|| SUFFIXES.iter().find_map(|(suffix, sound)| Some(with_suffix(stem(suffix)?, sound))))
            .or_else(|| PREFIXES.iter().find_map(prefixed))
            .or_else(|| (4..word.len().saturating_sub(3)).rev().find_map(compound))
    }
}

fn tokens(words: &[Word]) -> Vec<Token<'_>> {
    let mut tokens: Vec<Token> = Vec::new();
    for word in words {
        for text in word.said.split(' ') {
            if text != "," {
                tokens.push(Token { text, lower: text.to_ascii_lowercase(), pause: None, text_end: None });
            } else if let Some(last) = tokens.last_mut() {
                last.pause.get_or_insert(',');
            }
        }
        if let Some(last) = tokens.last_mut() {
            last.pause = word.pause.or(last.pause);
            last.text_end = Some(word.text_end);
        }
    }
    tokens
}

/// How the stem may have been spelled before `suffix` was added, likeliest first.
fn stems(stem: &str, suffix: &str) -> Vec<String> {
    let mut stems = Vec::new();
    stems.extend(stem.strip_suffix('i').filter(|_| suffix.len() > 1).map(|stem| format!("{stem}y")));
    if suffix.starts_with(is_vowel_letter) {
        match stem.as_bytes() {
            [.., a, b] if a == b && !b"lsf".contains(b) => stems.push(stem[..stem.len() - 1].into()),
            _ => stems.push(format!("{stem}e")),
        }
    }
    if suffix != "es" || stem.ends_with(['s', 'x', 'z', 'h', 'o']) {
        stems.push(stem.into());
    }
    stems
}

fn with_s(stem: Vec<Phone>) -> Vec<Phone> {
    let ending = match stem.last().map_or("", |phone| phone.name) {
        "S" | "Z" | "SH" | "ZH" | "CH" | "JH" => "IX0 Z",
        "P" | "T" | "K" | "F" | "TH" => "S",
        _ => "Z",
    };
    [stem, parse(ending)].concat()
}

fn with_d(stem: Vec<Phone>) -> Vec<Phone> {
    let ending = match stem.last().map_or("", |phone| phone.name) {
        "T" | "D" => "IX0 D",
        "P" | "K" | "F" | "TH" | "S" | "SH" | "CH" => "T",
        _ => "D",
    };
    [stem, parse(ending)].concat()
}

fn with_suffix(stem: Vec<Phone>, suffix: &'static str) -> Vec<Phone> {
    let mut phones = [stem, parse(suffix)].concat();
    phones.dedup_by(|a, b| a == b && !a.is_vowel());
    phones
}

fn starts_with_vowel(word: Option<&Vec<Phone>>) -> bool {
    word.and_then(|word| word.first()).is_some_and(|phone| phone.is_vowel())
}

fn is_vowel_letter(letter: char) -> bool {
    matches!(letter, 'a' | 'e' | 'i' | 'o' | 'u' | 'y')
}

/// Whether unknown capitals look like a word ("CUDA") and not like initials ("HDMI").
fn is_pronounceable(word: &str) -> bool {
    let mut clusters = word.split(is_vowel_letter);
    let onset = clusters.next().unwrap_or_default();
    let starts_well =
        onset.len() < 2 || is_among("bl br ch cl cr dr fl fr gl gr pl pr sc sh sk sl sm sn sp st th tr", onset);
    starts_well && onset != word && clusters.all(|cluster| cluster.len() < 3)
}
