//! The experts of a layer as Qwen3-VL stores them: one tensor of every gate and up projection, and one of every down.

use anyhow::Result;

use crate::compute::{Activation, Backend, Precision, Weights};
use crate::models::files::Tensors;

const BAND: usize = 16;

pub struct FusedExperts<'a> {
    tensors: &'a Tensors,
    /// Each tensor's name, and its number of experts, outputs and inputs.
    halves: [(String, [usize; 3]); 2],
    /// The published checkpoints have a row for each input. Those that transformers 5 saves have one for each output.
    is_transposed: bool,
}

impl<'a> FusedExperts<'a> {
    pub fn new(tensors: &'a Tensors, prefix: &str, experts: usize, width: usize, hidden: usize) -> Self {
        let halves = [
            (format!("{prefix}.gate_up_proj"), [experts, 2 * hidden, width]),
            (format!("{prefix}.down_proj"), [experts, width, hidden]),
        ];
        // Either may be square, but never both.
        let is_transposed = halves
            .iter()
            .all(|(name, [experts, outputs, inputs])| tensors.shape(name) == Some(&[*experts, *inputs, *outputs][..]));
        Self { tensors, halves, is_transposed }
    }

    /// One expert's gate and up projections, and then its down projection.
    pub fn load<B: Backend>(&self, b: &mut B, expert: usize, precision: Precision) -> Result<[B::Matrix; 2]> {
        let mut half = |index: usize, activation| {
            let (name, shape) = &self.halves[index];
            self.tensors.matrix(b, &format!("{name}.{expert}"), precision, || {
                Ok(Weights {
                    values: self.read(name, *shape, expert)?,
                    bias: None,
                    inputs: shape[2],
                    taps: 1,
                    activation,
                })
            })
        };
        Ok([half(0, Activation::SwiGlu)?, half(1, Activation::None)?])
    }

    fn read(&self, name: &str, shape @ [experts, outputs, inputs]: [usize; 3], expert: usize) -> Result<Vec<f32>> {
        if !self.is_transposed {
            return self.tensors.slice(name, &shape, expert);
        }
        let stored = self.tensors.slice(name, &[experts, inputs, outputs], expert)?;
        let mut values = vec![0.0; stored.len()];
        // A few rows at a time, which stay in the cache while they are read down.
        for (band, rows) in stored.chunks(BAND * outputs).enumerate() {
            for (output, row) in values.chunks_mut(inputs).enumerate() {
                let column = rows[output..].iter().step_by(outputs);
                row[band * BAND..].iter_mut().zip(column).for_each(|(value, stored)| *value = *stored);
            }
        }
        Ok(values)
    }
}
