//! A checkpoint's tokenizer.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use super::files::{read_json, read_text};
use super::hub::Checkpoint;
use super::stand_in;

/// How Qwen cuts text into the pieces within which it merges.
const QWEN_PIECES: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    tokenizer_class: Option<String>,
    added_tokens_decoder: BTreeMap<u32, Map<String, Value>>,
}

pub fn read_tokenizer(checkpoint: &Checkpoint) -> Result<Tokenizer> {
    if checkpoint.is_random {
        return stand_in::tokenizer(&read_json(&checkpoint.file("config.json")?)?);
    }
    let assembled = if checkpoint.optional_file("tokenizer.json")?.is_none() { assemble(checkpoint)? } else { None };
    let (text, path) = match assembled {
        Some(json) => (json.to_string(), checkpoint.file("vocab.json")?),
        None => (read_text(&checkpoint.file("tokenizer.json")?)?, checkpoint.file("tokenizer.json")?),
    };
    let parsed = text.parse::<Tokenizer>().and_then(|mut tokenizer| {
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(tokenizer)
    });
    parsed.map_err(|cause| anyhow!("cannot understand {}: {cause}", path.display()))
}

/// Qwen3-Omni is published with only the parts of a `tokenizer.json`.
fn assemble(checkpoint: &Checkpoint) -> Result<Option<Value>> {
    let settings = checkpoint.optional_file("tokenizer_config.json")?.map(|path| read_json(&path)).transpose()?;
    let Settings { tokenizer_class, added_tokens_decoder } = settings.unwrap_or_default();
    if !tokenizer_class.is_some_and(|class| class.starts_with("Qwen2Tokenizer")) {
        return Ok(None);
    }
    let (vocab, merges): (Value, _) =
        (read_json(&checkpoint.file("vocab.json")?)?, read_text(&checkpoint.file("merges.txt")?)?);
    let merges: Vec<&str> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let added = added_tokens_decoder.into_iter().map(|(id, mut token)| {
        token.insert("id".into(), id.into());
        token
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let pieces = json!({"type": "Split", "pattern": {"Regex": QWEN_PIECES}, "behavior": "Isolated", "invert": false});
    Ok(Some(json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [pieces, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })))
}
