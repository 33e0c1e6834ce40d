//! What came back in one session, and when.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::completion::{response_id, status};
use crate::client::{Player, server_error};
use crate::eval::mean;
use crate::eval::timed_text::Delta;

/// An acknowledgement may lose a race, and that is no fault.
const HARMLESS: [&str; 2] = ["playback_ack_too_late", "playback_item_not_found"];

#[derive(Default)]
pub struct Record {
    pub deltas: Vec<Delta>,
    pub responses: Vec<Response>,
    /// The end of the latest append. Events are stamped with it.
    pub clock_ms: usize,
    pub first_append: Option<Instant>,
    /// Unless a response has been created since.
    pub last_append: Option<Instant>,
    /// When the end of the question was sent.
    pub asked: Option<Instant>,
    /// The first thing that fails the sample.
    pub fault: Option<anyhow::Error>,
}

pub struct Response {
    pub id: String,
    pub is_done: bool,
    pub created: Instant,
    pub prompted: Option<Instant>,
    pub first_text: Option<Instant>,
    pub last_audio: Option<Instant>,
    pub player: Player,
    stated_audio: Option<Duration>,
    /// How far behind a player that never pauses was, at each arrival that found it behind.
    pub deficits: Vec<Duration>,
    /// The server's own figures.
    pub reported: Value,
    pub acknowledged_ms: Option<u128>,
}

impl Response {
    pub fn audio(&self) -> Duration {
        self.stated_audio.unwrap_or(self.player.received)
    }
}

impl Record {
    pub fn note(&mut self, event: &Value, now: Instant) {
        if let Err(fault) = self.take(event, now) {
            self.fault.get_or_insert(fault);
        }
    }

    fn take(&mut self, event: &Value, now: Instant) -> Result<()> {
        let (kind, id) = (event["type"].as_str().unwrap_or_default(), response_id(event));
        let code = event["error"]["code"].as_str().or(event["code"].as_str()).unwrap_or_default();
        if kind == "error" && !HARMLESS.contains(&code) {
            return Err(server_error(event));
        } else if kind == "response.done" && !["completed", "cancelled"].contains(&status(event)) {
            return Err(anyhow!("a response ended as {}: {}", status(event), event["response"]["status_details"]));
        } else if kind == "response.created" {
            self.responses.push(Response {
                id: id.into(),
                is_done: false,
                created: now,
                prompted: self.last_append.take(),
                first_text: None,
                last_audio: None,
                player: Player::default(),
                stated_audio: None,
                deficits: Vec::new(),
                reported: Value::Null,
                acknowledged_ms: None,
            });
        }
        let index = self.responses.iter().rposition(|response| response.id == id || id.is_empty());
        let text = event["delta"].as_str().filter(|text| !text.is_empty());
        let is_text = matches!(
            kind,
            "response.output_text.delta" | "response.output_audio_transcript.delta" | "response.text.delta"
        );
        if let Some(text) = text.filter(|_| is_text) {
            let time = event["audio_end_ms"].as_f64().unwrap_or(self.clock_ms as f64) / 1000.0;
            self.deltas.push(Delta { text: text.into(), time, response: index.unwrap_or(usize::MAX) });
        }
        let Some(response) = index.map(|index| &mut self.responses[index]) else { return Ok(()) };
        let metadata = &event["metadata"];
        let of_response = &event["response"]["metadata"];
        let holders = [
            &event["vllm_omni"],
            metadata,
            &metadata["vllm_omni"],
            of_response,
            &of_response["vllm_omni"],
            &of_response["duplex_event"],
        ];
        let reported = holders.map(|holder| &holder["response_request_metrics"]);
        for (key, value) in
            reported.into_iter().filter_map(Value::as_object).flatten().filter(|(_, value)| value.is_number())
        {
            response.reported[key] = value.clone();
        }
        if let Some(first_stage) = holders.into_iter().find_map(|holder| holder["stage_metrics"].get("0")) {
            let positive = |value: &Value| value.as_f64().filter(|ms| *ms > 0.0);
            let gaps = first_stage["vllm_itls_ms"].as_array().into_iter().flatten().filter_map(positive);
            (response.reported["tpot_ms"], response.reported["itl_ms"]) =
                (positive(&first_stage["vllm_tpot_ms"]).into(), mean(gaps).into());
        }
        match kind {
            _ if is_text => response.first_text = response.first_text.or(text.map(|_| now)),
            "response.output_audio.delta" if text.is_some() => {
                let playing = response.player.first_audio.map(|first| now - first);
                response.deficits.extend(playing.and_then(|playing| playing.checked_sub(response.player.received)));
                response.player.play(event, now)?;
                let stated = metadata["audio_duration_ms"].as_f64().filter(|ms| (0.0..1e8).contains(ms));
                let stated = stated.map(|ms| Duration::from_secs_f64(ms / 1000.0));
                (response.last_audio, response.stated_audio) = (Some(now), response.stated_audio.max(stated));
            }
            "response.done" => response.is_done = true,
            _ => {}
        }
        Ok(())
    }
}
