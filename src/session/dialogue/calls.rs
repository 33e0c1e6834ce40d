//! The function calls that settle once.
//!
//! A call is made only when its response completes, so a barge-in either comes in time to stop all of a response's
//! calls or stops none. OpenAI's clients may then give a result at any time. In the duplex dialect a call settles
//! once: it is answered, runs out of time, or is cancelled with the reply that was playing.

use std::collections::VecDeque;
use std::time::Instant;

use super::context::Context;
use crate::protocol::{Code, Error, Response};
use crate::session::conversation::Conversation;

const MAX_REMEMBERED: usize = 256;

/// The latest ones, oldest first.
#[derive(Default)]
pub struct Calls(VecDeque<Made>);

struct Made {
    id: String,
    response_id: String,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// With its deadline, if it has one.
    Pending(Option<Instant>),
    Answered,
    TimedOut,
    Cancelled,
}

pub fn settle_once(cx: &Context, response: &Response) -> bool {
    cx.reports_decisions() && !response.out_of_band
}

impl Calls {
    pub fn handle_response_end(&mut self, cx: &Context, response: &Response) {
        if settle_once(cx, response) && response.makes_calls() {
            let fate = Fate::Pending(cx.settings.result_timeout.map(|timeout| cx.now + timeout));
            let ids = response.calls.iter().map(|call| call.call.id.clone());
            self.0.extend(ids.map(|id| Made { id, response_id: response.id.clone(), fate }));
            self.0.drain(..self.0.len().saturating_sub(MAX_REMEMBERED));
        }
    }

    pub fn handle_interruption(&mut self) {
        for call in self.0.iter_mut().filter(|call| matches!(call.fate, Fate::Pending(_))) {
            call.fate = Fate::Cancelled;
        }
    }

    pub fn check_result(&self, conversation: &Conversation, call_id: &str) -> Result<(), Error> {
        let (problem, field) = match self.0.iter().find(|call| call.id == call_id).map(|call| call.fate) {
            Some(Fate::Answered) => ("has its result already", "item.output"),
            Some(Fate::Cancelled) => ("was cancelled when the reply was stopped", "item.output"),
            Some(Fate::TimedOut) => ("has timed out", "item.call_id"),
            _ if conversation.has_call(call_id) => return Ok(()),
            _ => ("is not in the conversation", "item.call_id"),
        };
        Err(Error::new(Code::InvalidCallResult, format!("the call {call_id:.80} {problem}")).at(field))
    }

    /// Says whether a response now has all the results that it will get.
    pub fn handle_result(&mut self, call_id: &str) -> bool {
        self.0.iter().position(|call| call.id == call_id).is_some_and(|index| self.settle(index, Fate::Answered))
    }

    /// Says the same.
    pub fn handle_timeout(&mut self, cx: &mut Context) -> bool {
        let (now, mut has_results) = (cx.now, false);
        let is_late = |call: &Made| matches!(call.fate, Fate::Pending(Some(due)) if due <= now);
        while let Some(index) = self.0.iter().position(is_late) {
            has_results |= self.settle(index, Fate::TimedOut);
            let message = format!("the call {} got no result in time", self.0[index].id);
            cx.emit(Error::new(Code::Wire("tool_result_timeout"), message));
        }
        has_results
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.0.iter().filter_map(|call| if let Fate::Pending(due) = call.fate { due } else { None }).min()
    }

    /// Says whether the call's response now has a result, and waits for no other.
    fn settle(&mut self, index: usize, fate: Fate) -> bool {
        self.0[index].fate = fate;
        let siblings = || self.0.iter().filter(|call| call.response_id == self.0[index].response_id);
        siblings().any(|call| call.fate == Fate::Answered)
            && !siblings().any(|call| matches!(call.fate, Fate::Pending(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_waits_only_for_the_calls_that_were_made_with_it() {
        let made = |response: &str| Made { id: String::new(), response_id: response.into(), fate: Fate::Pending(None) };
        let mut calls = Calls(["ignored", "one", "two", "two"].map(made).into());
        let settled = [(1, Fate::Answered), (2, Fate::Answered), (3, Fate::TimedOut), (0, Fate::TimedOut)];
        assert_eq!(settled.map(|(index, fate)| calls.settle(index, fate)), [true, false, true, false]);
    }
}
