//! One caller: a microphone that never stops, and a player that is reckoned from when audio arrives.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::time::sleep_until;

use super::Plan;
use super::report::{Log, Turn};
use crate::bench::{Detection, ms};
use crate::client::{Connection, FRAME_RATE, PACKET, Player, RATE, check_status, length};

const INSTRUCTIONS: &str = "You are a helpful voice assistant. Answer in three or four plain sentences.";
/// A turn fails when its answer has been silent for this long.
const PATIENCE: Duration = Duration::from_secs(20);
const REDIAL: Duration = Duration::from_secs(5);
/// How much of an answer is heard before a barge-in.
const HEARD_FIRST: Duration = Duration::from_millis(1500);
/// -66 dBFS. Digital silence would spare a server's detector its work.
const ROOM_NOISE: f32 = 0.0005;

pub struct Caller<'a> {
    pub plan: &'a Plan,
    pub number: u16,
    pub start: Instant,
    /// No question is begun after this.
    pub end: Instant,
    pub log: &'a RefCell<Log>,
}

struct Line {
    connection: Connection,
    opened: Instant,
    /// In samples.
    sent: usize,
    has_camera: bool,
    room: [f32; PACKET],
}

/// The answer to one question.
#[derive(Default)]
struct Answer {
    id: Option<Value>,
    item_id: Value,
    player: Player,
    is_done: bool,
    tokens: Option<u64>,
}

impl Caller<'_> {
    pub async fn listen(self, arrival: Instant) {
        sleep_until(arrival.into()).await;
        let stay = async {
            let mut line = self.dial(false).await?;
            while Instant::now() < self.end {
                self.pass(&mut line, &[]).await?;
            }
            anyhow::Ok(())
        };
        if let Err(cause) = stay.await {
            self.log.borrow_mut().lost_listeners.push(format!("{cause:#}"));
        }
    }

    /// Whatever goes wrong is a failed turn, and the caller dials again.
    pub async fn converse(self, mut arrival: Instant) {
        let (mut asked, mut stop) = (0, None);
        while arrival < self.end {
            sleep_until(arrival.into()).await;
            let Err(cause) = self.call(&mut asked, &mut stop).await else { return };
            let (failure, stop_ms) = (Some(format!("{cause:#}")), stop.take().map(ms));
            self.log.borrow_mut().turns.push(Turn { failure, stop_ms, ..self.turn(Instant::now()) });
            arrival = Instant::now() + REDIAL;
        }
    }

    fn turn(&self, asked: Instant) -> Turn {
        Turn { caller: self.number, at_s: ms(asked - self.start) / 1000.0, ..Turn::default() }
    }

    async fn dial(&self, has_camera: bool) -> Result<Line> {
        let Plan { server, settings, .. } = self.plan;
        let session = json!({"instructions": INSTRUCTIONS, "max_output_tokens": settings.max_tokens});
        let Ok(connection) = tokio::time::timeout(PATIENCE, server.connect(session, settings.detection.wire())).await
        else {
            bail!("the session did not open within {PATIENCE:?}")
        };
        let room = std::array::from_fn(|_| ROOM_NOISE * (2.0 * fastrand::f32() - 1.0));
        Ok(Line { connection: connection?, opened: Instant::now(), sent: 0, has_camera, room })
    }

    async fn call(&self, asked: &mut usize, stop: &mut Option<Duration>) -> Result<()> {
        let Plan { settings, questions, frames, .. } = self.plan;
        let (mut line, mut interrupted) = (self.dial(!frames.is_empty()).await?, None);
        while Instant::now() < self.end {
            let serial = usize::from(self.number) * 3 + *asked;
            *asked += 1;
            let (spoke, begun);
            (spoke, begun, *stop) =
                self.speak(&mut line, &questions[serial % questions.len()], interrupted.take()).await?;
            // Evenly spread, so that a short run has its share too.
            let percent = usize::from(settings.barge_ins);
            let barges_in = (serial + 1) * percent / 100 > serial * percent / 100;
            let answer = self.hear(&mut line, spoke, begun, barges_in).await?;
            let Some(first_sound) = answer.player.first_sound else { bail!("the answer had no sound") };
            let open_stall =
                answer.player.runs_dry.filter(|_| !answer.is_done).map_or(Duration::ZERO, |dry| dry.elapsed());
            self.log.borrow_mut().turns.push(Turn {
                first_sound_ms: Some(ms(first_sound - spoke)),
                longest_stall_ms: Some(ms(answer.player.longest_stall.max(open_stall))),
                stop_ms: stop.take().map(ms),
                answer_s: Some(answer.player.received.as_secs_f64()),
                answer_tokens: answer.tokens,
                ..self.turn(spoke)
            });
            if answer.is_playing(Instant::now()) {
                interrupted = Some(answer);
            } else {
                let next = self.end.min(Instant::now() + Duration::from_millis(settings.pause_ms.into()));
                while Instant::now() < next {
                    self.pass(&mut line, &[]).await?;
                }
            }
        }
        Ok(())
    }

    /// Gives the moment that the speech ended, the answer if it has begun already, as a full-duplex model's may have,
    /// and how long the answer that the speech interrupted played on.
    async fn speak(
        &self,
        line: &mut Line,
        question: &[f32],
        mut interrupted: Option<Answer>,
    ) -> Result<(Instant, Answer, Option<Duration>)> {
        let (began, mut stop, mut begun) = (line.clock(), None, Answer::default());
        for packet in question.chunks(PACKET) {
            for (event, now) in self.pass(line, packet).await? {
                begun.follow(&event, now)?;
                if !begun.is_playing(now) {
                    begun = Answer::default();
                }
                // Stock clients flush their player at this event.
                if let Some(answer) = interrupted.take_if(|_| event["type"] == "input_audio_buffer.speech_started") {
                    stop = Some(answer.player.runs_dry.filter(|_| answer.is_done).unwrap_or(now).min(now) - began);
                    line.connection.truncate(&answer.item_id, answer.player.played(now)).await?;
                } else if let Some(answer) = &mut interrupted {
                    answer.note(&event, now)?;
                }
            }
        }
        let spoke = began + length(question.len());
        if self.plan.settings.detection == Detection::Commit {
            line.connection.commit_and_ask().await?;
        }
        let played_on = interrupted.map(|answer| answer.player.runs_dry.unwrap_or(spoke) - began);
        Ok((spoke, begun, stop.or(played_on)))
    }

    /// Waits for the answer, and hears it to its end or until it is time to barge in.
    async fn hear(&self, line: &mut Line, spoke: Instant, mut answer: Answer, barges_in: bool) -> Result<Answer> {
        loop {
            for (event, now) in self.pass(line, &[]).await? {
                answer.follow(&event, now)?;
            }
            let now = Instant::now();
            let is_heard = answer.player.first_sound.is_some_and(|first| now >= first + HEARD_FIRST);
            if !answer.is_playing(now) || (barges_in && is_heard) {
                return Ok(answer);
            } else if now > answer.player.runs_dry.unwrap_or(spoke) + PATIENCE {
                bail!("the answer was silent for {PATIENCE:?}");
            }
        }
    }

    /// Lets the time of one packet pass, and sends it. Gives the events that came meanwhile, each with its arrival.
    async fn pass(&self, line: &mut Line, speech: &[f32]) -> Result<Vec<(Value, Instant)>> {
        let (frames, per_frame) = (&self.plan.frames, (RATE / FRAME_RATE) as usize);
        let (before, mut events) = (line.sent, Vec::new());
        line.sent += if speech.is_empty() { PACKET } else { speech.len() };
        while let Some(event) = line.connection.receive(line.clock()).await? {
            events.push((event, Instant::now()));
        }
        self.log.borrow_mut().count_packet(line.clock().elapsed());
        if line.has_camera && before.div_ceil(per_frame) < line.sent.div_ceil(per_frame) {
            line.connection.show_frame(&frames[before.div_ceil(per_frame) % frames.len()]).await?;
        }
        line.connection.append(if speech.is_empty() { &line.room } else { speech }).await?;
        Ok(events)
    }
}

