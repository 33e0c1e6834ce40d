//! Everything written with digits: prices, measures, times, dates, ranges and phone numbers.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::numbers::{cardinal, decimal, digits, fraction, ordinal, plural, two_digits, year};
use super::tables::{CURRENCIES, MONTHS, SCALES, UNITS, find, is_among};
use super::{Context, month, pattern, spell};

/// Says what a pattern matched, or declines so that a later rule may try.
type Reader = fn(&Captures, &Context) -> Option<String>;

/// Tried in order. `NUM` stands for a number with optional thousands separators and decimals.
const RULES: [(&str, Reader); 12] = [
    (r"(\d{4})-(\d\d)-(\d\d)\b", |m, _| date(int(m, 2), int(m, 3), int(m, 1))),
    (r"(\d\d?)/(\d\d?)/(\d{4}|\d\d)\b", |m, _| {
        date(int(m, 1), int(m, 2), int(m, 3)).or_else(|| date(int(m, 2), int(m, 1), int(m, 3)))
    }),
    (r"(?:\+\d{1,3}[-.]?|1-)?(?:\d{3}[-.)]\d{3}[-.]\d{4}|\d{3}-\d{2}-\d{4})\b|\+\d{7,}|\d{3}-\d{4}\b", phone),
    (r"\d+(?:\.\d+){2,}", |m, _| Some(m[0].split('.').map(decimal).collect::<Vec<_>>().join(" point "))),
    (r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)?(?i:([ap])\.?m)?\b([-–]\b)?", time),
    (r"(\d+):(\d+)", |m, _| Some(format!("{} to {}", decimal(&m[1]), decimal(&m[2])))),
    (r"([$€£¥₹])(NUM)(?:[-–][$€£¥₹]?(NUM))?(?:([kKmMBT]|bn)\b)?(/\b)?", price),
    (r"(\d{1,3}(?:,\d{3})+|\d{1,12})(?i:st|nd|rd|th)\b", |m, _| Some(ordinal(int(m, 1)))),
    (r"(\d{3}0|\d0)'?s\b", decades),
    (r"(\d{1,3})/(\d{1,3})\b", slashed),
    (r#"(\d)'(\d\d?)\b"?"#, |m, _| Some(format!("{} foot {}", decimal(&m[1]), decimal(&m[2])))),
    (r"(NUM)(?:[-–](NUM))?(?:(-?)([A-Za-z°µ%¢€£][A-Za-z/²³]*)|(\^[23]\b|[²³]))?", measure),
];

/// Reads the quantity at the start of `rest`, giving its words and its length in bytes. `before` is the part of the
/// written word that has been read.
pub fn read(before: &str, rest: &str, context: &Context) -> Option<(String, usize)> {
    static PATTERNS: LazyLock<[Regex; RULES.len()]> = LazyLock::new(|| {
        let number = r"(?:\d{1,3}(?:,\d{3})+\b|\d+)(?:\.\d+)?|\.\d+";
        RULES.map(|(source, _)| pattern(&format!("^(?:{})", source.replace("NUM", number))))
    });
    let starts_number = |text: &str| text.trim_start_matches(['$', '€', '£', '¥', '₹', '.', '+']).starts_with(is_digit);
    let follows_word = before.ends_with(|c: char| c.is_alphanumeric() || c == '%' || c == '.');
    if let Some(unsigned) = rest.strip_prefix('-').filter(|unsigned| starts_number(unsigned)) {
        let is_range = before.ends_with(['%', 'C', 'F']) && before.starts_with(is_digit);
        let said = if is_range {
            "to"
        } else if follows_word {
            ""
        } else {
            "minus"
        };
        return Some((said.into(), rest.len() - unsigned.len()));
    }
    if !starts_number(rest) || (follows_word && rest.starts_with('.')) {
        return None;
    }
    PATTERNS.iter().zip(RULES).find_map(|(pattern, (_, reader))| {
        let found = pattern.captures(rest)?;
        Some((reader(&found, context)?, found[0].len()))
    })
}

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
    let is_one = is_among("1 -1 per", previous) || previous.contains('/');
    unit(&word.core, is_one).filter(|_| is_amount || word.core.contains(['/', '°']))
}

