//! Recognises our own voice coming back through the caller's microphone.
//!
//! It works on magnitudes, which survive codecs, drifting clocks and rooms. For every possible delay it keeps a
//! score of how well the microphone's harmonics have matched what was played. Once one delay stands out, a frame is
//! echo unless it is much louder than that path accounts for.

use std::collections::VecDeque;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use super::FRAME;

const HOP: usize = FRAME;
const WINDOW: usize = 2 * HOP;
/// From 190 Hz, where small speakers begin, to 3.2 kHz, where telephones end.
const FIRST_BIN: usize = 6;
const BINS: usize = 96;
const BANDS: usize = 8;
/// The delays tried, in frames. Some are negative, since the input may lag when a reply is placed beside it.
const LEAD: usize = 64;
const DELAYS: usize = LEAD + 128;
/// Per frame: a score remembers about a second of sound.
const MEMORY: f32 = 0.985;
/// Counted as frames that did not match, so that a few lucky ones prove nothing.
const DOUBT: f32 = 6.0;
const LOCK_ABOVE: f32 = 0.36;
const RELEASE_BELOW: f32 = 0.2;
/// A frame's power, about 45 dB below full scale.
const AUDIBLE: f32 = 1.0;
/// What is left of a sound one frame later, in a lively room.
const REVERBERATION: f32 = 0.7;
/// How much louder than predicted an echo may be: 7 dB.
const HEADROOM: f32 = 5.0;

#[derive(Clone)]
struct Spectrum {
    /// The log spectrum less its envelope, at unit length.
    harmonics: [f32; BINS],
    power: [f32; BANDS],
}

const SILENCE: Spectrum = Spectrum { harmonics: [0.0; BINS], power: [0.0; BANDS] };

impl Spectrum {
    fn likeness(&self, other: &Self) -> f32 {
        self.harmonics.iter().zip(&other.harmonics).map(|(a, b)| a * b).sum()
    }
}

pub struct Echo {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: [f32; WINDOW],
    /// What was played, from frame `first` of the microphone's timeline on.
    played: VecDeque<Spectrum>,
    first: u64,
    unframed: Vec<f32>,
    /// For each delay: the sum of its likenesses, and their count.
    scores: Vec<(f32, f32)>,
    delay: Option<usize>,
    /// The microphone's latest frames.
    heard: VecDeque<(u64, Spectrum)>,
    gains: [f32; BANDS],
}

impl Default for Echo {
    fn default() -> Self {
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(WINDOW),
            hann: std::array::from_fn(|n| (std::f32::consts::PI * n as f32 / WINDOW as f32).sin().powi(2)),
            played: VecDeque::new(),
            first: 0,
            unframed: Vec::new(),
            scores: vec![(0.0, 0.0); DELAYS],
            delay: None,
            heard: VecDeque::new(),
            gains: [0.0; BANDS],
        }
    }
}

impl Echo {
    pub const WINDOW: usize = WINDOW;

    /// Notes 16 kHz audio that will be played after all before it, and not before the microphone's position `now`.
    pub fn play(&mut self, samples: &[f32], now: u64) {
        let now = now / HOP as u64;
        if self.played.is_empty() {
            self.first = now;
        }
        self.played.resize(self.played.len().max(now.saturating_sub(self.first) as usize), SILENCE);
        self.unframed.extend(samples);
        let whole = self.unframed.len().saturating_sub(WINDOW - HOP) / HOP;
        for frame in 0..whole {
            self.played.push_back(self.analyse(&self.unframed[frame * HOP..][..WINDOW]));
        }
        self.unframed.drain(..whole * HOP);
        // A caller who sends no audio never moves the timeline on. Three minutes is more than any reply.
        self.played.truncate(180 * super::MODEL_RATE as usize / HOP);
    }

    /// The player has been told to stop. What is already on its way still arrives.
    pub fn stop(&mut self, now: u64) {
        self.played.truncate((now / HOP as u64 + 16).saturating_sub(self.first) as usize);
        self.unframed.clear();
    }

    pub fn is_locked(&self) -> bool {
        self.delay.is_some()
    }

