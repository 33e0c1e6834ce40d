//! What a form's fields ask for.

use crate::engine::{Capabilities, Utterance};
use crate::protocol::{Code, Error};
use crate::session::bare_code;

pub struct Options {
    pub format: Format,
    /// For every piece of the recording, but for its samples.
    pub utterance: Utterance,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Text,
    Verbose { has_words: bool },
    Srt,
    Vtt,
    Events,
}

impl Options {
    pub fn read(fields: &[(String, String)], translates: bool, capabilities: &Capabilities) -> Result<Self, Error> {
        let all =
            |name: &'static str| fields.iter().filter(move |(own, _)| own == name).map(|(_, value)| value.as_str());
        let one = |name| all(name).next_back();
        let mut format = match one("response_format").unwrap_or("json") {
            "json" => Format::Json,
            "text" => Format::Text,
            "verbose_json" => Format::Verbose { has_words: all("timestamp_granularities").any(|unit| unit == "word") },
            "srt" => Format::Srt,
            "vtt" => Format::Vtt,
            _ => {
                let message = "response_format must be json, text, verbose_json, srt or vtt";
                return Err(Error::new(Code::Unsupported, message).at("response_format"));
            }
        };
        let is_verbose = matches!(format, Format::Verbose { .. });
        if all("timestamp_granularities").any(|unit| !is_verbose || !["word", "segment"].contains(&unit)) {
            let message =
                "timestamp_granularities may hold word and segment, and needs the response_format verbose_json";
            return Err(Error::new(Code::InvalidValue, message).at("timestamp_granularities"));
        } else if one("stream").is_some_and(|stream| stream.eq_ignore_ascii_case("true")) {
            format = Format::Events;
        }

        let known = |name: &str, code: String| match capabilities.languages.contains(&code) {
            true => Ok(code),
            false => {
                let message = format!("the model that transcribes does not know the language {code:?}");
                Err(Error::new(Code::InvalidValue, message).at(name))
            }
        };
        let languages = all("languages").filter_map(bare_code).map(|code| known("languages", code));
        let utterance = Utterance {
            language: one("language").and_then(bare_code).map(|code| known("language", code)).transpose()?,
            languages: languages.collect::<Result<_, _>>()?,
            prompt: one("prompt").map(Into::into),
            keywords: all("keywords").map(Into::into).collect(),
            needs_times: matches!(format, Format::Verbose { .. } | Format::Srt | Format::Vtt),
            translates,
            needs_vad: true,
            ..Utterance::default()
        };
        Ok(Self { format, utterance })
    }
}
