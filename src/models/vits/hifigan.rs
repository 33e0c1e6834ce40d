//! HiFi-GAN (Kong et al., <https://arxiv.org/abs/2010.05646>), for a run of frames from each of several clauses.
//!
//! A chunk keeps no state. Each layer computes just the rows that the next one reads, margins included, so the
//! chunks of a clause equal one whole pass.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Scratch;
use super::graph::Graph;
use crate::compute::{Activation, Backend, ConvSpan, Merge, Precision, Shape, Weights};
use crate::models::tts::layer::{Layer, upsampling};

const LEAK: f32 = 0.1;
const FINAL_LEAK: f32 = 0.01;
/// Piper's is 256. Each stage multiplies it, so a small file could otherwise ask for any amount of memory.
const MAX_HOP: usize = 4096;

pub struct HifiGan<B: Backend> {
    latent: usize,
    pre: Layer<B>,
    stages: Vec<Stage<B>>,
    post: Layer<B>,
}

/// Raises the rate, and sums the outputs of several residual blocks.
struct Stage<B: Backend> {
    /// A transposed convolution, as an ordinary one that writes `stride` rows side by side.
    up: Layer<B>,
    stride: usize,
    channels: usize,
    blocks: Vec<Vec<Residual<B>>>,
}

struct Residual<B: Backend> {
    /// Only in the high-quality voices.
    inner: Option<Layer<B>>,
    outer: Layer<B>,
}

/// Positions in time, at some layer's rate.
type Times = Range<isize>;

/// The frames of a clause that are to be made into sound.
pub struct Chunk<'a> {
    /// All of the clause's.
    pub frames: &'a [f32],
    pub wanted: Range<usize>,
}

/// Part of a signal that is `length` long in all, and zero outside. A tensor holds one for each chunk, in turn.
#[derive(Clone)]
struct Excerpt {
    times: Times,
    length: usize,
}

/// A tensor, and what its rows are.
type Stacked<'a, B> = (&'a <B as Backend>::Tensor, &'a [Excerpt]);

impl<B: Backend> HifiGan<B> {
    pub fn load(b: &mut B, precision: Precision, graph: &Graph, latent: usize) -> Result<Self> {
        let pre = graph.conv("dec.conv_pre", latent, None)?;
        let mut channels = pre.weights.outputs();
        let count = graph.count(|index| format!("dec.ups.{index}"));
        let all_blocks = ["convs", "convs1"].map(|kind| graph.count(|i| format!("dec.resblocks.{i}.{kind}.0")));
        let blocks = (all_blocks[0] + all_blocks[1]) / count.max(1);
        ensure!(count > 0 && blocks > 0, "its graph has no HiFi-GAN decoder");
        // The model averages a stage's blocks. Here they are summed, and the next layer's weights divide.
        let average = |weights: &mut Weights| weights.values.iter_mut().for_each(|value| *value /= blocks as f32);
        let (mut stages, mut hop) = (Vec::new(), 1);
        for index in 0..count {
            let (mut up, stride) = load_upsampling(graph, &format!("dec.ups.{index}"), channels)?;
            hop *= stride;
            ensure!(hop <= MAX_HOP, "its decoder makes more than {MAX_HOP} samples of a frame");
            if index > 0 {
                average(&mut up);
            }
            channels = up.outputs() / stride;
            let block = |block| load_block(b, precision, graph, &format!("dec.resblocks.{block}"), channels);
            let blocks = (index * blocks..(index + 1) * blocks).map(block).collect::<Result<_>>()?;
            stages.push(Stage { up: Layer::linear(b, precision, up), stride, channels, blocks });
        }
        let mut post = graph.conv("dec.conv_post", channels, Some(1))?;
        average(&mut post.weights);
        Ok(Self {
            latent,
            pre: Layer::new(b, precision, pre, Activation::None),
            stages,
            post: Layer::new(b, precision, post, Activation::Tanh),
        })
    }

    /// Samples to a frame.
    pub fn hop(&self) -> usize {
        self.stages.iter().map(|stage| stage.stride).product()
    }

    /// The operations that one frame takes, not counting margins.
    pub fn frame_flops(&self) -> usize {
        let (mut flops, mut rows) = (self.pre.flops, 1);
        for stage in &self.stages {
            let blocks: usize = stage.blocks.iter().flat_map(|block| layers(block)).map(|layer| layer.flops).sum();
            flops += rows * (stage.up.flops + stage.stride * blocks);
            rows *= stage.stride;
        }
        flops + rows * self.post.flops
    }

