//! Parakeet with random weights, to check or time a device with no download.

use anyhow::Result;
use serde_json::json;

use super::transducer::{LstmState, Row};
use super::vocabulary::Vocabulary;
use super::{Config, Parakeet};
use crate::compute::twins::{random, values};
use crate::compute::{Backend, Precision, SamplingParams};
use crate::models::batch::{Limits, Model};
use crate::models::conformer::{Features, Pass};
use crate::models::files::Tensors;
use crate::models::trial::{Size, Trial};

pub(super) fn untrained<B: Backend>(b: &mut B, size: Size, precision: Precision) -> Result<Parakeet<B>> {
    let (encoder, blank) = (
        json!({
            "hidden_size": size.choose(1024, 24), "intermediate_size": size.choose(4096, 70), "num_mel_bins": size.choose(128, 20),
            "num_hidden_layers": size.choose(24, 2), "num_attention_heads": size.choose(8, 2), "conv_kernel_size": 9,
            "subsampling_conv_channels": size.choose(256, 6), "subsampling_factor": 8, "scale_input": false,
        }),
        size.choose(8192, 100),
    );
    let config = Config::from_json(&json!({
        "encoder_config": encoder, "vocab_size": blank + 1, "blank_token_id": blank, "durations": [0, 1, 2, 3, 4],
        "decoder_hidden_size": size.choose(640, 40), "num_decoder_layers": 2, "max_symbols_per_step": 10,
    }))?;
    let vocabulary = Vocabulary::new((0..=blank).map(|token| format!(" w{token}")).collect(), &config, true);
    Parakeet::new(b, &config, &Tensors::random(), vocabulary, precision)
}

/// Encodes three seconds, and takes twenty steps of the transducer.
pub fn hearing<B: Backend>(b: &mut B, size: Size, precision: Precision) -> Result<Trial<B>> {
    let (model, frames) = (untrained(b, size, precision)?, size.choose(300, 75));
    let mut memory = model.memory(b, Limits { batch: 1, is_shared: false });
    let window =
        Features { values: random(&mut fastrand::Rng::with_seed(1), size.choose(128, 20) * frames, 1.0), frames };
    Ok(Box::new(move |b| {
        let (mut pass, mut state, scratch) = (Pass::default(), LstmState::default(), &mut memory.transducer);
        let encoded = model.encoder.advance(b, &mut pass, &[&window], false, &mut memory.encoder);
        let frames = model.transducer.frames(b, encoded.expect("an unshared pass takes one step"), scratch);
        let mut made = Vec::new();
        for (token, frame) in (0..size.choose(20, 3)).zip(frames.chunks(model.transducer.width())) {
            let row = Row { state: &state, token, frame, sampling: SamplingParams::default() };
            state = model.transducer.step(b, &[row], scratch).swap_remove(0);
            made.extend((size == Size::Tiny).then(|| values(b, &scratch.logits)[..model.vocabulary.size()].to_vec()));
        }
        made.push(frames);
        made
    }))
}
