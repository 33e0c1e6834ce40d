//! The thinker's work before it is asked: prefilling the next prompt's prefix, and starting on the likely reply.
//!
//! No client can tell. A speculation becomes a reply only if it is the very job that would have been submitted.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::context::Context;
use super::language::follow_caller;
use super::prompt::Prompt;
use crate::engine::{Completion, Job, JobId, Message, Report, Urgency};
use crate::protocol::HistoryPolicy;
use crate::session::jobs::Owner;
use crate::session::settings::{detection, named_voice};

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
    reply: Completion,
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
    /// Starts on the reply to a turn that may end with these words. `is_free` if that reply could open at once.
    pub fn handle_words(
        &mut self,
        cx: &mut Context,
        prompt: Prompt,
        words: Message,
        language: Option<String>,
        is_free: bool,
    ) {
        self.drop_speculation(cx);
        let is_answered = detection(&cx.settings).is_none_or(|detection| detection.create_response);
        if cx.config.speculate && cx.can_reply() && is_answered && is_free {
            let mut reply = prompt.likely_reply(cx, Some(words));
            if named_voice(&cx.settings, &cx.capabilities).is_none() {
                follow_caller(cx, language.as_deref(), &mut reply);
            }
            let job = cx.jobs.submit(Owner::Speculator, Job::Speculative(Job::Reply(reply.clone()).into()));
            let expires = cx.now + SPECULATION_LASTS;
            self.speculation = Some(Speculation { job, reply, reports: VecDeque::new(), expires });
        }
    }

    pub fn handle_report(&mut self, job: JobId, report: Report) {
        self.prefill.take_if(|prefill| *prefill == job);
        let Some(speculation) = self.speculation.as_mut().filter(|speculation| speculation.job == job) else { return };
        match report {
            Report::Failed(_) | Report::Busy(_) => self.speculation = None,
            report => speculation.reports.push_back(report),
        }
    }

    /// Gives the speculation's job and its results so far, if it is this very reply.
    pub fn claim(&mut self, cx: &mut Context, reply: &Completion) -> Option<(JobId, VecDeque<Report>)> {
        let is_right = |speculation: &mut Speculation| speculation.reply == *reply;
        let Some(Speculation { job, reports, .. }) = self.speculation.take_if(is_right) else {
            if !reply.aside {
                self.drop_speculation(cx);
            }
            return None;
        };
        cx.jobs.hand_over(job, Owner::Responses);
        cx.jobs.hasten(job, Urgency::Awaited);
        Some((job, reports))
    }

    pub fn drop_speculation(&mut self, cx: &mut Context) {
        if let Some(speculation) = self.speculation.take() {
            cx.jobs.cancel(speculation.job);
        }
    }

    /// The instructions or the tools have changed.
    pub fn forget_prefix(&mut self) {
        self.prefix = None;
    }

    /// Has the thinker prefill the instructions, the history and the frames, so that a question pays only for its own
    /// words. It does not while the session `is_working` on something more pressing.
    pub fn work_ahead(&mut self, cx: &mut Context, prompt: Prompt, is_working: bool) {
        if self.speculation.as_ref().is_some_and(|speculation| speculation.expires <= cx.now) {
            self.drop_speculation(cx);
        }
        let prefix = if is_working || self.speculation.is_some() { None } else { Prefix::of(cx, prompt) };
        if prefix != self.prefix {
            // Whatever it has prefilled stays in the cache.
            self.prefill.take().into_iter().for_each(|job| cx.jobs.cancel(job));
            let wait = |prefix: &Prefix| if prefix.pictures.is_empty() { LULL } else { Duration::ZERO };
            self.prefill_at = prefix.as_ref().map(|prefix| cx.now + wait(prefix));
            self.prefix = prefix;
        }
        if self.prefill_at.take_if(|due| *due <= cx.now).is_some() {
            let job = Job::Prefill(Prompt { despite_acks: true, ..prompt }.likely_reply(cx, None));
            self.prefill = Some(cx.jobs.submit(Owner::Speculator, job));
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.speculation.iter().map(|speculation| speculation.expires).chain(self.prefill_at).min()
    }
}

impl Prefix {
    /// `None` while there is nothing to prefill.
    fn of(cx: &Context, Prompt { conversation, playback, vision, .. }: Prompt) -> Option<Self> {
        if !cx.can_reply() || !cx.capabilities.thinks_here() {
            return None;
        }
        let token = |picture| Some(vision.embeddings().get(&picture)?.token);
        let pictures: Vec<u32> =
            vision.likely_pictures(cx, conversation).into_iter().map(token).collect::<Option<_>>()?;
        let is_playing = cx.settings.history == HistoryPolicy::PlaybackClock && playback.is_audible(cx.now);
        let is_instructed = cx.settings.instructions.is_some() || !cx.settings.tools.offered().is_empty();
        let (items, last_item) = (conversation.len(), conversation.last_id());
        let is_new = !pictures.is_empty() || items > 0 || is_instructed;
        is_new.then_some(Self { pictures, items, last_item, is_playing })
    }
}
