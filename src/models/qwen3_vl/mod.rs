//! Qwen3-VL, dense or with experts, as `Qwen3VLForConditionalGeneration` of transformers has it.
//!
//! Its vision encoder, which Qwen3-Omni has too, makes [`Embeddings`](super::embeddings::Embeddings) for its thinker,
//! which is a [`Llama`](super::llama::Llama).

mod entry;
#[cfg(test)]
mod tests;
mod vision;

pub use entry::Entry;
pub use vision::VisionEncoder;
