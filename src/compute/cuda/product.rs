//! The launches that multiply rows by a matrix.

use super::launch::{Argument, Grid, arguments};
use super::matrix::{Format, Matrix};
use super::memory::Buffer;
use super::stream::{COUNTERS, Stream};
use super::tensor::Tensor;
use super::tiling::{Family, Rows, Tile, Tiler};
use crate::compute::{Conv, ConvSpan, Merge, Norm};

/// Of a block of one staged row.
const STAGED_BYTES: usize = 128;

/// Its buffers are scratch memory within one product.
pub struct Multiplier {
    pub tiler: Tiler,
    staged: Buffer,
    scales: Buffer,
    sources: Buffer,
    parts: Buffer,
    words: Vec<u32>,
}

/// A product whose shapes have been checked.
pub struct Product<'a> {
    pub x: &'a Buffer,
    /// The rows of `x` that are read, or with `conv` that are staged.
    pub input_rows: usize,
    /// A GEMV takes only an RMS norm.
    pub norm: Option<&'a Norm<Tensor>>,
    pub matrix: &'a Matrix,
    pub rows: Rows,
    pub tile: Tile,
    /// With its table of spans and their number.
    pub conv: Option<(&'a Conv<'a>, Argument, usize)>,
    pub routes: Option<Routes>,
    pub out: &'a Buffer,
    pub skip: Option<&'a Buffer>,
    pub accumulate: bool,
}

/// What `route_rows` has left.
#[derive(Clone, Copy)]
pub struct Routes {
    pub tally: Argument,
    pub groups: Argument,
    pub slots: Argument,
    /// Of the input.
    pub slots_per_row: usize,
    /// Those that were routed.
    pub rows: usize,
}

impl Multiplier {
    pub fn new(tiler: Tiler) -> Self {
        let [staged, scales, sources, parts] = Default::default();
        Self { tiler, staged, scales, sources, parts, words: Vec::new() }
    }

    /// Whether a product of these rows goes straight from them, with no staging.
    pub fn is_direct(&self, rows: usize, matrix: &Matrix) -> bool {
        self.tiler.tile(Rows::Plain(rows), &matrix.form).family == Family::Gemv
    }

    /// Makes the table `ConvSpan` of `kernels/rows.cu`. Gives it, its length, and the number of rows to stage.
    fn write_spans(&mut self, stream: &mut Stream, x: &Tensor, conv: &Conv, taps: usize) -> (Argument, usize, usize) {
        let (mut count, mut staged) = (0, 0);
        self.words.clear();
        for (span, first_out) in conv.placed() {
            let ConvSpan { first, rows, ref valid, skip } = *span;
            let words = [staged, first_out, first.cast_unsigned(), rows, valid.start, valid.end.min(x.rows), skip];
            self.words
                .extend(words.map(|word| i32::try_from(word.cast_signed()).expect("a row fits in an int") as u32));
            (count, staged) = (count + 1, staged + conv.extent(rows, taps));
        }
        stream.reserve(&mut self.sources, 2 * conv.rows() * size_of::<u32>());
        (stream.table(&self.words), count, staged)
    }

    /// A direct product takes only an RMS `norm`.
    pub fn convolve(
        &mut self,
        stream: &mut Stream,
        (x, norm): (&Tensor, Option<&Norm<Tensor>>),
        (matrix, conv): (&Matrix, &Conv),
        out: &mut Tensor,
        Merge { accumulate, skip }: Merge<Tensor>,
    ) {
        let form = &matrix.form;
        // Each row of the output comes from the same row of the input and of the skip, so no table is needed.
        let is_plain = (form.taps, conv.stride, conv.leak, conv.rows()) == (1, 1, 1.0, x.rows)
            && conv.placed().all(|(span, first)| *span == ConvSpan::same(first..first + span.rows, 1, 1));
        assert!(x.cols == form.inputs && (is_plain || !stream.is_padded));
        assert!(norm.is_none_or(|norm| norm.fits(x.cols)));
        let count = out.prepare(stream, conv.rows(), form.cols, accumulate);
        assert!(!is_plain || count == x.padded_rows(stream));
        let skip = skip.map(|skip| {
            assert!(skip.cols == form.cols && conv.placed().all(|(span, _)| span.skip + span.rows <= skip.rows));
            assert!(!is_plain || count <= skip.padded_rows(stream));
            &skip.buffer
        });
        if count == 0 {
            return;
        }
        let (rows, conv, input_rows) = if is_plain {
            (Rows::Plain(count), None, count)
        } else {
            let (spans, span_count, staged) = self.write_spans(stream, x, conv, form.taps);
            (Rows::Convolved(count), Some((conv, spans, span_count)), staged)
        };
        let (x, tile, out) = (&x.buffer, self.tiler.tile(rows, form), &out.buffer);
        let product = Product { x, input_rows, norm, matrix, rows, tile, conv, routes: None, out, skip, accumulate };
        // SAFETY: every operand has the rows and columns that are passed, as checked above.
        unsafe { self.launch(stream, &product) }
    }

