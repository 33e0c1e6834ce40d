//! Smart Turn v3.2 (<https://github.com/pipecat-ai/smart-turn>, BSD-2-Clause), which is built into the binary. It hears
//! whether a speaker has finished, with Whisper tiny's encoder and a classifier.

use std::sync::LazyLock;

use anyhow::Result;

use super::encoder::{FeedForward, Layer, Scratch, SelfAttention, Stack};
use super::files::Tensors;
use crate::compute::{
    Activation, Attention, Backend, Conv, ConvSpan, Cpu, KvShape, Layout, Merge, Norm, PAGE_TOKENS, PageTable,
    Precision,
};
use crate::media::{MODEL_RATE, Mel};

/// It hears the last eight seconds.
const WINDOW: usize = 8 * MODEL_RATE as usize;
const FRAMES: usize = 800;
const ROWS: usize = FRAMES / 2;
const BINS: usize = 80;
const WIDTH: usize = 384;
const HEADS: usize = 6;
const LAYERS: usize = 4;
const EPSILON: f32 = 1e-5;

struct Network<B: Backend> {
    mel: Mel,
    convs: [B::Matrix; 2],
    positions: B::Tensor,
    layers: Vec<Layer<B>>,
    norm: Norm<B::Tensor>,
    /// These score each row for its share of the mean.
    pooling: [B::Matrix; 2],
    classifier: [B::Matrix; 3],
    classifier_norm: Norm<B::Tensor>,
}

static NETWORK: LazyLock<Network<Cpu>> =
    LazyLock::new(|| Network::new(&mut Cpu::on_this_thread(), Precision::Int8).expect("it is built in"));

/// Otherwise the first caller to need it would wait while it is unpacked.
pub fn load() {
    LazyLock::force(&NETWORK);
}

/// The probability that this 16 kHz speech ends a turn. It takes this thread for some tens of milliseconds.
pub fn sounds_finished(samples: &[f32]) -> f32 {
    NETWORK.run(&mut Cpu::on_this_thread(), samples)
}

impl<B: Backend> Network<B> {
    fn new(b: &mut B, precision: Precision) -> Result<Self> {
        let tensors = &Tensors::embedded(include_bytes!("weights.safetensors.zst"))?;
        let stack = Stack {
            tensors,
            width: WIDTH,
            hidden: 4 * WIDTH,
            epsilon: EPSILON,
            activation: Activation::Gelu,
            precision,
        };
        let layer = |b: &mut B, layer: String| -> Result<_> {
            let attention = format!("{layer}.self_attn");
            Ok((
                SelfAttention::load(b, stack, &format!("{attention}_layer_norm"), &attention)?,
                FeedForward::load(b, stack, &format!("{layer}.final_layer_norm"), &layer)?,
            ))
        };
        let conv = |name, inputs| tensors.conv(name, WIDTH, inputs, 3).map(|conv| conv.with(Activation::Gelu));
        let linear = |b: &mut B, name, outputs, inputs, activation| -> Result<_> {
            Ok(b.matrix(&tensors.linear(name, outputs, inputs)?.with(activation), precision.at_least_int16()))
        };
        Ok(Self {
            mel: Mel::new(BINS),
            convs: [
                b.matrix(&conv("encoder.conv1", BINS)?, precision.at_least_int16()),
                b.matrix(&conv("encoder.conv2", WIDTH)?, precision),
            ],
            positions: b.tensor(&tensors.values("encoder.embed_positions.weight", &[ROWS, WIDTH])?, WIDTH),
            layers: (0..LAYERS).map(|index| layer(b, format!("encoder.layers.{index}"))).collect::<Result<_>>()?,
            norm: tensors.norm(b, "encoder.layer_norm", WIDTH, EPSILON)?,
            pooling: [
                linear(b, "pool_attention.0", 256, WIDTH, Activation::Tanh)?,
                linear(b, "pool_attention.2", 1, 256, Activation::None)?,
            ],
            classifier: [
                linear(b, "classifier.0", 256, WIDTH, Activation::None)?,
                linear(b, "classifier.4", 64, 256, Activation::Gelu)?,
                linear(b, "classifier.6", 1, 64, Activation::None)?,
            ],
            classifier_norm: tensors.norm(b, "classifier.1", 256, EPSILON)?,
        })
    }

