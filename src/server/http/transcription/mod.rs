//! `POST /v1/audio/transcriptions` and `/v1/audio/translations`

mod form;
mod hearing;
mod options;
mod segments;
mod subtitles;

use std::convert::Infallible;

use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::{convert, data, event_stream};
use crate::engine::Tenant;
use crate::protocol::Error;
use crate::server::State;
use crate::server::access::KeyHolder;
use crate::server::refusal::Refusal;
use crate::server::watchdog::Watchdog;
use crate::text::without_nulls;
use form::Form;
use hearing::{Heard, Hearing};
use options::{Format, Options};

const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";

pub async fn transcribe(
    KeyHolder(tenant): KeyHolder,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    answer(tenant, request, payload, state, false).await
}

pub async fn translate(
    KeyHolder(tenant): KeyHolder,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    answer(tenant, request, payload, state, true).await
}

async fn answer(
    tenant: Tenant,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
    translates: bool,
) -> Result<HttpResponse, Refusal> {
    let line = state.take_line(tenant)?;
    let Form { file, fields, session } = Form::read(&request, payload, &state, tenant).await?;
    let options = Options::read(&fields, translates, state.warm()?.sessions.engine.capabilities())?;
    let session = match session {
        Some(session) => session,
        None => state.admit_request(tenant).await?,
    };
    let mut hearing = Hearing::open(file, &options, session, state.clone()).await?;
    if options.format != Format::Events {
        while hearing.next().await?.is_some() {}
        let heard = hearing.end();
        let (content_type, body) = convert(move || write(&heard, &options)).await?;
        return Ok(HttpResponse::Ok().content_type(content_type).body(body));
    }

    // Until the first piece has been heard, a failure can still have its own status.
    let first = delta(&hearing.next().await?.unwrap_or_default());
    let rest = stream::unfold(Some((hearing, line, None)), move |open| {
        let (request, patience) = (request.clone(), state.config.peer_timeout());
        async move {
            // The client is timed only from one event until it has room for the next.
            let (mut hearing, line, watchdog) = open?;
            drop(watchdog);
            let last = loop {
                match hearing.next().await {
                    Ok(Some(text)) if text.is_empty() => {}
                    Ok(Some(text)) => {
                        return Some((delta(&text), Some((hearing, line, Some(Watchdog::start(&request, patience))))));
                    }
                    last => break last,
                }
            };
            Some((last_event(last.map(|_| hearing.end())), None))
        }
    });
    Ok(event_stream().streaming(stream::iter([first]).chain(rest).map(|text| Ok::<_, Infallible>(Bytes::from(text)))))
}

fn delta(text: &str) -> String {
    data(&json!({"type": "transcript.text.delta", "delta": text}))
}

fn last_event(heard: Result<Heard, Error>) -> String {
    data(&match heard {
        Ok(heard) => json!({"type": "transcript.text.done", "text": heard.text, "languages": languages(&heard)}),
        Err(error) => Refusal::from(error).body(),
    })
}

fn languages(heard: &Heard) -> Value {
    heard.languages.iter().map(|code| json!({"code": code})).collect()
}

/// A whole answer, with its content type.
fn write(heard: &Heard, options: &Options) -> (&'static str, String) {
    let (text, segments, translates) = (&heard.text, segments::split(&heard.words), options.utterance.translates);
    let usage = (!translates).then(|| json!({"type": "duration", "seconds": heard.seconds}));
    let body = match options.format {
        Format::Text => return (PLAIN_TEXT, format!("{text}\n")),
        Format::Srt => return (PLAIN_TEXT, subtitles::srt(&segments)),
        Format::Vtt => return ("text/vtt; charset=utf-8", subtitles::vtt(&segments)),
        Format::Json | Format::Events => {
            json!({"text": text, "languages": (!translates).then(|| languages(heard)), "usage": usage})
        }
        Format::Verbose { has_words } => {
            let spoken = heard.languages.first().or(options.utterance.language.as_ref()).map_or("", String::as_str);
            json!({
                "task": if translates { "translate" } else { "transcribe" },
                "language": if translates { "english" } else { spoken },
                "duration": heard.seconds,
                "text": text,
                "segments": Value::from_iter(segments.iter().enumerate().map(|(id, segment)| segment.json(id))),
                "words": has_words.then(|| Value::from_iter(heard.words.iter().filter_map(segments::Word::json))),
                "usage": usage,
            })
        }
    };
    (JSON, without_nulls(body).to_string())
}
