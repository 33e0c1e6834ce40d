//! Piper's voices in the registry.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Files, Talker, Vocoder, load_voices};
use crate::compute::Backend;
use crate::config::Config;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::footprint::Footprint;

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        if part == Part::Synthesiser { &[""] } else { &[] }
    }

    /// A voice's sizes are only in its weights, which are small.
    fn footprint(_: Part, _: Source, _: usize) -> Result<Footprint> {
        Ok(Footprint::default())
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        let pull =
            |voice: &String| Files::find(source.checkpoint, voice).with_context(|| format!("the voice {voice:?}"));
        source.config.talker.voices.iter().try_for_each(|voice| pull(voice).map(drop))
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        let Config { talker, code2wav, .. } = source.config;
        host.synthesiser(|b| {
            let voices = load_voices(b, source.checkpoint, &talker.voices, source.precision().at_least_int16())?;
            Ok((Talker::new(Arc::clone(&voices), talker), Vocoder::new(voices, code2wav)))
        })
    }
}
