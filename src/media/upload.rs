//! A client's recording, decoded as it is needed, and no further than a limit.

use std::io::{BufRead, BufReader, Read};

use super::decoder::Decoder;
use super::ffmpeg::{FfmpegError, Pipe};
use super::{Encoding, MediaError, Spool};

/// What browsers and phones record, and nothing that could name another file.
const FOR_INPUT: [&str; 2] = ["-format_whitelist", "ogg,matroska,amr"];
const PIPE_BYTES: u64 = 64 << 10;

pub struct Upload {
    /// `None` once it has ended.
    source: Option<Source>,
    /// Decoded, and not yet taken.
    samples: Vec<f32>,
    /// How many more may be taken.
    allowed: usize,
    max_seconds: u32,
}

enum Source {
    BuiltIn(Decoder),
    /// With the reason why it was needed.
    Ffmpeg(Pipe, String),
}

impl Upload {
    /// For mono samples at `rate`. A file that is much too long is refused here, before any of it is decoded.
    pub fn open(file: &Spool, rate: u32, max_seconds: u32) -> Result<Self, MediaError> {
        // A codec pads the sound, so the samples themselves decide near the limit.
        let enough = f64::from(max_seconds) + 1.0;
        let decoder = || Decoder::open(file.clone(), rate, false);
        let source = match decoder().and_then(|decoder| decoder.exceeds(enough)) {
            Ok(true) => None,
            Ok(false) => Some(Source::BuiltIn(decoder()?)),
            Err(why) => through_ffmpeg(file, rate, enough, why.to_string())?,
        };
        let source = Some(source.ok_or(MediaError::TooLong(max_seconds))?);
        Ok(Self { source, samples: Vec::new(), allowed: max_seconds as usize * rate as usize, max_seconds })
    }

    /// The samples that come next: more than `count`, unless they are the last.
    pub fn peek(&mut self, count: usize) -> Result<&[f32], MediaError> {
        while self.samples.len() <= count
            && let Some(source) = &mut self.source
        {
            if !source.read(&mut self.samples)? {
                self.source = None;
            }
            if self.samples.len() > self.allowed {
                return Err(MediaError::TooLong(self.max_seconds));
            }
        }
        Ok(&self.samples)
    }

    /// So many of the samples that [`Self::peek`] has shown, clipped to full scale.
    pub fn take(&mut self, count: usize) -> impl Iterator<Item = f32> {
        self.allowed -= count;
        self.samples.drain(..count).map(|sample| sample.clamp(-1.0, 1.0))
    }
}

impl Source {
    /// Gives whether more may follow.
    fn read(&mut self, out: &mut Vec<f32>) -> Result<bool, MediaError> {
        let (pipe, why) = match self {
            Self::BuiltIn(decoder) => return decoder.read(out),
            Self::Ffmpeg(pipe, why) => (pipe, why),
        };
        let mut bytes = Vec::new();
        let read = pipe.take(PIPE_BYTES).read_to_end(&mut bytes);
        let goes_on = read.is_ok_and(|count| count as u64 == PIPE_BYTES);
        if !goes_on {
            pipe.finish().map_err(|cause| explain(cause, why))?;
        }
        out.extend(Encoding::F32.decode(&bytes)?);
        Ok(goes_on)
    }
}

/// `None` if the file lasts more than `seconds`.
fn through_ffmpeg(file: &Spool, rate: u32, seconds: f64, why: String) -> Result<Option<Source>, MediaError> {
    let start = |seconds: f64, options: &[&str]| {
        let seconds = seconds.to_string();
        let options = [&["-vn", "-t", &seconds], options].concat();
        Pipe::start(file.clone(), &FOR_INPUT, &options).map_err(|cause| explain(cause, &why))
    };
    // It copies packets to nowhere, and says how far it has come. Any failure shows again when they are decoded.
    let progress = BufReader::new(start(seconds + 1.0, &["-c:a", "copy", "-f", "null", "-progress", "pipe:1"])?);
    let time = |line: String| line.strip_prefix("out_time_us=")?.parse::<f64>().ok();
    if progress.lines().map_while(Result::ok).filter_map(time).any(|micros| micros > seconds * 1e6) {
        return Ok(None);
    }
    let pipe = start(seconds, &["-ac", "1", "-rematrix_maxval", "1", "-ar", &rate.to_string(), "-f", "f32le"])?;
    Ok(Some(Source::Ffmpeg(pipe, why)))
}

fn explain(error: FfmpegError, why: &str) -> MediaError {
    MediaError::Decode(match error {
        FfmpegError::Failed(_) => why.into(),
        FfmpegError::Missing => format!("{why}; Ogg and WebM need ffmpeg on the server"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::media::{compress, wav_bytes};

    fn spool(file: &[u8]) -> Spool {
        file.chunks(5000).try_fold(Spool::new(8000), Spool::append).unwrap()
    }

    fn in_pieces(file: &[u8], max_seconds: u32, piece: usize) -> Result<Vec<f32>, MediaError> {
        let (mut upload, mut all) = (Upload::open(&spool(file), 16_000, max_seconds)?, Vec::new());
        while let count @ 1.. = upload.peek(piece)?.len().min(piece) {
            all.extend(upload.take(count));
        }
        Ok(all)
    }

    #[test]
    fn a_file_is_the_same_in_pieces_and_is_measured_before_it_is_decoded() {
        let tone: Vec<f32> = (0..5 * 24_000).map(|n| 0.5 * (n as f32 / 9.0).sin()).collect();
        let pcm = Encoding::Pcm16.encode(&tone);
        let formats =
            [("pcm_s16le", "wav"), ("flac", "flac"), ("libmp3lame", "mp3"), ("libvorbis", "ogg"), ("libopus", "webm")];
        for (codec, container) in formats {
            let file = compress(&pcm, 24_000, codec, container).unwrap();
            let whole = in_pieces(&file, 6, usize::MAX).unwrap();
            assert!((80_000..82_000).contains(&whole.len()), "{codec}: {} samples", whole.len());
            assert!(in_pieces(&file, 6, 7001).unwrap() == whole, "{codec}");
            assert!(matches!(Upload::open(&spool(&file), 16_000, 3), Err(MediaError::TooLong(3))), "{codec}");
        }
    }

    #[test]
    fn the_limit_holds_to_the_sample() {
        let file = |samples: usize| wav_bytes(&vec![0.1; samples], 16_000);
        assert_eq!(in_pieces(&file(32_000), 2, 999).unwrap().len(), 32_000);
        assert!(matches!(in_pieces(&file(32_001), 2, 999), Err(MediaError::TooLong(2))));
    }
}
