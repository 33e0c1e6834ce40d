//! Compiles tools' grammars before a session's settings are checked, and off the thread that sessions share.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::functions::{Grammars, Tool};
use crate::pool::{self, Priority};
use crate::protocol::Command;

#[derive(Clone)]
pub struct Compiler {
    grammars: Option<Arc<Grammars>>,
    /// One compiles at a time, so that a flood of schemas takes one core at most.
    turn: Arc<Semaphore>,
}

impl Compiler {
    pub fn new(grammars: Option<Arc<Grammars>>) -> Self {
        Self { grammars, turn: Semaphore::new(1).into() }
    }

    /// Each tool keeps its grammar, or the reason that it has none, for the check to find.
    pub async fn compile(&self, tools: &Arc<[Tool]>) {
        let Some(grammars) = &self.grammars else { return };
        // A tool at a time, so that a long list keeps no other session waiting.
        for place in 0..tools.len() {
            let (grammars, tools) = (Arc::clone(grammars), Arc::clone(tools));
            let turn = Arc::clone(&self.turn).acquire_owned().await;
            let compiling = pool::run(Priority::Live, move || (grammars.check(&tools[place..=place]), turn).0);
            if !matches!(compiling.await, Ok(Ok(()))) {
                return;
            }
        }
    }

    pub async fn compile_for(&self, command: &Command) {
        let declared = match command {
            Command::Update(patch) => &patch.tools.declared,
            Command::CreateResponse(options) => &options.tools.declared,
            _ => &None,
        };
        if let Some(tools) = declared {
            self.compile(tools).await;
        }
    }
}
