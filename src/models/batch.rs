//! The trait that every model implements, and the batch of sequences that its step takes.

use super::error::ModelError;
use crate::compute::Backend;

/// Weights on a device, which all the workers of a stage share.
///
/// A worker keeps a [`Sequence`] for each job, and calls what [`Model::status`] asks for: [`Model::push`] with the next
/// input, [`Model::prepare`] on the CPU pool, or [`Model::step`] on the device. A sequence may be given any number of
/// inputs, and its state stays where it is between them.
pub trait Model<B: Backend>: Send + Sync + 'static {
    type Input: Send + 'static;
    type Output: Send + 'static;
    /// All that belongs to one sequence.
    type State: Default + Send + 'static;
    /// One worker's caches and scratch tensors.
    type Memory: Send + 'static;

    fn memory(&self, b: &mut B, limits: Limits) -> Self::Memory;

    fn status(&self, state: &Self::State) -> Status;

    /// Whether it can take another input now. Until then the worker keeps it.
    fn accepts(&self, state: &Self::State) -> bool {
        self.status(state) == Status::Idle
    }

    /// This runs between steps, so it must be quick.
    fn push(&self, sequence: &mut Sequence<Self::State, Self::Output>, input: Self::Input);

    /// Does the work that needs no device, such as a prompt or a spectrogram. It must leave [`Status::NeedsCpu`].
    fn prepare(&self, _sequence: &mut Sequence<Self::State, Self::Output>) {}

    /// Advances the most urgent sequence that can go on, and any others that can share its step. It waits for the
    /// device at most once, and no sequence's result depends on the others.
    fn step(&self, b: &mut B, batch: Batch<Self::State, Self::Output>, memory: &mut Self::Memory);

    /// Frees what a sequence holds in `memory`. It may be closed between any two steps.
    fn close(&self, _state: Self::State, _memory: &mut Self::Memory) {}

    /// Drops whatever is kept for a session between its sequences.
    fn forget(&self, _session: SessionId, _memory: &mut Self::Memory) {}

    /// About how long the speech lasts that it has been given, and has not yet passed on.
    fn backlog(&self, _state: &Self::State) -> std::time::Duration {
        std::time::Duration::ZERO
    }

    /// The pages of a prefix cache that sessions hold, that shared instructions hold, and that are free.
    fn page_counts(&self, _memory: &Self::Memory) -> [usize; 3] {
        [0; 3]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SessionId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It has used all its input.
    Idle,
    NeedsCpu,
    /// For a step.
    Ready,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most sequences in one step.
    pub batch: usize,
    /// The stages take turns on this device, so a step should last some 10 ms. Otherwise it should be a whole pass.
    pub is_shared: bool,
}

pub struct Sequence<S, O> {
    pub state: S,
    pub session: SessionId,
    /// The worker sends these on.
    pub outputs: Vec<O>,
    /// The worker closes a sequence that has one.
    pub failure: Option<ModelError>,
    /// A caller on a live line is waiting for it, or soon may be.
    pub is_live: bool,
    /// It is due well after the first of its batch, and so must not make that one's step much longer.
    pub can_wait: bool,
    /// What bounded the latest step, if this sequence was part of it.
    pub stepped: Option<Bound>,
}

impl<S: Default, O> Default for Sequence<S, O> {
    fn default() -> Self {
        Self {
            state: S::default(),
            session: SessionId::default(),
            outputs: Vec::new(),
            failure: None,
            is_live: true,
            can_wait: false,
            stepped: None,
        }
    }
}

/// What a step's time goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    /// Reading weights, as in decoding. One more sequence adds little.
    Memory,
    /// Arithmetic, as in an encoder or a prefill. On a CPU each sequence adds as much as the first.
    Compute,
}

/// The sequences that are [`Status::Ready`], the most urgent first. There is at least one, and may be more than fit.
pub struct Batch<'a, S, O> {
    pub ready: Vec<&'a mut Sequence<S, O>>,
    pub limits: Limits,
}

impl<'a, S, O> Batch<'a, S, O> {
    /// The sequences of this step: the most urgent of those that `joins` is true of.
    pub fn select(self, bound: Bound, mut joins: impl FnMut(&Sequence<S, O>) -> bool) -> Vec<&'a mut Sequence<S, O>> {
        let is_costly = self.limits.is_shared && bound == Bound::Compute;
        let mut chosen: Vec<&mut Sequence<S, O>> = Vec::new();
        for sequence in self.ready {
            let would_delay = is_costly && sequence.can_wait && !chosen.is_empty();
            if chosen.len() < self.limits.batch && !would_delay && joins(sequence) {
                sequence.stepped = Some(bound);
                chosen.push(sequence);
            }
        }
        chosen
    }
}

/// Runs sequences to their ends on the calling thread, with no worker: each is a session, and gets its inputs in turn.
/// Gives their outputs.
pub fn run<B: Backend, M: Model<B>>(
    model: &M,
    b: &mut B,
    memory: (&mut M::Memory, Limits),
    inputs: Vec<Vec<M::Input>>,
) -> Result<Vec<Vec<M::Output>>, ModelError> {
    run_while(model, b, memory, inputs, |_| true)
}

/// The same, but it asks after each step whether to go on.
pub fn run_while<B: Backend, M: Model<B>>(
    model: &M,
    b: &mut B,
    (memory, limits): (&mut M::Memory, Limits),
    inputs: Vec<Vec<M::Input>>,
    mut goes_on: impl FnMut(&mut B) -> bool,
) -> Result<Vec<Vec<M::Output>>, ModelError> {
    let mut all: Vec<_> = (0..)
        .zip(inputs)
        .map(|(own, inputs)| (inputs.into_iter(), Sequence { session: SessionId(own), ..Sequence::default() }))
        .collect();
    loop {
        for (inputs, sequence) in &mut all {
            while sequence.failure.is_none() {
                if let Some(input) = model.accepts(&sequence.state).then(|| inputs.next()).flatten() {
                    model.push(sequence, input);
                } else if model.status(&sequence.state) == Status::NeedsCpu {
                    model.prepare(sequence);
                } else {
                    break;
                }
            }
        }
        let ready = all.iter_mut().map(|(_, sequence)| sequence);
        let ready: Vec<_> =
            ready.filter(|own| own.failure.is_none() && model.status(&own.state) == Status::Ready).collect();
        if ready.is_empty() {
            break;
        }
        model.step(b, Batch { ready, limits }, memory);
        if !goes_on(b) {
            break;
        }
    }
    let close = |(_, sequence): (_, Sequence<M::State, M::Output>)| {
        model.close(sequence.state, memory);
        sequence.failure.map_or(Ok(sequence.outputs), Err)
    };
    all.into_iter().map(close).collect::<Vec<_>>().into_iter().collect()
}
