//! Drivers that measure any Realtime server. They use only the wire.

pub mod latency;
pub mod load;
mod script;
pub mod turns;

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

/// What ends a caller's turn.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Detection {
    /// The caller, with its last word
    Commit,
    /// The server, after 500 ms of silence
    ServerVad,
    /// The server, once the sentence sounds finished
    SemanticVad,
}

impl Detection {
    pub fn wire(self) -> Value {
        match self {
            Self::Commit => Value::Null,
            Self::ServerVad => json!({"type": "server_vad", "silence_duration_ms": 500}),
            Self::SemanticVad => json!({"type": "semantic_vad"}),
        }
    }
}

fn ms(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// The percentile that is one of the values.
pub fn nearest_rank(sorted: &[f64], percent: usize) -> Option<f64> {
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

/// Speech at the wire's rate, from its first sound to its last.
#[derive(Clone)]
pub struct Clip {
    pub samples: Vec<f32>,
    /// Where each written word ends: in bytes of its text, and in samples.
    pub words: Vec<(usize, usize)>,
}

/// Says a text in the voice with the given number.
pub type Narrate<'a> = &'a mut dyn FnMut(&str, usize) -> anyhow::Result<Clip>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub count: usize,
    pub median: f64,
    pub p90: f64,
    pub mean: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<f64> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let (count, last) = (sorted.len(), sorted.len().checked_sub(1)?);
        let quantile = |share: f64| {
            let place = share * last as f64;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        Some(Self { count, median: quantile(0.5), p90: quantile(0.9), mean: sorted.iter().sum::<f64>() / count as f64 })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "median {:.0} ms, p90 {:.0} ms, mean {:.0} ms", self.median, self.p90, self.mean)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_interpolated() {
        let spread = Spread::of([40.0, 10.0, 30.0, 20.0, 0.0, 200.0]).unwrap();
        assert_eq!(spread, Spread { count: 6, median: 25.0, p90: 120.0, mean: 50.0 });
        assert_eq!(Spread::of([]), None);
    }
}
