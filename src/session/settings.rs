//! Whether this server can honour a session's settings, and what they come to.

use std::collections::HashSet;

use super::audio::check_rate;
use crate::engine::{Capabilities, DuplexModel, Window};
use crate::functions::ToolChoice;
use crate::protocol::{Code, Error, Mode, OverlapPolicy, Settings, SlidingWindow, TurnDetection, WindowMode};

const OPENAI_VOICES: [&str; 13] =
    ["alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"];
const MAX_INSTRUCTION_BYTES: usize = 256 << 10;
const MAX_ECHO_BYTES: usize = 256 << 10;

pub fn check(settings: &Settings, capabilities: &Capabilities) -> Result<(), Error> {
    check_rate(settings.input_format.rate)?;
    settings.output_format.rate.map_or(Ok(()), check_rate)?;
    if !capabilities.voices.is_empty() {
        voice(settings, capabilities)?;
    }
    within("speed", settings.speed.into(), 0.25, 4.0)?;
    within("temperature", settings.temperature.unwrap_or(0.0).into(), 0.0, 2.0)?;
    within(
        "the instructions' length",
        settings.instructions.as_ref().map_or(0, String::len) as f64,
        0.0,
        MAX_INSTRUCTION_BYTES as f64,
    )?;
    let echoed: usize = settings.echo.iter().map(|(key, value)| key.len() + value.to_string().len()).sum();
    within("the length of the stored fields", echoed as f64, 0.0, MAX_ECHO_BYTES as f64)?;
    if ![80, 1000].contains(&settings.unit_ms) {
        return Err(Error::new(Code::InvalidValue, format!("a unit is 80 or 1000 ms, not {}", settings.unit_ms)));
    }
    if let Some(detection) = settings.turn_detection {
        let checked = within("threshold", detection.threshold.into(), 0.0, 1.0)
            .and(within("prefix_padding_ms", detection.prefix_padding_ms.into(), 0.0, 10_000.0))
            .and(within("silence_duration_ms", detection.silence_ms.into(), 0.0, 10_000.0))
            .and(within("min_speech_duration_ms", detection.min_speech_ms.into(), 0.0, 10_000.0));
        checked.map_err(|error| Error { code: Code::UnsupportedTurnDetection, ..error })?;
    }
    if detection(settings).is_none() && settings.overlap.policy == OverlapPolicy::BargeInOnSpeech {
        let message = "overlap_policy barge_in_on_speech needs turn detection or native mode";
        return Err(Error::new(Code::UnsupportedTurnDetection, message).at("overlap_policy"));
    }
    check_tools(settings, capabilities)?;
    duplex_model(settings, capabilities).map_or(Ok(()), |model| check_duplex(settings, model))?;
    let listed = languages(settings).into_iter().map(|code| ("languages", code));
    let mut named = listed.chain(language(settings).map(|code| ("language", code)));
    named.find(|(_, code)| !capabilities.languages.contains(code)).map_or(Ok(()), |(field, code)| {
        let message = format!("the model that transcribes does not know the language {code:?}");
        Err(Error::new(Code::InvalidValue, message).at(field))
    })
}

/// The full-duplex model that decides when to speak in such a session, if one does.
pub fn duplex_model(settings: &Settings, capabilities: &Capabilities) -> Option<DuplexModel> {
    let decides =
        |model: &DuplexModel| settings.mode == Mode::Native || (settings.mode == Mode::Turns && !model.takes_turns);
    capabilities.duplex.filter(|model| settings.chat.is_none() && decides(model))
}

fn check_duplex(
    settings: &Settings,
    DuplexModel { period, max_tools, has_voice, .. }: DuplexModel,
) -> Result<(), Error> {
    let [high, low, ..] = settings.window.sizes;
    let (code, field, message) = if settings.tools.offered().len() > max_tools {
        (Code::Unsupported, "tools", format!("this model takes at most {max_tools} tools"))
    } else if period.as_millis() > settings.unit_ms.into() {
        (Code::InvalidValue, "chunk_period_ms", format!("this model's unit is {} ms", period.as_millis()))
    } else if settings.has_reference_voice && !has_voice {
        let message = "this model's words are spoken by the server's voices, which cannot be cloned; leave out \
            ref_audio, and name one as voice";
        (Code::Unsupported, "ref_audio", message.into())
    } else if let Some((_, field)) =
        settings.window.sizes.iter().zip(SlidingWindow::SIZES).find(|(size, _)| **size == 0)
    {
        (Code::InvalidValue, field, format!("{field} must be at least 1"))
    } else if low >= high {
        let [above, field, ..] = SlidingWindow::SIZES;
        (Code::InvalidValue, field, format!("{field} is {low}, and must be less than {above}, which is {high}"))
    } else {
        return Ok(());
    };
    Err(Error::new(code, message).at(field))
}

