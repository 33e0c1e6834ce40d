//! An error as an HTTP response, in the shape that OpenAI's SDKs read.

use actix_web::http::{StatusCode, header};
use actix_web::{HttpResponse, ResponseError};
use serde_json::{Value, json};

use crate::metrics::METRICS;
use crate::protocol::{Code, Dialect, Error, Wire};

#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refusal {
    status: StatusCode,
    error: Error,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, error: Error::new(Code::Wire(code), message) }
    }

    /// Of a caller who is not let in.
    pub fn guard(status: StatusCode, code: &'static str, message: &str) -> Self {
        METRICS.refusals.of(code).inc();
        Self::new(status, code, message)
    }

    pub fn no_such_call() -> Self {
        Self::new(StatusCode::NOT_FOUND, "call_id_not_found", "there is no such call: it has ended, or has not begun")
    }

    pub fn body(&self) -> Value {
        let wire = Wire { dialect: Dialect::Ga, extensions: false, server: Default::default() };
        json!({"error": wire.error(&self.error)})
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::ServerFull => StatusCode::SERVICE_UNAVAILABLE,
            Code::Engine => StatusCode::INTERNAL_SERVER_ERROR,
            Code::InputBackpressure | Code::Wire("event_too_large") => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, error }
    }
}

impl ResponseError for Refusal {
    fn status_code(&self) -> StatusCode {
        self.status
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status);
        match self.status {
            StatusCode::SERVICE_UNAVAILABLE => response.insert_header((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
            _ => &mut response,
        }
        .json(self.body())
    }
}
