//! The pages of a thinker's sequences. What a sequence has computed is kept when it closes, so that a turn pays only
//! for what is new.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::compute::{PageTable, Pages};
use crate::models::batch::SessionId;
use crate::models::roles::HiddenStates;

const MAX_INSTRUCTIONS: usize = 8;
const FEW_TOKENS: usize = 4;

/// Tokens that have their keys and values in the cache.
#[derive(Default)]
pub struct Prefix {
    pub tokens: Vec<u32>,
    pub table: PageTable,
    /// The hidden states that a talker will want, by place. They last as long as the pages, since only prefill makes them.
    pub states: HiddenStates,
}

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// A session keeps two prefixes, so that a question on the side does not cost its conversation the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Conversation,
    Aside,
}

/// Names an open sequence. An older one has a smaller id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SequenceId(u64);

struct Owned {
    owner: (SessionId, Slot),
    prefix: Prefix,
}

pub struct PrefixCache {
    pages: Pages,
    open: BTreeMap<SequenceId, Owned>,
    opened: u64,
    /// The least recently used comes first, here and among the instructions.
    kept: VecDeque<Owned>,
    /// All that sessions share, and only when it matches whole: one caller's timing says nothing of another's words.
    instructions: VecDeque<Prefix>,
}

impl PrefixCache {
    pub fn new(pages: usize) -> Self {
        Self {
            pages: Pages::new(pages),
            open: BTreeMap::new(),
            opened: 0,
            kept: VecDeque::new(),
            instructions: VecDeque::new(),
        }
    }

    pub fn open(&mut self, session: SessionId, slot: Slot) -> SequenceId {
        self.opened += 1;
        self.open.insert(SequenceId(self.opened), Owned { owner: (session, slot), prefix: Prefix::default() });
        SequenceId(self.opened)
    }

    pub fn get(&self, id: SequenceId) -> &Prefix {
        &self.open[&id].prefix
    }

    /// Starts an empty sequence from the longest prefix of `tokens` that its session has, or that is shared. Gives its
    /// length.
    pub fn resume(&mut self, id: SequenceId, tokens: &[u32]) -> usize {
        let Some(Owned { owner, mut prefix }) = self.open.remove(&id) else { return 0 };
        let sources = sources(self.kept.iter().chain(self.open.values()), &self.instructions, owner.0, tokens);
        if let Some((length, source)) = sources.max_by_key(|(length, _)| *length) {
            // The last token is always computed again, for its logits.
            let length = length.min(tokens.len() - 1);
            self.pages.fork(&source.table, length, &mut prefix.table);
            prefix.tokens = tokens[..length].into();
            prefix.states = source.states.iter().filter(|(place, _)| *place < length).cloned().collect();
        }
        let length = prefix.tokens.len();
        self.open.insert(id, Owned { owner, prefix });
        length
    }

    /// Whether prefilling these tokens would add nothing worth a step.
    pub fn knows(&self, session: SessionId, tokens: &[u32]) -> bool {
        sources(self.kept.iter(), &self.instructions, session, tokens)
            .any(|(length, _)| length + FEW_TOKENS >= tokens.len())
    }

    /// Gives a sequence pages for more tokens, if need be by evicting kept prefixes, and then by sending others back to
    /// their start: the one of the greatest `rank` first, and none that has no rank. `copy` copies one page to another.
    pub fn append<R: Ord>(
        &mut self,
        id: SequenceId,
        tokens: &[u32],
        rank: impl Fn(SequenceId) -> Option<R>,
        mut copy: impl FnMut(u32, u32),
    ) -> bool {
        while let Some(Owned { prefix, .. }) = self.open.get_mut(&id) {
            if self.pages.extend(&mut prefix.table, tokens.len(), &mut copy).is_ok() {
                prefix.tokens.extend(tokens);
                return true;
            }
            let preempt = || {
                let holders =
                    self.open.iter_mut().filter(|(other, own)| **other != id && !own.prefix.tokens.is_empty());
                let ranked = holders.filter_map(|(other, own)| Some((rank(*other)?, own)));
                ranked.max_by(|a, b| a.0.cmp(&b.0)).map(|(_, last)| std::mem::take(&mut last.prefix))
            };
            let kept = self.kept.pop_front().map(|kept| kept.prefix);
            let victim = kept.or_else(|| self.instructions.pop_front()).or_else(preempt);
            let Some(victim) = victim else { break };
            self.free(victim);
        }
        false
    }

    pub fn add_state(&mut self, id: SequenceId, place: usize, state: Arc<[f32]>) {
        self.open.entry(id).and_modify(|own| own.prefix.states.push((place, state)));
    }

    pub fn share_instructions(&mut self, id: SequenceId, length: usize) {
        let source = &self.open[&id].prefix;
        let tokens = &source.tokens[..length];
        let known = self.instructions.iter().position(|kept| kept.tokens == tokens);
        let kept = known.and_then(|index| self.instructions.remove(index)).unwrap_or_else(|| {
            let mut table = PageTable::default();
            self.pages.fork(&source.table, length, &mut table);
            Prefix { tokens: tokens.into(), table, states: Vec::new() }
        });
        self.instructions.push_back(kept);
        if self.instructions.len() > MAX_INSTRUCTIONS
            && let Some(oldest) = self.instructions.pop_front()
        {
            self.free(oldest);
        }
    }

    /// Keeps what the sequence has computed for its session, unless the session already holds all of it.
    pub fn close(&mut self, id: SequenceId) {
        let Some(Owned { owner, mut prefix }) = self.open.remove(&id) else { return };
        if let Some(mut old) = self.take(owner) {
            if old.tokens.starts_with(&prefix.tokens) {
                std::mem::swap(&mut old, &mut prefix);
            }
            self.free(old);
        }
        self.kept.push_back(Owned { owner, prefix });
    }

    pub fn forget(&mut self, session: SessionId) {
        for slot in [Slot::Conversation, Slot::Aside] {
            self.take((session, slot)).into_iter().for_each(|prefix| self.free(prefix));
        }
    }

    fn take(&mut self, owner: (SessionId, Slot)) -> Option<Prefix> {
        let index = self.kept.iter().position(|kept| kept.owner == owner)?;
        self.kept.remove(index).map(|kept| kept.prefix)
    }

    fn free(&mut self, mut prefix: Prefix) {
        self.pages.truncate(&mut prefix.table, 0);
    }

    /// The pages that sessions alone hold, that instructions hold, and that are free.
    pub fn page_counts(&self) -> [usize; 3] {
        let (shared, free) = (PageTable::distinct(self.instructions.iter().map(|kept| &kept.table)), self.pages.free());
        [self.pages.count() - shared - free, shared, free]
    }
}

/// The prefixes that a session may start from, each with how much of `tokens` it has.
fn sources<'a>(
    owned: impl Iterator<Item = &'a Owned>,
    instructions: &'a VecDeque<Prefix>,
    session: SessionId,
    tokens: &'a [u32],
) -> impl Iterator<Item = (usize, &'a Prefix)> {
    let own = owned.filter(move |kept| kept.owner.0 == session).map(|kept| &kept.prefix);
    let shared = instructions.iter().filter(|kept| tokens.starts_with(&kept.tokens));
    own.chain(shared).map(|prefix| (common_prefix(&prefix.tokens, tokens), prefix))
}
