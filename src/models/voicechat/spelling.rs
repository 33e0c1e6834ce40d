//! What the talker reads of each token of text. That depends on nothing but the token's characters, so it is worked out
//! for the whole vocabulary at loading, and a step only looks it up.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use rayon::prelude::*;
use serde_json::Value;

use super::channels::PAD;
use super::gemma::{Gemma, SCORE_DIVISOR};
use super::talker::{Config, FEED_FORWARD_NORMS};
use crate::compute::{Activation, Backend, Depthwise, Merge, Norm, Shape};
use crate::models::carried::zeros;
use crate::models::llama::Rotary;
use crate::models::transformer::{Block, Scratch};

const NAME: &str = "tts_model.tts_model.embed_subword";
const SOFT_CAP: f32 = 50.0;
/// About this many characters go through the layer at once.
const CHUNK: usize = 2048;
/// A byte-level vocabulary's.
const USUAL_CHARACTERS: usize = 256;

/// One bidirectional layer of T5Gemma.
struct Speller<B: Backend> {
    characters: B::Tensor,
    attention: Block<B>,
    feed_forward: Block<B>,
    norm: Norm<B::Tensor>,
    projection: B::Matrix,
    /// Two tables, each with the row that every token takes of it.
    flags: Vec<(B::Tensor, Vec<u32>)>,
}

/// A row for each of `tokens`, after `last`, and one more for padding whose characters are not read.
pub fn table<B: Backend>(
    b: &mut B,
    gemma: Gemma,
    config: &Config,
    tokens: &[String],
    last: &B::Matrix,
) -> Result<B::Tensor> {
    let letters = tokens.iter().filter_map(|token| token.chars().next().filter(|only| only.len_utf8() == token.len()));
    let alphabet: HashMap<char, u32> = letters.zip(0..).collect();
    let count = if gemma.tensors.is_survey() { USUAL_CHARACTERS } else { alphabet.len() };
    let speller = Speller::load(b, gemma, config, [count + 1, tokens.len()])?;
    if gemma.tensors.is_survey() {
        return Ok(B::Tensor::default());
    }
    let mut by_length: BTreeMap<usize, Vec<(u32, Vec<u32>)>> = BTreeMap::new();
    for (row, token) in (0..).zip(tokens.iter().map(String::as_str).chain([""])) {
        let spelling = Vec::from_iter(token.chars().filter_map(|letter| alphabet.get(&letter)).copied());
        by_length.entry(spelling.len()).or_default().push((row, spelling));
    }
    let (mut s, [mut x, mut out], mut indices) =
        (Scratch::default(), <[B::Tensor; 2]>::default(), B::Indices::default());
    let (mut table, mut projected) = (zeros(b, tokens.len() + 1, gemma.width), Vec::new());
    speller.attention.open(b, &speller.characters, &mut s);
    b.read(&s.wide, &mut projected);
    let (rotary, mut angles) = (Rotary::new(config.head_dim, 1e4, &Value::Null)?, Vec::new());
    (0..*by_length.keys().last().unwrap_or(&0)).for_each(|place| rotary.extend(&mut angles, [place as f32; 3]));

    for (&length, all) in &by_length {
        for chunk in all.chunks(CHUNK.div_ceil(length.max(1))) {
            if length == 0 {
                out = zeros(b, chunk.len(), gemma.width);
            } else {
                let attend = |(_, spelling): &(u32, Vec<u32>)| attend(config, &projected, &angles, spelling);
                let attended: Vec<f32> = chunk.par_iter().flat_map_iter(attend).collect();
                b.write(&attended, config.num_attention_heads * config.head_dim, &mut s.inner);
                b.write_indices(&Vec::from_iter(chunk.iter().flat_map(|(_, own)| own).copied()), &mut indices);
                b.gather(&speller.characters, &indices, &mut x, false);
                speller.attention.close(b, &mut x, &mut s);
                speller.feed_forward.feed_forward(b, &mut x, &mut s);
                speller.mean(b, &x, [chunk.len(), length], &mut s, &mut out);
            }
            for (embeddings, flags) in &speller.flags {
                let flag =
                    |(row, _): &(u32, _)| flags[if (*row as usize) < tokens.len() { *row } else { PAD } as usize];
                b.write_indices(&Vec::from_iter(chunk.iter().map(flag)), &mut indices);
                b.gather(embeddings, &indices, &mut out, true);
            }
            b.linear(&out, last, &mut x, Merge::SET);
            b.write_indices(&Vec::from_iter(chunk.iter().map(|(row, _)| *row)), &mut indices);
            b.scatter(&x, &indices, &mut table);
        }
    }
    b.synchronize()?;
    Ok(table)
}

