//! Whose turn it is. It is derived from the components whenever it is asked for, so it cannot disagree with them.

/// Where several states hold at once, the floor is the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Floor {
    /// A response in the conversation is open.
    Generating,
    AwaitingTranscript,
    CallerSpeaking,
    /// A reply is owed, and has not opened.
    ReplyDue,
    /// The last reply is complete, and is still being heard.
    Playing,
    Idle,
}

/// The caller's sound, which can overlap any state of the [`Floor`]. With no detector the caller counts as silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Silent,
    /// It began over a reply, and may be a backchannel, noise or echo.
    Doubtful,
    Speaking,
}

impl Floor {
    /// Whether the conversation is about to change with no further input.
    pub fn awaits_engine(self) -> bool {
        matches!(self, Self::Generating | Self::AwaitingTranscript)
    }

    /// Whether nobody is speaking to the assistant or waiting for it.
    pub fn is_at_rest(self) -> bool {
        matches!(self, Self::Playing | Self::Idle)
    }

    /// A remark does not wait for a pause, since a soundtrack may never make one. An answer that can open goes first.
    pub fn allows_remark(self) -> bool {
        !matches!(self, Self::Generating | Self::ReplyDue)
    }
}
