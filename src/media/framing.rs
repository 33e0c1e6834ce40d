//! The size that a model wants a picture at.

use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Stretched to this side.
    Square(u32),
    /// Close to its own size, with sides that are multiples of `step`, and from `least` to `most` pixels.
    Proportional { step: u32, least: u32, most: u32 },
    /// Scaled to about `side` squared, with sides that are multiples of `step`. A larger picture is also cut into at
    /// most `slices` parts of about that size, as MiniCPM-o's are.
    Sliced { step: u32, side: u32, slices: u32 },
}

/// Rows of red, green and blue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pixels {
    pub width: u32,
    pub height: u32,
    pub rgb: Arc<[u8]>,
    /// Rows of parts of the same picture, in more detail.
    pub slices: Vec<Vec<Pixels>>,
}

impl Default for Framing {
    fn default() -> Self {
        Self::Square(0)
    }
}

impl Framing {
    /// No side of a sliced picture has more steps, however narrow that is.
    pub const MAX_STEPS: u32 = 256;

    /// The width and height for a picture of this size.
    pub fn fit(self, width: u32, height: u32) -> (u32, u32) {
        let (step, least, most) = match self {
            Self::Square(side) => return (side, side),
            Self::Sliced { step, side, .. } => {
                let ratio = f64::from(width) / f64::from(height);
                let tall = (f64::from(side) / ratio.sqrt()).floor().max(1.0);
                let steps = |length: f64| (length / f64::from(step)).round_ties_even() as u32;
                return [(tall * ratio).floor(), tall].map(|own| steps(own).clamp(1, Self::MAX_STEPS) * step).into();
            }
            Self::Proportional { step, least, most } => (f64::from(step), f64::from(least), f64::from(most)),
        };
        let (sides, area) = ([width, height].map(f64::from), f64::from(width) * f64::from(height));
        let nearest = sides.map(|side| (side / step).round_ties_even());
        let steps = match nearest[0] * nearest[1] * step * step {
            own if own > most => sides.map(|side| (side / (area / most).sqrt() / step).floor().max(1.0)),
            own if own < least => sides.map(|side| (side * (least / area).sqrt() / step).ceil()),
            _ => nearest,
        };
        // No side is shorter than a step, so a very narrow picture may still be too large.
        let longest = (most / (step * step) / steps[0].min(steps[1])).floor().max(1.0);
        steps.map(|count| (count.min(longest) * step) as u32).into()
    }

    /// With at most this many slices, if it has any.
    pub fn with_slices(self, slices: u32) -> Self {
        if let Self::Sliced { step, side, .. } = self { Self::Sliced { step, side, slices } } else { self }
    }

    /// The slices across and down a picture of this size, if it has any, and the width and height of each.
    pub(super) fn grid(self, width: u32, height: u32) -> Option<((u32, u32), (u32, u32))> {
        let Self::Sliced { side, slices, .. } = self else { return None };
        let wanted = (u64::from(width) * u64::from(height)).div_ceil(u64::from(side).pow(2)).min(slices.into()) as u32;
        let counts = (wanted.max(3) - 1..=slices.min(wanted + 1)).filter(|_| wanted > 1);
        let grids =
            counts.flat_map(|count| (1..=count).filter(move |own| count % own == 0).map(move |own| (own, count / own)));
        let slant = |across: u32, down: u32| (f64::from(across) / f64::from(down)).ln();
        let misfit = |&(across, down): &(u32, u32)| (slant(width, height) - slant(across, down)).abs();
        let (across, down) = grids.min_by(|a, b| misfit(a).total_cmp(&misfit(b)))?;
        let share = |length: u32, parts: u32| (f64::from(length) / f64::from(parts)).round_ties_even().max(1.0) as u32;
        Some(((across, down), self.fit(share(width, across), share(height, down))))
    }

    /// A black picture of the largest size.
    pub fn blank(self) -> Pixels {
        let (width, height) = self.fit(u16::MAX.into(), u16::MAX.into());
        Pixels { width, height, rgb: vec![0; 3 * (width * height) as usize].into(), slices: Vec::new() }
    }
}
