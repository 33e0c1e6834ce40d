//! The talker's head. In a few passes it draws a vector from a mixture of Gaussians, and settles more codebooks by it.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::gemma::Gemma;
use super::talker::NAME;
use crate::compute::{
    self, Activation, Backend, MAX_EXPERTS, Merge, Norm, QUANT_BLOCK, Routing, SamplingParams, Shape, Weights,
};
use crate::models::codebooks::{Codebook, quantise};
use crate::models::sections::ensure_in_range;
use crate::models::transformer::{Block, Scratch};

const ITERATIONS: usize = 8;

#[derive(Clone)]
pub struct Config {
    pub codes: Codes,
    pub sampling: Sampling,
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Codes {
    pub latent_size: usize,
    pub codebook_size: usize,
    pub num_quantizers: usize,
    exponent: f32,
    mog_head_config: Head,
}

impl Default for Codes {
    fn default() -> Self {
        Self {
            latent_size: 512,
            codebook_size: 1024,
            num_quantizers: 31,
            exponent: 3.0,
            mog_head_config: Head::default(),
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default)]
struct Head {
    intermediate_size: usize,
    num_layers: usize,
    num_predictions: usize,
    low_rank: usize,
    min_log_std: f32,
}

impl Default for Head {
    fn default() -> Self {
        Self { intermediate_size: 4608, num_layers: 3, num_predictions: 1024, low_rank: 64, min_log_std: -4.0 }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Sampling {
    /// From one up it is a top-k.
    inference_top_p_or_k: f32,
    inference_noise_scale: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { inference_top_p_or_k: 0.95, inference_noise_scale: 0.001 }
    }
}

/// It makes the negative of each sample, which is what [`quantise`] takes.
pub struct Mixture<B: Backend> {
    pub embed_sound: B::Matrix,
    /// The sum of the silent frame's vectors.
    pub silence: Vec<f32>,
    layers: Vec<Block<B>>,
    norm: Norm<B::Tensor>,
    logits: B::Matrix,
    /// Turns a component that has been drawn into scores that route to it.
    identity: B::Tensor,
    means: compute::Mixture<B::Experts>,
    /// Means of zero, and how far the logarithm of the deviation is above its floor.
    deviations: B::Matrix,
    offset: B::Matrix,
    books: Vec<Codebook<B>>,
    passes: Vec<Range<usize>>,
    sampling: Sampling,
    noise_scale: f32,
}

pub struct Memory<B: Backend> {
    scratch: Scratch<B>,
    tensors: [B::Tensor; 3],
    indices: [B::Indices; 2],
    /// Those of each codebook.
    pub codes: Vec<B::Indices>,
}

/// The codebooks that each pass settles.
fn schedule(books: usize, exponent: f32) -> Vec<Range<usize>> {
    let unsettled = |pass: usize| (1.0 - (pass as f32 / ITERATIONS as f32).powf(exponent)).powf(1.0 / exponent);
    let settled = |pass: usize| books - (unsettled(pass) * books as f32).ceil() as usize;
    (0..ITERATIONS).map(|pass| settled(pass)..settled(pass + 1)).filter(|own| !own.is_empty()).collect()
}

impl<B: Backend> Mixture<B> {
    pub fn new(b: &mut B, Config { codes, sampling }: &Config, gemma: Gemma) -> Result<Self> {
        let Codes { latent_size: latent, codebook_size: size, num_quantizers: count, exponent, .. } = *codes;
        let Head {
            intermediate_size: hidden,
            num_layers,
            num_predictions: components,
            low_rank: rank,
            min_log_std: floor,
        } = codes.mog_head_config;
        let (Gemma { tensors, width, precision }, head) = (gemma, format!("{NAME}.mog_head"));
        ensure_in_range("talker's head", &[latent, size, count, hidden, num_layers, components, rank])?;
        ensure!(
            components <= MAX_EXPERTS
                && [width % QUANT_BLOCK, rank % QUANT_BLOCK] == [0; 2]
                && (0.1..100.0).contains(&exponent),
            "the talker's head has sizes that are not supported"
        );
        let (mut up, mut down) = (Vec::new(), Vec::new());
        for index in 0..components {
            let own = index * rank..(index + 1) * rank;
            let first = || tensors.part(&format!("{head}.proj_mus.weight"), [components * rank, width], own);
            up.push(tensors.matrix(b, &head, precision, first)?);
            down.push(tensors.matrix(b, &head, precision, || {
                let values = tensors.slice(&format!("{head}.low_mat"), &[components, latent, rank], index)?;
                let second = Weights { values, bias: None, inputs: rank, taps: 1, activation: Activation::None };
                Ok(second.scaled(&vec![-floor.exp(); latent]))
            })?);
        }
        let deviations = tensors.matrix(b, &head, precision, || {
            let one = tensors.unbiased(&format!("{head}.proj_logs"), &[1, width])?;
            let values = [vec![0.0; latent * one.values.len()], one.values.repeat(latent)].concat();
            let bias = Some([vec![0.0; latent], vec![-floor; latent]].concat());
            Ok(Weights { values, bias, activation: Activation::Relu, ..one })
        })?;
        let (mut books, mut silence) = (Vec::new(), vec![0.0; latent]);
        let silent_codes = tensors.values("tts_model.codec_silence_tokens", &[count])?;
        for index in 0..count {
            let vectors = tensors.slice(&format!("{NAME}.rvq_embs"), &[count, size, latent], index)?;
            let own = silent_codes.get(index).and_then(|&code| vectors.chunks(latent).nth(code as usize));
            silence.iter_mut().zip(own.unwrap_or_default()).for_each(|(sum, value)| *sum += value);
            books.push(Codebook::new(b, &vectors, latent));
        }
        let layer =
            |index| gemma.feed_forward(b, &format!("{head}.mlp_stack.{index}"), ["pre_norm", "post_norm"], hidden);
        let identity = Vec::from_iter((0..components.pow(2)).map(|at| f32::from(at.is_multiple_of(components + 1))));
        Ok(Self {
            layers: (0..num_layers).map(layer).collect::<Result<_>>()?,
            embed_sound: gemma.matrix(b, NAME, &[("embed_code", width)], latent)?,
            silence,
            norm: gemma.norm(b, &format!("{head}.mlp_stack.{num_layers}"))?,
            logits: gemma.matrix(b, &head, &[("proj_logits", components)], width)?,
            identity: b.tensor(&identity, components),
            means: compute::Mixture {
                up: b.experts(up),
                down: b.experts(down),
                routing: Routing { experts: components, chosen: 1, renormalises: true, shared: 0 },
            },
            deviations,
            offset: tensors.matrix(b, &head, precision, || {
                Ok(tensors.unbiased(&format!("{head}.proj_else"), &[latent, width])?.scaled(&vec![-1.0; latent]))
            })?,
            books,
            passes: schedule(count, exponent),
            sampling: sampling.clone(),
            noise_scale: sampling.inference_noise_scale * floor.exp(),
        })
    }

