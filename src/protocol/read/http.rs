//! The JSON bodies of the plain HTTP routes.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::fields::Fields;
use super::{Message, picture, session, tools};
use crate::protocol::*;

const MAX_STOPS: usize = 4;
const MAX_SPEECH_CHARACTERS: usize = 4096;

/// A request for a chat completion.
pub struct Completion {
    /// Its input holds the messages, with each recording still a file.
    pub options: ResponseOptions,
    pub stops: Vec<String>,
    pub streams: bool,
    pub streams_usage: bool,
}

/// A request for speech.
pub struct Speech {
    pub text: String,
    pub settings: SettingsPatch,
    pub format: Option<SpeechFormat>,
    /// The file comes in server-sent events, and not as the body.
    pub as_events: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpeechFormat {
    Pcm,
    Wav,
    Mp3,
    Opus,
    Aac,
    Flac,
}

/// A request for a client secret.
pub struct SecretRequest {
    pub seconds: u64,
    /// As JSON, for the secret to carry.
    pub session: String,
}

impl Message {
    fn body(&self) -> Fields<'_> {
        Fields { value: &self.0, path: String::new(), dialect: Dialect::Ga }
    }

    pub fn completion(&self) -> Result<Completion, Error> {
        let body = self.body();
        let has = |key| body.list(&[key]).map(|list| list.is_some_and(|list| !list.is_empty()));
        let wants_audio = body.list(&["modalities"])?.unwrap_or_default().iter().any(|entry| entry.value != "text");
        for (key, is_asked) in [
            ("functions", has("functions")?),
            ("n", body.count(&["n"])?.is_some_and(|count| count != 1)),
            ("logprobs", body.flag(&["logprobs"])? == Some(true)),
            ("response_format", body.text(&["response_format.type"])?.is_some_and(|kind| kind != "text")),
            ("modalities", wants_audio),
        ] {
            if is_asked {
                return Err(unsupported(key, "this route gives one answer, in plain text or as calls of tools"));
            }
        }
        let messages = body.list(&["messages"])?.filter(|messages| !messages.is_empty());
        let (mut input, mut call_ids) = (Vec::new(), HashMap::new());
        for message in messages.ok_or_else(|| body.missing("messages"))? {
            add_chat_message(&message, &mut input, &mut call_ids)?;
        }
        let may_call = has("tools")? && body.value["tool_choice"] != "none";
        let limit_keys = ["max_completion_tokens", "max_tokens"];
        let max_tokens = match (body.count(&limit_keys)?, body.find(&limit_keys)) {
            (Some(0), Some(limit)) => return Err(limit.invalid("1 or more")),
            (limit, _) => limit.map(|limit| Some(limit as usize)),
        };
        let options = ResponseOptions {
            out_of_band: true,
            input: Some(input.into_iter().map(InputItem::New).collect()),
            instructions: Some(String::new()),
            modality: Some(Modality::Text),
            temperature: body.number(&["temperature"])?,
            sampling: sampling(&body)?,
            tools: if may_call { tools::patch(&body)? } else { ToolsPatch::default() },
            max_tokens,
            ..ResponseOptions::default()
        };
        let [streams, streams_usage] = ["stream", "stream_options.include_usage"].map(|key| body.flag(&[key]));
        let (streams, streams_usage) = (streams?.unwrap_or(false), streams_usage?.unwrap_or(false));
        Ok(Completion { options, stops: stops(&body)?, streams, streams_usage })
    }

    pub fn speech(&self) -> Result<Speech, Error> {
        use SpeechFormat::*;
        let body = self.body();
        let text = body.string(&["input"])?.ok_or_else(|| body.missing("input"))?;
        if !(1..=MAX_SPEECH_CHARACTERS).contains(&text.chars().count()) {
            let message = format!("input must be from 1 to {MAX_SPEECH_CHARACTERS} characters long");
            return Err(Error::new(Code::InvalidValue, message).at("input"));
        }
        let as_events = body.choice(&["stream_format"], &[("audio", false), ("sse", true)])?.unwrap_or(false);
        let formats = [("mp3", Mp3), ("opus", Opus), ("aac", Aac), ("flac", Flac), ("wav", Wav), ("pcm", Pcm)];
        let (voice, speed) = (body.id(&["voice.id", "voice"])?.map(Some), body.number(&["speed"])?);
        let settings = SettingsPatch { voice, speed, ..SettingsPatch::default() };
        Ok(Speech { text, settings, format: body.choice(&["response_format"], &formats)?, as_events })
    }

    pub fn secret_request(&self) -> Result<SecretRequest, Error> {
        let body = self.body();
        body.choice(&["expires_after.anchor"], &[("created_at", ())])?;
        let seconds = body.count(&["expires_after.seconds"])?.unwrap_or(600);
        if let Some(seconds) = body.find(&["expires_after.seconds"]).filter(|_| !(10..=7200).contains(&seconds)) {
            return Err(seconds.invalid("from 10 to 7200"));
        }
        let session = body.object(&["session"])?.map_or("{}".into(), |session| session.value.to_string());
        Ok(SecretRequest { seconds, session })
    }

