//! Which of the two recognisers an utterance goes to next. It needs no device.
//!
//! Parakeet hears all that it may be able to. Whisper hears the rest, and names the language when Parakeet's own words
//! leave that in doubt, so a call in one language pays for one model.

use super::{languages, lead_in};
use crate::models::roles::{TimedWord, Transcript, Utterance};
use crate::models::segments::SECOND;

/// Parakeet's mean log-probability for a word is below this in languages that it does not know, and seldom otherwise.
pub const DOUBTED: f32 = -0.3;
/// The same, for words that do not look like their language either.
const DOUBTED_IF_ODD: f32 = -0.12;
/// Whisper names the language from this much.
const SAMPLE: usize = 5 * SECOND;

#[derive(Debug, PartialEq)]
pub enum Route {
    Parakeet,
    /// Whisper is to name the language of this, and until then Parakeet's transcript waits.
    Identify(Utterance, Transcript),
    Whisper(Utterance),
    Done(Transcript),
}

/// The languages of each.
pub struct Routes {
    pub parakeet: Vec<String>,
    pub whisper: Vec<String>,
}

impl Routes {
    pub fn first(&self, utterance: &Utterance) -> Route {
        let is_foreign = |code: &String| !self.parakeet.contains(code);
        let is_beyond = match (&utterance.language, &utterance.languages[..]) {
            (Some(language), _) => is_foreign(language),
            (None, allowed) if !allowed.is_empty() && allowed.iter().all(is_foreign) => true,
            (None, allowed) => {
                let likely = utterance.likely_language.as_ref();
                likely.is_some_and(|code| is_foreign(code) && (allowed.is_empty() || allowed.contains(code)))
            }
        };
        // Parakeet gives no words for most first syllables, which is all that a glimpse has.
        if is_beyond || utterance.translates || utterance.is_glimpse {
            Route::Whisper(utterance.clone())
        } else {
            Route::Parakeet
        }
    }

    pub fn after_parakeet(&self, utterance: &Utterance, heard: Transcript) -> Route {
        if heard.words.is_empty() {
            // Parakeet has none for noise, but also for many a lone word, and for many languages that it lacks.
            let is_known = utterance.language.as_ref().is_none_or(|code| self.whisper.contains(code));
            let again = Utterance { needs_vad: true, ..utterance.clone() };
            return if is_known { Route::Whisper(again) } else { Route::Done(heard) };
        }
        let likeliest = languages::likeliest(&heard.text, &self.parakeet);
        let is_odd = likeliest != Some(&heard.language);
        let least = if is_odd { DOUBTED_IF_ODD } else { DOUBTED };
        let is_doubted = mean_log_prob(&heard.words) < least;
        let clear = languages::clear_language(&heard.text, &self.parakeet).filter(|_| heard.words.len() >= 3);
        let allowed = if utterance.language.is_some() { utterance.language.as_slice() } else { &utterance.languages };
        let has_strayed = clear.is_some_and(|code| !allowed.is_empty() && !allowed.contains(code))
            && !allowed.iter().any(|code| languages::is_undetectable(code));
        if let [language] = allowed {
            // A short word is easily taken for a foreign one. English has its lead-in.
            let may_have_strayed = is_doubted && heard.words.len() <= 2 && language != "en";
            let is_redone = (has_strayed || may_have_strayed) && self.whisper.contains(language);
            return if is_redone { Route::Whisper(in_language(utterance, language)) } else { Route::Done(heard) };
        } else if has_strayed {
            return Route::Whisper(utterance.clone());
        }

        // A short sentence is too little for the detector to overrule English, even if it has no English in it.
        let is_unenglish =
            is_odd && heard.language == "en" && heard.words.len() >= 3 && !languages::has_english(&heard.text);
        let is_as_expected = heard.language == utterance.likely_language.as_deref().unwrap_or("en") && !is_unenglish;
        let is_settled = !is_doubted && (is_as_expected || clear.is_some())
            || is_as_expected && lead_in::is_short_answer(&heard.words);
        // Words that Parakeet is sure of are in one of its languages, and show the script.
        let fits = |code: &&String| {
            is_doubted || self.parakeet.contains(code) && languages::script(code) == languages::script(&heard.language)
        };
        let choices = self.whisper.iter().filter(|code| allowed.is_empty() || allowed.contains(code)).filter(fits);
        let languages = Vec::from_iter(choices.cloned());
        if is_settled || languages.len() < 2 {
            return Route::Done(heard);
        }
        let start = (heard.words[0].start_ms as usize * SECOND / 1000).saturating_sub(SECOND / 2);
        let written = if is_unenglish { likeliest } else { Some(&heard.language) };
        let sample = Utterance {
            samples: utterance.samples.iter().skip(start).take(SAMPLE).copied().collect(),
            likely_language: written.cloned().filter(|_| !is_doubted).or(utterance.likely_language.clone()),
            languages,
            is_glimpse: true,
            ..Utterance::default()
        };
        Route::Identify(sample, heard)
    }

    pub fn after_identifying(&self, utterance: &Utterance, heard: Transcript, sample: Transcript) -> Route {
        // English is what Whisper names when it cannot follow a voice.
        let is_surely_not_english = heard.language != "en"
            && heard.words.len() >= 3
            && mean_log_prob(&heard.words) >= DOUBTED
            && !languages::has_english(&heard.text);
        if sample.text.is_empty() || (sample.language == "en" && is_surely_not_english) {
            Route::Done(heard)
        } else if !self.parakeet.contains(&sample.language) {
            Route::Whisper(in_language(utterance, &sample.language))
        } else {
            Route::Done(Transcript { language: sample.language, ..heard })
        }
    }
}

pub fn mean_log_prob(words: &[TimedWord]) -> f32 {
    words.iter().map(|word| word.log_prob).sum::<f32>() / words.len() as f32
}

fn in_language(utterance: &Utterance, code: &str) -> Utterance {
    Utterance { language: Some(code.into()), ..utterance.clone() }
}
