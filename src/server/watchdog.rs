//! Cuts the connection of a peer that has died or stopped reading.
//!
//! A WebSocket actor runs only while its peer reads, so it cannot do this for itself.

use std::any::Any;
use std::cell::Cell;
use std::net::{Shutdown, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::HttpRequest;
use actix_web::dev::Extensions;
use actix_web::rt::net::TcpStream;
use socket2::{SockRef, Socket};
use tokio::task::JoinHandle;

use crate::metrics::METRICS;

pub fn on_connect(connection: &dyn Any, data: &mut Extensions) {
    let encrypted = connection.downcast_ref::<TlsStream<TcpStream>>().map(|stream| stream.get_ref().0);
    if let Some(stream) = encrypted.or(connection.downcast_ref()) {
        // Events are small, and each is wanted at once.
        stream.set_nodelay(true).ok();
        data.insert(SockRef::from(stream).try_clone().ok().map(Rc::new));
    }
}

/// The server's end of a request's connection.
pub fn local_address(request: &HttpRequest) -> Option<SocketAddr> {
    request.conn_data::<Option<Rc<Socket>>>()?.as_ref()?.local_addr().ok()?.as_socket()
}

/// Watches one connection until it is dropped.
pub struct Watchdog {
    last_heard: Rc<Cell<Instant>>,
    task: JoinHandle<()>,
}

impl Watchdog {
    pub fn start(request: &HttpRequest, timeout: Duration) -> Self {
        let socket = request.conn_data::<Option<Rc<Socket>>>().and_then(Option::as_ref).map(Rc::downgrade);
        let (last_heard, peer) = (Rc::new(Cell::new(Instant::now())), request.peer_addr());
        let heard = Rc::clone(&last_heard);
        let task = actix_web::rt::spawn(async move {
            while let Some(left) = timeout.checked_sub(heard.get().elapsed()) {
                tokio::time::sleep(left).await;
            }
            if let Some(socket) = socket.and_then(|socket| socket.upgrade()) {
                METRICS.refusals.of("peer_timeout").inc();
                tracing::warn!(?peer, "disconnected: nothing was read from the client for {timeout:?}");
                socket.shutdown(Shutdown::Both).ok();
            }
        });
        Self { last_heard, task }
    }

    /// Notes a sign of life.
    pub fn reset(&self) {
        self.last_heard.set(Instant::now());
    }
}

impl Drop for Watchdog {
    /// A task that slept on would pin its part of the heap for a whole timeout after each dropped call.
    fn drop(&mut self) {
        self.task.abort();
    }
}
