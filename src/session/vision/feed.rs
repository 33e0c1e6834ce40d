//! A live session's frames. The newest wins, and those that it replaces are counted.
//!
//! A frame is encoded only if its thumbnail shows something new.

use crate::media::{Picture, Thumbnail};
use crate::protocol::FrameCounts;

/// Shares of the picture that have changed. Under the first, a frame is not worth encoding.
const UNCHANGED: f32 = 0.002;
/// Under this, a question about a frame is answered from an earlier one.
const ALIKE: f32 = 0.02;
/// The same, if the earlier one came while the question was being asked. People move as they speak.
const ALIKE_IN_A_TURN: f32 = 0.25;

/// Frames are numbered from one, by [`FrameCounts::received`].
#[derive(Default)]
pub struct Feed {
    pub counts: FrameCounts,
    /// The first frame of the question that is being asked aloud, if one is.
    pub onset: Option<u64>,
    newest: Option<(u64, Picture)>,
    comparing: Option<(u64, Picture)>,
    /// Waiting to be encoded.
    pub coming: Option<Still>,
    pub current: Option<Still>,
    /// The last frame before the camera was last turned off.
    ended: u64,
}

pub struct Still {
    pub number: u64,
    pub picture: Picture,
    pub thumbnail: Thumbnail,
    /// The latest frame that it can stand in for.
    covers: u64,
}

impl Feed {
    pub fn show(&mut self, picture: Picture) {
        self.counts.received += 1;
        self.counts.dropped += u64::from(self.newest.replace((self.counts.received, picture)).is_some());
    }

    /// The frames so far stay, for any reply that was asked for before this.
    pub fn end(&mut self) {
        self.ended = self.counts.received;
    }

    /// The current frame, unless it shows only what was there before the camera was turned off.
    pub fn live(&self) -> Option<&Still> {
        self.current.as_ref().filter(|still| still.covers > self.ended)
    }

    /// The frame to make a thumbnail of now. While one is being encoded the next can wait, unless a reply `is_undecided`.
    pub fn next_to_compare(&mut self, is_undecided: bool) -> Option<Picture> {
        let frame = self.newest.take_if(|_| self.comparing.is_none() && (self.coming.is_none() || is_undecided))?;
        Some(self.comparing.insert(frame).1.clone())
    }

    /// `None` if the frame could not be decoded.
    pub fn take_thumbnail(&mut self, thumbnail: Option<Thumbnail>) {
        let Some(((number, picture), thumbnail)) = self.comparing.take().zip(thumbnail) else {
            return self.counts.dropped += 1;
        };
        let (mut is_covered, mut is_same) = (false, false);
        for still in self.current.iter_mut().chain(&mut self.coming) {
            let change = still.thumbnail.change(&thumbnail);
            if change < if self.onset.is_some_and(|onset| still.number >= onset) { ALIKE_IN_A_TURN } else { ALIKE } {
                (still.covers, is_covered) = (number, true);
            }
            is_same = change < UNCHANGED;
        }
        if is_same {
            self.counts.unchanged += 1;
        } else if is_covered && self.coming.is_some() {
            self.counts.dropped += u64::from(self.newest.is_some());
            self.newest.get_or_insert((number, picture));
        } else {
            let replaced = self.coming.replace(Still { number, picture, thumbnail, covers: number });
            self.counts.dropped += u64::from(replaced.is_some());
        }
    }

    /// The coming frame has been encoded, or cannot be.
    pub fn arrive(&mut self, is_seen: bool) {
        let Some(still) = self.coming.take() else { return };
        if is_seen {
            (self.current, self.counts.seen) = (Some(still), self.counts.seen + 1);
        } else {
            self.counts.dropped += 1;
        }
    }

    /// What to show for the frame with this number, or `None` until a thumbnail has decided that.
    pub fn choose(&self, number: u64) -> Option<Vec<Picture>> {
        let stills = || self.current.iter().chain(&self.coming);
        let chosen = stills().find(|still| still.covers >= number);
        let is_decided = chosen.is_some() || (self.newest.is_none() && self.comparing.is_none());
        is_decided.then(|| chosen.or(stills().last()).map(|still| still.picture.clone()).into_iter().collect())
    }

    /// Whether any frame up to this number is still on its way.
    pub fn is_behind(&self, number: u64) -> bool {
        let waiting = self.newest.iter().chain(&self.comparing).map(|(number, _)| *number);
        waiting.chain(self.coming.as_ref().map(|still| still.number)).any(|pending| pending <= number)
    }
}
