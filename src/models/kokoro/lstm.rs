//! A bidirectional LSTM over a batch of sequences.

use std::cmp::Reverse;

use anyhow::Result;

use super::graph::Graph;
use crate::compute::{Activation, Backend, Conv, ConvSpan, Merge, Precision, Shape, Weights};
use crate::models::tts::layer::spread_inputs;
use crate::models::tts::stacked;

/// Where ONNX keeps the input, forget, cell and output gates.
const GATES: [usize; 4] = [0, 2, 3, 1];

pub struct Lstm<B: Backend> {
    /// Of one direction.
    width: usize,
    /// To the gates of both directions.
    input: B::Matrix,
    /// The same from a style, which follows the input in every row.
    style: Option<B::Matrix>,
    recurrent: [B::Matrix; 2],
    /// That of a leaky ReLU on its input.
    pub leak: f32,
    /// The operations that one row takes.
    pub flops: usize,
}

impl<B: Backend> Lstm<B> {
    /// It gives as many channels as it takes, not counting those of the style, which may be none.
    pub fn load(b: &mut B, precision: Precision, graph: &Graph, layer: &str, [own, style]: [usize; 2]) -> Result<Self> {
        let (node, width) = (format!("{layer}/LSTM"), own / 2);
        let reorder = |values: Vec<f32>, inputs: usize| {
            let size = width * inputs;
            let sets = values.chunks(4 * size);
            Vec::from_iter(sets.flat_map(|set| GATES.map(|gate| &set[gate * size..][..size])).flatten().copied())
        };
        let weights = |values, inputs| Weights { values, bias: None, inputs, taps: 1, activation: Activation::None };
        let both = weights(reorder(graph.input(&node, 1, &[2, 4 * width, own + style])?, own + style), own + style);
        let recurrent = reorder(graph.input(&node, 2, &[2, 4 * width, width])?, width);
        // Each direction has two sets of biases.
        let biases = reorder(graph.input(&node, 3, &[2, 8 * width])?, 1);
        let bias = biases.chunks(8 * width).flat_map(|own| (0..4 * width).map(|at| own[at] + own[4 * width + at]));
        let mut direction = |index: usize| {
            b.matrix(&weights(recurrent[index * 4 * width * width..][..4 * width * width].into(), width), precision)
        };
        Ok(Self {
            width,
            recurrent: [direction(0), direction(1)],
            input: b.matrix(&Weights { bias: Some(bias.collect()), ..spread_inputs(&both, own, Some) }, precision),
            style: (style > 0).then(|| b.matrix(&spread_inputs(&both, style, |at| Some(own + at)), precision)),
            leak: 1.0,
            flops: 2 * (both.values.len() + recurrent.len()),
        })
    }

    /// `x` stacks sequences of these `lengths`, and `styles` has a row for each.
    pub fn apply(
        &self,
        b: &mut B,
        [x, styles]: [&B::Tensor; 2],
        lengths: &[usize],
        out: &mut B::Tensor,
        ([sums, gates, cell, hidden], rows): (&mut [B::Tensor; 4], &mut B::Indices),
    ) {
        if let Some(style) = &self.style {
            b.linear(styles, style, gates, Merge::SET);
            let owners = (0..).zip(lengths).flat_map(|(owner, &length)| std::iter::repeat_n(owner, length));
            b.write_indices(&Vec::from_iter(owners), rows);
            b.gather(gates, rows, sums, false);
        }
        let merge = Merge { accumulate: self.style.is_some(), skip: None };
        let all = [ConvSpan::same(0..x.rows(), 1, 1)];
        b.conv(x, &self.input, &Conv { leak: self.leak, ..Conv::over(&all) }, sums, merge);

        // From here each row is two, one for each direction.
        sums.reshape(4 * self.width);
        b.write(&vec![0.0; 2 * x.rows() * self.width], self.width, out);
        // The longest come first, so those that are still going are always the first rows of the state.
        let mut sequences = Vec::from_iter(stacked(lengths.iter().copied()));
        sequences.sort_by_key(|own| Reverse(own.len()));
        for (direction, recurrent) in self.recurrent.iter().enumerate() {
            for state in [&mut *cell, &mut *hidden] {
                b.write(&vec![0.0; sequences.len() * self.width], self.width, state);
            }
            for time in 0..sequences.first().map_or(0, |longest| longest.len()) {
                let going = &sequences[..sequences.partition_point(|own| own.len() > time)];
                if going.len() < cell.rows() {
                    b.write_indices(&Vec::from_iter(0..going.len() as u32), rows);
                    for state in [&mut *cell, &mut *hidden] {
                        b.gather(state, rows, gates, false);
                        std::mem::swap(state, gates);
                    }
                }
                let places = going.iter().map(|own| [own.start + time, own.end - 1 - time][direction]);
                b.write_indices(&Vec::from_iter(places.map(|row| (2 * row + direction) as u32)), rows);
                b.gather(sums, rows, gates, false);
                b.linear(hidden, recurrent, gates, Merge::ADD);
                b.lstm_cell(gates, cell, hidden);
                b.scatter(hidden, rows, out);
            }
        }
        out.reshape(2 * self.width);
    }
}
