//! Keeps tones and music from passing for speech.
//!
//! The network takes the start of many a note for a syllable. But a note holds its spectrum still, and a voice hardly
//! ever does. So for a while after a still moment, speech has to last before it is believed.

use std::cell::RefCell;

use super::silero::STEP;
use crate::media::Spectrum;

/// From 125 Hz to 3.5 kHz.
const FIRST_BIN: usize = 4;
const BINS: usize = 108;
/// The cosine between one step's spectrum and the next. Under one step of speech in 100 is above it.
const STEADY_ABOVE: f32 = 0.995;
/// In steps of 32 ms: how long a steady step raises doubt, how much speech settles it, and for how long.
const DOUBT_LASTS: u8 = 24;
const SPEECH_SETTLES: u8 = 6;
const TRUST_LASTS: u8 = 16;
/// A sound 24 dB louder than the steady one is not its next note, but something over a hum.
const FAR_LOUDER: f32 = 16.0;
const LEVEL_DECAY: f32 = 0.95;

thread_local! {
    static SPECTRUM: RefCell<Spectrum> = RefCell::new(Spectrum::new(STEP));
}

pub struct ToneGate {
    /// The last step's, at unit length.
    spectrum: [f32; BINS],
    level: f32,
    /// The loudest of the recent steady steps.
    steady_level: f32,
    doubt: u8,
    speech: u8,
    trust: u8,
}

impl ToneGate {
    pub fn new() -> Self {
        Self { spectrum: [0.0; BINS], level: 0.0, steady_level: 0.0, doubt: 0, speech: 0, trust: 0 }
    }

    /// Whether the network's `score` for these samples can be believed.
    pub fn passes(&mut self, samples: &[f32], score: f32) -> bool {
        let is_steady = self.likeness(samples) > STEADY_ABOVE;
        if is_steady {
            self.steady_level = self.level.max(self.steady_level * LEVEL_DECAY);
        }
        self.doubt = if is_steady { DOUBT_LASTS } else { self.doubt.saturating_sub(1) };
        self.speech = if score >= 0.5 && !is_steady { self.speech.saturating_add(1) } else { 0 };
        self.trust = if self.speech >= SPEECH_SETTLES { TRUST_LASTS } else { self.trust.saturating_sub(1) };
        self.doubt == 0 || self.trust > 0 || self.level > FAR_LOUDER * self.steady_level
    }

    fn likeness(&mut self, samples: &[f32]) -> f32 {
        let before = self.spectrum;
        SPECTRUM.with_borrow_mut(|spectrum| {
            let band = spectrum.magnitudes(samples).skip(FIRST_BIN);
            self.spectrum.iter_mut().zip(band).for_each(|(bin, magnitude)| *bin = magnitude);
        });
        self.level = self.spectrum.iter().map(|bin| bin * bin).sum::<f32>().sqrt().max(f32::EPSILON);
        self.spectrum.iter_mut().for_each(|bin| *bin /= self.level);
        self.spectrum.iter().zip(before).map(|(now, before)| now * before).sum()
    }
}
