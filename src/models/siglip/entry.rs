//! SmolVLM's vision tower in the registry.

use anyhow::Result;

use super::Siglip;
use crate::compute::Backend;
use crate::models::architecture::{Architecture, Host, Part, Source};
use crate::models::files::Tensors;
use crate::models::footprint::Footprint;
use crate::models::llama;

pub struct Entry;

fn tower<B: Backend>(b: &mut B, source: Source, tensors: &Tensors) -> Result<Siglip<B>> {
    Siglip::new(b, source.json, tensors, source.precision(), llama::Config::from_json(source.json)?.width)
}

impl Architecture for Entry {
    fn model_types(part: Part) -> &'static [&'static str] {
        if part == Part::VisionEncoder { &["smolvlm", "idefics3"] } else { &[] }
    }

    fn footprint(_: Part, source: Source, _: usize) -> Result<Footprint> {
        Footprint::of(|b, tensors| tower(b, source, tensors))
    }

    fn pull(_: Part, source: Source) -> Result<()> {
        Tensors::open(source.checkpoint).map(drop)
    }

    fn load<B: Backend>(_: Part, source: Source, host: &mut impl Host<B>) -> Result<()> {
        host.vision_encoder(|b| tower(b, source, &Tensors::open(source.checkpoint)?))
    }
}
