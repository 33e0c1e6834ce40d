//! Numbers in English words.

const CARDINALS: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen \
    fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety";
const ORDINALS: &str = "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth \
    thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth thirtieth";

pub fn is_ordinal(word: &str) -> bool {
    ORDINALS.split(' ').any(|ordinal| ordinal == word)
}

/// The number below 100 that one word stands for.
pub fn small(word: &str) -> Option<u64> {
    match word {
        "oh" | "o" | "nought" => Some(0),
        "a" | "an" | "single" | "once" => Some(1),
        "couple" | "pair" | "both" | "twice" => Some(2),
        "dozen" => Some(12),
        _ => {
            let place = [CARDINALS, ORDINALS].iter().find_map(|list| list.split(' ').position(|name| name == word))?;
            Some(if place <= 20 { place } else { (place - 18) * 10 } as u64)
        }
    }
}

/// Every number that the words begin with, and how many words it takes: "twenty five" gives 20 and 25.
pub fn leading(words: &[String]) -> Vec<(u64, usize)> {
    // `room` is what the next word must stay below, so that "five five" is not ten.
    let (mut found, mut thousands, mut rest, mut room) = (Vec::new(), 0, 0, 100);
    for (index, word) in words.iter().enumerate() {
        match (word.as_str(), small(word)) {
            ("hundred", _) if rest < 100 => (rest, room) = (rest.max(1) * 100, 100),
            ("thousand", _) if thousands % 1_000_000 == 0 => {
                (thousands, rest, room) = (thousands + rest.max(1) * 1000, 0, 100)
            }
            ("million", _) if thousands == 0 => (thousands, rest, room) = (rest.max(1) * 1_000_000, 0, 100),
            ("and", _) if index > 0 && room == 100 => continue,
            (_, Some(value)) if value < room => (rest, room) = (rest + value, if value >= 20 { 10 } else { 0 }),
            _ => break,
        }
        found.push((thousands + rest, index + 1));
    }
    found
}
