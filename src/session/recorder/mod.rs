//! Records a conversation: what the server heard on the left, and what the caller heard on the right.
//!
//! `timeline` lays both out in time. `archive` writes and deletes the files, on other threads and behind a bounded
//! queue, so that a slow or full disk costs a recording and never its call.

mod archive;
mod timeline;

use std::time::Instant;

use tokio::sync::mpsc;

use super::input::Unit;
use super::output::Emitted;
pub use archive::Archive;
use timeline::{Stretch, Timeline};

pub struct Recorder {
    timeline: Timeline,
    files: mpsc::Sender<Stretch>,
}

impl Recorder {
    pub fn handle_units(&mut self, units: &[Unit], now: Instant) {
        self.timeline.handle_units(units, now);
    }

    pub fn handle_emitted(&mut self, emitted: &Emitted, now: Instant) {
        match emitted {
            Emitted::Event(event) => self.timeline.handle_event(event, now),
            Emitted::Pcm(pcm) => self.timeline.handle_reply(pcm, now),
        }
    }

    /// Passes on what can no longer change. `words` gives an item's transcript. Says whether the recording goes on.
    pub fn write(&mut self, words: impl Fn(&str) -> String, now: Instant) -> bool {
        self.timeline.poll_stretch(words, now).is_none_or(|stretch| self.files.try_send(stretch).is_ok())
    }

    pub fn finish(self, words: impl Fn(&str) -> String, now: Instant) {
        self.files.try_send(self.timeline.finish(words, now)).ok();
    }
}
