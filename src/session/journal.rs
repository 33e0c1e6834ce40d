//! A resumable session's numbered messages, kept until they are acknowledged or too old to replay.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config;
use crate::protocol::{Code, Error};

pub struct Journal {
    entries: VecDeque<(Instant, Arc<str>)>,
    bytes: usize,
    /// The number of the newest message. They count from one.
    last: u64,
    max_bytes: usize,
    max_age: Duration,
}

impl Journal {
    pub fn new(config: &config::Session) -> Self {
        let (max_bytes, max_age) =
            (config.journal_bytes.get() as usize, Duration::from_secs(config.journal_s.get().into()));
        Self { entries: VecDeque::new(), bytes: 0, last: 0, max_bytes, max_age }
    }

    pub fn next_number(&self) -> u64 {
        self.last + 1
    }

    /// Says whether the message fitted.
    pub fn record(&mut self, message: Arc<str>, now: Instant) -> bool {
        self.forget(self.entries.partition_point(|(at, _)| now - *at > self.max_age));
        self.bytes += message.len();
        self.last += 1;
        self.entries.push_back((now, message));
        self.bytes <= self.max_bytes
    }

    pub fn acknowledge(&mut self, number: u64) -> Result<(), Error> {
        let unacknowledged = self.after(number, Code::Wire("invalid_event_ack"))?;
        self.forget(self.entries.len().saturating_sub(unacknowledged));
        Ok(())
    }

    pub fn replay(&self, after: u64) -> Result<Vec<Arc<str>>, Error> {
        let first = self.entries.len().checked_sub(self.after(after, Code::ResumeConflict)?);
        let first = first
            .ok_or_else(|| Error::new(Code::JournalGap, format!("the events after {after} are no longer kept")))?;
        Ok(self.entries.range(first..).map(|(_, message)| Arc::clone(message)).collect())
    }

    /// How many messages have been sent since this one.
    fn after(&self, number: u64, code: Code) -> Result<usize, Error> {
        let future = || Error::new(code, format!("event {number} has not been sent; the latest is {}", self.last));
        self.last.checked_sub(number).map(|count| count as usize).ok_or_else(future)
    }

    fn forget(&mut self, count: usize) {
        self.bytes -= self.entries.drain(..count).map(|(_, message)| message.len()).sum::<usize>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_replays_exactly_what_follows_or_says_why_not() {
        let (mut journal, start) = (Journal::new(&config::Session::default()), Instant::now());
        for message in ["a", "b", "c"] {
            assert!(journal.record(message.into(), start));
        }
        journal.acknowledge(1).unwrap();
        assert_eq!(journal.replay(1).unwrap().concat(), "bc");
        assert_eq!(journal.replay(0).unwrap_err().code, Code::JournalGap);
        assert_eq!(journal.replay(4).unwrap_err().code, Code::ResumeConflict);
        assert!(journal.acknowledge(4).is_err());

        journal.record("d".into(), start + Duration::from_secs(61));
        assert_eq!(journal.replay(2).unwrap_err().code, Code::JournalGap);
        assert_eq!(journal.replay(3).unwrap().concat(), "d");
    }
}
