//! One Media Stream. Twilio buffers what it is sent, and echoes a mark once the sound before that has been played.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use actix_ws::{AggregatedMessage, AggregatedMessageStream, CloseCode, CloseReason};
use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::engine::Tenant;
use crate::protocol::{Append, AudioDelta, Codec, Command, Event, OutputFormat, Request, Settings};
use crate::server::calls::output_buffer::{Action, OutputBuffer};
use crate::server::secrets;
use crate::server::watchdog::Watchdog;
use crate::session::{Call, Commands, Output, Sessions};

const RATE: u32 = 8000;
const BYTES_PER_MS: usize = RATE as usize / 1000;
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// Marks follow every word. So many of them are over an hour of speech.
const MAX_MARKS: usize = 16_384;

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
enum Incoming {
    Start {
        start: Start,
    },
    Media {
        media: Media,
    },
    Mark {
        mark: Mark,
    },
    Dtmf {
        dtmf: Dtmf,
    },
    Stop,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Start {
    stream_sid: String,
    call_sid: String,
    media_format: Value,
    #[serde(default)]
    custom_parameters: HashMap<String, String>,
}

#[derive(Deserialize)]
struct Media {
    track: Option<String>,
    payload: String,
}

#[derive(Deserialize)]
struct Mark {
    name: String,
}

#[derive(Deserialize)]
struct Dtmf {
    digit: char,
}

struct Socket {
    writer: actix_ws::Session,
    messages: AggregatedMessageStream,
    watchdog: Watchdog,
}

struct Line {
    stream_sid: String,
    commands: Commands,
    output: OutputBuffer,
    /// Each that has not been echoed, with the bytes since the one before it.
    marks: VecDeque<(u64, usize)>,
    mark_count: u64,
    /// Of the latest reply.
    sent_bytes: usize,
}

/// Holds the call to its end, and closes the socket, on which Twilio goes on with the call's TwiML.
pub async fn hold(
    writer: actix_ws::Session,
    messages: AggregatedMessageStream,
    watchdog: Watchdog,
    sessions: &Sessions,
    greeting: &str,
) {
    let mut socket = Socket { writer, messages, watchdog };
    let reason = match converse(&mut socket, sessions, greeting).await {
        Ok(()) => CloseReason::from(CloseCode::Normal),
        Err(cause) => {
            tracing::warn!("a telephone call has ended: {cause:#}");
            let description = format!("{cause:#}").chars().filter(char::is_ascii).take(120).collect();
            CloseReason { code: CloseCode::Policy, description: Some(description) }
        }
    };
    socket.writer.close(Some(reason)).await.ok();
}

async fn converse(socket: &mut Socket, sessions: &Sessions, greeting: &str) -> Result<()> {
    let started = tokio::time::timeout(START_TIMEOUT, socket.start()).await.context("no start message came")?;
    let Start { stream_sid, call_sid, media_format, custom_parameters: mut parameters } = started?;
    let is_usual = media_format["encoding"] == "audio/x-mulaw" && media_format["sampleRate"] == RATE;
    ensure!(is_usual, "the stream's mediaFormat is not audio/x-mulaw at {RATE} Hz");
    let is_sid = (1..=64).contains(&call_sid.len()) && call_sid.bytes().all(|byte| byte.is_ascii_alphanumeric());
    ensure!(is_sid, "callSid is not up to 64 letters and digits");
    let (instructions, voice) = (parameters.remove("instructions"), parameters.remove("voice"));
    let call = Call { id: call_sid.into(), format: OutputFormat { codec: Codec::Ulaw, rate: Some(RATE) } };
    let (commands, mut outputs) =
        sessions.open_call(Tenant::default(), Settings { instructions, voice, ..Settings::default() }, call).await?;
    let mut line = Line {
        stream_sid,
        commands,
        output: OutputBuffer::new(BYTES_PER_MS),
        marks: VecDeque::new(),
        mark_count: 0,
        sent_bytes: 0,
    };
    let greeting = parameters.remove("greeting").unwrap_or(greeting.into());
    if !greeting.trim().is_empty() {
        line.send(Command::Say(greeting), 0).await;
    }
    loop {
        tokio::select! {
            message = socket.messages.recv() => match socket.read(message).await? {
                Incoming::Stop => return Ok(()),
                message => line.receive(message).await?,
            },
            output = outputs.next() => {
                let Some(Output::Event(event, _)) = output else { return Ok(()) };
                line.output.handle_event(&event);
                match &*event {
                    Event::Audio(delta) => line.play(delta, socket).await?,
                    // No client is there to be told. Its message may quote the conversation.
                    Event::Error(error) => tracing::warn!(code = ?error.code, "an error in a telephone call"),
                    _ => {}
                }
            }
        }
        line.act(socket).await?;
    }
}

impl Socket {
    async fn start(&mut self) -> Result<Start> {
        loop {
            let message = self.messages.recv().await;
            match self.read(message).await? {
                Incoming::Start { start } => return Ok(start),
                other => ensure!(matches!(other, Incoming::Other), "the stream did not begin with a start message"),
            }
        }
    }

