//! Cuts a streamed reply into pieces to be synthesised one by one.
//!
//! Text is examined a character at a time, so the cuts cannot depend on how the stream was split.

use super::spoken::{self, FullStop, is_among};

/// No clause is longer than this many characters.
const MAX_CHARS: usize = 200;

/// How many words a clause needs before each kind of weak boundary ends it. A sentence or a line always does.
struct Pace {
    comma: usize,
    joining_word: usize,
    any_space: usize,
}

/// The caller waits for the first clause in silence, and the second must be ready before the first has played.
/// After that, longer clauses sound better.
const PACES: [Pace; 3] = [
    Pace { comma: 1, joining_word: 8, any_space: 12 },
    Pace { comma: 4, joining_word: 14, any_space: 22 },
    Pace { comma: 10, joining_word: 24, any_space: usize::MAX },
];

/// A pause sounds natural before these, and wrong after them.
const JOINING_WORDS: &str = "about after although and as at because before between but by during for from if in \
    including into on or since so that through to unless until when where whereas which while who with without";
const LEANING_WORDS: &str = "a an the of my your his its our their";

/// A piece of the reply as written. Concatenated, the pieces are the reply.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Clause {
    pub text: String,
    /// Code, a table, a diagram or blank space: it belongs in the transcript, but is not to be synthesised.
    pub silent: bool,
}

#[derive(Default)]
pub struct Clauses {
    pending: String,
    ready: Vec<Clause>,
    spoken_clauses: usize,
    /// The start of the current line without its indentation, including what has been cut already.
    line: String,
    line_is_drawn: bool,
    after_drawn_line: bool,
    /// The backticks or tildes just seen, if they are placed where a fence could open or close.
    run: Option<Fence>,
    fence: Option<Fence>,
    fence_opened_on_line: bool,
}

#[derive(Clone, Copy)]
struct Fence {
    marker: char,
    length: usize,
}

impl Clauses {
    /// Takes more of the reply and returns the clauses it completes.
    pub fn push(&mut self, text: &str) -> Vec<Clause> {
        text.chars().for_each(|c| self.take(c));
        std::mem::take(&mut self.ready)
    }

    /// Returns the rest of the reply, and starts afresh.
    pub fn finish(&mut self) -> Vec<Clause> {
        self.cut(self.pending.len());
        std::mem::take(self).ready
    }

    fn take(&mut self, c: char) {
        self.follow_fences(c);
        if !self.is_silent()
            && let Some(at) = self.boundary_before(c)
        {
            self.cut(at);
        }
        if self.pending.chars().count() >= MAX_CHARS {
            let space = self.pending.rfind(char::is_whitespace).filter(|&at| at > 0);
            self.cut(space.unwrap_or(self.pending.len()));
        }
        self.pending.push(c);
        if c == '\n' {
            return self.end_line();
        }
        if self.line.len() < MAX_CHARS && !(self.line.is_empty() && c.is_whitespace()) {
            self.line.push(c);
        }
        self.line_is_drawn |= is_drawn(&self.line) || (self.after_drawn_line && c == '|');
        if !self.is_silent() && self.ends_at_once(c) {
            self.cut(self.pending.len());
        }
    }

    fn is_silent(&self) -> bool {
        self.fence.is_some() || self.line_is_drawn
    }

    fn cut(&mut self, at: usize) {
        let text: String = self.pending.drain(..at).collect();
        if !text.is_empty() {
            let silent = self.is_silent() || text.trim().is_empty();
            self.spoken_clauses += usize::from(!silent && count_words(&text) > 0);
            self.ready.push(Clause { text, silent });
        }
    }

    fn end_line(&mut self) {
        if !self.pending.trim().is_empty() {
            self.cut(self.pending.len());
        }
        self.after_drawn_line = std::mem::take(&mut self.line_is_drawn);
        self.fence_opened_on_line = false;
        self.line.clear();
    }

