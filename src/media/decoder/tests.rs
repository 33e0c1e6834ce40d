use std::process::Command;

use crate::media::container::{Parts, Reader};
use crate::media::file::decode_audio;
use crate::media::{MediaError, Upload};

const RATE: usize = 16_000;
/// Noise and then a tone, so that a variable bit rate really varies, and a cut shows.
const SOUND: &str = "aevalsrc='if(lt(t,1),random(0)-0.5,0.5*sin(2*PI*440*t))':d=3:s=44100";

/// Three seconds, as ffmpeg writes them to a file, or to a pipe if the options end in "-".
fn made(options: &str) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut ffmpeg = Command::new("ffmpeg");
    ffmpeg.args(["-y", "-v", "error", "-f", "lavfi", "-i", SOUND]).args(options.split(' '));
    let is_piped = options.ends_with(" -");
    let output = ffmpeg.args((!is_piped).then(|| file.path())).output().expect("this test needs ffmpeg");
    assert!(output.status.success(), "{options}: {}", String::from_utf8_lossy(&output.stderr));
    if is_piped { output.stdout } else { std::fs::read(file.path()).unwrap() }
}

fn begins_built_in(file: &[u8]) -> bool {
    matches!(Parts::new(&file.to_vec().into()).next_reader(), Ok(Some(Reader::BuiltIn(_))))
}

/// It holds the sound so many times over, each with its tone at a usable level.
#[track_caller]
fn assert_whole(name: &str, file: Vec<u8>, times: usize, is_built_in: bool) {
    assert_eq!(begins_built_in(&file), is_built_in, "{name}");
    let samples = decode_audio(file, RATE as u32).unwrap_or_else(|cause| panic!("{name}: {cause}"));
    let each = samples.len() as f64 / (times * RATE) as f64;
    assert!((2.97..3.2).contains(&each), "{name}: {each} s");
    for part in samples.chunks_exact(samples.len() / times) {
        let tone = &part[7 * RATE / 4..][..RATE];
        let cycles = tone.windows(2).filter(|pair| pair[0] < 0.0 && pair[1] >= 0.0).count();
        let peak = tone.iter().copied().fold(0.0, f32::max);
        assert!((438..=442).contains(&cycles) && (0.12..0.6).contains(&peak), "{name}: {cycles} cycles, {peak}");
    }
}

fn tag(bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let size = [21, 14, 7, 0].map(|shift| (bytes >> shift & 0x7f) as u8);
    b"ID3\x03\0\0".iter().copied().chain(size).chain(std::iter::repeat_with(|| random.u8(..)).take(bytes)).collect()
}

#[test]
fn the_commonest_formats_are_built_in() {
    for options in [
        "-q:a 2 -f mp3 -",
        "-q:a 2 -f mp3",
        "-f wav -",
        "-rf64 always -f wav",
        "-rf64 always -f wav -",
        "-c:a adpcm_ima_wav -f wav",
        "-af pan=5.1|FL=c0|FR=c0|FC=c0 -c:a pcm_s24le -f wav",
        "-f flac -",
        "-f aiff",
        "-f ipod",
        "-movflags frag_keyframe+empty_moov -f mp4 -",
        "-f adts -",
    ] {
        assert_whole(options, made(options), 1, true);
    }
}

#[test]
fn any_other_format_goes_to_ffmpeg() {
    for options in [
        "-c:a libopus -f mp4",
        "-c:a libopus -movflags frag_keyframe+empty_moov -f mp4 -",
        "-c:a alac -f ipod",
        "-ac 6 -f ipod",
        "-ac 6 -f adts -",
        "-c:a ac3 -f mp4",
        "-ar 8000 -c:a gsm_ms -f wav",
        "-ar 8000 -c:a gsm_ms -f wav -",
        "-c:a libmp3lame -f wav",
        "-c:a libmp3lame -f matroska",
        "-c:a libmp3lame -f avi",
        "-c:a aac -f mpegts",
        "-ar 384000 -f wav",
        "-ar 6000 -f wav",
        "-c:a pcm_s64le -f wav",
        "-c:a adpcm_ima_qt -f aiff",
        "-f mp2",
        "-f ac3",
        "-f eac3",
        "-f wv",
        "-f w64",
        "-f caf",
        "-f au",
        "-f asf",
        "-f ogg",
        "-f webm -",
    ] {
        assert_whole(options, made(options), 1, false);
    }
}

#[test]
fn an_aiff_whose_lengths_are_zero_is_refused_by_name() {
    // ffmpeg writes this to a pipe, and cannot read it back.
    let refusal = decode_audio(made("-f aiff -"), 16_000).unwrap_err().to_string();
    assert!(refusal.contains("Audio Interchange File Format"), "{refusal}");
}

