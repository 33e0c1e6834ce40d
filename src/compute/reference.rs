//! Each operation as plainly as it can be written, rounding only where the formats do.

use std::f64::consts::FRAC_2_PI;

use half::{bf16, f16};

use super::host::HostTensor;
use super::rounding::{EXP2_FLOOR, EXP2_SERIES, attention_block, int16_step, query_scale};
use super::sampling::HostSampler;
use super::*;

pub struct Reference {
    rounds_inputs: bool,
}

impl Reference {
    /// The twin of a backend.
    pub fn of<B: Instrument>() -> Self {
        Self { rounds_inputs: B::ROUNDS_INPUTS }
    }
}

impl Instrument for Reference {
    const TOLERANCE: f32 = 0.0;
    const ROUNDS_INPUTS: bool = true;
}

pub struct Kv {
    shape: KvShape,
    /// By page, layer and token: the keys of every head, then the values. They are rounded as they are read.
    pages: Vec<Vec<Vec<Vec<f32>>>>,
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn log_sum_exp(values: &[f32]) -> f32 {
    let top = values.iter().copied().fold(f32::MIN, f32::max);
    top + values.iter().map(|value| f64::from(value - top).exp()).sum::<f64>().ln() as f32
}

/// Rounds each block to the int8 grid whose step `round_step` makes of its exact step.
fn quantise(values: &mut [f32], round_step: fn(f32) -> f32) {
    for block in values.chunks_mut(QUANT_BLOCK) {
        let step = round_step(block.iter().fold(0.0, |top, value| value.abs().max(top)) / 127.0);
        let inverse = if step > f32::MIN_POSITIVE { 1.0 / step } else { 0.0 };
        block.iter_mut().for_each(|value| *value = (*value * inverse).round_ties_even().clamp(-127.0, 127.0) * step);
    }
}

fn round_to_bf16(values: &mut [f32]) {
    values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
}

fn step_of(values: &[f32]) -> f32 {
    int16_step(dot(values, values).sqrt() as f32)
}

fn round_to_int16(values: &[f32], step: f32) -> Vec<f32> {
    values.iter().map(|value| (value / step).round_ties_even().min(i16::MAX.into()) * step).collect()
}

/// What one query attends to at one position.
struct Token<'a> {
    /// Which of [`attention_block`]'s runs it is in.
    block: usize,
    key: &'a [f32],
    value: &'a [f32],
    /// The embeddings that are added to each.
    relative: Option<(&'a [f32], &'a [f32])>,
}

fn add_scaled(out: &mut [f64], factor: f64, values: &[f32]) {
    out.iter_mut().zip(values).for_each(|(out, &value)| *out += factor * f64::from(value));
}

fn attend_in_f16(query: &[f32], tokens: &[Token]) -> Vec<f64> {
    let halves = |values: &[f32]| Vec::from_iter(values.iter().map(|&value| f16::from_f32(value).to_f32()));
    let score = |token: &Token| dot(query, &halves(token.key)) + token.relative.map_or(0.0, |(key, _)| dot(query, key));
    let scores = Vec::from_iter(tokens.iter().map(|token| (score(token) / (query.len() as f64).sqrt()) as f32));
    let (total, mut out) = (log_sum_exp(&scores), vec![0.0; query.len()]);
    for (token, score) in tokens.iter().zip(scores) {
        let weight = f64::from(score - total).exp();
        add_scaled(&mut out, weight, &halves(token.value));
        add_scaled(&mut out, weight, token.relative.map_or(&[], |(_, value)| value));
    }
    out
}

