//! The audio encoder. Convolutions shrink each second of spectrogram to 13 tokens, which then attend to one another
//! within windows of a few seconds.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::compute::{Activation, Backend, Merge, Norm, Precision, Shape, Weights};
use crate::media::Mel;
use crate::models::embeddings::{Embeddings, Modality};
use crate::models::encoder::{
    Embedder, Encoder, FLOAT_COST, FeedForward, Layer, MediaEncoder, Outline, Part, Piece, Scratch, SelfAttention,
    Stack, Tile,
};
use crate::models::error::ModelError;
use crate::models::files::{Tensors, conv_weights};
use crate::models::roles;
use crate::models::sections::{ensure_in_range, section};

pub type AudioEncoder<B> = MediaEncoder<Tower<B>>;

const PREFIX: &str = "thinker.audio_tower";
const EPSILON: f32 = 1e-5;
/// The samples of one frame of the spectrogram.
const HOP: usize = 160;
/// At full size, the convolutions of each take over 100 MB of scratch memory.
const MAX_WINDOWS: usize = 16;
/// The place that a convolution reads outside its input.
const PADDING: u32 = u32::MAX;

#[derive(Deserialize)]
struct Config {
    num_mel_bins: usize,
    d_model: usize,
    encoder_layers: usize,
    encoder_attention_heads: usize,
    encoder_ffn_dim: usize,
    activation_function: String,
    downsample_hidden_size: usize,
    /// Half the frames of a chunk.
    n_window: usize,
    /// The frames of a window.
    n_window_infer: usize,
    output_dim: usize,
}

pub struct Tower<B: Backend> {
    config: Config,
    outline: Outline,
    mel: Mel,
    /// Each reads a square of three by three.
    convs: [B::Matrix; 3],
    flatten: B::Matrix,
    positions: B::Tensor,
    layers: Vec<Layer<B>>,
    norm: Norm<B::Tensor>,
    widen: B::Matrix,
    project: B::Matrix,
}

/// What the convolutions take at once: a second or so.
pub struct Chunk {
    /// The nine values that each output of the first convolution reads.
    unfolded: Vec<f32>,
    /// The [`squares`] of the second and the third.
    squares: [Vec<u32>; 2],
    /// Those of its padding do not count.
    tokens: usize,
}

impl Chunk {
    /// `times` frames long with its padding.
    fn new(features: &[f32], times: usize, pitches: usize) -> Self {
        let value = |place: u32| features.get(place as usize).copied().unwrap_or(0.0);
        Self {
            unfolded: squares(times, pitches).into_iter().map(value).collect(),
            squares: [2, 4].map(|factor| squares(times.div_ceil(factor), pitches.div_ceil(factor))),
            tokens: shrunk(features.len() / pitches),
        }
    }

    /// The outputs of one of the convolutions.
    fn outputs(&self, conv: usize) -> usize {
        conv.checked_sub(1).map_or(self.unfolded.len(), |later| self.squares[later].len()) / 9
    }
}

/// After the three convolutions, each of which halves it.
fn shrunk(length: usize) -> usize {
    length.div_ceil(8)
}

/// The nine places that each output reads, by time and then by pitch.
fn squares(times: usize, pitches: usize) -> Vec<u32> {
    let outputs = (0..times).step_by(2).flat_map(|time| (0..pitches).step_by(2).map(move |pitch| (time, pitch)));
    let read = outputs.flat_map(|(time, pitch)| {
        (0..9).map(move |tap| {
            let (time, pitch) = ((time + tap % 3).wrapping_sub(1), (pitch + tap / 3).wrapping_sub(1));
            if time < times && pitch < pitches { (time * pitches + pitch) as u32 } else { PADDING }
        })
    });
    read.collect()
}

