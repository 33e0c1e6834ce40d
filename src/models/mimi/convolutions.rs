//! Mimi's causal convolutions: SEANet (Tagliasacchi et al., <https://arxiv.org/abs/2009.02095>), and the pair that
//! halves and doubles the rate of frames.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::transformer::Names;
use super::{FRAME, ROWS};
use crate::compute::{Activation, Backend, CarrySpan, Conv, ConvSpan, Merge, Precision, Shape, Weights};
use crate::models::carried::{starts, with_rows, zeros};
use crate::models::files::{Tensors, conv_weights, transposed_weights};

/// With fewer rows than this for a stream, the taps are laid side by side, so that all streams fill one product's tiles.
const FEW_ROWS: usize = 24;

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub dimension: usize,
    n_filters: usize,
    /// From the codes' side.
    ratios: Vec<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self { dimension: 512, n_filters: 64, ratios: vec![8, 6, 5, 4] }
    }
}

pub struct Convolutions<B: Backend>(Vec<Layer<B>>);

struct Layer<B: Backend> {
    matrix: B::Matrix,
    inputs: usize,
    taps: usize,
    stride: usize,
    /// Each row that it makes is this many.
    rate: usize,
    is_unfolded: bool,
    /// A stream is padded with its first row, not with zeros.
    repeats: bool,
    starts_with_elu: bool,
    /// In a residual block, the pointwise layer whose output is added to the block's input.
    closing: Option<B::Matrix>,
}

pub struct Memory<B: Backend> {
    carried: Vec<B::Tensor>,
    scratch: [B::Tensor; 3],
    indices: B::Indices,
}

/// Adds layers in turn, and follows the rows that a frame has.
struct Builder<'a, B: Backend> {
    b: &'a mut B,
    tensors: &'a Tensors,
    names: Names,
    side: &'a str,
    precision: Precision,
    rows: usize,
    layers: Vec<Layer<B>>,
}

impl<B: Backend> Builder<'_, B> {
    fn name(&self, index: impl std::fmt::Display, kind: &str) -> String {
        match self.names {
            Names::Kyutai => format!("{}.model.{index}.{kind}.{kind}", self.side),
            Names::Transformers => format!("{}.layers.{index}.conv", self.side),
        }
    }

    fn push(
        &mut self,
        [inputs, taps, stride, rate]: [usize; 4],
        read: impl FnOnce() -> Result<Weights>,
    ) -> Result<&mut Layer<B>> {
        let is_unfolded = self.rows / stride < FEW_ROWS;
        // Samples are too few to a row to be worth making integers of.
        let precision = if inputs == 1 { self.precision.at_least_f32() } else { self.precision };
        let matrix = self.tensors.matrix(self.b, "", precision, || {
            Ok(if is_unfolded { Weights { inputs: inputs * taps, taps: 1, ..read()? } } else { read()? })
        })?;
        self.rows = self.rows / stride * rate;
        let (repeats, starts_with_elu, closing) = (false, false, None);
        self.layers.push(Layer { matrix, inputs, taps, stride, rate, is_unfolded, repeats, starts_with_elu, closing });
        Ok(self.layers.last_mut().expect("one has just been added"))
    }

    fn conv(
        &mut self,
        index: impl std::fmt::Display,
        [inputs, outputs, taps, stride]: [usize; 4],
        activation: Activation,
    ) -> Result<&mut Layer<B>> {
        let (tensors, name) = (self.tensors, self.name(index, "conv"));
        self.push([inputs, taps, stride, 1], || {
            let Weights { values, bias, .. } = tensors.biased(&name, &[outputs, inputs, taps])?;
            Ok(conv_weights(&values, bias, inputs, taps).with(activation))
        })
    }

    fn residual(&mut self, index: usize, width: usize) -> Result<()> {
        let (tensors, name) = (self.tensors, self.name(format_args!("{index}.block.3"), "conv"));
        let closing = tensors.matrix(self.b, "", self.precision, || tensors.biased(&name, &[width, width / 2, 1]))?;
        let layer = self.conv(format_args!("{index}.block.1"), [width, width / 2, 3, 1], Activation::Elu)?;
        (layer.starts_with_elu, layer.closing) = (true, Some(closing));
        Ok(())
    }

    fn encoder(mut self, Config { dimension, n_filters, ratios }: &Config) -> Result<Vec<Layer<B>>> {
        let (mut width, width_of_latent) = (*n_filters, *dimension);
        self.conv(0, [1, width, 7, 1], Activation::None)?;
        for (index, &ratio) in (1..).step_by(3).zip(ratios.iter().rev()) {
            self.residual(index, width)?;
            self.conv(index + 2, [width, 2 * width, 2 * ratio, ratio], Activation::None)?.starts_with_elu = true;
            width *= 2;
        }
        self.conv(3 * ratios.len() + 2, [width, width_of_latent, 3, 1], Activation::None)?.starts_with_elu = true;
        let (tensors, width) = (self.tensors, width_of_latent);
        let name = if self.names == Names::Kyutai { "downsample.conv.conv.conv" } else { "downsample.conv" };
        let read =
            || Ok(conv_weights(&tensors.unbiased(name, &[width, width, 2 * ROWS])?.values, None, width, 2 * ROWS));
        self.push([width, 2 * ROWS, ROWS, 1], read)?.repeats = true;
        Ok(self.layers)
    }

    fn decoder(mut self, &Config { dimension, n_filters, ref ratios }: &Config) -> Result<Vec<Layer<B>>> {
        let (tensors, mut width) = (self.tensors, n_filters << ratios.len());
        let name = if self.names == Names::Kyutai { "upsample.convtr.convtr.convtr" } else { "upsample.conv" };
        self.push([dimension, 2, 1, ROWS], || {
            // It is depthwise, and as a dense layer it is still a hundredth of the work.
            let filters = tensors.unbiased(name, &[dimension, 1, 2 * ROWS])?.values;
            let mut dense = vec![0.0; dimension * filters.len()];
            for (channel, filter) in filters.chunks(2 * ROWS).enumerate() {
                dense[channel * (dimension + 1) * 2 * ROWS..][..2 * ROWS].copy_from_slice(filter);
            }
            Ok(transposed_weights(&dense, None, [dimension, ROWS, 2]))
        })?;
        self.conv(0, [dimension, width, 7, 1], Activation::None)?;
        for (index, &ratio) in (2..).step_by(3).zip(ratios) {
            let name = self.name(index, "convtr");
            let read = || {
                let values = tensors.values(&format!("{name}.weight"), &[width, width / 2, 2 * ratio])?;
                Ok(transposed_weights(
                    &values,
                    Some(tensors.values(&format!("{name}.bias"), &[width / 2])?),
                    [width, ratio, 2],
                ))
            };
            self.push([width, 2, 1, ratio], read)?.starts_with_elu = true;
            width /= 2;
            self.residual(index + 1, width)?;
        }
        self.conv(3 * ratios.len() + 2, [width, 1, 3, 1], Activation::None)?.starts_with_elu = true;
        Ok(self.layers)
    }
}

