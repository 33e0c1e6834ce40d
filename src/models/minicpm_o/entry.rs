//! MiniCPM-o in the registry.

use std::sync::Arc;

use anyhow::Result;

use super::dialogue::{Dialogue, sequence_bytes};
use super::writer::Vocabulary;
use super::{audio, vision};
use crate::compute::Backend;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::encoder::MediaEncoder;
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;
use crate::models::llama::{self, Chat, Llama};

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        match part {
            Part::AudioEncoder | Part::VisionEncoder | Part::Decoder => &["minicpmo"],
            _ => &[],
        }
    }

    fn footprint(part: Part, source: Source, workers: usize) -> Result<Footprint> {
        if part == Part::VisionEncoder {
            return Footprint::of(|b, tensors| vision::Tower::new(b, source, tensors));
        }
        let mut audio_cache = None;
        let mut needed = Footprint::of(|b, tensors| {
            audio::Tower::new(b, source, tensors).map(|tower| audio_cache = Some(tower.kv_shape()))
        })?;
        let Some(audio_cache) = audio_cache.filter(|_| part == Part::Decoder) else { return Ok(needed) };
        // The loop has an audio encoder of its own, and room for at least one conversation.
        needed.add(&llama::Entry::footprint(part, source, workers)?);
        let shapes = [llama::Config::from_json(source.json)?.kv_shape(), audio_cache];
        Ok(needed.with_floats(workers * sequence_bytes(shapes, source.config.thinker.context_tokens.get()) / 4))
    }

    fn pull(part: Part, source: Source) -> Result<()> {
        vocabulary(source)?;
        llama::Entry::pull(part, source)
    }

    fn load<B: Backend>(part: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        let tensors = || Tensors::open(source.checkpoint);
        match part {
            Part::AudioEncoder => host.audio_encoder(|b| audio::Tower::new(b, source, &tensors()?).map(MediaEncoder)),
            Part::VisionEncoder => {
                host.vision_encoder(|b| vision::Tower::new(b, source, &tensors()?).map(MediaEncoder))
            }
            _ => host.duplex_decoder(source.checkpoint, |b| {
                dialogue(b, source).map(|dialogue| (Arc::clone(&dialogue.thinker), dialogue))
            }),
        }
    }
}

fn vocabulary(source: Source) -> Result<Vocabulary> {
    Vocabulary::new(
        source.checkpoint,
        Chat::load(source.checkpoint, llama::Config::from_json(source.json)?.vocabulary)?,
    )
}

pub(super) fn dialogue<B: Backend>(b: &mut B, source: Source) -> Result<Dialogue<B>> {
    let (vocabulary, tensors) = (vocabulary(source)?, Tensors::open(source.checkpoint)?);
    Ok(Dialogue {
        hearing: audio::Tower::new(b, source, &tensors)?,
        thinker: Llama::new(b, llama::Config::from_json(source.json)?, &tensors, source.precision())?.into(),
        vocabulary,
        picture_rows: vision::queries(source.json)?,
        context: source.config.thinker.context_tokens.get(),
        chunk: source.config.thinker.background_chunk.get(),
    })
}
