//! The FastConformer encoder (Rekesh et al., <https://arxiv.org/abs/2305.05084>), from sound to a row for every 80 ms.

mod features;
mod layer;
mod subsampling;

use std::ops::Range;

use anyhow::{Result, ensure};
use derive_where::derive_where;
use serde::Deserialize;

use super::encoder::STEP_COST;
use super::files::Tensors;
use crate::compute::{Backend, MAX_RELATIVE_DIM, Precision, Query};
pub use features::{FFT, Features, Frontend, PRE_EMPHASIS};
use layer::{Layer, PARTS};
use subsampling::Subsampling;

pub const ROW_MS: u32 = 80;
/// The longest window, which the tables of positions must cover.
pub const WINDOW_S: usize = 30;
const MAX_ROWS: usize = WINDOW_S * 1000 / ROW_MS as usize;
/// On a shared device the subsampling makes this many rows at a time, so that its wide inner rows stay in the cache.
const SUBSAMPLED_ROWS: usize = 24;

#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub num_mel_bins: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    conv_kernel_size: usize,
    subsampling_conv_channels: usize,
    subsampling_factor: usize,
    scale_input: bool,
}

impl Config {
    /// The floats of a worker's [`Memory`] that do not depend on its work.
    pub fn position_values(&self) -> usize {
        self.num_hidden_layers * (2 * MAX_ROWS + 1) * self.hidden_size
    }

    pub fn check(&self) -> Result<()> {
        let Self { hidden_size: width, num_attention_heads: heads, .. } = *self;
        let sizes = [width, self.num_mel_bins, self.intermediate_size, self.subsampling_conv_channels];
        ensure!(sizes.iter().all(|size| (1..1 << 16).contains(size)), "a size in its encoder_config is out of range");
        ensure!((1..1000).contains(&self.num_hidden_layers), "its num_hidden_layers is out of range");
        ensure!(
            width.is_multiple_of(heads) && width / heads <= MAX_RELATIVE_DIM,
            "a width of {width} does not divide into {heads} heads of at most {MAX_RELATIVE_DIM}"
        );
        ensure!(
            self.conv_kernel_size % 2 == 1 && self.conv_kernel_size < 256,
            "its conv_kernel_size must be odd, and under 256"
        );
        ensure!(self.subsampling_factor == 8, "its subsampling_factor must be 8");
        Ok(())
    }
}

pub struct Conformer<B: Backend> {
    config: Config,
    subsampling: Subsampling<B>,
    layers: Vec<Layer<B>>,
}

/// One worker's.
pub struct Memory<B: Backend> {
    /// Each layer's embedding of every distance. To make them in each pass would cost a twelfth more.
    positions: Vec<B::Tensor>,
    subsampling: subsampling::Scratch<B>,
    layer: layer::Scratch<B>,
}

/// The stacked rows of one or more windows, on their way through the encoder. It can stop after any matrix product.
#[derive_where(Default)]
pub struct Pass<B: Backend> {
    rows: layer::Rows<B>,
    subsampled: usize,
    /// Of the layers' parts.
    done: usize,
}

impl<B: Backend> Conformer<B> {
    pub fn new(b: &mut B, config: &Config, tensors: &Tensors, name: &str, precision: Precision) -> Result<Self> {
        let subsampling = Subsampling::load(b, config, tensors, &format!("{name}.subsampling"), precision)?;
        let layer = |index| Layer::load(b, config, tensors, &format!("{name}.layers.{index}"), precision);
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { config: config.clone(), subsampling, layers })
    }

    pub fn memory(&self, b: &mut B) -> Memory<B> {
        let waves = distance_waves(b, MAX_ROWS, self.config.hidden_size);
        let positions = self.layers.iter().map(|layer| layer.positions(b, &waves)).collect();
        Memory { positions, subsampling: Default::default(), layer: Default::default() }
    }

    /// Takes a pass further, with the windows that it began with: to its end, or with `is_shared` for a short step.
    /// Gives the rows of all the windows at its end.
    pub fn advance<'a>(
        &self,
        b: &mut B,
        pass: &'a mut Pass<B>,
        windows: &[&Features],
        is_shared: bool,
        memory: &mut Memory<B>,
    ) -> Option<&'a B::Tensor> {
        let Config { hidden_size: width, intermediate_size: hidden, .. } = self.config;
        let spans = stack(windows.iter().map(|window| window.rows()));
        let total = spans.last().map_or(0, |span| span.end);
        if pass.subsampled == 0 {
            self.lay_out(b, &spans, &mut pass.rows);
        }
        // A run of subsampled rows and a part of a layer each count as the widest product.
        let steps = if is_shared { (STEP_COST / (2 * width * hidden * total)).max(1) } else { usize::MAX };
        for _ in 0..steps {
            if pass.subsampled < total {
                let run = pass.subsampled..if is_shared { total.min(pass.subsampled + SUBSAMPLED_ROWS) } else { total };
                let own = |span: &Range<usize>| {
                    run.start.max(span.start) - span.start..run.end.clamp(span.start, span.end) - span.start
                };
                let pieces = windows.iter().copied().zip(spans.iter().map(own)).filter(|(_, rows)| !rows.is_empty());
                self.subsampling.fill(
                    b,
                    &Vec::from_iter(pieces),
                    run.clone(),
                    &mut pass.rows.x,
                    &mut memory.subsampling,
                );
                pass.subsampled = run.end;
                continue;
            }
            let (layer, part) = (pass.done / PARTS, pass.done % PARTS);
            self.layers[layer].apply(b, part, &memory.positions[layer], &mut pass.rows, &mut memory.layer);
            pass.done += 1;
            if pass.done == self.layers.len() * PARTS {
                return Some(&pass.rows.x);
            }
        }
        None
    }

    /// Each row attends to all of its window, and convolves with its neighbours there.
    fn lay_out(&self, b: &mut B, spans: &[Range<usize>], rows: &mut layer::Rows<B>) {
        let each = || spans.iter().flat_map(|span| span.clone().map(|row| (row, span.clone())));
        rows.queries = each().map(|(row, keys)| Query { row, keys }).collect();
        let taps = self.config.conv_kernel_size;
        let sources = each().flat_map(|(row, span)| {
            let source = move |tap: usize| (row + tap).checked_sub(taps / 2).filter(|row| span.contains(row));
            (0..taps).map(move |tap| source(tap).map_or(0, |row| row as u32 + 1))
        });
        b.write_indices(&Vec::from_iter(sources), &mut rows.taps);
        b.write(&vec![0.0; rows.queries.len() * self.config.hidden_size], self.config.hidden_size, &mut rows.x);
    }
}

/// Where each of these lengths lies when they are stacked.
pub fn stack(lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    lengths.scan(0, |next, length| Some(std::mem::replace(next, *next + length)..*next)).collect()
}

/// The sinusoids of each distance from `-reach` to `reach`.
pub fn distance_waves<B: Backend>(b: &mut B, reach: usize, width: usize) -> B::Tensor {
    let wave = |distance: i32, col: usize| {
        let angle = f64::from(distance) / 1e4_f64.powf((col / 2 * 2) as f64 / width as f64);
        (if col.is_multiple_of(2) { angle.sin() } else { angle.cos() }) as f32
    };
    let distances = -(reach as i32)..=reach as i32;
    b.tensor(&Vec::from_iter(distances.flat_map(|distance| (0..width).map(move |col| wave(distance, col)))), width)
}
