//! Chooses who reads an audio file, from its container and its codec. A file's name is never used.

use std::io::Read;

use file_format::FileFormat;
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::{Hint, Probe, ProbeOptions};
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use symphonia::default::formats::WavReader;

use super::id3::{self, Untagged};
use super::{RATES, Spool, joins, wav};

/// A signature is this near to a file's start.
const SIGNATURE_BYTES: u32 = 16;
/// MP3 and AAC streams have no signature, and a capture of one may begin in the middle of a frame.
const FIRST_FRAME_BYTES: u32 = 16 << 10;

const MAX_PARTS: usize = 10_000;
/// Each of these costs a process.
const MAX_FOREIGN_PARTS: usize = 16;

/// The files that were joined to make one. There is usually just one.
pub struct Parts {
    rest: Option<Spool>,
    count: usize,
    foreign: usize,
}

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
    pub file: Spool,
    /// Whether its index may come after its sound.
    pub needs_seeking: bool,
    /// For messages.
    pub description: String,
}

impl Parts {
    pub fn new(file: &Spool) -> Self {
        Self { rest: Some(file.clone()), count: 0, foreign: 0 }
    }

    pub fn next_reader(&mut self) -> Result<Option<Reader>, Error> {
        let Some(rest) = self.rest.take() else { return Ok(None) };
        let rest = id3::after_tags(&rest)?;
        let kind = FileFormat::from_reader(rest.clone())?;
        let join = joins::find(&rest, kind)?;
        self.rest = join.map(|join| rest.slice(join..u64::MAX));
        let reader = choose(rest.slice(0..join.unwrap_or(u64::MAX)), kind)?;
        self.count += 1;
        self.foreign += usize::from(matches!(reader, Reader::Ffmpeg(_)));
        if self.count > MAX_PARTS || self.foreign > MAX_FOREIGN_PARTS {
            return Err(Error::LimitError("it is joined from too many files"));
        }
        Ok(Some(reader))
    }
}

fn choose(file: Spool, kind: FileFormat) -> Result<Reader, Error> {
    let track = match (wav::plain_wav(&file)?, kind) {
        (Some(wav), _) => Track::of_wav(wav),
        (None, FileFormat::ArbitraryBinaryData | FileFormat::Mpeg12AudioLayer3 | FileFormat::AdvancedAudioCoding) => {
            Track::probe(ReadOnlySource::new(Untagged::new(file.clone())), FIRST_FRAME_BYTES)
        }
        (None, _) => Track::probe(file.clone(), SIGNATURE_BYTES),
    };
    match track {
        // Only the header has been read. Some layouts, such as WAV's 20-bit samples, are called errors and not unsupported.
        Err(Error::Unsupported(_) | Error::DecodeError(_)) => Ok(Reader::Ffmpeg(Foreign::new(file, kind))),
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
        if params.sample_rate.is_some_and(|rate| !RATES.contains(&rate)) {
            return Err(Error::Unsupported("the sample rate"));
        }
        let codec = symphonia::default::get_codecs().make_audio_decoder(params, &Default::default())?;
        let tick_seconds = time_base.map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get()));
        Ok(Self { format, codec, id, tick_seconds })
    }
}

impl Foreign {
    fn new(file: Spool, kind: FileFormat) -> Self {
        let description = match kind {
            FileFormat::ArbitraryBinaryData | FileFormat::Empty => {
                "it is not a WAV, AIFF, FLAC, MP3 or AAC file".into()
            }
            _ => format!("it is a file of the type \"{}\" with no sound in a built-in codec", kind.name()),
        };
        let needs_seeking = !joins::is_ogg(kind) && kind != FileFormat::ExtensibleBinaryMetaLanguage;
        Self { file, needs_seeking, description }
    }
}

fn stream(file: impl MediaSource + 'static) -> MediaSourceStream<'static> {
    MediaSourceStream::new(Box::new(file), Default::default())
}
