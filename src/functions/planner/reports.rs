//! A short result in plain words. A small thinker that was asked to tell of it would often say something else.

use serde_json::Value;

use super::questions::plain;
use crate::functions::reading::words::{joined, split_name};

const MAX_FIELDS: usize = 4;
const MAX_ITEMS: usize = 6;
const MAX_CHARS: usize = 120;

/// `None` unless the result is an object of a few plain values.
pub fn report(result: &Value, only_reads: bool) -> Option<String> {
    let fields = Vec::from_iter(result.as_object()?.iter().filter(|(_, value)| !value.is_null()));
    let is_plain =
        |value: &Value| value.is_number() || value.as_str().is_some_and(|text| (1..=MAX_CHARS).contains(&text.len()));
    if let Some(error) = result.get("error").filter(|error| is_plain(error)) {
        return Some(format!("That did not work: {}.", plain(error).trim_end_matches('.')));
    }
    let sentence = |(key, value): &(&String, &Value)| {
        let name = joined(&split_name(key));
        match value {
            Value::Bool(true) if !only_reads => Some(String::new()),
            Value::Array(items) if items.is_empty() => Some(format!("There are no {name}.")),
            Value::Array(items) if items.len() > 1 && items.len() <= MAX_ITEMS && items.iter().all(is_plain) => {
                Some(format!("The {name} are {}.", plain(value)))
            }
            Value::Array(items) if items.len() == 1 && is_plain(&items[0]) => {
                Some(format!("There is only {}.", plain(value)))
            }
            _ if is_plain(value) && name == "message" => Some(plain(value)),
            _ => is_plain(value).then(|| format!("The {name} is {}.", plain(value).trim_end_matches('.'))),
        }
    };
    let mut sentences = fields.iter().map(sentence).collect::<Option<Vec<_>>>()?;
    // Any other field may be telling of a failure.
    let is_receipt = |(key, value): &(&String, &Value)| {
        value.is_boolean() || split_name(key).last().is_some_and(|word| word.is("id code number ref reference"))
    };
    let is_done = !only_reads
        && fields.iter().all(is_receipt)
        && !result.as_object()?.keys().any(|key| key.contains("error") || key.contains("fail"));
    sentences.insert(0, if is_done { "That is done.".into() } else { String::new() });
    sentences.retain(|own| !own.is_empty());
    ((1..=MAX_FIELDS).contains(&fields.len()) && !sentences.is_empty()).then(|| sentences.join(" "))
}