/// The last bit of a weight can decide how it is rounded, so each is worked out just as the format says.
fn attend_in_int16(query: &[f32], tokens: &[Token]) -> Vec<f64> {
    let exp2 = |x: f32| {
        let whole = x.round_ties_even();
        let series = EXP2_SERIES.iter().fold(0.0, |sum: f32, &coefficient| sum.mul_add(x - whole, coefficient));
        if x > EXP2_FLOOR { series * whole.exp2() } else { 0.0 }
    };
    let rounded = |values: &[f32]| round_to_int16(values, step_of(values));
    let query = Vec::from_iter(query.iter().map(|value| value * query_scale(query.len())));
    let rounded_query = rounded(&query);
    let score = |token: &Token| {
        dot(&rounded_query, &rounded(token.key)) as f32 + token.relative.map_or(0.0, |(key, _)| dot(&query, key) as f32)
    };
    let (mut top, mut total, mut out) = (f32::MIN, 0.0, vec![0.0; query.len()]);
    for block in tokens.chunk_by(|a, b| a.block == b.block) {
        let scores = Vec::from_iter(block.iter().map(score));
        let new_top = scores.iter().copied().fold(top, f32::max).ceil();
        let shrink = f64::from(top - new_top).exp2();
        out.iter_mut().for_each(|out| *out *= shrink);
        (top, total) = (new_top, total * shrink);

        let weights = Vec::from_iter(scores.iter().map(|score| exp2(score - top)));
        let stepped = Vec::from_iter(block.iter().zip(&weights).map(|(token, weight)| weight * step_of(token.value)));
        let stepped = round_to_int16(&stepped, int16_step(stepped.iter().copied().map(f64::from).sum::<f64>() as f32));
        for ((token, weight), stepped) in block.iter().zip(weights).zip(stepped) {
            total += f64::from(weight);
            add_scaled(&mut out, f64::from(stepped / step_of(token.value)), &rounded(token.value));
            add_scaled(&mut out, weight.into(), token.relative.map_or(&[], |(_, value)| value));
        }
    }
    out.iter().map(|sum| sum / total).collect()
}

/// By Simpson's rule.
fn normal_cdf(x: f64) -> f64 {
    let step = x.clamp(-8.0, 8.0) / 64.0;
    let density = |i: f64| (-(i * step).powi(2) / 2.0).exp() / std::f64::consts::TAU.sqrt();
    let area = |i: f64| (density(i) + 4.0 * density(i + 0.5) + density(i + 1.0)) * step / 6.0;
    0.5 + (0..64).map(|i| area(f64::from(i))).sum::<f64>()
}

fn activate(activation: Activation, a: f64, b: f64) -> f32 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    (match activation {
        Activation::None => a,
        Activation::Relu => a.max(0.0),
        Activation::Gelu => a * normal_cdf(a),
        Activation::GeluTanh => a / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (a + 0.044715 * a.powi(3))).tanh()),
        Activation::Tanh => a.tanh(),
        Activation::Silu => a * sigmoid(a),
        Activation::Glu => a * sigmoid(b),
        Activation::SwiGlu => a * sigmoid(a) * b,
        Activation::TanhSigmoid => a.tanh() * sigmoid(b),
        Activation::GeGlu => f64::from(activate(Activation::GeluTanh, a, 0.0)) * b,
        Activation::Relu2 => a.max(0.0).powi(2),
        Activation::Elu => a.max(0.0) + a.min(0.0).exp_m1(),
    }) as f32
}

fn rotate(heads: &mut [f32], angles: &[f32]) {
    let (dim, (cos, sin)) = (angles.len(), angles.split_at(angles.len() / 2));
    for head in heads.chunks_mut(dim) {
        for i in 0..dim / 2 {
            let (a, b) = (head[i], head[i + dim / 2]);
            (head[i], head[i + dim / 2]) = (a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]);
        }
    }
}

impl Backend for Reference {
    type Tensor = HostTensor;
    type Indices = Vec<u32>;
    type Matrix = (Weights, Precision);
    type Experts = Vec<Self::Matrix>;
    type Kv = Kv;
    type Batch = Layout;
    type Sampler = HostSampler;

    fn write(&mut self, values: &[f32], cols: usize, out: &mut HostTensor) {
        out.assign(values, cols);
    }

    fn overwrite(&mut self, values: &[f32], first_row: usize, x: &mut HostTensor) {
        x.overwrite(values, first_row);
    }

    fn read(&mut self, x: &HostTensor, out: &mut Vec<f32>) {
        *out = x.to_vec();
    }

    fn write_indices(&mut self, indices: &[u32], out: &mut Vec<u32>) {
        *out = indices.to_vec();
    }

    fn write_batch(&mut self, layout: &Layout, out: &mut Layout) {
        out.copy_from(layout);
    }

    fn matrix(&mut self, weights: &Weights, precision: Precision) -> Self::Matrix {
        let mut weights = weights.clone();
        let stays_f32 = match precision {
            Precision::Int16 => !self.rounds_inputs || weights.outputs() == 1,
            Precision::Bf16 => self.rounds_inputs,
            _ => false,
        };
        let precision = if stays_f32 { Precision::F32 } else { precision };
        if precision == Precision::Int8 {
            for tap in weights.values.chunks_mut(weights.inputs) {
                quantise(tap, |step| f16::from_f32(step).to_f32());
            }
        }
        if precision == Precision::Int16 {
            for filter in weights.values.chunks_mut(weights.taps * weights.inputs) {
                let step = filter.chunks(weights.inputs).map(step_of).fold(0.0, f32::max);
                filter.copy_from_slice(&round_to_int16(filter, step));
            }
        }
        if precision == Precision::Bf16 {
            round_to_bf16(&mut weights.values);
        }
        (weights, precision)
    }

