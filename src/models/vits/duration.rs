//! The stochastic duration predictor: noise goes backwards through spline flows, and comes out as lengths.

use anyhow::{Result, ensure};

use super::Scratch;
use super::graph::{Graph, MEAN, SCALE};
use crate::compute::{Activation, Backend, Merge, Norm, Precision};
use crate::models::tts::layer::{Layer, spread_inputs, spread_outputs};

const SPLINE_BOUND: f32 = 5.0;

pub struct DurationPredictor<B: Backend> {
    condition: Stack<B>,
    /// Each with the column of the noise that it changes, given the other.
    flows: Vec<(Stack<B>, usize)>,
    mean: f32,
    scale: f32,
}

/// Depthwise-separable convolutions between two projections.
struct Stack<B: Backend> {
    pre: Layer<B>,
    blocks: Vec<Block<B>>,
    post: Layer<B>,
}

impl<B: Backend> DurationPredictor<B> {
    pub fn load(b: &mut B, precision: Precision, graph: &Graph, text_width: usize) -> Result<Self> {
        let pre = graph.linear("dp.pre", text_width, None)?;
        let width = pre.outputs();
        let condition = Stack {
            pre: Layer::linear(b, precision, pre),
            blocks: load_blocks(b, precision, graph, "dp", width)?,
            post: Layer::linear(b, precision, graph.linear("dp.proj", width, Some(width))?),
        };
        // The two columns swap before each flow. Inference leaves out the first flow of training.
        let mut flow = |(index, changed): (u8, usize)| {
            let name = format!("dp.flows.{index}");
            let pre = graph.linear(&format!("{name}.pre"), 1, Some(width))?;
            let knots = graph.linear(&format!("{name}.proj"), width, None)?;
            let (count, bins) = (knots.outputs(), (knots.outputs() + 1) / 3);
            ensure!(bins > 1 && count == 3 * bins - 1, "{name} does not describe a spline");
            let scale = |knot: usize| if knot < 2 * bins { (width as f32).sqrt().recip() } else { 1.0 };
            let stack = Stack {
                pre: Layer::linear(b, precision, spread_inputs(&pre, 2, |column| (column != changed).then_some(0))),
                blocks: load_blocks(b, precision, graph, &name, width)?,
                post: Layer::linear(b, precision, spread_outputs(&knots, count, |knot| Some((knot, scale(knot))))),
            };
            Ok((stack, changed))
        };
        Ok(Self {
            flows: [(7, 0), (5, 1), (3, 0)].into_iter().map(&mut flow).collect::<Result<_>>()?,
            condition,
            mean: graph.tensor::<2>(MEAN)?.0[0],
            scale: graph.tensor::<2>(SCALE)?.0[0],
        })
    }

    /// For one id.
    pub fn flops(&self) -> usize {
        self.condition.flops() + self.flows.iter().map(|(flow, _)| flow.flops()).sum::<usize>()
    }

    /// The length in frames of each id whose hidden state is in `s.x`, from two values of noise for each.
    pub fn predict(&self, b: &mut B, lengths: &[usize], noise: &[f32], s: &mut Scratch<B>) -> Vec<f32> {
        let [condition, knots, z, scratch @ ..] = &mut s.tensors;
        b.write(noise, 2, z);
        self.condition.apply(b, &s.x, lengths, Merge::SET, condition, scratch);
        for (flow, changed) in &self.flows {
            flow.apply(b, z, lengths, Merge::plus(condition), knots, scratch);
            b.invert_spline(knots, SPLINE_BOUND, z, *changed);
        }
        b.read(z, &mut s.host);
        s.host.iter().step_by(2).map(|z| ((z - self.mean) * self.scale).exp()).collect()
    }
}

impl<B: Backend> Stack<B> {
    fn flops(&self) -> usize {
        self.pre.flops + self.blocks.iter().flatten().map(|(layer, _)| layer.flops).sum::<usize>() + self.post.flops
    }

    fn apply(
        &self,
        b: &mut B,
        input: &B::Tensor,
        lengths: &[usize],
        condition: Merge<B::Tensor>,
        out: &mut B::Tensor,
        [x, convolved, normed]: &mut [B::Tensor; 3],
    ) {
        self.pre.apply(b, input, lengths, x, condition);
        for [(depthwise, first_norm), (pointwise, second_norm)] in &self.blocks {
            depthwise.apply(b, x, lengths, convolved, Merge::SET);
            b.norm(convolved, first_norm, Activation::Gelu, normed, false);
            pointwise.apply(b, normed, lengths, convolved, Merge::SET);
            b.norm(convolved, second_norm, Activation::Gelu, x, true);
        }
        self.post.apply(b, x, lengths, out, Merge::SET);
    }
}

type Block<B> = [(Layer<B>, Norm<<B as Backend>::Tensor>); 2];

fn load_blocks<B: Backend>(
    b: &mut B,
    precision: Precision,
    graph: &Graph,
    stack: &str,
    width: usize,
) -> Result<Vec<Block<B>>> {
    let norms = format!("{stack}.convs.norms");
    let block = |index: usize| {
        // As a dense layer with one diagonal: too small a share of the work to earn an operation of its own.
        let mut depthwise = graph.conv(&format!("{stack}.convs.convs_sep.{index}"), 1, Some(width))?;
        let weights = &mut depthwise.weights;
        let mut dense = vec![0.0; weights.values.len() * width];
        for (row, &value) in weights.values.iter().enumerate() {
            dense[row * width + row / weights.taps] = value;
        }
        (weights.values, weights.inputs) = (dense, width);
        let pointwise = graph.linear(&format!("{stack}.convs.convs_1x1.{index}"), width, Some(width))?;
        Ok([
            (
                Layer::new(b, precision, depthwise, Activation::None),
                graph.norm(b, &format!("{norms}_1.{index}"), width)?,
            ),
            (Layer::linear(b, precision, pointwise), graph.norm(b, &format!("{norms}_2.{index}"), width)?),
        ])
    };
    (0..graph.count(|index| format!("{stack}.convs.convs_sep.{index}"))).map(block).collect()
}
