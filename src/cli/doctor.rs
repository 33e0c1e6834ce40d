//! `antiphon doctor`

use std::path::PathBuf;

use crate::config::{Config, Device};
use crate::models::trial::Size;

#[derive(clap::Args)]
pub struct Args {
    /// What to check: auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    device: Option<Device>,
    /// Also time each kernel, a decode step and a turn, on random weights of this size
    #[arg(long, value_name = "SIZE", num_args = 0..=1, default_missing_value = "full")]
    time: Option<Size>,
    /// Also write the timings to this file, as JSON
    #[arg(long, value_name = "FILE", requires = "time")]
    timings: Option<PathBuf>,
    /// A TOML file of settings, whose [compute] table is used
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut config = Config::load(args.config.as_deref())?;
    config.compute.device = args.device.unwrap_or(config.compute.device);
    crate::doctor::run(&config, args.time, args.timings.as_deref())
}
