//! Moshi, PersonaPlex and Kyutai STT in the registry.

use anyhow::Result;
use serde_json::Value;

use super::config::{Config, MIMI_FILE};
use super::depformer::Depformer;
use super::dialogue::Moshi;
use super::network::Network;
use super::pieces::Pieces;
use super::stt::{STREAMS_PER_SEQUENCE, Stt};
use super::voices::{self, VoicePrompt};
use crate::compute::Backend;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;
use crate::models::hub::Checkpoint;

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        match part {
            Part::Duplex => &["moshi", "personaplex"],
            Part::Recogniser => &["stt"],
            _ => &[],
        }
    }

    fn recognise(checkpoint: &Checkpoint, json: &Value) -> Option<&'static str> {
        let has_mimi = || checkpoint.optional_file(MIMI_FILE).is_ok_and(|file| file.is_some());
        (json["dep_q"].is_u64() || (json.is_null() && has_mimi())).then_some("moshi")
    }

    fn footprint(part: Part, source: Source, workers: usize) -> Result<Footprint> {
        let (config, mut sequence_bytes) = (Config::load(source.checkpoint, source.json)?, 0);
        let weights = Footprint::of(|b, tensors| {
            sequence_bytes = Network::new(b, &config, [tensors; 2], source.precision())?.sequence_bytes();
            (part == Part::Duplex).then(|| Depformer::new(b, &config, tensors, source.precision())).transpose()
        })?;
        let sequences = if part == Part::Duplex { 2 } else { STREAMS_PER_SEQUENCE * source.config.hearing.batch.get() };
        Ok(weights.with_floats((workers * sequences).saturating_mul(sequence_bytes / 4)))
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        Files::open(source).map(drop)
    }

    fn load<B: Backend>(part: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        match part {
            Part::Duplex => host.duplex(|b| moshi(b, source)),
            _ => host.recogniser(|b| stt(b, source)),
        }
    }
}

struct Files {
    config: Config,
    /// The model's, and Mimi's.
    tensors: [Tensors; 2],
    pieces: Pieces,
    voices: Vec<VoicePrompt>,
}

impl Files {
    fn open(Source { checkpoint, json, config: settings }: Source) -> Result<Self> {
        let config = Config::load(checkpoint, json)?;
        let has_voices = config.is_personaplex() && !checkpoint.is_random;
        Ok(Self {
            pieces: Pieces::load(checkpoint, &config.tokenizer_name, config.text_card)?,
            voices: if has_voices {
                voices::load(checkpoint, config.dim, &settings.talker.voices)?
            } else {
                Vec::new()
            },
            tensors: [
                Tensors::of_file(checkpoint, &config.moshi_name)?,
                Tensors::of_file(checkpoint, &config.mimi_name)?,
            ],
            config,
        })
    }
}

pub(super) fn moshi<B: Backend>(b: &mut B, source: Source) -> Result<Moshi<B>> {
    let Files { config, tensors, pieces, voices } = Files::open(source)?;
    Ok(Moshi {
        network: Network::new(b, &config, tensors.each_ref(), source.precision())?,
        depformer: Depformer::new(b, &config, &tensors[0], source.precision())?,
        pieces,
        voices,
        noise: source.config.talker.noise,
        chunk: source.config.thinker.background_chunk.get(),
    })
}

pub(super) fn stt<B: Backend>(b: &mut B, source: Source) -> Result<Stt<B>> {
    let Files { config, tensors, pieces, .. } = Files::open(source)?;
    Ok(Stt::new(Network::new(b, &config, tensors.each_ref(), source.precision())?, pieces))
}
