//! The parts that a model can play, and what goes in and out of each.

use std::sync::Arc;
use std::time::Duration;

use super::batch::Model;
use super::embeddings::Embeddings;
use super::tokens::TokenBatch;
use crate::compute::{Backend, KvShape};
use crate::functions::Tools;
use crate::media::{Framing, MODEL_RATE, Pixels};

/// Speech to words. Each utterance gives one transcript.
pub trait Recogniser<B: Backend>: Model<B, Input = Utterance, Output = Transcript> {
    /// ISO 639 codes.
    fn languages(&self) -> &[String];

    /// Whether it works through a turn as that is spoken, if it is given [`Utterance::is_unfinished`] parts of it.
    fn streams(&self) -> bool {
        false
    }
}

/// Listens and speaks at once. Each unit gives one frame, and a worker holds at most its batch of sequences.
pub trait Duplex<B: Backend>: Model<B, Input = DuplexUnit, Output = DuplexFrame> {
    /// With none it only writes, and a talker says its words.
    fn voices(&self) -> Vec<Voice>;
    /// How many functions a conversation may declare.
    fn max_tools(&self) -> usize;
    /// What each sequence takes of the device's memory, when its context is full.
    fn sequence_bytes(&self) -> usize;

    /// How long a unit lasts.
    fn period(&self) -> Duration {
        DuplexUnit::PERIOD
    }

    /// One that takes as long as a busy caller's.
    fn trial_unit(&self) -> DuplexUnit {
        DuplexUnit { samples: vec![0.0; DuplexUnit::samples_in(self.period())], ..DuplexUnit::default() }
    }
}

/// The next period of a conversation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DuplexUnit {
    /// With the first unit, and no other.
    pub opening: Option<Opening>,
    /// At 16 kHz.
    pub samples: Vec<f32>,
    /// For a model that watches.
    pub pictures: Vec<Embeddings>,
    /// The model is to end its turn, and to drop any call that it is writing.
    pub must_yield: bool,
    /// It is not to speak in this frame.
    pub must_listen: bool,
    /// For a trial of a model whose speech costs more than its silence.
    pub must_speak: bool,
    /// In place of its own, for a model that only writes.
    pub temperature: Option<f32>,
    /// Of its function calls.
    pub results: Vec<String>,
}

impl DuplexUnit {
    /// Those of the models that have a voice. No unit is shorter.
    pub const SAMPLES: usize = 1280;
    pub const PERIOD: Duration = Duration::from_millis(80);

    pub fn samples_in(period: Duration) -> usize {
        period.as_millis() as usize * MODEL_RATE as usize / 1000
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opening {
    pub instructions: String,
    pub tools: Tools,
    /// An index into the model's voices.
    pub voice: usize,
    pub window: Window,
}

/// How a model that can forget its oldest units does so.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Window {
    #[default]
    Off,
    /// When it would hold over `high` tokens, it drops whole units down to `low`.
    Basic { high: usize, low: usize },
    /// It keeps so many units, and in its prompt the last `tokens` of what it said before them.
    Context { units: usize, tokens: usize },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DuplexFrame {
    pub turn: Turn,
    pub text: String,
    /// At the voice's sample rate. There is sound outside a turn too.
    pub sound: Vec<f32>,
    /// More of the caller's words, from a model that transcribes them.
    pub heard: String,
    /// Calls that it has just finished writing, or why they could not be read.
    pub calls: Option<Result<WrittenCalls, String>>,
}

/// Each one's name, and the JSON of its arguments.
pub type WrittenCalls = Vec<(String, String)>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Turn {
    #[default]
    Listening,
    Speaking,
    /// This frame is its turn's last.
    Ending,
}

/// Mono sound at 16 kHz to what a thinker reads in its place.
pub trait AudioEncoder<B: Backend>: Model<B, Input = Arc<[f32]>, Output = Embeddings> {}

/// A picture to what a thinker reads in its place.
pub trait VisionEncoder<B: Backend>: Model<B, Input = Pixels, Output = Embeddings> {
    /// The sizes of picture that it takes.
    fn framing(&self) -> Framing;
    /// The most tokens that it makes of one.
    fn tokens(&self) -> usize;
}

/// A language model. The engine adds the prompts, the prefix cache and the sampling that make it a thinker.
pub trait Decoder<B: Backend>: Send + Sync + 'static {
    type Scratch: Default + Send + 'static;

    fn kv_shape(&self) -> KvShape;
    fn vocabulary(&self) -> usize;
    /// Whether it has a talker of its own, which wants its [`Prompt`].
    fn feeds_talker(&self) -> bool;

    /// Adds the batch's tokens to their sequences' pages, with no wait. Gives a row of logits for each that is wanted.
    fn forward<'a>(&self, b: &mut B, batch: &TokenBatch, kv: &mut B::Kv, s: &'a mut Self::Scratch) -> &'a B::Tensor;

    /// For its talker, those of the latest batch's rows that are media. After sampling, this needs no further wait.
    fn hidden_states(&self, _b: &mut B, _batch: &TokenBatch, _s: &Self::Scratch) -> HiddenStates {
        Vec::new()
    }
}

