//! What a session tells its client, in no dialect's spelling.
//!
//! Events are coarse: a dialect expands each into as many wire messages as its clients expect, or none.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Codec, Error, FrameAck, FrameRecord, Modality, OutputFormat, OverlapAction, OverlapPolicy, Settings};
use crate::functions::Call;
use crate::media::Picture;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The first event. `resume_token` is there if the session is resumable.
    Created {
        session: Box<SessionView>,
        resume_token: Option<String>,
    },
    Updated(Box<SessionView>),
    /// The first event on a resumed socket, ahead of the replay.
    Resumed {
        session: Box<SessionView>,
        resume_token: String,
        generation: u64,
    },
    /// The last event on a socket that a resume displaced.
    Replaced {
        generation: u64,
    },
    /// The journal overflowed: the session goes on, unnumbered, and can no longer be resumed.
    JournalOverflowed,
    HeartbeatAck,
    /// A session's last event is this or `Expired`.
    Closed {
        reason: String,
    },
    Expired(Expiry),

    /// `item_id` names the coming user item. Times count the audio appended since the session opened.
    SpeechStarted {
        item_id: String,
        audio_start_ms: u64,
    },
    SpeechStopped {
        item_id: String,
        audio_end_ms: u64,
    },
    /// The user stayed silent for `idle_timeout_ms`. An empty turn and a response follow.
    IdleTimeout {
        item_id: String,
        audio_start_ms: u64,
        audio_end_ms: u64,
    },
    /// A user turn is in the conversation, and its item is complete but for the transcript.
    Committed(Committed),
    InputCleared,
    /// More of a transcript. A live caption comes before its item is committed.
    TranscriptDelta {
        item_id: String,
        content_index: u32,
        delta: String,
    },
    /// Sent if the session's settings ask for transcription, or the client hinted the words.
    Transcribed {
        item_id: String,
        content_index: u32,
        transcript: String,
        /// An ISO 639 code, or empty if the words were not heard here.
        language: String,
        audio_ms: u64,
    },
    TranscriptionFailed {
        item_id: String,
        content_index: u32,
        error: Error,
    },
    /// Everything up to a client's commit has been heard and answered, or found to need no answer.
    InputSettled {
        audio_end_ms: u64,
    },

    /// A client's item was added, and is complete.
    ItemCreated {
        item: Item,
        previous_item_id: Option<String>,
    },
    ItemRetrieved(Item),
    ItemDeleted {
        item_id: String,
    },
    /// `audio_end_ms` is clamped to the item's audio.
    ItemTruncated {
        item_id: String,
        content_index: u32,
        audio_end_ms: u64,
    },

    /// A response began. If it has a message already, that is there with no content.
    ResponseOpened(Box<Response>),
    /// A response that began with no message has one now.
    MessageOpened(Box<Response>),
    /// The last of the response's calls began.
    CallOpened(Box<Response>),
    CallArguments {
        response_id: String,
        call: CallIds,
        delta: String,
    },
    /// More of the reply's text: the transcript of the audio that follows, or the reply itself in text only.
    Text {
        response: ResponseIds,
        modality: Modality,
        delta: String,
    },
    Audio(AudioDelta),
    /// Comes exactly once for each `ResponseOpened`, unless the session ends first. No delta follows it.
    ResponseDone(Box<Response>),
    /// In a call, the caller has begun to hear a response.
    OutputStarted {
        response_id: String,
    },
    /// And has heard the last of it.
    OutputStopped {
        response_id: String,
    },
    /// A key of a telephone, with the time in seconds since 1970.
    KeyPressed {
        key: char,
        at: u64,
    },
    /// The client should drop the audio it holds of this response.
    OutputCleared {
        response_id: Option<String>,
    },
    /// Barge-in or a cancel cut a spoken reply, and history now holds `heard`. For dialects that can show it.
    ReplyCut {
        response: ResponseIds,
        audio_end_ms: u64,
        heard: String,
    },
    PlaybackAcknowledged {
        item_id: String,
        playback: Playback,
        truncate: bool,
        history_committed: bool,
    },

    /// The decision to stay silent. [`Stamp::unit`] says for which unit.
    Listen(ListenReason),
    Overlap(OverlapDecision),
    TurnSignal {
        name: String,
        state: TurnState,
    },

    FrameAck(Box<FrameAck>),
    /// The frames of a video chat that a response is shown.
    FramesConsumed {
        response_id: String,
        frames: Vec<FrameRecord>,
        selected_ms: f64,
    },

    Error(Error),
}

impl Event {
    /// Whether the event belongs to one socket rather than to the session, and so has no number and no replay.
    pub fn is_attachment(&self) -> bool {
        matches!(self, Self::Created { .. } | Self::Resumed { .. } | Self::Replaced { .. } | Self::JournalOverflowed)
    }
}