    fn experts(&mut self, matrices: Vec<Self::Matrix>) -> Self::Experts {
        matrices
    }

    fn kv(&mut self, shape: KvShape, pages: usize) -> Kv {
        Kv { shape, pages: vec![vec![vec![Vec::new(); PAGE_TOKENS]; shape.layers]; pages] }
    }

    fn grow_kv(&mut self, kv: &mut Kv, pages: usize) {
        kv.pages.extend(self.kv(kv.shape, pages.saturating_sub(kv.pages.len())).pages);
    }

    fn copy_page(&mut self, kv: &mut Kv, from: u32, to: u32) {
        kv.pages[to as usize] = kv.pages[from as usize].clone();
    }

    fn embed(&mut self, (table, _): &Self::Matrix, rows: &Vec<u32>, out: &mut HostTensor) {
        out.resize(rows.len(), table.inputs);
        for (to, &from) in rows.iter().enumerate() {
            out.row_mut(to).copy_from_slice(&table.values[from as usize * table.inputs..][..table.inputs]);
        }
    }

    fn gather(&mut self, x: &HostTensor, rows: &Vec<u32>, out: &mut HostTensor, accumulate: bool) {
        scalar::gather(x, rows, out, accumulate);
    }

    fn scatter(&mut self, x: &HostTensor, rows: &Vec<u32>, out: &mut HostTensor) {
        scalar::scatter(x, rows, out);
    }

    fn sum_rows(&mut self, x: &HostTensor, rows: &Vec<u32>, terms: usize, out: &mut HostTensor) {
        scalar::sum_rows(x, rows, terms, out);
    }

    fn carry(
        &mut self,
        x: &HostTensor,
        spans: &[CarrySpan],
        kept: usize,
        slots: &mut HostTensor,
        out: &mut HostTensor,
    ) {
        scalar::carry(x, spans, kept, slots, out);
    }

    fn conv(
        &mut self,
        x: &HostTensor,
        (weights, precision): &Self::Matrix,
        conv: &Conv,
        out: &mut HostTensor,
        merge: Merge<HostTensor>,
    ) {
        let cols = weights.outputs() / if weights.activation.is_gated() { 2 } else { 1 };
        out.prepare(conv.rows(), cols, merge.accumulate);
        for (to, (span, row)) in
            conv.spans.iter().flat_map(|span| (0..span.rows).map(move |row| (span, row))).enumerate()
        {
            let mut window = vec![0.0; weights.taps * weights.inputs];
            for (tap, inputs) in window.chunks_mut(weights.inputs).enumerate() {
                if let Some(source) = span.source(row * conv.stride + tap * conv.dilation) {
                    inputs.copy_from_slice(x.row(source));
                }
                inputs.iter_mut().filter(|value| **value < 0.0).for_each(|value| *value *= conv.leak);
                match precision {
                    Precision::Int8 if self.rounds_inputs => quantise(inputs, |step| step),
                    Precision::Int16 => {
                        inputs.copy_from_slice(&round_to_int16(inputs, step_of(inputs)));
                    }
                    Precision::Bf16 => round_to_bf16(inputs),
                    _ => {}
                }
            }
            let bias = |output: usize| weights.bias.as_ref().map_or(0.0, |bias| f64::from(bias[output]));
            let filters = weights.values.chunks(window.len()).enumerate();
            let sums: Vec<f64> = filters.map(|(output, filter)| dot(filter, &window) + bias(output)).collect();
            for (col, out) in out.row_mut(to).iter_mut().enumerate() {
                *out = activate(weights.activation, sums[col], sums.get(cols + col).copied().unwrap_or(0.0))
                    + merge.skip.map_or(0.0, |skip| skip.row(span.skip + row)[col])
                    + if merge.accumulate { *out } else { 0.0 };
            }
        }
    }

