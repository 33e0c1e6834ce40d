//! The Llama decoder in the registry.

use anyhow::{Result, ensure};

use super::{Chat, Config, Llama};
use crate::compute::Backend;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::bert;
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        match part {
            Part::Decoder => &[
                "llama",
                "qwen2",
                "qwen3",
                "qwen3_moe",
                "qwen3_vl",
                "qwen3_vl_moe",
                "qwen3_omni_moe",
                "smollm3",
                "smolvlm",
                "idefics3",
            ],
            _ => &[],
        }
    }

    fn footprint(_: Part, source: Source, workers: usize) -> Result<Footprint> {
        let (config, context) = (Config::from_json(source.json)?, source.config.thinker.context_tokens.get());
        ensure!(
            context <= config.positions,
            "its context is {} tokens, and {context} were asked for",
            config.positions
        );
        let weights = Footprint::of(|b, tensors| Llama::new(b, config.clone(), tensors, source.precision()))?;
        Ok(weights.with_cache(config.kv_shape(), workers * context))
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        let chat = Chat::load(source.checkpoint, Config::from_json(source.json)?.vocabulary)?;
        if chat.call_style.is_planned() || source.config.thinker.use_planner {
            bert::similarity(source.config)?;
        }
        Tensors::open(source.checkpoint).map(drop)
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        host.decoder(source.checkpoint, |b| Llama::load(b, source.checkpoint, source.precision()))
    }
}
