//! The functions that a client lets the thinker call, and what keeps its calls valid and true to what was said.

mod codes;
mod field;
mod fragments;
mod grammar;
mod grounding;
mod manner;
mod planner;
mod profile;
mod reading;
mod record;
mod schema;
mod similarity;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::text::without_nulls;
pub use grammar::{Constraint, Grammars};
pub use grounding::{Grounded, ground, is_refused};
pub use planner::{Planner, Step};
pub use record::{Record, Speaker};
pub use similarity::{Similarity, WordsAlone};

pub const MAX_TOOLS: usize = 128;
/// The most calls in one reply.
pub const MAX_CALLS: usize = 16;
const MAX_NAME_BYTES: usize = 64;
const MAX_SUMMARY_CHARS: usize = 200;
const MAX_SCHEMA_BYTES: usize = 16 << 10;

pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON schema for an object.
    pub parameters: Value,
    grammar: grammar::Compiled,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What a reply may call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tools {
    pub declared: Arc<[Tool]>,
    pub choice: ToolChoice,
    pub one_at_a_time: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// A JSON object, unless a client wrote it.
    pub arguments: String,
    /// What a remote thinker gave with it and wants back, such as Gemini's thought signature.
    pub extra: Option<Arc<Value>>,
}

impl Call {
    /// Always an object, since templates and endpoints refuse a conversation with anything else.
    pub fn parsed_arguments(&self) -> Value {
        serde_json::from_str(&self.arguments).ok().filter(Value::is_object).unwrap_or_else(|| json!({}))
    }

    /// As chat endpoints write it.
    pub fn as_tool_call(&self) -> Value {
        let function = json!({"name": self.name, "arguments": self.arguments});
        without_nulls(json!({"id": self.id, "type": "function", "function": function, "extra_content": self.extra}))
    }
}

impl Tool {
    pub fn new(name: &str, description: &str, parameters: Option<&Value>) -> Result<Self, String> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(format!(
                "its name must be 1 to {MAX_NAME_BYTES} letters, digits, dots, hyphens or underscores"
            ));
        }
        let none = json!({"type": "object", "properties": {}});
        let parameters = parameters.filter(|schema| **schema != json!({})).unwrap_or(&none);
        if !parameters.is_object() || parameters.get("type").is_some_and(|kind| kind != "object") {
            return Err("its parameters must be the JSON schema of an object".into());
        } else if parameters.to_string().len() > MAX_SCHEMA_BYTES {
            return Err(format!("its parameters may be {MAX_SCHEMA_BYTES} bytes long"));
        }
        let (name, description, parameters) = (name.into(), description.into(), parameters.clone());
        Ok(Self { name, description, parameters, grammar: Default::default() })
    }

    /// With these of its properties, all required, and no others.
    fn with_only(&self, names: &[&str]) -> Self {
        let mut parameters = self.parameters.clone();
        if let Some(properties) = parameters.get_mut("properties").and_then(Value::as_object_mut) {
            properties.retain(|name, _| names.contains(&name.as_str()));
            parameters["required"] = names.into();
        }
        Self { name: self.name.clone(), description: self.description.clone(), parameters, grammar: Default::default() }
    }

    /// The start of its description's first line.
    pub fn summary(&self) -> Option<String> {
        Some(self.description.trim().lines().next()?.chars().take(MAX_SUMMARY_CHARS).collect())
    }

    pub fn signature(&self) -> Value {
        json!({"name": self.name, "description": self.description, "parameters": self.parameters})
    }

    /// As chat templates and chat endpoints take it.
    pub fn declaration(&self) -> Value {
        json!({"type": "function", "function": self.signature()})
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.signature().to_string().len()
    }
}

impl PartialEq for Tool {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.description, &self.parameters) == (&other.name, &other.description, &other.parameters)
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Tool({})", self.name)
    }
}

impl Tools {
    /// Those that the thinker is told of.
    pub fn offered(&self) -> &[Tool] {
        if self.choice == ToolChoice::None { &[] } else { &self.declared }
    }

    /// The places in `declared` of those that the choice allows.
    pub fn callable(&self) -> Vec<usize> {
        let is_allowed = |tool: &Tool| !matches!(&self.choice, ToolChoice::Named(name) if *name != tool.name);
        (0..self.offered().len()).filter(|&place| is_allowed(&self.declared[place])).collect()
    }

    pub fn must_call(&self) -> bool {
        self.choice != ToolChoice::Auto && !self.offered().is_empty()
    }

    pub fn max_calls(&self) -> usize {
        if self.one_at_a_time || matches!(self.choice, ToolChoice::Named(_)) { 1 } else { MAX_CALLS }
    }
}
