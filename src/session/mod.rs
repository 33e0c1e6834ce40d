//! Conversations: whose turn it is, what was said and what was heard.
//!
//! Commands flow from the socket through the append buffer (`buffer`) to the session (`actor`). Both actors are
//! shells around state machines, `Intake` and `Dialogue`, which the tests drive in virtual time.

mod actor;
mod audio;
mod buffer;
mod compiler;
mod conversation;
mod dialogue;
mod directory;
mod history;
mod input;
mod jobs;
mod journal;
mod link;
mod output;
mod playback;
mod random;
mod recorder;
mod recording;
mod settings;
mod sidebands;
mod telemetry;
#[cfg(any(test, fuzzing))]
pub mod tests;
mod turns;
mod vision;
mod watch;

use std::sync::Arc;
use std::time::Instant;

use actix::prelude::*;

use crate::config;
use crate::engine::{Applicant, Engine, Tenant};
use crate::protocol::{Code, Error, OutputFormat, Resume, SessionView, Settings, Stamp};
use actor::{Attach, HangUp, Join, Session, Sinks, WindDown};
use buffer::{AppendBuffer, Intake};
use compiler::Compiler;
use dialogue::Dialogue;
pub use dialogue::SHUTDOWN;
use directory::{Directory, Enter, Find, Name};
pub use jobs::failure;
pub use link::{Commands, Output, Outputs, Render};
use output::Encoder;
pub use random::random_bytes;
pub use recorder::Archive;
pub use settings::{bare_code, window};
pub use turns::{has_words, is_sentence};

/// Opens sessions and finds them again.
#[derive(Clone)]
pub struct Sessions {
    pub engine: Engine,
    config: Arc<config::Session>,
    directory: Addr<Directory>,
    compiler: Compiler,
    archive: Option<Archive>,
}

/// A session whose sound travels apart from its events.
pub struct Call {
    pub id: Arc<str>,
    pub format: OutputFormat,
}

impl Sessions {
    /// Needs a running actix system.
    pub fn new(engine: Engine, config: config::Session, archive: Option<Archive>) -> Self {
        let compiler = Compiler::new(engine.capabilities().grammars.clone());
        Self { engine, config: config.into(), directory: Directory::default().start(), compiler, archive }
    }

    /// Starts a session on the caller's thread. Its first event is `Created`. With no `render`, its events come as they are.
    pub async fn open(
        &self,
        applicant: Applicant,
        settings: Settings,
        render: Option<Render>,
    ) -> Result<(Commands, Outputs), Error> {
        self.start(applicant, settings, render, None).await
    }

    /// The same for a call, whose events come as they are.
    pub async fn open_call(
        &self,
        tenant: Tenant,
        settings: Settings,
        call: Call,
    ) -> Result<(Commands, Outputs), Error> {
        if self.find(Name::Call(Arc::clone(&call.id)), tenant).await.is_some() {
            return Err(Error::new(Code::InvalidValue, "that call is already connected"));
        }
        self.start(Applicant { tenant, talks_at_once: false }, settings, None, Some(call)).await
    }

    /// Attaches a sideband to a call, if there is such a one. The first event is `Created`.
    pub async fn join(
        &self,
        tenant: Tenant,
        call_id: &str,
        render: Render,
    ) -> Option<Result<(Commands, Outputs), Error>> {
        self.find(Name::Call(call_id.into()), tenant).await?.send(Join(render)).await.ok()
    }

    pub async fn hang_up(&self, tenant: Tenant, call_id: &str) -> Option<()> {
        self.find(Name::Call(call_id.into()), tenant).await?.send(HangUp).await.ok()
    }

    async fn find(&self, name: Name, tenant: Tenant) -> Option<Addr<Session>> {
        self.directory.send(Find(name, tenant)).await.ok()?
    }

    async fn start(
        &self,
        applicant: Applicant,
        settings: Settings,
        render: Option<Render>,
        call: Option<Call>,
    ) -> Result<(Commands, Outputs), Error> {
        let (config, capabilities) = (Arc::clone(&self.config), Arc::clone(self.engine.capabilities()));
        self.compiler.compile(&settings.tools.declared).await;
        settings::check(&settings, &capabilities)?;
        let handle =
            self.engine.admit(applicant).await.map_err(|full| Error::new(Code::ServerFull, full.to_string()))?;
        let id: Arc<str> = conversation::new_id("sess").into();
        // An HTTP request is no conversation.
        let archive = self.archive.as_ref().filter(|_| !applicant.talks_at_once);
        let recorder = archive.map(|archive| archive.recorder(&id, call.as_ref().map(|call| &*call.id)));
        let sinks = Sinks { render, encoder: Encoder::new(call.as_ref().map(|call| call.format)), recorder };
        let session = Session::create(|ctx| {
            let intake = Intake::new(settings.clone(), Arc::clone(&config), Arc::clone(&capabilities), Instant::now());
            let buffer = AppendBuffer::new(intake, ctx.address().recipient()).start();
            let dialogue = Dialogue::new(Arc::clone(&id), settings, Arc::clone(&config), capabilities, Instant::now());
            Session::new(config, dialogue, handle, buffer, sinks, self.compiler.clone())
        });
        self.directory.do_send(Enter(
            call.map_or(Name::Session(id), |call| Name::Call(call.id)),
            applicant.tenant,
            session.clone(),
        ));
        session.send(Attach(None)).await.map_err(|_| expired())?
    }

    /// Attaches to a resumable session, which keeps its own [`Render`]. The first event is `Resumed`.
    pub async fn resume(&self, tenant: Tenant, resume: Resume) -> Result<(Commands, Outputs), Error> {
        let session = self.find(Name::Session(resume.session_id.as_str().into()), tenant).await.ok_or_else(expired)?;
        session.send(Attach(Some(resume))).await.map_err(|_| expired())?
    }

    /// What a session with these settings would say of itself.
    pub async fn preview(&self, settings: Settings) -> Result<(SessionView, Stamp), Error> {
        let (config, capabilities) = (Arc::clone(&self.config), Arc::clone(self.engine.capabilities()));
        self.compiler.compile(&settings.tools.declared).await;
        settings::check(&settings, &capabilities)?;
        let dialogue =
            Dialogue::new(conversation::new_id("sess").into(), settings, config, capabilities, Instant::now());
        Ok((dialogue.view(), dialogue.stamp().clone()))
    }

    /// Admits no more, and has each session close once its answer has been heard, or else at `deadline`.
    pub fn wind_down(&self, deadline: Instant) {
        self.engine.close();
        self.directory.do_send(WindDown(deadline));
    }
}

fn expired() -> Error {
    Error::new(Code::ResumeExpired, "the session has ended, or never existed")
}
