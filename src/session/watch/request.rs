//! Finds a standing request in what a user said. The frame of the sentence is English; what it asks for is open.

use super::condition::{self, Condition, Trigger};
use super::words::{from_our_side, pattern, plain, sentence};

/// A request is a sentence or two. This keeps a pasted document from being searched for one.
pub const MAX_BYTES: usize = 600;

#[derive(Debug, PartialEq)]
pub enum Request {
    Alert(Alert),
    Narrate,
    /// Ends every request.
    Stop,
    /// A bare "stop", which might be a line in a film.
    Hush,
}

#[derive(Debug, PartialEq)]
pub struct Alert {
    pub trigger: Trigger,
    pub remark: String,
    pub repeats: bool,
    /// Of several such things, one that comes or goes is an event.
    pub one_is_enough: bool,
    /// "Tell me when the train leaves" may be an ordinary question. Only a camera makes it a request.
    pub may_be_a_question: bool,
}

/// What may come before an order.
const OPENING: &str = r"^(?:(?:hey|hi|hello|ok|okay|alright|all right|no|oh|and|so|now|also|then|actually|please|just|thanks|thank you|never ?mind|don't forget to|be sure to|remember to|(?:can|could|would|will) you|i (?:want|need|would like) you to|i'd like you to|(?:watch|look|listen|keep an eye|pay attention)\b.*? and) )*";
const LEAD: &str = r"(?P<lead>(?:tell|notify|alert|warn|remind|ping|wake|call|inform) (?:me|us)(?: up)?|let (?:me|us) know|say something|say so|speak up|shout|yell|call out|give (?:me|us) a (?:shout|heads up|warning)|repeat (?:it|that|the word))(?: (?:please|right away|immediately|at once))?(?: (?:to|that) (?P<errand>.+?))?";
const SAY: &str = r"(?P<lead>say|shout) (?P<words>.+?)";
const WHEN: &str = r"(?P<when>as soon as|the moment|the minute|whenever|every time|each time|any ?time|when|once|after|if) (?P<condition>.+?)";
const POLITELY: &str = r"(?: (?:then|please|just|can you|could you|would you|will you))*";
const END: &str = r"(?: (?:please|for me|for now|now|any ?more|okay|ok|thanks|thank you|will you))*$";

/// Some words ask for narration only if the session `has_video`.
pub fn parse(text: &str, has_video: bool) -> Option<Request> {
    if text.len() > MAX_BYTES {
        return None;
    }
    let mut sentences: Vec<String> = text.split_inclusive(['.', '?', '!', '\n']).map(plain).collect();
    let whole = plain(text);
    // "Watch the door. Tell me when it opens."
    let watched = pattern!(r"\b(?:watch|keep an eye on|look at) ((?:the|my|this|that) .+?)(?: and\b| for me\b|$)");
    let watched = sentences.iter().find_map(|sentence| Some(watched.captures(sentence)?[1].to_owned()));
    // Hearing often puts a full stop where the speaker only paused.
    sentences.push(whole.clone());
    let found = sentences.iter().find_map(|sentence| alert(sentence, watched.as_deref())).map(Request::Alert);
    let narrates = || sentences.iter().any(|sentence| is_narration(sentence, has_video)).then_some(Request::Narrate);
    found.or_else(narrates).or_else(|| ending(&whole))
}

/// The whole turn has to say so.
fn ending(words: &str) -> Option<Request> {
    let stop = "(?:you (?:can|may) )?(?:stop|cancel|quit|end|forget(?: about)?|no more|no need to|(?:you )?(?:don't|do not)(?: (?:need|have) to)?|(?:that's |that is )?enough)";
    let doing = r"(?:(?:watching|listening|narrat\w+|describ\w+|reminding|alerting|notifying|checking|looking for|(?:tell|telling|remind|alert|notify) me (?:when|if|what)|let(?:ting)? me know)(?: .+)?|(?:(?:the|my|that|all|your) )?(?:\w+ )?(?:request|reminder|alert|narration|commentary|description)s?)";
    let plainly = "(?:never ?mind(?: that)?|cancel(?: (?:it|that|everything))?|you can stop)";
    let hush = "(?:stop(?: (?:it|that|talking))?|(?:that's |that is )?enough|that's all|be quiet|forget it)";
    if pattern!(OPENING, "(?:", stop, " ", doing, "|", plainly, ")", END).is_match(words) {
        return Some(Request::Stop);
    }
    pattern!(OPENING, hush, END).is_match(words).then_some(Request::Hush)
}

fn is_narration(words: &str, has_video: bool) -> bool {
    let events = "(?:describe|tell me|explain|say|report) (?:everything that|whatever|what|what's)(?: is)? (?:happens|happening|going on|goes on|changes)";
    let video = r"(?:(?:in|on) (?:the|this|my) (?:video|clip|scene|screen|camera|picture|stream|feed)|on (?:screen|camera))\b.*";
    let asked = r"(?:start )?narrat(?:e|ing)\b|keep (?:on )?(?:describing|narrating|telling me what)\b|(?:give|provide|do|start)\b.* (?:running|live|real ?time|continuous) (?:commentary|narration|description)\b";
    let running = r"(?:describe|tell me|say|report|count|read|list)\b.* (?:as (?:it|they|things|the video|the clip) (?:happens?|plays?|unfolds?|goes|changes?|appears?)|in real ?time|continuously)\b";
    pattern!("^(?:(?:please|can you|could you) )*(?:describe what happens|narrate(?: this)?)", END).is_match(words)
        || pattern!(OPENING, events, " ", video, "$").is_match(words)
        || (has_video
            && pattern!(OPENING, "(?:", events, "(?: here| next)?", END, "|", asked, "|", running, ")").is_match(words))
}

