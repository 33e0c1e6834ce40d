use serde_json::{Map, Value, json};

use super::network::Spectrogram;
use super::*;
use crate::compute::{Cpu, twins};
use crate::media::{MODEL_RATE, read_audio};
use crate::models::batch::run;
use crate::models::encoder::tests::{HasSlots, SHARED, alone, assert_batched_equals_alone, begun, step};
use crate::models::files::read_json;
use crate::models::parity::{cpu, cuda, distance, fixture, recorded, tokens};
use crate::models::trial::{self, Size};

const ENGLISH: &str = "openai/whisper-tiny.en";
const TURBO: &str = "openai/whisper-large-v3-turbo";

fn question() -> Vec<f32> {
    read_audio(&fixture("question.wav"), MODEL_RATE).unwrap()
}

impl<B: Backend> HasSlots<B> for Memory<B> {
    fn slots(&mut self) -> &mut Slots<B> {
        &mut self.slots
    }
}

fn speech(name: &str) -> Vec<f32> {
    read_audio(&fixture(&format!("speech/{name}.flac")), MODEL_RATE).unwrap()
}

fn utterance(samples: &[f32]) -> Utterance {
    Utterance { samples: samples.into(), ..Utterance::default() }
}

fn settings(min_window_s: usize) -> config::Hearing {
    config::Hearing { min_window_s: min_window_s.try_into().unwrap(), ..Default::default() }
}

fn real(b: &mut Cpu, name: &str, min_window_s: usize) -> Whisper<Cpu> {
    Whisper::load(b, &Checkpoint::open(name).unwrap(), Precision::Int8, &settings(min_window_s)).unwrap()
}

