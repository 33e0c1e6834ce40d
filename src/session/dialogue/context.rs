//! What every component is told, and where it puts its events and its jobs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::policy::{self, Policy};
use crate::config;
use crate::engine::{Capabilities, Delivery, DuplexModel};
use crate::protocol::{Delay, Error, Event, Modality, Settings, Stamp};
use crate::session::jobs::Jobs;
use crate::session::output::Emitted;
use crate::session::settings::{detection, duplex_model, voice};

pub struct Context {
    pub config: Arc<config::Session>,
    pub capabilities: Arc<Capabilities>,
    pub settings: Settings,
    pub now: Instant,
    pub stamp: Stamp,
    pub jobs: Jobs,
    emitted: VecDeque<(Emitted, Stamp)>,
}

impl Context {
    pub fn new(
        session_id: Arc<str>,
        settings: Settings,
        config: Arc<config::Session>,
        capabilities: Arc<Capabilities>,
        now: Instant,
    ) -> Self {
        let stamp = Stamp { session_id, ..Stamp::default() };
        Self { config, capabilities, settings, now, stamp, jobs: Jobs::default(), emitted: VecDeque::new() }
    }

    pub fn emit(&mut self, emitted: impl Into<Emitted>) {
        self.emitted.push_back((emitted.into(), self.stamp.clone()));
    }

    /// For what only some dialects can say.
    pub fn emit_decision(&mut self, event: Event) {
        if self.reports_decisions() {
            self.emit(event);
        }
    }

    pub fn poll_emitted(&mut self) -> Option<(Emitted, Stamp)> {
        self.emitted.pop_front()
    }

    pub fn policy(&self) -> &'static dyn Policy {
        policy::of(&self.settings, self.duplex_model())
    }

    pub fn duplex_model(&self) -> Option<DuplexModel> {
        duplex_model(&self.settings, &self.capabilities)
    }

    /// Whether all that could answer is a full-duplex model's own loop.
    pub fn takes_only_speech(&self) -> bool {
        self.policy().model_decides() || (self.capabilities.only_converses() && self.policy().replies())
    }

    pub fn reports_decisions(&self) -> bool {
        self.settings.conduct.decisions
    }

    pub fn reports_transcripts(&self) -> bool {
        self.settings.transcription.is_some() || self.reports_decisions() || !self.policy().replies()
    }

    /// `None` in a session that has no live captions.
    pub fn caption_delay(&self) -> Option<Delay> {
        let asked = self.settings.transcription.as_ref().and_then(|transcription| transcription.delay);
        asked.or(self.policy().captions_unasked().then_some(Delay::Medium))
    }

    /// Otherwise only a commit ends a turn.
    pub fn ends_turns(&self) -> bool {
        detection(&self.settings).is_some()
    }

    pub fn can_reply(&self) -> bool {
        self.policy().replies() && self.capabilities.thinker_model.is_some()
    }

    pub fn instructions(&self) -> &str {
        self.settings.instructions.as_deref().unwrap_or(&self.config.instructions)
    }

    pub fn voice_name(&self, settings: &Settings) -> Option<String> {
        settings.voice.clone().or_else(|| Some(self.capabilities.voices.first()?.name.clone()))
    }

    /// A server with no voice answers in text.
    pub fn delivery(&self, settings: &Settings) -> Result<Option<Delivery>, Error> {
        let speaks = settings.modality != Modality::Text && !self.capabilities.voices.is_empty();
        speaks.then(|| Ok(Delivery { voice: voice(settings, &self.capabilities)?, speed: settings.speed })).transpose()
    }

    pub fn max_tokens(&self, asked: Option<usize>) -> usize {
        asked.unwrap_or(self.config.max_reply_tokens.get() as usize)
    }
}
