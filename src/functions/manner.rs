//! What a caller is doing with their words, in English: asking, agreeing, correcting or holding back.

use std::ops::Range;

use super::reading::words::{Word, has_phrase, is_at, phrase_at};

const FILLERS: &str = "hi hello hey oh ok okay so well um uh and but also then now actually sorry great";
const REQUESTS: &str = "please, can you, could you, would you, will you, can i, could i, can we, could we, may i, \
    i'd like, we'd like, would like, i'd love, i want, we want, i need, we need, i wanna, let's, help me, go ahead, \
    i'll take, i'll have, is it possible, i have to, calling to, looking to, looking for, hoping to, trying to, needs";
const YES: &str = "yes, yeah, yep, yup, sure, correct, that's right, that is right, go ahead, go for it, do it, \
    please do, sounds good, looks good, confirm, confirmed, perfect, absolutely, exactly, i'm ready";
/// These put off all that the turn asks for.
const HOLDS: &str = "not yet, not now, not right now, not today, not just yet, not ready, hold off, let me think, \
    let me ask, think about it, thinking about, thinking of, maybe later, might, may want, may need, no need, leave it, \
    call back, ring back, phone back, call you back, get back to you, let you know, rather not, just wondering, \
    just curious, just asking, not interested, don't want that, don't want one, \
    when i'm ready, once i'm ready, ask him, ask her, keep it, talk it over, at some point, was going to";
/// These take back what came before them, and something else may follow.
const RETRACTIONS: &str = "never mind, nevermind, forget it, forget that, forget about, scratch that, not sure, \
    changed my mind, let me check, no idea, no clue";
/// Beside a request, these leave it open whether it is meant, and meant now.
const DOUBTS: &str = "tried to, not going to, i will, i'd rather, too much, way too, half of, again, you did, only if, \
    unless, if i, if we";
const PAUSES: &str = "wait, hold on, hang on, one moment, one second, just a moment, just a second, no, nope";
const NEGATIONS: &str = "don't, dont, do not, not to, won't, never, no longer, without, no, refuse to, not going to";

