//! The reference's settings for choosing a code.

use crate::compute::SamplingParams;

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// Zero takes the likeliest code.
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
}

impl Sampling {
    /// `draw` is uniform in `[0, 1)`.
    pub(super) fn params<'a>(self, draw: f32) -> SamplingParams<'a> {
        let Self { temperature, top_k, top_p } = self;
        SamplingParams { temperature, draw, top_k, top_p, min_p: 0.0, ..SamplingParams::default() }
    }
}
