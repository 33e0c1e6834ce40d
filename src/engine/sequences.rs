//! The sequences of one worker's model: their inputs, their trips to the CPU pool, and their steps.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::job::{JobError, JobId, Report};
use super::message::{Item, JobKey};
use super::priority::Class;
use super::queue::Place;
use crate::compute::Backend;
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, SessionId, Status};

/// A stream that is further behind than this fails.
const MAX_WAITING_UNITS: usize = 64;

pub type SequenceOf<B, M> = Box<Sequence<<M as Model<B>>::State, <M as Model<B>>::Output>>;

pub struct Sequences<B: Backend, M: Model<B>> {
    model: Arc<M>,
    limits: Limits,
    /// Made again at the first step after a failure.
    memory: Option<M::Memory>,
    open: BTreeMap<JobKey, Entry<B, M>>,
    /// Those that were cancelled on the CPU pool, and whether the session of each has left since.
    closing: BTreeMap<JobKey, bool>,
    /// The job that each session has on the CPU pool, live or not. Its others wait here, where a cancel frees them.
    on_pool: BTreeMap<(SessionId, bool), JobKey>,
}

struct Entry<B: Backend, M: Model<B>> {
    /// `None` while the CPU pool has it.
    sequence: Option<SequenceOf<B, M>>,
    inputs: VecDeque<(M::Input, Instant)>,
    /// From earlier stages, to follow this one's outputs.
    reports: Vec<Report>,
    has_all_input: bool,
}

/// What has become of a sequence, in order.
pub enum Change<B: Backend, M: Model<B>> {
    /// It has taken an input that came at this time.
    Began(Instant),
    Output(M::Output),
    /// It now holds this much speech.
    Holds(Duration),
    NeedsCpu(SequenceOf<B, M>),
    /// Pieces of calls from an earlier stage, now that all the output before them has gone.
    Calls(Vec<Report>),
    /// With the reports that were waiting for it.
    Finished(Vec<Report>),
    Failed(JobError),
}

impl<B: Backend, M: Model<B>> Sequences<B, M> {
    pub fn new(model: Arc<M>, limits: Limits, memory: M::Memory) -> Self {
        Self {
            model,
            limits,
            memory: Some(memory),
            open: BTreeMap::new(),
            closing: BTreeMap::new(),
            on_pool: BTreeMap::new(),
        }
    }

    pub fn open(&mut self, key: JobKey) {
        let sequence = Some(Box::new(Sequence { session: key.session, ..Sequence::default() }));
        self.open.insert(key, Entry { sequence, inputs: VecDeque::new(), reports: Vec::new(), has_all_input: false });
    }

    pub fn push(&mut self, key: JobKey, item: Item<M::Input>, now: Instant) {
        let Some(entry) = self.open.get_mut(&key) else { return };
        match item {
            Item::Unit(input) => entry.inputs.push_back((input, now)),
            Item::Report(report) => entry.reports.push(report),
            Item::End => entry.has_all_input = true,
        }
    }

    /// Takes a sequence back from the CPU pool. Gives the jobs of its session, which may have been waiting for it.
    pub fn prepared(&mut self, key: JobKey, sequence: SequenceOf<B, M>) -> Vec<JobKey> {
        for is_live in [false, true] {
            if self.on_pool.get(&(key.session, is_live)) == Some(&key) {
                self.on_pool.remove(&(key.session, is_live));
            }
        }
        if let Some(entry) = self.open.get_mut(&key) {
            entry.sequence = Some(sequence);
        } else if let (Some(has_left), Some(memory)) = (self.closing.remove(&key), &mut self.memory) {
            self.model.close(sequence.state, memory);
            if has_left {
                self.model.forget(key.session, memory);
            }
        }
        let own = self.open.range(JobKey { job: JobId(0), ..key }..=JobKey { job: JobId(u64::MAX), ..key });
        own.map(|(key, _)| *key).collect()
    }

    pub fn close(&mut self, key: JobKey) {
        match (self.open.remove(&key).map(|entry| entry.sequence), &mut self.memory) {
            (Some(Some(sequence)), Some(memory)) => self.model.close(sequence.state, memory),
            (Some(None), Some(_)) => drop(self.closing.insert(key, false)),
            _ => {}
        }
    }

