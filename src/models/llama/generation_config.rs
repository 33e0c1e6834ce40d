//! How a thinker samples where its client does not say.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::compute::SamplingParams;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;

const FILE: &str = "generation_config.json";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GenerationConfig {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
}

/// Greedy.
impl Default for GenerationConfig {
    fn default() -> Self {
        let SamplingParams { temperature, top_k, top_p, min_p, repetition_penalty, .. } = SamplingParams::default();
        Self { temperature, top_k, top_p, min_p, repetition_penalty }
    }
}

impl GenerationConfig {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let json = checkpoint.optional_file(FILE)?.map_or(Ok(Value::Null), |path| read_json(&path))?;
        Self::from_json(&json).with_context(|| format!("cannot use its {FILE}"))
    }

    /// What the file leaves out is as in transformers.
    fn from_json(json: &Value) -> Result<Self> {
        let number = |key: &str, usual: f64, least: f64, most: f64| {
            let value = if json[key].is_null() { usual } else { json[key].as_f64().unwrap_or(f64::NAN) };
            ensure!((least..=most).contains(&value), "{key} must be a number from {least} to {most}");
            Ok(value as f32)
        };
        let plain = Self { repetition_penalty: number("repetition_penalty", 1.0, 0.01, 10.0)?, ..Self::default() };
        if json["do_sample"] != true {
            return Ok(plain);
        }
        Ok(Self {
            temperature: number("temperature", 1.0, 0.0, 10.0)?,
            top_k: number("top_k", 50.0, -1.0, 1e7)? as usize,
            top_p: number("top_p", 1.0, 0.0, 1.0)?,
            min_p: number("min_p", 0.0, 0.0, 1.0)?,
            ..plain
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_samples_only_if_the_file_says_so() {
        let read = |json: Value| GenerationConfig::from_json(&json);
        assert_eq!(read(json!({"temperature": 0.6})).unwrap(), GenerationConfig::default());
        assert_eq!(
            read(json!({"do_sample": true, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05})).unwrap(),
            GenerationConfig { temperature: 0.6, top_k: 50, top_p: 0.9, min_p: 0.0, repetition_penalty: 1.05 }
        );
        assert!(read(json!({"do_sample": true, "top_p": "high"})).unwrap_err().to_string().contains("top_p"));
    }
}
