//! How an update changes a nested object of the settings: it is laid over the object's JSON, which is then read again.

use std::mem::discriminant;

use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::protocol::write::Written;
use crate::protocol::{Dialect, Error};

/// A setting that is an object on the wire. Reading what it has written gives the same setting.
pub trait Nested: Written + Sized {
    /// A field that is absent takes its default. `None` if the object itself is absent or passed over.
    fn read(parent: &Fields, keys: &[&str]) -> Result<Option<Self>, Error>;
}

impl<T: Nested> Nested for Option<T> {
    fn read(parent: &Fields, keys: &[&str]) -> Result<Option<Self>, Error> {
        parent.nullable(keys, T::read)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Change<T> {
    #[default]
    Keep,
    Replace(T),
    /// What a client sent, which has been checked.
    Merge(Value, Dialect),
}

impl<T: Nested> Change<T> {
    pub(super) fn read(parent: &Fields, keys: &[&str]) -> Result<Self, Error> {
        let (Some(alone), Some(found)) = (T::read(parent, keys)?, parent.find(keys)) else { return Ok(Self::Keep) };
        let mut sent = if found.value.is_string() { json!({"type": found.value}) } else { found.value.clone() };
        // Another name for the same type is no change of type.
        if sent["type"].is_string() {
            sent["type"] = alone.written()["type"].take();
        }
        Ok(Self::Merge(sent, parent.dialect))
    }

    pub fn applied_to(self, old: T) -> T {
        let (mut sent, dialect) = match self {
            Self::Keep => return old,
            Self::Replace(new) => return new,
            Self::Merge(sent, dialect) => (sent, dialect),
        };
        let mut object = old.written();
        // The duplex dialect passes over a value of the wrong type, so that must not displace the old one.
        let fits = |new: &Value, old: &Value| new.is_null() || old.is_null() || discriminant(new) == discriminant(old);
        sent.as_object_mut().into_iter().for_each(|sent| sent.retain(|key, new| fits(new, &object[key])));
        merge(&mut object, sent);
        let parent = Value::from_iter([("object", object)]);
        // This cannot fail, since each field is checked by itself and each has been read before.
        T::read(&Fields { value: &parent, path: String::new(), dialect }, &["object"]).ok().flatten().unwrap_or(old)
    }
}

/// At every depth, null removes a field, and a field that the update does not name stays.
pub fn merge_fields(fields: &mut Map<String, Value>, update: Map<String, Value>) {
    fields.retain(|key, _| !update.get(key).is_some_and(Value::is_null));
    for (key, new) in update.into_iter().filter(|(_, new)| !new.is_null()) {
        merge(fields.entry(key).or_insert(Value::Null), new);
    }
}

/// An object of another `type` replaces the old one, as anything but an object does.
fn merge(old: &mut Value, new: Value) {
    let keeps_type = old["type"].is_null() || new["type"].is_null() || old["type"] == new["type"];
    match (old, new) {
        (Value::Object(fields), Value::Object(update)) if keeps_type => merge_fields(fields, update),
        (old, new) => *old = new,
    }
}

#[cfg(test)]
mod tests;
