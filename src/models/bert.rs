//! A BERT sentence encoder, such as all-MiniLM-L6-v2, by which the planner matches a caller's words to functions.
//!
//! It is small, so it runs on the CPU thread that asks. Its texts recur at every turn, so their embeddings are cached.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use lru::LruCache;
use serde::Deserialize;
use tokenizers::Tokenizer;

use super::files::{Tensors, read_json};
use super::hub::{Checkpoint, HubError};
use super::tokenizer::read_tokenizer;
use crate::compute::{
    Activation, Attention, Backend, Cpu, KvShape, Layout, Merge, Norm, PAGE_TOKENS, PageTable, Precision,
};
use crate::config::{self, Config};
use crate::functions::{Similarity, WordsAlone};

/// Only the start of a longer text is read.
const MAX_CHARS: usize = 400;
const MAX_TOKENS: usize = 64;
const CACHED_TEXTS: NonZeroUsize = NonZeroUsize::new(8192).expect("it is not zero");

type Matrix = <Cpu as Backend>::Matrix;
type Tensor = <Cpu as Backend>::Tensor;

#[derive(Deserialize)]
struct Shape {
    model_type: String,
    hidden_act: String,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_hidden_layers: usize,
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f32,
}

/// Each half adds to its input, and then normalises the sum.
struct Layer {
    qkv: Matrix,
    out: Matrix,
    attended_norm: Norm<Tensor>,
    up: Matrix,
    down: Matrix,
    norm: Norm<Tensor>,
}

pub struct SentenceEncoder {
    shape: Shape,
    tokenizer: Tokenizer,
    words: Matrix,
    /// With the first token type added.
    positions: Vec<f32>,
    norm: Norm<Tensor>,
    layers: Vec<Layer>,
    cache: Mutex<LruCache<String, Arc<[f32]>>>,
}

/// The one that a config names.
pub fn similarity(config: &Config) -> Result<Arc<dyn Similarity>> {
    let name = &config.thinker.planner_model;
    if name.is_empty() || config.compute.random_weights {
        return Ok(Arc::new(WordsAlone));
    }
    let load = || SentenceEncoder::load(&Checkpoint::open(name)?, Precision::Int8);
    match load() {
        // A config that does not name it may be for a machine that has only the models that it does name.
        Err(error) if error.is::<HubError>() && *name == config::Thinker::default().planner_model => {
            tracing::warn!("requests will be matched to functions by their words alone, because {error}");
            Ok(Arc::new(WordsAlone))
        }
        loaded => Ok(Arc::new(loaded.with_context(|| format!("thinker.planner_model {name:?}"))?)),
    }
}

impl Shape {
    fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let shape: Self = read_json(&checkpoint.file("config.json")?).context("it must be a BERT sentence encoder")?;
        let Self { model_type, hidden_act, hidden_size, num_attention_heads, .. } = &shape;
        ensure!(model_type == "bert", "its model_type is {model_type:?}, and it must be bert");
        ensure!(hidden_act == "gelu", "its hidden_act is {hidden_act:?}, and it must be gelu");
        let is_sound = [32, 64].iter().any(|head| num_attention_heads.checked_mul(*head) == Some(*hidden_size));
        ensure!(is_sound && *hidden_size > 0 && shape.intermediate_size > 0, "its heads must be 32 or 64 wide");
        ensure!(shape.max_position_embeddings >= MAX_TOKENS && shape.type_vocab_size > 0, "it has too few positions");
        Ok(shape)
    }
}

