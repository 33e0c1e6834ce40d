//! Random cases of each operation, at awkward sizes. A backend has to give for each what `Reference` gives.

use fastrand::Rng;

use super::*;

pub type Case<B> = fn(&mut B, &mut Rng) -> Vec<f32>;

/// Each with its name, and how many seeds cover its variety.
pub fn cases<B: Instrument>() -> [(&'static str, u64, Case<B>); 25] {
    [
        ("convolution", 240, conv),
        ("depthwise convolution", 20, depthwise),
        ("LSTM cell", 8, lstm_cell),
        ("relative attention", 16, relative_attention),
        ("carried rows", 20, carried),
        ("state-space scan", 12, scan),
        ("activation, replacement", 16, activation),
        ("product", 120, product),
        ("large product", 5, large_product),
        ("huge values", 12, huge_values),
        ("norm", 60, norm),
        ("norm of heads", 10, norm_heads),
        ("mixture of experts", 16, experts),
        ("embed, gather, overwrite", 20, rows),
        ("sum, scatter", 10, summed_rows),
        ("attention", 60, attention),
        ("decode step's attention", 16, decode_attention),
        ("sliding window", 8, sliding_window),
        ("shifted cache", 12, shifted_cache),
        ("padded step", 12, padded_step),
        ("sampling", 20, sampling),
        ("spline", 10, spline),
        ("gaussians", 10, gaussians),
        ("snake", 10, snake),
        ("adaptive instance norm", 24, modulation),
    ]
}

/// The largest difference, as a share of the largest value expected. A NaN is infinitely far from anything.
pub fn distance(found: &[f32], expected: &[f32]) -> f32 {
    let size = expected.iter().fold(f32::MIN_POSITIVE, |top, value| value.abs().max(top));
    let gaps = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs() / size);
    let worst = gaps.fold(0.0, |worst, gap| if gap.is_nan() { f32::INFINITY } else { gap.max(worst) });
    if found.len() == expected.len() && !found.is_empty() { worst } else { f32::INFINITY }
}

pub const PRECISIONS: [Precision; 5] =
    [Precision::Int8, Precision::Int16, Precision::F32, Precision::Bf16, Precision::TrueF32];

pub fn random(rng: &mut Rng, len: usize, size: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() * 2.0 - 1.0) * size).collect()
}

pub fn random_tensor<B: Backend>(b: &mut B, rng: &mut Rng, rows: usize, cols: usize) -> B::Tensor {
    b.tensor(&random(rng, rows * cols, 2.0), cols)
}

pub fn values<B: Backend>(b: &mut B, x: &B::Tensor) -> Vec<f32> {
    let mut values = Vec::new();
    b.read(x, &mut values);
    values
}

pub fn indices<B: Backend>(b: &mut B, rows: &[u32]) -> B::Indices {
    let mut indices = B::Indices::default();
    b.write_indices(rows, &mut indices);
    indices
}

pub fn weights(rng: &mut Rng, inputs: usize, taps: usize, cols: usize, activation: Activation) -> Weights {
    let outputs = cols * if activation.is_gated() { 2 } else { 1 };
    let values = random(rng, outputs * taps * inputs, 2.0 / ((taps * inputs) as f32).sqrt());
    Weights { values, bias: rng.bool().then(|| random(rng, outputs, 1.0)), inputs, taps, activation }
}

pub fn random_norm<B: Backend>(b: &mut B, rng: &mut Rng, cols: usize, is_centred: bool) -> Norm<B::Tensor> {
    Norm {
        weight: random_tensor(b, rng, 1, cols),
        bias: is_centred.then(|| random_tensor(b, rng, 1, cols)),
        epsilon: 1e-3,
    }
}

fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn ungated(rng: &mut Rng) -> Activation {
    one_of(rng, &Vec::from_iter(Activation::ALL.into_iter().filter(|activation| !activation.is_gated())))
}

fn random_matrix<B: Backend>(b: &mut B, rng: &mut Rng, inputs: usize, taps: usize, cols: usize) -> B::Matrix {
    let (activation, precision) = (one_of(rng, &Activation::ALL), one_of(rng, &PRECISIONS));
    b.matrix(&weights(rng, inputs, taps, cols, activation), precision)
}

