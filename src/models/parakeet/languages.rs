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

fn model(code: &str) -> Option<Lang> {
    LANGUAGES.iter().find(|(own, _)| *own == code)?.1
}

/// The one of `allowed` that a text is in. It is `likely`, if that is among them, unless another is well ahead.
pub fn detect<'a>(text: &str, allowed: &'a [String], likely: &str) -> Option<&'a str> {
    let find = |is_wanted: &dyn Fn(&str) -> bool| allowed.iter().map(String::as_str).find(|code| is_wanted(code));
    let is_ahead = |best: &Lang| {
        let pair = Detector::with_allowlist([*best].into_iter().chain(model(likely)).collect());
        find(&|code| code == likely).is_none() || pair.detect(text).is_some_and(|info| info.confidence() >= LEAD)
    };
    let best = detector(allowed).detect_lang(text).filter(is_ahead);
    find(&|code| best.is_some() && model(code) == best).or(find(&|code| code == likely)).or(find(&|_| true))
}

/// The same, only if it is well ahead of all the others. That takes a long sentence, or a script of its own.
pub fn clear_language<'a>(text: &str, allowed: &'a [String]) -> Option<&'a str> {
    let best = detector(allowed).detect(text).filter(Info::is_reliable)?.lang();
    allowed.iter().map(String::as_str).find(|code| model(code) == Some(best))
}

fn detector(codes: &[String]) -> Detector {
    Detector::with_allowlist(codes.iter().filter_map(|code| model(code)).collect())
}