    fn run(&self, b: &mut B, samples: &[f32]) -> f32 {
        let (mut x, mut s) = (b.tensor(&self.mel.compute(&window(samples), FRAMES), BINS), Scratch::<B>::default());
        b.conv(&x, &self.convs[0], &Conv::over(&[ConvSpan::same(0..FRAMES, 3, 1)]), &mut s.wide, Merge::SET);
        let halved = [ConvSpan { rows: ROWS, ..ConvSpan::same(0..FRAMES, 3, 1) }];
        b.conv(
            &s.wide,
            &self.convs[1],
            &Conv { stride: 2, ..Conv::over(&halved) },
            &mut x,
            Merge::plus(&self.positions),
        );

        // No layer needs another's keys, so all of them use the same pages.
        let mut kv = b.kv(KvShape { layers: 1, heads: HEADS, head_dim: WIDTH / HEADS }, ROWS.div_ceil(PAGE_TOKENS));
        let (mut layout, mut batch) = (Layout::default(), B::Batch::default());
        layout.push(ROWS, &PageTable::contiguous(0, ROWS));
        b.write_batch(&layout, &mut batch);
        for (attention, feed_forward) in &self.layers {
            let whole = Attention { layer: 0, heads: HEADS, causal: false, relative: None };
            attention.add_to(b, &mut x, &whole, &batch, &mut kv, &mut s);
            feed_forward.add_to(b, &mut x, &mut s);
        }
        b.norm(&x, &self.norm, Activation::None, &mut s.normed, false);
        b.linear(&s.normed, &self.pooling[0], &mut s.wide, Merge::SET);
        b.linear(&s.wide, &self.pooling[1], &mut x, Merge::SET);

        let (mut rows, mut scores) = (Vec::new(), Vec::new());
        b.read(&s.normed, &mut rows);
        b.read(&x, &mut scores);
        b.write(&pool(&rows, &scores), WIDTH, &mut x);
        b.linear(&x, &self.classifier[0], &mut s.wide, Merge::SET);
        b.norm(&s.wide, &self.classifier_norm, Activation::Gelu, &mut s.normed, false);
        b.linear(&s.normed, &self.classifier[1], &mut s.wide, Merge::SET);
        b.linear(&s.wide, &self.classifier[2], &mut x, Merge::SET);
        b.read(&x, &mut scores);
        1.0 / (1.0 + (-scores[0]).exp())
    }
}

/// The latest samples after any silence that is needed, with zero mean and unit variance.
fn window(samples: &[f32]) -> Vec<f32> {
    let latest = &samples[samples.len().saturating_sub(WINDOW)..];
    let padded = [&vec![0.0; WINDOW - latest.len()], latest].concat();
    let mean = padded.iter().sum::<f32>() / WINDOW as f32;
    let variance = padded.iter().map(|sample| (sample - mean).powi(2)).sum::<f32>() / WINDOW as f32;
    padded.iter().map(|sample| (sample - mean) / (variance + 1e-7).sqrt()).collect()
}

/// The mean of the rows, weighted by the softmax of their scores.
fn pool(rows: &[f32], scores: &[f32]) -> [f32; WIDTH] {
    let top = scores.iter().copied().fold(f32::MIN, f32::max);
    let (mut mean, total) = ([0.0; WIDTH], scores.iter().map(|score| (score - top).exp()).sum::<f32>());
    for (row, score) in rows.chunks(WIDTH).zip(scores) {
        let share = (score - top).exp() / total;
        mean.iter_mut().zip(row).for_each(|(mean, value)| *mean += share * value);
    }
    mean
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::media::read_audio;
    use crate::models::files::read_json;
    use crate::models::parity::{cpu, fixture};

    #[test]
    fn it_gives_what_onnxruntime_does() {
        let (wanted, b): (BTreeMap<String, f32>, _) = (read_json(&fixture("smart-turn.json")).unwrap(), &mut cpu());
        let exact = Network::new(b, Precision::F32).unwrap();
        let odds = |probability: f32| (probability / (1.0 - probability)).ln();
        for (name, wanted) in &wanted {
            let samples = read_audio(&fixture(&format!("speech/{name}.flac")), MODEL_RATE).unwrap();
            let found = [exact.run(b, &samples), sounds_finished(&samples)];
            let [exact, rounded] = found.map(|found| (odds(found) - odds(*wanted)).abs());
            assert!(exact < 0.05 && rounded < 0.5, "{name}: {found:?}, and not {wanted}");
        }
        assert!(wanted["name"] > 0.5 && wanted["unfinished"] < 0.5);
    }
}
