//! The thinker's work before it is asked: prefilling the next prompt's prefix, and starting on the likely reply.
//!
//! No client can tell. A speculation becomes a reply only if it is the very job that would have been submitted.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Dialogue;
use crate::engine::{self, Job, JobId, Message, Report, Sampling, Urgency};
use crate::protocol::{HistoryPolicy, Mode};
use crate::session::settings::detection;

const SPECULATION_LASTS: Duration = Duration::from_secs(5);
/// A client that sends several things in a row has usually finished after this long.
const LULL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Speculator {
    speculation: Option<Speculation>,
    /// What the next prompt's prefix was last seen to be made of.
    prefix: Option<Prefix>,
    prefill_at: Option<Instant>,
    prefill: Option<JobId>,
}

struct Speculation {
    job: JobId,
    reply: engine::Completion,
    reports: VecDeque<Report>,
    expires: Instant,
}

#[derive(PartialEq)]
struct Prefix {
    pictures: Vec<u32>,
    items: usize,
    last_item: Option<String>,
    /// The last reply is still being heard, and is taken to be heard whole.
    is_playing: bool,
}

impl Speculator {
    pub fn deadline(&self) -> Option<Instant> {
        self.speculation.iter().map(|speculation| speculation.expires).chain(self.prefill_at).min()
    }

    pub fn owns(&self, job: JobId) -> bool {
        self.prefill == Some(job) || self.speculation.as_ref().is_some_and(|speculation| speculation.job == job)
    }

    pub fn report(&mut self, job: JobId, report: Report) {
        match (self.prefill.take_if(|prefill| *prefill == job), report) {
            (Some(_), _) => {}
            (None, Report::Failed(_) | Report::Busy(_)) => self.speculation = None,
            (None, report) => {
                if let Some(speculation) = &mut self.speculation {
                    speculation.reports.push_back(report);
                }
            }
        }
    }

    /// The instructions or the tools have changed.
    pub fn forget_prefix(&mut self) {
        self.prefix = None;
    }
}

impl Dialogue {
    /// The reply that would follow if the user now added these words.
    pub(super) fn likely_reply(&mut self, words: Option<Message>) -> engine::Completion {
        self.once_played(self.ends_turns(), |dialogue| dialogue.reply_to_history(words))
    }

    fn reply_to_history(&self, words: Option<Message>) -> engine::Completion {
        let mut messages = self.history(None, None);
        messages.extend(words);
        self.show_frames(&mut messages, &self.likely_frames());
        engine::Completion {
            messages,
            tools: self.settings.tools.clone(),
            sampling: Sampling { temperature: self.settings.temperature.unwrap_or(0.0), seed: fastrand::u64(..) },
            max_tokens: self.settings.max_tokens.unwrap_or(self.config.max_reply_tokens.get() as usize),
            delivery: self.delivery(&self.settings).ok().flatten(),
            aside: false,
        }
    }

    fn can_reply(&self) -> bool {
        self.settings.mode != Mode::Transcription && self.capabilities.thinker_model.is_some()
    }

    /// Starts on the reply to a turn that may end with these words.
    pub(super) fn speculate(&mut self, words: Message) {
        self.drop_speculation();
        let is_answered = detection(&self.settings).is_none_or(|detection| detection.create_response);
        let is_free = !self.has_open_reply() && self.transcribing.is_empty() && !self.must_listen();
        if self.config.speculate && self.can_reply() && is_answered && is_free {
            let reply = self.likely_reply(Some(words));
            let job = self.jobs.submit(Job::Speculative(Job::Reply(reply.clone()).into()));
            self.speculator.speculation =
                Some(Speculation { job, reply, reports: VecDeque::new(), expires: self.now + SPECULATION_LASTS });
        }
    }

    pub(super) fn drop_speculation(&mut self) {
        self.speculator.speculation.take().into_iter().for_each(|speculation| self.jobs.cancel(speculation.job));
    }

    /// Gives the job, and any results that it has already.
    pub(super) fn submit_reply(&mut self, reply: engine::Completion) -> (JobId, VecDeque<Report>) {
        let is_right = |speculation: &mut Speculation| {
            // Any seed is as good as another, unless the client has chosen one.
            if self.settings.chat.is_none() {
                speculation.reply.sampling.seed = reply.sampling.seed;
            }
            speculation.reply == reply
        };
        if let Some(Speculation { job, reports, .. }) = self.speculator.speculation.take_if(is_right) {
            self.jobs.hasten(job, Urgency::Awaited);
            return (job, reports);
        }
        if !reply.aside {
            self.drop_speculation();
        }
        (self.jobs.submit(Job::Reply(reply)), VecDeque::new())
    }

    /// Has the thinker prefill the instructions, the history and the frames, so that a question pays only for its own words.
    pub(super) fn work_ahead(&mut self) {
        if self.speculator.speculation.as_ref().is_some_and(|speculation| speculation.expires <= self.now) {
            self.drop_speculation();
        }
        let prefix = self.prefix();
        if prefix != self.speculator.prefix {
            // Whatever it has prefilled stays in the cache.
            self.speculator.prefill.take().into_iter().for_each(|job| self.jobs.cancel(job));
            let wait = |prefix: &Prefix| if prefix.pictures.is_empty() { LULL } else { Duration::ZERO };
            self.speculator.prefill_at = prefix.as_ref().map(|prefix| self.now + wait(prefix));
            self.speculator.prefix = prefix;
        }
        if self.speculator.prefill_at.take_if(|due| *due <= self.now).is_some() {
            let prefix = self.once_played(true, |dialogue| dialogue.reply_to_history(None));
            self.speculator.prefill = Some(self.jobs.submit(Job::Prefill(prefix)));
        }
    }

    fn is_being_heard(&self) -> bool {
        self.settings.history == HistoryPolicy::PlaybackClock && self.is_replying()
    }

    /// `None` while there is nothing to prefill, or the thinker has more pressing work for this session.
    fn prefix(&self) -> Option<Prefix> {
        let is_busy =
            !self.replies.is_empty() || !self.transcribing.is_empty() || self.speculator.speculation.is_some();
        if is_busy || !self.can_reply() || !self.capabilities.thinks_here() {
            return None;
        }
        let pictures = if self.vision.is_open {
            [self.conversation.pictures(None), self.likely_frames()].concat()
        } else {
            Vec::new()
        };
        let tokens: Vec<u32> =
            pictures.iter().map(|picture| Some(self.vision.embeddings.get(picture)?.token)).collect::<Option<_>>()?;
        let (items, last_item, is_playing) =
            (self.conversation.len(), self.conversation.last_id(), self.is_being_heard());
        let is_instructed = self.settings.instructions.is_some() || !self.settings.tools.offered().is_empty();
        let is_new = !tokens.is_empty() || items > 0 || is_instructed;
        is_new.then_some(Prefix { pictures: tokens, items, last_item, is_playing })
    }
}
