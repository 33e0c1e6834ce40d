//! Checks that a request is Twilio's (<https://www.twilio.com/docs/usage/security#validating-requests>).

use std::collections::BTreeSet;

use actix_web::HttpRequest;
use actix_web::http::StatusCode;
use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use url::{Position, Url};

use crate::config::{self, TWILIO_TOKEN_VARIABLE};
use crate::server::refusal::Refusal;

pub struct Twilio {
    mac: Hmac<Sha1>,
    public_url: Url,
    pub greeting: String,
}

impl Twilio {
    /// `None` while telephones are off.
    pub fn new(config: &config::Twilio) -> Result<Option<Self>> {
        let token = config.auth_token.reveal();
        let Some(public_url) = config.public_url().map_err(anyhow::Error::msg)? else { return Ok(None) };
        ensure!(
            !token.is_empty(),
            "twilio.public_url needs twilio.auth_token or {TWILIO_TOKEN_VARIABLE}, to tell Twilio from a stranger"
        );
        Ok(Some(Self { mac: Hmac::new_from_slice(token.as_bytes())?, public_url, greeting: config.greeting.clone() }))
    }

    /// One of the server's routes, as Twilio reaches it.
    pub fn url(&self, scheme: &str, route: &str) -> String {
        format!("{scheme}://{}{route}", self.public_url[Position::BeforeHost..].trim_end_matches('/'))
    }

    /// The signature is of the URL, followed by the form's names and values in order.
    pub fn check(&self, request: &HttpRequest, scheme: &str, form: &[u8]) -> Result<(), Refusal> {
        let fields = BTreeSet::from_iter(url::form_urlencoded::parse(form));
        let fields = String::from_iter(fields.iter().flat_map(|(name, value)| [&**name, &**value]));
        let given = request.headers().get("x-twilio-signature").and_then(|value| STANDARD.decode(value).ok());
        let (url, host) = (
            self.url(scheme, request.uri().path_and_query().map_or("", |own| own.as_str())),
            self.public_url.host_str().unwrap_or_default(),
        );
        let port = self.public_url.port_or_known_default().unwrap_or_default();
        let bare = url.replacen(&format!("{host}:{port}"), host, 1);
        // Twilio signs with the port or without, and may end a WebSocket's URL with a slash.
        let spellings = [bare.replacen(&format!("//{host}"), &format!("//{host}:{port}"), 1), bare];
        let is_signed = |text: String| {
            given.as_ref().is_some_and(|given| self.mac.clone().chain_update(text).verify_slice(given).is_ok())
        };
        if spellings.iter().any(|url| is_signed(format!("{url}{fields}")) || is_signed(format!("{url}/{fields}"))) {
            return Ok(());
        }
        let message = format!("X-Twilio-Signature does not sign {url} with twilio.auth_token");
        Err(Refusal::guard(StatusCode::FORBIDDEN, "invalid_signature", &message))
    }
}