impl SentenceEncoder {
    fn load(checkpoint: &Checkpoint, precision: Precision) -> Result<Self> {
        let (shape, tokenizer) = (Shape::read(checkpoint)?, read_tokenizer(checkpoint)?);
        let Shape { hidden_size: width, intermediate_size: hidden, layer_norm_eps: epsilon, .. } = shape;
        let (b, tensors) = (&mut Cpu::on_this_thread(), Tensors::open(checkpoint)?);
        let layer = |b: &mut Cpu, name: String| -> Result<Layer> {
            let mut linear = |parts: &[&str], outputs, inputs, activation| {
                let layers = Vec::from_iter(parts.iter().map(|part| (format!("{name}.{part}"), outputs)));
                tensors.joined(b, &layers, inputs, activation, precision)
            };
            let qkv = ["attention.self.query", "attention.self.key", "attention.self.value"];
            Ok(Layer {
                qkv: linear(&qkv, width, width, Activation::None)?,
                out: linear(&["attention.output.dense"], width, width, Activation::None)?,
                up: linear(&["intermediate.dense"], hidden, width, Activation::Gelu)?,
                down: linear(&["output.dense"], width, hidden, Activation::None)?,
                attended_norm: tensors.norm(b, &format!("{name}.attention.output.LayerNorm"), width, epsilon)?,
                norm: tensors.norm(b, &format!("{name}.output.LayerNorm"), width, epsilon)?,
            })
        };
        let table = |name: &str, rows| tensors.values(&format!("embeddings.{name}_embeddings.weight"), &[rows, width]);
        let (mut positions, types) =
            (table("position", shape.max_position_embeddings)?, table("token_type", shape.type_vocab_size)?);
        positions.truncate(MAX_TOKENS * width);
        positions.iter_mut().zip(types[..width].iter().cycle()).for_each(|(value, added)| *value += added);
        let layers = (0..shape.num_hidden_layers).map(|index| layer(b, format!("encoder.layer.{index}")));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            words: b.matrix(&tensors.linear("embeddings.word_embeddings", shape.vocab_size, width)?, precision),
            norm: tensors.norm(b, "embeddings.LayerNorm", width, epsilon)?,
            cache: Mutex::new(LruCache::new(CACHED_TEXTS)),
            shape,
            tokenizer,
            positions,
        })
    }

    fn embedding(&self, text: &str) -> Arc<[f32]> {
        let text = &text[..text.char_indices().nth(MAX_CHARS).map_or(text.len(), |(at, _)| at)];
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = cache().get(text) {
            return Arc::clone(known);
        }
        let mut tokens = self.tokenizer.encode(text, true).map(|own| own.get_ids().to_vec()).unwrap_or_default();
        tokens.retain(|token| (*token as usize) < self.shape.vocab_size);
        // The closing token stays.
        tokens.drain(tokens.len().min(MAX_TOKENS).saturating_sub(1)..tokens.len().saturating_sub(1));
        let embedding: Arc<[f32]> = if tokens.is_empty() { [].into() } else { self.encode(tokens).into() };
        cache().put(text.into(), Arc::clone(&embedding));
        embedding
    }

    /// The mean of the last layer's rows, at unit length.
    fn encode(&self, tokens: Vec<u32>) -> Vec<f32> {
        let (b, rows) = (&mut Cpu::on_this_thread(), tokens.len());
        let Shape { hidden_size: width, num_attention_heads: heads, .. } = self.shape;
        let [mut x, mut sum, mut wide, mut attended] = <[Tensor; 4]>::default();
        b.embed(&self.words, &tokens, &mut sum);
        let positions = b.tensor(&self.positions, width);
        b.gather(&positions, &Vec::from_iter(0..rows as u32), &mut sum, true);
        b.norm(&sum, &self.norm, Activation::None, &mut x, false);

        // No layer needs another's keys, so all of them use the same pages.
        let mut kv = b.kv(KvShape { layers: 1, heads, head_dim: width / heads }, rows.div_ceil(PAGE_TOKENS));
        let (mut layout, whole) = (Layout::default(), Attention { layer: 0, heads, causal: false, relative: None });
        layout.push(rows, &PageTable::contiguous(0, rows));
        for layer in &self.layers {
            b.linear(&x, &layer.qkv, &mut wide, Merge::SET);
            b.store_kv(&mut wide, None, &layout, &mut kv, 0);
            b.attend(&wide, &whole, &layout, &kv, &mut attended);
            b.linear(&attended, &layer.out, &mut sum, Merge::plus(&x));
            b.norm(&sum, &layer.attended_norm, Activation::None, &mut x, false);
            b.linear(&x, &layer.up, &mut wide, Merge::SET);
            b.linear(&wide, &layer.down, &mut sum, Merge::plus(&x));
            b.norm(&sum, &layer.norm, Activation::None, &mut x, false);
        }
        let total = Vec::from_iter((0..width).map(|column| x[column..].iter().step_by(width).sum::<f32>()));
        let length = total.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        total.into_iter().map(|value| value / length).collect()
    }
}

impl Similarity for SentenceEncoder {
    fn between(&self, first: &str, second: &str) -> f32 {
        self.embedding(first).iter().zip(&*self.embedding(second)).map(|(a, b)| a * b).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cosines are those of the model's own ONNX export, on onnxruntime.
    #[test]
    fn it_gives_what_onnxruntime_does() {
        let checkpoint = Checkpoint::open(&config::Thinker::default().planner_model).unwrap();
        let long = "Where is my parcel? ".repeat(500);
        for (precision, tolerance) in [(Precision::F32, 2e-3), (Precision::Int8, 0.02)] {
            let encoder = SentenceEncoder::load(&checkpoint, precision).unwrap();
            for (first, second, wanted) in [
                ("Where has my parcel got to?", "track a package", 0.4496),
                ("Where has my parcel got to?", "Book a table for dinner.", 0.0359),
                ("The café's tap is leaking, at 42 Elm Street!", "plumbing", 0.3559),
            ] {
                let found = encoder.between(first, second);
                assert!((found - wanted).abs() < tolerance, "{first}: {found}, and not {wanted}");
            }
            assert!(encoder.between(&long, "track a package") > encoder.between(&long, "") + 0.1);
        }
    }
}
