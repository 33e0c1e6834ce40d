//! How much of each spoken reply the caller has heard.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::engine::Clause;
use crate::protocol::{HistoryPolicy, Playback, ResponseIds, TextMark};

/// The spoken replies that can still be acknowledged or truncated.
pub const MAX_SPOKEN: usize = 64;
/// A caller may answer a question this long before its last word ends, or this long after.
const EARLY_ANSWER_MS: u64 = 1200;
const LATE_ANSWER_MS: u64 = 1200;
/// A reply's last sentence asks for an answer if it has one of these, question mark or not.
const REQUESTS: [&str; 5] = [" confirm ", " let me know ", " say ", " spell ", " tell me "];

/// The latest spoken replies, open or not, oldest first.
#[derive(Default)]
pub struct PlaybackLog(VecDeque<Spoken>);

impl PlaybackLog {
    pub fn push(&mut self, spoken: Spoken) {
        self.0.push_back(spoken);
        self.0.drain(..self.0.len().saturating_sub(MAX_SPOKEN));
    }

    pub fn remove(&mut self, response_id: &str) {
        self.0.retain(|spoken| spoken.ids.response_id != response_id);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Spoken> {
        self.0.iter()
    }

    pub fn latest(&self) -> Option<&Spoken> {
        self.0.back()
    }

    pub fn of_item(&self, item_id: &str) -> Option<&Spoken> {
        self.0.iter().rfind(|spoken| spoken.ids.item_id == item_id)
    }

    pub fn of_response_mut(&mut self, response_id: &str) -> Option<&mut Spoken> {
        self.find_mut(|ids| ids.response_id == response_id)
    }

    /// The latest that is meant.
    pub fn find_mut(&mut self, is_meant: impl Fn(&ResponseIds) -> bool) -> Option<&mut Spoken> {
        self.0.iter_mut().rfind(|spoken| is_meant(&spoken.ids))
    }

    /// When the player will fall silent, or did.
    pub fn end(&self) -> Option<Instant> {
        self.0.iter().filter_map(Spoken::ends).max()
    }

    pub fn is_audible(&self, moment: Instant) -> bool {
        self.end().is_some_and(|end| end > moment)
    }

    /// Whether a short word that began now would be an answer.
    pub fn is_asking(&self, now: Instant) -> bool {
        self.0.iter().any(|spoken| spoken.is_audible(now) && spoken.is_asking(now))
    }

    /// By item, the words that will have been heard when playback ends.
    pub fn heard_once_played(&self, policy: HistoryPolicy, despite_acks: bool, now: Instant) -> HashMap<&str, &str> {
        let heard = self.0.iter().map(|spoken| match spoken.is_playing_out(despite_acks, now) {
            true => (spoken.ids.item_id.as_str(), spoken.text.as_str()),
            false => (spoken.ids.item_id.as_str(), spoken.heard(policy, now)),
        });
        heard.collect()
    }
}

pub struct Spoken {
    pub ids: ResponseIds,
    rate: u64,
    pub text: String,
    /// Where each word ends: in bytes of the text, and in milliseconds.
    words: Vec<(usize, u64)>,
    samples: u64,
    /// When a player that never pauses reaches the end of what has been sent.
    runs_dry: Option<Instant>,
    /// All of its text has been spoken and sent.
    pub is_whole: bool,
    /// The client's own account: what it has played, and what it has committed to having played.
    acked: Option<(u64, u64)>,
    truncated_at: Option<u64>,
    /// The playback clock at the moment that the reply was stopped.
    stopped_at: Option<u64>,
}

impl Spoken {
    pub fn new(ids: ResponseIds, rate: u32) -> Self {
        Self {
            ids,
            rate: rate.into(),
            text: String::new(),
            words: Vec::new(),
            samples: 0,
            runs_dry: None,
            is_whole: false,
            acked: None,
            truncated_at: None,
            stopped_at: None,
        }
    }

    /// Before it has any sound.
    pub fn set_rate(&mut self, rate: u32) {
        self.rate = rate.into();
    }

    pub fn sent_ms(&self) -> u64 {
        self.samples * 1000 / self.rate
    }

    pub fn add_clause(&mut self, clause: &Clause) {
        let ms = |sample_end: usize| (self.samples + sample_end as u64) * 1000 / self.rate;
        let words: Vec<_> =
            clause.words.iter().map(|word| (self.text.len() + word.text_end, ms(word.sample_end))).collect();
        self.words.extend(words);
        self.text += &clause.text;
    }