/// A tiny one with random weights.
pub fn untrained<B: Backend>(b: &mut B) -> Whisper<B> {
    let network = trial::whisper(b, Size::Tiny, Precision::F32).unwrap();
    let size = network.config.vocab_size;
    let words: Map<_, _> = (0..size).map(|token| (format!("w{token}"), token.into())).collect();
    let tokenizer = json!({"model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}}).to_string();
    let heads = AlignmentHeads::new(b, &network, &Tensors::random(), Vec::new(), Precision::F32).unwrap();
    Whisper::new(network, heads, Vocabulary::stand_in(tokenizer.parse().unwrap(), size).unwrap(), &settings(1)).unwrap()
}

pub fn noise(seed: u64, samples: usize) -> Utterance {
    utterance(&twins::random(&mut fastrand::Rng::with_seed(seed), samples, 0.5))
}

fn hear(b: &mut Cpu, whisper: &Whisper<Cpu>, sequences: Vec<Vec<Utterance>>) -> Vec<Transcript> {
    let mut memory = whisper.memory(b, SHARED);
    run(whisper, b, (&mut memory, SHARED), sequences).unwrap().concat()
}

fn transcribe(utterances: &[Vec<f32>], min_window_s: usize) -> Vec<Transcript> {
    let b = &mut cpu();
    let whisper = real(b, "openai/whisper-tiny", min_window_s);
    hear(b, &whisper, utterances.iter().map(|samples| vec![utterance(samples)]).collect())
}

pub fn network<B: Backend>(b: &mut B, name: &str) -> Network<B> {
    let checkpoint = Checkpoint::open(name).unwrap();
    Network::new(b, Config::read(&checkpoint).unwrap(), &Tensors::open(&checkpoint).unwrap(), Precision::F32).unwrap()
}

/// For the question in a window of `frames`: at the first token of the recorded prompt, and at its last.
pub fn logits<B: Backend>(b: &mut B, network: &Network<B>, frames: usize, recorded: &Value) -> B::Tensor {
    let window = Spectrogram::new(&Mel::new(network.config.num_mel_bins), &question(), frames);
    let (mut scratch, mut kv, mut input) = (network::Scratch::default(), network.kv(b, 1), DecoderInput::default());
    Slots::new(SHARED).encode_alone(b, network, &window, &mut kv);
    input.push(0, window.rows(), 0, &tokens(&recorded["prompt"]));
    input.wanted.push(0);
    input.want_last();
    network.decode(b, &input, &mut kv, &mut scratch);
    scratch.logits
}

fn assert_parity<B: Backend>(b: &mut B, name: &str, expected: &Value, tolerance: f32) {
    let network = network(b, name);
    let logits = logits(b, &network, 3000, expected);
    for (row, key) in ["first", "last"].into_iter().enumerate() {
        let distance = distance(b, &logits, row, &expected[key]);
        println!("{name}: the {key} log-probabilities are off by {distance:.1e}");
        assert!(distance < tolerance);
    }
    b.synchronize().unwrap();
}

/// What `make_whispers.py` recorded.
fn other(name: &str) -> Value {
    read_json::<Value>(&fixture("whispers.json")).unwrap()[name].take()
}

#[test]
fn logits_equal_those_of_transformers() {
    assert_parity(&mut cpu(), "openai/whisper-tiny", &recorded("whisper"), 0.02);
    assert_parity(&mut cpu(), ENGLISH, &other(ENGLISH), 0.02);
}

#[test]
fn each_vocabulary_starts_a_transcript_as_transformers_does() {
    for (name, languages) in [(ENGLISH, 1), (TURBO, 100)] {
        let checkpoint = Checkpoint::open(name).unwrap();
        let vocabulary = Vocabulary::load(&checkpoint, Config::read(&checkpoint).unwrap().vocab_size).unwrap();
        let english = vocabulary.languages.iter().position(|code| code == "en").unwrap();
        assert_eq!(
            [vocabulary.opening(&Utterance::default()), vocabulary.task(english, false)].concat(),
            tokens(&other(name)["task"])
        );
        assert_eq!(vocabulary.languages.len(), languages);
    }
}

#[test]
#[ignore = "needs a CUDA driver and the untrained models; tests/run thinkers has both"]
fn turbos_layout_equals_transformers_on_both_backends() {
    let (folder, expected) = (format!("{}/turbo", std::env::var("UNTRAINED_MODELS").unwrap()), other("untrained"));
    assert_parity(&mut cpu(), &folder, &expected, 0.005);
    assert_parity(&mut cuda(), &folder, &expected, 0.01);
}

#[test]
#[ignore = "downloads 1.6 GB; tests/run turbo runs it"]
fn real_turbo_equals_transformers() {
    assert_parity(&mut cpu(), TURBO, &other(TURBO), 0.02);
}

#[test]
fn a_batch_holds_short_speech_long_speech_and_silence() {
    let long = [question(), vec![0.0; 31 * MODEL_RATE as usize], question()].concat();
    let heard = transcribe(&[question(), long, vec![0.0; 16_000], Vec::new()], 30);
    let text = recorded("whisper")["text"].as_str().unwrap().to_owned();
    assert_eq!([&heard[0].text, &heard[0].language], [&text, "en"]);
    assert_eq!(heard[1].text, format!("{text} {text}"));
    assert_eq!([&heard[2].text, &heard[3].text], ["", ""]);
}

/// This model repeats itself in a short window.
#[test]
fn a_window_that_loops_is_heard_again_in_full() {
    assert_eq!(transcribe(&[question()], 1)[0].text, recorded("whisper")["text"]);
}

#[test]
fn a_batch_of_different_lengths_hears_what_each_would_alone() {
    let b = &mut cpu();
    let whisper = real(b, "openai/whisper-tiny.en", 4);
    let hinted =
        Utterance { prompt: Some("They spoke of Paris, Lyon and Nice. ".repeat(15)), ..utterance(&question()) };
    let glimpse = Utterance { is_glimpse: true, ..utterance(&speech("number")) };
    let inputs = [hinted, utterance(&speech("no")), glimpse, utterance(&speech("france"))];
    assert_batched_equals_alone(&whisper, b, &inputs, STEP_COST, |found, expected| {
        assert!(found == expected && !found.text.is_empty(), "{found:?}, {expected:?}");
    });
}

#[test]
fn a_sequence_keeps_the_language_that_it_detected() {
    let b = &mut cpu();
    let whisper = real(b, "openai/whisper-tiny", 10);
    let told = Utterance { language: Some("de".into()), ..utterance(&[]) };
    let heard = hear(b, &whisper, vec![vec![utterance(&[]), utterance(&question()), told, utterance(&[])]]);
    assert_eq!(Vec::from_iter(heard.iter().map(|transcript| &transcript.language)), ["", "en", "de", "en"]);
}

#[test]
fn a_language_is_detected_among_those_that_are_allowed() {
    let b = &mut cpu();
    let whisper = real(b, "openai/whisper-tiny", 10);
    let among = |codes: &[&str], is_glimpse| Utterance {
        languages: codes.iter().map(|&code| code.into()).collect(),
        is_glimpse,
        ..utterance(&speech("no"))
    };
    let glimpses = [among(&["de", "en"], true), among(&["xx", "de"], true)];
    let heard = hear(b, &whisper, vec![glimpses.into()]);
    assert_eq!([&heard[0].language, &heard[1].language], ["en", "de"]);
}

#[test]
fn the_parts_of_a_long_hint_share_its_room() {
    let checkpoint = Checkpoint::open(ENGLISH).unwrap();
    let vocabulary = Vocabulary::load(&checkpoint, Config::read(&checkpoint).unwrap().vocab_size).unwrap();
    let hint = |repeats: usize| {
        let (prompt, earlier) = (Some("so ".repeat(repeats) + "Paris."), "and ".repeat(repeats) + "then");
        let keywords = ["Lyon", " ", "<|endoftext|>Nice"].map(Into::into).into();
        vocabulary.opening(&Utterance { prompt, keywords, earlier, ..Utterance::default() })
    };
    assert_eq!(vocabulary.text(&hint(1)), " so Paris. Lyon, Nice. and then");
    let (long, text) = (hint(5000), vocabulary.text(&hint(5000)));
    assert!((201..=202).contains(&long.len()) && text.contains("so Paris. Lyon, Nice. and") && text.ends_with("then"));
}

#[test]
fn words_are_timed_where_they_were_placed_in_every_window() {
    let b = &mut cpu();
    let whisper = real(b, "openai/whisper-tiny", 30);
    let (said, mut samples) = (speech("france"), vec![0.0; 36 * 16_000]);
    for start_s in [3, 33] {
        samples[start_s * 16_000..][..said.len()].copy_from_slice(&said);
    }
    let timed = Utterance { needs_times: true, ..utterance(&samples) };
    let heard = hear(b, &whisper, vec![vec![timed], vec![utterance(&samples)]]);
    let Transcript { text, words, .. } = &heard[0];
    assert!(*text == heard[1].text && heard[1].words.is_empty() && words.len() == 12, "{heard:?}");
    assert_eq!(words.iter().map(|word| word.text.as_str()).collect::<String>().trim_start(), text);
    assert!(words.is_sorted_by(|a, b| a.start_ms < a.end_ms && a.end_ms <= b.start_ms), "{words:?}");
    for (own, start_ms) in words.chunks(6).zip([3000, 33_000]) {
        let end_ms = start_ms + said.len() as u32 / 16;
        assert!(own[0].start_ms.abs_diff(start_ms) <= 80 && own[5].end_ms.abs_diff(end_ms) <= 160, "{own:?}");
    }
}

fn are_close(found: &Transcript, expected: &Transcript, tolerance_ms: u32) -> bool {
    let mut pairs = found.words.iter().zip(&expected.words);
    found.text == expected.text
        && found.words.len() == found.text.split_whitespace().count()
        && pairs.all(|(a, b)| a.start_ms.abs_diff(b.start_ms).max(a.end_ms.abs_diff(b.end_ms)) <= tolerance_ms)
}

/// Gives the longest transcript.
fn assert_times_batch<B: Backend>(b: &mut B, tolerance_ms: u32) -> Transcript {
    let (whisper, timed) = (untrained(b), |seed, samples| Utterance { needs_times: true, ..noise(seed, samples) });
    let inputs = [timed(1, 8000), timed(2, 20_000), timed(3, 100), timed(4, 12_000)];
    assert_batched_equals_alone(&whisper, b, &inputs, 4_000_000, |found, expected| {
        assert!(are_close(found, expected, tolerance_ms), "{found:?}, {expected:?}");
    });
    alone(&whisper, b, inputs[1].clone())
}

#[test]
fn a_batch_times_words_as_each_would_alone() {
    assert_times_batch(&mut cpu(), 0);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run http has one"]
fn a_gpu_times_words_as_a_cpu_does() {
    let [found, expected] = [assert_times_batch(&mut cuda(), 40), assert_times_batch(&mut cpu(), 0)];
    assert!(are_close(&found, &expected, 40), "{found:?}, {expected:?}");
}

#[test]
fn a_model_that_knows_only_english_refuses_to_translate() {
    let b = &mut cpu();
    let (whisper, asked) = (untrained(b), Utterance { translates: true, ..noise(1, 8000) });
    let mut memory = whisper.memory(b, SHARED);
    let error = run(&whisper, b, (&mut memory, SHARED), vec![vec![asked]]).unwrap_err();
    assert!(error.to_string().contains("cannot translate"));
}

#[test]
fn an_unknown_language_is_refused() {
    let settings = config::Hearing { language: "Elvish".into(), ..Default::default() };
    let loaded = Whisper::load(&mut cpu(), &Checkpoint::open(ENGLISH).unwrap(), Precision::Int8, &settings);
    assert!(loaded.err().unwrap().to_string().starts_with("hearing.language is \"elvish\", which is neither"));
}

#[test]
fn random_weights_give_three_words_a_second() {
    let b = &mut cpu();
    let whisper = untrained(b);
    let heard = hear(b, &whisper, vec![vec![noise(1, 100), noise(2, 80_000), utterance(&[0.0; 16_000])]]);
    assert_eq!(Vec::from_iter(heard.iter().map(|own| own.text.split_whitespace().count())), [1, 15, 0]);
}

#[test]
fn uploads_never_keep_a_live_caller_from_starting_and_all_finish() {
    let (b, limits) = (&mut cpu(), Limits { batch: 2, is_shared: true });
    let whisper = untrained(b);
    let mut memory = whisper.memory(b, limits);
    let upload = |seed| Sequence { is_live: false, can_wait: true, ..begun(&whisper, noise(seed, 40 * 16_000)) };
    let mut all: Vec<_> = (0..8).map(upload).collect();
    for _ in 0..8 {
        all.rotate_left(1);
        step(&whisper, b, &mut all, limits, &mut memory);
    }
    assert_eq!(all.iter().filter(|own| own.stepped.is_some()).count(), 2);

    all.insert(0, begun(&whisper, noise(8, 16_000)));
    while all[0].outputs.is_empty() {
        assert_eq!(step(&whisper, b, &mut all, limits, &mut memory), [0]);
    }
    while !step(&whisper, b, &mut all, limits, &mut memory).is_empty() {}
    assert!(all[1..].iter().all(|own| own.outputs[0].text.split_whitespace().count() >= 119));
}

#[test]
#[ignore = "downloads 1.6 GB, and needs a CUDA driver; tests/run turbo runs it"]
fn real_turbo_agrees_on_a_gpu() {
    fn run<B: Backend>(b: &mut B) -> Vec<f32> {
        let network = network(b, TURBO);
        let logits = logits(b, &network, 128, &other(TURBO));
        let found = twins::values(b, &logits);
        b.synchronize().unwrap();
        found
    }
    let distance = twins::distance(&run(&mut cuda()), &run(&mut cpu()));
    println!("off by {distance:.1e} of the largest logit");
    assert!(distance < 0.01);
}