/// With every way of merging.
fn apply<B: Backend>(
    b: &mut B,
    rng: &mut Rng,
    x: &B::Tensor,
    matrix: &B::Matrix,
    conv: &Conv,
    cols: usize,
) -> Vec<f32> {
    let (skip, mut out) = (random_tensor(b, rng, conv.rows() + 2, cols), random_tensor(b, rng, conv.rows(), cols));
    let merge = Merge { accumulate: rng.bool(), skip: rng.bool().then_some(&skip) };
    b.conv(x, matrix, conv, &mut out, merge);
    // A result that happens to be near zero is judged against the size of its terms.
    [values(b, &out), vec![1.0]].concat()
}

fn conv<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (inputs, taps) = (one_of(rng, &[1, 3, 17, 63, 64, 65, 130]), one_of(rng, &[1, 1, 2, 3, 7]));
    let cols = one_of(rng, &[1, 15, 16, 17, 31, 32, 33, 97]);
    let mut lengths = vec![if rng.u8(..12) == 0 { rng.usize(120..400) } else { rng.usize(1..20) }];
    lengths.extend((0..one_of(rng, &[0, 0, 1, 4])).map(|_| rng.usize(0..12)));
    rng.shuffle(&mut lengths);
    let (matrix, stride) = (random_matrix(b, rng, inputs, taps, cols), rng.usize(1..3));
    let (total, mut end) = (lengths.iter().sum::<usize>(), 0);
    let span = |&rows: &usize| {
        let start = end;
        end += rows * stride + 2;
        let (first, valid) = (start.cast_signed() + rng.isize(-6..3), start + rng.usize(0..2)..end - rng.usize(0..2));
        ConvSpan { first, rows, valid, skip: rng.usize(..=total + 2 - rows) }
    };
    let mut spans: Vec<ConvSpan> = lengths.iter().map(span).collect();
    rng.shuffle(&mut spans);
    let x = random_tensor(b, rng, end, inputs);
    let conv = Conv { spans: &spans, stride, dilation: rng.usize(1..4), leak: one_of(rng, &[1.0, 0.1]) };
    apply(b, rng, &x, &matrix, &conv, cols)
}

fn depthwise<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, cols, count) = (one_of(rng, &[1, 5, 90]), one_of(rng, &[1, 16, 17, 200]), one_of(rng, &[1, 3, 9]));
    let filters = Depthwise { weights: random_tensor(b, rng, count + 1, cols), activation: ungated(rng) };
    let (x, taps) = (random_tensor(b, rng, 7, cols), Vec::from_iter((0..rows * count).map(|_| rng.u32(..=7))));
    let (taps, mut out) = (indices(b, &taps), B::Tensor::default());
    b.depthwise(&x, &filters, &taps, &mut out);
    [values(b, &out), vec![1.0]].concat()
}

fn lstm_cell<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, cols, mut hidden) = (one_of(rng, &[1, 3]), one_of(rng, &[1, 16, 17, 200]), B::Tensor::default());
    let (gates, mut cell) = (b.tensor(&random(rng, rows * 4 * cols, 8.0), 4 * cols), random_tensor(b, rng, rows, cols));
    b.lstm_cell(&gates, &mut cell, &mut hidden);
    [values(b, &cell), values(b, &hidden), vec![1.0]].concat()
}

/// Queries in any order, each with its own keys, which may all lie to one side of it.
fn relative_attention<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, heads, dim) = (one_of(rng, &[1, 6, 37]), rng.usize(1..4), one_of(rng, &[6, 40, 80, 128]));
    let [x, positions, biases] =
        [(rows, 3), (2 * rows - 1, 1), (2, 1)].map(|(rows, parts)| random_tensor(b, rng, rows, parts * heads * dim));
    let query = |_| {
        let first = rng.usize(..rows.div_ceil(2));
        Query { row: rng.usize(..rows), keys: first..rng.usize(first + 1..=rows) }
    };
    let (queries, mut out) = (Vec::from_iter((0..7).map(query)), B::Tensor::default());
    b.attend_relative(&x, &RelativeAttention { heads, positions: &positions, biases: &biases }, &queries, &mut out);
    values(b, &out)
}

