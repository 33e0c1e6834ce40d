//! Whisper's encoder and decoder.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use derive_where::derive_where;
use serde::Deserialize;
use serde_json::Value;

use crate::compute::{
    Activation, Attention, Backend, Conv, ConvSpan, KvShape, Layout, Merge, Norm, PAGE_TOKENS, PageTable, Precision,
};
use crate::media::Mel;
use crate::models::encoder::{
    self, Encoder, FLOAT_COST, FeedForward, Layer, Outline, Part, Piece, SelfAttention, Stack, Tile,
};
use crate::models::files::{Tensors, read_json};
use crate::models::hub::Checkpoint;

/// The encoder's positions in its full window of 30 seconds.
const AUDIO_POSITIONS: usize = 1500;
pub const TEXT_POSITIONS: usize = 448;
/// A slot's pages of the decoder's cache hold a window of audio, and then its text.
const AUDIO_PAGES: usize = AUDIO_POSITIONS.div_ceil(PAGE_TOKENS);
const SLOT_PAGES: usize = AUDIO_PAGES + TEXT_POSITIONS.div_ceil(PAGE_TOKENS);
pub const SLOT_TOKENS: usize = SLOT_PAGES * PAGE_TOKENS;
const EPSILON: f32 = 1e-5;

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
    convs: [B::Matrix; 2],
    audio_positions: B::Tensor,
    encoder: Vec<Layer<B>>,
    encoder_norm: Norm<B::Tensor>,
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
        self.frames / 2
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
        let stack =
            |hidden| Stack { tensors, width, hidden, epsilon: EPSILON, activation: Activation::Gelu, precision };
        let halves = |b: &mut B, layer: &str, hidden: usize| -> Result<_> {
            let (stack, attention) = (stack(hidden), format!("{layer}.self_attn"));
            Ok((
                SelfAttention::load(b, stack, &format!("{attention}_layer_norm"), &attention)?,
                FeedForward::load(b, stack, &format!("{layer}.final_layer_norm"), layer)?,
            ))
        };
        let decoder_layer = |b: &mut B, layer: &str| -> Result<_> {
            let (attention, feed_forward) = halves(b, layer, config.decoder_ffn_dim)?;
            let (stack, name) = (stack(config.decoder_ffn_dim), format!("{layer}.encoder_attn"));
            let cross = CrossAttention {
                norm: tensors.norm(b, &format!("{layer}.encoder_attn_layer_norm"), width, EPSILON)?,
                query: stack.projections(b, &name, &["q"])?,
                key_and_value: stack.projections(b, &name, &["k", "v"])?,
                out: stack.projections(b, &name, &["out"])?,
            };
            Ok((attention, cross, feed_forward))
        };
        let conv = |name, inputs| tensors.conv(name, width, inputs, 3).map(|conv| conv.with(Activation::Gelu));
        let positions = |side, count| tensors.values(&format!("model.{side}.embed_positions.weight"), &[count, width]);
        Ok(Self {
            outline: Outline {
                width,
                hidden: config.encoder_ffn_dim,
                heads: config.encoder_attention_heads,
                granule: 1,
                stem_cost: 6 * width * (2 * config.num_mel_bins * FLOAT_COST + width),
                splits_stem: false,
                outputs: vec![config.encoder_layers - 1; config.decoder_layers],
                output_cost: 4 * width * width,
                is_read: false,
                max_windows: usize::MAX,
            },
            convs: [
                // Small, and its inputs are not yet normalised.
                b.matrix(&conv("model.encoder.conv1", config.num_mel_bins)?, precision.at_least_f32()),
                tensors.matrix(b, "model.encoder.conv2", precision, || conv("model.encoder.conv2", width))?,
            ],
            audio_positions: b.tensor(&positions("encoder", AUDIO_POSITIONS)?, width),
            encoder: (0..config.encoder_layers)
                .map(|index| halves(b, &format!("model.encoder.layers.{index}"), config.encoder_ffn_dim))
                .collect::<Result<_>>()?,
            encoder_norm: tensors.norm(b, "model.encoder.layer_norm", width, EPSILON)?,
            embeddings: tensors.joined(
                b,
                &[("model.decoder.embed_tokens".into(), config.vocab_size)],
                width,
                Activation::None,
                precision,
            )?,
            text_positions: b.tensor(&positions("decoder", TEXT_POSITIONS)?, width),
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
        &self.encoder
    }

    fn rows(&self, window: &Spectrogram) -> usize {
        window.rows()
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Spectrogram>], _: Part, tile: &mut Tile<B>, s: &mut encoder::Scratch<B>) {
        let (bins, mut mel, mut frames) = (self.config.num_mel_bins, Vec::new(), 0);
        let (mut first, mut second) = (Vec::new(), Vec::new());
        for Piece { window, rows, .. } in pieces {
            // Each convolution reads one row to either side, and the second has a stride of two.
            let made = (2 * rows.start).saturating_sub(1)..2 * rows.end;
            let read = made.start.saturating_sub(1)..window.frames.min(made.end + 1);
            let span = |top: usize, held: &Range<usize>, centre: usize, rows: usize, skip: usize| ConvSpan {
                first: (top + centre - held.start).cast_signed() - 1,
                valid: top..top + held.len(),
                rows,
                skip,
            };
            first.push(span(mel.len() / bins, &read, made.start, made.len(), 0));
            second.push(span(frames, &made, 2 * rows.start, rows.len(), rows.start));
            mel.extend(&window.values[read.start * bins..read.end * bins]);
            frames += made.len();
        }
        b.write(&mel, bins, &mut s.normed);
        b.conv(&s.normed, &self.convs[0], &Conv::over(&first), &mut s.wide, Merge::SET);
        let halving = Conv { stride: 2, ..Conv::over(&second) };
        b.conv(&s.wide, &self.convs[1], &halving, &mut tile.x, Merge::plus(&self.audio_positions));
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
            b.norm(&tile.x, &self.encoder_norm, Activation::None, &mut tile.out, false);
        }
        b.linear(&tile.out, &self.decoder[layer].1.key_and_value, &mut s.wide, Merge::SET);
        b.store_kv(&mut s.wide, None, &tile.stored, kv, layer);
    }
}
