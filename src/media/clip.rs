//! A video's frames and sound on one timeline, whose zero is the start of its picture.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::file::decode_audio;
use super::video::{AS_JPEG, split_jpegs};
use super::{MODEL_RATE, MediaError, Picture, ffmpeg, resample};

const ENTRIES: &str = "format=start_time,duration:stream=index,codec_type,start_time,duration,sample_rate\
    :stream_disposition=attached_pic:frame=stream_index,best_effort_timestamp_time,nb_samples";
/// Times are printed to the microsecond.
const PRINTED: f64 = 2e-6;
/// Some containers keep times in milliseconds. Audio this near to where it was expected has no gap before it.
const ROUNDED: f64 = 0.003;

pub struct Clip {
    path: PathBuf,
    /// In seconds, as are all times here.
    pub duration: f64,
    /// The stream's index, and the time of each of its frames.
    video: Option<(usize, Vec<f64>)>,
    audio: Option<Track>,
}

struct Track {
    index: usize,
    rate: u32,
    /// Each stretch with no gap in it: when it starts, and its length in samples.
    runs: Vec<(f64, usize)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Probe {
    format: Stream,
    streams: Vec<Stream>,
    frames: Vec<Frame>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stream {
    index: usize,
    codec_type: String,
    start_time: String,
    duration: String,
    sample_rate: String,
    disposition: serde_json::Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Frame {
    /// A subtitle has none.
    stream_index: Option<usize>,
    best_effort_timestamp_time: String,
    nb_samples: usize,
}

fn seconds(text: &str) -> Option<f64> {
    text.parse().ok().filter(|seconds: &f64| seconds.is_finite())
}

impl Clip {
    /// Whatever its times claim, nothing after this is read.
    pub const LONGEST: f64 = 3600.0;

    pub fn open(path: &Path) -> Result<Self, MediaError> {
        std::fs::metadata(path).map_err(|cause| failed(path, cause))?;
        let probe = ffmpeg::probe(path, ENTRIES, Self::LONGEST).map_err(|cause| failed(path, cause))?;
        let Probe { format, streams, frames } = serde_json::from_slice(&probe).map_err(|cause| failed(path, cause))?;
        let first = |kind| streams.iter().find(|own| own.codec_type == kind && own.disposition["attached_pic"] != 1);
        let (video, audio) = (first("video"), first("audio"));
        let origin = video.into_iter().chain([&format]).find_map(|own| seconds(&own.start_time)).unwrap_or(0.0);
        let timed = |index: usize| {
            let own = frames.iter().filter(move |frame| frame.stream_index == Some(index));
            own.map(move |frame| {
                (seconds(&frame.best_effort_timestamp_time).map(|time| time - origin), frame.nb_samples)
            })
        };
        let times = video.map(|stream| {
            let follow = |last: &mut f64, (time, _): (Option<f64>, _)| {
                *last = time.unwrap_or(*last);
                Some(*last)
            };
            (stream.index, timed(stream.index).scan(0.0, follow).collect::<Vec<_>>())
        });
        let track = audio.and_then(|stream| {
            let rate: u32 = stream.sample_rate.parse().ok().filter(|rate| *rate > 0)?;
            Some(Track { index: stream.index, rate, runs: runs(timed(stream.index), rate.into()) })
        });
        let stated = [&format].into_iter().chain(video).find_map(|own| seconds(&own.duration).filter(|own| *own > 0.0));
        // The last frame lasts as long as the others do.
        let counted = times
            .as_ref()
            .and_then(|(_, times)| Some(times.last()? * times.len() as f64 / (times.len() - 1).max(1) as f64));
        let duration = stated.or(counted).ok_or_else(|| failed(path, "it has no frames, and no duration"))?;
        Ok(Self { path: path.into(), duration, video: times, audio: track })
    }

    /// Mono at the models' rate, with silence wherever the track has nothing. Empty if there is no track.
    pub fn soundtrack(&self) -> Result<Vec<f32>, MediaError> {
        let Some(Track { index, rate, runs }) = self.audio.as_ref().filter(|track| !track.runs.is_empty()) else {
            return Ok(Vec::new());
        };
        let (stream, own_rate) = (format!("0:{index}"), rate.to_string());
        let longest = Self::LONGEST.to_string();
        let options = [&["-t", &longest, "-map", &stream, "-ar", &own_rate], &ffmpeg::AS_WAV[..]].concat();
        let wav = ffmpeg::convert(&self.path, &options).map_err(|cause| failed(&self.path, cause))?;
        let (decoded, mut placed) = (decode_audio(wav, *rate)?, Vec::new());
        let mut rest = &decoded[..];
        for &(start, length) in runs.iter().take_while(|(start, _)| *start < Self::LONGEST) {
            let run;
            (run, rest) = rest.split_at(length.min(rest.len()));
            let (run, at) = (resample(run, *rate, MODEL_RATE)?, (start * f64::from(MODEL_RATE)).round());
            let (run, at) = (run.get(-at as usize..).unwrap_or_default(), at as usize);
            placed.resize(placed.len().max(at + run.len()), 0.0);
            placed[at..][..run.len()].copy_from_slice(run);
        }
        Ok(placed)
    }

    /// For each time, the first frame at or after it, or else the last. With `side`, none is longer or wider than that.
    pub fn frames(&self, times: &[f64], side: Option<u32>) -> Result<Vec<Picture>, MediaError> {
        let (index, shown) = self
            .video
            .as_ref()
            .filter(|(_, shown)| !shown.is_empty())
            .ok_or_else(|| failed(&self.path, "it has no frames"))?;
        let number = |time: &f64| shown.iter().position(|own| *own >= time - PRINTED).unwrap_or(shown.len() - 1);
        let (wanted, mut pictures) = (Vec::from_iter(BTreeSet::from_iter(times.iter().map(number))), Vec::new());
        let scale =
            side.map(|side| format!(",scale='min({side},iw)':'min({side},ih)':force_original_aspect_ratio=decrease"));
        // A command line is only so long.
        for numbers in wanted.chunks(2000) {
            let filter = format!("select='{}',setpts=N/TB{}", any_of(numbers), scale.as_deref().unwrap_or_default());
            let (stream, count) = (format!("0:{index}"), numbers.len().to_string());
            let options = [&["-map", &stream, "-vf", &filter, "-r", "1", "-frames:v", &count], &AS_JPEG[..]].concat();
            let stream = ffmpeg::convert(&self.path, &options).map_err(|cause| failed(&self.path, cause))?;
            pictures.extend(split_jpegs(&stream).map_err(|cause| failed(&self.path, cause))?);
        }
        if pictures.len() != wanted.len() {
            return Err(failed(
                &self.path,
                format!("only {} of {} frames could be decoded", pictures.len(), wanted.len()),
            ));
        }
        Ok(times.iter().map(|time| pictures[wanted.partition_point(|own| *own < number(time))].clone()).collect())
    }
}

fn failed(path: &Path, cause: impl Display) -> MediaError {
    MediaError::Clip { path: path.into(), cause: cause.to_string() }
}

/// A frame with no time follows the one before it.
fn runs(frames: impl Iterator<Item = (Option<f64>, usize)>, rate: f64) -> Vec<(f64, usize)> {
    let mut runs: Vec<(f64, usize)> = Vec::new();
    for (time, samples) in frames {
        match runs.last_mut() {
            Some((start, length))
                if time.is_none_or(|time| (time - *start - *length as f64 / rate).abs() < ROUNDED) =>
            {
                *length += samples;
            }
            _ => runs.push((time.unwrap_or(0.0), samples)),
        }
    }
    runs
}

/// As a balanced tree, since ffmpeg limits an expression's depth.
fn any_of(numbers: &[usize]) -> String {
    match numbers.split_at(numbers.len() / 2) {
        ([], [number]) => format!("eq(n,{number})"),
        (low, high) => format!("({}+{})", any_of(low), any_of(high)),
    }
}

#[cfg(test)]
mod tests;
