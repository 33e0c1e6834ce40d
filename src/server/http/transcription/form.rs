//! Reads a multipart form as it arrives, and spools its file.

use std::cell::Cell;
use std::convert::Infallible;

use actix_web::HttpRequest;
use actix_web::http::{StatusCode, header};
use actix_web::web::{self, Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use multer::Multipart;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::engine::{SessionHandle, Tenant};
use crate::media::Spool;
use crate::protocol::{Code, Error};
use crate::server::State;
use crate::server::http::{convert, declared_length};
use crate::server::refusal::Refusal;

const MAX_FIELDS: usize = 256;
const MAX_TEXT_BYTES: usize = 16 << 10;
/// All that is not the file, with the few batches that are on their way to it.
const MAX_OTHER_BYTES: u64 = 4 << 20;
/// The parser searches all that it holds each time that it is given more, so it is not given a little at a time.
const BATCH_BYTES: usize = 256 << 10;
/// So much must arrive in each `server.peer_timeout_s`.
const LEAST_PROGRESS: u64 = 1 << 20;

pub struct Form {
    /// Its own name is never used.
    pub file: Spool,
    /// In order, with no `[]` after a name.
    pub fields: Vec<(String, String)>,
    /// A request is admitted before its file goes to disk, which bounds the room that all of them take.
    pub session: Option<SessionHandle>,
}

impl Form {
    pub async fn read(
        request: &HttpRequest,
        payload: web::Payload,
        state: &State,
        tenant: Tenant,
    ) -> Result<Self, Refusal> {
        check_length(declared_length(request).unwrap_or(0), state)?;
        let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let boundary = multer::parse_boundary(kind.unwrap_or_default()).map_err(invalid)?;
        // The parser takes all that is ready, so it is kept one batch behind the socket.
        let (sender, mut batches) = mpsc::channel(1);
        let batches = stream::poll_fn(move |cx| batches.poll_recv(cx)).map(Ok::<Bytes, Infallible>);
        let spooled = Cell::new(0);
        let parsing = Self::parse(Multipart::new(batches, boundary), &spooled, state, tenant);
        Ok(tokio::try_join!(receive(payload, sender, &spooled, state), parsing)?.1)
    }

    async fn parse(
        mut parts: Multipart<'_>,
        spooled: &Cell<u64>,
        state: &State,
        tenant: Tenant,
    ) -> Result<Self, Refusal> {
        let most_in_memory = state.config.max_message_bytes.get();
        let (mut file, mut fields, mut session) = (None, Vec::new(), None);
        for count in 0.. {
            let Some(mut field) = parts.next_field().await.map_err(invalid)? else { break };
            let name = field.name().unwrap_or_default().trim_end_matches("[]").to_owned();
            if count == MAX_FIELDS {
                return Err(invalid(format!("it may have {MAX_FIELDS} fields")).into());
            } else if name != "file" {
                let bytes = Some(field.bytes().await.map_err(invalid)?).filter(|bytes| bytes.len() <= MAX_TEXT_BYTES);
                let bytes = bytes.ok_or_else(|| invalid("any other field may be 16 KiB long"))?;
                fields.push((name, String::from_utf8_lossy(&bytes).into_owned()));
                continue;
            }
            let mut spool = Spool::new(most_in_memory);
            while let Some(bytes) = field.chunk().await.map_err(invalid)? {
                spooled.set(spooled.get() + bytes.len() as u64);
                if session.is_none() && spooled.get() > most_in_memory as u64 {
                    session = Some(state.admit_request(tenant).await?);
                }
                spool = convert(move || spool.append(&bytes)).await?.map_err(not_kept)?;
            }
            file = Some(spool);
        }
        Ok(Self { file: file.ok_or_else(|| invalid("there is none").at("file"))?, fields, session })
    }
}

async fn receive(
    mut payload: web::Payload,
    parser: mpsc::Sender<Bytes>,
    spooled: &Cell<u64>,
    state: &State,
) -> Result<(), Refusal> {
    let patience = state.config.peer_timeout();
    let too_slow = || {
        let message = format!("the body did not arrive whole, at a MiB or more in every {patience:?}");
        Refusal::new(StatusCode::REQUEST_TIMEOUT, "incomplete_body", message)
    };
    let (mut batch, mut received, mut deadline) = (BytesMut::new(), 0, Instant::now() + patience);
    while let Some(bytes) = timeout_at(deadline, payload.next()).await.map_err(|_| too_slow())? {
        let (bytes, before) = (bytes.map_err(|_| too_slow())?, received);
        received += bytes.len() as u64;
        check_length(received, state)?;
        if received - spooled.get() > MAX_OTHER_BYTES {
            return Err(invalid("all but the file may be 4 MiB long").into());
        }
        batch.extend_from_slice(&bytes);
        if batch.len() >= BATCH_BYTES {
            parser.send(batch.split().freeze()).await.ok();
        }
        if received / LEAST_PROGRESS > before / LEAST_PROGRESS {
            deadline = Instant::now() + patience;
        }
    }
    parser.send(batch.freeze()).await.ok();
    Ok(())
}

fn check_length(bytes: u64, state: &State) -> Result<(), Error> {
    let limit = state.max_upload_bytes;
    let message = || format!("an upload may be {limit} bytes long at most (server.max_upload_bytes)");
    if bytes > limit { Err(Error::new(Code::Wire("event_too_large"), message())) } else { Ok(()) }
}

fn invalid(why: impl ToString) -> Error {
    let why = why.to_string();
    Error::new(Code::InvalidValue, format!("the body must be multipart/form-data with a `file`: {why:.200}"))
}

fn not_kept(cause: std::io::Error) -> Error {
    tracing::warn!("cannot keep an upload in {}: {cause}", std::env::temp_dir().display());
    Error::new(Code::Engine, format!("the server cannot write the upload to a temporary file: {}", cause.kind()))
}
