//! The routes that make client secrets, as OpenAI's API has them now and as it had in beta.

use actix_web::http::header;
use actix_web::{HttpRequest, HttpResponse, web};
use serde_json::{Map, Value, json};

use super::{parse, read_body, read_json};
use crate::engine::Tenant;
use crate::protocol::{Code, Dialect, Error, Message, Wire};
use crate::server::State;
use crate::server::access::KeyHolder;
use crate::server::refusal::Refusal;
use crate::server::secrets::{self, Secret};

pub async fn create(
    KeyHolder(tenant): KeyHolder,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    let _line = state.take_line(tenant)?;
    let asked = read_json(&request, payload, &state, Message::secret_request).await?;
    let (mut secret, session) = issue(&state, tenant, (asked.seconds, asked.session), Dialect::Ga).await?;
    secret["session"] = session;
    Ok(private(secret))
}

/// The body is the session itself, and so is the answer.
pub async fn create_beta(
    KeyHolder(tenant): KeyHolder,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    let (_line, depth) = (state.take_line(tenant)?, state.config.max_json_depth);
    let only_transcribes = request.path().ends_with("transcription_sessions");
    let asked = parse(read_body(&request, payload, &state).await?, move |body| {
        let unreadable = |cause| Error::new(Code::Wire("invalid_json"), format!("the body is no JSON object: {cause}"));
        let mut session: Map<String, Value> =
            serde_json::from_slice(if body.is_empty() { b"{}" } else { &body }).map_err(unreadable)?;
        let options = session.remove("client_secret").unwrap_or_default();
        session.extend(only_transcribes.then(|| ("type".into(), "transcription".into())));
        // The two routes name the lifetime differently.
        let lifetime = options.get("expires_after").or(options.get("expires_at"));
        Message::parse(&json!({"expires_after": lifetime, "session": session}).to_string(), Dialect::Ga, depth)?
            .secret_request()
    });
    let asked = asked.await?;
    let (secret, mut session) = issue(&state, tenant, (asked.seconds, asked.session), Dialect::Beta).await?;
    session["client_secret"] = secret;
    Ok(private(session))
}

/// Gives the secret with its expiry, and the session that it would open.
async fn issue(
    state: &State,
    tenant: Tenant,
    (seconds, session): (u64, String),
    dialect: Dialect,
) -> Result<(Value, Value), Refusal> {
    let (warm, secret) = (state.warm()?, Secret { expires_at: secrets::now() + seconds, session });
    let wire = Wire { dialect, extensions: false, server: warm.facts };
    let patch = Message::parse(&secret.session, Dialect::Ga, usize::MAX)?.secret_settings()?;
    let (view, stamp) = warm.sessions.preview(wire.default_settings().patched(patch)).await?;
    let value = state.access.signer(tenant).seal(&secret).ok_or_else(|| {
        let (before, after) = (secrets::MAX_SESSION_BYTES, secrets::MAX_LENGTH);
        let message = format!("a client secret's session may be {before} bytes long, and {after} once compressed");
        Error::new(Code::InvalidValue, message).at("session")
    })?;
    Ok((json!({"value": value, "expires_at": secret.expires_at}), wire.session(&view, &stamp)))
}

fn private(body: Value) -> HttpResponse {
    HttpResponse::Ok().insert_header((header::CACHE_CONTROL, "no-store")).json(body)
}
