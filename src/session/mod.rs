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
mod recording;
mod settings;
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
use crate::protocol::{Code, Error, Resume, SessionView, Settings, Stamp};
use actor::{Attach, Session, WindDown};
use buffer::{AppendBuffer, Intake};
use compiler::Compiler;
use dialogue::Dialogue;
pub use dialogue::SHUTDOWN;
use directory::{Directory, Enter, Find};
pub use jobs::failure;
pub use link::{Commands, Output, Outputs, Render};
pub use settings::bare_code;
pub use settings::window;
pub use turns::{has_words, is_sentence};

/// Opens sessions and finds them again.
#[derive(Clone)]
pub struct Sessions {
    pub engine: Engine,
    config: Arc<config::Session>,
    directory: Addr<Directory>,
    compiler: Compiler,
}

impl Sessions {
    /// Needs a running actix system.
    pub fn new(engine: Engine, config: config::Session) -> Self {
        let compiler = Compiler::new(engine.capabilities().grammars.clone());
        Self { engine, config: config.into(), directory: Directory::default().start(), compiler }
    }

    /// Starts a session on the caller's thread. Its first event is `Created`. With no `render`, its events come as they are.
    pub async fn open(
        &self,
        applicant: Applicant,
        settings: Settings,
        render: Option<Render>,
    ) -> Result<(Commands, Outputs), Error> {
        let (config, capabilities) = (Arc::clone(&self.config), Arc::clone(self.engine.capabilities()));
        self.compiler.compile(&settings.tools.declared).await;
        settings::check(&settings, &capabilities)?;
        let handle =
            self.engine.admit(applicant).await.map_err(|full| Error::new(Code::ServerFull, full.to_string()))?;
        let id: Arc<str> = conversation::new_id("sess").into();
        let session = Session::create(|ctx| {
            let intake = Intake::new(settings.clone(), Arc::clone(&config), Arc::clone(&capabilities), Instant::now());
            let buffer = AppendBuffer::new(intake, ctx.address().recipient()).start();
            let dialogue = Dialogue::new(Arc::clone(&id), settings, Arc::clone(&config), capabilities, Instant::now());
            Session::new(config, dialogue, handle, buffer, render, self.compiler.clone())
        });
        self.directory.do_send(Enter(id, applicant.tenant, session.clone()));
        session.send(Attach(None)).await.map_err(|_| expired())?
    }

    /// Attaches to a resumable session, which keeps its own [`Render`]. The first event is `Resumed`.
    pub async fn resume(&self, tenant: Tenant, resume: Resume) -> Result<(Commands, Outputs), Error> {
        let session =
            self.directory.send(Find(resume.session_id.clone(), tenant)).await.ok().flatten().ok_or_else(expired)?;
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
