//! The one UDP port of all calls. A call's first datagrams name it by its ICE username, and the rest by their source.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use actix::Arbiter;
use anyhow::{Context, Result};
use str0m::ice::StunMessage;
use tokio::sync::mpsc;

use crate::config;

/// Several seconds of sound. Past this a call loses datagrams, as it would on the network.
const MAX_WAITING: usize = 256;
/// A browser tries each of its interfaces.
const MAX_SOURCES: usize = 32;
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;

pub type Datagram = (SocketAddr, Vec<u8>);

#[derive(Clone)]
pub struct Port {
    socket: Arc<UdpSocket>,
    local: SocketAddr,
    public: Option<SocketAddr>,
    /// The calls that are open bound it.
    routes: mpsc::UnboundedSender<(Route, mpsc::Sender<Datagram>)>,
}

#[derive(PartialEq, Eq, Hash)]
enum Route {
    Username(String),
    Source(SocketAddr),
}

/// One call's use of the port.
pub struct Link {
    port: Port,
    /// As the caller was told it.
    pub address: SocketAddr,
    inlet: mpsc::Sender<Datagram>,
    sources: Vec<SocketAddr>,
}

impl Port {
    /// `None` if WebRTC is off, or if the port that it takes by default is not free.
    pub fn open(config: &config::Webrtc, http: SocketAddr) -> Result<Option<Self>> {
        let local = SocketAddr::new(http.ip(), if config.port == 0 { http.port() } else { config.port });
        let bound = config.enabled.then(|| UdpSocket::bind(local)).transpose();
        let socket = match bound.with_context(|| format!("cannot listen for WebRTC on UDP {local}")) {
            Ok(Some(socket)) => socket,
            Ok(None) => return Ok(None),
            Err(cause) if config.port == 0 => {
                return Ok(None).inspect(|_| tracing::warn!("{cause:#}; set webrtc.port"));
            }
            Err(cause) => return Err(cause),
        };
        socket.set_nonblocking(true)?;
        socket2::SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER_BYTES).ok();
        let ((routes, changes), reader) = (mpsc::unbounded_channel(), socket.try_clone()?);
        Arbiter::new().spawn(async {
            deal(reader, changes).await.unwrap_or_else(|cause| tracing::error!("WebRTC has stopped: {cause}"));
        });
        let public = config.public_address(local.port()).map_err(anyhow::Error::msg)?;
        Ok(Some(Self { socket: socket.into(), local, public, routes }))
    }

    /// For a caller whose request came to this address.
    pub fn address(&self, reached: Option<SocketAddr>) -> Option<SocketAddr> {
        self.public.or(reached.map(|reached| SocketAddr::new(reached.ip().to_canonical(), self.local.port())))
    }

    pub fn listen(self, username: String, address: SocketAddr) -> (Link, mpsc::Receiver<Datagram>) {
        let (inlet, datagrams) = mpsc::channel(MAX_WAITING);
        self.routes.send((Route::Username(username), inlet.clone())).ok();
        (Link { port: self, address, inlet, sources: Vec::new() }, datagrams)
    }
}

impl Link {
    /// A datagram from here has proved that it belongs to the call.
    pub fn trust(&mut self, source: SocketAddr) {
        if !self.sources.contains(&source) && self.sources.len() < MAX_SOURCES {
            self.sources.push(source);
            self.port.routes.send((Route::Source(source), self.inlet.clone())).ok();
        }
    }

    /// A datagram that finds the socket full is lost, like any other.
    pub fn send(&self, datagram: &[u8], mut to: SocketAddr) {
        if let (IpAddr::V4(ip), true) = (to.ip(), self.port.local.is_ipv6()) {
            to.set_ip(ip.to_ipv6_mapped().into());
        }
        self.port.socket.send_to(datagram, to).ok();
    }
}

async fn deal(
    socket: UdpSocket,
    mut changes: mpsc::UnboundedReceiver<(Route, mpsc::Sender<Datagram>)>,
) -> std::io::Result<()> {
    let (socket, mut buffer) = (tokio::net::UdpSocket::from_std(socket)?, [0; 2048]);
    let mut routes = HashMap::<Route, mpsc::Sender<Datagram>>::new();
    loop {
        tokio::select! {
            // A call trusts a source before it answers that, so its route is there for what the source sends next.
            biased;
            change = changes.recv() => {
                let Some((route, call)) = change else { return Ok(()) };
                routes.retain(|_, call| !call.is_closed());
                routes.insert(route, call);
            }
            received = socket.recv_from(&mut buffer) => {
                let Ok((length, mut source)) = received else { continue };
                source.set_ip(source.ip().to_canonical());
                let datagram = &buffer[..length];
                // As RFC 7983 tells STUN from DTLS and RTP.
                let stun = matches!(datagram, [0..=3, ..]).then(|| StunMessage::parse(datagram).ok()).flatten();
                let username = stun.and_then(|stun| Some(Route::Username(stun.split_username()?.0.into())));
                if let Some(call) = routes.get(&username.unwrap_or(Route::Source(source))) {
                    call.try_send((source, datagram.into())).ok();
                }
            }
        }
    }
}
