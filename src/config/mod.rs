//! The server's settings.

mod pipeline;

use serde::Deserialize;

pub use pipeline::*;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub compute: Compute,
    pub hearing: Hearing,
    pub thinker: Thinker,
    pub talker: Talker,
    pub code2wav: Code2wav,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub max_sessions: usize,
}

impl Default for Server {
    fn default() -> Self {
        Self { max_sessions: 64 }
    }
}
