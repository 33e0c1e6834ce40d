//! From a config to its checkpoints, and from each of those to the architectures that load its parts.

use std::rc::Rc;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::architecture::{Architecture, Host, Part, Source};
use super::files::read_json;
use super::footprint::Footprint;
use super::hub::{Checkpoint, HubError};
use crate::compute::Backend;
use crate::config::Config;

macro_rules! register {
    ($($architecture:ty,)+) => {
        const ENTRIES: &[Entry] = &[$(Entry::of::<$architecture>()),+];

        fn load<B: Backend, H: Host<B>>(entry: usize, part: Part, source: Source, host: &mut H) -> Result<()> {
            [$(|part, source, host: &mut H| <$architecture>::load(part, source, host)),+][entry](part, source, host)
        }
    };
}

register! {
    super::kokoro::Entry,
    super::llama::Entry,
    super::minicpm_o::Entry,
    super::moshi::Entry,
    super::parakeet::Entry,
    super::qwen3_omni::Entry,
    super::qwen3_vl::Entry,
    super::siglip::Entry,
    super::vits::Entry,
    super::voicechat::Entry,
    super::whisper::Entry,
}

struct Entry {
    model_types: fn(Part) -> &'static [&'static str],
    recognise: fn(&Checkpoint, &Value) -> Option<&'static str>,
    footprint: fn(Part, Source, usize) -> Result<Footprint>,
    pull: fn(Part, Source) -> Result<()>,
}

impl Entry {
    const fn of<A: Architecture>() -> Self {
        Self { model_types: A::model_types, recognise: A::recognise, footprint: A::footprint, pull: A::pull }
    }
}

/// One part of a checkpoint, which has not been loaded.
pub struct Component<'a> {
    pub part: Part,
    entry: usize,
    opened: Rc<(Checkpoint, Value)>,
    config: &'a Config,
}

/// All that a config runs here, in the order that it is loaded: each stage before the one that feeds it, and the
/// decoder last, since its cache takes the memory that is left. Only `config.json` files are downloaded.
pub fn components(config: &Config) -> Result<Vec<Component<'_>>> {
    components_among(config, |_| true)
}

/// Only those from the checkpoints with these names.
pub fn components_among(config: &Config, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Component<'_>>> {
    let Config { hearing, thinker, sight, talker, remote, .. } = config;
    let open_if = |is_used: bool, part| is_used.then(|| Component::open(part, config)).transpose();
    let recogniser = open_if(is_wanted(&hearing.model), Part::Recogniser)?;
    let decoder = open_if(thinker.enabled && !remote.is_used() && is_wanted(&thinker.model), Part::Decoder)?;
    let needs_talker = thinker.enabled && decoder.as_ref().is_none_or(|own| own.part != Part::Duplex);
    let synthesiser = open_if(needs_talker && talker.enabled && is_wanted(&talker.model), Part::Synthesiser)?;
    let of_thinker = |part| decoder.as_ref()?.sibling(part);
    let (audio, vision) = (of_thinker(Part::AudioEncoder), of_thinker(Part::VisionEncoder).filter(|_| sight.enabled));
    Ok([synthesiser, audio, recogniser, vision, decoder].into_iter().flatten().collect())
}

impl<'a> Component<'a> {
    /// From the checkpoint that the config names for this part. A full-duplex model stands in the place of a decoder.
    pub fn open(part: Part, config: &'a Config) -> Result<Self> {
        let (key, name, role) = match part {
            Part::Recogniser => ("hearing.model", &config.hearing.model, "a recogniser"),
            Part::Synthesiser => ("talker.model", &config.talker.model, "a talker"),
            Part::AudioEncoder | Part::VisionEncoder | Part::Decoder | Part::Duplex => {
                ("thinker.model", &config.thinker.model, "a thinker")
            }
        };
        let mut checkpoint = Checkpoint::open(name).context(key)?;
        let weight_cache = dirs::cache_dir().filter(|_| config.compute.weight_cache);
        checkpoint.weight_cache = weight_cache.map(|cache| cache.join("antiphon/packed"));
        checkpoint.is_random = config.compute.random_weights;
        let identify = || {
            let (json, parts) = match part {
                Part::Decoder => (read_thinkers_config(&checkpoint)?, &[part, Part::Duplex][..]),
                _ => (read_config(&checkpoint, find(part, &Value::Null).is_some())?, &[part][..]),
            };
            let Some((part, entry)) = parts.iter().find_map(|&part| Some((part, find(part, &json)?))) else {
                let known = parts.iter().flat_map(|&part| ENTRIES.iter().flat_map(move |own| (own.model_types)(part)));
                let known: Vec<&str> =
                    known.map(|name| if name.is_empty() { "Piper's voices" } else { name }).collect();
                bail!("its model_type is {:?}, and {role} must be {}", model_type(&json), known.join(" or "));
            };
            Ok((part, entry, json))
        };
        let (part, entry, json) = identify().with_context(|| format!("cannot load {name}"))?;
        Ok(Self { part, entry, opened: Rc::new((checkpoint, json)), config })
    }

    /// Another part of the same checkpoint, if it has that.
    fn sibling(&self, part: Part) -> Option<Self> {
        Some(Self { part, entry: find(part, &self.opened.1)?, opened: Rc::clone(&self.opened), config: self.config })
    }

    pub fn name(&self) -> &str {
        self.opened.0.name()
    }

    fn source(&self) -> Source<'_> {
        Source { checkpoint: &self.opened.0, json: &self.opened.1, config: self.config }
    }

    pub fn footprint(&self, workers: usize) -> Result<Footprint> {
        (ENTRIES[self.entry].footprint)(self.part, self.source(), workers)
    }

    pub fn pull(&self) -> Result<()> {
        (ENTRIES[self.entry].pull)(self.part, self.source())
    }

    pub fn load<B: Backend>(&self, host: &mut impl Host<B>) -> Result<()> {
        load(self.entry, self.part, self.source(), host)
    }
}

fn model_type(json: &Value) -> &str {
    json["model_type"].as_str().unwrap_or_default()
}

fn find(part: Part, json: &Value) -> Option<usize> {
    ENTRIES.iter().position(|entry| (entry.model_types)(part).contains(&model_type(json)))
}

/// With the `model_type` that an architecture recognises, if it names none.
fn read_thinkers_config(checkpoint: &Checkpoint) -> Result<Value> {
    let mut json = checkpoint.optional_file("config.json")?.map_or(Ok(Value::Null), |path| read_json(&path))?;
    let is_unnamed = model_type(&json).is_empty() && (json.is_null() || json.is_object());
    match ENTRIES.iter().filter(|_| is_unnamed).find_map(|entry| (entry.recognise)(checkpoint, &json)) {
        Some(name) => json["model_type"] = name.into(),
        None if json.is_null() => return read_config(checkpoint, false),
        None => {}
    }
    Ok(json)
}

fn read_config(checkpoint: &Checkpoint, is_optional: bool) -> Result<Value> {
    if !is_optional {
        return read_json(&checkpoint.file("config.json")?);
    }
    match checkpoint.optional_file("config.json") {
        // A cache may hold all of Piper's files, and no record that there is no such file.
        Ok(None) | Err(HubError::Network { .. }) => Ok(Value::Null),
        Ok(Some(path)) => read_json(&path),
        Err(error) => Err(error.into()),
    }
}
