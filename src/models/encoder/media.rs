//! The [`Model`] of any encoder that makes embeddings for a thinker.

use std::collections::VecDeque;

use derive_where::derive_where;

use super::{Encoder, Encoding, Slots};
use crate::compute::Backend;
use crate::models::batch::{Batch, Limits, Model, Sequence, Status};
use crate::models::embeddings::Embeddings;
use crate::models::error::ModelError;

pub trait Embedder<B: Backend>: Encoder<B, Target = ()> + Send + Sync + 'static {
    type Input: Send + 'static;

    /// At least one. This is all the work that needs no device.
    fn windows(&self, input: &Self::Input) -> Result<Vec<Self::Window>, ModelError>;
    /// From what was read back for all the windows, the last of which this is.
    fn embeddings(&self, last: &Self::Window, values: Vec<f32>) -> Embeddings;
}

/// Gives one [`Embeddings`] for each input.
pub struct MediaEncoder<E>(pub(in crate::models) E);

impl<E> MediaEncoder<E> {
    /// Encodes one input on the calling thread, with no worker.
    pub fn embed<B: Backend>(&self, b: &mut B, slots: &mut Slots<B>, input: &E::Input) -> Result<Embeddings, ModelError>
    where
        E: Embedder<B>,
    {
        let windows = self.0.windows(input)?;
        let values = windows.iter().flat_map(|window| slots.encode_alone(b, &self.0, window, &mut ())).collect();
        Ok(self.0.embeddings(&windows[windows.len() - 1], values))
    }
}

#[derive_where(Default)]
pub struct MediaState<I, W> {
    unprepared: Option<I>,
    encoding: Encoding<W>,
    later_windows: VecDeque<W>,
    values: Vec<f32>,
}

impl<I, W> AsRef<Encoding<W>> for MediaState<I, W> {
    fn as_ref(&self) -> &Encoding<W> {
        &self.encoding
    }
}

impl<I, W> AsMut<Encoding<W>> for MediaState<I, W> {
    fn as_mut(&mut self) -> &mut Encoding<W> {
        &mut self.encoding
    }
}

impl<B: Backend, E: Embedder<B>> Model<B> for MediaEncoder<E> {
    type Input = E::Input;
    type Output = Embeddings;
    type State = MediaState<E::Input, E::Window>;
    type Memory = Slots<B>;

    fn memory(&self, _: &mut B, limits: Limits) -> Slots<B> {
        Slots::new(limits)
    }

    fn status(&self, state: &Self::State) -> Status {
        match (&state.unprepared, &state.encoding.window) {
            (Some(_), _) => Status::NeedsCpu,
            (None, Some(_)) => Status::Ready,
            (None, None) => Status::Idle,
        }
    }

    fn push(&self, sequence: &mut Sequence<Self::State, Embeddings>, input: E::Input) {
        sequence.state.unprepared = Some(input);
    }

    fn prepare(&self, Sequence { state, failure, .. }: &mut Sequence<Self::State, Embeddings>) {
        match state.unprepared.take().map(|input| self.0.windows(&input)) {
            Some(Ok(windows)) => {
                state.later_windows = windows.into();
                state.encoding.window = state.later_windows.pop_front();
            }
            Some(Err(error)) => *failure = Some(error),
            None => {}
        }
    }

    fn step(&self, b: &mut B, mut batch: Batch<Self::State, Embeddings>, slots: &mut Slots<B>) {
        slots.admit(&mut batch);
        for (Sequence { state, outputs, .. }, mut values) in slots.encode(b, &self.0, batch, &mut ()) {
            state.values.append(&mut values);
            if let Some(last) = state.encoding.window.as_ref().filter(|_| state.later_windows.is_empty()) {
                outputs.push(self.0.embeddings(last, std::mem::take(&mut state.values)));
            }
            slots.release(&mut state.encoding);
            state.encoding.window = state.later_windows.pop_front();
        }
    }

    fn close(&self, mut state: Self::State, slots: &mut Slots<B>) {
        slots.release(&mut state.encoding);
    }
}
