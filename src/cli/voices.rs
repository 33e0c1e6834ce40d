//! The callers' speech.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::bench::Clip;
use crate::client::RATE;
use crate::config::Config;
use crate::engine::Narrator;
use crate::media::{read_audio, resample};

/// Taken in turn.
pub const VOICES: [&str; 2] = ["en_US-john-medium", "en_US-ljspeech-medium"];

/// The recordings, or if there are none the texts in a synthetic voice.
pub fn questions(files: &[PathBuf], texts: &[&str]) -> Result<Vec<Vec<f32>>> {
    if files.is_empty() {
        let mut narrate = narrator(&VOICES, 1)?;
        return texts.iter().map(|text| Ok(narrate(text, 0)?.samples)).collect();
    }
    files.iter().map(|file| recording(file)).collect()
}

/// From its first sound to its last.
pub fn recording(file: &Path) -> Result<Vec<f32>> {
    let samples = read_audio(file, RATE)?;
    let sound = sounding(&samples);
    ensure!(!sound.is_empty(), "{} is silent", file.display());
    Ok(samples[sound].into())
}

/// Latencies count from the first or last sound that is within 30 dB of the loudest.
fn sounding(samples: &[f32]) -> Range<usize> {
    let floor = samples.iter().fold(0.0, |top, sample| sample.abs().max(top)) / 32.0;
    let is_loud = |sample: &f32| sample.abs() > floor;
    samples.iter().position(is_loud).unwrap_or(0)..samples.iter().rposition(is_loud).unwrap_or(0)
}

pub fn narrator(voices: &[impl AsRef<str>], seed: u64) -> Result<impl FnMut(&str, usize) -> Result<Clip>> {
    let mut config = Config::default();
    config.talker.voices = voices.iter().map(|voice| voice.as_ref().into()).collect();
    let mut narrator = Narrator::load(&config, seed).context("cannot make the callers' speech")?;
    Ok(move |text: &str, voice| {
        let said = narrator.say(text, voice, true)?;
        let samples = resample(&said.samples, said.sample_rate, RATE)?;
        let Range { start, end } = sounding(&samples);
        let place = |sample: usize| (sample * RATE as usize / said.sample_rate as usize).clamp(start, end) - start;
        Ok(Clip {
            words: said.words.iter().map(|&(byte, sample)| (byte, place(sample))).collect(),
            samples: samples[start..end].into(),
        })
    })
}