    async fn read(&mut self, message: Option<Result<AggregatedMessage, actix_ws::ProtocolError>>) -> Result<Incoming> {
        self.watchdog.reset();
        Ok(match message.transpose()? {
            Some(AggregatedMessage::Text(text)) => {
                // The parser's own complaint may quote the instructions, which no log holds.
                serde_json::from_str(&text).ok().context("a message is not one of Twilio's")?
            }
            Some(AggregatedMessage::Ping(bytes)) => self.writer.pong(&bytes).await.map(|()| Incoming::Other)?,
            Some(AggregatedMessage::Pong(_) | AggregatedMessage::Binary(_)) => Incoming::Other,
            Some(AggregatedMessage::Close(_)) | None => Incoming::Stop,
        })
    }

    async fn write(&mut self, message: Value) -> Result<()> {
        Ok(self.writer.text(message.to_string()).await?)
    }
}

impl Line {
    async fn send(&self, command: Command, bytes: usize) {
        self.commands.send(Request { event_id: None, command }, bytes).await;
    }

    async fn receive(&mut self, message: Incoming) -> Result<()> {
        match message {
            Incoming::Media { media } if media.track.as_deref() != Some("outbound") => {
                let audio = STANDARD.decode(media.payload).context("a payload is not base64")?;
                let (bytes, codec, rate) = (audio.len(), Some(Codec::Ulaw), Some(RATE));
                self.send(Command::Append(Append { audio, codec, rate, ..Append::default() }), bytes).await;
            }
            // A clear has Twilio echo the marks that it drops, which are forgotten by then.
            Incoming::Mark { mark } => {
                let echoed =
                    self.marks.iter().position(|(name, _)| mark.name.parse() == Ok(*name)).map_or(0, |at| at + 1);
                self.output.handle_played(self.marks.drain(..echoed).map(|(_, bytes)| bytes).sum());
            }
            Incoming::Dtmf { dtmf } => {
                self.commands.announce(Event::KeyPressed { key: dtmf.digit, at: secrets::now() })
            }
            _ => {}
        }
        Ok(())
    }

    /// With a mark at the end of each word, so that history keeps just the words that were heard.
    async fn play(&mut self, AudioDelta { audio, marks, first, .. }: &AudioDelta, socket: &mut Socket) -> Result<()> {
        let (before, mut start) = (if *first { 0 } else { self.sent_bytes }, 0);
        self.sent_bytes = before + audio.len();
        let word_ends = marks.iter().map(|mark| (mark.audio_end_ms as usize * BYTES_PER_MS).saturating_sub(before));
        for end in word_ends.filter(|end| *end < audio.len()).chain([audio.len()]) {
            let Some(piece @ [_, ..]) = audio.get(start..end) else { continue };
            ensure!(self.marks.len() < MAX_MARKS, "no mark has been echoed");
            (start, self.mark_count) = (end, self.mark_count + 1);
            self.marks.push_back((self.mark_count, piece.len()));
            let (sid, name) = (&self.stream_sid, self.mark_count.to_string());
            socket
                .write(json!({"event": "media", "streamSid": sid, "media": {"payload": STANDARD.encode(piece)}}))
                .await?;
            socket.write(json!({"event": "mark", "streamSid": sid, "mark": {"name": name}})).await?;
        }
        Ok(())
    }

    async fn act(&mut self, socket: &mut Socket) -> Result<()> {
        while let Some(action) = self.output.poll_action() {
            match action {
                Action::Announce(event) => self.commands.announce(event),
                Action::Send(command) => self.send(command, 0).await,
                Action::Clear => {
                    self.marks.clear();
                    socket.write(json!({"event": "clear", "streamSid": self.stream_sid})).await?;
                }
            }
        }
        Ok(())
    }
}