#[test]
fn joined_files_are_read_to_the_end_even_if_they_differ() {
    let mp3 = made("-q:a 2 -f mp3");
    let (other, bare) =
        (made("-ac 2 -ar 22050 -write_id3v1 1 -metadata title=A -f mp3"), made("-ar 8000 -id3v2_version 0 -f mp3"));
    assert_whole("the same MP3", mp3.repeat(2), 2, true);
    assert_whole("other MP3s", [&mp3[..], &other, &bare, &mp3].concat(), 4, true);
    for format in ["-write_id3v2 1 -f adts", "-f wav", "-f flac"] {
        let (mono, stereo) = (made(format), made(&format!("-ac 2 -ar 48000 {format}")));
        assert_whole(format, [&mono[..], &mono, &stereo, &mono].concat(), 4, true);
    }
    let (vorbis, opus) = (made("-f ogg"), made("-ac 2 -f opus"));
    assert_whole("Vorbis", [&vorbis[..], &made("-ar 16000 -ac 2 -f ogg")].concat(), 2, false);
    assert_whole("Vorbis and Opus", [&vorbis[..], &opus, &opus, &vorbis].concat(), 4, false);
    let changeable = decode_audio([vorbis, opus].concat().repeat(9), 16_000);
    assert!(changeable.unwrap_err().to_string().contains("too many files"));
    assert!(matches!(Upload::open(&mp3.repeat(3).into(), 16_000, 7), Err(MediaError::TooLong(7))));
}

#[test]
fn covers_are_passed_over_wherever_they_are() {
    let (mp3, cover) = (made("-f mp3"), tag(2 << 20));
    assert_whole("MP3", [&cover[..], &mp3, &cover, &mp3, &cover].concat(), 2, true);
    assert_whole("FLAC", [cover, made("-f flac")].concat(), 1, true);
    assert_whole("a capture", made("-id3v2_version 0 -f mp3 -")[100..].into(), 1, true);
}

#[test]
fn a_wav_needs_no_lengths_and_what_follows_its_samples_is_not_sound() {
    let wav = made("-bitexact -f wav");
    for (riff, data) in [(0, 0), (36, 0), (u32::MAX, 0), (0, u32::MAX), (0x7fff_ffff, 0x7fff_ffff), (36, 264_600)] {
        let mut file = wav.clone();
        file[4..8].copy_from_slice(&riff.to_le_bytes());
        file[40..44].copy_from_slice(&data.to_le_bytes());
        assert_whole(&format!("lengths of {riff} and {data}"), file, 1, true);
    }
    for file in [wav, made("-rf64 always -f wav")] {
        assert_eq!(decode_audio([&file[..], b"LIST\x04\0\0\0INFO"].concat(), 44_100).unwrap().len(), 132_300);
    }
}

#[test]
fn an_inverted_channel_adds_to_the_sound_and_two_talkers_are_both_kept() {
    for (container, is_built_in) in [("wav", true), ("mp3", true), ("ogg", false)] {
        for right in ["-1*c0", "-0.8*c0", "0*c0"] {
            let file = made(&format!("-af pan=stereo|c0=c0|c1={right} -f {container}"));
            assert_whole(&format!("{container} with {right}"), file, 1, is_built_in);
        }
    }
    let talkers = made("-af aeval=0.4*sin(2*PI*300*t)|0.4*sin(2*PI*470*t):c=stereo -c:a pcm_f32le -f wav");
    for (index, sample) in decode_audio(talkers, 44_100).unwrap().into_iter().enumerate() {
        let wave = |pitch: f64| 0.2 * (std::f64::consts::TAU * pitch * index as f64 / 44_100.0).sin();
        assert!((f64::from(sample) - wave(300.0) - wave(470.0)).abs() < 1e-3, "sample {index}");
    }
}

#[test]
fn a_playlist_opens_no_other_file_and_is_not_waited_on() {
    let folder = tempfile::tempdir().unwrap();
    let secret = folder.path().join("secret.mp3");
    std::fs::write(&secret, made("-f mp3")).unwrap();
    let hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nURL\n#EXT-X-ENDLIST\n";
    for list in
        [hls, "#EXTM3U\n#EXT-X-TARGETDURATION:100000\n#EXTINF:100000,\nURL\n", "ffconcat version 1.0\nfile URL\n"]
    {
        for scheme in ["", "file:", "cache:", "cache:file:"] {
            let list = list.replace("URL", &format!("{scheme}{}", secret.display()));
            assert!(decode_audio(list.into(), 16_000).is_err(), "{scheme}");
        }
    }
}

#[test]
fn a_little_damage_is_passed_over_and_no_damage_is_a_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut mp3 = made("-f mp3");
    mp3[3000..3100].fill(0xaa);
    assert_whole("a glitch", mp3, 1, true);
    for options in ["-f mp3", "-rf64 always -f wav", "-f flac", "-f adts", "-f aiff"] {
        let file = made(&format!("-t 0.2 {options}"));
        for _ in 0..200 {
            let mut file = file[..random.usize(1..=file.len())].to_vec();
            let at = random.usize(..file.len().min(128));
            file[at] = random.u8(..);
            if begins_built_in(&file) {
                assert!(decode_audio(file, 16_000).unwrap_or_default().iter().all(|sample| sample.is_finite()));
            }
        }
    }
}
