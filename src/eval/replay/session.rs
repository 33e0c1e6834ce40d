//! One sample as one session on the wire.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::completion::Completion;
use super::input::{Input, SAMPLES_PER_MS};
use super::record::Record;
use super::{Manner, Pace};
use crate::client::{Connection, Server};
use crate::media::{MODEL_RATE, Picture};

const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(20);
const ACK_EVERY: Duration = Duration::from_millis(250);
/// Follows the clip when the server ends turns.
const LAST_SILENCE_MS: usize = 1500;
const MAX_LIVE_IMAGES: usize = 8;
const MAX_IMAGE_CHARS: usize = (4 << 20) / 9;

pub struct Session<'a> {
    manner: &'a Manner,
    id: &'a str,
    pub completion: Completion,
    pub record: Record,
    capabilities: Value,
    next_ack: Instant,
    /// The ids of the frames that were sent as items, and how many there have been.
    live_images: VecDeque<String>,
    images: usize,
    pub drain_timeout: Option<String>,
    pub close_timeout: Option<String>,
}

/// The duplex endpoint, from that or from a server's base URL.
pub fn endpoint(server: &Server, model: &str) -> Result<Server> {
    let written = server.url.strip_prefix("http").map_or(server.url.clone(), |rest| format!("ws{rest}"));
    let mut url = url::Url::parse(&written).with_context(|| format!("{} is not a URL", server.url))?;
    ensure!(["ws", "wss"].contains(&url.scheme()), "{} is neither a WebSocket nor an HTTP URL", server.url);
    if ["/", "/v1"].contains(&url.path()) {
        url.set_path("/v1/realtime");
    }
    let ours = ["duplex", "model", "autostart", "session_id", "native_duplex"];
    let kept: Vec<_> = url.query_pairs().into_owned().filter(|(key, _)| !ours.contains(&key.as_str())).collect();
    url.query_pairs_mut().clear().extend_pairs(kept).extend_pairs([
        ("duplex", "1"),
        ("model", model),
        ("autostart", "0"),
    ]);
    Ok(Server { url: url.into(), ..server.clone() })
}

impl<'a> Session<'a> {
    pub fn new(manner: &'a Manner, id: &'a str) -> Self {
        Self {
            manner,
            id,
            completion: Completion::new(manner.has_detector()),
            record: Record::default(),
            capabilities: Value::Null,
            next_ack: Instant::now(),
            live_images: VecDeque::new(),
            images: 0,
            drain_timeout: None,
            close_timeout: None,
        }
    }

    pub async fn hold(&mut self, line: &mut Connection, mut input: Input, voice: Option<&[u8]>) -> Result<()> {
        self.open(line, voice).await?;
        if self.manner.has_detector() {
            input.audio.resize(input.audio.len() + LAST_SILENCE_MS * SAMPLES_PER_MS, 0);
        } else {
            input.withhold_sample(
                self.capabilities["chunk_period_ms"].as_u64().filter(|ms| *ms > 0).unwrap_or(1000) as usize
            );
        }
        self.stream(line, &input).await?;

        let (ended, patience) = (Instant::now(), PATIENCE + Duration::from_secs_f64(input.duration));
        self.completion.end_input(ended);
        if !self.manner.has_detector() {
            line.send(json!({"type": "input_audio_buffer.commit", "final": true})).await?;
        }
        while !self.completion.is_finished(Instant::now()) && self.drain_timeout.is_none() {
            self.listen(line, Instant::now() + POLL).await?;
            self.drain_timeout = (ended.elapsed() > patience)
                .then(|| format!("the server had not finished {patience:.0?} after the input"));
        }
        self.acknowledge(line).await?;
        line.send(json!({"type": "session.close"})).await?;
        let closed = self.wait_for(line, "session.closed").await?;
        self.close_timeout =
            closed.is_none().then(|| format!("the server did not close the session within {PATIENCE:?}"));
        let timeout = self.drain_timeout.clone().or(self.close_timeout.clone());
        self.record.fault.take().or(timeout.map(|timeout| anyhow!(timeout))).map_or(Ok(()), Err)
    }

    async fn open(&mut self, line: &mut Connection, voice: Option<&[u8]>) -> Result<()> {
        let (manner, has_detector) = (self.manner, self.manner.has_detector());
        let mut extra_body = manner.extra_body.clone().unwrap_or_default();
        extra_body.insert("auto_response".into(), (!has_detector).into());
        extra_body.insert("force_listen_count".into(), 0.into());
        extra_body.insert("report_settled".into(), true.into());
        let mut session = json!({
            "model": manner.model,
            "modalities": ["audio", "text"],
            "input_audio_format": "pcm16",
            "output_audio_format": "pcm16",
            "turn_detection": has_detector.then(|| json!({"type": "server_vad"})),
            "overlap_policy": if has_detector { "barge_in_on_speech" } else { "listen_only" },
            "playback_commit_policy": "ack_only",
            "extra_body": extra_body,
        });
        if !manner.instructions.is_empty() {
            session["instructions"] = manner.instructions.as_str().into();
        }
        if let Some(voice) = voice {
            session["ref_audio"] = format!("data:audio/wav;base64,{}", STANDARD.encode(voice)).into();
        }
        // A refusal is followed by a close, so the reason has to be read even if this can no longer be sent.
        let sent = line.send(json!({"type": "session.update", "session": session})).await;
        let created = self.wait_for(line, "session.created").await?;
        let created = created.with_context(|| format!("the server did not open the session within {PATIENCE:?}"))?;
        self.capabilities = created["session"]["capabilities"].clone();
        sent
    }

