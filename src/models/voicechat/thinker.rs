//! Nemotron-H (<https://arxiv.org/abs/2504.03624>): layers of Mamba-2, of feed-forwards and of attention with no
//! positions, under one head for the text and one for function calls.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::channels::PAD;
use crate::compute::{
    Activation, Backend, CarrySpan, Depthwise, HeadPreparation, KvShape, MAX_SCAN_STATE, Merge, Norm, Precision, Scan,
    Weights,
};
use crate::models::carried::{self, zeros};
use crate::models::files::{Tensors, depthwise_rows};
use crate::models::sections::ensure_in_range;
use crate::models::transformer::{Block, Cache, Context, Scratch, context_bytes};

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: usize,
    hidden_size: usize,
    /// `M` is Mamba, `-` a feed-forward, and `*` attention.
    hybrid_override_pattern: String,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    mamba_num_heads: usize,
    mamba_head_dim: usize,
    ssm_state_size: usize,
    n_groups: usize,
    conv_kernel: usize,
    layer_norm_epsilon: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 131_072,
            hidden_size: 4480,
            hybrid_override_pattern: "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-".into(),
            intermediate_size: 15_680,
            num_attention_heads: 40,
            num_key_value_heads: 8,
            head_dim: 128,
            mamba_num_heads: 128,
            mamba_head_dim: 80,
            ssm_state_size: 128,
            n_groups: 8,
            conv_kernel: 4,
            layer_norm_epsilon: 1e-5,
        }
    }
}

impl Config {
    fn check(&self) -> Result<()> {
        let Self { mamba_num_heads: heads, mamba_head_dim: dim, ssm_state_size: size, n_groups: groups, .. } = *self;
        let attention = [self.num_attention_heads, self.num_key_value_heads, self.head_dim, self.count('*')];
        let others = [self.hidden_size, self.intermediate_size, self.conv_kernel.saturating_sub(1)];
        ensure_in_range("thinker", &[&[heads, dim, size, groups][..], &attention, &others].concat())?;
        ensure!(
            [dim % 4, size % 4, heads % groups, attention[0] % attention[1]] == [0; 4] && size <= MAX_SCAN_STATE,
            "the thinker's heads do not fit together"
        );
        Ok(())
    }

    fn count(&self, mixer: char) -> usize {
        self.hybrid_override_pattern.matches(mixer).count()
    }

    /// Of Mamba's `x`, and of that with `B` and `C`.
    fn channels(&self) -> [usize; 2] {
        let channels = self.mamba_num_heads * self.mamba_head_dim;
        [channels, channels + 2 * self.n_groups * self.ssm_state_size]
    }

    fn shape(&self) -> KvShape {
        KvShape { layers: self.count('*'), heads: self.num_key_value_heads, head_dim: self.head_dim }
    }

    pub fn sequence_bytes(&self, tokens: usize) -> usize {
        let [channels, convolved] = self.channels();
        let values = channels * self.ssm_state_size + convolved * (self.conv_kernel - 1);
        self.count('M') * values * size_of::<f32>() + context_bytes(self.shape(), tokens)
    }
}

pub struct Thinker<B: Backend> {
    config: Config,
    embeddings: B::Matrix,
    /// Weighs the embeddings of a prompt's token, of the last text and of the last function token.
    channels: Depthwise<B::Tensor>,
    from_encoder: B::Matrix,
    layers: Vec<Layer<B>>,
    norm: Norm<B::Tensor>,
    /// For the function channel, and for the text.
    heads: [B::Matrix; 2],
}

enum Layer<B: Backend> {
    Mamba(Mamba<B>),
    FeedForward(Block<B>),
    Attention(Block<B>),
}

struct Mamba<B: Backend> {
    /// Its first matrix gives `x`, `B` and `C`.
    block: Block<B>,
    /// `z` and `dt`.
    gates: B::Matrix,
    filters: Depthwise<B::Tensor>,
    scan: Scan<B::Tensor>,
    norm: Norm<B::Tensor>,
}

pub struct Memory<B: Backend> {
    /// For each Mamba layer, every slot's state and its rows for the convolution.
    carried: Vec<[B::Tensor; 2]>,
    pub cache: Cache<B>,
    batch: B::Batch,
    scratch: Scratch<B>,
    tensors: [B::Tensor; 3],
    indices: [B::Indices; 2],
}

