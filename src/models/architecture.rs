//! What an architecture tells the registry about itself, and how it hands its models to whoever runs them.

use anyhow::{Result, bail};
use serde_json::Value;

use super::footprint::Footprint;
use super::hub::Checkpoint;
use super::roles::{AudioEncoder, Decoder, Duplex, Recogniser, Talker, VisionEncoder, Vocoder};
use crate::compute::{Backend, Precision};
use crate::config::{self, Config};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Recogniser,
    AudioEncoder,
    VisionEncoder,
    Decoder,
    /// A talker and its vocoder.
    Synthesiser,
    /// A thinker that needs no other part.
    Duplex,
}

/// A checkpoint, with the settings that it is loaded by.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub checkpoint: &'a Checkpoint,
    /// Its `config.json`, or null if it has none.
    pub json: &'a Value,
    pub config: &'a Config,
}

pub fn precision(config: &config::Compute) -> Precision {
    match config.weights {
        config::Precision::Int8 => Precision::Int8,
        config::Precision::F32 => Precision::F32,
        config::Precision::Bf16 => Precision::Bf16,
        config::Precision::TrueF32 => Precision::TrueF32,
    }
}

impl Source<'_> {
    pub fn precision(&self) -> Precision {
        precision(&self.config.compute)
    }
}

/// Each function is only asked about a part that the architecture has.
pub trait Architecture {
    /// The values of `model_type` for which it has this part. An empty one stands for a checkpoint that names none.
    fn model_types(part: Part) -> &'static [&'static str];

    /// The `model_type` of a thinker that names none, if it is this architecture's. `json` is null if it has no config.
    fn recognise(_checkpoint: &Checkpoint, _json: &Value) -> Option<&'static str> {
        None
    }

    /// The memory that the part needs for this many workers. It reads nothing but the config, and refuses what it can
    /// tell from that will not work.
    fn footprint(part: Part, source: Source, workers: usize) -> Result<Footprint>;

    /// Brings every file that loading would open into the cache. No weights are read.
    fn pull(part: Part, source: Source) -> Result<()>;

    /// Calls the host's method for this part.
    fn load<B: Backend>(part: Part, source: Source, host: &mut impl Host<B>) -> Result<()>;
}

/// Runs models. It calls `load` once for each device that it wants one on, and warms each up by its role.
pub trait Host<B: Backend> {
    fn recogniser<M: Recogniser<B>>(&mut self, _load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        bail!("a recogniser cannot be run here")
    }

    fn audio_encoder<M: AudioEncoder<B>>(&mut self, _load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        bail!("an audio encoder cannot be run here")
    }

    fn vision_encoder<M: VisionEncoder<B>>(&mut self, _load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        bail!("a vision encoder cannot be run here")
    }

    /// The checkpoint has its tokenizer and its chat template.
    fn decoder<M: Decoder<B>>(&mut self, _: &Checkpoint, _load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        bail!("a decoder cannot be run here")
    }

    fn duplex<M: Duplex<B>>(&mut self, _load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        bail!("a full-duplex model cannot be run here")
    }

    /// A decoder, and a full-duplex model with the same weights. Only the decoder is needed.
    fn duplex_decoder<M: Decoder<B>, D: Duplex<B>>(
        &mut self,
        checkpoint: &Checkpoint,
        mut load: impl FnMut(&mut B) -> Result<(M, D)>,
    ) -> Result<()> {
        self.decoder(checkpoint, |b| Ok(load(b)?.0))
    }

    fn synthesiser<T: Talker<B>, V: Vocoder<B, Input = T::Output>>(
        &mut self,
        _load: impl FnMut(&mut B) -> Result<(T, V)>,
    ) -> Result<()> {
        bail!("a synthesiser cannot be run here")
    }
}
