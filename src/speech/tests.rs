use super::*;

fn clauses(text: &str, piece: usize) -> Vec<Clause> {
    let (mut cutter, letters) = (Clauses::default(), text.chars().collect::<Vec<_>>());
    let mut clauses: Vec<_> = letters.chunks(piece).flat_map(|piece| cutter.push(&String::from_iter(piece))).collect();
    clauses.extend(cutter.finish());
    clauses
}

/// The sounds of a reply that comes one character at a time, without its pauses and stresses.
fn sounds(text: &str) -> String {
    let phonemizer = Phonemizer::new("en-us").unwrap();
    let spoken = clauses(text, 1).into_iter().filter(|clause| !clause.silent);
    let symbols = spoken.flat_map(|clause| phonemizer.phonemize(&clause).unwrap().symbols);
    symbols.filter(|symbol| !" ,.;:!?ˈˌ".contains(*symbol)).collect()
}

#[test]
fn clauses_add_up_to_the_reply_however_it_is_streamed() {
    let reply =
        "Well, Dr. Lee paid $3.50 at 98.6 degrees. Really?\r\n\n1. First, **this**\n```\ncode();\n```\nThe end 🙂";
    let whole = clauses(reply, 1000);
    assert_eq!(whole.iter().map(|clause| clause.text.as_str()).collect::<String>(), reply);
    assert_eq!([&whole[0].text, &whole[1].text], ["Well,", " Dr. Lee paid $3.50 at 98.6 degrees."]);
    assert!((1..8).all(|piece| clauses(reply, piece) == whole));
}

#[test]
fn numbers_prices_units_and_abbreviations_are_said_as_a_person_would() {
    for (written, said) in [
        ("It is 98.6 today.", "It is ninety eight point six today."),
        ("That costs $3.50.", "That costs three dollars and fifty cents."),
        ("Run 5 km, or 1 km.", "Run five kilometers, or one kilometer."),
        ("Dr. Smith came 2nd.", "Doctor Smith came second."),
        ("About 1024 bytes in the 90s.", "About one thousand twenty four bytes in the nineties."),
        ("Wait 30s.", "Wait thirty seconds."),
        ("It equals 10 - 4.", "It equals ten minus four."),
        ("A 1:10 ratio of $2 Million.", "A one to ten ratio of two million dollars."),
        ("Up 15% in 1984.", "Up fifteen percent in nineteen eighty four."),
        ("About 1,200,000 people.", "About one million two hundred thousand people."),
    ] {
        assert_eq!(sounds(written), sounds(said), "{written}");
    }
}

#[test]
fn markdown_emoji_tables_and_code_are_not_spoken() {
    for (written, said) in [
        ("It is **very**, _very_ `good`!", "It is very, very good!"),
        ("# Title\n- one\n- two", "Title\none\ntwo"),
        ("See [this page](https://example.com/a_b).", "See this page."),
        ("Well done 🎉👍🏽", "Well done"),
        ("Look:\n| a | b |\n|---|---|\n| 1 | 2 |\nDone.", "Look:\nDone."),
        ("Try:\n```rust\nlet x = 1;\n```\nDone.", "Try:\nDone."),
    ] {
        assert_eq!(sounds(written), sounds(said), "{written}");
    }
    assert_eq!(sounds("🙂 *** ---"), "");
}

#[test]
fn reasoning_and_tool_calls_are_hidden_even_if_the_template_opened_the_tag() {
    let visible = |prompt: &str, reply: &str| {
        let mut spans = HiddenSpans::after_prompt(prompt);
        reply.chars().map(|letter| spans.push(&letter.to_string(), false)).collect::<String>() + &spans.push("", true)
    };
    assert_eq!(visible("Assistant:", "<think>hm</think>Yes<tool_call>{}</tool_call>, 1 < 2 <t"), "Yes, 1 < 2 <t");
    assert_eq!(visible("assistant\n<think>\n", "Let me see.</think>Yes."), "Yes.");
}

#[test]
fn every_word_gets_sounds_and_an_end_even_if_it_is_unknown() {
    let text = "The zorblatting Flimwick's café.";
    let Phonemes { symbols, words } = Phonemizer::new("en").unwrap().phonemize(&Clause::whole(text.into())).unwrap();
    assert_eq!(words.iter().map(|word| word.text_end).collect::<Vec<_>>(), [3, 15, 26, text.len()]);
    assert!(
        words.windows(2).all(|pair| pair[1].symbols_end > pair[0].symbols_end + 4),
        "{}",
        String::from_iter(symbols)
    );
}

