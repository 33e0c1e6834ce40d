//! The two halves of a pre-norm transformer layer, as Whisper and the other encoders have them.

use anyhow::Result;
use derive_where::derive_where;

use crate::compute::{Activation, Attention, Backend, HeadPreparation, KvShape, Merge, Norm, Precision};
use crate::models::files::Tensors;

pub type Layer<B> = (SelfAttention<B>, FeedForward<B>);

/// What the layers of one stack have in common.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    pub tensors: &'a Tensors,
    pub width: usize,
    pub hidden: usize,
    pub epsilon: f32,
    pub activation: Activation,
    pub precision: Precision,
}

impl Stack<'_> {
    /// The projections of an attention with these names, as one matrix.
    pub fn projections<B: Backend>(&self, b: &mut B, attention: &str, names: &[&str]) -> Result<B::Matrix> {
        let layers: Vec<_> = names.iter().map(|name| (format!("{attention}.{name}_proj"), self.width)).collect();
        self.tensors.joined(b, &layers, self.width, Activation::None, self.precision)
    }
}

/// Nothing in it outlasts a step.
#[derive_where(Default)]
pub struct Scratch<B: Backend> {
    pub normed: B::Tensor,
    pub wide: B::Tensor,
    pub attended: B::Tensor,
    pub indices: B::Indices,
    /// For an output that attends.
    pub kv: LayerKv<B>,
}

/// One layer's keys and values, with its number of pages.
#[derive_where(Default)]
pub struct LayerKv<B: Backend>(Option<(B::Kv, usize)>);

impl<B: Backend> LayerKv<B> {
    /// What it held is lost if it has to grow.
    pub fn reserve(&mut self, b: &mut B, [heads, width]: [usize; 2], pages: usize) -> &mut B::Kv {
        self.0.take_if(|(_, own)| *own < pages);
        &mut self.0.get_or_insert_with(|| (b.kv(KvShape { layers: 1, heads, head_dim: width / heads }, pages), pages)).0
    }

    pub fn get(&mut self) -> Option<&mut B::Kv> {
        self.0.as_mut().map(|(kv, _)| kv)
    }
}

pub struct SelfAttention<B: Backend> {
    norm: Norm<B::Tensor>,
    qkv: B::Matrix,
    out: B::Matrix,
}

impl<B: Backend> SelfAttention<B> {
    pub fn load(b: &mut B, stack: Stack, norm: &str, attention: &str) -> Result<Self> {
        Ok(Self {
            norm: stack.tensors.norm(b, norm, stack.width, stack.epsilon)?,
            qkv: stack.projections(b, attention, &["q", "k", "v"])?,
            out: stack.projections(b, attention, &["out"])?,
        })
    }

    /// From a checkpoint that has already joined the three projections.
    pub fn load_joined(b: &mut B, stack: Stack, norm: &str, attention: &str) -> Result<Self> {
        let Stack { tensors, width, epsilon, precision, .. } = stack;
        let mut layer = |name: &str, outputs| {
            tensors.joined(b, &[(format!("{attention}.{name}"), outputs)], width, Activation::None, precision)
        };
        Ok(Self {
            qkv: layer("qkv", 3 * width)?,
            out: layer("proj", width)?,
            norm: tensors.norm(b, norm, width, epsilon)?,
        })
    }

    pub fn add_to(
        &self,
        b: &mut B,
        x: &mut B::Tensor,
        attention: &Attention<B::Tensor>,
        batch: &B::Batch,
        kv: &mut B::Kv,
        s: &mut Scratch<B>,
    ) {
        self.project(b, x, &mut s.normed, &mut s.wide);
        b.self_attend(&mut s.wide, &HeadPreparation::NONE, attention, (batch, kv), &mut s.attended);
        self.merge(b, x, s);
    }

    /// Each row of `out` is a query, a key and a value.
    pub fn project(&self, b: &mut B, x: &B::Tensor, normed: &mut B::Tensor, out: &mut B::Tensor) {
        b.normed_linear(x, &self.norm, normed, &self.qkv, out);
    }

    pub fn merge(&self, b: &mut B, x: &mut B::Tensor, s: &Scratch<B>) {
        b.linear(&s.attended, &self.out, x, Merge::ADD);
    }
}

pub struct FeedForward<B: Backend> {
    norm: Norm<B::Tensor>,
    up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> FeedForward<B> {
    pub fn load(b: &mut B, stack: Stack, norm: &str, layer: &str) -> Result<Self> {
        Self::load_named(b, stack, norm, ["fc1", "fc2"].map(|part| format!("{layer}.{part}")))
    }

    pub fn load_named(b: &mut B, stack: Stack, norm: &str, [up, down]: [String; 2]) -> Result<Self> {
        let Stack { tensors, width, hidden, epsilon, activation, precision } = stack;
        Ok(Self {
            norm: tensors.norm(b, norm, width, epsilon)?,
            up: tensors.joined(b, &[(up, hidden)], width, activation, precision)?,
            down: tensors.joined(b, &[(down, width)], hidden, Activation::None, precision)?,
        })
    }

    pub fn add_to(&self, b: &mut B, x: &mut B::Tensor, s: &mut Scratch<B>) {
        b.normed_linear(x, &self.norm, &mut s.normed, &self.up, &mut s.wide);
        b.linear(&s.wide, &self.down, x, Merge::ADD);
    }
}
