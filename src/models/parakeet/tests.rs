use std::sync::LazyLock;

use super::routes::{Route, Routes};
use super::*;
use crate::compute::{Cpu, Instrument, twins};
use crate::media::{MODEL_RATE, read_audio};
use crate::models::batch::run;
use crate::models::parity::{assert_batches, cpu, cuda, fixture, floats};
use crate::models::roles::TimedWord;
use crate::models::trial::Size;
use crate::models::whisper::tests::noise;

const SHARED: Limits = Limits { batch: 4, is_shared: true };

fn load<B: Backend>(b: &mut B, precision: Precision) -> Parakeet<B> {
    let mut checkpoint = Checkpoint::open("nvidia/parakeet-tdt-0.6b-v3").unwrap();
    checkpoint.weight_cache = dirs::cache_dir().map(|cache| cache.join("antiphon/packed"));
    Parakeet::load(b, &checkpoint, precision).unwrap()
}

fn speech(name: &str) -> Utterance {
    Utterance { samples: read_audio(&fixture(name), MODEL_RATE).unwrap().into(), ..Utterance::default() }
}

fn hear(utterances: Vec<Utterance>) -> Vec<Transcript> {
    static MODEL: LazyLock<Parakeet<Cpu>> = LazyLock::new(|| load(&mut cpu(), Precision::Int8));
    let b = &mut cpu();
    let mut memory = MODEL.memory(b, SHARED);
    run(&*MODEL, b, (&mut memory, SHARED), vec![utterances]).unwrap().concat()
}

/// Against what `make_parakeet.py` recorded.
fn assert_parity<B: Backend>(b: &mut B, limits: Limits, tolerance: f32) {
    let (model, recorded) = (load(b, Precision::F32), |name| floats("parakeet.safetensors", name));
    let (window, mut memory) = (model.frontend.compute(&speech("question.wav").samples), model.memory(b, limits));
    let some_bins = Vec::from_iter(window.values.iter().step_by(7).copied());
    assert!(twins::distance(&some_bins, &recorded("features")) < 1e-3);

    let (mut pass, scratch) = (Pass::default(), &mut memory.transducer);
    let frames = loop {
        if let Some(encoded) = model.encoder.advance(b, &mut pass, &[&window], limits.is_shared, &mut memory.encoder) {
            break model.transducer.frames(b, encoded, scratch);
        }
    };
    let distance = twins::distance(&Vec::from_iter(frames.iter().step_by(7).copied()), &recorded("frames"));
    println!("the encoder's output is off by {distance:.1e}");
    assert!(distance < tolerance);

    let transcription = Transcription::new(&model.vocabulary, &model.languages, Utterance::default());
    let rules = transcription.rules(&model.vocabulary);
    let mut search = Search::new(rules, frames, model.transducer.width());
    let emissions = loop {
        let rows = Vec::from_iter(search.rows(model.vocabulary.blank, &transcription.mask));
        let mut results = model.transducer.step(b, &rows, scratch).into_iter().enumerate();
        if let Some(emissions) = search.accept(rules, &scratch.samples, &mut results) {
            break emissions;
        }
    };
    let found = emissions.iter().flat_map(|own| [own.token as f32, own.frame as f32, own.duration as f32]);
    assert_eq!(Vec::from_iter(found), recorded("emissions"));
    let gaps = emissions.iter().zip(recorded("log_probs")).map(|(own, expected)| (own.log_prob - expected).abs());
    assert!(gaps.fold(0.0, f32::max) < 10.0 * tolerance);
    b.synchronize().unwrap();
}

#[test]
fn features_frames_tokens_and_durations_equal_those_of_transformers() {
    assert_parity(&mut cpu(), SHARED, 1e-3);
}

#[test]
#[ignore = "needs a CUDA driver, and is slow on the stand-in; tests/run cuda -m slow has one"]
fn real_weights_agree_on_a_gpu() {
    assert_parity(&mut cuda(), Limits { batch: 1, is_shared: false }, 1e-2);
}

fn batches<B: Instrument>(b: &mut B) {
    let model = trial::untrained(b, Size::Tiny, Precision::F32).unwrap();
    // The last is long enough to be subsampled in two runs. A glimpse gets no second look, whatever its length.
    let inputs = |index: usize| vec![Utterance { is_glimpse: true, ..noise(index as u64, 3000 + 4400 * index) }];
    let numbers = |heard: &[Transcript]| {
        let each = heard[0].words.iter().flat_map(|word| [word.tokens[0], word.start_ms / 80]);
        each.map(|number| number as f32).collect()
    };
    assert_batches(b, &model, inputs, numbers, 0.0);
}