#[test]
fn other_languages_go_through_espeak() {
    let phonemes = Phonemizer::new("de").unwrap().phonemize(&Clause::whole("Guten Tag, --Welt!".into())).unwrap();
    assert!(String::from_iter(&phonemes.symbols).starts_with("ɡˈuːtən tˈɑːk,"), "{phonemes:?}");
    assert_eq!(phonemes.words.len(), 3);
    assert!(matches!(Phonemizer::new("--help"), Err(SpeechError::BadVoice(_))));
}

#[test]
fn another_language_reads_its_own_numbers_and_abbreviations() {
    let german = |text: &str| Phonemizer::new("de").unwrap().phonemize(&Clause::whole(text.into())).unwrap().symbols;
    assert_eq!(german("Code 12"), german("Code zwölf"));
    assert_ne!(german("Sat 9"), german("Saturday 9"));
}

#[test]
fn mandarin_is_cut_at_its_own_punctuation_and_is_not_read_as_english() {
    let reply = "好的，我们有苹果、香蕉。时间：3：30,可以吗？谢谢!再见";
    let cut = clauses(reply, 1);
    let texts: Vec<_> = cut.iter().map(|clause| clause.text.as_str()).collect();
    assert_eq!(texts, ["好的，", "我们有苹果、香蕉。", "时间：", "3：30,可以吗？", "谢谢!", "再见"]);
    let Phonemes { symbols, words } = Phonemizer::new("cmn").unwrap().phonemize(&cut[1]).unwrap();
    let symbols = String::from_iter(symbols);
    // Piper gives the same for this word.
    assert!(symbols.ends_with(", ɕˈiɑ5ŋ tɕjˈɑu5."), "{symbols}");
    assert_eq!(words.iter().map(|word| word.text_end).collect::<Vec<_>>(), ["我们有苹果、".len(), texts[1].len()]);
}

#[test]
fn a_voice_has_the_code_that_whisper_gives_its_language() {
    let voices = ["en-us", "en-GB-x-rp", "de", "es-419", "pt-br", "cmn", "cmn-Latn-pinyin", "nb", "vi-vn-x-south"];
    assert_eq!(voices.map(language_code), ["en", "en", "de", "es", "pt", "zh", "zh", "no", "vi"]);
}

#[test]
fn a_talker_may_choose_its_own_paces() {
    let mut cutter = Clauses::new(&[Pace { comma: 1, joining_word: 2, any_space: 2 }]);
    for _ in 0..2 {
        assert_eq!([cutter.push("Red fish swim past blue fish"), cutter.finish()].concat().len(), 3);
    }
}

#[test]
fn names_and_mailboxes_are_not_guessed_from_english_spelling() {
    assert_eq!(sounds("Niamh Nguyen"), sounds("neeve win"));
    assert_eq!(sounds("bkim@example.com"), sounds("B.K.I.M. at example dot com"));
}

#[test]
fn no_text_can_make_it_panic() {
    let (mut random, phonemizer) = (fastrand::Rng::with_seed(1), Phonemizer::new("en-us").unwrap());
    let pieces = [
        "a",
        "I",
        "St",
        "é",
        "İ",
        "ß",
        "中",
        "🙂",
        "0",
        "7",
        "12",
        "999999999999",
        ".",
        ",",
        ":",
        "-",
        "/",
        "$",
        "£",
        "%",
        "°",
        "'",
        "’",
        "s",
        "th",
        "km",
        "Mar",
        "Sat",
        "pm",
        "code",
        "OR",
        "x",
        "T",
        "+",
        "–",
        "—",
        "：",
        "2026",
        "0132",
        "97205",
        "*",
        "`",
        "[",
        "](",
        ")",
        "|",
        "<",
        "#",
        "@",
        "http://",
        " ",
        " ",
        " ",
        "\n",
        "\u{301}",
        "\u{0}",
    ];
    for _ in 0..5000 {
        let text: String = (0..random.usize(1..14)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        for clause in clauses(&text, 3) {
            let Phonemes { symbols, words } = phonemizer.phonemize(&clause).unwrap();
            let fits =
                |word: &WordEnd| clause.text.is_char_boundary(word.text_end) && word.symbols_end <= symbols.len();
            assert!(words.iter().all(fits) && words.is_sorted_by_key(|word| word.symbols_end), "{text:?}");
        }
    }
}
