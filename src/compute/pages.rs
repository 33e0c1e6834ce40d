//! Which pages of a KV cache belong to which sequence. Only counts; the backend owns the memory.

use std::ops::Range;

pub const PAGE_TOKENS: usize = 32;

/// The pages of one sequence. Give it back with [`Pages::truncate`].
#[derive(Debug, Default)]
pub struct PageTable {
    pages: Vec<u32>,
    len: usize,
}

impl PageTable {
    /// With room to grow to `tokens` without allocating.
    pub fn with_capacity(tokens: usize) -> Self {
        Self { pages: Vec::with_capacity(tokens.div_ceil(PAGE_TOKENS)), len: 0 }
    }

    /// The one sequence of a cache that is not shared out through [`Pages`].
    pub fn whole(len: usize) -> Self {
        Self::contiguous(0, len)
    }

    /// One of several in such a cache, each with a run of pages to itself.
    pub fn contiguous(first_page: usize, len: usize) -> Self {
        Self { pages: (first_page as u32..(first_page + len.div_ceil(PAGE_TOKENS)) as u32).collect(), len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// How many pages these hold between them. A page that is shared has the same place in every table.
    pub fn distinct<'a>(tables: impl Iterator<Item = &'a Self> + Clone) -> usize {
        let own = |(index, table): (usize, &Self)| {
            let shared = |earlier: &Self| earlier.pages.iter().zip(&table.pages).take_while(|(a, b)| a == b).count();
            table.pages.len() - tables.clone().take(index).map(shared).max().unwrap_or(0)
        };
        tables.clone().enumerate().map(own).sum()
    }
}

/// Shares a cache's pages among sequences. Forks share pages until one of them writes.
#[derive(Debug)]
pub struct Pages {
    owners: Vec<u32>,
    /// A stack, so that memory which has been touched is used again before any that has not.
    free: Vec<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct OutOfPages;

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { owners: vec![0; count], free: (0..count as u32).rev().collect() }
    }

    /// Makes room for `tokens` more, or changes nothing. `copy` is asked to duplicate a shared page.
    pub fn extend(
        &mut self,
        table: &mut PageTable,
        tokens: usize,
        copy: impl FnOnce(u32, u32),
    ) -> Result<(), OutOfPages> {
        let has_room = !table.len.is_multiple_of(PAGE_TOKENS);
        let shared = table.pages.last().copied().filter(|&last| has_room && self.owners[last as usize] > 1);
        let added = (table.len + tokens).div_ceil(PAGE_TOKENS) - table.pages.len();
        let needed = added + usize::from(shared.is_some());
        let remaining = self.free.len().checked_sub(needed).ok_or(OutOfPages)?;
        if let Some(shared) = shared {
            self.owners[shared as usize] -= 1;
            table.pages.pop();
            copy(shared, self.free[self.free.len() - 1]);
        }
        for page in self.free.drain(remaining..).rev() {
            self.owners[page as usize] = 1;
            table.pages.push(page);
        }
        table.len += tokens;
        Ok(())
    }

    /// Makes `fork` a sequence of the first `len` tokens of `source`.
    pub fn fork(&mut self, source: &PageTable, len: usize, fork: &mut PageTable) {
        assert!(len <= source.len);
        self.truncate(fork, 0);
        fork.pages.extend(&source.pages[..len.div_ceil(PAGE_TOKENS)]);
        fork.len = len;
        for &page in &fork.pages {
            self.owners[page as usize] += 1;
        }
    }

    pub fn truncate(&mut self, table: &mut PageTable, len: usize) {
        table.len = table.len.min(len);
        table.pages.drain(table.len.div_ceil(PAGE_TOKENS)..).rev().for_each(|page| self.release(page));
    }

    /// Frees the whole pages before the last `tokens`. What is left is then numbered from zero.
    pub fn keep_last(&mut self, table: &mut PageTable, tokens: usize) {
        let count = table.len.saturating_sub(tokens) / PAGE_TOKENS;
        table.len -= count * PAGE_TOKENS;
        table.pages.drain(..count).for_each(|page| self.release(page));
    }

    fn release(&mut self, page: u32) {
        self.owners[page as usize] -= 1;
        if self.owners[page as usize] == 0 {
            self.free.push(page);
        }
    }

