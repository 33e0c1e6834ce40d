//! The architectures, each written once over [`crate::compute::Backend`], and the loading of their checkpoints.

pub mod architecture;
pub mod batch;
pub mod bert;
mod carried;
mod codebooks;
mod conformer;
#[cfg(test)]
mod duplex_checks;
pub mod embeddings;
mod encoder;
pub mod error;
pub mod files;
pub mod footprint;
pub mod hub;
pub mod kokoro;
pub mod llama;
pub mod mimi;
mod minicpm_o;
mod moshi;
#[cfg(test)]
mod on_cuda;
mod onnx;
pub mod parakeet;
#[cfg(any(test, fuzzing))]
pub mod parity;
pub mod qwen3_omni;
mod qwen3_vl;
pub mod registry;
pub mod roles;
mod sections;
pub mod segments;
pub mod siglip;
pub mod smart_turn;
mod stand_in;
mod tokenizer;
pub mod tokens;
mod transformer;
pub mod trial;
mod tts;
pub mod vad;
pub mod vits;
mod voicechat;
mod weight_cache;
pub mod whisper;
