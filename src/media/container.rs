//! Chooses who reads an audio file, from its container and its codec. A file's name is never used.

use std::io::Read;

use file_format::FileFormat;
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::{Hint, Probe, ProbeOptions};
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use symphonia::default::formats::WavReader;

use super::Spool;
use super::headers::{self, Untagged};

/// A signature is this near to a file's start.
const SIGNATURE_BYTES: u32 = 16;
/// MP3 and AAC streams have no signature, and a capture of one may begin in the middle of a frame.
const FIRST_FRAME_BYTES: u32 = 16 << 10;

pub enum Reader {
    BuiltIn(Track),
    Ffmpeg(Foreign),
}

pub struct Track {
    pub format: Box<dyn FormatReader>,
    pub codec: Box<dyn AudioDecoder>,
    pub id: u32,
    /// Of the unit that packets' durations are in. Zero if the file does not say.
    pub tick_seconds: f64,
}

/// A file in a format that is not built in.
pub struct Foreign {
    /// To be read one after another.
    pub parts: Vec<Spool>,
    /// Whether its index may come after its sound.
    pub needs_seeking: bool,
    /// For messages.
    pub description: String,
}

pub fn choose(file: &Spool) -> Result<Reader, Error> {
    let file = headers::after_tags(file)?;
    let kind = FileFormat::from_reader(file.clone())?;
    let track = match (headers::plain_wav(&file)?, kind) {
        (Some(wav), _) => Track::of_wav(wav),
        (None, FileFormat::ArbitraryBinaryData | FileFormat::Mpeg12AudioLayer3 | FileFormat::AdvancedAudioCoding) => {
            Track::probe(ReadOnlySource::new(Untagged::new(file.clone())), FIRST_FRAME_BYTES)
        }
        (None, _) => Track::probe(file.clone(), SIGNATURE_BYTES),
    };
    match track {
        Err(Error::Unsupported(_)) => Foreign::new(file, kind).map(Reader::Ffmpeg),
        track => track.map(Reader::BuiltIn),
    }
}

impl Track {
    pub fn of_wav(wav: impl Read + Send + Sync + 'static) -> Result<Self, Error> {
        Self::new(Box::new(WavReader::try_new(stream(ReadOnlySource::new(wav)), Default::default())?))
    }

    fn probe(file: impl MediaSource + 'static, max_probe_depth: u32) -> Result<Self, Error> {
        let mut probe = Probe::new_with_options(&ProbeOptions { max_probe_depth, ..Default::default() });
        symphonia::default::register_enabled_formats(&mut probe);
        Self::new(probe.probe(&Hint::new(), stream(file), Default::default(), Default::default())?)
    }

    fn new(format: Box<dyn FormatReader>) -> Result<Self, Error> {
        let (id, time_base, params) = format
            .default_track(TrackType::Audio)
            .and_then(|track| Some((track.id, track.time_base, track.codec_params.as_ref()?.audio()?)))
            .ok_or(Error::Unsupported("no known audio track"))?;
        let codec = symphonia::default::get_codecs().make_audio_decoder(params, &Default::default())?;
        let tick_seconds = time_base.map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get()));
        Ok(Self { format, codec, id, tick_seconds })
    }
}

impl Foreign {
    fn new(file: Spool, kind: FileFormat) -> Result<Self, Error> {
        let description = match kind {
            FileFormat::ArbitraryBinaryData | FileFormat::Empty => {
                "it is not a WAV, AIFF, FLAC, MP3 or AAC file".into()
            }
            _ => format!("it is a file of the type \"{}\" with no sound in a built-in codec", kind.name()),
        };
        let is_ogg = kind.media_type().ends_with("/ogg");
        let needs_seeking = !is_ogg && kind != FileFormat::ExtensibleBinaryMetaLanguage;
        let parts = if is_ogg { headers::split_ogg_by_codec(&file)? } else { vec![file] };
        Ok(Self { parts, needs_seeking, description })
    }
}

fn stream(file: impl MediaSource + 'static) -> MediaSourceStream<'static> {
    MediaSourceStream::new(Box::new(file), Default::default())
}
