//! MiniCPM-o's hearing: a Whisper encoder in which each second attends to itself and to the seconds before it. It takes
//! a recording whole, or a live stream a second at a time.

use std::sync::Arc;

use anyhow::{Result, ensure};
use derive_where::derive_where;

use crate::compute::{Activation, Attention, Backend, KvShape, Layout, Merge, PAGE_TOKENS, PageTable};
use crate::media::Mel;
use crate::models::architecture::Source;
use crate::models::embeddings::{Embeddings, Modality};
use crate::models::encoder::{Embedder, Encoder, Layer, MediaEncoder, Outline, Part, Piece, Scratch, Tile};
use crate::models::error::ModelError;
use crate::models::files::Tensors;
use crate::models::llama;
use crate::models::roles::AudioEncoder;
use crate::models::sections::section;
use crate::models::whisper::{AUDIO_POSITIONS, Excerpt, Spectrogram, Trunk};

/// The encoder's rows in a second, and in one of the thinker's tokens.
const CHUNK: usize = 50;
const POOL: usize = 5;
pub const TOKENS_PER_SECOND: usize = CHUNK / POOL;
const SLOT_PAGES: usize = AUDIO_POSITIONS.div_ceil(PAGE_TOKENS);

pub struct Tower<B: Backend> {
    pub mel: Mel,
    trunk: Trunk<B>,
    outline: Outline,
    projections: [B::Matrix; 2],
    token_width: usize,
}

/// The caches of a worker's live streams.
pub struct Streams<B: Backend> {
    kv: B::Kv,
    /// The rows that each slot holds.
    lengths: Vec<usize>,
    tensors: Working<B>,
}

#[derive_where(Default)]
struct Working<B: Backend> {
    batch: B::Batch,
    x: B::Tensor,
    out: B::Tensor,
    scratch: Scratch<B>,
}

impl<B: Backend> Streams<B> {
    pub fn clear(&mut self, slot: usize) {
        self.lengths[slot] = 0;
    }

    /// What [`Tower::hear`] last made: the thinker's tokens for each second in turn.
    pub fn heard(&self) -> &B::Tensor {
        &self.tensors.out
    }
}

impl<B: Backend> Tower<B> {
    pub fn new(b: &mut B, source: Source, tensors: &Tensors) -> Result<Self> {
        let (json, precision) = (source.json, source.precision());
        let is = |key: &str, usual: f64| json[key].as_f64().is_none_or(|value| value == usual);
        ensure!(
            is("audio_pool_step", POOL as f64) && is("audio_chunk_length", 1.0),
            "audio_pool_step must be {POOL}, and audio_chunk_length 1"
        );
        let trunk = Trunk::new(b, section(json, "/audio_config")?, (tensors, "apm"), precision)?;
        let (width, token_width) = (trunk.config.d_model, llama::Config::from_json(json)?.width);
        let [first, second] = [1, 2].map(|index| format!("audio_projection_layer.linear{index}"));
        // The rows are averaged before the second layer, not after it, which gives the same for a fifth of the work.
        let averaging = || {
            let mut weights = tensors.biased(&second, &[token_width, token_width])?;
            weights.values.iter_mut().for_each(|value| *value /= POOL as f32);
            Ok(weights)
        };
        let cost = 2 * token_width * (width + token_width / POOL);
        Ok(Self {
            mel: Mel::new(trunk.config.num_mel_bins),
            outline: Outline { granule: CHUNK, is_read: true, ..trunk.outline(1, cost) },
            projections: [
                tensors.joined(b, &[(first, token_width)], width, Activation::Relu, precision)?,
                tensors.matrix(b, &second, precision, averaging)?,
            ],
            trunk,
            token_width,
        })
    }

    pub fn kv_shape(&self) -> KvShape {
        let Outline { width, heads, .. } = self.outline;
        KvShape { layers: self.trunk.layers.len(), heads, head_dim: width / heads }
    }

    pub fn streams(&self, b: &mut B, slots: usize) -> Streams<B> {
        Streams { kv: b.kv(self.kv_shape(), slots * SLOT_PAGES), lengths: vec![0; slots], tensors: Working::default() }
    }

