//! The plain HTTP routes. A request for a model takes a session's place in the engine, so the same limits hold for it.

mod chat;
mod client_secrets;
mod exchange;
mod speech;
mod transcription;

use std::sync::Arc;

use actix_web::http::{StatusCode, header};
use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use serde_json::Value;

use super::State;
use super::refusal::Refusal;
use crate::media::{MODEL_RATE, MediaError, Spool, Upload};
use crate::pool::{self, Priority};
use crate::protocol::{Code, Dialect, Error, Message, NewPart};

pub fn routes(config: &mut web::ServiceConfig) {
    config
        .route("/v1/realtime/client_secrets", web::post().to(client_secrets::create))
        .route("/v1/realtime/sessions", web::post().to(client_secrets::create_beta))
        .route("/v1/realtime/transcription_sessions", web::post().to(client_secrets::create_beta))
        .route("/v1/chat/completions", web::post().to(chat::complete))
        .route("/v1/audio/speech", web::post().to(speech::speak))
        .route("/v1/audio/transcriptions", web::post().to(transcription::transcribe))
        .route("/v1/audio/translations", web::post().to(transcription::translate));
}

fn declared_length(request: &HttpRequest) -> Option<u64> {
    request.headers().get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

pub(super) async fn read_body(request: &HttpRequest, payload: web::Payload, state: &State) -> Result<Bytes, Refusal> {
    let (limit, patience) = (state.config.max_message_bytes.get(), state.config.peer_timeout());
    let too_large = || Error::new(Code::Wire("event_too_large"), format!("a body may be {limit} bytes long at most"));
    if declared_length(request).is_some_and(|length| length > limit as u64) {
        return Err(too_large().into());
    }
    let too_slow = format!("the body did not arrive whole within {patience:?}");
    match tokio::time::timeout(patience, payload.to_bytes_limited(limit)).await {
        Ok(Ok(Ok(bytes))) => Ok(bytes),
        Ok(Err(_)) => Err(too_large().into()),
        Ok(Ok(Err(_))) | Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "incomplete_body", too_slow)),
    }
}

async fn read_json<T: Send + 'static>(
    request: &HttpRequest,
    payload: web::Payload,
    state: &State,
    read: fn(&Message) -> Result<T, Error>,
) -> Result<T, Refusal> {
    let max_depth = state.config.max_json_depth;
    let parsing = parse(read_body(request, payload, state).await?, move |body| {
        let text =
            std::str::from_utf8(&body).map_err(|_| Error::new(Code::Wire("invalid_json"), "the body is not UTF-8"))?;
        read(&Message::parse(if text.is_empty() { "{}" } else { text }, Dialect::Ga, max_depth)?)
    });
    Ok(parsing.await?)
}

/// Parses a large body off the thread that other sessions' audio shares.
pub(super) async fn parse<T: Send + 'static>(
    body: Bytes,
    parse: impl FnOnce(Bytes) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let Some(priority) = pool::priority_for(body.len()) else { return parse(body) };
    let parsed = pool::run(priority, move || parse(body)).await;
    parsed.map_err(|_| Error::new(Code::InvalidValue, "the body could not be read"))?
}

/// Decodes or encodes a file. Its size says little of how long that takes.
async fn convert<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    pool::run(Priority::File, work).await.map_err(|_| Error::new(Code::BadAudio, "the audio could not be converted"))
}

/// An audio file, as a part of a message, and its length in seconds. It may be `max_seconds` long.
async fn recording(file: Bytes, max_seconds: u32) -> Result<(NewPart, f64), Error> {
    let decode = move || {
        let mut upload = Upload::open(&Spool::from(Vec::from(file)), MODEL_RATE, max_seconds)?;
        let count = upload.peek(usize::MAX)?.len();
        Ok(Arc::<[f32]>::from_iter(upload.take(count)))
    };
    let samples = convert(decode).await?.map_err(|cause: MediaError| {
        let code = if let MediaError::TooLong(_) = cause { Code::InputBackpressure } else { Code::BadAudio };
        Error::new(code, cause.to_string())
    })?;
    let seconds = samples.len() as f64 / f64::from(MODEL_RATE);
    Ok((NewPart::Samples(samples), seconds))
}

/// One server-sent event.
fn data(value: &Value) -> String {
    format!("data: {value}\n\n")
}

fn event_stream() -> actix_web::HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response.content_type("text/event-stream").insert_header((header::CACHE_CONTROL, "no-cache"));
    response
}
