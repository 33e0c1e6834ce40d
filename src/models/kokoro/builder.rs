//! Makes a [`Program`] from a graph's weights, layer by layer.

use std::f32::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use anyhow::Result;

use super::Sizes;
use super::graph::Graph;
use super::lstm::Lstm;
use super::op::Slot::{Inner, Normed};
use super::op::{Convolve, Kind, Op, Rate, Slot};
use super::program::Program;
use crate::compute::{Activation, Backend, Depthwise, Norm, Precision, Weights};
use crate::models::tts::layer::{Convolution, Layer, spread_outputs};

pub const EPSILON: f32 = 1e-5;
pub const LEAK: f32 = 0.2;

pub struct Builder<'a, B: Backend> {
    pub b: &'a mut B,
    pub graph: &'a Graph,
    pub sizes: &'a Sizes,
    pub precision: Precision,
    /// That of the tensors that the next operation works on.
    pub rate: Rate,
    ops: Vec<Op<B>>,
}

/// A residual block with two adaptive norms.
#[derive(Clone, Copy)]
pub struct Block {
    pub inputs: usize,
    pub outputs: usize,
    pub doubles_rate: bool,
    /// A tensor of this width is added to the result. Its first `outputs` channels are zeros, so the two are joined.
    pub joined: Option<(Slot, usize)>,
}

impl<'a, B: Backend> Builder<'a, B> {
    pub fn new(b: &'a mut B, graph: &'a Graph, sizes: &'a Sizes, precision: Precision) -> Self {
        Self { b, graph, sizes, precision, rate: Rate::ONE, ops: Vec::new() }
    }

    /// Gives the operations so far, and starts again.
    pub fn finish(&mut self, inputs: &[(Slot, usize)]) -> Program<B> {
        self.rate = Rate::ONE;
        Program { inputs: inputs.into(), ops: std::mem::take(&mut self.ops) }
    }

    pub fn push(&mut self, path: [Slot; 2], kind: Kind<B>) {
        self.push_between(path, [self.rate; 2], kind);
    }

    pub fn push_between(&mut self, [from, to]: [Slot; 2], rates: [Rate; 2], kind: Kind<B>) {
        self.ops.push(Op { from, to, rates, kind });
    }

    /// A convolution that keeps its input's length.
    pub fn layer(&mut self, weights: Weights, dilation: usize) -> Convolve<B> {
        let activation = weights.activation;
        let layer = Layer::new(self.b, self.precision, Convolution { weights, dilation }, activation);
        Convolve { padding: layer.reach(), layer: Arc::new(layer), stride: 1, leak: 1.0, plus: None, unfolds: 1 }
    }

    pub fn conv(&mut self, path: [Slot; 2], weights: Weights, plus: Option<Slot>) {
        let conv = Convolve { plus, ..self.layer(weights, 1) };
        self.push(path, Kind::Conv(conv));
    }

    pub fn layer_norm(&mut self, layer: &str, width: usize, epsilon: f32) -> Result<Arc<Norm<B::Tensor>>> {
        let node = format!("{layer}/LayerNormalization");
        let mut part = |index| anyhow::Ok(self.b.tensor(&self.graph.input(&node, index, &[width])?, width));
        Ok(Arc::new(Norm { weight: part(1)?, bias: Some(part(2)?), epsilon }))
    }

    pub fn affine(&mut self, norm: &str, width: usize) -> Result<B::Matrix> {
        Ok(self.b.matrix(&self.graph.affine(norm, self.sizes.style, width)?, self.precision))
    }

    /// One that reads the style beside its input.
    pub fn styled_lstm(&mut self, path: [Slot; 2], layer: &str) -> Result<()> {
        let lstm = Lstm::load(self.b, self.precision, self.graph, layer, [self.sizes.hidden, self.sizes.style])?;
        self.push(path, Kind::Lstm(lstm));
        Ok(())
    }

    pub fn block(&mut self, [from, to]: [Slot; 2], name: &str, block: Block) -> Result<()> {
        let (Block { inputs, outputs, doubles_rate, joined }, graph) = (block, self.graph);
        let width = joined.map_or(outputs, |(_, width)| width);
        // The block's result is the sum of two paths, over the root of two.
        let last =
            |weights: &Weights| spread_outputs(weights, width, |at| (at < outputs).then_some((at, FRAC_1_SQRT_2)));
        let shortcut = last(&match inputs == outputs {
            true => identity(inputs),
            false => graph.unbiased_conv(&format!("{name}/conv1x1"), [outputs, inputs, 1])?,
        });
        let unfolds = if doubles_rate { 2 } else { 1 };
        let shortcut = if doubles_rate { shortcut.clone().stack(shortcut) } else { shortcut };
        let shortcut = Convolve { plus: joined.map(|(slot, _)| slot), unfolds, ..self.layer(shortcut, 1) };
        self.push([from, to], Kind::Conv(shortcut));

        self.leaky_norm([from, if doubles_rate { Inner } else { Normed }], &format!("{name}/norm1"), inputs)?;
        if doubles_rate {
            let node = format!("{name}/pool/ConvTranspose");
            let (kernel, bias) = (graph.input(&node, 1, &[inputs, 1, 3])?, graph.input(&node, 2, &[inputs])?);
            let rows = Vec::from_iter((0..3).flat_map(|tap| kernel[tap..].iter().step_by(3)).copied().chain(bias));
            let filters = Depthwise { weights: self.b.tensor(&rows, inputs), activation: Activation::None };
            let rates = [self.rate, Rate::of(2 * self.rate.per)];
            self.push_between([Inner, Normed], rates, Kind::Double(filters));
            self.rate = rates[1];
        }
        self.conv([Normed, Inner], graph.conv(&format!("{name}/conv1"), [outputs, inputs, 3])?, None);
        self.leaky_norm([Inner, Normed], &format!("{name}/norm2"), outputs)?;
        self.conv([Normed, to], last(&graph.conv(&format!("{name}/conv2"), [outputs, outputs, 3])?), Some(to));
        Ok(())
    }

    fn leaky_norm(&mut self, path: [Slot; 2], norm: &str, width: usize) -> Result<()> {
        let affine = self.affine(norm, width)?;
        self.push(path, Kind::Modulate { affine, epsilon: Some(EPSILON), leak: LEAK, waves: None });
        Ok(())
    }
}

pub fn identity(width: usize) -> Weights {
    let values = (0..width * width).map(|at| f32::from(at / width == at % width)).collect();
    Weights { values, bias: None, inputs: width, taps: 1, activation: Activation::None }
}
