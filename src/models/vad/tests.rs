use std::f32::consts::TAU;

use fastrand::Rng;

use super::*;
use crate::compute::twins::random;
use crate::media::{MODEL_RATE, read_audio};
use crate::models::files::read_json;
use crate::models::parity::fixture;

fn question() -> Vec<f32> {
    read_audio(&fixture("speech/france.flac"), MODEL_RATE).unwrap()
}

fn scores(samples: &[f32]) -> Vec<f32> {
    let mut vad = Vad::new();
    samples.as_chunks().0.iter().map(|frame| vad.score(frame)).collect()
}

fn over_hiss(samples: &[f32], hiss: f32) -> Vec<f32> {
    random(&mut Rng::with_seed(1), samples.len(), hiss).iter().zip(samples).map(|(a, b)| a + b).collect()
}

/// Eight seconds of notes, of a random pace, register and timbre.
fn tune(seed: u64) -> Vec<f32> {
    let mut random = Rng::with_seed(seed);
    let (length, key, harmonics) = (random.usize(3000..8000), 130.0 + 300.0 * random.f32(), random.u8(1..8));
    let note = |_| {
        let pitch = key * 2_f32.powf(f32::from(random.u8(..15)) / 12.0);
        (0..length).map(move |n| {
            let time = n as f32 / MODEL_RATE as f32;
            let wave: f32 = (1..=harmonics).map(|k| (TAU * pitch * f32::from(k) * time).sin() / f32::from(k)).sum();
            0.15 * wave * (-3.0 * time).exp() * (time / 0.01).min(1.0)
        })
    };
    over_hiss(&Vec::from_iter((0..128_000 / length).flat_map(note)), 0.001)
}

#[test]
fn the_network_gives_what_its_makers_runtime_does() {
    let wanted: Vec<f32> = read_json(&fixture("silero.json")).unwrap();
    let (samples, mut network) = ([vec![0.0; CONTEXT + 4000], question(), vec![0.0; 8000]].concat(), Silero::new());
    let steps = samples.windows(CONTEXT + STEP).step_by(STEP);
    let found = Vec::from_iter(steps.map(|step| network.step(step.try_into().unwrap())));
    let distance = found.iter().zip(&wanted).map(|(found, wanted)| (found - wanted).abs()).fold(0.0, f32::max);
    assert!(found.len() == wanted.len() && distance < 0.01, "off by {distance}");
    assert!(found[0] < 0.1 && found[found.len() / 2] > 0.9);
}

#[test]
fn tones_tunes_and_hiss_hold_no_speech() {
    let tones: [(&[f32], usize); 4] =
        [(&[440.0, 480.0], 32_000), (&[480.0, 620.0], 4000), (&[425.0], 16_000), (&[697.0, 1209.0], 1600)];
    for (pitches, length) in tones {
        let wave = |n: usize| pitches.iter().map(|hertz| 0.15 * (TAU * hertz * n as f32 / 16e3).sin()).sum();
        let tone = Vec::from_iter((0..96_000).map(|n| if n / length % 2 == 1 { wave(n) } else { 0.0 }));
        assert!(!has_speech(&over_hiss(&tone, 0.001)), "{pitches:?}");
    }
    assert_eq!((0..12).find(|&seed| has_speech(&tune(seed))), None);
    for hiss in [0.0, 0.001, 0.03, 0.3] {
        assert!(!has_speech(&over_hiss(&[0.0; 48_000], hiss)), "{hiss}");
    }
}

#[test]
fn speech_is_found_over_a_tune() {
    for seed in 0..4 {
        let mut sound = Vec::from_iter(tune(seed).iter().map(|sample| sample / 4.0));
        sound[32_000..].iter_mut().zip(question()).for_each(|(sample, voice)| *sample += voice);
        let is_word = |frames: &[f32]| frames.iter().all(|score| *score >= 0.5);
        let first = scores(&sound).windows(SHORTEST_WORD / FRAME).position(is_word).unwrap() * FRAME;
        assert!((32_000..38_000).contains(&first), "at {first} with {seed}");
    }
}

#[test]
fn a_faint_hum_does_not_delay_speech() {
    let first = |hum: f32| {
        let mut sound = [vec![0.0; 32_000], question()].concat();
        sound.iter_mut().enumerate().for_each(|(n, sample)| *sample += hum * (TAU * 180.0 * n as f32 / 16e3).sin());
        scores(&sound).iter().position(|score| *score >= 0.5).unwrap()
    };
    assert!(first(0.0025) <= first(0.0) + 2, "{} and {}", first(0.0025), first(0.0));
}

#[test]
fn quiet_speech_over_hiss_ends_on_time() {
    let speech = Vec::from_iter(question().iter().map(|sample| sample * 0.06));
    let scores = scores(&over_hiss(&[&speech[..], &[0.0; 48_000]].concat(), 0.0003));
    let last = scores.iter().rposition(|score| *score >= 0.35).unwrap() * FRAME;
    assert!(last.abs_diff(speech.len()) < 3200, "{last} of {}", speech.len());
}
