//! Whole audio files, read and written.

use std::io::{Cursor, Read};
use std::path::Path;

use super::MediaError;
use super::decoder::Decoder;
use super::ffmpeg::{FfmpegError, Pipe};

/// Reads a recording as mono samples at `rate`.
pub fn read_audio(path: &Path, rate: u32) -> Result<Vec<f32>, MediaError> {
    let failed = |cause: String| MediaError::File { path: path.to_owned(), cause };
    let bytes = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
    if bytes.is_empty() {
        return Err(failed("the file is empty".into()));
    }
    decode_audio(bytes, rate).map_err(|error| failed(error.to_string()))
}

/// Mono 16-bit PCM as a file with this ffmpeg codec and container.
pub fn compress(pcm: Vec<u8>, rate: u32, codec: &str, container: &str) -> Result<Vec<u8>, FfmpegError> {
    let mut file = Vec::new();
    Pipe::compress(Cursor::new(pcm), rate, &["-c:a", codec, "-f", container])?.read_to_end(&mut file)?;
    Ok(file)
}

pub(super) fn decode_audio(file: Vec<u8>, rate: u32) -> Result<Vec<f32>, MediaError> {
    let (mut decoder, mut samples) = (Decoder::open(&file.into(), rate)?, Vec::new());
    while decoder.read(&mut samples)? {}
    Ok(samples)
}

/// A 16-bit mono WAV file.
pub fn wav_bytes(samples: &[f32], rate: u32) -> Vec<u8> {
    let spec =
        hound::WavSpec { channels: 1, sample_rate: rate, bits_per_sample: 16, sample_format: hound::SampleFormat::Int };
    let mut file = Cursor::new(Vec::new());
    let written = hound::WavWriter::new(&mut file, spec).and_then(|mut writer| {
        samples.iter().try_for_each(|&sample| writer.write_sample(super::encoding::to_pcm(sample)))?;
        writer.finalize()
    });
    written.expect("writing to memory cannot fail");
    file.into_inner()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn tone(rate: u32) -> Vec<f32> {
        (0..rate / 2).map(|n| 0.5 * (std::f32::consts::TAU * 440.0 * n as f32 / rate as f32).sin()).collect()
    }

    #[test]
    fn common_formats_are_read_by_content() {
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("tone.wav");
        std::fs::write(&source, wav_bytes(&tone(24_000), 24_000)).unwrap();
        let formats = [
            ("wav", "pcm_s24le", "96000"),
            ("wav", "pcm_f32le", "11025"),
            ("wav", "pcm_mulaw", "8000"),
            ("flac", "flac", "44100"),
            ("mp3", "libmp3lame", "44100"),
            ("ogg", "libvorbis", "32000"),
            ("ipod", "aac", "44100"),
            ("ogg", "libopus", "48000"),
            ("webm", "libopus", "48000"),
        ];
        for (container, codec, rate) in formats {
            let file = folder.path().join(format!("{container}: {codec}.txt"));
            let mut ffmpeg = Command::new("ffmpeg");
            ffmpeg.args(["-v", "error", "-i"]).arg(&source).args(["-af", "pan=stereo|c0=c0|c1=c0"]);
            let status = ffmpeg.args(["-ar", rate, "-c:a", codec, "-f", container]).arg(&file).status();
            assert!(status.expect("this test needs ffmpeg").success());

            let samples = read_audio(&file, 16_000).unwrap();
            assert!((7_900..8_800).contains(&samples.len()), "{codec}: {} samples", samples.len());
            let middle = &samples[2_000..6_000];
            let cycles = middle.windows(2).filter(|pair| pair[0] < 0.0 && pair[1] >= 0.0).count();
            let peak = middle.iter().copied().fold(0.0, f32::max);
            assert!((109..=111).contains(&cycles) && (0.45..0.55).contains(&peak), "{codec}: {cycles}, {peak}");
        }
    }

    #[test]
    fn a_recording_that_was_cut_short_is_kept() {
        let mut file = wav_bytes(&tone(16_000), 16_000);
        file.truncate(file.len() - 4_001);
        assert!((5_000..6_000).contains(&decode_audio(file, 16_000).unwrap().len()));
    }

    #[test]
    fn errors_name_the_file_and_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("notes.wav");
        let message = || read_audio(&path, 16_000).unwrap_err().to_string();
        assert!(message().contains("notes.wav: No such file"), "{}", message());
        for (content, cause) in
            [(vec![], "is empty"), (b"hello".into(), "not a WAV"), (wav_bytes(&[], 8_000), "no samples")]
        {
            std::fs::write(&path, content).unwrap();
            assert!(message().contains(cause), "{}", message());
        }
    }
}
