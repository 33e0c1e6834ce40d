//! Voice activity detection.

/// A frame 40 dB below the voice around it is silence. The network takes ten frames to believe that, and every
/// turn would end as much later.
const SILENCE_BELOW: f32 = 1e-4;
/// Per frame: the voice's level is forgotten at 15 dB a second.
const LEVEL_DECAY: f32 = 0.946;

pub struct Vad {
    detector: Box<earshot::Detector>,
    level: f32,
}

impl Vad {
    /// Samples in a frame: 16 ms.
    pub const FRAME: usize = 256;

    pub fn new() -> Self {
        Self { detector: Box::default(), level: 0.0 }
    }

    /// The probability that the next frame of a 16 kHz stream is speech.
    pub fn score(&mut self, frame: &[f32; Self::FRAME]) -> f32 {
        let frame = frame.map(|sample| sample.clamp(-1.0, 1.0));
        let (score, power) =
            (self.detector.predict_f32(&frame), frame.iter().map(|sample| sample * sample).sum::<f32>());
        self.level = power.max(self.level * LEVEL_DECAY);
        if power > self.level * SILENCE_BELOW { score } else { 0.0 }
    }
}
