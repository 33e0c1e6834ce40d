//! The vision encoder of Qwen3-VL and Qwen3-Omni in the registry. Their thinkers are the Llama decoder's entry.

use anyhow::{Result, ensure};

use super::VisionEncoder;
use crate::compute::Backend;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;

pub struct Entry;

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        if part == Part::VisionEncoder { &["qwen3_vl", "qwen3_vl_moe", "qwen3_omni_moe"] } else { &[] }
    }

    fn footprint(_: Part, source: Source, _: usize) -> Result<Footprint> {
        Footprint::of(|b, tensors| vision(b, source, tensors))
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        Tensors::open(source.checkpoint).map(drop)
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        host.vision_encoder(|b| vision(b, source, &Tensors::open(source.checkpoint)?))
    }
}

fn vision<B: Backend>(b: &mut B, source: Source, tensors: &Tensors) -> Result<VisionEncoder<B>> {
    let (tokens, context) = (source.config.sight.picture_tokens.get(), source.config.thinker.context_tokens.get());
    ensure!(
        (4..=context / 2).contains(&tokens),
        "sight.picture_tokens must be from 4 to half of thinker.context_tokens"
    );
    VisionEncoder::new(b, source.json, tensors, source.precision(), tokens)
}
