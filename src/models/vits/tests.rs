mod replies;

use std::ops::Range;
use std::path::Path;

use super::hifigan::Chunk;
use super::synthesis::Synthesis;
use super::*;
use crate::compute::Cpu;
use crate::media::read_audio;
use crate::models::parity::{cpu, cuda, fixture, recorded};
use crate::models::tts::Manner;

const PLAIN: Manner = Manner { speed: 1.0, noise: 0.0, seed: 0 };

fn load(cpu: &mut Cpu, voice: &str) -> Vits<Cpu> {
    Vits::load(cpu, &Checkpoint::open("rhasspy/piper-voices").unwrap(), voice, Precision::F32).unwrap()
}

fn frames<B: Backend>(b: &mut B, vits: &Vits<B>, symbols: &str, manner: Manner) -> Synthesis {
    vits.synthesise(b, symbols, manner, &mut Scratch::default())
}

fn sound<B: Backend>(
    b: &mut B,
    vits: &Vits<B>,
    clause: &Synthesis,
    wanted: Range<usize>,
    s: &mut Scratch<B>,
) -> Vec<f32> {
    vits.hifigan.decode(b, &[Chunk { frames: &clause.values, wanted }], s).swap_remove(0)
}

/// How far the difference is below the recording.
fn decibels(found: &[f32], recording: &Path, rate: u32) -> f32 {
    let expected = read_audio(recording, rate).unwrap();
    assert_eq!(found.len(), expected.len(), "{}", recording.display());
    let error: f32 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    10.0 * (expected.iter().map(|sample| sample * sample).sum::<f32>() / error).log10()
}

#[test]
fn speech_equals_that_of_onnxruntime_and_chunks_equal_the_whole() {
    let (cpu, scratch) = (&mut cpu(), &mut Scratch::default());
    for (voice, symbols) in recorded("voices").as_object().unwrap() {
        let vits = load(cpu, voice);
        let frames = frames(cpu, &vits, symbols.as_str().unwrap(), PLAIN);
        let whole = sound(cpu, &vits, &frames, 0..frames.frames(), scratch);
        let decibels = decibels(&whole, &fixture(&format!("{voice}.wav")), vits.sample_rate());
        // The text encoder keeps its keys and values in f16. With those exact, only the fixture's own rounding is left.
        assert!(decibels > 40.0, "{voice}: the difference is only {decibels} dB down");

        let cuts = [0, 1, 8, 21, frames.frames() - 1, frames.frames()];
        let chunks: Vec<f32> =
            cuts.windows(2).flat_map(|cut| sound(cpu, &vits, &frames, cut[0]..cut[1], scratch)).collect();
        assert!(chunks == whole, "{voice}");
    }
}

#[test]
fn speed_scales_the_length_and_unknown_symbols_take_no_time() {
    let cpu = &mut cpu();
    let (vits, symbols) = (load(cpu, "en_US-ljspeech-medium"), "ɡˈʊd 🙂mˈɔːɹnɪŋ.");
    let plain = frames(cpu, &vits, symbols, PLAIN);
    assert_eq!(plain.symbol_ends[5], plain.symbol_ends[4]);
    assert!(plain.symbol_ends.is_sorted() && plain.symbol_ends[symbols.chars().count() - 1] <= plain.frames());
    for speed in [0.5, 1.5] {
        let count = frames(cpu, &vits, symbols, Manner { speed, ..PLAIN }).frames();
        assert!((count as f32 * speed - plain.frames() as f32).abs() < 1.0);
    }
}

#[test]
#[ignore = "needs a CUDA driver and the untrained models; tests/run thinkers has both"]
fn every_quality_equals_onnxruntime_on_a_gpu() {
    let (b, folder) = (&mut cuda(), std::env::var("UNTRAINED_MODELS").unwrap());
    for voice in ["x_low.onnx#bo", "low.onnx", "high.onnx#p2"] {
        let vits = Vits::load(b, &Checkpoint::open(&folder).unwrap(), voice, Precision::F32).unwrap();
        let frames = frames(b, &vits, "hˈaɪ.", PLAIN);
        let whole = sound(b, &vits, &frames, 0..frames.frames(), &mut Scratch::default());
        b.synchronize().unwrap();
        let decibels = decibels(&whole, format!("{folder}/{voice}.wav").as_ref(), vits.sample_rate());
        println!("{voice}: the difference is {decibels:.0} dB down");
        assert!(decibels > 40.0);
    }
}

#[test]
fn a_decoder_that_would_never_end_or_has_a_hollow_block_is_refused() {
    let refusal =
        |graph: &Graph| Vits::new(&mut cpu(), untrained::card(), graph, Precision::F32).err().unwrap().to_string();
    assert!(refusal(&untrained::graph(4, [1, 1], 8, &[128, 64])).contains("more than 4096 samples"));
    let mut graph = untrained::graph(4, [1, 1], 8, &[2]);
    for kind in ["convs1", "convs2"] {
        graph.add_layer(&format!("dec.resblocks.0.{kind}.0"), &[]);
        graph.add_tensor(&format!("dec.resblocks.0.{kind}.0.weight"), &[4, 4, 1], vec![0.5; 16]);
    }
    assert!(refusal(&graph).contains("no layers in dec.resblocks.3"));
}