/// The state of the session at an event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub session_id: std::sync::Arc<str>,
    /// How many replies have been stopped, this event's included.
    pub epoch: u64,
    /// How many user turns have been committed.
    pub turn_id: u64,
    /// In native mode, the latest unit taken in.
    pub unit: Option<UnitMark>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnitMark {
    /// From zero.
    pub index: u64,
    pub audio_start_ms: u64,
    /// Without the padding of a final unit.
    pub audio_end_ms: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SessionView {
    pub settings: Settings,
    /// The instructions and voice in force, the server's defaults included.
    pub instructions: String,
    pub voice: Option<String>,
    pub turn_state: TurnState,
    pub active_response_id: Option<String>,
    pub playback: Playback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnState {
    Idle,
    UserSpeaking,
    UserCommitted,
    AssistantGenerating,
    AssistantPlaying,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// Nothing renewed the lease.
    Idle,
    /// No socket came back in time.
    Disconnected,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Committed {
    pub item: Item,
    pub previous_item_id: Option<String>,
    /// The number of items in the conversation.
    pub history_len: usize,
    pub outcome: CommitOutcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitOutcome {
    Taken,
    /// A reply is open. If a response was asked for, it comes after that one.
    Deferred {
        response_requested: bool,
    },
    /// There was no speech, so the item is not kept. Only with [`super::Conduct::decisions`].
    Empty,
    /// It was a backchannel over a reply, so the item is not kept. Only with [`super::Conduct::decisions`].
    Backchannel,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub id: String,
    pub kind: ItemKind,
    pub status: ItemStatus,
    pub content: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ItemKind {
    Message(Role),
    FunctionCall { call_id: String, name: String, arguments: String, extra: Option<Arc<Value>> },
    FunctionCallOutput { call_id: String, output: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemStatus {
    InProgress,
    Completed,
    /// Its response was cancelled, failed or ran out of tokens.
    Incomplete,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// `None` once it has been forgotten.
    Image(Option<Picture>),
    /// The samples are not kept. `transcript` is `None` until the speech has been heard.
    Audio {
        transcript: Option<String>,
        duration_ms: u64,
    },
}

/// The item's id is always `item_<response id>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResponseIds {
    pub response_id: String,
    pub item_id: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Response {
    pub id: String,
    pub status: ResponseStatus,
    /// When done, this has one part, with all the text that was sent.
    pub item: Item,
    pub previous_item_id: Option<String>,
    /// Whether `item` is part of it. A response that only calls functions has no message.
    pub has_message: bool,
    pub calls: Vec<CallItem>,
    /// Its items are not in the conversation.
    pub out_of_band: bool,
    pub modality: Modality,
    pub output_format: OutputFormat,
    pub voice: Option<String>,
    pub temperature: Option<f32>,
    pub max_tokens: Option<usize>,
    pub metadata: Option<Value>,
    pub usage: Usage,
    pub playback: Playback,
    pub latency: Latency,
    /// The session's, when the response ended.
    pub frames: FrameCounts,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CallItem {
    pub item_id: String,
    pub previous_item_id: Option<String>,
    pub output_index: usize,
    pub call: Call,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallIds {
    pub item_id: String,
    pub call_id: String,
    pub output_index: usize,
}

impl CallItem {
    pub fn ids(&self) -> CallIds {
        CallIds { item_id: self.item_id.clone(), call_id: self.call.id.clone(), output_index: self.output_index }
    }

    pub fn item(&self, status: ItemStatus) -> Item {
        let Call { id: call_id, name, arguments, extra } = self.call.clone();
        let kind = ItemKind::FunctionCall { call_id, name, arguments, extra };
        Item { id: self.item_id.clone(), kind, status, content: Vec::new() }
    }
}

/// What has become of a live session's frames. A few may still be on their way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameCounts {
    pub received: u64,
    pub seen: u64,
    /// Passed over because they showed nothing new.
    pub unchanged: u64,
    /// Replaced by a newer one before there was time to look, or damaged.
    pub dropped: u64,
}

impl Response {
    /// All that was sent, once it is done.
    pub fn text(&self) -> &str {
        match self.item.content.first() {
            Some(Part::Text(text) | Part::Audio { transcript: Some(text), .. }) => text,
            _ => "",
        }
    }

    /// Its calls are made only if it completes.
    pub fn makes_calls(&self) -> bool {
        self.status == ResponseStatus::Completed
    }

    pub fn call_status(&self) -> ItemStatus {
        if self.makes_calls() { ItemStatus::Completed } else { ItemStatus::Incomplete }
    }

    pub fn ids(&self) -> ResponseIds {
        ResponseIds { response_id: self.id.clone(), item_id: self.item.id.clone() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ResponseStatus {
    InProgress,
    Completed,
    OutOfTokens,
    /// By a remote thinker's content filter.
    Filtered,
    Cancelled(CancelReason),
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CancelReason {
    Client,
    TurnDetected,
    BargeIn,
    OutputCleared,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub input_tokens: usize,
    /// The part of `input_tokens` that was already in the cache.
    pub cached_tokens: usize,
    pub output_tokens: usize,
}

/// How long after the response was asked for (by a commit or a request) it passed each stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// Every transcript that it needs was there.
    pub heard: Option<Duration>,
    pub first_token: Option<Duration>,
    /// The first text was sent.
    pub first_text: Option<Duration>,
    pub first_audio: Option<Duration>,
}

/// Positions in one response's audio.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Playback {
    pub sent_ms: u64,
    pub played_ms: u64,
    pub committed_ms: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AudioDelta {
    pub response: ResponseIds,
    /// Encoded samples, not base64.
    pub audio: Vec<u8>,
    pub codec: Codec,
    pub rate: u32,
    /// This is the response's first audio.
    pub first: bool,
    /// `sent_ms` includes this delta.
    pub playback: Playback,
    /// The words that end within this delta.
    pub marks: Vec<TextMark>,
    pub latency: Latency,
}

/// Both count from the start of the response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextMark {
    pub text_chars: usize,
    pub audio_end_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenReason {
    /// Native mode's decision for a unit or a commit.
    Decided,
    /// Outside native mode, a turn held no words.
    SilenceOrNoise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverlapDecision {
    pub policy: OverlapPolicy,
    pub action: OverlapAction,
    pub reason: OverlapReason,
    /// The length of the overlapping sound so far.
    pub speech_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverlapReason {
    ClientAction,
    ClientForceBargeIn,
    ClientForceListen,
    /// The sound was a real interruption.
    Speech,
    Backchannel,
    Noise,
    Echo,
    ListenOnly,
}
