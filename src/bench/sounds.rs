//! Synthetic noises, and a room that carries the speaker's sound back to the microphone.

use std::f32::consts::TAU;

use fastrand::Rng;

use crate::client::RATE;

pub const NOISES: [&str; 5] = ["cough", "door", "typing", "rustle", "chime"];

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
