//! What a session tells its client when something is wrong.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    /// The client's name for the message at fault.
    pub event_id: Option<String>,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), param: None, event_id: None }
    }

    pub fn at(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }
}

/// What went wrong. Each dialect has its own name for these, and may keep quiet about harmless ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// A fault that a dialect found itself, under that dialect's name for it.
    Wire(&'static str),
    /// A setting, option or item has a value that is not allowed.
    InvalidValue,
    /// The loaded models cannot do what was asked.
    Unsupported,
    UnsupportedAudioFormat,
    UnsupportedTurnDetection,
    InvalidVoice,
    /// The bytes are not audio in the declared format.
    BadAudio,
    InvalidImage,
    InvalidVideoFrames,
    /// Frames were sent to a server that does not see.
    InvalidModality,
    /// A packet breaks the strict packet contract.
    BadPacket,
    /// Under the strict packet contract, a commit found more than one frame buffered.
    CommitTooLong,
    /// A commit found no audio. Never sent for a commit that merely follows the detector's own.
    InputEmpty,
    /// A turn or the conversation is at its limit. The command was dropped.
    InputBackpressure,
    /// The client did not read its events. The session closes.
    OutputBackpressure,
    ResponseAlreadyActive,
    ResponseNotActive,
    ResponseWithoutInput,
    ItemNotFound,
    ItemExists,
    /// A function's result belongs to no call that can take one.
    InvalidCallResult,
    PlaybackItemMismatch,
    PlaybackItemNotFound,
    /// The server holds as many sessions as it may. Worth retrying.
    ServerFull,
    /// A model stage failed.
    Engine,
    /// The thinker found that a prompt does not fit in its context.
    PromptTooLong,
    ResumeExpired,
    ResumeUnsupported,
    InvalidResumeToken,
    /// The events to replay have left the journal.
    JournalGap,
    ResumeConflict,
}
