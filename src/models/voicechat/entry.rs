//! Nemotron VoiceChat in the registry.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::channels::Vocabulary;
use super::codec::Codec;
use super::config::{Config, LISTENING, SPEAKING};
use super::encoder::Encoder;
use super::talker::Talker;
use super::thinker::Thinker;
use super::transducer::Transducer;
use super::{Networks, VoiceChat};
use crate::compute::{Backend, Precision};
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::conformer::Frontend;
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;
use crate::models::hub::Checkpoint;
use crate::models::tokenizer::read_tokenizer;

const MODEL_TYPE: &str = "nemotron_voicechat";

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        if part == Part::Duplex { &[MODEL_TYPE] } else { &[] }
    }

    fn recognise(_: &Checkpoint, json: &Value) -> Option<&'static str> {
        [LISTENING, SPEAKING].iter().all(|path| json.pointer(path).is_some()).then_some(MODEL_TYPE)
    }

    fn footprint(_: Part, source: Source, workers: usize) -> Result<Footprint> {
        let (config, _) = Config::load(source.checkpoint, source.json)?;
        let weights = survey(&config, source.precision())?;
        // One sequence, and the prompt that is shared.
        let sequences = config.sequence_bytes(source.config.thinker.context_tokens.get()).saturating_mul(2 * workers);
        Ok(weights.with_floats(sequences / 4).with_floats(config.thinker.vocab_size * config.talker.hidden_size))
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        read_tokenizer(&Config::load(source.checkpoint, source.json)?.1)?;
        Tensors::open(source.checkpoint).map(drop)
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        host.duplex(|b| load(b, source))
    }
}

pub(super) fn survey(config: &Config, precision: Precision) -> Result<Footprint> {
    Footprint::of(|b, tensors| networks(b, config, tensors, &vec![String::new(); config.thinker.vocab_size], precision))
}

fn networks<B: Backend>(
    b: &mut B,
    config: &Config,
    tensors: &Tensors,
    tokens: &[String],
    precision: Precision,
) -> Result<Networks<B>> {
    Ok(Networks {
        encoder: Encoder::new(b, &config.encoder, tensors, precision)?,
        transducer: Transducer::new(&config.transducer, config.encoder.d_model, tensors)?,
        thinker: Thinker::new(b, config, tensors, precision)?,
        talker: Talker::new(b, config, tensors, tokens, precision)?,
        codec: Codec::new(b, &config.codec, &config.mixture.codes, tensors, precision)?,
    })
}

pub(super) fn load<B: Backend>(b: &mut B, source: Source) -> Result<VoiceChat<B>> {
    let ((config, base), settings) = (Config::load(source.checkpoint, source.json)?, &source.config.thinker);
    let (tokenizer, size, context) = (read_tokenizer(&base)?, config.thinker.vocab_size, settings.context_tokens.get());
    let found = tokenizer.get_vocab_size(true);
    ensure!(found == size, "the tokenizer of {} has {found} tokens, and the thinker {size}", base.name());
    let tokens = Vec::from_iter((0..size as u32).map(|token| tokenizer.id_to_token(token).unwrap_or_default()));
    Ok(VoiceChat {
        networks: networks(b, &config, &Tensors::open(source.checkpoint)?, &tokens, source.precision())?,
        frontend: Frontend::new(config.encoder.feat_in),
        vocabulary: Vocabulary::new(tokenizer, context),
        context,
        chunk: settings.background_chunk.get(),
        noise: source.config.talker.noise,
        config,
    })
}
