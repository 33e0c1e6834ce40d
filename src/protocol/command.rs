//! What a client can ask of a session, in no dialect's spelling.

use std::sync::Arc;

use serde_json::Value;

use super::{ChatFrame, Codec, Error, ItemKind, Modality, OutputFormat, SettingsPatch, ToolsPatch, TurnState};
use crate::media::Picture;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The client's name for the message, repeated in any error that it causes.
    pub event_id: Option<String>,
    pub command: Command,
}

/// Commands take effect in order, except that cancels and acknowledgements pass audio that is waiting.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Update(Box<SettingsPatch>),
    /// The defaults of a dialect that has only now been recognised. Not acknowledged.
    Adopt(Box<SettingsPatch>),
    Append(Append),
    Commit(Commit),
    /// Drops uncommitted audio.
    ClearInput,
    /// The camera is off, so its last frame is no longer what the caller sees.
    EndVideo,
    CreateResponse(Box<ResponseOptions>),
    /// A response of these very words.
    Say(String),
    CancelResponse {
        response_id: Option<String>,
    },
    /// Stops a reply, even one that is complete but still playing.
    ClearOutput {
        response_id: Option<String>,
    },
    /// Stops any reply and drops uncommitted audio.
    BargeIn,
    /// As `BargeIn`, but with another reason, and always answered by `InputCleared`.
    CancelInput,
    CreateItem {
        item: NewItem,
        place: Place,
    },
    RetrieveItem {
        item_id: String,
    },
    DeleteItem {
        item_id: String,
    },
    TruncateItem {
        item_id: String,
        content_index: u32,
        audio_end_ms: u64,
    },
    AckPlayback(PlaybackAck),
    /// Answered by `TurnSignal`. `state`, if any, is what the client says the turn's state is.
    SignalTurn {
        name: String,
        state: Option<TurnState>,
    },
    Heartbeat,
    /// The journal may forget the events up to this number.
    AckEvents {
        seq: u64,
    },
    Close {
        reason: String,
    },
    /// For a video chat's buffer.
    Frame(Box<ChatFrame>),
    /// Asks about the buffered frames and speech, after this last audio.
    Query {
        text: String,
        audio: Vec<u8>,
    },
    /// A video chat has sent more audio than it may, and loses all that no query has taken.
    DropSpeech,
    /// Closes the session once its answer is complete.
    Finish,
    /// A message that the dialect could not read. Its error is sent in order with the other answers.
    Refuse(Error),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Append {
    /// Encoded samples, not base64.
    pub audio: Vec<u8>,
    /// These two override the session's format for this packet.
    pub codec: Option<Codec>,
    pub rate: Option<u32>,
    pub hints: Hints,
    /// What the camera showed when this audio began, and perhaps a mosaic of what it showed before that.
    pub frames: Vec<Picture>,
}

/// What a client says about a packet of audio.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    /// Heeded only with no turn detection.
    pub is_speech: Option<bool>,
    /// Joined with the turn's other hints, and used in place of hearing.
    pub transcript: Option<String>,
    /// The unit that holds this audio must be a listen decision, and the audio interrupts nothing.
    pub force_listen: bool,
    pub force_barge_in: bool,
    pub overlap_action: Option<OverlapAction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverlapAction {
    Listen,
    Drop,
    BargeIn,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Commit {
    /// Ignored in native mode, which always decides for itself.
    pub create_response: bool,
    /// Overrides the session's own judgement of whether the turn held speech.
    pub is_speech: Option<bool>,
    /// A hint that came after the turn's last sample.
    pub transcript: Option<String>,
}

/// Each `None` takes the session's setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResponseOptions {
    /// The reply stays out of the conversation.
    pub out_of_band: bool,
    /// Answer these in place of the conversation.
    pub input: Option<Vec<InputItem>>,
    pub instructions: Option<String>,
    pub modality: Option<Modality>,
    pub output_format: Option<OutputFormat>,
    pub voice: Option<String>,
    pub speed: Option<f32>,
    pub temperature: Option<f32>,
    pub sampling: SamplingOptions,
    /// `Some(None)` takes the server's limit.
    pub max_tokens: Option<Option<usize>>,
    pub tools: ToolsPatch,
    /// Echoed with the response.
    pub metadata: Option<Value>,
}

/// What only a chat completion can set.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingOptions {
    pub top_p: Option<f32>,
    pub seed: Option<u64>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum InputItem {
    /// The id of an item in the conversation.
    Reference(String),
    New(NewItem),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewItem {
    /// `None` lets the session name it.
    pub id: Option<String>,
    pub kind: ItemKind,
    pub content: Vec<NewPart>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NewPart {
    Text(String),
    Image(Picture),
    /// Transcribed by the session unless it comes with a transcript. The format defaults to the session's.
    Audio {
        audio: Vec<u8>,
        codec: Option<Codec>,
        rate: Option<u32>,
        transcript: Option<String>,
    },
    /// Audio that has been decoded, at the models' rate.
    Samples(Arc<[f32]>),
}

/// Where a new item goes in the conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Start,
    After(String),
    End,
}

/// Times count from the start of one response: the one named, else the latest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlaybackAck {
    pub response_id: Option<String>,
    pub item_id: Option<String>,
    pub played_ms: u64,
    pub committed_ms: u64,
    /// Nothing past `committed_ms` will ever be heard.
    pub truncate: bool,
}

/// A request to attach a new socket to a resumable session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resume {
    pub session_id: String,
    pub token: String,
    /// The number of the last event received; zero for none.
    pub last_seq: u64,
}
