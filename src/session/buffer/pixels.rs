//! Holds the pictures in a command to `session.max_pixels`, before any of them is decoded.

use crate::protocol::{Code, Command, Error, InputItem, NewItem, NewPart};

/// A command with a picture that is too large becomes its own refusal.
pub fn limit(command: &mut Command, max_pixels: u64) {
    let check_item = |item: &NewItem| {
        let mut pictures = item
            .content
            .iter()
            .filter_map(|part| if let NewPart::Image(picture) = part { Some(picture) } else { None });
        let checked = pictures.try_for_each(|picture| picture.within(max_pixels));
        checked.map_err(|cause| Error::new(Code::InvalidImage, cause.to_string()))
    };
    let checked = match command {
        Command::Append(append) => {
            let checked = append.frames.first().map_or(Ok(()), |frame| frame.within(max_pixels));
            // Most models have no use for a mosaic, so one that is too large is only left out.
            append.frames.retain(|frame| frame.within(max_pixels).is_ok());
            checked.map_err(|cause| Error::new(Code::InvalidVideoFrames, cause.to_string()).at("video_frames"))
        }
        Command::CreateItem { item, .. } => check_item(item),
        Command::CreateResponse(options) => options.input.iter().flatten().try_for_each(|item| match item {
            InputItem::New(item) => check_item(item),
            InputItem::Reference(_) => Ok(()),
        }),
        Command::Frame(frame) => {
            frame.picture = frame.picture.clone().and_then(|picture| picture.within(max_pixels).map(|()| picture));
            Ok(())
        }
        _ => Ok(()),
    };
    if let Err(error) = checked {
        *command = Command::Refuse(error);
    }
}
