//! Each architecture against `transformers`, on the tiny checkpoints of `tests/fixtures/make_checkpoints.py`.
//! `tests/run thinkers` runs these, with a driver for those that need one.

use serde_json::{Value, json};

use super::*;
use crate::compute::Layout;
use crate::compute::twins::{distance, random_tensor, values};
use crate::compute::{Attention, Cpu, PAGE_TOKENS, PageTable, Pages, Reference, allocations};
use crate::models::files::read_json;
use crate::models::footprint::Footprint;
use crate::models::parity::{cpu, cuda, fixture, floats, tokens};
use crate::models::tokens::TokenBatch;

const NAMES: [&str; 5] = ["llama3", "qwen2", "qwen3", "qwen3_moe", "smollm3"];
/// As a share of the largest logit. The cache has 16 bits on every device.
const EXACT: f32 = 2e-3;
const HALF: f32 = 5e-3;
/// Layers of 64 inputs average out little of int8's rounding.
const INT8: f32 = 0.1;

fn open<B: Backend>(b: &mut B, name: &str, precision: Precision) -> (Llama<B>, Vec<u32>) {
    let folder = fixture(&format!("checkpoints/{name}"));
    let llama = Llama::load(b, &Checkpoint::open(folder.to_str().unwrap()).unwrap(), precision).unwrap();
    (llama, tokens(&read_json::<Value>(&folder.join("expected.json")).unwrap()["tokens"]))
}

/// Each sequence's logits at every position. All but the last few tokens are read as prompts, in two chunks.
fn logits<B: Backend>(b: &mut B, llama: &Llama<B>, sequences: &[&[u32]]) -> Vec<Vec<f32>> {
    let (mut kv, mut pages, mut scratch) = (b.kv(llama.kv_shape(), 8), Pages::new(8), Scratch::default());
    let mut tables: Vec<(PageTable, Vec<f32>)> = sequences.iter().map(|_| Default::default()).collect();
    for left in [12, 3, 2, 1, 0] {
        let mut step = TokenBatch::default();
        for ((table, _), tokens) in tables.iter_mut().zip(sequences) {
            let rows = tokens.len() - left - table.len();
            pages.extend(table, rows, |_, _| {}).unwrap();
            step.push(&tokens[..table.len()], rows, &[]);
            step.layout.push(rows, table);
        }
        step.wanted.extend(0..step.tokens.len() as u32);
        llama.forward(b, &step, &mut kv, &mut scratch);
        let (all, width) = (values(b, &scratch.logits), llama.config.vocabulary);
        for ((_, own), span) in tables.iter_mut().zip(step.layout.spans()) {
            own.extend(&all[span.rows.start * width..span.rows.end * width]);
        }
    }
    b.synchronize().unwrap();
    tables.into_iter().map(|(_, logits)| logits).collect()
}

fn assert_parity<B: Backend>(b: &mut B, tolerance: f32) {
    for name in NAMES {
        let expected = floats(&format!("checkpoints/{name}/expected.bin"), "logits");
        let [full, int8] = [Precision::F32, Precision::Int8].map(|precision| {
            let (llama, tokens) = open(b, name, precision);
            let (found, width) = (logits(b, &llama, &[&tokens]).remove(0), llama.config.vocabulary);
            assert_eq!(found.len(), expected.len());
            let rows = found.chunks(width).zip(expected.chunks(width));
            let mut errors: Vec<f32> = rows.map(|(found, expected)| distance(found, expected)).collect();
            errors.sort_by(f32::total_cmp);
            errors
        });
        // In int8 a token now and then takes another expert.
        let (worst, usual) = (full[full.len() - 1], int8[int8.len() * 3 / 4]);
        println!("{name}: at worst off by {worst:.1e}; in int8, three positions in four within {usual:.1e}");
        assert!(worst < tolerance && usual < INT8, "{name}");
    }
}

