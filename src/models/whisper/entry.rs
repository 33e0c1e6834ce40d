//! Whisper in the registry.

use anyhow::Result;

use super::Whisper;
use super::network::{Config, Network, SLOT_TOKENS};
use super::vocabulary::Vocabulary;
use crate::compute::Backend;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        if part == Part::Recogniser { &["whisper"] } else { &[] }
    }

    fn footprint(_: Part, source: Source, workers: usize) -> Result<Footprint> {
        let (config, slots) = (Config::from_json(source.json)?, workers * 2 * source.config.hearing.batch.get());
        let shape = config.kv_shape();
        let weights = Footprint::of(|b, tensors| Network::new(b, config, tensors, source.precision()))?;
        Ok(weights.with_cache(shape, slots * SLOT_TOKENS))
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        Vocabulary::load(source.checkpoint, Config::from_json(source.json)?.vocab_size)?;
        Tensors::open(source.checkpoint).map(drop)
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        host.recogniser(|b| Whisper::load(b, source.checkpoint, source.precision(), &source.config.hearing))
    }
}
