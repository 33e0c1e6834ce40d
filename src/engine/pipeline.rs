//! Loads the models that a config names, and joins their stages: what each is warmed up on, and where its results go.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use anyhow::{Context, Result, ensure};

use super::admission::Admission;
use super::devices::Devices;
use super::duplex;
use super::job::{
    Capabilities, Completion, Delivery, DuplexModel, DuplexUnit, Embeddings, Message, Opening, Report, Role, Stage,
    Utterance,
};
use super::jobs::Jobs;
use super::message::{Inlets, Item};
use super::remote::{Endpoint, PICTURE_SIDE};
use super::scheduler::{FirstStages, Scheduler, Workers};
use super::thinker::{Question, Thinker};
use super::worker::Convert;
use super::worker_pool::{StageSpec, WorkerPool};
use crate::compute::{Backend, PAGE_TOKENS};
use crate::config::Config;
use crate::media::{Framing, MODEL_RATE};
use crate::models::architecture::{Host, Part};
use crate::models::batch::{self, Limits};
use crate::models::bert;
use crate::models::footprint::Footprint;
use crate::models::hub::Checkpoint;
use crate::models::llama::{Chat, GenerationConfig};
use crate::models::registry::{self, Component};
use crate::models::roles::{AudioEncoder, Decoder, Duplex, Recogniser, Speech, Talker, Text, VisionEncoder, Vocoder};

/// A thinker's cache on a CPU, where only the part that is used takes memory.
const CPU_CACHE_TOKENS: usize = 32_768;
/// The requests that a remote thinker is sent at once, unless its mailbox is set.
const REMOTE_REQUESTS: usize = 64;
/// The share of the free memory that a full-duplex model's conversations may take. The rest is for scratch memory, and
/// for the cache of a model that also takes turns.
const DUPLEX_MEMORY: f64 = 0.85;
const SHARED_DUPLEX_MEMORY: f64 = 0.6;

pub struct Pipeline<'a, B: Backend> {
    config: &'a Config,
    pool: WorkerPool<B>,
    capabilities: Capabilities,
    first_stages: FirstStages,
    audio_encoders: Inlets<Arc<[f32]>>,
    /// How many a full-duplex model's workers hold between them.
    conversations: usize,
}

impl<'a, B: Backend> Pipeline<'a, B> {
    pub fn load(devices: Devices<B>, config: &'a Config, scheduler: Addr<Scheduler<B>>) -> Result<Self> {
        let mut pipeline = Self {
            config,
            pool: WorkerPool::new(devices, scheduler),
            capabilities: Capabilities {
                default_language: Some(config.hearing.language.to_lowercase()).filter(|code| code != "auto"),
                ..Capabilities::default()
            },
            first_stages: FirstStages::default(),
            audio_encoders: Inlets::new(),
            conversations: 0,
        };
        // Every config has a recogniser, so its name is the one that shows whether the hub can be reached.
        Checkpoint::open(&config.hearing.model).context("hearing.model")?;
        // The thinker is the likeliest to be refused, so it is checked before anything else is read.
        let thinker = config.thinker.model.as_str();
        let own = registry::components_among(config, |name| name == thinker)?;
        let failed = |component: &Component| format!("cannot load {}", component.name());
        if let Some(last) = own.last() {
            pipeline.ensure_room(last.name(), &own).with_context(|| failed(last))?;
        }
        let components = registry::components(config)?;
        for component in components.iter().rev() {
            pipeline.ensure_room(component.name(), &components).with_context(|| failed(component))?;
        }
        for (index, component) in components.iter().enumerate() {
            // Again, now that others have taken their memory.
            let fits = pipeline.ensure_room(component.name(), &components[index..]);
            fits.and_then(|()| component.load(&mut pipeline)).with_context(|| failed(component))?;
        }
        pipeline.capabilities.hearing_model = config.hearing.model.clone();
        pipeline.capabilities.thinker_model = config.thinker.enabled.then(|| config.thinker.model.clone());
        if config.thinker.enabled && config.remote.is_used() {
            pipeline.add_remote()?;
        }
        Ok(pipeline)
    }