    /// As the `session` that a client secret carries.
    pub fn secret_settings(&self) -> Result<SettingsPatch, Error> {
        session::patch(&Fields { path: "session".into(), ..self.body() })
    }
}

fn unsupported(key: &str, why: &str) -> Error {
    Error::new(Code::Unsupported, format!("{key} is not supported as it was given: {why}")).at(key)
}

fn stops(body: &Fields) -> Result<Vec<String>, Error> {
    let Some(stop) = body.find(&["stop"]).filter(|stop| !stop.value.is_null()) else { return Ok(Vec::new()) };
    let entries = stop.value.as_array().map_or(std::slice::from_ref(stop.value), Vec::as_slice);
    let stops =
        entries.iter().map(|entry| entry.as_str().filter(|text| (1..=256).contains(&text.len())).map(Into::into));
    let stops = stops.collect::<Option<Vec<_>>>().filter(|stops| stops.len() <= MAX_STOPS);
    stops.ok_or_else(|| stop.invalid("up to 4 strings of 1 to 256 bytes"))
}

fn sampling(body: &Fields) -> Result<SamplingOptions, Error> {
    let within = |key: &str, range: RangeInclusive<f32>| match (body.number(&[key])?, body.find(&[key])) {
        (Some(number), Some(found)) if !range.contains(&number) => {
            Err(found.invalid(&format!("from {} to {}", range.start(), range.end())))
        }
        (number, _) => Ok(number),
    };
    let seed = body.find(&["seed"]).filter(|seed| !seed.value.is_null()).map(|seed| {
        let whole = seed.value.as_u64().or(seed.value.as_i64().map(i64::cast_unsigned));
        whole.ok_or_else(|| seed.invalid("an integer"))
    });
    Ok(SamplingOptions {
        top_p: within("top_p", 0.0..=1.0)?,
        seed: seed.transpose()?,
        presence_penalty: within("presence_penalty", -2.0..=2.0)?,
        frequency_penalty: within("frequency_penalty", -2.0..=2.0)?,
        repetition_penalty: within("repetition_penalty", 0.01..=10.0)?,
    })
}

/// An assistant's calls become items of their own. Clients may use an id again in a later turn, so `call_ids` has a
/// unique one for the latest call with each.
fn add_chat_message(
    message: &Fields,
    items: &mut Vec<NewItem>,
    call_ids: &mut HashMap<String, String>,
) -> Result<(), Error> {
    let item = |kind, content| NewItem { id: None, kind, content };
    let text = |fields: &Fields, key: &str| fields.string(&[key])?.ok_or_else(|| fields.missing(key));
    let roles = [
        ("user", Some(Role::User)),
        ("assistant", Some(Role::Assistant)),
        ("system", Some(Role::System)),
        ("developer", Some(Role::System)),
        ("tool", None),
    ];
    let role = message.choice(&["role"], &roles)?.ok_or_else(|| message.missing("role"))?;
    let content = content(message, role == Some(Role::User))?;
    let Some(role) = role else {
        let call_id = call_ids.get(&text(message, "tool_call_id")?).cloned();
        let call_id = call_id.ok_or_else(|| message.invalid("the result of a call in an earlier message"))?;
        let texts =
            content.into_iter().filter_map(|part| if let NewPart::Text(text) = part { Some(text) } else { None });
        items.push(item(ItemKind::FunctionCallOutput { call_id, output: texts.collect() }, Vec::new()));
        return Ok(());
    };
    items.push(item(ItemKind::Message(role), content));
    for call in message.list(&["tool_calls"])?.filter(|_| role == Role::Assistant).unwrap_or_default() {
        let call_id = format!("call{:05}", items.len());
        call_ids.insert(text(&call, "id")?, call_id.clone());
        let extra = call.object(&["extra_content"])?.map(|extra| extra.value.clone().into());
        let (name, arguments) = (text(&call, "function.name")?, text(&call, "function.arguments")?);
        items.push(item(ItemKind::FunctionCall { call_id, name, arguments, extra }, Vec::new()));
    }
    Ok(())
}

fn content(message: &Fields, is_users: bool) -> Result<Vec<NewPart>, Error> {
    let part = |part: &Fields| match part.text(&["type"])? {
        Some("text") => Ok(NewPart::Text(part.string(&["text"])?.ok_or_else(|| part.missing("text"))?)),
        Some("image_url") if is_users => picture::image(part).map(NewPart::Image),
        Some("input_audio") if is_users => {
            let audio = part.base64(&["input_audio.data"])?.ok_or_else(|| part.missing("input_audio.data"))?;
            Ok(NewPart::Audio { audio, codec: None, rate: None, transcript: None })
        }
        _ => Err(part.invalid("a part of type text or, from the user, image_url or input_audio")),
    };
    match message.value["content"].as_str() {
        Some(text) => Ok(vec![NewPart::Text(text.into())]),
        None => message.list(&["content"])?.unwrap_or_default().iter().map(part).collect(),
    }
}
