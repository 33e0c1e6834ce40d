//! The command line. Each command is a file with its `Args` and a `run`.

mod bench;
mod doctor;
mod eval;
mod logging;
mod pull;
mod say;
mod serve;
mod talk;
mod voices;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};

use crate::config::LogFormat;
use crate::media::wav_bytes;

/// Live, full-duplex voice and video conversations with open models.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Load the models and hold conversations
    Serve(serve::Args),
    /// Print the settings that serve would run with, given the same flags
    Config(serve::Args),
    /// Download the models that `serve` would load, so that it can start offline
    Pull(pull::Args),
    /// Hold one turn with a server
    Talk(talk::Args),
    /// Speak a text into a file, with no server
    Say(say::Args),
    /// Check this machine's arithmetic, and on request its speed; needs no download
    Doctor(doctor::Args),
    /// Measure a server or the models
    #[command(subcommand)]
    Bench(bench::Command),
    /// Score a server's function calls, or what it says about video clips
    #[command(subcommand)]
    Eval(eval::Command),
}

/// Runs the `antiphon` command with this process's arguments.
pub fn run() -> ExitCode {
    let status = match std::panic::catch_unwind(|| actix::System::new().block_on(dispatch(Cli::parse()))) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => {
            eprintln!("error: {}", one_line(&error));
            1
        }
        // As Rust itself exits after a panic, which has been printed.
        Err(_) => 101,
    };
    crate::compute::exit_past_driver(status);
    status.into()
}

async fn dispatch(cli: Cli) -> anyhow::Result<()> {
    // A server's config says how it logs.
    if !matches!(cli.command, Command::Serve(_)) {
        logging::start(LogFormat::Text);
    }
    match cli.command {
        Command::Serve(args) => serve::run(args).await,
        Command::Config(args) => serve::print_config(args),
        Command::Pull(args) => pull::run(args),
        Command::Talk(args) => talk::run(args).await,
        Command::Say(args) => say::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Bench(command) => bench::run(command).await,
        Command::Eval(command) => eval::run(command).await,
    }
}

fn write_wav(path: &Path, samples: &[f32], rate: u32) -> anyhow::Result<()> {
    std::fs::write(path, wav_bytes(samples, rate)).with_context(|| format!("cannot write {}", path.display()))
}

/// The chain of causes, without those that an outer message already quotes.
fn one_line(error: &anyhow::Error) -> String {
    let mut line = String::new();
    for cause in error.chain() {
        let cause = cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        if line.is_empty() {
            line = cause;
        } else if !line.ends_with(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_one_line_without_repeats() {
        let error = anyhow::anyhow!("refused").context("no server:\n  refused").context("cannot talk");
        assert_eq!(one_line(&error), "cannot talk: no server: refused");
    }
}
