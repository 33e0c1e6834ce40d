use std::sync::Arc;

use fastrand::Rng;

use super::{Encoder, STEP_COST, Slots};
use crate::compute::twins::{distance, random};
use crate::compute::{Backend, Instrument, Precision};
use crate::media::Pixels;
use crate::models::batch::{Batch, Limits, Model, Sequence, Status, run};
use crate::models::embeddings::Embeddings;
use crate::models::files::Tensors;
use crate::models::parity::{assert_batches, cpu, cuda};
use crate::models::qwen3_omni::audio::AudioEncoder;
use crate::models::qwen3_omni::trial::config;
use crate::models::qwen3_vl::VisionEncoder;
use crate::models::trial::{Size, noisy_picture, siglip};
use crate::models::whisper::tests::{noise, untrained};

pub const SHARED: Limits = Limits { batch: 8, is_shared: true };
const WHOLE: Limits = Limits { batch: 8, is_shared: false };
/// A step's budget that cuts even a tiny model's windows into tiles.
const TINY_BUDGET: usize = 20_000;

type Own<B, M> = Sequence<<M as Model<B>>::State, <M as Model<B>>::Output>;

pub trait HasSlots<B: Backend> {
    fn slots(&mut self) -> &mut Slots<B>;
}

impl<B: Backend> HasSlots<B> for Slots<B> {
    fn slots(&mut self) -> &mut Self {
        self
    }
}

pub fn alone<B: Backend, M: Model<B>>(model: &M, b: &mut B, input: M::Input) -> M::Output {
    let mut memory = model.memory(b, SHARED);
    run(model, b, (&mut memory, SHARED), vec![vec![input]]).unwrap().remove(0).remove(0)
}

pub fn begun<B: Backend, M: Model<B>>(model: &M, input: M::Input) -> Own<B, M> {
    let mut sequence = Sequence::default();
    model.push(&mut sequence, input);
    sequence
}

/// Gives the places of the sequences that took part. The others keep what [`Sequence::stepped`] they had.
pub fn step<B: Backend, M: Model<B>>(
    model: &M,
    b: &mut B,
    all: &mut [Own<B, M>],
    limits: Limits,
    memory: &mut M::Memory,
) -> Vec<usize> {
    all.iter_mut().filter(|own| model.status(&own.state) == Status::NeedsCpu).for_each(|own| model.prepare(own));
    let before: Vec<_> = all.iter_mut().map(|own| own.stepped.take()).collect();
    let ready: Vec<_> = all.iter_mut().filter(|own| model.status(&own.state) == Status::Ready).collect();
    let is_idle = ready.is_empty();
    if !is_idle {
        model.step(b, Batch { ready, limits }, memory);
    }
    let stepped: Vec<_> = (0..all.len()).filter(|&index| all[index].stepped.is_some()).collect();
    all.iter_mut().zip(before).for_each(|(own, before)| own.stepped = own.stepped.or(before));
    assert_eq!(stepped.is_empty(), is_idle);
    stepped
}

/// In whole passes, and in steps of `budget` that go to another sequence each time. One more sequence is closed
/// midway, and the last of `inputs` joins late.
pub fn assert_batched_equals_alone<B: Backend, M: Model<B, Input: Clone, Memory: HasSlots<B>>>(
    model: &M,
    b: &mut B,
    inputs: &[M::Input],
    budget: usize,
    assert_same: impl Fn(&M::Output, &M::Output),
) {
    let mut memory = model.memory(b, WHOLE);
    let alone = |input: &M::Input| run(model, b, (&mut memory, WHOLE), vec![vec![input.clone()]]).unwrap().remove(0);
    let expected: Vec<_> = inputs.iter().flat_map(alone).collect();
    for limits in [WHOLE, SHARED] {
        let mut memory = model.memory(b, limits);
        memory.slots().budget = limits.is_shared.then_some(budget);
        let (late, early) = inputs.split_last().unwrap();
        let mut all: Vec<_> = [late].into_iter().chain(early).map(|input| begun(model, input.clone())).collect();
        let first = step(model, b, &mut all, limits, &mut memory);
        assert_eq!(first.len(), if limits.is_shared { 1 } else { all.len() });
        step(model, b, &mut all, limits, &mut memory);
        model.close(all.remove(0).state, &mut memory);
        all.push(begun(model, late.clone()));

        let mut turns = 0;
        while !step(model, b, &mut all, limits, &mut memory).is_empty() {
            all.rotate_left(1);
            turns += 1;
        }
        all.rotate_right(turns % inputs.len());
        for (own, expected) in all.iter().zip(&expected) {
            assert_eq!(own.outputs.len(), 1);
            assert_same(&own.outputs[0], expected);
        }
    }
    b.synchronize().unwrap();
}

fn values(embeddings: &Embeddings) -> Vec<f32> {
    (0..embeddings.rows).flat_map(|row| embeddings.row(row)).copied().collect()
}

fn within(tolerance: f32) -> impl Fn(&Embeddings, &Embeddings) {
    move |found, expected| {
        let error = distance(&values(found), &values(expected));
        assert!(found.rows == expected.rows && error <= tolerance, "off by {error}");
    }
}

fn pictures(sizes: &[(u32, u32)]) -> Vec<Pixels> {
    let rng = &mut Rng::with_seed(1);
    sizes.iter().map(|&(width, height)| noisy_picture(rng, width, height)).collect()
}

