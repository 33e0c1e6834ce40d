//! `antiphon say`

use std::path::PathBuf;

use anyhow::ensure;

use crate::config::Config;
use crate::engine::Narrator;

#[derive(clap::Args)]
pub struct Args {
    /// Spoken just as a reply with this text would be
    text: String,
    /// The WAV file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// A voice of the config's talker.model, such as en_US-john-medium [default: the config's first]
    #[arg(long)]
    voice: Option<String>,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut config = Config::load(args.config.as_deref())?;
    config.talker.voices = args.voice.into_iter().chain(config.talker.voices).take(1).collect();
    ensure!(!config.talker.voices.is_empty(), "the config names no voice");
    let narration = Narrator::load(&config, fastrand::u64(..))?.say(&args.text, 0, false)?;
    ensure!(!narration.samples.is_empty(), "there is nothing in the text that can be spoken");
    super::write_wav(&args.output, &narration.samples, narration.sample_rate)
}
