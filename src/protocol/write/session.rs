//! The `session` object of each dialect.

use serde_json::{Value, json};

use super::{decimal, merged, without_nulls};
use crate::functions::ToolChoice;
use crate::protocol::*;

impl Wire {
    pub fn session(&self, view: &SessionView, stamp: &Stamp) -> Value {
        let settings = &view.settings;
        let mut echo = settings.echo.clone();
        let noise_reduction = echo.remove("noise_reduction");
        let (InputFormat { codec, rate }, output) = (settings.input_format, settings.output_format);
        let transcription = settings.transcription.written();
        let detection = settings.turn_detection.map(turn_detection);
        let model = settings.model.as_ref().unwrap_or(&self.server.model);
        let nested_input = json!({
            "format": settings.input_format.written(),
            "transcription": transcription,
            "noise_reduction": noise_reduction,
            "turn_detection": detection,
        });
        let audio = json!({
            "input": nested_input,
            "output": {"format": format_object(output), "voice": view.voice, "speed": decimal(settings.speed)},
        });
        let flat_input = json!({
            "input_audio_format": format_name(codec),
            "input_audio_transcription": transcription,
            "input_audio_noise_reduction": noise_reduction,
            "turn_detection": detection,
        });
        let flat = merged(
            flat_input.clone(),
            json!({
                "modalities": self.modalities(settings.modality),
                "instructions": view.instructions,
                "voice": view.voice,
                "speed": decimal(settings.speed),
                "temperature": settings.temperature.map(decimal),
                "output_audio_format": format_name(output.codec),
            }),
        );
        let own = match (self.dialect, settings.mode) {
            (Dialect::Ga, Mode::Transcription) => {
                json!({"type": "transcription", "object": "realtime.transcription_session", "audio": {"input": nested_input}})
            }
            (Dialect::Ga | Dialect::VideoChat, _) => json!({
                "type": "realtime",
                "model": model,
                "output_modalities": self.modalities(settings.modality),
                "instructions": view.instructions,
                "max_output_tokens": token_limit(settings.max_tokens),
                "audio": audio,
            }),
            // The SDK's type requires a secret, though this is no place to issue one.
            (Dialect::Beta, Mode::Transcription) => merged(
                flat_input,
                json!({"object": "realtime.transcription_session", "client_secret": {"value": "", "expires_at": 0}}),
            ),
            (Dialect::Beta, _) => merged(
                flat,
                json!({"model": settings.model, "max_response_output_tokens": token_limit(settings.max_tokens)}),
            ),
            (Dialect::Duplex, _) => {
                let mut own =
                    merged(merged(flat, json!({"model": model, "audio": audio})), self.duplex_state(view, stamp));
                own["audio"]["input"]["sample_rate_hz"] = rate.into();
                own
            }
        };
        let tools = settings.tools.declared.iter().map(|tool| merged(json!({"type": "function"}), tool.signature()));
        let tool_choice = match &settings.tools.choice {
            ToolChoice::Auto => json!("auto"),
            ToolChoice::None => json!("none"),
            ToolChoice::Required => json!("required"),
            ToolChoice::Named(name) if self.dialect == Dialect::Beta => json!(name),
            ToolChoice::Named(name) => json!({"type": "function", "name": name}),
        };
        let usual = without_nulls(json!({
            "id": stamp.session_id,
            "object": "realtime.session",
            "tools": tools.collect::<Value>(),
            "tool_choice": tool_choice,
            "tool_result_timeout_s": settings.result_timeout.map(|timeout| timeout.as_secs_f64()),
            "speak_first": settings.speak_first,
        }));
        merged(merged(usual, without_nulls(echo.into())), own)
    }

    fn duplex_state(&self, view: &SessionView, stamp: &Stamp) -> Value {
        let settings = &view.settings;
        json!({
            "type": "realtime",
            "state": "open",
            "turn_state": turn_state(view.turn_state),
            "epoch": stamp.epoch,
            "turn_id": stamp.turn_id,
            "active_request_id": view.active_response_id,
            "active_response_id": view.active_response_id,
            "active_response_turn_id": view.active_response_id.as_ref().map(|_| stamp.turn_id),
            "output_modalities": self.modalities(settings.modality),
            "response_format": if settings.output_format.codec == Codec::Wav { "wav" } else { "pcm" },
            "max_tokens": settings.max_tokens,
            "idle_timeout_s": settings.idle_timeout.map(|timeout| timeout.as_secs_f64()),
            "overlap_policy": overlap_policy(settings.overlap.policy),
            "overlap_short_ack_ms": settings.overlap.short_ack_ms,
            "overlap_barge_in_ms": settings.echo.get("overlap_barge_in_ms").unwrap_or(&1200.into()),
            "overlap_silence_rms": decimal(settings.overlap.silence_rms),
            "playback_commit_policy": if settings.history == HistoryPolicy::AllOnDone { "commit_all_on_done" } else { "ack_only" },
            "playback": playback(view.playback),
            "capabilities": self.capabilities(settings),
        })
    }

