//! Each architecture with random weights, and a piece of its usual work: to check or time a device with no download.
//!
//! A tiny model has awkward sizes. A full one has those of the default pipeline.

use anyhow::Result;
use serde_json::{Value, json};

use super::encoder::Slots;
use super::files::Tensors;
use super::llama::{self, Llama};
use super::siglip::Siglip;
use super::vits::{self, Vits};
use super::whisper::network::{self, DecoderInput, Network, Spectrogram};
use crate::compute::twins::{random, values};
use crate::compute::{Backend, PageTable, Pages, Precision, SamplingParams};
use crate::media::Pixels;
use crate::models::tokens::TokenBatch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Size {
    Full,
    Tiny,
}

impl Size {
    pub fn choose<T>(self, full: T, tiny: T) -> T {
        if self == Self::Full { full } else { tiny }
    }
}

/// Does the work, and gives what it made. A full-size model reads back no more than a server would.
pub type Trial<B> = Box<dyn FnMut(&mut B) -> Vec<Vec<f32>>>;

pub(super) fn whisper<B: Backend>(b: &mut B, size: Size, precision: Precision) -> Result<Network<B>> {
    let (width, layers, heads) = size.choose((512, 6, 8), (64, 2, 2));
    let config = json!({
        "model_type": "whisper", "vocab_size": size.choose(51_865, 101), "num_mel_bins": 80, "d_model": width,
        "encoder_layers": layers, "encoder_attention_heads": heads, "encoder_ffn_dim": size.choose(2048, 72),
        "decoder_layers": layers, "decoder_attention_heads": heads, "decoder_ffn_dim": size.choose(2048, 72),
    });
    Network::new(b, network::Config::from_json(&config)?, &Tensors::random(), precision)
}

/// Encodes a window of ten seconds, and decodes ten tokens.
pub fn hearing<B: Backend>(b: &mut B, size: Size, precision: Precision) -> Result<Trial<B>> {
    let (network, frames) = (whisper(b, size, precision)?, size.choose(1000, 74));
    let (mut slots, mut scratch, mut kv) = (Slots::default(), network::Scratch::default(), network.kv(b, 1));
    let window = Spectrogram { values: random(&mut fastrand::Rng::with_seed(1), 80 * frames, 1.0), frames };
    Ok(Box::new(move |b| {
        slots.encode_alone(b, &network, &window, &mut kv);
        let mut known = 0;
        let mut decode = |rows: usize| {
            let mut input = DecoderInput::default();
            input.push(0, window.rows(), known, &Vec::from_iter(known as u32..(known + rows) as u32));
            input.want_last();
            known += rows;
            network.decode(b, &input, &mut kv, &mut scratch);
            sample(b, &scratch.logits);
            if size == Size::Tiny { values(b, &scratch.logits) } else { Vec::new() }
        };
        size.choose(&[1, 3, 1, 1, 1, 1, 1, 1, 1, 1][..], &[6, 3, 1, 1]).iter().map(|&rows| decode(rows)).collect()
    }))
}

pub(super) fn siglip<B: Backend>(b: &mut B, size: Size, precision: Precision) -> Result<Siglip<B>> {
    let vision = json!({
        "hidden_size": size.choose(768, 40), "intermediate_size": size.choose(3072, 70), "image_size": size.choose(512, 24),
        "num_hidden_layers": size.choose(12, 2), "num_attention_heads": size.choose(12, 2), "patch_size": size.choose(16, 4),
    });
    let config = json!({"vision_config": vision, "scale_factor": size.choose(4, 2)});
    Siglip::new(b, &config, &Tensors::random(), precision, size.choose(960, 24))
}

pub(super) fn noisy_picture(rng: &mut fastrand::Rng, width: u32, height: u32) -> Pixels {
    Pixels { width, height, rgb: (0..3 * width * height).map(|_| rng.u8(..)).collect(), slices: Vec::new() }
}

/// Encodes one picture.
pub fn sight<B: Backend>(b: &mut B, size: Size, precision: Precision) -> Result<Trial<B>> {
    let (tower, side, mut slots) = (siglip(b, size, precision)?, size.choose(512, 24), Slots::default());
    let pixels = noisy_picture(&mut fastrand::Rng::with_seed(1), side, side);
    Ok(Box::new(move |b| {
        let seen = tower.embed(b, &mut slots, &pixels).expect("the picture is of the tower's size");
        vec![(0..seen.rows).flat_map(|row| seen.row(row)).copied().collect()]
    }))
}

