//! What sessions ask of the engine, and what they hear back.

use std::sync::Arc;
use std::time::Duration;

pub use super::admission::Full;
use crate::functions::{Grammars, Tools};
use crate::media::{Framing, Pixels};
pub use crate::models::embeddings::Embeddings;
pub use crate::models::error::ModelError;
pub use crate::models::llama::{Message, Role};
pub use crate::models::roles::{
    Clause, Delivery, DuplexFrame, DuplexUnit, Opening, TimedWord, Transcript, Turn, Utterance, Voice, Window, WordMark,
};

/// A thinker that hears is given at most this much of a conversation as sound, and the rest as transcripts.
pub const MAX_SOUND_SECONDS: usize = 160;

/// Names a job within its session. The session picks it, and gives no two jobs the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum Job {
    /// Ends in [`Report::Heard`].
    Hear(Utterance),
    /// The same for a recording, which yields to live turns.
    Upload(Utterance),
    /// The same for a part of a turn that is still being spoken. It yields too, and no thinker will read its sound.
    Caption(Utterance),
    /// Takes a picture in the [`Capabilities::framing`]. Ends in [`Report::Seen`].
    See(Pixels, Urgency),
    /// Streams text or speech, and ends in [`Report::Finished`].
    Reply(Completion),
    /// Asks whether the last message, the user's, is a finished turn. Ends in [`Report::TurnEnd`]. It is given the
    /// reply that would follow, and leaves in the cache what that one will need.
    WeighTurnEnd(Completion),
    /// Puts the start of a reply's prompt in the prefix cache, in idle time. Ends in [`Report::Finished`].
    Prefill(Completion),
    /// Asks a question that takes a yes or a no. Ends in [`Report::Odds`].
    Judge(Vec<Message>),
    /// Streams these very words, as a reply would.
    Say(String, Option<Delivery>),
    /// A job that may never be wanted. Until it is hastened it yields to all that is soon due, and a reply goes no
    /// further than its first words.
    Speculative(Box<Job>),
    /// A stream of utterances, one in each period, whose state stays at one worker. Each that is pushed gives a
    /// [`Report::Heard`] and is due a period after the last. Once closed, it ends in [`Report::Finished`].
    Listen { period: Duration },
    /// A stream for a full-duplex model. Each unit that it is fed gives a [`Report::Frame`]. It runs until it is
    /// cancelled or fails.
    Converse { period: Duration },
}

/// Who is waiting for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Nobody, yet.
    Ahead,
    /// A standing request.
    Watching,
    /// A caller who has asked something.
    Awaited,
}

/// What the thinker is to continue, and how.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    /// The whole conversation, instructions first. The thinker reuses the cache of whatever prefix it has
    /// seen, so editing or cutting history needs no further call. Neighbours with one role are joined, and
    /// the oldest turns are left out when the context is full.
    pub messages: Vec<Message>,
    pub tools: Tools,
    pub sampling: Sampling,
    pub max_tokens: usize,
    /// `None` for a reply in text only.
    pub delivery: Option<Delivery>,
    /// Leave the conversation's cache as it is, for a reply outside it.
    pub aside: bool,
}

/// What the client has asked for. The rest is left to the thinker.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub seed: Option<u64>,
    /// Taken from the logit of each token that the reply has had: once, and for each time.
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// Scales down the logit of each token that the prompt or the reply has had.
    pub repetition_penalty: Option<f32>,
}

/// One result of a job. Results that were on their way can still arrive after a cancel or a failure.
#[derive(Clone, Debug, PartialEq, actix::Message)]
#[rtype(result = "()")]
pub struct Progress {
    pub job: JobId,
    pub report: Report,
}

