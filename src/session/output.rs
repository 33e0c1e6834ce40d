//! What a dialogue emits, and the step from its PCM to a socket's audio format.

use super::audio::encoding;
use crate::media::{Resampler, wav_bytes};
use crate::protocol::{AudioDelta, Codec, Error, Event, Latency, OutputFormat, Playback, ResponseIds, TextMark};

pub enum Emitted {
    /// Never [`Event::Audio`].
    Event(Event),
    Pcm(Pcm),
}

/// More of a reply's sound, at its voice's own rate. One reply's sound is complete or cut before the next begins.
pub struct Pcm {
    pub response: ResponseIds,
    /// `None` ends the sound of a reply that is complete.
    pub samples: Option<Vec<f32>>,
    pub rate: u32,
    /// What the client has asked for.
    pub format: OutputFormat,
    pub playback: Playback,
    /// The words that end within these samples.
    pub marks: Vec<TextMark>,
    pub latency: Latency,
}

impl From<Event> for Emitted {
    fn from(event: Event) -> Self {
        Self::Event(event)
    }
}

impl From<Error> for Emitted {
    fn from(error: Error) -> Self {
        Self::Event(Event::Error(error))
    }
}

impl From<Pcm> for Emitted {
    fn from(pcm: Pcm) -> Self {
        Self::Pcm(pcm)
    }
}

/// Resamples and encodes replies, chunk by chunk.
#[derive(Default)]
pub struct Encoder {
    /// A call's transport has a format of its own, whatever the client has asked for.
    format: Option<OutputFormat>,
    stream: Option<Stream>,
}

struct Stream {
    response_id: String,
    resampler: Resampler,
    has_begun: bool,
}

impl Encoder {
    pub fn new(format: Option<OutputFormat>) -> Self {
        Self { format, stream: None }
    }

    /// Gives nothing for sound that the resampler holds back.
    pub fn encode(&mut self, emitted: Emitted) -> Option<Event> {
        let Pcm { response, samples, rate: voice_rate, format, playback, marks, latency } = match emitted {
            Emitted::Event(event) => return Some(event),
            Emitted::Pcm(pcm) => pcm,
        };
        let format = self.format.unwrap_or(format);
        let (codec, rate) = (format.codec, format.rate.unwrap_or(voice_rate));
        let mut stream = match self.stream.take().filter(|stream| stream.response_id == response.response_id) {
            Some(stream) => stream,
            None => {
                // Both rates were checked when the response opened.
                let resampler = Resampler::new(voice_rate, rate).ok()?;
                Stream { response_id: response.response_id.clone(), resampler, has_begun: false }
            }
        };
        let mut converted = Vec::new();
        match &samples {
            Some(samples) => stream.resampler.push(samples, &mut converted),
            None => stream.resampler.flush(&mut converted),
        }
        let first = !stream.has_begun;
        stream.has_begun |= !converted.is_empty();
        self.stream = samples.map(|_| stream);
        (!converted.is_empty()).then(|| {
            let audio =
                if codec == Codec::Wav { wav_bytes(&converted, rate) } else { encoding(codec).encode(&converted) };
            Event::Audio(AudioDelta { response, audio, codec, rate, first, playback, marks, latency })
        })
    }
}
