//! What a caller has sent, on its way to the session. Neither a data channel nor a track can be told to wait, so this
//! queue takes up the slack, and a caller who overfills it is cut off.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::web::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::config;
use crate::protocol::{Code, Command, Dialect, Error, Reading, Request};
use crate::server::http::parse;
use crate::server::message::{Parsed, Parser};
use crate::session::Commands;

const MAX_BYTES: usize = 4 << 20;
/// Every entry counts as this much more than its bytes, so that small ones are bounded too.
const OVERHEAD: usize = 256;
/// A client may be this far ahead of `server.max_events_per_s`.
const BURST: Duration = Duration::from_secs(1);

pub enum Entry {
    Message(Bytes),
    Command(Command),
}

pub struct Inbox {
    /// `room` bounds it.
    entries: mpsc::UnboundedSender<(Entry, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

impl Inbox {
    pub fn open(commands: Commands, dialect: Dialect, config: &config::Server) -> Self {
        let (entries, mut waiting) = mpsc::unbounded_channel::<(Entry, OwnedSemaphorePermit)>();
        let parser = Parser { dialect, is_dialect_known: true, has_session: true, max_depth: config.max_json_depth };
        let (cost, mut paid_up) = (Duration::from_secs(1) / config.max_events_per_s.get(), Instant::now());
        actix::spawn(async move {
            while let Some((entry, room)) = waiting.recv().await.filter(|_| !waiting.is_closed()) {
                let request = match entry {
                    Entry::Command(command) => Request { event_id: None, command },
                    Entry::Message(bytes) => {
                        paid_up = paid_up.max(Instant::now()) + cost;
                        if let Some(debt) = paid_up.checked_duration_since(Instant::now() + BURST) {
                            tokio::time::sleep(debt).await;
                        }
                        read(parser, bytes).await
                    }
                };
                commands.send(request, room.num_permits()).await;
            }
        });
        Self { entries, room: Semaphore::new(MAX_BYTES).into() }
    }

    pub fn push(&self, entry: Entry, bytes: usize) -> Result<(), Error> {
        let full =
            |_| Error::new(Code::InputBackpressure, format!("more than {MAX_BYTES} bytes of input were waiting"));
        let room = Arc::clone(&self.room).try_acquire_many_owned((bytes + OVERHEAD) as u32).map_err(full)?;
        self.entries.send((entry, room)).ok();
        Ok(())
    }
}

async fn read(parser: Parser, bytes: Bytes) -> Request {
    let error = match parse(bytes, move |bytes| parser.parse(&bytes)).await {
        Ok(Parsed::Realtime { reading: Reading::Request(request), .. }) => return request,
        Ok(_) => Error::new(Code::ResumeUnsupported, "a call cannot be resumed"),
        Err(error) => error,
    };
    Request { event_id: None, command: Command::Refuse(error) }
}
