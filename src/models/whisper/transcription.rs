//! Greedy transcription of speech of any length: which window comes next, and what each token means. It needs no device.

use std::ops::Range;

use super::alignment::Alignment;
use super::network::{Spectrogram, TEXT_POSITIONS};
use super::repetition::before_repetition;
use super::vocabulary::Vocabulary;
use crate::compute::Sampled;
use crate::media::Mel;
use crate::models::batch::Status;
use crate::models::encoder::Encoding;
use crate::models::roles::{TimedWord, Transcript, Utterance};
use crate::models::segments::{SECOND, is_audible, next_segment};

const FULL_WINDOW_S: usize = 30;
/// The decoder ends cleanly only if it hears some silence after the speech.
const TRAILING_SILENCE_S: usize = 3;
/// Added to the log-probability of the likely language: on a word or two, detection is little better than chance.
const LANGUAGE_PRIOR: f32 = 2.5;
/// Whisper's own test for a window without speech needs both of these.
const NO_SPEECH_ABOVE: f32 = 0.6;
const MEAN_LOG_PROB_BELOW: f32 = -1.0;
/// That test lets through the word or two that it makes of a bang or a chime. This one is for those.
const GUESS_TOKENS: usize = 4;
const GUESS_NO_SPEECH: f32 = 0.45;
const GUESS_LOG_PROB: f32 = -2.4;
/// large-v3-turbo gives "no speech" about 1e-10 whatever it hears, so only its doubt about a word gives a guess away.
const NO_VERDICT_BELOW: f32 = 1e-8;
const NO_VERDICT_GUESS_LOG_PROB: f32 = -1.6;
const HURRIED_TOKENS: usize = 8;
/// The pace of ordinary speech, which random weights are held to.
const FORCED_TOKENS_PER_S: usize = 3;

/// What all of a model's transcriptions go by.
pub struct Rules {
    pub vocabulary: Vocabulary,
    pub mel: Mel,
    /// For an utterance that names none: a code, or `auto`.
    pub language: String,
    pub min_window_s: usize,
    /// The number of alignment heads, and the width of each.
    pub head_shape: (usize, usize),
}

/// A sequence of utterances.
#[derive(Default)]
pub struct Transcription {
    /// The language that was detected in the first of them to have words.
    detected: Option<usize>,
    progress: Option<Progress>,
    encoding: Encoding<Spectrogram>,
    decoding: Decoding,
}

/// One utterance, and how far it has come.
struct Progress {
    utterance: Utterance,
    language: Option<usize>,
    detects: bool,
    /// Empty until it has been prepared.
    opening: Vec<u32>,
    text: String,
    words: Vec<TimedWord>,
    /// The segment's words, until the CPU pool has timed them.
    untimed: Option<Alignment>,
    confidence: Option<f32>,
    segment: Range<usize>,
    /// `None` once the segment has been transcribed.
    window_s: Option<usize>,
}

/// The text of one window.
#[derive(Default)]
struct Decoding {
    /// The tokens in the cache.
    known: usize,
    pending: Vec<u32>,
    /// Known once the opening has been prefilled.
    no_speech: Option<f32>,
    words: Vec<u32>,
    log_probs: Vec<f32>,
    /// If times are needed, the alignment heads' keys for the window, and their queries for each choice of a token.
    keys: Vec<f32>,
    queries: Vec<f32>,
}

enum Next {
    Token,
    EndOfSegment,
    FullWindow,
}

impl AsRef<Encoding<Spectrogram>> for Transcription {
    fn as_ref(&self) -> &Encoding<Spectrogram> {
        &self.encoding
    }
}

impl AsMut<Encoding<Spectrogram>> for Transcription {
    fn as_mut(&mut self) -> &mut Encoding<Spectrogram> {
        &mut self.encoding
    }
}

impl Transcription {
    pub fn status(&self) -> Status {
        match (&self.progress, &self.encoding.window) {
            (None, _) => Status::Idle,
            (Some(_), None) => Status::NeedsCpu,
            (Some(_), Some(_)) => Status::Ready,
        }
    }

