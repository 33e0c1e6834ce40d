//! The `ffmpeg` program, for files in formats that are not built in.

use std::ffi::OsString;
use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Output, Stdio};

/// Containers only. A playlist could make it open other files.
const FORMATS: &str = "ogg,matroska,mov,wav,w64,mp3,flac,caf,asf,amr,au,avi,flv,mpeg,mpegts,gif,apng,\
    webp_pipe,bmp_pipe,tiff_pipe,jpeg_pipe,png_pipe,ppm_pipe,pgm_pipe,image2";
/// Runs it with 256 MiB of data and two minutes of the CPU's time.
const CONFINED: &str = r#"ulimit -d 262144; ulimit -t 120; exec ffmpeg "$@""#;
/// What a shell exits with for a program that it cannot find.
const NOT_FOUND: i32 = 127;

#[derive(Debug, thiserror::Error)]
pub enum FfmpegError {
    #[error("ffmpeg is needed for it, and is not installed or not on the PATH")]
    Missing,
    #[error("ffmpeg says: {0}")]
    Failed(String),
}

/// What ffmpeg writes for a file, with these options for its output.
pub fn convert(path: &Path, options: &[&str]) -> Result<Vec<u8>, FfmpegError> {
    // A filter that counts frames would start again at a change of size.
    run("ffmpeg", &["-reinit_filter:v", "0"], path, &[options, &["-"]].concat())
}

/// These entries of what ffprobe finds in the first `seconds` of a file, as JSON.
pub fn probe(path: &Path, entries: &str, seconds: f64) -> Result<Vec<u8>, FfmpegError> {
    run("ffprobe", &["-read_intervals", &format!("%+{seconds}")], path, &["-show_entries", entries, "-of", "json"])
}

/// What it writes for bytes from a client, read as the options `for_input` say.
pub fn pipe(bytes: &[u8], for_input: &[&str], options: &[&str]) -> Result<Vec<u8>, FfmpegError> {
    let mut command = confined(for_input, options);
    outcome(command.stderr(Stdio::piped()).spawn().and_then(|mut child| {
        let input = child.stdin.take();
        std::thread::scope(|scope| {
            // It stops reading once it has had enough.
            scope.spawn(move || input.map(|mut input| input.write_all(bytes)));
            child.wait_with_output()
        })
    }))
}

/// The same, to be read as it is written. Dropping it stops the program.
pub struct Pipe {
    child: Child,
    has_written: bool,
}

impl Pipe {
    pub fn start(
        mut input: impl Read + Send + 'static,
        for_input: &[&str],
        options: &[&str],
    ) -> Result<Self, FfmpegError> {
        let child = confined(for_input, options).stderr(Stdio::null()).spawn().map_err(not_started)?;
        let mut pipe = Self { child, has_written: false };
        let stdin = pipe.child.stdin.take();
        let feed = move || stdin.map(|mut stdin| std::io::copy(&mut input, &mut stdin));
        std::thread::Builder::new().name("ffmpeg-input".into()).spawn(feed).map_err(not_started)?;
        Ok(pipe)
    }

    /// Whether it succeeded, once all that it wrote has been read.
    pub fn finish(&mut self) -> Result<(), FfmpegError> {
        self.child.stdout = None;
        verdict(self.child.wait().map_err(not_started)?, self.has_written, &[])
    }
}

impl Read for Pipe {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        let count = self.child.stdout.as_mut().map_or(Ok(0), |stdout| stdout.read(bytes))?;
        self.has_written |= count > 0;
        Ok(count)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

/// From one pipe to another. It is allowed to open no file.
fn confined(for_input: &[&str], options: &[&str]) -> Command {
    let mut command = Command::new("/bin/sh");
    // Each thread's stack would count as data.
    command.args(["-c", CONFINED, "sh", "-filter_threads", "1", "-threads", "1"]).env("OPENBLAS_NUM_THREADS", "1");
    command.args(["-v", "fatal", "-protocol_whitelist", "pipe"]).args(for_input).args(["-i", "pipe:0"]);
    command.args(options).arg("pipe:1").stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

fn run(program: &str, for_input: &[&str], path: &Path, options: &[&str]) -> Result<Vec<u8>, FfmpegError> {
    // The prefix keeps a name with a colon a file name.
    let mut input = OsString::from("file:");
    input.push(path);
    let mut command = Command::new(program);
    command
        .args(["-v", "error", "-protocol_whitelist", "file", "-format_whitelist", FORMATS])
        .args(for_input)
        .arg("-i")
        .arg(input);
    outcome(command.args(options).stdin(Stdio::null()).output())
}

fn outcome(output: std::io::Result<Output>) -> Result<Vec<u8>, FfmpegError> {
    let Output { status, stdout, stderr } = output.map_err(not_started)?;
    verdict(status, !stdout.is_empty(), &stderr).map(|()| stdout)
}

fn not_started(cause: std::io::Error) -> FfmpegError {
    match cause.kind() {
        ErrorKind::NotFound => FfmpegError::Missing,
        _ => FfmpegError::Failed(cause.to_string()),
    }
}

fn verdict(status: ExitStatus, has_written: bool, log: &[u8]) -> Result<(), FfmpegError> {
    if status.success() && has_written {
        return Ok(());
    } else if status.code() == Some(NOT_FOUND) {
        return Err(FfmpegError::Missing);
    }
    let log = String::from_utf8_lossy(log);
    Err(FfmpegError::Failed(log.lines().last().unwrap_or("there is nothing in it").replace(char::is_control, " ")))
}
