//! Transcription of speech of any length: which window comes next, and what the windows add up to. It needs no device.

use std::ops::Range;

use super::margins::Margins;
use super::phrases::Phrases;
use super::routes::{DOUBTED, mean_log_prob};
use super::search::{Emission, Rules};
use super::vocabulary::Vocabulary;
use super::{languages, lead_in, silences};
use crate::compute::TokenMask;
use crate::media::MODEL_RATE;
use crate::models::conformer::{Features, Frontend, WINDOW_S};
use crate::models::roles::{TimedWord, Transcript, Utterance};
use crate::models::segments::{is_audible, next_segment};

const SAMPLES_PER_MS: usize = MODEL_RATE as usize / 1000;

/// One utterance, and how far it has come.
pub struct Transcription {
    utterance: Utterance,
    /// It is in one of these, which are all the model's.
    languages: Vec<String>,
    pub mask: TokenMask,
    phrases: Phrases,
    segment: Range<usize>,
    margins: Margins,
    words: Vec<TimedWord>,
    confidence: Option<f32>,
    /// The plain windows are done, and any further one has the lead-in.
    has_lead_in: bool,
}

impl Transcription {
    /// `known` are the model's languages. Any others that the utterance names are passed over.
    pub fn new(vocabulary: &Vocabulary, known: &[String], utterance: Utterance) -> Self {
        let among = |named: &[String]| Vec::from_iter(named.iter().filter(|code| known.contains(code)).cloned());
        let choices = [among(utterance.language.as_slice()), among(&utterance.languages), known.to_vec()];
        let languages = choices.into_iter().find(|codes| !codes.is_empty()).unwrap_or_default();
        Self {
            mask: vocabulary.mask(&Vec::from_iter(languages.iter().map(|code| languages::script(code)))),
            phrases: Phrases::new(vocabulary, &utterance.keywords, utterance.prompt.as_deref().unwrap_or_default()),
            utterance,
            languages,
            segment: 0..0,
            margins: Margins::default(),
            words: Vec::new(),
            confidence: None,
            has_lead_in: false,
        }
    }

    pub fn rules<'a>(&'a self, vocabulary: &'a Vocabulary) -> Rules<'a> {
        Rules { vocabulary, phrases: &self.phrases }
    }

    /// Moves on to the next window that is audible, or to a second look at the only one.
    pub fn next_window(&mut self, vocabulary: &Vocabulary, frontend: &Frontend) -> Option<Features> {
        let Utterance { ref samples, is_excerpt, needs_vad, .. } = self.utterance;
        while self.segment.end < samples.len() {
            // Margins take a part of a second.
            self.segment = next_segment(samples, self.segment.end, WINDOW_S - usize::from(is_excerpt));
            let window = &samples[self.segment.clone()];
            if is_audible(window, needs_vad) {
                // Longer sound is heard better as it is.
                if is_excerpt {
                    self.margins = Margins::EXCERPT;
                } else if samples.len() <= lead_in::LONGEST && !vocabulary.is_stand_in {
                    self.margins = Margins::missing_from(window);
                }
                return Some(frontend.compute(&self.margins.around(window)));
            }
        }
        let is_lone = (1..=2).contains(&self.words.len()) && samples.len() <= lead_in::LONGEST;
        let is_doubted = is_lone && !lead_in::is_short_answer(&self.words) && !self.utterance.is_glimpse;
        // With no sign of the language yet, two clear words are taken as they are: "Guten Tag".
        let is_english = match (&self.languages[..], &self.utterance.likely_language) {
            ([only], _) => only == "en",
            (allowed, _) if !allowed.iter().any(|code| code == "en") => false,
            (_, Some(likely)) => likely == "en",
            (_, None) => self.words.len() == 1 || mean_log_prob(&self.words) < DOUBTED,
        };
        let has_looked = std::mem::replace(&mut self.has_lead_in, true);
        (is_doubted && is_english && !has_looked).then(|| frontend.compute(&lead_in::before(samples)))
    }

    /// Takes the tokens of the latest window.
    pub fn add(&mut self, vocabulary: &Vocabulary, emissions: &[Emission]) {
        let [start_ms, end_ms] = [self.segment.start, self.segment.end].map(|at| (at / SAMPLES_PER_MS) as u32);
        if self.has_lead_in {
            let mut words = lead_in::words_after(vocabulary.words(emissions, 0));
            words
                .iter_mut()
                .for_each(|word| (word.start_ms, word.end_ms) = (word.start_ms.min(end_ms), word.end_ms.min(end_ms)));
            if let Some(first) = words.first() {
                (self.confidence, self.words) = (Some(first.log_prob.exp()), words);
            }
            return;
        }
        let mut words = vocabulary.words(emissions, start_ms);
        self.margins.remove(&mut words, start_ms, end_ms);
        if !self.utterance.is_excerpt && !vocabulary.is_stand_in {
            silences::leave_out(&mut words, &self.utterance.samples[self.segment.clone()], start_ms);
        }
        self.confidence = self.confidence.or(emissions.first().map(|first| first.log_prob.exp()));
        // Random weights doubt every word, and a session would take them all for noise.
        if vocabulary.is_stand_in {
            words.iter_mut().for_each(|word| word.log_prob = 0.0);
            self.confidence = Some(1.0);
        }
        self.words.extend(words);
    }

    pub fn finish(self) -> Transcript {
        let text = String::from_iter(self.words.iter().map(|word| word.text.as_str())).trim().to_owned();
        let language = languages::detect(&text, &self.languages, self.likely()).cloned().unwrap_or_default();
        Transcript { text, language, confidence: self.confidence.unwrap_or(0.0), words: self.words, sounds: Vec::new() }
    }

    fn likely(&self) -> &str {
        self.utterance.likely_language.as_deref().unwrap_or("en")
    }
}
