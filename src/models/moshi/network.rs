//! What the three models share: Mimi hears a frame, and the transformer chooses the text that goes with it.

use anyhow::Result;

use super::config::Config;
use crate::compute::{Activation, Backend, Merge, Norm, Precision, Samples, Weights};
use crate::media::{MODEL_RATE, Resampler};
use crate::models::files::Tensors;
use crate::models::mimi::transformer::{self, Transformer, split_pairs};
use crate::models::mimi::{self, Mimi};
use crate::models::transformer::{Block, Context, context_bytes};

pub struct Network<B: Backend> {
    pub config: Config,
    pub mimi: Mimi<B>,
    /// Of the text, and of each stream of codes. The last row of each starts its stream.
    tables: Vec<B::Tensor>,
    pub transformer: Transformer<B>,
    norm: Norm<B::Tensor>,
    head: B::Matrix,
}

/// One sequence's place on the device.
#[derive(Default)]
pub struct Seat {
    pub slot: usize,
    pub heard: Context,
    pub context: Context,
}

/// What a sequence brings to a step.
pub struct Row<'a> {
    pub seat: &'a mut Seat,
    pub samples: &'a [f32],
    /// For the text, and for each stream of codes. `None` is the code that is heard in this very step.
    pub tokens: Vec<Option<u32>>,
}

pub struct Memory<B: Backend> {
    pub free_slots: Vec<usize>,
    encoder: mimi::Memory<B>,
    pub transformer: transformer::Memory<B>,
    /// Its first rounds are for the caller's codes, and the next is for the text.
    pub sampler: B::Sampler,
    pub samples: Samples,
    codes: Vec<B::Indices>,
    indices: B::Indices,
    x: B::Tensor,
    logits: B::Tensor,
    /// The transformer's output, and the text that was drawn from that.
    pub hidden: B::Tensor,
    pub text: B::Indices,
}

pub fn rms_norm<B: Backend>(b: &mut B, tensors: &Tensors, name: &str, width: usize) -> Result<Norm<B::Tensor>> {
    let weight = b.tensor(&tensors.values(&format!("{name}.alpha"), &[1, 1, width])?, width);
    Ok(Norm { weight, bias: None, epsilon: 1e-8 })
}

/// A layer of the transformer, or with `steps` of the depformer: that of one step, among this many.
pub fn layer<B: Backend>(
    b: &mut B,
    config: &transformer::Config,
    (tensors, name): (&Tensors, &str),
    steps: Option<[usize; 2]>,
    precision: Precision,
) -> Result<[Block<B>; 2]> {
    let (width, wide, [step, count]) = (config.d_model, config.dim_feedforward, steps.unwrap_or([0, 1]));
    let (hidden, head_dim) =
        (if wide == 4 * width { 21 * width / 8 } else { (2 * wide / 3).max(1) }, config.shape()?.head_dim);
    let mut attention = |part: &str, outputs: usize, arrange: &dyn Fn(Weights) -> Weights| {
        let (name, own) = (format!("{name}.self_attn.{part}"), step * outputs..(step + 1) * outputs);
        let read = || tensors.part(&name, [count * outputs, width], own).map(arrange);
        tensors.matrix(b, &format!("{name}.{step}"), precision, read)
    };
    let qkv = attention("in_proj_weight", 3 * width, &|qkv| split_pairs(qkv, head_dim))?;
    let out = attention("out_proj.weight", width, &|out| out)?;
    let gating = steps.map_or(format!("{name}.gating"), |_| format!("{name}.gating.{step}"));
    let up = tensors.stacked(b, (&gating, &[("linear_in", 2 * hidden)]), width, Activation::SwiGlu, precision)?;
    let down = tensors.stacked(b, (&gating, &[("linear_out", width)]), hidden, Activation::None, precision)?;
    let mut norm = |index: usize| rms_norm(b, tensors, &format!("{name}.norm{index}"), width);
    Ok([Block::new(norm(1)?, qkv, out), Block::new(norm(2)?, up, down)])
}

pub fn table<B: Backend>(b: &mut B, tensors: &Tensors, name: &str, [card, width]: [usize; 2]) -> Result<B::Tensor> {
    Ok(b.tensor(&tensors.unbiased(name, &[card + 1, width])?.values, width))
}

impl<B: Backend> Network<B> {
    pub fn new(b: &mut B, config: &Config, [tensors, codec]: [&Tensors; 2], precision: Precision) -> Result<Self> {
        let (&Config { dim: width, text_card, card, n_q, .. }, own) = (config, config.transformer());
        let transformer = Transformer::new(&own, |index| {
            layer(b, &own, (tensors, &format!("transformer.layers.{index}")), None, precision)
        })?;
        let names = (0..n_q).map(|stream| (format!("emb.{stream}"), card));
        let names = [("text_emb".into(), text_card)].into_iter().chain(names);
        Ok(Self {
            tables: names.map(|(name, card)| table(b, tensors, &name, [card, width])).collect::<Result<_>>()?,
            mimi: Mimi::new(b, &config.mimi, codec, (n_q - config.spoken(), config.spoken() > 0), precision)?,
            norm: rms_norm(b, tensors, "out_norm", width)?,
            head: tensors
                .matrix(b, "text_linear", precision, || tensors.unbiased("text_linear", &[text_card, width]))?,
            config: config.clone(),
            transformer,
        })
    }