/// Sequences that come and go, and take over one another's slots, with more new rows than are kept and with fewer.
fn carried<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (kept, cols) = (one_of(rng, &[1, 6, 18]), one_of(rng, &[1, 33, 70]));
    let (mut slots, mut out, mut results) = (random_tensor(b, rng, 4 * kept, cols), B::Tensor::default(), Vec::new());
    for _ in 0..5 {
        let chosen = rng.usize(1..=4);
        let spans = rng.choose_multiple(0..4, chosen).into_iter().rev();
        let span = |slot| CarrySpan { rows: one_of(rng, &[1, 2, 5, 6, 23]), slot, is_new: rng.u8(..4) == 0 };
        let spans: Vec<CarrySpan> = spans.map(span).collect();
        let x = random_tensor(b, rng, spans.iter().map(|span| span.rows).sum(), cols);
        b.carry(&x, &spans, kept, &mut slots, &mut out);
        results.extend(values(b, &out));
    }
    results
}

/// Prompts and single rows, in slots that others have used.
fn scan<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (groups, head_dim, state_size) = (rng.usize(1..3), one_of(rng, &[4, 20]), one_of(rng, &[4, 36, 128]));
    let heads = groups * rng.usize(1..4);
    let rates = Vec::from_iter(random(rng, heads, 2.0).into_iter().map(f32::exp));
    let constants = b.tensor(&[random(rng, heads, 2.0), rates, random(rng, heads, 2.0)].concat(), heads);
    let scan = Scan { constants, head_dim, groups, state_size };
    let (mut states, mut out) = (random_tensor(b, rng, 3, scan.channels() * state_size), B::Tensor::default());
    let mut results = Vec::new();
    for _ in 0..3 {
        let slots = rng.choose_multiple(0..3, 2).into_iter().rev();
        let span = |slot| CarrySpan { rows: one_of(rng, &[1, 1, 7]), slot, is_new: rng.u8(..4) == 0 };
        let spans = Vec::from_iter(slots.map(span));
        let rows = spans.iter().map(|span| span.rows).sum();
        let [x, gates] =
            [2 * groups * state_size, heads].map(|more| random_tensor(b, rng, rows, scan.channels() + more));
        b.scan([&x, &gates], &scan, &spans, &mut states, &mut out);
        results.extend(values(b, &out));
    }
    [results, values(b, &states)].concat()
}

fn activation<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (cols, [mut out, mut chosen]) = (one_of(rng, &[1, 17, 4100]), <[B::Tensor; 2]>::default());
    let (x, keys, mut rows) = (random_tensor(b, rng, 5, cols), indices(b, &[7, 2, 7, 0]), indices(b, &[0, 1, 2, 3]));
    b.activate(&x, ungated(rng), &mut out);
    b.replace_where(&keys, 7, 4, &mut rows);
    b.gather(&out, &rows, &mut chosen, false);
    [values(b, &chosen), vec![1.0]].concat()
}

/// As a decoder has them: a few rows, whole blocks of inputs, and often a norm before.
fn product<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, inputs) = (one_of(rng, &[1, 2, 7, 8, 9, 32, 33]), one_of(rng, &[64, 128, 320, 1088, 100]));
    let cols = one_of(rng, &[1, 8, 17, 40]);
    let x = random_tensor(b, rng, rows, inputs);
    if rng.bool() {
        let matrix = random_matrix(b, rng, inputs, 1, cols);
        let span = ConvSpan { skip: one_of(rng, &[0, 0, 0, 2]), ..ConvSpan::same(0..rows, 1, 1) };
        return apply(b, rng, &x, &matrix, &Conv::over(&[span]), cols);
    }
    // In int8 the last bit of a norm would decide how an input is rounded.
    let (activation, is_centred) = (one_of(rng, &Activation::ALL), rng.bool());
    let matrix = b.matrix(&weights(rng, inputs, 1, cols, activation), Precision::F32);
    let (norm, [mut normed, mut out]) = (random_norm(b, rng, inputs, is_centred), <[B::Tensor; 2]>::default());
    b.normed_linear(&x, &norm, &mut normed, &matrix, &mut out);
    [values(b, &out), vec![1.0]].concat()
}

