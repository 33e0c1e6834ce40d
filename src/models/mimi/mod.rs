//! Mimi (Défossez et al., <https://arxiv.org/abs/2410.00037>), a streaming codec. Each step turns 80 ms of every stream
//! into a code from each codebook, or the codes back into sound.

mod convolutions;
#[cfg(test)]
mod tests;
pub(super) mod transformer;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::carried::with_rows;
use super::codebooks::{Codebook, quantise};
use super::files::Tensors;
use super::sections::ensure_in_range;
use super::transformer::{Context, context_bytes};
use crate::compute::{Backend, CarrySpan, Merge, Precision, Samples, SamplingParams, Shape};
use convolutions::Convolutions;
use transformer::{Names, Transformer};

pub const RATE: u32 = 24_000;
/// The samples of a frame.
pub const FRAME: usize = 1920;
/// The transformers run at twice the rate of the codes.
const ROWS: usize = 2;

/// As Kyutai's `mimi_config.json` has it. The defaults are the published model's.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    seanet: convolutions::Config,
    pub quantizer: Quantizer,
    transformer: transformer::Config,
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Quantizer {
    dimension: usize,
    pub bins: usize,
}

impl Default for Quantizer {
    fn default() -> Self {
        Self { dimension: 256, bins: 2048 }
    }
}

pub struct Mimi<B: Backend> {
    books: Vec<Codebook<B>>,
    encoder: Half<B>,
    decoder: Option<Half<B>>,
}

/// One direction's layers.
struct Half<B: Backend> {
    /// Between the sound and the transformer, and between that and the codes.
    outer: Convolutions<B>,
    inner: Convolutions<B>,
    transformer: Transformer<B>,
    /// For the first codebook, and for the others. Each part quantises the same latent by itself.
    projections: [B::Matrix; 2],
}

/// One direction of one stream. It starts afresh whenever its context is empty.
pub struct Stream<'a> {
    pub slot: usize,
    pub context: &'a mut Context,
}

/// For one direction.
pub struct Memory<B: Backend> {
    outer: convolutions::Memory<B>,
    inner: convolutions::Memory<B>,
    pub transformer: transformer::Memory<B>,
    x: [B::Tensor; 3],
}

impl<B: Backend> Mimi<B> {
    /// With its first `books` codebooks.
    pub fn new(
        b: &mut B,
        config: &Config,
        tensors: &Tensors,
        (books, decodes): (usize, bool),
        precision: Precision,
    ) -> Result<Self> {
        let (Quantizer { dimension, bins }, width) = (config.quantizer.clone(), config.seanet.dimension);
        ensure_in_range("codec", &[dimension, bins, width])?;
        ensure!(config.transformer.d_model == width && books > 1, "the codec's sizes do not fit together");
        let names = if tensors.shape("downsample.conv.weight").is_some() { Names::Transformers } else { Names::Kyutai };
        let precision = precision.at_least_int16();
        let parts = match names {
            Names::Kyutai => ["rvq_first", "rvq_rest"],
            Names::Transformers => ["semantic_residual_vector_quantizer", "acoustic_residual_vector_quantizer"],
        };
        let book = |b: &mut B, index: usize| {
            let (part, index) = (parts[index.min(1)], index.saturating_sub(1));
            let (book, sums) = match names {
                Names::Kyutai => (format!("quantizer.{part}.vq.layers.{index}._codebook"), "embedding_sum"),
                Names::Transformers => (format!("quantizer.{part}.layers.{index}.codebook"), "embed_sum"),
            };
            let mut vectors = tensors.values(&format!("{book}.{sums}"), &[bins, dimension])?;
            let usages = tensors.values(&format!("{book}.cluster_usage"), &[bins])?;
            for (vector, usage) in vectors.chunks_mut(dimension).zip(usages) {
                vector.iter_mut().for_each(|value| *value /= usage.max(1e-5));
            }
            anyhow::Ok(Codebook::new(b, &vectors, dimension))
        };
        let half = |b: &mut B, side: &str| {
            let mut projection = |part: &str| {
                tensors.matrix(b, part, precision.at_least_f32(), || match side {
                    "encoder" => Ok(tensors
                        .unbiased(&format!("quantizer.{part}.input_proj"), &[dimension, width, 1])?
                        .scaled(&vec![-1.0; dimension])),
                    _ => tensors.unbiased(&format!("quantizer.{part}.output_proj"), &[width, dimension, 1]),
                })
            };
            let projections = [projection(parts[0])?, projection(parts[1])?];
            let [outer, inner] = Convolutions::load(b, &config.seanet, (tensors, names), side, precision)?;
            let transformer = Transformer::of_codec(b, &config.transformer, (tensors, names), side, precision)?;
            anyhow::Ok(Half { outer, inner, transformer, projections })
        };
        Ok(Self {
            books: (0..books).map(|index| book(b, index)).collect::<Result<_>>()?,
            encoder: half(b, "encoder")?,
            decoder: decodes.then(|| half(b, "decoder")).transpose()?,
        })
    }

    pub fn books(&self) -> usize {
        self.books.len()
    }

    /// Of one stream, in both directions. Its convolutions carry a hundredth as much.
    pub fn stream_bytes(&self) -> usize {
        let own = &self.encoder.transformer;
        (1 + usize::from(self.decoder.is_some())) * context_bytes(own.shape(), own.window + ROWS)
    }

