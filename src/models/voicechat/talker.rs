//! The talker's backbone: Gemma 3, which reads each frame's token of text with the last frame's sound.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::channels::{EOS, PAD};
use super::gemma::{EPSILON, Gemma, SCORE_DIVISOR};
use super::mixture::{self, Mixture};
use super::spelling;
use crate::compute::{Activation, Backend, HeadPreparation, KvShape, Merge, Norm, Precision};
use crate::models::carried::zeros;
use crate::models::files::Tensors;
use crate::models::llama::Rotary;
use crate::models::sections::ensure_in_range;
use crate::models::transformer::{Block, Cache, Context, Scratch, context_bytes};

pub const NAME: &str = "tts_model.tts_model";
pub const FEED_FORWARD_NORMS: [&str; 2] = ["pre_feedforward_layernorm", "post_feedforward_layernorm"];
/// The positions that set the voice: three seconds.
pub const VOICE_ROWS: usize = 37;
/// Every layer but these has a sliding window.
const GLOBAL_EVERY: usize = 6;
/// The fusion divides sound by this, however many codebooks there are.
const SOUND_DIVISOR: f32 = 31.0;

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: usize,
    pub head_dim: usize,
    sliding_window: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hidden_size: 1152,
            intermediate_size: 4608,
            num_hidden_layers: 28,
            num_attention_heads: 16,
            num_key_value_heads: 16,
            head_dim: 72,
            sliding_window: 7500,
        }
    }
}

impl Config {
    /// Of the queries, and of the keys.
    pub fn attention_widths(&self) -> [usize; 2] {
        [self.num_attention_heads, self.num_key_value_heads].map(|heads| heads * self.head_dim)
    }

    fn shape(&self) -> KvShape {
        KvShape { layers: self.num_hidden_layers, heads: self.num_key_value_heads, head_dim: self.head_dim }
    }

    pub fn sequence_bytes(&self, frames: usize) -> usize {
        context_bytes(self.shape(), VOICE_ROWS + frames)
    }
}

pub struct Talker<B: Backend> {
    config: Config,
    /// Each token's share of the input. The last row is for padding whose characters are not read.
    texts: B::Tensor,
    vocabulary: u32,
    from_sound: B::Matrix,
    fused_norm: Norm<B::Tensor>,
    layers: Vec<Layer<B>>,
    /// For the layers with a window, and for the others.
    rotaries: [Rotary; 2],
    norm: Norm<B::Tensor>,
    pub mixture: Mixture<B>,
    /// The voice's rows, of which the last is the mark of speech's start.
    voice: Vec<f32>,
}

/// Attention, the norms of its heads, and a feed-forward.
type Layer<B> = (Block<B>, Norm<<B as Backend>::Tensor>, Block<B>);

pub struct Memory<B: Backend> {
    pub cache: Cache<B>,
    /// Every sequence begins as a fork of this.
    voice: Context,
    /// Each slot's last frame, as the sum of its codes' vectors, and then a row of zeros and the silent frame.
    sounds: B::Tensor,
    slots: u32,
    batches: [B::Batch; 2],
    angles: [B::Tensor; 2],
    scratch: Scratch<B>,
    x: B::Tensor,
    indices: B::Indices,
    pub mixture: mixture::Memory<B>,
}

impl<B: Backend> Talker<B> {
    /// `tokens` are as the vocabulary spells them.
    pub fn new(
        b: &mut B,
        all: &super::Config,
        tensors: &Tensors,
        tokens: &[String],
        precision: Precision,
    ) -> Result<Self> {
        let config @ &Config { hidden_size: width, intermediate_size: hidden, head_dim, .. } = &all.talker;
        let (KvShape { layers, heads: kv_heads, .. }, heads) = (config.shape(), config.num_attention_heads);
        ensure_in_range("talker", &[width, hidden, head_dim, layers, heads, kv_heads, config.sliding_window])?;
        ensure!(heads.is_multiple_of(kv_heads), "the talker's heads do not fit together");
        // NVIDIA reports that it hallucinates in bf16.
        let gemma = Gemma { tensors, width, precision: precision.at_least_f32() };
        let layer = |index| {
            let name = format!("{NAME}.backbone.layers.{index}");
            let gains = |part: &str| gemma.gains(&format!("{name}.self_attn.{part}_norm"), head_dim);
            let of_queries = gains("q")?.into_iter().map(|gain| gain * (head_dim as f32).sqrt() / SCORE_DIVISOR);
            let gains = [Vec::from_iter(of_queries).repeat(heads), gains("k")?.repeat(kv_heads)].concat();
            anyhow::Ok((
                gemma.attention(
                    b,
                    &name,
                    ["input_layernorm", "post_attention_layernorm"],
                    config.attention_widths(),
                )?,
                Norm { weight: b.tensor(&gains, head_dim), bias: None, epsilon: EPSILON },
                gemma.feed_forward(b, &name, FEED_FORWARD_NORMS, hidden)?,
            ))
        };
        let layers = (0..layers).map(layer).collect::<Result<_>>()?;

        let (fusion, sigmoid) = (format!("{NAME}.gated_fusion_audio_text"), |x: f32| 1.0 / (1.0 + (-x).exp()));
        let scale = sigmoid(tensors.values(&format!("{fusion}.residual_scale"), &[])?.into_iter().sum());
        let gates = tensors.values(&format!("{fusion}.gate"), &[width])?;
        let mut fused = |part: &str, sign: f32, divisor: f32| {
            tensors.matrix(b, part, gemma.precision, || {
                let mut layer = tensors.biased(&format!("{fusion}.{part}"), &[width, width])?;
                layer.values.iter_mut().for_each(|value| *value /= divisor);
                Ok(layer.scaled(&Vec::from_iter(gates.iter().map(|gate| scale * sigmoid(sign * gate)))))
            })
        };
        let (from_sound, from_text) = (fused("audio_proj", 1.0, SOUND_DIVISOR)?, fused("text_proj", -1.0, 1.0)?);
        let mut voice =
            tensors.values(&format!("tts_model.audio_prompt_latents.{}", all.voice), &[1, VOICE_ROWS, width])?;
        voice.truncate((VOICE_ROWS - 1) * width);
        voice.extend(tensors.values(&format!("{NAME}.bos_emb"), &[width])?);
        Ok(Self {
            config: config.clone(),
            rotaries: [Rotary::new(head_dim, 1e4, &Value::Null)?, Rotary::new(head_dim, 1e6, &Value::Null)?],
            texts: spelling::table(b, gemma, config, tokens, &from_text)?,
            vocabulary: tokens.len() as u32,
            from_sound,
            fused_norm: gemma.norm(b, &format!("{fusion}.final_norm"))?,
            layers,
            norm: gemma.norm(b, &format!("{NAME}.backbone.norm"))?,
            mixture: Mixture::new(b, &all.mixture, gemma)?,
            voice,
        })
    }