impl<B: Backend> AudioEncoder<B> {
    pub fn new(b: &mut B, json: &Value, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let config: Config = section(json, "/thinker_config/audio_config")?;
        let Config { d_model: width, encoder_ffn_dim: hidden, downsample_hidden_size: channels, .. } = config;
        let Config { num_mel_bins: bins, encoder_attention_heads: heads, n_window, n_window_infer, .. } = config;
        let sizes = [width, hidden, channels, bins, heads, n_window, n_window_infer, config.encoder_layers];
        ensure_in_range("audio encoder", &sizes)?;
        ensure!(
            width >= 4 && width.is_multiple_of(2 * heads),
            "the audio encoder's width does not divide into its heads"
        );
        ensure!(n_window_infer >= 2 * n_window, "the audio encoder's window is shorter than its chunk");
        ensure!(
            config.activation_function == "gelu",
            "the activation {:?} is not supported",
            config.activation_function
        );
        let thinker: usize = section(json, "/thinker_config/text_config/hidden_size")?;
        ensure!(config.output_dim == thinker, "the audio encoder's output is not as wide as the thinker");

        let name = |part: &str| format!("{PREFIX}.{part}");
        let mut conv = |layer: &str, inputs: usize| {
            tensors.matrix(b, &name(layer), precision.at_least_f32(), || {
                let values = tensors.values(&name(&format!("{layer}.weight")), &[channels, inputs, 3, 3])?;
                let bias = tensors.values(&name(&format!("{layer}.bias")), &[channels])?;
                Ok(Weights { inputs: 9 * inputs, taps: 1, ..conv_weights(&values, Some(bias), inputs, 9) }
                    .with(Activation::Gelu))
            })
        };
        let convs = [conv("conv2d1", 1)?, conv("conv2d2", channels)?, conv("conv2d3", channels)?];
        let inputs = channels * shrunk(bins);
        let flatten = tensors.matrix(b, &name("conv_out"), precision, || {
            // From channel by pitch to pitch by channel.
            let values = tensors.values(&name("conv_out.weight"), &[width, inputs])?;
            Ok(Weights { inputs, taps: 1, ..conv_weights(&values, None, channels, shrunk(bins)) })
        })?;
        let stack = Stack { tensors, width, hidden, epsilon: EPSILON, activation: Activation::Gelu, precision };
        let mut layer = |index: usize| -> Result<_> {
            let layer = name(&format!("layers.{index}"));
            Ok((
                SelfAttention::load(b, stack, &format!("{layer}.self_attn_layer_norm"), &format!("{layer}.self_attn"))?,
                FeedForward::load(b, stack, &format!("{layer}.final_layer_norm"), &layer)?,
            ))
        };
        let layers = (0..config.encoder_layers).map(&mut layer).collect::<Result<_>>()?;
        let chunk_tokens = shrunk(2 * n_window);
        // For each token, the second convolution has about four outputs for each of the third's.
        let stem_cost = 2 * inputs * (5 * 9 * channels * FLOAT_COST + width);
        Ok(Self(Tower {
            outline: Outline {
                width,
                hidden,
                heads,
                granule: chunk_tokens,
                stem_cost,
                splits_stem: true,
                outputs: vec![config.encoder_layers - 1],
                output_cost: 2 * width * (width + thinker),
                is_read: true,
                max_windows: MAX_WINDOWS,
            },
            mel: Mel::new(bins),
            convs,
            flatten,
            positions: b.tensor(&sinusoids(chunk_tokens, width), width),
            layers,
            norm: tensors.norm(b, &name("ln_post"), width, EPSILON)?,
            widen: tensors.joined(b, &[(name("proj1"), width)], width, Activation::Gelu, precision)?,
            project: tensors.joined(b, &[(name("proj2"), thinker)], width, Activation::None, precision)?,
            config,
        }))
    }
}

impl<B: Backend> roles::AudioEncoder<B> for AudioEncoder<B> {}

impl<B: Backend> Tower<B> {
    /// The spectrogram of 16 kHz samples, by frame. There is always at least one.
    pub(super) fn features(&self, samples: &[f32]) -> Vec<f32> {
        // The last frame reaches a little past the end, where the sound is mirrored.
        let mirrored: Vec<f32> = samples.iter().chain(samples.iter().rev().skip(1).take(HOP)).copied().collect();
        let frames = (samples.len() / HOP).max(1);
        let mut features = self.mel.compute(&mirrored, frames + 1);
        features.truncate(frames * self.config.num_mel_bins);
        features
    }

    /// Leaves the outputs of the third convolution in `s.attended`, chunk after chunk, and then a spare row.
    fn convolve(&self, b: &mut B, chunks: &[&Chunk], s: &mut Scratch<B>) {
        let unfolded = chunks.iter().map(|chunk| &chunk.unfolded[..]).chain([&[0.0; 9][..]]);
        b.write(&unfolded.collect::<Vec<_>>().concat(), 9, &mut s.wide);
        b.linear(&s.wide, &self.convs[0], &mut s.attended, Merge::SET);
        for (earlier, conv) in self.convs[1..].iter().enumerate() {
            let (spare, mut first, mut places) = (s.attended.rows() as u32 - 1, 0, Vec::new());
            for chunk in chunks {
                places.extend(chunk.squares[earlier].iter().map(|place| place.saturating_add(first).min(spare)));
                first += chunk.outputs(earlier) as u32;
            }
            places.extend([spare; 9]);
            gather_padded(b, &mut s.attended, &places, &mut s.wide, false);
            s.wide.reshape(9 * self.config.downsample_hidden_size);
            b.linear(&s.wide, conv, &mut s.attended, Merge::SET);
        }
    }
}