pub fn window(SlidingWindow { mode, sizes }: SlidingWindow) -> Window {
    match (mode, sizes.map(|size| size as usize)) {
        (WindowMode::Off, _) => Window::Off,
        (WindowMode::Basic, [high, low, ..]) => Window::Basic { high, low },
        (WindowMode::Context, [.., units, tokens]) => Window::Context { units, tokens },
    }
}

/// Quick for tools whose grammars have been compiled ahead.
fn check_tools(Settings { tools, .. }: &Settings, capabilities: &Capabilities) -> Result<(), Error> {
    if let (ToolChoice::Named(name), []) = (&tools.choice, &tools.callable()[..]) {
        let message = format!("tool_choice is {name:.80}, which is neither auto, none, required nor one of the tools");
        return Err(Error::new(Code::InvalidValue, message).at("tool_choice"));
    }
    let checked = capabilities.grammars.as_ref().map_or(Ok(()), |grammars| grammars.check(&tools.declared));
    checked.map_err(|cause| Error::new(Code::InvalidValue, cause).at("tools"))
}

fn within(name: &str, value: f64, least: f64, most: f64) -> Result<(), Error> {
    match (least..=most).contains(&value) {
        true => Ok(()),
        false => {
            Err(Error::new(Code::InvalidValue, format!("{name} must be from {least} to {most}, not {}", value as f32))
                .at(name))
        }
    }
}

/// The server's voice that the client has named. One answers to its whole name, and to the speaker's name within it.
pub fn named_voice(settings: &Settings, capabilities: &Capabilities) -> Option<usize> {
    // PersonaPlex's clients name a voice by its file.
    let wanted = settings.voice.as_ref()?.trim_end_matches(".pt");
    let is = |name: &str| name.eq_ignore_ascii_case(wanted);
    let names = || capabilities.voices.iter().map(|voice| voice.name.as_str());
    let within = |mark: char| names().position(|name| name.split(mark).nth(1).is_some_and(is));
    names().position(is).or_else(|| within('#')).or_else(|| within('-'))
}

/// An index into the server's voices.
pub fn voice(settings: &Settings, capabilities: &Capabilities) -> Result<usize, Error> {
    let Some(wanted) = &settings.voice else { return Ok(0) };
    let is_default = settings.conduct.any_voice || OPENAI_VOICES.iter().any(|name| name.eq_ignore_ascii_case(wanted));
    named_voice(settings, capabilities).or(is_default.then_some(0)).ok_or_else(|| {
        let known = capabilities.voices.iter().map(|voice| voice.name.as_str()).collect::<Vec<_>>().join(", ");
        Error::new(Code::InvalidVoice, format!("there is no voice {wanted:.80}; this server has {known}")).at("voice")
    })
}

/// The caller's language, if the client has named it or has listed no other.
pub fn language(settings: &Settings) -> Option<String> {
    let named = settings.transcription.as_ref()?.language.as_deref().and_then(bare_code);
    named.or_else(|| <[String; 1]>::try_from(languages(settings)).ok().map(|[only]| only))
}

/// Those that the caller may speak. Empty if the client has listed none.
pub fn languages(settings: &Settings) -> Vec<String> {
    let written = settings.transcription.iter().flat_map(|transcription| &transcription.languages);
    let mut codes: Vec<String> = written.filter_map(|code| bare_code(code)).collect();
    let mut seen = HashSet::new();
    codes.retain(|code| seen.insert(code.clone()));
    codes
}

/// So that `en-US` is `en`.
pub fn bare_code(written: &str) -> Option<String> {
    let code = written.split(['-', '_']).next()?.trim().chars().take(16).collect::<String>().to_lowercase();
    Some(code).filter(|code| !code.is_empty() && code != "auto")
}

/// How the server ends turns, if it does. Native mode always does.
pub fn detection(settings: &Settings) -> Option<TurnDetection> {
    let interrupt_response = settings.overlap.policy == OverlapPolicy::BargeInOnSpeech;
    let own = TurnDetection { interrupt_response, ..TurnDetection::default() };
    settings.turn_detection.or((settings.mode == Mode::Native).then_some(own))
}