impl<B: Backend> Speller<B> {
    fn load(b: &mut B, gemma: Gemma, config: &Config, [characters, tokens]: [usize; 2]) -> Result<Self> {
        let (Gemma { tensors, width, .. }, layer) = (gemma, format!("{NAME}.backbone.encoder.layers.0"));
        let embeddings = tensors.unbiased(&format!("{NAME}.embed_tokens"), &[characters, width])?;
        let mut flags = Vec::new();
        for (table, kinds, name, count) in [
            ("subword_flag_emb.cont_emb", 2, "subword_flag_emb.is_continuation", tokens + 1),
            ("bos_eos_emb.special_emb", 3, "bos_eos_emb.special_flags", tokens),
        ] {
            let table = b.tensor(&tensors.unbiased(&format!("{NAME}.{table}"), &[kinds, width])?.values, width);
            let own = tensors.values(&format!("{NAME}.{name}"), &[count])?;
            flags.push((table, own.into_iter().map(|flag| (flag as u32).min(kinds as u32 - 1)).collect()));
        }
        Ok(Self {
            characters: b.tensor(&embeddings.scaled(&vec![(width as f32).sqrt(); characters]).values, width),
            attention: gemma.attention(
                b,
                &layer,
                ["pre_self_attn_layernorm", "post_self_attn_layernorm"],
                config.attention_widths(),
            )?,
            feed_forward: gemma.feed_forward(b, &layer, FEED_FORWARD_NORMS, config.intermediate_size)?,
            norm: gemma.norm(b, &format!("{NAME}.backbone.encoder.norm"))?,
            projection: gemma.matrix(b, NAME, &[("proj_embedding", width)], width)?,
            flags,
        })
    }

    /// The projection of the mean of each token's normed rows.
    fn mean(&self, b: &mut B, x: &B::Tensor, [tokens, length]: [usize; 2], s: &mut Scratch<B>, out: &mut B::Tensor) {
        let weights = [vec![1.0 / length as f32; length * x.cols()], vec![0.0; x.cols()]].concat();
        let mean = Depthwise { weights: b.tensor(&weights, x.cols()), activation: Activation::None };
        let mut taps = B::Indices::default();
        b.write_indices(&Vec::from_iter(1..=(tokens * length) as u32), &mut taps);
        b.norm(x, &self.norm, Activation::None, &mut s.spare, false);
        b.depthwise(&s.spare, &mean, &taps, &mut s.wide);
        b.linear(&s.wide, &self.projection, out, Merge::SET);
    }
}

/// One token's attention, whose scores are soft-capped. `projected` has the queries, keys and values of each character.
fn attend(config: &Config, projected: &[f32], angles: &[f32], spelling: &[u32]) -> Vec<f32> {
    let (dim, [queries, keys]) = (config.head_dim, config.attention_widths());
    let rotated = |(&letter, angles): (&u32, &[f32])| {
        let mut row = projected[letter as usize * (queries + 2 * keys)..][..queries + 2 * keys].to_vec();
        for (first, second) in row[..queries + keys].chunks_mut(dim).map(|head| head.split_at_mut(dim / 2)) {
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles.iter().zip(&angles[dim / 2..])) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
        row
    };
    let rows = Vec::from_iter(spelling.iter().zip(angles.chunks(dim)).map(rotated));
    let mut out = vec![0.0; rows.len() * queries];
    for (at, out) in out.chunks_mut(dim).enumerate() {
        let (row, head) = (at * dim / queries, at % config.num_attention_heads);
        let (query, key) = (&rows[row][head * dim..][..dim], queries + head * keys / queries * dim);
        let mut total = 0.0;
        for other in &rows {
            let score = query.iter().zip(&other[key..]).map(|(a, b)| a * b).sum::<f32>() / SCORE_DIVISOR;
            // The cap keeps this within range.
            let weight = (SOFT_CAP * (score / SOFT_CAP).tanh()).exp();
            out.iter_mut().zip(&other[key + keys..]).for_each(|(out, value)| *out += weight * value);
            total += weight;
        }
        out.iter_mut().for_each(|out| *out /= total);
    }
    out
}
