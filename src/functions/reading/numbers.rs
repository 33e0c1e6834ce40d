//! Numbers and codes, in digits or in English words. Each reader takes a place, and gives a value and where it ends.

use super::words::{Word, is_at, phrase_at};

const UNITS: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen \
    sixteen seventeen eighteen nineteen";
const TENS: &str = "twenty thirty forty fifty sixty seventy eighty ninety";
const ORDINALS: &str = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth \
    fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth";
const SCALES: [(&str, f64); 4] = [("dozen", 12.0), ("hundred", 1e2), ("thousand", 1e3), ("million", 1e6)];
const SECONDS: [(&str, f64); 8] = [
    ("second seconds sec secs", 1.0),
    ("minute minutes min mins", 60.0),
    ("hour hours hr hrs", 3600.0),
    ("day days night nights", 86_400.0),
    ("week weeks week's", 604_800.0),
    ("fortnight", 1_209_600.0),
    ("month months month's", 30.0 * 86_400.0),
    ("year years year's", 360.0 * 86_400.0),
];
const ALPHABET: &str = "alpha alfa bravo charlie delta echo foxtrot golf india juliet juliett kilo lima mike oscar papa \
    quebec romeo sierra tango uniform victor whiskey whisky xray yankee zulu";
const MAX_CODE_BYTES: usize = 64;

/// 0 to 99.
pub fn small(words: &[Word], at: usize) -> Option<(u32, usize)> {
    let word = words.get(at)?;
    if word.is_digits() {
        return word.text.parse().ok().filter(|_| word.text.len() <= 2).map(|value| (value, at + 1));
    }
    let Some(tens) = word.place_in(TENS) else { return Some((word.place_in(UNITS)?, at + 1)) };
    let unit = words.get(at + 1).filter(|next| next.runs_on()).and_then(|next| next.place_in(UNITS));
    Some(
        unit.filter(|unit| (1..10).contains(unit))
            .map_or((20 + 10 * tens, at + 1), |unit| (20 + 10 * tens + unit, at + 2)),
    )
}

/// "ninth", "twenty-first" or "9th".
pub fn ordinal(words: &[Word], at: usize) -> Option<(u32, usize)> {
    let word = words.get(at)?;
    let lone = |at: usize| words.get(at)?.place_in(ORDINALS).map(|place| place + 1);
    match word.place_in(TENS) {
        Some(tens) => Some((20 + 10 * tens + lone(at + 1).filter(|unit| *unit < 10)?, at + 2)),
        None if word.is_digits() && is_at(words, at + 1, "st nd rd th") && words[at + 1].is_joined => {
            Some((word.text.parse().ok()?, at + 2))
        }
        None if word.text == "thirtieth" => Some((30, at + 1)),
        None => Some((lone(at)?, at + 1)),
    }
}

pub fn cardinal(words: &[Word], at: usize) -> Option<(f64, usize)> {
    let scale = |at: usize| SCALES.iter().find(|(name, _)| is_at(words, at, name)).map(|(_, scale)| *scale);
    let (mut part, mut end) = match words.get(at)? {
        word if word.is_digits() => written(words, at)?,
        word if word.text == "couple" && is_at(words, at + 1, "of") => return Some((2.0, at + 2)),
        word if word.text == "a" && scale(at + 1).is_some() => (1.0, at + 1),
        _ => small(words, at).map(|(value, end)| (value.into(), end))?,
    };
    let mut total = 0.0;
    while let Some(scale) = scale(end) {
        (total, part) = if scale < 1e3 { (total, part * scale) } else { (total + part * scale, 0.0) };
        end += 1;
        let next = end + usize::from(is_at(words, end, "and"));
        if let Some((more, after)) = small(words, next).filter(|_| words[next].runs_on() && scale > 12.0) {
            (part, end) = (part + f64::from(more), after);
        }
    }
    if let Some(after) = phrase_at(words, end, "and a half") {
        return Some((total + part + 0.5, after));
    }
    let mut decimals = String::from("0.");
    if is_at(words, end, "point") && small(words, end + 1).is_some() {
        end += 1;
        while let Some((digits, after)) = small(words, end) {
            (decimals, end) = (format!("{decimals}{digits}"), after);
        }
    }
    Some((total + part + decimals.parse().unwrap_or(0.0), end))
}

/// "1,200.50".
fn written(words: &[Word], at: usize) -> Option<(f64, usize)> {
    let (mut text, mut end) = (words[at].text.clone(), at + 1);
    while let Some(next) = words.get(end).filter(|next| next.is_joined && next.is_digits() && !text.contains('.')) {
        match next.gap.as_str() {
            "," if next.text.len() == 3 => text += &next.text,
            "." => text = format!("{text}.{}", next.text),
            _ => break,
        }
        end += 1;
    }
    Some((text.parse().ok().filter(|value: &f64| value.is_finite())?, end))
}

