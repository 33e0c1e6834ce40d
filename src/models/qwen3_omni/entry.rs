//! Qwen3-Omni's audio encoder and speech in the registry. Its thinker is the Llama decoder's entry, and its vision
//! encoder is Qwen3-VL's.

use std::sync::Arc;

use anyhow::Result;

use super::audio::AudioEncoder;
use super::code2wav::Code2wav;
use super::talker::{CacheSize, Settings, Talker, Tokenise};
use super::{MODEL_TYPE, Sampling};
use crate::compute::Backend;
use crate::config::Config;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;
use crate::models::llama::{self, Chat};

/// The replies that a talker's cache is sized for, unless its mailbox is set.
const USUAL_REPLIES: usize = 64;

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        match part {
            Part::AudioEncoder | Part::Synthesiser => &[MODEL_TYPE],
            _ => &[],
        }
    }

    fn footprint(part: Part, source: Source, workers: usize) -> Result<Footprint> {
        let mut cache = None;
        let weights = Footprint::of(|b, tensors| match part {
            Part::AudioEncoder => AudioEncoder::new(b, source.json, tensors, source.precision()).map(drop),
            _ => {
                let (talker, _) = speech(b, source, tensors, Arc::new(|_| Ok(Vec::new())))?;
                cache = Some(talker.cache());
                Ok(())
            }
        })?;
        Ok(cache
            .into_iter()
            .fold(weights, |all, (shape, tokens)| all.with_cache(shape, tokens.saturating_mul(workers))))
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        chat(source)?;
        Tensors::open(source.checkpoint).map(drop)
    }

    fn load<B: Backend>(part: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        let tensors = || Tensors::open(source.checkpoint);
        match part {
            Part::AudioEncoder => {
                host.audio_encoder(|b| AudioEncoder::new(b, source.json, &tensors()?, source.precision()))
            }
            _ => {
                let chat = chat(source)?;
                let tokenise: Tokenise = Arc::new(move |text| chat.encode_text(text));
                host.synthesiser(|b| speech(b, source, &tensors()?, Arc::clone(&tokenise)))
            }
        }
    }
}

fn chat(source: Source) -> Result<Chat> {
    Chat::load(source.checkpoint, llama::Config::from_json(source.json)?.vocabulary)
}

fn speech<B: Backend>(
    b: &mut B,
    source: Source,
    tensors: &Tensors,
    tokenise: Tokenise,
) -> Result<(Talker<B>, Code2wav<B>)> {
    let Config { talker: own, code2wav, thinker, .. } = source.config;
    let sampling = [
        (own.temperature, own.top_k, own.top_p),
        (own.predictor_temperature, own.predictor_top_k, own.predictor_top_p),
    ];
    let settings = Settings {
        voices: own.voices.clone(),
        sampling: sampling.map(|(temperature, top_k, top_p)| Sampling {
            temperature: temperature * own.noise,
            top_k: top_k.get(),
            top_p,
        }),
        repetition_penalty: own.repetition_penalty,
        seed: None,
        chunk_ms: [code2wav.first_chunk_ms.get(), code2wav.chunk_ms.get()],
        cache: CacheSize::new(thinker.context_tokens.get(), if own.mailbox == 0 { USUAL_REPLIES } else { own.mailbox }),
        prefill_chunk: thinker.prefill_chunk.get(),
        is_random: source.checkpoint.is_random,
    };
    Ok((
        Talker::new(b, source.json, tensors, source.precision(), settings, tokenise)?,
        Code2wav::new(b, source.json, tensors, source.precision())?,
    ))
}
