//! A file of scripted calls, and what each should lead to.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::text::read_json;

/// Unknown fields are refused, since a misspelt `wanted` would mean that no call is right.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `tools` and `calls`")]
pub struct Scenario {
    #[serde(default)]
    pub about: String,
    #[serde(default)]
    pub instructions: String,
    pub tools: Vec<Map<String, Value>>,
    /// The functions that change nothing.
    pub read_only: Option<Vec<String>>,
    #[serde(default)]
    results: BTreeMap<String, Value>,
    pub calls: Vec<Script>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `caller`")]
pub struct Script {
    #[serde(default)]
    pub about: String,
    pub caller: Vec<String>,
    #[serde(default, deserialize_with = "none_one_or_many")]
    pub wanted: Vec<Wanted>,
    #[serde(default)]
    results: BTreeMap<String, Value>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object with `name` and `arguments`")]
pub struct Wanted {
    pub name: String,
    #[serde(default)]
    pub arguments: Map<String, Value>,
    /// How many of the caller's lines must come first.
    #[serde(default)]
    pub after_line: usize,
}

fn none_one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Wanted>, D::Error> {
    let list = match Value::deserialize(deserializer)? {
        Value::Null => Vec::new(),
        Value::Array(list) => list,
        one => vec![one],
    };
    list.into_iter().map(|wanted| serde_json::from_value(wanted).map_err(D::Error::custom)).collect()
}

impl Scenario {
    pub fn load(path: &Path) -> Result<Self> {
        Self::new(read_json(path)?).with_context(|| format!("{} is not a scenario", path.display()))
    }

    pub fn new(json: Value) -> Result<Self> {
        ensure!(json.is_object(), "it must be an object with `tools` and `calls`");
        let mut scenario: Self = serde_path_to_error::deserialize(json)?;
        for (index, tool) in scenario.tools.iter_mut().enumerate() {
            ensure!(tool.get("name").is_some_and(Value::is_string), "tools[{index}] has no `name` at its top level");
            tool.entry("type").or_insert("function".into());
        }
        ensure!(!scenario.calls.is_empty(), "`calls` is empty");
        scenario.check_names(scenario.results.keys()).context("`results`")?;
        scenario.check_names(scenario.read_only.iter().flatten()).context("`read_only`")?;
        for (index, script) in scenario.calls.iter().enumerate() {
            scenario.check(script).with_context(|| format!("call {}", index + 1))?;
        }
        Ok(scenario)
    }

    fn check(&self, script: &Script) -> Result<()> {
        let lines = script.caller.len();
        ensure!(lines > 0, "`caller` is empty");
        ensure!(script.caller.iter().all(|line| !line.trim().is_empty()), "`caller` has an empty line");
        self.check_names(script.results.keys()).context("`results`")?;
        for Wanted { name, arguments, after_line } in &script.wanted {
            let parameters = self.parameters(name).context("`wanted`")?;
            ensure!(*after_line <= lines, "`after_line` is {after_line}, but the caller's last line is {lines}");
            for key in arguments.keys() {
                let is_known = parameters["properties"].as_object().is_none_or(|known| known.contains_key(key));
                ensure!(is_known, "`wanted`: {name} has no parameter {key:?}");
            }
        }
        Ok(())
    }

    fn check_names<'a>(&self, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
        names.try_for_each(|name| self.parameters(name).map(drop))
    }

    /// The function's schema, which is null if it has none.
    pub fn parameters(&self, name: &str) -> Result<&Value> {
        let tool = self.tools.iter().find(|tool| tool["name"] == name);
        Ok(tool.ok_or_else(|| anyhow!("{name:?} is not among the tools"))?.get("parameters").unwrap_or(&Value::Null))
    }

    pub fn result(&self, script: &Script, name: &str) -> Value {
        if self.parameters(name).is_err() {
            return json!({"error": "There is no such function."});
        }
        script.results.get(name).or(self.results.get(name)).cloned().unwrap_or(json!({"ok": true}))
    }
}
