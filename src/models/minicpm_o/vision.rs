//! MiniCPM-o's sight: SigLIP over a picture in its own shape, and a resampler whose queries make a fixed number of tokens
//! of that. Each slice of a large picture goes the same way.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::compute::{Activation, Attention, Backend, Layout, Merge, Norm, PAGE_TOKENS, PageTable, Shape, Weights};
use crate::media::{Framing, Pixels};
use crate::models::architecture::Source;
use crate::models::embeddings::{Embeddings, Modality};
use crate::models::encoder::{Embedder, Encoder, Layer, MediaEncoder, Outline, Part, Piece, Scratch, Tile};
use crate::models::error::ModelError;
use crate::models::files::Tensors;
use crate::models::llama;
use crate::models::roles::VisionEncoder;
use crate::models::sections::ensure_in_range;
use crate::models::siglip::Trunk;

const HEAD_DIM: usize = 128;
const EPSILON: f32 = 1e-6;
/// The most that it was trained with.
const MAX_SLICES: usize = 9;
/// A picture takes some 130 MB of scratch memory.
const MAX_WINDOWS: usize = 16;

pub struct Tower<B: Backend> {
    trunk: Trunk<B>,
    outline: Outline,
    resampler: Resampler<B>,
    /// In pixels.
    side: usize,
    slices: usize,
}

/// A picture, or one of its slices.
pub struct Patches {
    values: Vec<f32>,
    across: usize,
    down: usize,
    /// In each row of its picture's slices.
    slices_across: usize,
}

struct Resampler<B: Backend> {
    width: usize,
    queries: B::Tensor,
    count: usize,
    /// A row of half the width for each place along a side.
    sinusoids: B::Tensor,
    widen: B::Matrix,
    /// Of the queries, the keys and the values.
    projections: [B::Matrix; 3],
    out: B::Matrix,
    last: B::Matrix,
    /// Of the queries, the patches and the output.
    norms: [Norm<B::Tensor>; 3],
}

/// The tokens that it makes of a picture or a slice.
pub fn queries(json: &Value) -> Result<usize> {
    let count = json["query_num"].as_u64().unwrap_or(64) as usize;
    ensure_in_range("resampler", &[count]).map(|()| count)
}

impl<B: Backend> Resampler<B> {
    fn new(b: &mut B, source: Source, tensors: &Tensors, inputs: usize) -> Result<Self> {
        let (width, count, precision) =
            (llama::Config::from_json(source.json)?.width, queries(source.json)?, source.precision());
        ensure!(width.is_multiple_of(HEAD_DIM), "the resampler's width of {width} is no multiple of {HEAD_DIM}");
        let biases = tensors.values("resampler.attn.in_proj_bias", &[3 * width])?;
        let mut projection = |index: usize| {
            tensors.matrix(b, &format!("resampler.attn.in_proj.{index}"), precision, || {
                let own = tensors.part(
                    "resampler.attn.in_proj_weight",
                    [3 * width, width],
                    index * width..(index + 1) * width,
                )?;
                Ok(Weights { bias: biases.chunks(width).nth(index).map(Vec::from), ..own })
            })
        };
        let projections = [projection(0)?, projection(1)?, projection(2)?];
        let transposed = || {
            let stored = tensors.values("resampler.proj", &[width, width])?;
            let values = (0..width).flat_map(|output| stored.iter().skip(output).step_by(width)).copied().collect();
            Ok(Weights { values, bias: None, inputs: width, taps: 1, activation: Activation::None })
        };
        let rates = (0..width / 4).map(|index| 1e4_f64.powf(-4.0 * index as f64 / width as f64));
        let waves = (0..Framing::MAX_STEPS).flat_map(|place| [f64::sin, f64::cos].map(|wave| (f64::from(place), wave)));
        let sinusoids = waves.flat_map(|(place, wave)| rates.clone().map(move |rate| wave(place * rate) as f32));
        let mut norm = |name: &str| tensors.norm(b, &format!("resampler.ln_{name}"), width, EPSILON);
        Ok(Self {
            norms: [norm("q")?, norm("kv")?, norm("post")?],
            queries: b.tensor(&tensors.values("resampler.query", &[count, width])?, width),
            sinusoids: b.tensor(&Vec::from_iter(sinusoids), width / 2),
            widen: tensors.stacked(b, ("resampler", &[("kv_proj", width)]), inputs, Activation::None, precision)?,
            out: tensors.joined(b, &[("resampler.attn.out_proj".into(), width)], width, Activation::None, precision)?,
            last: tensors.matrix(b, "resampler.proj", precision, transposed)?,
            projections,
            width,
            count,
        })
    }

