//! A voice is a file of styles, and the first letter of its name says what language it speaks.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::SAMPLE_RATE;
use super::phonemes::Dialect;
use crate::models::hub::Checkpoint;
use crate::models::roles::Voice;
use crate::speech::{Phonemizer, language_code};

/// The published voices have 510.
const MAX_STYLES: usize = 1024;

pub struct Speaker {
    pub voice: Voice,
    pub phonemizer: Phonemizer,
    pub dialect: Dialect,
    /// One for each length of clause, from one letter up.
    styles: Vec<Vec<f32>>,
}

impl Speaker {
    pub fn new(voice: &str, styles: Vec<Vec<f32>>) -> Result<Self> {
        let name = public_name(voice);
        let (espeak_voice, dialect) = language(name)?;
        let language = Some(language_code(espeak_voice));
        let voice = Voice { name: name.into(), sample_rate: SAMPLE_RATE, language, is_untimed: false };
        Ok(Self { voice, phonemizer: Phonemizer::new(espeak_voice)?, dialect, styles })
    }

    /// A style is `width` numbers.
    pub fn load(checkpoint: &Checkpoint, voice: &str, width: usize) -> Result<Self> {
        let (path, size, mut bytes) = (find(checkpoint, voice)?, width * size_of::<f32>(), Vec::new());
        let read = |file: std::fs::File| file.take((MAX_STYLES * size + 1) as u64).read_to_end(&mut bytes);
        std::fs::File::open(&path).and_then(read).with_context(|| format!("cannot read {}", path.display()))?;
        let floats = |style: &[u8]| Vec::from_iter(style.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)));
        let styles = Vec::from_iter(bytes.chunks(size).map(floats));
        let is_whole = !bytes.is_empty() && bytes.len().is_multiple_of(size);
        ensure!(
            is_whole && styles.iter().flatten().all(|value| value.is_finite()),
            "{} is not from 1 to {MAX_STYLES} rows of {width} 32-bit floats",
            path.display()
        );
        Self::new(voice, styles)
    }

    /// For a clause of this many letters: the decoder's style, and the predictor's.
    pub fn styles(&self, letters: usize) -> (&[f32], &[f32]) {
        let both = &self.styles[letters.clamp(1, self.styles.len()) - 1];
        both.split_at(both.len() / 2)
    }
}

/// `voice` is a name such as `af_heart`, or the path of a `.bin` file, on this machine or else in the checkpoint.
pub fn find(checkpoint: &Checkpoint, voice: &str) -> Result<PathBuf> {
    language(public_name(voice))?;
    match stem(voice) {
        Some(_) if Path::new(voice).is_file() => Ok(voice.into()),
        Some(_) => checkpoint.file(voice).context("there is no such file on this machine"),
        None => checkpoint.file(&format!("voices/{voice}.bin")).context("there is no such voice"),
    }
}

fn stem(voice: &str) -> Option<&str> {
    let path = Path::new(voice);
    path.extension().filter(|extension| extension.eq_ignore_ascii_case("bin")).and(path.file_stem())?.to_str()
}

fn public_name(voice: &str) -> &str {
    stem(voice).unwrap_or(voice)
}

/// With its name in espeak-ng. A voice that is not named as the published ones are is taken to be American.
fn language(name: &str) -> Result<(&'static str, Dialect)> {
    let [letter, b'f' | b'm', b'_', ..] = name.as_bytes() else { return Ok(("en-us", Dialect::American)) };
    Ok(match letter {
        b'b' => ("en-gb", Dialect::British),
        b'e' => ("es", Dialect::Other),
        b'f' => ("fr-fr", Dialect::Other),
        b'h' => ("hi", Dialect::Other),
        b'i' => ("it", Dialect::Other),
        b'p' => ("pt-br", Dialect::Other),
        b'j' | b'z' => bail!("Kokoro's Japanese and Mandarin voices read phonemes that espeak-ng cannot make"),
        _ => ("en-us", Dialect::American),
    })
}
