//! Brings a CMUdict pronunciation to espeak-ng's conventions, in which weak vowels follow the spelling and secondary
//! stress follows the rhythm.

use super::lexicon::{Graphone, Lexicon};
use super::phones::{Phone, Stress};

pub fn respell(lexicon: &Lexicon, word: &[Graphone]) -> Vec<Phone> {
    let spelling: String = word.iter().map(|[letter, _]| char::from(*letter)).collect();
    let sounds = word.iter().enumerate().flat_map(|(at, &g)| lexicon.sound(g).iter().map(move |&phone| (phone, at)));
    let (mut phones, letters): (Vec<Phone>, Vec<usize>) = sounds.unzip();
    restress(&mut phones);
    let name = |at: usize| (phones[at].is_vowel()).then(|| vowel(&phones, at, spelling.split_at(letters[at])));
    (0..phones.len()).map(|at| Phone { name: name(at).unwrap_or(phones[at].name), ..phones[at] }).collect()
}

/// Leaves one main stress, and no secondary stress next to it.
fn restress(phones: &mut [Phone]) {
    let mut vowels: Vec<&mut Phone> = phones.iter_mut().filter(|phone| phone.is_vowel()).collect();
    let strongest = vowels.iter().position(|v| v.is_main()).or_else(|| vowels.iter().position(|v| !v.is_weak()));
    let main = strongest.unwrap_or(0);
    for (at, vowel) in vowels.iter_mut().enumerate() {
        let is_full = !vowel.is_weak() || matches!(vowel.name, "OW" | "AY" | "EY" | "AE" | "AA");
        vowel.stress = Some(match at.abs_diff(main) {
            0 => Stress::Main,
            _ if at == 0 && main > 1 => Stress::Secondary,
            _ if !is_full => Stress::Weak,
            1 => Stress::Plain,
            _ if at < main => Stress::Plain,
            _ => Stress::Secondary,
        });
    }
}

/// The name for the vowel `phones[at]`, whose letter starts `rest`.
fn vowel(phones: &[Phone], at: usize, (before, rest): (&str, &str)) -> &'static str {
    let phone = phones[at];
    let name = |offset: isize| at.checked_add_signed(offset).and_then(|at| phones.get(at)).map_or("", |p| p.name);
    let is_first = !phones[..at].iter().any(|phone| phone.is_vowel());
    let is_last = !phones[at + 1..].iter().any(|phone| phone.is_vowel());
    let starts = |starts: &[&str]| starts.iter().any(|start| rest.starts_with(start));
    let is_short_o = (rest.starts_with('o') && !starts(&["ou", "oa"])) || (rest.starts_with('a') && name(-1) == "W");
    match phone.name {
        "AA" | "AO" if is_short_o && name(1) != "R" && !starts(&["al", "ater"]) => {
            if matches!(name(1), "F" | "NG" | "TH") || (name(1) == "S" && phone.name == "AO") { "OF" } else { "OH" }
        }
        "AH" | "IH" | "IY" if phone.is_weak() => {
            if matches!(rest, "ed" | "es") && phone.name != "IY" {
                "IX"
            } else if is_first && matches!(before, "b" | "d" | "r" | "pr") && rest.starts_with('e') {
                if phones.get(at + 1).is_some_and(|next| next.is_vowel()) { "IY" } else { "IX" }
            } else if phone.name == "IY" {
                if !is_last && phones[at + 1].is_vowel() && !phones[at + 1].is_weak() { "IH" } else { "IY" }
            } else if is_first && rest.starts_with('a') {
                "AX"
            } else if before.is_empty() && starts(&["ex", "en", "em"]) {
                "EH"
            } else if matches!(rest, "ity" | "ities" | "ible" | "ibly") {
                "IX"
            } else if matches!(rest, "ess" | "ently")
                || starts(&["ion", "ia", "ious", "ien"])
                || (is_last && name(1) == "L")
            {
                "AH"
            } else if starts(&["i", "y"]) || (rest.starts_with('e') && !matches!(name(1), "N" | "L" | "M" | "")) {
                "IH"
            } else {
                phone.name
            }
        }
        other => other,
    }
}