    /// # Safety
    /// Each buffer must have the rows that the product names, at the matrix's widths.
    pub unsafe fn launch(&mut self, stream: &mut Stream, product: &Product) {
        let &Product { matrix, rows, tile, conv, routes, .. } = product;
        let form = &matrix.form;
        let (x, scales, norm) = match tile.family {
            Family::Gemv => (product.x.into(), None, product.norm),
            // SAFETY: by the caller's promise.
            _ => unsafe { (self.stage(stream, product), self.scales_for(product), None) },
        };
        let blocks @ [down, across, splits] = self.tiler.grid(tile, rows, form);
        if splits > 1 {
            assert!(down * across <= COUNTERS);
            stream.reserve(&mut self.parts, down * across * splits * tile.part_bytes());
        }
        let ([weights, steps, bias], [tickets, _]) = (matrix.parts(), stream.counters());
        let arguments = arguments![
            x,
            scales,
            norm.map(|norm| &norm.weight.buffer),
            norm.map_or(0.0, |norm| norm.epsilon),
            weights,
            steps,
            bias,
            form.tiles,
            form.blocks(),
            form.taps,
            conv.map_or(1, |(conv, ..)| conv.dilation),
            conv.map(|_| &self.sources),
            routes.map(|routes| routes.tally),
            routes.map(|routes| routes.groups),
            routes.map(|routes| routes.slots),
            routes.map_or(1, |routes| routes.slots_per_row),
            routes.map_or(0, |_| form.bytes()),
            (splits > 1).then_some(&self.parts),
            tickets,
            product.out,
            product.skip,
            routes.map_or(rows.groups(1), |routes| routes.rows),
            form.cols,
            form.activation as usize,
            product.accumulate
        ];
        let grid = Grid { blocks, threads: tile.threads(), shared_bytes: tile.shared_bytes(form.format) };
        // SAFETY: by the caller's promise, and the scratch has just been given room for every part.
        unsafe { stream.launch(tile.kernel(form.format), grid, arguments) }
    }

    /// Only halves need scales. A norm bounds its own output, and taps mix rows, which then cannot have their own.
    fn scales_for(&self, Product { norm, matrix: Matrix { form, .. }, .. }: &Product) -> Option<Argument> {
        let is_half = matches!(form.format, Format::Int8 | Format::F16);
        (is_half && norm.is_none() && form.taps == 1).then(|| (&self.scales).into())
    }

    /// Gives the staged rows.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn stage(&mut self, stream: &mut Stream, product: &Product) -> Argument {
        let &Product { input_rows, norm, matrix: Matrix { form, .. }, conv, .. } = product;
        stream.reserve(&mut self.staged, input_rows * form.blocks() * STAGED_BYTES);
        stream.reserve(&mut self.scales, input_rows * size_of::<f32>());
        let arguments = arguments![
            product.x,
            form.inputs,
            conv.map(|(_, spans, _)| spans),
            conv.map_or(0, |(.., count)| count),
            conv.map_or(1, |(conv, ..)| conv.stride),
            conv.map(|_| &self.sources),
            conv.map_or(1.0, |(conv, ..)| conv.leak),
            norm.map(|norm| &norm.weight.buffer),
            norm.and_then(|norm| norm.bias.as_ref()).map(|bias| &bias.buffer),
            norm.map_or(0.0, |norm| norm.epsilon),
            form.format as usize,
            form.blocks(),
            &self.staged,
            self.scales_for(product),
            input_rows
        ];
        // SAFETY: only valid rows of `x` are read, and the scratch has just been given room for all that are staged.
        unsafe { stream.launch("stage_rows", Grid::warp_per_row(input_rows), arguments) };
        (&self.staged).into()
    }
}
