//! Decodes the recordings in a command's items, so that the session gets only samples.

use crate::config;
use crate::media::{MODEL_RATE, resample};
use crate::protocol::{Code, Command, Error, InputFormat, InputItem, NewPart};
use crate::session::audio;

/// The most recordings that one command may ask to have transcribed.
const MAX_RECORDINGS: usize = 16;

/// The bytes that [`decode`] would read, or `None` if it has nothing to decode.
pub fn encoded_bytes(command: &mut Command) -> Option<usize> {
    let bytes = |part: &mut NewPart| if let NewPart::Audio { audio, .. } = part { Some(audio.len()) } else { None };
    recordings(command).into_iter().filter_map(bytes).reduce(|sum, bytes| sum + bytes)
}

/// A command with a bad recording becomes its own refusal.
pub fn decode(command: &mut Command, session: InputFormat, config: &config::Session) {
    let decode_part = |part: &mut NewPart| {
        if let NewPart::Audio { audio, codec, rate, .. } = part {
            let format = audio::input_format(session, *codec, *rate);
            let samples = audio::check(audio, format, config)?.samples(audio);
            *part = NewPart::Samples(resample(&samples, format.rate, MODEL_RATE).map_err(audio::unsupported)?.into());
        }
        Ok(())
    };
    let parts = recordings(command);
    let decoded = if parts.len() > MAX_RECORDINGS {
        Err(Error::new(Code::InputBackpressure, format!("one message may hold {MAX_RECORDINGS} recordings")))
    } else {
        parts.into_iter().try_for_each(decode_part)
    };
    if let Err(error) = decoded {
        *command = Command::Refuse(error);
    }
}

/// The parts that have to be transcribed.
fn recordings(command: &mut Command) -> Vec<&mut NewPart> {
    let items = match command {
        Command::CreateItem { item, .. } => vec![item],
        Command::CreateResponse(options) => (options.input.iter_mut().flatten())
            .filter_map(|item| if let InputItem::New(item) = item { Some(item) } else { None })
            .collect(),
        _ => Vec::new(),
    };
    let is_recording = |part: &&mut NewPart| match part {
        NewPart::Audio { transcript, .. } => transcript.as_ref().is_none_or(String::is_empty),
        NewPart::Samples(_) => true,
        NewPart::Text(_) | NewPart::Image(_) => false,
    };
    items.into_iter().flat_map(|item| &mut item.content).filter(is_recording).collect()
}
