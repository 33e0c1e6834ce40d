//! The `session` of an update, and the `response` of a request for one. Every dialect's keys are read in all of them.

use std::time::Duration;

use serde_json::{Map, Value};

use super::fields::Fields;
use super::item::input_item;
use super::nested::Nested;
use super::{format, tools};
use crate::protocol::*;

const MAX_METADATA_BYTES: usize = 16 << 10;
/// For a transcription's keywords, and for its languages.
const MAX_HINTS: usize = 256;
const MAX_HINT_BYTES: usize = 128;
const DETECTION_KEYS: [&str; 2] = ["audio.input.turn_detection", "turn_detection"];
/// These are kept only to be sent back.
const ECHOED: [&str; 8] = [
    "metadata",
    "include",
    "prompt",
    "tracing",
    "truncation",
    "parallel_tool_calls",
    "reasoning",
    "overlap_barge_in_ms",
];

pub fn patch(session: &Fields) -> Result<SettingsPatch, Error> {
    for nested in ["audio", "audio.input", "audio.output"] {
        session.object(&[nested])?;
    }
    let rate_keys = ["sample_rate_hz", "sample_rate", "audio.input.sample_rate_hz", "audio.input.sample_rate"];
    let mut patch = SettingsPatch {
        model: session.id(&["model"])?,
        instructions: session.nullable(&["instructions"], Fields::string)?,
        modality: modality(session)?,
        input_format: Change::read(session, &["input_audio_format", "audio.input.format"])?,
        output_format: Change::read(session, &format::OUTPUT_KEYS)?,
        input_rate: session.small_count(&rate_keys)?,
        output_rate: format::output(session)?.1.map(Some),
        voice: voice(session)?.map(Some),
        speed: session.number(&["speed", "audio.output.speed"])?,
        temperature: session.nullable(&["temperature"], Fields::number)?,
        max_tokens: max_tokens(session)?,
        tools: tools::patch(session)?,
        turn_detection: Change::read(session, &DETECTION_KEYS)?,
        transcription: Change::read(session, &["audio.input.transcription", "input_audio_transcription"])?,
        speak_first: session.flag(&["speak_first", "extra_body.speak_first"])?,
        echo: echo(session),
        ..SettingsPatch::default()
    };
    match session.dialect {
        Dialect::Duplex => read_duplex_keys(session, &mut patch)?,
        _ => {
            patch.mode =
                session.choice(&["type"], &[("realtime", Mode::Turns), ("transcription", Mode::Transcription)])?
        }
    }
    Ok(patch)
}

fn read_duplex_keys(session: &Fields, patch: &mut SettingsPatch) -> Result<(), Error> {
    let either = |key: &str| [format!("extra_body.{key}"), key.into()];
    let count = |key| session.small_count(&either(key).each_ref().map(String::as_str));
    let policies = [("listen_only", OverlapPolicy::ListenOnly), ("barge_in_on_speech", OverlapPolicy::BargeInOnSpeech)];
    let stated = session.choice(&["overlap_policy"], &policies)?;
    patch.overlap_policy = session.choice(&["extra_body.overlap_policy"], &policies)?.or(stated);
    if let Change::Merge(Value::Object(detection), _) = &mut patch.turn_detection {
        if let Some(sent) = session.find(&DETECTION_KEYS).filter(|sent| sent.value["interrupt_response"] == false) {
            let message = "in this dialect turn detection always interrupts; set turn_detection to null to listen only";
            return Err(Error::new(Code::UnsupportedTurnDetection, message).at(sent.path));
        } else if stated == Some(OverlapPolicy::ListenOnly) {
            let message = "turn detection interrupts replies, which overlap_policy listen_only contradicts";
            return Err(Error::new(Code::UnsupportedTurnDetection, message).at("session.overlap_policy"));
        } else if let Some(policy) = patch.overlap_policy {
            detection.insert("interrupt_response".into(), (policy == OverlapPolicy::BargeInOnSpeech).into());
        }
    }
    patch.mode =
        session.flag(&["extra_body.auto_response"])?.map(|native| if native { Mode::Native } else { Mode::Turns });
    patch.short_ack_ms = count("overlap_short_ack_ms")?;
    patch.unit_ms = count("chunk_period_ms")?;
    patch.force_listen_units = count("force_listen_count")?;
    let windows = [("off", WindowMode::Off), ("basic", WindowMode::Basic), ("context", WindowMode::Context)];
    patch.window_mode = session.choice(&["extra_body.sliding_window_mode"], &windows)?;
    for (size, key) in patch.window_sizes.iter_mut().zip(SlidingWindow::SIZES) {
        *size = session.small_count(&[&format!("extra_body.{key}")])?;
    }
    patch.silence_rms = session.number(&["extra_body.overlap_silence_rms", "overlap_silence_rms"])?;
    patch.report_settled = session.flag(&["extra_body.report_settled"])?;
    patch.result_timeout = tools::result_timeout(session)?;
    let histories = [("ack_only", HistoryPolicy::PlaybackClock), ("commit_all_on_done", HistoryPolicy::AllOnDone)];
    patch.history = session.choice(&["extra_body.playback_commit_policy", "playback_commit_policy"], &histories)?;
    let seconds = session.number(&["idle_timeout_s"])?.filter(|&seconds| seconds > 0.0);
    patch.idle_timeout = seconds.map(|seconds| Some(Duration::from_secs_f32(seconds.min(1e7))));
    if session.text(&["ref_audio", "extra_body.ref_audio", "extra_body.tts_ref_audio"])?.is_some() {
        patch.has_reference_voice = true;
        patch.echo.insert("ref_audio_used".into(), false.into());
    }
    Ok(())
}

