//! Words with two pronunciations, told apart by the word before them.

use super::phones::{self, Phone};
use crate::speech::spoken::is_among;

const BEFORE_VERB: &str = "to i you we they he she it who will would can could should shall may might must not don't \
    doesn't didn't can't cannot won't please let's also i'll you'll we'll they'll";
const BEFORE_NOUN: &str = "a an the my your his her its our their this no any of for in is are was were very so go";
const BEFORE_PARTICIPLE: &str = "have has had been was were is be being i've you've we've they've he she already well";

/// The word, its usual sound, the words that call for the other sound, and that sound.
const HETERONYMS: [(&str, &str, &str, &str); 35] = [
    ("read", "R IY1 D", BEFORE_PARTICIPLE, "R EH1 D"),
    ("lead", "L IY1 D", "of like contains contain", "L EH1 D"),
    ("live", "L IH1 V", BEFORE_NOUN, "L AY1 V"),
    ("lives", "L AY1 V Z", "he she it who that one", "L IH1 V Z"),
    ("use", "Y UW1 Z", BEFORE_NOUN, "Y UW1 S"),
    ("uses", "Y UW1 Z IX0 Z", "many its the other several common", "Y UW1 S IX0 Z"),
    ("close", "K L OW1 S", BEFORE_VERB, "K L OW1 Z"),
    ("wind", "W IH1 N D", BEFORE_VERB, "W AY1 N D"),
    ("winds", "W IH1 N D Z", "it he she road river", "W AY1 N D Z"),
    ("wound", "W UW1 N D", BEFORE_PARTICIPLE, "W AW1 N D"),
    ("tear", "T EH1 R", "a single", "T IH1 R"),
    ("tears", "T IH1 R Z", "it he she", "T EH1 R Z"),
    ("bow", "B OW1", BEFORE_VERB, "B AW1"),
    ("excuse", "EH0 K S K Y UW1 Z", BEFORE_NOUN, "EH0 K S K Y UW1 S"),
    ("record", "R EH1 K ER0 D", BEFORE_VERB, "R IX0 K AO1 R D"),
    ("records", "R EH1 K ER0 D Z", BEFORE_VERB, "R IX0 K AO1 R D Z"),
    ("present", "P R EH1 Z AH0 N T", BEFORE_VERB, "P R IX0 Z EH1 N T"),
    ("presents", "P R EH1 Z AH0 N T S", BEFORE_VERB, "P R IX0 Z EH1 N T S"),
    ("object", "OH1 B JH EH3 K T", BEFORE_VERB, "AH0 B JH EH1 K T"),
    ("project", "P R OH1 JH EH3 K T", BEFORE_VERB, "P R AH0 JH EH1 K T"),
    ("subject", "S AH1 B JH EH3 K T", BEFORE_VERB, "S AH0 B JH EH1 K T"),
    ("produce", "P R AH0 D UW1 S", "fresh local the of", "P R OW1 D UW3 S"),
    ("progress", "P R OH1 G R EH3 S", BEFORE_VERB, "P R AH0 G R EH1 S"),
    ("permit", "P ER1 M IH0 T", BEFORE_VERB, "P ER0 M IH1 T"),
    ("conduct", "K AH0 N D AH1 K T", BEFORE_NOUN, "K OH1 N D AH3 K T"),
    ("contract", "K OH1 N T R AE3 K T", BEFORE_VERB, "K AH0 N T R AE1 K T"),
    ("content", "K OH1 N T EH3 N T", "am are be feel felt i'm", "K AH0 N T EH1 N T"),
    ("desert", "D EH1 Z ER0 T", BEFORE_VERB, "D IX0 Z ER1 T"),
    ("increase", "IH0 N K R IY1 S", BEFORE_NOUN, "IH1 N K R IY3 S"),
    ("perfect", "P ER1 F IH0 K T", "to", "P ER0 F EH1 K T"),
    ("refuse", "R IX0 F Y UW1 Z", "the of", "R EH1 F Y UW3 S"),
    ("resume", "R IX0 Z UW1 M", BEFORE_NOUN, "R EH1 Z AH0 M EY2"),
    ("separate", "S EH1 P R AH0 T", BEFORE_VERB, "S EH1 P ER0 EY2 T"),
    ("estimate", "EH1 S T IH0 M AH0 T", BEFORE_VERB, "EH1 S T IH0 M EY2 T"),
    ("graduate", "G R AE1 JH UW0 AH0 T", BEFORE_VERB, "G R AE1 JH UW0 EY2 T"),
];

/// Both words are in lower case. `previous` is empty at the start of a phrase.
pub fn heteronym(previous: &str, word: &str) -> Option<Vec<Phone>> {
    let (_, usual, cues, other) = HETERONYMS.iter().find(|entry| entry.0 == word)?;
    Some(phones::parse(if is_among(cues, previous) { other } else { usual }))
}
