//! Gemma's layers, which the talker, its head and its spelling all have.

use anyhow::Result;

use crate::compute::{Activation, Backend, Norm, Precision};
use crate::models::files::Tensors;
use crate::models::transformer::Block;

pub const EPSILON: f32 = 1e-6;
/// Attention's scores are divided by this, whatever a head's width.
pub const SCORE_DIVISOR: f32 = 16.0;

#[derive(Clone, Copy)]
pub struct Gemma<'a> {
    pub tensors: &'a Tensors,
    pub width: usize,
    pub precision: Precision,
}

impl Gemma<'_> {
    /// A norm's are stored less one.
    pub fn gains(&self, name: &str, count: usize) -> Result<Vec<f32>> {
        Ok(self.tensors.values(&format!("{name}.weight"), &[count])?.into_iter().map(|gain| 1.0 + gain).collect())
    }

    pub fn norm<B: Backend>(&self, b: &mut B, name: &str) -> Result<Norm<B::Tensor>> {
        Ok(Norm { weight: b.tensor(&self.gains(name, self.width)?, self.width), bias: None, epsilon: EPSILON })
    }

    pub fn matrix<B: Backend>(
        &self,
        b: &mut B,
        prefix: &str,
        layers: &[(&str, usize)],
        inputs: usize,
    ) -> Result<B::Matrix> {
        self.tensors.stacked(b, (prefix, layers), inputs, Activation::None, self.precision)
    }

    /// With the names of the norms before and after it.
    pub fn attention<B: Backend>(
        &self,
        b: &mut B,
        layer: &str,
        [before, after]: [&str; 2],
        [queries, keys]: [usize; 2],
    ) -> Result<Block<B>> {
        let own = format!("{layer}.self_attn");
        Ok(Block {
            norm: self.norm(b, &format!("{layer}.{before}"))?,
            first: self.matrix(b, &own, &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)], self.width)?,
            last: self.matrix(b, &own, &[("o_proj", self.width)], queries)?,
            post_norm: Some(self.norm(b, &format!("{layer}.{after}"))?),
        })
    }

    /// The same.
    pub fn feed_forward<B: Backend>(
        &self,
        b: &mut B,
        layer: &str,
        [before, after]: [&str; 2],
        hidden: usize,
    ) -> Result<Block<B>> {
        let parts = [("mlp.gate_proj", hidden), ("mlp.up_proj", hidden)];
        Ok(Block {
            norm: self.norm(b, &format!("{layer}.{before}"))?,
            first: self.tensors.stacked(b, (layer, &parts), self.width, Activation::GeGlu, self.precision)?,
            last: self.matrix(b, layer, &[("mlp.down_proj", self.width)], hidden)?,
            post_norm: Some(self.norm(b, &format!("{layer}.{after}"))?),
        })
    }
}
