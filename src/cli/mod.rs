//! The command line.

use std::process::ExitCode;

/// Runs the `antiphon` command with this process's arguments.
pub fn run() -> ExitCode {
    ExitCode::SUCCESS
}
