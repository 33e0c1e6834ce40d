//! From espeak-ng's IPA to the alphabet that Kokoro was trained on, in which a diphthong or an affricate is one letter.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    American,
    British,
    /// Any language but English.
    Other,
}

/// Each run of symbols, and what it becomes. The first that fits is taken.
type Spellings = &'static [(&'static str, &'static str)];

const EVERYWHERE: Spellings = &[("aɪ", "I"), ("aʊ", "W"), ("eɪ", "A"), ("ɔɪ", "Y"), ("tʃ", "ʧ"), ("dʒ", "ʤ")];
const AMERICAN: Spellings =
    &[("oʊ", "O"), ("ɜːɹ", "ɜɹ"), ("ɜː", "ɜɹ"), ("ː", ""), ("ɚɹ", "əɹ"), ("ɚ", "əɹ"), ("ɾ", "T"), ("ʔ", "t")];
const BRITISH: Spellings = &[("əʊ", "Q"), ("eə", "ɛː"), ("iə", "ɪə")];
const OTHER: Spellings = &[("oʊ", "O"), ("əʊ", "Q"), ("ts", "ʦ"), ("dz", "ʣ"), ("c\u{327}", "ç")];
/// How an English syllable can begin, after its consonants.
const NUCLEI: &str = "ˈˌaeiouæɐɑɒɔəɚɛɜɪʊʌᵻ";

/// Gives the letters, each with the number of symbols that have been read once it is written. No symbol makes more than
/// two.
pub fn spell(symbols: &[char], dialect: Dialect) -> Vec<(char, usize)> {
    let own = match dialect {
        Dialect::American => AMERICAN,
        Dialect::British => BRITISH,
        Dialect::Other => OTHER,
    };
    let (mut letters, mut read) = (Vec::new(), 0);
    while let rest @ [symbol, ..] = &symbols[read..] {
        let fits = |(run, _): &&(&str, &str)| rest.iter().copied().take(run.chars().count()).eq(run.chars());
        if let Some((run, spelling)) = own.iter().chain(EVERYWHERE).find(fits) {
            read += run.chars().count();
            letters.extend(spelling.chars().map(|letter| (letter, read)));
            continue;
        }
        let letter = match rest {
            _ if dialect == Dialect::Other => *symbol,
            // The l of "bottle" is a syllable, and only the article keeps its own vowel.
            ['ə', 'l', next @ ..] if next.first().is_none_or(|next| !NUCLEI.contains(*next)) => 'ᵊ',
            ['ɐ', next, ..] if next.is_alphabetic() => 'ə',
            _ => *symbol,
        };
        read += 1;
        letters.push((letter, read));
    }
    letters
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_dialect_is_spelt_as_kokoro_reads_it() {
        for (dialect, ipa, expected) in [
            (Dialect::American, "ɐ tʃˈɔɪs ɐbˈaʊt ðə bˈɑːɾəl, dʒˈoʊ.", "ɐ ʧˈYs əbˈWt ðə bˈɑTᵊl, ʤˈO."),
            (Dialect::American, "wˈɜːkɚ fˈɜːɹi kˈʌlɚɹɪŋ fˈæməli ɹˈɪʔn", "wˈɜɹkəɹ fˈɜɹi kˈʌləɹɪŋ fˈæməli ɹˈɪtn"),
            (Dialect::British, "nˈəʊ ðˈeə hˈiə fˈɑː dˈeɪ", "nˈQ ðˈɛː hˈɪə fˈɑː dˈA"),
            (Dialect::Other, "ɡrˈatsje mˈutʃo pˈeɾo ˈɐlɐ", "ɡrˈaʦje mˈuʧo pˈeɾo ˈɐlɐ"),
        ] {
            let symbols = Vec::from_iter(ipa.chars());
            let letters = spell(&symbols, dialect);
            assert_eq!(String::from_iter(letters.iter().map(|(letter, _)| letter)), expected);
            assert!(letters.is_sorted_by_key(|(_, read)| read) && letters.last().unwrap().1 == symbols.len());
        }
    }
}
