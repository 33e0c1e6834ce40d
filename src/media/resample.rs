//! Streaming sample rate conversion with a polyphase Kaiser-windowed sinc.
//!
//! Turns are decided on the sample clock, so the output has to be the same however the input is cut into packets, have
//! no delay, and wait for no block to fill. Each output sample is therefore computed on its own, at a position that is
//! kept as an exact fraction.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::f64::consts::PI;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::MediaError;

pub const RATES: RangeInclusive<u32> = 8_000..=192_000;
/// The filter's reach to each side, in samples of the lower rate. This much input is held back: 4 ms at most.
const REACH: usize = 32;
/// The filter's half-amplitude point as a share of the lower Nyquist frequency, where the stopband begins.
const CUTOFF: f64 = 0.92;
/// Gives 80 dB in the stopband.
const KAISER_BETA: f64 = 7.9;
/// The most filters kept per sample of the lower rate, which bounds the table near 70 kB. Ratios that need more
/// interpolate between two.
const MAX_PHASES: usize = 256;
const LANES: usize = 16;
const CACHED_RATIOS: usize = 8;

type Filters = Arc<[f32]>;

thread_local! {
    /// The latest ratios' filters. They take a millisecond or two to make, and every spoken reply needs two sets.
    static CACHE: RefCell<VecDeque<((usize, usize), Filters)>> = const { RefCell::new(VecDeque::new()) };
}

pub struct Resampler {
    /// The ratio in lowest terms: `from` input samples give `to` output samples.
    from: usize,
    to: usize,
    /// `phases + 1` filters of `taps` weights, for evenly spaced offsets from 0 to 1 input sample.
    filters: Filters,
    phases: usize,
    taps: usize,
    /// Input from the first tap of the next output sample on.
    window: Vec<f32>,
    /// How far that output sample lies past an input sample, in units of `1 / to`.
    offset: usize,
    taken: u64,
    given: u64,
}

impl Resampler {
    pub fn new(from: u32, to: u32) -> Result<Self, MediaError> {
        if let Some(rate) = [from, to].into_iter().find(|rate| !RATES.contains(rate)) {
            return Err(MediaError::Rate(rate));
        }
        let common = gcd(from, to);
        let (from, to) = ((from / common) as usize, (to / common) as usize);
        let lower = from.min(to);
        let taps = (2 * REACH * from).div_ceil(lower).next_multiple_of(LANES);
        let phases = to.min((MAX_PHASES * lower).div_ceil(from));
        let cutoff = CUTOFF * lower as f64 / from as f64;
        let make = || (0..=phases).flat_map(|phase| filter(taps, cutoff, phase as f64 / phases as f64)).collect();
        let filters = cached((from, to), make);
        let mut resampler = Self { from, to, filters, phases, taps, window: Vec::new(), offset: 0, taken: 0, given: 0 };
        resampler.reset();
        Ok(resampler)
    }

    /// Appends to `out` every sample that the input so far determines.
    pub fn push(&mut self, input: &[f32], out: &mut Vec<f32>) {
        if self.from == self.to {
            return out.extend_from_slice(input);
        }
        self.taken += input.len() as u64;
        // In pieces, so that one huge packet does not leave a huge window behind.
        for piece in input.chunks(4096) {
            self.window.extend_from_slice(piece);
            self.convert(u64::MAX, out);
        }
    }

    /// Ends the stream, making the total output `round(total input * to / from)`, and starts a fresh one.
    pub fn flush(&mut self, out: &mut Vec<f32>) {
        let (from, to) = (self.from as u64, self.to as u64);
        self.window.resize(self.window.len() + self.taps, 0.0);
        self.convert((self.taken * to + from / 2) / from, out);
        self.reset();
    }

    fn reset(&mut self) {
        // Silence before the stream centres the first filter on the first sample.
        self.window.clear();
        self.window.resize(self.taps / 2 - 1, 0.0);
        (self.offset, self.taken, self.given) = (0, 0, 0);
    }

    fn convert(&mut self, total: u64, out: &mut Vec<f32>) {
        let mut start = 0;
        while self.given < total
            && let Some(input) = self.window.get(start..start + self.taps)
        {
            let (phase, between) = (self.offset * self.phases / self.to, self.offset * self.phases % self.to);
            let apply = |phase: usize| dot(input, &self.filters[phase * self.taps..][..self.taps]);
            let mut sample = apply(phase);
            if between != 0 {
                sample += (apply(phase + 1) - sample) * (between as f32 / self.to as f32);
            }
            out.push(sample);
            self.given += 1;
            start += (self.offset + self.from) / self.to;
            self.offset = (self.offset + self.from) % self.to;
        }
        self.window.drain(..start);
    }
}

