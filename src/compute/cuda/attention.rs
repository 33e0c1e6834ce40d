//! The paged cache on a GPU, and the launches that write and read it.

use super::launch::{Argument, Grid, arguments};
use super::memory::Buffer;
use super::stream::Stream;
use super::{Cuda, Tensor, rung};
use crate::compute::{Attention, KvShape, Layout, PAGE_TOKENS};

const MAX_HEAD_DIM: usize = 128;
/// With more queries than this in a sequence, the tensor cores pay.
const FEW_QUERIES: usize = 4;
const MAX_SPLITS: usize = 32;

/// In f16: by page, layer, head, keys or values, token and dimension.
pub struct Kv {
    buffer: Buffer,
    shape: KvShape,
    pages: usize,
}

fn padded_dim(shape: KvShape) -> usize {
    shape.head_dim.next_multiple_of(64)
}

pub(super) fn page_bytes(shape: KvShape) -> usize {
    shape.layers * shape.heads * 2 * PAGE_TOKENS * padded_dim(shape) * size_of::<u16>()
}

impl Kv {
    pub(super) fn new(stream: &mut Stream, shape: KvShape, pages: usize) -> Self {
        if shape.head_dim > MAX_HEAD_DIM {
            stream
                .fail(format!("has no kernel for heads of {} dimensions; {MAX_HEAD_DIM} is the most", shape.head_dim));
        }
        let mut buffer = Buffer::default();
        stream.reserve(&mut buffer, pages * page_bytes(shape));
        Self { buffer, shape, pages }
    }

    pub(super) fn grow(&mut self, stream: &mut Stream, pages: usize) {
        self.pages = self.pages.max(pages);
        stream.grow(&mut self.buffer, self.pages * page_bytes(self.shape));
    }

    pub(super) fn copy_page(&self, stream: &mut Stream, from: u32, to: u32) {
        let bytes = page_bytes(self.shape);
        stream.copy_within(&self.buffer, from as usize * bytes, to as usize * bytes, bytes);
    }

    /// Where a layer starts in the first page, and how many halves there are from one page to the next.
    fn layer(&self, layer: usize, batch: &Batch) -> (Argument, usize) {
        assert!(layer < self.shape.layers && batch.pages_needed <= self.pages);
        (Argument::at(&self.buffer, layer * page_bytes(self.shape) / self.shape.layers), page_bytes(self.shape) / 2)
    }

    fn is_wide(&self) -> bool {
        padded_dim(self.shape) > 64
    }
}

/// The tables `Row` and `Span` of `kernels/common.cuh`, and between them the pages that they point into.
#[derive(Default)]
pub struct Batch {
    tables: Buffer,
    /// In words. The first depends only on the rung, so that it does not call for a new graph.
    pages_start: usize,
    spans_start: usize,
    is_windowed: bool,
    row_count: usize,
    span_count: usize,
    most_rows: usize,
    pages_needed: usize,
}

impl Batch {
    pub(super) fn write(&mut self, stream: &mut Stream, layout: &Layout, words: &mut Vec<u32>) {
        let spans = || {
            layout
                .spans()
                .iter()
                .scan(0, |pages, span| Some((span, std::mem::replace(pages, *pages + layout.pages(span).len()))))
        };
        words.clear();
        for (span, first_page) in spans() {
            // Rows that attend to another sequence, as Whisper's do to its audio, have no position in it.
            let position = |row: usize| span.len.saturating_sub(span.rows.end - row);
            let own = |row| [position(row), span.len, first_page, layout.first_seen(span, row)];
            words.extend(span.rows.clone().flat_map(own).map(|word| word as u32));
        }
        self.pages_start = 4 * rung(layout.rows());
        words.resize(self.pages_start, 0);
        words.extend(spans().flat_map(|(span, _)| layout.pages(span)));
        self.pages_needed = words[self.pages_start..].iter().max().map_or(0, |last| *last as usize + 1);
        (self.spans_start, self.is_windowed) = (words.len(), layout.window.is_some());
        words.extend(
            spans().flat_map(|(span, page)| [span.rows.start, span.rows.len(), span.len, page]).map(|word| word as u32),
        );
        stream.reserve(&mut self.tables, size_of_val(&words[..]));
        stream.upload(words, &self.tables, 0);
        (self.row_count, self.span_count) = (layout.rows(), layout.spans().len());
        self.most_rows = spans().map(|(span, _)| span.rows.len()).max().unwrap_or(0);
    }

