//! The `ffmpeg` program, for files in formats that are not built in.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Output, Stdio};

/// At most two channels, so that they can be mixed as a built-in format's are.
pub const AS_WAV: [&str; 8] =
    ["-af", "aformat=channel_layouts=mono|stereo", "-rematrix_maxval", "1", "-c:a", "pcm_f32le", "-f", "wav"];
/// For a user's pictures and videos. Containers only, since a playlist could make it open other files.
const FORMATS: &str = "ogg,matroska,mov,wav,w64,mp3,flac,caf,asf,amr,au,avi,flv,mpeg,mpegts,gif,apng,\
    webp_pipe,bmp_pipe,tiff_pipe,jpeg_pipe,png_pipe,ppm_pipe,pgm_pipe,pbm_pipe,pam_pipe,j2k_pipe,exr_pipe,qoi_pipe,\
    pcx_pipe,psd_pipe,dds_pipe,dpx_pipe,sgi_pipe,sunrast_pipe,xbm_pipe,xpm_pipe,xwd_pipe,jpegxl_pipe";
/// For audio. Not a playlist, which it would wait on for ever, nor a score that it would synthesise.
const AUDIO_FORMATS: &str = "aa,aac,ac3,adx,aiff,amr,amrnb,amrwb,ape,asf,ast,au,avi,avr,caf,codec2,dsf,dss,dts,dtshd,dv,\
    eac3,flac,flv,hca,iff,ilbc,ircam,loas,matroska,mlp,mmf,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nsv,nut,ogg,oma,\
    pvf,qcp,rm,shn,sox,spdif,swf,tak,truehd,tta,voc,vqf,w64,wav,wtv,wv,wve,xwma";
/// Runs it with 256 MiB of data and two minutes of the CPU's time.
const CONFINED: &str = r#"ulimit -d 262144; ulimit -t 120; exec ffmpeg "$@""#;
/// What a shell exits with for a program that it cannot find.
const NOT_FOUND: i32 = 127;
/// A user's file is given as standard input, because ffmpeg reads `%d` or a colon in a name as its own syntax.
const INPUT: &str = "file:/dev/stdin";

#[derive(Debug, thiserror::Error)]
pub enum FfmpegError {
    #[error("ffmpeg is needed for it, and is not installed or not on the PATH")]
    Missing,
    #[error("ffmpeg says: {0}")]
    Failed(String),
}

impl From<io::Error> for FfmpegError {
    fn from(cause: io::Error) -> Self {
        match cause.downcast() {
            Ok(own) => own,
            Err(cause) if cause.kind() == ErrorKind::NotFound => Self::Missing,
            Err(cause) => Self::Failed(cause.to_string()),
        }
    }
}

/// What ffmpeg writes for a file, with these options for its output.
pub fn convert(path: &Path, options: &[&str]) -> Result<Vec<u8>, FfmpegError> {
    // A filter that counts frames would start again at a change of size.
    run("ffmpeg", &["-nostdin", "-reinit_filter:v", "0"], path, &[options, &["-"]].concat())
}

/// These entries of what ffprobe finds in the first `seconds` of a file, as JSON.
pub fn probe(path: &Path, entries: &str, seconds: f64) -> Result<Vec<u8>, FfmpegError> {
    run("ffprobe", &["-read_intervals", &format!("%+{seconds}")], path, &["-show_entries", entries, "-of", "json"])
}

/// An ffmpeg with limits on memory and time, which can open no file that its input names. Its output is read as it is
/// written, and ends in an error if the program failed. Dropping it stops the program.
pub struct Pipe {
    child: Child,
    has_written: bool,
}

impl Pipe {
    /// Compresses mono 16-bit PCM as it comes. The options name the codec and the container.
    pub fn compress(pcm: impl Read + Send + 'static, rate: u32, options: &[&str]) -> io::Result<Self> {
        // By default it would read seconds of sound before it began.
        let input = ["-probesize", "32", "-f", "s16le", "-ac", "1", "-ar", &rate.to_string(), "-i", "pipe:0"];
        Self::start(pcm, &input, options, Stdio::piped())
    }

    /// To seek, it keeps a copy of what it has read in a temporary file.
    pub(super) fn of_file(file: impl Read + Send + 'static, seeks: bool, options: &[&str]) -> io::Result<Self> {
        let input: &[_] = if seeks { &["-read_ahead_limit", "-1", "-i", "cache:pipe:0"] } else { &["-i", "pipe:0"] };
        // Nothing reads its log while it runs, and a file could make that long enough to fill a pipe.
        Self::start(file, &[&["-format_whitelist", AUDIO_FORMATS], input].concat(), options, Stdio::null())
    }

    fn start(mut bytes: impl Read + Send + 'static, input: &[&str], options: &[&str], log: Stdio) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        // Each thread's stack would count as data.
        command.args(["-c", CONFINED, "sh", "-filter_threads", "1", "-threads", "1"]).env("OPENBLAS_NUM_THREADS", "1");
        command.args(["-v", "fatal", "-protocol_whitelist", "pipe,cache"]).args(input).args(options).arg("pipe:1");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn()?;
        let mut pipe = Self { child, has_written: false };
        let stdin = pipe.child.stdin.take();
        let feed = move || stdin.map(|mut stdin| io::copy(&mut bytes, &mut stdin));
        std::thread::Builder::new().name("ffmpeg-input".into()).spawn(feed)?;
        Ok(pipe)
    }
}

impl Read for Pipe {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.child.stdout.as_mut().map_or(Ok(0), |stdout| stdout.read(bytes))?;
        self.has_written |= count > 0;
        if count == 0 && !bytes.is_empty() {
            let mut log = Vec::new();
            self.child.stderr.take().map(|mut stderr| stderr.read_to_end(&mut log)).transpose()?;
            verdict(self.child.wait()?, self.has_written, &log).map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

fn run(program: &str, for_input: &[&str], path: &Path, options: &[&str]) -> Result<Vec<u8>, FfmpegError> {
    let file = File::open(path).map_err(|cause| FfmpegError::Failed(cause.to_string()))?;
    let mut command = Command::new(program);
    command.args(["-v", "error", "-protocol_whitelist", "file", "-format_whitelist", FORMATS]).args(for_input);
    let Output { status, stdout, stderr } = command.args(["-i", INPUT]).args(options).stdin(file).output()?;
    verdict(status, !stdout.is_empty(), &stderr).map(|()| stdout)
}

fn verdict(status: ExitStatus, has_written: bool, log: &[u8]) -> Result<(), FfmpegError> {
    if status.success() && has_written {
        return Ok(());
    } else if status.code() == Some(NOT_FOUND) {
        return Err(FfmpegError::Missing);
    }
    let log = String::from_utf8_lossy(log).replace(&format!("{INPUT}: "), "");
    Err(FfmpegError::Failed(log.lines().last().unwrap_or("there is nothing in it").replace(char::is_control, " ")))
}
