//! Between the wire's audio formats and samples.

use crate::config;
use crate::media::{Encoding, MediaError, RATES};
use crate::protocol::{Code, Codec, Error, InputFormat};

pub fn encoding(codec: Codec) -> Encoding {
    match codec {
        Codec::Pcm16 | Codec::Wav => Encoding::Pcm16,
        Codec::F32 => Encoding::F32,
        Codec::Ulaw => Encoding::Ulaw,
        Codec::Alaw => Encoding::Alaw,
    }
}

/// The format of a packet that may name its own. G.711 is telephone audio unless it says otherwise.
pub fn input_format(session: InputFormat, codec: Option<Codec>, rate: Option<u32>) -> InputFormat {
    let is_g711 = |codec| matches!(codec, Codec::Ulaw | Codec::Alaw);
    let codec = codec.unwrap_or(session.codec);
    InputFormat {
        codec,
        rate: rate.unwrap_or(if is_g711(codec) && !is_g711(session.codec) { 8000 } else { session.rate }),
    }
}

pub fn check_rate(rate: u32) -> Result<(), Error> {
    if RATES.contains(&rate) { Ok(()) } else { Err(unsupported(MediaError::Rate(rate))) }
}

pub fn unsupported(cause: MediaError) -> Error {
    Error::new(Code::UnsupportedAudioFormat, cause.to_string())
}

/// Gives the encoding, if these bytes are audio that a session may take.
pub fn check(bytes: &[u8], format: InputFormat, config: &config::Session) -> Result<Encoding, Error> {
    check_rate(format.rate)?;
    let (encoding, limit) = (encoding(format.codec), config.max_turn_s.get());
    if (bytes.len() / encoding.sample_bytes()) as u64 > u64::from(limit) * u64::from(format.rate) {
        return Err(Error::new(Code::InputBackpressure, MediaError::TooLong(limit).to_string()));
    }
    encoding.check(bytes).map_err(|cause| Error::new(Code::BadAudio, cause.to_string()).at("audio"))?;
    Ok(encoding)
}
