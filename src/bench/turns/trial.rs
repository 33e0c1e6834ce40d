//! Plays one script at a server in real time, and notes what the caller saw.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::scene::{Scene, Script};
use super::sounds::{between, samples};
use crate::bench::script::{ENQUIRY, MISTAKEN_QUESTION, OFFER, STORY, TRANSCRIPTION_PROMPT};
use crate::client::{Call, Line, PACKET, RATE, Server};

/// How long a reply may take to start.
const PATIENCE_S: f32 = 12.0;

#[derive(Serialize)]
pub struct Outcome {
    pub scene: Scene,
    pub label: String,
    /// The server took the floor: during the sound in a pause trial, and otherwise after it.
    pub takeover: bool,
    /// It ended the caller's turn in the pause, whether or not its reply could be heard in time.
    pub ended_turn_in_pause: bool,
    /// The reply was stopped before the sound began, so by nothing or by its own echo.
    pub stopped_early: bool,
    /// From the sound's start to the reply's silence.
    pub stop_ms: Option<f64>,
    /// From the sound's end to the start of the answer to it.
    pub response_ms: Option<f64>,
    /// How many turns the server made of the sound.
    pub turns: usize,
    /// From the sound's end to the end of the last of them, unless that came first.
    pub turn_end_ms: Option<f64>,
    /// In the scenes that ask for them.
    pub transcripts: Vec<String>,
    pub answer: String,
}

struct Trial {
    script: Script,
    call: Call,
    /// Where the sound starts on the call's timeline.
    onset: usize,
}

/// Gives nothing if the server would not ask the question that the scene needs.
pub async fn play(script: Script, server: &Server, line: Line, turn_detection: &Value) -> Result<Option<Outcome>> {
    let mut session = json!({"instructions": "You are a helpful voice assistant.", "max_output_tokens": 64});
    let mut turn_detection = turn_detection.clone();
    match script.scene {
        Scene::Answer => session["instructions"] = "".into(),
        Scene::Hold => {
            session["audio"]["input"]["transcription"] = json!({"model": "whisper-1", "prompt": TRANSCRIPTION_PROMPT})
        }
        Scene::Language => {
            session["audio"]["input"]["transcription"] = json!({"model": "whisper-1"});
            turn_detection["create_response"] = false.into();
        }
        _ => {}
    }
    let mut trial = Trial { script, call: Call::open(server, line, session, turn_detection).await?, onset: usize::MAX };
    trial.onset = trial.lead_in().await?;
    let asks = |call: &Call| call.replies[0].text.trim_end_matches(['"', ' ']).ends_with('?');
    if trial.script.scene == Scene::Answer && !asks(&trial.call) {
        return Ok(None);
    }
    trial.observe().await.map(Some)
}

impl Trial {
    /// Brings the call to where the scene begins, and says when the sound is to start.
    async fn lead_in(&mut self) -> Result<usize> {
        use Scene::*;
        match self.script.scene {
            Turn | Pause | RoomVoice | Quiet | Hold | Language => Ok(samples(0.5)),
            Interruption | LoneWord | OverEcho | Backchannel | Noise | Echo | Tone => {
                self.ask(STORY, |call| call.replies.first().is_some_and(|reply| reply.started.is_some())).await?;
                Ok(self.call.now() + samples(between(&mut self.script.random, 0.8, 2.0)))
            }
            Answer => {
                for _ in 0..2 {
                    self.call.connection.add_exchange(ENQUIRY, OFFER).await?;
                }
                self.ask(ENQUIRY, |call| call.replies.first().is_some_and(|reply| reply.is_done)).await?;
                let early = samples(between(&mut self.script.random, 0.2, 0.9));
                Ok(self.call.now() + self.call.unplayed().saturating_sub(early))
            }
            Correction => self.call.connection.say(MISTAKEN_QUESTION).await.map(|()| 0),
        }
    }

    async fn ask(&mut self, text: &str, is_ready: fn(&Call) -> bool) -> Result<()> {
        self.call.connection.say(text).await?;
        while !is_ready(&self.call) {
            ensure!(self.call.now() < samples(PATIENCE_S), "the server did not reply within {PATIENCE_S} s");
            self.pass().await?;
        }
        Ok(())
    }

    async fn observe(mut self) -> Result<Outcome> {
        let (scene, onset, first_answer) = (self.script.scene, self.onset, self.call.replies.len());
        let (end, is_overlap) = (onset + self.script.end, first_answer > 0);
        while self.call.now() < onset + self.script.sound.len() {
            self.pass().await?;
            let needs_reply = is_overlap && scene != Scene::Answer && self.call.replies[0].stopped.is_none();
            ensure!(!needs_reply || self.call.is_playing(), "the server's reply was too short to talk over");
        }
        let early_takeover = self.call.replies.iter().any(|reply| reply.is_takeover());
        let resumes = (self.script.resumes > 0).then(|| onset + self.script.resumes + samples(0.3));
        let ended_turn_in_pause = resumes.is_some_and(|resumes| self.call.turn_ends.iter().any(|&at| at < resumes));
        while !self.is_over(end, first_answer) {
            self.pass().await?;
        }

        let Call { replies, turn_ends, transcripts, .. } = self.call;
        let ms = |from: usize, to: usize| to.saturating_sub(from) as f64 * 1000.0 / f64::from(RATE);
        let answer = replies[first_answer..].iter().rfind(|reply| reply.started.is_some());
        let stopped = replies[..first_answer].first().and_then(|reply| reply.stopped);
        let takeover = answer.is_some_and(|answer| answer.is_takeover());
        Ok(Outcome {
            scene,
            label: self.script.label,
            takeover: if scene == Scene::Pause { early_takeover } else { takeover },
            ended_turn_in_pause,
            stopped_early: stopped.is_some_and(|at| at <= onset),
            stop_ms: stopped.filter(|&at| at > onset).map(|at| ms(onset, at)),
            response_ms: answer.and_then(|answer| answer.started).map(|at| ms(end, at)),
            turns: turn_ends.len(),
            turn_end_ms: turn_ends.last().filter(|&&at| at >= end).map(|&at| ms(end, at)),
            transcripts,
            answer: answer.map(|answer| answer.text.clone()).unwrap_or_default(),
        })
    }

    /// An answer is waited for only if one is due, or the server has given some sign that one is coming.
    fn is_over(&self, end: usize, first_answer: usize) -> bool {
        let (call, scene) = (&self.call, self.script.scene);
        let is_due = first_answer == 0 && scene != Scene::Hold || scene == Scene::Answer;
        let has_sign = !call.turn_ends.is_empty() || call.replies.iter().any(|reply| reply.stopped.is_some());
        let answer = call.replies[first_answer..].last().filter(|reply| reply.started.is_some_and(|at| at >= end));
        let is_answered = match scene {
            Scene::Language => call.transcripts.len() >= 2,
            Scene::Correction => answer.is_some_and(|answer| answer.is_done),
            _ => answer.is_some_and(|answer| answer.is_takeover() || !call.is_playing()),
        };
        is_answered || call.now() >= end + samples(if is_due || has_sign { PATIENCE_S / 2.0 } else { 2.0 })
    }

    async fn pass(&mut self) -> Result<()> {
        let Script { sound, room, hiss, random, .. } = &mut self.script;
        let microphone = |played: &[f32]| {
            std::array::from_fn(|offset| {
                let at = played.len() - PACKET + offset;
                let own = at.checked_sub(self.onset).and_then(|index| sound.get(index)).unwrap_or(&0.0);
                own + room.echo(played, at) + between(random, -*hiss, *hiss)
            })
        };
        self.call.pass(microphone).await
    }
}
