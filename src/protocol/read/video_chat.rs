//! The messages of a video chat.

use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::fields::{decode_base64, shorten};
use crate::media::Picture;
use crate::protocol::*;

const MAX_FRAME_CHARACTERS: usize = 10 << 20;
/// Each buffered frame keeps its label.
const MAX_LABEL_BYTES: usize = 1024;

/// A session's first message.
pub fn config(message: &Value) -> Result<SettingsPatch, Error> {
    if message["type"] != "session.config" {
        return Err(Error::in_chat(format!("Expected session.config, got: {}", kind(message))));
    }
    settings(message).map_err(|fault| Error::in_chat(format!("Invalid session config: {fault}")))
}

/// `None` for a message that is ignored.
pub fn command(message: &Value) -> Result<Option<Command>, Error> {
    let audio = |key: &str| message[key].as_str().and_then(|data| decode_base64(data).ok()).unwrap_or_default();
    Ok(Some(match message["type"].as_str() {
        Some("video.frame") if message["data"].is_null() || message["data"] == "" => return Ok(None),
        Some("video.frame") => Command::Frame(frame(message)?.into()),
        Some("audio.chunk") => Command::Append(Append { audio: audio("data"), ..Append::default() }),
        Some("video.query") => {
            Command::Query { text: message["text"].as_str().unwrap_or_default().into(), audio: audio("audio_data") }
        }
        Some("video.done") => Command::Finish,
        Some("ping") => Command::Heartbeat,
        _ => return Err(Error::in_chat(format!("Unknown type: {}", kind(message)))),
    }))
}

fn kind(message: &Value) -> String {
    match &message["type"] {
        Value::Null => "None".into(),
        Value::String(name) => shorten(name),
        other => shorten(&other.to_string()),
    }
}

fn frame(message: &Value) -> Result<ChatFrame, Error> {
    let invalid = || Error::in_chat("Invalid image data");
    let data = message["data"].as_str().ok_or_else(invalid)?;
    if data.len() > MAX_FRAME_CHARACTERS {
        return Err(Error::in_chat("Frame too large"));
    }
    let echoed = |key: &str| Some(&message[key]).filter(|value| value.to_string().len() <= MAX_LABEL_BYTES).cloned();
    let [id, pts_ms, source_pts_ms, capture_ts_ms, quality_profile] =
        ["frame_id", "pts_ms", "source_pts_ms", "capture_ts_ms", "quality_profile"]
            .map(|key| echoed(key).unwrap_or_default());
    let id = id.as_str().filter(|id| !id.is_empty()).map(Into::into);
    Ok(ChatFrame {
        picture: Picture::open(STANDARD.decode(data).map_err(|_| invalid())?),
        label: FrameLabel { id, pts_ms, source_pts_ms, capture_ts_ms, quality_profile },
    })
}

fn settings(config: &Value) -> Result<SettingsPatch, String> {
    let modalities = field(config, &["modalities"], "a list of strings", |list| {
        list.as_array()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>()
    })?;
    let stages = field(config, &["sampling_params_list"], "a list of objects or null", |list| match list {
        Value::Null => Some(&[][..]),
        list => Some(&list.as_array()?[..]).filter(|stages| stages.iter().all(Value::is_object)),
    })?;
    // Only the thinker samples.
    let sampling = sampling(stages.and_then(<[Value]>::first).unwrap_or(&Value::Null));
    let Sampling { temperature, max_tokens, seed } = sampling.clone().unwrap_or_default();
    let threshold = number(config, &["frame_filter_threshold", "evs_threshold"], 0.0..=1.0)?.unwrap_or(0.95);
    let interleaves = flag(config, &["use_audio_in_video"])?.unwrap_or(true);
    Ok(SettingsPatch {
        model: text(config, "model")?.map(|model| shorten(&model)),
        instructions: Some(Some(text(config, "system_prompt")?.unwrap_or_default())),
        modality: modalities.map(|wanted| if wanted.contains(&"audio") { Modality::Audio } else { Modality::Text }),
        voice: Some(config["speaker"].as_str().map(shorten)),
        temperature: Some(temperature),
        max_tokens: Some(max_tokens),
        chat: Some(VideoChat {
            num_frames: count(config, &["num_frames", "num_sample_frames"], 1..=128)?.unwrap_or(4),
            max_frames: count(config, &["max_frames"], 1..=256)?.unwrap_or(50),
            filter: flag(config, &["enable_frame_filter", "evs_enabled"])?.unwrap_or(true).then_some(threshold),
            interleaves,
            seed,
            fault: sampling.err(),
        }),
        ..SettingsPatch::default()
    })
}

#[derive(Clone, Default)]
struct Sampling {
    temperature: Option<f32>,
    max_tokens: Option<usize>,
    seed: Option<u64>,
}

fn sampling(stage: &Value) -> Result<Sampling, String> {
    let given = |key: &'static str| [if stage[key].is_null() { "" } else { key }];
    Ok(Sampling {
        temperature: number(stage, &given("temperature"), 0.0..=2.0)?.map(|value| value as f32),
        max_tokens: count(stage, &given("max_tokens"), 1..=u32::MAX as usize)?,
        seed: field(stage, &given("seed"), "a whole number", |seed| seed.as_i64().map(i64::cast_unsigned))?,
    })
}

/// The first of several spellings that is there.
fn field<'a, T>(
    object: &'a Value,
    keys: &[&str],
    expected: &str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<Option<T>, String> {
    let Some((key, value)) = keys.iter().find_map(|key| Some((key, object.get(key)?))) else { return Ok(None) };
    read(value).map(Some).ok_or_else(|| format!("{key} must be {expected}, not {}", shorten(&value.to_string())))
}

fn numeric(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn number(object: &Value, keys: &[&str], range: RangeInclusive<f64>) -> Result<Option<f64>, String> {
    let expected = format!("a number from {} to {}", range.start(), range.end());
    field(object, keys, &expected, |value| numeric(value).filter(|number| range.contains(number)))
}

fn count(object: &Value, keys: &[&str], range: RangeInclusive<usize>) -> Result<Option<usize>, String> {
    let expected = format!("a whole number from {} to {}", range.start(), range.end());
    field(object, keys, &expected, |value| {
        numeric(value)
            .filter(|number| number.fract() == 0.0)
            .map(|number| number as usize)
            .filter(|n| range.contains(n))
    })
}

fn flag(object: &Value, keys: &[&str]) -> Result<Option<bool>, String> {
    field(object, keys, "true or false", |value| {
        match value.as_str().map_or_else(|| value.to_string(), str::to_lowercase).as_str() {
            "true" | "1" | "yes" | "on" => Some(true),
            "false" | "0" | "no" | "off" => Some(false),
            _ => None,
        }
    })
}

fn text(object: &Value, key: &str) -> Result<Option<String>, String> {
    let read = |value: &Value| if value.is_null() { Some(None) } else { value.as_str().map(|text| Some(text.into())) };
    Ok(field(object, &[key], "a string or null", read)?.flatten())
}
