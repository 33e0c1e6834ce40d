//! The convolutions of code2wav. Each carries a reply's last rows of input from step to step, in that reply's slot, so
//! sound made in pieces equals sound made whole and no row is computed twice.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::compute::{Activation, Backend, CarrySpan, Conv, ConvSpan, Merge, Norm, Precision, Shape, Weights};
use crate::models::files::Tensors;
use crate::models::sections::ensure_in_range;

const TAPS: usize = 7;
const DILATIONS: [usize; 3] = [1, 3, 9];

#[derive(Deserialize)]
pub struct Config {
    hidden_size: usize,
    decoder_dim: usize,
    upsampling_ratios: Vec<usize>,
    upsample_rates: Vec<usize>,
}

impl Config {
    /// The samples of one frame.
    pub fn hop(&self) -> Result<usize> {
        let rates = self.upsampling_ratios.iter().chain(&self.upsample_rates);
        let hop = rates.fold(1_usize, |hop, &rate| hop.saturating_mul(rate));
        ensure_in_range("vocoder", &[hop]).map(|()| hop)
    }
}

pub struct Vocoder<B: Backend> {
    hop: usize,
    /// Each with the width of its input.
    layers: Vec<(Layer<B>, usize)>,
}

/// One reply's share of a step.
pub struct Part {
    pub slot: usize,
    /// Counted from the start of the reply, at some layer's rate.
    pub rows: Range<usize>,
}

/// Every convolution of [`TAPS`] ends at the row that it makes.
enum Layer<B: Backend> {
    Snake(B::Tensor),
    Conv(B::Matrix),
    /// A transposed convolution: a row, and with two taps the next one too, makes `rate` rows.
    Stretch {
        matrix: B::Matrix,
        taps: usize,
        rate: usize,
    },
    ConvNext {
        conv: B::Matrix,
        norm: Norm<B::Tensor>,
        widen: B::Matrix,
        narrow: B::Matrix,
    },
    Residual {
        snakes: [B::Tensor; 2],
        conv: B::Matrix,
        dilation: usize,
        mix: B::Matrix,
    },
}

pub struct Memory<B: Backend> {
    /// For each layer, the rows that it keeps for each slot.
    carried: Vec<B::Tensor>,
    scratch: [B::Tensor; 4],
}

impl<B: Backend> Layer<B> {
    /// How many earlier rows of input it reads.
    fn kept(&self) -> usize {
        match *self {
            Self::Snake(_) => 0,
            Self::Conv(_) | Self::ConvNext { .. } => TAPS - 1,
            Self::Stretch { taps, .. } => taps - 1,
            Self::Residual { dilation, .. } => (TAPS - 1) * dilation,
        }
    }

    /// Puts each part's earlier rows before its new ones in `joined`, and gives the spans of a convolution over that.
    fn join(
        &self,
        b: &mut B,
        x: &B::Tensor,
        parts: &[Part],
        carried: &mut B::Tensor,
        joined: &mut B::Tensor,
    ) -> Vec<ConvSpan> {
        let parts = parts.iter().filter(|part| !part.rows.is_empty());
        let span = |part: &Part| CarrySpan { rows: part.rows.len(), slot: part.slot, is_new: part.rows.start == 0 };
        let (spans, kept, mut end) = (Vec::from_iter(parts.map(span)), self.kept(), 0);
        b.carry(x, &spans, kept, carried, joined);
        let span = |span: &CarrySpan| {
            let valid = end..end + kept + span.rows;
            end = valid.end;
            // A transposed convolution is not padded.
            let unmade = if span.is_new && matches!(self, Self::Stretch { .. }) { kept } else { 0 };
            ConvSpan { first: (valid.start + unmade).cast_signed(), rows: span.rows - unmade, valid, skip: 0 }
        };
        spans.iter().map(span).collect()
    }
}

