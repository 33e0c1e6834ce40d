//! Plays pauses, interruptions, backchannels, noise and echo at a server, and reports how it takes turns.
//!
//! Takeovers and latencies are those of Full-Duplex-Bench (<https://arxiv.org/abs/2503.04721>, <https://arxiv.org/abs/2507.23159>).

use std::fmt;

use anyhow::{Result, ensure};
use fastrand::Rng;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::script::*;
use super::sounds::{NOISES, Room, between, noise, samples, scale_to_peak};
use super::{Narrate, Spread};
use crate::client::{Call, PACKET, RATE, Server};

/// A quiet microphone's own noise, at about -65 dBFS.
const HISS: f32 = 0.001;
const PAUSE_S: f32 = 0.7;
/// How long a reply may take to start.
const PATIENCE_S: f32 = 12.0;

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
}

pub struct Plan {
    pub server: Server,
    pub turn_detection: Value,
    pub scenes: Vec<Scene>,
    pub trials: usize,
    pub callers: usize,
    pub seed: u64,
}

struct Trial {
    scene: Scene,
    label: String,
    sound: Vec<f32>,
    /// Where the speaker resumes, in a pause trial.
    resumes: usize,
    room: Room,
    random: Rng,
}

#[derive(Serialize)]
struct Outcome {
    scene: Scene,
    label: String,
    /// The server took the floor: during the sound in a pause trial, and otherwise after it.
    takeover: bool,
    /// It ended the caller's turn in the pause, whether or not its reply could be heard in time.
    ended_turn_in_pause: bool,
    /// The reply was stopped before the sound began, so by nothing or by its own echo.
    stopped_early: bool,
    /// From the sound's start to the reply's silence.
    stop_ms: Option<f64>,
    /// From the sound's end to the start of the answer to it.
    response_ms: Option<f64>,
}

#[derive(Serialize)]
struct Summary {
    scene: Scene,
    trials: usize,
    takeover_rate: f64,
    ended_turn_in_pause_rate: f64,
    stop_rate: f64,
    /// Neither stopped nor answered.
    left_alone_rate: f64,
    stop_ms: Option<Spread>,
    response_ms: Option<Spread>,
}

#[derive(Serialize)]
pub struct Report {
    scenes: Vec<Summary>,
    trials: Vec<Outcome>,
}

pub async fn run(plan: &Plan, narrate: Narrate<'_>) -> Result<Report> {
    // All the speech is made first, so that making it takes no time from a server on the same machine.
    let mut trials = Vec::new();
    for (&scene, index) in plan.scenes.iter().flat_map(|scene| (0..plan.trials).map(move |index| (scene, index))) {
        trials.push(Trial::new(scene, index, plan.seed, narrate)?);
    }
    let outcomes = stream::iter(trials).map(|trial| trial.play(plan)).buffered(plan.callers);
    let trials: Vec<Outcome> = outcomes.try_collect().await?;
    let summarise = |&scene: &Scene| {
        let own = || trials.iter().filter(move |outcome| outcome.scene == scene);
        let rate = |test: fn(&&Outcome) -> bool| own().filter(test).count() as f64 / plan.trials as f64;
        Summary {
            scene,
            trials: plan.trials,
            takeover_rate: rate(|outcome| outcome.takeover),
            ended_turn_in_pause_rate: rate(|outcome| outcome.ended_turn_in_pause),
            stop_rate: rate(|outcome| outcome.stop_ms.is_some()),
            left_alone_rate: rate(|outcome| {
                !outcome.stopped_early && outcome.stop_ms.is_none() && outcome.response_ms.is_none()
            }),
            stop_ms: Spread::of(own().filter_map(|outcome| outcome.stop_ms)),
            response_ms: Spread::of(own().filter(|outcome| outcome.takeover).filter_map(|outcome| outcome.response_ms)),
        }
    };
    Ok(Report { scenes: plan.scenes.iter().map(summarise).collect(), trials })
}

impl Trial {
    fn new(scene: Scene, index: usize, seed: u64, narrate: Narrate) -> Result<Self> {
        let mut random = Rng::with_seed(seed ^ (scene as u64) << 32 ^ (index as u64) << 40);
        let lines: &[&str] = match scene {
            Scene::Turn => &QUESTIONS,
            Scene::Pause => &HESITATIONS,
            Scene::Interruption | Scene::OverEcho => &INTERRUPTIONS,
            Scene::LoneWord => &LONE_WORDS,
            Scene::Backchannel => &BACKCHANNELS,
            Scene::Noise => &NOISES,
            Scene::Echo => &["echo"],
        };
        let (label, mut resumes) = (lines[index % lines.len()], 0);
        let sound = match scene {
            Scene::Echo => vec![0.0; samples(3.0)],
            Scene::Noise => noise(label, &mut random),
            _ => {
                let mut clip = narrate(&label.replace('|', ""), index + index / lines.len() * (lines.len() + 1))?;
                scale_to_peak(&mut clip.samples, between(&mut random, 0.25, 0.7));
                if let Some(&(_, at)) = label.find('|').and_then(|bar| clip.words.iter().find(|(end, _)| *end >= bar)) {
                    resumes = at + samples(PAUSE_S);
                    clip.samples.splice(at..at, vec![0.0; resumes - at]);
                }
                clip.samples
            }
        };
        let room =
            if matches!(scene, Scene::Echo | Scene::OverEcho) { Room::random(&mut random) } else { Room::default() };
        Ok(Self { scene, label: label.into(), sound, resumes, room, random })
    }