/// A turn's parts, each of which may ask for something else.
pub fn clauses(words: &[Word]) -> Vec<Range<usize>> {
    let opens = |at: &usize| {
        let (word, is_parted) = (&words[*at], words[*at].gap.contains([',', ';']));
        word.opens_sentence
            || word.is("but then also")
            || (is_parted && word.is("just i i'd please can could"))
            || word.is("and")
    };
    let starts: Vec<usize> = (0..words.len()).filter(opens).chain([words.len()]).collect();
    starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// Where a clause starts, after any "well" or "and".
fn opening(words: &[Word]) -> usize {
    words.iter().take_while(|word| word.is(FILLERS)).count()
}

/// It asks to be told something, and not for something to be done.
pub fn asks_to_know(words: &[Word]) -> bool {
    let asks = "what what's whats wheres am when when's where where's which who who's why how how's is isn't are do does did has have was were any anything will";
    (is_at(words, opening(words), asks)
        && !has_phrase(
            words,
            "have them, have someone, have it, will you, is it possible, do it, do that, how about, what about",
        ))
        || has_phrase(
            words,
            "tell me, haven't heard, heard nothing, pull up, look up, check on, see if, see whether, check if, check whether, any news, any idea, like to know, want to know, need to know, wondering, what if, what happens, if i ended, if i were, would you charge, would i",
        )
}

pub fn is_request(words: &[Word]) -> bool {
    has_phrase(words, REQUESTS)
}

pub fn is_thanks(words: &[Word]) -> bool {
    has_phrase(
        words,
        "thanks for, thank you for, i already, i've already, wanted to say, wanted to thank, called to say, had to say",
    )
}

/// Whether the word at `at` is what the caller does not want.
pub fn is_negated(words: &[Word], at: usize) -> bool {
    let start = (0..=at).rfind(|&place| !words[place].runs_on() || words[place].is("but and")).unwrap_or(0);
    let before = &words[start.max(at.saturating_sub(5))..at];
    has_phrase(before, NEGATIONS) && !has_phrase(before, "don't forget, why don't, don't let")
}

pub fn is_yes(words: &[Word]) -> bool {
    // Before a longer remark, "okay" only shows that the caller has heard.
    let is_okay = has_phrase(words, "ok, okay") && words.len() <= 4;
    (is_okay || has_phrase(words, YES))
        && !has_phrase(words, "no, not, isn't, wrong, but, don't, wait")
        && !asks_to_know(words)
}

/// "Not yet", or "don't do it".
pub fn holds_back(words: &[Word]) -> bool {
    let is_refusal = |at: usize| {
        let is_order = !is_at(words, at.wrapping_sub(1), "i we they you why that things");
        let Some(end) = phrase_at(words, at, "don't, dont, do not") else { return false };
        let rest = &words[end..];
        let rest = &rest[..rest.iter().take_while(|word| word.runs_on()).count()];
        let is_vague = rest.is_empty() || has_phrase(&rest[..rest.len().min(4)], "it, that, anything, anyone, them");
        (is_order && is_vague && !is_at(words, end, "let forget worry"))
            || (has_phrase(rest, "yet") && !is_at(rest, 0, "have know see"))
    };
    has_phrase(words, HOLDS) || (0..words.len()).any(is_refusal)
}

/// Where the last "never mind" ends.
pub fn retraction(words: &[Word]) -> Option<usize> {
    (0..words.len()).rev().find_map(|at| phrase_at(words, at, RETRACTIONS))
}

/// It says to act, and does not only agree.
pub fn is_go_ahead(words: &[Word]) -> bool {
    is_yes(words)
        && (has_phrase(words, "go ahead, do it, please do, go for it, yes, i'm sure, i'm ready") || words.len() <= 4)
}

/// "No" or "wait", which holds a call back unless a correction comes with it.
pub fn pauses(words: &[Word]) -> bool {
    phrase_at(words, opening(words), PAUSES).is_some() && !has_phrase(words, "no problem, no worries")
}

pub fn corrects(words: &[Word]) -> bool {
    has_phrase(
        words,
        "no, not, actually, sorry, instead, make it, make that, change, meant, mean, rather, wrong, wait, oops, correction, hang on, scratch that, typo, better",
    )
}

/// It asks for the same again, with other values.
pub fn follows_up(words: &[Word]) -> bool {
    corrects(words)
        || is_at(words, 0, "and also")
        || has_phrase(words, "what about, how about, same for, another, too, as well")
}

/// It may be the answer to a question.
pub fn is_reply(words: &[Word]) -> bool {
    !asks_to_know(words) && !pauses(words) && !is_thanks(words) && !holds_back(words) && !declines(words)
}

/// The caller cannot give what was asked for, or is leaving.
pub fn declines(words: &[Word]) -> bool {
    let is_unknown = |at: usize| words[at].is("know remember recall") && is_negated(words, at);
    let phrases = "don't have, can't find, can't remember, can't decide, couldn't tell, no idea, no clue, not sure, bye, goodbye, that's all";
    has_phrase(words, phrases) || (0..words.len()).any(is_unknown)
}

/// The caller puts something off, takes it back or cannot go on with it.
pub fn gives_up(words: &[Word]) -> bool {
    holds_back(words) || declines(words) || retraction(words).is_some()
}

/// Some clause is a question or a request.
pub fn is_put(words: &[Word]) -> bool {
    clauses(words).into_iter().any(|own| asks_to_know(&words[own.clone()]) || is_request(&words[own]))
}

/// Whether something that is asked for in these words had better be read back first.
pub fn is_doubtful(words: &[Word]) -> bool {
    let is_question = |part: &[Word]| asks_to_know(part) && !has_phrase(part, "can you, could you, would you");
    let is_put_off =
        (0..words.len()).any(|at| words[at].is("later") && !is_at(words, at.wrapping_sub(1), "the days weeks"));
    let ends_in_no = words.last().is_some_and(|last| last.is("no nope") && !last.runs_on());
    words.chunk_by(|_, next| !next.opens_sentence && next.gap != ",").any(is_question)
        || has_phrase(words, DOUBTS)
        || is_put_off
        || ends_in_no
}

/// "Book it" or "please book it", and not "I'll book it myself".
pub fn is_order(words: &[Word], is_verb: impl Fn(&Word) -> bool) -> bool {
    let opens = |at: usize| {
        !words[at].runs_on() || words[at].opens_sentence || is_at(words, at.wrapping_sub(1), "just yes and ok okay")
    };
    is_request(words) || (0..words.len()).any(|at| is_verb(&words[at]) && opens(at))
}

/// It ends with a "never mind".
pub fn ends_request(words: &[Word]) -> bool {
    retraction(words).is_some_and(|end| !words[end..].iter().any(Word::is_content))
}

/// It tells of the caller, and asks for nothing.
pub fn is_about_self(words: &[Word]) -> bool {
    is_at(words, opening(words), "i i'm i've we we're we've") && !is_put(words)
}

/// It asks whether something is to be had.
pub fn asks_for_stock(words: &[Word]) -> bool {
    has_phrase(
        words,
        "do you have, have you got, you have any, whether you have, looking for, do you carry, do you stock, in stock, on the shelf",
    )
}
