//! Parakeet in the registry, with the Whisper that stands behind it.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::router::Router;
use super::transducer::Transducer;
use super::vocabulary::Vocabulary;
use super::{Config, Parakeet};
use crate::compute::Backend;
use crate::config;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::conformer::Conformer;
use crate::models::files::{Tensors, read_json};
use crate::models::footprint::Footprint;
use crate::models::hub::Checkpoint;
use crate::models::whisper::{self, Whisper};

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        if part == Part::Recogniser { &["parakeet_tdt"] } else { &[] }
    }

    fn footprint(part: Part, source: Source, workers: usize) -> Result<Footprint> {
        let (config, precision) = (Config::from_json(source.json)?, source.precision());
        let weights = Footprint::of(|b, tensors| {
            Conformer::new(b, &config.encoder_config, tensors, "encoder", precision)?;
            Transducer::new(b, &config, tensors, precision)
        })?;
        let mut all = weights.with_floats(workers * config.encoder_config.position_values());
        all.add(&with_fallback(source, |own| whisper::Entry::footprint(part, own, workers))?.unwrap_or_default());
        Ok(all)
    }

    fn pull(part: Part, source: Source) -> Result<()> {
        Vocabulary::load(source.checkpoint, &Config::from_json(source.json)?)?;
        Tensors::open(source.checkpoint)?;
        with_fallback(source, |own| whisper::Entry::pull(part, own)).map(drop)
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        let (precision, hearing) = (source.precision(), &source.config.hearing);
        // The router gives each utterance the configured language.
        let settings = config::Hearing { language: "auto".into(), ..hearing.clone() };
        host.recogniser(|b| {
            let whisper = with_fallback(source, |own| Whisper::load(b, own.checkpoint, precision, &settings))?;
            Router::new(Parakeet::load(b, source.checkpoint, precision)?, whisper, &hearing.language)
        })
    }
}

fn with_fallback<T>(source: Source, work: impl FnOnce(Source) -> Result<T>) -> Result<Option<T>> {
    let name = &source.config.hearing.fallback_model;
    let open = || {
        let mut checkpoint = Checkpoint::open(name)?;
        (checkpoint.weight_cache, checkpoint.is_random) =
            (source.checkpoint.weight_cache.clone(), source.checkpoint.is_random);
        let json: Value = read_json(&checkpoint.file("config.json")?)?;
        ensure!(json["model_type"] == "whisper", "its model_type is {}, and it must be whisper", json["model_type"]);
        work(Source { checkpoint: &checkpoint, json: &json, ..source })
    };
    (!name.is_empty()).then(open).transpose().with_context(|| format!("hearing.fallback_model {name:?}"))
}
