//! Parakeet with Whisper behind it, as one recogniser.

use anyhow::{Result, ensure};
use derive_where::derive_where;

use super::Parakeet;
use super::routes::{Route, Routes};
use crate::compute::Backend;
use crate::models::batch::{Batch, Limits, Model, Sequence, Status};
use crate::models::error::ModelError;
use crate::models::roles::{Recogniser, Transcript, Utterance};
use crate::models::whisper::Whisper;

type Inner<B, M> = Sequence<<M as Model<B>>::State, Transcript>;

pub struct Router<B: Backend> {
    parakeet: Parakeet<B>,
    whisper: Option<Whisper<B>>,
    routes: Routes,
    languages: Vec<String>,
    /// For an utterance that names none.
    language: Option<String>,
}

#[derive_where(Default)]
pub struct State<B: Backend> {
    utterance: Utterance,
    /// Parakeet's transcript, while Whisper names its language.
    waiting: Option<Transcript>,
    is_with_whisper: bool,
    parakeet: Inner<B, Parakeet<B>>,
    whisper: Inner<B, Whisper<B>>,
}

impl<B: Backend> Router<B> {
    /// `language` is a code, or `auto`.
    pub fn new(parakeet: Parakeet<B>, whisper: Option<Whisper<B>>, language: &str) -> Result<Self> {
        let routes = Routes {
            parakeet: parakeet.languages.clone(),
            whisper: whisper.iter().flat_map(Whisper::languages).cloned().collect(),
        };
        let mut languages = [&routes.parakeet[..], &routes.whisper].concat();
        languages.sort();
        languages.dedup();
        let language = Some(language.to_lowercase()).filter(|code| code != "auto");
        if let Some(code) = &language {
            ensure!(
                languages.contains(code),
                "hearing.language is {code:?}, which is neither \"auto\" nor a code that the model knows"
            );
        }
        Ok(Self { parakeet, whisper, routes, languages, language })
    }

    fn follow(&self, Sequence { state, outputs, failure, .. }: &mut Sequence<State<B>, Transcript>, route: Route) {
        state.is_with_whisper = matches!(route, Route::Identify(..) | Route::Whisper(_));
        match (route, &self.whisper) {
            (Route::Identify(sample, heard), Some(whisper)) => {
                state.waiting = Some(heard);
                whisper.push(&mut state.whisper, sample);
            }
            (Route::Whisper(utterance), Some(whisper)) => whisper.push(&mut state.whisper, utterance),
            (Route::Done(transcript), _) => {
                state.utterance = Utterance::default();
                outputs.push(transcript);
            }
            _ => self.parakeet.push(&mut state.parakeet, state.utterance.clone()),
        }
        *failure = failure.take().or(state.whisper.failure.take());
    }

    /// Takes whatever either model has just finished.
    fn collect(&self, sequence: &mut Sequence<State<B>, Transcript>) {
        let State { utterance, waiting, parakeet, whisper, .. } = &mut sequence.state;
        sequence.stepped = parakeet.stepped.take().or(whisper.stepped.take()).or(sequence.stepped);
        sequence.failure = sequence.failure.take().or(whisper.failure.take());
        let route = match (parakeet.outputs.pop(), whisper.outputs.pop()) {
            (Some(heard), _) if self.whisper.is_some() => self.routes.after_parakeet(utterance, heard),
            (Some(heard), _) => Route::Done(heard),
            (_, Some(transcript)) => match waiting.take() {
                Some(heard) => self.routes.after_identifying(utterance, heard, transcript),
                None => Route::Done(transcript),
            },
            (None, None) => return,
        };
        self.follow(sequence, route);
    }
}

/// The sequences within these, each as urgent as its owner.
fn inner_batch<'a, B: Backend, S>(
    batch: &'a mut Batch<State<B>, Transcript>,
    part: fn(&mut State<B>) -> &mut Sequence<S, Transcript>,
) -> Batch<'a, S, Transcript> {
    let ready = batch.ready.iter_mut().map(|owner| {
        let inner = part(&mut owner.state);
        (inner.session, inner.is_live, inner.can_wait) = (owner.session, owner.is_live, owner.can_wait);
        inner
    });
    Batch { ready: ready.collect(), limits: batch.limits }
}

impl<B: Backend> Model<B> for Router<B> {
    type Input = Utterance;
    type Output = Transcript;
    type State = State<B>;
    type Memory = (super::Memory<B>, Option<<Whisper<B> as Model<B>>::Memory>);

    fn memory(&self, b: &mut B, limits: Limits) -> Self::Memory {
        (self.parakeet.memory(b, limits), self.whisper.as_ref().map(|whisper| whisper.memory(b, limits)))
    }

    fn status(&self, state: &State<B>) -> Status {
        match self.whisper.as_ref().filter(|_| state.is_with_whisper) {
            Some(whisper) => whisper.status(&state.whisper.state),
            None => self.parakeet.status(&state.parakeet.state),
        }
    }

    fn push(&self, sequence: &mut Sequence<State<B>, Transcript>, mut utterance: Utterance) {
        if utterance.translates && self.whisper.is_none() {
            let cause = "Parakeet cannot translate, and this server has no hearing.fallback_model";
            return sequence.failure = Some(ModelError::Unsupported(cause));
        }
        utterance.language =
            utterance.language.or_else(|| self.language.clone().filter(|_| utterance.languages.is_empty()));
        let route = if self.whisper.is_some() { self.routes.first(&utterance) } else { Route::Parakeet };
        sequence.state.utterance = utterance;
        self.follow(sequence, route);
    }

    fn prepare(&self, sequence: &mut Sequence<State<B>, Transcript>) {
        while self.status(&sequence.state) == Status::NeedsCpu {
            match self.whisper.as_ref().filter(|_| sequence.state.is_with_whisper) {
                Some(whisper) => whisper.prepare(&mut sequence.state.whisper),
                None => self.parakeet.prepare(&mut sequence.state.parakeet),
            }
            self.collect(sequence);
        }
    }

    /// The most urgent sequence decides whose step it is.
    fn step(&self, b: &mut B, mut batch: Batch<State<B>, Transcript>, (parakeet, whisper): &mut Self::Memory) {
        let is_whispers = batch.ready[0].state.is_with_whisper;
        batch.ready.retain(|own| own.state.is_with_whisper == is_whispers);
        match self.whisper.as_ref().zip(whisper.as_mut()).filter(|_| is_whispers) {
            Some((model, memory)) => model.step(b, inner_batch(&mut batch, |state| &mut state.whisper), memory),
            None => self.parakeet.step(b, inner_batch(&mut batch, |state| &mut state.parakeet), parakeet),
        }
        batch.ready.into_iter().for_each(|sequence| self.collect(sequence));
    }

    fn close(&self, state: State<B>, (_, memory): &mut Self::Memory) {
        if let Some((whisper, memory)) = self.whisper.as_ref().zip(memory.as_mut()) {
            whisper.close(state.whisper.state, memory);
        }
    }
}

impl<B: Backend> Recogniser<B> for Router<B> {
    fn languages(&self) -> &[String] {
        &self.languages
    }
}
