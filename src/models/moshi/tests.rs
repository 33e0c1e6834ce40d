//! Tiny models against Kyutai's package, as `tests/fixtures/make_moshi.py` recorded it. Their windows all wrap.

use serde_json::{Value, json};

use super::config::Config;
use super::depformer::Depformer;
use super::dialogue::State;
use super::entry::{moshi, stt};
use super::network::{Network, Row};
use super::pieces::Pieces;
use crate::compute::{Backend, Precision, SamplingParams};
use crate::models::architecture::Source;
use crate::models::batch::{self, Limits, Model, Sequence};
use crate::models::duplex_checks::*;
use crate::models::files::{Tensors, read_json};
use crate::models::footprint::Footprint;
use crate::models::hub::Checkpoint;
use crate::models::mimi::FRAME;
use crate::models::parity::{cpu, cuda, fixture, floats};
use crate::models::roles::{Duplex, DuplexUnit, Opening, Utterance};

const LISTS: &str = "moshi/reference.json";
const TENSORS: &str = "moshi/reference.safetensors";
const ONE: Limits = Limits { batch: 1, is_shared: false };

fn tiny<T>(name: &str, config: &crate::config::Config, load: impl FnOnce(Source) -> anyhow::Result<T>) -> T {
    let checkpoint = Checkpoint::open(fixture("moshi").to_str().unwrap()).unwrap();
    let json: Value = read_json(&fixture(&format!("moshi/{name}.json"))).unwrap();
    load(Source { checkpoint: &checkpoint, json: &json, config }).unwrap()
}

fn dialogue_agrees<B: Backend>(b: &mut B, name: &str, tolerance: f32) {
    let (model, mut own) = (tiny(name, &settings(), |source| moshi(b, source)), Sequence::<State, _>::default());
    let (mut memory, mut drawn, mut log_probs) = (model.memory(b, ONE), Vec::new(), Vec::new());
    for samples in speech(4000, 50 * FRAME).chunks(FRAME) {
        model.push(
            &mut own,
            DuplexUnit {
                opening: Some(Opening { instructions: list(LISTS, "persona"), ..Opening::default() }),
                ..model.trial_unit()
            },
        );
        model.prepare(&mut own);
        // The reference hears these very samples, with no resampling.
        own.state.samples = Some(samples.into());
        step(b, &model, &mut own, &mut memory);
        drawn.push(Vec::from_iter(memory.network.samples.iter().map(|sampled| sampled.token)));
        log_probs.push(memory.network.samples[3].log_prob);
    }
    let expected = list::<Vec<Vec<u32>>>(LISTS, "heard").into_iter().zip(list::<Vec<Vec<u32>>>(LISTS, name));
    let expected = Vec::from_iter(expected.map(|(heard, said)| [&heard[..3], &said].concat()));
    // The first frame's codes that lag are never used.
    assert_eq!((&drawn[0][..5], &drawn[1..]), (&expected[0][..5], &expected[1..]));
    assert_near("the text", &log_probs, &floats(TENSORS, &format!("{name}.log_probs")), tolerance);
    let sound = Vec::from_iter(own.outputs[1..].iter().flat_map(|frame| &frame.sound).step_by(23).copied());
    assert_near("the sound", &sound, &floats(TENSORS, &format!("{name}.sound")), tolerance);
}

fn stt_agrees<B: Backend>(b: &mut B, tolerance: f32) {
    let network = tiny("stt", &settings(), |source| {
        let files =
            ["stt", "mimi"].map(|name| Tensors::of_file(source.checkpoint, &format!("{name}.safetensors")).unwrap());
        Network::new(b, &Config::load(source.checkpoint, source.json)?, files.each_ref(), Precision::TrueF32)
    });
    let mut memory = network.memory(b, 1, 0);
    let (mut seat, mut tokens) =
        (memory.take_seat().unwrap(), Vec::from_iter(network.start_tokens().into_iter().map(Some)));
    let (mut texts, mut log_probs) = (Vec::new(), Vec::new());
    for samples in speech(4000, 50 * FRAME).chunks(FRAME) {
        b.write_sampler([SamplingParams::default(); 5].into_iter(), 5, &mut memory.sampler);
        network.step(b, &mut [Row { seat: &mut seat, samples, tokens }], &mut memory);
        b.read_samples(&memory.sampler, &mut memory.samples);
        tokens = vec![Some(memory.samples[4].token), None, None, None, None];
        texts.push([memory.samples[4].token]);
        log_probs.push(memory.samples[4].log_prob);
    }
    assert_eq!(texts, list::<Vec<[u32; 1]>>(LISTS, "stt"));
    assert_near("the text", &log_probs, &floats(TENSORS, "stt.log_probs"), tolerance);
}

