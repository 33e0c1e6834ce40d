//! What a client's upgrade request says about the session that it wants.

use std::collections::HashMap;

use actix_web::HttpRequest;

use crate::protocol::{Dialect, Mode, Settings};

pub const VIDEO_CHAT: &str = "/v1/video/chat/stream";

#[derive(Default)]
pub struct Handshake {
    /// `None` if only the first `session.update` can tell.
    pub dialect: Option<Dialect>,
    pub model: Option<String>,
    /// The session opens without waiting for a first message.
    pub autostart: bool,
    pub transcription_only: bool,
    pub speak_first: Option<bool>,
    pub extensions: bool,
    /// The socket is a sideband of this call.
    pub call_id: Option<String>,
}

impl Handshake {
    pub fn read(request: &HttpRequest) -> Self {
        if request.path() == VIDEO_CHAT {
            return Self { dialect: Some(Dialect::VideoChat), ..Self::default() };
        }
        let query: HashMap<_, _> = url::form_urlencoded::parse(request.query_string().as_bytes()).collect();
        let flag =
            |name: &str| query.get(name).map(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
        let header_has = |name: &str, token: &str| {
            let values = request.headers().get_all(name).filter_map(|value| value.to_str().ok());
            values.flat_map(|value| value.split(',')).any(|value| value.trim().eq_ignore_ascii_case(token))
        };
        let is_duplex =
            request.path() == "/v1/duplex" || flag("duplex").unwrap_or(flag("autostart").or(flag("resume")).is_some());
        let is_beta =
            header_has("openai-beta", "realtime=v1") || header_has("sec-websocket-protocol", "openai-beta.realtime-v1");
        let model = query.get("model").filter(|model| !model.is_empty()).map(|model| model.to_string());
        Self {
            dialect: if is_duplex { Some(Dialect::Duplex) } else { is_beta.then_some(Dialect::Beta) },
            autostart: !is_duplex
                || (model.is_some() && flag("autostart") != Some(false) && flag("resume") != Some(true)),
            model,
            transcription_only: query.get("intent").is_some_and(|intent| intent == "transcription"),
            speak_first: flag("speak_first"),
            extensions: flag("extensions").unwrap_or(false),
            call_id: query.get("call_id").map(|id| id.to_string()),
        }
    }

    /// A dialect's defaults, with what the query asks for.
    pub fn settings(&self, defaults: Settings) -> Settings {
        let mode = if self.transcription_only { Mode::Transcription } else { defaults.mode };
        Settings { model: self.model.clone(), speak_first: self.speak_first, mode, ..defaults }
    }

    /// A call speaks only OpenAI's dialects.
    pub fn call_dialect(&self) -> Dialect {
        self.dialect.filter(|dialect| *dialect == Dialect::Beta).unwrap_or(Dialect::Ga)
    }
}
