//! A client for any server that speaks OpenAI's Realtime API.

mod call;
mod line;
mod player;
mod screening;
mod turn;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use crate::media::{Encoding, Picture};
use crate::protocol::RANDOM_WEIGHTS;
pub use call::{Call, PACKET};
pub use line::Line;
pub use player::Player;
pub use screening::{FRAME_RATE, Screening};
pub use turn::{Answer, check_status};

/// The one PCM rate that every Realtime server takes.
pub const RATE: u32 = 24_000;
/// How long a server may stay silent while an answer is due.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, clap::Args)]
pub struct Server {
    /// The server's Realtime endpoint
    #[arg(long, alias = "base-url", default_value = "ws://127.0.0.1:8000/v1/realtime")]
    pub url: String,
    /// Sent as a bearer token, for servers that want one
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
}

pub struct Connection {
    socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    /// Known once the session has been set up.
    pub has_random_weights: bool,
}

impl Server {
    /// Without the parts that may hold a secret, for a report that is passed on.
    pub fn public_url(&self) -> String {
        url::Url::parse(&self.url).map_or(String::new(), |url| {
            format!("{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath])
        })
    }

    pub async fn open(&self) -> Result<Connection> {
        let url = self.public_url();
        let mut request =
            self.url.as_str().into_client_request().with_context(|| format!("{} is not a WebSocket URL", self.url))?;
        if let Some(key) = &self.api_key {
            request.headers_mut().insert("Authorization", format!("Bearer {key}").parse().context("bad API key")?);
        }
        let connecting = tokio_tungstenite::connect_async_with_config(request, None, true);
        let connected = match tokio::time::timeout(PATIENCE, connecting).await {
            Ok(Err(Error::Http(refusal))) => {
                let body = serde_json::from_slice(refusal.body().as_deref().unwrap_or_default());
                let why = body.map_or_else(|_| anyhow!("it gave no reason"), |body| server_error(&body));
                return Err(why.context(format!("{url} answered {}", refusal.status())));
            }
            connected => connected.map_err(anyhow::Error::from).and_then(|result| Ok(result?)),
        };
        let (socket, _) = connected.with_context(|| format!("cannot connect to {url}; is a server running there?"))?;
        Ok(Connection { socket, has_random_weights: false })
    }

    /// Opens a session, and waits until these settings are in force. `turn_detection` may be null.
    pub async fn connect(&self, mut session: Value, turn_detection: Value) -> Result<Connection> {
        let mut connection = self.open().await?;
        session["type"] = "realtime".into();
        session["audio"]["input"]["turn_detection"] = turn_detection;
        // A refusal is followed by a close, so the reason has to be read even if this can no longer be sent.
        let sent = connection.send(json!({"type": "session.update", "session": session})).await;
        let mut event = connection.expect().await?;
        while event["type"] != "session.updated" {
            event = connection.expect().await?;
        }
        connection.has_random_weights =
            event["session"]["model"].as_str().is_some_and(|name| name.ends_with(RANDOM_WEIGHTS));
        sent.map(|()| connection)
    }
}

impl Connection {
    pub async fn send(&mut self, event: Value) -> Result<()> {
        let sent = tokio::time::timeout(PATIENCE, self.socket.send(Message::text(event.to_string()))).await;
        sent.context("the server has stopped reading")?.context("the connection broke")
    }

    pub async fn append(&mut self, samples: &[f32]) -> Result<()> {
        self.append_bytes(&Encoding::Pcm16.encode(samples)).await
    }

    async fn append_bytes(&mut self, audio: &[u8]) -> Result<()> {
        self.send(json!({"type": "input_audio_buffer.append", "audio": STANDARD.encode(audio)})).await
    }

    /// The server may have closed its side already.
    pub async fn hang_up(mut self) {
        tokio::time::timeout(Duration::from_secs(1), self.socket.close(None)).await.ok();
    }

    pub async fn commit_and_ask(&mut self) -> Result<()> {
        self.send(json!({"type": "input_audio_buffer.commit"})).await?;
        self.send(json!({"type": "response.create"})).await
    }

    pub async fn truncate(&mut self, item_id: &Value, played: Duration) -> Result<()> {
        let (kind, audio_end_ms) = ("conversation.item.truncate", played.as_millis() as u64);
        self.send(json!({"type": kind, "item_id": item_id, "content_index": 0, "audio_end_ms": audio_end_ms})).await
    }

    /// The next event, unless `deadline` comes first.
    pub async fn next_event(&mut self, deadline: Instant) -> Result<Option<Value>> {
        loop {
            let Ok(message) = tokio::time::timeout_at(deadline.into(), self.socket.next()).await else {
                return Ok(None);
            };
            match message.transpose().context("the connection broke")? {
                Some(Message::Text(text)) => {
                    return serde_json::from_str(&text).map(Some).context("the server sent something that is not JSON");
                }
                None | Some(Message::Close(_)) => bail!("the server closed the connection"),
                Some(_) => {}
            }
        }
    }

    /// The same, but an `error` event is an error.
    pub async fn receive(&mut self, deadline: Instant) -> Result<Option<Value>> {
        match self.next_event(deadline).await? {
            Some(event) if event["type"] == "error" => Err(server_error(&event)),
            event => Ok(event),
        }
    }

    async fn expect(&mut self) -> Result<Value> {
        self.receive(Instant::now() + PATIENCE)
            .await?
            .ok_or_else(|| anyhow!("the server said nothing for {PATIENCE:?}"))
    }

    async fn add_item(&mut self, role: &str, part: Value) -> Result<()> {
        let item = json!({"type": "message", "role": role, "content": [part]});
        self.send(json!({"type": "conversation.item.create", "item": item})).await
    }

    pub async fn show(&mut self, picture: &Picture) -> Result<()> {
        self.add_item("user", json!({"type": "input_image", "image_url": picture.data_url()})).await
    }

    pub async fn add_exchange(&mut self, question: &str, answer: &str) -> Result<()> {
        self.add_item("user", json!({"type": "input_text", "text": question})).await?;
        self.add_item("assistant", json!({"type": "output_text", "text": answer})).await
    }

    pub async fn say(&mut self, text: &str) -> Result<()> {
        self.add_item("user", json!({"type": "input_text", "text": text})).await?;
        self.send(json!({"type": "response.create"})).await
    }
}

pub fn server_error(event: &Value) -> anyhow::Error {
    let message = event["error"]["message"].as_str().or(event["error"].as_str());
    anyhow!("the server says: {}", message.map_or_else(|| event.to_string(), String::from))
}

pub fn length(samples: usize) -> Duration {
    Duration::from_secs_f64(samples as f64 / f64::from(RATE))
}

fn delta_bytes(event: &Value) -> Result<Vec<u8>> {
    STANDARD.decode(event["delta"].as_str().unwrap_or_default()).context("the server's audio is not base64")
}

fn delta_samples(event: &Value) -> Result<Vec<f32>> {
    Ok(Encoding::Pcm16.decode(&delta_bytes(event)?)?)
}