    /// Opens or closes a code block when `c` ends a run of fence markers.
    fn follow_fences(&mut self, c: char) {
        if let Some(run) = &mut self.run
            && run.marker == c
        {
            run.length += 1;
            return;
        }
        match (self.run.take(), self.fence) {
            (Some(run), None) if run.length >= 3 => {
                self.cut(self.pending.trim_end_matches(run.marker).len());
                self.fence = Some(run);
                self.fence_opened_on_line = true;
            }
            (Some(run), Some(fence)) if run.marker == fence.marker && run.length >= fence.length => {
                self.cut(self.pending.len());
                self.fence = None;
            }
            _ => {}
        }
        let may_be_inline = c == '`' && (self.fence.is_none() || self.fence_opened_on_line);
        if may_be_inline || (matches!(c, '`' | '~') && self.line.is_empty()) {
            self.run = Some(Fence { marker: c, length: 1 });
        }
    }

    /// Whether the mark just added ends the clause whatever follows, which saves waiting for another token.
    fn ends_at_once(&self, mark: char) -> bool {
        if matches!(mark, '。' | '！' | '？' | '；' | '，' | '।') {
            return count_words(&self.pending) > 0;
        }
        if self.spoken_clauses > 0 || !matches!(mark, ',' | ';' | '!' | '?') {
            return false;
        }
        let word = last_word(&self.pending[..self.pending.len() - 1]);
        !word.is_empty() && word.chars().all(char::is_alphabetic)
    }

    /// Where the pending text should be cut, given that `next` follows it.
    fn boundary_before(&self, next: char) -> Option<usize> {
        let text = self.pending.trim_end();
        let word = last_word(text);
        let after_space = text.len() < self.pending.len();
        let pace = &PACES[self.spoken_clauses.min(PACES.len() - 1)];
        if next.is_whitespace() == after_space || next == '\n' || next == '\r' {
            return None;
        }
        let words = count_words(text);
        let bare = word.trim_end_matches(spoken::CLOSERS);
        let full_stop = bare.strip_suffix('.').map(spoken::full_stop);
        if after_space {
            // The first character of a word settles what its predecessor could not.
            let ends_sentence = match full_stop {
                Some(FullStop::BeforeCapital) => next.is_uppercase(),
                Some(FullStop::UnlessNumberFollows) => !next.is_numeric(),
                _ => false,
            };
            let is_free = !binds_forward(word) && !is_among(JOINING_WORDS, word) && !next.is_numeric();
            let is_overdue = words >= pace.any_space.saturating_add(4) && full_stop.is_none();
            return (ends_sentence || (words >= pace.any_space && is_free) || is_overdue).then_some(text.len());
        }
        if words == 0 || spoken::is_list_number(&self.line) {
            return None;
        }
        let ends_sentence = full_stop == Some(FullStop::Always) || bare.ends_with(['!', '?', '…']);
        if ends_sentence || (words >= pace.comma && bare.ends_with([',', ';', ':', '—'])) {
            return Some(text.len());
        }
        let before = text[..text.len() - word.len()].trim_end();
        let previous = last_word(before);
        let joins = is_among(JOINING_WORDS, word) && !is_among(JOINING_WORDS, previous) && !binds_forward(previous);
        (words > pace.joining_word && joins).then_some(before.len())
    }
}

fn last_word(text: &str) -> &str {
    text.rsplit(char::is_whitespace).next().unwrap_or_default()
}

fn count_words(text: &str) -> usize {
    text.split_whitespace().filter(|word| word.chars().any(char::is_alphanumeric)).count()
}

/// Whether the next word may decide how this one is said: "5 kg", "$3 million", "Dr. Smith", "the end".
fn binds_forward(word: &str) -> bool {
    word.ends_with(|c: char| c.is_numeric() || c == '.') || is_among(LEANING_WORDS, word)
}

/// Whether a line that starts like this belongs to a table or a diagram.
fn is_drawn(line: &str) -> bool {
    ["|", "+-", "+="].iter().any(|start| line.starts_with(start))
        || ["-->", "<--", "-|-", "- | -"].iter().any(|part| line.ends_with(part))
        || line.ends_with(|c| ('\u{2500}'..='\u{259f}').contains(&c))
        || (line.ends_with(" | ") && line.matches(" | ").count() > 1)
}
