//! Whisper's encoder and decoder.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use derive_where::derive_where;
use serde::Deserialize;
use serde_json::Value;

use super::trunk::{self, AUDIO_POSITIONS, EPSILON, Excerpt, Trunk, TrunkConfig};
use crate::compute::{Activation, Attention, Backend, KvShape, Layout, Merge, Norm, PAGE_TOKENS, PageTable, Precision};
use crate::media::Mel;
use crate::models::encoder::{
    self, Encoder, FLOAT_COST, FeedForward, Layer, Outline, Part, Piece, SelfAttention, Stack, Tile,
};
use crate::models::files::{Tensors, read_json};
use crate::models::hub::Checkpoint;

pub const TEXT_POSITIONS: usize = 448;
/// A slot's pages of the decoder's cache hold a window of audio, and then its text.
const AUDIO_PAGES: usize = AUDIO_POSITIONS.div_ceil(PAGE_TOKENS);
const SLOT_PAGES: usize = AUDIO_PAGES + TEXT_POSITIONS.div_ceil(PAGE_TOKENS);
pub const SLOT_TOKENS: usize = SLOT_PAGES * PAGE_TOKENS;

#[derive(Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub num_mel_bins: usize,
    pub d_model: usize,
    encoder_layers: usize,
    encoder_attention_heads: usize,
    encoder_ffn_dim: usize,
    decoder_layers: usize,
    decoder_attention_heads: usize,
    decoder_ffn_dim: usize,
}

impl Config {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        Self::from_json(&read_json(&checkpoint.file("config.json")?)?)
    }

    pub fn kv_shape(&self) -> KvShape {
        let heads = self.decoder_attention_heads;
        KvShape { layers: self.decoder_layers, heads, head_dim: self.d_model / heads }
    }

    pub fn from_json(json: &Value) -> Result<Self> {
        let config: Self = serde_path_to_error::deserialize(json).context("cannot understand config.json")?;
        for heads in [config.encoder_attention_heads, config.decoder_attention_heads] {
            let width = config.d_model;
            ensure!(width > 0 && width.is_multiple_of(heads), "a width of {width} does not divide into {heads} heads");
        }
        ensure!(config.encoder_layers > 0 && config.decoder_layers > 0, "config.json gives it no layers");
        Ok(config)
    }
}

pub struct Network<B: Backend> {
    pub config: Config,
    outline: Outline,
    encoder: Trunk<B>,
    embeddings: B::Matrix,
    text_positions: B::Tensor,
    decoder: Vec<(SelfAttention<B>, CrossAttention<B>, FeedForward<B>)>,
    decoder_norm: Norm<B::Tensor>,
}

struct CrossAttention<B: Backend> {
    norm: Norm<B::Tensor>,
    query: B::Matrix,
    key_and_value: B::Matrix,
    out: B::Matrix,
}

/// A window of audio, by frame.
pub struct Spectrogram {
    pub values: Vec<f32>,
    pub frames: usize,
}

impl Spectrogram {
    pub fn new(mel: &Mel, samples: &[f32], frames: usize) -> Self {
        Self { values: mel.compute(samples, frames), frames }
    }

    /// In the encoder.
    pub fn rows(&self) -> usize {
        self.frames.div_ceil(2)
    }

    pub fn excerpt(&self, rows: &Range<usize>) -> Excerpt<'_> {
        Excerpt { mel: &self.values, rows: rows.clone(), position: rows.start }
    }
}

/// The new tokens of several transcripts.
#[derive(Default)]
pub struct DecoderInput {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    text: Layout,
    /// The same rows, over the pages of each transcript's audio.
    audio: Layout,
    /// The rows that get logits.
    pub wanted: Vec<u32>,
}

impl DecoderInput {
    /// Adds tokens to the `known` ones of a slot, whose window has `audio_rows`.
    pub fn push(&mut self, slot: usize, audio_rows: usize, known: usize, tokens: &[u32]) {
        self.tokens.extend(tokens);
        self.positions.extend(known as u32..(known + tokens.len()) as u32);
        self.text.push(tokens.len(), &PageTable::contiguous(slot * SLOT_PAGES + AUDIO_PAGES, known + tokens.len()));
        self.audio.push(tokens.len(), &PageTable::contiguous(slot * SLOT_PAGES, audio_rows));
    }

    pub fn want_last(&mut self) {
        self.wanted.push(self.tokens.len() as u32 - 1);
    }
}

/// For the decoder.
#[derive_where(Default)]
pub struct Scratch<B: Backend> {
    layer: encoder::Scratch<B>,
    /// The tokens, their positions, and the rows that are wanted.
    indices: [B::Indices; 3],
    text: B::Batch,
    audio: B::Batch,
    x: B::Tensor,
    pub logits: B::Tensor,
    /// Those of the alignment heads, for every row, if they were asked for.
    pub queries: B::Tensor,
}

