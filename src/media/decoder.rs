//! Decodes an audio file to mono samples, a packet at a time.

use std::io::{BufRead, BufReader, ErrorKind};

use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::errors::Error;
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use super::container::{self, Foreign, Reader, Track};
use super::downmix::Downmix;
use super::ffmpeg::{self, FfmpegError, Pipe};
use super::{MediaError, Resampler, Spool};

/// Bytes between joined files, or a glitch in a capture, cost a packet or two. A file with more damage than this many
/// packets, and one in a hundred besides, is refused.
const DAMAGED_PACKETS: usize = 8;

pub struct Decoder {
    track: Track,
    /// With the parts that have not been begun.
    foreign: Option<Foreign>,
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
        let (track, foreign) = match container::choose(file).map_err(unreadable)? {
            Reader::BuiltIn(track) => (track, None),
            Reader::Ffmpeg(mut foreign) => (convert_next_part(&mut foreign, rate)?, Some(foreign)),
        };
        let (downmix, interleaved) = Default::default();
        Ok(Self { track, foreign, downmix, rate, resampler: None, interleaved, given: 0, packets: 0, damaged: 0 })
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
            let packet = next_packet(&mut self.track);
            match (packet, &mut self.foreign) {
                (Ok(None), Some(foreign)) if !foreign.parts.is_empty() => {
                    self.track = convert_next_part(foreign, self.rate)?;
                }
                (Err(cause), Some(foreign)) => return Err(not_converted(cause, foreign)),
                (packet, _) => return packet.map_err(unreadable),
            }
        }
    }

    fn decode(&mut self, packet: &Packet, out: &mut Vec<f32>) -> Result<(), MediaError> {
        let codec = &mut self.track.codec;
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
    let mut length = 0.0;
    match container::choose(file).map_err(unreadable)? {
        Reader::BuiltIn(mut track) => {
            while length <= seconds
                && let Some(packet) = next_packet(&mut track).map_err(unreadable)?
            {
                length += packet.dur.get() as f64 * track.tick_seconds;
            }
        }
        Reader::Ffmpeg(Foreign { parts, needs_seeking, .. }) => {
            // It copies packets to nowhere, and says how far it has come. Any failure shows again when they are decoded.
            let most = (seconds + 1.0).to_string();
            let options = ["-vn", "-t", &most, "-c:a", "copy", "-f", "null", "-progress", "pipe:1"];
            let time = |line: String| line.strip_prefix("out_time_us=")?.parse::<f64>().ok();
            for progress in parts.into_iter().flat_map(|part| Pipe::of_file(part, needs_seeking, &options)) {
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

fn convert_next_part(foreign: &mut Foreign, rate: u32) -> Result<Track, MediaError> {
    let rate = rate.to_string();
    let options = [&["-vn", "-ar", &rate], &ffmpeg::AS_WAV[..]].concat();
    let wav = Pipe::of_file(foreign.parts.remove(0), foreign.needs_seeking, &options);
    wav.map_err(Error::IoError).and_then(Track::of_wav).map_err(|cause| not_converted(cause, foreign))
}

fn not_converted(cause: Error, Foreign { description, .. }: &Foreign) -> MediaError {
    let Error::IoError(cause) = cause else { return unreadable(cause) };
    refuse(match FfmpegError::from(cause) {
        FfmpegError::Missing => format!("{description}; other formats need ffmpeg, which is not installed"),
        FfmpegError::Failed(_) => format!("{description}, and ffmpeg could not read any sound from it"),
    })
}

fn unreadable(cause: Error) -> MediaError {
    refuse(format!("the audio is damaged ({cause})"))
}

fn refuse(cause: impl Into<String>) -> MediaError {
    MediaError::Decode(cause.into())
}

#[cfg(test)]
mod tests;
