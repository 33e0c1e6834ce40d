//! Checks the items that a client writes itself, and sets their audio aside to be transcribed.

use std::sync::Arc;

use super::context::Context;
use super::transcriber::Destination;
use crate::protocol::*;
use crate::session::conversation::{Conversation, new_id, not_found, size};
use crate::session::input::SAMPLES_PER_MS;
use crate::session::playback::PlaybackLog;

pub type Recordings = Vec<(Arc<[f32]>, Destination)>;

pub fn speech_only() -> Error {
    let message = "this full-duplex model takes only live audio, any live video and function results, and decides for itself when to speak";
    Error::new(Code::Unsupported, message)
}

pub fn read_item(cx: &Context, new: NewItem) -> Result<(Item, Recordings), Error> {
    let is_result = matches!(new.kind, ItemKind::FunctionCallOutput { .. });
    if cx.takes_only_speech() && !is_result {
        return Err(speech_only());
    }
    check_images(cx, new.content.iter().filter(|part| matches!(part, NewPart::Image(_))).count())?;
    let (id, mut content, mut recordings) = (new.id.unwrap_or_else(|| new_id("item")), Vec::new(), Vec::new());
    for (index, part) in new.content.into_iter().enumerate() {
        content.push(match part {
            NewPart::Text(text) => Part::Text(text),
            NewPart::Image(picture) => Part::Image(Some(picture)),
            // The append buffer has decoded all that came without a transcript.
            NewPart::Audio { transcript, .. } => Part::Audio { transcript, duration_ms: 0 },
            NewPart::Samples(samples) => {
                let audio_ms = samples.len() as u64 / SAMPLES_PER_MS;
                recordings.push((
                    samples,
                    Destination { item_id: id.clone(), index, audio_ms, answer: None, captioned: None },
                ));
                Part::Audio { transcript: None, duration_ms: audio_ms }
            }
        });
    }
    let item = Item { id, kind: new.kind, status: ItemStatus::Completed, content };
    check_size(cx, size(&item))?;
    Ok((item, recordings))
}

/// A conversation for one response alone.
pub fn read_input(
    cx: &Context,
    conversation: &Conversation,
    playback: &PlaybackLog,
    items: Vec<InputItem>,
) -> Result<(Conversation, Recordings), Error> {
    if items.len() > cx.config.max_items.get() as usize {
        let message = format!("a response's input may have {} items", cx.config.max_items);
        return Err(Error::new(Code::InputBackpressure, message).at("response.input"));
    }
    let (mut input, mut recordings, mut bytes) = (Conversation::default(), Vec::new(), 0);
    for item in items {
        let (item, own) = match item {
            InputItem::Reference(id) => (retrieve(cx, conversation, playback, &id)?, Vec::new()),
            InputItem::New(new) => read_item(cx, NewItem { id: None, ..new })?,
        };
        bytes += size(&item);
        check_size(cx, bytes)?;
        input.push(item);
        recordings.extend(own);
    }
    input.keep_images(max_images(cx));
    Ok((input, recordings))
}

/// An item, which if it is a spoken reply holds the words that have been heard so far.
pub fn retrieve(cx: &Context, conversation: &Conversation, playback: &PlaybackLog, id: &str) -> Result<Item, Error> {
    let mut item = conversation.get(id).ok_or_else(|| not_found(id))?.clone();
    if let (Some(spoken), Some(Part::Audio { transcript, .. })) = (playback.of_item(id), item.content.first_mut()) {
        *transcript = Some(spoken.heard(cx.settings.history, cx.now).into());
    }
    Ok(item)
}

fn max_images(cx: &Context) -> usize {
    cx.capabilities.max_pictures.min(cx.config.max_images.get() as usize)
}

fn check_images(cx: &Context, count: usize) -> Result<(), Error> {
    match max_images(cx) {
        limit if count <= limit => Ok(()),
        0 => Err(Error::new(Code::Unsupported, "this server cannot see images")),
        limit => Err(Error::new(Code::InputBackpressure, format!("one message may hold {limit} images"))),
    }
}

fn check_size(cx: &Context, bytes: usize) -> Result<(), Error> {
    match cx.config.max_history_bytes.get() {
        limit if bytes > limit as usize => Err(Error::new(
            Code::InputBackpressure,
            format!("the text is longer than a conversation's limit of {limit} bytes"),
        )),
        _ => Ok(()),
    }
}
