//! How one reply's tokens are chosen: as its client asks, and otherwise by the thinker's defaults.

use crate::compute::SamplingParams;
use crate::engine::job::Sampling;
use crate::models::llama::GenerationConfig;

pub struct Sampler {
    asked: Sampling,
    defaults: GenerationConfig,
    random: fastrand::Rng,
    /// The prompt and the reply, if there is a repetition penalty.
    earlier: Vec<u32>,
    offsets: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(asked: Sampling, defaults: GenerationConfig, prompt: &[u32], vocabulary: u32) -> Self {
        let random = asked.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        let mut sampler = Self { asked, defaults, random, earlier: Vec::new(), offsets: Vec::new() };
        if sampler.repetition_penalty() != 1.0 {
            // A picture's token is in no vocabulary.
            sampler.earlier.extend(prompt.iter().filter(|token| **token < vocabulary));
        }
        sampler
    }

    /// For the next token.
    pub fn params(&mut self) -> SamplingParams<'_> {
        SamplingParams {
            temperature: self.asked.temperature.unwrap_or(self.defaults.temperature),
            draw: self.random.f32(),
            repetition_penalty: self.repetition_penalty(),
            earlier: &self.earlier,
            offsets: &self.offsets,
            min_p: self.defaults.min_p,
            top_k: self.defaults.top_k,
            top_p: self.asked.top_p.unwrap_or(self.defaults.top_p),
            ..SamplingParams::default()
        }
    }

    pub fn take(&mut self, token: u32) {
        if self.repetition_penalty() != 1.0 {
            self.earlier.push(token);
        }
        let [once, each] = [self.asked.presence_penalty, self.asked.frequency_penalty].map(Option::unwrap_or_default);
        match self.offsets.binary_search_by_key(&token, |(own, _)| *own) {
            Ok(at) => self.offsets[at].1 -= each,
            Err(at) if once != 0.0 || each != 0.0 => self.offsets.insert(at, (token, -once - each)),
            Err(_) => {}
        }
    }

    fn repetition_penalty(&self) -> f32 {
        self.asked.repetition_penalty.unwrap_or(self.defaults.repetition_penalty)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_settings_come_before_the_defaults_and_penalties_add_up() {
        let defaults = GenerationConfig { temperature: 0.7, top_p: 0.8, repetition_penalty: 1.1, ..Default::default() };
        let (presence_penalty, frequency_penalty) = (Some(1.0), Some(0.25));
        let asked = Sampling { top_p: Some(0.5), presence_penalty, frequency_penalty, ..Sampling::default() };
        let mut sampler = Sampler::new(asked, defaults, &[3, 1000], 10);
        [7, 5, 7].into_iter().for_each(|token| sampler.take(token));
        let params = sampler.params();
        assert_eq!((params.temperature, params.top_p, params.repetition_penalty), (0.7, 0.5, 1.1));
        assert_eq!((params.earlier, params.offsets), (&[3, 7, 5, 7][..], &[(5, -1.25), (7, -1.5)][..]));
    }
}
