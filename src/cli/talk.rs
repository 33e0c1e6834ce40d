//! `antiphon talk`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::client::{Connection, FRAME_RATE, RATE, Screening, Server};
use crate::media::{Picture, read_audio, read_frames, read_picture};

/// A question about a whole clip is shown this many of its frames.
const SAMPLED_FRAMES: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// A recording of the question: WAV, AIFF, FLAC, MP3 or AAC, or another format if ffmpeg is installed
    #[arg(required_unless_present = "text")]
    file: Option<PathBuf>,
    /// Ask in writing instead
    #[arg(long, conflicts_with = "file")]
    text: Option<String>,
    /// A picture to ask about; may be given several times
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// A clip to ask about, of which four frames are sent; needs ffmpeg
    #[arg(long, value_name = "FILE")]
    video: Option<PathBuf>,
    /// Ask first ("Tell me when ...", "Describe what happens"), then play the clip in real time and print each remark
    #[arg(long, requires = "video")]
    live: bool,
    /// Save the spoken reply as a WAV file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// In place of the server's own
    #[arg(long)]
    instructions: Option<String>,
    /// One of the server's voices
    #[arg(long)]
    voice: Option<String>,
    #[command(flatten)]
    server: Server,
}

pub async fn run(mut args: Args) -> Result<()> {
    let recording = args.file.as_ref().map(|file| read_audio(file, RATE)).transpose()?;
    let mut pictures = args.image.iter().map(|file| read_picture(file)).collect::<Result<Vec<_>, _>>()?;
    let frames = args.video.as_ref().map(|file| read_frames(file, FRAME_RATE)).transpose()?.unwrap_or_default();
    let mut session = json!({"audio": {"input": {"transcription": {"model": "whisper-1"}}}});
    if let Some(instructions) = args.instructions {
        session["instructions"] = instructions.into();
    }
    if let Some(voice) = args.voice {
        session["audio"]["output"]["voice"] = voice.into();
    }
    if args.live {
        session["speak_first"] = true.into();
        args.server.url += if args.server.url.contains('?') { "&extensions=1" } else { "?extensions=1" };
    } else {
        let count = frames.len().min(SAMPLED_FRAMES);
        pictures.extend((0..count).map(|part| frames[(2 * part + 1) * frames.len() / (2 * count)].clone()));
    }

    let mut connection = args.server.connect(session, Value::Null).await?;
    for picture in &pictures {
        connection.show(picture).await?;
    }
    if let Some(first) = frames.first().filter(|_| args.live) {
        connection.show_frame(first).await?;
    }
    let mut answer = match &recording {
        Some(samples) => connection.ask_and_commit(samples).await?,
        None => connection.ask_in_writing(args.text.as_deref().unwrap_or_default()).await?,
    };
    println!("You:      {}", printable(args.text.as_ref().unwrap_or(&answer.heard)));
    println!("Reply:    {}", printable(&answer.text));
    if let Some(first_audio) = answer.player.first_audio {
        println!("Latency:  {} ms to the first audio", (first_audio - answer.asked).as_millis());
    }
    if let Some(video) = args.video.filter(|_| args.live) {
        answer.audio.extend(screen(connection, &frames, &video).await?);
    }
    if let Some(output) = args.output {
        ensure!(!answer.audio.is_empty(), "the reply had no audio, so {} was not written", output.display());
        super::write_wav(&output, &answer.audio, RATE)?;
    }
    Ok(())
}

/// Gives the audio of all the remarks.
async fn screen(mut connection: Connection, frames: &[Picture], video: &Path) -> Result<Vec<f32>> {
    // Many clips have no sound.
    let soundtrack = read_audio(video, RATE).unwrap_or_default();
    let detection = json!({"type": "server_vad", "create_response": false, "interrupt_response": false});
    let session = json!({"type": "realtime", "audio": {"input": {"turn_detection": detection}}});
    connection.send(json!({"type": "session.update", "session": session})).await?;
    let on_response = &mut |time: Duration, text: &str| println!("{:5.1} s:  {}", time.as_secs_f32(), printable(text));
    let mut screening = Screening { connection, on_response, audio: Vec::new() };
    screening.play(frames, &soundtrack).await?;
    Ok(screening.audio)
}

/// Text from elsewhere must not be able to drive the terminal.
fn printable(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}