    pub fn forget(&mut self, session: SessionId) {
        self.closing.iter_mut().for_each(|(key, has_left)| *has_left |= key.session == session);
        self.memory.iter_mut().for_each(|memory| self.model.forget(session, memory));
    }

    /// Drops every sequence and all that the model keeps, after a failure. Gives the jobs that were open.
    pub fn reset(&mut self) -> Vec<JobKey> {
        (self.memory, self.closing) = (None, BTreeMap::new());
        std::mem::take(&mut self.open).into_keys().collect()
    }

    /// Takes a sequence as far as it can go with neither the device nor the CPU pool.
    pub fn advance(&mut self, key: JobKey, is_live: bool) -> Vec<Change<B, M>> {
        let (model, mut changes) = (&self.model, Vec::new());
        let Some(Entry { sequence: place @ Some(_), inputs, reports, has_all_input }) = self.open.get_mut(&key) else {
            return changes;
        };
        let Some(mut sequence) = place.take() else { return changes };
        changes.extend(sequence.outputs.drain(..).map(Change::Output));
        while sequence.failure.is_none()
            && model.accepts(&sequence.state)
            && let Some((input, arrived)) = inputs.pop_front()
        {
            model.push(&mut sequence, input);
            changes.push(Change::Began(arrived));
            changes.extend(sequence.outputs.drain(..).map(Change::Output));
        }
        changes.push(Change::Holds(model.backlog(&sequence.state)));
        let last = match (sequence.failure.take(), model.status(&sequence.state)) {
            (Some(failure), _) => Some(Change::Failed(failure.into())),
            _ if inputs.len() > MAX_WAITING_UNITS => Some(Change::Failed(JobError::Behind(MAX_WAITING_UNITS))),
            (None, Status::Idle) if *has_all_input => Some(Change::Finished(std::mem::take(reports))),
            (None, Status::Idle) if inputs.is_empty() && matches!(reports.first(), Some(Report::Call(_))) => {
                let calls = reports.extract_if(.., |report| matches!(report, Report::Call(_)));
                changes.push(Change::Calls(calls.collect()));
                None
            }
            (None, Status::Idle | Status::Ready) => None,
            (None, Status::NeedsCpu) if self.on_pool.contains_key(&(key.session, is_live)) => None,
            (None, Status::NeedsCpu) => {
                self.on_pool.insert((key.session, is_live), key);
                changes.push(Change::NeedsCpu(sequence));
                return changes;
            }
        };
        *place = Some(sequence);
        if let Some(last) = last {
            self.close(key);
            changes.push(last);
        }
        changes
    }

    fn with(&self, status: Status) -> impl Iterator<Item = JobKey> {
        let status_of = |entry: &Entry<B, M>| entry.sequence.as_ref().map(|own| self.model.status(&own.state));
        let has = move |entry: &Entry<B, M>| status_of(entry).unwrap_or(Status::NeedsCpu) == status;
        self.open.iter().filter(move |(_, entry)| has(entry)).map(|(key, _)| *key)
    }

    pub fn ready(&self) -> Vec<JobKey> {
        self.with(Status::Ready).collect()
    }

    pub fn preparing(&self) -> Vec<JobKey> {
        self.with(Status::NeedsCpu).collect()
    }

    pub fn page_counts(&self) -> [usize; 3] {
        self.memory.as_ref().map_or([0; 3], |memory| self.model.page_counts(memory))
    }

    /// Takes one step of the model, and gives the sequences that shared it.
    pub fn step(&mut self, device: &mut B, order: &[Place]) -> Vec<(JobKey, Bound)> {
        let memory = self.memory.get_or_insert_with(|| self.model.memory(device, self.limits));
        let mut by_key: BTreeMap<_, _> =
            self.open.iter_mut().filter_map(|(key, entry)| Some((*key, &mut **entry.sequence.as_mut()?))).collect();
        let mut ready = Vec::new();
        for (place, sequence) in order.iter().filter_map(|place| Some((place, by_key.remove(&place.key)?))) {
            (sequence.is_live, sequence.can_wait) = (place.priority.class == Class::Live, place.can_wait);
            ready.push(sequence);
        }
        self.model.step(device, Batch { ready, limits: self.limits }, memory);
        let stepped =
            |(key, entry): (&JobKey, &mut Entry<B, M>)| Some((*key, entry.sequence.as_mut()?.stepped.take()?));
        self.open.iter_mut().filter_map(stepped).collect()
    }
}
