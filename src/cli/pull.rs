//! `antiphon pull`

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::config::Config;
use crate::models::architecture::Part;
use crate::models::{hub, registry};

#[derive(clap::Args)]
pub struct Args {
    /// The TOML file of settings that `serve` will be given
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::load(args.config.as_deref())?;
    hub::check_every_file();
    let components = registry::components(&config)?;
    for (index, component) in components.iter().enumerate() {
        let name = component.name();
        component.pull().with_context(|| format!("cannot pull {name}"))?;
        if components[index + 1..].iter().all(|later| later.name() != name) {
            // A voice is known by its own name, not by that of the collection.
            let is_voices = component.part == Part::Synthesiser;
            let names = if is_voices { &config.talker.voices[..] } else { &[name.into()] };
            names.iter().for_each(|name| println!("{name} is ready"));
        }
    }
    Ok(())
}
