//! Makes responses of what a full-duplex model says, so that they reach the client as any others do.

use super::commits::Commits;
use super::context::Context;
use super::responses::{Cause, Responses};
use super::vision::Vision;
use crate::engine::{CallPiece, Clause, DuplexFrame, Ending, Report, Turn, WordMark};
use crate::protocol::{Code, Error, ResponseOptions};
use crate::session::conversation::Conversation;

pub struct Relay<'a> {
    pub cx: &'a mut Context,
    pub conversation: &'a mut Conversation,
    pub responses: &'a mut Responses,
    pub commits: &'a mut Commits,
    pub vision: &'a Vision,
}

impl Relay<'_> {
    /// A call is made only when its response completes, so it ends one. Any speech after it opens another.
    pub fn pass_on(&mut self, DuplexFrame { turn, text, sound, calls, .. }: DuplexFrame) -> Result<(), Error> {
        if turn != Turn::Listening && !self.has_voice() {
            self.open(true)?;
            self.responses.dictate(self.cx, &text, turn == Turn::Ending);
            return Ok(());
        }
        if turn != Turn::Listening {
            self.open(true)?;
            let is_spoken = self.cx.delivery(&self.cx.settings)?.is_some();
            let word = WordMark { text_end: text.len(), sample_end: sound.len() };
            match (text.is_empty(), is_spoken) {
                (true, _) => {}
                (false, true) => {
                    self.responses.relay(Report::Clause(Clause { text, words: vec![word], samples: sound.len() }))
                }
                (false, false) => self.responses.relay(Report::Text(text)),
            }
            (!sound.is_empty()).then(|| self.responses.relay(Report::Audio(sound)));
        }
        let calls =
            calls.map(|written| self.check(written)).transpose().inspect_err(|error| self.cx.emit(error.clone()));
        let calls = calls.ok().flatten().unwrap_or_default();
        let is_over = turn == Turn::Ending || !calls.is_empty();
        for (name, arguments) in calls {
            self.open(false)?;
            self.responses.relay(Report::Call(CallPiece::Name(name)));
            self.responses.relay(Report::Call(CallPiece::Arguments(arguments)));
        }
        if is_over {
            let is_untimed = self.cx.capabilities.voices.iter().any(|voice| voice.is_untimed);
            self.responses.relay(Report::Finished(Ending { is_untimed, ..Ending::default() }));
        }
        Ok(())
    }

    /// A response with nothing in it, for a client that waits for one.
    pub fn say_nothing(&mut self) -> Result<(), Error> {
        self.pass_on(DuplexFrame { turn: Turn::Ending, ..DuplexFrame::default() })
    }

    fn has_voice(&self) -> bool {
        self.cx.duplex_model().is_some_and(|model| model.has_voice)
    }

    fn check(&self, written: Result<Vec<(String, String)>, String>) -> Result<Vec<(String, String)>, Error> {
        let refusal = |cause| {
            Error::new(
                Code::Wire("nemotron_function_call_parse_error"),
                format!("the model's call is unusable: {cause}"),
            )
        };
        let (calls, tools) = (written.map_err(refusal)?, self.cx.settings.tools.offered());
        match calls.iter().find(|(name, _)| tools.iter().all(|tool| tool.name != *name)) {
            Some((name, _)) => Err(refusal(format!("there is no tool {name:.80}"))),
            None => Ok(calls),
        }
    }

    fn open(&mut self, has_words: bool) -> Result<(), Error> {
        let Self { cx, conversation, responses, commits, vision } = self;
        if !responses.is_generating() {
            let options = responses.admit(cx, ResponseOptions::default())?;
            responses.open(cx, vision, options, None, Cause::Model { has_words }, |item| conversation.push(item));
            commits.handle_answer();
        }
        Ok(())
    }
}
