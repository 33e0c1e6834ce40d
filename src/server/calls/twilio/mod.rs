//! Telephone calls through Twilio: the webhook that answers one, and the Media Stream that carries it
//! (<https://www.twilio.com/docs/voice/media-streams/websocket-messages>).

mod line;
mod signature;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, web};

use crate::engine::Tenant;
use crate::server::State;
use crate::server::refusal::Refusal;
use crate::server::watchdog::Watchdog;
pub use signature::Twilio;

pub const VOICE: &str = "/v1/twilio/voice";
pub const STREAM: &str = "/v1/twilio/stream";
/// Far more than the webhook's form, or than the stream's first message with its parameters.
const MAX_MESSAGE_BYTES: usize = 64 << 10;

fn configured(twilio: Option<web::Data<Twilio>>) -> Result<web::Data<Twilio>, Refusal> {
    let message = "this server takes no telephone calls; set twilio.public_url and twilio.auth_token";
    twilio.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "not_found", message))
}

/// Tells Twilio to connect the call to the stream.
pub async fn answer(
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
    twilio: Option<web::Data<Twilio>>,
) -> Result<HttpResponse, Refusal> {
    let twilio = configured(twilio)?;
    // Anybody can get this far, so the form is small and takes none of the callers' connections.
    let reading = tokio::time::timeout(state.config.peer_timeout(), payload.to_bytes_limited(MAX_MESSAGE_BYTES));
    let Ok(Ok(Ok(form))) = reading.await else {
        let message = format!("the form did not arrive whole, or is over {MAX_MESSAGE_BYTES} bytes long");
        return Err(Refusal::new(StatusCode::BAD_REQUEST, "invalid_value", &message));
    };
    twilio.check(&request, "https", &form)?;
    // A URL has escaped all else that XML minds.
    let url = twilio.url("wss", STREAM).replace('&', "&amp;");
    let twiml = format!(
        r#"<?xml version="1.0" encoding="UTF-8"?><Response><Connect><Stream url="{url}"/></Connect></Response>"#
    );
    Ok(HttpResponse::Ok().content_type("text/xml").body(twiml))
}

/// A telephone call belongs to the first API key.
pub async fn upgrade(
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
    twilio: Option<web::Data<Twilio>>,
) -> actix_web::Result<HttpResponse> {
    let twilio = configured(twilio)?;
    twilio.check(&request, "wss", &[])?;
    let (held, warm) = (state.take_line(Tenant::default())?, state.warm()?);
    let (response, socket, messages) = actix_ws::handle(&request, payload)?;
    let messages =
        messages.max_frame_size(MAX_MESSAGE_BYTES).aggregate_continuations().max_continuation_size(MAX_MESSAGE_BYTES);
    let watchdog = Watchdog::start(&request, state.config.peer_timeout());
    actix::spawn(async move {
        line::hold(socket, messages, watchdog, &warm.sessions, &twilio.greeting).await;
        drop(held);
    });
    Ok(response)
}