    /// `None` if the server takes frames in neither way.
    pub fn frame_transport(&self) -> Option<&'static str> {
        let lists =
            ["required_input_modalities", "optional_input_modalities"].map(|key| self.capabilities[key].as_array());
        if lists == [None, None] || lists.into_iter().flatten().flatten().any(|modality| modality == "video") {
            return Some("append");
        }
        // A full-duplex model that only hears is still worth scoring on what a soundtrack tells it.
        let only_hears = (self.capabilities["implementation_level"] == "model_native_duplex").then_some("none");
        (self.capabilities["supports_image_input"] == true).then_some("image_items").or(only_hears)
    }

    async fn stream(&mut self, line: &mut Connection, input: &Input) -> Result<()> {
        let Some(transport) = self.frame_transport() else { bail!("the server takes neither video nor images") };
        let (start, unit) = (Instant::now(), self.manner.unit_ms() * SAMPLES_PER_MS);
        for (index, samples) in input.audio.chunks(unit).enumerate() {
            let (span, duration_ms) = (index * unit..(index + 1) * unit, samples.len() / SAMPLES_PER_MS);
            let audio = STANDARD.encode(Vec::from_iter(samples.iter().flat_map(|sample| sample.to_le_bytes())));
            let audio_end_ms = self.record.clock_ms + duration_ms;
            let mut append = json!({
                "type": "input_audio_buffer.append",
                "audio": audio,
                "input_audio_format": "pcm16",
                "sample_rate_hz": MODEL_RATE,
                "duration_ms": duration_ms,
                "audio_end_ms": audio_end_ms,
            });
            let frames: Vec<&Picture> = input.frames_within(span.clone()).collect();
            if transport == "image_items" {
                for frame in frames {
                    self.show(line, frame).await?;
                }
            } else if transport == "append" && !frames.is_empty() {
                append["video_frames"] = frames.iter().map(|frame| STANDARD.encode(frame.file())).collect();
            }
            let (now, record) = (Instant::now(), &mut self.record);
            (record.clock_ms, record.last_append, record.first_append) = (audio_end_ms, Some(now), Some(start));
            record.asked = record.asked.or(span.contains(&input.question_end).then_some(now));
            line.send(append).await?;
            let paced = start + Duration::from_millis(audio_end_ms as u64);
            self.listen(line, if self.manner.pace == Pace::Realtime { paced } else { now }).await?;
        }
        Ok(())
    }

    async fn show(&mut self, line: &mut Connection, frame: &Picture) -> Result<()> {
        if self.live_images.len() == MAX_LIVE_IMAGES {
            line.send(json!({"type": "conversation.item.delete", "item_id": self.live_images.pop_front()})).await?;
        }
        let frame = if frame.file().len().div_ceil(3) * 4 > MAX_IMAGE_CHARS { &frame.shrunk(640)? } else { frame };
        let (id, part) = (
            format!("duplexeval_frame_{}_{}", self.id, self.images),
            json!({"type": "input_image", "image_url": frame.data_url()}),
        );
        let item = json!({"id": id, "type": "message", "role": "user", "content": [part]});
        self.live_images.push_back(id);
        self.images += 1;
        line.send(json!({"type": "conversation.item.create", "item": item})).await
    }

    async fn receive(&mut self, line: &mut Connection, deadline: Instant) -> Result<Option<Value>> {
        // An error that came before a close is the better explanation.
        let event = line.next_event(deadline).await.map_err(|cause| self.record.fault.take().unwrap_or(cause))?;
        if let Some(event) = &event {
            self.completion.note(event, Instant::now());
            self.record.note(event, Instant::now());
        }
        Ok(event)
    }

    async fn wait_for(&mut self, line: &mut Connection, kind: &str) -> Result<Option<Value>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.receive(line, deadline).await? {
                Some(event) if event["type"] != kind => {}
                None if self.record.fault.is_some() => return self.record.fault.take().map_or(Ok(None), Err),
                outcome => return Ok(outcome),
            }
        }
    }

    async fn listen(&mut self, line: &mut Connection, until: Instant) -> Result<()> {
        loop {
            let event = self.receive(line, until.min(self.next_ack)).await?;
            if Instant::now() >= self.next_ack {
                self.acknowledge(line).await?;
            }
            if event.is_none() && Instant::now() >= until {
                return Ok(());
            }
        }
    }

    /// Reports all audio that has been received as played.
    async fn acknowledge(&mut self, line: &mut Connection) -> Result<()> {
        self.next_ack = Instant::now() + ACK_EVERY;
        for response in self.record.responses.iter_mut().filter(|_| self.capabilities["supports_playback_ack"] != false)
        {
            // Each delta's length has lost up to a nanosecond.
            let (id, ms) = (&response.id, (response.player.received + Duration::from_micros(10)).as_millis());
            if !(response.is_done && ms == 0) && response.acknowledged_ms.replace(ms) != Some(ms) {
                let ack = json!({"type": "playback.ack", "response_id": id, "item_id": format!("item_{id}"), "played_ms": ms, "committed_ms": ms});
                line.send(ack).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_endpoint_is_made_from_a_base_url_and_keeps_other_parameters() {
        let made = |url: &str| endpoint(&Server { url: url.into(), api_key: None }, "a/b").unwrap().url;
        assert_eq!(made("https://host"), "wss://host/v1/realtime?duplex=1&model=a%2Fb&autostart=0");
        assert_eq!(
            made("ws://host/x?session_id=1&k=v&native_duplex=1"),
            "ws://host/x?k=v&duplex=1&model=a%2Fb&autostart=0"
        );
    }
}
