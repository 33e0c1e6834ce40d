//! Holds every instruction set that this CPU can run to the scalar reference.

use fastrand::Rng;

use super::twins::{PRECISIONS, cases, distance, indices, random, values, weights};
use super::*;

fn cpus() -> impl Iterator<Item = Cpu> {
    Cpu::supported().into_iter().flat_map(|name| [1, 3].map(|threads| Cpu::new(threads, name).unwrap()))
}

fn assert_close(found: &[f32], expected: &[f32], what: &str) {
    let distance = distance(found, expected);
    assert!(distance <= Cpu::TOLERANCE, "{what}: off by {distance}");
}

#[test]
fn every_operation_matches_its_twin() {
    for ((name, seeds, twin), (_, _, own)) in cases().into_iter().zip(cases()) {
        let expected: Vec<_> =
            (0..seeds).map(|seed| twin(&mut Reference::of::<Cpu>(), &mut Rng::with_seed(seed))).collect();
        for mut cpu in cpus() {
            for (seed, expected) in (0..).zip(&expected) {
                let found = own(&mut cpu, &mut Rng::with_seed(seed));
                assert_close(&found, expected, &format!("{name} with {}, seed {seed}", cpu.instructions()));
            }
        }
    }
}

#[test]
fn a_wrong_result_is_far_from_the_right_one() {
    assert_eq!(
        [&[2.0, 4.0][..], &[2.0, 5.0], &[f32::NAN, 4.0], &[2.0]].map(|found| distance(found, &[2.0, 4.0])),
        [0.0, 0.25, f32::INFINITY, f32::INFINITY]
    );
}

#[test]
fn a_row_is_the_same_alone_and_in_a_batch() {
    for (mut cpu, precision) in PRECISIONS.into_iter().flat_map(|precision| cpus().map(move |cpu| (cpu, precision))) {
        let rng = &mut Rng::with_seed(1);
        let matrix = cpu.matrix(&weights(rng, 200, 1, 70, Activation::SwiGlu), precision);
        let (x, mut out) = (random(rng, 21 * 200, 1.0), host::HostTensor::default());
        let mut product = |x: &[f32]| {
            let x = cpu.tensor(x, 200);
            cpu.linear(&x, &matrix, &mut out, Merge::SET);
            values(&mut cpu, &out)
        };
        assert_eq!(product(&x), x.chunks(200).flat_map(&mut product).collect::<Vec<_>>());
    }
}

/// Two query heads on one key head, over pages that another sequence has filled with huge values.
fn attend_in_chunks<B: Backend>(b: &mut B, x: &[f32], chunks: &[usize], window: Option<usize>) -> Vec<f32> {
    const DIM: usize = 64;
    let (mut kv, mut pages) = (b.kv(KvShape { layers: 1, heads: 1, head_dim: DIM }, 10), Pages::new(10));
    let (mut table, mut batch, mut out) = (PageTable::default(), B::Batch::default(), B::Tensor::default());
    let mut stale =
        b.tensor(&random(&mut Rng::with_seed(chunks.len() as u64), 10 * PAGE_TOKENS * 2 * DIM, 1e4), 2 * DIM);
    b.write_batch(&Layout::single(&PageTable::whole(10 * PAGE_TOKENS)), &mut batch);
    b.store_kv(&mut stale, None, &batch, &mut kv, 0);
    let mut results = Vec::new();
    for &rows in chunks {
        let mut layout = Layout::default();
        layout.window = window;
        pages.keep_last(&mut table, window.unwrap_or(usize::MAX));
        pages.extend(&mut table, rows, |_, _| {}).unwrap();
        layout.push(rows, &table);
        b.write_batch(&layout, &mut batch);
        let mut x = b.tensor(&x[2 * results.len()..][..rows * 4 * DIM], 4 * DIM);
        b.store_kv(&mut x, None, &batch, &mut kv, 0);
        b.attend(&x, &Attention { layer: 0, heads: 2, causal: true, relative: None }, &batch, &kv, &mut out);
        results.extend(values(b, &out));
    }
    results
}

#[test]
fn attention_is_the_same_however_a_sequence_is_cut() {
    let x = random(&mut Rng::with_seed(1), 300 * 256, 3.0);
    for mut cpu in cpus() {
        for window in [None, Some(72)] {
            let whole = attend_in_chunks(&mut cpu, &x, &[300], window);
            for chunks in [&[1; 300][..], &[126, 5, 33, 136]] {
                assert!(attend_in_chunks(&mut cpu, &x, chunks, window) == whole, "{}", cpu.instructions());
            }
        }
    }
}

