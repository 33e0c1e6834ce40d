//! A turn that a full-duplex model writes as it goes, for the talker to say.
//!
//! The model writes at the pace of speech, so waiting for a whole clause would leave the caller seconds behind it. Each
//! unit's words are said as they come, but for a last one that the next unit may go on with.

/// With more than this unsaid, the model waits for the talker.
const MAX_UNSAID_BYTES: usize = 1024;

#[derive(Default)]
pub struct Script {
    unsaid: String,
    /// How much of that can be said.
    ready: usize,
    is_complete: bool,
}

impl Script {
    /// Takes a unit's text.
    pub fn push(&mut self, text: &str, is_last: bool) {
        self.unsaid += text;
        self.is_complete = is_last;
        let whole = if is_last || text.is_empty() { self.unsaid.len() } else { whole_words(&self.unsaid) };
        self.ready = if self.unsaid.len() > MAX_UNSAID_BYTES { self.unsaid.len() } else { whole.max(self.ready) };
    }

    pub fn take(&mut self) -> Option<String> {
        (self.ready > 0).then(|| self.unsaid.drain(..std::mem::take(&mut self.ready)).collect())
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn has_room(&self) -> bool {
        !self.is_complete && self.unsaid.len() <= MAX_UNSAID_BYTES
    }
}

/// The length of the text without a last word that may be unfinished.
fn whole_words(text: &str) -> usize {
    // Chinese and its punctuation have no spaces, and can be cut anywhere.
    let is_wide = |c: char| c >= '\u{2e80}';
    let bare = text.trim_end_matches(['"', '”', ')']);
    let ends_phrase = bare.ends_with(['!', '?', ';'])
        || bare.strip_suffix(['.', ',', ':']).is_some_and(|rest| !rest.ends_with(|c: char| c.is_ascii_digit()));
    if ends_phrase {
        text.len()
    } else {
        text.trim_end_matches(|c: char| !c.is_whitespace() && !is_wide(c)).trim_end().len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_or_a_number_that_two_units_share_is_said_whole() {
        let mut script = Script::default();
        let units = ["The ther", "mometer reads 3.", "5 degrees.", " Wait", "", "现在是 O", "K"];
        let said = units.map(|text| {
            script.push(text, text == "K");
            script.take().unwrap_or_default()
        });
        assert_eq!(said, ["The", " thermometer reads", " 3.5 degrees.", "", " Wait", "现在是", " OK"]);
    }
}