fn alert(words: &str, watched: Option<&str>) -> Option<Alert> {
    let forms = [
        pattern!(OPENING, LEAD, " ", WHEN, END),
        pattern!(OPENING, WHEN, POLITELY, " ", LEAD, END),
        pattern!(OPENING, SAY, " ", WHEN, END),
        pattern!(OPENING, WHEN, POLITELY, " ", SAY, END),
        pattern!(
            OPENING,
            "(?P<lead>watch|look out|keep an eye out|keep watch|listen)(?: out)? for (?P<thing>.+?)",
            END
        ),
    ];
    let found = forms.into_iter().find_map(|form| form.captures(words))?;
    let part = |name: &str| found.name(name).map(|part| part.as_str());
    let (lead, when) = (part("lead")?, part("when").unwrap_or("when"));
    let clause = match part("thing") {
        Some(thing) => format!("you {} {thing}", if lead == "listen" { "hear" } else { "see" }),
        None => part("condition")?.into(),
    };
    let Condition { trigger, remark, is_noticed } = condition::parse(&clause, watched)?;
    let is_change = matches!(&trigger, Trigger::Seen(visual) if visual.is_change);
    // "Tell me if this shirt is blue" is about now, and "how do you say" is no order, even with a camera.
    let is_about_now = matches!(lead, "tell me" | "tell us") && when == "if" && !is_noticed && !is_change;
    if is_about_now || pattern!(r"\b(?:how|what|why) (?:do|does|should|would|can|to)\b").is_match(&clause) {
        return None;
    }
    let remark = match (part("words"), part("errand")) {
        (Some(words), _) => sentence(words),
        (_, Some(errand)) if words.contains(&format!(" to {errand}")) => {
            format!("{remark} Time to {}.", from_our_side(errand))
        }
        (_, Some(fact)) => format!("{remark} {}", sentence(&from_our_side(fact))),
        _ => remark,
    };
    Some(Alert {
        trigger,
        remark,
        repeats: when == "whenever" || when.ends_with("time"),
        one_is_enough: one_is_enough(&clause),
        may_be_a_question: !is_noticed,
    })
}

pub fn one_is_enough(words: &str) -> bool {
    !pattern!(r"\b(?:every(?:one|body)|all|both|last|no (?:more|longer))\b|^(?:i|we|there (?:is|are) no) ")
        .is_match(words)
}

/// Whether a turn has the grammar of a request: an order or a wish, about something that is yet to happen.
pub fn looks_ahead(text: &str) -> bool {
    let words = plain(text);
    let cue = pattern!(
        r"\b(?:when(?:ever)?|if|once|should|soon as|in case|the (?:moment|minute|second|instant)|(?:each|every|any) ?time|",
        r"(?:watch|lookout|alert|eyes? \w+|guard) for|miss|report any)\b"
    );
    let inquiry = pattern!(
        r"\b(?:what|who|where|why|how|when) (?:do|does|is|are|will|would|should|can|to)\b|\b(?:was|were|did)\b|",
        r"\b(?:tell (?:me|us)|check|see|ask) (?:if|when)\b|\b(?:if|when) you\b"
    );
    let is_question = text.contains('?') && !pattern!(r"\b(?:can|could|would|will) you\b").is_match(&words);
    let wish =
        pattern!(r"\b(?:i|we)(?:'d| would)? (?:want|need|like|love|have to|must) (?:to )?(?:know|hear|be|you|an?)\b");
    // The main clause follows a condition that comes first.
    let condition = pattern!("^(?:when|whenever|if|once|should|as soon as|the moment) ");
    let main = if condition.is_match(&words) {
        text.split_once(',').map(|(_, main)| plain(main))
    } else {
        Some(words.clone())
    };
    let subject = r"(?:i|we|you|he|she|it|they|there|the|an?|my|our|his|her|their|this|that|these|those|people|\w+s|what|who|where|why|how|which|are|do you|describe|explain)\b";
    let is_order = main.is_some_and(|main| !pattern!(OPENING, subject).is_match(&main));
    cue.is_match(&words) && !inquiry.is_match(&words) && !is_question && (is_order || wish.is_match(&words))
}

/// Whether a turn sounds as if it wants an answer, and is not just talk in the room or in the video.
pub fn is_addressed(text: &str) -> bool {
    let asks = r"(?:what|what's|who|who's|where|where's|when|why|how|which|is|are|do|does|did|can|could|would|will|should|tell|describe|explain|give|name|say|read|write|count|list|translate|please)\b";
    text.split_inclusive(['.', '?', '!']).take(8).any(|sentence| pattern!(OPENING, asks).is_match(&plain(sentence)))
}
