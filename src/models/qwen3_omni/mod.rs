//! Qwen3-Omni (<https://arxiv.org/abs/2509.17765>), as `Qwen3OmniMoeForConditionalGeneration` of transformers has it.
//!
//! Its two encoders make [`Embeddings`](super::embeddings::Embeddings) for its thinker, which is a [`Llama`](super::llama::Llama).
//! The talker turns the reply's tokens into frames of codes, and code2wav turns those into sound.

pub mod audio;
pub mod code2wav;
mod entry;
mod sampling;
#[cfg(test)]
mod speech_tests;
pub mod talker;
#[cfg(test)]
mod tests;
pub mod trial;
pub mod vision;
mod vocoder;
mod word_times;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use entry::Entry;
pub use sampling::Sampling;

pub const MODEL_TYPE: &str = "qwen3_omni_moe";

fn section<T: DeserializeOwned>(config: &Value, path: &str) -> Result<T> {
    let json = config.pointer(path).with_context(|| format!("config.json has no {path}"))?;
    serde_path_to_error::deserialize(json).with_context(|| format!("cannot understand {path} of config.json"))
}

fn ensure_in_range(part: &str, sizes: &[usize]) -> Result<()> {
    ensure!(sizes.iter().all(|size| (1..1 << 15).contains(size)), "the {part} has a size that is out of range");
    Ok(())
}