fn sounds(lengths: &[usize]) -> Vec<Arc<[f32]>> {
    let rng = &mut Rng::with_seed(1);
    lengths.iter().map(|&length| random(rng, length, 0.5).into()).collect()
}

fn omni_vision<B: Backend>(b: &mut B) -> VisionEncoder<B> {
    VisionEncoder::new(b, &config(), &Tensors::random(), Precision::F32, 12).unwrap()
}

fn omni_audio<B: Backend>(b: &mut B) -> AudioEncoder<B> {
    AudioEncoder::new(b, &config(), &Tensors::random(), Precision::F32).unwrap()
}

fn assert_every_batch_equals_alone<B: Backend>(b: &mut B, tolerance: f32) {
    let tower = siglip(b, Size::Tiny, Precision::F32).unwrap();
    assert_batched_equals_alone(&tower, b, &pictures(&[(24, 24); 3]), TINY_BUDGET, within(tolerance));
    let shapes = pictures(&[(8, 8), (32, 24), (24, 16)]);
    assert_batched_equals_alone(&omni_vision(b), b, &shapes, TINY_BUDGET, within(tolerance));
    // Part of a chunk, part of a window, and several windows. The stem is cut at one budget, and the layers at the other.
    for budget in [TINY_BUDGET / 2, TINY_BUDGET / 4] {
        assert_batched_equals_alone(&omni_audio(b), b, &sounds(&[1500, 4000, 0, 15_000]), budget, within(tolerance));
    }
    let utterances = [noise(1, 8000), noise(2, 20_000), noise(3, 12_000)];
    assert_batched_equals_alone(&untrained(b), b, &utterances, 200 * TINY_BUDGET, |found, expected| {
        assert_eq!(found, expected);
    });
}

fn assert_every_encoder_batches<B: Instrument>(b: &mut B) {
    let all = |outputs: &[Embeddings]| outputs.iter().flat_map(values).collect();
    let (tower, squares) = (siglip(b, Size::Tiny, Precision::F32).unwrap(), pictures(&[(24, 24); 8]));
    assert_batches(b, &tower, |index| vec![squares[index].clone()], all, 0.005);
    let (vision, shapes) = (omni_vision(b), pictures(&[(32, 24), (24, 24), (16, 40), (8, 72)].repeat(2)));
    assert_batches(b, &vision, |index| vec![shapes[index].clone()], all, 0.005);
    let (audio, recordings) = (omni_audio(b), sounds(&Vec::from_iter((1..=8).map(|index| 1500 * index))));
    assert_batches(b, &audio, |index| vec![recordings[index].clone()], all, 0.005);
    let (whisper, utterances) = (untrained(b), |index| vec![noise(index as u64, 9000 + 1500 * index)]);
    assert_batches(b, &whisper, utterances, |heard| heard[0].text.bytes().map(f32::from).collect(), 0.0);
}

#[test]
fn eight_in_a_batch_give_what_each_would_alone() {
    assert_every_encoder_batches(&mut cpu());
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn eight_in_a_batch_on_a_gpu_take_the_launches_of_one() {
    assert_every_encoder_batches(&mut cuda());
}

#[test]
fn each_encoders_batch_equals_its_members_alone() {
    assert_every_batch_equals_alone(&mut cpu(), 0.0);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn each_encoders_batch_on_a_gpu_equals_its_members_alone() {
    assert_every_batch_equals_alone(&mut cuda(), 0.005);
}

#[test]
fn a_shared_device_stacks_only_what_is_short_and_of_one_class() {
    let b = &mut cpu();
    let tower = siglip(b, Size::Tiny, Precision::F32).unwrap();
    let cost = tower.0.pass_cost(36);
    for (budget, expected) in [(STEP_COST, &[0, 2, 3][..]), (2 * cost, &[0, 2]), (cost, &[0])] {
        let mut slots = Slots::new(SHARED);
        slots.budget = Some(budget);
        let mut all: Vec<_> = pictures(&[(24, 24); 4]).into_iter().map(|pixels| begun(&tower, pixels)).collect();
        all[1].is_live = false;
        assert_eq!(step(&tower, b, &mut all, SHARED, &mut slots), expected);
    }
}

#[test]
fn slots_that_absent_sequences_hold_stop_nobody() {
    let (b, limits) = (&mut cpu(), Limits { batch: 1, is_shared: true });
    let (tower, inputs) = (siglip(b, Size::Tiny, Precision::F32).unwrap(), pictures(&[(24, 24); 3]));
    let mut slots = Slots::new(limits);
    slots.budget = Some(TINY_BUDGET);
    let mut all: Vec<_> = inputs.iter().map(|pixels| begun(&tower, pixels.clone())).collect();
    for own in all.chunks_mut(1) {
        assert_eq!(step(&tower, b, own, limits, &mut slots), [0]);
    }
    while !step(&tower, b, &mut all, limits, &mut slots).is_empty() {}
    all.iter().zip(inputs).for_each(|(own, pixels)| within(0.0)(&own.outputs[0], &alone(&tower, b, pixels)));
}

#[test]
fn a_picture_of_the_wrong_size_is_refused() {
    let b = &mut cpu();
    let (tower, vision) = (siglip(b, Size::Tiny, Precision::F32).unwrap(), omni_vision(b));
    for pixels in pictures(&[(0, 0), (20, 16), (48, 12), (64, 64)]) {
        assert!(tower.embed(b, &mut Slots::default(), &pixels).is_err());
        assert!(vision.embed(b, &mut Slots::default(), &pixels).is_err());
    }
}
