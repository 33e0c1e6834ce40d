//! How pictures and sounds stand in a prompt.

use std::iter::repeat_n;

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::models::embeddings::{Embeddings, Modality};

pub struct Marks {
    /// The type of its part of a message. With none the template takes only text, so the mark is put in that.
    part: Option<&'static str>,
    /// What the template writes for it, and what the model's processor puts around the media item's own tokens.
    pub mark: &'static str,
    before: &'static [&'static str],
    after: &'static [&'static str],
}

impl Marks {
    pub fn of(item: &Embeddings, takes_parts: bool) -> Self {
        const EDGE: &str = "<fake_token_around_image>";
        const SOUND: [&[&str]; 2] = [&["<|audio_start|>"], &["<|audio_end|>"]];
        let (part, mark, [before, after]): (_, _, [&[_]; 2]) = match item.modality {
            Modality::Image => ("image", "<image>", [&[EDGE, "<global-img>"], &[EDGE]]),
            Modality::Grid(_) => ("image", "<|image_pad|>", [&[], &[]]),
            Modality::Sliced { .. } => ("image", "<image>", [&["<image>"], &["</image>"]]),
            Modality::Sound if takes_parts => ("audio", "<|audio_pad|>", [&[], &[]]),
            Modality::Sound => ("audio", SOUND[0][0], SOUND),
            Modality::Video(_) => ("video", "<|video_pad|>", SOUND),
        };
        Self { part: takes_parts.then_some(part), mark, before, after }
    }

    /// What takes the mark's place, unless the tokenizer lacks a token of that.
    pub fn tokens(&self, item: &Embeddings, tokenizer: &Tokenizer) -> Option<Vec<u32>> {
        let (each, across) = match item.modality {
            Modality::Sliced { each, across } => (each, across),
            _ => (item.rows, 1),
        };
        let enclosed = |before: &[&str], after: &[&str]| -> Option<Vec<u32>> {
            let find = |name: &&str| tokenizer.token_to_id(name);
            before.iter().map(find).chain(repeat_n(Some(item.token), each)).chain(after.iter().map(find)).collect()
        };
        let mut tokens = enclosed(self.before, self.after)?;
        for slice in 0..item.rows.saturating_sub(1) / each.max(1) {
            // As a byte-level vocabulary writes a new line.
            let starts_row = slice > 0 && slice % across == 0;
            tokens.extend(enclosed(&["Ċ", "<slice>"][usize::from(!starts_row)..], &["</slice>"])?);
        }
        Some(tokens)
    }
}

/// A message of these texts, with the next of `media` between each two. With no media it is a string, as every template
/// takes it.
pub fn content(texts: &[String], media: &mut impl Iterator<Item = Marks>) -> Value {
    let later = Vec::from_iter(texts[1..].iter().zip(media));
    if later.iter().all(|(_, marks)| marks.part.is_none()) {
        return later.iter().fold(texts[0].clone(), |all, (text, marks)| all + marks.mark + text).into();
    }
    let words = |text: &String| json!({"type": "text", "text": text});
    let later = later.iter().flat_map(|(text, marks)| [json!({"type": marks.part}), words(text)]);
    [words(&texts[0])].into_iter().chain(later).filter(|part| part["text"] != "").collect()
}