/// Has enough tiles to fill the device, however large that is.
fn large_product<B: Instrument>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, cols) = (128 * b.breadth().div_ceil(2).max(2) - 37, 200);
    // The seeds are too few to leave the precision to chance.
    let precision = PRECISIONS[rng.get_seed() as usize % PRECISIONS.len()];
    let (matrix, x) = (b.matrix(&weights(rng, 130, 2, cols, Activation::Relu), precision), random(rng, 64 * 130, 2.0));
    let (x, mut out) = (b.tensor(&x.repeat(rows.div_ceil(64))[..rows * 130], 130), B::Tensor::default());
    b.conv(&x, &matrix, &Conv::over(&[ConvSpan::same(0..rows, 2, 1)]), &mut out, Merge::SET);
    // The input repeats, so the end is the same at any length.
    let all = values(b, &out);
    [&all[..150 * cols], &all[(rows - 150) * cols..]].concat()
}

/// A little more than one block of a kernel with these rows and outputs, over an odd number of blocks of inputs.
pub fn tiled_product<B: Backend>(b: &mut B, rng: &mut Rng, [rows, cols]: [usize; 2], precision: Precision) -> Vec<f32> {
    let (rows, activation) = (rows + 3, one_of(rng, &[Activation::None, Activation::SwiGlu]));
    let cols = if activation.is_gated() { cols / 2 } else { cols } + 5;
    let (matrix, x) = (b.matrix(&weights(rng, 448, 1, cols, activation), precision), random_tensor(b, rng, rows, 448));
    apply(b, rng, &x, &matrix, &Conv::over(&[ConvSpan::same(0..rows, 1, 1)]), cols)
}

/// Far past the largest half, as some models' residual streams are.
fn huge_values<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, is_normed) = (one_of(rng, &[3, 40]), rng.bool());
    let (x, norm) = (b.tensor(&random(rng, rows * 128, 1e7), 128), random_norm(b, rng, 128, false));
    let (matrix, [mut normed, mut out]) =
        (b.matrix(&weights(rng, 128, 1, 20, Activation::None), Precision::F32), <[B::Tensor; 2]>::default());
    match is_normed {
        true => b.normed_linear(&x, &norm, &mut normed, &matrix, &mut out),
        false => b.linear(&x, &matrix, &mut out, Merge::SET),
    }
    values(b, &out)
}

fn norm<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, cols, is_centred) = (one_of(rng, &[1, 5, 150]), one_of(rng, &[2, 15, 16, 17, 200]), rng.bool());
    let (x, mut out) = (random_tensor(b, rng, rows, cols), random_tensor(b, rng, rows, cols));
    let norm = random_norm(b, rng, cols, is_centred);
    b.norm(&x, &norm, ungated(rng), &mut out, rng.bool());
    [values(b, &out), vec![1.0]].concat()
}

fn norm_heads<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, heads, dim) = (one_of(rng, &[1, 7]), rng.usize(1..6), one_of(rng, &[6, 40, 128]));
    let mut x = random_tensor(b, rng, rows, (heads + 1) * dim);
    let norm = Norm { weight: random_tensor(b, rng, heads, dim), bias: None, epsilon: 1e-3 };
    b.norm_heads(&mut x, &norm);
    values(b, &x)
}

/// From experts that no row takes to those that every row does. The scores are coarse, so that some are equal.
pub fn experts<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    // One case has more experts than a block of any kernel has threads.
    let experts = if rng.get_seed() == 0 { 260 } else { one_of(rng, &[2, 5, 12]) };
    let (rows, inputs, cols) = (one_of(rng, &[1, 3, 21, 90]), one_of(rng, &[64, 128]), one_of(rng, &[7, 40]));
    let routing =
        Routing { experts, chosen: rng.usize(1..=experts.min(3)), renormalises: rng.bool(), shared: rng.usize(..3) };
    // The second layer is never int8, where the last bit of the first would decide how an input is rounded.
    let layers =
        [(inputs, 64, Activation::SwiGlu, one_of(rng, &PRECISIONS)), (64, cols, Activation::None, Precision::F32)];
    let [up, down] = layers.map(|(inputs, cols, activation, precision)| {
        let each =
            (0..experts + routing.shared).map(|_| b.matrix(&weights(rng, inputs, 1, cols, activation), precision));
        let matrices = each.collect();
        b.experts(matrices)
    });
    let scores = Vec::from_iter((0..rows * routing.scores()).map(|_| f32::from(rng.i8(-6..6)) / 2.0));
    let (x, scores) = (random_tensor(b, rng, rows, inputs), b.tensor(&scores, routing.scores()));
    let mut out = b.tensor(&random(rng, rows * cols, 0.1), cols);
    b.mix_experts(&x, &scores, &Mixture { up, down, routing }, &mut out);
    values(b, &out)
}

