//! Cuts the connection of a peer that has died or stopped reading.
//!
//! A WebSocket actor runs only while its peer reads, so it cannot do this for itself.

use std::any::Any;
use std::cell::Cell;
use std::net::Shutdown;
use std::rc::Rc;
use std::time::{Duration, Instant};

use actix_web::HttpRequest;
use actix_web::dev::Extensions;
use actix_web::rt::net::TcpStream;
use socket2::{SockRef, Socket};

pub fn on_connect(connection: &dyn Any, data: &mut Extensions) {
    if let Some(stream) = connection.downcast_ref::<TcpStream>() {
        // Events are small, and each is wanted at once.
        stream.set_nodelay(true).ok();
        data.insert(SockRef::from(stream).try_clone().ok().map(Rc::new));
    }
}

/// Gives the cell in which to note each sign of life.
pub fn watch(request: &HttpRequest, timeout: Duration) -> Rc<Cell<Instant>> {
    let last_heard = Rc::new(Cell::new(Instant::now()));
    if let Some(Some(socket)) = request.conn_data::<Option<Rc<Socket>>>() {
        let (socket, last_heard, peer) = (Rc::downgrade(socket), Rc::clone(&last_heard), request.peer_addr());
        actix_web::rt::spawn(async move {
            while let Some(left) = timeout.checked_sub(last_heard.get().elapsed()) {
                tokio::time::sleep(left).await;
            }
            if let Some(socket) = socket.upgrade() {
                tracing::warn!(?peer, "disconnected: nothing was read from the client for {timeout:?}");
                socket.shutdown(Shutdown::Both).ok();
            }
        });
    }
    last_heard
}