/// For a decoder that a full-duplex model shares.
impl<B: Backend, D: Decoder<B>> Decoder<B> for Arc<D> {
    type Scratch = D::Scratch;

    fn kv_shape(&self) -> KvShape {
        D::kv_shape(self)
    }

    fn vocabulary(&self) -> usize {
        D::vocabulary(self)
    }

    fn feeds_talker(&self) -> bool {
        false
    }

    fn forward<'a>(&self, b: &mut B, batch: &TokenBatch, kv: &mut B::Kv, s: &'a mut D::Scratch) -> &'a B::Tensor {
        D::forward(self, b, batch, kv, s)
    }
}

/// Each with its row in a batch, or its place in a sequence.
pub type HiddenStates = Vec<(usize, Arc<[f32]>)>;

/// A reply's text to codes, in whatever form its vocoder takes them.
pub trait Talker<B: Backend>: Model<B, Input = Text> {
    fn voices(&self) -> Vec<Voice>;

    /// A talker that reads its thinker's states has no use for them.
    fn set_options(&mut self, _options: TalkerOptions) {}
}

/// For speech that is recorded. The defaults are those of a live reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct TalkerOptions {
    /// Makes the same text sound the same each time.
    pub seed: Option<u64>,
    /// Each piece of text is said as one clause.
    pub is_one_clause: bool,
    /// The silence that a Piper voice makes before its first word is left in.
    pub keeps_silence: bool,
}

/// A talker's codes to sound and the times of its words.
pub trait Vocoder<B: Backend>: Model<B, Output = Speech> {}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Utterance {
    /// Mono, at the models' rate of 16 kHz, of any length.
    pub samples: Arc<[f32]>,
    /// One of the recogniser's. `None` takes the configured language, or detects it.
    pub language: Option<String>,
    /// The language to detect unless another is clear. `None` is English.
    pub likely_language: Option<String>,
    /// If there are any, a language that is detected is one of these.
    pub languages: Vec<String>,
    /// The client's hint for spelling: text like that which is expected.
    pub prompt: Option<String>,
    /// Words and phrases that are expected.
    pub keywords: Vec<String>,
    /// What was said just before this speech.
    pub earlier: String,
    /// The transcript is to have its `words`, which a recogniser may leave out otherwise.
    pub needs_times: bool,
    /// The transcript is to be in English, whatever is spoken.
    pub translates: bool,
    /// The first words are enough, and soon is better than exact.
    pub is_glimpse: bool,
    /// It begins in mid-speech, and may end there too.
    pub is_excerpt: bool,
    /// No detector has found speech in it yet, and any part that has none is to give no words.
    pub needs_vad: bool,
    /// It will come again with more at its end, and only then is its transcript wanted.
    pub is_unfinished: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    /// Empty when the sound held no words.
    pub text: String,
    pub language: String,
    /// The probability that the model gave its first token.
    pub confidence: f32,
    /// In order. Their texts add up to `text`, but for the space before the first.
    pub words: Vec<TimedWord>,
    /// The speech itself, in pieces, if the thinker can read that in place of the words.
    pub sounds: Vec<Embeddings>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TimedWord {
    /// With the space before it, and its punctuation.
    pub text: String,
    /// From the start of the utterance.
    pub start_ms: u32,
    pub end_ms: u32,
    /// In the recogniser's own vocabulary.
    pub tokens: Vec<u32>,
    /// The mean over its tokens.
    pub log_prob: f32,
}

/// A talker is given `Start`, any number of pieces, and `End`.
#[derive(Clone)]
pub enum Text {
    Start(Delivery, Arc<Prompt>),
    /// One of a thinker's tokens, or any amount of text that is only to be said.
    Piece(String),
    End,
}

/// The prompt that a reply answers, as the thinker has prefilled it. Empty unless that thinker has a talker of its own.
#[derive(Default)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub media: Vec<Embeddings>,
    /// The thinker's hidden state at each token that is part of a picture or sound, by that token's place.
    pub states: HiddenStates,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delivery {
    /// An index into the talker's voices.
    pub voice: usize,
    /// 1 is the voice's own pace.
    pub speed: f32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voice {
    pub name: String,
    pub sample_rate: u32,
    /// The ISO 639 code of the language that it speaks. `None` if it speaks whatever it is given.
    pub language: Option<String>,
    /// Its talker does not say when it says each word, so their times are guesses.
    pub is_untimed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Speech {
    /// Its audio follows, and is complete before the next clause.
    Clause(Clause),
    /// More of the latest clause, at the voice's sample rate.
    Audio(Vec<f32>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Clause {
    /// As written, with its spacing: a reply's clauses add up to its text.
    pub text: String,
    /// Where each spoken word ends, ascending. Empty, with no audio, if nothing in it can be spoken.
    pub words: Vec<WordMark>,
    /// The length of its audio.
    pub samples: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WordMark {
    /// A byte offset into the clause's text.
    pub text_end: usize,
    /// Counted from the start of the clause's audio.
    pub sample_end: usize,
}