fn rows<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (inputs, precision) = (rng.usize(1..150), one_of(rng, &PRECISIONS));
    let table = b.matrix(&weights(rng, inputs, 1, 70, Activation::None), precision);
    let (tokens, mut x) = (indices(b, &[69, 0, 31, 32, 0, rng.u32(..70)]), B::Tensor::default());
    b.embed(&table, &tokens, &mut x);
    b.overwrite(&random(rng, 2 * inputs, 0.1), 3, &mut x);
    let (chosen, mut out) = (indices(b, &[5, 4, 0, 0, 2]), b.tensor(&random(rng, 5 * inputs, 0.1), inputs));
    b.gather(&x, &chosen, &mut out, rng.bool());
    [values(b, &x), values(b, &out)].concat()
}

fn summed_rows<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (cols, terms, mut out) = (rng.usize(1..300), rng.usize(1..17), B::Tensor::default());
    let (x, rows) = (random_tensor(b, rng, 9, cols), Vec::from_iter((0..5 * terms).map(|_| rng.u32(..9))));
    let (rows, places, other) = (indices(b, &rows), indices(b, &[4, 1]), random_tensor(b, rng, 2, cols));
    b.sum_rows(&x, &rows, terms, &mut out);
    b.scatter(&other, &places, &mut out);
    values(b, &out)
}

/// Two sequences that give back the pages behind their windows, in a cache that grows under them.
fn sliding_window<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (window, mut results) = (one_of(rng, &[1, 5, 32, 40]), Vec::new());
    let (mut kv, mut pages) = (b.kv(KvShape { layers: 1, heads: 1, head_dim: 16 }, 4), Pages::new(4));
    let (mut tables, mut batch, mut out) = (<[PageTable; 2]>::default(), B::Batch::default(), B::Tensor::default());
    for step in 1..5 {
        let mut layout = Layout::default();
        layout.window = Some(window);
        for table in &mut tables {
            let rows = one_of(rng, &[1, 7, 40]);
            pages.keep_last(table, window - 1);
            pages.extend(table, rows, |_, _| {}).expect("there are pages enough");
            layout.push(rows, table);
        }
        b.write_batch(&layout, &mut batch);
        let mut x = random_tensor(b, rng, layout.rows(), 4 * 16);
        b.store_kv(&mut x, None, &batch, &mut kv, 0);
        b.grow_kv(&mut kv, 4 + 4 * step);
        pages.grow(4 + 4 * step);
        b.attend(&x, &Attention { layer: 0, heads: 2, causal: true, relative: None }, &batch, &kv, &mut out);
        results.extend(values(b, &out));
    }
    results
}

/// Sequences that lose some tokens from their middles, and are then attended to.
fn shifted_cache<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let shape = KvShape { layers: 2, heads: rng.usize(1..3), head_dim: one_of(rng, &[6, 40, 128]) };
    let (width, mut kv, mut batch) = (shape.heads * shape.head_dim, b.kv(shape, 9), B::Batch::default());
    let (mut shifts, mut stored, mut kept) = (Vec::new(), Layout::default(), Layout::default());
    for sequence in 0..rng.usize(1..4) {
        let (len, first) = (rng.usize(70..96), one_of(rng, &[3, 32, 45, 69]));
        let distance = one_of(rng, &[1, first / 2, first]);
        stored.push(len, &PageTable::contiguous(3 * sequence, len));
        kept.push(2, &PageTable::contiguous(3 * sequence, (len - distance).max(2)));
        shifts.push(Shift { table: PageTable::contiguous(3 * sequence, len), first, distance });
    }
    b.write_batch(&stored, &mut batch);
    for layer in 0..2 {
        let mut x = random_tensor(b, rng, stored.rows(), 2 * width);
        b.store_kv(&mut x, None, &batch, &mut kv, layer);
    }
    let (rotary, queries) =
        (random_tensor(b, rng, shifts.len(), shape.head_dim), random_tensor(b, rng, kept.rows(), width));
    b.shift_kv(&shifts, &rotary, &mut kv);
    b.write_batch(&kept, &mut batch);
    let attention = Attention { layer: rng.usize(..2), heads: shape.heads, causal: true, relative: None };
    let mut out = B::Tensor::default();
    b.attend(&queries, &attention, &batch, &kv, &mut out);
    values(b, &out)
}

