//! The talker and code2wav as a worker drives them, on the tiny checkpoint.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::code2wav::{Code2wav, Codes};
use super::talker::{self, CacheSize, Talker};
use super::trial::{self, audio};
use super::*;
use crate::compute::twins::distance;
use crate::compute::{Backend, Cpu, Instrument, Precision};
use crate::models::batch::{self, Batch, Limits, Model, Sequence, Status};
use crate::models::error::ModelError;
use crate::models::files::Tensors;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::parity::{assert_batches, cpu, cuda, fixture};
use crate::models::roles::{Clause, Delivery, Prompt, Speech, Text};
use crate::models::tokenizer::read_tokenizer;

pub const ALONE: Limits = Limits { batch: 1, is_shared: false };
const MANY: Limits = Limits { batch: 64, is_shared: false };

fn checkpoint() -> (Checkpoint, Value, Tensors) {
    let checkpoint = Checkpoint::open(fixture("qwen3-omni/checkpoint").to_str().unwrap()).unwrap();
    let (json, tensors) =
        (read_json::<Value>(&checkpoint.file("config.json").unwrap()).unwrap(), Tensors::open(&checkpoint).unwrap());
    (checkpoint, json, tensors)
}

/// With the reference's defaults, but without chance. It reads numbers as tokens, and sends each frame by itself.
pub fn load_talker<B: Backend>(b: &mut B, is_random: bool) -> Talker<B> {
    let (checkpoint, json, tensors) = checkpoint();
    let newline = read_tokenizer(&checkpoint).unwrap().encode("\n", false).unwrap().get_ids()[0];
    let tokenise = move |text: &str| match text {
        "\n" => Ok(vec![newline]),
        _ => Ok(text.split_whitespace().map(|number| number.parse().unwrap()).collect()),
    };
    let settings = talker::Settings {
        sampling: [1.0, 0.8].map(|top_p| Sampling { temperature: 0.0, top_k: 50, top_p }),
        repetition_penalty: 1.05,
        prefill_chunk: 20,
        is_random,
        ..trial::talker_settings("Ethan")
    };
    Talker::new(b, &json, &tensors, Precision::F32, settings, Arc::new(tokenise)).unwrap()
}

fn load_code2wav<B: Backend>(b: &mut B) -> Code2wav<B> {
    let (_, json, tensors) = checkpoint();
    Code2wav::new(b, &json, &tensors, Precision::F32).unwrap()
}

pub fn script(asked: Arc<Prompt>, tokens: &[u32]) -> Vec<Text> {
    let pieces = tokens.iter().map(|token| Text::Piece(format!(" {token}")));
    [Text::Start(Delivery { voice: 0, speed: 1.0 }, asked)].into_iter().chain(pieces).chain([Text::End]).collect()
}

pub fn frames_of(chunks: &[Codes]) -> Vec<Vec<u32>> {
    chunks.iter().flat_map(|chunk| chunk.frames.clone()).collect()
}

fn chunks(frames: &[Vec<u32>], at_once: usize) -> Vec<Codes> {
    frames.chunks(at_once).map(|some| Codes { frames: some.into(), ..Codes::default() }).collect()
}

fn run<B: Backend, M: Model<B>>(b: &mut B, model: &M, inputs: Vec<Vec<M::Input>>) -> Vec<Vec<M::Output>> {
    let mut memory = model.memory(b, MANY);
    batch::run(model, b, (&mut memory, MANY), inputs).unwrap()
}

pub fn sound<B: Backend>(b: &mut B, code2wav: &Code2wav<B>, frames: &[Vec<u32>], at_once: usize) -> Vec<f32> {
    audio(&run(b, code2wav, vec![chunks(frames, at_once)])[0])
}

fn random_frames(seed: usize, count: usize) -> Vec<Vec<u32>> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..count).map(|_| (0..4).map(|_| random.u32(..32)).collect()).collect()
}

