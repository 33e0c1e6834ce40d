//! Pictures, and audio as bytes, files and features. Samples are mono `f32`, with full scale at ±1.

mod clip;
mod container;
mod decoder;
mod downmix;
mod echo;
mod encoding;
mod ffmpeg;
mod file;
mod framing;
mod id3;
mod joins;
mod mel;
pub mod picture;
mod resample;
mod spectrum;
mod spool;
mod upload;
mod video;
mod wav;

use std::path::PathBuf;

pub use clip::Clip;
pub use echo::Echo;
pub use encoding::Encoding;
pub use ffmpeg::{FfmpegError, Pipe};
pub use file::{compress, read_audio, wav_bytes};
pub use framing::{Framing, Pixels};
pub use mel::Mel;
pub use picture::{Picture, PictureError, Thumbnail};
pub use resample::{RATES, Resampler, resample};
pub use spectrum::Spectrum;
pub use spool::Spool;
pub use upload::Upload;
pub use video::{read_frames, read_picture};

/// The sample rate that hearing and voice activity detection work at.
pub const MODEL_RATE: u32 = 16_000;
/// The samples that voice activity and echo are judged in, at that rate: 16 ms.
pub const FRAME: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum MediaError {
    #[error("{bytes} bytes of audio are not a whole number of {sample_bytes}-byte samples")]
    PartialSample { bytes: usize, sample_bytes: usize },
    #[error("audio sample {index} is not a finite number")]
    NonFinite { index: usize },
    #[error("the sample rate {0} Hz is not supported: use 8000 to 192000 Hz")]
    Rate(u32),
    #[error("the audio is longer than a turn's limit of {0} s")]
    TooLong(u32),
    #[error("{0}")]
    Decode(String),
    #[error("cannot read audio from {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot read the clip {}: {cause}", path.display())]
    Clip { path: PathBuf, cause: String },
    #[error("cannot read a picture from {}: {cause}", path.display())]
    Pictures { path: PathBuf, cause: String },
}
