//! Text files as users save them, JSON objects, scripts, and hashes as text.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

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

/// Whether it is of a script that puts no spaces between words: Thai, Lao, Burmese, Khmer, Chinese or Japanese.
pub fn is_unspaced(letter: char) -> bool {
    matches!(letter as u32, 0xe00..0xf00 | 0x1000..0x10a0 | 0x1780..0x1800 | 0x3001..0xa000 | 0xff01..0xffa0)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
