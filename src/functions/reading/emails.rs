//! E-mail addresses, written, said or spelled.

use std::ops::Range;

use super::numbers::small;
use super::words::{Word, is_at};

const MARKS: [(&str, &str); 4] = [("dot period", "."), ("underscore", "_"), ("dash hyphen minus", "-"), ("plus", "+")];
/// What is said just before an address.
const LEAD_INS: &str = "email's address's i'm she's he's is it's its was be to email mail address use at that's me and or for under on with of yes no \
    not sorry actually sure okay ok try it spelled";
const PROVIDERS: [&str; 5] = ["gmail", "hotmail", "icloud", "outlook", "yahoo"];
/// These are one letter from one of those, and real.
const OTHER_PROVIDERS: [&str; 4] = ["cloud", "email", "mail", "ymail"];
const MAX_WORDS: usize = 64;

fn mark(word: &Word) -> Option<&'static str> {
    MARKS.iter().find(|(names, _)| word.is(names)).map(|(_, mark)| *mark)
}

/// The address whose "at" is the word at `at`, or is the sign before it.
pub fn email(words: &[Word], at: usize) -> Option<(String, Range<usize>)> {
    let is_written = words[at].gap.ends_with('@');
    let first =
        if is_written { at } else { Some(at + 1).filter(|first| words[at].is("at") && *first < words.len())? };
    let end = (first + 1..words.len().min(first + MAX_WORDS)).find(|&next| {
        let (last, word) = (&words[next - 1], &words[next]);
        let is_linked =
            (word.is_joined && ["", ".", "-"].contains(&word.gap.as_str())) || mark(word).or(mark(last)).is_some();
        // "hot mail dot com" is one name.
        let is_second = !is_written && next == first + 1 && is_at(words, next + 1, "dot") && last.is_content();
        !(is_linked || is_second || (last.is_letter() && (word.is_letter() || word.is("mail"))))
    });
    let end = end.unwrap_or(words.len().min(first + MAX_WORDS));
    let start = (at.saturating_sub(MAX_WORDS)..at).rev().take_while(|&place| {
        let (word, next) = (&words[place], &words[place + 1]);
        let is_linked = next.is_joined && !next.gap.contains([':', '"', ',', '=', '/']);
        let is_short = word.is_letter() || small(words, place).is_some();
        let is_said = is_short
            || mark(next).or(mark(word)).is_some()
            || (!word.is(LEAD_INS) && word.is_content() && next.gap.is_empty());
        place + 1 == at || is_linked || if is_written { word.is_letter() && next.is_letter() } else { is_said }
    });
    let start = start.last()?;
    let (name, domain) = (spell(&words[start..at], is_written), spell(&words[first..end], is_written));
    let domain = if is_written { domain } else { as_provider(domain) };
    let is_domain =
        domain.rsplit_once('.').is_some_and(|(_, top)| top.len() > 1 && top.chars().all(char::is_alphabetic));
    (is_domain && (is_written || !words[at - 1].is(LEAD_INS))).then(|| (format!("{name}@{domain}"), start..end))
}

/// Hearing spells a provider's name by its sound: "yarhoo".
fn as_provider(domain: String) -> String {
    let Some((name, rest)) = domain.split_once('.').filter(|(name, _)| !OTHER_PROVIDERS.contains(name)) else {
        return domain;
    };
    PROVIDERS
        .iter()
        .find(|own| strsim::levenshtein(own, name) == 1)
        .map_or(domain.clone(), |own| format!("{own}.{rest}"))
}

fn spell(words: &[Word], is_written: bool) -> String {
    let (mut text, mut at) = (String::new(), 0);
    while let Some(word) = words.get(at) {
        let is_spelled = |word: &Word| word.is_letter() && word.is_capital;
        let parts_letters = word.gap == "," || (at > 0 && is_spelled(word) && is_spelled(&words[at - 1]));
        text += if at > 0 && word.is_joined && !parts_letters { &word.gap } else { "" };
        let number = small(words, at).filter(|_| !is_written && !word.is_digits());
        text += &match (number, mark(word).filter(|_| !is_written)) {
            (Some((digits, _)), _) => digits.to_string(),
            (_, Some(mark)) => mark.into(),
            _ => word.text.clone(),
        };
        at = number.map_or(at + 1, |(_, end)| end);
    }
    text
}
