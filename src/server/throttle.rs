//! Bounds what a socket's frames can cost: the memory of those that wait or are unfinished, and how fast they come.

use std::cell::Cell;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use actix_http::error::PayloadError;
use actix_web::web::{Bytes, Payload};
use futures_util::{Stream, StreamExt, stream};

use crate::config;

/// A client may be this far ahead of its rate.
const BURST: Duration = Duration::from_secs(1);

pub struct Throttle {
    /// The bytes that have arrived since the last whole frame.
    unframed: Cell<usize>,
    max_unframed: usize,
    /// The codec has just given a frame, and may hold more.
    has_backlog: Cell<bool>,
    /// The socket is busy with an earlier message, and wants no more bytes.
    is_paused: Cell<bool>,
    /// Who to wake when it does.
    reader: Cell<Option<Waker>>,
    /// When the frames so far would all have been allowed, at a steady rate.
    paid_up: Cell<Instant>,
    frame_cost: Duration,
}

impl Throttle {
    pub fn new(config: &config::Server) -> Rc<Self> {
        Rc::new(Self {
            unframed: Cell::new(0),
            max_unframed: config.max_message_bytes.get().max(1 << 20).saturating_mul(2),
            has_backlog: Cell::new(false),
            is_paused: Cell::new(false),
            reader: Cell::new(None),
            paid_up: Cell::new(Instant::now()),
            frame_cost: Duration::from_secs(1) / config.max_events_per_s.get(),
        })
    }

    /// Notes a frame, whole or broken, and gives the bytes that arrived since the one before.
    pub fn framed(&self) -> usize {
        self.paid_up.set(self.paid_up.get().max(Instant::now()) + self.frame_cost);
        self.has_backlog.set(true);
        self.unframed.take()
    }

    pub fn pause(&self) {
        self.is_paused.set(true);
    }

    pub fn resume(&self) {
        self.is_paused.set(false);
        self.reader.take().into_iter().for_each(Waker::wake);
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.get()
    }

    /// It is the bytes that wait, and not the actor, so that a client which is held back is still written to.
    pub fn govern(self: Rc<Self>, mut payload: Payload) -> impl Stream<Item = Result<Bytes, PayloadError>> {
        // The codec takes every byte that it can before each frame. It gets none until it has run out of frames.
        let throttle = Rc::clone(&self);
        let wanted = stream::poll_fn(move |task| {
            if throttle.has_backlog.take() {
                task.waker().wake_by_ref();
                return Poll::Pending;
            } else if throttle.is_paused() {
                throttle.reader.set(Some(task.waker().clone()));
                return Poll::Pending;
            }
            payload.poll_next_unpin(task)
        });
        wanted.then(move |bytes| {
            let throttle = Rc::clone(&self);
            async move {
                let debt = throttle.paid_up.get().saturating_duration_since(Instant::now());
                if debt > BURST {
                    tokio::time::sleep(debt - BURST).await;
                }
                // The codec buffers a whole frame before it looks at its size.
                throttle.unframed.update(|unframed| unframed + bytes.as_ref().map_or(0, Bytes::len));
                if throttle.unframed.get() > throttle.max_unframed { Err(PayloadError::Overflow) } else { bytes }
            }
        })
    }
}
