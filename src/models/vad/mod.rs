//! Voice activity detection, with a network that is built into the binary.

mod silero;
#[cfg(test)]
mod tests;
mod tones;

use crate::media::FRAME;
use silero::{CONTEXT, STEP, Silero};
use tones::ToneGate;

/// A frame that scores this much may be speech.
pub const FAINT_SPEECH: f32 = 0.3;
/// No word has fewer such samples than this: 96 ms.
pub const SHORTEST_WORD: usize = 6 * FRAME;
/// A frame 40 dB below the voice around it is silence. The network takes some frames to believe that, and every
/// turn would end as much later.
const SILENCE_BELOW: f32 = 1e-4;
/// Per frame: the voice's level is forgotten at 15 dB a second.
const LEVEL_DECAY: f32 = 0.946;

pub struct Vad {
    network: Silero,
    tones: ToneGate,
    /// The network steps at every second frame, and its score stands until the next step.
    recent: [f32; CONTEXT + STEP],
    is_mid_step: bool,
    score: f32,
    level: f32,
}

impl Vad {
    pub fn new() -> Self {
        let (network, tones) = (Silero::new(), ToneGate::new());
        Self { network, tones, recent: [0.0; CONTEXT + STEP], is_mid_step: false, score: 0.0, level: 0.0 }
    }

    /// The probability that the next frame of a 16 kHz stream is speech.
    pub fn score(&mut self, frame: &[f32; FRAME]) -> f32 {
        let frame = frame.map(|sample| sample.clamp(-1.0, 1.0));
        self.recent.copy_within(FRAME.., 0);
        self.recent[CONTEXT + STEP - FRAME..].copy_from_slice(&frame);
        self.is_mid_step = !self.is_mid_step;
        if !self.is_mid_step {
            let score = self.network.step(&self.recent);
            self.score = if self.tones.passes(&self.recent[CONTEXT..], score) { score } else { 0.0 };
        }
        let power = frame.iter().map(|sample| sample * sample).sum::<f32>();
        self.level = power.max(self.level * LEVEL_DECAY);
        if power > self.level * SILENCE_BELOW { self.score } else { 0.0 }
    }
}

/// Whether there is enough speech for a word. It stops reading as soon as there is.
pub fn has_speech(samples: &[f32]) -> bool {
    let mut vad = Vad::new();
    let mut voiced = samples.as_chunks().0.iter().filter(|frame| vad.score(frame) >= FAINT_SPEECH);
    voiced.nth(SHORTEST_WORD / FRAME - 1).is_some()
}