    fn capabilities(&self, settings: &Settings) -> Value {
        // Without a model that was trained for duplex, a turn policy decides when to speak.
        let is_duplex = self.server.is_always_duplex || (self.server.is_duplex && settings.mode == Mode::Native);
        let mut capabilities = json!({
            "chunk_period_ms": settings.unit_ms,
            "implementation_level": if is_duplex { "model_native_duplex" } else { "turn_based_duplex" },
            "adapter_patterns": [if is_duplex { "scheduler_data_plane" } else { "turn_commit" }],
            "signal_sources": if is_duplex { ["model_native", "client_event"] } else { ["client_event", "server_policy"] },
            "required_input_modalities": ["audio"],
            "optional_input_modalities": self.server.can_see.then_some("video").as_slice(),
            "input_modes": ["append_audio_chunk"],
            "session_admission_mode": "engine_managed",
            "stage_handoff_transport": "scheduler_data_plane",
            "target_barge_in_latency_ms": null,
            "requires_model_runner_kv": false,
            "requires_native_stage_role": false,
            "strict_packets": self.server.strict_packets,
        });
        let always = "audio_truncate barge_in client_commit external_turn_signal independent_io_streams input_append \
            playback_ack realtime_endpoint session_adapter session_lease";
        let never = "concurrent_turn_requests core_kv_lease core_resumable_request kv_lease \
            replace_latest_chunk rollback_to_checkpoint \
            scheduler_native_append stage_connector_handoff stage_resumption voice_cloning";
        for (names, holds) in [
            (always, true),
            (never, false),
            ("image_input", self.server.can_see),
            ("session_resume", settings.conduct.resumable),
            ("multi_session multi_session_same_replica", self.server.max_sessions > 1),
            ("auto_response", self.server.can_reply),
            ("text_only_turn", self.server.can_reply && !is_duplex),
            ("reencode_context turn_commit_only", !is_duplex),
            ("model_internal_state model_native_turn_policy", is_duplex),
        ] {
            names.split(' ').for_each(|name| capabilities[format!("supports_{name}")] = holds.into());
        }
        capabilities
    }

    pub(super) fn modalities(&self, modality: Modality) -> Value {
        match (modality, self.dialect) {
            (Modality::Text, _) => json!(["text"]),
            (Modality::Audio, Dialect::Ga) => json!(["audio"]),
            (Modality::Audio, _) => json!(["text", "audio"]),
        }
    }
}

/// A setting as an object with all of its fields.
pub trait Written {
    fn written(&self) -> Value;
}

impl<T: Written> Written for Option<T> {
    fn written(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::written)
    }
}

impl Written for InputFormat {
    fn written(&self) -> Value {
        format_object(OutputFormat { codec: self.codec, rate: Some(self.rate) })
    }
}

impl Written for OutputFormat {
    fn written(&self) -> Value {
        format_object(*self)
    }
}

impl Written for Transcription {
    fn written(&self) -> Value {
        let Self { model, language, languages, prompt, keywords, delay } = self;
        let [languages, keywords] = [languages, keywords].map(|list| Some(list).filter(|list| !list.is_empty()));
        without_nulls(json!({
            "model": model,
            "language": language,
            "languages": languages,
            "prompt": prompt,
            "keywords": keywords,
            "delay": Delay::NAMES.iter().find(|(_, own)| *delay == Some(*own)).map(|(name, _)| name),
        }))
    }
}

impl Written for TurnDetection {
    fn written(&self) -> Value {
        let kind = match Eagerness::NAMES.iter().find(|(_, eagerness)| self.semantic == Some(*eagerness)) {
            Some((eagerness, _)) => json!({"type": "semantic_vad", "eagerness": eagerness}),
            None => json!({"type": "server_vad"}),
        };
        let fields = json!({
            "threshold": decimal(self.threshold),
            "prefix_padding_ms": self.prefix_padding_ms,
            "silence_duration_ms": self.silence_ms,
            "min_speech_duration_ms": self.min_speech_ms,
            "idle_timeout_ms": self.idle_timeout_ms,
            "create_response": self.create_response,
            "interrupt_response": self.interrupt_response,
        });
        merged(kind, fields)
    }
}

/// With only the fields that OpenAI's type for it has.
fn turn_detection(detection: TurnDetection) -> Value {
    let all = detection.written();
    match detection.semantic {
        Some(_) => Value::from_iter(
            ["type", "eagerness", "create_response", "interrupt_response"].map(|key| (key, all[key].clone())),
        ),
        None => all,
    }
}

pub fn format_name(codec: Codec) -> &'static str {
    match codec {
        Codec::Pcm16 => "pcm16",
        Codec::F32 => "pcm_f32le",
        Codec::Ulaw => "g711_ulaw",
        Codec::Alaw => "g711_alaw",
        Codec::Wav => "wav",
    }
}

pub fn format_object(OutputFormat { codec, rate }: OutputFormat) -> Value {
    let (kind, usual_rate) = match codec {
        Codec::Pcm16 => ("audio/pcm", None),
        Codec::F32 => ("audio/pcm_f32le", None),
        Codec::Ulaw => ("audio/pcmu", Some(8000)),
        Codec::Alaw => ("audio/pcma", Some(8000)),
        Codec::Wav => ("audio/wav", None),
    };
    without_nulls(json!({"type": kind, "rate": rate.filter(|_| rate != usual_rate)}))
}

pub fn token_limit(limit: Option<usize>) -> Value {
    limit.map_or("inf".into(), Value::from)
}

pub fn overlap_policy(policy: OverlapPolicy) -> &'static str {
    match policy {
        OverlapPolicy::ListenOnly => "listen_only",
        OverlapPolicy::BargeInOnSpeech => "barge_in_on_speech",
    }
}

pub fn turn_state(state: TurnState) -> &'static str {
    match state {
        TurnState::Idle => "idle",
        TurnState::UserSpeaking => "user_speaking",
        TurnState::UserCommitted => "user_committed",
        TurnState::AssistantGenerating => "assistant_generating",
        TurnState::AssistantPlaying => "assistant_playing",
    }
}

pub fn playback(Playback { sent_ms, played_ms, committed_ms }: Playback) -> Value {
    json!({"generated_ms": sent_ms, "sent_ms": sent_ms, "played_ms": played_ms, "committed_ms": committed_ms})
}
