//! Runs a folder in Full-Duplex-Bench's layout: each `input.wav` gains an `output.wav` on the same timeline.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::Plan;
use crate::client::{Call, PACKET, RATE};
use crate::media::{read_audio, wav_bytes};

/// The data set has samples within subsets, and a user may put that within a folder or two.
const MAX_DEPTH: usize = 5;

/// Gives the number of files written.
pub async fn run(folder: &Path, plan: &Plan) -> Result<usize> {
    let mut pairs = Vec::new();
    find(folder, MAX_DEPTH, &mut pairs)?;
    ensure!(!pairs.is_empty(), "there is no input.wav in or under {}", folder.display());
    pairs.sort();
    let playing = stream::iter(&pairs).map(|(input, output)| play(input, output, plan)).buffer_unordered(plan.callers);
    playing.try_collect::<()>().await?;
    Ok(pairs.len())
}

fn find(folder: &Path, depth: usize, pairs: &mut Vec<(PathBuf, PathBuf)>) -> Result<()> {
    for entry in std::fs::read_dir(folder).with_context(|| format!("cannot read the folder {}", folder.display()))? {
        let entry = entry?;
        match entry.file_name().to_string_lossy().to_lowercase().as_str() {
            "input.wav" => pairs.push((entry.path(), folder.join("output.wav"))),
            "clean_input.wav" => pairs.push((entry.path(), folder.join("clean_output.wav"))),
            _ if depth > 0 && entry.path().is_dir() => find(&entry.path(), depth - 1, pairs)?,
            _ => {}
        }
    }
    Ok(())
}

async fn play(input: &Path, output: &Path, plan: &Plan) -> Result<()> {
    let samples = read_audio(input, RATE)?;
    let mut call = Call::open(&plan.server, plan.line, json!({}), plan.turn_detection.clone()).await?;
    for packet in samples.chunks(PACKET) {
        let microphone = std::array::from_fn::<_, PACKET, _>(|index| packet.get(index).copied().unwrap_or(0.0));
        call.pass(|_| microphone).await.with_context(|| format!("while playing {}", input.display()))?;
    }
    std::fs::write(output, wav_bytes(&call.played[..samples.len()], RATE))
        .with_context(|| format!("cannot write {}", output.display()))
}
