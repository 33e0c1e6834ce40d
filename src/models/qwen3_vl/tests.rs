//! Against `transformers`, on the tiny checkpoints of `tests/fixtures/make_qwen3_vl.py`.

use serde_json::Value;

use super::VisionEncoder;
use crate::compute::twins::{distance, values};
use crate::compute::{Backend, PageTable, Pages, Precision};
use crate::media::Picture;
use crate::models::embeddings::Embeddings;
use crate::models::encoder::tests::alone;
use crate::models::files::{Tensors, read_json};
use crate::models::hub::Checkpoint;
use crate::models::llama::{Chat, Llama, Message, Role, Scratch};
use crate::models::parity::{cpu, cuda, fixture, floats, tokens};
use crate::models::roles::VisionEncoder as _;
use crate::models::tokens::TokenBatch;

/// The reference's logits are kept for this many last positions, and its features for one token in this many.
const KEPT: usize = 16;

/// The prompt is read in chunks that cut through its pictures, and the last tokens one by one.
fn last_logits<B: Backend>(b: &mut B, thinker: &Llama<B>, tokens: &[u32], media: &[Embeddings]) -> Vec<f32> {
    let (mut kv, mut pages, mut table) = (b.kv(thinker.kv_shape(), 8), Pages::new(8), PageTable::default());
    let (mut scratch, mut logits) = (Scratch::default(), Vec::new());
    while table.len() < tokens.len() {
        let (before_kept, mut step) = ((tokens.len() - KEPT).saturating_sub(table.len()), TokenBatch::default());
        let rows = before_kept.clamp(1, 37);
        pages.extend(&mut table, rows, |_, _| {}).unwrap();
        step.push(&tokens[..table.len()], rows, media);
        step.layout.push(rows, &table);
        step.wanted.extend((before_kept == 0).then_some(0));
        thinker.forward(b, &step, &mut kv, &mut scratch);
        if before_kept == 0 {
            logits.extend(values(b, &scratch.logits));
        }
    }
    b.synchronize().unwrap();
    logits
}

fn assert_parity<B: Backend>(b: &mut B, tolerance: f32) {
    for name in ["dense", "moe"] {
        let folder = fixture(&format!("qwen3-vl/{name}"));
        let [json, cases] =
            ["config.json", "expected.json"].map(|file| read_json::<Value>(&folder.join(file)).unwrap());
        let checkpoint = Checkpoint::open(folder.to_str().unwrap()).unwrap();
        let sight = VisionEncoder::new(b, &json, &Tensors::open(&checkpoint).unwrap(), Precision::F32, 256).unwrap();
        let thinker = Llama::load(b, &checkpoint, Precision::F32).unwrap();
        let chat = Chat::load(&checkpoint, thinker.config.vocabulary).unwrap();
        for case in ["one", "several"] {
            let assert_close = |found: &[f32], what: &str| {
                let expected = floats(&format!("qwen3-vl/{name}/expected.bin"), &format!("{case}.{what}"));
                let error = distance(found, &expected);
                println!("{name}, {case}, {what}: off by {error:.1e}");
                assert!(found.len() == expected.len() && error < tolerance, "{name}, {case}, {what}: off by {error}");
            };
            let see = |file: &Value| {
                let picture = Picture::open(std::fs::read(fixture(file.as_str().unwrap())).unwrap()).unwrap();
                alone(&sight, b, picture.framed(sight.framing()).unwrap())
            };
            let media: Vec<Embeddings> = cases[case]["pictures"].as_array().unwrap().iter().map(see).collect();
            let rows = media.iter().flat_map(|item| (0..item.rows).map(|row| item.row(row)));
            assert_close(&Vec::from_iter(rows.step_by(KEPT).flatten().copied()), "sight");

            let messages = [Message::new(Role::System, "Hi."), Message::showing(media.clone(), "What?")];
            let (mut own, reference) = (chat.prompt(&messages, 400).unwrap(), tokens(&cases[case]["tokens"]));
            let pad = chat.encode("<|image_pad|>").unwrap()[0];
            let padded = own.iter().map(|&token| if token < Embeddings::FIRST_TOKEN { token } else { pad });
            assert_eq!(Vec::from_iter(padded), reference[..cases[case]["prompt_tokens"].as_u64().unwrap() as usize]);
            own.extend(&reference[own.len()..]);
            assert_close(&last_logits(b, &thinker, &own, &media), "logits");
        }
    }
}

#[test]
fn features_and_logits_match_on_the_cpu() {
    assert_parity(&mut cpu(), 2e-3);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run thinkers has one"]
fn features_and_logits_match_on_a_gpu() {
    assert_parity(&mut cuda(), 5e-3);
}
