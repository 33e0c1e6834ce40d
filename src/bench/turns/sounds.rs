//! Synthetic noises and tones, and a room that carries the speaker's sound back to the microphone.

use std::f32::consts::TAU;

use fastrand::Rng;

use crate::client::RATE;

pub const NOISES: [&str; 5] = ["cough", "door", "typing", "rustle", "chime"];
pub const TONES: [&str; 10] =
    ["ringback", "tune", "busy", "chords", "dial", "hiss", "british-ringback", "keys", "intercept", "fax"];
const TONE_S: f32 = 4.0;

pub fn samples(seconds: f32) -> usize {
    (seconds * RATE as f32) as usize
}

pub fn between(random: &mut Rng, least: f32, most: f32) -> f32 {
    least + (most - least) * random.f32()
}

/// Noise that rings at these frequencies, rises for `attack` seconds and dies away over `decay`.
fn burst(random: &mut Rng, resonances: &[f32], attack: f32, decay: f32) -> Vec<f32> {
    let mut states = vec![(0.0, 0.0); resonances.len()];
    let sample = |n: usize| {
        let time = n as f32 / RATE as f32;
        let input =
            between(random, -1.0, 1.0) * (time / attack).min(1.0) * (-5.0 * (time - attack).max(0.0) / decay).exp();
        let ring = |((last, before), hertz): (&mut (f32, f32), &f32)| {
            let (angle, radius) = (TAU * hertz / RATE as f32, 1.0 - hertz / 2.0 / RATE as f32);
            (*last, *before) =
                (input * angle.sin() + 2.0 * radius * angle.cos() * *last - radius * radius * *before, *last);
            *last
        };
        states.iter_mut().zip(resonances).map(ring).sum()
    };
    (0..samples(attack + decay)).map(sample).collect()
}

pub fn noise(name: &str, random: &mut Rng) -> Vec<f32> {
    let pitch = between(random, 0.8, 1.25);
    let mut sound = match name {
        "cough" => {
            [0.3, 0.25].map(|decay| burst(random, &[450.0 * pitch, 1400.0 * pitch, 2600.0], 0.015, decay)).concat()
        }
        "door" => burst(random, &[90.0 * pitch, 240.0 * pitch, 700.0], 0.002, 0.5),
        "typing" => (0..8)
            .flat_map(|_| {
                [burst(random, &[1800.0 * pitch, 4200.0], 0.001, 0.03), vec![0.0; samples(between(random, 0.04, 0.14))]]
            })
            .flatten()
            .collect(),
        "rustle" => burst(random, &[900.0, 2500.0 * pitch, 5000.0, 8000.0], 0.3, 0.8),
        _ => (0..samples(0.8))
            .map(|n| n as f32 / RATE as f32)
            .map(|time| {
                ((TAU * 660.0 * pitch * time).sin() + 0.4 * (TAU * 1320.0 * pitch * time).sin()) * (-4.0 * time).exp()
            })
            .collect(),
    };
    scale_to_peak(&mut sound, between(random, 0.2, 0.6));
    sound
}

/// What a telephone line plays when nobody is speaking. The signals are those of ITU-T E.180.
pub fn tone(name: &str, random: &mut Rng) -> Vec<f32> {
    let length = samples(TONE_S);
    let mut sound = Vec::new();
    let (key, beat, harmonics) = (between(random, 130.0, 440.0), between(random, 0.18, 0.5), random.u8(1..8));
    while sound.len() < length {
        let pitch = key * 2_f32.powf(f32::from(random.u8(..15)) / 12.0);
        let keys = [[697.0, 770.0, 852.0, 941.0][random.usize(..4)], [1209.0, 1336.0, 1477.0][random.usize(..3)]];
        sound.extend(match name {
            "ringback" => beep(&[440.0, 480.0], 2.0, 4.0),
            "busy" => beep(&[480.0, 620.0], 0.5, 0.5),
            "dial" => beep(&[350.0, 440.0], TONE_S, 0.0),
            "british-ringback" => [0.2, 2.0].map(|gap| beep(&[400.0, 450.0], 0.4, gap)).concat(),
            "keys" => beep(&keys, 0.1, 0.15),
            "intercept" => {
                [(950.0, 0.0), (1400.0, 0.0), (1800.0, 1.0)].map(|(hz, gap)| beep(&[hz], 0.33, gap)).concat()
            }
            "fax" => beep(&[1100.0], 0.5, 3.0),
            "tune" => note(&[pitch], harmonics, beat),
            "chords" => note(&[pitch, 1.26 * pitch, 1.5 * pitch], harmonics, 2.0 * beat),
            _ => (0..length).map(|_| between(random, -1.0, 1.0)).collect(),
        });
    }
    sound.truncate(length);
    scale_to_peak(&mut sound, between(random, 0.1, 0.4));
    sound
}

fn sines(pitches: &[f32], n: usize) -> f32 {
    pitches.iter().map(|hertz| (TAU * hertz * n as f32 / RATE as f32).sin()).sum()
}

fn beep(pitches: &[f32], seconds: f32, gap: f32) -> Vec<f32> {
    (0..samples(seconds)).map(|n| sines(pitches, n)).chain(vec![0.0; samples(gap)]).collect()
}

fn note(pitches: &[f32], harmonics: u8, seconds: f32) -> Vec<f32> {
    let sample = |n: usize| {
        let wave: f32 = (1..=harmonics).map(|k| sines(pitches, n * usize::from(k)) / f32::from(k)).sum();
        let time = n as f32 / RATE as f32;
        wave * (-3.0 * time).exp() * (time / 0.01).min(1.0)
    };
    (0..samples(seconds)).map(sample).collect()
}

pub fn power(sound: &[f32]) -> f32 {
    sound.iter().map(|sample| sample * sample).sum::<f32>() / sound.len() as f32
}

pub fn scale_to_peak(sound: &mut [f32], peak: f32) {
    let gain = peak / sound.iter().fold(f32::EPSILON, |top, sample| top.max(sample.abs()));
    sound.iter_mut().for_each(|sample| *sample *= gain);
}

/// The paths from speaker to microphone, each a delay and a gain.
#[derive(Default)]
pub struct Room(Vec<(usize, f32)>);

impl Room {
    /// 40 to 400 ms late and 6 to 20 dB down, with 150 ms of reflections that carry half the direct sound's energy.
    pub fn random(random: &mut Rng) -> Self {
        let (delay, gain) = (samples(between(random, 0.04, 0.4)), 10_f32.powf(between(random, -1.0, -0.3)));
        let reflection = |_| {
            let late = between(random, 0.003, 0.15);
            (delay + samples(late), gain * between(random, -0.5, 0.5) * (-late / 0.05).exp())
        };
        Self((0..40).map(reflection).chain([(delay, gain)]).collect())
    }

    pub fn echo(&self, played: &[f32], at: usize) -> f32 {
        self.0.iter().filter_map(|&(delay, gain)| Some(played.get(at.checked_sub(delay)?)? * gain)).sum()
    }
}
