//! A client's recording, decoded as it is needed, and no further than a limit.

use super::decoder::{Decoder, exceeds};
use super::{MediaError, Spool};

pub struct Upload {
    /// `None` once it has ended.
    source: Option<Decoder>,
    /// Decoded, and not yet taken.
    samples: Vec<f32>,
    /// How many more may be taken.
    allowed: usize,
    max_seconds: u32,
}

impl Upload {
    /// For mono samples at `rate`. A file that is much too long is refused here, before any of it is decoded.
    pub fn open(file: &Spool, rate: u32, max_seconds: u32) -> Result<Self, MediaError> {
        // A codec pads the sound, so the samples themselves decide near the limit.
        if exceeds(file, f64::from(max_seconds) + 1.0)? {
            return Err(MediaError::TooLong(max_seconds));
        }
        let source = Some(Decoder::open(file, rate)?);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::media::{Encoding, compress, wav_bytes};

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
            let file = compress(pcm.clone(), 24_000, codec, container).unwrap();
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