    async fn play(mut self, plan: &Plan) -> Result<Outcome> {
        let is_overlap = !matches!(self.scene, Scene::Turn | Scene::Pause);
        let session = json!({"instructions": "You are a helpful voice assistant.", "max_output_tokens": 64});
        let mut call = Call::new(plan.server.connect(session, plan.turn_detection.clone()).await?);
        let mut onset = samples(0.5);
        if is_overlap {
            call.connection.say(STORY).await?;
            while call.replies.first().is_none_or(|reply| reply.started.is_none()) {
                ensure!(call.now() < samples(PATIENCE_S), "the server did not start speaking within {PATIENCE_S} s");
                self.pass(&mut call, usize::MAX).await?;
            }
            onset = call.now() + samples(between(&mut self.random, 0.8, 2.0));
        }
        let (end, first_answer) = (onset + self.sound.len(), call.replies.len());
        while call.now() < end {
            self.pass(&mut call, onset).await?;
            let is_cut = call.replies.first().is_some_and(|reply| reply.stopped.is_some());
            ensure!(!is_overlap || is_cut || call.is_playing(), "the server's reply was too short to talk over");
        }
        let early_takeover = call.replies.iter().any(|reply| reply.is_takeover());
        let ended_turn_in_pause =
            call.turn_ends.iter().any(|&at| at < onset + self.resumes + samples(0.3)) && self.resumes > 0;

        // An answer is waited for only if the server has given some sign that one is coming.
        loop {
            let is_expected = !is_overlap || call.replies[0].stopped.is_some() || !call.turn_ends.is_empty();
            let answer = call.replies[first_answer..].last().filter(|reply| reply.started.is_some_and(|at| at >= end));
            let is_over = answer.is_some_and(|answer| answer.is_takeover() || !call.is_playing());
            if is_over || call.now() >= end + samples(if is_expected { PATIENCE_S / 2.0 } else { 2.0 }) {
                break;
            }
            self.pass(&mut call, onset).await?;
        }
        let ms = |from: usize, to: usize| to.saturating_sub(from) as f64 * 1000.0 / f64::from(RATE);
        let answer = call.replies[first_answer..].iter().rfind(|reply| reply.started.is_some());
        let stopped = call.replies[..first_answer].first().and_then(|reply| reply.stopped);
        Ok(Outcome {
            scene: self.scene,
            label: self.label,
            takeover: if self.scene == Scene::Pause {
                early_takeover
            } else {
                answer.is_some_and(|answer| answer.is_takeover())
            },
            ended_turn_in_pause,
            stopped_early: stopped.is_some_and(|at| at <= onset),
            stop_ms: stopped.filter(|&at| at > onset).map(|at| ms(onset, at)),
            response_ms: answer.and_then(|answer| answer.started).map(|at| ms(end, at)),
        })
    }

    async fn pass(&mut self, call: &mut Call, onset: usize) -> Result<()> {
        call.pass(|played| {
            std::array::from_fn(|offset| {
                let at = played.len() - PACKET + offset;
                let own = at.checked_sub(onset).and_then(|index| self.sound.get(index)).unwrap_or(&0.0);
                own + self.room.echo(played, at) + between(&mut self.random, -HISS, HISS)
            })
        })
        .await
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lines = self.scenes.iter().map(|summary| {
            let percent = |rate: f64| format!("{:.0}%", 100.0 * rate);
            let timing = |spread: Option<Spread>| spread.map_or(String::new(), |spread| format!(" ({spread})"));
            let takeovers = format!("takeovers {}{}", percent(summary.takeover_rate), timing(summary.response_ms));
            let findings = match summary.scene {
                Scene::Turn => takeovers,
                Scene::Pause => {
                    let ended = percent(summary.ended_turn_in_pause_rate);
                    format!("turn ended in the pause {ended}; audible takeovers {}", percent(summary.takeover_rate))
                }
                Scene::Interruption | Scene::LoneWord | Scene::OverEcho => {
                    format!("stopped {}{}; {takeovers}", percent(summary.stop_rate), timing(summary.stop_ms))
                }
                Scene::Backchannel | Scene::Noise | Scene::Echo => {
                    format!("left alone {}", percent(summary.left_alone_rate))
                }
            };
            format!("{:<13} {} trials: {findings}", json!(summary.scene).as_str().unwrap_or_default(), summary.trials)
        });
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}