impl<B: Backend> Mamba<B> {
    fn load(
        b: &mut B,
        config: &Config,
        (tensors, name): (&Tensors, &str),
        norm: Norm<B::Tensor>,
        precision: Precision,
    ) -> Result<Self> {
        let Config { hidden_size: width, mamba_num_heads: heads, n_groups: groups, conv_kernel: taps, .. } = *config;
        let [channels, convolved] = config.channels();
        let (all, rows) = (format!("{name}.in_proj.weight"), channels + convolved + heads);
        let part = |outputs| tensors.part(&all, [rows, width], outputs);
        let values = |part: &str, count: usize| tensors.values(&format!("{name}.{part}"), &[count]);
        let Weights { values: filters, bias, .. } = tensors.biased(&format!("{name}.conv1d"), &[convolved, 1, taps])?;
        let rates = values("A_log", heads)?.into_iter().map(f32::exp).collect();
        let constants = b.tensor(&[values("dt_bias", heads)?, rates, values("D", heads)?].concat(), heads);
        Ok(Self {
            block: Block::new(
                norm,
                tensors.matrix(b, &format!("{all}.inputs"), precision, || part(channels..rows - heads))?,
                tensors.stacked(b, (name, &[("out_proj", width)]), channels, Activation::None, precision)?,
            ),
            gates: tensors.matrix(b, &all, precision, || Ok(part(0..channels)?.stack(part(rows - heads..rows)?)))?,
            filters: Depthwise {
                weights: b.tensor(&depthwise_rows(&filters, &bias.unwrap_or_default(), taps), convolved),
                activation: Activation::Silu,
            },
            scan: Scan { constants, head_dim: config.mamba_head_dim, groups, state_size: config.ssm_state_size },
            norm: Norm {
                weight: b.tensor(&values("norm.weight", channels)?, channels / groups),
                bias: None,
                epsilon: config.layer_norm_epsilon,
            },
        })
    }
}

