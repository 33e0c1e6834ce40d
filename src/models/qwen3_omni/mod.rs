//! Qwen3-Omni (<https://arxiv.org/abs/2509.17765>), as `Qwen3OmniMoeForConditionalGeneration` of transformers has it.
//!
//! Its two encoders make [`Embeddings`](super::embeddings::Embeddings) for its thinker, which is a [`Llama`](super::llama::Llama).
//! The vision encoder is Qwen3-VL's. The talker turns the reply's tokens into frames of codes, and code2wav turns
//! those into sound.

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
mod vocoder;
mod word_times;

pub use entry::Entry;
pub use sampling::Sampling;

pub const MODEL_TYPE: &str = "qwen3_omni_moe";