/// A number with its sign, and with its cents if it is money.
pub fn amount(words: &[Word], at: usize) -> Option<(f64, usize)> {
    let (mut value, mut end) = cardinal(words, at)?;
    let next = end + 1 + usize::from(is_at(words, end + 1, "and"));
    let is_in_cents = is_at(words, end, "cents pence");
    if is_at(words, end, "dollar dollars euro euros pounds")
        && let Some((cents, after)) = small(words, next).filter(|(_, after)| is_at(words, *after, "cents pence"))
    {
        (value, end) = (((value * 100.0).round() + f64::from(cents)) / 100.0, after);
    }
    if is_at(words, end, "k") && words[end].is_joined {
        (value, end) = (value * 1000.0, end + 1);
    } else if words[at].gap.ends_with('.') && words[at].gap.contains(['$', '€', '£']) {
        value = format!("0.{}", words[at].text).parse().ok()?;
    } else if is_in_cents {
        value /= 100.0;
    }
    let is_negative =
        (words[at].gap == "-" && !words[at].is_joined) || is_at(words, at.wrapping_sub(1), "minus negative");
    Some((if is_negative { -value } else { value }, end))
}

/// The length of the unit of time that a word names.
pub fn seconds_in(word: &Word) -> Option<f64> {
    SECONDS.iter().find(|(names, _)| word.is(names)).map(|(_, seconds)| *seconds)
}

/// In seconds.
pub fn duration(words: &[Word], at: usize) -> Option<(f64, usize)> {
    let part = |at: usize| {
        let fractions = [("half an, half a, half", 0.5), ("quarter of an", 0.25), ("an, a", 1.0)];
        let fraction = || fractions.iter().find_map(|(phrases, count)| Some((*count, phrase_at(words, at, phrases)?)));
        let (count, end) = cardinal(words, at).or_else(fraction)?;
        let unit = seconds_in(words.get(end)?).filter(|unit| *unit > 1.0 || !words[at].is("a"))?;
        Some(phrase_at(words, end + 1, "and a half").map_or((count * unit, end + 1), |end| ((count + 0.5) * unit, end)))
    };
    let (long, end) = part(at)?;
    let short = part(end + usize::from(is_at(words, end, "and"))).filter(|(short, _)| *short < long);
    Some(short.map_or((long, end), |(short, end)| (long + short, end)))
}

/// Digits and letters that are said or written one after another, with any hyphens. It has a digit.
pub fn code(words: &[Word], at: usize) -> Option<(String, usize)> {
    let (mut text, mut end) = (String::from(if words[at].gap.ends_with('+') { "+" } else { "" }), at);
    while let Some(word) = words.get(end).filter(|_| text.len() < MAX_CODE_BYTES) {
        let is_first = end == at;
        let is_parted = word.gap.chars().any(|mark| !"-,.()_".contains(mark))
            || (word.opens_sentence && (word.is_letter() || text.len() >= 10));
        let Some((piece, after)) = piece(words, end, is_first).filter(|_| is_first || !is_parted) else { break };
        text += if !is_first && word.is_joined && ["-", "_"].contains(&word.gap.as_str()) { &word.gap } else { "" };
        (text, end) = (text + &piece, after);
    }
    text.contains(|letter: char| letter.is_ascii_digit()).then(|| (text.trim_end_matches('-').into(), end))
}

/// A code with no space in it, which [`code`] may have run together with its neighbours.
pub fn written_code(words: &[Word], at: usize) -> Option<(String, usize)> {
    let is_linked = |word: &&Word| word.is_joined && ["", "-"].contains(&word.gap.as_str());
    let end = at + 1 + words[at + 1..].iter().take(MAX_CODE_BYTES).take_while(is_linked).count();
    let is_telling =
        |(code, _): &(String, usize)| (code.len() > 4 && end == at + 1) || code.contains(char::is_alphabetic);
    code(&words[..end], at).filter(is_telling).filter(|_| !words[at].is_joined)
}

fn piece(words: &[Word], at: usize, is_first: bool) -> Option<(String, usize)> {
    let word = &words[at];
    let digit = |at: usize| if is_at(words, at, "oh") { Some((0, at + 1)) } else { small(words, at) };
    let next = words.get(at + 1);
    let leads_on = next.is_some_and(|next| next.is_digits() || next.is_letter() || small(words, at + 1).is_some());
    let touches = (word.is_joined && !is_first) || next.is_some_and(|next| next.is_joined && next.is_digits());
    match word.text.as_str() {
        _ if word.is_digits() => Some((word.text.clone(), at + 1)),
        "double" | "triple" => {
            let (digit, end) = digit(at + 1)?;
            Some((digit.to_string().repeat(if word.text == "double" { 2 } else { 3 }), end))
        }
        "oh" if is_first && !next.is_some_and(|next| next.runs_on() && small(words, at + 1).is_some()) => None,
        "hundred" if !is_first => {
            Some((if small(words, at + 1).is_some_and(|(n, _)| n > 9) { "" } else { "00" }.into(), at + 1))
        }
        "dash" | "hyphen" if !is_first => Some(("-".into(), at + 1)),
        "a" if !is_first && word.is_capital && (word.runs_on() || words[at - 1].is_letter()) => {
            Some(("A".into(), at + 1))
        }
        "a" | "i" if !(touches || (word.is_capital && leads_on)) => None,
        _ if digit(at).is_some() => digit(at).map(|(digits, end)| (digits.to_string(), end)),
        _ if word.is(ALPHABET)
            && (word.is_capital || !is_first)
            && (leads_on || !is_first || is_at(words, at + 1, ALPHABET)) =>
        {
            Some((word.text[..1].to_uppercase(), at + 1))
        }
        _ if touches
            || word.is_letter()
            || (word.is_acronym
                && word.text.len() <= 4
                && (leads_on || !is_first)
                && !word.is("id pin zip sku ok")) =>
        {
            Some((word.text.to_uppercase(), at + 1))
        }
        _ => None,
    }
}
