//! English names of numbers.

const SMALL: [&str; 20] = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
];
const TENS: [&str; 8] = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"];
const SCALES: [(u64, &str); 5] = [
    (1_000_000_000_000, "trillion"),
    (1_000_000_000, "billion"),
    (1_000_000, "million"),
    (1_000, "thousand"),
    (100, "hundred"),
];

pub fn cardinal(n: u64) -> String {
    let (head, rest) = match SCALES.iter().find(|(size, _)| n >= *size) {
        Some((size, name)) => (format!("{} {name}", cardinal(n / size)), n % size),
        None if n >= 20 => (TENS[n as usize / 10 - 2].into(), n % 10),
        None => (SMALL[n as usize].into(), 0),
    };
    if rest == 0 { head } else { format!("{head} {}", cardinal(rest)) }
}

pub fn ordinal(n: u64) -> String {
    let name = cardinal(n);
    let irregular = [
        ("one", "first"),
        ("two", "second"),
        ("three", "third"),
        ("ve", "fth"),
        ("eight", "eighth"),
        ("nine", "ninth"),
        ("y", "ieth"),
    ];
    let changed = irregular.iter().find_map(|(old, new)| Some(format!("{}{new}", name.strip_suffix(old)?)));
    changed.unwrap_or(name + "th")
}

/// Each digit of `text` by itself.
pub fn digits(text: &str) -> String {
    text.chars().filter_map(|c| Some(SMALL[c.to_digit(10)? as usize])).collect::<Vec<_>>().join(" ")
}

/// A number as written, such as "1,250.75". Leading zeros or a great length mark a code, read digit by digit.
pub fn decimal(text: &str) -> String {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_amount = whole.contains(',') || whole.ends_with("000000");
    let is_code = (whole.len() > 1 && whole.starts_with('0')) || (whole.len() > 9 && !is_amount);
    let whole = match whole.replace(',', "").parse() {
        Ok(n) if !is_code && n < 1000 * SCALES[0].0 => cardinal(n),
        _ => digits(whole),
    };
    if fraction.is_empty() { whole } else { format!("{whole} point {}", digits(fraction)) }
}

pub fn year(n: u64) -> String {
    match (n / 100, n % 100) {
        (century, rest) if century < 10 || (century % 10 == 0 && rest < 10) => cardinal(n),
        (century, 0) => format!("{} hundred", cardinal(century)),
        (century, rest) => format!("{} {}", cardinal(century), two_digits(rest)),
    }
}

/// The number of a house or a room: "four eighteen", "twelve oh five".
pub fn in_pairs(number: &str) -> String {
    match number.parse() {
        Ok(n @ 100..1000) if n % 100 > 0 && number.len() == 3 => {
            format!("{} {}", cardinal(n / 100), two_digits(n % 100))
        }
        Ok(n @ ..10_000) if !number.starts_with('0') => year(n),
        _ => digits(number),
    }
}

/// The second half of a year or a time: "oh five", "thirty".
pub fn two_digits(n: u64) -> String {
    if n < 10 { format!("oh {}", cardinal(n)) } else { cardinal(n) }
}

pub fn fraction(top: u64, bottom: u64) -> String {
    let part = match (bottom, top) {
        (2, 1) => "half".into(),
        (2, _) => "halve".into(),
        (4, _) => "quarter".into(),
        _ => ordinal(bottom).trim_start_matches("one ").to_string(),
    };
    format!("{} {part}{}", cardinal(top), if top == 1 { "" } else { "s" })
}

/// "nineteen ninety" becomes "nineteen nineties".
pub fn plural(name: &str) -> String {
    match name.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if name.ends_with('x') => format!("{name}es"),
        None => format!("{name}s"),
    }
}