impl Line {
    /// When the audio that has been sent ends.
    fn clock(&self) -> Instant {
        self.opened + length(self.sent)
    }
}

impl Answer {
    /// Or yet to begin.
    fn is_playing(&self, now: Instant) -> bool {
        !self.is_done || self.player.runs_dry.is_some_and(|dry| dry > now)
    }

    /// Keeps to the newest response, since a server that took a pause for the end starts again.
    fn follow(&mut self, event: &Value, now: Instant) -> Result<()> {
        match event["type"].as_str() {
            Some("response.created") => *self = Self { id: Some(event["response"]["id"].clone()), ..Self::default() },
            Some("input_audio_buffer.speech_started") => *self = Self::default(),
            _ => {}
        }
        self.note(event, now)
    }

    fn note(&mut self, event: &Value, now: Instant) -> Result<()> {
        let is_its = |id: &Value| self.id.as_ref().is_some_and(|own| own == id || id.is_null());
        match event["type"].as_str() {
            Some("response.output_audio.delta") if is_its(&event["response_id"]) => {
                self.item_id = event["item_id"].clone();
                self.player.play(event, now)?;
            }
            Some("response.done") if is_its(&event["response"]["id"]) => {
                check_status(event)?;
                self.is_done = event["response"]["status"] != "cancelled" || self.player.first_sound.is_some();
                self.tokens = event["response"]["usage"]["output_tokens"].as_u64();
            }
            _ => {}
        }
        Ok(())
    }
}