/// The twin rounds as the kernels do, so this holds the rounding itself to a plain softmax over keys and values in f16.
#[test]
fn attention_in_integers_is_near_plain_attention() {
    // From even weights to a single one.
    for size in [0.01, 1.0, 4.0] {
        let x = random(&mut Rng::with_seed(2), 300 * 256, size);
        let plain = attend_in_chunks(&mut Reference::of::<Cuda>(), &x, &[300], None);
        for mut cpu in cpus() {
            let distance = distance(&attend_in_chunks(&mut cpu, &x, &[300], None), &plain);
            assert!(distance < 2e-3, "{}, {size}: off by {distance}", cpu.instructions());
        }
    }
}

/// A row that is parallel to a filter has the largest sum that their lengths allow.
#[test]
fn int16_products_are_near_f32_and_never_overflow() {
    for (inputs, size) in [(1, 1.0), (64, 0.999_999), (3000, 1e-4), (256, 1e9)] {
        let mut filters = random(&mut Rng::with_seed(3), 3 * inputs, size);
        filters[..inputs].fill(size);
        let weights = Weights { values: filters, bias: None, inputs, taps: 1, activation: Activation::None };
        for mut cpu in cpus() {
            let [rounded, exact] = [Precision::Int16, Precision::F32].map(|precision| {
                let (matrix, x) = (cpu.matrix(&weights, precision), cpu.tensor(&weights.values, inputs));
                let mut out = host::HostTensor::default();
                cpu.linear(&x, &matrix, &mut out, Merge::SET);
                out
            });
            let (distance, bound) = (distance(&rounded, &exact), (inputs as f32).sqrt() / 16_384.0);
            assert!(distance <= bound, "{}, {inputs} inputs: off by {distance}", cpu.instructions());
        }
    }
}

#[test]
fn a_span_is_the_same_alone_and_among_others() {
    for (mut cpu, precision) in PRECISIONS.into_iter().flat_map(|precision| cpus().map(move |cpu| (cpu, precision))) {
        let rng = &mut Rng::with_seed(1);
        let matrix = cpu.matrix(&weights(rng, 70, 5, 70, Activation::Gelu), precision);
        let (x, mut out) = (cpu.tensor(&random(rng, 700 * 70, 1.0), 70), host::HostTensor::default());
        let spans = [0..3, 3..3, 3..620, 620..621, 621..700].map(|rows| ConvSpan::same(rows, 5, 2));
        let mut convolve = |spans: &[ConvSpan]| {
            cpu.conv(&x, &matrix, &Conv { dilation: 2, ..Conv::over(spans) }, &mut out, Merge::plus(&x));
            values(&mut cpu, &out)
        };
        assert!(convolve(&spans) == spans.chunks(1).flat_map(&mut convolve).collect::<Vec<_>>());
    }
}

#[test]
fn carried_rows_come_before_the_new_ones_until_another_sequence_takes_the_slot() {
    let b = &mut Reference::of::<Cpu>();
    let (mut slots, mut out) = (b.tensor(&[9.0; 4], 1), host::HostTensor::default());
    let mut step = |x: &[f32], spans: &[(usize, usize, bool)]| {
        let spans = Vec::from_iter(spans.iter().map(|&(rows, slot, is_new)| CarrySpan { rows, slot, is_new }));
        let x = b.tensor(x, 1);
        b.carry(&x, &spans, 2, &mut slots, &mut out);
        out.to_vec()
    };
    assert_eq!(step(&[1.0, 2.0, 3.0, 4.0], &[(3, 1, true), (1, 0, true)]), [0.0, 0.0, 1.0, 2.0, 3.0, 0.0, 0.0, 4.0]);
    assert_eq!(step(&[5.0, 6.0], &[(1, 0, false), (1, 1, false)]), [0.0, 4.0, 5.0, 2.0, 3.0, 6.0]);
    assert_eq!(step(&[7.0, 8.0], &[(1, 0, true), (1, 1, false)]), [0.0, 0.0, 7.0, 3.0, 6.0, 8.0]);
}

/// How often each token comes of evenly spread draws.
fn counts(probabilities: [f32; 4], draws: usize, rule: SamplingParams) -> [usize; 4] {
    let (b, mut samples) = (&mut Reference::of::<Cpu>(), Samples::default());
    let logits = b.tensor(&probabilities.map(f32::ln).repeat(draws), 4);
    let rules = (0..draws).map(|draw| SamplingParams { draw: (draw as f32 + 0.5) / draws as f32, ..rule });
    b.sample(&logits, rules, &mut samples);
    [0, 1, 2, 3].map(|token| samples.iter().filter(|sampled| sampled.token == token).count())
}

