//! Decodes a WAV, AIFF, FLAC, MP3, Ogg Vorbis or M4A file to mono samples, a packet at a time.

use std::io::ErrorKind;

use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_OPUS, CODEC_ID_VORBIS};
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::packet::Packet;

use super::{MediaError, Resampler};

pub struct Decoder {
    format: Box<dyn FormatReader>,
    codec: Box<dyn AudioDecoder>,
    track: u32,
    /// Of the unit that packets' durations are in. Zero if the file does not say.
    tick_seconds: f64,
    rate: u32,
    resampler: Option<Resampler>,
    interleaved: Vec<f32>,
    given: usize,
}

impl Decoder {
    /// For samples at `rate`.
    pub fn open(file: impl MediaSource + 'static, rate: u32, is_trusted: bool) -> Result<Self, MediaError> {
        let source = MediaSourceStream::new(Box::new(file), Default::default());
        let format = symphonia::default::get_probe()
            .probe(&Hint::new(), source, Default::default(), Default::default())
            .map_err(|error| MediaError::Decode(format!("not a WAV, FLAC, MP3, Ogg or M4A file ({error})")))?;
        let (track, time_base, params) = format
            .default_track(TrackType::Audio)
            .and_then(|track| Some((track.id, track.time_base, track.codec_params.as_ref()?.audio()?)))
            .ok_or_else(|| refuse("the file has no audio track"))?;
        // A kilobyte of its codebooks can stand for gigabytes, so it is left to a process that has limits.
        if !is_trusted && params.codec == CODEC_ID_VORBIS {
            return Err(refuse("the Vorbis stream cannot be read"));
        }
        let codec = symphonia::default::get_codecs().make_audio_decoder(params, &Default::default()).map_err(|_| {
            let opus = params.codec == CODEC_ID_OPUS;
            refuse(if opus { "the Opus codec is not built in" } else { "the file's audio codec is not built in" })
        })?;
        let tick_seconds = time_base.map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get()));
        Ok(Self { format, codec, track, tick_seconds, rate, resampler: None, interleaved: Vec::new(), given: 0 })
    }

    /// Whether its packets say that it lasts longer. None is decoded. A header may promise more than there is.
    pub fn exceeds(mut self, seconds: f64) -> Result<bool, MediaError> {
        let mut length = 0.0;
        while length <= seconds
            && let Some(packet) = self.next_packet()?
        {
            length += packet.dur.get() as f64 * self.tick_seconds;
        }
        Ok(length > seconds)
    }

    /// Appends more samples to `out`. Gives whether any may follow.
    pub fn read(&mut self, out: &mut Vec<f32>) -> Result<bool, MediaError> {
        let (packet, before) = (self.next_packet()?, out.len());
        if let Some(packet) = &packet {
            let audio = self.codec.decode(packet).map_err(damaged)?;
            let channels = audio.num_planes().max(1);
            audio.copy_to_vec_interleaved(&mut self.interleaved);
            let mono: Vec<f32> =
                self.interleaved.chunks(channels).map(|all| all.iter().sum::<f32>() / channels as f32).collect();
            let resampler = match &mut self.resampler {
                Some(resampler) => resampler,
                none => none.insert(Resampler::new(audio.spec().rate(), self.rate)?),
            };
            resampler.push(&mono, out);
        } else {
            self.resampler.as_mut().ok_or_else(|| refuse("the file holds no samples"))?.flush(out);
        }
        if let Some(index) = out[before..].iter().position(|sample| !sample.is_finite()) {
            return Err(MediaError::NonFinite { index: self.given + index });
        }
        self.given += out.len() - before;
        Ok(packet.is_some())
    }

    fn next_packet(&mut self) -> Result<Option<Packet>, MediaError> {
        loop {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => {}
                // A recorder that wrote to a pipe, or was stopped, leaves a header that promises more.
                Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
                packet => return packet.map_err(damaged),
            }
        }
    }
}

fn refuse(cause: &str) -> MediaError {
    MediaError::Decode(cause.into())
}

fn damaged(error: Error) -> MediaError {
    MediaError::Decode(format!("the audio is damaged ({error})"))
}
