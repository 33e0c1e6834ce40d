//! Proper names and street addresses.

use super::calendar::is_calendar_word;
use super::numbers::{cardinal, code, small};
use super::quote;
use super::words::{Word, is_at};

const STREETS: &str = "street st avenue ave road rd lane ln drive boulevard blvd way court place terrace circle parkway \
    highway square crescent";
const PARTICLES: &str = "de del da van von der la le bin al of";
const MAX_NAME_WORDS: usize = 6;

/// Words with capitals, or what follows "my name is". A spelling after it corrects the word that it is most like.
pub fn name(source: &str, words: &[Word], at: usize) -> Option<(String, usize)> {
    let before = |back: usize, list: &str| is_at(words, at.wrapping_sub(back), list);
    let is_announced = (before(1, "is") && before(2, "name")) || before(1, "name's");
    let needs_capitals = words[at].is_capital || !is_announced;
    let is_part = |place: usize| {
        words.get(place).is_some_and(|word| {
            let is_plain = !word.is_content() || is_calendar_word(word) || small(words, place).is_some();
            let is_name = (word.is_capital || !needs_capitals) && !word.is_digits() && !word.is_letter();
            is_name && !word.is("spelled id") && (!is_plain || (is_announced && place == at && word.is_capital))
        })
    };
    let mut end = Some(at + 1).filter(|_| is_part(at))?;
    while let Some(next) = words.get(end).filter(|next| !next.opens_sentence && (next.runs_on() || next.gap == ".")) {
        match (is_part(end), (next.is(PARTICLES) || (next.is_letter() && next.is_capital)) && is_part(end + 1)) {
            _ if end - at >= MAX_NAME_WORDS => break,
            (true, _) => end += 1,
            (_, true) => end += 2,
            _ => break,
        }
    }
    let name = quote(source, &words[at..end]);
    let name = name.strip_suffix("'s").unwrap_or(name);
    let letters = words[end..].iter().take(40).enumerate().skip_while(|(gone, word)| *gone < 4 && !word.is_letter());
    let spelling: String =
        letters.map(|(_, word)| word).take_while(|word| word.is_letter()).map(|word| &*word.text).collect();
    let is_spelled =
        |word: &&Word| spelling.len() > 2 && word.text != spelling && strsim::jaro(&word.text, &spelling) > 0.7;
    Some(match words[at..end].iter().rfind(is_spelled) {
        Some(word) => {
            (name.replace(&source[word.bytes.clone()], &(spelling[..1].to_uppercase() + &spelling[1..])), end)
        }
        None => (name.into(), end),
    })
}

/// A house's number, which is put in digits, its street, and any flat, town and postcode.
pub fn address(source: &str, words: &[Word], at: usize) -> Option<(String, usize)> {
    let whole = cardinal(words, at)?;
    let in_digits = code(words, at).filter(|(_, end)| *end > whole.1 && !words[at].is_digits());
    let (number, street) = in_digits.unwrap_or((whole.0.to_string(), whole.1));
    let named = words[street..].iter().take(4).take_while(|word| word.runs_on() && word.is_content());
    let mut end = street + 2 + named.skip(1).position(|word| word.is(STREETS))?;
    while let Some(next) = words.get(end).filter(|next| !next.opens_sentence) {
        let is_flat = next.is("apartment apt suite unit flat") || next.is_digits() || next.is_joined;
        if !(is_flat || (next.is_capital && next.is_content() && !is_calendar_word(next))) {
            break;
        }
        end += 1;
    }
    Some((format!("{number} {}", quote(source, &words[street..end])), end))
}
