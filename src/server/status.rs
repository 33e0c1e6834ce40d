//! The routes that tell how the server is: liveness, readiness, metrics and its models.

use std::time::Duration;

use actix_web::{HttpResponse, web};
use serde_json::{Value, json};

use super::access::{Caller, KeyHolder};
use super::refusal::Refusal;
use super::{Phase, State};
use crate::metrics::METRICS;
use crate::protocol::ServerFacts;

/// The scheduler computes nothing, so one that takes this long to answer is stuck.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn routes(config: &mut web::ServiceConfig) {
    config
        .route("/health", web::route().to(ready))
        .route("/health/ready", web::route().to(ready))
        .route("/health/live", web::route().to(live))
        .route("/metrics", web::get().to(metrics))
        .route("/v1/models", web::get().to(models));
}

async fn condition(state: &State) -> &'static str {
    let phase = state.phase.borrow().clone();
    let (warm, condition) = match &phase {
        Phase::Loading => return "loading",
        Phase::Serving(warm) => (warm, "ok"),
        Phase::Draining(warm, _) => (warm, "draining"),
    };
    let surveyed = tokio::time::timeout(PATIENCE, warm.sessions.engine.survey()).await;
    if matches!(surveyed, Ok(Some(_))) { condition } else { "failed" }
}

async fn ready(state: web::Data<State>) -> HttpResponse {
    let status = condition(&state).await;
    verdict(status == "ok", status)
}

async fn live(state: web::Data<State>) -> HttpResponse {
    let status = condition(&state).await;
    verdict(status != "failed", status)
}

fn verdict(is_good: bool, status: &str) -> HttpResponse {
    match is_good {
        true => HttpResponse::Ok().json(json!({"status": status})),
        false => HttpResponse::ServiceUnavailable().insert_header(("Retry-After", "1")).json(json!({"status": status})),
    }
}

async fn metrics(_: KeyHolder, state: web::Data<State>) -> HttpResponse {
    condition(&state).await;
    HttpResponse::Ok().content_type("application/openmetrics-text; version=1.0.0; charset=utf-8").body(METRICS.text())
}

async fn models(_: Caller, state: web::Data<State>) -> Result<HttpResponse, Refusal> {
    let warm = state.warm()?;
    let voices: Value = warm.sessions.engine.capabilities().voices.iter().map(|voice| voice.name.as_str()).collect();
    let ServerFacts { model, can_see, .. } = &*warm.facts;
    let model = json!({"id": model, "object": "model", "created": 0, "owned_by": "antiphon", "voices": voices, "sees": can_see});
    Ok(HttpResponse::Ok().json(json!({"object": "list", "data": [model]})))
}
