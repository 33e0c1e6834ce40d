//! A network as a list of operations, so that a pass can stop between any two and go on in a later step.
//!
//! Kokoro's norms and LSTMs span a whole clause, so a pass cannot be cut into chunks of time as Piper's vocoder is. On a
//! device of its own, a step is a whole pass over a batch. On a shared one it is a few operations for one clause, whose
//! tensors stay with it in between.

use derive_where::derive_where;

use super::op::{Op, Rate, Slot, Workspace};
use crate::compute::{Backend, Shape};
use crate::models::batch::Limits;

/// Between 10 and 20 ms on two cores.
const SHARED_STEP_FLOPS: usize = 4_000_000_000;
/// Bounds a batch's tensors: this many frames are 100 s of speech, for which the decoder takes 1.3 GB.
const MAX_BATCH_LENGTH: usize = 4000;
/// Workspaces that are kept for the next passes.
const SPARES: usize = 2;

pub struct Program<B: Backend> {
    /// Where each input goes, and its width.
    pub inputs: Vec<(Slot, usize)>,
    /// The last gives the output.
    pub ops: Vec<Op<B>>,
}

/// One clause's way through one program.
pub struct Pass<B: Backend> {
    /// In tokens or in frames.
    length: usize,
    inputs: Vec<Vec<f32>>,
    /// The next operation, and the next of its parts.
    next: [usize; 2],
    paused: Option<Box<Workspace<B>>>,
    pub output: Option<Vec<f32>>,
}

/// One worker's.
#[derive_where(Default)]
pub struct Memory<B: Backend> {
    spares: Vec<Box<Workspace<B>>>,
    /// The work of a step, unless that is a whole pass.
    pub step_flops: Option<usize>,
}

impl<B: Backend> Pass<B> {
    pub fn new(length: usize, inputs: Vec<Vec<f32>>) -> Self {
        Self { length, inputs, next: [0; 2], paused: None, output: None }
    }
}

impl<B: Backend> Memory<B> {
    pub fn new(limits: Limits) -> Self {
        Self { spares: Vec::new(), step_flops: limits.is_shared.then_some(SHARED_STEP_FLOPS) }
    }

    /// Says of each pass in turn whether it is part of the step.
    pub fn admission(&self) -> impl FnMut(&Pass<B>) -> bool + use<B> {
        let (room, mut length) = (if self.step_flops.is_some() { 0 } else { MAX_BATCH_LENGTH }, 0);
        move |pass| {
            let joins = length == 0 || length + pass.length <= room;
            length += if joins { pass.length } else { 0 };
            joins
        }
    }
}

impl<B: Backend> Program<B> {
    /// One step for passes that `memory` has admitted. If it is their last, it ends with one read.
    pub fn advance(&self, b: &mut B, passes: &mut [&mut Pass<B>], memory: &mut Memory<B>) {
        let lengths = Vec::from_iter(passes.iter().map(|pass| pass.length));
        let Some(first) = passes.first_mut() else { return };
        let ([mut next, mut part], mut spent) = (first.next, 0);
        let mut workspace = first.paused.take().unwrap_or_else(|| {
            let mut workspace = memory.spares.pop().unwrap_or_default();
            for (index, &(slot, cols)) in self.inputs.iter().enumerate() {
                let parts = Vec::from_iter(passes.iter_mut().map(|pass| std::mem::take(&mut pass.inputs[index])));
                b.write(&parts.concat(), cols, workspace.slot(slot));
            }
            workspace
        });
        while let Some(op) = self.ops.get(next) {
            let parts = memory.step_flops.map_or(1, |flops| op.parts(lengths[0], flops));
            let cost = op.flops(lengths[0]) / parts;
            if memory.step_flops.is_some_and(|flops| spent > 0 && spent + cost > flops) {
                (passes[0].next, passes[0].paused) = ([next, part], Some(workspace));
                return;
            }
            op.apply(b, &lengths, [part, parts], &mut workspace);
            (spent, next, part) = (spent + cost, next + (part + 1) / parts, (part + 1) % parts);
        }

        let (slot, rate) = self.ops.last().map_or((Slot::X, Rate::ONE), |op| (op.to, op.rates[1]));
        let (output, mut values) = (workspace.slot(slot), Vec::new());
        b.read(output, &mut values);
        for pass in passes.iter_mut().rev() {
            pass.output = Some(values.split_off(values.len() - rate.rows(pass.length) * output.cols()));
        }
        memory.spares.push(workspace);
        memory.spares.truncate(SPARES);
    }

    /// A whole pass for one clause.
    pub fn run(&self, b: &mut B, mut pass: Pass<B>) -> Vec<f32> {
        self.advance(b, &mut [&mut pass], &mut Memory::default());
        pass.output.unwrap_or_default()
    }
}
