//! Where a worker's results go: straight to the job's next stage, or from the last stage to the session.

use std::time::{Duration, Instant};

use actix::Recipient;

use super::deadline::{Deadline, Due};
use super::job::{Progress, Report, Stage};
use super::message::{Control, Inlets, Item, JobEvent, JobKey, JobSpec, Update, WorkerId, push};
use crate::metrics::METRICS;

/// Text is due at 20 tokens a second.
const READING_PER_TOKEN: Duration = Duration::from_millis(50);

/// A job at one worker.
pub struct Assignment {
    pub spec: JobSpec,
    pub deadline: Deadline,
    first_output: Option<Instant>,
    /// What the stage before this one was last told.
    told: Due,
}

impl Assignment {
    pub fn new(spec: JobSpec) -> Self {
        let deadline = Deadline::new(spec.timing);
        Self { told: deadline.due(), deadline, spec, first_output: None }
    }

    /// The stage before this one and its deadline, if that has changed now that this one holds so much speech.
    pub fn tell_previous(&mut self, backlog: Duration) -> Option<(&Recipient<Control>, Due)> {
        let due = self.deadline.upstream(backlog);
        let previous = self.spec.previous.as_ref().filter(|_| due.differs(&self.told))?;
        self.told = due;
        Some((previous, due))
    }
}

enum Outgoing<N> {
    Next(WorkerId, JobKey, Item<N>),
    Session(Recipient<Progress>, Progress),
}

/// `N` is the input of the next stage.
pub struct Outlet<N: Send + 'static> {
    stage: Stage,
    next: Inlets<N>,
    /// What one step has made.
    waiting: Vec<Outgoing<N>>,
}

impl<N: Send> Outlet<N> {
    pub fn new(stage: Stage, next: Inlets<N>) -> Self {
        Self { stage, next, waiting: Vec::new() }
    }

    /// Keeps an item for [`Self::flush`], and notes in `update` what the scheduler has to know of it.
    pub fn add(&mut self, job: &mut Assignment, mut item: Item<N>, update: &mut Update, now: Instant) {
        let Assignment { spec, deadline, first_output, .. } = job;
        match &mut item {
            Item::End => update.events.push((spec.key, JobEvent::Done)),
            Item::Report(Report::Finished(ending)) => {
                let own = first_output.map(|first| first - spec.timing.since);
                ending.first_token = ending.first_token.or(own);
                if spec.next.is_none() {
                    let unwanted = deadline.timing().since - spec.timing.since;
                    ending.first_token = ending.first_token.map(|after| after.saturating_sub(unwanted));
                    ending.is_untimed = spec.voice.as_ref().is_some_and(|voice| voice.is_untimed);
                }
            }
            Item::Report(Report::Clause(_)) => {}
            Item::Unit(_) | Item::Report(_) => {
                if let Item::Report(Report::Heard(transcript)) = &mut item {
                    transcript.sounds.append(&mut spec.sounds);
                }
                // The first frame waits for its prompt.
                if matches!(item, Item::Report(Report::Frame(_))) && first_output.is_some() && deadline.is_late(now) {
                    update.events.push((spec.key, JobEvent::LateFrame));
                }
                first_output.get_or_insert(now);
                let is_passed_on = matches!(item, Item::Report(_)) && spec.next.is_some();
                METRICS.missed_deadlines.of(self.stage.name()).inc_by((deadline.is_late(now) && !is_passed_on).into());
            }
        }
        match (spec.next, item) {
            (Some(next), item) => {
                if matches!(item, Item::Unit(_)) && deadline.priority(Duration::ZERO).is_urgent {
                    update.wakes = Some(next);
                }
                self.waiting.push(Outgoing::Next(next, spec.key, item));
            }
            (None, Item::Report(report)) => {
                let length = match (&report, &spec.voice) {
                    (Report::Audio(samples), Some(voice)) => {
                        METRICS.playback_stalls.inc_by(deadline.has_run_dry(now).into());
                        Some(Duration::from_secs_f64(samples.len() as f64 / f64::from(voice.sample_rate)))
                    }
                    (Report::Text(_) | Report::Call(_), None) => Some(READING_PER_TOKEN),
                    _ => None,
                };
                if let Some(length) = length {
                    let until = deadline.deliver(length, spec.voice.is_some(), now);
                    update.events.push((spec.key, JobEvent::Delivered { length, until }));
                }
                self.waiting.push(Outgoing::Session(spec.session.clone(), Progress { job: spec.key.job, report }));
            }
            (None, Item::Unit(_) | Item::End) => {}
        }
    }

    /// Comes after the update has been sent, so that the scheduler learns of a job's end before its session does.
    pub fn flush(&mut self) {
        for outgoing in self.waiting.drain(..) {
            match outgoing {
                Outgoing::Next(worker, key, item) => push(&self.next, worker, key, item),
                Outgoing::Session(session, progress) => session.do_send(progress),
            }
        }
    }
}
