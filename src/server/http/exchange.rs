//! One command to a session of its own, and what comes back. Dropping it ends the session, and so stops the work.

use actix_web::HttpRequest;
use futures_util::StreamExt;

use crate::engine::{Applicant, Full, Tenant};
use crate::protocol::{Code, Command, Error, Event, Request, ResponseStatus, Settings, SettingsPatch};
use crate::server::refusal::Refusal;
use crate::server::state::{Line, State};
use crate::server::watchdog::Watchdog;
use crate::session::{Commands, Output, Outputs};

pub struct Exchange {
    commands: Commands,
    outputs: Outputs,
    /// Once the client is being streamed to.
    watchdog: Option<Watchdog>,
    line: Line,
}

impl Exchange {
    /// Comes before any file is decoded, so that a full server refuses at once.
    pub async fn open(state: &State, tenant: Tenant, line: Line, settings: SettingsPatch) -> Result<Self, Refusal> {
        let settings = Settings { turn_detection: None, ..Settings::default() }.patched(settings);
        let applicant = Applicant { tenant, talks_at_once: true };
        let (commands, outputs) = state.warm()?.sessions.open(applicant, settings, None).await?;
        Ok(Self { commands, outputs, watchdog: None, line })
    }

    pub async fn ask(&self, command: Command) {
        self.commands.send(Request { event_id: None, command }, 0).await;
    }

    /// Ends the session, for a request that has more to do.
    pub fn end(self) -> Line {
        self.line
    }

    /// From now on, a client that stops reading is cut off.
    pub fn watch(&mut self, request: &HttpRequest, state: &State) {
        self.watchdog = Some(Watchdog::start(request, state.config.peer_timeout()));
    }

    /// The next event. Every kind of failure is an error.
    pub async fn next(&mut self) -> Result<Event, Error> {
        let output = self.outputs.next().await;
        self.watchdog.iter().for_each(Watchdog::reset);
        let Some(Output::Event(event, _)) = output else {
            return Err(Error::new(Code::ServerFull, Full::Closed.to_string()));
        };
        match *event {
            Event::Error(error) | Event::TranscriptionFailed { error, .. } => Err(error),
            Event::ResponseDone(response) => match response.status {
                ResponseStatus::Failed(error) => Err(error),
                _ => Ok(Event::ResponseDone(response)),
            },
            event => Ok(event),
        }
    }
}
