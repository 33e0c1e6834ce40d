//! Reads the sections of a `config.json` that describes several networks.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub fn section<T: DeserializeOwned>(config: &Value, path: &str) -> Result<T> {
    let json = config.pointer(path).with_context(|| format!("config.json has no {path}"))?;
    serde_path_to_error::deserialize(json).with_context(|| format!("cannot understand {path} of config.json"))
}

pub fn ensure_in_range(part: &str, sizes: &[usize]) -> Result<()> {
    ensure!(sizes.iter().all(|size| (1..1 << 15).contains(size)), "the {part} has a size that is out of range");
    Ok(())
}