    /// Whether anything was played recently enough to be heard at the position `end`.
    pub fn is_possible(&mut self, end: u64) -> bool {
        let stale = (end / HOP as u64).saturating_sub(self.first + DELAYS as u64).min(self.played.len() as u64);
        self.played.drain(..stale as usize);
        self.first += stale;
        if self.played.is_empty() {
            self.played = VecDeque::new();
        }
        !self.played.is_empty()
    }

    /// Takes the microphone's last [`WINDOW`] samples before `end`, and says whether they are only echo.
    pub fn explains(&mut self, window: &[f32], end: u64) -> bool {
        let (frame, spectrum) = (end / HOP as u64, self.analyse(window));
        for delay in 0..DELAYS {
            let loud = self.source(frame, delay).filter(|source| source.power.iter().sum::<f32>() > AUDIBLE);
            if let Some(likeness) = loud.map(|source| source.likeness(&spectrum)) {
                let (sum, count) = &mut self.scores[delay];
                (*sum, *count) = (*sum * MEMORY + likeness, *count * MEMORY + 1.0);
            }
        }
        let scores = self.scores.iter().map(|(sum, count)| sum / (count + DOUBT)).enumerate();
        let needed = if self.delay.is_some() { RELEASE_BELOW } else { LOCK_ABOVE };
        self.delay = scores.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|best| best.1 > needed).map(|best| best.0);
        self.heard.truncate(63);
        self.heard.push_front((frame, spectrum.clone()));

        let Some(delay) = self.delay else { return false };
        self.learn_gains(delay);
        let mut excess = 0.0;
        for band in 0..BANDS {
            let ages = (delay.saturating_sub(1)..delay + 24)
                .zip([1.0, 1.0].into_iter().chain((0..).map(|age| REVERBERATION.powi(age))));
            let lingering = ages.filter_map(|(delay, left)| Some(self.source(frame, delay)?.power[band] * left));
            excess += (spectrum.power[band] - HEADROOM * self.gains[band] * lingering.fold(0.0, f32::max)).max(0.0);
        }
        excess < 0.4 * spectrum.power.iter().sum::<f32>()
    }

    fn source(&self, frame: u64, delay: usize) -> Option<&Spectrum> {
        self.played.get((frame + LEAD as u64).checked_sub(self.first + delay as u64)? as usize)
    }

    /// From the recent frames that were plainly echo, and so held nobody else's voice.
    fn learn_gains(&mut self, delay: usize) {
        let pairs = self.heard.iter().filter_map(|(frame, heard)| Some((heard, self.source(*frame, delay)?)));
        let plain: Vec<_> = pairs.filter(|(heard, source)| heard.likeness(source) > 0.45).collect();
        if plain.len() >= 3 {
            self.gains = std::array::from_fn(|band| {
                let mut ratios: Vec<f32> =
                    plain.iter().map(|(heard, source)| heard.power[band] / (source.power[band] + 1e-6)).collect();
                *ratios.select_nth_unstable_by(plain.len() / 2, f32::total_cmp).1
            });
        }
    }

    fn analyse(&self, window: &[f32]) -> Spectrum {
        if window.iter().all(|sample| *sample == 0.0) {
            return SILENCE;
        }
        let mut input: [f32; WINDOW] =
            std::array::from_fn(|n| window.get(n).map_or(0.0, |sample| sample * self.hann[n]));
        let mut bins = self.fft.make_output_vec();
        self.fft.process(&mut input, &mut bins).expect("the plan sized the buffers");
        let power: [f32; BINS] = std::array::from_fn(|bin| bins[FIRST_BIN + bin].norm_sqr());
        let level = power.map(|power| (power + 1e-7).ln());
        let mut harmonics: [f32; BINS] = std::array::from_fn(|bin| {
            let around = &level[bin.saturating_sub(4)..(bin + 5).min(BINS)];
            level[bin] - around.iter().sum::<f32>() / around.len() as f32
        });
        let length = harmonics.iter().map(|value| value * value).sum::<f32>().sqrt().max(1.0);
        harmonics.iter_mut().for_each(|value| *value /= length);
        Spectrum {
            harmonics,
            power: std::array::from_fn(|band| power[band * BINS / BANDS..][..BINS / BANDS].iter().sum()),
        }
    }
}
