//! `antiphon talk`

use std::path::PathBuf;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::client::{RATE, Server};
use crate::media::read_audio;

#[derive(clap::Args)]
pub struct Args {
    /// A recording of the question: WAV, FLAC, MP3 or Ogg, at any rate
    #[arg(required_unless_present = "text")]
    file: Option<PathBuf>,
    /// Ask in writing instead
    #[arg(long, conflicts_with = "file")]
    text: Option<String>,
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

pub async fn run(args: Args) -> anyhow::Result<()> {
    let recording = args.file.map(|file| read_audio(&file, RATE)).transpose()?;
    let mut session = json!({"audio": {"input": {"transcription": {"model": "whisper-1"}}}});
    if let Some(instructions) = args.instructions {
        session["instructions"] = instructions.into();
    }
    if let Some(voice) = args.voice {
        session["audio"]["output"]["voice"] = voice.into();
    }
    let mut connection = args.server.connect(session, Value::Null).await?;
    let answer = match &recording {
        Some(samples) => connection.ask_and_commit(samples).await?,
        None => connection.ask_in_writing(args.text.as_deref().unwrap_or_default()).await?,
    };
    // Both texts come from elsewhere, and must not be able to drive the terminal.
    let printable = |text: &str| text.trim().replace(|letter: char| letter.is_control(), " ");
    println!("You:      {}", printable(args.text.as_ref().unwrap_or(&answer.heard)));
    println!("Reply:    {}", printable(&answer.text));
    if let Some(latency) = answer.first_audio {
        println!("Latency:  {} ms to the first audio", latency.as_millis());
    }
    if let Some(output) = args.output {
        ensure!(!answer.audio.is_empty(), "the reply had no audio, so {} was not written", output.display());
        super::write_wav(&output, &answer.audio, RATE)?;
    }
    Ok(())
}
