//! Moshi has no token for the start or the end of a turn, so those are told from its words and its loudness.

use crate::models::roles::Turn;

/// -40 dBFS.
const AUDIBLE: f32 = 0.01;
/// A turn ends after this many frames with neither words nor sound: about a second.
const PAUSE: usize = 12;
/// A model that was told to yield has done so after this many. It is given up on after the second number.
const YIELDED: usize = 4;
const LONGEST_YIELD: usize = 25;

#[derive(Default)]
pub struct Turns {
    is_speaking: bool,
    quiet: usize,
    /// The frames for which it may yet be held to silence.
    yielding: usize,
}

impl Turns {
    pub fn yield_now(&mut self) {
        self.yielding = if self.is_speaking { LONGEST_YIELD } else { self.yielding.max(1) };
        self.is_speaking = false;
    }

    /// Whether its text is to be padding, which its sound soon follows into silence.
    pub fn is_yielding(&self) -> bool {
        self.yielding > 0
    }

    pub fn follow(&mut self, text: &str, sound: &[f32]) -> Turn {
        let power = sound.iter().map(|sample| sample * sample).sum::<f32>() / sound.len() as f32;
        self.quiet = if text.is_empty() && power.sqrt() < AUDIBLE { self.quiet + 1 } else { 0 };
        if self.is_yielding() {
            self.yielding = if self.quiet >= YIELDED { 0 } else { self.yielding - 1 };
            return Turn::Listening;
        }
        let was_speaking = self.is_speaking;
        self.is_speaking = self.quiet == 0 || (was_speaking && self.quiet < PAUSE);
        match (was_speaking, self.is_speaking) {
            (_, true) => Turn::Speaking,
            (true, false) => Turn::Ending,
            (false, false) => Turn::Listening,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `w` is a word, `s` is sound, `.` is neither, and `!` is sound in a frame that must yield.
    fn turns(frames: &str) -> String {
        let mut turns = Turns::default();
        let follow = |frame| {
            if frame == '!' {
                turns.yield_now();
            }
            let sound = [if "s!".contains(frame) { 0.1 } else { 0.001 }];
            ['-', 'S', 'E'][turns.follow(if frame == 'w' { "word" } else { "" }, &sound) as usize]
        };
        frames.chars().map(follow).collect()
    }

    #[test]
    fn a_turn_runs_from_a_word_or_a_sound_to_a_second_of_neither() {
        assert_eq!(turns("..w.ss...s.............s"), "--SSSSSSSSSSSSSSSSSSSE-S");
    }

    #[test]
    fn a_model_that_yields_is_not_heard_until_it_has_paused_or_two_seconds_have_passed() {
        assert_eq!(turns("ws!ss..s....s"), "SS----------S");
        assert_eq!(turns(&format!("s!{}", "s".repeat(25))), format!("S{}S", "-".repeat(25)));
    }
}
