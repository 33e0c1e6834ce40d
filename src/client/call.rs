//! A caller in real time: a microphone that never stops, and a speaker that behaves as stock clients' do.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;

use super::line::{Codec, Line};
use super::{Connection, RATE, Server, delta_bytes, length};

/// 20 ms.
pub const PACKET: usize = RATE as usize / 50;

/// Times are positions on the call's timeline, in samples.
pub struct Call {
    pub connection: Connection,
    codec: Codec,
    start: Instant,
    /// All that the speaker has played, silence included.
    pub played: Vec<f32>,
    queue: VecDeque<f32>,
    pub replies: Vec<Reply>,
    /// When the server ended a turn of the caller's.
    pub turn_ends: Vec<usize>,
    pub transcripts: Vec<String>,
}

#[derive(Default)]
pub struct Reply {
    item_id: Value,
    pub text: String,
    received: usize,
    played: usize,
    is_cancelled: bool,
    pub is_done: bool,
    pub started: Option<usize>,
    /// When it fell silent before its end.
    pub stopped: Option<usize>,
}

impl Reply {
    /// Full-Duplex-Bench's test: more than three words, or at least a second. Words are counted from the transcript,
    /// in proportion to the audio played, where the benchmark runs a recogniser.
    pub fn is_takeover(&self) -> bool {
        let words = self.text.split_whitespace().count() * self.played / self.received.max(1);
        words > 3 || self.played >= RATE as usize
    }
}

impl Call {
    pub async fn open(server: &Server, line: Line, mut session: Value, turn_detection: Value) -> Result<Self> {
        for direction in ["input", "output"] {
            session["audio"][direction]["format"] = line.format();
        }
        Ok(Self {
            connection: server.connect(session, turn_detection).await?,
            codec: Codec::new(line)?,
            start: Instant::now(),
            played: Vec::new(),
            queue: VecDeque::new(),
            replies: Vec::new(),
            turn_ends: Vec::new(),
            transcripts: Vec::new(),
        })
    }

    pub fn now(&self) -> usize {
        self.played.len()
    }

    pub fn unplayed(&self) -> usize {
        self.queue.len()
    }

    pub fn is_playing(&self) -> bool {
        !self.queue.is_empty() || self.replies.last().is_some_and(|reply| !reply.is_done)
    }

    /// Lets one packet's time pass. The speaker plays, and then what the microphone picked up is sent.
    pub async fn pass(&mut self, microphone: impl FnOnce(&[f32]) -> [f32; PACKET]) -> Result<()> {
        self.pass_and_watch(microphone, |_| {}).await
    }

    /// The same, and `watch` is shown each event.
    pub async fn pass_and_watch(
        &mut self,
        microphone: impl FnOnce(&[f32]) -> [f32; PACKET],
        mut watch: impl FnMut(&Value),
    ) -> Result<()> {
        let (now, count) = (self.now(), PACKET.min(self.queue.len()));
        self.played.extend(self.queue.drain(..count));
        self.played.resize(now + PACKET, 0.0);
        // Replies play in order, so the first that is not used up is the one playing.
        if let Some(reply) =
            self.replies.iter_mut().find(|reply| reply.played < reply.received && reply.stopped.is_none())
        {
            reply.started.get_or_insert(now);
            reply.played = reply.received.min(reply.played + count);
            reply.stopped = (reply.is_cancelled && reply.played == reply.received).then_some(now + count);
        }
        while let Some(event) = self.connection.receive(self.start + length(self.now())).await? {
            watch(&event);
            self.handle(&event).await?;
        }
        self.connection.append_bytes(&self.codec.encode(&microphone(&self.played))).await
    }

    /// Sends speech down the line with no time passing.
    pub async fn send_at_once(&mut self, samples: &[f32]) -> Result<()> {
        for packet in samples.chunks(10 * PACKET) {
            self.connection.append_bytes(&self.codec.encode(packet)).await?;
        }
        Ok(())
    }

    async fn handle(&mut self, event: &Value) -> Result<()> {
        let now = self.now();
        match (event["type"].as_str().unwrap_or_default(), self.replies.last_mut()) {
            ("response.created", _) => self.replies.push(Reply::default()),
            ("input_audio_buffer.committed", _) => self.turn_ends.push(now),
            ("conversation.item.input_audio_transcription.completed", _) => {
                self.transcripts.push(event["transcript"].as_str().unwrap_or_default().into())
            }
            ("response.output_audio_transcript.delta", Some(reply)) => {
                reply.text += event["delta"].as_str().unwrap_or_default()
            }
            ("response.output_audio.delta", Some(reply)) if reply.stopped.is_none() => {
                let samples = self.codec.decode(&delta_bytes(event)?)?;
                (reply.item_id, reply.received) = (event["item_id"].clone(), reply.received + samples.len());
                self.queue.extend(samples);
            }
            ("response.done", Some(reply)) => {
                (reply.is_done, reply.is_cancelled) = (true, event["response"]["status"] == "cancelled");
            }
            ("input_audio_buffer.speech_started", _) => {
                self.queue.clear();
                let unfinished =
                    |reply: &&mut Reply| reply.received > 0 && (reply.played < reply.received || !reply.is_done);
                for reply in self.replies.iter_mut().filter(unfinished).filter(|reply| reply.stopped.is_none()) {
                    reply.stopped = Some(now);
                    self.connection.truncate(&reply.item_id, length(reply.played)).await?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
