//! From the thinker's answers about successive frames to the moment that something happened.

use super::condition::{Subject, Visual};
use super::words::pattern;
use crate::media::Thumbnail;

/// The line between no and yes. Odds are natural logarithms, and the model leans a little towards yes.
const LINE: f32 = 0.4;
/// An answer this near the line could be either.
const DOUBT: f32 = 0.4;
/// An answer that has moved this far from an earlier one shows a change in the picture.
const SWING: f32 = 1.0;
/// A yes may fall this short of the line, if it leaps this far beyond every earlier answer.
const SHORTFALL: f32 = 1.1;
const LEAP: f32 = 2.2;
/// The mean level, of 255, below which a picture is dark.
const DARK: f32 = 45.0;

/// The frame around the question is that of SmolVLM's training data. "Answer yes or no" draws far more false yeses.
pub fn question(subject: &Subject) -> Option<String> {
    let question = match subject {
        Subject::Darkness => return None,
        Subject::Thing(thing) if thing.starts_with("a ") || thing.starts_with("an ") => {
            format!("Is there {thing} in the image?")
        }
        Subject::Thing(things) => format!("Are there {things} in the image?"),
        Subject::Statement(state) => match pattern!("^(.+?) (is|are) (.+)$").captures(state) {
            Some(parts) => format!("{} {} {}?", if &parts[2] == "is" { "Is" } else { "Are" }, &parts[1], &parts[3]),
            None => format!("Is this statement true of the image: \"{state}\"?"),
        },
    };
    Some(format!("Question: {question}\nGive a very brief answer."))
}

pub fn is_surely_yes(odds: f32) -> bool {
    odds >= LINE + DOUBT
}

/// The model sees the same room in any light, so darkness is measured. This gives it as odds.
pub fn darkness(frame: &Thumbnail) -> f32 {
    LINE + (DARK - frame.brightness()) / 10.0
}

#[derive(Default)]
pub struct Lookout {
    /// The answers that were furthest from the wanted one and nearest to it, since it last happened.
    range: Option<(f32, f32)>,
    has_happened_before: bool,
}

impl Lookout {
    pub fn has_happened(&mut self, visual: &Visual, odds: f32) -> bool {
        let margin = if visual.wanted { odds - LINE } else { LINE - odds };
        let has_happened = match self.range {
            Some((furthest, nearest)) => {
                let has_crossed = margin >= 0.0 && furthest < DOUBT && margin - furthest >= SWING;
                has_crossed || (visual.wanted && (-SHORTFALL..0.0).contains(&margin) && margin - nearest >= LEAP)
            }
            // It may have been so all along.
            None => margin >= DOUBT && !visual.is_change && !self.has_happened_before,
        };
        let widened =
            self.range.map_or((margin, margin), |(furthest, nearest)| (furthest.min(margin), nearest.max(margin)));
        self.range = (!has_happened).then_some(widened);
        self.has_happened_before |= has_happened;
        has_happened
    }
}