/// A Roman numeral, where the word before shows that it is one or its letters leave no doubt.
pub fn roman(context: &Context) -> Option<String> {
    let numeral = context.word.core.as_str();
    let units = numeral.trim_start_matches('X');
    let ones = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"].iter().position(|known| *known == units)?;
    let n = (10 * (numeral.len() - units.len()) + ones) as u64;
    let counted = "War Chapter Part Act Volume Book Phase Stage Type Title Section Class Level Episode Bowl";
    let rulers = "Henry Edward George Charles Louis Elizabeth James William Richard Paul Napoleon Alexander Peter";
    if !(1..40).contains(&n) {
        None
    } else if is_among(counted, context.previous) {
        Some(cardinal(n))
    } else if is_among(rulers, context.previous) && (numeral != "I" || context.next.is_empty()) {
        Some(format!("the {}", ordinal(n)))
    } else {
        (numeral.len() > 1 && !is_among("IV XX XXX", numeral)).then(|| cardinal(n))
    }
}

fn is_digit(c: char) -> bool {
    c.is_ascii_digit()
}

fn is_scale(word: &str) -> bool {
    is_among("thousand million billion trillion", &word.to_lowercase())
}

fn text<'a>(found: &'a Captures, group: usize) -> &'a str {
    found.get(group).map_or("", |group| group.as_str())
}

fn int(found: &Captures, group: usize) -> u64 {
    text(found, group).replace(',', "").parse().unwrap_or(0)
}

/// One of the comma-separated forms in a table entry.
fn form(forms: &str, index: usize) -> &str {
    forms.split(',').nth(index).unwrap_or_default()
}

fn date(month: u64, day: u64, in_year: u64) -> Option<String> {
    let month = MONTHS.get((month as usize).checked_sub(1)?)?;
    let in_year = if in_year < 100 { two_digits(in_year) } else { year(in_year) };
    (1..=31).contains(&day).then(|| format!("{month} {} , {in_year}", ordinal(day)))
}

fn phone(found: &Captures, _: &Context) -> Option<String> {
    // "500-1000" is a range.
    if found[0].len() == 8 && found[0].ends_with("00") && found[0].contains("0-") {
        return None;
    }
    let groups: Vec<_> = found[0].split(['-', '.', ')']).map(digits).collect();
    Some(format!("{} {}", if found[0].starts_with('+') { "plus" } else { "" }, groups.join(" , ")))
}

fn time(found: &Captures, context: &Context) -> Option<String> {
    let (hour, half) = (int(found, 1), text(found, 4));
    if (text(found, 2).is_empty() && half.is_empty()) || context.next == "ratio" {
        return None;
    }
    let has_half = !half.is_empty() || is_among("am pm a.m p.m", &context.next.to_lowercase());
    let minutes = match int(found, 2) {
        0 if has_half => String::new(),
        0 if (1..=12).contains(&hour) => "o'clock".into(),
        0 => "hundred".into(),
        minutes => two_digits(minutes),
    };
    let seconds = match int(found, 3) {
        0 => String::new(),
        1 => "and one second".into(),
        seconds => format!("and {} seconds", cardinal(seconds)),
    };
    let half = if half.is_empty() { String::new() } else { spell(&format!("{half}m")) };
    Some(format!("{} {minutes} {seconds} {half} {}", cardinal(hour), found.get(5).map_or("", |_| "to")))
}

fn price(found: &Captures, context: &Context) -> Option<String> {
    let names = find(CURRENCIES, &found[1])?;
    let (amount, upper, scale) = (&found[2], text(found, 3), find(SCALES, text(found, 4)));
    let counted = |number: &str, one| format!("{} {}", decimal(number), form(names, one + usize::from(number != "1")));
    let span = if upper.is_empty() { decimal(amount) } else { format!("{} to {}", decimal(amount), decimal(upper)) };
    let said = match amount.split_once('.') {
        // The currency is said after the next word.
        _ if is_scale(context.next) => span,
        _ if scale.is_some() || !upper.is_empty() => format!("{span} {} {}", scale.unwrap_or_default(), form(names, 1)),
        Some((whole, cents)) if cents.len() == 2 && !form(names, 2).is_empty() => {
            match (whole, cents.trim_start_matches('0')) {
                ("", "") => counted("0", 0),
                (_, "") => counted(whole, 0),
                ("" | "0", cents) => counted(cents, 2),
                (_, cents) => format!("{} and {}", counted(whole, 0), counted(cents, 2)),
            }
        }
        _ => counted(amount, 0),
    };
    Some(format!("{said} {}", found.get(5).map_or("", |_| "per")))
}