impl<B: Backend> Vocoder<B> {
    pub fn new(b: &mut B, config: &Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let Config { hidden_size: width, decoder_dim: mut channels, ref upsampling_ratios, ref upsample_rates } =
            *config;
        let hop = config.hop()?;
        ensure_in_range("vocoder", &[width, channels])?;
        ensure!(upsample_rates.len() <= channels.ilog2() as usize, "the vocoder halves its channels too often");
        let (source, mut layers) = (Source(tensors, precision), Vec::new());
        for (index, &rate) in upsampling_ratios.iter().enumerate() {
            layers.push((source.stretch(b, &format!("upsample.{index}.0"), [width, width], 1, rate)?, width));
            layers.push((source.conv_next(b, &format!("code2wav.upsample.{index}.1"), width)?, width));
        }
        layers.push((Layer::Conv(source.conv(b, "decoder.0", [width, channels], TAPS)?), width));
        for (index, &rate) in (1..).zip(upsample_rates) {
            let part = |part: &str| format!("decoder.{index}.block.{part}");
            layers.push((Layer::Snake(source.snake(b, &part("0"), channels)?), channels));
            layers.push((source.stretch(b, &part("1"), [channels, channels / 2], 2, rate)?, channels));
            channels /= 2;
            for (unit, dilation) in (2..).zip(DILATIONS) {
                let part = |own: &str| part(&format!("{unit}.{own}"));
                let residual = Layer::Residual {
                    snakes: [source.snake(b, &part("act1"), channels)?, source.snake(b, &part("act2"), channels)?],
                    conv: source.conv(b, &part("conv1"), [channels; 2], TAPS)?,
                    mix: source.conv(b, &part("conv2"), [channels; 2], 1)?,
                    dilation,
                };
                layers.push((residual, channels));
            }
        }
        let part = |offset: usize| format!("decoder.{}", upsample_rates.len() + offset);
        layers.push((Layer::Snake(source.snake(b, &part(1), channels)?), channels));
        layers.push((Layer::Conv(source.conv(b, &part(2), [channels, 1], TAPS)?), channels));
        Ok(Self { hop, layers })
    }

    pub fn hop(&self) -> usize {
        self.hop
    }

    pub fn memory(&self, b: &mut B, slots: usize) -> Memory<B> {
        let zeros = |(layer, width): &(Layer<B>, usize)| b.tensor(&vec![0.0; slots * layer.kept() * width], *width);
        Memory { carried: self.layers.iter().map(zeros).collect(), scratch: Default::default() }
    }

    /// Keeps what the slots hold.
    pub fn grow(&self, b: &mut B, slots: usize, m: &mut Memory<B>) {
        let mut rows = B::Indices::default();
        for ((layer, _), carried) in self.layers.iter().zip(&mut m.carried) {
            let old = std::mem::take(carried);
            b.write_indices(&Vec::from_iter((0..old.rows() as u32).cycle().take(slots * layer.kept())), &mut rows);
            b.gather(&old, &rows, carried, false);
        }
    }

    /// All the new sound that `frames` decide. `parts` say whose the frames are, and afterwards whose the samples are.
    pub fn sound(&self, b: &mut B, frames: &B::Tensor, parts: &mut [Part], m: &mut Memory<B>) -> Vec<f32> {
        let [latest, y, t, u] = &mut m.scratch;
        for (index, ((layer, _), carried)) in self.layers.iter().zip(&mut m.carried).enumerate() {
            let x = if index == 0 { frames } else { &*latest };
            match layer {
                Layer::Snake(waves) => b.snake(x, waves, y),
                Layer::Stretch { matrix, taps: 1, .. } => b.linear(x, matrix, y, Merge::SET),
                Layer::Conv(matrix) | Layer::Stretch { matrix, .. } => {
                    let spans = layer.join(b, x, parts, carried, t);
                    b.conv(t, matrix, &Conv::over(&spans), y, Merge::SET);
                }
                Layer::ConvNext { conv, norm, widen, narrow } => {
                    let spans = layer.join(b, x, parts, carried, t);
                    b.conv(t, conv, &Conv::over(&spans), y, Merge::SET);
                    b.normed_linear(y, norm, u, widen, t);
                    b.linear(t, narrow, y, Merge::plus(x));
                }
                Layer::Residual { snakes, conv, dilation, mix } => {
                    b.snake(x, &snakes[0], t);
                    let spans = layer.join(b, t, parts, carried, u);
                    b.conv(u, conv, &Conv { dilation: *dilation, ..Conv::over(&spans) }, t, Merge::SET);
                    b.snake(t, &snakes[1], u);
                    b.linear(u, mix, y, Merge::plus(x));
                }
            }
            if let Layer::Stretch { rate, .. } = layer {
                y.reshape(y.cols() / rate);
                let made = |rows: usize| rows.saturating_sub(layer.kept()) * rate;
                parts.iter_mut().for_each(|part| part.rows = made(part.rows.start)..made(part.rows.end));
            }
            std::mem::swap(latest, y);
        }
        let mut samples = Vec::new();
        b.read(latest, &mut samples);
        samples.iter_mut().for_each(|sample| *sample = sample.clamp(-1.0, 1.0));
        samples
    }
}

