//! MiniCPM-o 4.5 (<https://huggingface.co/openbmb/MiniCPM-o-4_5>), without its talker and vocoder.
//!
//! Its thinker is a Qwen3, and `audio` and `vision` are its encoders. The engine serves those as it does any thinker's.
//! `dialogue` is its full-duplex loop over the same thinker: once a second it reads a unit of pictures and sound, and
//! `writer` has it listen or say a few words. `history` decides which units it forgets.

mod audio;
mod dialogue;
mod entry;
mod features;
mod history;
#[cfg(test)]
mod tests;
mod vision;
mod writer;

pub use entry::Entry;