/// "The 30s" are years, and "wait 30s" is not.
fn decades(found: &Captures, context: &Context) -> Option<String> {
    let is_age = is_among("the early mid late my your his her our their and or", &context.previous.to_lowercase());
    (found[1].len() == 4 || is_age || context.word.core.contains('\'')).then(|| plural(&year(int(found, 1))))
}

fn slashed(found: &Captures, context: &Context) -> Option<String> {
    let (top, bottom) = (int(found, 1), int(found, 2));
    Some(if is_among("24/7 9/11 50/50 20/20", &found[0]) {
        format!("{} {}", cardinal(top), cardinal(bottom))
    } else if top > 0 && top < bottom && (bottom <= 10 || [12, 16, 32, 64, 100].contains(&bottom)) {
        let is_mixed = !context.previous.is_empty() && context.previous.chars().all(is_digit);
        let said = fraction(top, bottom);
        let said = if is_mixed || context.word.core.contains('&') { said.replace("one half", "a half") } else { said };
        format!("{} {said}", if is_mixed { "and" } else { "" })
    } else {
        format!("{} over {}", cardinal(top), cardinal(bottom))
    })
}

/// A number or a range, with any letters attached to it.
fn measure(found: &Captures, context: &Context) -> Option<String> {
    let (first, last, hyphen, suffix) = (&found[1], text(found, 2), text(found, 3), text(found, 4));
    let is_alone = found[0].len() == context.word.core.len();
    if is_alone
        && found[0].chars().all(is_digit)
        && let Some(said) = whole_word_number(first, context)
    {
        return Some(said);
    }
    let is_counted = (!suffix.is_empty() && hyphen.is_empty()) || unit(context.next, false).is_some();
    let is_year = |number: &str| number.len() == 4 && number.parse().is_ok_and(|n: u64| (1010..2100).contains(&n));
    let is_plural = is_among("people children men women feet", context.next)
        || (context.next.ends_with('s') && context.next.len() > 4 && context.next.starts_with(char::is_lowercase));
    let is_dated =
        is_among("in since by until from of", &context.previous.to_lowercase()) || month(context.previous).is_some();
    let are_years = !is_counted
        && (is_dated || !is_plural)
        && is_year(first)
        && (last.is_empty() || last.len() == 2 || is_year(last));
    let name = |number: &str| match number.parse() {
        Ok(n) if are_years => year(n),
        Ok(n @ 1..=31) if month(context.previous).is_some() => ordinal(n),
        _ => decimal(number),
    };
    let mut said = name(first);
    if !last.is_empty() {
        said += &format!(" {} {}", if context.word.in_equation { "minus" } else { "to" }, name(last));
    }
    let is_singular = (first == "1" && last.is_empty()) || !hyphen.is_empty();
    let suffix = match suffix {
        "" => find("²=squared;^2=squared;³=cubed;^3=cubed", text(found, 5)).unwrap_or_default().into(),
        "x" if !is_alone || !context.word.in_equation => if is_alone { "times" } else { "by" }.into(),
        "s" if hyphen.is_empty() => if is_singular { "second" } else { "seconds" }.into(),
        "k" if is_among("4 8 401", first) => spell(suffix),
        "k" | "M" | "bn" => find(SCALES, suffix)?.into(),
        _ => {
            unit(suffix, is_singular).unwrap_or_else(|| if suffix.len() == 1 { spell(suffix) } else { letters(suffix) })
        }
    };
    Some(format!("{said} {suffix}"))
}

fn letters(suffix: &str) -> String {
    suffix.replace(|c: char| !c.is_ascii_alphabetic(), " ")
}

/// Numbers whose neighbours show them to be a day of the month or part of a phone number or code.
fn whole_word_number(number: &str, context: &Context) -> Option<String> {
    let n: u64 = number.parse().ok()?;
    let is_area_code = context.word.bracketed && number.len() == 3 && context.next.starts_with(is_digit);
    let is_label = |word: &str| is_among("code zip pin extension ext call dial", &word.to_lowercase());
    let is_labelled = is_label(context.previous) || (context.previous == "is" && is_label(context.earlier));
    if is_area_code {
        Some(digits(number) + " ,")
    } else if is_labelled && number.len() > 2 {
        Some(digits(number))
    } else if (1..=31).contains(&n) && month(context.next).is_some() {
        Some(format!("{} {} of", if context.previous == "the" { "" } else { "the" }, ordinal(n)))
    } else {
        None
    }
}

/// The name of a unit, or of one unit per another.
fn unit(symbol: &str, is_singular: bool) -> Option<String> {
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
