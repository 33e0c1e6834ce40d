//! The judge: any endpoint that speaks OpenAI's chat completions.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::Client;
use reqwest::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::rubric::{Facts, Prompts, Rubric};
use crate::eval::positive;
use crate::http_client::{self, root_of};

/// All that makes two judges' scores differ, beside the prompts.
#[derive(Clone, Debug, PartialEq, clap::Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    /// The model that judges
    #[arg(id = "judge_model", long = "judge-model", alias = "duplex-eval-judge-model", value_name = "MODEL")]
    pub model: Option<String>,
    /// How it is shown a whole clip: as a file that it must be able to read, or as frames
    #[arg(long = "judge-video-mode", alias = "duplex-eval-judge-video-mode", default_value = "video_url", value_parser = ["video_url", "frame-sample"])]
    pub video_mode: String,
    /// The frames that it is shown for each second of a sentence's window
    #[arg(id = "judge_fps", long = "judge-fps", alias = "duplex-eval-judge-fps", default_value = "2", value_parser = positive, value_name = "FPS")]
    pub fps: f64,
    /// How many seconds after its event a reminder counts
    #[arg(long, alias = "duplex-eval-window-size", default_value = "10", value_parser = positive)]
    pub window_size: f64,
    /// The most frames in one question
    #[arg(long = "judge-max-frames", default_value = "16")]
    pub max_frames: NonZeroU16,
    /// Shrink frames to this many pixels a side
    #[arg(long = "judge-frame-side", value_name = "PIXELS")]
    pub frame_side: Option<NonZeroU16>,
    /// Hold its answers to a JSON schema, which a small judge needs
    #[arg(long = "judge-schema")]
    #[serde(default)]
    pub schema: bool,
    /// The context that it was started with, to be recorded with the scores
    #[arg(long = "judge-context-tokens", value_name = "N")]
    pub context_tokens: Option<NonZeroU32>,
}

#[derive(Clone, clap::Args)]
pub struct Judging {
    #[command(flatten)]
    pub setup: Setup,
    /// Where the judge is running [default: http://127.0.0.1:8000, or 8001 beside a load test]
    #[arg(long, alias = "duplex-eval-judge-base-url")]
    judge_base_url: Option<String>,
    #[arg(long, alias = "duplex-eval-judge-api-key", default_value = "EMPTY")]
    judge_api_key: String,
    /// For each question
    #[arg(long, alias = "duplex-eval-judge-timeout-s", default_value = "600")]
    judge_timeout_s: NonZeroU32,
    /// How often to ask again after a failure or nonsense
    #[arg(long, default_value_t = 2)]
    judge_retries: u8,
    /// Prompts of your own; docs/evaluation.md names the files
    #[arg(long, value_name = "FOLDER")]
    prompts: Option<PathBuf>,
    /// Samples to judge at once
    #[arg(long, alias = "duplex-eval-eval-workers", default_value = "1")]
    pub eval_workers: NonZeroU16,
}

pub struct Judge<'a> {
    judging: &'a Judging,
    pub prompts: Prompts,
    client: Client,
    url: url::Url,
}

/// The judge has refused the question, and would again.
#[derive(Debug, thiserror::Error)]
#[error("the judge answered HTTP {status}: {body}")]
pub struct Refusal {
    status: u16,
    body: String,
}

impl Refusal {
    pub fn is_for_length(&self) -> bool {
        self.status == 400
            && ["context", "too long", "length"].iter().any(|word| self.body.to_lowercase().contains(word))
    }
}

impl<'a> Judge<'a> {
    pub fn new(judging: &'a Judging, default_url: &str) -> Result<Self> {
        judging.setup.model.as_ref().context("name the judge's model with --judge-model")?;
        let base = judging.judge_base_url.as_deref().unwrap_or(default_url).trim_end_matches('/');
        let url = match base.ends_with("/chat/completions") {
            true => base.into(),
            false => format!("{}/v1/chat/completions", base.strip_suffix("/v1").unwrap_or(base)),
        };
        let url = url::Url::parse(&url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.context("--judge-base-url is not an http or https URL")?;
        let timeout = Duration::from_secs(judging.judge_timeout_s.get().into());
        let client =
            http_client::new(|client| client.timeout(timeout)).context("cannot make a client for the judge")?;
        Ok(Self { judging, prompts: Prompts::load(judging.prompts.as_deref())?, client, url })
    }

    pub fn setup(&self) -> &Setup {
        &self.judging.setup
    }

    /// `media` are the parts that follow the prompt. Every answer, good or bad, is added to `log`.
    pub fn ask(
        &self,
        rubric: &Rubric,
        facts: &Facts,
        media: Vec<Value>,
        log: &mut Vec<Value>,
    ) -> Result<Map<String, Value>> {
        let prompt = self.prompts.render(rubric.prompt, facts)?;
        let content = match media.is_empty() {
            true => json!(prompt),
            false => [json!({"type": "text", "text": prompt})].into_iter().chain(media).collect(),
        };
        let system = self.prompts.render("system.txt", facts)?;
        let messages = json!([{"role": "system", "content": system}, {"role": "user", "content": content}]);
        let mut body =
            json!({"model": self.setup().model, "messages": messages, "temperature": 0.1, "max_tokens": 1200});
        if self.setup().schema {
            body["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "verdict", "schema": rubric.schema()}});
        }
        let mut attempts = 0..self.judging.judge_retries;
        loop {
            let answer = self.post(&body).inspect(|answer| log.push(json!({"prompt": prompt, "answer": answer})));
            match (answer.and_then(|answer| rubric.read(&answer)), attempts.next()) {
                (Err(error), Some(attempt)) if !error.is::<Refusal>() => {
                    std::thread::sleep(Duration::from_millis(500 << attempt.min(5)));
                }
                (verdict, _) => return verdict,
            }
        }
    }

    fn post(&self, body: &Value) -> Result<String> {
        let request = self.client.post(self.url.clone()).bearer_auth(&self.judging.judge_api_key);
        let request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
        let answer = http_client::block_on(async {
            let response = request.send().await.map_err(root_of)?;
            Ok((response.status().as_u16(), http_client::text(response).await?))
        });
        let origin = self.url.origin().ascii_serialization();
        let (status, text) = answer.map_err(|cause: String| anyhow!("cannot reach the judge at {origin}: {cause}"))?;
        let body = format!("{text:.300}");
        match status {
            200..300 => {}
            408 | 429 | 500.. => bail!("the judge answered HTTP {status}: {body}"),
            _ => bail!(Refusal { status, body }),
        }
        let reply: Value = serde_json::from_str(&text).unwrap_or_default();
        let answer = reply["choices"][0]["message"]["content"].as_str().map(String::from);
        answer.with_context(|| format!("the judge's reply is no chat completion: {body:?}"))
    }
}
