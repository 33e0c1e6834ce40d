//! `POST /v1/audio/transcriptions`

use std::collections::HashMap;
use std::convert::Infallible;

use actix_web::http::header;
use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::FutureExt;
use serde_json::json;

use super::exchange::Exchange;
use super::{data, event_stream, parse, read_body, recording};
use crate::protocol::*;
use crate::server::State;
use crate::server::access::KeyHolder;
use crate::server::refusal::Refusal;

const MAX_FIELDS: usize = 64;
const MAX_TEXT_BYTES: usize = 16 << 10;

pub async fn transcribe(
    KeyHolder(tenant): KeyHolder,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    let line = state.take_line(tenant)?;
    let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let (kind, body) = (kind.unwrap_or_default().to_owned(), read_body(&request, payload, &state).await?);
    // The whole body is here, so reading it never waits.
    let read = move |body| read_form(&kind, body).now_or_never().unwrap_or_else(|| Err(invalid(&"it is cut short")));
    let (file, mut fields) = parse(body, read).await?;
    let format = fields.remove("response_format").unwrap_or_else(|| "json".into());
    if !["json", "text", "verbose_json"].contains(&format.as_str()) {
        let message = "response_format must be json, text or verbose_json; transcripts have no timestamps";
        return Err(Error::new(Code::Unsupported, message).at("response_format").into());
    } else if fields.contains_key("timestamp_granularities[]") {
        return Err(Error::new(Code::Unsupported, "transcripts have no timestamps")
            .at("timestamp_granularities")
            .into());
    }

    let hints = Transcription { model: None, language: fields.remove("language"), prompt: fields.remove("prompt") };
    let settings =
        SettingsPatch { mode: Some(Mode::Transcription), transcription: Some(Some(hints)), ..Default::default() };
    let mut exchange = Exchange::open(&state, tenant, line, settings).await?;
    let (part, duration) = recording(file, state.max_turn_s).await.map_err(|error| error.at("file"))?;
    let item = NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![part] };
    exchange.ask(Command::CreateItem { item, place: Place::End }).await;
    let (text, language) = loop {
        if let Event::Transcribed { transcript, language, .. } = exchange.next().await? {
            break (transcript, language);
        }
    };

    let usage = json!({"type": "duration", "seconds": duration});
    Ok(match format.as_str() {
        _ if fields.get("stream").is_some_and(|stream| stream.eq_ignore_ascii_case("true")) => event_stream().body(
            data(&json!({"type": "transcript.text.delta", "delta": text}))
                + &data(&json!({"type": "transcript.text.done", "text": text})),
        ),
        "text" => HttpResponse::Ok().content_type("text/plain; charset=utf-8").body(text + "\n"),
        "json" => HttpResponse::Ok().json(json!({"text": text, "usage": usage})),
        _ => HttpResponse::Ok().json(
            json!({"task": "transcribe", "language": language, "duration": duration, "text": text, "usage": usage}),
        ),
    })
}

fn invalid(why: &dyn std::fmt::Display) -> Error {
    Error::new(Code::InvalidValue, format!("the body must be multipart/form-data with a `file`: {why:.200}"))
}

/// The file, and the other fields by name. The file's own name is never used.
async fn read_form(kind: &str, body: Bytes) -> Result<(Bytes, HashMap<String, String>), Error> {
    let boundary = multer::parse_boundary(kind).map_err(|cause| invalid(&cause))?;
    let mut form = multer::Multipart::new(futures_util::stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let (mut file, mut fields, mut count) = (None, HashMap::new(), 0);
    while let Some(field) = form.next_field().await.map_err(|cause| invalid(&cause))? {
        let name = field.name().unwrap_or_default().to_owned();
        let bytes = field.bytes().await.map_err(|cause| invalid(&cause))?;
        count += 1;
        match name.as_str() {
            _ if count > MAX_FIELDS => return Err(invalid(&format!("it may have {MAX_FIELDS} fields"))),
            "file" => file = Some(bytes),
            _ if bytes.len() > MAX_TEXT_BYTES => return Err(invalid(&"any other field may be 16 KiB long")),
            _ => drop(fields.insert(name, String::from_utf8_lossy(&bytes).into_owned())),
        }
    }
    Ok((file.ok_or_else(|| invalid(&"there is none").at("file"))?, fields))
}
