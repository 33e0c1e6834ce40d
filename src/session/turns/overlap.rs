//! What a sound over a reply is, going by its words.

use crate::protocol::OverlapReason;
use crate::text::is_unspaced;

/// Given to hearing as what came before. One syllable has no context of its own, and is easily misspelt.
pub const EXPECTED_WORDS: &str =
    "Two. Okay. Mm-hmm. Six. Yeah. Uh-huh. Wait. Oh. Sure. Nine. Yes. Stop. I see. Right. No.";
/// A listener says these to mean "go on".
const BACKCHANNELS: &str = "absolutely, all right, alright, cool, correct, exactly, fine, go on, good, got it, \
    gotcha, great, i know, i see, indeed, interesting, ja, makes sense, nice, of course, ok, okay, oui, really, \
    right, si, sure, sí, that's right, true, wow, ya, yah, yay, yea, yeah, yep, yes, yup, うん, はい, 嗯, 嗯嗯, 好, 好的, 对";
/// One of these is an interruption all by itself.
const STOPPERS: &str = "actually again cancel enough excuse faster hang hey hold louder next nope pardon \
    pause please quiet repeat shut skip slower sorry stop wait weight what wrong";
/// A sentence that starts with one of these is no backchannel, however little of it has been heard.
pub(super) const OPENERS: &str = "can could did do does don't give how is let let's tell what's when where which who why \
    would";
const DIGITS: &str = "zero one two three four five six seven eight nine";
/// What Whisper often makes of a murmur.
const MISHEARD_MURMURS: &str = "but bye hello no well";
/// What Whisper writes for a sound that is not speech.
const INVENTIONS: &[&str] = &["so", "thank you", "thanks", "thanks for watching", "the", "you"];

const SHORT_ANSWER_WORDS: usize = 3;

pub struct Overlapping<'a> {
    pub transcript: &'a str,
    /// How sure hearing is of its first word.
    pub confidence: f32,
    /// The text of the reply that it overlaps.
    pub reply: &'a str,
    /// The reply was asking something when it began.
    pub is_answer: bool,
    pub has_ended: bool,
    /// It has gone on longer than a backchannel does.
    pub is_long: bool,
}

pub fn has_words(transcript: &str) -> bool {
    transcript.chars().any(char::is_alphanumeric)
}

/// Three words, or as much in a script that has no spaces.
pub fn is_sentence(text: &str) -> bool {
    text.split_whitespace().count() >= 3 || text.matches(is_unspaced).count() >= 5
}

pub(super) fn words(text: &str) -> Vec<String> {
    let spelled = text.to_lowercase().replace('’', "'");
    spelled.split(|c: char| !c.is_alphanumeric() && c != '\'').filter(|word| has_words(word)).map(Into::into).collect()
}

/// "Mm", "uh-huh", "aha", "oh", "haha" and all their spellings, and the name that Whisper makes of "mm-hmm".
pub(super) fn is_murmur(word: &str) -> bool {
    let is_word = ["am", "ham", "home", "mom", "mama", "he", "me", "hue"].contains(&word);
    !is_word && word.chars().all(|letter| "ahemou".contains(letter))
        || ["er", "erm", "mohammed", "muhammad", "ugh"].contains(&word)
}

pub fn judge(sound: &Overlapping) -> OverlapReason {
    let heard = words(sound.transcript);
    let is_sure_answer = sound.is_answer && sound.confidence >= 0.5;
    let may_be_invented = !sound.is_long && !is_sure_answer && INVENTIONS.contains(&heard.join(" ").as_str());
    if heard.is_empty() || may_be_invented {
        return OverlapReason::Noise;
    }
    // An answer may repeat the question's words. Waiting for its end lets more of the question be heard.
    if sound.is_answer && sound.has_ended && heard.len() <= SHORT_ANSWER_WORDS {
        return if sound.confidence >= 0.05 { OverlapReason::Speech } else { OverlapReason::Noise };
    }
    let rest = without_backchannels(&heard, !sound.has_ended);
    let Some(first) = rest.first() else {
        return if sound.is_answer && sound.has_ended { OverlapReason::Speech } else { OverlapReason::Backchannel };
    };
    if is_echo(&heard, &words(sound.reply)) {
        return OverlapReason::Echo;
    }
    // The less has been heard and the odder its words, the likelier it is a backchannel misheard.
    let needed = match heard.len() {
        _ if sound.is_long => 0.02,
        1 if is_among(MISHEARD_MURMURS, first) => {
            if sound.has_ended {
                0.3
            } else {
                0.45
            }
        }
        _ if sound.has_ended && is_digits(first) => 0.05,
        _ if sound.has_ended => 0.15,
        _ if is_among(OPENERS, first) || is_among(STOPPERS, first) || is_digits(first) => 0.25,
        1 => 0.5,
        2 => 0.3,
        _ => 0.2,
    };
    if sound.confidence >= needed { OverlapReason::Speech } else { OverlapReason::Noise }
}

