//! A reply's text on its way to phonemes.

use std::sync::LazyLock;

use super::{Clause, Clauses, Phonemes, Phonemizer};

static ACCENTS: LazyLock<[Phonemizer; 2]> =
    LazyLock::new(|| ["en-us", "en-gb"].map(|voice| Phonemizer::new(voice).unwrap()));

pub fn speech(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut cutter = Clauses::default();
    let clauses: Vec<Clause> = [cutter.push(&text), cutter.finish()].concat();
    assert_eq!(clauses.iter().map(|clause| clause.text.as_str()).collect::<String>(), text);
    for clause in &clauses {
        let text = &clause.text;
        let Phonemes { symbols, words } = ACCENTS[bytes.len() % 2].phonemize(clause).unwrap();
        assert!(words.iter().all(|word| text.is_char_boundary(word.text_end) && word.symbols_end <= symbols.len()));
        assert!(words.is_sorted_by_key(|word| word.symbols_end) && words.is_sorted_by_key(|word| word.text_end));
    }
}