    pub fn sequence_bytes(&self) -> usize {
        self.mimi.stream_bytes() + context_bytes(self.transformer.shape(), self.transformer.window + 1)
    }

    /// The transformer has room for `spare` further contexts.
    pub fn memory(&self, b: &mut B, slots: usize, spare: usize) -> Memory<B> {
        Memory {
            free_slots: (0..slots).rev().collect(),
            encoder: self.mimi.encoder_memory(b, slots),
            transformer: self.transformer.memory(b, slots + spare, 1),
            sampler: Default::default(),
            samples: Samples::default(),
            codes: (0..self.mimi.books()).map(|_| Default::default()).collect(),
            indices: Default::default(),
            x: Default::default(),
            logits: Default::default(),
            hidden: Default::default(),
            text: Default::default(),
        }
    }

    /// The tokens that start every stream.
    pub fn start_tokens(&self) -> Vec<u32> {
        [vec![self.config.text_card as u32], vec![self.config.card as u32; self.config.n_q]].concat()
    }

    /// Adds rows to a context that have been summed already.
    pub fn prefill_rows(&self, b: &mut B, rows: &[f32], context: &mut Context, m: &mut Memory<B>) {
        b.write(rows, self.config.dim, &mut m.x);
        self.transformer.run(b, &mut m.x, &mut [context], &mut m.transformer);
    }

    /// Adds a row for each token of `text`, all with the same `codes`.
    pub fn prefill(&self, b: &mut B, text: &[u32], codes: &[u32], context: &mut Context, m: &mut Memory<B>) {
        let streams = [text.to_vec()].into_iter().chain(codes.iter().map(|&code| vec![code; text.len()]));
        for (index, (table, tokens)) in self.tables.iter().zip(streams).enumerate() {
            b.write_indices(&tokens, &mut m.indices);
            b.gather(table, &m.indices, &mut m.x, index > 0);
        }
        self.transformer.run(b, &mut m.x, &mut [context], &mut m.transformer);
    }

    /// Takes one frame of each sequence, with no wait. The sampler must have its rules.
    pub fn step(&self, b: &mut B, rows: &mut [Row], m: &mut Memory<B>) {
        let samples = Vec::from_iter(rows.iter().flat_map(|row| row.samples).copied());
        let streams = rows.iter_mut().map(|row| mimi::Stream { slot: row.seat.slot, context: &mut row.seat.heard });
        self.mimi.encode(b, (streams.collect(), &samples), (&mut m.sampler, &mut m.codes), &mut m.encoder);
        for (stream, table) in self.tables.iter().enumerate() {
            let known = Vec::from_iter(rows.iter().map(|row| row.tokens[stream].unwrap_or(0)));
            let given = rows.iter().filter(|row| row.tokens[stream].is_some()).count();
            if given > 0 {
                b.write_indices(&known, &mut m.indices);
            }
            if given == rows.len() {
                b.gather(table, &m.indices, &mut m.x, stream > 0);
                continue;
            }
            // Where others take what is heard, a sequence has a token of its own only to start the stream.
            let (heard, start) = (&mut m.codes[stream - 1 - self.config.spoken()], self.config.card as u32);
            if given > 0 {
                b.replace_where(&m.indices, start, start, heard);
            }
            b.gather(table, heard, &mut m.x, true);
        }
        let mut contexts = Vec::from_iter(rows.iter_mut().map(|row| &mut row.seat.context));
        self.transformer.run(b, &mut m.x, &mut contexts, &mut m.transformer);
        b.norm(&m.x, &self.norm, Activation::None, &mut m.hidden, false);
        b.linear(&m.hidden, &self.head, &mut m.logits, Merge::SET);
        b.draw(&m.logits, &mut m.sampler, self.mimi.books(), 0, &mut m.text);
    }
}

impl<B: Backend> Memory<B> {
    pub fn take_seat(&mut self) -> Option<Seat> {
        Some(Seat { slot: self.free_slots.pop()?, ..Seat::default() })
    }

    pub fn free(&mut self, mut seat: Seat) {
        self.encoder.transformer.cache.clear(&mut seat.heard);
        self.transformer.cache.clear(&mut seat.context);
        self.free_slots.push(seat.slot);
    }
}

/// Takes sound from the models' rate to Mimi's, a frame at a time.
pub struct Upsampler {
    resampler: Resampler,
    made: Vec<f32>,
    has_begun: bool,
}

impl Default for Upsampler {
    fn default() -> Self {
        let resampler = Resampler::new(MODEL_RATE, mimi::RATE).expect("both are common rates");
        Self { resampler, made: Vec::new(), has_begun: false }
    }
}

impl Upsampler {
    /// `samples` last as long as a frame. The filter's few milliseconds of delay become silence at the start.
    pub fn frame(&mut self, samples: &[f32]) -> Vec<f32> {
        self.resampler.push(samples, &mut self.made);
        if !std::mem::replace(&mut self.has_begun, true) {
            self.made.splice(..0, vec![0.0; mimi::FRAME.saturating_sub(self.made.len())]);
        }
        self.made.resize(self.made.len().max(mimi::FRAME), 0.0);
        self.made.drain(..mimi::FRAME).collect()
    }
}
