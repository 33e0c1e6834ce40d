//! The vision encoder. It takes a picture at its own proportions, and gives the thinker features from several depths.

use std::iter::repeat_n;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::compute::{Activation, Backend, Merge, Norm, Precision, Shape, Weights};
use crate::media::{Framing, Pixels};
use crate::models::embeddings::{Embeddings, Modality};
use crate::models::encoder::{
    Embedder, Encoder, FLOAT_COST, FeedForward, Layer, MediaEncoder, Outline, Part, Piece, Scratch, SelfAttention,
    Stack, Tile,
};
use crate::models::error::ModelError;
use crate::models::files::Tensors;
use crate::models::roles;
use crate::models::sections::{ensure_in_range, section};

pub type VisionEncoder<B> = MediaEncoder<Tower<B>>;

const EPSILON: f32 = 1e-6;
const THETA: f64 = 10_000.0;
/// A patch spans this many frames of a video. A still picture stands for both.
const FRAMES: usize = 2;

/// What differs between the models that have this encoder.
struct Family {
    /// The part of `config.json` that has `vision_config` and `text_config`.
    section: &'static str,
    /// The names of its tensors: what all start with, the list of mergers, and a merger's norm and two layers.
    prefix: &'static str,
    deepstack: &'static str,
    merger: [&'static str; 3],
    /// Its processor enlarges a picture that has fewer.
    least_pixels: u32,
}

const VL: Family = Family {
    section: "",
    prefix: "model.visual",
    deepstack: "deepstack_merger_list",
    merger: ["norm", "linear_fc1", "linear_fc2"],
    least_pixels: 256 * 256,
};
const OMNI: Family = Family {
    section: "/thinker_config",
    prefix: "thinker.visual",
    deepstack: "merger_list",
    merger: ["ln_q", "mlp.0", "mlp.2"],
    least_pixels: 56 * 56,
};

#[derive(Deserialize)]
struct Config {
    depth: usize,
    hidden_size: usize,
    hidden_act: String,
    intermediate_size: usize,
    num_heads: usize,
    patch_size: usize,
    /// Squares of this many patches a side become one token.
    spatial_merge_size: usize,
    out_hidden_size: usize,
    #[serde(default = "published_positions")]
    num_position_embeddings: usize,
    deepstack_visual_indexes: Vec<usize>,
}

fn published_positions() -> usize {
    48 * 48
}

pub struct Tower<B: Backend> {
    config: Config,
    outline: Outline,
    least_pixels: u32,
    max_tokens: usize,
    patches: B::Matrix,
    /// A square, which is stretched over each picture.
    positions: Vec<f32>,
    layers: Vec<Layer<B>>,
    /// One for each of the layers that the thinker takes additions from, and then one for the last layer.
    mergers: Vec<Merger<B>>,
}

/// Makes each square of patches into a token.
struct Merger<B: Backend> {
    /// Of each patch, or of the whole square.
    norm: Norm<B::Tensor>,
    widen: B::Matrix,
    project: B::Matrix,
}

/// A picture, with a row in each table for each patch. A token's patches are together.
pub struct Patches {
    values: Vec<f32>,
    positions: Vec<f32>,
    rotary: Vec<f32>,
    /// In tokens.
    across: usize,
}

impl<B: Backend> VisionEncoder<B> {
    /// A picture is scaled to at most `max_tokens`.
    pub fn new(b: &mut B, json: &Value, tensors: &Tensors, precision: Precision, max_tokens: usize) -> Result<Self> {
        let family = if json.pointer(OMNI.section).is_some() { OMNI } else { VL };
        let config: Config = section(json, &format!("{}/vision_config", family.section))?;
        let Config { hidden_size: width, intermediate_size: hidden, patch_size: patch, num_heads: heads, .. } = config;
        let Config { spatial_merge_size: merge, num_position_embeddings: positions, depth, .. } = config;
        ensure_in_range(
            "vision encoder",
            &[width, hidden, patch, heads, merge, positions, depth, patch.saturating_mul(merge)],
        )?;
        ensure!(width.is_multiple_of(4 * heads), "the vision encoder's width does not divide into its heads");
        ensure!(config.hidden_act == "gelu_pytorch_tanh", "the activation {:?} is not supported", config.hidden_act);
        let thinker: usize = section(json, &format!("{}/text_config/hidden_size", family.section))?;
        ensure!(config.out_hidden_size == thinker, "the vision encoder's output is not as wide as the thinker");

        let name = |part: &str| format!("{}.{part}", family.prefix);
        let stack = Stack { tensors, width, hidden, epsilon: EPSILON, activation: Activation::GeluTanh, precision };
        let mut layer = |index: usize| -> Result<_> {
            let part = |part: &str| name(&format!("blocks.{index}.{part}"));
            Ok((
                SelfAttention::load_joined(b, stack, &part("norm1"), &part("attn"))?,
                FeedForward::load_named(b, stack, &part("norm2"), ["mlp.linear_fc1", "mlp.linear_fc2"].map(part))?,
            ))
        };
        let layers = (0..depth).map(&mut layer).collect::<Result<_>>()?;
        let square = width * merge * merge;
        let mut merger = |layer: &str, normed: usize| -> Result<_> {
            let [norm, widen, project] = family.merger.map(|part| name(&format!("{layer}.{part}")));
            Ok(Merger {
                norm: tensors.norm(b, &norm, normed, EPSILON)?,
                widen: tensors.joined(b, &[(widen, square)], square, Activation::Gelu, precision)?,
                project: tensors.joined(b, &[(project, thinker)], square, Activation::None, precision)?,
            })
        };
        let deep = |layer| Some((layer, config.deepstack_visual_indexes.iter().position(|&own| own == layer)?));
        let (mut outputs, deep): (Vec<_>, Vec<_>) = (0..depth).filter_map(deep).unzip();
        let deep = deep.into_iter().map(|index| merger(&format!("{}.{index}", family.deepstack), square));
        let mut mergers = deep.collect::<Result<Vec<_>>>()?;
        mergers.push(merger("merger", width)?);
        outputs.push(depth - 1);
        // Faint edges are small differences between large pixel values, which int8 would round away.
        let patches = tensors.matrix(b, &name("patch_embed"), precision.at_least_f32(), || {
            let values = tensors.values(&name("patch_embed.proj.weight"), &[width, 3, FRAMES, patch, patch])?;
            let bias = Some(tensors.values(&name("patch_embed.proj.bias"), &[width])?);
            Ok(Weights { values, bias, inputs: 3 * FRAMES * patch * patch, taps: 1, activation: Activation::None })
        })?;
        let positions = tensors.values(&name("pos_embed.weight"), &[positions, width])?;
        let outline = Outline {
            width,
            hidden,
            heads,
            granule: merge * merge,
            stem_cost: 6 * FRAMES * patch * patch * width * FLOAT_COST,
            splits_stem: false,
            outputs,
            output_cost: 2 * width * (square + thinker),
            is_read: true,
            max_windows: usize::MAX,
        };
        Ok(Self(Tower {
            config,
            outline,
            least_pixels: family.least_pixels,
            max_tokens,
            patches,
            positions,
            layers,
            mergers,
        }))
    }
}

impl<B: Backend> roles::VisionEncoder<B> for VisionEncoder<B> {
    fn framing(&self) -> Framing {
        let step = self.0.token_side() as u32;
        let most = (self.0.max_tokens as u32).saturating_mul(step * step);
        Framing::Proportional { step, least: self.0.least_pixels.min(most), most }
    }