/// A reply that is ready for its first step.
fn begin(talker: &Talker<Cpu>, text: Vec<Text>) -> Sequence<talker::State, Codes> {
    let mut sequence = Sequence::default();
    text.into_iter().for_each(|input| talker.push(&mut sequence, input));
    talker.prepare(&mut sequence);
    sequence
}

#[test]
fn sound_in_pieces_equals_sound_made_whole() {
    let (b, frames) = (&mut cpu(), random_frames(1, 80));
    let code2wav = load_code2wav(b);
    let whole = sound(b, &code2wav, &frames, frames.len());
    assert_eq!(whole.len(), 80 * code2wav.hop() - 555);
    assert!([1, 4, 13].into_iter().all(|at_once| sound(b, &code2wav, &frames, at_once) == whole));
}

fn assert_sound_batches<B: Instrument>(b: &mut B, frames: usize) {
    let code2wav = load_code2wav(b);
    let inputs = |index: usize| chunks(&random_frames(index, frames + index % 3), 2 + index % 2 * 8);
    assert_batches(b, &code2wav, inputs, audio, 2e-2);
}

#[test]
fn replies_that_share_steps_sound_as_they_would_alone() {
    assert_sound_batches(&mut cpu(), 9);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run qwen3-omni has one"]
fn replies_that_share_steps_on_a_gpu_sound_as_they_would_alone() {
    assert_sound_batches(&mut cuda(), 2);
}

/// The later ones make the slots and the cache grow while the first are under way, and then all are used again.
fn assert_memory_grows<B: Backend>(b: &mut B, tolerance: f32) {
    let code2wav = Code2wav::new(b, &trial::config(), &Tensors::random(), Precision::F32).unwrap();
    let reply = |index: usize| {
        let frames = random_frames(index % 2, 6).into_iter().map(|codes| vec![codes[0] % 8, codes[1] % 8]);
        chunks(&Vec::from_iter(frames), 3)
    };
    let alone = [0, 1].map(|index| audio(&run(b, &code2wav, vec![reply(index)])[0]));
    let limits = Limits { batch: 5, ..MANY };
    let mut memory = code2wav.memory(b, limits);
    for shift in [0, 1] {
        let mut all = Vec::from_iter((0..40).map(|_| Sequence::default()));
        for chunk in 0..2 {
            for (index, sequence) in all.iter_mut().enumerate() {
                code2wav.push(sequence, reply(index + shift).swap_remove(chunk));
            }
            for some in all.chunks_mut(limits.batch) {
                code2wav.step(b, Batch { ready: some.iter_mut().collect(), limits }, &mut memory);
            }
        }
        for (index, sequence) in all.into_iter().enumerate() {
            assert!(distance(&audio(&sequence.outputs), &alone[(index + shift) % 2]) <= tolerance, "reply {index}");
            code2wav.close(sequence.state, &mut memory);
        }
    }
    b.synchronize().unwrap();
}

#[test]
fn code2wav_makes_room_for_more_replies_and_disturbs_none() {
    assert_memory_grows(&mut cpu(), 0.0);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run qwen3-omni has one"]
fn code2wav_on_a_gpu_makes_room_for_more_replies_and_disturbs_none() {
    assert_memory_grows(&mut cuda(), 2e-2);
}

#[test]
fn a_reply_comes_in_chunks_whose_words_go_before_their_sound() {
    let b = &mut cpu();
    let (mut talker, code2wav) = (load_talker(b, true), load_code2wav(b));
    talker.settings.chunk_ms = [100, 400];
    let text = script(Arc::default(), &[11, 12, 13]);
    let codes = run(b, &talker, vec![[text.clone(), text].concat()]).remove(0);
    // With random weights: four frames for each token, and one more.
    assert_eq!(Vec::from_iter(codes.iter().map(|chunk| chunk.frames.len())), [2, 5, 5, 1].repeat(2));
    let speech = run(b, &code2wav, vec![codes]).remove(0);
    let (first, second) = speech.split_at(speech.len() / 2);
    assert!(first == second, "a sequence's second reply starts afresh");
    let short = |part: &Speech| match part {
        Speech::Clause(clause) => format!("{:?} {}", clause.text, clause.samples),
        Speech::Audio(samples) => samples.len().to_string(),
    };
    let expected = ["\" 11\" 3285", "3285", "\" 12 13\" 9600", "9600", "9600", "1920"];
    assert_eq!(Vec::from_iter(first.iter().map(short)), expected);
}

#[test]
fn a_reply_with_nothing_to_say_has_no_frames() {
    let b = &mut cpu();
    let (talker, code2wav, mut text) = (load_talker(b, true), load_code2wav(b), script(Arc::default(), &[]));
    text.insert(1, Text::Piece(" ".into()));
    let codes = run(b, &talker, vec![text]);
    assert_eq!(run(b, &code2wav, codes), [[Speech::Clause(Clause { text: " ".into(), ..Clause::default() })]]);
}

#[test]
fn pieces_are_tokenised_only_when_the_tokens_have_run_out() {
    let b = &mut cpu();
    let (talker, mut text) = (load_talker(b, true), script(Arc::default(), &[11, 12, 13, 14]));
    let later = text.drain(3..).take(2).collect::<Vec<_>>();
    let (mut sequence, mut memory, mut seen) = (begin(&talker, text), talker.memory(b, ALONE), Vec::new());
    later.into_iter().for_each(|piece| talker.push(&mut sequence, piece));
    for _ in 0..6 {
        seen.push((talker.status(&sequence.state), talker.backlog(&sequence.state)));
        match talker.status(&sequence.state) {
            Status::Ready => talker.step(b, Batch { ready: vec![&mut sequence], limits: ALONE }, &mut memory),
            Status::NeedsCpu => talker.prepare(&mut sequence),
            Status::Idle => {}
        }
    }
    use Status::*;
    let expected = [(Ready, 320), (Ready, 240), (NeedsCpu, 160), (Ready, 160), (Ready, 80), (Idle, 0)];
    assert_eq!(seen, expected.map(|(status, ms)| (status, Duration::from_millis(ms))));
}

#[test]
fn a_talker_that_does_not_end_is_stopped() {
    let b = &mut cpu();
    // Loaded for random weights it cannot choose to end, and then it is held to the limit for real ones.
    let mut talker = load_talker(b, true);
    talker.settings.is_random = false;
    let codes = run(b, &talker, vec![script(Arc::default(), &[11, 12])]).remove(0);
    assert!(frames_of(&codes).len() == 50 + 2 * 12 && codes[codes.len() - 1].is_last);
}

#[test]
fn speech_that_ends_before_its_text_says_so() {
    let b = &mut cpu();
    // Only the first may choose to end.
    let cut_short = [false, true].map(|is_random| {
        let talker = load_talker(b, is_random);
        let codes = run(b, &talker, vec![script(Arc::default(), &Vec::from_iter((11..31).cycle().take(40)))]).remove(0);
        codes.last().is_some_and(|last| last.is_last && last.is_cut_short)
    });
    assert_eq!(cut_short, [true, false]);
}

#[test]
fn a_prompt_may_not_take_the_pages_that_replies_need_to_go_on() {
    let b = &mut cpu();
    let mut talker = load_talker(b, true);
    talker.settings.cache = CacheSize { tokens: 128, reserve: 100 };
    let [mut first, mut second, mut third] = [0; 3].map(|_| begin(&talker, script(Arc::default(), &[11, 12])));
    let mut memory = talker.memory(b, MANY);
    talker.step(b, Batch { ready: vec![&mut first], limits: MANY }, &mut memory);
    talker.step(b, Batch { ready: vec![&mut first, &mut second], limits: MANY }, &mut memory);
    assert_eq!((frames_of(&first.outputs).len(), &first.failure), (2, &None));
    assert_eq!(second.failure, Some(ModelError::CacheFull("talker")));

    talker.close(first.state, &mut memory);
    talker.step(b, Batch { ready: vec![&mut third], limits: MANY }, &mut memory);
    assert_eq!(third.outputs, first.outputs[..1]);
}