#[test]
fn logits_match_on_the_cpu_and_the_reference() {
    assert_parity(&mut cpu(), EXACT);
    assert_parity(&mut Reference::of::<Cpu>(), EXACT);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run thinkers has one"]
fn logits_match_on_a_gpu() {
    assert_parity(&mut cuda(), HALF);
}

#[test]
fn a_batch_equals_its_members_alone() {
    let b = &mut cpu();
    for precision in [Precision::F32, Precision::Int8] {
        let (llama, tokens) = open(b, "qwen3_moe", precision);
        let sequences = [&tokens[..], &tokens[7..30], &tokens[20..]];
        let alone = sequences.map(|tokens| logits(b, &llama, &[tokens]).remove(0));
        assert!(logits(b, &llama, &sequences) == alone);
    }
}

#[test]
fn a_decode_step_through_experts_allocates_nothing() {
    let b = &mut cpu();
    let (llama, tokens) = open(b, "qwen3_moe", Precision::Int8);
    let (mut kv, mut pages, mut table) = (b.kv(llama.kv_shape(), 4), Pages::new(4), PageTable::with_capacity(128));
    let (mut step, mut scratch) = (TokenBatch::default(), Scratch::default());
    let mut decode = |token: &u32| {
        pages.extend(&mut table, 1, |_, _| {}).unwrap();
        step.clear();
        step.tokens.push(*token);
        step.layout.push(1, &table);
        step.wanted.push(0);
        llama.forward(b, &step, &mut kv, &mut scratch);
    };
    tokens[..2].iter().for_each(&mut decode);
    assert_eq!(allocations::during(|| tokens.iter().for_each(decode)), 0);
}

fn qwen3_30b_a3b() -> Config {
    let json = json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151_936,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    });
    Config::from_json(&json).unwrap()
}

#[test]
fn a_large_model_is_measured_from_its_config() {
    let gigabytes = |precision| {
        let footprint = Footprint::of(|b, tensors| Llama::new(b, qwen3_30b_a3b(), tensors, precision)).unwrap();
        (footprint.bytes(true) / 1e8).round() / 10.0
    };
    // It has 30.5 billion weights.
    assert_eq!([gigabytes(Precision::F32), gigabytes(Precision::Int8)], [61.1, 31.5]);
}

/// In that model's cache, page 2,731 starts past 2³² halves. Its index wraps to within the first page.
fn assert_far_pages_work<B: Backend>(b: &mut B) {
    const FAR: usize = 2731;
    let shape = qwen3_30b_a3b().kv_shape();
    let (mut kv, mut pages, mut tables) = (b.kv(shape, FAR + 1), Pages::new(FAR + 1), <[PageTable; 3]>::default());
    for (table, tokens) in tables.iter_mut().zip([9, (FAR - 1) * PAGE_TOKENS, 9]) {
        pages.extend(table, tokens, |_, _| {}).unwrap();
    }
    let (mut batch, mut out) = Default::default();
    // Each page gets different keys in every layer, and then both are read.
    let mut run = |table: &PageTable, seed: u64, stores: bool| {
        b.write_batch(&Layout::single(table), &mut batch);
        let mut x = random_tensor(b, &mut fastrand::Rng::with_seed(seed), 9, 12 * 128);
        for layer in (0..shape.layers).filter(|_| stores) {
            b.store_kv(&mut x, None, &batch, &mut kv, layer);
        }
        b.attend(&x, &Attention { layer: 47, heads: 4, causal: true, relative: None }, &batch, &kv, &mut out);
        values(b, &out)
    };
    let expected = [2, 1].map(|seed| run(&tables[0], seed, true));
    assert!([run(&tables[2], 2, true), run(&tables[0], 1, false)] == expected && expected[0] != expected[1]);
    b.synchronize().unwrap();
}

#[test]
fn a_cache_past_32_bit_indices_works_on_the_cpu() {
    assert_far_pages_work(&mut cpu());
}

#[test]
#[ignore = "needs a CUDA driver; tests/run thinkers has one"]
fn a_cache_past_32_bit_indices_works_on_a_gpu() {
    assert_far_pages_work(&mut cuda());
}
