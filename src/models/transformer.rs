//! The parts of a transformer that runs a few rows at a time for each of many long-lived sequences.

use derive_where::derive_where;

use super::llama::Rotary;
use crate::compute::{
    Activation, Attention, Backend, HeadPreparation, KvShape, Layout, Merge, Norm, PAGE_TOKENS, PageTable, Pages,
};

/// The two ends of a residual branch.
pub struct Block<B: Backend> {
    pub norm: Norm<B::Tensor>,
    pub first: B::Matrix,
    pub last: B::Matrix,
    /// Of the branch's output, as in Gemma.
    pub post_norm: Option<Norm<B::Tensor>>,
}

#[derive_where(Default)]
pub struct Scratch<B: Backend> {
    pub spare: B::Tensor,
    pub wide: B::Tensor,
    pub inner: B::Tensor,
}

impl<B: Backend> Block<B> {
    pub fn new(norm: Norm<B::Tensor>, first: B::Matrix, last: B::Matrix) -> Self {
        Self { norm, first, last, post_norm: None }
    }

    /// Fills [`Scratch::wide`].
    pub fn open(&self, b: &mut B, x: &B::Tensor, s: &mut Scratch<B>) {
        b.normed_linear(x, &self.norm, &mut s.spare, &self.first, &mut s.wide);
    }

    /// Adds to `x` what it makes of [`Scratch::inner`].
    pub fn close(&self, b: &mut B, x: &mut B::Tensor, s: &mut Scratch<B>) {
        let Some(norm) = &self.post_norm else { return b.linear(&s.inner, &self.last, x, Merge::ADD) };
        b.linear(&s.inner, &self.last, &mut s.spare, Merge::SET);
        b.norm(&s.spare, norm, Activation::None, x, true);
    }

    pub fn feed_forward(&self, b: &mut B, x: &mut B::Tensor, s: &mut Scratch<B>) {
        b.normed_linear(x, &self.norm, &mut s.spare, &self.first, &mut s.inner);
        self.close(b, x, s);
    }

    /// Causal self-attention, with this layer of the cache and this many query heads.
    pub fn attend(
        &self,
        b: &mut B,
        x: &mut B::Tensor,
        ([layer, heads], preparation): ([usize; 2], &HeadPreparation<B::Tensor>),
        cache: (&B::Batch, &mut B::Kv),
        s: &mut Scratch<B>,
    ) {
        self.open(b, x, s);
        let attention = Attention { layer, heads, causal: true, relative: None };
        b.self_attend(&mut s.wide, preparation, &attention, cache, &mut s.inner);
        self.close(b, x, s);
    }
}

/// Keys and values, with room for every sequence to reach its full length.
pub struct Cache<B: Backend> {
    pub kv: B::Kv,
    pages: Pages,
    layout: Layout,
    angles: Vec<f32>,
}

/// One sequence's part of a [`Cache`].
#[derive(Default)]
pub struct Context {
    table: PageTable,
    /// All its rows so far, those that have left its window too.
    pub len: usize,
}

/// A window may start and end within pages.
fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS) + 2
}

/// The most that one sequence's part takes on a GPU. A CPU pads small heads further.
pub fn context_bytes(KvShape { layers, heads, head_dim }: KvShape, tokens: usize) -> usize {
    pages_for(tokens) * PAGE_TOKENS * layers * heads * 2 * head_dim.next_multiple_of(8) * size_of::<u16>()
}

impl<B: Backend> Cache<B> {
    pub fn new(b: &mut B, shape: KvShape, sequences: usize, tokens: usize) -> Self {
        let count = sequences * pages_for(tokens);
        Self { kv: b.kv(shape, count), pages: Pages::new(count), layout: Layout::default(), angles: Vec::new() }
    }

    /// Begins a step in which each context gets this many rows. Those before the last `kept` may be dropped.
    pub fn extend(&mut self, b: &mut B, contexts: &mut [&mut Context], rows: usize, kept: usize) {
        self.layout.clear();
        for context in contexts {
            self.pages.keep_last(&mut context.table, kept);
            let extended = self.pages.extend(&mut context.table, rows, |from, to| b.copy_page(&mut self.kv, from, to));
            extended.expect("there are pages for every sequence's full length");
            self.layout.push(rows, &context.table);
            context.len += rows;
        }
    }

    pub fn write_batch(&mut self, b: &mut B, window: Option<usize>, out: &mut B::Batch) {
        self.layout.window = window;
        b.write_batch(&self.layout, out);
    }

    /// For the rows of the step, which these contexts have been extended by.
    pub fn write_angles(&mut self, b: &mut B, contexts: &[&mut Context], rotary: &Rotary, out: &mut B::Tensor) {
        self.angles.clear();
        for (context, span) in contexts.iter().zip(self.layout.spans()) {
            let positions = context.len - span.rows.len()..context.len;
            positions.for_each(|position| rotary.extend(&mut self.angles, [position as f32; 3]));
        }
        b.write(&self.angles, self.angles.len() / self.layout.rows(), out);
    }

    /// The two share their pages until one of them is extended.
    pub fn fork(&mut self, source: &Context, fork: &mut Context) {
        self.pages.fork(&source.table, source.table.len(), &mut fork.table);
        fork.len = source.len;
    }

    pub fn clear(&mut self, context: &mut Context) {
        self.pages.truncate(&mut context.table, 0);
        context.len = 0;
    }

    #[cfg(test)]
    pub fn used_pages(&self) -> usize {
        self.pages.count() - self.pages.free()
    }
}