    pub fn finish(self) -> (Capabilities, Jobs, Workers<B>) {
        let (workers, mailboxes, capacity) = self.pool.finish(self.first_stages, self.capabilities.voices.clone());
        let mut server = self.config.server.clone();
        if self.capabilities.only_converses() {
            server.max_talking =
                self.conversations.min(if server.max_talking == 0 { usize::MAX } else { server.max_talking });
        }
        let mut jobs = Jobs::new(Admission::new(server, capacity), mailboxes, self.config.server.job_timeout_s);
        jobs.overruns.budget = self.capabilities.duplex.and_then(|model| frame_budget(self.config, model.period));
        (self.capabilities, jobs, workers)
    }

    /// Each site that a part runs at, and its workers there.
    fn places(&self, part: Part) -> Vec<(usize, usize)> {
        let Config { hearing, sight, thinker, talker, .. } = self.config;
        let (gpus, workers) = match part {
            Part::Recogniser | Part::AudioEncoder => (&hearing.gpus, hearing.workers),
            Part::VisionEncoder => (&sight.gpus, sight.workers),
            Part::Decoder | Part::Duplex => (&thinker.gpus, thinker.workers),
            Part::Synthesiser => (&talker.gpus, talker.workers),
        };
        self.pool.devices.deal(gpus, workers)
    }

    /// Refuses, before any large download, a checkpoint whose parts will not fit together on their devices.
    fn ensure_room(&mut self, name: &str, components: &[Component]) -> Result<()> {
        let mut sites = Vec::from_iter(self.pool.devices.sites.iter().map(|_| Footprint::default()));
        for component in components.iter().filter(|component| component.name() == name) {
            for (site, workers) in self.places(component.part) {
                sites[site].add(&component.footprint(workers)?);
            }
        }
        sites.iter().enumerate().try_for_each(|(site, needed)| needed.ensure_room(self.pool.devices.device(site)))
    }

    /// For a stage whose results go to the session.
    fn last_stage<O>(&self, stage: Stage, mailbox: usize, convert: Convert<O, Infallible>) -> StageSpec<O, Infallible> {
        self.stage(stage, mailbox, Inlets::new(), convert)
    }

    fn stage<O, N: Send>(
        &self,
        stage: Stage,
        mailbox: usize,
        next: Inlets<N>,
        convert: Convert<O, N>,
    ) -> StageSpec<O, N> {
        let Config { server, hearing, thinker, talker, code2wav, .. } = self.config;
        let (batch, lead_ms): (NonZeroUsize, _) = match stage {
            Stage::Hearing | Stage::AudioEncoder | Stage::Sight => (hearing.batch, u32::MAX),
            Stage::Thinker | Stage::Duplex => (thinker.batch, thinker.lead_ms),
            Stage::Talker => (thinker.batch, talker.lead_ms),
            Stage::Code2wav => (thinker.batch, code2wav.lead_ms),
        };
        let mailbox = if mailbox == 0 { (2 * server.max_sessions).max(64) } else { mailbox };
        StageSpec { stage, mailbox, batch: batch.get(), lead_ms, next, convert }
    }

    fn add_duplex<M: Duplex<B>>(&mut self, mut load: impl FnMut(&mut B) -> Result<M>, takes_turns: bool) -> Result<()> {
        let Config { thinker, session, server, .. } = self.config;
        // This also leaves the default instructions in the cache.
        let opening = Opening { instructions: session.instructions.clone(), ..Opening::default() };
        let most =
            [thinker.batch.get(), server.max_sessions, server.max_talking].into_iter().filter(|own| *own > 0).min();
        for place @ (site, workers) in self.places(Part::Duplex) {
            let device = self.pool.devices.device(site);
            let model = Arc::new(load(device)?);
            device.synchronize()?;
            let share = if takes_turns { SHARED_DUPLEX_MEMORY } else { DUPLEX_MEMORY } / workers as f64;
            let mut count = duplex::fit_memory(device, &*model, share, most.unwrap_or(1));
            if let Some(budget) = frame_budget(self.config, model.period()) {
                count = duplex::fit_time(device, &*model, budget / workers as u32, count)?;
            }
            let spec = self.last_stage(Stage::Duplex, count, |frame, _| vec![Item::Report(Report::Frame(frame))]);
            let warm_up = |_: &mut B| Ok(vec![DuplexUnit { opening: Some(opening.clone()), ..model.trial_unit() }]);
            self.first_stages.duplex.extend(self.pool.start(
                &StageSpec { batch: count, ..spec },
                place,
                &model,
                warm_up,
            )?);
            self.conversations += count * workers;
            let (period, max_tools, has_voice) = (model.period(), model.max_tools(), !model.voices().is_empty());
            self.capabilities.duplex = Some(DuplexModel { period, max_tools, has_voice, takes_turns });
            if has_voice {
                self.capabilities.voices = model.voices();
            }
        }
        tracing::info!("the full-duplex model has room for {} conversations", self.conversations);
        Ok(())
    }

