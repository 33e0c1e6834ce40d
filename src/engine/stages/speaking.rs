//! Piper as two stages: the talker makes a clause's frames, and code2wav makes them sound, a chunk at a time.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;

use super::WRONG_STAGE;
use crate::compute::Backend;
use crate::config;
use crate::engine::job::{Clause, Delivery, WordMark};
use crate::engine::stage::{Product, Products, Stage, Ticket, Work};
use crate::models::hub::Checkpoint;
use crate::models::vits::{Frames, Manner, Scratch, Vits};
use crate::speech::{self, Phonemizer, SpeechError};

/// A voice, and the way to its phonemes.
pub struct Speaker<B: Backend> {
    pub vits: Vits<B>,
    phonemizer: Phonemizer,
}

impl<B: Backend> Speaker<B> {
    pub fn load(device: &mut B, checkpoint: &Checkpoint, name: &str) -> anyhow::Result<Self> {
        let load = |vits: Vits<B>| Ok(Self { phonemizer: Phonemizer::new(vits.espeak_voice())?, vits });
        Vits::load(device, checkpoint, name).and_then(load).with_context(|| format!("cannot load the voice {name:?}"))
    }

    /// Times a clause's words, and gives its first frames unless there is nothing in it to say.
    pub fn begin(
        &self,
        device: &mut B,
        written: speech::Clause,
        manner: Manner,
        scratch: &mut Scratch<B>,
    ) -> Result<(Clause, Option<Frames<B>>), SpeechError> {
        let phonemes = self.phonemizer.phonemize(if written.silent { "" } else { &written.text })?;
        if phonemes.symbols.is_empty() {
            return Ok((Clause { text: written.text, ..Clause::default() }, None));
        }
        let (frames, hop) = (self.vits.begin(device, &phonemes.symbols, manner, scratch), self.vits.hop());
        let frame_after = |symbols: usize| symbols.checked_sub(1).map_or(0, |last| frames.symbol_ends[last]);
        let mark = |word: &speech::WordEnd| WordMark {
            text_end: word.text_end,
            sample_end: frame_after(word.symbols_end) * hop,
        };
        let words = phonemes.words.iter().map(mark).collect();
        Ok((Clause { text: written.text, words, samples: frames.count() * hop }, Some(frames)))
    }
}

pub struct Talker<B: Backend> {
    speakers: Arc<[Speaker<B>]>,
    noise: f32,
    scratch: Scratch<B>,
    tasks: HashMap<Ticket, Talking<B>>,
}

enum Talking<B: Backend> {
    Text(speech::Clause, Delivery),
    Frames { clause: Clause, frames: Frames<B>, voice: usize },
}

impl<B: Backend> Talker<B> {
    pub fn new(speakers: Arc<[Speaker<B>]>, config: &config::Talker) -> Self {
        Self { speakers, noise: config.noise, scratch: Scratch::default(), tasks: HashMap::new() }
    }
}

impl<B: Backend> Stage<B> for Talker<B> {
    fn start(&mut self, ticket: Ticket, work: Work) -> Result<(), String> {
        let Work::Talk { clause, delivery } = work else { return Err(WRONG_STAGE.into()) };
        self.tasks.insert(ticket, Talking::Text(clause, delivery));
        Ok(())
    }

    fn stop(&mut self, ticket: Ticket) {
        self.tasks.remove(&ticket);
    }

    fn step(&mut self, device: &mut B, tasks: &[Ticket], products: &mut Products) {
        let Some((ticket, task)) = self.tasks.remove_entry(&tasks[0]) else { return };
        match task {
            Talking::Text(written, Delivery { voice, speed }) => {
                let manner = Manner { speed, noise: self.noise, seed: fastrand::u64(..) };
                match self.speakers[voice].begin(device, written, manner, &mut self.scratch) {
                    Ok((clause, Some(frames))) => {
                        drop(self.tasks.insert(ticket, Talking::Frames { clause, frames, voice }))
                    }
                    Ok((clause, None)) => products.push((ticket, Product::Talked(clause, None))),
                    Err(cause) => products.push((ticket, Product::Failed(cause.to_string()))),
                }
            }
            Talking::Frames { clause, mut frames, voice } => {
                if self.speakers[voice].vits.refine(device, &mut frames, &mut self.scratch) {
                    products.push((ticket, Product::Talked(clause, Some(Box::new(frames)))));
                } else {
                    self.tasks.insert(ticket, Talking::Frames { clause, frames, voice });
                }
            }
        }
    }
}

pub struct Code2wav<B: Backend> {
    speakers: Arc<[Speaker<B>]>,
    config: config::Code2wav,
    scratch: Scratch<B>,
    tasks: HashMap<Ticket, Sounding<B>>,
}

struct Sounding<B: Backend> {
    frames: Box<Frames<B>>,
    voice: usize,
    next_frame: usize,
    opens_reply: bool,
}

impl<B: Backend> Code2wav<B> {
    pub fn new(speakers: Arc<[Speaker<B>]>, config: &config::Code2wav) -> Self {
        Self { speakers, config: config.clone(), scratch: Scratch::default(), tasks: HashMap::new() }
    }
}

impl<B: Backend> Stage<B> for Code2wav<B> {
    fn start(&mut self, ticket: Ticket, work: Work) -> Result<(), String> {
        let Work::Sound { codes, voice, opens_reply } = work else { return Err(WRONG_STAGE.into()) };
        let frames = codes.downcast().map_err(|_| WRONG_STAGE)?;
        self.tasks.insert(ticket, Sounding { frames, voice, next_frame: 0, opens_reply });
        Ok(())
    }

    fn stop(&mut self, ticket: Ticket) {
        self.tasks.remove(&ticket);
    }

    fn step(&mut self, device: &mut B, tasks: &[Ticket], products: &mut Products) {
        let ticket = tasks[0];
        let Some(task) = self.tasks.get_mut(&ticket) else { return };
        let vits = &self.speakers[task.voice].vits;
        let ms =
            if task.opens_reply && task.next_frame == 0 { self.config.first_chunk_ms } else { self.config.chunk_ms };
        let size = (ms.get().saturating_mul(vits.sample_rate() as usize) / 1000).div_ceil(vits.hop());
        let left = task.frames.count() - task.next_frame;
        // Every chunk pays for its margins, so a short remainder joins the chunk before it.
        let end = task.next_frame + if left <= size + size / 4 { left } else { size };
        products
            .push((ticket, Product::Audio(vits.sound(device, &task.frames, task.next_frame..end, &mut self.scratch))));
        task.next_frame = end;
        if end == task.frames.count() {
            self.tasks.remove(&ticket);
            products.push((ticket, Product::Sounded));
        }
    }
}