/// Three ragged steps over interleaved pages, each on forks of the last one's sequences. The third only decodes.
fn attention<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let shape = KvShape { layers: 2, heads: rng.usize(1..3), head_dim: one_of(rng, &[6, 40, 64, 64, 96, 128]) };
    let (heads, dim) = (shape.heads * one_of(rng, &[1, 1, 2, 3, 5]), shape.head_dim);
    let (mut kv, mut pages) = (b.kv(shape, 40), Pages::new(40));
    let is_rotary = rng.bool();
    let relative = (rng.u8(..4) == 0).then(|| (random_tensor(b, rng, 9, dim), random_tensor(b, rng, 9, dim)));
    let relative = relative.as_ref().map(|(keys, values)| (keys, values));
    let attention = Attention { layer: rng.usize(..2), heads, causal: rng.bool(), relative };
    let mut tables: Vec<PageTable> = (0..rng.usize(1..4)).map(|_| PageTable::default()).collect();
    let mut results = Vec::new();
    for lengths in [&[1, 9, 31, 32, 33, 70, 70, 135][..], &[1, 2, 9, 33], &[1, 1, 3]] {
        let mut layout = Layout::default();
        for table in &mut tables {
            let (source, rows) = (std::mem::take(table), one_of(rng, lengths));
            pages.fork(&source, rng.usize(source.len() / 2..=source.len()), table);
            pages.extend(table, rows, |from, to| b.copy_page(&mut kv, from, to)).expect("there are pages enough");
            layout.push(rows, table);
        }
        let (mut batch, mut out) = (B::Batch::default(), B::Tensor::default());
        b.write_batch(&layout, &mut batch);
        let mut x = random_tensor(b, rng, layout.rows(), (heads + 2 * shape.heads) * dim);
        let rotary = is_rotary.then(|| b.tensor(&random(rng, layout.rows() * dim, 1.0), dim));
        b.store_kv(&mut x, rotary.as_ref(), &batch, &mut kv, attention.layer);
        b.attend(&x, &attention, &batch, &kv, &mut out);
        results.extend(values(b, &out));
    }
    results
}

/// Prompts of up to many pages, and then three tokens for each, which cross a page's end and read one another.
fn decode_attention<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let shape = KvShape { layers: 1, heads: rng.usize(1..3), head_dim: one_of(rng, &[6, 64, 72, 128]) };
    let (heads, dim) = (shape.heads * one_of(rng, &[1, 3, 8, 18]), shape.head_dim);
    let (mut kv, mut pages, mut results) = (b.kv(shape, 40), Pages::new(40), Vec::new());
    let (mut batch, mut out, mut layout) = (B::Batch::default(), B::Tensor::default(), Layout::default());
    let mut tables = Vec::from_iter((0..rng.usize(1..4)).map(|_| PageTable::default()));
    for table in &mut tables {
        pages.extend(table, one_of(rng, &[1, 31, 127, 330]), |_, _| {}).expect("there are pages enough");
        layout.push(table.len(), table);
    }
    b.write_batch(&layout, &mut batch);
    let mut prompts = random_tensor(b, rng, layout.rows(), 2 * shape.heads * dim);
    b.store_kv(&mut prompts, None, &batch, &mut kv, 0);
    let weight = random_tensor(b, rng, heads + shape.heads, dim);
    // On a CPU the last bit of a norm would decide how a key is rounded, so its inputs leave it nothing to round.
    let (norm, window) =
        (rng.bool().then_some(Norm { weight, bias: None, epsilon: 7.0 }), one_of(rng, &[None, None, Some(200)]));
    for _ in 0..3 {
        layout.clear();
        layout.window = window;
        for table in &mut tables {
            pages.extend(table, 1, |_, _| {}).expect("there are pages enough");
            layout.push(1, table);
        }
        b.write_batch(&layout, &mut batch);
        let cols = (heads + 2 * shape.heads) * dim;
        let mut x = b.tensor(&Vec::from_iter((0..tables.len() * cols).map(|_| one_of(rng, &[-3.0, 3.0]))), cols);
        let rotary = rng.bool().then(|| b.tensor(&random(rng, tables.len() * dim, 1.0), dim));
        let preparation = HeadPreparation { norm: norm.as_ref(), rotary: rotary.as_ref() };
        let attention = Attention { layer: 0, heads, causal: true, relative: None };
        b.self_attend(&mut x, &preparation, &attention, (&batch, &mut kv), &mut out);
        results.extend(values(b, &out));
    }
    results
}

