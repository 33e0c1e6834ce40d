//! The rest of the one input in hand, which waits while the turn needs a verdict, and the receipts for it.

use std::collections::VecDeque;

use crate::protocol::{Hints, Request, Settings};
use crate::session::input::{Frame, Receipt};
use crate::session::turns::Closing;

pub enum Pending {
    Hints(Hints),
    Frame(Frame),
    /// A unit's samples, for a full-duplex model. It keeps its own time, so no command drops them.
    Sound(Vec<f32>),
    /// Tells that model that the caller has stopped.
    Stop,
    /// The end of a unit that needs a decision. If a commit follows it, the decision comes after that.
    UnitEnd {
        is_final: bool,
    },
    Close(Closing),
    Settings {
        settings: Box<Settings>,
        is_acknowledged: bool,
    },
    Request(Request),
}

#[derive(Default)]
pub struct Backlog {
    pending: VecDeque<Pending>,
    taken: Option<usize>,
    owes_ready: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn push(&mut self, pending: Pending) {
        self.pending.push_back(pending);
    }

    pub fn pop(&mut self) -> Option<Pending> {
        self.pending.pop_front()
    }

    pub fn drop_audio(&mut self) {
        self.pending.retain(|pending| !matches!(pending, Pending::Hints(_) | Pending::Frame(_)));
    }

    /// The append buffer has sent an input, and waits. `taken` counts the units of an offer.
    pub fn owe_receipt(&mut self, taken: Option<usize>) {
        (self.taken, self.owes_ready) = (taken, true);
    }

    pub fn poll_receipt(&mut self, is_ready: bool) -> Option<Receipt> {
        let taken = self.taken.take().map(Receipt::Taken);
        taken.or_else(|| (is_ready && std::mem::take(&mut self.owes_ready)).then_some(Receipt::Ready))
    }
}
