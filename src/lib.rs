//! Antiphon holds live voice and video conversations with open models, for many callers at once.
//!
//! The product is the `antiphon` binary, so this library exports only [`run`]. Imports point one way:
//! `cli`, `server`, `session`, `engine`, `models`, `compute`. `config`, `metrics`, `protocol`, `functions`,
//! `http_client`, `media`, `pool`, `speech` and `text` are leaves, but for the pictures and tools that `protocol` takes
//! from `media` and `functions`, and `client`, `bench` and `eval` reach a server only by the wire.
//! `docs/architecture.md` follows a turn through them.

// A fuzzer's build leaves out `run`, and with it most of the code.
#![cfg_attr(fuzzing, allow(dead_code, unused_imports))]

mod bench;
mod cli;
mod client;
#[allow(unsafe_code)]
mod compute;
mod config;
mod doctor;
mod engine;
mod eval;
mod functions;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod http_client;
mod media;
mod metrics;
mod models;
mod pool;
mod protocol;
mod server;
mod session;
mod speech;
mod text;

#[cfg(not(fuzzing))]
pub use cli::run;
