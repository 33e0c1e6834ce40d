//! What the append buffer and the session say to each other.

use std::ops::Range;

use crate::media::{MODEL_RATE, Picture};
use crate::protocol::{Hints, Request, Settings};

/// Positions in the input are counted in samples at the models' rate, from the session's start.
pub const SAMPLES_PER_MS: u64 = MODEL_RATE as u64 / 1000;

#[derive(Clone, Debug, PartialEq, actix::Message)]
#[rtype(result = "()")]
pub enum Input {
    /// An offer, answered by [`Receipt::Taken`].
    Units(Vec<Unit>),
    /// A frame of live video, with any mosaic, ahead of the unit in which its audio begins.
    Frames(Vec<Picture>),
    /// Settings that have been checked whole.
    Settings { settings: Box<Settings>, is_acknowledged: bool },
    /// Never an append or an update.
    Request(Request),
    /// The audio has stopped coming, though the caller was speaking.
    Stalled,
    /// A cancel or an acknowledgement that has overtaken waiting audio. It alone gets no receipt.
    Passing(Request),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receipt {
    /// The first this many units of the offer. The rest are refused.
    Taken(usize),
    /// Everything so far has been dealt with.
    Ready,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    /// Without any padding.
    pub span: Range<u64>,
    /// A final unit is filled up with zeros.
    pub samples: Vec<f32>,
    /// The voice activity frames that end within it.
    pub frames: Vec<Frame>,
    pub hints: Hints,
    /// A commit follows.
    pub is_final: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    pub end: u64,
    /// The probability of speech.
    pub score: f32,
}