    /// Times each word by its share of the text.
    pub fn spread_words(&mut self) {
        let (ms, bytes) = (self.sent_ms(), self.words.last().map_or(1, |(end, _)| *end) as u64);
        self.words.iter_mut().for_each(|(end, end_ms)| *end_ms = ms * *end as u64 / bytes);
    }

    /// Gives the words that end in the new audio. A player cannot start on it before `earliest`.
    pub fn add_audio(&mut self, samples: usize, earliest: Instant) -> Vec<TextMark> {
        let before = self.sent_ms();
        self.samples += samples as u64;
        let length = Duration::from_millis(self.sent_ms() - before);
        self.runs_dry = Some(self.runs_dry.map_or(earliest, |dry| dry.max(earliest)) + length);
        let ended = self.words.iter().filter(|(_, ms)| (before + 1..=self.sent_ms()).contains(ms));
        ended
            .map(|&(end, audio_end_ms)| TextMark { text_chars: self.prefix(end).chars().count(), audio_end_ms })
            .collect()
    }

    fn prefix(&self, end: usize) -> &str {
        self.text.get(..end).unwrap_or(&self.text)
    }

    /// When it will fall silent, or did, unless it has been stopped.
    fn ends(&self) -> Option<Instant> {
        self.runs_dry.filter(|_| self.stopped_at.is_none() && self.truncated_at.is_none())
    }

    pub fn is_audible(&self, now: Instant) -> bool {
        self.ends().is_some_and(|end| end > now)
    }

    fn clock_ms(&self, now: Instant) -> u64 {
        let unplayed = self.runs_dry.map_or(Duration::ZERO, |dry| dry.saturating_duration_since(now));
        self.stopped_at.unwrap_or(self.sent_ms().saturating_sub(unplayed.as_millis() as u64))
    }

    fn is_asking(&self, now: Instant) -> bool {
        let clock = self.clock_ms(now);
        let word_at = |ms: u64| self.words.partition_point(|&(_, end_ms)| end_ms < ms);
        let near = &self.words[word_at(clock.saturating_sub(LATE_ANSWER_MS))..word_at(clock + EARLY_ANSWER_MS)];
        let is_ending = self.is_whole && clock + EARLY_ANSWER_MS >= self.sent_ms();
        near.iter().any(|&(end, _)| self.prefix(end).ends_with(['?', '？'])) || (is_ending && self.ends_in_request())
    }

    /// One more sentence may follow a question, as in "Shall I book it? It is the last table."
    fn ends_in_request(&self) -> bool {
        let mut sentences = self.text.trim_end().split_inclusive(['.', '!', '?', '。', '？']).rev();
        let last = sentences.next().unwrap_or_default().to_lowercase();
        let words = format!(" {} ", last.replace(|letter: char| letter.is_ascii_punctuation(), " "));
        REQUESTS.iter().any(|request| words.contains(request))
            || [&last, sentences.next().unwrap_or_default()].iter().any(|sentence| sentence.ends_with(['?', '？']))
    }

    pub fn stop(&mut self, now: Instant) {
        self.stopped_at = Some(self.clock_ms(now));
    }

    /// Positions only grow, and never past what was sent or where the reply was truncated.
    pub fn acknowledge(&mut self, played_ms: u64, committed_ms: u64, now: Instant) {
        let limit = self.truncated_at.unwrap_or(self.sent_ms());
        let (played, committed) = self.acked.unwrap_or_default();
        let (played, committed) = (played.max(played_ms).min(limit), committed.max(committed_ms).min(limit));
        // A client that repeats one position, for instance because it rounds down, must not stay audible for ever.
        if self.acked.is_none_or(|(before, _)| played > before) {
            let unplayed = Duration::from_millis(self.sent_ms() - played);
            self.runs_dry = self.runs_dry.map(|_| now + unplayed);
        }
        self.acked = Some((played, committed));
    }

    /// Nothing past this point was or will be heard. Gives the point, clamped.
    pub fn truncate(&mut self, audio_end_ms: u64, now: Instant) -> u64 {
        let end = audio_end_ms.min(self.truncated_at.unwrap_or(self.sent_ms()));
        self.truncated_at = Some(end);
        self.acknowledge(end, end, now);
        end
    }

    pub fn cursor(&self) -> Playback {
        let (played_ms, committed_ms) = self.acked.unwrap_or_default();
        Playback { sent_ms: self.sent_ms(), played_ms, committed_ms }
    }

    /// The client's account if it gave one, and otherwise the clock's.
    pub fn heard_ms(&self, policy: HistoryPolicy, now: Instant) -> u64 {
        match (self.acked, policy) {
            (Some((_, committed)), _) => committed,
            (None, HistoryPolicy::AllOnDone) if self.stopped_at.is_none() => self.sent_ms(),
            (None, _) => self.clock_ms(now),
        }
    }