    /// Gives each chunk's samples, with one upload and one read for them all.
    pub fn decode(&self, b: &mut B, chunks: &[Chunk], s: &mut Scratch<B>) -> Vec<Vec<f32>> {
        let (hop, latent) = (self.hop(), self.latent);
        let sound = |Chunk { frames, wanted }: &Chunk| Excerpt {
            times: (wanted.start * hop) as isize..(wanted.end * hop) as isize,
            length: frames.len() / latent * hop,
        };
        let sounds: Vec<Excerpt> = chunks.iter().map(sound).collect();
        // What each stage has to give, from the last back to the first.
        let mut needed = vec![widen(&sounds, self.post.reach())];
        for stage in self.stages.iter().rev() {
            needed.push(needed[needed.len() - 1].iter().map(|output| stage.input(output)).collect());
        }
        needed.reverse();

        let mut frames = widen(&needed[0], self.pre.reach());
        frames.iter_mut().for_each(|own| own.times = own.times.start.max(0)..own.times.end.min(own.length as isize));
        let values = |times: &Times| times.start as usize * latent..times.end as usize * latent;
        s.upload(b, chunks.iter().zip(&frames).map(|(chunk, own)| &chunk.frames[values(&own.times)]), latent);

        let [x, scratch @ .., _] = &mut s.tensors;
        convolve(b, &self.pre, 1.0, (&s.x, &frames), (x, &needed[0]), None);
        for (stage, excerpts) in self.stages.iter().zip(needed.windows(2)) {
            stage.apply(b, x, [&excerpts[0], &excerpts[1]], scratch);
        }
        convolve(b, &self.post, FINAL_LEAK, (x, &needed[self.stages.len()]), (&mut scratch[0], &sounds), None);
        b.read(&scratch[0], &mut s.host);
        first_rows(&sounds).map(|(first, sound)| s.host[first..][..sound.times.len()].to_vec()).collect()
    }
}

impl<B: Backend> Stage<B> {
    fn padding(&self) -> isize {
        ((self.up.taps - 1) * self.stride / 2) as isize
    }

    /// The rows of the upsampling that cover `times` and the blocks' margins.
    fn steps(&self, times: &Times) -> Times {
        let margin = self.blocks.iter().map(|block| reach(block)).max().unwrap_or(0) as isize;
        let step = |time: isize| (time + self.padding()).div_euclid(self.stride as isize);
        step(times.start - margin)..step(times.end + margin - 1) + 1
    }

    /// What it reads to give `output`.
    fn input(&self, output: &Excerpt) -> Excerpt {
        let steps = self.steps(&output.times);
        Excerpt { times: steps.start + 1 - self.up.taps as isize..steps.end, length: output.length / self.stride }
    }

    /// Replaces `x`, which holds the `inputs`, with the `outputs`.
    fn apply(
        &self,
        b: &mut B,
        x: &mut B::Tensor,
        [inputs, outputs]: [&[Excerpt]; 2],
        [raised, inner, current, next]: &mut [B::Tensor; 4],
    ) {
        let steps: Vec<_> = outputs.iter().map(|own| Excerpt { times: self.steps(&own.times), ..*own }).collect();
        let spans = spans(inputs, &steps, self.up.taps - 1, None);
        self.up.apply_to_spans(b, x, &spans, LEAK, raised, Merge::SET);
        raised.reshape(self.channels);
        let time = |step: isize| step * self.stride as isize - self.padding();
        let raise = |own: &Excerpt| Excerpt { times: time(own.times.start)..time(own.times.end), ..*own };

        for (block_index, block) in self.blocks.iter().enumerate() {
            let mut held: Vec<Excerpt> = steps.iter().map(raise).collect();
            for (index, residual) in block.iter().enumerate() {
                let is_last = index + 1 == block.len();
                let input = (if index == 0 { &*raised } else { &*current }, &held[..]);
                let wanted = widen(outputs, reach(&block[index + 1..]));
                let wider = widen(&wanted, residual.outer.reach());
                let source = match &residual.inner {
                    Some(layer) => {
                        convolve(b, layer, LEAK, input, (inner, &wider), None);
                        (&*inner, &wider[..])
                    }
                    None => input,
                };
                let out = if is_last { &mut *x } else { &mut *next };
                convolve(b, &residual.outer, LEAK, source, (out, &wanted), Some((input, is_last && block_index > 0)));
                std::mem::swap(current, next);
                held = wanted;
            }
        }
    }
}