    fn tokens(&self) -> usize {
        self.0.max_tokens
    }
}

impl<B: Backend> Tower<B> {
    /// In pixels.
    fn token_side(&self) -> usize {
        self.config.patch_size * self.config.spatial_merge_size
    }

    /// Both frames have one size, which suits its framing.
    pub(in crate::models) fn patches(&self, frames: [&Pixels; FRAMES]) -> Patches {
        let Config { hidden_size: width, patch_size: size, spatial_merge_size: merge, num_heads, .. } = self.config;
        let (stride, quarter) = (frames[0].width as usize, width / num_heads / 4);
        let (down, across) = (frames[0].height as usize / size, stride / size);
        let mut order: Vec<_> = (0..down * across).map(|patch| (patch / across, patch % across)).collect();
        order.sort_by_key(|(y, x)| (y / merge, x / merge));

        let rates: Vec<f64> = (0..quarter).map(|i| THETA.powf(-(i as f64) / quarter as f64)).collect();
        let (mut values, mut positions, mut rotary) = (Vec::new(), Vec::new(), Vec::new());
        for &(y, x) in &order {
            for line in 0..3 * FRAMES * size {
                let first = 3 * ((y * size + line % size) * stride + x * size) + line / (FRAMES * size);
                let levels = frames[line / size % FRAMES].rgb[first..].iter().step_by(3).take(size);
                values.extend(levels.map(|&level| f32::from(level) / 127.5 - 1.0));
            }
            self.interpolate([(y, down), (x, across)], &mut positions);
            for (wave, place) in [f64::cos, f64::sin].into_iter().flat_map(|wave| [(wave, y), (wave, x)]) {
                rotary.extend(rates.iter().map(|rate| wave(place as f64 * rate) as f32));
            }
        }
        Patches { values, positions, rotary, across: across / merge }
    }