impl<B: Backend> Convolutions<B> {
    /// Those of the `"encoder"` or the `"decoder"`: on the sound's side of its transformer, and on the codes'.
    pub fn load(
        b: &mut B,
        config: &Config,
        (tensors, names): (&Tensors, Names),
        side: &str,
        precision: Precision,
    ) -> Result<[Self; 2]> {
        let hop = config.ratios.iter().try_fold(ROWS, |hop, &ratio| hop.checked_mul(ratio).filter(|_| ratio > 1));
        ensure!(hop == Some(FRAME), "the codec's frames must be {FRAME} samples long");
        ensure!((2..1024).contains(&config.n_filters), "the codec's n_filters is out of range");
        let rows = if side == "encoder" { FRAME } else { 1 };
        let builder = Builder { b, tensors, names, side, precision, rows, layers: Vec::new() };
        let mut outer = if side == "encoder" { builder.encoder(config)? } else { builder.decoder(config)? };
        let inner = outer.remove(if side == "encoder" { outer.len() - 1 } else { 0 });
        Ok([Self(outer), Self(vec![inner])])
    }

    pub fn memory(&self, b: &mut B, slots: usize) -> Memory<B> {
        let carried = self.0.iter().map(|layer| zeros(b, slots * (layer.taps - layer.stride), layer.inputs)).collect();
        Memory { carried, scratch: Default::default(), indices: Default::default() }
    }

    /// Every span has the same number of rows.
    pub fn run(&self, b: &mut B, x: &mut B::Tensor, mut spans: Vec<CarrySpan>, memory: &mut Memory<B>) {
        let Memory { carried, scratch: [spare, joined, hidden], indices } = memory;
        for (layer, carried) in self.0.iter().zip(carried) {
            let Layer { ref matrix, taps, stride, .. } = *layer;
            let (kept, rows) = (taps - stride, spans[0].rows / stride);
            if layer.starts_with_elu {
                b.activate(x, Activation::Elu, spare);
            }
            b.carry(if layer.starts_with_elu { spare } else { x }, &spans, kept, carried, joined);
            let out = if layer.closing.is_some() { &mut *hidden } else { &mut *x };
            if layer.is_unfolded {
                let sources = starts(&spans, kept).flat_map(|(start, span)| {
                    let least = if layer.repeats && span.is_new { kept } else { 0 };
                    (0..rows * taps).map(move |at| (start + (at / taps * stride + at % taps).max(least)) as u32)
                });
                b.write_indices(&Vec::from_iter(sources), indices);
                b.gather(joined, indices, spare, false);
                spare.reshape(taps * layer.inputs);
                b.linear(spare, matrix, out, Merge::SET);
            } else {
                let span = |(start, span): (usize, &CarrySpan)| ConvSpan {
                    first: start.cast_signed(),
                    rows,
                    valid: start..start + kept + span.rows,
                    skip: 0,
                };
                let own = Vec::from_iter(starts(&spans, kept).map(span));
                b.conv(joined, matrix, &Conv { stride, ..Conv::over(&own) }, out, Merge::SET);
            }
            layer.closing.iter().for_each(|closing| b.linear(hidden, closing, x, Merge::ADD));
            x.reshape(x.cols() / layer.rate);
            spans = with_rows(&spans, rows * layer.rate);
        }
    }
}
