//! Rotary positions (Su et al., <https://arxiv.org/abs/2104.09864>).

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::models::embeddings::Position;

#[derive(Clone, Debug)]
pub struct Rotary {
    /// For each pair of a head's dimensions, in radians per position.
    rates: Vec<f64>,
    /// The pairs take turns to follow time, height and width, until these many have followed each.
    sections: [usize; 3],
}

/// Llama 3 slows the waves that were too long to turn often in the context that it was first trained on.
#[derive(Deserialize)]
struct Stretch {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Rotary {
    /// `settings` is a config's `rope_parameters`, or the older `rope_scaling`, which has no `theta` of its own.
    pub fn new(head_dim: usize, theta: f64, settings: &Value) -> Result<Self> {
        ensure!(head_dim.is_multiple_of(2), "a rotary head cannot have {head_dim} dimensions");
        let (half, theta) = (head_dim / 2, settings["rope_theta"].as_f64().unwrap_or(theta));
        let mut rates: Vec<f64> = (0..half).map(|i| theta.powf(-(i as f64) / half as f64)).collect();
        match settings["rope_type"].as_str().or(settings["type"].as_str()).unwrap_or("default") {
            "default" => {}
            "llama3" => {
                let Stretch { factor, low_freq_factor: low, high_freq_factor: high, original_max_position_embeddings } =
                    Stretch::deserialize(settings).context("cannot understand the rotary scaling")?;
                for rate in &mut rates {
                    let turns = original_max_position_embeddings * *rate / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    *rate *= kept + (1.0 - kept) / factor;
                }
            }
            other => bail!("the rotary scaling {other:?} is not supported"),
        }
        ensure!(rates.iter().all(|rate| rate.is_finite()), "the rotary settings are out of range");
        let sections = Option::deserialize(&settings["mrope_section"]).context("cannot understand mrope_section")?;
        Ok(Self { rates, sections: sections.unwrap_or_default() })
    }

    pub fn has_sections(&self) -> bool {
        self.sections != [0; 3]
    }

    /// Appends the cosines and then the sines of a position.
    pub fn extend(&self, angles: &mut Vec<f32>, position: Position) {
        let along = |pair: usize| f64::from(position[if pair / 3 < self.sections[pair % 3] { pair % 3 } else { 0 }]);
        for wave in [f64::cos, f64::sin] {
            angles.extend(self.rates.iter().enumerate().map(|(pair, rate)| wave(along(pair) * rate) as f32));
        }
    }
}