impl<B: Backend> Thinker<B> {
    pub fn new(b: &mut B, all: &super::Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let config @ &Config { hidden_size: width, vocab_size, intermediate_size: hidden, .. } = &all.thinker;
        config.check()?;
        let [queries, keys] = [config.num_attention_heads, config.num_key_value_heads].map(|own| own * config.head_dim);
        let norm = |b: &mut B, name: &str| tensors.rms_norm(b, name, width, config.layer_norm_epsilon);
        let mut layers = Vec::new();
        for (index, mixer) in config.hybrid_override_pattern.chars().enumerate() {
            let name = format!("stt_model.llm.layers.{index}.mixer");
            let norm = norm(b, &format!("stt_model.llm.layers.{index}.norm"))?;
            let mut matrix = |parts: &[(&str, usize)], inputs, activation| {
                tensors.stacked(b, (&name, parts), inputs, activation, precision)
            };
            layers.push(match mixer {
                'M' => Layer::Mamba(Mamba::load(b, config, (tensors, &name), norm, precision)?),
                '-' => Layer::FeedForward(Block::new(
                    norm,
                    matrix(&[("up_proj", hidden)], width, Activation::Relu2)?,
                    matrix(&[("down_proj", width)], hidden, Activation::None)?,
                )),
                '*' => Layer::Attention(Block::new(
                    norm,
                    matrix(&[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)], width, Activation::None)?,
                    matrix(&[("o_proj", width)], queries, Activation::None)?,
                )),
                other => bail!("the thinker has a layer {other:?}, and each must be M, - or *"),
            });
        }
        let mut table =
            |name| tensors.stacked(b, ("stt_model", &[(name, vocab_size)]), width, Activation::None, precision);
        let (embeddings, heads) = (table("embed_tokens")?, [table("function_head")?, table("lm_head")?]);
        let weights = Vec::from_iter(all.channel_weights.into_iter().chain([0.0]).flat_map(|own| vec![own; width]));
        Ok(Self {
            config: config.clone(),
            embeddings,
            channels: Depthwise { weights: b.tensor(&weights, width), activation: Activation::None },
            from_encoder: tensors.matrix(b, "proj", precision.at_least_int16(), || {
                let projection = tensors.biased("stt_model.perception.proj", &[width, all.encoder.d_model])?;
                Ok(projection.scaled(&vec![all.channel_weights[0]; width]))
            })?,
            layers,
            norm: norm(b, "stt_model.llm.norm_f")?,
            heads,
        })
    }

    pub fn memory(&self, b: &mut B, slots: usize, tokens: usize) -> Memory<B> {
        let (config, [channels, convolved]) = (&self.config, self.config.channels());
        let own = |_| {
            [zeros(b, slots, channels * config.ssm_state_size), zeros(b, slots * (config.conv_kernel - 1), convolved)]
        };
        let (carried, (batch, scratch, tensors, indices)) =
            ((0..config.count('M')).map(own).collect(), Default::default());
        Memory { carried, cache: Cache::new(b, config.shape(), slots, tokens), batch, scratch, tensors, indices }
    }

    /// Gives one slot and context all that another has read.
    pub fn copy(&self, b: &mut B, from: (usize, &Context), to: (usize, &mut Context), m: &mut Memory<B>) {
        m.cache.fork(from.1, to.1);
        for (part, rows) in [1, self.config.conv_kernel - 1].into_iter().enumerate() {
            for (slot, indices) in [from.0, to.0].into_iter().zip(&mut m.indices) {
                b.write_indices(&Vec::from_iter((slot * rows..(slot + 1) * rows).map(|row| row as u32)), indices);
            }
            for carried in &mut m.carried {
                b.gather(&carried[part], &m.indices[0], &mut m.tensors[0], false);
                b.scatter(&m.tensors[0], &m.indices[1], &mut carried[part]);
            }
        }
    }

    /// Reads more of a prompt, whose tokens stand in the place of sound.
    pub fn prefill(&self, b: &mut B, tokens: &[u32], slot: usize, context: &mut Context, m: &mut Memory<B>) {
        let taps = (0..tokens.len() as u32).flat_map(|index| [2 + index, 1, 1]);
        self.embed(b, &[&[PAD], tokens].concat(), taps, m);
        self.run(b, &[CarrySpan { rows: tokens.len(), slot, is_new: context.len == 0 }], &mut [context], m);
    }

    /// Reads a frame of each sequence, with its `last` text and function token. It takes the sampler's first two rounds,
    /// for the function channel and for the text.
    pub fn step(
        &self,
        b: &mut B,
        (encoded, last): (&B::Tensor, &[[u32; 2]]),
        (spans, contexts): (&[CarrySpan], &mut [&mut Context]),
        (sampler, drawn): (&mut B::Sampler, [&mut B::Indices; 2]),
        m: &mut Memory<B>,
    ) {
        self.embed(b, last.as_flattened(), (0..last.len() as u32).flat_map(|row| [0, 2 * row + 1, 2 * row + 2]), m);
        b.linear(encoded, &self.from_encoder, &mut m.tensors[0], Merge::ADD);
        self.run(b, &Vec::from_iter(spans.iter().map(|span| CarrySpan { is_new: false, ..*span })), contexts, m);
        let Scratch { spare, wide, .. } = &mut m.scratch;
        for (round, (head, drawn)) in self.heads.iter().zip(drawn).enumerate() {
            b.normed_linear(&m.tensors[0], &self.norm, spare, head, wide);
            b.draw(wide, sampler, round, 0, drawn);
        }
    }

    /// `taps` has three of `tokens` for each row, counted from one.
    fn embed(&self, b: &mut B, tokens: &[u32], taps: impl Iterator<Item = u32>, m: &mut Memory<B>) {
        b.write_indices(tokens, &mut m.indices[0]);
        b.write_indices(&Vec::from_iter(taps), &mut m.indices[1]);
        b.embed(&self.embeddings, &m.indices[0], &mut m.scratch.wide);
        b.depthwise(&m.scratch.wide, &self.channels, &m.indices[1], &mut m.tensors[0]);
    }

    fn run(&self, b: &mut B, spans: &[CarrySpan], contexts: &mut [&mut Context], m: &mut Memory<B>) {
        let Memory { carried, cache, batch, scratch: s, tensors: [x, gates, joined], indices: [taps, _] } = m;
        cache.extend(b, contexts, spans[0].rows, usize::MAX);
        cache.write_batch(b, None, batch);
        carried::write_taps(b, spans, self.config.conv_kernel, taps);
        let (mut mambas, mut attentions) = (0, 0);
        for layer in &self.layers {
            match layer {
                Layer::FeedForward(block) => block.feed_forward(b, x, s),
                Layer::Attention(block) => {
                    let own = ([attentions, self.config.num_attention_heads], &HeadPreparation::NONE);
                    block.attend(b, x, own, (batch, &mut cache.kv), s);
                    attentions += 1;
                }
                Layer::Mamba(mamba) => {
                    let [states, convolved] = &mut carried[mambas];
                    mamba.block.open(b, x, s);
                    b.normed_linear(x, &mamba.block.norm, &mut s.spare, &mamba.gates, gates);
                    carried::convolve(b, &s.wide, &mamba.filters, (spans, taps), [convolved, joined, &mut s.spare]);
                    b.scan([&s.spare, gates], &mamba.scan, spans, states, &mut s.inner);
                    b.norm_heads(&mut s.inner, &mamba.norm);
                    mamba.block.close(b, x, s);
                    mambas += 1;
                }
            }
        }
    }
}
