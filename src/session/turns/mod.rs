//! Whose turn it is, decided on the audio's own clock.
//!
//! [`Turns`] is told of each frame, and answers with cues. When it needs a verdict it waits, and is given no more
//! frames until it has one, so audio that comes faster than real time makes the same turns.

mod completeness;
mod foreground;
mod overlap;

use std::ops::Range;

use super::input::{Frame, SAMPLES_PER_MS};
use crate::media::FRAME;
use crate::protocol::{OverlapReason, TurnDetection};
pub use completeness::{Completeness, completeness};
pub use foreground::{Foreground, Voice};
pub use overlap::{EXPECTED_WORDS, Overlapping, has_words, is_sentence, judge};

const MS: u64 = SAMPLES_PER_MS;
/// After a pause this long the words so far are transcribed, in case they are all.
pub const DRAFT_PAUSE: u64 = 96 * MS;
/// After a pause this long, a sound over a reply has ended.
const SOUND_ENDS: u64 = 192 * MS;
/// No turn ends sooner than this under `semantic_vad`.
const SHORTEST_PAUSE: u64 = 256 * MS;
/// How much speech over a reply is heard before the first check of it, and between checks.
const FIRST_CHECK: u64 = 208 * MS;
const NEXT_CHECK: u64 = 96 * MS;
/// With no filter, this is how long our own echo has to give itself away.
const ECHO_GRACE: u64 = 160 * MS;
/// A sound over a reply that has gone on this long without words is dismissed, and listened to afresh.
const LONGEST_DOUBT: u64 = 1600 * MS;

#[derive(Clone, Copy)]
pub struct Rules {
    pub detection: TurnDetection,
    /// Otherwise only a commit ends a turn.
    pub ends_turns: bool,
    pub filters_backchannels: bool,
    pub longest_turn: u64,
}

/// What speech that started now would be spoken over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Over {
    Nothing,
    Reply,
    /// The part of a reply where it asks the caller something.
    Question,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cue {
    /// The caller has the floor. `over_reply` is how long they have been speaking over a reply, if they are.
    Started {
        start: u64,
        over_reply: Option<u64>,
    },
    /// Say what this sound over a reply is, with [`Turns::judged`].
    Check(Range<u64>),
    Dismissed {
        reason: OverlapReason,
        voiced: u64,
    },
    /// This may be the whole turn. Under `semantic_vad`, answer with [`Turns::weighed`].
    Draft(Range<u64>),
    /// The caller went on after the draft.
    Resumed,
    Ended(Range<u64>),
}

#[derive(Default)]
pub struct Turns {
    now: u64,
    /// No turn starts before this.
    earliest: u64,
    /// Speech frames in a row, outside a turn.
    run: u64,
    turn: Option<Turn>,
}