    pub fn encoder_memory(&self, b: &mut B, slots: usize) -> Memory<B> {
        self.encoder.memory(b, slots)
    }

    pub fn decoder_memory(&self, b: &mut B, slots: usize) -> Option<Memory<B>> {
        self.decoder.as_ref().map(|decoder| decoder.memory(b, slots))
    }

    /// `samples` has a frame for each stream. It takes the sampler's first rounds, one for each codebook.
    pub fn encode(
        &self,
        b: &mut B,
        (streams, samples): (Vec<Stream>, &[f32]),
        (sampler, codes): (&mut B::Sampler, &mut [B::Indices]),
        memory: &mut Memory<B>,
    ) {
        let (Half { outer, inner, transformer, projections }, [x, shortfall, scores]) = (&self.encoder, &mut memory.x);
        let (spans, mut contexts) = split(streams);
        b.write(samples, 1, x);
        outer.run(b, x, with_rows(&spans, FRAME), &mut memory.outer);
        transformer.run(b, x, &mut contexts, &mut memory.transformer);
        inner.run(b, x, with_rows(&spans, ROWS), &mut memory.inner);
        for (projection, own) in projections.iter().zip([0..1, 1..self.books.len()]) {
            b.linear(x, projection, shortfall, Merge::SET);
            quantise(b, &self.books[own.clone()], [shortfall, scores], (sampler, own.clone()), &mut codes[own]);
        }
    }

    /// Gives a row of samples for each stream.
    pub fn decode<'a>(
        &self,
        b: &mut B,
        streams: Vec<Stream>,
        codes: &[B::Indices],
        memory: &'a mut Memory<B>,
    ) -> &'a B::Tensor {
        let Half { outer, inner, transformer, projections } = self.decoder.as_ref().expect("it has a decoder's memory");
        let ([x, sum, _], (spans, mut contexts)) = (&mut memory.x, split(streams));
        for (projection, own) in projections.iter().zip([0..1, 1..self.books.len()]) {
            own.clone().for_each(|book| b.gather(&self.books[book].vectors, &codes[book], sum, book > own.start));
            b.linear(sum, projection, x, Merge { accumulate: own.start > 0, skip: None });
        }
        inner.run(b, x, with_rows(&spans, 1), &mut memory.inner);
        transformer.run(b, x, &mut contexts, &mut memory.transformer);
        outer.run(b, x, with_rows(&spans, ROWS), &mut memory.outer);
        x.reshape(FRAME);
        x
    }

    /// Streams the same number of frames of each recording through the codec and back. Gives each one's codes, by frame
    /// and then codebook, and its sound. `stepped` is called after each frame.
    pub fn round_trip(&self, b: &mut B, recordings: &[&[f32]], mut stepped: impl FnMut()) -> Vec<(Vec<u32>, Vec<f32>)> {
        let (count, mut results) = (recordings.len(), vec![(Vec::new(), Vec::new()); recordings.len()]);
        let (mut encoder, mut decoder) = (self.encoder_memory(b, count), self.decoder_memory(b, count));
        let [mut heard, mut said] = [(); 2].map(|()| Vec::from_iter((0..count).map(|_| Context::default())));
        let (mut sampler, mut samples, mut sound) = (B::Sampler::default(), Samples::default(), Vec::new());
        let mut codes = Vec::from_iter(self.books.iter().map(|_| B::Indices::default()));
        fn streams(contexts: &mut [Context]) -> Vec<Stream<'_>> {
            contexts.iter_mut().enumerate().map(|(slot, context)| Stream { slot, context }).collect()
        }
        for frame in 0..recordings.iter().map(|own| own.len() / FRAME).min().unwrap_or(0) {
            let input = Vec::from_iter(recordings.iter().flat_map(|own| &own[frame * FRAME..][..FRAME]).copied());
            let rules = std::iter::repeat_n(SamplingParams::default(), count * codes.len());
            b.write_sampler(rules, codes.len(), &mut sampler);
            self.encode(b, (streams(&mut heard), &input), (&mut sampler, &mut codes), &mut encoder);
            let made = decoder.as_mut().map(|memory| self.decode(b, streams(&mut said), &codes, memory));
            made.inspect(|made| b.begin_read(made));
            b.read_samples(&sampler, &mut samples);
            made.inspect(|made| b.finish_read(made, &mut sound));
            for (index, (codes, own)) in results.iter_mut().enumerate() {
                codes.extend(samples.iter().skip(index).step_by(count).map(|sampled| sampled.token));
                own.extend(sound.iter().skip(index * FRAME).take(FRAME));
            }
            stepped();
        }
        results
    }
}

impl<B: Backend> Half<B> {
    fn memory(&self, b: &mut B, slots: usize) -> Memory<B> {
        Memory {
            outer: self.outer.memory(b, slots),
            inner: self.inner.memory(b, slots),
            transformer: self.transformer.memory(b, slots, ROWS),
            x: Default::default(),
        }
    }
}

fn split(streams: Vec<Stream<'_>>) -> (Vec<CarrySpan>, Vec<&mut Context>) {
    streams
        .into_iter()
        .map(|own| (CarrySpan { rows: 1, slot: own.slot, is_new: own.context.len == 0 }, own.context))
        .unzip()
}
