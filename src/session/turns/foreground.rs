//! Tells the caller from other voices in the room, by how loud the caller has been.
//!
//! A voice's own soft syllables are as faint as the room's loud ones, so no frame can be judged alone. Faint speech
//! that follows the caller's counts as theirs, until there is enough of it to show that it is much fainter on average.

use std::ops::Range;

use crate::media::FRAME;
use crate::session::input::SAMPLES_PER_MS as MS;

/// Against the caller's mean power: a frame 7 dB down is still surely theirs, and a stretch 16 dB down is not.
const NEAR: f32 = 0.2;
const FAR: f32 = 0.025;
/// Until the room has been heard, a frame 13 dB down may start a turn.
const NEAR_IN_QUIET_ROOM: f32 = 0.05;
/// This much loud speech in a row is the caller's, and not one of the room's peaks.
const ONSET: u64 = 96 * MS;
/// A faint stretch is judged once it is this long, and holds this much speech.
const STRETCH: u64 = 1100 * MS;
const STRETCH_VOICE: u64 = 400 * MS;
/// This much of it is kept, since the caller's last syllable may be there.
const LAST_SYLLABLE: u64 = 320 * MS;
/// After a pause this long, what comes next is a new utterance.
const PAUSE: u64 = 500 * MS;
/// So that a caller who has moved away is heard again, their level fades in a silence: after this long, by 2 dB a
/// second, up to a limit.
const FADES_AFTER: u64 = 2000 * MS;
const FADE_DB: f32 = 0.032;
const MOST_FADE_DB: f32 = 8.0;
/// It also falls with each faint "Hello?": this much speech, and then a wait. A room seldom stops to be answered.
const CALL_OUT: Range<u64> = 160 * MS..2500 * MS;
const WAIT: u64 = 1504 * MS;
const CALL_OUT_DB: f32 = 6.0;
/// Of a room that talks on, no more than this counts, and each wait halves it.
const MOST_ROOM_VOICE: u64 = 4000 * MS;
const ROOM_FORGOTTEN: u64 = 5000 * MS;
const CALLER_FORGOTTEN: u64 = 15_000 * MS;
/// Per loud frame: the mean covers about two seconds of vowels.
const MEMORY: f32 = 0.99;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Voice {
    Caller,
    Room,
    /// So were this many of the latest samples, which had been taken for the caller's.
    RoomFor(u64),
}

#[derive(Default)]
pub struct Foreground {
    /// The caller's mean power is the first over the second.
    level: (f32, f32),
    /// Loud speech in a row, outside an utterance.
    onset: u64,
    /// In an utterance, all that has come since its last loud frame.
    faint: Option<Stretch>,
    silence: u64,
    room_voice: u64,
    /// Two reasons to expect the caller to be fainter. The greater counts.
    fade_db: f32,
    call_out_db: f32,
}

#[derive(Default)]
struct Stretch {
    length: u64,
    voiced: u64,
    energy: f32,
}

impl Foreground {
    /// Whose the next frame is, if it is speech.
    pub fn hear(&mut self, power: f32, is_speech: bool) -> Voice {
        let frame = FRAME as u64;
        self.silence = if is_speech { 0 } else { self.silence + frame };
        self.forget();
        let level = self.lowered() * self.level.0 / self.level.1.max(f32::MIN_POSITIVE);
        let Some(faint) = &mut self.faint else {
            let is_near = power >= level * if self.room_voice >= STRETCH_VOICE { NEAR } else { NEAR_IN_QUIET_ROOM };
            self.onset = if is_speech && is_near { self.onset + frame } else { 0 };
            self.room_voice += if is_speech && !is_near { frame } else { 0 };
            if self.onset >= ONSET {
                self.begin_utterance();
            }
            return if is_near { Voice::Caller } else { Voice::Room };
        };
        if is_speech && power >= level * NEAR {
            // A voice that is far louder than the last is the real caller.
            let memory = if power > level / FAR { 0.5 } else { MEMORY };
            self.level = (self.level.0 * memory + power, self.level.1 * memory + 1.0);
            *faint = Stretch::default();
            return Voice::Caller;
        }
        faint.length += frame;
        if is_speech {
            faint.voiced += frame;
            faint.energy += power * frame as f32;
        }
        let Stretch { length, voiced, energy } = *faint;
        if length >= STRETCH && voiced >= STRETCH_VOICE && energy < FAR * level * voiced as f32 {
            (self.faint, self.room_voice) = (None, CALL_OUT.end);
            return Voice::RoomFor(length - LAST_SYLLABLE);
        }
        Voice::Caller
    }

