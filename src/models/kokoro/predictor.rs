//! The networks that read a clause's tokens: what is said, how long each token lasts, and each frame's pitch and energy.

use std::sync::Arc;

use anyhow::Result;

use super::Sizes;
use super::builder::{Block, Builder, EPSILON, LEAK};
use super::lstm::Lstm;
use super::op::Slot::{Kept, Source, Style, X, Y, Z};
use super::op::{Convolve, Kind, Rate};
use super::program::{Pass, Program};
use crate::compute::{Activation, Backend, KvShape};
use crate::models::tts::layer::spread_outputs;

pub const SYMBOLS: usize = 178;
const POSITIONS: usize = 512;
const ALBERT_EPSILON: f32 = 1e-12;
/// A token's frames are the sum of this many sigmoids.
pub const DURATION_LOGITS: usize = 50;

pub struct Predictor<B: Backend> {
    sizes: Sizes,
    text_embeddings: Vec<f32>,
    albert_embeddings: Vec<f32>,
    /// With the embedding of the only type of token.
    positions: Vec<f32>,
    /// From tokens to what the decoder reads of each.
    pub text: Program<B>,
    /// From tokens and a style to what the next two read of each.
    pub context: Program<B>,
    pub durations: Program<B>,
    /// From each frame's context to the pitch and energy of both its halves.
    pub curves: Program<B>,
}

impl<B: Backend> Predictor<B> {
    pub fn load(net: &mut Builder<B>) -> Result<Self> {
        let (graph, &Sizes { hidden, embedding, .. }) = (net.graph, net.sizes);
        let table = |name, rows| graph.tensor(&format!("encoder.bert.embeddings.{name}.weight"), &[rows, embedding]);
        let (positions, types) = (table("position_embeddings", POSITIONS)?, table("token_type_embeddings", 2)?);
        Ok(Self {
            sizes: *net.sizes,
            text_embeddings: graph.tensor("encoder.text_encoder.embedding.weight", &[SYMBOLS, hidden])?,
            albert_embeddings: table("word_embeddings", SYMBOLS)?,
            positions: positions.iter().zip(types[..embedding].iter().cycle()).map(|(a, b)| a + b).collect(),
            text: text(net)?,
            context: context(net)?,
            durations: durations(net)?,
            curves: curves(net)?,
        })
    }

    pub fn text_pass(&self, ids: &[usize]) -> Pass<B> {
        Pass::new(ids.len(), vec![rows(&self.text_embeddings, self.sizes.hidden, ids)])
    }

    pub fn context_pass(&self, ids: &[usize], style: &[f32]) -> Pass<B> {
        let mut embedded = rows(&self.albert_embeddings, self.sizes.embedding, ids);
        embedded.iter_mut().zip(&self.positions).for_each(|(value, position)| *value += position);
        Pass::new(ids.len(), vec![embedded, style.into()])
    }

    /// For the durations, with a context for each token, or for the curves, with one for each frame.
    pub fn styled_pass(&self, context: Vec<f32>, style: &[f32]) -> Pass<B> {
        Pass::new(context.len() / self.sizes.hidden, vec![context, style.into()])
    }
}

pub fn rows(table: &[f32], width: usize, indices: &[usize]) -> Vec<f32> {
    indices.iter().flat_map(|index| &table[index * width..][..width]).copied().collect()
}

fn text<B: Backend>(net: &mut Builder<B>) -> Result<Program<B>> {
    let (graph, width) = (net.graph, net.sizes.hidden);
    for index in 0..3 {
        let layer = format!("/encoder/text_encoder/cnn.{index}/cnn.{index}");
        let conv = net.layer(graph.conv(&format!("{layer}.0"), [width, width, 5])?, 1);
        net.push([X, Y], Kind::Conv(Convolve { leak: if index == 0 { 1.0 } else { LEAK }, ..conv }));
        let norm = net.layer_norm(&format!("{layer}.1"), width, EPSILON)?;
        net.push([Y, X], Kind::Norm(norm));
    }
    let mut lstm = Lstm::load(net.b, net.precision, graph, "/encoder/text_encoder/lstm", [width, 0])?;
    lstm.leak = LEAK;
    net.push([X, Y], Kind::Lstm(lstm));
    Ok(net.finish(&[(X, width)]))
}

