//! One question and its whole answer.

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Connection, PACKET, PATIENCE, Player, RATE, length};

pub struct Answer {
    pub heard: String,
    pub text: String,
    pub audio: Vec<f32>,
    /// When the question ended.
    pub asked: Instant,
    pub player: Player,
}

impl Connection {
    pub async fn ask_in_writing(&mut self, text: &str) -> Result<Answer> {
        self.say(text).await?;
        self.listen(Instant::now(), false).await
    }

    /// Sends the recording at once, and commits it. Needs turn detection off.
    pub async fn ask_and_commit(&mut self, samples: &[f32]) -> Result<Answer> {
        for packet in samples.chunks(RATE as usize / 5) {
            self.append(packet).await?;
        }
        let asked = Instant::now();
        self.commit_and_ask().await?;
        self.listen(asked, false).await
    }

    /// Speaks in real time. Then it commits, or keeps quiet until the server has answered by itself.
    pub async fn ask_in_real_time(&mut self, samples: &[f32], commits: bool) -> Result<Answer> {
        let (start, mut sent) = (Instant::now(), 0);
        for packet in samples.chunks(PACKET) {
            sent += packet.len();
            while self.receive(start + length(sent)).await?.is_some() {}
            self.append(packet).await?;
        }
        if commits {
            self.commit_and_ask().await?;
        }
        self.listen(start + length(sent), !commits).await
    }

    async fn listen(&mut self, asked: Instant, sends_silence: bool) -> Result<Answer> {
        let mut answer =
            Answer { heard: String::new(), text: String::new(), audio: Vec::new(), asked, player: Player::default() };
        let (mut next_packet, mut last_event) = (asked + length(PACKET), Instant::now());
        loop {
            match self.receive(if sends_silence { next_packet } else { last_event + PATIENCE }).await? {
                Some(event) if event["type"] == "response.done" => return check_status(&event).map(|()| answer),
                Some(event) => {
                    last_event = Instant::now();
                    answer.note(&event, last_event)?;
                }
                None if last_event.elapsed() >= PATIENCE => bail!("the server did not answer within {PATIENCE:?}"),
                None => {
                    self.append(&[0.0; PACKET]).await?;
                    next_packet += length(PACKET);
                }
            }
        }
    }
}

impl Answer {
    fn note(&mut self, event: &Value, now: Instant) -> Result<()> {
        let field = |name: &str| event[name].as_str().unwrap_or_default();
        match field("type") {
            "conversation.item.input_audio_transcription.completed" => self.heard += field("transcript"),
            "response.output_audio_transcript.delta" | "response.output_text.delta" => self.text += field("delta"),
            "response.output_audio.delta" => self.audio.extend(self.player.play(event, now)?),
            _ => {}
        }
        Ok(())
    }
}

pub fn check_status(done: &Value) -> Result<()> {
    if done["response"]["status"] == "failed" {
        let details = &done["response"]["status_details"];
        bail!("the response failed: {}", details["error"]["message"].as_str().unwrap_or(&details.to_string()));
    }
    Ok(())
}
