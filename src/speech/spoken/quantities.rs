//! Prices, measures, fractions, years and ranges.

use regex_lite::Captures;

use super::calendar::is_month;
use super::context::Context;
use super::labels::is_amount;
use super::letters::spell;
use super::numbers::{cardinal, decimal, fraction, plural, year};
use super::patterns::{int, is_number, text};
use super::tables::{CURRENCIES, SCALES, find, form, is_among};
use super::units::{is_plural, is_scale, unit};

const RATINGS: &str = "rated rating rate score scored scores";
const PORTIONS: &str = "cup teaspoon tablespoon tsp tbsp pound lb mile tank";

pub fn price(found: &Captures, context: &Context) -> Option<String> {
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
pub fn decades(found: &Captures, context: &Context) -> Option<String> {
    let is_age = is_among("the early mid late my your his her our their and or", &context.previous.to_lowercase());
    (found[1].len() == 4 || is_age || context.word.core.contains('\'')).then(|| plural(&year(int(found, 1))))
}

pub fn slashed(found: &Captures, context: &Context) -> Option<String> {
    let (top, bottom) = (int(found, 1), int(found, 2));
    let is_mixed = is_number(context.previous);
    let is_rated = |earlier: Context| is_among(RATINGS, &earlier.word.core.to_lowercase());
    let is_share = [5, 10, 100].contains(&bottom) && is_plural(context.next) && !is_mixed;
    Some(if is_among("24/7 9/11 50/50 20/20", &found[0]) {
        format!("{} {}", cardinal(top), cardinal(bottom))
    } else if top <= bottom && (is_share || context.behind().take(3).any(is_rated)) {
        format!("{} out of {}", cardinal(top), cardinal(bottom))
    } else if top > 0 && top < bottom && (bottom <= 10 || [12, 16, 32, 64, 100].contains(&bottom)) {
        let said = fraction(top, bottom);
        let said = if is_mixed || context.word.core.contains('&') {
            said.replace("one half", "a half")
        } else if bottom > 2 && is_among(PORTIONS, context.next) && context.word.core.ends_with(&found[0]) {
            said + " of a"
        } else {
            said
        };
        format!("{} {said}", if is_mixed { "and" } else { "" })
    } else {
        format!("{} over {}", cardinal(top), cardinal(bottom))
    })
}

/// A number or a range, with any letters attached to it.
pub fn measure(found: &Captures, context: &Context) -> Option<String> {
    let (first, last, hyphen, suffix) = (&found[1], text(found, 2), text(found, 3), text(found, 4));
    let is_alone = found[0].len() == context.word.core.len();
    let is_counted = (!suffix.is_empty() && hyphen.is_empty()) || unit(context.next, false).is_some();
    let is_year = |number: &str| number.len() == 4 && number.parse().is_ok_and(|n: u64| (1010..2100).contains(&n));
    let is_dated = is_among("in since by until from of", &context.previous.to_lowercase())
        || is_month(context.previous)
        || is_month(context.back(2));
    let are_years = !is_counted
        && (is_dated || !is_plural(context.next))
        && is_year(first)
        && !is_amount(context)
        && (last.is_empty() || last.len() == 2 || is_year(last));
    let name = |number: &str| match number.parse() {
        Ok(n) if are_years => year(n),
        _ => decimal(number),
    };
    let mut said = name(first);
    if !last.is_empty() {
        said += &format!(" {} {}", if context.in_equation { "minus" } else { "to" }, name(last));
    }
    let is_singular = (first == "1" && last.is_empty()) || !hyphen.is_empty();
    let suffix = match suffix {
        "" => find("²=squared;^2=squared;³=cubed;^3=cubed", text(found, 5)).unwrap_or_default().into(),
        "x" if !is_alone || !context.in_equation => if is_alone { "times" } else { "by" }.into(),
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