fn context<B: Backend>(net: &mut Builder<B>) -> Result<Program<B>> {
    let Sizes { embedding, albert: width, hidden, style, .. } = *net.sizes;
    albert(net)?;
    net.conv([X, Y], net.graph.linear("/encoder/bert_encoder", "encoder.bert_encoder.bias", width, hidden)?, None);
    for index in [0, 2, 4] {
        let layer = |index: usize| format!("/encoder/predictor/text_encoder/lstms.{index}");
        net.styled_lstm([Y, X], &layer(index))?;
        let (norm, affine) =
            (net.layer_norm(&layer(index + 1), hidden, EPSILON)?, net.affine(&layer(index + 1), hidden)?);
        net.push([X, Z], Kind::Norm(norm));
        net.push([Z, Y], Kind::Modulate { affine, epsilon: None, leak: 1.0, waves: None });
    }
    Ok(net.finish(&[(X, embedding), (Style, style)]))
}

/// ALBERT (Lan et al., <https://arxiv.org/abs/1909.11942>), whose layers all have the same weights. It works on `X`.
fn albert<B: Backend>(net: &mut Builder<B>) -> Result<()> {
    let (graph, &Sizes { embedding, albert: width, heads, feed_forward, layers, .. }) = (net.graph, net.sizes);
    let linear = |name: &str, inputs, outputs| {
        let bias = format!("encoder.bert.encoder.{}.bias", name.replace('/', "."));
        graph.linear(&format!("/encoder/bert/encoder/{name}"), &bias, inputs, outputs)
    };
    let norm = net.layer_norm("/encoder/bert/embeddings/LayerNorm", embedding, ALBERT_EPSILON)?;
    net.push([X, Y], Kind::Norm(norm));
    net.conv([Y, X], linear("embedding_hidden_mapping_in", embedding, width)?, None);

    let layer = "albert_layer_groups.0/albert_layers.0";
    let attention = |name: &str| linear(&format!("{layer}/attention/{name}"), width, width);
    let [qkv, out, up, down] = [
        attention("query")?.stack(attention("key")?).stack(attention("value")?),
        attention("dense")?,
        linear(&format!("{layer}/ffn"), width, feed_forward)?.with(Activation::GeluTanh),
        linear(&format!("{layer}/ffn_output"), feed_forward, width)?,
    ]
    .map(|weights| net.layer(weights, 1));
    let mut norm = |name| net.layer_norm(&format!("/encoder/bert/encoder/{layer}/{name}"), width, ALBERT_EPSILON);
    let norms = [norm("attention/LayerNorm")?, norm("full_layer_layer_norm")?];
    let again = |conv: &Convolve<B>, plus| Kind::Conv(Convolve { layer: Arc::clone(&conv.layer), plus, ..*conv });
    for _ in 0..layers {
        net.push([X, Y], again(&qkv, None));
        net.push([Y, Z], Kind::Attend(KvShape { layers: 1, heads, head_dim: width / heads }));
        net.push([Z, Y], again(&out, Some(X)));
        net.push([Y, X], Kind::Norm(Arc::clone(&norms[0])));
        net.push([X, Y], again(&up, None));
        net.push([Y, Z], again(&down, Some(X)));
        net.push([Z, X], Kind::Norm(Arc::clone(&norms[1])));
    }
    Ok(())
}

fn durations<B: Backend>(net: &mut Builder<B>) -> Result<Program<B>> {
    let Sizes { hidden, style, .. } = *net.sizes;
    net.styled_lstm([X, Y], "/encoder/predictor/lstm")?;
    let bias = "encoder.predictor.duration_proj.linear_layer.bias";
    let logits = net.graph.linear("/encoder/predictor/duration_proj/linear_layer", bias, hidden, DURATION_LOGITS)?;
    net.conv([Y, Z], logits, None);
    Ok(net.finish(&[(X, hidden), (Style, style)]))
}

fn curves<B: Backend>(net: &mut Builder<B>) -> Result<Program<B>> {
    let Sizes { hidden, style, .. } = *net.sizes;
    let block = |inputs, outputs| Block { inputs, outputs, doubles_rate: inputs != outputs, joined: None };
    net.styled_lstm([X, Source], "/encoder/shared")?;
    for (col, curve) in ["F0", "N"].into_iter().enumerate() {
        net.rate = Rate::ONE;
        net.block([Source, X], &format!("/encoder/{curve}.0"), block(hidden, hidden))?;
        net.block([X, Y], &format!("/encoder/{curve}.1"), block(hidden, hidden / 2))?;
        net.block([Y, X], &format!("/encoder/{curve}.2"), block(hidden / 2, hidden / 2))?;
        let last = net.graph.conv(&format!("/encoder/{curve}_proj"), [1, hidden / 2, 1])?;
        net.conv([X, Kept], spread_outputs(&last, 2, |at| (at == col).then_some((0, 1.0))), (col > 0).then_some(Kept));
    }
    Ok(net.finish(&[(X, hidden), (Style, style)]))
}