    fn begin_utterance(&mut self) {
        // The old mean also counts for less against the new speech.
        let (lowered, (sum, count)) = (self.lowered(), self.level);
        let room_voice = if self.room_voice < CALL_OUT.end { 0 } else { self.room_voice };
        let level = (sum * lowered * lowered, count * lowered);
        *self = Self { level, faint: Some(Stretch::default()), room_voice, ..Self::default() };
    }

    fn lowered(&self) -> f32 {
        10_f32.powf(-self.fade_db.max(self.call_out_db) / 10.0)
    }

    fn forget(&mut self) {
        if self.silence >= PAUSE {
            self.faint = None;
        }
        if self.silence == WAIT && CALL_OUT.contains(&self.room_voice) {
            (self.call_out_db, self.room_voice) = (self.call_out_db + CALL_OUT_DB, 0);
        } else if self.silence == WAIT {
            self.room_voice = self.room_voice.min(MOST_ROOM_VOICE) / 2;
        }
        if self.silence >= FADES_AFTER {
            self.fade_db = MOST_FADE_DB.min(self.fade_db + FADE_DB);
        }
        if self.silence >= ROOM_FORGOTTEN {
            self.room_voice = 0;
        }
        if self.silence >= CALLER_FORGOTTEN {
            self.level = (0.0, 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For stretches of milliseconds at some level in dB, or of silence: the milliseconds of each that are the caller's.
    fn heard<const N: usize>(stretches: [(u64, Option<i8>); N]) -> [u64; N] {
        let mut foreground = Foreground::default();
        stretches.map(|(ms, decibels)| {
            let power = decibels.map_or(0.0, |decibels| 0.01 * 10_f32.powf(f32::from(decibels) / 10.0));
            (0..ms / 16).fold(0, |own, _| match foreground.hear(power, decibels.is_some()) {
                Voice::Caller if decibels.is_some() => own + 16,
                Voice::RoomFor(samples) => own + 16 - samples / MS,
                Voice::Caller | Voice::Room => own,
            })
        })
    }

    #[test]
    fn a_much_fainter_voice_is_the_rooms_and_a_softer_one_is_the_callers() {
        let again = [(1600, Some(0)), (16_000, Some(-20)), (1600, Some(-3)), (1600, Some(-20))];
        assert_eq!(heard(again), [1600, 320, 1600, 320]);
        assert_eq!(heard([(1600, Some(0)), (800, None), (8000, Some(-30))]), [1600, 0, 0]);
        assert_eq!(heard([(1600, Some(0)), (3200, Some(-12)), (800, None), (320, Some(-10))]), [1600, 3200, 0, 320]);
    }

    #[test]
    fn a_room_that_speaks_first_gives_way_to_the_caller() {
        assert_eq!(heard([(8000, Some(-20)), (800, Some(0)), (8000, Some(-20))]), [8000, 800, 320]);
    }

    #[test]
    fn a_caller_who_has_moved_away_is_heard_again_after_a_silence() {
        assert_eq!(heard([(1600, Some(0)), (8000, None), (1600, Some(-20))]), [1600, 0, 1600]);
        assert_eq!(heard([(1600, Some(0)), (8000, None), (1600, Some(-30))]), [1600, 0, 0]);
        assert_eq!(heard([(1600, Some(0)), (16_000, None), (1600, Some(-30))]), [1600, 0, 1600]);
    }

    #[test]
    fn a_faint_caller_who_calls_out_and_waits_is_heard_in_the_end() {
        let (first, wait, hello, long) = ((1600, Some(0)), (1600, None), (400, Some(-18)), (4800, Some(-18)));
        assert_eq!(heard([first, wait, hello, wait, hello]), [1600, 0, 0, 0, 400]);
        assert_eq!(heard([first, wait, long, wait, hello, wait, hello]), [1600, 0, 0, 0, 0, 0, 400]);
    }
}
