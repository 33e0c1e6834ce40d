//! Typed access to a client's JSON, with errors that name the field.

use data_url::forgiving_base64::{InvalidBase64, decode_to_vec};
use serde_json::Value;

use crate::protocol::{Code, Dialect, Error};

const MAX_ID_BYTES: usize = 512;

#[derive(Clone)]
pub struct Fields<'a> {
    pub value: &'a Value,
    /// Where it stands in the message.
    pub path: String,
    pub dialect: Dialect,
}

/// `None` if the field is absent or null. The duplex dialect also passes over a value of the wrong type.
type Read<T> = Result<Option<T>, Error>;

impl<'a> Fields<'a> {
    /// The first of several spellings that is there, even as null. Dots lead into nested objects.
    pub fn find(&self, keys: &[&str]) -> Option<Self> {
        let lookup = |key: &&str| {
            let value = key.split('.').try_fold(self.value, |value, part| value.get(part))?;
            Some(Self { value, path: self.path_to(key), dialect: self.dialect })
        };
        keys.iter().filter_map(lookup).find(|found| !found.value.is_null()).or_else(|| keys.iter().find_map(lookup))
    }

    fn path_to(&self, key: &str) -> String {
        if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) }
    }

    pub fn invalid(&self, expected: &str) -> Error {
        let message = format!("{} must be {expected}, not {}", self.path, shorten(&self.value.to_string()));
        Error::new(Code::InvalidValue, message).at(&self.path)
    }

    pub fn missing(&self, key: &str) -> Error {
        let code = match (self.dialect, key) {
            (Dialect::Duplex, "item_id") => "missing_item_id",
            (Dialect::Duplex, _) => "bad_event",
            _ => "missing_required_parameter",
        };
        Error::new(Code::Wire(code), format!("{} is missing", self.path_to(key))).at(self.path_to(key))
    }

    fn typed<T>(&self, keys: &[&str], expected: &str, convert: impl FnOnce(Self) -> Option<T>) -> Read<T> {
        let Some(found) = self.find(keys).filter(|found| !found.value.is_null()) else { return Ok(None) };
        match convert(found.clone()) {
            None if self.dialect != Dialect::Duplex => Err(found.invalid(expected)),
            converted => Ok(converted),
        }
    }

    pub fn object(&self, keys: &[&str]) -> Read<Self> {
        self.typed(keys, "an object", |found| found.value.is_object().then_some(found))
    }

    pub fn list(&self, keys: &[&str]) -> Read<Vec<Self>> {
        self.typed(keys, "a list", |found| {
            let entry =
                |(index, value)| Self { value, path: format!("{}[{index}]", found.path), dialect: found.dialect };
            // No list that a client sends is anywhere near this long.
            Some(found.value.as_array().filter(|list| list.len() <= 4096)?.iter().enumerate().map(entry).collect())
        })
    }

    pub fn text(&self, keys: &[&str]) -> Read<&'a str> {
        self.typed(keys, "a string", |found| found.value.as_str())
    }

    pub fn string(&self, keys: &[&str]) -> Read<String> {
        Ok(self.text(keys)?.map(Into::into))
    }

    /// A name, which events may repeat many times.
    pub fn id(&self, keys: &[&str]) -> Read<String> {
        match (self.text(keys)?, self.find(keys)) {
            (Some(id), Some(found)) if id.len() > MAX_ID_BYTES => Err(found.invalid("at most 512 bytes long")),
            (id, _) => Ok(id.filter(|id| !id.is_empty()).map(Into::into)),
        }
    }

    pub fn flag(&self, keys: &[&str]) -> Read<bool> {
        self.typed(keys, "true or false", |found| found.value.as_bool())
    }

    pub fn number(&self, keys: &[&str]) -> Read<f32> {
        self.typed(keys, "a number", |found| found.value.as_f64().map(|number| number as f32))
    }

    /// Clients that measure time send fractions, which are dropped.
    pub fn count(&self, keys: &[&str]) -> Read<u64> {
        match (self.typed(keys, "a number", |found| found.value.as_f64())?, self.find(keys)) {
            (Some(number), Some(found)) if number < 0.0 => Err(found.invalid("zero or more")),
            (number, _) => Ok(number.map(|number| number as u64)),
        }
    }

    pub fn small_count(&self, keys: &[&str]) -> Read<u32> {
        Ok(self.count(keys)?.map(|count| count.try_into().unwrap_or(u32::MAX)))
    }

    /// One of several names, in any letter case.
    pub fn choice<T: Copy>(&self, keys: &[&str], choices: &[(&str, T)]) -> Read<T> {
        let (Some(name), Some(found)) = (self.text(keys)?, self.find(keys)) else { return Ok(None) };
        let chosen = choices.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let expected = || format!("one of {}", choices.iter().map(|(known, _)| *known).collect::<Vec<_>>().join(", "));
        chosen.map(|(_, choice)| Some(*choice)).ok_or_else(|| found.invalid(&expected()))
    }

    /// For a setting that null unsets.
    pub fn nullable<T>(&self, keys: &[&str], read: impl FnOnce(&Self, &[&str]) -> Read<T>) -> Read<Option<T>> {
        match self.find(keys) {
            Some(found) if found.value.is_null() => Ok(Some(None)),
            _ => Ok(read(self, keys)?.map(Some)),
        }
    }

    pub fn base64(&self, keys: &[&str]) -> Read<Vec<u8>> {
        let decode = |text: &str| {
            decode_base64(text).map_err(|cause| {
                let path = self.path_to(keys[0]);
                Error::new(Code::BadAudio, format!("{path} is not valid base64: {cause}")).at(path)
            })
        };
        self.text(keys)?.map(decode).transpose()
    }
}

/// It may be wrapped in lines, and may lack its padding.
pub fn decode_base64(text: &str) -> Result<Vec<u8>, InvalidBase64> {
    let mut bytes = decode_to_vec(text.as_bytes())?;
    // The bounds on waiting input count only the length.
    bytes.shrink_to_fit();
    Ok(bytes)
}

/// Errors quote what the client sent, but never much of it.
pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
