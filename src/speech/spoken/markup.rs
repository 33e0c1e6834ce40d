//! Finds the written words of a clause in any language, without markdown, emoji or the punctuation around them.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::patterns::pattern;

/// What may stand between a word's punctuation and the following space.
pub const CLOSERS: [char; 17] =
    ['*', '_', '~', '`', '"', '\'', '”', '’', '»', '“', ')', ']', '}', '）', '」', '』', '》'];
const OPENERS: [char; 19] =
    ['*', '_', '`', '"', '\'', '“', '‘', '«', '„', '(', '[', '{', '¿', '¡', '•', '（', '「', '『', '《'];

#[derive(Debug, Default)]
pub struct Written {
    /// Byte offset in the clause after the word and its punctuation.
    pub end: usize,
    /// Empty for a word that is only markup.
    pub core: String,
    /// The mark that follows, as one of `.,:;!?`.
    pub pause: Option<char>,
    /// A dot follows directly, so this may be an abbreviation.
    pub dotted: bool,
    pub starts_line: bool,
    pub numbers_a_list: bool,
}

/// Whether `line` so far is only the number of a list item or heading, such as "2." or "**3)".
pub fn is_list_number(line: &str) -> bool {
    let number = line.trim_start_matches(['#', '*', ' ']).trim_end_matches('*').strip_suffix(['.', ')']);
    number.is_some_and(|number| matches!(number.len(), 1 | 2) && number.bytes().all(|c| c.is_ascii_digit()))
}

pub fn written_words(clause: &str) -> Vec<Written> {
    let mut words: Vec<Written> = Vec::new();
    let (mut start, mut starts_line) = (0, true);
    let mut last = ' ';
    // No space follows a dash or Chinese punctuation. A colon after a digit is in a time.
    let ends_word = |c: char| {
        let is_in_time = std::mem::replace(&mut last, c).is_numeric() && c == '：';
        c.is_whitespace() || ("—，、：；。！？".contains(c) && !is_in_time)
    };
    for piece in clause.split_inclusive(ends_word) {
        let raw = piece.trim_end();
        if !raw.is_empty() {
            let text = without_markup(raw);
            let (core, tail) = split_punctuation(&text);
            let numbers_a_list = starts_line && is_list_number(raw);
            let pause = tail.chars().find_map(|c| pause_for(c).filter(|&mark| mark != '.'));
            words.push(Written {
                end: start + raw.len(),
                core: core.into(),
                pause: pause.or(tail.chars().find_map(pause_for)).or(numbers_a_list.then_some(',')),
                dotted: tail.starts_with('.'),
                starts_line,
                numbers_a_list,
            });
            starts_line &= core.chars().all(|c| c == '#');
        }
        if piece.ends_with('\n') {
            starts_line = true;
            // Headings and list items have no full stop, but are read as if they did.
            if let Some(last) = words.last_mut() {
                last.pause.get_or_insert('.');
            }
        }
        start += piece.len();
    }
    words
}

fn without_markup(word: &str) -> String {
    static SILENT: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r"\]\(\S*\)|\[\^?\d+\]|^\[[xX]\]$|^!\[|~~+|\*\*+|`|\\[a-z]+|\\|^[:;]-?[()DP]$|&nbsp;",
            r"|</?(?:b|i|u|p|br|hr|em|strong|code|sub|sup|ul|ol|li|h\d)/?>|^[-=+]{3,}$",
        ))
    });
    let visible = word.chars().filter_map(|c| match c {
        '’' | 'ʼ' => Some('\''),
        '\u{ad}' | '\u{200b}' | '\u{200d}' | '\u{feff}' | '\u{fe00}'..='\u{fe0f}' => None,
        _ if is_pictograph(c) || c.is_control() => Some(' '),
        _ => Some(c),
    });
    SILENT.replace_all(&visible.collect::<String>().replace("&amp;", "&"), "").trim().into()
}

fn is_pictograph(c: char) -> bool {
    matches!(c, '©' | '®' | '™' | 'ℹ' | '‼' | '⁉' | '〰' | '〽' | '㊗' | '㊙' | '\u{20e3}' | '\u{2194}'..='\u{21ff}')
        || matches!(c, '\u{2300}'..='\u{23ff}' | '\u{24c2}' | '\u{2500}'..='\u{2bff}' | '\u{1f000}'..='\u{1faff}')
        || matches!(c, '\u{e0000}'..='\u{e007f}')
}

/// The word itself, and the marks after it.
fn split_punctuation(text: &str) -> (&str, &str) {
    // Alone, this may be multiplication.
    if text == "*" {
        return (text, "");
    }
    let text = text.trim_start_matches(OPENERS);
    text.split_at(text.trim_end_matches(|c| c == ' ' || CLOSERS.contains(&c) || pause_for(c).is_some()).len())
}

fn pause_for(c: char) -> Option<char> {
    match c {
        '.' | ',' | ':' | ';' | '!' | '?' => Some(c),
        '…' | '。' | '।' => Some('.'),
        '—' | '，' | '、' | '،' | '；' | '：' => Some(','),
        '！' => Some('!'),
        '？' | '؟' => Some('?'),
        _ => None,
    }
}