    /// Takes the next second of each of these slots, as [`super::features`] gives it.
    pub fn hear(&self, b: &mut B, seconds: &[(usize, &[f32])], streams: &mut Streams<B>) {
        let (Streams { kv, lengths, tensors: Working { batch, x, out, scratch } }, mut layout) =
            (streams, Layout::default());
        let mut excerpts = Vec::new();
        for &(slot, mel) in seconds {
            let position = Some(lengths[slot]).filter(|length| length + CHUNK < AUDIO_POSITIONS).unwrap_or(0);
            lengths[slot] = position + CHUNK;
            layout.push(CHUNK, &PageTable::contiguous(slot * SLOT_PAGES, lengths[slot]));
            // The last row is the margin's.
            let end = mel.len() / self.trunk.config.num_mel_bins / 2 - 1;
            excerpts.push(Excerpt { mel, rows: end - CHUNK..end, position });
        }
        b.write_batch(&layout, batch);
        self.trunk.stem(b, excerpts.into_iter(), x, scratch);
        for (layer, (attention, feed_forward)) in self.trunk.layers.iter().enumerate() {
            let all = Attention { layer, heads: self.outline.heads, causal: false, relative: None };
            attention.add_to(b, x, &all, batch, kv, scratch);
            feed_forward.add_to(b, x, scratch);
        }
        self.project(b, x, seconds.iter().map(|_| CHUNK), out, scratch);
    }

    /// Makes tokens of runs of rows with these lengths. The last few rows of a run may be too few for one.
    fn project(
        &self,
        b: &mut B,
        x: &B::Tensor,
        runs: impl Iterator<Item = usize>,
        out: &mut B::Tensor,
        s: &mut Scratch<B>,
    ) {
        let (mut pooled, mut first) = (Vec::new(), 0);
        for rows in runs {
            pooled.extend(first..first + (rows / POOL * POOL) as u32);
            first += rows as u32;
        }
        b.write_indices(&pooled, &mut s.indices);
        b.normed_linear(x, &self.trunk.norm, &mut s.normed, &self.projections[0], &mut s.wide);
        b.sum_rows(&s.wide, &s.indices, POOL, &mut s.attended);
        b.linear(&s.attended, &self.projections[1], out, Merge::SET);
    }
}

impl<B: Backend> AudioEncoder<B> for MediaEncoder<Tower<B>> {}

impl<B: Backend> Embedder<B> for Tower<B> {
    type Input = Arc<[f32]>;

    fn windows(&self, samples: &Arc<[f32]>) -> Result<Vec<Spectrogram>, ModelError> {
        let most = 2 * AUDIO_POSITIONS;
        let window = |samples: &[f32]| {
            let frames = samples.len().div_ceil(Mel::HOP).max(2 * POOL);
            // The reference pads with silence to the full window, of which the last frames hear only the start.
            let mut values = self.mel.compute(samples, most.min(frames + 3));
            values.truncate(frames * self.trunk.config.num_mel_bins);
            Spectrogram { values, frames }
        };
        let windows = samples.chunks(most * Mel::HOP).chain(samples.is_empty().then_some(&[][..]));
        Ok(windows.map(window).collect())
    }

    fn embeddings(&self, _: &Spectrogram, values: Vec<f32>) -> Embeddings {
        let rows = values.len() / self.token_width;
        Embeddings::of(Modality::Sound, values, rows)
    }
}

impl<B: Backend> Encoder<B> for Tower<B> {
    type Window = Spectrogram;
    type Target = ();

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        &self.trunk.layers
    }

    /// A last chunk that would give no token is left out, since no other attends to it.
    fn rows(&self, window: &Spectrogram) -> usize {
        let spare = window.rows() % CHUNK;
        window.rows() - if spare < POOL { spare } else { 0 }
    }

    fn chunk_rows(&self) -> Option<usize> {
        Some(CHUNK)
    }

    fn read_share(&self, window: &Spectrogram) -> usize {
        window.rows() / POOL
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Spectrogram>], _: Part, tile: &mut Tile<B>, s: &mut Scratch<B>) {
        self.trunk.stem(b, pieces.iter().map(|own| own.window.excerpt(&own.rows)), &mut tile.x, s);
    }

    fn output(
        &self,
        b: &mut B,
        _: usize,
        pieces: &[Piece<Spectrogram>],
        tile: &mut Tile<B>,
        s: &mut Scratch<B>,
        (): &mut (),
    ) {
        self.project(b, &tile.x, pieces.iter().map(|own| own.rows.len()), &mut tile.out, s);
    }
}
