//! The transducer's networks: an LSTM over the tokens so far, and the joint that weighs what follows at one frame.

use std::sync::Arc;

use anyhow::Result;
use derive_where::derive_where;

use super::Config;
use crate::compute::{Activation, Backend, Conv, ConvSpan, Merge, Precision, Samples, SamplingParams, Weights};
use crate::models::files::Tensors;

/// Taken from the durations' logits, which follow the tokens' in one row, so that they take no share of its softmax.
const DURATION_OFFSET: f32 = 1000.0;

pub struct Transducer<B: Backend> {
    width: usize,
    from_encoder: B::Matrix,
    embeddings: B::Matrix,
    /// For each layer's input, and for its own last output.
    lstm: Vec<[B::Matrix; 2]>,
    from_lstm: B::Matrix,
    head: B::Matrix,
}

/// Each layer's output and cell. Empty stands for zeros. The host keeps it, so that a search can fork it at no cost.
pub type LstmState = Arc<[f32]>;

pub struct Row<'a> {
    /// From before `token`.
    pub state: &'a LstmState,
    pub token: u32,
    /// One of those of [`Transducer::frames`].
    pub frame: &'a [f32],
    pub sampling: SamplingParams<'a>,
}

#[derive_where(Default)]
pub struct Scratch<B: Backend> {
    states: B::Tensor,
    x: B::Tensor,
    hidden: B::Tensor,
    cell: B::Tensor,
    gates: B::Tensor,
    joint: B::Tensor,
    pub logits: B::Tensor,
    indices: [B::Indices; 2],
    pub samples: Samples,
}

impl<B: Backend> Transducer<B> {
    pub fn new(b: &mut B, config: &Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let Config { decoder_hidden_size: width, vocab_size, .. } = *config;
        let plain = |b: &mut B, name: &str, bias: Option<&str>, outputs: usize| {
            tensors.matrix(b, name, precision, || {
                let bias = bias.map(|name| tensors.values(name, &[outputs])).transpose()?;
                let values = tensors.values(name, &[outputs, width])?;
                Ok(Weights { values, bias, inputs: width, taps: 1, activation: Activation::None })
            })
        };
        let mut lstm = Vec::new();
        for layer in 0..config.num_decoder_layers {
            let mut half = |part: &str| {
                let [weight, bias] = ["weight", "bias"].map(|kind| format!("decoder.lstm.{kind}_{part}_l{layer}"));
                plain(b, &weight, Some(&bias), 4 * width)
            };
            lstm.push([half("ih")?, half("hh")?]);
        }
        let linear = |b: &mut B, name: &str, inputs| {
            tensors.joined(b, &[(name.into(), width)], inputs, Activation::None, precision)
        };
        Ok(Self {
            width,
            from_encoder: linear(b, "encoder_projector", config.encoder_config.hidden_size)?,
            embeddings: plain(b, "decoder.embedding.weight", None, vocab_size)?,
            lstm,
            from_lstm: linear(b, "decoder.decoder_projector", width)?,
            head: tensors.matrix(b, "joint.head", precision, || {
                let outputs = vocab_size + config.durations.len();
                let mut head = tensors.linear("joint.head", outputs, width)?;
                let bias = head.bias.get_or_insert_with(|| vec![0.0; outputs]);
                bias.iter_mut().skip(vocab_size).for_each(|bias| *bias -= DURATION_OFFSET);
                Ok(head)
            })?,
        })
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// What the joint takes of each row of the encoder's output. It waits for the device.
    pub fn frames(&self, b: &mut B, encoded: &B::Tensor, s: &mut Scratch<B>) -> Vec<f32> {
        let mut frames = Vec::new();
        b.linear(encoded, &self.from_encoder, &mut s.joint, Merge::SET);
        b.read(&s.joint, &mut frames);
        frames
    }

    /// Fills [`Scratch::samples`], and gives each row's state after its token, with one wait for the device.
    pub fn step(&self, b: &mut B, rows: &[Row], s: &mut Scratch<B>) -> Vec<LstmState> {
        let parts = 2 * self.lstm.len();
        let mut states = vec![0.0; rows.len() * parts * self.width];
        for (own, row) in states.chunks_mut(parts * self.width).zip(rows) {
            own[..row.state.len()].copy_from_slice(row.state);
        }
        b.write(&states, self.width, &mut s.states);
        b.write_indices(&Vec::from_iter(rows.iter().map(|row| row.token)), &mut s.indices[0]);
        b.embed(&self.embeddings, &s.indices[0], &mut s.x);
        for (layer, [from_input, from_hidden]) in self.lstm.iter().enumerate() {
            for (part, (indices, out)) in (2 * layer..).zip(s.indices.iter_mut().zip([&mut s.hidden, &mut s.cell])) {
                b.write_indices(&Vec::from_iter((0..rows.len()).map(|row| (row * parts + part) as u32)), indices);
                b.gather(&s.states, indices, out, false);
            }
            b.linear(&s.x, from_input, &mut s.gates, Merge::SET);
            b.linear(&s.hidden, from_hidden, &mut s.gates, Merge::ADD);
            b.lstm_cell(&s.gates, &mut s.cell, &mut s.x);
            b.scatter(&s.x, &s.indices[0], &mut s.states);
            b.scatter(&s.cell, &s.indices[1], &mut s.states);
        }
        b.write(&Vec::from_iter(rows.iter().flat_map(|row| row.frame).copied()), self.width, &mut s.joint);
        b.linear(&s.x, &self.from_lstm, &mut s.joint, Merge::ADD);
        let all = [ConvSpan::same(0..rows.len(), 1, 1)];
        b.conv(&s.joint, &self.head, &Conv { leak: 0.0, ..Conv::over(&all) }, &mut s.logits, Merge::SET);
        b.begin_read(&s.states);
        b.sample(&s.logits, rows.iter().map(|row| row.sampling), &mut s.samples);
        b.finish_read(&s.states, &mut states);
        states.chunks(parts * self.width).map(Arc::from).collect()
    }
}
