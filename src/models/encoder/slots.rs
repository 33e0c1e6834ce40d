//! Which sequences hold a worker's memory, and which of them share a pass.

use derive_where::derive_where;

use super::pass::Pass;
use super::{Encoder, STEP_COST, Scratch};
use crate::compute::Backend;
use crate::models::batch::{Batch, Bound, Limits, Sequence};

/// The finished passes whose memory is kept: enough for a long one, and for those that overtake it.
const SPARE_PASSES: usize = 2;

/// A sequence's part in an encoder. It has a window whenever it is ready.
#[derive_where(Default)]
pub struct Encoding<W> {
    pub window: Option<W>,
    /// Names its slot, if it still has one.
    claim: Option<u64>,
}

/// A sequence holds a slot from its pass's first step until it is released. There are two for each place in a batch,
/// and those that are not live may hold only half, so that they never keep a live caller from starting.
pub struct Slots<B: Backend> {
    slots: Vec<Option<Slot<B>>>,
    claims: u64,
    spare: Vec<Pass<B>>,
    scratch: Scratch<B>,
    /// For one step, unless that is a whole pass.
    pub(super) budget: Option<usize>,
}

struct Slot<B: Backend> {
    claim: u64,
    is_live: bool,
    /// While it is between two steps of that.
    pass: Option<Pass<B>>,
}

/// For whole passes over one window at a time.
impl<B: Backend> Default for Slots<B> {
    fn default() -> Self {
        Self::new(Limits { batch: 1, is_shared: false })
    }
}

impl<B: Backend> Slots<B> {
    pub fn new(limits: Limits) -> Self {
        Self {
            slots: (0..2 * limits.batch).map(|_| None).collect(),
            claims: 0,
            spare: Vec::new(),
            scratch: Scratch::default(),
            budget: limits.is_shared.then_some(STEP_COST),
        }
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    fn held<W>(&self, encoding: &Encoding<W>) -> Option<usize> {
        self.slots.iter().position(|slot| slot.as_ref().is_some_and(|slot| Some(slot.claim) == encoding.claim))
    }

    /// Its slot, if its window has been through the encoder.
    pub fn encoded<W>(&self, encoding: &Encoding<W>) -> Option<usize> {
        self.held(encoding).filter(|&index| self.slots[index].as_ref().is_some_and(|slot| slot.pass.is_none()))
    }

    fn vacancy(&self, is_live: bool) -> Option<usize> {
        let is_allowed = is_live || self.slots.iter().flatten().filter(|slot| !slot.is_live).count() < self.count() / 2;
        self.slots.iter().position(Option::is_none).filter(|_| is_allowed)
    }

    /// Frees its slot and drops its window.
    pub fn release<W>(&mut self, encoding: &mut Encoding<W>) {
        if let Some(pass) = self.held(encoding).and_then(|index| self.slots[index].take()?.pass) {
            self.keep(pass);
        }
        *encoding = Encoding::default();
    }

    fn keep(&mut self, pass: Pass<B>) {
        if self.spare.len() < SPARE_PASSES {
            self.spare.push(pass);
        }
    }

    /// Leaves out the sequences that must wait for a slot. If that would be all of them, every holder is absent, and
    /// one loses its slot and will begin its window again.
    pub fn admit<W, S: AsRef<Encoding<W>>, O>(&mut self, batch: &mut Batch<S, O>) {
        let can_go = |slots: &Self, sequence: &Sequence<S, O>| {
            slots.held(sequence.state.as_ref()).or(slots.vacancy(sequence.is_live)).is_some()
        };
        if !batch.ready.iter().any(|sequence| can_go(self, sequence))
            && let Some(slot) =
                self.slots.iter_mut().filter(|slot| slot.is_some()).min_by_key(|slot| slot.as_ref().map(|s| s.is_live))
        {
            *slot = None;
        }
        batch.ready.retain(|sequence| can_go(self, sequence));
    }

    /// Takes the first of an admitted batch a step further through the encoder, with those that can share its pass.
    /// Gives the sequences whose pass has ended, with what was read back for each.
    pub fn encode<'a, E: Encoder<B>, S: AsRef<Encoding<E::Window>> + AsMut<Encoding<E::Window>>, O>(
        &mut self,
        b: &mut B,
        encoder: &E,
        batch: Batch<'a, S, O>,
        target: &mut E::Target,
    ) -> Vec<(&'a mut Sequence<S, O>, Vec<f32>)> {
        let Some(first) = batch.ready.first() else { return Vec::new() };
        let (held, is_live) = (self.held(first.state.as_ref()), first.is_live);
        let running = held.and_then(|index| self.slots[index].as_mut()?.pass.take());
        let (outline, mut members, mut spent) = (encoder.outline(), Vec::new(), 0);
        let mut chosen = batch.select(Bound::Compute, |sequence| {
            let encoding = sequence.state.as_ref();
            let Some(window) = &encoding.window else { return false };
            let cost = encoder.pass_cost(encoder.rows(window));
            let fits = self.budget.is_none_or(|budget| spent + cost <= budget && sequence.is_live == is_live);
            let can_join =
                fits && held.is_none() && self.held(encoding).is_none() && members.len() < outline.max_windows;
            let slot = (members.is_empty() || can_join).then(|| held.or_else(|| self.take(sequence.is_live))).flatten();
            spent += slot.map_or(0, |_| cost);
            members.extend(slot);
            slot.is_some()
        });
        for (sequence, &slot) in chosen.iter_mut().zip(&members) {
            sequence.state.as_mut().claim = self.slots[slot].as_ref().map(|slot| slot.claim);
        }

        let windows = chosen.iter().filter_map(|sequence| sequence.state.as_ref().window.as_ref());
        let windows: Vec<_> = members.iter().copied().zip(windows).collect();
        let budget = self.budget.filter(|_| windows.len() == 1);
        let mut pass = running.unwrap_or_else(|| {
            let mut pass = self.spare.pop().unwrap_or_default();
            pass.begin(b, encoder, &Vec::from_iter(windows.iter().map(|(_, window)| encoder.rows(window))), budget);
            pass
        });
        let Some(values) = pass.advance(b, encoder, &windows, budget, &mut self.scratch, target) else {
            self.slots[members[0]].as_mut().map(|slot| slot.pass.insert(pass));
            return Vec::new();
        };
        self.keep(pass);
        chosen.into_iter().zip(values).collect()
    }

    fn take(&mut self, is_live: bool) -> Option<usize> {
        let index = self.vacancy(is_live)?;
        self.claims += 1;
        self.slots[index] = Some(Slot { claim: self.claims, is_live, pass: None });
        Some(index)
    }

    /// A whole pass over one window that belongs to no sequence, as if it held the first slot.
    pub fn encode_alone<E: Encoder<B>>(
        &mut self,
        b: &mut B,
        encoder: &E,
        window: &E::Window,
        target: &mut E::Target,
    ) -> Vec<f32> {
        let mut pass = self.spare.pop().unwrap_or_default();
        pass.begin(b, encoder, &[encoder.rows(window)], self.budget);
        loop {
            if let Some(values) = pass.advance(b, encoder, &[(0, window)], self.budget, &mut self.scratch, target) {
                self.keep(pass);
                return values.concat();
            }
        }
    }
}
