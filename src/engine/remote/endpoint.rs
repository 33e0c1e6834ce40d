//! The requests to a remote thinker.

use std::time::Duration;

use anyhow::Context as _;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Response, StatusCode, Url};
use tokio::time::{Instant, timeout, timeout_at};

use super::request;
use super::stream::{self, Failure, Stream};
use crate::config;
use crate::engine::job::{Completion, Ending, JobError, Report, Sampling};
use crate::engine::message::Item;
use crate::engine::thinker::{Emitter, Piece, Question};
use crate::http_client::root_of;
use crate::models::roles::Text;

/// A picture is sent within a square of this side.
pub const PICTURE_SIDE: u32 = 1024;
/// An endpoint gives no logits, so its yes or no counts as this sure.
const SURE: f32 = 4.0;
const VERDICT_TOKENS: usize = 8;
const MAX_ERROR_BYTES: usize = 16 << 10;

pub struct Endpoint {
    client: Client,
    url: Url,
    model: String,
    config: config::Remote,
}

impl Endpoint {
    pub fn new(model: &str, config: &config::Remote) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        if !config.api_key.reveal().is_empty() {
            let mut bearer = HeaderValue::try_from(format!("Bearer {}", config.api_key.reveal()))
                .context("the remote thinker's key has a character that cannot be sent")?;
            bearer.set_sensitive(true);
            headers.insert(AUTHORIZATION, bearer);
        }
        // A conversation goes only where the operator said. A proxy could read it, unless it is encrypted.
        let client = Client::builder().default_headers(headers).redirect(reqwest::redirect::Policy::none());
        let url = config.endpoint().map_err(anyhow::Error::msg)?;
        let client = if url.scheme() == "https" { client } else { client.no_proxy() };
        let client = client.build().context("cannot make a client for the remote thinker")?;
        Ok(Self { client, url, model: model.into(), config: config.clone() })
    }

    /// Calls `send` at every sign of life, with whatever there is to pass on. Gives the last items.
    pub async fn answer(
        &self,
        question: Question,
        mut send: impl AsyncFnMut(Vec<Item<Text>>),
    ) -> Result<Vec<Item<Text>>, JobError> {
        let mut last = Vec::new();
        match question {
            Question::Reply(reply) => {
                let mut emitter = Emitter::new(reply.delivery);
                let pass_on = async |pieces: Vec<Piece>| {
                    let mut items = Vec::new();
                    pieces.into_iter().for_each(|piece| emitter.send(piece, &mut items));
                    send(items).await;
                };
                let ending = self.complete(&reply, pass_on).await.map_err(|failure| self.report(failure))?;
                emitter.finish(ending, &mut last);
            }
            Question::Judge(messages) => {
                let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
                let reply = Completion { messages, sampling, max_tokens: VERDICT_TOKENS, ..Completion::default() };
                last.push(Item::Report(Report::Odds(
                    self.judge(&reply).await.map_err(|failure| self.report(failure))?,
                )));
            }
            Question::WeighTurnEnd(_) | Question::Prefill(_) => {
                return Err(self.report("gives no logits, and cannot do this".into()));
            }
        }
        Ok(last)
    }

    async fn judge(&self, reply: &Completion) -> Result<f32, Failure> {
        let mut answer = String::new();
        let words = |piece| if let Piece::Words(text) = piece { text } else { String::new() };
        self.complete(reply, async |pieces| answer.extend(pieces.into_iter().map(words))).await?;
        match answer.to_lowercase().split(|letter: char| !letter.is_alphabetic()).find(|word| !word.is_empty()) {
            Some("yes") => Ok(SURE),
            Some("no") => Ok(-SURE),
            _ => Err("answered neither yes nor no".into()),
        }
    }

    async fn complete(&self, reply: &Completion, mut send: impl AsyncFnMut(Vec<Piece>)) -> Result<Ending, Failure> {
        let patience = Duration::from_secs(self.config.timeout_s.get().into());
        let silent = |_| format!("sent nothing for {} s", patience.as_secs());
        let mut due = Instant::now() + patience;
        let request =
            self.client.post(self.url.clone()).body(request::body(&self.model, reply, &self.config).to_string());
        let answer = timeout_at(due, request.send()).await.map_err(silent)?;
        let mut response = answer.map_err(|cause| format!("cannot be reached: {}", root_of(cause)))?;
        if !response.status().is_success() {
            let status = response.status();
            // These may quote a part of the key.
            let is_about_key = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
            let quote =
                if is_about_key { None } else { timeout_at(due, complaint(&mut response)).await.ok().flatten() };
            return Err(Failure { cause: format!("answered {status}"), quote: quote.unwrap_or_default() });
        }
        let mut stream = Stream::new(reply, self.config.opens_reasoning);
        while !stream.is_done {
            let chunk = timeout_at(due, response.chunk()).await.map_err(silent)?;
            let Some(bytes) = chunk.map_err(|cause| format!("broke off its stream: {}", root_of(cause)))? else {
                break;
            };
            // Comments and empty deltas that only keep the connection open are no sign of life.
            if stream.push(&bytes)? {
                due = Instant::now() + patience;
                send(std::mem::take(&mut stream.pieces)).await;
            }
        }
        // A connection is used again only if its body was read to the end.
        tokio::spawn(timeout(Duration::from_secs(1), async move { while let Ok(Some(_)) = response.chunk().await {} }));
        let ending = stream.finish()?;
        send(stream.pieces).await;
        Ok(ending)
    }

    fn report(&self, Failure { cause, mut quote }: Failure) -> JobError {
        tracing::warn!("the remote thinker {cause}");
        if let Some(key) = Some(self.config.api_key.reveal()).filter(|key| !key.is_empty()) {
            quote = quote.replace(key, "(hidden)");
        }
        let colon = if quote.is_empty() { "" } else { ": " };
        JobError::Remote(format!("{cause}{colon}{quote:.300}"))
    }
}

async fn complaint(response: &mut Response) -> Option<String> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.ok()?.filter(|_| body.len() < MAX_ERROR_BYTES) {
        body.extend(bytes);
    }
    stream::complaint(&serde_json::from_slice(&body).ok()?)
}
