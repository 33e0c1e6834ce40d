//! Conversations: whose turn it is, what was said and what was heard.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::Stream;

use crate::config;
use crate::engine::Engine;
use crate::protocol::{Code, Error, Event, Request, Resume, Settings, Stamp};

/// A dialect's spelling of an event, as any number of messages. If a number is given, they carry it and the
/// ones after it. The session keeps the messages for replay and counts their bytes, but never reads them.
pub type Render = Box<dyn Fn(&Event, &Stamp, Option<u64>) -> Vec<String> + Send>;

/// Opens sessions and finds them again.
#[derive(Clone)]
pub struct Sessions {}

impl Sessions {
    /// Needs a running actix system.
    pub fn new(_engine: Engine, _config: config::Session) -> Self {
        Self {}
    }

    /// Starts a session on the caller's thread. Its first event is [`Event::Created`].
    pub async fn open(&self, _settings: Settings, _render: Render) -> Result<(Commands, Outputs), Error> {
        Err(Error::new(Code::Unsupported, "sessions are not built in yet"))
    }

    /// Attaches to a resumable session, which keeps its own [`Render`]. The first event is [`Event::Resumed`].
    pub async fn resume(&self, _resume: Resume) -> Result<(Commands, Outputs), Error> {
        Err(Error::new(Code::Unsupported, "sessions are not built in yet"))
    }
}

/// A socket's way into its session.
#[derive(Clone)]
pub struct Commands {}

impl Commands {
    /// Waits while the session's input is full. Await each call before the next, to keep their order.
    /// Does nothing once the session has ended or another socket has taken it over.
    pub async fn send(&self, _request: Request) {}

    /// Changes the dialect for the answers to all later commands.
    pub fn render_with(&self, _render: Render) {}
}

/// What a socket must do, in order. Taking a message frees its room in the session's bounded output, so poll
/// only while the peer reads. Dropping this detaches the socket.
pub struct Outputs {}

#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    Message(String),
    /// Close the socket, giving this reason. Nothing follows.
    Close(String),
}

impl Stream for Outputs {
    type Item = Output;

    fn poll_next(self: Pin<&mut Self>, _context: &mut Context<'_>) -> Poll<Option<Output>> {
        Poll::Ready(None)
    }
}
