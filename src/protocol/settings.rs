//! A session's settings, in no dialect's spelling.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

use super::read::merge_fields;
use super::{Change, Dialect, VideoChat};
use crate::functions::{Tool, ToolChoice, Tools};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Echoed, not checked.
    pub model: Option<String>,
    pub mode: Mode,
    /// `None` takes the server's. An empty string means no instructions.
    pub instructions: Option<String>,
    pub modality: Modality,
    pub input_format: InputFormat,
    pub output_format: OutputFormat,
    /// `None` takes the server's first voice.
    pub voice: Option<String>,
    pub speed: f32,
    /// `None` is greedy.
    pub temperature: Option<f32>,
    /// `None` takes the server's limit.
    pub max_tokens: Option<usize>,
    pub tools: Tools,
    /// How long a call that settles once waits for its result.
    pub result_timeout: Option<Duration>,
    pub turn_detection: Option<TurnDetection>,
    /// Speech is always transcribed; this makes the session report it.
    pub transcription: Option<Transcription>,
    pub overlap: Overlap,
    pub history: HistoryPolicy,
    /// The length of a unit in [`Mode::Native`]: 80 or 1000.
    pub unit_ms: u32,
    /// In [`Mode::Native`], the first this many units of the session are listen decisions.
    pub force_listen_units: u32,
    pub window: SlidingWindow,
    /// The client has sent a voice to be cloned.
    pub has_reference_voice: bool,
    /// Send [`super::Event::InputSettled`] once all input up to a commit has been dealt with.
    pub report_settled: bool,
    /// A socket that sends nothing for this long is dropped.
    pub idle_timeout: Option<Duration>,
    /// Take standing requests, and make remarks that no turn has asked for. `None` does so in [`Mode::Native`].
    pub speak_first: Option<bool>,
    /// Set in a video chat.
    pub chat: Option<VideoChat>,
    pub conduct: Conduct,
    /// Fields that a dialect stores only to echo them. The session never looks inside.
    pub echo: Map<String, Value>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            model: None,
            mode: Mode::Turns,
            instructions: None,
            modality: Modality::Audio,
            input_format: InputFormat { codec: Codec::Pcm16, rate: 24_000 },
            output_format: OutputFormat { codec: Codec::Pcm16, rate: Some(24_000) },
            voice: None,
            speed: 1.0,
            temperature: None,
            max_tokens: None,
            tools: Tools::default(),
            result_timeout: None,
            turn_detection: Some(TurnDetection::default()),
            transcription: None,
            overlap: Overlap::default(),
            history: HistoryPolicy::AllOnDone,
            unit_ms: 80,
            force_listen_units: 0,
            window: SlidingWindow::default(),
            has_reference_voice: false,
            report_settled: false,
            idle_timeout: None,
            speak_first: None,
            chat: None,
            conduct: Conduct::default(),
            echo: Map::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A commit, by the client or the detector, and a request for a response start a reply.
    Turns,
    /// Audio is taken in units, each with a decision. The server ends turns and answers by itself.
    Native,
    /// Turns are transcribed and never answered.
    Transcription,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modality {
    /// Speech with its transcript.
    Audio,
    Text,
}

