//! From the clause after "when" to something that can be checked, and to the words that announce it.
//!
//! A small model cannot tell from one frame that a thing "leaves" or "opens". It can tell that the thing is there, or
//! is open. So a change is turned into the state that it ends in.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::words::{from_our_side, pattern, sentence};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// Any of these phrases is spoken.
    Heard(Vec<String>),
    Seen(Visual),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Visual {
    pub subject: Subject,
    /// The answer that it waits for.
    pub wanted: bool,
    /// The other answer has to come first, as for a thing that "comes back".
    pub is_change: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    /// With its article: "a bottle".
    Thing(String),
    Statement(String),
    Darkness,
}

pub struct Condition {
    pub trigger: Trigger,
    pub remark: String,
    /// It is plainly something to notice, and no matter of general knowledge.
    pub is_noticed: bool,
}

const PLACE: &str = r"(?: (?:again|now|any ?more|here|there|(?:in|into|on|onto|from|off|out of) (?:view|sight|frame|screen|camera)|(?:(?:in|into|on|onto|from|off|out of|to|at) )?(?:the|this|my) (?:picture|frame|screen|scene|room|video|clip|image|shot|view|table|desk|camera|door)))*$";

/// `watched` is what "it" would mean.
pub fn parse(clause: &str, watched: Option<&str>) -> Option<Condition> {
    let mut clause =
        pattern!(r"\b(it|there|he|she|that|someone|somebody)'s\b").replace_all(clause, "$1 is").replace("n't", " not");
    clause = clause.replace("ca not", "can not").replace("cannot", "can not").replace("i'm ", "i am ");
    if let Some((rest, watched)) = clause.strip_prefix("it ").zip(watched) {
        clause = format!("{watched} {rest}");
    }
    // "Let me know if you need more" and "if you can hear me" are only manners.
    let is_about_us = clause.starts_with("you ") && !pattern!(r"\b(?:see|spot|notice|hear)\b").is_match(&clause);
    if is_past(&clause) || !clause.contains(' ') || is_about_us || pattern!(r"\bhear (?:me|us)$").is_match(&clause) {
        return None;
    }
    if let Some(heard) = heard(&clause) {
        return Some(heard);
    }
    let remark = sentence(&from_our_side(&clause));
    let visual = presence(&clause).unwrap_or_else(|| state(&clause));
    let is_noticed = pattern!(
        r"^(?:some|any)(?:one|body) |^you .*\b(?:see|spot|notice)\b|\b(?:(?:dis|re)?appears?|(?:is|are) gone|shows? up)\b"
    );
    Some(Condition { trigger: Trigger::Seen(visual), remark, is_noticed: is_noticed.is_match(&clause) })
}

/// "Tell me when the war ended" asks for a date, and "tell me when to go" for advice.
fn is_past(clause: &str) -> bool {
    let has_present = pattern!(
        r"\b(?:is|are|am|has|have|gets?|see|hear|says?|turns?|goes|becomes?|appears?|shows?|comes?|leaves?)\b"
    );
    pattern!(r"^(?:to|is|does|do)\b|\b(?:was|were|did|will|would|should)\b").is_match(clause)
        || (!has_present.is_match(clause)
            && pattern!(
                r"\b(?:\w{2,}[^e ]ed|began|fell|won|came|went|became|took)(?:$| (?:the|in|on|to|up|out|down)\b)"
            )
            .is_match(clause))
}

fn heard(clause: &str) -> Option<Condition> {
    let word = "(?:the (?:words?|name|phrase) )?(?P<words>.+?)";
    let speaks = "(?:says?|saying|mentions?|shouts?|(?:talks?|talking|speaks?|asks?) about|uses? the word)";
    let forms = [
        pattern!(r"^(?:you hear )?(?:\w+ ){1,3}?", speaks, " ", word, PLACE),
        pattern!("^you hear ", word, PLACE),
        pattern!("^", word, " (?:(?:is|are|gets?) (?:said|mentioned|spoken))$"),
    ];
    let is_written = pattern!(
        r"^(?:\w+ ){0,2}(?:screen|sign|text|display|page|board|label|title|caption|message|clock|timer|slide|counter|it) says?\b"
    );
    let words =
        forms.into_iter().find_map(|form| form.captures(clause)).filter(|_| !is_written.is_match(clause))?["words"]
            .to_owned();
    let bare = |phrase: &str| pattern!("^(?:the|a|an|my) ").replace(phrase, "").into_owned();
    let trigger = Trigger::Heard(words.split(" or ").map(bare).collect());
    Some(Condition { trigger, remark: sentence(&format!("someone said {}", from_our_side(&words))), is_noticed: true })
}

