//! The items that a client writes.

use super::fields::Fields;
use super::format::{Direction, format};
use super::picture;
use crate::protocol::*;

pub fn input_item(item: &Fields) -> Result<InputItem, Error> {
    match item.text(&["type"])? {
        Some("item_reference") => Ok(InputItem::Reference(item.id(&["id"])?.ok_or_else(|| item.missing("id"))?)),
        _ => new_item(item).map(InputItem::New),
    }
}

pub fn new_item(item: &Fields) -> Result<NewItem, Error> {
    if !item.value.is_object() {
        return Err(item.invalid("an object"));
    }
    let text = |key: &str| item.string(&[key])?.ok_or_else(|| item.missing(key));
    let roles =
        [("user", Role::User), ("assistant", Role::Assistant), ("system", Role::System), ("developer", Role::System)];
    let kinds = ["message", "function_call", "function_call_output"].map(|name| (name, name));
    let kind = match item.choice(&["type"], &kinds)? {
        Some("function_call") => ItemKind::FunctionCall {
            call_id: text("call_id")?,
            name: text("name")?,
            arguments: text("arguments")?,
            extra: None,
        },
        Some("function_call_output") => {
            let is_duplex = item.dialect == Dialect::Duplex;
            let refuse =
                |error: Error| Error { code: if is_duplex { Code::InvalidCallResult } else { error.code }, ..error };
            ItemKind::FunctionCallOutput {
                call_id: text("call_id").map_err(refuse)?,
                output: text("output").map_err(refuse)?,
            }
        }
        _ => ItemKind::Message(item.choice(&["role"], &roles)?.unwrap_or(Role::User)),
    };
    let content = match item.value["content"].as_str() {
        Some(text) => vec![NewPart::Text(text.into())],
        None => item.list(&["content"])?.unwrap_or_default().iter().map(part).collect::<Result<_, _>>()?,
    };
    if kind != ItemKind::Message(Role::User) && content.iter().any(|part| matches!(part, NewPart::Image(_))) {
        return Err(Error::new(Code::InvalidImage, "only a user's message can hold an image").at(&item.path));
    }
    Ok(NewItem { id: item.id(&["id"])?, kind, content })
}

fn part(part: &Fields) -> Result<NewPart, Error> {
    match part.text(&["type"])?.ok_or_else(|| part.missing("type"))? {
        "input_text" | "output_text" | "text" => {
            Ok(NewPart::Text(part.string(&["text"])?.ok_or_else(|| part.missing("text"))?))
        }
        "input_audio" | "output_audio" | "audio" => {
            let (codec, rate) = format(part, &["format"], Direction::In)?;
            Ok(NewPart::Audio {
                audio: part.base64(&["audio", "data"])?.unwrap_or_default(),
                codec,
                rate: part.small_count(&["sample_rate_hz"])?.or(rate),
                transcript: part.string(&["transcript"])?,
            })
        }
        "input_image" => picture::image(part).map(NewPart::Image),
        _ => Err(part.invalid("a part of type input_text, input_audio, input_image, output_text or output_audio")),
    }
}