/// A job's first report is `Accepted` or `Refused`. An accepted job always ends, unless it is cancelled.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Accepted,
    /// This stage's queue is full. Nothing was done, and the same job may be submitted again.
    Refused(Stage),
    Heard(Transcript),
    Seen(Embeddings),
    /// The logarithm of the odds of yes against no.
    Odds(f32),
    /// The probability that the user has finished.
    TurnEnd(f32),
    /// More of a reply in text only.
    Text(String),
    /// More of a spoken reply's text. Its audio follows, and is complete before the next clause.
    Clause(Clause),
    /// More of the latest clause, at the voice's sample rate.
    Audio(Vec<f32>),
    /// A reply's calls come after all its words and sound. They are whole only if it finishes within its tokens.
    Call(CallPiece),
    Frame(DuplexFrame),
    Finished(Ending),
    Failed(JobError),
    /// The session's first turn was turned away, so that those who are talking already keep their pace.
    Busy(Full),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum JobError {
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error("this server has no {}", .0.name())]
    NoStage(Stage),
    #[error("this server has no such voice")]
    NoVoice,
    #[error("{0}")]
    Picture(String),
    #[error("the {} failed; the server's log has the cause", .0.name())]
    Panicked(Stage),
    #[error("{0}")]
    Device(String),
    #[error("the remote thinker {0}")]
    Remote(String),
    #[error("the server is overloaded, and this waited more than {0} s for it; try again later")]
    TimedOut(u32),
    #[error("the stream is more than {0} units behind")]
    Behind(usize),
}

/// In the order that a turn passes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Hearing,
    /// Only for a thinker that hears. To an operator it is part of hearing.
    AudioEncoder,
    Sight,
    Thinker,
    Talker,
    Code2wav,
    /// A full-duplex model. To an operator it is the thinker.
    Duplex,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hearing | Self::AudioEncoder => "hearing",
            Self::Sight => "sight",
            Self::Thinker | Self::Duplex => "thinker",
            Self::Talker => "talker",
            Self::Code2wav => "code2wav",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallPiece {
    /// Begins a call.
    Name(String),
    /// More of its JSON.
    Arguments(String),
    /// See [`Call::extra`](crate::functions::Call::extra).
    Extra(serde_json::Value),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ending {
    /// The reply was cut short by `max_tokens` or the end of the context.
    pub out_of_tokens: bool,
    /// A remote thinker's content filter cut it short.
    pub is_filtered: bool,
    /// Its words' times were guesses. They are better spread evenly over its sound, now that that is complete.
    pub is_untimed: bool,
    pub usage: Usage,
    /// How long after its submission it had its first token.
    pub first_token: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub input_tokens: usize,
    /// The part of `input_tokens` that was already in the cache.
    pub cached_tokens: usize,
    pub output_tokens: usize,
}

/// What the loaded pipeline can do.
#[derive(Clone, Default)]
pub struct Capabilities {
    pub hearing_model: String,
    /// The ISO 639 codes that hearing knows.
    pub languages: Vec<String>,
    /// That of a session which names none, unless it is detected.
    pub default_language: Option<String>,
    /// `None` on a server that only transcribes.
    pub thinker_model: Option<String>,
    /// What holds a thinker of our own to its tools' schemas.
    pub grammars: Option<Arc<Grammars>>,
    /// The context of a thinker that is on another server. It has no logits to give and no cache to prefill, and it
    /// takes pictures as files.
    pub remote_context: Option<usize>,
    /// The thinker reads sound itself, in place of a transcript.
    pub thinker_hears: bool,
    /// The most pictures that one prompt can hold. Zero on a server that does not see.
    pub max_pictures: usize,
    pub framing: Framing,
    /// The default comes first. Empty on a server that does not speak.
    pub voices: Vec<Voice>,
    /// The recogniser works through a turn as that is spoken.
    pub hearing_streams: bool,
    pub duplex: Option<DuplexModel>,
}

/// A thinker that does [`Job::Converse`].
#[derive(Clone, Copy)]
pub struct DuplexModel {
    /// Of a unit.
    pub period: Duration,
    pub max_tools: usize,
    /// Otherwise it only writes, and the talker says its words.
    pub has_voice: bool,
    /// It does a thinker's other jobs too.
    pub takes_turns: bool,
}

impl Capabilities {
    /// Whether the thinker does nothing but [`Job::Converse`].
    pub fn only_converses(&self) -> bool {
        self.duplex.is_some_and(|model| !model.takes_turns)
    }

    pub fn thinks_here(&self) -> bool {
        self.thinker_model.is_some() && self.remote_context.is_none() && !self.only_converses()
    }
}