struct Source<'a>(&'a Tensors, Precision);

impl Source<'_> {
    fn conv<B: Backend>(
        &self,
        b: &mut B,
        layer: &str,
        [inputs, outputs]: [usize; 2],
        taps: usize,
    ) -> Result<B::Matrix> {
        let name = format!("code2wav.{layer}.conv");
        self.0.matrix(b, &name, self.1, || self.0.conv(&name, outputs, inputs, taps))
    }

    /// Both parameters are stored as logarithms, and the second is a divisor.
    fn snake<B: Backend>(&self, b: &mut B, layer: &str, channels: usize) -> Result<B::Tensor> {
        let read = |part: &str| self.0.values(&format!("code2wav.{layer}.{part}"), &[channels]);
        let heights = read("beta")?.into_iter().map(|beta| 1.0 / (beta.exp() + 1e-9));
        Ok(b.tensor(&read("alpha")?.into_iter().map(f32::exp).chain(heights).collect::<Vec<_>>(), channels))
    }

    fn stretch<B: Backend>(
        &self,
        b: &mut B,
        layer: &str,
        [inputs, outputs]: [usize; 2],
        taps: usize,
        rate: usize,
    ) -> Result<Layer<B>> {
        let name = format!("code2wav.{layer}.conv");
        let matrix = self.0.matrix(b, &name, self.1, || {
            let stored = self.0.values(&format!("{name}.weight"), &[inputs, outputs, taps * rate])?;
            // The later row of input is under the earlier part of the kernel.
            let values = (0..stored.len()).map(|at| {
                let (input, tap, made) = (at % inputs, at / inputs % taps, at / inputs / taps);
                stored[(input * outputs + made % outputs) * taps * rate + (taps - 1 - tap) * rate + made / outputs]
            });
            let bias = Some(self.0.values(&format!("{name}.bias"), &[outputs])?.repeat(rate));
            Ok(Weights { values: values.collect(), bias, inputs, taps, activation: Activation::None })
        })?;
        Ok(Layer::Stretch { matrix, taps, rate })
    }

    fn conv_next<B: Backend>(&self, b: &mut B, layer: &str, width: usize) -> Result<Layer<B>> {
        let (tensors, name) = (self.0, |part: &str| format!("{layer}.{part}"));
        // Each channel reads only itself. As a whole matrix that is a fiftieth of the vocoder's work, and needs no kernel.
        let conv = tensors.matrix(b, &name("dwconv"), self.1, || {
            let own = tensors.conv(&name("dwconv.conv"), width, 1, TAPS)?;
            let mut values = vec![0.0; own.values.len() * width];
            own.values.iter().enumerate().for_each(|(at, &value)| values[at * width + at / TAPS] = value);
            Ok(Weights { values, inputs: width, ..own })
        })?;
        let narrow = tensors.matrix(b, &name("pwconv2"), self.1, || {
            Ok(tensors.linear(&name("pwconv2"), width, 4 * width)?.scaled(&tensors.values(&name("gamma"), &[width])?))
        })?;
        let widen = tensors.joined(b, &[(name("pwconv1"), 4 * width)], width, Activation::Gelu, self.1)?;
        Ok(Layer::ConvNext { conv, norm: tensors.norm(b, &name("norm"), width, 1e-6)?, widen, narrow })
    }
}
