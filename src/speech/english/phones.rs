//! ARPAbet phones, and how espeak-ng would write them in IPA.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Accent {
    American,
    British,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stress {
    Weak,
    Main,
    Secondary,
    /// A full vowel with no stress mark.
    Plain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Phone {
    /// CMUdict's names, and `AX` for ɐ, `IX` for ᵻ, `OH` for the vowel of "hot" and `OF` for that of "off".
    pub name: &'static str,
    /// `None` for a consonant.
    pub stress: Option<Stress>,
}

impl Phone {
    pub fn is_vowel(self) -> bool {
        self.stress.is_some()
    }

    pub fn is_main(self) -> bool {
        self.stress == Some(Stress::Main)
    }

    pub fn is_weak(self) -> bool {
        self.stress == Some(Stress::Weak)
    }
}

/// Reads "HH AH0 L OW1". The digits are CMUdict's, and 3 for [`Stress::Plain`].
pub fn parse(text: &'static str) -> Vec<Phone> {
    let phone = |name: &'static str| {
        let stresses = [Stress::Weak, Stress::Main, Stress::Secondary, Stress::Plain];
        let stress = name.chars().last().and_then(|digit| stresses.get(digit.to_digit(10)? as usize)).copied();
        Phone { name: name.trim_end_matches(|c: char| c.is_ascii_digit()), stress }
    };
    text.split_whitespace().map(phone).collect()
}

const EDGE: Phone = Phone { name: "", stress: None };

/// Appends one word's IPA. `before_vowel` says that the next word starts with a vowel, with no pause between.
pub fn write_ipa(word: &[Phone], accent: Accent, before_vowel: bool, out: &mut Vec<char>) {
    for (at, &phone) in word.iter().enumerate() {
        let near = |offset: isize| at.checked_add_signed(offset).and_then(|at| word.get(at)).copied().unwrap_or(EDGE);
        match phone.stress {
            Some(Stress::Main) => out.push('ˈ'),
            Some(Stress::Secondary) => out.push('ˌ'),
            _ => {}
        }
        let vowel_follows = near(1).is_vowel() || (near(1) == EDGE && before_vowel);
        let special = match accent {
            Accent::American => american(&near, vowel_follows),
            Accent::British => british(&near, vowel_follows),
        };
        out.extend(special.unwrap_or_else(|| common(phone, near(1))).chars());
    }
}

/// `near(0)` is the phone, and `near(-1)` and `near(1)` are its neighbours.
fn american(near: &impl Fn(isize) -> Phone, vowel_follows: bool) -> Option<&'static str> {
    // "button", "written"
    let is_glottal = |at: isize| {
        near(at).name == "T"
            && near(at - 1).is_vowel()
            && !near(at - 1).is_weak()
            && near(at + 1) == Phone { name: "AH", stress: Some(Stress::Weak) }
            && near(at + 2).name == "N"
            && !near(at + 3).is_vowel()
    };
    let follows_vowel = near(-1).is_vowel() || (near(-1).name == "R" && near(-2).name == "AA");
    let is_unmarked = |phone: Phone| phone.is_weak() && !matches!(phone.name, "UW");
    Some(match near(0).name {
        "T" if is_glottal(0) => "ʔ",
        "AH" if is_glottal(-1) => "",
        "N" if is_glottal(-2) => "n\u{329}",
        "T" if follows_vowel && is_unmarked(near(1)) => "ɾ",
        "T" if follows_vowel && near(1) == EDGE && vowel_follows && near(-1).stress == Some(Stress::Plain) => "ɾ",
        "ER" if near(0).is_weak() => {
            if vowel_follows {
                "ɚɹ"
            } else {
                "ɚ"
            }
        }
        _ => return None,
    })
}

fn british(near: &impl Fn(isize) -> Phone, vowel_follows: bool) -> Option<&'static str> {
    let before_r = near(1).name == "R";
    let before_silent_r = before_r && !near(2).is_vowel();
    Some(match near(0).name {
        "R" if !vowel_follows => "",
        "ER" if near(0).is_weak() => {
            if vowel_follows {
                "əɹ"
            } else {
                "ə"
            }
        }
        "IH" | "IY" if before_silent_r => "iə",
        "EH" if before_silent_r => "eə",
        "UH" | "UW" if before_r => "ʊə",
        "AE" => "a",
        "OH" | "OF" => "ɒ",
        "OW" => "əʊ",
        "IX" => "ɪ",
        _ => return None,
    })
}

fn common(phone: Phone, next: Phone) -> &'static str {
    match phone.name {
        "AA" | "OH" => "ɑː",
        "AE" => "æ",
        "AH" if phone.is_weak() => "ə",
        "AH" => "ʌ",
        "AO" => "ɔː",
        "OF" => "ɔ",
        "AW" => "aʊ",
        "AX" => "ɐ",
        "AY" => "aɪ",
        "EH" => "ɛ",
        "ER" if next.is_vowel() => "ɜːɹ",
        "ER" => "ɜː",
        "EY" => "eɪ",
        "IH" => "ɪ",
        "IX" => "ᵻ",
        "IY" if next.name == "R" && !phone.is_weak() => "ɪ",
        "IY" if phone.is_weak() || (next.name == "AH" && next.is_weak()) => "i",
        "IY" => "iː",
        "OW" => "oʊ",
        "OY" => "ɔɪ",
        "UH" => "ʊ",
        "UW" if next.name == "R" => "ʊ",
        "UW" => "uː",
        "B" => "b",
        "CH" => "tʃ",
        "D" => "d",
        "DH" => "ð",
        "F" => "f",
        "G" => "ɡ",
        "HH" => "h",
        "JH" => "dʒ",
        "K" => "k",
        "L" => "l",
        "M" => "m",
        "N" => "n",
        "NG" => "ŋ",
        "P" => "p",
        "R" => "ɹ",
        "S" => "s",
        "SH" => "ʃ",
        "T" => "t",
        "TH" => "θ",
        "V" => "v",
        "W" => "w",
        "Y" => "j",
        "Z" => "z",
        "ZH" => "ʒ",
        _ => "",
    }
}
