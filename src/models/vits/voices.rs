//! The loaded voices, which a talker and its vocoder share.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Vits, public_name, untrained};
use crate::compute::{Backend, Precision};
use crate::models::hub::Checkpoint;
use crate::models::roles::Voice;
use crate::speech::{Phonemizer, language_code};

/// A voice, and the way to its phonemes.
pub struct Speaker<B: Backend> {
    pub(super) name: String,
    pub(super) vits: Vits<B>,
    pub(super) phonemizer: Phonemizer,
    /// Multiplies the speed that is asked for.
    pub(super) pace: f32,
}

pub type Voices<B> = Arc<[Speaker<B>]>;

/// With random weights, every name is given an untrained voice of medium quality, and no file is read.
pub fn load_voices<B: Backend>(
    b: &mut B,
    checkpoint: &Checkpoint,
    names: &[String],
    precision: Precision,
) -> Result<Voices<B>> {
    let mut load = |name: &str| match checkpoint.is_random {
        true => Speaker::new(name, Vits::untrained(b, false, precision)?, untrained::PACE),
        false => Speaker::new(name, Vits::load(b, checkpoint, name, precision)?, 1.0),
    };
    names.iter().map(|name| load(name).with_context(|| format!("cannot load the voice {name:?}"))).collect()
}

impl<B: Backend> Speaker<B> {
    pub(super) fn new(name: &str, vits: Vits<B>, pace: f32) -> Result<Self> {
        Ok(Self { name: public_name(name), phonemizer: Phonemizer::new(&vits.card.espeak.voice)?, vits, pace })
    }

    pub(super) fn describe(&self) -> Voice {
        let language = Some(language_code(&self.vits.card.espeak.voice));
        Voice { name: self.name.clone(), sample_rate: self.vits.sample_rate(), language, is_untimed: false }
    }
}
