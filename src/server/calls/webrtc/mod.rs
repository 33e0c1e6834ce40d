//! WebRTC, as OpenAI's clients use it: an offer by HTTP, Opus on an audio track, and events on a data channel.
//!
//! The server is ICE-lite: it names one address, and sends only to those that a caller has reached it from. `port` deals
//! the datagrams of that address to the calls, and each `peer` is an actor around str0m.

mod inbox;
mod opus;
mod peer;
mod port;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::http::{StatusCode, header};
use actix_web::web::{self, Bytes};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use futures_util::stream;
use multer::Multipart;
use str0m::change::SdpOffer;
use str0m::{Candidate, IceCreds, Rtc};

use crate::protocol::{Code, Dialect, Error, Message, SettingsPatch, Wire};
use crate::server::State;
use crate::server::access::Caller;
use crate::server::handshake::Handshake;
use crate::server::http::{parse, read_body};
use crate::server::refusal::Refusal;
use crate::server::watchdog::local_address;
use crate::session::{Call, random_bytes};
use crate::text::hex;
use peer::{MAX_EVENT_BYTES, Peer};
pub use port::Port;

/// A browser's offer with video has about 6 kB.
const MAX_OFFER_BYTES: usize = 64 << 10;
/// Packets are taken as they come while they are in order. One that is missing is waited for this long, and then
/// concealed, so a clean line adds no delay.
const JITTER: Duration = Duration::from_millis(80);

pub async fn answer(
    caller: Caller,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    let (line, warm) = (state.take_line(caller.tenant)?, state.warm()?);
    let closed = "this server takes no WebRTC calls: webrtc.enabled is false, or its UDP port was in use";
    let port = warm.webrtc.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "not_found", closed))?;
    let (offer, patch) = read_request(&request, read_body(&request, payload, &state).await?, &state).await?;
    let unreachable = || Error::new(Code::Engine, "the server cannot tell its own address; set webrtc.public_address");
    let address = port.address(local_address(&request)).ok_or_else(unreachable)?;
    // Those that str0m makes could be foretold from another call's.
    let random_token = || random_bytes::<16>().map(|bytes| hex(&bytes));
    let credentials = IceCreds { ufrag: random_token()?, pass: random_token()? };
    let mut rtc = Rtc::builder()
        .set_ice_lite(true)
        .set_local_ice_credentials(credentials.clone())
        .clear_codecs()
        .enable_opus(true, false)
        .set_reordering_timeout_audio(Some(JITTER))
        .set_sctp_max_buffered_amount(2 * MAX_EVENT_BYTES)
        .build(Instant::now());
    rtc.add_local_candidate(Candidate::host(address, "udp").map_err(|_| unreachable())?);
    let answer = accept(&mut rtc, &offer)?;

    let handshake = Handshake::read(&request);
    let dialect = if request.path() == "/v1/realtime" { Dialect::Beta } else { handshake.call_dialect() };
    let wire = Wire { dialect, extensions: handshake.extensions, server: warm.facts };
    let settings = handshake.settings(wire.default_settings()).patched(caller.settings).patched(patch);
    let id: Arc<str> = format!("rtc_{}", random_token()?).into();
    let session =
        warm.sessions.open_call(caller.tenant, settings, Call { id: Arc::clone(&id), format: opus::OUTPUT }).await?;
    Peer::start(rtc, port.listen(credentials.ufrag, address), session, (wire, &state.config), line)?;
    let location = (header::LOCATION, format!("/v1/realtime/calls/{id}"));
    Ok(HttpResponse::Created().content_type("application/sdp").insert_header(location).body(answer))
}

fn invalid_offer(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Wire("invalid_offer"), format!("the SDP offer cannot be used: {:.300}", cause.to_string()))
        .at("sdp")
}

/// The offer alone, or a form with that and a session.
async fn read_request(request: &HttpRequest, body: Bytes, state: &State) -> Result<(Bytes, SettingsPatch), Error> {
    if !request.content_type().eq_ignore_ascii_case("multipart/form-data") {
        return Ok((body, SettingsPatch::default()));
    }
    let unreadable = |cause: multer::Error| Error::new(Code::InvalidValue, format!("the form cannot be read: {cause}"));
    let content_type = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let boundary = multer::parse_boundary(content_type.unwrap_or_default()).map_err(unreadable)?;
    let mut form = Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let (mut offer, mut patch, depth) = (None, SettingsPatch::default(), state.config.max_json_depth);
    for _ in 0..2 {
        let Some(field) = form.next_field().await.map_err(unreadable)? else { break };
        match (field.name().map(String::from).as_deref(), field.bytes().await.map_err(unreadable)?) {
            (Some("sdp"), bytes) => offer = Some(bytes),
            (Some("session"), bytes) => {
                let read = move |bytes: Bytes| {
                    Message::parse(&String::from_utf8_lossy(&bytes), Dialect::Ga, depth)?.secret_settings()
                };
                patch = parse(bytes, read).await?;
            }
            _ => return Err(Error::new(Code::InvalidValue, "the form's only fields are sdp and session")),
        }
    }
    Ok((offer.ok_or_else(|| invalid_offer("the form has no field sdp"))?, patch))
}

/// Gives the answer.
fn accept(rtc: &mut Rtc, offer: &[u8]) -> Result<String, Error> {
    if offer.len() > MAX_OFFER_BYTES {
        return Err(invalid_offer(format!("it is longer than {MAX_OFFER_BYTES} bytes")));
    }
    // A shell or a form often changes the ends of its lines, and drops the last.
    let offer: String =
        std::str::from_utf8(offer).map_err(invalid_offer)?.trim().lines().flat_map(|line| [line, "\r\n"]).collect();
    let answer = rtc.sdp_api().accept_offer(SdpOffer::from_sdp_string(&offer).map_err(invalid_offer)?);
    let answer = answer.map_err(invalid_offer)?.to_sdp_string();
    let has_opus = answer.to_lowercase().contains("opus/48000");
    if has_opus { Ok(answer) } else { Err(invalid_offer("it has no audio track with Opus")) }
}