    /// Follows a cache that has grown to `count` pages.
    pub fn grow(&mut self, count: usize) {
        self.free.splice(..0, (self.owners.len() as u32..count as u32).rev());
        self.owners.resize(count, 0);
    }

    pub fn count(&self) -> usize {
        self.owners.len()
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }
}

/// A ragged batch: which rows of a step belong to which sequence.
#[derive(Debug, Default)]
pub struct Layout {
    spans: Vec<Span>,
    pages: Vec<u32>,
    /// A sliding window, for causal attention: each row sees only this many positions, which end with its own.
    pub window: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub rows: Range<usize>,
    /// The tokens in the sequence's pages.
    pub len: usize,
    first_page: usize,
}

impl Span {
    /// Where a row stands in the sequence, if the rows are its last tokens.
    pub fn position(&self, row: usize) -> usize {
        self.len - (self.rows.end - row)
    }
}

impl Layout {
    pub fn clear(&mut self) {
        self.spans.clear();
        self.pages.clear();
    }

    /// Gives the next `rows` rows to a sequence.
    pub fn push(&mut self, rows: usize, table: &PageTable) {
        let first = self.rows();
        self.spans.push(Span { rows: first..first + rows, len: table.len, first_page: self.pages.len() });
        self.pages.reserve(table.pages.capacity());
        self.pages.extend(&table.pages);
    }

    /// One sequence, all of whose tokens are in this step.
    pub fn single(table: &PageTable) -> Self {
        let mut layout = Self::default();
        layout.push(table.len, table);
        layout
    }

    pub fn rows(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    /// Whether each sequence has just one new token.
    pub fn only_decodes(&self) -> bool {
        self.rows() == self.spans.len()
    }

    /// The first position that a row attends to.
    pub fn first_seen(&self, span: &Span, row: usize) -> usize {
        self.window.map_or(0, |window| (span.position(row) + 1).saturating_sub(window))
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn pages(&self, span: &Span) -> &[u32] {
        &self.pages[span.first_page..][..span.len.div_ceil(PAGE_TOKENS)]
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.clear();
        self.pages.reserve(other.pages.capacity());
        self.spans.extend_from_slice(&other.spans);
        self.pages.extend(&other.pages);
        self.window = other.window;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stands in for a cache, so that reading a sequence back shows whether any page was wrongly shared.
    #[test]
    fn forks_and_truncations_never_disturb_another_sequence() {
        const COUNT: usize = 12;
        let mut random = fastrand::Rng::with_seed(1);
        let mut pages = Pages::new(COUNT);
        let mut memory = [[0; PAGE_TOKENS]; COUNT];
        let mut sequences: Vec<(PageTable, Vec<u32>)> = (0..4).map(|_| Default::default()).collect();
        let mut refusals = 0;
        for _ in 0..5000 {
            let (mut table, mut tokens) = sequences.swap_remove(random.usize(..4));
            match random.u8(..4) {
                0 => {
                    let (source, source_tokens) = &sequences[0];
                    tokens = source_tokens[..random.usize(..=source.len)].to_vec();
                    pages.fork(source, tokens.len(), &mut table);
                }
                1 => {
                    tokens.truncate(random.usize(..=table.len));
                    pages.truncate(&mut table, tokens.len());
                }
                _ => {
                    let copy = |from, to| memory[to as usize] = memory[from as usize];
                    refusals += usize::from(pages.extend(&mut table, random.usize(1..90), copy).is_err());
                    for at in tokens.len()..table.len {
                        tokens.push(random.u32(..));
                        memory[table.pages[at / PAGE_TOKENS] as usize][at % PAGE_TOKENS] = tokens[at];
                    }
                }
            }
            sequences.push((table, tokens));
            for (table, tokens) in &sequences {
                let stored = table.pages.iter().flat_map(|&page| memory[page as usize]).take(table.len);
                assert!(stored.eq(tokens.iter().copied()));
            }
        }
        assert!(refusals > 0);
        sequences.iter_mut().for_each(|(table, _)| pages.truncate(table, 0));
        assert_eq!(pages.free(), COUNT);
    }
}