#[test]
fn all_three_agree_with_the_reference_over_fifty_frames() {
    dialogue_agrees(&mut cpu(), "moshi", 1e-3);
    dialogue_agrees(&mut cpu(), "personaplex", 1e-3);
    stt_agrees(&mut cpu(), 1e-3);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run native-duplex has one"]
fn on_cuda_all_three_agree_and_32_conversations_share_one_step() {
    let (b, mut config) = (&mut cuda(), settings());
    dialogue_agrees(b, "moshi", 3e-3);
    dialogue_agrees(b, "personaplex", 3e-3);
    stt_agrees(b, 3e-3);
    config.compute.weights = crate::config::Precision::Int8;
    let model = tiny("personaplex", &config, |source| moshi(b, source));
    assert_one_step(b, &model);
}

#[test]
fn batched_equals_alone() {
    for name in ["moshi", "personaplex"] {
        let b = &mut cpu();
        let model = tiny(name, &settings(), |source| moshi(b, source));
        assert_batches(b, &model, 8, 0.0);
    }
}

#[test]
fn a_conversation_takes_no_more_memory_once_its_window_is_full() {
    let b = &mut cpu();
    let (model, mut own) = (tiny("moshi", &settings(), |source| moshi(b, source)), Sequence::default());
    let mut memory = model.memory(b, ONE);
    let pages = (0..400).map(|_| {
        model.push(&mut own, model.trial_unit());
        model.prepare(&mut own);
        step(b, &model, &mut own, &mut memory);
        memory.network.transformer.cache.used_pages()
    });
    // A window of 40 lies on two pages or three.
    assert_eq!((pages.max(), own.outputs.len()), (Some(3), 400));
}

#[test]
fn personaplex_has_its_voices_and_spells_a_persona_as_sentencepiece_does() {
    let (b, mut config) = (&mut cpu(), settings());
    for (preferred, names) in [("other", ["NATF2", "NATM0"]), ("natm0.pt", ["NATM0", "NATF2"])] {
        config.talker.voices = vec![preferred.into()];
        let voices = tiny("personaplex", &config, |source| moshi(b, source)).voices();
        assert_eq!(Vec::from_iter(voices.iter().map(|voice| voice.name.as_str())), names);
    }
    let pieces = tiny("moshi", &config, |source| Pieces::load(source.checkpoint, "pieces.model", 360));
    let (tokens, mut partial) =
        (pieces.encode(&format!("<system> {} <system>", list::<String>(LISTS, "persona"))), Vec::new());
    assert_eq!(tokens, list::<Vec<u32>>(LISTS, "pieces"));
    let text = String::from_iter(tokens.into_iter().map(|token| pieces.write(token, &mut partial)));
    assert_eq!(text, " <system> You like tea, señor. <system>");
    assert!(pieces.encode("</s><pad>").iter().all(|token| *token > 3));
}

#[test]
fn a_turn_that_was_heard_as_it_was_spoken_has_the_same_words_and_needs_only_its_end() {
    let b = &mut cpu();
    let (model, limits) = (tiny("stt", &settings(), |source| stt(b, source)), Limits { batch: 2, ..ONE });
    let part = |skipped, count, is_unfinished| Utterance {
        samples: speech(skipped, count).into(),
        is_unfinished,
        ..Default::default()
    };
    let mut memory = model.memory(b, limits);
    let mut hear = |utterances: Vec<Utterance>| {
        let (inputs, mut steps) = (utterances.into_iter().map(|own| vec![own]).collect(), 0);
        let count = |_: &mut _| {
            steps += 1;
            true
        };
        (batch::run_while(&model, b, (&mut memory, limits), inputs, count).unwrap().remove(0).remove(0), steps)
    };
    let (whole, steps) = hear(vec![part(0, 40_000, false)]);
    assert!(steps == 3 + 32 + 12 && whole.words.len() > 1);
    assert!(
        whole.words.is_sorted_by(|a, b| a.end_ms <= b.start_ms) && whole.words.iter().all(|word| word.end_ms <= 2500)
    );
    // The first is no part of the turn, so its stream is of no use. Others start and end in the same steps.
    for (skipped, count) in [(999, 9000), (0, 9000), (0, 39_000)] {
        assert_eq!(hear(vec![part(skipped, count, true), part(count, 4000, false)]).0.text, "");
    }
    assert_eq!(hear(vec![part(0, 40_000, false)]), (whole, 2 + 12));
}

#[test]
fn the_full_size_moshi_reads_the_published_tensors_and_takes_the_memory_that_is_stated() {
    let (config, mut bytes) = (Config::from_json(&json!({"model_type": "moshi"})).unwrap(), 0);
    let found = Footprint::of(|b, tensors| {
        bytes = Network::new(b, &config, [tensors; 2], Precision::Int8)?.sequence_bytes();
        Depformer::new(b, &config, tensors, Precision::Int8)
    });
    // A dialogue has eight of Mimi's 32 codebooks.
    let spare = Vec::from_iter((7..31).map(|book| format!("rvq_rest.vq.layers.{book}.")));
    let unused = Vec::from_iter(spare.iter().map(String::as_str).chain(["_initialized"]));
    assert_reads_all(found.as_ref().unwrap(), "moshi/full-size.json", &unused);
    assert_eq!([found.unwrap().bytes(true), bytes as f64].map(|bytes| format!("{:.2}", bytes / 1e9)), ["9.03", "1.62"]);
}
