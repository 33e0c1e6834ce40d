//! The layers of a decoder, between its embeddings and its head.

use anyhow::Result;
use derive_where::derive_where;

use super::Config;
use super::config::Experts;
use super::fused_experts::FusedExperts;
use crate::compute::{
    Activation, Attention, Backend, HeadPreparation, Layout, Merge, Mixture, Norm, Precision, Weights,
};
use crate::models::embeddings::Position;
use crate::models::files::Tensors;

pub struct Decoder<B: Backend> {
    pub config: Config,
    layers: Vec<Layer<B>>,
    pub norm: Norm<B::Tensor>,
}

struct Layer<B: Backend> {
    attention_norm: Norm<B::Tensor>,
    qkv: B::Matrix,
    head_norms: Option<Norm<B::Tensor>>,
    out: B::Matrix,
    mlp_norm: Norm<B::Tensor>,
    mlp: Mlp<B>,
}

enum Mlp<B: Backend> {
    Plain { gate_and_up: B::Matrix, down: B::Matrix },
    Routed { router: B::Matrix, mixture: Mixture<B::Experts> },
}

/// The memory of a pass through the layers.
#[derive_where(Default)]
pub struct Pass<B: Backend> {
    /// The input, with a row for each token.
    pub x: B::Tensor,
    /// The output for the wanted rows, before the last norm.
    pub out: B::Tensor,
    pub normed: B::Tensor,
    wanted: B::Indices,
    wants_any: bool,
    batch: B::Batch,
    angles: Vec<f32>,
    rotary: B::Tensor,
    wide: B::Tensor,
    attended: B::Tensor,
}

impl<B: Backend> Decoder<B> {
    pub fn load(b: &mut B, config: Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let layer = |index| Layer::load(b, &Source { tensors, config: &config, index, precision });
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        let norm = tensors.rms_norm(b, &format!("{}.norm", config.prefix), config.width, config.epsilon)?;
        Ok(Self { config, layers, norm })
    }

    /// Tells the device of the next pass. This cannot be part of a padded step.
    pub fn prepare(
        &self,
        b: &mut B,
        layout: &Layout,
        positions: impl Iterator<Item = Position>,
        wanted: &[u32],
        s: &mut Pass<B>,
    ) {
        s.angles.clear();
        positions.for_each(|position| self.config.rotary.extend(&mut s.angles, position));
        b.write(&s.angles, self.config.head_dim, &mut s.rotary);
        b.write_batch(layout, &mut s.batch);
        b.write_indices(wanted, &mut s.wanted);
        s.wants_any = !wanted.is_empty();
    }

    /// Adds the rows to their sequences' pages. `between` is given the rows between each two layers, and how many
    /// layers they have passed.
    pub fn run(
        &self,
        b: &mut B,
        kv: &mut B::Kv,
        s: &mut Pass<B>,
        mut between: impl FnMut(&mut B, usize, &mut B::Tensor),
    ) {
        let (mut x, mut out) = (&mut s.x, Some(&mut s.out));
        for (index, layer) in self.layers.iter().enumerate() {
            let is_last = index + 1 == self.layers.len();
            if index > 0 {
                between(b, index, x);
            }
            b.normed_linear(x, &layer.attention_norm, &mut s.normed, &layer.qkv, &mut s.wide);
            let rotary = (!self.config.unrotated_layers.contains(&index)).then_some(&s.rotary);
            let preparation = HeadPreparation { norm: layer.head_norms.as_ref(), rotary };
            if is_last && !s.wants_any {
                return b.prepare_and_store(&mut s.wide, &preparation, &s.batch, kv, index);
            }
            let attention = Attention { layer: index, heads: self.config.heads, causal: true, relative: None };
            b.self_attend(&mut s.wide, &preparation, &attention, (&s.batch, kv), &mut s.attended);
            b.linear(&s.attended, &layer.out, x, Merge::ADD);
            if let Some(out) = out.take_if(|_| is_last) {
                // No later layer reads the other rows.
                b.gather(x, &s.wanted, out, false);
                x = out;
            }
            match &layer.mlp {
                Mlp::Plain { gate_and_up, down } => {
                    b.normed_linear(x, &layer.mlp_norm, &mut s.normed, gate_and_up, &mut s.wide);
                    b.linear(&s.wide, down, x, Merge::ADD);
                }
                Mlp::Routed { router, mixture } => {
                    b.norm(x, &layer.mlp_norm, Activation::None, &mut s.normed, false);
                    b.linear(&s.normed, router, &mut s.wide, Merge::SET);
                    b.mix_experts(&s.normed, &s.wide, mixture, x);
                }
            }
        }
    }
}

/// Where one layer's weights come from.
struct Source<'a> {
    tensors: &'a Tensors,
    config: &'a Config,
    index: usize,
    precision: Precision,
}

