//! One model at a time on the caller's own thread, with no scheduler: for the command line.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::devices::{Machine, cpu_devices};
use crate::compute::{Backend, Cpu, PAGE_TOKENS, PageTable, Pages, Samples, SamplingParams};
use crate::config::Config;
use crate::models::architecture::{Host, Part, precision};
use crate::models::batch::{self, Limits, Model};
use crate::models::files::Tensors;
use crate::models::hub::Checkpoint;
use crate::models::mimi::{self, Mimi};
use crate::models::registry::Component;
use crate::models::roles::{Decoder, Delivery, Speech, Talker, TalkerOptions, Text, Vocoder, Voice};
use crate::models::tokens::TokenBatch;

type Synthesiser = Box<dyn FnMut(&mut Cpu, TalkerOptions, Vec<Text>) -> Result<Vec<Speech>> + Send>;

pub struct Narrator {
    device: Cpu,
    voices: Vec<Voice>,
    synthesiser: Option<Synthesiser>,
    random: fastrand::Rng,
}

pub struct Narration {
    pub samples: Vec<f32>,
    pub sample_rate: u32,
    /// Where each spoken word ends: in bytes of the text, and in samples.
    pub words: Vec<(usize, usize)>,
}

impl Narrator {
    pub fn load(config: &Config, seed: u64) -> Result<Self> {
        ensure!(
            config.talker.model != config.thinker.model,
            "only Piper's and Kokoro's voices speak without a server, and talker.model names the thinker"
        );
        let (device, random) = (cpu_devices(&config.compute)?.swap_remove(0), fastrand::Rng::with_seed(seed));
        let mut narrator = Self { device, voices: Vec::new(), synthesiser: None, random };
        Component::open(Part::Synthesiser, config)?.load(&mut narrator)?;
        Ok(narrator)
    }

    /// Cuts the text into clauses as a reply is cut, unless it is to be said as one. Voices are taken in turn.
    pub fn say(&mut self, text: &str, voice: usize, is_one_clause: bool) -> Result<Narration> {
        let (voices, synthesiser) = (&self.voices, self.synthesiser.as_mut().context("no voice is loaded")?);
        let delivery = Delivery { voice: voice % voices.len(), speed: 1.0 };
        let options = TalkerOptions { seed: Some(self.random.u64(..)), is_one_clause, keeps_silence: true };
        let text = vec![Text::Start(delivery, Arc::default()), Text::Piece(text.into()), Text::End];
        let mut narration =
            Narration { samples: Vec::new(), sample_rate: voices[delivery.voice].sample_rate, words: Vec::new() };
        let mut offset = 0;
        for speech in synthesiser(&mut self.device, options, text)? {
            match speech {
                Speech::Clause(clause) => {
                    let start = narration.samples.len();
                    narration
                        .words
                        .extend(clause.words.iter().map(|word| (offset + word.text_end, start + word.sample_end)));
                    offset += clause.text.len();
                }
                Speech::Audio(samples) => narration.samples.extend(samples),
            }
        }
        Ok(narration)
    }
}

impl Host<Cpu> for Narrator {
    fn synthesiser<T: Talker<Cpu>, V: Vocoder<Cpu, Input = T::Output>>(
        &mut self,
        mut load: impl FnMut(&mut Cpu) -> Result<(T, V)>,
    ) -> Result<()> {
        let (mut talker, vocoder) = load(&mut self.device)?;
        self.voices = talker.voices();
        self.synthesiser = Some(Box::new(move |device, options, text| {
            talker.set_options(options);
            let codes = run_alone(&talker, device, text)?;
            run_alone(&vocoder, device, codes)
        }));
        Ok(())
    }
}

fn run_alone<M: Model<Cpu>>(model: &M, device: &mut Cpu, inputs: Vec<M::Input>) -> Result<Vec<M::Output>> {
    let limits = Limits { batch: 1, is_shared: false };
    let mut memory = model.memory(device, limits);
    Ok(batch::run(model, device, (&mut memory, limits), vec![inputs])?.swap_remove(0))
}

/// Prefills `prompt` random tokens in the configured chunks, and decodes `reply` for each of `batch` empty sequences.
#[derive(Clone, Copy)]
pub struct ThinkerTrial {
    pub prompt: NonZeroUsize,
    pub reply: NonZeroUsize,
    pub batch: usize,
    pub rounds: usize,
}

/// Tokens per second, once for each round.
#[derive(Default)]
pub struct ThinkerSpeed {
    pub prefill: Vec<f64>,
    pub decode: Vec<f64>,
}

impl ThinkerTrial {
    pub fn run(self, mut config: Config) -> Result<ThinkerSpeed> {
        config.thinker.context_tokens = self.prompt.max(self.reply);
        match Machine::choose(&config)? {
            Machine::Cpu(mut devices) => self.run_on(devices.device(0), &config),
            Machine::Cuda(mut devices) => self.run_on(devices.device(0), &config),
        }
    }

