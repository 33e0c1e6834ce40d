//! Real weights on the CUDA backend, against the same weights in f32 on the CPU, and what a decode step asks of the
//! driver. `tests/run cuda` runs these, with a driver for them.

use image::ImageFormat;
use serde_json::json;

use super::encoder::tests::alone;
use super::hub::Checkpoint;
use super::llama::{self, Chat, Llama};
use super::parity::{cpu, cuda, fixture, recorded};
use super::trial::{Size, Thinker};
use super::vits::{self, Vits};
use super::whisper;
use crate::compute::twins::values;
use crate::compute::{Backend, DriverCalls, Instrument, PageTable, Pages, Precision};
use crate::media::Framing;
use crate::media::picture::tests::drawn;
use crate::models::tokens::TokenBatch;

const THINKER: &str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct";

/// Defines a test that `$made` on the two differs by a root mean square of under `$limit` of its own.
macro_rules! agree {
    ($($test:ident: $made:ident within $limit:literal;)*) => {$(
        #[test]
        #[ignore = "needs a CUDA driver; tests/run cuda has one"]
        fn $test() {
            let mut cuda = cuda();
            let (found, expected) = ($made(&mut cuda), $made(&mut cpu()));
            cuda.synchronize().unwrap();
            let error: f32 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
            let error = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
            println!("{}: off by {error:.1e}", stringify!($made));
            assert!(found.len() == expected.len() && error < $limit);
        }
    )*};
}

agree! {
    the_thinker_agrees: thinker_logits within 0.005;
    hearing_agrees: hearing_logits within 0.005;
    sight_agrees: picture_features within 0.01;
    a_voice_agrees: samples within 0.03;
}

/// A prompt, whose first token has by far the largest activations, and then one decode step.
fn thinker_logits<B: Backend>(b: &mut B) -> Vec<f32> {
    let checkpoint = Checkpoint::open(THINKER).unwrap();
    let llama = Llama::load(b, &checkpoint, Precision::F32).unwrap();
    let text = std::fs::read_to_string(fixture("prose.txt")).unwrap();
    let tokens =
        Chat::load(&checkpoint, llama.config.vocabulary).unwrap().encode(&format!("<|im_start|>User: {text}")).unwrap();
    let (mut kv, mut pages, mut table) = (b.kv(llama.kv_shape(), 2), Pages::new(2), PageTable::default());
    let (mut scratch, mut logits) = (llama::Scratch::default(), Vec::new());
    for rows in [40, 1] {
        let mut step = TokenBatch::default();
        pages.extend(&mut table, rows, |_, _| {}).unwrap();
        step.push(&tokens[..table.len()], rows, &[]);
        step.layout.push(rows, &table);
        step.wanted.push(rows as u32 - 1);
        llama.forward(b, &step, &mut kv, &mut scratch);
        logits.extend(values(b, &scratch.logits));
    }
    logits
}

fn hearing_logits<B: Backend>(b: &mut B) -> Vec<f32> {
    let network = whisper::tests::network(b, "openai/whisper-base");
    let logits = whisper::tests::logits(b, &network, 256, &recorded("whisper"));
    values(b, &logits).split_off(network.config.vocab_size)
}

fn picture_features<B: Backend>(b: &mut B) -> Vec<f32> {
    let tower = super::siglip::tests::load(b, &Checkpoint::open(THINKER).unwrap(), Precision::F32);
    let pixels = drawn(64, 64, ImageFormat::Png, |x, y| [4 * x, 4 * y, (x ^ y) * 4].map(|level| level as u8))
        .framed(Framing::Square(512))
        .unwrap();
    let seen = alone(&tower, b, pixels);
    (0..seen.rows).flat_map(|row| seen.row(row)).copied().collect()
}

fn samples<B: Backend>(b: &mut B) -> Vec<f32> {
    let voice = "en_US-ljspeech-medium";
    let vits = Vits::load(b, &Checkpoint::open("rhasspy/piper-voices").unwrap(), voice, Precision::F32).unwrap();
    vits.first_sound(b, recorded("voices")[voice].as_str().unwrap(), 28, &mut vits::Scratch::default())
}

/// For the second decode step of each batch, with a Qwen3 of this many layers.
fn decode_steps<const N: usize>(layers: usize, batches: [usize; N]) -> [DriverCalls; N] {
    let config = json!({
        "model_type": "qwen3", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": layers, "vocab_size": 101,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
    });
    let b = &mut cuda();
    let mut thinker = Thinker::of(b, &config, Size::Tiny, Precision::Int8).unwrap();
    batches.map(|batch| {
        thinker.rewind(0);
        thinker.step(b, &vec![1; batch]);
        let before = b.driver_calls().unwrap();
        thinker.step(b, &vec![1; batch]);
        b.synchronize().unwrap();
        let after = b.driver_calls().unwrap();
        DriverCalls {
            launches: after.launches - before.launches,
            waits: after.waits - before.waits,
            graphs: after.graphs - before.graphs,
            replays: after.replays - before.replays,
            ungraphed: after.ungraphed - before.ungraphed,
        }
    })
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_dense_layer_of_a_decode_step_is_five_launches() {
    let [two, three] = [2, 3].map(|layers| decode_steps(layers, [1, 8, 9, 32]));
    assert_eq!(Vec::from_iter(two.iter().zip(three).map(|(two, three)| three.launches - two.launches)), [5; 4]);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_decode_step_is_one_graph_and_one_wait_at_batches_up_to_512() {
    for calls in decode_steps(1, [1, 3, 33, 64, 65, 200, 449, 512]) {
        assert_eq!([calls.replays, calls.waits, calls.graphs, calls.ungraphed], [1, 1, 0, 0], "{calls:?}");
    }
}
