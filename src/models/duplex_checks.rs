//! What the tests of the full-duplex models share.

use std::collections::BTreeMap;

use serde_json::Value;

use super::batch::{self, Batch, Limits, Model, Sequence, Status};
use super::files::read_json;
use super::footprint::Footprint;
use super::parity::fixture;
use super::roles::{Duplex, DuplexFrame, DuplexUnit, Opening};
use crate::compute::twins::distance;
use crate::compute::{Backend, Instrument};
use crate::config::{self, Config};

/// Greedy, with the most exact weights, and with prompts that take several steps.
pub fn settings() -> Config {
    let mut config = Config::default();
    (config.talker.noise, config.compute.weights) = (0.0, config::Precision::TrueF32);
    (config.thinker.background_chunk, config.thinker.context_tokens) = (7.try_into().unwrap(), 128.try_into().unwrap());
    config
}

/// A recording over and over, at whatever rate it is taken for.
pub fn speech(skipped: usize, count: usize) -> Vec<f32> {
    let samples = hound::WavReader::open(fixture("en_US-john-medium.wav")).unwrap().into_samples::<i16>();
    let samples = Vec::from_iter(samples.map(|sample| f32::from(sample.unwrap()) / 32768.0));
    samples.into_iter().cycle().skip(skipped).take(count).collect()
}

pub fn units(opening: Opening, samples: &[f32]) -> Vec<DuplexUnit> {
    let mut opening = Some(opening);
    let unit = |samples: &[f32]| DuplexUnit { opening: opening.take(), samples: samples.into(), ..Default::default() };
    samples.chunks(DuplexUnit::SAMPLES).map(unit).collect()
}

pub fn list<T: serde::de::DeserializeOwned>(file: &str, key: &str) -> T {
    serde_json::from_value(read_json::<Value>(&fixture(file)).unwrap()[key].take()).unwrap()
}

pub fn assert_near(what: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    let distance = distance(found, expected);
    println!("{what}: off by {distance:.1e}");
    assert!(distance <= tolerance, "{what}: off by {distance}, with {} values for {}", found.len(), expected.len());
}

/// Steps one sequence for as long as it is ready.
pub fn step<B: Backend, M: Model<B>>(
    b: &mut B,
    model: &M,
    own: &mut Sequence<M::State, M::Output>,
    memory: &mut M::Memory,
) {
    while model.status(&own.state) == Status::Ready {
        model.step(b, Batch { ready: vec![own], limits: Limits { batch: 1, is_shared: false } }, memory);
        b.synchronize().unwrap();
    }
}

/// Asserts that a loader reads every tensor of this list, and no other, but for those with `unused` in their names.
pub fn assert_reads_all(found: &Footprint, list: &str, unused: &[&str]) {
    let mut published: BTreeMap<String, Vec<usize>> = read_json(&fixture(list)).unwrap();
    assert!(unused.iter().all(|part| published.keys().any(|name| name.contains(part))));
    published.retain(|name, _| !unused.iter().any(|part| name.contains(part)));
    let odd = Vec::from_iter(published.iter().filter(|(name, shape)| found.shapes.get(*name) != Some(shape)));
    let extra = Vec::from_iter(found.shapes.keys().filter(|name| !published.contains_key(*name)));
    assert!(odd.is_empty() && extra.is_empty(), "not read as they are: {odd:?}; not published: {extra:?}");
}

/// Five conversations with three prompts, in three slots, give what each gives alone. So they join and leave while
/// others speak, take over used slots, and share prompts.
pub fn assert_batches<B: Backend>(b: &mut B, model: &impl Duplex<B>, frames: usize, tolerance: f32) {
    let inputs = |opening, index| units(opening, &speech(3000 * index, (frames + index) * DuplexUnit::SAMPLES));
    assert_batches_of(b, model, inputs, tolerance);
}

/// The same, for the units that this gives for each one's opening and index.
pub fn assert_batches_of<B: Backend>(
    b: &mut B,
    model: &impl Duplex<B>,
    units: impl Fn(Opening, usize) -> Vec<DuplexUnit>,
    tolerance: f32,
) {
    let prompts = ["Be kind.", "Be kind.", "", "Be very brief.", "Be kind."];
    let inputs = |index: usize| units(Opening { instructions: prompts[index].into(), ..Default::default() }, index);
    let mut run = |batch: usize, all: Vec<Vec<DuplexUnit>>| {
        let limits = Limits { batch, is_shared: false };
        let mut memory = model.memory(b, limits);
        let (mut waiting, mut open, mut done) = (all.into_iter().enumerate(), Vec::new(), BTreeMap::new());
        loop {
            if open.len() < batch {
                open.extend(waiting.next().map(|(index, units)| (index, units.into_iter(), Sequence::default())));
            }
            for (_, units, own) in &mut open {
                while model.status(&own.state) != Status::Ready {
                    match model.status(&own.state) {
                        Status::NeedsCpu => model.prepare(own),
                        _ if units.len() == 0 => break,
                        _ => model.push(own, units.next().unwrap()),
                    }
                }
            }
            for (index, _, own) in open.extract_if(.., |(_, _, own)| model.status(&own.state) == Status::Idle) {
                model.close(own.state, &mut memory);
                done.insert(index, own.outputs);
            }
            if !open.is_empty() {
                model.step(b, Batch { ready: open.iter_mut().map(|(_, _, own)| own).collect(), limits }, &mut memory);
                b.synchronize().unwrap();
            } else if waiting.len() == 0 {
                return Vec::from_iter(done.into_values());
            }
        }
    };
    let split = |frames: Vec<DuplexFrame>| -> (Vec<_>, Vec<f32>) {
        let sound = frames.iter().flat_map(|frame| frame.sound.clone()).collect();
        (frames.into_iter().map(|frame| (frame.turn, frame.text, frame.heard)).collect(), sound)
    };
    for (index, together) in run(3, (0..5).map(inputs).collect()).into_iter().enumerate() {
        let (together, alone) = (split(together), split(run(1, vec![inputs(index)]).remove(0)));
        assert_eq!((together.0.len(), &together.0), (inputs(index).len(), &alone.0));
        if !model.voices().is_empty() {
            assert_near("in a batch", &together.1, &alone.1, tolerance);
        }
    }
}

/// On a GPU, a frame of 32 conversations is one graph and one wait, of at most 1.2 times the launches of one.
pub fn assert_one_step<B: Instrument>(b: &mut B, model: &impl Duplex<B>) {
    assert_one_step_of(b, model, &units(Opening::default(), &speech(0, 4 * DuplexUnit::SAMPLES)), 32);
}

/// The same for the last of these units, with this many conversations.
pub fn assert_one_step_of<B: Instrument>(b: &mut B, model: &impl Duplex<B>, inputs: &[DuplexUnit], count: usize) {
    let [one, many] = [1, count].map(|batch| {
        let (limits, mut calls) = (Limits { batch, is_shared: false }, Vec::new());
        let mut memory = model.memory(b, limits);
        let note = |b: &mut B| {
            b.synchronize().unwrap();
            calls.extend(b.driver_calls());
            true
        };
        batch::run_while(model, b, (&mut memory, limits), vec![inputs.into(); batch], note).unwrap();
        let [.., before, after] = calls[..] else { panic!("it took under two steps") };
        assert_eq!(
            [after.waits - before.waits, after.replays - before.replays, after.ungraphed - before.ungraphed],
            [1, 1, 0]
        );
        after.launches - before.launches
    });
    println!("a frame takes {one} launches for one conversation, and {many} for {count}");
    assert!(many * 5 <= one * 6);
}