    fn run_on<B: Backend>(self, device: &mut B, config: &Config) -> Result<ThinkerSpeed> {
        let decoder = Component::open(Part::Decoder, config)?;
        let mut timer = DecoderTimer {
            device,
            trial: self,
            chunk: config.thinker.prefill_chunk.get(),
            speed: ThinkerSpeed::default(),
        };
        let fits = decoder.footprint(1).and_then(|needed| needed.ensure_room(timer.device));
        fits.and_then(|()| decoder.load(&mut timer)).with_context(|| format!("cannot load {}", decoder.name()))?;
        Ok(timer.speed)
    }
}

struct DecoderTimer<'a, B> {
    device: &'a mut B,
    trial: ThinkerTrial,
    chunk: usize,
    speed: ThinkerSpeed,
}

impl<B: Backend> Host<B> for DecoderTimer<'_, B> {
    fn decoder<M: Decoder<B>>(&mut self, _: &Checkpoint, mut load: impl FnMut(&mut B) -> Result<M>) -> Result<()> {
        let (device, ThinkerTrial { prompt, reply, batch: sequences, rounds }) = (&mut *self.device, self.trial);
        let (decoder, page_count) = (load(device)?, sequences * prompt.max(reply).get().div_ceil(PAGE_TOKENS));
        let (mut kv, mut scratch) = (device.kv(decoder.kv_shape(), page_count), M::Scratch::default());
        let (mut batch, mut samples, mut random) =
            (TokenBatch::default(), Samples::default(), fastrand::Rng::with_seed(0));
        let mut measure = |sequences: usize, tokens: usize, chunk: usize| {
            let mut tables: Vec<_> = (0..sequences).map(|_| PageTable::with_capacity(tokens)).collect();
            let (mut pages, began) = (Pages::new(page_count), Instant::now());
            for known in (0..tokens).step_by(chunk) {
                let rows = chunk.min(tokens - known);
                batch.clear();
                for table in &mut tables {
                    pages.extend(table, rows, |_, _| {}).expect("there are pages for every sequence");
                    batch.tokens.extend((0..rows).map(|_| random.u32(..decoder.vocabulary() as u32)));
                    batch.layout.push(rows, table);
                    batch.wanted.extend((chunk == 1 || table.len() == tokens).then_some(batch.tokens.len() as u32 - 1));
                }
                let logits = decoder.forward(device, &batch, &mut kv, &mut scratch);
                if !batch.wanted.is_empty() {
                    device.sample(logits, batch.wanted.iter().map(|_| SamplingParams::default()), &mut samples);
                }
            }
            (sequences * tokens) as f64 / began.elapsed().as_secs_f64()
        };
        // The first round only warms up.
        let rounds = Vec::from_iter(
            (0..=rounds).map(|_| (measure(1, prompt.get(), self.chunk), measure(sequences, reply.get(), 1))),
        );
        (self.speed.prefill, self.speed.decode) = rounds.into_iter().skip(1).unzip();
        Ok(device.synchronize()?)
    }
}

/// Streams one recording through Mimi and back, for several streams at once, with the codebooks that Moshi uses.
pub struct CodecTrial {
    pub model: String,
    pub samples: Vec<f32>,
    pub streams: usize,
    pub rounds: usize,
}

impl CodecTrial {
    /// Gives the time of each frame, and the sound that came back.
    pub fn run(self, config: &Config) -> Result<(Vec<Duration>, Vec<f32>)> {
        ensure!(self.samples.len() >= 2 * mimi::FRAME, "the recording is shorter than two frames");
        match Machine::choose(config)? {
            Machine::Cpu(mut devices) => self.run_on(devices.device(0), config),
            Machine::Cuda(mut devices) => self.run_on(devices.device(0), config),
        }
    }

    fn run_on<B: Backend>(self, device: &mut B, config: &Config) -> Result<(Vec<Duration>, Vec<f32>)> {
        let mut checkpoint = Checkpoint::open(&self.model)?;
        checkpoint.is_random = config.compute.random_weights;
        let tensors = Tensors::of_file(&checkpoint, "model.safetensors")?;
        let codec = Mimi::new(device, &mimi::Config::default(), &tensors, (8, true), precision(&config.compute))?;
        let (mut took, mut sound) = (Vec::new(), Vec::new());
        for _ in 0..self.rounds {
            let mut last = None;
            let stepped = || took.extend(last.replace(Instant::now()).map(|last| last.elapsed()));
            (_, sound) = codec.round_trip(device, &vec![&self.samples[..]; self.streams], stepped).swap_remove(0);
        }
        device.synchronize()?;
        Ok((took, sound))
    }
}