/// Makes the first chunk of sound of a short clause.
pub fn voice<B: Backend>(b: &mut B, size: Size) -> Result<Trial<B>> {
    let (vits, mut scratch) = (Vits::untrained(b, size == Size::Tiny, Precision::F32)?, vits::Scratch::default());
    Ok(Box::new(move |b| {
        let mut made = vec![vits.first_sound(b, size.choose("The capital of France,", "Hi."), 28, &mut scratch)];
        made.extend((size == Size::Tiny).then(|| vits.raw_durations(b, &[5, 200, 7, 7, 31], &mut scratch)));
        made
    }))
}

pub struct Thinker<B: Backend> {
    pub llama: Llama<B>,
    kv: B::Kv,
    pages: Pages,
    sequences: Vec<PageTable>,
    scratch: llama::Scratch<B>,
}

impl<B: Backend> Thinker<B> {
    pub fn new(b: &mut B, size: Size, precision: Precision) -> Result<Self> {
        let config = json!({
            "model_type": "llama", "tie_word_embeddings": true,
            "hidden_size": size.choose(960, 128), "intermediate_size": size.choose(2560, 192),
            "num_hidden_layers": size.choose(32, 2), "num_attention_heads": size.choose(15, 6), "head_dim": size.choose(64, 32),
            "num_key_value_heads": size.choose(5, 2), "vocab_size": size.choose(49_280, 101),
        });
        Self::of(b, &config, size, precision)
    }

    pub(super) fn of(b: &mut B, config: &Value, size: Size, precision: Precision) -> Result<Self> {
        let llama = Llama::new(b, llama::Config::from_json(config)?, &Tensors::random(), precision)?;
        let count = size.choose(8 * 16, 512);
        let (kv, pages) = (b.kv(llama.kv_shape(), count), Pages::new(count));
        Ok(Self { llama, kv, pages, sequences: Vec::new(), scratch: Default::default() })
    }

    /// Cuts every sequence back to this many tokens.
    pub fn rewind(&mut self, tokens: usize) {
        self.sequences.iter_mut().for_each(|table| self.pages.truncate(table, tokens));
    }

    /// Adds this many tokens to each sequence, and chooses a token for each.
    pub fn step(&mut self, b: &mut B, rows: &[usize]) {
        let mut step = TokenBatch::default();
        self.sequences.resize_with(self.sequences.len().max(rows.len()), PageTable::default);
        for (table, &rows) in self.sequences.iter_mut().zip(rows) {
            let first = step.tokens.len() + table.len();
            step.tokens.extend((first..first + rows).map(|place| (place * 37 % 101) as u32));
            grow(&mut self.pages, table, rows);
            step.layout.push(rows, table);
            step.wanted.push(step.tokens.len() as u32 - 1);
        }
        self.llama.forward(b, &step, &mut self.kv, &mut self.scratch);
        sample(b, &self.scratch.logits);
    }
}

/// Reads prompts and decodes, alone and in batches.
pub fn thinker<B: Backend>(b: &mut B, size: Size, precision: Precision) -> Result<Trial<B>> {
    Thinker::new(b, size, precision).map(batches)
}

/// The same for a tiny Qwen3-MoE, whose middle layer has experts.
pub fn experts<B: Backend>(b: &mut B) -> Result<Trial<B>> {
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 3, "vocab_size": 101,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "decoder_sparse_step": 2,
        "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": true,
    });
    Thinker::of(b, &config, Size::Tiny, Precision::F32).map(batches)
}

fn batches<B: Backend>(mut thinker: Thinker<B>) -> Trial<B> {
    Box::new(move |b| {
        thinker.rewind(0);
        let step = |rows| {
            thinker.step(b, rows);
            values(b, &thinker.scratch.logits)
        };
        [&[35, 2][..], &[1, 1, 7], &[1, 1, 1], &[1, 1, 1], &[1]].map(step).into()
    })
}

fn grow(pages: &mut Pages, table: &mut PageTable, tokens: usize) {
    pages.extend(table, tokens, |_, _| {}).expect("a trial has the pages that it needs");
}

fn sample<B: Backend>(b: &mut B, logits: &B::Tensor) {
    b.sample(logits, std::iter::repeat(SamplingParams::default()), &mut Default::default());
}
