//! Web and e-mail addresses.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::letters::spell;
use super::numbers::digits;
use super::patterns::pattern;
use super::tables::{find, is_among};

const SIGNS: &str = ".=dot;/=slash;@=at;-=dash;_=underscore;:=colon;+=plus;'=apostrophe";
/// Parts of one or two letters are spelled, except for these.
const SHORT_WORDS: &str = "co me my to go on in at of up we";
/// The runs of consonants that an English word can start with.
const ONSETS: &str = "bl br ch chr cl cr dr dw fl fr gl gr kh kn kr ph pl pr qu sc sch scr sh shr sk sl sm sn sp spr \
    sq st str sw th thr tr tw wh wr";

/// An address, without the scheme and query that nobody reads out.
pub fn read(text: &str) -> Option<String> {
    static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r"(?i)^<?(?:https?://([^?#>]+)|(?:mailto:)?((?:[\w.+'-]+@[\w.-]+\.\w+|www\.[\w.-]+",
            r"|[\w.-]+\.(?:com|org|net|edu|gov|io|ai|uk)\b)[^?#>]*))",
        ))
    });
    static PART: LazyLock<Regex> = LazyLock::new(|| pattern(r"[a-z]+|."));
    let found = text.contains(['.', '/']).then(|| ADDRESS.captures(text))??;
    let address = found.get(1).or(found.get(2))?.as_str().trim_end_matches('/').to_lowercase();
    let mailbox = address.find('@').unwrap_or(0);
    let parts = PART.find_iter(&address).map(|found| match found.as_str() {
        part if !part.starts_with(|c: char| c.is_ascii_lowercase()) => {
            find(SIGNS, part).map_or_else(|| digits(part), String::from)
        }
        part if is_among("www edu", part) || (part.len() <= 2 && !is_among(SHORT_WORDS, part)) => spell(part),
        // Capitals are spelled unless the lexicon has them, as it has "Schmidt" but not an initial and a surname.
        part if found.start() < mailbox && !starts_like_a_word(part) => part.to_uppercase(),
        part => part.into(),
    });
    Some(parts.collect::<Vec<_>>().join(" "))
}

fn starts_like_a_word(letters: &str) -> bool {
    let onset = letters.split(['a', 'e', 'i', 'o', 'u', 'y']).next().unwrap_or_default();
    onset.len() < 2 || is_among(ONSETS, onset)
}