    /// A language that the model does not know is detected instead.
    pub fn begin(&mut self, rules: &Rules, mut utterance: Utterance) {
        let known = &rules.vocabulary.languages;
        utterance.languages.retain(|code| known.contains(code));
        let index = |code: &str| known.iter().position(|known| known == code);
        let is_allowed = |index: &usize| allows(&utterance, &known[*index]);
        let asked = utterance.language.as_deref().map_or_else(|| index(&rules.language).filter(is_allowed), index);
        // A glimpse is too short to tell a language from, unless it is given some to choose among.
        let assumes = utterance.is_glimpse && utterance.language.is_none() && utterance.languages.is_empty();
        let language = asked.or(self.detected.filter(is_allowed)).or(index("en").filter(|_| assumes));
        self.progress = Some(Progress {
            utterance,
            language,
            detects: language.is_none(),
            opening: Vec::new(),
            text: String::new(),
            words: Vec::new(),
            untimed: None,
            confidence: None,
            segment: 0..0,
            window_s: None,
        });
    }

    /// Times the words of the last window, and makes the next, unless nothing audible is left.
    pub fn prepare(&mut self, rules: &Rules) {
        let Some(progress) = &mut self.progress else { return };
        if progress.opening.is_empty() {
            progress.opening = rules.vocabulary.opening(&progress.utterance);
        }
        if let Some(untimed) = progress.untimed.take() {
            progress.words.extend(untimed.words(rules, &progress.utterance.samples, progress.segment.clone()));
        }
        progress.window_s = progress.window_s.or_else(|| progress.next_segment(rules));
        let samples = &progress.utterance.samples[progress.segment.clone()];
        self.encoding.window = progress.window_s.map(|window_s| Spectrogram::new(&rules.mel, samples, window_s * 100));
    }

    /// Ends the utterance, if all of it has been transcribed.
    pub fn finish(&mut self, rules: &Rules) -> Option<Transcript> {
        let is_done = |own: &mut Progress| {
            own.window_s.is_none() && own.untimed.is_none() && own.segment.end == own.utterance.samples.len()
        };
        let Progress { language, detects, text, mut words, confidence, .. } = self.progress.take_if(is_done)?;
        if detects && !text.trim().is_empty() {
            self.detected = language;
        }
        if let Some(last) = words.last_mut() {
            last.text.truncate(last.text.trim_end().len());
        }
        Some(Transcript {
            text: text.trim().into(),
            language: language.map(|index| rules.vocabulary.languages[index].clone()).unwrap_or_default(),
            confidence: confidence.unwrap_or(0.0),
            words,
            ..Transcript::default()
        })
    }

    /// Its window has been encoded.
    pub fn begin_decoding(&mut self, keys: Vec<f32>) {
        let pending = self.progress.as_ref().map(|progress| progress.opening.clone()).unwrap_or_default();
        self.decoding = Decoding { pending, keys, ..Decoding::default() };
    }

    pub fn needs_times(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.utterance.needs_times)
    }

    /// The alignment heads' queries for the choice that is about to be accepted.
    pub fn keep_query(&mut self, query: &[f32]) {
        self.decoding.queries.extend(query);
    }

    pub fn audio_rows(&self) -> usize {
        self.encoding.window.as_ref().map_or(0, Spectrogram::rows)
    }

    /// Takes at most this many tokens for the decoder. Gives the position of the first, and whether none is left.
    pub fn take_tokens(&mut self, most: usize) -> (usize, Vec<u32>, bool) {
        let Decoding { known, pending, .. } = &mut self.decoding;
        let tokens: Vec<u32> = pending.drain(..most.min(pending.len())).collect();
        *known += tokens.len();
        (*known - tokens.len(), tokens, pending.is_empty())
    }

    /// Whether the next logits say what language it is, rather than a word.
    pub fn is_opening(&self) -> bool {
        self.decoding.no_speech.is_none()
    }

    /// Takes the decoder's choice or, while it [`Self::is_opening`], the log-probabilities of [`Vocabulary::verdicts`].
    /// Gives whether it has finished with its window.
    pub fn accept(&mut self, rules: &Rules, sampled: Sampled, verdicts: &[f32]) -> bool {
        let (Some(progress), vocabulary, decoding) = (&mut self.progress, &rules.vocabulary, &mut self.decoding) else {
            return true;
        };
        let Some(no_speech) = decoding.no_speech else {
            let Some((no_speech, languages)) = verdicts.split_last() else { return false };
            let likely = progress.utterance.likely_language.as_deref().unwrap_or("en");
            let score = |i: usize| languages[i] + if vocabulary.languages[i] == likely { LANGUAGE_PRIOR } else { 0.0 };
            let allowed = (0..languages.len()).filter(|&i| allows(&progress.utterance, &vocabulary.languages[i]));
            let detect = || allowed.max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap_or(0);
            let language = *progress.language.get_or_insert_with(detect);
            decoding.pending = vocabulary.task(language, progress.utterance.translates);
            decoding.no_speech = Some(no_speech.exp());
            return false;
        };
        decoding.log_probs.push(sampled.log_prob);
        decoding.words.extend((sampled.token != vocabulary.end).then_some(sampled.token));
        let next = match sampled.token == vocabulary.end {
            true => Next::EndOfSegment,
            false if vocabulary.is_stand_in => progress.after_forced_word(decoding),
            false => progress.after_word(decoding),
        };
        match next {
            Next::Token => decoding.pending.push(sampled.token),
            Next::FullWindow => progress.window_s = Some(FULL_WINDOW_S),
            Next::EndOfSegment => progress.end_segment(vocabulary, std::mem::take(decoding), no_speech),
        }
        !matches!(next, Next::Token)
    }
}

