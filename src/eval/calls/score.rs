//! Holds the function calls of a transcript to those that its script wants.

use serde::Serialize;
use serde_json::Value;

use super::evidence::Evidence;
use super::scenario::{Scenario, Script, Wanted};
use super::transcript::{Entry, FunctionCall, function_calls};

#[derive(Serialize)]
pub struct Score {
    /// One for each function call, in order.
    pub marks: Vec<Mark>,
    pub missing: Vec<Wanted>,
}

#[derive(Serialize)]
pub struct Mark {
    pub name: String,
    pub verdict: Verdict,
    /// The parameters that differ from those of the nearest wanted call.
    pub wrong: Vec<String>,
    pub misheard: Vec<Argument>,
    pub invented: Vec<Argument>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Right,
    /// Not asked for, and it changes nothing.
    Harmless,
    /// A wanted function, with other values.
    Wrong,
    /// The right values, before the caller had given the word.
    Early,
    Repeated,
    Unwanted,
}

#[derive(Serialize)]
pub struct Argument {
    pub parameter: String,
    pub value: Value,
}

impl Score {
    pub fn new(scenario: &Scenario, script: &Script, transcript: &[Entry]) -> Self {
        let (sources, mut missing) = (Sources::new(scenario, script, transcript), script.wanted.clone());
        let marks = function_calls(transcript).map(|call| {
            let made = missing.iter().position(|wanted| fits(wanted, call) && call.line >= wanted.after_line);
            let verdict = match made {
                Some(index) => {
                    missing.remove(index);
                    Verdict::Right
                }
                None => judge_extra(scenario, script, &missing, call),
            };
            let alike = script.wanted.iter().filter(|wanted| wanted.name == call.name);
            let wrong = alike.map(|wanted| differences(wanted, call)).min_by_key(Vec::len).unwrap_or_default();
            let (misheard, invented) = sources.unfounded(scenario, call);
            Mark { name: call.name.clone(), verdict, wrong, misheard, invented }
        });
        Self { marks: marks.collect(), missing }
    }

    pub fn passes(&self) -> bool {
        let is_fine = |mark: &Mark| matches!(mark.verdict, Verdict::Right | Verdict::Harmless);
        self.missing.is_empty() && self.marks.iter().all(|mark| is_fine(mark) && mark.invented.is_empty())
    }
}

/// Of a call that is none of those still `missing`.
fn judge_extra(scenario: &Scenario, script: &Script, missing: &[Wanted], call: &FunctionCall) -> Verdict {
    let has_function = |script: &Script| script.wanted.iter().any(|wanted| wanted.name == call.name);
    let verdict = if missing.iter().any(|wanted| fits(wanted, call)) {
        Verdict::Early
    } else if script.wanted.iter().any(|wanted| fits(wanted, call)) {
        Verdict::Repeated
    } else if has_function(script) {
        Verdict::Wrong
    } else {
        Verdict::Unwanted
    };
    let is_harmless = match &scenario.read_only {
        Some(names) => names.contains(&call.name),
        // The file does not say what acts. What it never wants is taken for a step on the way to what it does.
        None => {
            let is_step = scenario.parameters(&call.name).is_ok() && !scenario.calls.iter().any(has_function);
            verdict == Verdict::Repeated || is_step && !script.wanted.is_empty()
        }
    };
    if is_harmless { Verdict::Harmless } else { verdict }
}

fn fits(wanted: &Wanted, call: &FunctionCall) -> bool {
    wanted.name == call.name && call.arguments.is_object() && differences(wanted, call).is_empty()
}

fn differences(wanted: &Wanted, call: &FunctionCall) -> Vec<String> {
    wanted
        .arguments
        .iter()
        .filter(|(key, value)| !same(value, &call.arguments[key]))
        .map(|(key, _)| key.clone())
        .collect()
}

/// Apart from letter case and outer spaces. A field that is left out is null.
fn same(wanted: &Value, given: &Value) -> bool {
    match (wanted, given) {
        (Value::String(a), Value::String(b)) => a.trim().to_lowercase() == b.trim().to_lowercase(),
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Object(a), Value::Object(_)) => a.iter().all(|(key, value)| same(value, &given[key])),
        _ => wanted == given,
    }
}

/// Where a value may have come from.
struct Sources {
    scripted: Evidence,
    /// The same, and the server's transcripts.
    heard: Evidence,
}

impl Sources {
    fn new(scenario: &Scenario, script: &Script, transcript: &[Entry]) -> Self {
        let wanted = script.wanted.iter().flat_map(|wanted| wanted.arguments.values());
        let values = wanted.chain(function_calls(transcript).map(|call| &call.result)).flat_map(leaves);
        let texts = values.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
        let written = Vec::from_iter(texts.chain([scenario.instructions.clone()])).join("\n");
        let heard =
            transcript.iter().filter_map(|entry| if let Entry::Heard { text } = entry { Some(&**text) } else { None });
        let (said, heard) = (script.caller.join("\n"), Vec::from_iter(heard).join("\n"));
        Self { scripted: Evidence::new(&said, &written), heard: Evidence::new(&format!("{said}\n{heard}"), &written) }
    }

    /// The values that were misheard, and those that were invented.
    fn unfounded(&self, scenario: &Scenario, call: &FunctionCall) -> (Vec<Argument>, Vec<Argument>) {
        let offered = scenario.parameters(&call.name).map(choices).unwrap_or_default();
        let arguments = call.arguments.as_object().into_iter().flatten();
        arguments
            .flat_map(|(key, value)| leaves(value).into_iter().map(move |leaf| (key, leaf)))
            .filter(|(_, value)| !offered.iter().any(|choice| same(choice, value)) && !has(&self.scripted, value))
            .map(|(key, value)| Argument { parameter: key.clone(), value: value.clone() })
            .partition(|argument| has(&self.heard, &argument.value))
    }
}

fn has(evidence: &Evidence, value: &Value) -> bool {
    match value {
        Value::String(text) => evidence.has_text(text),
        Value::Number(number) => number.as_f64().is_none_or(|number| evidence.has_number(number)),
        _ => true,
    }
}

fn leaves(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

/// The values that a schema itself offers. To pick the wrong one is a mistake, but no invention.
fn choices(schema: &Value) -> Vec<&Value> {
    match schema {
        Value::Array(items) => items.iter().flat_map(choices).collect(),
        Value::Object(fields) => {
            let offers = |key: &str| ["enum", "const", "default"].contains(&key);
            fields.iter().flat_map(|(key, value)| if offers(key) { leaves(value) } else { choices(value) }).collect()
        }
        _ => Vec::new(),
    }
}
