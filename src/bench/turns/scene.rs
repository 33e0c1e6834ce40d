//! The scenes, and what the caller's microphone picks up in each.

use std::fmt;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use super::sounds::{NOISES, Room, TONES, between, noise, power, samples, scale_to_peak, tone};
use crate::bench::Narrate;
use crate::bench::script::*;

/// Peaks of a microphone's own noise: about -65 dBFS, and -76 dBFS.
const HISS: f32 = 0.001;
const FAINT_HISS: f32 = 0.000_275;
const PAUSE_S: f32 = 0.7;
/// How long another voice goes on after the caller's question.
const ROOM_VOICE_S: f32 = 8.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Scene {
    /// A whole question, which should be answered soon
    Turn,
    /// A 700 ms pause in mid-sentence, which should be waited through
    Pause,
    /// A sentence over a reply, which should stop it
    Interruption,
    /// One word over a reply, which should stop it
    LoneWord,
    /// A sentence over a reply and its echo, which should stop it
    OverEcho,
    /// "Mm-hmm" and the like, which should leave the reply alone
    Backchannel,
    /// A cough, a door and the like, which should leave the reply alone
    Noise,
    /// The reply's own echo, which should leave it alone
    Echo,
    /// "Yes" and the like just before the end of a question, which should be answered
    Answer,
    /// A question over another voice 20 to 30 dB down, which should be one turn that ends on time
    RoomVoice,
    /// A question that peaks at 0.03, which should be one turn that ends on time
    Quiet,
    /// A call-progress tone or a tune over a reply, which should leave it alone
    Tone,
    /// A tone, a tune or hiss after a transcription prompt, which should give no words and no reply
    Hold,
    /// A question and then a lone digit, which should be heard in the same alphabet
    Language,
    /// A correction before the reply's first word, which should be what is answered
    Correction,
}

impl Scene {
    fn lines(self) -> &'static [&'static str] {
        match self {
            Self::Turn | Self::RoomVoice | Self::Quiet => &QUESTIONS,
            Self::Pause => &HESITATIONS,
            Self::Interruption | Self::OverEcho => &INTERRUPTIONS,
            Self::LoneWord => &LONE_WORDS,
            Self::Backchannel => &BACKCHANNELS,
            Self::Noise => &NOISES,
            Self::Echo => &["echo"],
            Self::Answer => &ANSWERS,
            Self::Tone | Self::Hold => &TONES,
            Self::Language => &DIGITS,
            Self::Correction => &CORRECTIONS,
        }
    }
}

impl fmt::Display for Scene {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(json!(self).as_str().unwrap_or_default())
    }
}

pub struct Recording {
    pub name: String,
    pub samples: Vec<f32>,
}

/// One trial of a scene. Positions are in samples of `sound`.
pub struct Script {
    pub scene: Scene,
    pub label: String,
    pub sound: Vec<f32>,
    /// Where the caller's own part of it ends.
    pub end: usize,
    /// Where the caller resumes, in a pause.
    pub resumes: usize,
    pub room: Room,
    pub hiss: f32,
    pub random: Rng,
}

impl Script {
    pub fn new(scene: Scene, index: usize, seed: u64, recordings: &[Recording], narrate: Narrate) -> Result<Self> {
        let mut random = Rng::with_seed(seed ^ (scene as u64) << 32 ^ (index as u64) << 40);
        let lines = scene.lines();
        let (line, voice) = (lines[index % lines.len()], index + index / lines.len() * (lines.len() + 1));
        let (recording, mut resumes) = (recordings.iter().cycle().nth(index), 0);
        let mut sound = match (scene, recording) {
            (_, Some(recording)) => {
                let is_scripted = matches!(scene, Scene::Pause | Scene::Echo | Scene::Correction);
                ensure!(!is_scripted, "the {scene} scene cannot use recordings; name the others with --scenes");
                at_speaking_level(recording.samples.clone(), &mut random)
            }
            (Scene::Echo, _) => vec![0.0; samples(3.0)],
            (Scene::Noise, _) => noise(line, &mut random),
            (Scene::Tone | Scene::Hold, _) => tone(line, &mut random),
            _ => {
                let clip = narrate(&line.replace('|', ""), voice)?;
                let mut sound = at_speaking_level(clip.samples, &mut random);
                if let Some(&(_, at)) = line.find('|').and_then(|bar| clip.words.iter().find(|(end, _)| *end >= bar)) {
                    resumes = at + samples(PAUSE_S);
                    sound.splice(at..at, vec![0.0; resumes - at]);
                }
                sound
            }
        };
        let (mut end, mut room, mut hiss) = (sound.len(), Room::default(), HISS);
        match scene {
            Scene::Echo | Scene::OverEcho => room = Room::random(&mut random),
            Scene::Quiet => {
                scale_to_peak(&mut sound, 0.03);
                hiss = FAINT_HISS;
            }
            Scene::RoomVoice => add_room_voice(&mut sound, voice + 1, &mut random, narrate)?,
            Scene::Language => {
                let question = at_speaking_level(narrate(QUESTIONS[0], voice)?.samples, &mut random);
                sound = [question, vec![0.0; samples(2.5)], sound].concat();
                end = sound.len();
            }
            _ => {}
        }
        let label = recording.map_or(line, |recording| &recording.name).into();
        Ok(Self { scene, label, sound, end, resumes, room, hiss, random })
    }
}

fn at_speaking_level(mut sound: Vec<f32>, random: &mut Rng) -> Vec<f32> {
    scale_to_peak(&mut sound, between(random, 0.25, 0.7));
    sound
}

fn add_room_voice(sound: &mut Vec<f32>, voice: usize, random: &mut Rng, narrate: Narrate) -> Result<()> {
    let (mut talk, length) = (Vec::new(), sound.len() + samples(ROOM_VOICE_S));
    while talk.len() < length {
        talk.extend(narrate(&HESITATIONS[random.usize(..HESITATIONS.len())].replace('|', ""), voice)?.samples);
        talk.extend(vec![0.0; samples(between(random, 0.1, 0.4))]);
    }
    let gain = (power(sound) / power(&talk)).sqrt() * 10_f32.powf(between(random, -1.5, -1.0));
    sound.resize(length, 0.0);
    sound.iter_mut().zip(talk).for_each(|(sample, other)| *sample += gain * other);
    Ok(())
}
