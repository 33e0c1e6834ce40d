//! Kokoro in the registry.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Kokoro, VOCABULARY, Vocoder, WEIGHTS, voices};
use crate::compute::Backend;
use crate::config::Config;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::footprint::Footprint;
use crate::models::tts::Talker;

const PARAMETERS: usize = 82_000_000;

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        if part == Part::Synthesiser { &["style_text_to_speech_2"] } else { &[] }
    }

    /// As one tensor, since the whole file is in memory while it is packed.
    fn footprint(_: Part, _: Source, _: usize) -> Result<Footprint> {
        Footprint::of(|_, tensors| tensors.values(WEIGHTS, &[PARAMETERS]))
    }

    fn pull(_: Part, Source { checkpoint, config, .. }: Source) -> Result<()> {
        for voice in &config.talker.voices {
            voices::find(checkpoint, voice).with_context(|| format!("the voice {voice:?}"))?;
        }
        Ok([VOCABULARY, WEIGHTS].into_iter().try_for_each(|file| checkpoint.file(file).map(drop))?)
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        let Config { talker, code2wav, .. } = source.config;
        host.synthesiser(|b| {
            let kokoro = Kokoro::load(b, source.checkpoint, &talker.voices, source.precision().at_least_int16())?;
            let kokoro = Arc::new(kokoro);
            Ok((Talker::new(Arc::clone(&kokoro), talker), Vocoder::new(kokoro, code2wav)))
        })
    }
}
