//! The wire protocols, and how to tell which one a client speaks.

use std::sync::Arc;

use serde_json::Value;

use super::{Change, Codec, Conduct, HistoryPolicy, OutputFormat, Settings, SettingsPatch, TurnDetection};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI's Realtime API as it is now.
    Ga,
    /// OpenAI's Realtime API as it was in beta.
    Beta,
    /// vLLM-Omni's Realtime API.
    Duplex,
    /// vLLM-Omni's streaming video chat.
    VideoChat,
}

/// How one session's messages are spelled.
#[derive(Clone, Debug)]
pub struct Wire {
    pub dialect: Dialect,
    /// The client asked for Antiphon's own events and fields.
    pub extensions: bool,
    pub server: Arc<ServerFacts>,
}

/// Ends the name of a server's model when its weights are random, so that no client can mistake it for the real one.
pub const RANDOM_WEIGHTS: &str = " (random weights)";

/// What sessions say about the server that they run on.
#[derive(Clone, Debug, Default)]
pub struct ServerFacts {
    pub model: String,
    pub max_sessions: usize,
    pub unit_ms: u32,
    pub strict_packets: bool,
    pub can_reply: bool,
    pub can_see: bool,
    /// Its model was trained to listen and speak at once, and does so in native mode.
    pub is_duplex: bool,
    /// It does in every other mode too.
    pub is_always_duplex: bool,
}

impl Dialect {
    /// What the `session` of a first `session.update` gives away, when the handshake did not.
    pub fn of_session(session: &Value) -> Self {
        let has = |keys: &[&str]| keys.iter().any(|key| session.get(key).is_some());
        if has(&["extra_body", "ref_audio", "sample_rate_hz", "overlap_policy", "playback_commit_policy"]) {
            Self::Duplex
        } else if has(&["type", "output_modalities", "audio"]) {
            Self::Ga
        } else if has(&[
            "modalities",
            "input_audio_format",
            "output_audio_format",
            "input_audio_transcription",
            "turn_detection",
            "voice",
            "max_response_output_tokens",
        ]) {
            Self::Beta
        } else {
            Self::Ga
        }
    }
}

impl Wire {
    pub fn default_settings(&self) -> Settings {
        Settings { report_settled: self.extensions, ..Settings::default() }.patched(self.own_defaults(true))
    }

    /// Where this dialect's defaults differ from OpenAI's. Only a session that opens in it can be resumable.
    pub fn own_defaults(&self, resumable: bool) -> SettingsPatch {
        match self.dialect {
            Dialect::Ga | Dialect::Beta => SettingsPatch::default(),
            Dialect::Duplex => SettingsPatch {
                input_rate: Some(16_000),
                output_rate: Some(None),
                turn_detection: Change::Replace(None),
                history: Some(HistoryPolicy::PlaybackClock),
                unit_ms: Some(self.server.unit_ms),
                conduct: Some(Conduct {
                    resumable,
                    leased: true,
                    decisions: true,
                    response_needs_input: true,
                    any_voice: true,
                }),
                ..SettingsPatch::default()
            },
            Dialect::VideoChat => SettingsPatch {
                input_rate: Some(16_000),
                output_format: Change::Replace(OutputFormat { codec: Codec::Wav, rate: Some(24_000) }),
                // Turns are found only so that they can be transcribed before the query comes.
                turn_detection: Change::Replace(Some(TurnDetection {
                    create_response: false,
                    interrupt_response: false,
                    ..TurnDetection::default()
                })),
                conduct: Some(Conduct { any_voice: true, ..Conduct::default() }),
                ..SettingsPatch::default()
            },
        }
    }
}
