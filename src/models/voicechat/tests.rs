//! A tiny model against NeMo's and transformers' modules, as `tests/fixtures/make_voicechat.py` recorded them.

use serde_json::Value;

use super::*;
use crate::compute::{Precision, twins};
use crate::models::architecture::Source;
use crate::models::batch;
use crate::models::duplex_checks::*;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::parity::{cpu, cuda, fixture, floats};
use crate::models::roles::Turn;

const LISTS: &str = "voicechat/reference.json";
const ONE: Limits = Limits { batch: 1, is_shared: false };

fn tiny<B: Backend>(b: &mut B, config: &crate::config::Config) -> VoiceChat<B> {
    let checkpoint = Checkpoint::open(fixture("voicechat").to_str().unwrap()).unwrap();
    let json: Value = read_json(&fixture("voicechat/config.json")).unwrap();
    entry::load(b, Source { checkpoint: &checkpoint, json: &json, config }).unwrap()
}

fn conversation() -> Vec<DuplexUnit> {
    units(Opening { instructions: list(LISTS, "instructions"), ..Opening::default() }, &speech(4000, 50 * 1280))
}

fn agrees<B: Backend>(b: &mut B, tolerance: f32) {
    let (model, mut own) = (tiny(b, &settings()), Sequence::<State, _>::default());
    let (mut memory, [mut encoded, mut log_probs], mut tokens) =
        (model.memory(b, ONE), <[Vec<f32>; 2]>::default(), Vec::new());
    for unit in conversation() {
        model.push(&mut own, unit);
        model.prepare(&mut own);
        step(b, &model, &mut own, &mut memory);
        let Phase::Made(made) = &own.state.phase else { panic!("{:?}", own.failure) };
        encoded.extend(&made.encoded);
        log_probs.extend(made.drawn[..2].iter().map(|drawn| drawn.log_prob));
        // Each pass draws a component, and then its codes.
        let codes = [3, 5, 6, 7, 8].map(|round| made.drawn[round].token).to_vec();
        model.prepare(&mut own);
        tokens.push((own.state.channels.last, codes));
    }
    let reference = |name| floats("voicechat/reference.safetensors", name);
    assert_near("the encoder", &encoded, &reference("encoded"), tolerance);
    assert_eq!(
        Vec::from_iter(own.outputs.iter().map(|frame| frame.heard.clone())),
        list::<Vec<String>>(LISTS, "heard")
    );
    assert_near("the thinker", &log_probs, &reference("log_probs"), tolerance);
    let (texts, functions): (Vec<u32>, Vec<u32>) = (list(LISTS, "texts"), list(LISTS, "functions"));
    let expected = texts.into_iter().zip(functions).map(<[u32; 2]>::from).zip(list::<Vec<Vec<u32>>>(LISTS, "codes"));
    assert_eq!(tokens, Vec::from_iter(expected));
    // The reference holds its sound back by two samples.
    let sound = Vec::from_iter(own.outputs.iter().flat_map(|frame| &frame.sound).skip(5).step_by(7).copied());
    assert_near("the codec", &sound[..sound.len() - 1], &reference("sound")[1..], tolerance);
}

#[test]
fn every_stage_agrees_with_the_reference_over_fifty_frames() {
    agrees(&mut cpu(), 1e-3);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run native-duplex has one"]
fn on_cuda_every_stage_agrees_and_32_conversations_share_one_step() {
    let (b, mut config) = (&mut cuda(), settings());
    agrees(b, 3e-3);
    let model = tiny(b, &config);
    assert_batches(b, &model, 1, 3e-3);
    config.compute.weights = crate::config::Precision::Int8;
    let model = tiny(b, &config);
    assert_one_step(b, &model);
}

#[test]
fn batched_equals_alone() {
    let b = &mut cpu();
    let model = tiny(b, &settings());
    assert_batches(b, &model, 14, 0.0);
}

#[test]
fn the_talker_is_random_unless_its_noise_is_zero() {
    let (b, mut config) = (&mut cpu(), settings());
    config.talker.noise = 1.0;
    let (model, limits) = (tiny(b, &config), Limits { batch: 2, ..ONE });
    let mut memory = model.memory(b, limits);
    let both = batch::run(&model, b, (&mut memory, limits), vec![conversation(); 2]).unwrap();
    let [texts, other] = [0, 1].map(|index| Vec::from_iter(both[index].iter().map(|frame| &frame.text)));
    assert!(
        texts == other && twins::distance(&both[0][49].sound, &both[1][49].sound).is_finite() && both[0] != both[1]
    );
    // Only the voice and the prompt are left.
    assert_eq!([memory.talker.cache.used_pages(), memory.thinker.cache.used_pages()], [2, 1]);
}

#[test]
fn a_model_that_is_told_to_yield_ends_its_turn_and_begins_no_other() {
    let b = &mut cpu();
    let (model, mut units) = (tiny(b, &settings()), conversation());
    let mut memory = model.memory(b, ONE);
    let mut turns = |units| {
        Vec::from_iter(
            batch::run(&model, b, (&mut memory, ONE), vec![units]).unwrap().remove(0).into_iter().map(|own| own.turn),
        )
    };
    let start = 1 + turns(units.clone()).iter().position(|turn| *turn == Turn::Speaking).unwrap();
    units[start..].iter_mut().for_each(|unit| unit.must_yield = true);
    assert_eq!(turns(units)[start..], vec![Turn::Listening; 50 - start]);
}

#[test]
fn the_full_size_model_reads_the_published_tensors_and_takes_the_memory_that_is_stated() {
    let config = Config::from_json(&Value::Null, thinker::Config::default()).unwrap();
    let found = entry::survey(&config, Precision::Int8).unwrap();
    // The codec's encoder and the voice's projection made the stored voice, and `null_emb` is for guidance.
    let unused = ["audio_codec.encoder", "_variance_list", "preprocessor", "projection_W", "null_emb", "pad_tensor"];
    assert_reads_all(&found, "voicechat/full-size.json", &unused);
    let two_minutes = config.sequence_bytes(1500) as f64;
    assert_eq!([found.bytes(true), two_minutes].map(|bytes| format!("{:.2}", bytes / 1e9)), ["12.92", "0.40"]);
}
