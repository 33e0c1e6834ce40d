//! Standing requests: what the user has asked to be told of, and whether it has happened.

mod condition;
mod lookout;
mod narration;
mod reading;
mod request;
mod tally;
#[cfg(test)]
mod tests;
mod words;

use std::collections::VecDeque;

use super::conversation::Conversation;
use super::jobs::{Jobs, Owner};
use super::vision::Still;
use crate::engine::{Completion, Embeddings, Job, JobId, Message, Report, Sampling};
use condition::{Subject, Trigger, Visual};
use lookout::Lookout;
use narration::Narration;
use reading::Reading;
use request::{Alert, Request, is_addressed, parse};
use tally::Tally;
use words::{holds, plain};

/// Each costs a question about every new frame.
const MAX_ALERTS: usize = 8;
/// After this many frames in a row that could not be checked, a request is given up.
const MAX_FAILURES: usize = 3;
const MAX_UNREAD: usize = 4;
const YES: &str = "Okay, I will let you know.";
const FULL: &str = "I am already watching for as many things as I can.";
const STOPPED: &str = "Okay, I have stopped.";

#[derive(Default)]
pub struct Watch {
    alerts: Vec<Standing>,
    /// With the item that asked for it.
    narration: Option<(String, Narration)>,
    asking: Option<Asking>,
    /// Turns that may be requests, oldest first. The thinker reads one at a time.
    unread: VecDeque<Reading>,
    has_overheard: bool,
    failures: usize,
    /// Waiting for their turn to be said. A request has at most one here.
    remarks: VecDeque<String>,
    /// The latest item that made or ended a request, and the reply to it.
    acknowledgement: Option<(String, &'static str)>,
}

struct Standing {
    item_id: String,
    alert: Alert,
    lookout: Lookout,
    tally: Tally,
    /// The thing was in the last frame, and has yet to be counted.
    owes_count: bool,
    /// The number of the last frame that it was checked against.
    checked: u64,
    /// It has gone off in the turn that is still being spoken.
    is_told: bool,
}

impl Standing {
    fn counting_question(&self) -> Option<String> {
        match &self.alert.trigger {
            Trigger::Seen(Visual { subject: Subject::Thing(thing), is_change: true, .. })
                if self.alert.one_is_enough && self.tally.is_useful() =>
            {
                tally::question(thing)
            }
            _ => None,
        }
    }
}

struct Asking {
    job: JobId,
    frame: u64,
    /// The request that it is for.
    item_id: String,
    answer: String,
}

impl Asking {
    fn new(job: JobId, still: &Still, item_id: String) -> Self {
        Self { job, frame: still.number, item_id, answer: String::new() }
    }
}

/// A question outside the conversation, which gets its likeliest answer.
fn aside(messages: Vec<Message>, max_tokens: usize) -> Job {
    let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
    Job::Reply(Completion { messages, sampling, max_tokens, aside: true, ..Completion::default() })
}

/// What a session can see.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    Video,
    NoVideoYet,
    Blind,
}

impl Watch {
    /// Takes in a user's item, and says whether it deserves an answer.
    pub fn handle_words(
        &mut self,
        conversation: &Conversation,
        item_id: &str,
        text: &str,
        is_spoken: bool,
        view: View,
    ) -> bool {
        let was_listened_for = is_spoken && {
            self.overhear(text);
            self.end_turn()
        };
        // A pause may have cut the request in two.
        let question = conversation.question(Some(item_id));
        let joined = question.first().map(|earlier| format!("{} {text}", conversation.words(earlier)));
        let is_request = self.heed(item_id, text, is_spoken, view)
            || joined
                .filter(|_| !self.has_taken(question.first()) && !self.has_taken(Some(&item_id.into())))
                .is_some_and(|joined| self.heed(item_id, &joined, is_spoken, view));
        // While a request stands, most of what the microphone picks up is the scene's own talk.
        let is_for_us = is_request || !(was_listened_for || self.is_active(view)) || is_addressed(text);
        if !is_request && (is_for_us || !is_spoken) && view == View::Video && self.unread.len() < MAX_UNREAD {
            self.unread.extend(Reading::of(item_id, text));
        }
        is_for_us
    }