pub(super) fn is_digits(word: &str) -> bool {
    is_among(DIGITS, word) || word.bytes().all(|byte| byte.is_ascii_digit())
}

pub(super) fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// With `is_cut_off`, a backchannel that has only begun is left out too.
fn without_backchannels(mut words: &[String], is_cut_off: bool) -> Vec<&str> {
    let mut rest = Vec::new();
    while let Some(first) = words.first() {
        let length = |phrase: &str| {
            let (count, matches) = (phrase.split(' ').count(), phrase.split(' ').zip(words).all(|(a, b)| a == b));
            (matches && (count <= words.len() || is_cut_off)).then_some(count.min(words.len()))
        };
        let known = BACKCHANNELS.split(", ").filter_map(length).max().or(is_murmur(first).then_some(1));
        rest.extend(known.is_none().then_some(first.as_str()));
        words = &words[known.unwrap_or(1)..];
    }
    rest
}

/// Whether most of what was heard is a stretch of the reply, in order.
fn is_echo(heard: &[String], reply: &[String]) -> bool {
    let shared = |stretch: &[String]| {
        let mut rest = stretch;
        let is_next = |word: &&String| {
            let found = rest.iter().take(3).position(|other| other == *word);
            found.map(|index| rest = &rest[index + 1..]).is_some()
        };
        heard.iter().filter(is_next).count()
    };
    let most = (0..reply.len()).map(|start| shared(&reply[start..])).max().unwrap_or(0);
    most >= 2 && 4 * most >= 3 * heard.len()
}

#[cfg(test)]
mod tests {
    use OverlapReason::*;

    use super::*;

    #[test]
    fn any_short_answer_to_a_question_counts_once_it_has_ended() {
        let reply = "Would you like Tuesday or next week?";
        for (transcript, confidence, has_ended, reason) in [
            ("Yes.", 0.9, false, Backchannel),
            ("Yes.", 0.1, true, Speech),
            ("No.", 0.1, true, Speech),
            ("Next week.", 0.5, true, Speech),
            ("Thanks.", 0.8, true, Speech),
            ("Thanks.", 0.2, true, Noise),
            ("Oh.", 0.01, true, Noise),
            ("like Tuesday or next week", 0.9, true, Echo),
        ] {
            let sound = Overlapping { transcript, confidence, reply, is_answer: true, has_ended, is_long: false };
            assert_eq!(judge(&sound), reason, "{transcript}");
        }
    }

    #[test]
    fn a_sentence_needs_no_spaces() {
        assert_eq!(["Is it far?", "请问现在几点", "Not far.", "好的"].map(is_sentence), [true, true, false, false]);
    }

    #[test]
    fn words_tell_an_interruption_from_the_rest() {
        let reply = "The capital of France is Paris, and you need not wait to see it.";
        for (transcript, has_ended, reason) in [
            ("Mm-hmm.", true, Backchannel),
            ("Uh huh, okay. I see.", true, Backchannel),
            ("I", false, Backchannel),
            ("Wait.", true, Speech),
            ("Wait", false, Speech),
            ("Yeah, but", false, Speech),
            ("Louder!", true, Speech),
            ("Rye", false, Noise),
            ("Seven", false, Speech),
            ("No.", false, Noise),
            ("No.", true, Speech),
            ("No, I", false, Speech),
            ("...", true, Noise),
            ("Thank you.", true, Noise),
            ("capital of France is", false, Echo),
            ("And the capital of Spain, what is that?", false, Speech),
        ] {
            assert_eq!(
                judge(&Overlapping { transcript, confidence: 0.3, reply, is_answer: false, has_ended, is_long: false }),
                reason,
                "{transcript}"
            );
        }
    }
}