pub fn response_options(response: &Fields) -> Result<ResponseOptions, Error> {
    let metadata = response.object(&["metadata"])?;
    if let Some(metadata) = metadata.as_ref().filter(|metadata| metadata.value.to_string().len() > MAX_METADATA_BYTES) {
        return Err(metadata.invalid("at most 16 KiB long"));
    }
    Ok(ResponseOptions {
        out_of_band: response.choice(&["conversation"], &[("auto", false), ("none", true)])?.unwrap_or(false),
        input: response.list(&["input"])?.map(|items| items.iter().map(input_item).collect()).transpose()?,
        instructions: response.string(&["instructions"])?,
        modality: modality(response)?,
        output_format: format::output(response)?.0,
        voice: voice(response)?,
        speed: response.number(&["speed", "audio.output.speed"])?,
        temperature: response.number(&["temperature"])?,
        sampling: SamplingOptions::default(),
        max_tokens: max_tokens(response)?,
        tools: tools::patch(response)?,
        metadata: metadata.map(|metadata| metadata.value.clone()),
    })
}

fn modality(fields: &Fields) -> Result<Option<Modality>, Error> {
    let mut modality = None;
    for entry in fields.list(&["output_modalities", "modalities"])?.unwrap_or_default() {
        modality = match entry.value.as_str() {
            Some("audio") => Some(Modality::Audio),
            Some("text") => modality.or(Some(Modality::Text)),
            _ => return Err(entry.invalid("\"audio\" or \"text\"")),
        };
    }
    Ok(modality)
}

fn voice(fields: &Fields) -> Result<Option<String>, Error> {
    fields.id(&["voice.id", "voice", "audio.output.voice.id", "audio.output.voice"])
}

fn max_tokens(fields: &Fields) -> Result<Option<Option<usize>>, Error> {
    let Some(found) = fields.find(&["max_output_tokens", "max_response_output_tokens", "max_tokens"]) else {
        return Ok(None);
    };
    match found.value.as_u64().filter(|&count| count > 0) {
        Some(count) => Ok(Some(Some(count.try_into().unwrap_or(usize::MAX)))),
        None if found.value.is_null() || found.value == "inf" || fields.dialect == Dialect::Duplex => Ok(Some(None)),
        None => Err(found.invalid("a positive whole number or \"inf\"")),
    }
}

impl Nested for TurnDetection {
    fn read(session: &Fields, keys: &[&str]) -> Result<Option<Self>, Error> {
        let Some(fields) = session.object(keys)? else { return Ok(None) };
        let read = || {
            let usual = Self::default();
            let is_semantic =
                fields.choice(&["type"], &[("server_vad", false), ("semantic_vad", true)])?.unwrap_or(false);
            let eagerness = fields.choice(&["eagerness"], &Eagerness::NAMES)?.unwrap_or(Eagerness::Auto);
            Ok(Self {
                semantic: is_semantic.then_some(eagerness),
                threshold: fields.number(&["threshold"])?.unwrap_or(usual.threshold),
                prefix_padding_ms: fields.small_count(&["prefix_padding_ms"])?.unwrap_or(usual.prefix_padding_ms),
                silence_ms: fields.small_count(&["silence_duration_ms"])?.unwrap_or(usual.silence_ms),
                min_speech_ms: fields.small_count(&["min_speech_duration_ms"])?.unwrap_or(usual.min_speech_ms),
                create_response: fields.flag(&["create_response"])?.unwrap_or(true),
                interrupt_response: fields.flag(&["interrupt_response"])?.unwrap_or(true),
                idle_timeout_ms: fields.small_count(&["idle_timeout_ms"])?.filter(|&ms| ms > 0),
            })
        };
        read().map(Some).map_err(|error: Error| Error { code: Code::UnsupportedTurnDetection, ..error })
    }
}

impl Nested for Transcription {
    fn read(session: &Fields, keys: &[&str]) -> Result<Option<Self>, Error> {
        let Some(fields) = session.object(keys)? else { return Ok(None) };
        let prompt = fields.string(&["prompt"])?;
        if prompt.as_ref().is_some_and(|prompt| prompt.len() > MAX_METADATA_BYTES) {
            return Err(Error::new(Code::InvalidValue, "a transcription prompt may be 16 KiB long").at(fields.path));
        }
        Ok(Some(Self {
            model: fields.id(&["model"])?,
            language: fields.id(&["language"])?,
            languages: hints(&fields, "languages")?,
            prompt,
            keywords: hints(&fields, "keywords")?,
            delay: fields.choice(&["delay"], &Delay::NAMES)?,
        }))
    }
}

fn hints(transcription: &Fields, key: &str) -> Result<Vec<String>, Error> {
    let Some(found) = transcription.find(&[key]) else { return Ok(Vec::new()) };
    if found.value.as_array().is_some_and(|list| list.len() > MAX_HINTS) {
        return Err(found.invalid(&format!("at most {MAX_HINTS} entries long")));
    }
    let read = |entry: &Fields| match entry.value.as_str() {
        Some(hint) if hint.len() > MAX_HINT_BYTES => Some(Err(entry.invalid("at most 128 bytes long"))),
        Some(hint) => (!hint.trim().is_empty()).then(|| Ok(hint.into())),
        None => (entry.dialect != Dialect::Duplex).then(|| Err(entry.invalid("a string"))),
    };
    transcription.list(&[key])?.iter().flatten().filter_map(read).collect()
}

fn echo(session: &Fields) -> Map<String, Value> {
    let noise = session.find(&["audio.input.noise_reduction", "input_audio_noise_reduction"]);
    let stored = ECHOED.iter().filter_map(|&key| Some((key, session.value.get(key)?)));
    stored
        .chain(noise.map(|noise| ("noise_reduction", noise.value)))
        .map(|(key, value)| (key.into(), value.clone()))
        .collect()
}
