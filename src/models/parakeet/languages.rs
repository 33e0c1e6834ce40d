//! Parakeet takes no language and names none, so the language is read from what it writes.

use whatlang::{Detector, Info, Lang, Script};

/// The detector's confidence in one language over another that short English sentences stay below.
const LEAD: f64 = 0.5;

/// Those of v3. Maltese has no model among the detector's.
#[rustfmt::skip]
const LANGUAGES: [(&str, Option<Lang>); 25] = [
    ("en", Some(Lang::Eng)), ("bg", Some(Lang::Bul)), ("cs", Some(Lang::Ces)), ("da", Some(Lang::Dan)),
    ("de", Some(Lang::Deu)), ("el", Some(Lang::Ell)), ("es", Some(Lang::Spa)), ("et", Some(Lang::Est)),
    ("fi", Some(Lang::Fin)), ("fr", Some(Lang::Fra)), ("hr", Some(Lang::Hrv)), ("hu", Some(Lang::Hun)),
    ("it", Some(Lang::Ita)), ("lt", Some(Lang::Lit)), ("lv", Some(Lang::Lav)), ("mt", None),
    ("nl", Some(Lang::Nld)), ("pl", Some(Lang::Pol)), ("pt", Some(Lang::Por)), ("ro", Some(Lang::Ron)),
    ("ru", Some(Lang::Rus)), ("sk", Some(Lang::Slk)), ("sl", Some(Lang::Slv)), ("sv", Some(Lang::Swe)),
    ("uk", Some(Lang::Ukr)),
];

/// Nearly every English sentence has one of these, and they are rare in the other languages.
const ENGLISH: &str = "about and any are at be been but by can could did does eight five for four from get give has have \
    hello how if it know like much my need nine not of okay one or our please seven she should six tell thank thanks \
    that the there they this three time two us want what when where which who why with would yes you your zero";

pub fn has_english(text: &str) -> bool {
    let is_listed = |word: &str| ENGLISH.split(' ').any(|listed| listed.eq_ignore_ascii_case(word));
    text.split(|letter: char| !letter.is_alphabetic()).any(is_listed)
}

/// English comes first.
pub fn codes(is_multilingual: bool) -> Vec<String> {
    LANGUAGES[..if is_multilingual { LANGUAGES.len() } else { 1 }].iter().map(|(code, _)| (*code).into()).collect()
}

pub fn script(code: &str) -> Script {
    match code {
        "bg" | "ru" | "uk" => Script::Cyrillic,
        "el" => Script::Greek,
        _ => Script::Latin,
    }
}

/// One of the model's languages that is always taken for another.
pub fn is_undetectable(code: &str) -> bool {
    LANGUAGES.contains(&(code, None))
}

fn model(code: &str) -> Option<Lang> {
    LANGUAGES.iter().find(|(own, _)| *own == code)?.1
}

/// The one of `allowed` that a text is most like. On a few words that is often wrong.
pub fn likeliest<'a>(text: &str, allowed: &'a [String]) -> Option<&'a String> {
    rank(text, allowed).map(|(code, _)| code)
}

/// The same, only if it is well ahead of all the others. That takes a long sentence, or a script of its own.
pub fn clear_language<'a>(text: &str, allowed: &'a [String]) -> Option<&'a String> {
    rank(text, allowed).filter(|(_, info)| info.is_reliable()).map(|(code, _)| code)
}

/// `likely`, if that is allowed, unless another is well ahead of it.
pub fn detect<'a>(text: &str, allowed: &'a [String], likely: &str) -> Option<&'a String> {
    let likely = allowed.iter().find(|code| *code == likely);
    let beats = |best: &String, other: &String| {
        rank(text, &[best.clone(), other.clone()]).is_some_and(|(_, info)| info.confidence() >= LEAD)
    };
    likeliest(text, allowed)
        .filter(|best| likely.is_none_or(|likely| beats(best, likely)))
        .or(likely)
        .or(allowed.first())
}

fn rank<'a>(text: &str, allowed: &'a [String]) -> Option<(&'a String, Info)> {
    let info = Detector::with_allowlist(allowed.iter().filter_map(|code| model(code)).collect()).detect(text)?;
    Some((allowed.iter().find(|code| model(code) == Some(info.lang()))?, info))
}
