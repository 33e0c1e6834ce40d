//! The ways of deciding who speaks. The trait's defaults are the cascade's, and each other policy lists how it differs.

use crate::engine::DuplexModel;
use crate::protocol::{Code, CommitOutcome, Error, ListenReason, Mode, Settings};

/// With the full-duplex model that decides in this session, if one does.
pub fn of(settings: &Settings, model: Option<DuplexModel>) -> &'static dyn Policy {
    match (settings.mode, settings.chat.is_some()) {
        _ if model.is_some_and(|model| !model.has_voice) => &ModelDuplex { reports_units: true, has_voice: false },
        (Mode::Native, _) if model.is_some() => &ModelDuplex { reports_units: true, has_voice: true },
        _ if model.is_some() => &ModelDuplex { reports_units: false, has_voice: true },
        (Mode::Turns, false) => &Cascade,
        (Mode::Native, false) => &NativeDuplex,
        (Mode::Transcription, false) => &Transcription,
        (Mode::Transcription, true) => &VideoChat { replies: false },
        (_, true) => &VideoChat { replies: true },
    }
}

/// What follows a client's commit of a turn.
#[derive(Clone, Copy)]
pub enum Answer {
    None,
    /// A response opens at once, and waits for the transcript.
    Now,
    /// A response opens once the transcript has words and the floor is free.
    WhenFree,
}

pub trait Policy {
    fn replies(&self) -> bool {
        true
    }

    /// Whether a model that hears every frame opens and ends the responses.
    fn model_decides(&self) -> bool {
        false
    }

    /// Whether turns have live captions though the client has not asked for them.
    fn captions_unasked(&self) -> bool {
        false
    }

    /// Whether each unit of audio is either spoken over or declared to be listened to.
    fn decides_each_unit(&self) -> bool {
        false
    }

    fn speech_may_interrupt(&self) -> bool {
        true
    }

    fn commit_needs_audio(&self) -> bool {
        true
    }

    /// `can_defer` if a reply is open, and the dialect can say that the answer comes after it.
    fn answer_to_commit(&self, create_response: bool, can_defer: bool) -> (Answer, CommitOutcome) {
        match (create_response, can_defer) {
            (true, true) => (Answer::WhenFree, CommitOutcome::Deferred { response_requested: true }),
            (false, true) => (Answer::None, CommitOutcome::Deferred { response_requested: false }),
            (true, false) => (Answer::Now, CommitOutcome::Taken),
            (false, false) => (Answer::None, CommitOutcome::Taken),
        }
    }

    /// The decision to report for a turn that held no words.
    fn decision_on_silence(&self) -> Option<ListenReason> {
        Some(ListenReason::SilenceOrNoise)
    }

    /// The decision to report for a commit that has settled with no response.
    fn decision_on_unanswered_commit(&self) -> Option<ListenReason> {
        None
    }

    /// The result of asking for a response when there is no new input, in a dialect that minds.
    fn respond_to_nothing(&self) -> Result<(), Error> {
        Err(Error::new(Code::ResponseWithoutInput, "there is nothing new to answer; commit some input first"))
    }

    /// Whether a response follows by itself once the function calls have their results.
    fn continues_after_calls(&self) -> bool {
        false
    }

    /// Whether a spoken reply is shown only the recent turns.
    fn shortens_history(&self) -> bool {
        true
    }

    /// Whether a question stays in the history when its answer was not finished.
    fn keeps_unanswered_question(&self) -> bool {
        true
    }

    fn picture_error(&self, cause: String) -> Error {
        Error::new(Code::InvalidImage, cause)
    }

    /// Whether the client learns why the session closed from the closing event.
    fn can_give_close_reason(&self) -> bool {
        true
    }
}

/// The detector or the client ends a turn, and a reply follows it.
struct Cascade;

impl Policy for Cascade {}

/// Turns are transcribed and never answered.
struct Transcription;

impl Policy for Transcription {
    fn replies(&self) -> bool {
        false
    }

    fn captions_unasked(&self) -> bool {
        true
    }
}

/// Frames and transcribed speech pile up, and only a query starts or stops an answer.
struct VideoChat {
    replies: bool,
}

impl Policy for VideoChat {
    fn replies(&self) -> bool {
        self.replies
    }

    fn speech_may_interrupt(&self) -> bool {
        false
    }

    fn shortens_history(&self) -> bool {
        false
    }

    fn keeps_unanswered_question(&self) -> bool {
        false
    }

    fn picture_error(&self, _: String) -> Error {
        Error::in_chat("Frame decode failed")
    }

    fn can_give_close_reason(&self) -> bool {
        false
    }
}

/// The server decides for itself when to speak, and reports a decision for every unit and every commit.
struct NativeDuplex;

impl Policy for NativeDuplex {
    fn decides_each_unit(&self) -> bool {
        true
    }

    fn commit_needs_audio(&self) -> bool {
        false
    }

    fn answer_to_commit(&self, _: bool, _: bool) -> (Answer, CommitOutcome) {
        (Answer::WhenFree, CommitOutcome::Taken)
    }

    fn decision_on_silence(&self) -> Option<ListenReason> {
        None
    }

    fn decision_on_unanswered_commit(&self) -> Option<ListenReason> {
        Some(ListenReason::Decided)
    }

    fn respond_to_nothing(&self) -> Result<(), Error> {
        Ok(())
    }

    fn continues_after_calls(&self) -> bool {
        true
    }
}

/// A full-duplex model listens, speaks and yields as it sees fit. The detector only marks the caller's turns for the
/// transcript, and may stop a talker that says the model's words.
struct ModelDuplex {
    reports_units: bool,
    has_voice: bool,
}

impl Policy for ModelDuplex {
    fn model_decides(&self) -> bool {
        true
    }

    fn decides_each_unit(&self) -> bool {
        self.reports_units
    }

    fn speech_may_interrupt(&self) -> bool {
        !self.has_voice
    }

    fn commit_needs_audio(&self) -> bool {
        !self.reports_units
    }

    fn answer_to_commit(&self, _: bool, _: bool) -> (Answer, CommitOutcome) {
        (Answer::None, CommitOutcome::Taken)
    }

    fn decision_on_silence(&self) -> Option<ListenReason> {
        None
    }

    fn decision_on_unanswered_commit(&self) -> Option<ListenReason> {
        self.reports_units.then_some(ListenReason::Decided)
    }
}
