//! Speaking the caller's language, or else one that the reply's voice can speak.

use super::context::Context;
use crate::engine::{Completion, Delivery, Role};

/// Those that there are Piper or Kokoro voices for.
const NAMES: &str = "ar Arabic, bg Bulgarian, ca Catalan, cs Czech, cy Welsh, da Danish, de German, el Greek, en English, \
    es Spanish, eu Basque, fa Persian, fi Finnish, fr French, he Hebrew, hi Hindi, hu Hungarian, id Indonesian, \
    is Icelandic, it Italian, ja Japanese, ka Georgian, kk Kazakh, lb Luxembourgish, lv Latvian, ml Malayalam, \
    ne Nepali, nl Dutch, no Norwegian, pl Polish, pt Portuguese, ro Romanian, ru Russian, sk Slovak, sl Slovenian, \
    sq Albanian, sr Serbian, sv Swedish, sw Swahili, te Telugu, tr Turkish, uk Ukrainian, ur Urdu, vi Vietnamese, \
    zh Chinese";

/// For a spoken reply whose voice the client has not named. Where both it and the `caller` speak English, nothing changes.
///
/// The thinker is told after the caller's last words, so all of the prompt that was prefilled ahead is still of use.
pub fn follow_caller(cx: &Context, caller: Option<&str>, reply: &mut Completion) {
    let voices = &cx.capabilities.voices;
    let Some((delivery, caller)) = reply.delivery.as_mut().zip(caller) else { return };
    let Some(own) = voices[delivery.voice].language.as_deref().filter(|own| [*own, caller] != ["en"; 2]) else {
        return;
    };
    let fitting = voices.iter().position(|voice| voice.language.as_deref() == Some(caller));
    delivery.voice = fitting.unwrap_or(delivery.voice);
    let language = if fitting.is_some() { caller } else { own };
    let name = NAMES.split(", ").find_map(|entry| entry.strip_prefix(language)?.strip_prefix(' '));
    let question = reply.messages.iter_mut().rfind(|message| message.role == Role::User);
    if let Some((question, name)) = question.zip(name) {
        question.text += &format!("\n\nAnswer in {name}.");
    }
}

/// A model that chooses its own language shows which by its first words. Those that do so know English and Chinese.
pub fn follow_writing(cx: &Context, text: &str, delivery: Delivery) -> Delivery {
    let language = Some(if text.contains(|c| ('\u{4e00}'..='\u{9fff}').contains(&c)) { "zh" } else { "en" });
    let voices = &cx.capabilities.voices;
    let fitting =
        [delivery.voice].into_iter().chain(0..voices.len()).find(|at| voices[*at].language.as_deref() == language);
    Delivery { voice: fitting.unwrap_or(delivery.voice), ..delivery }
}
