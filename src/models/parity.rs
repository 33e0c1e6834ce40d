//! What the reference implementations gave, as `tests/fixtures/make_parity.py` recorded it, and the check that
//! a model batches.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::batch::{self, Limits, Model};
use crate::compute::{Backend, Cpu, Cuda, Gpu, Instrument, Samples, SamplingParams, twins};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn recorded(key: &str) -> Value {
    super::files::read_json::<Value>(&fixture("parity.json")).unwrap()[key].take()
}

/// One tensor of a safetensors file.
pub fn floats(file: &str, name: &str) -> Vec<f32> {
    let bytes = std::fs::read(fixture(file)).unwrap();
    let tensor = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    let value = |bytes: &[u8]| match *bytes {
        [level] => level.into(),
        [low, high] => half::f16::from_le_bytes([low, high]).into(),
        _ => f32::from_le_bytes(bytes.try_into().unwrap()),
    };
    tensor.data().chunks(tensor.dtype().bitsize() / 8).map(value).collect()
}

pub fn cuda() -> Cuda {
    Cuda::new(Gpu::open(0).unwrap().into(), false).unwrap()
}

pub fn cpu() -> Cpu {
    Cpu::new(2, "auto").unwrap()
}

pub fn tokens(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

/// The log-probabilities of `scored` in one row.
pub fn log_probs<B: Backend>(b: &mut B, logits: &B::Tensor, row: usize, scored: &[u32]) -> Vec<f32> {
    let (plain, mut samples) = (SamplingParams::default(), Samples::default());
    b.sample(logits, std::iter::repeat_n(plain, row).chain([SamplingParams { scored, ..plain }]), &mut samples);
    samples.scores(row).into()
}

/// The largest difference from the log-probabilities of the reference's likeliest tokens.
pub fn distance<B: Backend>(b: &mut B, logits: &B::Tensor, row: usize, likeliest: &Value) -> f32 {
    let wanted: Vec<f32> = serde_json::from_value(likeliest["log_probs"].clone()).unwrap();
    let got = log_probs(b, logits, row, &tokens(&likeliest["tokens"]));
    assert!(got.len() == 16 && got.iter().all(|value| value.is_finite()));
    got.iter().zip(wanted).map(|(got, wanted)| (got - wanted).abs()).fold(0.0, f32::max)
}

/// Asserts that eight sequences give together what each gives alone: exactly on a CPU, and on a GPU within `tolerance`
/// by [`twins::distance`]. On a GPU they must also take at most 1.2 times the launches of the costliest one, no step may
/// wait twice, and work that has come before must be all graphs. `inputs` gives those of each sequence from 0 to 7, and `numbers` flattens one sequence's outputs.
pub fn assert_batches<B: Instrument, M: Model<B>>(
    b: &mut B,
    model: &M,
    inputs: impl Fn(usize) -> Vec<M::Input>,
    numbers: impl Fn(&[M::Output]) -> Vec<f32>,
    tolerance: f32,
) {
    let is_gpu = b.driver_calls().is_some();
    let mut run = |sequences: std::ops::Range<usize>, limits: Limits| {
        let mut memory = model.memory(b, limits);
        b.synchronize().unwrap();
        let before = b.driver_calls().unwrap_or_default();
        let outputs = run_watched(b, model, (&mut memory, limits), sequences.map(&inputs).collect());
        let after = b.driver_calls().unwrap_or_default();
        let numbers: Vec<Vec<f32>> = outputs.iter().map(|own| numbers(own)).collect();
        (numbers, after.launches - before.launches, after.waits - before.waits)
    };
    let whole = Limits { batch: 8, is_shared: false };
    let alone = Vec::from_iter((0..8).map(|index| run(index..index + 1, whole)));
    // In a batch of three, sequences join while others are under way.
    let on_cpu =
        [Limits { is_shared: true, ..whole }, Limits { batch: 3, is_shared: true }, Limits { batch: 3, ..whole }];
    for limits in [whole].into_iter().chain(on_cpu.into_iter().filter(|_| !is_gpu)) {
        let (together, launches, waits) = run(0..8, limits);
        let distances = together.iter().zip(&alone).map(|(found, (expected, ..))| twins::distance(found, &expected[0]));
        let distances: Vec<f32> = distances.collect();
        let most = if is_gpu { tolerance } else { 0.0 };
        assert!(distances.iter().all(|distance| *distance <= most), "with {limits:?}, off by {distances:?}");
        if is_gpu {
            let (one, its_waits) = alone.iter().map(|&(_, launches, waits)| (launches, waits)).max().unwrap();
            println!(
                "{}: one sequence takes {one} launches and {its_waits} waits, and eight {launches} and {waits}; off by {:.1e}",
                std::any::type_name::<M>(),
                distances.into_iter().fold(0.0, f32::max)
            );
            assert!(one > 0 && launches * 5 <= one * 6, "eight take {launches} launches, and one {one}");
        }
    }
    if is_gpu {
        let mut memory = model.memory(b, whole);
        b.synchronize().unwrap();
        let before = b.driver_calls().unwrap_or_default();
        run_watched(b, model, (&mut memory, whole), vec![inputs(0)]);
        let after = b.driver_calls().unwrap_or_default();
        let (replays, ungraphed) = (after.replays - before.replays, after.ungraphed - before.ungraphed);
        println!("one of them again takes {replays} graphs, and {ungraphed} kernels outside any");
        assert!(replays > 0 && ungraphed == 0);
    }
}

/// Runs sequences to their ends as a worker would, and asserts that no step waits twice.
fn run_watched<B: Instrument, M: Model<B>>(
    b: &mut B,
    model: &M,
    memory: (&mut M::Memory, Limits),
    inputs: Vec<Vec<M::Input>>,
) -> Vec<Vec<M::Output>> {
    let mut before = b.driver_calls().unwrap_or_default().waits;
    let waited_once = |b: &mut B| {
        b.synchronize().unwrap();
        let after = b.driver_calls().unwrap_or_default().waits;
        let waits = after - std::mem::replace(&mut before, after);
        assert!(waits <= 1, "a step waited for the device {waits} times");
        true
    };
    batch::run_while(model, b, memory, inputs, waited_once).unwrap()
}
