//! Text files as users save them, JSON objects, scripts, and hashes as text.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

/// Without a byte-order mark, and with `\n` for every line's end.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => {
            Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
        }
        _ => bail!("{} is not UTF-8 text; save it as UTF-8", path.display()),
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| {
        let fault = if cause.is_data() { "is not what was expected" } else { "is not JSON" };
        anyhow::Error::new(cause).context(format!("{} {fault}", path.display()))
    })
}

/// Two objects as one. The second's fields win.
pub fn merged(mut first: Value, second: Value) -> Value {
    if let (Some(first), Value::Object(second)) = (first.as_object_mut(), second) {
        first.extend(second);
    }
    first
}

pub fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

/// JSON on one line, as [`Spaced`] writes it.
pub fn spaced(value: &Value) -> String {
    let mut text = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut text, Spaced)).expect("a value can be written to memory");
    String::from_utf8_lossy(&text).into_owned()
}

/// Puts a space after each comma and colon, as Python does and as thinkers were trained to.
pub struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

/// A name in `snake_case` or `camelCase`, with spaces between its words.
pub fn spaced_name(name: &str) -> String {
    let (mut spaced, mut follows_lowercase) = (String::new(), false);
    for letter in name.chars() {
        spaced.extend((follows_lowercase && letter.is_uppercase()).then_some(' '));
        spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
        follows_lowercase = letter.is_lowercase();
    }
    spaced
}

/// Whether it is of a script that puts no spaces between words: Thai, Lao, Burmese, Khmer, Chinese or Japanese.
pub fn is_unspaced(letter: char) -> bool {
    matches!(letter as u32, 0xe00..0xf00 | 0x1000..0x10a0 | 0x1780..0x1800 | 0x3001..0xa000 | 0xff01..0xffa0)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
