//! WebRTC, telephones and recording. `configs/default.toml` explains each setting.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use url::Url;

use super::Secret;

/// Holds Twilio's auth token, in place of the config file.
pub const TWILIO_TOKEN_VARIABLE: &str = "ANTIPHON_TWILIO_AUTH_TOKEN";

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Webrtc {
    pub enabled: bool,
    /// Zero takes the number of the HTTP port.
    pub port: u16,
    /// Empty takes the address that each caller has reached the server at.
    pub public_address: String,
}

impl Default for Webrtc {
    fn default() -> Self {
        Self { enabled: true, port: 0, public_address: String::new() }
    }
}

impl Webrtc {
    /// With this port, unless it names its own.
    pub fn public_address(&self, port: u16) -> Result<Option<SocketAddr>, String> {
        let written = self.public_address.trim();
        let address = written.parse().or_else(|_| written.parse().map(|ip: IpAddr| SocketAddr::new(ip, port)));
        match address {
            _ if written.is_empty() => Ok(None),
            Ok(address) if !address.ip().is_unspecified() && !address.ip().is_multicast() => Ok(Some(address)),
            _ => Err(format!(
                "webrtc.public_address: {written:?} is not one machine's IP address, with or without a port"
            )),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Twilio {
    pub auth_token: Secret,
    /// Twilio signs the URL that it calls, which a proxy hides. Empty turns telephones off.
    pub public_url: String,
    pub greeting: String,
}

impl Twilio {
    /// `None` while telephones are off.
    pub fn public_url(&self) -> Result<Option<Url>, String> {
        let is_plain = |url: &Url| url.scheme() == "https" && url.query().is_none() && url.fragment().is_none();
        match Url::parse(&self.public_url).ok().filter(is_plain) {
            None if !self.public_url.is_empty() => {
                Err(format!("twilio.public_url: {:?} is not like \"https://voice.example.com\"", self.public_url))
            }
            url => Ok(url),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Recording {
    /// Empty records nothing.
    pub folder: String,
    pub max_file_bytes: u32,
    /// These two are no limit at zero.
    pub max_total_bytes: u64,
    pub keep_days: u32,
}

impl Default for Recording {
    fn default() -> Self {
        Self { folder: String::new(), max_file_bytes: 500_000_000, max_total_bytes: 20_000_000_000, keep_days: 30 }
    }
}
