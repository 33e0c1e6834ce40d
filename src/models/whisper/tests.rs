use std::sync::Arc;

use super::network::Step;
use super::*;
use crate::compute::{Cpu, PageTable, Pages};
use crate::media::{MODEL_RATE, read_audio};
use crate::models::parity::{cpu, distance, fixture, recorded, tokens};

fn load(cpu: &mut Cpu, precision: Precision) -> Whisper<Cpu> {
    Whisper::load(cpu, &Checkpoint::open("openai/whisper-tiny").unwrap(), precision).unwrap()
}

fn question() -> Vec<f32> {
    read_audio(&fixture("question.wav"), MODEL_RATE).unwrap()
}

fn transcribe(utterances: &[Vec<f32>], min_window_s: usize) -> Vec<Transcript> {
    let mut cpu = cpu();
    let whisper = Arc::new(load(&mut cpu, Precision::Int8));
    let mut transcriber = Transcriber::new(&mut cpu, whisper, min_window_s, utterances.len());
    let mut all: Vec<_> = utterances.iter().map(|samples| transcriber.begin(samples[..].into(), None, None)).collect();
    for turn in 0.. {
        let mut batch: Vec<_> = all.iter_mut().filter(|one| transcriber.transcript(one).is_none()).collect();
        let Some(first) = usize::checked_rem(turn, batch.len()) else { break };
        batch.rotate_left(first);
        transcriber.step(&mut cpu, &mut batch);
    }
    all.iter().filter_map(|one| transcriber.transcript(one)).collect()
}

#[test]
fn logits_equal_those_of_transformers() {
    let (mut cpu, expected) = (cpu(), recorded("whisper"));
    let Whisper { network, mel, .. } = load(&mut cpu, Precision::F32);
    let (mut scratch, mut kv) = (network.scratch(&mut cpu), cpu.kv(network.kv_shape(), 64));
    let mut encoding = network.begin_encoding(&mut cpu, &mel.compute(&question(), 3000), &mut scratch);
    while network.encode_layer(&mut cpu, &mut encoding, &mut scratch) {}

    let (mut pages, [mut audio, mut text]) = (Pages::new(64), <[PageTable; 2]>::default());
    let tokens = tokens(&expected["prompt"]);
    let rows = tokens.len();
    pages.extend(&mut audio, encoding.positions(), |_, _| {}).unwrap();
    pages.extend(&mut text, rows, |_, _| {}).unwrap();
    network.store(&mut cpu, &encoding, &audio, &mut kv, &mut scratch);
    let positions = (0..rows as u32).collect();
    let mut step = Step { tokens, positions, wanted: vec![0, rows as u32 - 1], ..Step::default() };
    step.text.push(rows, &text);
    step.audio.push(rows, &audio);
    network.decode(&mut cpu, &step, &mut kv, &mut scratch);
    for (row, key) in ["first", "last"].into_iter().enumerate() {
        let distance = distance(&mut cpu, &scratch.logits, row, &expected[key]);
        assert!(distance < 0.02, "{key}: {distance}");
    }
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