    fn depthwise(&mut self, x: &HostTensor, filters: &Depthwise<HostTensor>, taps: &Vec<u32>, out: &mut HostTensor) {
        let count = filters.weights.rows() - 1;
        out.resize(taps.len() / count, x.cols());
        for (at, out) in out.iter_mut().enumerate() {
            let (sources, col) = (&taps[at / x.cols() * count..][..count], at % x.cols());
            let weight = |tap: usize| f64::from(filters.weights.row(tap)[col]);
            let input = |tap: usize| sources[tap].checked_sub(1).map_or(0.0, |row| x.row(row as usize)[col]);
            let sum: f64 = (0..count).map(|tap| weight(tap) * f64::from(input(tap))).sum();
            *out = activate(filters.activation, sum + weight(count), 0.0);
        }
    }

    fn scan(
        &mut self,
        [x, gates]: [&HostTensor; 2],
        scan: &Scan<HostTensor>,
        spans: &[CarrySpan],
        states: &mut HostTensor,
        out: &mut HostTensor,
    ) {
        let (channels, size, mut row) = (scan.channels(), scan.state_size, 0);
        out.resize(x.rows(), channels);
        for span in spans {
            let states = states.row_mut(span.slot);
            states.iter_mut().filter(|_| span.is_new).for_each(|value| *value = 0.0);
            for row in (row..).take(span.rows) {
                for (channel, state) in states.chunks_mut(size).enumerate() {
                    let head = channel / scan.head_dim;
                    let group = head * scan.groups / scan.constants.cols();
                    let [bias, rate, skip] = [0, 1, 2].map(|which| f64::from(scan.constants.row(which)[head]));
                    let [b, c] = [group, scan.groups + group].map(|at| &x.row(row)[channels + at * size..][..size]);
                    let step = (f64::from(gates.row(row)[channels + head]) + bias).exp().ln_1p();
                    let input = f64::from(x.row(row)[channel]);
                    for (value, &b) in state.iter_mut().zip(b) {
                        *value = ((-step * rate).exp() * f64::from(*value) + step * input * f64::from(b)) as f32;
                    }
                    out.row_mut(row)[channel] =
                        activate(Activation::SwiGlu, gates.row(row)[channel].into(), dot(state, c) + skip * input);
                }
            }
            row += span.rows;
        }
    }

    fn activate(&mut self, x: &HostTensor, activation: Activation, out: &mut HostTensor) {
        out.assign(&Vec::from_iter(x.iter().map(|&value| activate(activation, value.into(), 0.0))), x.cols());
    }

    fn lstm_cell(&mut self, gates: &HostTensor, cell: &mut HostTensor, hidden: &mut HostTensor) {
        let (cols, sigmoid) = (cell.cols(), |x: f32| 1.0 / (1.0 + (-x).exp()));
        hidden.resize(cell.rows(), cols);
        for (at, (cell, hidden)) in cell.iter_mut().zip(hidden.iter_mut()).enumerate() {
            let [input, forget, new, output] = [0, 1, 2, 3].map(|gate| gates.row(at / cols)[gate * cols + at % cols]);
            *cell = sigmoid(forget) * *cell + sigmoid(input) * new.tanh();
            *hidden = sigmoid(output) * cell.tanh();
        }
    }

    fn norm(
        &mut self,
        x: &HostTensor,
        norm: &Norm<HostTensor>,
        activation: Activation,
        out: &mut HostTensor,
        accumulate: bool,
    ) {
        out.prepare(x.rows(), x.cols(), accumulate);
        for row in 0..x.rows() {
            let values = x.row(row).iter().map(|&value| f64::from(value));
            let mean = if norm.bias.is_some() { values.clone().sum::<f64>() / x.cols() as f64 } else { 0.0 };
            let variance = values.clone().map(|value| (value - mean).powi(2)).sum::<f64>() / x.cols() as f64;
            for (col, (out, value)) in out.row_mut(row).iter_mut().zip(values).enumerate() {
                let scaled = (value - mean) / (variance + f64::from(norm.epsilon)).sqrt() * f64::from(norm.weight[col]);
                let bias = norm.bias.as_ref().map_or(0.0, |bias| f64::from(bias[col]));
                *out = activate(activation, scaled + bias, 0.0) + if accumulate { *out } else { 0.0 };
            }
        }
    }