    pub fn memory(&self) -> Memory<B> {
        let (scratch, tensors, indices) = Default::default();
        Memory { scratch, tensors, indices, codes: self.books.iter().map(|_| Default::default()).collect() }
    }

    /// The rules of its rounds, and its noise. `amount` scales all the randomness.
    pub fn randomness(
        &self,
        randoms: &mut [&mut fastrand::Rng],
        amount: f32,
    ) -> (Vec<SamplingParams<'static>>, Vec<f32>) {
        let (greedy, cut) = (SamplingParams::default(), self.sampling.inference_top_p_or_k);
        let (top_p, top_k) = if cut > 1.0 { (1.0, cut as usize) } else { (cut, 0) };
        let (mut rules, mut noise) = (Vec::new(), Vec::new());
        for pass in &self.passes {
            for random in &mut *randoms {
                rules.push(SamplingParams {
                    temperature: amount,
                    draw: random.f32(),
                    min_p: 0.0,
                    top_p,
                    top_k,
                    ..greedy
                });
                // It is so faint that only its variance matters.
                let size = amount * self.noise_scale * 12.0_f32.sqrt();
                noise.extend(self.silence.iter().map(|_| size * (random.f32() - 0.5)));
            }
            rules.extend(std::iter::repeat_n(greedy, pass.len() * randoms.len()));
        }
        (rules, noise)
    }

    /// Fills [`Memory::codes`], and gives the sum of their vectors.
    pub fn draw<'a>(
        &self,
        b: &mut B,
        hidden: &B::Tensor,
        noise: &[f32],
        (sampler, mut round): (&mut B::Sampler, usize),
        memory: &'a mut Memory<B>,
    ) -> &'a B::Tensor {
        let Memory { scratch: s, tensors: [x, sample, sum], indices: [rows, component], codes } = memory;
        b.write_indices(&Vec::from_iter(0..hidden.rows() as u32), rows);
        for (books, noise) in self.passes.iter().zip(noise.chunks(hidden.rows() * self.silence.len())) {
            match books.start {
                0 => b.gather(hidden, rows, x, false),
                _ => b.linear(sum, &self.embed_sound, x, Merge::plus(hidden)),
            }
            self.layers.iter().for_each(|layer| layer.feed_forward(b, x, s));
            b.norm(x, &self.norm, Activation::None, &mut s.inner, false);
            b.linear(&s.inner, &self.logits, &mut s.wide, Merge::SET);
            b.draw(&s.wide, sampler, round, 0, component);
            b.gather(&self.identity, component, &mut s.wide, false);
            b.write(noise, self.silence.len(), sample);
            b.mix_experts(&s.inner, &s.wide, &self.means, sample);
            b.linear(&s.inner, &self.deviations, &mut s.wide, Merge::SET);
            b.sample_gaussians(&s.wide, rows, sample);
            b.linear(&s.inner, &self.offset, sample, Merge::ADD);
            let rounds = round + 1..round + 1 + books.len();
            round = rounds.end;
            quantise(
                b,
                &self.books[books.clone()],
                [sample, &mut s.wide],
                (sampler, rounds),
                &mut codes[books.clone()],
            );
            books.clone().for_each(|book| b.gather(&self.books[book].vectors, &codes[book], sum, book > 0));
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_published_head_settles_its_codebooks_in_five_passes() {
        assert_eq!(super::schedule(31, 3.0), [0..1, 1..2, 2..5, 5..9, 9..31]);
    }
}
