//! Pictures in a Realtime session: the frames on an append, and the images in an item.

use data_url::DataUrl;
use data_url::forgiving_base64::InvalidBase64;

use super::fields::{Fields, decode_base64};
use crate::media::Picture;
use crate::protocol::{Code, Error};

const MAX_FRAME_CHARACTERS: usize = 4_000_000;
/// Of what stands before a data URL's comma. Parsing its parameters takes quadratic time.
const MAX_HEADER_BYTES: usize = 1024;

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
        Some(data) if !data.starts_with("data:") => open(decode_base64(data)).map_err(|cause| invalid(&cause)),
        _ => Err(invalid("a frame must be a string of base64, with no data: prefix")),
    });
    pictures.collect()
}

pub fn image(part: &Fields) -> Result<Picture, Error> {
    let invalid = |message: &str| Error::new(Code::InvalidImage, message).at(format!("{}.image_url", part.path));
    let url = part.text(&["image_url.url", "image_url"])?.ok_or_else(|| part.missing("image_url"))?;
    let has_header = url.bytes().take(MAX_HEADER_BYTES).any(|byte| byte == b',');
    let url = has_header.then(|| DataUrl::process(url).ok()).flatten();
    let url = url.ok_or_else(|| invalid("image_url must be a base64 data URL; this server fetches nothing"))?;
    open(url.decode_to_vec().map(|(file, _)| file)).map_err(|cause| invalid(&cause))
}

fn open(file: Result<Vec<u8>, InvalidBase64>) -> Result<Picture, String> {
    let file = file.map_err(|cause| format!("the image is not valid base64: {cause}"))?;
    Picture::open(file).map_err(|cause| cause.to_string())
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde_json::{Value, json};

    use super::*;
    use crate::protocol::Dialect;

    const FILE: &[u8] = include_bytes!("../../../tests/fixtures/pictures/grey.png");

    fn fields(value: &Value) -> Fields<'_> {
        Fields { value, path: String::new(), dialect: Dialect::Ga }
    }

    fn wrapped(data: &str, separator: &str) -> String {
        Vec::from_iter(data.as_bytes().chunks(75).map(String::from_utf8_lossy)).join(separator) + separator
    }

    #[test]
    fn a_data_url_is_read_as_a_browser_reads_it() {
        // One of these lengths needs two characters of padding.
        for file in [FILE.to_vec(), [FILE, &[0]].concat(), [FILE, &[0, 0]].concat()] {
            let data = STANDARD.encode(&file);
            let escaped = data.replace('+', "%2B").replace('/', "%2f").replace('=', "%3D");
            let bodies = ["\n", "\r\n", " ", "%0A"].map(|separator| wrapped(&data, separator));
            for body in bodies.iter().map(String::as_str).chain([&escaped, data.trim_end_matches('=')]) {
                for header in ["data:image/png;base64", "DATA:IMAGE/PNG;BASE64", " data:image/png;name=a; base64"] {
                    let part = json!({"image_url": format!("{header},{body}")});
                    assert_eq!(image(&fields(&part)).unwrap().file(), file, "{part}");
                }
            }
        }
    }

    #[test]
    fn bare_base64_may_be_wrapped_too() {
        let data = wrapped(&STANDARD.encode(FILE), "\r\n");
        let append = json!({"video_frames": [data], "audio": data});
        assert_eq!(frames(&fields(&append)).unwrap()[0].file(), FILE);
        assert_eq!(fields(&append).base64(&["audio"]).unwrap().unwrap(), FILE);
    }

    #[test]
    fn any_other_url_is_refused_by_its_cause() {
        let parameters = String::from_iter((0..1000).map(|number| format!(";p{number}=1")));
        for (url, cause) in [
            ("https://example.invalid/a,b.png".into(), "data URL"),
            ("data:image/png;base64".into(), "data URL"),
            (format!("data:image/png{parameters};base64,{}", STANDARD.encode(FILE)), "data URL"),
            ("data:image/png;base64,AA!A".into(), "not valid base64"),
            ("data:,hello".into(), "neither"),
        ] {
            assert!(image(&fields(&json!({"image_url": url}))).unwrap_err().message.contains(cause), "{url}");
        }
    }
}
