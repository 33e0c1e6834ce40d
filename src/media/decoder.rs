//! Decodes an audio file to mono samples, a packet at a time.

use std::io::{BufRead, BufReader, ErrorKind};

use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::errors::Error;
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use super::container::{Foreign, Parts, Reader, Track};
use super::downmix::Downmix;
use super::ffmpeg::{self, FfmpegError, Pipe};
use super::{MediaError, Resampler, Spool};

/// Bytes between joined files, or a glitch in a capture, cost a packet or two. A file with more damage than this many
/// packets, and one in a hundred besides, is refused.
const DAMAGED_PACKETS: usize = 8;

pub struct Decoder {
    parts: Parts,
    /// The part that is being read, with its description if that is through ffmpeg.
    part: (Track, Option<String>),
    downmix: Downmix,
    rate: u32,
    /// With the rate that it takes, which may change where files were joined.
    resampler: Option<(u32, Resampler)>,
    interleaved: Vec<f32>,
    given: usize,
    packets: usize,
    damaged: usize,
}

impl Decoder {
    /// For samples at `rate`.
    pub fn open(file: &Spool, rate: u32) -> Result<Self, MediaError> {
        let (mut parts, downmix, interleaved) = (Parts::new(file), Downmix::default(), Vec::new());
        let part = next_part(&mut parts, rate)?.ok_or_else(|| refuse("the file holds no samples"))?;
        Ok(Self { parts, part, downmix, rate, resampler: None, interleaved, given: 0, packets: 0, damaged: 0 })
    }

    /// Appends more samples to `out`. Gives whether any may follow.
    pub fn read(&mut self, out: &mut Vec<f32>) -> Result<bool, MediaError> {
        let (packet, before) = (self.next_packet()?, out.len());
        match &packet {
            Some(packet) => self.decode(packet, out)?,
            None => self.resampler.as_mut().ok_or_else(|| refuse("the file holds no samples"))?.1.flush(out),
        }
        if let Some(index) = out[before..].iter().position(|sample| !sample.is_finite()) {
            return Err(MediaError::NonFinite { index: self.given + index });
        }
        self.given += out.len() - before;
        Ok(packet.is_some())
    }

    fn next_packet(&mut self) -> Result<Option<Packet>, MediaError> {
        loop {
            match (next_packet(&mut self.part.0), &self.part.1) {
                (Ok(None), _) => match next_part(&mut self.parts, self.rate)? {
                    Some(part) => self.part = part,
                    None => return Ok(None),
                },
                (Err(cause), Some(description)) => return Err(not_converted(cause, description)),
                (packet, _) => return packet.map_err(unreadable),
            }
        }
    }

    fn decode(&mut self, packet: &Packet, out: &mut Vec<f32>) -> Result<(), MediaError> {
        let codec = &mut self.part.0.codec;
        let mut outcome = codec.decode(packet).map(drop);
        // An MP3 decoder keeps to its first frame's rate and channels, and joined files may differ in those.
        if outcome.is_err() && codec.codec_params().codec == CODEC_ID_MP3 {
            let codecs = symphonia::default::get_codecs();
            *codec = codecs.make_audio_decoder(codec.codec_params(), &Default::default()).map_err(unreadable)?;
            outcome = codec.decode(packet).map(drop);
        }
        self.packets += 1;
        if let Err(cause) = outcome {
            self.damaged += 1;
            return if self.damaged > DAMAGED_PACKETS + self.packets / 100 { Err(unreadable(cause)) } else { Ok(()) };
        }
        let audio = codec.last_decoded();
        let own_rate = audio.spec().rate();
        if let Some((_, mut resampler)) = self.resampler.take_if(|(rate, _)| *rate != own_rate) {
            resampler.flush(out);
        }
        let (_, resampler) = match &mut self.resampler {
            Some(resampler) => resampler,
            none => none.insert((own_rate, Resampler::new(own_rate, self.rate)?)),
        };
        audio.copy_to_vec_interleaved(&mut self.interleaved);
        resampler.push(&self.downmix.mix(&self.interleaved, audio.num_planes()), out);
        Ok(())
    }
}

/// Whether a file's packets say that it lasts longer. None is decoded. A header may promise more than there is.
pub fn exceeds(file: &Spool, seconds: f64) -> Result<bool, MediaError> {
    let (mut parts, mut length) = (Parts::new(file), 0.0);
    while length <= seconds
        && let Some(reader) = parts.next_reader().map_err(unreadable)?
    {
        match reader {
            Reader::BuiltIn(mut track) => {
                while length <= seconds
                    && let Some(packet) = next_packet(&mut track).map_err(unreadable)?
                {
                    length += packet.dur.get() as f64 * track.tick_seconds;
                }
            }
            Reader::Ffmpeg(Foreign { file, needs_seeking, .. }) => {
                // It copies packets to nowhere, and says how far it has come. Any failure shows again in decoding.
                let most = (seconds + 1.0).to_string();
                let options = ["-vn", "-t", &most, "-c:a", "copy", "-f", "null", "-progress", "pipe:1"];
                let Ok(progress) = Pipe::of_file(file, needs_seeking, &options) else { break };
                let time = |line: String| line.strip_prefix("out_time_us=")?.parse::<f64>().ok();
                let lines = BufReader::new(progress).lines().map_while(Result::ok);
                length += lines.filter_map(time).fold(0.0, f64::max) / 1e6;
            }
        }
    }
    Ok(length > seconds)
}

fn next_packet(track: &mut Track) -> Result<Option<Packet>, Error> {
    loop {
        match track.format.next_packet() {
            Ok(Some(packet)) if packet.track_id != track.id => {}
            // All after the length in an MP3's header would be trimmed away, and that is only the first of joined files.
            Ok(Some(mut packet)) if track.codec.codec_params().codec == CODEC_ID_MP3 => {
                packet.trim_end = Duration::ZERO;
                return Ok(Some(packet));
            }
            // A recorder that wrote to a pipe, or was stopped, leaves a header that promises more.
            Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            packet => return packet,
        }
    }
}

fn next_part(parts: &mut Parts, rate: u32) -> Result<Option<(Track, Option<String>)>, MediaError> {
    match parts.next_reader().map_err(unreadable)? {
        None => Ok(None),
        Some(Reader::BuiltIn(track)) => Ok(Some((track, None))),
        Some(Reader::Ffmpeg(Foreign { file, needs_seeking, description })) => {
            let rate = rate.to_string();
            let wav = Pipe::of_file(file, needs_seeking, &[&["-vn", "-ar", &rate], &ffmpeg::AS_WAV[..]].concat());
            let track = wav.map_err(Error::IoError).and_then(Track::of_wav);
            Ok(Some((track.map_err(|cause| not_converted(cause, &description))?, Some(description))))
        }
    }
}

fn not_converted(cause: Error, description: &str) -> MediaError {
    let Error::IoError(cause) = cause else { return unreadable(cause) };
    refuse(match FfmpegError::from(cause) {
        FfmpegError::Missing => format!("{description}; other formats need ffmpeg, which is not installed"),
        FfmpegError::Failed(_) => format!("{description}, and ffmpeg could not read any sound from it"),
    })
}

fn unreadable(cause: Error) -> MediaError {
    match cause {
        Error::LimitError(limit) => refuse(limit),
        _ => refuse(format!("the audio is damaged ({cause})")),
    }
}

fn refuse(cause: impl Into<String>) -> MediaError {
    MediaError::Decode(cause.into())
}

#[cfg(test)]
mod tests;
