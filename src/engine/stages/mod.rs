//! The stages of the default pipeline.

mod hearing;
mod sequences;
mod speaking;
#[cfg(test)]
mod tests;
mod thinker;

pub use hearing::Hearing;
pub use speaking::{Code2wav, Speaker, Talker};
pub use thinker::Thinker;

const WRONG_STAGE: &str = "the work was sent to the wrong stage";
