//! A sum whose terms fade with time.

use std::time::Instant;

#[derive(Clone, Copy)]
pub struct Fading {
    /// In seconds.
    memory: f64,
    sum: Option<(f64, Instant)>,
}

impl Fading {
    pub fn over(memory: f64) -> Self {
        Self { memory, sum: None }
    }

    pub fn at(&self, now: Instant) -> f64 {
        self.sum.map_or(0.0, |(sum, since)| sum * (-(now - since).as_secs_f64() / self.memory).exp())
    }

    pub fn add(&mut self, term: f64, now: Instant) {
        self.sum = Some((self.at(now) + term, now));
    }
}