impl Source<'_> {
    fn name(&self, part: &str) -> String {
        format!("{}.layers.{}.{part}", self.config.prefix, self.index)
    }

    fn gate_and_up<B: Backend>(&self, b: &mut B, mlp: &str, hidden: usize) -> Result<B::Matrix> {
        let layers = ["gate", "up"].map(|part| (self.name(&format!("{mlp}.{part}_proj")), hidden));
        self.tensors.joined(b, &layers, self.config.width, Activation::SwiGlu, self.precision)
    }

    /// A layer whose output is added to the residual stream.
    fn closing<B: Backend>(&self, b: &mut B, part: &str, inputs: usize) -> Result<B::Matrix> {
        let (&Self { tensors, config, precision, .. }, layer) = (self, self.name(part));
        let Some((half, _)) = part.split_once('.').filter(|_| config.scales_layers) else {
            return tensors.joined(b, &[(layer, config.width)], inputs, Activation::None, precision);
        };
        tensors.matrix(b, &layer, precision, || {
            let scales = tensors.values(&self.name(&format!("{half}_layer_scale.scale")), &[config.width])?;
            Ok(tensors.linear(&layer, config.width, inputs)?.scaled(&scales))
        })
    }

    /// The one norm of the queries and the one of the keys, repeated for each head.
    fn head_norms<B: Backend>(&self, b: &mut B) -> Result<Norm<B::Tensor>> {
        let Config { heads, kv_heads, head_dim, epsilon, .. } = *self.config;
        let weight =
            |part: &str| self.tensors.values(&self.name(&format!("self_attn.{part}_norm.weight")), &[head_dim]);
        let weights = [weight("q")?.repeat(heads), weight("k")?.repeat(kv_heads)].concat();
        Ok(Norm { weight: b.tensor(&weights, head_dim), bias: None, epsilon })
    }

    /// One wide expert is the sum of several that each have a share of its hidden units.
    fn shared_expert(&self, hidden: usize, parts: usize) -> Result<Vec<[Weights; 2]>> {
        let (width, whole) = (self.config.width, hidden * parts);
        let read = |part: &str, shape: [usize; 2]| {
            self.tensors.values(&self.name(&format!("mlp.shared_expert.{part}_proj.weight")), &shape)
        };
        let (gate, up, down) =
            (read("gate", [whole, width])?, read("up", [whole, width])?, read("down", [width, whole])?);
        let layer = |values, inputs, activation| Weights { values, bias: None, inputs, taps: 1, activation };
        let part = |part: usize| {
            let first = [&gate, &up].into_iter().flat_map(|all| all.chunks(hidden * width).nth(part)).flatten();
            let second = down.chunks(hidden).skip(part).step_by(parts).flatten();
            [
                layer(first.copied().collect(), width, Activation::SwiGlu),
                layer(second.copied().collect(), hidden, Activation::None),
            ]
        };
        Ok((0..parts).map(part).collect())
    }

    fn experts<B: Backend>(&self, b: &mut B, &Experts { routing, hidden, are_fused, .. }: &Experts) -> Result<Mlp<B>> {
        let (mut up, mut down) = (Vec::new(), Vec::new());
        let fused = are_fused.then(|| {
            FusedExperts::new(self.tensors, &self.name("mlp.experts"), routing.experts, self.config.width, hidden)
        });
        for index in 0..routing.experts {
            let expert = format!("mlp.experts.{index}");
            let [first, second] = match &fused {
                Some(fused) => fused.load(b, index, self.precision)?,
                None => {
                    [self.gate_and_up(b, &expert, hidden)?, self.closing(b, &format!("{expert}.down_proj"), hidden)?]
                }
            };
            up.push(first);
            down.push(second);
        }
        if routing.shared > 0 {
            for [first, second] in self.shared_expert(hidden, routing.shared)? {
                up.push(b.matrix(&first, self.precision));
                down.push(b.matrix(&second, self.precision));
            }
        }
        // It is small, and a rounded score would choose another expert.
        let mut scores = vec![(self.name("mlp.gate"), routing.experts)];
        scores.extend((routing.shared > 0).then(|| (self.name("mlp.shared_expert_gate"), 1)));
        let router =
            self.tensors.joined(b, &scores, self.config.width, Activation::None, self.precision.at_least_f32())?;
        Ok(Mlp::Routed { router, mixture: Mixture { up: b.experts(up), down: b.experts(down), routing } })
    }
}

impl<B: Backend> Layer<B> {
    fn load(b: &mut B, source: &Source) -> Result<Self> {
        let Source { tensors, config, precision, .. } = *source;
        let Config { width, hidden, epsilon, .. } = *config;
        let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let qkv = [("q", queries), ("k", keys), ("v", keys)]
            .map(|(part, outputs)| (source.name(&format!("self_attn.{part}_proj")), outputs));
        Ok(Self {
            attention_norm: tensors.rms_norm(b, &source.name("input_layernorm"), width, epsilon)?,
            qkv: tensors.joined(b, &qkv, width, Activation::None, precision)?,
            head_norms: config.norms_heads.then(|| source.head_norms(b)).transpose()?,
            out: source.closing(b, "self_attn.o_proj", queries)?,
            mlp_norm: tensors.rms_norm(b, &source.name("post_attention_layernorm"), width, epsilon)?,
            mlp: match config.experts.as_ref().filter(|experts| experts.layers.contains(&source.index)) {
                Some(experts) => source.experts(b, experts)?,
                None => Mlp::Plain {
                    gate_and_up: source.gate_and_up(b, "mlp", hidden)?,
                    down: source.closing(b, "mlp.down_proj", hidden)?,
                },
            },
        })
    }
}
