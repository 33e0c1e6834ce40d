//! Attention within each clause of a batch, which keeps nothing from one layer to the next.

use std::collections::HashMap;

use derive_where::derive_where;

use crate::compute::{Attention, Backend, KvShape, Layout, PAGE_TOKENS, PageTable, Pages};

#[derive_where(Default)]
pub struct SelfAttention<B: Backend> {
    batch: B::Batch,
    /// The keys and values of one layer, and their pages. Voices with the same heads share them.
    caches: HashMap<[usize; 2], (B::Kv, usize)>,
}

impl<B: Backend> SelfAttention<B> {
    /// Grows its cache, if that has room for fewer rows than these.
    pub fn reserve(&mut self, b: &mut B, shape: KvShape, rows: usize) {
        let (key, pages) = ([shape.heads, shape.head_dim], rows.div_ceil(PAGE_TOKENS).next_power_of_two());
        if self.caches.get(&key).is_none_or(|(_, held)| *held < pages) {
            self.caches.insert(key, (b.kv(shape, pages), pages));
        }
    }

    /// Makes ready for clauses of these `lengths`.
    pub fn lay_out(&mut self, b: &mut B, shape: KvShape, lengths: &[usize]) {
        let page_count: usize = lengths.iter().map(|length| length.div_ceil(PAGE_TOKENS)).sum();
        let (mut pages, mut layout) = (Pages::new(page_count), Layout::default());
        for &length in lengths {
            let mut table = PageTable::default();
            pages.extend(&mut table, length, |_, _| {}).expect("the pages were counted");
            layout.push(length, &table);
        }
        b.write_batch(&layout, &mut self.batch);
        self.reserve(b, shape, page_count * PAGE_TOKENS);
    }

    /// Each row of `qkv` is a query, a key and a value, and stays as it is.
    pub fn attend(
        &mut self,
        b: &mut B,
        shape: KvShape,
        qkv: &mut B::Tensor,
        relative: Option<(&B::Tensor, &B::Tensor)>,
        out: &mut B::Tensor,
    ) {
        let (kv, _) = self.caches.get_mut(&[shape.heads, shape.head_dim]).expect("the clauses were laid out");
        b.store_kv(qkv, None, &self.batch, kv, 0);
        b.attend(qkv, &Attention { layer: 0, heads: shape.heads, causal: false, relative }, &self.batch, kv, out);
    }
}