    /// Appends the position embedding of a patch, given as its place and the number of places along each axis.
    fn interpolate(&self, axes: [(usize, usize); 2], out: &mut Vec<f32>) {
        let (side, width) = (self.config.num_position_embeddings.isqrt(), self.config.hidden_size);
        let [rows, cols] = axes.map(|(place, places)| {
            let at = (place * (side - 1)) as f32 / (places - 1).max(1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        });
        let start = out.len();
        out.resize(start + width, 0.0);
        for ((row, tall), (col, wide)) in rows.into_iter().flat_map(|row| cols.map(|col| (row, col))) {
            let corner = &self.positions[(row * side + col) * width..];
            out[start..].iter_mut().zip(corner).for_each(|(out, value)| *out += tall * wide * value);
        }
    }
}

impl<B: Backend> Embedder<B> for Tower<B> {
    type Input = Pixels;

    fn windows(&self, pixels: &Pixels) -> Result<Vec<Patches>, ModelError> {
        let (width, height, side) = (pixels.width as usize, pixels.height as usize, self.token_side());
        let is_whole =
            width.is_multiple_of(side) && height.is_multiple_of(side) && pixels.rgb.len() == 3 * width * height;
        if !is_whole || !(1..=self.max_tokens).contains(&(width / side * (height / side))) {
            return Err(ModelError::Prompt(format!(
                "a picture of {width} by {height} does not suit the vision encoder"
            )));
        }
        Ok(vec![self.patches([pixels; FRAMES])])
    }

    fn embeddings(&self, patches: &Patches, values: Vec<f32>) -> Embeddings {
        Embeddings::of(Modality::Grid(patches.across), values, self.rows(patches) / self.outline.granule)
    }
}

impl<B: Backend> Encoder<B> for Tower<B> {
    type Window = Patches;
    type Target = ();

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        &self.layers
    }

    fn rows(&self, patches: &Patches) -> usize {
        patches.positions.len() / self.config.hidden_size
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Patches>], _: Part, tile: &mut Tile<B>, s: &mut Scratch<B>) {
        let Config { hidden_size: width, patch_size: size, num_heads, .. } = self.config;
        Piece::upload(b, pieces, |own| &own.values, 3 * FRAMES * size * size, &mut s.wide);
        Piece::upload(b, pieces, |own| &own.positions, width, &mut s.attended);
        Piece::upload(b, pieces, |own| &own.rotary, width / num_heads, &mut tile.rotary);
        b.linear(&s.wide, &self.patches, &mut tile.x, Merge::plus(&s.attended));
    }

    /// Each token gets a row of `tile.out` from the last layer, and then one from each of the others.
    fn output(
        &self,
        b: &mut B,
        index: usize,
        _: &[Piece<Patches>],
        tile: &mut Tile<B>,
        s: &mut Scratch<B>,
        (): &mut (),
    ) {
        let (merger, width, depths) = (&self.mergers[index], self.config.hidden_size, self.mergers.len());
        tile.x.reshape(merger.norm.weight.cols());
        b.norm(&tile.x, &merger.norm, Activation::None, &mut s.normed, false);
        tile.x.reshape(width);
        s.normed.reshape(width * self.outline.granule);
        b.linear(&s.normed, &merger.widen, &mut s.wide, Merge::SET);
        b.linear(&s.wide, &merger.project, &mut s.attended, Merge::SET);
        let tokens = 0..s.attended.rows() as u32;
        if index == 0 {
            // It fills every row, so that the later outputs have rows to replace.
            b.write_indices(&Vec::from_iter(tokens.flat_map(|token| repeat_n(token, depths))), &mut s.indices);
            b.gather(&s.attended, &s.indices, &mut tile.out, false);
        } else {
            let place = |token: u32| token * depths as u32 + ((index + 1) % depths) as u32;
            b.write_indices(&Vec::from_iter(tokens.map(place)), &mut s.indices);
            b.scatter(&s.attended, &s.indices, &mut tile.out);
        }
    }
}