/// Converts a whole recording.
pub fn resample(samples: &[f32], from: u32, to: u32) -> Result<Vec<f32>, MediaError> {
    let mut resampler = Resampler::new(from, to)?;
    let mut out = Vec::new();
    resampler.push(samples, &mut out);
    resampler.flush(&mut out);
    Ok(out)
}

fn cached(ratio: (usize, usize), make: impl FnOnce() -> Filters) -> Filters {
    CACHE.with_borrow_mut(|cache| {
        let found = cache.iter().position(|(other, _)| *other == ratio).and_then(|place| cache.remove(place));
        let filters = found.map_or_else(make, |(_, filters)| filters);
        cache.truncate(CACHED_RATIOS - 1);
        cache.push_front((ratio, Arc::clone(&filters)));
        filters
    })
}

/// A low-pass filter of unit gain, centred `offset` past tap `taps / 2 - 1`.
fn filter(taps: usize, cutoff: f64, offset: f64) -> impl Iterator<Item = f32> {
    let reach = (taps / 2) as f64;
    let weight = |tap: usize| {
        let distance = tap as f64 - (reach - 1.0) - offset;
        let angle = PI * cutoff * distance;
        let sinc = if angle == 0.0 { 1.0 } else { angle.sin() / angle };
        sinc * bessel_i0(KAISER_BETA * (1.0 - (distance / reach).powi(2)).max(0.0).sqrt())
    };
    let weights: Vec<f64> = (0..taps).map(weight).collect();
    let gain: f64 = weights.iter().sum();
    weights.into_iter().map(move |weight| (weight / gain) as f32)
}

fn bessel_i0(x: f64) -> f64 {
    (1..20).rev().fold(1.0, |sum, k| 1.0 + sum * (x * x / f64::from(4 * k * k)))
}

/// Separate sums let the compiler use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum()
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATIOS: [(u32, u32); 9] = [
        (24_000, 16_000),
        (8_000, 16_000),
        (22_050, 24_000),
        (22_050, 8_000),
        (44_100, 16_000),
        (191_999, 8_000),
        (8_001, 192_000),
        (16_001, 16_000),
        (16_000, 16_000),
    ];

    fn tone(hz: f64, rate: u32) -> Vec<f32> {
        (0..rate / 10).map(|n| (2.0 * PI * hz * f64::from(n) / f64::from(rate)).sin() as f32).collect()
    }

    /// Leaves out the edges, where the tone is switched on and off.
    fn middle(samples: &[f32]) -> &[f32] {
        &samples[samples.len() / 4..samples.len() * 3 / 4]
    }

    #[test]
    fn a_tone_keeps_its_level_and_phase() {
        for (from, to) in RATIOS {
            let got = resample(&tone(3_000.0, from), from, to).unwrap();
            let want = tone(3_000.0, to);
            let range = want.len() / 4..want.len() * 3 / 4;
            assert!(range.into_iter().all(|n| (got[n] - want[n]).abs() < 1e-3), "{from} to {to}");
        }
    }

    #[test]
    fn tones_past_nyquist_do_not_alias() {
        for (from, to, hz) in [(24_000, 8_000, 4_100.0), (44_100, 16_000, 8_200.0), (191_999, 8_000, 30_500.0)] {
            let got = resample(&tone(hz, from), from, to).unwrap();
            assert!(middle(&got).iter().all(|sample| sample.abs() < 3e-4), "{hz} Hz from {from} to {to}");
        }
    }

    #[test]
    fn packet_sizes_do_not_change_the_output() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (from, to) in RATIOS {
            let mut resampler = Resampler::new(from, to).unwrap();
            assert!(resampler.filters.len() * 4 < 100_000);
            for length in [0, 1, 2, 77, 9_001] {
                let input: Vec<f32> = (0..length).map(|_| rng.f32() - 0.5).collect();
                let (mut rest, mut out) = (&input[..], Vec::new());
                while !rest.is_empty() {
                    let packet;
                    (packet, rest) = rest.split_at(rng.usize(0..300).min(rest.len()));
                    resampler.push(packet, &mut out);
                }
                let early = out.len();
                resampler.flush(&mut out);
                assert_eq!(out, resample(&input, from, to).unwrap());
                assert_eq!(out.len(), (f64::from(length) * f64::from(to) / f64::from(from)).round() as usize);
                assert!(out.len() - early <= to as usize / 200, "held back more than 5 ms");
            }
        }
    }

    #[test]
    fn an_unsupported_rate_is_named() {
        assert!(resample(&[], 7_999, 16_000).unwrap_err().to_string().contains("7999 Hz"));
        assert!(resample(&[], 16_000, 0).unwrap_err().to_string().contains("rate 0 Hz"));
    }
}
