//! Proper names and street addresses.

use std::ops::Range;

use super::calendar::is_calendar_word;
use super::numbers::{cardinal, code, small};
use super::quote;
use super::words::{Word, is_at};

const STREETS: &str = "street st avenue ave road rd lane ln drive boulevard blvd way court place terrace circle parkway \
    highway square crescent";
/// Without a capital, these are seldom part of a street's name.
const STREETS_WITH_CAPITALS: &str = "close hill row walk gardens grove park mews trail parade green";
const FLATS: &str = "apartment apt suite unit flat";
const MAX_ADDRESS_WORDS: usize = 16;
const PARTICLES: &str = "de del da van von der la le bin al of";
const MAX_NAME_WORDS: usize = 6;

/// Words with capitals, or what follows "my name is". A spelling after it corrects the word that it is most like.
pub fn name(source: &str, words: &[Word], at: usize) -> Option<(String, usize)> {
    let before = |back: usize, list: &str| is_at(words, at.wrapping_sub(back), list);
    // A pause after "is" makes hearing write it twice.
    let is_announced =
        (before(1, "is") && (before(2, "name") || (before(2, "is") && before(3, "name")))) || before(1, "name's");
    let needs_capitals = words[at].is_capital || !is_announced;
    let is_part = |place: usize| {
        words.get(place).is_some_and(|word| {
            let is_plain = !word.is_content() || is_calendar_word(word) || small(words, place).is_some();
            let is_name = (word.is_capital || !needs_capitals) && !word.is_digits() && !word.is_letter();
            is_name && !word.is("spelled id is") && (!is_plain || (is_announced && place == at && word.is_capital))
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
    Some((respelled(source, words, at..end), end))
}

/// Those words, with the one corrected that a spelling after them is most like.
fn respelled(source: &str, words: &[Word], name: Range<usize>) -> String {
    let text = quote(source, &words[name.clone()]);
    let text = text.strip_suffix("'s").unwrap_or(text);
    let letters =
        words[name.end..].iter().take(40).enumerate().skip_while(|(gone, word)| *gone < 4 && !word.is_letter());
    let spelling: String =
        letters.map(|(_, word)| word).take_while(|word| word.is_letter()).map(|word| &*word.text).collect();
    let is_spelled =
        |word: &&Word| spelling.len() > 2 && word.text != spelling && strsim::jaro(&word.text, &spelling) > 0.7;
    let parts = &words[name];
    let is_whole = String::from_iter(parts.iter().map(|word| word.text.as_str())) == spelling;
    match parts.iter().rfind(is_spelled).filter(|_| !is_whole) {
        Some(word) => text.replace(&source[word.bytes.clone()], &(spelling[..1].to_uppercase() + &spelling[1..])),
        None => text.into(),
    }
}

/// Where a street's name that starts at `at` ends.
fn street_end(words: &[Word], at: usize) -> Option<usize> {
    let is_part = |(gone, word): &(usize, &Word)| (*gone == 0 || word.runs_on()) && word.is_content();
    let named = words.get(at..)?.iter().take(4).enumerate().take_while(is_part).skip(1);
    let is_last = |word: &Word| word.is(STREETS) || (word.is_capital && word.is(STREETS_WITH_CAPITALS));
    named.filter(|(_, word)| is_last(word)).last().map(|(gone, _)| at + gone + 1)
}

pub fn street(source: &str, words: &[Word], at: usize) -> Option<(String, usize)> {
    let is_placed =
        is_at(words, at.wrapping_sub(1), "on at in along off") || small(words, at.wrapping_sub(1)).is_some();
    let is_name = (words[at].is_capital || is_placed) && cardinal(words, at).is_none();
    street_end(words, at).filter(|_| is_name).map(|end| (respelled(source, words, at..end), end))
}

/// A house's number, which is put in digits, its street and any flat. With `has_town`, also any town and postcode.
pub fn address(source: &str, words: &[Word], at: usize, has_town: bool) -> Option<(String, usize)> {
    let whole = cardinal(words, at)?;
    let in_digits = code(words, at).filter(|(_, end)| *end > whole.1 && !words[at].is_digits());
    let (number, street) = in_digits.unwrap_or((whole.0.to_string(), whole.1));
    let mut end = street_end(words, street).filter(|_| words[street].runs_on())?;
    while let Some(next) = words.get(end).filter(|next| !next.opens_sentence && end < street + MAX_ADDRESS_WORDS) {
        let is_flat = next.is(FLATS) || words[end - 1].is(FLATS) || next.is_joined;
        let is_town = next.is_digits() || (next.is_capital && next.is_content() && !is_calendar_word(next));
        if !(is_flat || (has_town && is_town)) {
            break;
        }
        end += 1;
    }
    Some((format!("{number} {}", respelled(source, words, street..end)), end))
}
