//! Voice activity detection.

pub struct Vad {
    detector: Box<earshot::Detector>,
}

impl Vad {
    /// Samples in a frame: 16 ms.
    pub const FRAME: usize = 256;

    pub fn new() -> Self {
        Self { detector: Box::default() }
    }

    /// The probability that the next frame of a 16 kHz stream is speech. A short frame is padded with silence.
    pub fn score(&mut self, frame: &[f32]) -> f32 {
        let frame: [f32; Self::FRAME] = std::array::from_fn(|n| frame.get(n).map_or(0.0, |x| x.clamp(-1.0, 1.0)));
        self.detector.predict_f32(&frame)
    }
}