    fn norm_heads(&mut self, x: &mut HostTensor, norm: &Norm<HostTensor>) {
        let dim = norm.weight.cols();
        for row in 0..x.rows() {
            for (head, weights) in x.row_mut(row).chunks_mut(dim).zip(norm.weight.chunks(dim)) {
                let size = (dot(head, head) / dim as f64 + f64::from(norm.epsilon)).sqrt() as f32;
                head.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight / size);
            }
        }
    }

    fn mix_experts(
        &mut self,
        x: &HostTensor,
        scores: &HostTensor,
        mixture: &Mixture<Self::Experts>,
        out: &mut HostTensor,
    ) {
        let Routing { experts, chosen, renormalises, shared } = mixture.routing;
        for row in 0..x.rows() {
            let (scores, mut ranking) = (scores.row(row), Vec::from_iter(0..experts));
            ranking.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let ranked: Vec<f32> = ranking.iter().map(|&expert| scores[expert]).collect();
            let total = log_sum_exp(&ranked[..if renormalises { chosen } else { experts }]);
            let routed = ranking[..chosen].iter().map(|&expert| (expert, (scores[expert] - total).exp()));
            let always = (experts..experts + shared).map(|expert| (expert, 1.0 / (1.0 + (-scores[experts]).exp())));
            for (expert, share) in routed.chain(always) {
                let input = self.tensor(x.row(row), x.cols());
                let (mut hidden, mut result) = (HostTensor::default(), HostTensor::default());
                self.linear(&input, &mixture.up[expert], &mut hidden, Merge::SET);
                self.linear(&hidden, &mixture.down[expert], &mut result, Merge::SET);
                out.row_mut(row).iter_mut().zip(&*result).for_each(|(out, value)| *out += share * value);
            }
        }
    }

    fn store_kv(&mut self, x: &mut HostTensor, rotary: Option<&HostTensor>, batch: &Layout, kv: &mut Kv, layer: usize) {
        let (width, cols) = (kv.shape.heads * kv.shape.head_dim, x.cols());
        for span in batch.spans() {
            for row in span.rows.clone() {
                let (position, values) = (span.position(row), x.row_mut(row));
                if let Some(rotary) = rotary {
                    rotate(&mut values[..cols - width], rotary.row(row));
                }
                let page = &mut kv.pages[batch.pages(span)[position / PAGE_TOKENS] as usize];
                page[layer][position % PAGE_TOKENS] = values[cols - 2 * width..].to_vec();
            }
        }
    }

    fn shift_kv(&mut self, shifts: &[Shift], rotary: &HostTensor, kv: &mut Kv) {
        for (row, shift) in shifts.iter().enumerate() {
            for [from, to] in shift.moves() {
                for layer in 0..kv.shape.layers {
                    // What is rotated is what the cache has kept of it.
                    let kept = |head: &[f32]| match self.rounds_inputs {
                        true => round_to_int16(head, step_of(head)),
                        false => Vec::from_iter(head.iter().map(|&value| f16::from_f32(value).to_f32())),
                    };
                    let stored = &kv.pages[from.0 as usize][layer][from.1];
                    let mut token = Vec::from_iter(stored.chunks(kv.shape.head_dim).flat_map(kept));
                    rotate(&mut token[..kv.shape.heads * kv.shape.head_dim], rotary.row(row));
                    kv.pages[to.0 as usize][layer][to.1] = token;
                }
            }
        }
    }

    fn attend(
        &mut self,
        x: &HostTensor,
        attention: &Attention<HostTensor>,
        batch: &Layout,
        kv: &Kv,
        out: &mut HostTensor,
    ) {
        let KvShape { heads, head_dim: dim, .. } = kv.shape;
        out.resize(x.rows(), attention.heads * dim);
        for span in batch.spans() {
            for (row, head) in span.rows.clone().flat_map(|row| (0..attention.heads).map(move |head| (row, head))) {
                let (position, kv_head) = (span.position(row), head * heads / attention.heads);
                let token = |at: usize| {
                    let page = &kv.pages[batch.pages(span)[at / PAGE_TOKENS] as usize];
                    let (keys, values) = page[attention.layer][at % PAGE_TOKENS].split_at(heads * dim);
                    let tables = attention.relative.filter(|(keys, _)| at.abs_diff(position) <= keys.rows() / 2);
                    let relative = tables.map(|(keys, values)| {
                        let distance = at + keys.rows() / 2 - position;
                        (keys.row(distance), values.row(distance))
                    });
                    let [key, value] = [keys, values].map(|all| &all[kv_head * dim..][..dim]);
                    Token { block: at / attention_block(batch), key, value, relative }
                };
                let seen = batch.first_seen(span, row)..if attention.causal { position + 1 } else { span.len };
                let tokens = Vec::from_iter(seen.map(token));
                let attend = if self.rounds_inputs { attend_in_int16 } else { attend_in_f16 };
                let result = attend(&x.row(row)[head * dim..][..dim], &tokens);
                out.row_mut(row)[head * dim..].iter_mut().zip(result).for_each(|(out, value)| *out = value as f32);
            }
        }
    }

    fn attend_relative(
        &mut self,
        x: &HostTensor,
        attention: &RelativeAttention<HostTensor>,
        queries: &[Query],
        out: &mut HostTensor,
    ) {
        let RelativeAttention { heads, positions, biases } = *attention;
        let (width, dim) = (x.cols() / 3, x.cols() / 3 / heads);
        out.resize(queries.len(), width);
        for (at, out) in out.chunks_mut(dim).enumerate() {
            let (Query { row, keys }, head) = (&queries[at / heads], at % heads * dim);
            let score = |key: usize| {
                let position = &positions.row(positions.rows() / 2 + row - key)[head..][..dim];
                let with =
                    |bias: usize, other| dot(&x.row(*row)[head..], other) + dot(&biases.row(bias)[head..], other);
                ((with(0, &x.row(key)[width + head..][..dim]) + with(1, position)) / (dim as f64).sqrt()) as f32
            };
            let (scores, mut sums) = (Vec::from_iter(keys.clone().map(score)), vec![0.0; dim]);
            let total = log_sum_exp(&scores);
            for (key, score) in keys.clone().zip(scores) {
                add_scaled(&mut sums, f64::from(score - total).exp(), &x.row(key)[2 * width + head..]);
            }
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum as f32);
        }
    }

    fn sample<'a>(&mut self, logits: &HostTensor, rules: impl Iterator<Item = SamplingParams<'a>>, out: &mut Samples) {
        let mut sampler = HostSampler::default();
        sampler.write(rules.take(logits.rows()), 1);
        sampler.draw(logits, 0, log_sum_exp, drop);
        sampler.read(out);
    }

    fn write_sampler<'a>(
        &mut self,
        rules: impl Iterator<Item = SamplingParams<'a>>,
        rounds: usize,
        out: &mut HostSampler,
    ) {
        out.write(rules, rounds);
    }

    fn draw(
        &mut self,
        logits: &HostTensor,
        sampler: &mut HostSampler,
        round: usize,
        first_row: u32,
        rows: &mut Vec<u32>,
    ) {
        rows.clear();
        sampler.draw(logits, round, log_sum_exp, |token| rows.push(first_row + token));
    }

    fn replace_where(&mut self, keys: &Vec<u32>, key: u32, with: u32, rows: &mut Vec<u32>) {
        scalar::replace_where(keys, key, with, rows);
    }

    fn read_samples(&mut self, sampler: &HostSampler, out: &mut Samples) {
        sampler.read(out);
    }

    fn invert_spline(&mut self, knots: &HostTensor, bound: f32, x: &mut HostTensor, col: usize) {
        scalar::invert_spline(knots, bound, x, col);
    }

    fn sample_gaussians(&mut self, stats: &HostTensor, rows: &Vec<u32>, noise: &mut HostTensor) {
        scalar::sample_gaussians(stats, rows, noise);
    }

    fn modulate(&mut self, x: &HostTensor, modulation: &Modulation<HostTensor>, out: &mut HostTensor) {
        let (&Modulation { lengths, affine, epsilon, leak, waves }, mut start) = (modulation, 0);
        let mut plain = HostTensor::default();
        plain.resize(x.rows(), x.cols());
        for (sequence, &length) in lengths.iter().enumerate() {
            for col in 0..x.cols() {
                let column = Vec::from_iter((start..start + length).map(|row| f64::from(x.row(row)[col])));
                let mean = column.iter().sum::<f64>() / length as f64;
                let variance = column.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / length as f64;
                for (row, value) in (start..).zip(column) {
                    let value = epsilon.map_or(value, |own| (value - mean) / (variance + f64::from(own)).sqrt());
                    let value = value as f32 * affine.row(sequence)[col] + affine.row(sequence)[x.cols() + col];
                    plain.row_mut(row)[col] = if value < 0.0 { value * leak } else { value };
                }
            }
            start += length;
        }
        match waves {
            Some(waves) => self.snake(&plain, waves, out),
            None => *out = plain,
        }
    }

    fn snake(&mut self, x: &HostTensor, waves: &HostTensor, out: &mut HostTensor) {
        out.resize(x.rows(), x.cols());
        for (at, (out, value)) in out.iter_mut().zip(&**x).enumerate() {
            let [frequency, height] = [0, 1].map(|row| waves.row(row)[at % x.cols()]);
            *out = value + height * (frequency * value).sin().powi(2);
        }
    }
}