#[test]
fn a_batch_gives_what_its_members_give_alone() {
    batches(&mut cpu());
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_batch_on_a_gpu_takes_the_launches_of_one() {
    batches(&mut cuda());
}

#[test]
fn sound_of_any_length_is_heard_and_silence_has_no_words() {
    let france = speech("speech/france.flac").samples;
    let late = [&vec![0.0; 31 * MODEL_RATE as usize][..], &france].concat();
    let sounds = [vec![], vec![0.5], vec![0.0; 9000], noise(1, 16_000).samples.to_vec(), late];
    let heard = hear(sounds.map(|samples| Utterance { samples: samples.into(), ..Utterance::default() }).into());
    assert_eq!(Vec::from_iter(heard.iter().map(|own| &own.text)), ["", "", "", "", "What is the capital of France?"]);
    let words = &heard[4].words;
    assert!((30_800..31_300).contains(&words[0].start_ms) && words[5].end_ms as usize <= 31_000 + france.len() / 16);
    assert!(words.is_sorted_by(|a, b| a.start_ms < a.end_ms && a.end_ms <= b.start_ms), "{words:?}");
}

#[test]
fn a_keyword_changes_the_spelling_of_what_sounds_like_it_and_nothing_else() {
    let keywords = |list: &[&str]| Utterance {
        keywords: list.iter().map(|own| (*own).into()).collect(),
        ..speech("speech/name.flac")
    };
    let heard = hear(vec![keywords(&[]), keywords(&["Peeter"]), keywords(&["Petersburg", "Namibia", "", " ", "😀"])]);
    let names = heard.iter().map(|own| own.text.strip_prefix("Hello, my name is ").unwrap_or(&own.text));
    assert_eq!(Vec::from_iter(names), ["Peter.", "Peeter.", "Peter."]);
}

#[test]
fn a_named_language_bars_other_scripts() {
    let heard = hear(vec![Utterance { language: Some("ru".into()), ..speech("speech/no.flac") }]).remove(0);
    assert!(heard.language == "ru" && !heard.text.contains(|letter: char| letter.is_ascii_alphabetic()), "{heard:?}");
}

#[test]
fn the_likely_language_stands_unless_the_text_is_well_against_it() {
    let all = languages::codes(true);
    for (text, likely, expected) in [
        ("Hello, my name is Peter.", "en", "en"),
        ("Tell me when you see a cat.", "en", "en"),
        ("", "de", "de"),
        ("Wie spät ist es jetzt in Berlin?", "en", "de"),
        ("¿Cuál es la capital de Francia?", "de", "es"),
        ("What is the capital of France?", "zh", "en"),
    ] {
        assert_eq!(languages::detect(text, &all, likely).unwrap(), expected, "{text}");
    }
}

#[test]
fn whisper_is_asked_only_where_parakeet_cannot_serve() {
    let codes = |list: &str| Vec::from_iter(list.split_whitespace().map(String::from));
    let routes = Routes { parakeet: languages::codes(true), whisper: codes("en de es ru uk zh ja") };
    let asked = |language: &str, allowed: &str, likely: &str| Utterance {
        language: codes(language).pop(),
        languages: codes(allowed),
        likely_language: codes(likely).pop(),
        ..noise(0, 32_000)
    };
    let heard = |text: &str, language: &str, log_prob: f32| Transcript {
        words: text
            .split_whitespace()
            .map(|word| TimedWord { text: word.into(), log_prob, ..TimedWord::default() })
            .collect(),
        text: text.into(),
        language: language.into(),
        ..Transcript::default()
    };
    let describe = |route: Route| match route {
        Route::Parakeet => "parakeet".into(),
        Route::Identify(sample, _) => format!("which of {}", sample.languages.join(" ")),
        Route::Whisper(utterance) => format!("whisper {}", utterance.language.unwrap_or_default()),
        Route::Done(transcript) => format!("done {}", transcript.language),
    };
    for (utterance, expected) in [
        (asked("", "", ""), "parakeet"),
        (asked("de", "", "zh"), "parakeet"),
        (asked("", "en zh", ""), "parakeet"),
        (asked("", "en de", "zh"), "parakeet"),
        (asked("zh", "", ""), "whisper zh"),
        (asked("", "zh ja", ""), "whisper "),
        (asked("", "", "ja"), "whisper "),
        (Utterance { translates: true, ..asked("de", "", "") }, "whisper de"),
    ] {
        assert_eq!(describe(routes.first(&utterance)), expected);
    }
    let english = "I would like to know whether the shop will be open on the morning of the holiday.";
    for (utterance, transcript, expected) in [
        (asked("", "", ""), heard(english, "en", -0.1), "done en"),
        (asked("", "", ""), heard("Wie viele Tage hat eine Woche?", "en", 0.0), "which of en de es"),
        (asked("", "", ""), heard("No.", "en", -0.6), "done en"),
        (asked("", "", "de"), heard("Wie spät ist es?", "de", -0.1), "done de"),
        (asked("", "", ""), heard("Как дела?", "bg", -0.1), "which of ru uk"),
        (asked("", "", ""), heard("Hum night toi no it can now.", "en", -1.0), "which of en de es ru uk zh ja"),
        (asked("", "", ""), heard("Kyo no to kyo no tenki wadodiska", "en", -0.2), "which of en de es ru uk zh ja"),
        (asked("", "", ""), heard(english, "en", -0.2), "done en"),
        (asked("", "en ja", ""), heard("", "en", 0.0), "whisper "),
        (asked("mt", "", ""), heard("", "mt", 0.0), "done mt"),
        (asked("mt", "", ""), heard(english, "mt", -0.1), "done mt"),
        (asked("en", "", ""), heard("Hum night toi", "en", -1.0), "done en"),
        (asked("de", "", ""), heard(english, "de", -0.1), "whisper de"),
        (asked("", "de es", ""), heard(english, "de", -0.1), "whisper "),
        (asked("ru", "", ""), heard("", "ru", 0.0), "whisper ru"),
        (asked("", "de", ""), heard("Nine.", "de", -0.6), "whisper de"),
    ] {
        assert_eq!(describe(routes.after_parakeet(&utterance, transcript)), expected);
    }
    for (text, language, expected) in [("你好", "zh", "whisper zh"), ("", "zh", "done bg"), ("Как", "ru", "done ru")]
    {
        let (own, sample) = (heard("Как дела?", "bg", -0.1), heard(text, language, 0.0));
        assert_eq!(describe(routes.after_identifying(&asked("", "", ""), own, sample)), expected);
    }
}
