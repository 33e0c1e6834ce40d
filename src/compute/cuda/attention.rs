//! The paged cache on a GPU, and the launches that write and read it.

use super::launch::{Argument, Grid, arguments};
use super::memory::Buffer;
use super::stream::{COUNTERS, Stream};
use super::tensor::{Tensor, rung};
use crate::compute::{Attention, HeadPreparation, KvShape, Layout, PAGE_TOKENS, Shift};

const MAX_HEAD_DIM: usize = 128;
/// With more queries than this in a sequence, it pays for them to share each page.
const FEW_QUERIES: usize = 4;
/// But so few rows in all would leave most of the GPU idle, unless their keys are split among blocks.
const FEW_ROWS: usize = 32;
const MAX_SPLITS: usize = 16;
/// As `kernels/decode.cu` has them.
const DECODE_WARPS: usize = 4;
const BUNDLE: usize = 16;

/// In f16: by page, layer, head, keys or values, token and dimension.
pub struct Kv {
    buffer: Buffer,
    shape: KvShape,
    pages: usize,
}

pub(super) fn page_bytes(shape: KvShape) -> usize {
    shape.layers * shape.heads * 2 * PAGE_TOKENS * shape.head_dim.next_multiple_of(8) * size_of::<u16>()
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

    pub(super) fn store(&self, stream: &mut Stream, x: &Tensor, rotary: Option<&Tensor>, batch: &Batch, layer: usize) {
        let (KvShape { heads, head_dim, .. }, (start, page_size)) = (self.shape, self.layer(layer, batch));
        assert!(x.rows == batch.row_count && x.cols >= 2 * heads * head_dim && x.cols.is_multiple_of(head_dim));
        assert!(rotary.is_none_or(|table| (table.rows, table.cols) == (x.rows, head_dim)));
        let (rotary, pages) = (rotary.map(|table| &table.buffer), batch.pages());
        let arguments = arguments![&x.buffer, x.cols, rotary, &batch.tables, pages, start, page_size, heads, head_dim];
        // SAFETY: the shapes, positions and pages have been checked.
        unsafe { stream.launch("store_kv", Grid::of(x.padded_rows(stream), 256), arguments) }
    }

    pub(super) fn shift(&self, stream: &mut Stream, shifts: &[Shift], rotary: &Tensor, words: &mut Vec<u32>) {
        let KvShape { layers, heads, head_dim } = self.shape;
        assert!(!stream.is_padded && (rotary.rows, rotary.cols) == (shifts.len(), head_dim));
        // The table `Shift` of `kernels/cache.cu`, and then the pages that it points to.
        let mut first_page = 4 * shifts.len();
        words.clear();
        for Shift { table, first, distance } in shifts {
            assert!(distance <= first && table.pages().iter().all(|&page| (page as usize) < self.pages));
            words.extend([*first, table.len(), *distance, first_page].map(|word| word as u32));
            first_page += table.pages().len();
        }
        words.extend(shifts.iter().flat_map(|shift| shift.table.pages()));
        let (table, page_size) = (stream.table(words), page_bytes(self.shape) / 2);
        let grid = Grid { blocks: [layers * heads, 2, shifts.len()], ..Grid::of(1, MAX_HEAD_DIM / 2) };
        // SAFETY: the positions and pages have been checked.
        unsafe { stream.launch("shift_kv", grid, arguments![table, &rotary.buffer, &self.buffer, page_size, head_dim]) }
    }
}

/// The tables `Row` and `Span` of `kernels/attention.cuh`, and between them the pages that they point into.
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

    pub(super) fn only_decodes(&self) -> bool {
        self.most_rows == 1
    }

    fn pages(&self) -> Argument {
        Argument::at(&self.tables, self.pages_start * size_of::<u32>())
    }

    fn spans(&self) -> Argument {
        Argument::at(&self.tables, self.spans_start * size_of::<u32>())
    }
}

/// Its buffer is scratch memory within one attention.
#[derive(Default)]
pub struct Attender {
    parts: Buffer,
}