    fn add_remote(&mut self) -> Result<()> {
        let Config { thinker, remote, sight, .. } = self.config;
        let (endpoint, context) = (Endpoint::new(&thinker.model, remote)?, thinker.context_tokens.get());
        let mailbox = if thinker.mailbox == 0 { REMOTE_REQUESTS } else { thinker.mailbox };
        self.first_stages.thinker = self.pool.start_remote(endpoint, mailbox, self.first_stages.talker.clone());
        self.capabilities.remote_context = Some(context);
        self.capabilities.max_pictures = if sight.enabled { context / 2 / Embeddings::FILE_ROWS } else { 0 };
        self.capabilities.framing = Framing::Square(PICTURE_SIDE);
        Ok(())
    }
}

/// How long a full-duplex model's frame may take, unless the number of callers is fixed.
fn frame_budget(Config { server, .. }: &Config, period: Duration) -> Option<Duration> {
    (server.max_talking == 0).then(|| period.mul_f64(server.max_load.into()))
}

/// A second of sound that is loud enough to be heard.
fn hum() -> Arc<[f32]> {
    (0..MODEL_RATE).map(|n| 0.01 * (n as f32 * 0.05).sin()).collect()
}

impl<B: Backend> Host<B> for Pipeline<'_, B> {
    fn recogniser<M: Recogniser<B>>(&mut self, mut load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        let spec =
            self.stage(Stage::Hearing, self.config.hearing.mailbox, self.audio_encoders.clone(), |transcript, job| {
                job.sound.take().map(Item::Unit).into_iter().chain([Item::Report(Report::Heard(transcript))]).collect()
            });
        let utterance = Utterance { samples: hum(), ..Utterance::default() };
        for place in self.places(Part::Recogniser) {
            let model = Arc::new(load(self.pool.devices.device(place.0))?);
            self.capabilities.languages = model.languages().to_vec();
            self.capabilities.hearing_streams = model.streams();
            self.first_stages.hearing.extend(self.pool.start(&spec, place, &model, |_| Ok(vec![utterance.clone()]))?);
        }
        Ok(())
    }

    fn audio_encoder<M: AudioEncoder<B>>(&mut self, mut load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        let spec = self.last_stage(Stage::AudioEncoder, self.config.hearing.mailbox, |embeddings, job| {
            job.sounds.push(embeddings);
            Vec::new()
        });
        for place in self.places(Part::AudioEncoder) {
            let model = Arc::new(load(self.pool.devices.device(place.0))?);
            self.audio_encoders.extend(self.pool.start(&spec, place, &model, |_| Ok(vec![hum()]))?);
            self.capabilities.thinker_hears = true;
        }
        Ok(())
    }

    fn vision_encoder<M: VisionEncoder<B>>(&mut self, mut load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        let spec =
            self.last_stage(Stage::Sight, self.config.sight.mailbox, |seen, _| vec![Item::Report(Report::Seen(seen))]);
        for place in self.places(Part::VisionEncoder) {
            let model = Arc::new(load(self.pool.devices.device(place.0))?);
            // Pictures may take half of the context.
            self.capabilities.max_pictures = self.config.thinker.context_tokens.get() / 2 / model.tokens();
            self.capabilities.framing = model.framing();
            self.first_stages
                .sight
                .extend(self.pool.start(&spec, place, &model, |_| Ok(vec![model.framing().blank()]))?);
        }
        Ok(())
    }

    fn decoder<M: Decoder<B>>(
        &mut self,
        checkpoint: &Checkpoint,
        mut load: impl FnMut(&mut B) -> Result<M>,
    ) -> Result<()> {
        let Config { thinker, session, server, .. } = self.config;
        let spec = self.stage(Stage::Thinker, thinker.mailbox, self.first_stages.talker.clone(), |item, _| vec![item]);
        // This also leaves the default instructions in the cache.
        let messages = [(Role::System, session.instructions.as_str()), (Role::User, "Hello.")];
        let messages =
            messages.into_iter().filter(|(_, text)| !text.is_empty()).map(|(role, text)| Message::new(role, text));
        let greeting = Completion { messages: messages.collect(), max_tokens: 2, aside: true, ..Completion::default() };
        for place @ (site, workers) in self.places(Part::Decoder) {
            let (device, context, mut settings) =
                (self.pool.devices.device(site), thinker.context_tokens.get(), thinker.clone());
            let decoder = load(device)?;
            let mut chat = Chat::load(checkpoint, decoder.vocabulary())?;
            if thinker.use_generation_config && !checkpoint.is_random {
                chat.sampling = GenerationConfig::load(checkpoint)?;
            }
            if thinker.use_planner {
                chat.use_planner();
            }
            if chat.call_style.is_planned() {
                chat.similarity = bert::similarity(self.config)?;
            }
            device.synchronize()?;
            if settings.cache_tokens == 0 {
                // A fifth is left for the scratch memory of long prompts and large batches.
                let room = device.free_pages(decoder.kv_shape()).map(|pages| pages * PAGE_TOKENS / 5 * 4 / workers);
                let room = room.unwrap_or(CPU_CACHE_TOKENS.max(context));
                ensure!(room >= context, "the GPU has room for a cache of {room} tokens, and a context is {context}");
                settings.cache_tokens = room.min(2 * context * server.max_sessions);
                tracing::debug!("each thinker's cache holds {} tokens", settings.cache_tokens);
            }
            self.capabilities.grammars = Some(Arc::clone(&chat.grammars));
            let model = Arc::new(Thinker::new(decoder, chat, settings));
            let inlets = self.pool.start(&spec, place, &model, |_| Ok(vec![Question::Reply(greeting.clone())]))?;
            self.first_stages.thinker.extend(inlets);
        }
        Ok(())
    }

    fn duplex<M: Duplex<B>>(&mut self, load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        self.add_duplex(load, false)
    }

    fn duplex_decoder<M: Decoder<B>, D: Duplex<B>>(
        &mut self,
        checkpoint: &Checkpoint,
        mut load: impl FnMut(&mut B) -> Result<(M, D)>,
    ) -> Result<()> {
        // Both run at the same places.
        let mut decoders = VecDeque::new();
        let load_both = |b: &mut B| {
            let (decoder, duplex) = load(b)?;
            decoders.push_back(decoder);
            Ok(duplex)
        };
        self.add_duplex(load_both, true)?;
        self.decoder(checkpoint, |_| decoders.pop_front().context("a device has no decoder"))
    }

    fn synthesiser<T: Talker<B>, V: Vocoder<B, Input = T::Output>>(
        &mut self,
        mut load: impl FnMut(&mut B) -> Result<(T, V)>,
    ) -> Result<()> {
        let Config { talker, code2wav, .. } = self.config;
        let words = || {
            let start = Text::Start(Delivery { voice: 0, speed: 1.0 }, Arc::default());
            vec![start, Text::Piece("Ready when you are.".into()), Text::End]
        };
        let spec = self.last_stage(Stage::Code2wav, talker.mailbox, |speech, _| match speech {
            Speech::Clause(clause) => vec![Item::Report(Report::Clause(clause))],
            Speech::Audio(samples) => vec![Item::Report(Report::Audio(samples))],
        });
        let (mut talkers, mut vocoders) = (Vec::new(), Inlets::new());
        for place in self.pool.devices.deal(&talker.gpus, code2wav.workers) {
            let (talker, vocoder) = load(self.pool.devices.device(place.0))?;
            let codes = |device: &mut B| {
                let limits = Limits { batch: 1, is_shared: false };
                let mut memory = talker.memory(device, limits);
                Ok(batch::run(&talker, device, (&mut memory, limits), vec![words()])?.swap_remove(0))
            };
            vocoders.extend(self.pool.start(&spec, place, &Arc::new(vocoder), codes)?);
            self.capabilities.voices = talker.voices();
            talkers.push(Arc::new(talker));
        }
        let spec = self.stage(Stage::Talker, talker.mailbox, vocoders, |codes, _| vec![Item::Unit(codes)]);
        for (place, model) in self.places(Part::Synthesiser).into_iter().zip(talkers) {
            self.first_stages.talker.extend(self.pool.start(&spec, place, &model, |_| Ok(words()))?);
        }
        Ok(())
    }
}
