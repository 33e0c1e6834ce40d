//! How a call's audio travels. On this side of it, sound is always at [`RATE`].

use anyhow::Result;
use serde_json::{Value, json};

use super::RATE;
use crate::media::{Encoding, Resampler};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Line {
    /// 16-bit samples at 24 kHz
    Pcm,
    /// A telephone's mu-law at 8 kHz
    G711,
}

impl Line {
    /// For `audio.input.format` and `audio.output.format`.
    pub fn format(self) -> Value {
        match self {
            Self::Pcm => json!({"type": "audio/pcm", "rate": RATE}),
            Self::G711 => json!({"type": "audio/pcmu"}),
        }
    }
}

pub struct Codec {
    encoding: Encoding,
    outgoing: Resampler,
    incoming: Resampler,
}

impl Codec {
    pub fn new(line: Line) -> Result<Self> {
        let (encoding, rate) = match line {
            Line::Pcm => (Encoding::Pcm16, RATE),
            Line::G711 => (Encoding::Ulaw, 8000),
        };
        Ok(Self { encoding, outgoing: Resampler::new(RATE, rate)?, incoming: Resampler::new(rate, RATE)? })
    }

    pub fn encode(&mut self, samples: &[f32]) -> Vec<u8> {
        let mut converted = Vec::new();
        self.outgoing.push(samples, &mut converted);
        self.encoding.encode(&converted)
    }

    pub fn decode(&mut self, bytes: &[u8]) -> Result<Vec<f32>> {
        let mut converted = Vec::new();
        self.incoming.push(&self.encoding.decode(bytes)?, &mut converted);
        Ok(converted)
    }
}