    /// From the tower's output in [`Scratch::wide`], to [`Tile::out`].
    fn run(&self, b: &mut B, pictures: &[&Patches], tile: &mut Tile<B>, s: &mut Scratch<B>) {
        let (mut stored, mut attended, mut places, mut pages) = (Layout::default(), Layout::default(), Vec::new(), 0);
        for &&Patches { across, down, .. } in pictures {
            let table = PageTable::contiguous(pages, across * down);
            stored.push(across * down, &table);
            attended.push(self.count, &table);
            places.extend((0..across * down).flat_map(|patch| [patch % across, patch / across]).map(|own| own as u32));
            pages += (across * down).div_ceil(PAGE_TOKENS);
        }
        let (rows, heads) = (stored.rows() as u32, self.width / HEAD_DIM);
        let kv = s.kv.reserve(b, [heads, self.width], pages);
        b.linear(&s.wide, &self.widen, &mut s.attended, Merge::SET);
        b.norm(&s.attended, &self.norms[1], Activation::None, &mut s.normed, false);

        // Only the keys have positions, so they take a product of their own, and then go before each row's values.
        b.linear(&s.normed, &self.projections[2], &mut s.attended, Merge::SET);
        b.write_indices(&Vec::from_iter((0..2 * rows).map(|row| row / 2)), &mut s.indices);
        b.gather(&s.attended, &s.indices, &mut s.wide, false);
        b.write_indices(&places, &mut s.indices);
        s.normed.reshape(self.width / 2);
        b.gather(&self.sinusoids, &s.indices, &mut s.normed, true);
        s.normed.reshape(self.width);
        b.linear(&s.normed, &self.projections[1], &mut s.attended, Merge::SET);
        b.write_indices(&Vec::from_iter((0..rows).map(|row| 2 * row)), &mut s.indices);
        b.scatter(&s.attended, &s.indices, &mut s.wide);
        s.wide.reshape(2 * self.width);
        b.write_batch(&stored, &mut tile.stored);
        b.store_kv(&mut s.wide, None, &tile.stored, kv, 0);

        b.write_indices(&Vec::from_iter(pictures.iter().flat_map(|_| 0..self.count as u32)), &mut s.indices);
        b.gather(&self.queries, &s.indices, &mut s.attended, false);
        b.normed_linear(&s.attended, &self.norms[0], &mut s.normed, &self.projections[0], &mut s.wide);
        b.write_batch(&attended, &mut tile.stored);
        let all = Attention { layer: 0, heads, causal: false, relative: None };
        b.attend(&s.wide, &all, &tile.stored, kv, &mut s.attended);
        b.linear(&s.attended, &self.out, &mut s.wide, Merge::SET);
        b.normed_linear(&s.wide, &self.norms[2], &mut s.normed, &self.last, &mut tile.out);
    }
}

impl<B: Backend> Tower<B> {
    pub fn new(b: &mut B, source: Source, tensors: &Tensors) -> Result<Self> {
        let json = source.json;
        ensure!(json["drop_vision_last_layer"] != true, "drop_vision_last_layer is not supported");
        let side = json["image_size"].as_u64().unwrap_or(448) as usize;
        ensure!((1..=4096).contains(&side), "image_size is out of range");
        let trunk = Trunk::new(b, json, (tensors, "vpm"), source.precision())?;
        let resampler = Resampler::new(b, source, tensors, trunk.width())?;
        // The queries attend to a whole picture, so none is ever cut.
        let outline = trunk
            .outline(Framing::MAX_STEPS.pow(2) as usize, 2 * resampler.width * (trunk.width() + 2 * resampler.width));
        let slices =
            (source.config.sight.picture_tokens.get() / (resampler.count + 2)).saturating_sub(1).min(MAX_SLICES);
        Ok(Self { outline: Outline { max_windows: MAX_WINDOWS, ..outline }, trunk, resampler, side, slices })
    }
}

impl<B: Backend> VisionEncoder<B> for MediaEncoder<Tower<B>> {
    fn framing(&self) -> Framing {
        let [step, side, slices] = [self.0.trunk.patch_side(), self.0.side, self.0.slices].map(|own| own as u32);
        Framing::Sliced { step, side, slices }
    }

    fn tokens(&self) -> usize {
        (1 + self.0.slices) * (self.0.resampler.count + 2)
    }
}

impl<B: Backend> Embedder<B> for Tower<B> {
    type Input = Pixels;

    fn windows(&self, picture: &Pixels) -> Result<Vec<Patches>, ModelError> {
        let slices_across = picture.slices.first().map_or(1, Vec::len);
        let patches = |own @ &Pixels { width, height, .. }: &Pixels| {
            let sides @ [across, down] = [width, height].map(|side| side as usize / self.trunk.patch_side());
            if !sides.iter().all(|side| (1..=Framing::MAX_STEPS as usize).contains(side)) {
                return Err(ModelError::Prompt(format!(
                    "a picture of {width} by {height} does not suit the vision tower"
                )));
            }
            Ok(Patches { values: self.trunk.patches(own), across, down, slices_across })
        };
        [picture].into_iter().chain(picture.slices.iter().flatten()).map(patches).collect()
    }

    fn embeddings(&self, last: &Patches, values: Vec<f32>) -> Embeddings {
        let rows = values.len() / self.resampler.width;
        Embeddings::of(Modality::Sliced { each: self.resampler.count, across: last.slices_across }, values, rows)
    }
}

impl<B: Backend> Encoder<B> for Tower<B> {
    type Window = Patches;
    type Target = ();

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        &self.trunk.layers
    }

    fn rows(&self, window: &Patches) -> usize {
        window.across * window.down
    }

    fn read_share(&self, _: &Patches) -> usize {
        1
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Patches>], _: Part, tile: &mut Tile<B>, s: &mut Scratch<B>) {
        Piece::upload(b, pieces, |own| &own.values, self.trunk.patch_values(), &mut s.wide);
        // A picture of any shape is stretched over the square table of positions.
        let side = self.trunk.side();
        let places = pieces.iter().flat_map(|Piece { window: Patches { across, down, .. }, rows, .. }| {
            rows.clone().map(move |patch| (patch / across * side / down * side + patch % across * side / across) as u32)
        });
        self.trunk.stem(b, &Vec::from_iter(places), &mut tile.x, s);
    }

    fn output(
        &self,
        b: &mut B,
        _: usize,
        pieces: &[Piece<Patches>],
        tile: &mut Tile<B>,
        s: &mut Scratch<B>,
        (): &mut (),
    ) {
        b.norm(&tile.x, &self.trunk.norm, Activation::None, &mut s.wide, false);
        self.resampler.run(b, &Vec::from_iter(pieces.iter().map(|own| own.window)), tile, s);
    }
}
