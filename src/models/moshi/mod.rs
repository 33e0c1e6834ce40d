//! Moshi (Défossez et al., <https://arxiv.org/abs/2410.00037>), and two models with its layout: PersonaPlex, which takes
//! a voice and a persona, and Kyutai STT, which only writes down what it hears.

mod config;
mod depformer;
mod dialogue;
mod entry;
mod network;
mod pieces;
mod stt;
#[cfg(test)]
mod tests;
mod turns;
mod voices;

pub use entry::Entry;

/// The text of a frame in which no word starts, and of the frame before one in which one does.
const PADDING: u32 = 3;
const END_OF_PADDING: u32 = 0;
