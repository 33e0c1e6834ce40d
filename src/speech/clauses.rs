//! Cuts a streamed reply into pieces to be synthesised one by one.
//!
//! Text is examined a character at a time, so the cuts cannot depend on how the stream was split.

use super::spoken::{self, FullStop, is_among};

/// No clause is longer than this many characters.
const MAX_CHARS: usize = 200;
/// Enough for the dozen words that a spoken form may depend on.
const CONTEXT_CHARS: usize = 120;
/// A clause that is this many words past its length is cut even where a pause sounds wrong.
const OVERDUE: usize = 4;
/// No spoken form is this long, so a run of numbers that has gone on for as many words is only a list.
const OVERDUE_IN_FORM: usize = 12;

/// How many words a clause needs before each kind of weak boundary ends it. A sentence or a line always does.
pub struct Pace {
    pub comma: usize,
    pub joining_word: usize,
    pub any_space: usize,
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
    /// The end of what was spoken before it, which may decide how it is read: "Your code is:".
    pub(super) before: String,
}

impl Clause {
    /// Text that is said in one piece, with nothing before it.
    pub fn whole(text: String) -> Self {
        Self { text, silent: false, before: String::new() }
    }
}

#[derive(Default)]
pub struct Clauses {
    /// If empty, [`PACES`].
    paces: &'static [Pace],
    pending: String,
    ready: Vec<Clause>,
    /// The last [`CONTEXT_CHARS`] or so of the spoken clauses.
    before: String,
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
    /// With a pace for each of a reply's first clauses. The last holds for all that follow.
    pub fn new(paces: &'static [Pace]) -> Self {
        Self { paces, ..Self::default() }
    }

    /// Takes more of the reply and returns the clauses it completes.
    pub fn push(&mut self, text: &str) -> Vec<Clause> {
        text.chars().for_each(|c| self.take(c));
        std::mem::take(&mut self.ready)
    }

    /// Returns the rest of the reply, and starts afresh.
    pub fn finish(&mut self) -> Vec<Clause> {
        self.cut(self.pending.len());
        std::mem::replace(self, Self::new(self.paces)).ready
    }

    fn take(&mut self, c: char) {
        self.follow_fences(c);
        if !self.is_silent()
            && let Some(at) = self.boundary_before(c)
        {
            self.cut(at);
        }
        if self.pending.chars().count() >= MAX_CHARS {
            self.cut(self.last_space(c).unwrap_or(self.pending.len()));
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
            let before = self.before.clone();
            self.before.push_str(if silent { "\n" } else { &text });
            self.before.drain(..self.before.char_indices().nth_back(CONTEXT_CHARS).map_or(0, |(at, _)| at));
            self.ready.push(Clause { text, silent, before });
        }
    }

    /// The last space that is not inside a spoken form, or else the last of all.
    fn last_space(&self, next: char) -> Option<usize> {
        let mut spaces = self.pending.rmatch_indices(char::is_whitespace).map(|(at, _)| at).filter(|&at| at > 0);
        let is_free = |&at: &usize| {
            let (text, rest) = self.pending.split_at(at);
            !spoken::continues(text, rest.trim_start().chars().next().unwrap_or(next))
        };
        spaces.clone().take(OVERDUE_IN_FORM).find(is_free).or_else(|| spaces.next())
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
        let word = last_word(&self.pending[..self.pending.len() - mark.len_utf8()]);
        match mark {
            '。' | '！' | '？' | '；' | '，' | '।' | '؟' => count_words(&self.pending) > 0,
            // No space will come to confirm these.
            ',' | ';' | '!' | '?' | '.' | ':' | '：' if word.ends_with(is_unspaced) => true,
            ',' | ';' | '!' | '?' | '、' | '،' => {
                self.spoken_clauses == 0 && !word.is_empty() && word.chars().all(char::is_alphabetic)
            }
            _ => false,
        }
    }

    /// Where the pending text should be cut, given that `next` follows it.
    fn boundary_before(&self, next: char) -> Option<usize> {
        let text = self.pending.trim_end();
        let word = last_word(text);
        let after_space = text.len() < self.pending.len();
        let paces = if self.paces.is_empty() { &PACES } else { self.paces };
        let pace = &paces[self.spoken_clauses.min(paces.len() - 1)];
        if next.is_whitespace() == after_space || next == '\n' || next == '\r' {
            return None;
        }
        let words = count_words(text);
        let bare = word.trim_end_matches(spoken::CLOSERS);
        let full_stop = bare.strip_suffix('.').map(spoken::full_stop);
        if after_space {
            // The first character of a word settles what its predecessor could not.
            let is_ended = match full_stop {
                Some(FullStop::BeforeCapital) => next.is_uppercase(),
                Some(FullStop::BeforeCapitalButMonth) => next.is_uppercase() && !"JFMASOND".contains(next),
                Some(FullStop::UnlessNumberFollows) => !next.is_numeric(),
                _ => words >= pace.comma && spoken::awaits_year(text) && !next.is_numeric(),
            };
            let is_due = words.checked_sub(pace.any_space).is_some_and(|excess| {
                if spoken::continues(text, next) {
                    return excess >= OVERDUE_IN_FORM && full_stop.is_none();
                }
                excess >= OVERDUE || !(is_among(LEANING_WORDS, word) || is_among(JOINING_WORDS, word))
            });
            return (is_ended || is_due).then_some(text.len());
        }
        if words == 0 || spoken::is_list_number(&self.line) {
            return None;
        }
        let ends_sentence = full_stop == Some(FullStop::Always) || bare.ends_with(['!', '?', '…']);
        if ends_sentence
            || (words >= pace.comma && bare.ends_with([',', ';', ':', '—', '،']) && !spoken::awaits_year(text))
        {
            return Some(text.len());
        }
        let before = text[..text.len() - word.len()].trim_end();
        let previous = last_word(before);
        let joins = words > pace.joining_word && is_among(JOINING_WORDS, word);
        let leans = is_among(JOINING_WORDS, previous) || is_among(LEANING_WORDS, previous);
        (joins && !leans && !spoken::continues(before, ' ')).then_some(before.len())
    }
}

fn last_word(text: &str) -> &str {
    text.rsplit(char::is_whitespace).next().unwrap_or_default()
}

fn count_words(text: &str) -> usize {
    text.split_whitespace().filter(|word| word.chars().any(char::is_alphanumeric)).count()
}

/// Whether this is Chinese or Japanese, which put no space after a word or a mark.
fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}')
}

/// Whether a line that starts like this belongs to a table or a diagram.
fn is_drawn(line: &str) -> bool {
    ["|", "+-", "+="].iter().any(|start| line.starts_with(start))
        || ["-->", "<--", "-|-", "- | -"].iter().any(|part| line.ends_with(part))
        || line.ends_with(|c| ('\u{2500}'..='\u{259f}').contains(&c))
        || (line.ends_with(" | ") && line.matches(" | ").count() > 1)
}
