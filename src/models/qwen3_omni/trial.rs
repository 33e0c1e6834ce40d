//! A tiny Qwen3-Omni with random weights, to check a device with no download.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::audio::AudioEncoder;
use super::code2wav::{Code2wav, Codes};
use super::talker::{self, CacheSize, Talker};
use super::{MODEL_TYPE, Sampling};
use crate::compute::twins::{random, values};
use crate::compute::{Backend, Layout, PageTable, Precision};
use crate::models::batch::{self, Limits, Model};
use crate::models::embeddings::Embeddings;
use crate::models::encoder::Slots;
use crate::models::files::Tensors;
use crate::models::llama::{self, Llama};
use crate::models::qwen3_vl::VisionEncoder;
use crate::models::roles::{Decoder as _, Delivery, Prompt, Speech, Text};
use crate::models::tokens::TokenBatch;
use crate::models::trial::{Trial, noisy_picture};

pub(in crate::models) fn config() -> Value {
    let decoder = |layers: usize, vocabulary: usize| {
        json!({
            "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": layers, "num_attention_heads": 2,
            "num_key_value_heads": 1, "vocab_size": vocabulary, "rope_parameters": {"mrope_section": [6, 5, 5]},
        })
    };
    let (mut talker, mut code2wav) = (decoder(1, 8 + 1024), decoder(1, 8));
    let experts = json!({
        "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    });
    let vocoder = json!({
        "codebook_size": 8, "num_quantizers": 2, "sliding_window": 2, "decoder_dim": 10, "upsampling_ratios": [2],
        "upsample_rates": [3],
    });
    for (whole, part) in [(&mut talker, experts), (&mut code2wav, vocoder)] {
        part.as_object().into_iter().flatten().for_each(|(key, value)| whole[key] = value.clone());
    }
    let audio = json!({
        "num_mel_bins": 12, "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24,
        "activation_function": "gelu", "downsample_hidden_size": 3, "n_window": 10, "n_window_infer": 40, "output_dim": 64,
    });
    let vision = json!({
        "depth": 2, "hidden_size": 24, "hidden_act": "gelu_pytorch_tanh", "intermediate_size": 20, "num_heads": 2,
        "patch_size": 4, "spatial_merge_size": 2, "out_hidden_size": 64, "num_position_embeddings": 9,
        "deepstack_visual_indexes": [0],
    });
    json!({
        "model_type": MODEL_TYPE, "im_start_token_id": 1, "user_token_id": 2, "assistant_token_id": 3,
        "tts_pad_token_id": 4, "tts_bos_token_id": 5, "tts_eos_token_id": 6,
        "thinker_config": {"text_config": decoder(3, 20), "audio_config": audio, "vision_config": vision},
        "talker_config": {
            "text_config": talker, "code_predictor_config": decoder(1, 8), "num_code_groups": 2, "accept_hidden_layer": 2,
            "codec_bos_id": 10, "codec_eos_token_id": 11, "codec_pad_id": 12, "codec_nothink_id": 13,
            "codec_think_bos_id": 14, "codec_think_eos_id": 15, "speaker_id": {"one": 20},
        },
        "code2wav_config": code2wav,
    })
}

/// Reads a frame with its sound, begins to speak, and sounds a few frames.
pub fn omni<B: Backend>(b: &mut B, precision: Precision) -> Result<Trial<B>> {
    let (json, tensors) = (&config(), &Tensors::random());
    let hearing = AudioEncoder::new(b, json, tensors, precision)?;
    let sight = VisionEncoder::new(b, json, tensors, precision, 6)?;
    let thinker = Llama::new(b, llama::Config::from_json(json)?, tensors, precision)?;
    let (talker, code2wav) = (talker(b, json, tensors, precision)?, Code2wav::new(b, json, tensors, precision)?);
    Ok(Box::new(move |b| {
        let rng = &mut fastrand::Rng::with_seed(1);
        let heard = hearing.embed(b, &mut Slots::default(), &random(rng, 8000, 0.5).into());
        let frame = sight.embed(b, &mut Slots::default(), &noisy_picture(rng, 24, 16));
        let [sounds, frames] = [heard, frame].map(|made| [made.expect("a trial's inputs suit its encoders")]);

        let media = vec![Embeddings::video(&frames, 0.0, &sounds)];
        let tokens = [vec![1, 2], vec![media[0].token; media[0].rows], vec![1, 3]].concat();
        let (mut step, mut scratch, mut kv) =
            (TokenBatch::default(), llama::Scratch::default(), b.kv(thinker.kv_shape(), 1));
        step.push(&tokens, tokens.len(), &media);
        (step.layout, step.wanted) = (Layout::single(&PageTable::whole(tokens.len())), vec![tokens.len() as u32 - 1]);
        thinker.forward(b, &step, &mut kv, &mut scratch);
        let mut made = vec![sounds[0].row(0).into(), frames[0].row(0).into(), values(b, &scratch.logits)];

        let states = thinker.hidden_states(b, &step, &scratch);
        made.extend(speak(b, &talker, Prompt { tokens, media, states }));
        made.extend(sound(b, &code2wav));
        made
    }))
}

const LIMITS: Limits = Limits { batch: 2, is_shared: false };

pub(super) fn talker_settings(voice: &str) -> talker::Settings {
    talker::Settings {
        voices: vec![voice.into()],
        sampling: [Sampling { temperature: 0.0, top_k: 1, top_p: 1.0 }; 2],
        repetition_penalty: 1.0,
        seed: Some(7),
        chunk_ms: [1; 2],
        cache: CacheSize { tokens: 1024, reserve: 0 },
        prefill_chunk: 256,
        is_random: true,
    }
}

/// It takes each byte for a token.
pub(super) fn talker<B: Backend>(
    b: &mut B,
    json: &Value,
    tensors: &Tensors,
    precision: Precision,
) -> Result<Talker<B>> {
    let tokenise = Arc::new(|text: &str| Ok(text.bytes().map(|byte| u32::from(byte) % 20).collect()));
    Talker::new(b, json, tensors, precision, talker_settings("one"), tokenise)
}

/// The logits of the first frame. The reply then waits for more text.
fn speak<B: Backend>(b: &mut B, talker: &Talker<B>, prompt: Prompt) -> [Vec<f32>; 2] {
    let mut memory = talker.memory(b, LIMITS);
    let text = vec![Text::Start(Delivery { voice: 0, speed: 1.0 }, prompt.into()), Text::Piece("a".into())];
    batch::run(talker, b, (&mut memory, LIMITS), vec![text]).ok();
    memory.logits().each_ref().map(|logits| values(b, logits))
}

/// Two replies together, each in two chunks.
fn sound<B: Backend>(b: &mut B, code2wav: &Code2wav<B>) -> Vec<Vec<f32>> {
    let chunk = |frames: &[[u32; 2]]| Codes { frames: frames.iter().map(Vec::from).collect(), ..Codes::default() };
    let replies = [[&[[1, 7], [2, 3]][..], &[[4, 0], [2, 3]]], [&[[5, 5]], &[[0, 6], [3, 1], [7, 2]]]];
    let mut memory = code2wav.memory(b, LIMITS);
    let made = batch::run(code2wav, b, (&mut memory, LIMITS), replies.map(|chunks| chunks.map(chunk).into()).into());
    // A failure gives no sound, which is far from any.
    made.unwrap_or_else(|_| vec![Vec::new(); replies.len()]).iter().map(|speech| audio(speech)).collect()
}

pub(super) fn audio(speech: &[Speech]) -> Vec<f32> {
    let parts = speech.iter().filter_map(|part| if let Speech::Audio(samples) = part { Some(samples) } else { None });
    parts.flatten().copied().collect()
}