/// One token for each of several sequences, again and again, while the batch shrinks.
fn padded_step<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let count = one_of(rng, &[3, 8, 11, 35, 66]);
    let (mut kv, mut pages) = (b.kv(KvShape { layers: 1, heads: 1, head_dim: 32 }, count), Pages::new(count));
    // On a coarse grid every sum is exact. Otherwise its last bit could decide how a key is rounded for the cache.
    let [table, qkv, last] = [(50, 4.0), (128, 1.0), (20, 1.0)].map(|(cols, size)| {
        let mut layer = weights(rng, 64, 1, cols, Activation::None);
        let all = layer.values.iter_mut().chain(layer.bias.iter_mut().flatten());
        all.for_each(|value| *value = (*value * 32.0).round() / 32.0 * size);
        b.matrix(&layer, Precision::F32)
    });
    let (is_centred, mut results) = (rng.bool(), Vec::new());
    let (norm, mut tables) =
        (random_norm(b, rng, 64, is_centred), Vec::from_iter((0..count).map(|_| PageTable::default())));
    let (mut tokens, mut batch) = (B::Indices::default(), B::Batch::default());
    let [mut x, mut normed, mut wide, mut out] = <[B::Tensor; 4]>::default();
    for rows in [count, count, count - 1, count - 2] {
        let mut layout = Layout::default();
        for table in &mut tables[..rows] {
            pages.extend(table, 1, |_, _| {}).expect("each sequence has a page");
            layout.push(1, table);
        }
        b.write_batch(&layout, &mut batch);
        b.write_indices(&Vec::from_iter((0..rows).map(|_| rng.u32(..50))), &mut tokens);
        b.padded(true, |b| {
            b.embed(&table, &tokens, &mut x);
            b.linear(&x, &qkv, &mut wide, Merge::SET);
            let attention = Attention { layer: 0, heads: 2, causal: true, relative: None };
            b.self_attend(&mut wide, &HeadPreparation::NONE, &attention, (&batch, &mut kv), &mut x);
            b.normed_linear(&x, &norm, &mut normed, &last, &mut out);
        });
        results.extend(values(b, &out));
    }
    results
}

