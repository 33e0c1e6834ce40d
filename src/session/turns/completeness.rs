//! How long to wait in a pause, going by whether the words so far sound finished.

use super::overlap::{OPENERS, is_among, is_digits, is_murmur, words};
use crate::protocol::Eagerness;

/// A sentence seldom ends on one of these.
const DANGLING: &[&str] = &[
    "a", "an", "and", "as", "because", "between", "but", "i", "i'd", "i'll", "i'm", "if", "into", "my", "of", "or",
    "our", "than", "the", "their", "they", "to", "very", "we", "whether", "your",
];
/// The thinker's probability that a sentence ends here, above which it probably does and below which it does not.
const LIKELY: f32 = 0.1;
const UNLIKELY: f32 = 0.002;
/// The same, for the probability that the voice sounds finished.
const SOUNDS_FINISHED: f32 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completeness {
    Finished,
    /// A statement that could end here, as many could that go on. Only its intonation can tell.
    Plausible,
    Unsure,
    Unlikely,
    Unfinished,
}

impl Completeness {
    /// For a plausible end, given the probability that it sounds finished.
    pub fn of_intonation(probability: f32) -> Self {
        if probability >= SOUNDS_FINISHED { Self::Finished } else { Self::Unsure }
    }

    pub fn patience_ms(self, eagerness: Eagerness) -> u64 {
        let [finished, unsure, unfinished] = match eagerness {
            Eagerness::High => [250, 800, 2000],
            Eagerness::Medium | Eagerness::Auto => [350, 1200, 4000],
            Eagerness::Low => [600, 2000, 8000],
        };
        match self {
            Self::Finished | Self::Plausible => finished,
            Self::Unsure => unsure,
            Self::Unlikely => (unsure + unfinished) / 2,
            Self::Unfinished => unfinished,
        }
    }
}

/// `ending` is `None` on a server with no thinker of its own.
pub fn completeness(transcript: &str, ending: Option<f32>) -> Completeness {
    use Completeness::*;
    let (text, words) = (transcript.trim_end(), words(transcript));
    let Some(last) = words.last().map(String::as_str) else { return Finished };
    let asks = text.ends_with(['?', '？']);
    let dictated: usize = words
        .iter()
        .rev()
        .take_while(|word| is_digits(word))
        .map(|word| word.matches(char::is_numeric).count().max(1))
        .sum();
    let ending = ending.unwrap_or(if text.ends_with(['.', '?', '!', '。', '？']) { LIKELY } else { UNLIKELY });
    if DANGLING.contains(&last) && (!asks || ending < LIKELY) || is_murmur(last) && words.len() > 1 {
        Unfinished
    } else if text.ends_with([',', '-', '…']) || text.ends_with("...") || (dictated >= 3 && !asks) {
        Unsure
    } else if ending >= LIKELY / if asks { 4.0 } else { 1.0 }
        || words.len() == 1 && ["yes", "no", "stop", "thanks", "okay"].contains(&last)
    {
        if asks || words.len() == 1 || is_request(text) { Finished } else { Plausible }
    } else if ending >= UNLIKELY || asks {
        Unsure
    } else {
        Unlikely
    }
}

/// Hearing often gives a question a full stop, and an order has one anyway.
fn is_request(text: &str) -> bool {
    let last = text.trim_end_matches(['.', '!']).rsplit(['.', '!', '?']).next().unwrap_or_default();
    words(last).first().is_some_and(|first| is_among(OPENERS, first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finished_sentence_ends_sooner_than_an_open_one() {
        let patience = |text, ending| completeness(text, Some(ending)).patience_ms(Eagerness::Auto);
        assert!(patience("What is the capital of France?", 0.9) < 500);
        assert!(patience("No.", 0.01) < 500);
        for open in ["What is the capital of?", "I would like to, um.", "I was thinking...", "My number is 415."] {
            assert!(patience(open, 0.05) > 1000, "{open}");
        }
        assert!(patience("Call five five five.", 0.9) > 1000);
    }

    #[test]
    fn only_a_statement_is_left_to_its_intonation() {
        let is_left = |text| completeness(text, Some(0.9)) == Completeness::Plausible;
        assert!(is_left("I went to the shop.") && is_left("Who knows? I went to the shop."));
        assert!(!["Is it far?", "Hello. Tell me more.", "Who wrote Hamlet.", "Tuesday."].into_iter().any(is_left));
    }
}