fn presence(clause: &str) -> Option<Visual> {
    let gone = "(?:(?:is|are|am|has|have|gets?)(?: been)? (?:gone|missing|removed|(?:taken|lifted|carried|moved|driven|flown) (?:away|off|out)|taken|lifted|left|disappeared|vanished|no longer(?: visible)?|not(?: visible)?)|(?:go|goes) missing|disappears?|vanish(?:es)?|leaves?|exits?|(?:go|goes|walks?|runs?|drives?|flies|fly|moves?) (?:away|off|out))";
    let back = "(?:(?:comes?|is|are|am|is put|gets?) back|returns?|reappears?)";
    let come = "(?:appears?|arrives?|enters?|(?:shows?|turns?|pops?|comes?) up|(?:comes?|walks?|runs?|drives?|flies|fly)(?: in| by| past)?|becomes? visible)";
    let here = "(?:is|are) (?:visible|shown|there|here|on screen|in view)";
    let thing = "(?P<thing>.+?)";
    let forms = [
        (
            pattern!(
                "^(?:you (?:no longer|do not|can not|can no longer) see|there (?:is|are) no(?: more| longer)?) ",
                thing,
                PLACE
            ),
            false,
            true,
        ),
        (pattern!(r"^(?:\w+ ){1,2}(?:removes?|takes?) (?:away )?(?:the|my) ", thing, "(?: away)?", PLACE), false, true),
        (pattern!("^", thing, " ", gone, PLACE), false, true),
        (pattern!("^", thing, " ", back, PLACE), true, true),
        (
            pattern!(
                "^(?:you (?:can )?(?:see|spot|notice)|there (?:is|are)|i (?:show(?: you)?|hold up)) ",
                thing,
                PLACE
            ),
            true,
            clause.ends_with(" again"),
        ),
        (pattern!("^", thing, " ", here, PLACE), true, clause.ends_with(" again")),
        (pattern!("^", thing, " ", come, PLACE), true, true),
    ];
    forms.into_iter().find_map(|(form, wanted, is_change)| {
        Some(Visual { subject: Subject::Thing(indefinite(&form.captures(clause)?["thing"])), wanted, is_change })
    })
}

/// The model is far likelier to say yes about "the bottle" than about "a bottle".
fn indefinite(thing: &str) -> String {
    if pattern!("^(?:i|me|he|she|they|we|(?:some|any|every)(?:one|body))$").is_match(thing) {
        return "a person".into();
    }
    let thing = pattern!("^(?:some|any)(?:one|body) ").replace(thing, "person ");
    let noun = pattern!("^(?:all )?(?:the|my|our|this|that|a|an|any|some) ").replace(&thing, "");
    let is_plural = noun.ends_with('s') && !noun.ends_with("ss") && !noun.ends_with("us") || noun.ends_with("people");
    let article = if is_plural {
        ""
    } else if noun.starts_with(['a', 'e', 'i', 'o', 'u']) {
        "an "
    } else {
        "a "
    };
    format!("{article}{noun}")
}

fn state(clause: &str) -> Visual {
    const ENDS: [(&str, &str); 14] = [
        (r"(?:(?:goes|turns|switches) (?:off|out)|is (?:switched|turned) off)$", "is off"),
        (r"(?:(?:goes|turns|switches|comes) on|is (?:switched|turned) on)$", "is on"),
        (r"(?:go|turn|switch) (?:off|out)$", "are off"),
        (r"(?:go|turn|switch|come)(?: back)? on$", "are on"),
        (r"(?:turns|changes|switches|goes) (?:to|into)\b", "is"),
        (r"(?:turns|becomes|goes|gets|starts)\b", "is"),
        (r"(?:turn|become|go|get|start)\b", "are"),
        (r"opens$", "is open"),
        (r"(?:closes|shuts)$", "is closed"),
        (r"(?:finishes|completes|ends)$", "is complete"),
        (r"(?:empties|runs out)$", "is empty"),
        (r"fills up$", "is full"),
        (r"(?:puts on|wears)\b", "is wearing"),
        (r"(?:picks up|holds up|holds)\b", "is holding"),
    ];
    static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        ENDS.iter().map(|(change, _)| Regex::new(&format!(" {change}")).expect("a fixed pattern is valid")).collect()
    });
    let clause = pattern!("^you (?:can )?(?:see|notice) that | again$").replace_all(clause, "");
    let ended = PATTERNS.iter().zip(ENDS).find(|(change, _)| change.is_match(&clause));
    let statement = ended.map_or(clause.clone(), |(change, (_, end))| change.replace(&clause, format!(" {end}")));
    let statement = pattern!("^(?:i am|i are)\\b").replace(&statement, "the person is");
    let statement = pattern!("^i\\b").replace(&statement, "the person").replace("my ", "the ");
    if let Some(light) =
        pattern!("^(?:(?:it|the room) is (dark|light|bright)|the lights are (on|off))$").captures(&statement)
    {
        let wanted = light[0].ends_with("dark") || light[0].ends_with("off");
        return Visual { subject: Subject::Darkness, wanted, is_change: ended.is_some() };
    }
    // The model is surer of what is open than of what is shut.
    let opposite = pattern!(" (is|are) (?:closed|shut)$").replace(&statement, " $1 open");
    let (wanted, statement) = (opposite == statement, opposite.into_owned());
    Visual { subject: Subject::Statement(statement), wanted, is_change: ended.is_some() }
}