/// Five rows at once, and then two rounds of them whose tokens stay on the device.
fn sampling<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (cols, size) = (one_of(rng, &[2, 33, 300, 9000]), one_of(rng, &[3.0, 80.0]));
    // Coarse logits have many equals.
    let grid = one_of(rng, &[2.0, 1e5]);
    let logits = Vec::from_iter(random(rng, 5 * cols, size).into_iter().map(|logit| (logit * grid).round() / grid));
    let (logits, table) = (b.tensor(&logits, cols), random_tensor(b, rng, cols + 3, 1));
    let masks = [1, 2].map(|left| TokenMask::new(cols, |token| token % 3 != left));
    let earlier = Vec::from_iter((0..cols).map(|_| rng.u32(..cols as u32)));
    let offsets = Vec::from_iter((0..cols as u32).step_by(3).map(|token| (token, rng.i32(-8..8) as f32 + 0.5)));
    let scored = [0, cols as u32 - 1, 1];
    let kinds = [(0.0, None), (0.0, Some(0)), (1.0, Some(0)), (0.6, Some(1)), (1.5, None)];
    let rules = kinds.repeat(3).into_iter().map(|(temperature, mask)| SamplingParams {
        temperature,
        draw: rng.f32(),
        mask: mask.map(|mask: usize| &masks[mask]),
        repetition_penalty: one_of(rng, &[1.0, 1.5]),
        divides_negatives: rng.get_seed().is_multiple_of(3),
        earlier: &earlier[..rng.usize(..cols)],
        offsets: &offsets[..one_of(rng, &[0, 1, offsets.len()])],
        min_p: one_of(rng, &[0.0, SamplingParams::MIN_P]),
        top_k: one_of(rng, &[0, 0, 1, 3, 50]),
        top_p: one_of(rng, &[1.0, 1.0, 0.83, 0.0]),
        scored: &scored[..rng.usize(..=3)],
    });
    let rules: Vec<SamplingParams> = rules.collect();
    let ([mut first, mut rest], mut sampler) = (<[Samples; 2]>::default(), B::Sampler::default());
    b.sample(&logits, rules.iter().copied(), &mut first);
    let (mut rows, mut looked_up) = (B::Indices::default(), B::Tensor::default());
    b.write_sampler(rules[5..].iter().copied(), 2, &mut sampler);
    b.padded(true, |b| {
        for round in 0..2 {
            b.draw(&logits, &mut sampler, round, 3, &mut rows);
            b.gather(&table, &rows, &mut looked_up, round > 0);
        }
    });
    b.read_samples(&sampler, &mut rest);
    let mut results = values(b, &looked_up);
    for samples in [first, rest] {
        for (row, sampled) in samples.iter().enumerate() {
            // In small digits, so that a token which is off by one is far off.
            results.extend([(sampled.token % 71) as f32, (sampled.token / 71) as f32, sampled.log_prob]);
            results.extend(samples.scores(row));
        }
    }
    results
}

fn spline<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, bins) = (one_of(rng, &[1, 130]), rng.usize(2..11));
    let (knots, mut x) = (random_tensor(b, rng, rows, 3 * bins - 1), b.tensor(&random(rng, 2 * rows, 6.0), 2));
    b.invert_spline(&knots, 5.0, &mut x, rng.usize(..2));
    values(b, &x)
}

fn gaussians<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let cols = rng.usize(1..200);
    let (stats, rows) = (random_tensor(b, rng, 4, 2 * cols), indices(b, &[0, 0, 3, 1, 3]));
    let mut noise = random_tensor(b, rng, 5, cols);
    b.sample_gaussians(&stats, &rows, &mut noise);
    values(b, &noise)
}

fn snake<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let (rows, cols, mut out) = (one_of(rng, &[1, 50]), one_of(rng, &[1, 15, 16, 97]), B::Tensor::default());
    let (x, waves) = (b.tensor(&random(rng, rows * cols, 9.0), cols), random_tensor(b, rng, 2, cols));
    b.snake(&x, &waves, &mut out);
    values(b, &out)
}

/// Sequences of one block and of several, whose columns may lie far from zero.
fn modulation<B: Backend>(b: &mut B, rng: &mut Rng) -> Vec<f32> {
    let lengths = Vec::from_iter((0..rng.usize(1..4)).map(|_| one_of(rng, &[1, 7, 40, 256, 530])));
    let (cols, epsilon) = (one_of(rng, &[1, 16, 37, 130]), one_of(rng, &[None, Some(0.05), Some(0.05)]));
    let (mean, mut out) = (one_of(rng, &[0.0, 3.0]), B::Tensor::default());
    let x = random(rng, lengths.iter().sum::<usize>() * cols, 2.0);
    let x = b.tensor(&Vec::from_iter(x.iter().map(|value| value + mean)), cols);
    let (affine, waves) = (random_tensor(b, rng, lengths.len(), 2 * cols), random_tensor(b, rng, 2, cols));
    let (leak, waves) = (one_of(rng, &[1.0, 0.2]), rng.bool().then_some(&waves));
    b.modulate(&x, &Modulation { lengths: &lengths, affine: &affine, epsilon, leak, waves }, &mut out);
    [values(b, &out), vec![1.0]].concat()
}
