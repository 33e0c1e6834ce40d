//! The RNN-T that writes down the caller's words. It is small, and takes a varying number of steps in a frame, so it
//! runs on the CPU pool.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::compute::{Activation, Backend, Conv, ConvSpan, Cpu, Merge, Precision, Weights};
use crate::models::files::Tensors;
use crate::models::sections::ensure_in_range;

const MAX_PIECES_PER_FRAME: usize = 10;

type Matrix = <Cpu as Backend>::Matrix;
type Tensor = <Cpu as Backend>::Tensor;

#[derive(Clone)]
pub struct Config {
    pub prediction: Prediction,
    pub joint: Joint,
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Prediction {
    pred_hidden: usize,
    pred_rnn_layers: usize,
}

impl Default for Prediction {
    fn default() -> Self {
        Self { pred_hidden: 640, pred_rnn_layers: 2 }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Joint {
    jointnet: JointNet,
    /// Also the blank's number.
    num_classes: usize,
    vocabulary: Vec<String>,
}

#[derive(Clone, Deserialize)]
struct JointNet {
    joint_hidden: usize,
}

impl Default for Joint {
    fn default() -> Self {
        Self { jointnet: JointNet { joint_hidden: 640 }, num_classes: 1024, vocabulary: Vec::new() }
    }
}

pub struct Transducer {
    width: usize,
    blank: usize,
    pieces: Vec<String>,
    embeddings: Vec<f32>,
    /// For each layer's input, and for its own last output.
    lstm: Vec<[Matrix; 2]>,
    from_encoder: Matrix,
    from_lstm: Matrix,
    head: Matrix,
}

/// It moves only when a piece is written.
#[derive(Default)]
pub struct State {
    /// Each layer's output and cell.
    lstm: Vec<[Tensor; 2]>,
    predicted: Tensor,
}

impl Transducer {
    pub fn new(Config { prediction, joint }: &Config, encoder_width: usize, tensors: &Tensors) -> Result<Self> {
        let (width, hidden, blank) = (prediction.pred_hidden, joint.jointnet.joint_hidden, joint.num_classes);
        ensure_in_range("transducer", &[width, hidden, blank, prediction.pred_rnn_layers])?;
        ensure!([0, blank].contains(&joint.vocabulary.len()), "the transducer's vocabulary is not of its num_classes");
        let mut cpu = Cpu::on_this_thread();
        let mut pack = |weights: Weights| {
            let weights = if tensors.is_survey() {
                Weights { values: vec![0.0], bias: None, inputs: 1, ..weights }
            } else {
                weights
            };
            cpu.matrix(&weights, Precision::F32)
        };
        let mut lstm = Vec::new();
        for layer in 0..prediction.pred_rnn_layers {
            let mut half = |part: &str| {
                let name = |kind| format!("stt_model.rnnt_decoder.prediction.dec_rnn.lstm.{kind}_{part}_l{layer}");
                let (values, bias) = (
                    tensors.values(&name("weight"), &[4 * width, width])?,
                    tensors.values(&name("bias"), &[4 * width])?,
                );
                anyhow::Ok(pack(Weights {
                    values,
                    bias: Some(bias),
                    inputs: width,
                    taps: 1,
                    activation: Activation::None,
                }))
            };
            lstm.push([half("ih")?, half("hh")?]);
        }
        let mut linear = |name: &str, shape: [usize; 2]| {
            tensors.biased(&format!("stt_model.rnnt_joint.{name}"), &shape).map(&mut pack)
        };
        Ok(Self {
            width,
            blank,
            pieces: joint.vocabulary.iter().map(|piece| piece.replace("<unk>", "").replace('▁', " ")).collect(),
            embeddings: tensors.unbiased("stt_model.rnnt_decoder.prediction.embed", &[blank + 1, width])?.values,
            lstm,
            from_encoder: linear("enc", [hidden, encoder_width])?,
            from_lstm: linear("pred", [hidden, width])?,
            head: linear("joint_net.2", [blank + 1, hidden])?,
        })
    }

    fn predict(&self, cpu: &mut Cpu, input: &[f32], state: &mut State) {
        let (mut x, mut gates) = (cpu.tensor(input, self.width), Tensor::default());
        for ([from_input, from_hidden], [hidden, cell]) in self.lstm.iter().zip(&mut state.lstm) {
            cpu.linear(&x, from_input, &mut gates, Merge::SET);
            cpu.linear(hidden, from_hidden, &mut gates, Merge::ADD);
            cpu.lstm_cell(&gates, cell, hidden);
            cpu.write(hidden, self.width, &mut x);
        }
        cpu.linear(&x, &self.from_lstm, &mut state.predicted, Merge::SET);
    }

    /// The words, or parts of words, that one row of the encoder adds.
    pub fn hear(&self, encoded: &[f32], state: &mut State) -> String {
        let (cpu, mut text) = (&mut Cpu::on_this_thread(), String::new());
        if state.lstm.is_empty() {
            let zeros = vec![0.0; self.width];
            state.lstm = self.lstm.iter().map(|_| [(); 2].map(|()| cpu.tensor(&zeros, self.width))).collect();
            self.predict(cpu, &zeros, state);
        }
        let (encoded, [mut joint, mut logits]) = (cpu.tensor(encoded, encoded.len()), <[Tensor; 2]>::default());
        for _ in 0..MAX_PIECES_PER_FRAME {
            cpu.linear(&encoded, &self.from_encoder, &mut joint, Merge::plus(&state.predicted));
            let row = [ConvSpan::same(0..1, 1, 1)];
            cpu.conv(&joint, &self.head, &Conv { leak: 0.0, ..Conv::over(&row) }, &mut logits, Merge::SET);
            let best = (0..self.blank).filter(|&piece| logits[piece] > logits[self.blank]);
            let Some(piece) = best.max_by(|&a, &b| logits[a].total_cmp(&logits[b])) else { break };
            text.extend(self.pieces.get(piece).map(String::as_str));
            self.predict(cpu, &self.embeddings[piece * self.width..][..self.width], state);
        }
        text
    }
}
