//! Items, errors and the frame of a response, where the dialects differ only in detail.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::{merged, message, without_nulls};
use crate::protocol::*;

impl Wire {
    pub(super) fn item(&self, item: &Item) -> Value {
        let status = match item.status {
            ItemStatus::InProgress => "in_progress",
            ItemStatus::Completed => "completed",
            ItemStatus::Incomplete => "incomplete",
        };
        let body = match &item.kind {
            ItemKind::Message(role) => {
                let (role, prefix) = match (role, self.dialect) {
                    (Role::System, _) => ("system", "input_"),
                    (Role::User, _) => ("user", "input_"),
                    (Role::Assistant, Dialect::Beta) => ("assistant", ""),
                    (Role::Assistant, _) => ("assistant", "output_"),
                };
                let part = |part: &Part| match part {
                    Part::Text(text) => json!({"type": format!("{prefix}text"), "text": text}),
                    Part::Image(_) => json!({"type": "input_image"}),
                    Part::Audio { transcript, duration_ms } if self.dialect == Dialect::Duplex => {
                        let transcript = transcript.as_deref().unwrap_or_default();
                        json!({"type": format!("{prefix}audio"), "transcript": transcript, "audio_duration_ms": duration_ms})
                    }
                    Part::Audio { transcript, .. } => {
                        json!({"type": format!("{prefix}audio"), "transcript": transcript})
                    }
                };
                json!({"type": "message", "role": role, "content": item.content.iter().map(part).collect::<Value>()})
            }
            ItemKind::FunctionCall { call_id, name, arguments, .. } => {
                json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments})
            }
            ItemKind::FunctionCallOutput { call_id, output } => {
                json!({"type": "function_call_output", "call_id": call_id, "output": output})
            }
        };
        merged(json!({"id": item.id, "object": "realtime.item", "status": status}), body)
    }

    /// What announces an item, and what says that it is complete.
    pub(super) fn item_events(&self, item: Value, previous_item_id: Option<&str>) -> [Vec<Value>; 2] {
        let stages: [&[&str]; 2] = match self.dialect {
            Dialect::Ga | Dialect::VideoChat => [&["added"], &["done"]],
            Dialect::Beta => [&["created"], &[]],
            Dialect::Duplex => [&["added", "created"], &["done"]],
        };
        let fields = json!({"previous_item_id": previous_item_id, "item": item});
        stages.map(|names| {
            names.iter().map(|name| message(&format!("conversation.item.{name}"), fields.clone())).collect()
        })
    }

    /// The name of a response's stream of `audio`, `audio_transcript` or `text`, at `delta` or `done`.
    fn stream(&self, stream: &str, stage: &str) -> String {
        match self.dialect {
            Dialect::Beta => format!("response.{stream}.{stage}"),
            Dialect::Duplex if stream == "text" => format!("response.output_audio_transcript.{stage}"),
            _ => format!("response.output_{stream}.{stage}"),
        }
    }

    pub(super) fn text_delta(&self, ids: &ResponseIds, modality: Modality, delta: &str) -> Value {
        let stream = if modality == Modality::Audio { "audio_transcript" } else { "text" };
        part_event(&self.stream(stream, "delta"), ids, json!({"delta": delta}))
    }

    pub(super) fn audio_delta(&self, delta: &AudioDelta) -> Value {
        let mut event = part_event(&self.stream("audio", "delta"), &delta.response, json!({}));
        event["delta"] = STANDARD.encode(&delta.audio).into();
        event
    }

    /// `created` is the dialect's `response.created`.
    pub(super) fn open_response(&self, response: &Response, created: Value) -> Vec<Value> {
        let message = response.has_message.then(|| self.open_message(response));
        [created].into_iter().chain(message.into_iter().flatten()).collect()
    }

    pub(super) fn open_message(&self, response: &Response) -> Vec<Value> {
        let mut events = self.open_item(response, 0, self.item(&response.item), response.previous_item_id.as_deref());
        if self.dialect != Dialect::Duplex || response.modality == Modality::Audio {
            let blank = json!({"part": part(response.modality, "")});
            events.push(part_event("response.content_part.added", &response.ids(), blank));
        }
        events
    }

    pub(super) fn open_item(
        &self,
        response: &Response,
        index: usize,
        item: Value,
        previous: Option<&str>,
    ) -> Vec<Value> {
        let [mut announced, _] = self.item_events(item.clone(), previous);
        announced.retain(|_| !response.out_of_band);
        let added = message(
            "response.output_item.added",
            json!({"response_id": response.id, "output_index": index, "item": item}),
        );
        announced.insert(if self.dialect == Dialect::Duplex { announced.len() } else { 0 }, added);
        announced
    }

    pub(super) fn close_item(
        &self,
        response: &Response,
        index: usize,
        item: Value,
        previous: Option<&str>,
    ) -> Vec<Value> {
        let done = message(
            "response.output_item.done",
            json!({"response_id": response.id, "output_index": index, "item": item}),
        );
        let [_, complete] = self.item_events(item, previous);
        [done].into_iter().chain(complete.into_iter().filter(|_| !response.out_of_band)).collect()
    }

    /// `item` is the finished message, if the response has one.
    pub(super) fn close_message(&self, response: &Response, item: Option<Value>) -> Vec<Value> {
        let Some(item) = item else { return Vec::new() };
        let (ids, is_duplex) = (response.ids(), self.dialect == Dialect::Duplex);
        let text = response.text();
        let mut events = Vec::new();
        if response.modality == Modality::Audio || is_duplex {
            events.push(part_event(&self.stream("audio", "done"), &ids, json!({})));
            events.push(part_event(&self.stream("audio_transcript", "done"), &ids, json!({"transcript": text})));
            events.retain(|_| !is_duplex || !text.is_empty());
        } else {
            events.push(part_event(&self.stream("text", "done"), &ids, json!({"text": text})));
        }
        if response.modality == Modality::Audio || !is_duplex {
            events.push(part_event("response.content_part.done", &ids, json!({"part": part(response.modality, text)})));
        }
        events.extend(self.close_item(response, 0, item, response.previous_item_id.as_deref()));
        events
    }

    /// The dialect's `response.done`, with any extensions.
    pub(super) fn extend_done(&self, response: &Response, mut done: Value) -> Value {
        if self.extensions {
            let Latency { heard, first_token, first_text, first_audio } = response.latency;
            let [heard, first_token, first_text, first_audio] =
                [heard, first_token, first_text, first_audio].map(milliseconds);
            done["antiphon_latency_ms"] = json!({"heard": heard, "first_token": first_token, "first_text": first_text, "first_audio": first_audio});
            let FrameCounts { received, seen, unchanged, dropped } = response.frames;
            done["antiphon_frames"] =
                json!({"received": received, "seen": seen, "unchanged": unchanged, "dropped": dropped});
        }
        done
    }

    /// The `status` of a response, and its `status_details`.
    pub(super) fn status(&self, status: &ResponseStatus) -> (&'static str, Value) {
        let is_duplex = self.dialect == Dialect::Duplex;
        let (name, reason) = match status {
            ResponseStatus::InProgress => return ("in_progress", Value::Null),
            ResponseStatus::Completed if is_duplex => ("completed", "stop"),
            ResponseStatus::Completed => return ("completed", Value::Null),
            // vLLM-Omni's drivers count any other status as a failure.
            ResponseStatus::OutOfTokens if is_duplex => ("completed", "max_output_tokens"),
            ResponseStatus::OutOfTokens => ("incomplete", "max_output_tokens"),
            ResponseStatus::Filtered => ("incomplete", "content_filter"),
            ResponseStatus::Cancelled(CancelReason::TurnDetected) => ("cancelled", "turn_detected"),
            ResponseStatus::Cancelled(CancelReason::BargeIn) if is_duplex => ("cancelled", "barge_in"),
            ResponseStatus::Cancelled(CancelReason::OutputCleared) if is_duplex => {
                ("cancelled", "output_audio_buffer_clear")
            }
            ResponseStatus::Cancelled(_) => ("cancelled", "client_cancelled"),
            ResponseStatus::Failed(error) => {
                let reason = is_duplex.then(|| self.code(error.code));
                return (
                    "failed",
                    without_nulls(json!({"type": "failed", "reason": reason, "error": self.error(error)})),
                );
            }
        };
        (name, json!({"type": name, "reason": reason}))
    }

    pub fn error(&self, error: &Error) -> Value {
        let kind = match error.code {
            Code::ServerFull | Code::InputBackpressure | Code::OutputBackpressure => "rate_limit_error",
            Code::Engine | Code::PromptTooLong | Code::CommitTooLong => "server_error",
            _ => "invalid_request_error",
        };
        without_nulls(json!({
            "type": kind,
            "code": self.code(error.code),
            "message": error.message,
            "param": error.param,
            "event_id": error.event_id,
            "retryable": (error.code == Code::ServerFull).then_some(true),
        }))
    }

    fn code(&self, code: Code) -> &'static str {
        let (openai, duplex) = match code {
            Code::Wire(name) => return name,
            Code::InvalidValue => ("invalid_value", "bad_event"),
            Code::Unsupported => ("unsupported_feature", "unsupported"),
            Code::InputEmpty => ("input_audio_buffer_commit_empty", "input_audio_buffer_empty"),
            Code::ResponseAlreadyActive => ("conversation_already_has_active_response", "response_already_active"),
            Code::ResponseNotActive => ("response_cancel_not_active", "response_not_active"),
            Code::InvalidCallResult => ("invalid_tool_call_id", "invalid_function_call_output"),
            Code::Engine | Code::PromptTooLong => ("server_error", "engine_error"),
            Code::UnsupportedAudioFormat => return "unsupported_audio_format",
            Code::UnsupportedTurnDetection => return "unsupported_turn_detection",
            Code::InvalidVoice => return "invalid_voice",
            Code::InvalidImage => return "invalid_image",
            Code::InvalidVideoFrames => return "invalid_video_frames",
            Code::InvalidModality => return "invalid_input_modality",
            Code::BadAudio => return "bad_audio",
            Code::BadPacket => return "bad_event",
            Code::CommitTooLong => return "internal_error",
            Code::InputBackpressure => return "input_backpressure",
            Code::OutputBackpressure => return "output_backpressure",
            Code::ResponseWithoutInput => return "response_create_without_input",
            Code::ItemNotFound => return "item_not_found",
            Code::ItemExists => return "item_exists",
            Code::PlaybackItemMismatch => return "playback_item_mismatch",
            Code::PlaybackItemNotFound => return "playback_item_not_found",
            Code::ServerFull => return "resource_exhausted",
            Code::ResumeExpired => return "session_resume_expired",
            Code::ResumeUnsupported => return "unsupported_session_resume",
            Code::InvalidResumeToken => return "invalid_resume_token",
            Code::JournalGap => return "journal_gap",
            Code::ResumeConflict => return "session_resume_conflict",
        };
        if self.dialect == Dialect::Duplex { duplex } else { openai }
    }
}

pub fn part_event(kind: &str, ids: &ResponseIds, fields: Value) -> Value {
    let place = json!({"response_id": ids.response_id, "item_id": ids.item_id, "output_index": 0, "content_index": 0});
    merged(message(kind, place), fields)
}

fn part(modality: Modality, text: &str) -> Value {
    match modality {
        Modality::Audio => json!({"type": "audio", "transcript": text}),
        Modality::Text => json!({"type": "text", "text": text}),
    }
}

pub fn milliseconds(duration: Option<Duration>) -> Option<f64> {
    duration.map(|duration| duration.as_micros() as f64 / 1000.0)
}
