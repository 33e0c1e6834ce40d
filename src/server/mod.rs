//! The HTTP server: its routes, the socket behind every conversation, and its life from start to stop.

mod access;
mod calls;
mod console;
mod handshake;
mod http;
mod message;
mod refusal;
mod secrets;
mod socket;
mod state;
mod status;
mod throttle;
mod tls;
mod trimming;
mod watchdog;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::{App, HttpResponse, HttpServer, middleware, web};
use anyhow::{Context, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};

use crate::compute::heap;
use crate::config::{self, Config};
use crate::engine::Engine;
use crate::metrics::METRICS;
use crate::models::smart_turn;
use crate::pool::{self, Priority};
use crate::protocol::{RANDOM_WEIGHTS, ServerFacts};
use crate::session::{Archive, Sessions};
use refusal::Refusal;
use state::{Phase, State, Warm};

/// This long is left for failed responses and close frames to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Takes the port at once, loads the models, and serves until it is told to stop.
pub async fn serve(config: Config) -> anyhow::Result<()> {
    heap::limit_slack();
    #[cfg(target_os = "linux")]
    allow_all_descriptors();
    let (announce, phase) = watch::channel(Phase::Loading);
    let (archive, twilio) =
        (Archive::open(&config.recording)?, calls::Twilio::new(&config.twilio)?.map(web::Data::new));
    let state = web::Data::new(State::new(&config, phase));
    let trimming = trimming::keep_heap_trimmed(state.clone());
    let app = move || {
        App::new()
            .app_data(state.clone())
            .wrap(middleware::from_fn(access::screen_pages))
            .route("/v1/realtime", web::get().to(socket::upgrade))
            .route("/v1/duplex", web::get().to(socket::upgrade))
            .route(handshake::VIDEO_CHAT, web::get().to(socket::upgrade))
            .configure(|routes| calls::routes(routes, twilio.clone()))
            .configure(http::routes)
            .configure(status::routes)
            .configure(console::routes)
            .default_service(web::to(not_found))
    };
    // Unless a half-closed connection counts as gone, a request whose client has left is computed to its end.
    let server = HttpServer::new(app).on_connect(watchdog::on_connect).h1_allow_half_closed(false);
    let server = server.disable_signals().shutdown_timeout(LAST_WORDS.as_secs());
    let (addresses, config::Server { host, port, .. }) = (addresses(&config.server)?, &config.server);
    let (server, s) = match tls::load(&config.server)? {
        Some(tls) => (server.bind_rustls_0_23(&addresses[..], tls), "s"),
        None => (server.bind(&addresses[..]), ""),
    };
    let server = server.with_context(|| format!("cannot listen on {host}:{port}"))?;
    let address = server.addrs()[0];
    let webrtc = calls::Port::open(&config.webrtc, address)?;
    let (mut signals, server) = (Signals::new()?, server.run());
    let (handle, mut server) = (server.handle(), actix_web::rt::spawn(server));

    // Not on the runtime's blocking pool, which would keep Ctrl-C waiting for a download.
    let (loaded, engine) = oneshot::channel();
    let to_load = config.clone();
    std::thread::spawn(move || loaded.send(Engine::start(&to_load)).is_ok());
    let engine = tokio::select! {
        stopped = &mut server => return Ok(stopped??),
        () = signals.next() => return Ok(()),
        engine = engine => engine.context("loading the models failed")??,
    };
    pool::spawn(Priority::Bulk, smart_turn::load);
    let warm = Warm {
        facts: facts(&config, &engine),
        sessions: Sessions::new(engine.clone(), config.session, archive),
        webrtc,
    };
    announce.send_replace(Phase::Serving(warm.clone()));
    actix_web::rt::spawn(trimming);
    println!("Antiphon is ready at ws{s}://{address}/v1/realtime, with a console at http{s}://{address}/");
    tokio::select! {
        stopped = &mut server => return Ok(stopped??),
        () = signals.next() => {}
        cause = engine.lost() => {
            tokio::time::sleep(LAST_WORDS).await;
            anyhow::bail!("{cause}, and cannot be used again until the server is restarted");
        }
    }

    // It goes on listening meanwhile, so that probes and newcomers are told why.
    tokio::select! {
        () = drain(&warm, &announce, Duration::from_secs(config.server.drain_s.into())) => {}
        () = signals.next() => drain(&warm, &announce, Duration::ZERO).await,
    }
    handle.stop(true).await;
    Ok(())
}

/// A session takes two, so the usual soft limit of 1,024 is too low for a GPU's callers.
#[cfg(target_os = "linux")]
fn allow_all_descriptors() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
}

/// Where to listen, if it is safe to.
fn addresses(config: &config::Server) -> anyhow::Result<Vec<SocketAddr>> {
    let config::Server { host, port, api_keys, allow_anonymous, tls_cert, .. } = config;
    let found = (host.as_str(), *port).to_socket_addrs().with_context(|| format!("cannot listen on {host}:{port}"))?;
    let addresses: Vec<SocketAddr> = found.collect();
    let is_exposed = addresses.iter().any(|address| !address.ip().to_canonical().is_loopback());
    ensure!(
        !is_exposed || !api_keys.is_empty() || *allow_anonymous,
        "on {host} other machines could use the server, and it has no API key; \
        set {} or server.api_keys, or pass --allow-anonymous",
        config::KEYS_VARIABLE
    );
    if is_exposed && tls_cert.is_empty() {
        tracing::warn!("keys and speech cross the network unencrypted, unless a proxy in front of the server adds TLS");
    }
    Ok(addresses)
}

fn facts(config: &Config, engine: &Engine) -> Arc<ServerFacts> {
    let capabilities = engine.capabilities();
    let model = capabilities.thinker_model.as_ref().unwrap_or(&capabilities.hearing_model);
    Arc::new(ServerFacts {
        model: format!("{model}{}", if config.compute.random_weights { RANDOM_WEIGHTS } else { "" }),
        max_sessions: config.server.max_sessions,
        unit_ms: config.session.unit_ms.max(capabilities.duplex.map_or(0, |model| model.period.as_millis() as u32)),
        strict_packets: config.session.strict_packets,
        can_reply: capabilities.thinker_model.is_some(),
        can_see: capabilities.max_pictures > 0,
        is_duplex: capabilities.duplex.is_some(),
        is_always_duplex: capabilities.only_converses(),
    })
}

async fn drain(warm: &Warm, announce: &watch::Sender<Phase>, grace: Duration) {
    tracing::info!("stopping; replies have {grace:?} to finish");
    let (sessions, deadline) = (&warm.sessions, Instant::now() + grace);
    announce.send_replace(Phase::Draining(warm.clone(), deadline));
    sessions.wind_down(deadline);
    let all_closed = async {
        // A request may still be encoding its file when its session has gone.
        let recordings = METRICS.actors.of("recording");
        while METRICS.connections.get() + recordings.get() > 0
            || sessions.engine.survey().await.is_some_and(|open| open > 0)
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout_at((deadline + LAST_WORDS).into(), all_closed).await.ok();
}

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

async fn not_found() -> Result<HttpResponse, Refusal> {
    let message = "there is no such route; conversations are WebSockets at /v1/realtime";
    Err(Refusal::new(StatusCode::NOT_FOUND, "not_found", message))
}