    pub fn memory(&self, b: &mut B, slots: usize, frames: usize) -> Memory<B> {
        let (batches, angles, scratch, x, indices, voice) = Default::default();
        let mut m = Memory {
            cache: Cache::new(b, self.config.shape(), slots + 1, VOICE_ROWS + frames),
            voice,
            sounds: zeros(b, slots + 2, self.mixture.silence.len()),
            slots: slots as u32,
            batches,
            angles,
            scratch,
            x,
            indices,
            mixture: self.mixture.memory(),
        };
        b.overwrite(&self.mixture.silence, slots + 1, &mut m.sounds);
        let (mut text, mut voice) = (B::Indices::default(), Context::default());
        b.write_indices(&[&[self.vocabulary; VOICE_ROWS - 2][..], &[PAD, EOS]].concat(), &mut text);
        b.write_indices(&[&[m.slots; VOICE_ROWS - 1][..], &[m.slots + 1]].concat(), &mut m.indices);
        b.write(&self.voice, self.config.hidden_size, &mut m.scratch.inner);
        self.run(b, (&text, Merge::ADD), (&mut [&mut voice], VOICE_ROWS), &mut m);
        Memory { voice, ..m }
    }

    /// Draws each sequence's codes for this `text`, into the mixture's memory. It takes the sampler's rounds from
    /// `first_round` on.
    pub fn step(
        &self,
        b: &mut B,
        (text, noise): (&B::Indices, &[f32]),
        (slots, contexts): (&[u32], &mut [&mut Context]),
        sampler: (&mut B::Sampler, usize),
        m: &mut Memory<B>,
    ) {
        let last = slots.iter().zip(&*contexts).map(|(&slot, context)| if context.len == 0 { m.slots } else { slot });
        b.write_indices(&Vec::from_iter(last), &mut m.indices);
        b.replace_where(text, EOS, m.slots + 1, &mut m.indices);
        contexts.iter_mut().filter(|context| context.len == 0).for_each(|context| m.cache.fork(&m.voice, context));
        self.run(b, (text, Merge::SET), (contexts, 1), m);
        b.norm(&m.x, &self.norm, Activation::None, &mut m.scratch.spare, false);
        let sound = self.mixture.draw(b, &m.scratch.spare, noise, sampler, &mut m.mixture);
        b.write_indices(slots, &mut m.indices);
        b.scatter(sound, &m.indices, &mut m.sounds);
    }

    /// The indexed sounds are embedded, and merged with what the scratch holds.
    fn run(
        &self,
        b: &mut B,
        (text, merge): (&B::Indices, Merge<B::Tensor>),
        (contexts, rows): (&mut [&mut Context], usize),
        m: &mut Memory<B>,
    ) {
        let Memory { cache, batches, angles, scratch: s, x, .. } = m;
        cache.extend(b, contexts, rows, usize::MAX);
        for (kind, window) in [Some(self.config.sliding_window), None].into_iter().enumerate() {
            cache.write_batch(b, window, &mut batches[kind]);
            cache.write_angles(b, contexts, &self.rotaries[kind], &mut angles[kind]);
        }
        b.gather(&m.sounds, &m.indices, &mut s.spare, false);
        b.linear(&s.spare, &self.mixture.embed_sound, &mut s.inner, merge);
        b.linear(&s.inner, &self.from_sound, &mut s.spare, Merge::SET);
        b.gather(&self.texts, text, &mut s.spare, true);
        b.norm(&s.spare, &self.fused_norm, Activation::None, x, false);
        for (index, (attention, head_norms, feed_forward)) in self.layers.iter().enumerate() {
            let kind = usize::from((index + 1).is_multiple_of(GLOBAL_EVERY));
            let preparation = HeadPreparation { norm: Some(head_norms), rotary: Some(&angles[kind]) };
            attention.attend(
                b,
                x,
                ([index, self.config.num_attention_heads], &preparation),
                (&batches[kind], &mut cache.kv),
                s,
            );
            feed_forward.feed_forward(b, x, s);
        }
    }
}
