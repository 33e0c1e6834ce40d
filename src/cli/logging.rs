//! Logs go to stderr, so that stdout holds only a command's result. They never hold a key or a caller's words.

use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::config::LogFormat;

/// `RUST_LOG` overrides the filter.
pub fn start(format: LogFormat) {
    // These would warn of every damaged file or datagram, and of every WebRTC caller who hangs up.
    let usual = "warn,antiphon=info,symphonia=off,str0m=off,sctp_proto=off,dimpl=off,is=off";
    let wanted = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(usual));
    // Libraries quote what passes through them, such as text and headers, when they are asked for detail.
    let discreet = filter_fn(|line| line.target().starts_with("antiphon") || *line.level() <= Level::WARN);
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(wanted).with(discreet).with(lines).init();
}

/// A formatted message may quote a conversation, so it is shown only to someone who has asked for backtraces.
pub fn log_panics() {
    if std::env::var_os("RUST_BACKTRACE").is_none_or(|wanted| wanted == "0") {
        std::panic::set_hook(Box::new(|panic| {
            let message = panic.payload().downcast_ref::<&str>().unwrap_or(&"RUST_BACKTRACE=1 shows why");
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            tracing::error!("a thread panicked at {place}: {message}");
        }));
    }
}
