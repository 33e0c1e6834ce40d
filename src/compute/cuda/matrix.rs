//! Weights on a GPU, in the tiles that `kernels/product.cuh` describes. Every core packs them, straight into pinned
//! memory, while those packed before are being copied.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use rayon::prelude::*;

use super::launch::Argument;
use super::memory::Buffer;
use super::stream::Stream;
use crate::compute::{Activation, Precision, QUANT_BLOCK, Weights};

pub const TILE: usize = 16;
/// The fewest runs that are worth a thread's while.
const RUNS_PER_TASK: usize = 1024;

/// In the order that `kernels/product.cuh` has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Int8,
    F16,
    Bf16,
    F32,
}

impl Format {
    pub fn of(precision: Precision) -> Self {
        match precision {
            Precision::Int8 => Self::Int8,
            Precision::Int16 | Precision::F32 => Self::F16,
            Precision::Bf16 => Self::Bf16,
            Precision::TrueF32 => Self::F32,
        }
    }

    fn block_inputs(self) -> usize {
        if self == Self::F32 { QUANT_BLOCK / 2 } else { QUANT_BLOCK }
    }

    /// Of a run: one output's weights for one block of inputs.
    pub fn run_bytes(self) -> usize {
        if self == Self::Int8 { 64 } else { 128 }
    }

    /// `out` is a whole run. Gives its step, which only int8 has.
    fn pack(self, values: &[f32], out: &mut [u8]) -> u16 {
        let mut run = [0.0; QUANT_BLOCK];
        run[..values.len()].copy_from_slice(values);
        match self {
            Self::Int8 => return quantise(&run, out).to_bits(),
            Self::F16 => {
                let run = run.map(|value| value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()));
                cast_slice_mut::<_, u16>(out).reinterpret_cast_mut::<f16>().convert_from_f32_slice(&run);
            }
            Self::Bf16 => cast_slice_mut::<_, u16>(out).reinterpret_cast_mut::<bf16>().convert_from_f32_slice(&run),
            Self::F32 => out.copy_from_slice(cast_slice(&run[..self.block_inputs()])),
        }
        0
    }
}

fn quantise(run: &[f32; QUANT_BLOCK], out: &mut [u8]) -> f16 {
    /// Adding it rounds to a whole number, ties to even, and leaves that plus 128 in the low byte. Unlike
    /// `round_ties_even`, it is vectorised on any CPU.
    const ROUNDER: f32 = 12_582_912.0 + 128.0;
    // Sizes are in the order of their bits.
    let top = f32::from_bits(run.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
    let step = f16::from_f32(top / 127.0);
    let inverse = if step.to_f32() > f32::MIN_POSITIVE { step.to_f32().recip() } else { 0.0 };
    for (out, value) in out.iter_mut().zip(run) {
        *out = ((value * inverse).clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8;
    }
    step
}

/// All that describes a matrix but its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Form {
    pub format: Format,
    pub inputs: usize,
    pub taps: usize,
    /// The output's width, after any gate.
    pub cols: usize,
    pub tiles: usize,
    pub activation: Activation,
}

impl Form {
    /// Of one tap.
    pub fn blocks(&self) -> usize {
        self.inputs.div_ceil(self.format.block_inputs())
    }

    fn runs(&self) -> usize {
        self.tiles * self.taps * self.blocks() * TILE
    }

    /// Where its steps start, where its biases do, and where they end.
    fn offsets(&self) -> [usize; 3] {
        let steps = self.runs() * self.format.run_bytes();
        let bias = steps + if self.format == Format::Int8 { self.runs() * size_of::<f16>() } else { 0 };
        [steps, bias, (bias + self.tiles * TILE * size_of::<f32>()).next_multiple_of(256)]
    }

    pub fn bytes(&self) -> usize {
        self.offsets()[2]
    }
}

pub struct Matrix {
    /// Its weights, any steps, and its biases. For experts, each one's in turn.
    pub(super) buffer: Buffer,
    pub(super) form: Form,
}

impl Matrix {
    pub(super) fn pack(stream: &mut Stream, weights: &Weights, precision: Precision) -> Self {
        let (&Weights { inputs, taps, activation, .. }, format) = (weights, Format::of(precision));
        let parts = if activation.is_gated() { 2 } else { 1 };
        let (cols, width) = (weights.outputs() / parts, TILE / parts);
        let form = Form { format, inputs, taps, cols, tiles: cols.div_ceil(width), activation };
        let output = |tile: usize, place: usize| {
            let col = tile * width + place % width;
            (col < cols).then_some(place / width * cols + col)
        };
        // The runs are numbered in the order that they are stored. Padding is empty.
        let blocks = form.blocks();
        let run = |index: usize| {
            let (depth, tile) = (index / TILE % (taps * blocks), index / TILE / (taps * blocks));
            let tap = |output: usize| &weights.values[(output * taps + depth / blocks) * inputs..][..inputs];
            let own = |output| tap(output).chunks(format.block_inputs()).nth(depth % blocks);
            output(tile, index % TILE).and_then(own).unwrap_or_default()
        };
        let bias = |index: usize| Some(weights.bias.as_ref()?[output(index / TILE, index % TILE)?]);
        let bias: Vec<f32> = (0..form.tiles * TILE).map(|index| bias(index).unwrap_or(0.0)).collect();

        let (buffer, mut steps) = (stream.allocate(form.bytes(), true), vec![0; form.runs()]);
        stream.load((&buffer, 0), [form.runs(), format.run_bytes()], |first, packed| {
            let runs = packed.par_chunks_mut(format.run_bytes()).zip(&mut steps[first..]).enumerate();
            let pack = |(index, (out, step)): (usize, (_, &mut u16))| *step = format.pack(run(first + index), out);
            runs.with_min_len(RUNS_PER_TASK).for_each(pack);
        });
        let [steps_at, bias_at, _] = form.offsets();
        let rest = [&cast_slice::<_, u8>(&steps)[..bias_at - steps_at], cast_slice(&bias)].concat();
        let copy = |first: usize, out: &mut [u8]| out.copy_from_slice(&rest[first..][..out.len()]);
        stream.load((&buffer, steps_at), [rest.len(), 1], copy);
        Self { buffer, form }
    }

    /// Its weights, steps and biases.
    pub(super) fn parts(&self) -> [Argument; 3] {
        let [steps, bias, _] = self.form.offsets();
        [0, steps, bias].map(|offset| Argument::at(&self.buffer, offset))
    }
}
