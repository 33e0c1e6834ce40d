//! From events to a dialect's JSON.

mod calls;
mod duplex;
mod objects;
mod openai;
mod session;
mod video_chat;

use serde_json::{Value, json};

use super::*;
use crate::text::{merged, without_nulls};
pub use session::Written;

impl Wire {
    /// An event as any number of messages. If a number is given, they carry it and the ones after it.
    pub fn write(&self, event: &Event, stamp: &Stamp, number: Option<u64>) -> Vec<String> {
        let messages = match self.dialect {
            Dialect::Ga | Dialect::Beta => openai::write(self, event, stamp),
            Dialect::Duplex => duplex::write(self, event, stamp),
            Dialect::VideoChat => return video_chat::write(event).iter().map(Value::to_string).collect(),
        };
        let finish = |(mut message, offset): (Value, u64)| {
            message["event_id"] = format!("event_{:032x}", fastrand::u128(..)).into();
            if let Some(first) = number {
                message["server_event_seq"] = (first + offset).into();
            }
            message.to_string()
        };
        messages.unwrap_or_else(|| self.common(event, stamp)).into_iter().zip(0..).map(finish).collect()
    }

    /// The events that every dialect spells alike.
    fn common(&self, event: &Event, stamp: &Stamp) -> Vec<Value> {
        let one = |kind, fields| vec![message(kind, fields)];
        match event {
            Event::SpeechStarted { item_id, audio_start_ms } => {
                one("input_audio_buffer.speech_started", json!({"item_id": item_id, "audio_start_ms": audio_start_ms}))
            }
            Event::SpeechStopped { item_id, audio_end_ms } => {
                one("input_audio_buffer.speech_stopped", json!({"item_id": item_id, "audio_end_ms": audio_end_ms}))
            }
            Event::IdleTimeout { item_id, audio_start_ms, audio_end_ms } if self.dialect != Dialect::Beta => one(
                "input_audio_buffer.timeout_triggered",
                json!({"item_id": item_id, "audio_start_ms": audio_start_ms, "audio_end_ms": audio_end_ms}),
            ),
            Event::InputCleared => one("input_audio_buffer.cleared", json!({})),
            Event::TranscriptDelta { item_id, content_index, delta } => one(
                "conversation.item.input_audio_transcription.delta",
                json!({"item_id": item_id, "content_index": content_index, "delta": delta}),
            ),
            Event::Transcribed { item_id, content_index, transcript, audio_ms, .. } => {
                let usage = json!({"type": "duration", "seconds": *audio_ms as f64 / 1000.0});
                one(
                    "conversation.item.input_audio_transcription.completed",
                    json!({"item_id": item_id, "content_index": content_index, "transcript": transcript, "usage": usage}),
                )
            }
            Event::TranscriptionFailed { item_id, content_index, error } => one(
                "conversation.item.input_audio_transcription.failed",
                json!({"item_id": item_id, "content_index": content_index, "error": self.error(error)}),
            ),
            Event::ItemCreated { item, previous_item_id } => {
                let [mut added, done] = self.item_events(self.item(item), previous_item_id.as_deref());
                added.extend(done);
                added
            }
            Event::MessageOpened(response) => self.open_message(response),
            Event::ItemRetrieved(item) => one("conversation.item.retrieved", json!({"item": self.item(item)})),
            Event::ItemDeleted { item_id } => one("conversation.item.deleted", json!({"item_id": item_id})),
            Event::ItemTruncated { item_id, content_index, audio_end_ms } => one(
                "conversation.item.truncated",
                json!({"item_id": item_id, "content_index": content_index, "audio_end_ms": audio_end_ms}),
            ),
            Event::OutputStarted { response_id } => {
                one("output_audio_buffer.started", json!({"response_id": response_id}))
            }
            Event::OutputStopped { response_id } => {
                one("output_audio_buffer.stopped", json!({"response_id": response_id}))
            }
            Event::KeyPressed { key, at } => {
                one("input_audio_buffer.dtmf_event_received", json!({"event": key, "received_at": at}))
            }
            Event::OutputCleared { response_id } => {
                let unnamed = if self.dialect == Dialect::Duplex { Value::Null } else { "".into() };
                one(
                    "output_audio_buffer.cleared",
                    json!({"response_id": response_id.as_deref().map_or(unnamed, Value::from)}),
                )
            }
            Event::Error(error) => one("error", json!({"error": self.error(error)})),
            Event::InputSettled { audio_end_ms } => {
                one("antiphon.input.settled", json!({"audio_end_ms": audio_end_ms, "turn_id": stamp.turn_id}))
            }
            Event::ReplyCut { response, audio_end_ms, heard } if self.extensions => one(
                "antiphon.response.cut",
                json!({"response_id": response.response_id, "item_id": response.item_id, "audio_end_ms": audio_end_ms, "heard": heard}),
            ),
            _ => Vec::new(),
        }
    }
}

fn message(kind: &str, fields: Value) -> Value {
    merged(json!({"type": kind}), fields)
}

/// As the client wrote it: 0.6, and not the nearest f32.
fn decimal(number: f32) -> Value {
    number.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}