    /// The words that were heard to their end.
    pub fn heard(&self, policy: HistoryPolicy, now: Instant) -> &str {
        let ms = self.heard_ms(policy, now);
        match self.words.partition_point(|&(_, end_ms)| end_ms <= ms) {
            count if count == self.words.len() && self.is_whole => &self.text,
            0 => "",
            count => self.prefix(self.words[count - 1].0),
        }
    }

    /// Whether it is on its way to being heard whole. An acknowledgement may be a client's word that it stopped there.
    fn is_playing_out(&self, despite_acks: bool, now: Instant) -> bool {
        self.is_whole && self.is_audible(now) && (despite_acks || self.acked.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::roles::WordMark;

    /// "One, two, three." with a word ending on each second, and all of it sent at `start`.
    fn spoken(start: Instant) -> Spoken {
        let mut spoken = Spoken::new(ResponseIds { response_id: "r".into(), item_id: "i".into() }, 1000);
        let words = [(4, 1000), (9, 2000), (16, 3000)].map(|(text_end, sample_end)| WordMark { text_end, sample_end });
        spoken.add_clause(&Clause { text: "One, two, three.".into(), words: words.into(), samples: 3200 });
        spoken.add_audio(3200, start);
        spoken.is_whole = true;
        spoken
    }

    #[test]
    fn the_clock_says_what_was_heard_until_the_client_does() {
        let start = Instant::now();
        let (mut spoken, policy, at) =
            (spoken(start), HistoryPolicy::AllOnDone, |ms| start + Duration::from_millis(ms));
        assert_eq!(spoken.heard(policy, at(10)), "One, two, three.");
        assert_eq!(spoken.heard(HistoryPolicy::PlaybackClock, at(10)), "");
        spoken.stop(at(1500));
        assert_eq!(spoken.heard(policy, at(9000)), "One,");
        assert_eq!(spoken.truncate(2100, at(9000)), 2100);
        assert_eq!(spoken.heard(policy, at(9000)), "One, two,");

        spoken.acknowledge(3200, 3200, at(9000));
        assert_eq!(spoken.truncate(99_000, at(9000)), 2100);
        assert_eq!(spoken.heard(policy, at(9000)), "One, two,");
    }

    #[test]
    fn a_reply_is_asking_around_each_question_and_at_the_end_of_a_request() {
        // For each second, with a word ending on every one.
        let asking = |text: &str| {
            let (start, ids) = (Instant::now(), ResponseIds { response_id: "r".into(), item_id: "i".into() });
            let ends = text.match_indices(' ').map(|(at, _)| at).chain([text.len()]).zip(1..);
            let words = Vec::from_iter(ends.map(|(text_end, second)| WordMark { text_end, sample_end: 1000 * second }));
            let (mut spoken, samples) = (Spoken::new(ids, 1000), 1000 * words.len());
            spoken.add_clause(&Clause { text: text.into(), words, samples });
            spoken.add_audio(samples, start);
            spoken.is_whole = true;
            let at = |ms: usize| if spoken.is_asking(start + Duration::from_millis(ms as u64)) { '?' } else { '.' };
            (0..samples).step_by(1000).map(at).collect::<String>()
        };
        assert_eq!(asking("Shall I book it?"), "...?");
        assert_eq!(asking("I have booked it."), "....");
        assert_eq!(asking("Please hold, it's confirmed."), "....");
        assert_eq!(asking("Say yes to book."), "...?");
        assert_eq!(asking("Is that all? It is the last table."), "..???..?");
        assert_eq!(asking("Why? Nobody knows. It is a long story."), "???.....");
    }

    #[test]
    fn acknowledgements_set_the_clock() {
        let start = Instant::now();
        let (mut spoken, at) = (spoken(start), |ms| start + Duration::from_millis(ms));
        spoken.acknowledge(1000, 1000, at(3000));
        assert!(spoken.is_audible(at(5000)));
        spoken.acknowledge(1000, 1000, at(5000));
        assert!(!spoken.is_audible(at(5300)));
    }

    #[test]
    fn words_with_no_times_of_their_own_are_cut_by_proportion() {
        let start = Instant::now();
        let heard = [799, 800, 1799, 1800, 3199].map(|ms| {
            let mut spoken = spoken(start);
            spoken.spread_words();
            spoken.truncate(ms, start);
            spoken.heard(HistoryPolicy::AllOnDone, start).len()
        });
        assert_eq!(heard, [0, 4, 4, 9, 9]);
    }
}
