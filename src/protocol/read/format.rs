//! Audio formats, in every dialect's spelling.

use super::fields::{Fields, shorten};
use super::nested::Nested;
use crate::protocol::{Code, Codec, Dialect, Error, InputFormat, OutputFormat};

const NAMES: [(Codec, &[&str]); 5] = [
    (Codec::Pcm16, &["pcm16", "pcm", "pcm_s16le", "s16le"]),
    (Codec::F32, &["pcm_f32le", "f32le"]),
    (Codec::Ulaw, &["pcmu", "g711_ulaw", "g711-ulaw", "ulaw", "mulaw"]),
    (Codec::Alaw, &["pcma", "g711_alaw", "g711-alaw", "alaw"]),
    (Codec::Wav, &["wav"]),
];

pub const OUTPUT_KEYS: [&str; 3] = ["output_audio_format", "response_format", "audio.output.format"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// A name, or an object with a `type` and a `rate`.
pub fn format(fields: &Fields, keys: &[&str], direction: Direction) -> Result<(Option<Codec>, Option<u32>), Error> {
    let Some(found) = fields.find(keys) else { return Ok((None, None)) };
    let (name, rate) = match found.value.is_object() {
        true => (found.text(&["type"])?.or(Some("pcm16")), found.small_count(&["rate"])?),
        false => (fields.text(keys)?, None),
    };
    let Some(name) = name else { return Ok((None, None)) };
    let lower = shorten(name).to_lowercase();
    let codec =
        NAMES.iter().find(|(_, names)| names.contains(&lower.trim_start_matches("audio/"))).map(|(codec, _)| *codec);
    let unusable = if direction == Direction::In { Codec::Wav } else { Codec::F32 };
    let Some(codec) = codec.filter(|&codec| codec != unusable) else {
        let known = match fields.dialect {
            Dialect::Ga | Dialect::VideoChat => "audio/pcm, audio/pcmu or audio/pcma",
            Dialect::Beta | Dialect::Duplex => "pcm16, g711_ulaw or g711_alaw",
        };
        let message = format!("the audio format {:?} is not supported as {}; use {known}", shorten(name), found.path);
        return Err(Error::new(Code::UnsupportedAudioFormat, message).at(found.path));
    };
    Ok((Some(codec), rate))
}

/// The rate of a format that names none. `None` leaves it to the session or the voice.
fn implied_rate(codec: Codec, dialect: Dialect) -> Option<u32> {
    match (codec, dialect) {
        (Codec::Ulaw | Codec::Alaw, _) => Some(8000),
        (_, Dialect::Ga | Dialect::Beta | Dialect::VideoChat) => Some(24_000),
        (_, Dialect::Duplex) => None,
    }
}

impl Nested for InputFormat {
    fn read(parent: &Fields, keys: &[&str]) -> Result<Option<Self>, Error> {
        let (codec, rate) = format(parent, keys, Direction::In)?;
        Ok(codec.map(|codec| Self { codec, rate: rate.or(implied_rate(codec, parent.dialect)).unwrap_or(16_000) }))
    }
}

impl Nested for OutputFormat {
    fn read(parent: &Fields, keys: &[&str]) -> Result<Option<Self>, Error> {
        let (codec, rate) = format(parent, keys, Direction::Out)?;
        Ok(codec.map(|codec| Self { codec, rate: rate.or(implied_rate(codec, parent.dialect)) }))
    }
}

/// The codec if one is named, and the rate if that or a rate is.
pub fn output(fields: &Fields) -> Result<(Option<OutputFormat>, Option<u32>), Error> {
    let (codec, rate) = format(fields, &OUTPUT_KEYS, Direction::Out)?;
    // vLLM-Omni's client sends its PCM rate whatever the codec, and G.711 is wanted at the telephone's.
    let is_g711 = matches!(codec, Some(Codec::Ulaw | Codec::Alaw));
    let rate = rate.or(fields.small_count(&["audio.output.sample_rate_hz"])?.filter(|_| !is_g711));
    Ok((codec.map(|codec| OutputFormat { codec, rate: rate.or(implied_rate(codec, fields.dialect)) }), rate))
}