    fn pages(&self) -> Argument {
        Argument::at(&self.tables, self.pages_start * size_of::<u32>())
    }

    fn spans(&self) -> Argument {
        Argument::at(&self.tables, self.spans_start * size_of::<u32>())
    }
}

impl Cuda {
    pub(super) fn write_cache(&mut self, x: &Tensor, rotary: Option<&Tensor>, batch: &Batch, kv: &Kv, layer: usize) {
        let (KvShape { heads, head_dim, .. }, (start, page_size)) = (kv.shape, kv.layer(layer, batch));
        assert!(x.rows == batch.row_count && x.cols >= 2 * heads * head_dim && x.cols.is_multiple_of(head_dim));
        assert!(rotary.is_none_or(|table| (table.rows, table.cols) == (x.rows, head_dim)));
        let rotary = rotary.map(|table| &table.buffer);
        let arguments =
            arguments![&x.buffer, x.cols, rotary, &batch.tables, batch.pages(), start, page_size, heads, head_dim];
        let (name, grid) = (if kv.is_wide() { "store_kv_128" } else { "store_kv_64" }, Grid::of(self.rows_of(x), 256));
        // SAFETY: the shapes, positions and pages have been checked.
        unsafe { self.stream.launch(name, grid, arguments) }
    }

    pub(super) fn read_cache(
        &mut self,
        x: &Tensor,
        attention: &Attention<Tensor>,
        batch: &Batch,
        kv: &Kv,
        out: &mut Tensor,
    ) {
        let (KvShape { heads: kv_heads, head_dim, .. }, (start, page_size)) =
            (kv.shape, kv.layer(attention.layer, batch));
        let Attention { heads, causal, relative, .. } = *attention;
        assert!(x.rows == batch.row_count && x.cols >= heads * head_dim && heads.is_multiple_of(kv_heads));
        let (rows, sharing) = (self.prepare(out, x.rows, heads * head_dim, false), heads / kv_heads);
        if batch.most_rows > FEW_QUERIES && relative.is_none() && !batch.is_windowed {
            let arguments = arguments![
                &x.buffer,
                x.cols,
                start,
                batch.pages(),
                page_size,
                heads,
                kv_heads,
                head_dim,
                causal,
                batch.spans(),
                &out.buffer
            ];
            let grid = Grid {
                blocks: [(batch.most_rows * sharing).div_ceil(64), kv_heads, batch.span_count],
                ..Grid::of(1, 128)
            };
            // SAFETY: the shapes and pages have been checked.
            return unsafe { self.stream.launch(if kv.is_wide() { "flash_128" } else { "flash_64" }, grid, arguments) };
        }

        // The grid must not depend on the lengths, or every token would need a new graph.
        let (bundles, padded) = (kv_heads * sharing.div_ceil(4), padded_dim(kv.shape));
        let splits = (8 * self.stream.gpu.processors / (rows * bundles).max(1)).clamp(1, MAX_SPLITS);
        self.stream.reserve(&mut self.staged, rows * heads * splits * (padded + 2) * size_of::<f32>());
        let reach = relative.map_or(0, |(keys, values)| {
            assert!(
                keys.rows % 2 == 1
                    && [keys, values].iter().all(|table| (table.rows, table.cols) == (keys.rows, head_dim))
            );
            keys.rows / 2
        });
        let (near_keys, near_values) = relative.map(|(keys, values)| (&keys.buffer, &values.buffer)).unzip();
        let split = arguments![
            &x.buffer,
            x.cols,
            start,
            batch.pages(),
            page_size,
            heads,
            kv_heads,
            head_dim,
            causal,
            &batch.tables,
            near_keys,
            near_values,
            reach,
            &self.staged
        ];
        let grid = Grid { blocks: [self.rows_of(x), bundles, splits], ..Grid::of(1, 32) };
        let join = arguments![&self.staged, splits, padded, head_dim, &out.buffer];
        // SAFETY: as above, and the scratch has just been given room for every part.
        unsafe {
            self.stream.launch(if kv.is_wide() { "split_128" } else { "split_64" }, grid, split);
            self.stream.launch("join_parts", Grid::of(rows * heads, padded), join);
        }
    }
}