struct Turn {
    start: u64,
    voiced: u64,
    pause_start: Option<u64>,
    over: Over,
    standing: Standing,
    draft: Draft,
    closing: Option<Closing>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// Over a reply, and not yet known to be an interruption. It is checked when it has this much speech.
    Doubtful(u64),
    Checking,
    Judged(OverlapReason),
    Taken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Draft {
    None,
    Asked,
    /// The turn ends once the pause is this long.
    Weighed(u64),
    Outdated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closing {
    /// The audio has stopped.
    Stall,
    /// The client is about to end the turn itself.
    Commit,
}

impl Turns {
    pub fn hear(&mut self, Frame { end, score }: Frame, rules: &Rules, over: Over) {
        let (frame, TurnDetection { threshold, .. }) = (FRAME as u64, rules.detection);
        let is_speech = score >= threshold.max(0.02);
        self.now = end;
        let Some(turn) = &mut self.turn else {
            self.run = if is_speech { self.run + frame } else { 0 };
            if self.run >= (u64::from(rules.detection.min_speech_ms) * MS).max(frame) {
                let padded = self.run + u64::from(rules.detection.prefix_padding_ms) * MS;
                let first_check = if rules.filters_backchannels { FIRST_CHECK } else { ECHO_GRACE };
                self.turn = Some(Turn {
                    start: end.saturating_sub(padded).max(self.earliest),
                    voiced: std::mem::take(&mut self.run),
                    pause_start: None,
                    over,
                    standing: if over != Over::Nothing {
                        Standing::Doubtful(first_check)
                    } else {
                        Standing::Judged(OverlapReason::Speech)
                    },
                    draft: Draft::None,
                    closing: None,
                });
            }
            return;
        };
        if is_speech {
            turn.voiced += frame;
            turn.pause_start = None;
            turn.draft = if turn.draft == Draft::None { Draft::None } else { Draft::Outdated };
        } else if score < rules.detection.quiet_below() {
            turn.pause_start.get_or_insert(end.saturating_sub(frame));
        }
    }

    /// What was taken for the caller's speech from `start` on was not.
    pub fn pause_from(&mut self, start: u64) {
        if let Some(turn) = &mut self.turn {
            turn.pause_start = Some(turn.pause_start.unwrap_or(start).min(start));
            turn.draft = if turn.draft == Draft::None { Draft::None } else { Draft::Outdated };
        }
    }

    /// Call until it gives nothing, after every frame and every verdict.
    pub fn next_cue(&mut self, rules: &Rules) -> Option<Cue> {
        let (now, pause) = (self.now, self.pause());
        let turn = self.turn.as_mut()?;
        let is_over = pause >= SOUND_ENDS || turn.closing.is_some();
        match turn.standing {
            Standing::Doubtful(due) if !is_over && (turn.voiced < due || pause > 0) => None,
            Standing::Doubtful(_) if rules.filters_backchannels => {
                turn.standing = Standing::Checking;
                Some(Cue::Check(turn.start..now))
            }
            Standing::Doubtful(_) | Standing::Judged(OverlapReason::Speech) => {
                turn.standing = Standing::Taken;
                Some(Cue::Started {
                    start: turn.start,
                    over_reply: (turn.over != Over::Nothing).then_some(turn.voiced),
                })
            }
            Standing::Judged(reason) => {
                let voiced = turn.voiced;
                self.reset(now);
                Some(Cue::Dismissed { reason, voiced })
            }
            Standing::Checking => None,
            Standing::Taken if turn.draft == Draft::Outdated => {
                turn.draft = Draft::None;
                Some(Cue::Resumed)
            }
            Standing::Taken if !rules.ends_turns || turn.closing == Some(Closing::Commit) => None,
            Standing::Taken => {
                let patience = match (rules.detection.semantic, turn.draft) {
                    (None, _) => u64::from(rules.detection.silence_ms) * MS,
                    (Some(_), Draft::Weighed(patience)) => patience.max(SHORTEST_PAUSE),
                    (Some(_), _) => u64::MAX,
                };
                if pause >= patience.max(1) || turn.closing.is_some() || now - turn.start >= rules.longest_turn {
                    let span = turn.start..now;
                    self.reset(now);
                    return Some(Cue::Ended(span));
                }
                (pause >= DRAFT_PAUSE && turn.draft == Draft::None).then(|| {
                    turn.draft = Draft::Asked;
                    Cue::Draft(turn.start..now)
                })
            }
        }
    }

    fn pause(&self) -> u64 {
        self.turn.as_ref().and_then(|turn| turn.pause_start).map_or(0, |start| self.now - start)
    }

    /// Whether it needs a verdict before the next frame.
    pub fn is_waiting(&self, rules: &Rules) -> bool {
        self.turn.as_ref().is_some_and(|turn| {
            let could_end = rules.detection.semantic.is_some() && self.pause() >= SHORTEST_PAUSE;
            turn.standing == Standing::Checking || (could_end && turn.draft == Draft::Asked && turn.closing.is_none())
        })
    }

    /// The sound under check: how much of it is speech, and whether it has ended.
    pub fn checked(&self) -> Option<(u64, bool)> {
        let turn = self.turn.as_ref().filter(|turn| turn.standing == Standing::Checking)?;
        Some((turn.voiced, self.pause() >= SOUND_ENDS || turn.closing.is_some()))
    }

    /// Anything but speech dismisses the sound only once it has ended: "yeah" may yet become "yeah, but".
    pub fn judged(&mut self, reason: OverlapReason) {
        if let (Some((voiced, has_ended)), Some(turn)) = (self.checked(), &mut self.turn) {
            let is_settled = reason == OverlapReason::Speech || has_ended || voiced >= LONGEST_DOUBT;
            let next = voiced + NEXT_CHECK.max(voiced / 2);
            turn.standing = if is_settled { Standing::Judged(reason) } else { Standing::Doubtful(next) };
        }
    }

    /// Settles a doubtful sound with no check.
    pub fn overrule(&mut self, reason: OverlapReason) {
        if let Some(turn) = self.turn.as_mut().filter(|turn| matches!(turn.standing, Standing::Doubtful(_))) {
            turn.standing = Standing::Judged(reason);
        }
    }

    pub fn weighed(&mut self, patience_ms: u64) {
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.draft == Draft::Asked) {
            turn.draft = Draft::Weighed(patience_ms * MS);
        }
    }

    /// No more audio is coming after `end`.
    pub fn close(&mut self, closing: Closing, end: u64) {
        if let Some(turn) = &mut self.turn {
            (turn.closing, self.now) = (Some(closing), end);
        }
    }

    /// Forgets any turn. The next cannot start before `at`.
    pub fn reset(&mut self, at: u64) {
        *self = Self { now: at, earliest: at, run: 0, turn: None };
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    /// Where the open turn starts, doubtful or not.
    pub fn start(&self) -> Option<u64> {
        self.turn.as_ref().map(|turn| turn.start)
    }

    pub fn is_over_question(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.over == Over::Question)
    }

    pub fn is_doubtful(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.standing != Standing::Taken)
    }
}
