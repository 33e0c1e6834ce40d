//! Three 3x3 convolutions that each halve time and frequency, and a projection of what is left of each moment.
//!
//! Between them a tensor has a row for each moment and bin, and a column for each channel.

use std::ops::Range;

use anyhow::Result;
use derive_where::derive_where;

use super::{Config, Features};
use crate::compute::{Activation, Backend, Depthwise, Merge, Precision, Shape, Weights};
use crate::models::files::{Tensors, conv_weights, depthwise_rows};

const TAPS: usize = 9;
const HALVINGS: usize = 3;

pub struct Subsampling<B: Backend> {
    bins: usize,
    first: B::Matrix,
    separable: Vec<(Depthwise<B::Tensor>, B::Matrix)>,
    projection: B::Matrix,
}

#[derive_where(Default)]
pub struct Scratch<B: Backend> {
    x: B::Tensor,
    filtered: B::Tensor,
    indices: B::Indices,
}

/// Some of the rows that a window gives.
type Piece<'a> = (&'a Features, Range<usize>);

impl<B: Backend> Subsampling<B> {
    pub fn load(b: &mut B, config: &Config, tensors: &Tensors, name: &str, precision: Precision) -> Result<Self> {
        let Config { hidden_size: width, subsampling_conv_channels: channels, num_mel_bins: bins, .. } = *config;
        // It is a fiftieth of the work, so int8 would save little.
        let precision = precision.at_least_int16();
        let read = |index: usize, [inputs, side]: [usize; 2]| {
            let values = tensors.values(&format!("{name}.layers.{index}.weight"), &[channels, inputs, side, side])?;
            anyhow::Ok((values, tensors.values(&format!("{name}.layers.{index}.bias"), &[channels])?))
        };
        let dense = |b: &mut B, index: usize, shape @ [inputs, side]: [usize; 2], precision| {
            tensors.matrix(b, name, precision, || {
                let (values, bias) = read(index, shape)?;
                Ok(Weights {
                    values,
                    bias: Some(bias),
                    inputs: inputs * side * side,
                    taps: 1,
                    activation: Activation::Relu,
                })
            })
        };
        let first = dense(b, 0, [1, 3], precision.at_least_f32())?;
        let mut separable = Vec::new();
        for index in [2, 5] {
            let (values, bias) = read(index, [1, 3])?;
            let weights = b.tensor(&depthwise_rows(&values, &bias, TAPS), channels);
            separable.push((
                Depthwise { weights, activation: Activation::None },
                dense(b, index + 1, [channels, 1], precision)?,
            ));
        }
        let projection = tensors.matrix(b, name, precision, || {
            let left = halved(bins, HALVINGS);
            let Weights { values, bias, inputs, .. } =
                tensors.linear(&format!("{name}.linear"), width, channels * left)?;
            // The checkpoint has each channel's bins together.
            let weights = Weights { inputs, taps: 1, ..conv_weights(&values, bias, channels, left) };
            Ok(weights.scaled(&vec![if config.scale_input { (width as f32).sqrt() } else { 1.0 }; width]))
        })?;
        Ok(Self { bins, first, separable, projection })
    }

    /// Makes these `rows` of `out`, which are those of the pieces in turn.
    pub fn fill(&self, b: &mut B, pieces: &[Piece], rows: Range<usize>, out: &mut B::Tensor, s: &mut Scratch<B>) {
        let read = |piece: &Piece| {
            let frames = needed(piece, 0);
            piece.0.values[frames.start * self.bins..frames.end * self.bins].to_vec()
        };
        // The first has one channel, so its taps can stand side by side as the inputs of a product.
        let inputs: Vec<f32> = [0.0].into_iter().chain(pieces.iter().flat_map(read)).collect();
        b.write(&Vec::from_iter(self.taps(pieces, 1).into_iter().map(|at| inputs[at as usize])), TAPS, &mut s.filtered);
        b.linear(&s.filtered, &self.first, &mut s.x, Merge::SET);
        for (level, (filters, pointwise)) in (2..).zip(&self.separable) {
            b.write_indices(&self.taps(pieces, level), &mut s.indices);
            b.depthwise(&s.x, filters, &s.indices, &mut s.filtered);
            b.linear(&s.filtered, pointwise, &mut s.x, Merge::SET);
        }
        s.x.reshape(s.x.cols() * halved(self.bins, HALVINGS));
        b.linear(&s.x, &self.projection, &mut s.filtered, Merge::SET);
        b.write_indices(&Vec::from_iter(rows.map(|row| row as u32)), &mut s.indices);
        b.scatter(&s.filtered, &s.indices, out);
    }

    /// What the convolution that makes this level reads, as [`Backend::depthwise`] takes it.
    fn taps(&self, pieces: &[Piece], level: usize) -> Vec<u32> {
        let (bins, mut first, mut taps) = (halved(self.bins, level - 1), 1, Vec::new());
        let around = |at: usize| (0..3).map(move |tap| (2 * at + tap).checked_sub(1));
        for piece in pieces {
            let inputs = needed(piece, level - 1);
            for (moment, bin) in
                needed(piece, level).flat_map(|moment| (0..halved(bins, 1)).map(move |bin| (moment, bin)))
            {
                for moment in around(moment).map(|moment| moment.filter(|moment| inputs.contains(moment))) {
                    let row = |bin: Option<usize>| {
                        Some(first + (moment? - inputs.start) * bins + bin.filter(|bin| *bin < bins)?)
                    };
                    taps.extend(around(bin).map(|bin| row(bin).unwrap_or(0) as u32));
                }
            }
            first += inputs.len() * bins;
        }
        taps
    }
}

fn halved(size: usize, times: usize) -> usize {
    size.div_ceil(1 << times)
}

/// The moments that a piece depends on, after this many halvings.
fn needed((window, rows): &Piece, level: usize) -> Range<usize> {
    let scale = 1 << (HALVINGS - level);
    (rows.start * scale).saturating_sub(scale - 1)..(rows.end * scale).min(halved(window.frames, level))
}
