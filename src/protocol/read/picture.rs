//! Pictures in a Realtime session: the frames on an append, and the images in an item.

use base64::Engine;

use super::fields::{BASE64, Fields};
use crate::media::Picture;
use crate::protocol::{Code, Error};

const MAX_FRAME_CHARACTERS: usize = 4_000_000;

pub fn frames(append: &Fields) -> Result<Vec<Picture>, Error> {
    let invalid = |message: &str| Error::new(Code::InvalidVideoFrames, message).at("video_frames");
    let Some(list) = append.find(&["video_frames"]).filter(|list| !list.value.is_null()) else { return Ok(Vec::new()) };
    let entries = list.value.as_array().ok_or_else(|| invalid("video_frames must be a list"))?;
    let entries: Vec<_> = entries.iter().filter(|entry| !entry.is_null()).collect();
    if entries.len() > 2 {
        return Err(invalid("video_frames may hold 2 images"));
    }
    if !entries.is_empty() && append.number(&["max_slice_nums"])?.is_some_and(|slices| slices != 1.0) {
        return Err(invalid("max_slice_nums must be 1").at("max_slice_nums"));
    }
    let pictures = entries.into_iter().map(|entry| match entry.as_str() {
        Some(data) if data.len() > MAX_FRAME_CHARACTERS => Err(invalid("a frame may be 4000000 characters long")),
        Some(data) if !data.starts_with("data:") => open(data).map_err(|cause| invalid(&cause)),
        _ => Err(invalid("a frame must be a string of base64, with no data: prefix")),
    });
    pictures.collect()
}

pub fn image(part: &Fields) -> Result<Picture, Error> {
    let invalid = |message: &str| Error::new(Code::InvalidImage, message).at(format!("{}.image_url", part.path));
    let url = part.text(&["image_url.url", "image_url"])?.ok_or_else(|| part.missing("image_url"))?;
    let data = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    let (_, data) = data.ok_or_else(|| invalid("image_url must be a base64 data URL; this server fetches nothing"))?;
    open(data).map_err(|cause| invalid(&cause))
}

fn open(data: &str) -> Result<Picture, String> {
    let file = BASE64.decode(data).map_err(|cause| format!("the image is not valid base64: {cause}"))?;
    Picture::open(file).map_err(|cause| cause.to_string())
}
