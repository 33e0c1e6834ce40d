//! `antiphon serve`, and `antiphon config`

use std::io::Write;
use std::path::PathBuf;

use super::logging;
use crate::config::{Config, Device, KEYS_VARIABLE, LogFormat, REMOTE_KEY_VARIABLE, TWILIO_TOKEN_VARIABLE};
use crate::engine::Machine;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 takes any that is free [default: 8000]
    #[arg(long)]
    port: Option<u16>,
    /// Serve other machines although ANTIPHON_API_KEYS and the config name no key
    #[arg(long)]
    allow_anonymous: bool,
    /// How log lines are written [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// What to compute on: auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    device: Option<Device>,
    /// An OpenAI-compatible endpoint to do the thinking, such as http://HOST:PORT/v1. ANTIPHON_THINKER_API_KEY holds its key
    #[arg(long, value_name = "BASE", requires = "thinker_model")]
    thinker_url: Option<String>,
    /// The thinker: a Hugging Face id or a folder, or the endpoint's name for it
    #[arg(long, value_name = "NAME")]
    thinker_model: Option<String>,
    /// Make each model from its config.json alone, to measure speed and memory with no large download
    #[arg(long)]
    random_weights: bool,
    /// A TOML file of settings; configs/default.toml explains each
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let config = effective(args)?;
    logging::start(config.server.log_format);
    logging::log_panics();
    crate::server::serve(config).await
}

pub fn print_config(args: Args) -> anyhow::Result<()> {
    Ok(std::io::stdout().write_all(toml::to_string(&effective(args)?)?.as_bytes())?)
}

/// The defaults for the device, under the file, under the environment and the flags.
fn effective(args: Args) -> anyhow::Result<Config> {
    let mut config = Config::load(args.config.as_deref())?;
    config.add_keys(&std::env::var_os(KEYS_VARIABLE).unwrap_or_default().to_string_lossy())?;
    config.server.host = args.host.unwrap_or(config.server.host);
    config.server.port = args.port.unwrap_or(config.server.port);
    config.server.allow_anonymous |= args.allow_anonymous;
    config.server.log_format = args.log_format.unwrap_or(config.server.log_format);
    config.compute.device = args.device.unwrap_or(config.compute.device);
    config.compute.random_weights |= args.random_weights;
    config.thinker.model = args.thinker_model.unwrap_or(config.thinker.model);
    if let Some(url) = args.thinker_url {
        config.remote.url = url;
        config.remote.endpoint().map_err(|problem| anyhow::anyhow!("--thinker-url: {problem}"))?;
    }
    if let Some(key) = std::env::var_os(REMOTE_KEY_VARIABLE).filter(|key| !key.is_empty()) {
        config.remote.api_key = key.to_string_lossy().trim().into();
    }
    if let Some(token) = std::env::var_os(TWILIO_TOKEN_VARIABLE).filter(|token| !token.is_empty()) {
        config.twilio.auth_token = token.to_string_lossy().trim().into();
    }
    Machine::suit(&mut config);
    Ok(config)
}
