//! Reports as a channel, for code that is no actor.

use std::time::Instant;

use actix::prelude::*;
use tokio::sync::mpsc;

use super::Progress;

/// Reports are read as soon as they come, so this is never reached.
const MAX_UNREAD: usize = 4096;

/// Passes on a session's reports, each with the time that it came.
pub struct Inbox(mpsc::Sender<(Instant, Progress)>);

impl Inbox {
    pub fn open() -> (Recipient<Progress>, mpsc::Receiver<(Instant, Progress)>) {
        let (sender, reports) = mpsc::channel(MAX_UNREAD);
        (Self(sender).start().recipient(), reports)
    }
}

impl Actor for Inbox {
    type Context = Context<Self>;
}

impl Handler<Progress> for Inbox {
    type Result = ();

    fn handle(&mut self, progress: Progress, _: &mut Context<Self>) {
        self.0.try_send((Instant::now(), progress)).ok();
    }
}
