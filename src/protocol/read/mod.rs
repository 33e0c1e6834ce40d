//! From a client's JSON to commands.

mod fields;
mod format;
mod http;
mod item;
mod json;
mod nested;
mod picture;
mod session;
mod tools;
mod video_chat;

use serde_json::Value;

use super::*;
use fields::{Fields, shorten};
use format::Direction;
pub use http::{Completion, Speech, SpeechFormat};
pub use nested::{Change, merge_fields};

/// A client's message that is at least a JSON object.
pub struct Message(Value);

pub enum Reading {
    Request(Request),
    Resume(Resume),
}

impl Message {
    pub fn parse(text: &str, dialect: Dialect, max_depth: usize) -> Result<Self, Error> {
        let value = json::parse(text, max_depth)?;
        value.is_object().then_some(Self(value)).ok_or_else(|| bad_event(dialect, "a message must be a JSON object"))
    }

    pub fn is_audio(&self) -> bool {
        self.0["type"] == "input_audio_buffer.append"
    }

    /// The dialect that it gives away, if it is an update.
    pub fn dialect(&self) -> Option<Dialect> {
        match self.0["type"].as_str()? {
            "session.update" => Some(Dialect::of_session(&self.0["session"])),
            "transcription_session.update" => Some(Dialect::Beta),
            _ => None,
        }
    }

    /// The user's opening words, which a duplex client may put in its first update.
    pub fn opening_words(&self) -> Option<Request> {
        let session = &self.0["session"];
        let text =
            session["initial_user_text"].as_str().or(session["extra_body"]["duplex_initial_user_text"].as_str())?;
        let item = NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![NewPart::Text(text.into())] };
        Some(Request { event_id: None, command: Command::CreateItem { item, place: Place::End } })
    }

    /// As the first message of a video chat.
    pub fn chat_config(&self) -> Result<SettingsPatch, Error> {
        video_chat::config(&self.0)
    }

    /// As a later one. `None` if it is to be ignored.
    pub fn chat_request(&self) -> Option<Request> {
        let command = video_chat::command(&self.0).unwrap_or_else(|error| Some(Command::Refuse(error)))?;
        Some(Request { event_id: None, command })
    }

    /// What cannot be read becomes a command to refuse it, so that its error keeps its place among the answers.
    pub fn read(&self, dialect: Dialect) -> Reading {
        let event = Fields { value: &self.0, path: String::new(), dialect };
        let command = match self.0["type"].as_str() {
            Some("session.resume") if dialect == Dialect::Duplex => match resume(&event) {
                Some(resume) => return Reading::Resume(resume),
                None => Err(Error::new(
                    Code::Wire("invalid_session_resume"),
                    "a resume needs a session_id and a resume_token",
                )),
            },
            Some(kind) => command(kind, &event),
            None => Err(bad_event(dialect, "a message must have a string \"type\"").at("type")),
        };
        let event_id = event.id(&["event_id"]).ok().flatten();
        Reading::Request(Request { event_id, command: command.unwrap_or_else(Command::Refuse) })
    }
}

fn bad_event(dialect: Dialect, message: &str) -> Error {
    Error::new(Code::Wire(if dialect == Dialect::Duplex { "bad_event" } else { "invalid_event" }), message)
}

fn resume(event: &Fields) -> Option<Resume> {
    let last_seq = event.count(&["last_received_server_event_seq"]).ok()?.unwrap_or(0);
    Some(Resume { session_id: event.id(&["session_id"]).ok()??, token: event.id(&["resume_token"]).ok()??, last_seq })
}

fn command(kind: &str, event: &Fields) -> Result<Command, Error> {
    let is_duplex = event.dialect == Dialect::Duplex;
    let item_id = || event.id(&["item_id"])?.ok_or_else(|| event.missing("item_id"));
    Ok(match kind {
        "session.update" | "transcription_session.update" => {
            let session = event.object(&["session"])?.or(is_duplex.then(|| event.clone()));
            let patch = session::patch(&session.ok_or_else(|| event.missing("session"))?)?;
            let mode = if kind == "session.update" { patch.mode } else { Some(Mode::Transcription) };
            Command::Update(SettingsPatch { mode, ..patch }.into())
        }
        "input_audio_buffer.append" => Command::Append(append(event)?),
        "input_audio_buffer.commit" if !is_duplex => Command::Commit(Commit::default()),
        "input_audio_buffer.clear" => Command::ClearInput,
        "antiphon.video.end" => Command::EndVideo,
        "response.create" => {
            let options = event.object(&["response"])?.as_ref().map(session::response_options).transpose()?;
            Command::CreateResponse(options.unwrap_or_default().into())
        }
        "response.cancel" => Command::CancelResponse { response_id: event.id(&["response_id"])? },
        "output_audio_buffer.clear" => Command::ClearOutput { response_id: event.id(&["response_id"])? },
        "conversation.item.create" => Command::CreateItem {
            item: item::new_item(&event.object(&["item"])?.ok_or_else(|| event.missing("item"))?)?,
            place: match event.id(&["previous_item_id"])? {
                Some(id) if id == "root" => Place::Start,
                Some(id) => Place::After(id),
                None => Place::End,
            },
        },
        "conversation.item.retrieve" => Command::RetrieveItem { item_id: item_id()? },
        "conversation.item.delete" => Command::DeleteItem { item_id: item_id()? },
        "conversation.item.truncate" => Command::TruncateItem {
            item_id: item_id()?,
            content_index: event.small_count(&["content_index"])?.unwrap_or(0),
            audio_end_ms: event.count(&["audio_end_ms"])?.ok_or_else(|| event.missing("audio_end_ms"))?,
        },
        _ if is_duplex => duplex_command(kind, event)?,
        _ => return Err(unknown(kind)),
    })
}

