//! The two bounded ways between a socket and its session.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use actix::{Addr, Recipient};
use futures_util::Stream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::buffer::{AppendBuffer, Incoming};
use super::compiler::Compiler;
use crate::protocol::{Command, Event, Request, SettingsPatch, Stamp};

/// Every message counts as this much more than its bytes, so that small ones are bounded too.
const OVERHEAD: usize = 256;
/// Places for the messages that end a session, which have to get through when nothing else does.
const LAST_WORDS: usize = 32;

/// A dialect's spelling of an event, as any number of messages. If a number is given, they carry it and the
/// ones after it. The session keeps the messages for replay and counts their bytes, but never reads them.
pub type Render = Box<dyn Fn(&Event, &Stamp, Option<u64>) -> Vec<String> + Send>;

#[derive(actix::Message)]
#[rtype(result = "()")]
pub enum FromSocket {
    Render(Render),
    Announce(Box<Event>),
    Detached { generation: u64 },
}

/// A socket's way into its session.
#[derive(Clone)]
pub struct Commands {
    pub(super) buffer: Addr<AppendBuffer>,
    pub(super) session: Recipient<FromSocket>,
    pub(super) room: Arc<Semaphore>,
    pub(super) capacity: u32,
    pub(super) generation: u64,
    pub(super) compiler: Compiler,
}

impl Commands {
    /// Waits while the session's input is full. Await each call before the next, to keep their order.
    /// Does nothing once the session has ended or another socket has taken it over.
    pub async fn send(&self, request: Request, bytes: usize) {
        self.compiler.compile_for(&request.command).await;
        let size = u32::try_from(bytes + OVERHEAD).unwrap_or(u32::MAX).min(self.capacity);
        if let Ok(room) = Arc::clone(&self.room).acquire_many_owned(size).await {
            self.buffer.do_send(Incoming { request, room: Some(room), generation: self.generation });
        }
    }

    /// Has the session publish what only a call's transport knows.
    pub fn announce(&self, event: Event) {
        self.session.do_send(FromSocket::Announce(event.into()));
    }

    /// Changes the dialect for all later commands. It happens once, so it takes no room.
    pub fn adopt(&self, render: Render, defaults: SettingsPatch) {
        let request = Request { event_id: None, command: Command::Adopt(defaults.into()) };
        self.buffer.do_send(Incoming { request, room: None, generation: self.generation });
        self.session.do_send(FromSocket::Render(render));
    }
}

#[derive(Debug, PartialEq)]
pub enum Output {
    Message(Arc<str>),
    /// From a session that has no [`Render`].
    Event(Box<Event>, Stamp),
    /// Close the socket, giving this reason. Nothing follows.
    Close(String),
}

impl Output {
    fn bytes(&self) -> usize {
        match self {
            Self::Message(text) => text.len(),
            Self::Event(event, _) => match &**event {
                Event::Audio(delta) => delta.audio.len(),
                Event::Text { delta, .. } => delta.len(),
                _ => 0,
            },
            Self::Close(_) => 0,
        }
    }
}

/// The session's end of [`Outputs`].
pub struct Outlet {
    sender: mpsc::Sender<(Output, Option<OwnedSemaphorePermit>)>,
    room: Arc<Semaphore>,
    capacity: u32,
}

impl Outlet {
    pub fn new(capacity: u32, session: Recipient<FromSocket>, generation: u64) -> (Self, Outputs) {
        let (sender, receiver) = mpsc::channel(capacity as usize / OVERHEAD + LAST_WORDS);
        let outlet = Self { sender, room: Arc::new(Semaphore::new(capacity as usize)), capacity };
        (outlet, Outputs { receiver, session, generation })
    }

    /// Says whether there was room.
    pub fn send(&self, output: Output) -> bool {
        let size = u32::try_from(output.bytes() + OVERHEAD).unwrap_or(u32::MAX).min(self.capacity);
        let Ok(room) = Arc::clone(&self.room).try_acquire_many_owned(size) else { return false };
        // It fails only if the socket has gone, which the session is about to be told.
        self.sender.try_send((output, Some(room))).ok();
        true
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn close(self, last_words: Vec<Output>, reason: &str) {
        for output in last_words.into_iter().chain([Output::Close(reason.into())]) {
            self.sender.try_send((output, None)).ok();
        }
    }
}

/// What a socket must do, in order. Taking a message frees its room in the session's bounded output, so poll
/// only while the peer reads. Dropping this detaches the socket.
pub struct Outputs {
    receiver: mpsc::Receiver<(Output, Option<OwnedSemaphorePermit>)>,
    session: Recipient<FromSocket>,
    generation: u64,
}

impl Stream for Outputs {
    type Item = Output;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Output>> {
        self.receiver.poll_recv(context).map(|taken| taken.map(|(output, _room)| output))
    }
}

impl Drop for Outputs {
    fn drop(&mut self) {
        self.session.do_send(FromSocket::Detached { generation: self.generation });
    }
}