impl Attender {
    /// With a `preparation` the batch only decodes, and each row's keys and values are stored on the way.
    pub fn attend(
        &mut self,
        stream: &mut Stream,
        (x, preparation): (&Tensor, Option<&HeadPreparation<Tensor>>),
        &Attention { layer, heads, causal, relative }: &Attention<Tensor>,
        (batch, kv): (&Batch, &Kv),
        out: &mut Tensor,
    ) {
        let (KvShape { heads: kv_heads, head_dim, .. }, (start, page_size)) = (kv.shape, kv.layer(layer, batch));
        assert!(x.rows == batch.row_count && x.cols >= heads * head_dim && heads.is_multiple_of(kv_heads));
        let rows = out.prepare(stream, x.rows, heads * head_dim, false).min(x.padded_rows(stream));
        let (sharing, padded, processors) =
            (heads / kv_heads, head_dim.next_multiple_of(64), stream.gpu.card.processors);
        let (pages, out) = (batch.pages(), &out.buffer);
        let common = arguments![&x.buffer, x.cols, start, pages, page_size, heads, kv_heads, head_dim, causal, out];
        let (name, grid, own): (_, _, &[Argument]) = if let Some((keys, values)) = relative {
            let fits = |table: &Tensor| (table.rows, table.cols) == (keys.rows, head_dim);
            assert!(keys.rows % 2 == 1 && fits(keys) && fits(values) && preparation.is_none());
            let grid = Grid { blocks: [rows, heads, 1], ..Grid::of(1, 32) };
            ("attend_near", grid, arguments![&batch.tables, &keys.buffer, &values.buffer, keys.rows / 2])
        } else if batch.most_rows > FEW_QUERIES && x.rows > FEW_ROWS && !batch.is_windowed {
            // More warps to a block read each page fewer times, so long as there are blocks enough.
            let fills = |warps: &usize| x.rows * heads / (16 * warps) >= 2 * processors;
            let warps = [8, 4].into_iter().find(fills).unwrap_or(2);
            let blocks = [(batch.most_rows * sharing).div_ceil(16 * warps), kv_heads, batch.span_count];
            let name = if padded > 64 { "flash_128" } else { "flash_64" };
            (name, Grid { blocks, ..Grid::of(1, 32 * warps) }, arguments![batch.spans()])
        } else {
            let (norm, rotary) = preparation.map_or((None, None), |own| (own.norm, own.rotary));
            assert!(preparation.is_none() || (batch.only_decodes() && x.cols == (heads + 2 * kv_heads) * head_dim));
            assert!(norm.is_none_or(|norm| (norm.weight.rows, norm.weight.cols) == (heads + kv_heads, head_dim)));
            assert!(rotary.is_none_or(|table| (table.rows, table.cols) == (x.rows, head_dim)));
            // The grid must not depend on the lengths, or every token would change the graph.
            let bundles = kv_heads * sharing.div_ceil(BUNDLE);
            let splits = ((3 * processors).min(COUNTERS) / (rows * bundles).max(1)).clamp(1, MAX_SPLITS);
            if splits > 1 {
                stream.reserve(&mut self.parts, rows * heads * splits * (padded + 8) * size_of::<f32>());
            }
            let shared_bytes = (DECODE_WARPS * 2 * PAGE_TOKENS + BUNDLE + 2) * padded * size_of::<u16>() + 16;
            (
                if padded > 64 { "decode_128" } else { "decode_64" },
                Grid { blocks: [rows, bundles, splits], threads: 32 * DECODE_WARPS, shared_bytes },
                arguments![
                    &batch.tables,
                    preparation.is_some(),
                    norm.map(|norm| &norm.weight.buffer),
                    norm.map_or(0.0, |norm| norm.epsilon),
                    rotary.map(|table| &table.buffer),
                    (splits > 1).then_some(&self.parts),
                    stream.counters()[0]
                ],
            )
        };
        // SAFETY: the shapes and pages have been checked, and the scratch has just been given room for every part.
        unsafe { stream.launch(name, grid, &[&common[..], own].concat()) }
    }
}