fn duplex_command(kind: &str, event: &Fields) -> Result<Command, Error> {
    Ok(match kind {
        "input_audio_buffer.commit" | "input.commit" => Command::Commit(Commit {
            create_response: event.flag(&["response_create", "create_response"])?.unwrap_or(kind == "input.commit"),
            is_speech: event.flag(&["is_speech"])?,
            transcript: None,
        }),
        "barge_in" => Command::BargeIn,
        "input.cancel" => Command::CancelInput,
        "playback.ack" | "audio.playback_ack" => {
            let played_ms = event.count(&["played_ms"])?.ok_or_else(|| event.missing("played_ms"))?;
            Command::AckPlayback(PlaybackAck {
                response_id: event.id(&["response_id"])?,
                item_id: event.id(&["item_id"])?,
                played_ms,
                committed_ms: event.count(&["committed_ms"])?.unwrap_or(played_ms),
                truncate: event.flag(&["truncate"])?.unwrap_or(false),
            })
        }
        "turn.signal" | "signal_turn" => signal(event)?,
        "session.heartbeat" => Command::Heartbeat,
        "session.event_ack" => {
            let seq = event.value["server_event_seq"].as_u64();
            let invalid =
                || Error::new(Code::Wire("invalid_event_ack"), "server_event_seq must be a whole number, zero or more");
            Command::AckEvents { seq: seq.ok_or_else(invalid)? }
        }
        "session.close" | "close" | "close_session" => {
            Command::Close { reason: event.id(&["reason"])?.unwrap_or_else(|| "client_close".into()) }
        }
        "input.text.append" | "input_text.append" | "push_text" => {
            let message = "text cannot be appended to the audio stream; send it with conversation.item.create";
            return Err(Error::new(Code::Wire("native_text_append_unsupported"), message));
        }
        _ => return Err(unknown(kind)),
    })
}

fn unknown(kind: &str) -> Error {
    Error::new(Code::Wire("unknown_event"), format!("there is no client event {:?}", shorten(kind))).at("type")
}

fn signal(event: &Fields) -> Result<Command, Error> {
    let name = event.id(&["event"])?.ok_or_else(|| event.missing("event"))?;
    let commands = ["barge_in", "input.cancel", "response.cancel", "output_audio_buffer.clear", "session.update"];
    if commands.contains(&name.as_str()) || name.starts_with("conversation.item.") {
        return command(&name, &event.object(&["payload"])?.unwrap_or_else(|| event.clone()));
    }
    let state = match name.as_str() {
        "user_started" => Some(TurnState::UserSpeaking),
        "user_committed" => Some(TurnState::UserCommitted),
        "assistant_started" => Some(TurnState::AssistantGenerating),
        "assistant_done" => Some(TurnState::Idle),
        _ => None,
    };
    Ok(Command::SignalTurn { name, state })
}

fn append(event: &Fields) -> Result<Append, Error> {
    let frames = picture::frames(event)?;
    let audio = event.base64(&["audio", "delta"])?.or(frames.first().map(|_| Vec::new()));
    let audio = audio.ok_or_else(|| event.missing("audio"))?;
    if event.dialect != Dialect::Duplex {
        return Ok(Append { audio, frames, ..Append::default() });
    }

    let (codec, rate) = format::format(event, &["format", "input_audio_format"], Direction::In)?;
    let probability = event.number(&["vad.speech_probability", "vad.probability", "speech_probability"])?;
    let overlap_action = match event.text(&["overlap_action", "overlap"])? {
        Some("barge_in" | "interrupt" | "cancel") => Some(OverlapAction::BargeIn),
        Some("listen" | "continue" | "continue_output" | "ack") => Some(OverlapAction::Listen),
        Some("drop" | "ignore" | "silence") => Some(OverlapAction::Drop),
        _ => None,
    };
    let hints = Hints {
        is_speech: event
            .flag(&["is_speech", "speech", "vad.is_speech"])?
            .or(probability.map(|probability| probability >= 0.5)),
        transcript: event.string(&["transcript", "text"])?,
        force_listen: event.flag(&["force_listen"])?.unwrap_or(false),
        force_barge_in: event.flag(&["force_barge_in"])?.unwrap_or(false),
        overlap_action,
    };
    Ok(Append { audio, frames, codec, rate: event.small_count(&["sample_rate_hz", "sample_rate"])?.or(rate), hints })
}