    /// Has the thinker read the next turn that may be a request.
    pub fn read(&mut self, jobs: &mut Jobs) {
        if let Some(reading) = self.unread.front_mut().filter(|reading| reading.job.is_none()) {
            reading.job = Some(jobs.submit(Owner::Watch, aside(reading.prompt(), reading::MAX_TOKENS)));
        }
    }

    /// A reply waits for this, since it may be an acknowledgement.
    pub fn is_reading(&self) -> bool {
        !self.unread.is_empty()
    }

    /// A turn that could not be read is answered like any other.
    fn take_reading(&mut self, report: Report) {
        if let (Report::Text(text), Some(reading)) = (&report, self.unread.front_mut()) {
            return reading.answer += text;
        }
        let Some(reading) = self.unread.pop_front().filter(|_| matches!(report, Report::Finished(_))) else { return };
        if let Some(alert) = reading.alert() {
            let reply = if self.add(&reading.item_id, alert) { YES } else { FULL };
            self.acknowledgement = Some((reading.item_id, reply));
        }
    }

    /// The words for the item `reply`, if it answers a request.
    pub fn acknowledgement(&self, conversation: &Conversation, reply: &str) -> Option<&'static str> {
        let (item_id, words) = self.acknowledgement.as_ref()?;
        let question = conversation.question(Some(reply));
        // Talk in the room may have followed the request, but no other question.
        let later = question.iter().position(|id| id == item_id).map(|place| &question[..place])?;
        (!later.iter().any(|id| is_addressed(&conversation.words(id)))).then_some(*words)
    }

    pub fn poll_remark(&mut self) -> Option<String> {
        self.remarks.pop_front()
    }

    /// A remark that was not said after all is the next.
    pub fn put_back(&mut self, remark: String) {
        self.remarks.push_front(remark);
    }

    /// Whether it is attending to a scene, whose talk is then not meant for it.
    fn is_active(&self, view: View) -> bool {
        self.is_listening() || (view == View::Video && self.needs_frames())
    }

    fn is_listening(&self) -> bool {
        self.alerts.iter().any(|standing| matches!(standing.alert.trigger, Trigger::Heard(_)))
    }

    pub fn needs_frames(&self) -> bool {
        self.narration.is_some()
            || self.alerts.iter().any(|standing| matches!(standing.alert.trigger, Trigger::Seen(_)))
    }

    /// Takes up any request in a user's words, and says whether there was one.
    fn heed(&mut self, item_id: &str, text: &str, is_spoken: bool, view: View) -> bool {
        // What may have been only a question lapses if the talk moves on before a camera does.
        self.alerts.retain(|standing| !standing.alert.may_be_a_question || view == View::Video);
        self.alerts.iter_mut().for_each(|standing| standing.alert.may_be_a_question = false);
        let promise = |yes| match view {
            View::Video => yes,
            View::NoVideoYet => "Okay. I have no video yet, and I need that to tell.",
            View::Blind => "I can't, because this server does not see.",
        };
        let reply = match parse(text, view == View::Video) {
            Some(Request::Hush) if is_spoken => match self.narration.take() {
                Some(_) => STOPPED,
                None => return false,
            },
            Some(Request::Stop | Request::Hush) if self.is_listening() || self.needs_frames() || self.is_reading() => {
                self.end(None);
                STOPPED
            }
            None | Some(Request::Stop | Request::Hush) => return false,
            Some(Request::Narrate) => {
                self.narration = (view != View::Blind).then(|| (item_id.into(), Narration::default()));
                promise("Okay.")
            }
            Some(Request::Alert(mut alert)) => {
                alert.may_be_a_question &= view != View::Video;
                let (is_question, is_seen) = (alert.may_be_a_question, matches!(alert.trigger, Trigger::Seen(_)));
                let is_kept = (is_seen && view == View::Blind) || self.add(item_id, alert);
                match is_kept {
                    _ if is_question => return false,
                    false => FULL,
                    true if is_seen => promise(YES),
                    true => YES,
                }
            }
        };
        self.acknowledgement = Some((item_id.into(), reply));
        true
    }

    /// Whether this item has made a request of its own.
    fn has_taken(&self, item_id: Option<&String>) -> bool {
        let acknowledged = self.acknowledgement.iter().map(|(id, _)| id);
        self.alerts.iter().map(|standing| &standing.item_id).chain(acknowledged).any(|id| Some(id) == item_id)
    }

    fn add(&mut self, item_id: &str, alert: Alert) -> bool {
        self.alerts.retain(|other| other.alert.trigger != alert.trigger);
        let has_room = self.alerts.len() < MAX_ALERTS;
        if has_room {
            self.alerts.push(Standing {
                item_id: item_id.into(),
                alert,
                lookout: Lookout::default(),
                tally: Tally::default(),
                owes_count: false,
                checked: 0,
                is_told: false,
            });
        }
        has_room
    }

    /// Ends the request that an item made, or all of them.
    pub fn end(&mut self, item_id: Option<&str>) {
        let is_meant = |own: &str| item_id.is_none_or(|id| id == own);
        self.alerts.retain(|standing| !is_meant(&standing.item_id));
        self.unread.retain(|reading| !is_meant(&reading.item_id));
        self.narration.take_if(|(own, _)| is_meant(own));
        self.remarks.retain(|_| item_id.is_some());
    }

    /// Checks the words of a turn so far. They may come again, with more after them.
    pub fn overhear(&mut self, transcript: &str) {
        // A request names its own word.
        if !self.is_listening() || matches!(parse(transcript, false), Some(Request::Alert(_) | Request::Stop)) {
            return;
        }
        let words: Vec<String> = plain(transcript).split(' ').map(Into::into).collect();
        for index in (0..self.alerts.len()).rev() {
            let Standing { alert: Alert { trigger: Trigger::Heard(phrases), .. }, is_told: false, .. } =
                &self.alerts[index]
            else {
                continue;
            };
            if phrases.iter().any(|phrase| holds(&words, phrase)) {
                self.has_overheard = true;
                self.announce(index);
            }
        }
    }

    /// Says whether the turn held a word that was being listened for.
    fn end_turn(&mut self) -> bool {
        self.alerts.iter_mut().for_each(|standing| standing.is_told = false);
        std::mem::take(&mut self.has_overheard)
    }

    fn announce(&mut self, index: usize) {
        let standing = &mut self.alerts[index];
        if !self.remarks.contains(&standing.alert.remark) {
            self.remarks.push_back(standing.alert.remark.clone());
        }
        standing.is_told = true;
        if !standing.alert.repeats {
            self.alerts.remove(index);
        }
    }

    /// Asks the thinker its next question about the latest frame. A caption waits until it could be said.
    pub fn check(&mut self, still: &Still, embeddings: &Embeddings, is_quiet: bool, jobs: &mut Jobs) {
        if self.asking.is_some() {
            return;
        }
        for index in (0..self.alerts.len()).rev() {
            let Standing { alert, checked, .. } = &mut self.alerts[index];
            if matches!(alert.trigger, Trigger::Seen(Visual { subject: Subject::Darkness, .. }))
                && *checked < still.number
            {
                *checked = still.number;
                self.weigh(index, lookout::darkness(&still.thumbnail));
            }
        }
        let ask = |text: String| vec![Message::showing(vec![embeddings.clone()], text)];
        let uncounted = self.alerts.iter_mut().find(|standing| standing.owes_count);
        if let Some(standing) = uncounted {
            standing.owes_count = false;
            if let Some(question) = standing.counting_question() {
                let (job, item_id) = (aside(ask(question), tally::MAX_TOKENS), standing.item_id.clone());
                return self.asking = Some(Asking::new(jobs.submit(Owner::Watch, job), still, item_id));
            }
        }
        let unchecked = self.alerts.iter_mut().filter(|standing| standing.checked < still.number);
        let question = unchecked.filter_map(|standing| match &standing.alert.trigger {
            Trigger::Seen(visual) => Some((lookout::question(&visual.subject)?, standing)),
            Trigger::Heard(_) => None,
        });
        let (job, item_id) = match (question.min_by_key(|(_, standing)| standing.checked), &mut self.narration) {
            (Some((question, standing)), _) => {
                standing.checked = still.number;
                (Job::Judge(ask(question)), standing.item_id.clone())
            }
            (None, Some((item_id, narration)))
                if is_quiet && self.remarks.is_empty() && narration.wants(&still.thumbnail) =>
            {
                narration.begin(&still.thumbnail);
                let (messages, max_tokens) = (ask(narration::PROMPT.into()), narration::MAX_TOKENS);
                (Job::Reply(Completion { messages, max_tokens, aside: true, ..Completion::default() }), item_id.clone())
            }
            _ => return,
        };
        self.asking = Some(Asking::new(jobs.submit(Owner::Watch, job), still, item_id));
    }

    pub fn would_describe(&self, still: &Still) -> bool {
        self.narration.as_ref().is_some_and(|(_, narration)| narration.wants(&still.thumbnail))
    }

    /// Whether a frame up to this number is being asked about, or a remark is waiting.
    pub fn is_behind(&self, frame: u64) -> bool {
        !self.remarks.is_empty()
            || self.is_reading()
            || self.asking.as_ref().is_some_and(|asking| asking.frame <= frame)
    }

    fn weigh(&mut self, index: usize, odds: f32) {
        let Standing { alert, lookout, tally, owes_count, .. } = &mut self.alerts[index];
        tracing::debug!(odds, "checked a frame");
        if matches!(&alert.trigger, Trigger::Seen(visual) if lookout.has_happened(visual, odds)) {
            *tally = Tally::default();
            self.announce(index);
        } else {
            *owes_count = lookout::is_surely_yes(odds);
        }
    }

    fn count(&mut self, index: usize, answer: &str) {
        let Standing { alert, tally, .. } = &mut self.alerts[index];
        tracing::debug!(answer, "counted in a frame");
        if matches!(&alert.trigger, Trigger::Seen(visual) if tally.has_moved(answer, visual.wanted)) {
            self.announce(index);
        }
    }

    /// An error is the cause of a request having been given up.
    pub fn report(&mut self, job: JobId, report: Report) -> Result<(), String> {
        if self.unread.front().is_some_and(|reading| reading.job == Some(job)) {
            self.take_reading(report);
            return Ok(());
        }
        // The rest of a reading whose item is gone.
        if self.asking.as_ref().is_none_or(|asking| asking.job != job) {
            return Ok(());
        }
        if let (Report::Text(text), Some(asking)) = (&report, &mut self.asking) {
            asking.answer += text;
            return Ok(());
        }
        let Some(Asking { item_id, answer, .. }) = self.asking.take() else { return Ok(()) };
        let failures = std::mem::take(&mut self.failures) + 1;
        match (report, self.alerts.iter().position(|standing| standing.item_id == item_id), &mut self.narration) {
            (Report::Odds(odds), Some(index), _) => self.weigh(index, odds),
            (Report::Finished(_), Some(index), _) => self.count(index, &answer),
            (Report::Finished(_), _, Some((own, narration))) if *own == item_id => {
                self.remarks.extend(narration.tell(&answer))
            }
            (Report::Failed(cause), ..) if failures == MAX_FAILURES => {
                self.end(Some(&item_id));
                return Err(format!("a standing request has ended, because its frames could not be checked: {cause}"));
            }
            (Report::Failed(_), ..) => self.failures = failures,
            _ => {}
        }
        Ok(())
    }
}
