//! A SentencePiece unigram model.
//!
//! The field numbers are those of <https://github.com/google/sentencepiece/blob/master/src/sentencepiece_model.proto>.

use anyhow::{Context, Result, anyhow, ensure};
use prost::Message;
use tokenizers::Model;
use tokenizers::models::unigram::Unigram;

use crate::models::hub::Checkpoint;

const SPACE: &str = "▁";
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const BYTE: i32 = 6;

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

pub struct Pieces {
    model: Unigram,
    /// What each token writes.
    bytes: Vec<Vec<u8>>,
}

impl Pieces {
    /// For a model with this many tokens. With random weights it is made up.
    pub fn load(checkpoint: &Checkpoint, file: &str, vocabulary: usize) -> Result<Self> {
        let pieces = if checkpoint.is_random {
            let piece = |token| Piece {
                text: format!("{SPACE}w{token}"),
                score: -1.0,
                kind: [UNKNOWN, 1][usize::from(token > 0)],
            };
            (0..vocabulary).map(piece).collect()
        } else {
            let bytes = std::fs::read(checkpoint.file(file)?).with_context(|| format!("cannot read {file}"))?;
            File::decode(&bytes[..]).with_context(|| format!("cannot understand {file}"))?.pieces
        };
        ensure!(pieces.len() == vocabulary, "{file} has {} pieces, and the model {vocabulary}", pieces.len());
        let written = |Piece { text, kind, .. }: &Piece| match *kind {
            UNKNOWN | CONTROL => Vec::new(),
            BYTE => Vec::from_iter(text.get(3..5).and_then(|digits| u8::from_str_radix(digits, 16).ok())),
            _ => text.replace(SPACE, " ").into(),
        };
        // No text has a bare space by the time that it is matched, so none can spell a control token.
        let entry = |Piece { text, score, kind }: &Piece| {
            (if matches!(*kind, UNKNOWN | CONTROL) { format!(" {text}") } else { text.clone() }, f64::from(*score))
        };
        let (unknown, has_bytes) =
            (pieces.iter().position(|piece| piece.kind == UNKNOWN), pieces.iter().any(|piece| piece.kind == BYTE));
        let model = Unigram::from(pieces.iter().map(entry).collect(), unknown, has_bytes);
        let model = model.map_err(|cause| anyhow!("cannot understand {file}: {cause}"))?;
        Ok(Self { model, bytes: pieces.iter().map(written).collect() })
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        let words = text.split_whitespace().flat_map(|word| self.model.tokenize(&format!("{SPACE}{word}")));
        words.flatten().map(|token| token.id).collect()
    }

    /// What a token adds to a text. `partial` holds the first bytes of a character that takes several tokens.
    pub fn write(&self, token: u32, partial: &mut Vec<u8>) -> String {
        partial.extend(self.bytes.get(token as usize).into_iter().flatten());
        match std::str::from_utf8(partial) {
            Err(error) if error.error_len().is_none() => String::new(),
            _ => String::from_utf8_lossy(&std::mem::take(partial)).into(),
        }
    }
}