/// Audio is always mono and little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Pcm16,
    F32,
    Ulaw,
    Alaw,
    /// For output only: each delta is a whole 16-bit file.
    Wav,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputFormat {
    pub codec: Codec,
    pub rate: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputFormat {
    pub codec: Codec,
    /// `None` keeps the voice's own rate.
    pub rate: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TurnDetection {
    /// `Some` weighs whether the utterance is finished, in place of a fixed `silence_ms`.
    pub semantic: Option<Eagerness>,
    pub threshold: f32,
    pub prefix_padding_ms: u32,
    pub silence_ms: u32,
    pub min_speech_ms: u32,
    pub create_response: bool,
    pub interrupt_response: bool,
    /// After this much silence following a reply, the session prompts the user with another.
    pub idle_timeout_ms: Option<u32>,
}

impl TurnDetection {
    /// A pause starts below this score. The gap up to the threshold keeps a fading word from starting one.
    pub fn quiet_below(&self) -> f32 {
        (self.threshold - 0.15).max(0.01)
    }
}

impl Default for TurnDetection {
    fn default() -> Self {
        Self {
            semantic: None,
            threshold: 0.5,
            prefix_padding_ms: 300,
            silence_ms: 500,
            min_speech_ms: 96,
            create_response: true,
            interrupt_response: true,
            idle_timeout_ms: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eagerness {
    Low,
    Medium,
    High,
    /// The same as `Medium`.
    Auto,
}

impl Eagerness {
    pub const NAMES: [(&str, Self); 4] =
        [("low", Self::Low), ("medium", Self::Medium), ("high", Self::High), ("auto", Self::Auto)];
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Transcription {
    /// Echoed, not checked.
    pub model: Option<String>,
    pub language: Option<String>,
    /// Those that may be spoken, for a session with no `language`.
    pub languages: Vec<String>,
    pub prompt: Option<String>,
    /// Words and phrases that are expected.
    pub keywords: Vec<String>,
    /// Asks for live captions, which only a transcription session has without it.
    pub delay: Option<Delay>,
}

/// How long a caption waits for the words after it. The longer, the fewer its errors and the less it costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    Minimal,
    Low,
    Medium,
    High,
    Highest,
}

impl Delay {
    pub const NAMES: [(&str, Self); 5] = [
        ("minimal", Self::Minimal),
        ("low", Self::Low),
        ("medium", Self::Medium),
        ("high", Self::High),
        ("xhigh", Self::Highest),
    ];
}

/// How MiniCPM-o forgets in native mode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlidingWindow {
    pub mode: WindowMode,
    /// For [`WindowMode::Basic`], the high and the low mark in tokens. For [`WindowMode::Context`], the units that are
    /// kept, and the tokens of earlier speech.
    pub sizes: [u32; 4],
}

impl SlidingWindow {
    pub const SIZES: [&str; 4] =
        ["basic_window_high_tokens", "basic_window_low_tokens", "context_max_units", "context_previous_max_tokens"];
}

impl Default for SlidingWindow {
    fn default() -> Self {
        Self { mode: WindowMode::Basic, sizes: [8000, 6000, 24, 500] }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowMode {
    Off,
    Basic,
    Context,
}

/// What speech over a reply does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overlap {
    /// Consulted only with no turn detection, whose `interrupt_response` otherwise decides.
    pub policy: OverlapPolicy,
    /// Overlapping speech longer than this is no backchannel.
    pub short_ack_ms: u32,
    /// With no turn detection, audio quieter than this is not speech.
    pub silence_rms: f32,
}

impl Default for Overlap {
    fn default() -> Self {
        Self { policy: OverlapPolicy::ListenOnly, short_ack_ms: 700, silence_rms: 0.003 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverlapPolicy {
    /// The reply goes on, and the speech is answered after it.
    ListenOnly,
    BargeInOnSpeech,
}

/// How much of a spoken reply counts as heard while the client has neither acknowledged nor truncated it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HistoryPolicy {
    /// As much as a player would have played by now.
    PlaybackClock,
    /// All of it once it completes, and the playback clock's share if it is cut.
    AllOnDone,
}

/// The ways in which dialects expect a session to behave differently. All are off for OpenAI's clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conduct {
    /// Outlive the socket, number events and keep a journal. Read only when the session opens.
    pub resumable: bool,
    /// The session expires unless it is used.
    pub leased: bool,
    /// Send `Listen`, `Overlap` and `PlaybackAcknowledged`, report speech even with no turn detection, discard a
    /// commit that holds no speech, and settle each function call once.
    pub decisions: bool,
    /// Refuse a `CreateResponse` when nothing new is there to answer.
    pub response_needs_input: bool,
    /// Take the default voice in place of an unknown one.
    pub any_voice: bool,
}

/// A change of settings, applied whole or not at all. `Some(None)` unsets a field.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SettingsPatch {
    pub model: Option<String>,
    pub mode: Option<Mode>,
    pub instructions: Option<Option<String>>,
    pub modality: Option<Modality>,
    pub input_format: Change<InputFormat>,
    pub output_format: Change<OutputFormat>,
    /// These two override the formats' own rates.
    pub input_rate: Option<u32>,
    pub output_rate: Option<Option<u32>>,
    pub voice: Option<Option<String>>,
    pub speed: Option<f32>,
    pub temperature: Option<Option<f32>>,
    pub max_tokens: Option<Option<usize>>,
    pub tools: ToolsPatch,
    pub result_timeout: Option<Option<Duration>>,
    pub turn_detection: Change<Option<TurnDetection>>,
    pub transcription: Change<Option<Transcription>>,
    pub overlap_policy: Option<OverlapPolicy>,
    pub short_ack_ms: Option<u32>,
    pub silence_rms: Option<f32>,
    pub history: Option<HistoryPolicy>,
    pub unit_ms: Option<u32>,
    pub force_listen_units: Option<u32>,
    pub window_mode: Option<WindowMode>,
    pub window_sizes: [Option<u32>; 4],
    pub has_reference_voice: bool,
    pub report_settled: Option<bool>,
    pub idle_timeout: Option<Option<Duration>>,
    pub speak_first: Option<bool>,
    pub chat: Option<VideoChat>,
    pub conduct: Option<Conduct>,
    /// Merged at every depth.
    pub echo: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolsPatch {
    pub declared: Option<Arc<[Tool]>>,
    pub choice: Option<ToolChoice>,
    pub one_at_a_time: Option<bool>,
}

impl Settings {
    pub fn speaks_first(&self) -> bool {
        self.mode != Mode::Transcription && self.speak_first.unwrap_or(self.mode == Mode::Native)
    }

    /// These settings with a patch laid over them. The session checks the result.
    pub fn patched(&self, patch: SettingsPatch) -> Self {
        let old = self.clone();
        let mut echo = old.echo;
        merge_fields(&mut echo, patch.echo);
        let input_format = patch.input_format.applied_to(old.input_format);
        let output_format = patch.output_format.applied_to(old.output_format);
        // In the duplex dialect, an update of the detector implies an overlap policy.
        let implies_policy = matches!(patch.turn_detection, Change::Merge(_, Dialect::Duplex));
        let turn_detection = patch.turn_detection.applied_to(old.turn_detection);
        let policy = match turn_detection {
            _ if !implies_policy => old.overlap.policy,
            Some(TurnDetection { interrupt_response: true, .. }) => OverlapPolicy::BargeInOnSpeech,
            _ => OverlapPolicy::ListenOnly,
        };
        Self {
            model: patch.model.or(old.model),
            mode: patch.mode.unwrap_or(old.mode),
            instructions: patch.instructions.unwrap_or(old.instructions),
            modality: patch.modality.unwrap_or(old.modality),
            input_format: InputFormat { rate: patch.input_rate.unwrap_or(input_format.rate), ..input_format },
            output_format: OutputFormat { rate: patch.output_rate.unwrap_or(output_format.rate), ..output_format },
            voice: patch.voice.unwrap_or(old.voice),
            speed: patch.speed.unwrap_or(old.speed),
            temperature: patch.temperature.unwrap_or(old.temperature),
            max_tokens: patch.max_tokens.unwrap_or(old.max_tokens),
            tools: Tools {
                declared: patch.tools.declared.unwrap_or(old.tools.declared),
                choice: patch.tools.choice.unwrap_or(old.tools.choice),
                one_at_a_time: patch.tools.one_at_a_time.unwrap_or(old.tools.one_at_a_time),
            },
            result_timeout: patch.result_timeout.unwrap_or(old.result_timeout),
            turn_detection,
            transcription: patch.transcription.applied_to(old.transcription),
            overlap: Overlap {
                policy: patch.overlap_policy.unwrap_or(policy),
                short_ack_ms: patch.short_ack_ms.unwrap_or(old.overlap.short_ack_ms),
                silence_rms: patch.silence_rms.unwrap_or(old.overlap.silence_rms),
            },
            history: patch.history.unwrap_or(old.history),
            unit_ms: patch.unit_ms.unwrap_or(old.unit_ms),
            force_listen_units: patch.force_listen_units.unwrap_or(old.force_listen_units),
            window: SlidingWindow {
                mode: patch.window_mode.unwrap_or(old.window.mode),
                sizes: std::array::from_fn(|index| patch.window_sizes[index].unwrap_or(old.window.sizes[index])),
            },
            has_reference_voice: patch.has_reference_voice,
            report_settled: patch.report_settled.unwrap_or(old.report_settled),
            idle_timeout: patch.idle_timeout.unwrap_or(old.idle_timeout),
            speak_first: patch.speak_first.or(old.speak_first),
            chat: patch.chat.or(old.chat),
            conduct: patch.conduct.unwrap_or(old.conduct),
            echo,
        }
    }
}
