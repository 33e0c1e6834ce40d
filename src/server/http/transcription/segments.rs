//! A recording's words, and the segments that they fall into: by sentence, pause and length.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use serde_json::{Value, json};

const PAUSE_MS: u64 = 1000;
/// What subtitles usually keep to: two lines of 42 characters, for seven seconds.
const MAX_CHARACTERS: usize = 84;
const MAX_MS: u64 = 7000;
const SENTENCE_ENDS: [char; 9] = ['.', '?', '!', '…', '。', '？', '！', '؟', '।'];
const CLAUSE_ENDS: [char; 8] = [',', ';', ':', '，', '、', '；', '：', '،'];
const BRACKETS: [char; 17] = ['"', '“', '”', '„', '«', '»', '(', ')', '[', ']', '「', '」', '（', '）', '¿', '¡', '—'];
const TITLES: [&str; 7] = ["Mr.", "Mrs.", "Ms.", "Dr.", "Prof.", "St.", "vs."];

#[derive(Default)]
pub struct Word {
    /// With the space before it, and its punctuation.
    pub text: String,
    /// From the start of the recording.
    pub start_ms: u64,
    pub end_ms: u64,
    /// Where the piece began that it was heard in.
    pub piece_ms: u64,
    pub tokens: Vec<u32>,
    pub log_prob: f32,
    /// The voice activity detector's highest score while it lasts.
    pub speech: f32,
}

impl Word {
    /// Without the punctuation around it. `None` if that is all that it is.
    pub fn json(&self) -> Option<Value> {
        let is_outer = |mark: char| mark.is_whitespace() || BRACKETS.contains(&mark);
        let ends = |mark: char| is_outer(mark) || SENTENCE_ENDS.contains(&mark) || CLAUSE_ENDS.contains(&mark);
        let word = self.text.trim_start_matches(is_outer).trim_end_matches(ends);
        (!word.is_empty()).then(|| json!({"word": word, "start": seconds(self.start_ms), "end": seconds(self.end_ms)}))
    }

    fn ends_in(&self, marks: &[char]) -> bool {
        self.text.trim_end().trim_end_matches(BRACKETS).ends_with(marks)
    }

    fn ends_sentence(&self, next: &Self) -> bool {
        let text = self.text.trim();
        let is_initial = text.chars().count() == 2 && text.starts_with(char::is_uppercase) && text != "I.";
        let is_abbreviation = TITLES.contains(&text) || (is_initial && text.ends_with('.'));
        self.ends_in(&SENTENCE_ENDS) && !is_abbreviation && !next.text.trim_start().starts_with(char::is_lowercase)
    }
}

/// One word or more.
pub struct Segment<'a>(&'a [Word]);

pub fn split(words: &[Word]) -> Vec<Segment<'_>> {
    let mut segments = Vec::new();
    for mut rest in words.chunk_by(|word, next| !word.ends_sentence(next) && next.start_ms < word.end_ms + PAUSE_MS) {
        while !rest.is_empty() {
            let own;
            (own, rest) = rest.split_at(first_cut(rest));
            segments.push(Segment(own));
        }
    }
    segments
}

/// How many of a sentence's words go in its first segment. A cut is after a clause if it can be, and otherwise at the
/// longest pause, and it leaves no stray word on either side.
fn first_cut(words: &[Word]) -> usize {
    let mut characters = 0;
    let fits = words.iter().take_while(|word| {
        characters += word.text.chars().count();
        characters <= MAX_CHARACTERS && word.end_ms <= words[0].start_ms + MAX_MS
    });
    let most = fits.count().max(1);
    if most == words.len() {
        return most;
    }
    let merit = |&cut: &usize| {
        let (last, next) = (&words[cut - 1], &words[cut]);
        (last.ends_in(&CLAUSE_ENDS), words.len() - cut > 2, next.start_ms.saturating_sub(last.end_ms))
    };
    (most.div_ceil(3)..=most).max_by_key(merit).unwrap_or(most)
}

impl Segment<'_> {
    pub fn text(&self) -> String {
        self.0.iter().map(|word| word.text.as_str()).collect()
    }

    pub fn span_ms(&self) -> (u64, u64) {
        (self.0[0].start_ms, self.0[self.0.len() - 1].end_ms)
    }

    pub fn json(&self, id: usize) -> Value {
        let (text, (start, end), words) = (self.text(), self.span_ms(), self.0.iter());
        let tokens: Vec<u32> = words.clone().flat_map(|word| &word.tokens).copied().collect();
        let log_prob: f32 = words.clone().map(|word| word.log_prob * word.tokens.len() as f32).sum();
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
        let compressed = zlib.write_all(text.as_bytes()).and_then(|()| zlib.finish()).map_or(0, |bytes| bytes.len());
        json!({
            "id": id,
            // In frames of 10 ms, as Whisper counts.
            "seek": self.0[0].piece_ms / 10,
            "start": seconds(start),
            "end": seconds(end),
            "text": text,
            "tokens": tokens,
            // Decoding is greedy.
            "temperature": 0.0,
            "avg_logprob": log_prob / tokens.len().max(1) as f32,
            "compression_ratio": text.len() as f64 / compressed.max(1) as f64,
            "no_speech_prob": 1.0 - words.map(|word| word.speech).fold(0.0, f32::max),
        })
    }
}

fn seconds(ms: u64) -> f64 {
    ms as f64 / 1000.0
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Each takes 300 ms, and `|` is a pause of a second.
    pub fn words(text: &str) -> Vec<Word> {
        let (mut words, mut start_ms) = (Vec::new(), 0);
        for text in text.split(' ') {
            let end_ms = start_ms + if text == "|" { 1000 } else { 300 };
            words.extend((text != "|").then(|| Word { text: format!(" {text}"), start_ms, end_ms, ..Word::default() }));
            start_ms = end_ms;
        }
        words
    }

    fn cut(text: &str) -> String {
        split(&words(text)).iter().map(Segment::text).collect::<Vec<_>>().join(" /")
    }

    #[test]
    fn segments_end_at_sentences_and_pauses() {
        assert_eq!(
            cut("Ask Dr. J. Lee at 9 a.m. today. \"Why?\" Well | because. 好。 是"),
            " Ask Dr. J. Lee at 9 a.m. today. / \"Why?\" / Well / because. / 好。 / 是"
        );
    }

    #[test]
    fn a_long_sentence_is_cut_at_a_clause_and_no_segment_passes_the_limits() {
        let (first, second) =
            ("When the rain had stopped and the road was dry,", "we walked down to the harbour for supper.");
        assert_eq!(cut(&format!("{first} {second}")), format!(" {first} / {second}"));
        for word in ["a", "extraordinarily"] {
            let all = words(&[word; 101].join(" "));
            let segments = split(&all);
            assert_eq!(segments.iter().map(|segment| segment.0.len()).sum::<usize>(), 101);
            for segment in segments {
                let (start, end) = segment.span_ms();
                assert!(segment.0.len() > 1 && segment.text().len() <= MAX_CHARACTERS && end - start <= MAX_MS);
            }
        }
    }

    #[test]
    fn a_word_loses_only_the_punctuation_around_it() {
        let bare = Vec::from_iter(
            words("\"It's $3.50, .5% — ¿no?").iter().filter_map(Word::json).map(|word| word["word"].clone()),
        );
        assert_eq!(bare, ["It's", "$3.50", ".5%", "no"]);
    }
}
