//! What a number counts: units, scales and plural nouns.

use super::context::Context;
use super::patterns::{is_digit, is_number};
use super::tables::{CURRENCIES, UNITS, find, form, is_among};

/// These end in "s", and follow a number without being counted by it.
const NOT_PLURALS: &str = "this thus plus does goes says gets has always unless perhaps thanks expires works ships \
    arrives remains belongs ends starts begins needs matches shows covers includes contains unlocks opens gives takes \
    stays looks sounds seems suits appears reaches connects means lets";

/// A word that the number before it explains: the unit in "5 kg", the scale in "$3 million".
pub fn after_number(context: &Context) -> Option<String> {
    let Context { word, previous, .. } = *context;
    if previous.ends_with(is_digit) && is_scale(&word.core) {
        let currency = previous.matches(|c: char| !c.is_ascii_digit()).find_map(|sign| find(CURRENCIES, sign))?;
        return Some(format!("{} {}", word.core, form(currency, 1)));
    }
    if previous == "°" || is_among("degree degrees", previous) {
        return find("C=Celsius;F=Fahrenheit", &word.core).map(String::from);
    }
    let is_amount = previous.ends_with(is_digit) || is_scale(previous) || is_among("sq per", previous);
    let is_mixed = context.behind().next().is_some_and(|fraction| is_number(fraction.previous));
    let is_one = is_among("1 -1 per", previous) || (previous.contains('/') && !is_mixed && !previous.contains('&'));
    unit(&word.core, is_one).filter(|_| is_amount || word.core.contains(['/', '°']))
}

/// Whether a number before this word is a quantity of it.
pub fn is_counted(word: &str) -> bool {
    is_plural(word) || is_scale(word) || unit(word, false).is_some() || is_among("of percent more each", word)
}

pub fn is_plural(word: &str) -> bool {
    let is_regular = word.len() > 3 && word.ends_with('s') && word.bytes().all(|c| c.is_ascii_lowercase());
    (is_regular && !is_among(NOT_PLURALS, word)) || is_among("people children men women feet", word)
}

pub fn is_scale(word: &str) -> bool {
    is_among("thousand million billion trillion", &word.to_lowercase())
}

/// The name of a unit, or of one unit per another.
pub fn unit(symbol: &str, is_singular: bool) -> Option<String> {
    if let Some((top, bottom)) = symbol.split_once('/') {
        let period = find("s=second;h=hour;day=day;week=week", bottom).map(String::from);
        let bottom = period.or_else(|| simple_unit(bottom, true))?;
        return Some(format!("{} per {bottom}", simple_unit(top, is_singular)?));
    }
    simple_unit(symbol, is_singular)
}

fn simple_unit(symbol: &str, is_singular: bool) -> Option<String> {
    let base = symbol.trim_end_matches(['²', '³']);
    let power = find("²=square;³=cubic", &symbol[base.len()..]).unwrap_or_default();
    let name = find(UNITS, base)?;
    let name = match name.split_once(',') {
        Some((one, many)) => if is_singular { one } else { many }.into(),
        None => name.replace('*', if is_singular { "" } else { "s" }),
    };
    Some(format!("{power} {name}"))
}