impl<B: Backend> Network<B> {
    pub fn new(b: &mut B, config: Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let width = config.d_model;
        let (hidden, activation) = (config.decoder_ffn_dim, Activation::Gelu);
        let stack = Stack { tensors, width, hidden, epsilon: EPSILON, activation, precision };
        let decoder_layer = |b: &mut B, layer: &str| -> Result<_> {
            let ((attention, feed_forward), name) = (trunk::layer(b, stack, layer)?, format!("{layer}.encoder_attn"));
            let cross = CrossAttention {
                norm: tensors.norm(b, &format!("{layer}.encoder_attn_layer_norm"), width, EPSILON)?,
                query: stack.projections(b, &name, &["q"])?,
                key_and_value: stack.projections(b, &name, &["k", "v"])?,
                out: stack.projections(b, &name, &["out"])?,
            };
            Ok((attention, cross, feed_forward))
        };
        let Config { num_mel_bins, d_model, encoder_layers, encoder_attention_heads, encoder_ffn_dim, .. } = config;
        let sizes = TrunkConfig { num_mel_bins, d_model, encoder_layers, encoder_attention_heads, encoder_ffn_dim };
        let encoder = Trunk::new(b, sizes, (tensors, "model.encoder"), precision)?;
        let positions = tensors.values("model.decoder.embed_positions.weight", &[TEXT_POSITIONS, width])?;
        Ok(Self {
            outline: encoder.outline(config.decoder_layers, 4 * width * width),
            encoder,
            embeddings: tensors.joined(
                b,
                &[("model.decoder.embed_tokens".into(), config.vocab_size)],
                width,
                Activation::None,
                precision,
            )?,
            text_positions: b.tensor(&positions, width),
            decoder: (0..config.decoder_layers)
                .map(|index| decoder_layer(b, &format!("model.decoder.layers.{index}")))
                .collect::<Result<_>>()?,
            decoder_norm: tensors.norm(b, "model.decoder.layer_norm", width, EPSILON)?,
            config,
        })
    }

    /// The decoder's cache, which holds the pages of both text and audio.
    pub fn kv(&self, b: &mut B, slots: usize) -> B::Kv {
        b.kv(self.config.kv_shape(), slots * SLOT_PAGES)
    }

    /// Of one token in the decoder, in the units of [`encoder::STEP_COST`].
    pub fn token_cost(&self, audio_rows: usize) -> usize {
        let Config { d_model: width, decoder_ffn_dim: hidden, .. } = self.config;
        self.decoder.len() * width * (12 * width + 4 * hidden + 4 * audio_rows * FLOAT_COST)
    }

    /// Leaves the logits of the wanted rows in `s`.
    pub fn decode(&self, b: &mut B, input: &DecoderInput, kv: &mut B::Kv, s: &mut Scratch<B>) {
        self.decode_with_queries(b, input, &[], kv, s);
    }

    /// Also sums the products of these layers' inputs to cross-attention with these matrices, as [`Scratch::queries`].
    pub fn decode_with_queries(
        &self,
        b: &mut B,
        input: &DecoderInput,
        queries: &[(usize, B::Matrix)],
        kv: &mut B::Kv,
        s: &mut Scratch<B>,
    ) {
        b.write_batch(&input.text, &mut s.text);
        b.write_batch(&input.audio, &mut s.audio);
        for (values, indices) in [&input.tokens, &input.positions, &input.wanted].into_iter().zip(&mut s.indices) {
            b.write_indices(values, indices);
        }
        b.padded(input.text.only_decodes(), |b| self.run_decoder(b, queries, kv, s));
    }

    fn run_decoder(&self, b: &mut B, queries: &[(usize, B::Matrix)], kv: &mut B::Kv, s: &mut Scratch<B>) {
        let [tokens, positions, wanted] = &s.indices;
        b.embed(&self.embeddings, tokens, &mut s.x);
        b.gather(&self.text_positions, positions, &mut s.x, true);
        let (heads, t) = (self.config.decoder_attention_heads, &mut s.layer);
        for (layer, (attention, cross, feed_forward)) in self.decoder.iter().enumerate() {
            attention.add_to(b, &mut s.x, &Attention { layer, heads, causal: true, relative: None }, &s.text, kv, t);
            if let Some(index) = queries.iter().position(|(own, _)| *own == layer) {
                b.norm(&s.x, &cross.norm, Activation::None, &mut t.normed, false);
                b.linear(&t.normed, &queries[index].1, &mut s.queries, Merge { accumulate: index > 0, skip: None });
            }
            b.normed_linear(&s.x, &cross.norm, &mut t.normed, &cross.query, &mut t.wide);
            let whole_window = Attention { layer, heads, causal: false, relative: None };
            b.attend(&t.wide, &whole_window, &s.audio, kv, &mut t.attended);
            b.linear(&t.attended, &cross.out, &mut s.x, Merge::ADD);
            feed_forward.add_to(b, &mut s.x, t);
        }
        b.gather(&s.x, wanted, &mut t.attended, false);
        b.normed_linear(&t.attended, &self.decoder_norm, &mut t.normed, &self.embeddings, &mut s.logits);
    }
}

/// Its outputs are the keys and values that each layer of the decoder attends to.
impl<B: Backend> Encoder<B> for Network<B> {
    type Window = Spectrogram;
    type Target = B::Kv;

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        &self.encoder.layers
    }

    fn rows(&self, window: &Spectrogram) -> usize {
        window.rows()
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Spectrogram>], _: Part, tile: &mut Tile<B>, s: &mut encoder::Scratch<B>) {
        let excerpts = pieces.iter().map(|own| own.window.excerpt(&own.rows));
        self.encoder.stem(b, excerpts, &mut tile.x, s);
    }

    fn output(
        &self,
        b: &mut B,
        layer: usize,
        pieces: &[Piece<Spectrogram>],
        tile: &mut Tile<B>,
        s: &mut encoder::Scratch<B>,
        kv: &mut B::Kv,
    ) {
        if layer == 0 {
            let mut layout = Layout::default();
            for Piece { rows, slot, .. } in pieces {
                layout.push(rows.len(), &PageTable::contiguous(slot * SLOT_PAGES, rows.end));
            }
            b.write_batch(&layout, &mut tile.stored);
            b.norm(&tile.x, &self.encoder.norm, Activation::None, &mut tile.out, false);
        }
        b.linear(&tile.out, &self.decoder[layer].1.key_and_value, &mut s.wide, Merge::SET);
        b.store_kv(&mut s.wide, None, &tile.stored, kv, layer);
    }
}
