//! Plays one script at a server, and answers its functions.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::progress::Progress;
use super::score::Score;
use super::transcript::Entry;
use super::{Case, Mode, Settings};
use crate::client::{Call, PACKET, RATE, length};

/// How often a response is asked for after results, for one line. A thinker may call for ever.
const MAX_FOLLOW_UPS: usize = 4;
/// How long to wait for what may never come: a sign that speech was noticed, or its transcript.
const GRACE: Duration = Duration::from_secs(10);
/// In real time, the quiet that a caller leaves before the next line.
const GAP: Duration = Duration::from_millis(700);
/// Silence around a line that is sent at once, as a button that is held to talk leaves.
static MARGIN: [f32; RATE as usize / 4] = [0.0; RATE as usize / 4];

struct Caller<'a, 'b> {
    settings: &'a Settings,
    call: Call,
    progress: &'b mut Progress<'a>,
}

/// Gives the transcript, and what cut the call short if anything did.
pub async fn play<'a>(case: &'a Case<'a>, settings: &'a Settings) -> (Vec<Entry>, Result<()>) {
    let mut progress = Progress::new(case.scenario, case.script);
    let ending = converse(case, settings, &mut progress).await;
    (progress.transcript, ending)
}

async fn converse<'a>(case: &Case<'_>, settings: &'a Settings, progress: &mut Progress<'a>) -> Result<()> {
    let Case { scenario, script, .. } = case;
    let (modality, turn_detection) = match settings.mode {
        Mode::RealTime => ("audio", json!({"type": settings.detection})),
        Mode::Quick | Mode::Typed => ("text", Value::Null),
    };
    let mut session =
        json!({"instructions": scenario.instructions, "tools": scenario.tools, "output_modalities": [modality]});
    if settings.mode != Mode::Typed {
        session["audio"]["input"]["transcription"] = json!({"model": "whisper-1"});
    }
    let call = Call::open(&settings.server, settings.line, session, turn_detection).await?;
    let mut caller = Caller { settings, call, progress };
    for (index, text) in script.caller.iter().enumerate() {
        caller.say(text, case.speech.get(index).map_or(&[], Vec::as_slice)).await?;
        caller.await_turn().await?;
        // A caller who has been transferred, say, does not go on to ask for it again.
        if !script.wanted.is_empty() && Score::new(scenario, script, &caller.progress.transcript).missing.is_empty() {
            break;
        }
    }
    caller.call.connection.hang_up().await;
    Ok(())
}

impl Caller<'_, '_> {
    async fn say(&mut self, text: &str, speech: &[f32]) -> Result<()> {
        self.progress.begin_line(text);
        match self.settings.mode {
            Mode::Typed => self.call.connection.say(text).await?,
            Mode::Quick => {
                self.call.send_at_once(&[&MARGIN, speech, &MARGIN].concat()).await?;
                self.call.connection.commit_and_ask().await?;
            }
            Mode::RealTime => {
                for packet in MARGIN.chunks(PACKET).chain(speech.chunks(PACKET)) {
                    self.pass(packet).await?;
                }
                return Ok(());
            }
        }
        self.progress.expect_response();
        Ok(())
    }

    /// Waits until the server has said and called all that it will about the line.
    async fn await_turn(&mut self) -> Result<()> {
        self.await_quiet().await?;
        for _ in 0..MAX_FOLLOW_UPS {
            if !self.progress.has_unread_result {
                break;
            }
            self.call.connection.send(json!({"type": "response.create"})).await?;
            self.progress.expect_response();
            self.await_quiet().await?;
        }
        Ok(())
    }

    async fn await_quiet(&mut self) -> Result<()> {
        let (start, timeout) = (Instant::now(), self.settings.timeout);
        let mut last_active = start;
        loop {
            let progress = &self.progress;
            if progress.is_busy() {
                ensure!(start.elapsed() < timeout, "no whole response came in {timeout:?}; see --timeout");
            }
            if progress.is_busy() || self.call.unplayed() > 0 {
                last_active = Instant::now();
            } else if last_active.elapsed() >= self.linger() {
                return Ok(());
            }
            self.pass(&[]).await?;
        }
    }

    /// How long a server that owes no response is listened to.
    fn linger(&self) -> Duration {
        if !self.progress.has_noticed || self.progress.untranscribed > 0 {
            GRACE
        } else if self.settings.mode == Mode::RealTime {
            GAP
        } else {
            Duration::ZERO
        }
    }

    /// Listens for at most one packet's time. Only in real time is `speech` sent, or else silence.
    async fn pass(&mut self, speech: &[f32]) -> Result<()> {
        if self.settings.mode == Mode::RealTime {
            let microphone = |_: &[f32]| std::array::from_fn(|at| speech.get(at).copied().unwrap_or(0.0));
            self.call.pass_and_watch(microphone, |event| self.progress.handle(event, true)).await?;
        } else if let Some(event) = self.call.connection.receive(Instant::now() + length(PACKET)).await? {
            self.progress.handle(&event, false);
        }
        for item in std::mem::take(&mut self.progress.outputs) {
            self.call.connection.send(json!({"type": "conversation.item.create", "item": item})).await?;
        }
        self.progress.failure.take().map_or(Ok(()), Err)
    }
}