fn allows(Utterance { languages, .. }: &Utterance, code: &String) -> bool {
    languages.is_empty() || languages.contains(code)
}

impl Progress {
    /// Moves on to the next segment that is audible, and gives the length of its window.
    fn next_segment(&mut self, rules: &Rules) -> Option<usize> {
        let (samples, is_first) = (&self.utterance.samples, self.segment.is_empty());
        while self.segment.end < samples.len() {
            self.segment = next_segment(samples, self.segment.end, FULL_WINDOW_S);
            if is_audible(&samples[self.segment.clone()], self.utterance.needs_vad) {
                let seconds = self.segment.len().div_ceil(SECOND);
                // A glimpse trades accuracy for time.
                let window_s = match self.utterance.is_glimpse && is_first {
                    true => (seconds + 1).max(rules.min_window_s / 2),
                    false => (seconds + TRAILING_SILENCE_S).max(rules.min_window_s),
                };
                return Some(window_s.min(FULL_WINDOW_S));
            }
        }
        None
    }

    /// Cuts off the words that are not to be kept.
    fn after_word(&self, Decoding { known, words, .. }: &mut Decoding) -> Next {
        // No language is spoken at 20 tokens a second.
        let most = 16 + 20 * self.segment.len() / SECOND;
        let is_spent = words.len() >= most || *known == TEXT_POSITIONS;
        let kept = if self.utterance.is_glimpse {
            before_repetition(words, 2, 4).or((words.len() == HURRIED_TOKENS).then_some(HURRIED_TOKENS))
        } else if self.window_s == Some(FULL_WINDOW_S) {
            before_repetition(words, 4, 32)
        } else if is_spent || before_repetition(words, 2, 10).is_some() {
            // A short window is where the decoder loops, so the first sign of it calls for the full one.
            return Next::FullWindow;
        } else {
            None
        };
        words.truncate(kept.unwrap_or(words.len()));
        if kept.is_some() || is_spent { Next::EndOfSegment } else { Next::Token }
    }

    fn after_forced_word(&self, decoding: &Decoding) -> Next {
        let most = if self.utterance.is_glimpse { HURRIED_TOKENS } else { usize::MAX };
        let length = (FORCED_TOKENS_PER_S * self.segment.len()).div_ceil(SECOND).min(most);
        if decoding.words.len() >= length { Next::EndOfSegment } else { Next::Token }
    }

    fn end_segment(&mut self, vocabulary: &Vocabulary, decoding: Decoding, no_speech: f32) {
        let Decoding { words, log_probs, keys, queries, .. } = decoding;
        let read = &log_probs[..log_probs.len().min(words.len() + 1)];
        let mean = read.iter().sum::<f32>() / read.len() as f32;
        tracing::debug!(no_speech, mean, first = read[0], window_s = self.window_s, "transcribed");
        let is_silence = no_speech > NO_SPEECH_ABOVE && mean < MEAN_LOG_PROB_BELOW;
        let is_doubted = if no_speech < NO_VERDICT_BELOW {
            read[0] < NO_VERDICT_GUESS_LOG_PROB
        } else {
            no_speech > GUESS_NO_SPEECH && read[0] < GUESS_LOG_PROB
        };
        let is_guess = words.len() <= GUESS_TOKENS && is_doubted;
        if vocabulary.is_stand_in || !(is_silence || is_guess) {
            // Random weights doubt every word, and a session would take them all for noise.
            self.confidence.get_or_insert(if vocabulary.is_stand_in { 1.0 } else { read[0].exp() });
            self.text += &vocabulary.text(&words);
            self.untimed = self.utterance.needs_times.then_some(Alignment { tokens: words, log_probs, keys, queries });
        }
        self.window_s = None;
    }
}
