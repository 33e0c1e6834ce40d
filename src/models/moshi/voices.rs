//! PersonaPlex's voices. Each is a PyTorch pickle in `voices.tgz`, which is parsed and never run.

use std::io::Read;

use anamnesis::PthDtype;
use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};

use crate::models::hub::Checkpoint;

const ARCHIVE: &str = "voices.tgz";
const DEFAULT: &str = "NATF2";
/// A published voice is under 1 MB.
const MAX_VOICE_BYTES: u64 = 64 << 20;

pub struct VoicePrompt {
    pub name: String,
    /// The transformer's input, as it was while it spoke in this voice.
    pub rows: Vec<f32>,
}

/// The first of `preferred` that it has comes first, and the rest are in order.
pub fn load(checkpoint: &Checkpoint, width: usize, preferred: &[String]) -> Result<Vec<VoicePrompt>> {
    let read = || {
        let file = std::fs::File::open(checkpoint.file(ARCHIVE)?)?;
        let mut voices = Vec::new();
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(file)).entries()? {
            let (entry, mut bytes) = (entry?, Vec::new());
            let file = entry.path()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
            // macOS adds a hidden file for each.
            let Some(name) = file.strip_suffix(".pt").filter(|name| !name.starts_with('.')) else { continue };
            entry.take(MAX_VOICE_BYTES).read_to_end(&mut bytes)?;
            voices.push(VoicePrompt { name: name.into(), rows: rows(bytes, width).context(file.clone())? });
        }
        ensure!(!voices.is_empty(), "it holds no voice");
        Ok(voices)
    };
    let mut voices = read().with_context(|| format!("cannot read {ARCHIVE}"))?;
    let wanted = || preferred.iter().map(|name| name.trim_end_matches(".pt")).chain([DEFAULT]);
    let rank = |name: &str| wanted().position(|wanted| wanted.eq_ignore_ascii_case(name)).unwrap_or(usize::MAX);
    voices.sort_by_cached_key(|voice| (rank(&voice.name), voice.name.clone()));
    Ok(voices)
}

fn rows(pickle: Vec<u8>, width: usize) -> Result<Vec<f32>> {
    let parsed = anamnesis::parse_pth_bytes(pickle)?;
    let tensor = parsed.tensors()?.into_iter().find(|own| own.name == "embeddings").context("it has no embeddings")?;
    ensure!(tensor.shape.last() == Some(&width), "its shape is {:?}, and the model's width is {width}", tensor.shape);
    Ok(match tensor.dtype {
        PthDtype::F32 => tensor.data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
        PthDtype::F16 => tensor.data.as_chunks().0.iter().map(|bytes| f16::from_le_bytes(*bytes).into()).collect(),
        PthDtype::BF16 => tensor.data.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).into()).collect(),
        other => bail!("its embeddings are {other:?}"),
    })
}