fn widen(excerpts: &[Excerpt], margin: usize) -> Vec<Excerpt> {
    let wider = |times: &Times| times.start - margin as isize..times.end + margin as isize;
    excerpts.iter().map(|own| Excerpt { times: wider(&own.times), ..*own }).collect()
}

/// Each excerpt, with its first row in their tensor.
fn first_rows(excerpts: &[Excerpt]) -> impl Iterator<Item = (usize, &Excerpt)> {
    excerpts.iter().scan(0, |next, own| Some((std::mem::replace(next, *next + own.times.len()), own)))
}

fn layers<B: Backend>(residuals: &[Residual<B>]) -> impl Iterator<Item = &Layer<B>> {
    residuals.iter().flat_map(|residual| residual.inner.iter().chain([&residual.outer]))
}

fn reach<B: Backend>(residuals: &[Residual<B>]) -> usize {
    layers(residuals).map(Layer::reach).sum()
}

/// Where each of the `outputs` finds its rows of the `inputs`, from `lookback` before its own time, and of `skipped`.
fn spans(inputs: &[Excerpt], outputs: &[Excerpt], lookback: usize, skipped: Option<&[Excerpt]>) -> Vec<ConvSpan> {
    let mut skipped = skipped.map(first_rows);
    let span = |((first, input), output): ((usize, &Excerpt), &Excerpt)| {
        let row = |time: isize| first + (time - input.times.start).clamp(0, input.times.len() as isize) as usize;
        let skip = skipped.as_mut().and_then(Iterator::next);
        ConvSpan {
            first: first as isize + output.times.start - lookback as isize - input.times.start,
            rows: output.times.len(),
            valid: row(0)..row(input.length as isize),
            skip: skip.map_or(0, |(first, own)| first + (output.times.start - own.times.start) as usize),
        }
    };
    first_rows(inputs).zip(outputs).map(span).collect()
}

/// A `residual` is added to the output, and says whether the output's own values are too.
fn convolve<B: Backend>(
    b: &mut B,
    layer: &Layer<B>,
    leak: f32,
    (x, inputs): Stacked<B>,
    (out, outputs): (&mut B::Tensor, &[Excerpt]),
    residual: Option<(Stacked<B>, bool)>,
) {
    let spans = spans(inputs, outputs, layer.reach(), residual.map(|((_, skipped), _)| skipped));
    let merge = residual.map_or(Merge::SET, |((skip, _), accumulate)| Merge { accumulate, ..Merge::plus(skip) });
    layer.apply_to_spans(b, x, &spans, leak, out, merge);
}

fn load_upsampling(graph: &Graph, layer: &str, inputs: usize) -> Result<(Weights, usize)> {
    let (kernel, [found, channels, size]) = graph.weight(layer)?;
    let stride = graph.spacing(layer, "strides")?;
    let fits = found == inputs && size.is_multiple_of(stride) && (size - stride).is_multiple_of(2);
    ensure!(fits, "{layer} does not fit the layers around it");
    Ok((upsampling(&kernel, graph.bias(layer, channels)?, [inputs, channels], stride), stride))
}

fn load_block<B: Backend>(
    b: &mut B,
    precision: Precision,
    graph: &Graph,
    block: &str,
    channels: usize,
) -> Result<Vec<Residual<B>>> {
    let count = |kind: &str| graph.count(|index| format!("{block}.{kind}.{index}"));
    ensure!(count("convs") + count("convs1") > 0, "its graph has no layers in {block}");
    let mut layer = |kind: &str, index: usize| -> Result<Layer<B>> {
        Ok(Layer::new(
            b,
            precision,
            graph.conv(&format!("{block}.{kind}.{index}"), channels, Some(channels))?,
            Activation::None,
        ))
    };
    match count("convs1") {
        0 => (0..count("convs")).map(|i| Ok(Residual { inner: None, outer: layer("convs", i)? })).collect(),
        n => (0..n).map(|i| Ok(Residual { inner: Some(layer("convs1", i)?), outer: layer("convs2", i)? })).collect(),
    }
}