#[test]
fn sampling_follows_the_mask_the_temperature_and_the_cut() {
    let mask = TokenMask::new(4, |token| token != 0);
    let counts = |temperature, mask| {
        counts([0.5, 0.01, 0.25, 0.24], 990, SamplingParams { temperature, mask, ..SamplingParams::default() })
    };
    assert_eq!(counts(0.0, None), [990, 0, 0, 0]);
    assert_eq!(counts(0.0, Some(&mask)), [0, 0, 990, 0]);
    assert_eq!(counts(1.0, None), [500, 0, 250, 240]);
    assert_eq!(counts(0.5, None), [669, 0, 167, 154]);
    assert_eq!(counts(1.0, Some(&mask)), [0, 0, 505, 485]);
}

#[test]
fn top_k_top_p_and_the_penalty_each_shape_the_draws() {
    let counts = |temperature, top_k, top_p, repetition_penalty| {
        let plain = SamplingParams { min_p: 0.0, earlier: &[1, 1], ..SamplingParams::default() };
        counts([0.2, 0.4, 0.1, 0.3], 900, SamplingParams { temperature, top_k, top_p, repetition_penalty, ..plain })
    };
    assert_eq!(counts(1.0, 50, 1.0, 1.0), [180, 360, 90, 270]);
    assert_eq!(counts(0.5, 50, 1.0, 1.0), [120, 480, 30, 270]);
    assert_eq!(counts(1.0, 3, 1.0, 1.0), [200, 400, 0, 300]);
    assert_eq!(counts(1.0, 50, 0.6, 1.0), [0, 514, 0, 386]);
    assert_eq!(counts(0.0, 50, 1.0, 1.0), [0, 900, 0, 0]);
    assert_eq!(counts(0.0, 50, 1.0, 1.5), [0, 0, 0, 900]);
}

#[test]
fn an_offset_is_added_to_its_tokens_logit() {
    let offsets = &[(1, 0.25_f32.ln()), (2, 4.0_f32.ln())];
    let params = SamplingParams { temperature: 1.0, min_p: 0.0, offsets, ..SamplingParams::default() };
    assert_eq!(counts([0.2, 0.4, 0.1, 0.3], 900, params), [180, 90, 360, 270]);
}

#[test]
fn each_row_scores_its_own_tokens_whatever_its_mask() {
    let (b, mut samples) = (&mut Reference::of::<Cpu>(), Samples::default());
    let logits = b.tensor(&[1.0_f32, 3.0, 1.0, 1.0, 4.0, 1.0].map(f32::ln), 2);
    let mask = TokenMask::new(2, |token| token == 0);
    let rule = |scored| SamplingParams { scored, mask: Some(&mask), ..SamplingParams::default() };
    b.sample(&logits, [&[1, 0][..], &[], &[1]].into_iter().map(rule), &mut samples);
    assert_close(samples.scores(0), &[0.75, 0.25].map(f32::ln), "first");
    assert_close(samples.scores(2), &[0.2_f32.ln()], "last");
    assert!(samples.scores(1).is_empty() && samples.iter().all(|sampled| sampled.token == 0));
}

#[test]
fn rows_are_gathered_and_gaussians_sampled_by_index() {
    let b = &mut Reference::of::<Cpu>();
    let (x, rows) = (b.tensor(&[1.0, 0.0, 5.0, 2.0_f32.ln()], 2), indices(b, &[1, 1, 0]));
    let mut out = b.tensor(&[1.0; 6], 2);
    b.gather(&x, &rows, &mut out, true);
    assert_close(&out, &[6.0, 1.693_147, 6.0, 1.693_147, 2.0, 1.0], "gather");
    let mut noise = b.tensor(&[0.0, 1.5, -1.0], 1);
    b.sample_gaussians(&x, &rows, &mut noise);
    assert_close(&noise, &[5.0, 8.0, 0.0], "sample");
}

#[test]
fn a_spline_with_even_bins_and_unit_slopes_is_the_identity() {
    let unit_slope = (0.999_f32.exp() - 1.0).ln();
    let knots = [0.0, 0.0, 0.0, 0.0, unit_slope].repeat(5);
    let inputs = [-7.0, -5.0, -1.25, 3.5, 5.0];
    let b = &mut Reference::of::<Cpu>();
    let (knots, mut x) = (b.tensor(&knots, 5), b.tensor(&inputs, 1));
    b.invert_spline(&knots, 5.0, &mut x, 0);
    assert_close(&x, &inputs, "spline");
}