impl<B: Backend> Embedder<B> for Tower<B> {
    type Input = Arc<[f32]>;

    fn windows(&self, samples: &Arc<[f32]>) -> Result<Vec<Vec<Chunk>>, ModelError> {
        let Config { num_mel_bins: bins, n_window, n_window_infer, .. } = self.config;
        let (features, chunk_frames) = (self.features(samples), 2 * n_window);
        // The last of several chunks is padded to the length of the others.
        let times = chunk_frames.min(features.len() / bins);
        let window = |own: &[f32]| own.chunks(chunk_frames * bins).map(|own| Chunk::new(own, times, bins)).collect();
        Ok(features.chunks(n_window_infer / chunk_frames * chunk_frames * bins).map(window).collect())
    }

    fn embeddings(&self, _: &Vec<Chunk>, values: Vec<f32>) -> Embeddings {
        let rows = values.len() / self.config.output_dim;
        Embeddings::of(Modality::Sound, values, rows)
    }
}

impl<B: Backend> Encoder<B> for Tower<B> {
    type Window = Vec<Chunk>;
    type Target = ();

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        &self.layers
    }

    fn rows(&self, window: &Vec<Chunk>) -> usize {
        window.iter().map(|chunk| chunk.tokens).sum()
    }

    /// Each part convolves some of the chunks, and adds them to `tile.out`, which has a row for each pitch of each token.
    fn stem(&self, b: &mut B, pieces: &[Piece<Vec<Chunk>>], part: Part, tile: &mut Tile<B>, s: &mut Scratch<B>) {
        let (granule, pitches) = (self.outline.granule, shrunk(self.config.num_mel_bins));
        let chunks =
            pieces.iter().flat_map(|own| &own.window[own.rows.start / granule..own.rows.end.div_ceil(granule)]);
        let chunks: Vec<&Chunk> = chunks.collect();
        let own = chunks.len() * part.index / part.count..chunks.len() * (part.index + 1) / part.count;
        self.convolve(b, &chunks[own.clone()], s);
        let (spare, mut first, mut places) = (s.attended.rows() - 1, 0, Vec::new());
        for (index, chunk) in chunks.iter().enumerate() {
            let is_own = own.contains(&index);
            places.extend((0..chunk.tokens * pitches).map(|place| if is_own { first + place } else { spare } as u32));
            first += if is_own { chunk.outputs(2) } else { 0 };
        }
        gather_padded(b, &mut s.attended, &places, &mut tile.out, part.index > 0);
        if part.index + 1 == part.count {
            tile.out.reshape(pitches * self.config.downsample_hidden_size);
            b.linear(&tile.out, &self.flatten, &mut tile.x, Merge::SET);
            b.write_indices(&Vec::from_iter(chunks.iter().flat_map(|chunk| 0..chunk.tokens as u32)), &mut s.indices);
            b.gather(&self.positions, &s.indices, &mut tile.x, true);
        }
    }

    fn output(
        &self,
        b: &mut B,
        _: usize,
        _: &[Piece<Vec<Chunk>>],
        tile: &mut Tile<B>,
        s: &mut Scratch<B>,
        (): &mut (),
    ) {
        b.normed_linear(&tile.x, &self.norm, &mut s.normed, &self.widen, &mut s.wide);
        b.linear(&s.wide, &self.project, &mut tile.out, Merge::SET);
    }
}

/// A gather in which an index may stand for zeros, by naming the last row of `x`. That row is spare, and is cleared.
fn gather_padded<B: Backend>(b: &mut B, x: &mut B::Tensor, rows: &[u32], out: &mut B::Tensor, accumulate: bool) {
    let mut indices = B::Indices::default();
    b.overwrite(&vec![0.0; x.cols()], x.rows() - 1, x);
    b.write_indices(rows, &mut indices);
    b.gather(x, &indices, out, accumulate);
}

/// For each position, the sines and then the cosines.
fn sinusoids(positions: usize, width: usize) -> Vec<f32> {
    let half = width / 2;
    let value = |at: usize| {
        let angle = (at / width) as f64 * 10_000_f64.powf(-((at % half) as f64) / (half - 1) as f64);
        (if at % width < half { angle.sin() } else { angle.cos() }) as f32
    };
    (0..positions * width).map(value).collect()
}
