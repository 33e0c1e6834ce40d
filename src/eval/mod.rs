//! Harnesses that score a server. They use only the wire.
//!
//! `calls` checks function calls. The rest is Omni-DuplexEval, for any server of the duplex dialect:
//! `data` reads samples, `replay` plays them at a server and stores what it said, and `scoring` has that judged.
//! `summary` adds the scores up, `check` holds them to a config's floors, and `page` shows them.

mod artifacts;
pub mod calls;
pub mod check;
pub mod data;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod page;
pub mod replay;
pub mod scoring;
pub mod summary;
mod timed_text;

use serde::Serialize;

pub use artifacts::{read_json, write_json};

/// What went wrong with one row or sample. The others go on.
#[derive(Clone, Debug, Serialize)]
pub struct Problem {
    pub sample: String,
    pub error: String,
}

impl Problem {
    /// Also tells the user at once.
    fn report(sample: String, error: &anyhow::Error) -> Self {
        let [sample, error] = [sample, format!("{error:#}")].map(|text| text.replace(char::is_control, " "));
        eprintln!("{sample}: {error}");
        Self { sample, error }
    }
}

fn rounded(value: f64, decimals: i32) -> f64 {
    // The sum is never a negative zero.
    (value * 10_f64.powi(decimals)).round() / 10_f64.powi(decimals) + 0.0
}

fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| rounded(sum / f64::from(count), 4))
}

fn positive(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value > 0.0)
        .ok_or("it must be a number above 0".into())
}
