//! What stands in for a checkpoint's tokenizer and chat template when its weights are random.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::compute::TokenMask;
use crate::speech;

/// Ends a reply.
pub const STOP: &str = "<|im_end|>";
const UNKNOWN: &str = "<unk>";
/// The control tokens whose ids a config may give, each with its key there.
const NAMED_CONTROLS: [(&str, &str); 6] = [
    ("<|im_start|>", "im_start_token_id"),
    (STOP, "im_end_token_id"),
    ("<|system|>", "system_token_id"),
    ("<|user|>", "user_token_id"),
    ("<|assistant|>", "assistant_token_id"),
    ("<|endoftext|>", "eos_token_id"),
];
const MEDIA_CONTROLS: &str = "<image> <fake_token_around_image> <global-img> <|image_pad|> <|audio_pad|> <|video_pad|> \
    <|audio_start|> <|audio_end|> <|vision_start|> <|vision_end|>";
const MINICPM_CONTROLS: &str = "</image> <slice> </slice> <unit> </unit> <|listen|> <|tts_bos|> <|tts_pad|> <|chunk_eos|> \
    <|chunk_tts_eos|> <|turn_eos|>";
/// As a byte-level vocabulary writes a space.
const SPACE: char = 'Ġ';
const MAX_WORD_LETTERS: usize = 6;

/// A forced reply's words are at most this long, which gives it about the bytes to a token of real prose.
const MAX_REPLY_LETTERS: usize = 4;
/// The words in each clause of a forced reply. Every second one ends a sentence.
const REPLY_CLAUSES: [usize; 6] = [6, 7, 8, 6, 7, 6];

/// A tokenizer with the vocabulary size of `config`. Nearly every token is a word with a space before it.
pub fn tokenizer(config: &Value) -> Result<Tokenizer> {
    let sections = [&config["thinker_config"]["text_config"], &config["text_config"], config];
    let size = sections.iter().find_map(|section| section["vocab_size"].as_u64());
    let size = size.context("its config.json gives no vocab_size")?;
    ensure!((64..1 << 20).contains(&size), "its vocab_size is out of range");

    let controls = controls(config, size as u32);
    let mut seen = HashSet::new();
    // A tiny vocabulary keeps most of its room for words, and reads what it cannot spell as unknown.
    let ordinary = fragments().take(size as usize / 8).chain(words()).filter(|token| seen.insert(token.clone()));
    let free_ids = (0..size as u32).filter(|id| !controls.contains_key(id));
    let mut vocabulary: Map<_, _> = free_ids.zip(ordinary).map(|(id, token)| (token, id.into())).collect();
    vocabulary.extend(controls.iter().map(|(&id, &token)| (token.into(), id.into())));
    let added = controls.iter().map(|(id, token)| {
        json!({
            "id": id, "content": token, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });

    // Other scripts cost a token for each byte, so only one of their characters in four is kept.
    let thinning =
        json!({"type": "Replace", "pattern": {"Regex": r"[^\x00-\x7F]\K(?: ?[^\x00-\x7F]){1,3}"}, "content": ""});
    let pieces =
        json!({"type": "Split", "pattern": {"Regex": r" ?\S{1,16}|\s{1,8}"}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let description = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, thinning]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [pieces, bytes]},
        "decoder": bytes,
        // WordPiece takes the longest token that fits, so it needs no merges.
        "model": {
            "type": "WordPiece", "vocab": vocabulary, "unk_token": UNKNOWN,
            "continuing_subword_prefix": "", "max_input_chars_per_word": 100,
        },
    });
    description.to_string().parse().map_err(|cause| anyhow!("cannot make a stand-in tokenizer: {cause}"))
}

/// By id: the one that the config gives, or else the highest that is free.
fn controls(config: &Value, size: u32) -> BTreeMap<u32, &'static str> {
    let mut controls = BTreeMap::new();
    let mut unplaced: Vec<&str> = MEDIA_CONTROLS.split_whitespace().chain([UNKNOWN]).collect();
    unplaced.extend(MINICPM_CONTROLS.split_whitespace().filter(|_| config["model_type"] == "minicpmo"));
    for (token, key) in NAMED_CONTROLS {
        match config[key].as_u64().filter(|&id| id < size.into() && !controls.contains_key(&(id as u32))) {
            Some(id) => drop(controls.insert(id as u32, token)),
            None => unplaced.push(token),
        }
    }
    let free_ids: Vec<u32> = (0..size).rev().filter(|id| !controls.contains_key(id)).take(unplaced.len()).collect();
    controls.extend(free_ids.into_iter().zip(unplaced));
    controls
}

/// The tokens that spell whatever is not a word, the most needed first. `Ċ` is a new line.
fn fragments() -> impl Iterator<Item = String> {
    let mut bytes: Vec<char> = ByteLevel::alphabet().into_iter().collect();
    bytes.sort_unstable();
    let pairs = |firsts: &'static str, seconds: &'static str| {
        firsts.chars().flat_map(move |first| seconds.chars().map(move |second| format!("{first}{second}")))
    };
    const LETTERS: &str = "abcdefghijklmnopqrstuvwxyz";
    let common = "Ċ . ? ! , ĠĠĠĠ ĊĊ Ġ\" \": \", ing ion ent ers ies ate".split(' ').map(String::from);
    let rest = [pairs("Ġ", LETTERS), pairs(LETTERS, LETTERS), pairs("Ġ0123456789", "0123456789")];
    common.chain(bytes.into_iter().map(String::from)).chain(rest.into_iter().flatten())
}

/// English words, the shortest first, and then invented ones without end. Some come again with a mark after them.
fn words() -> impl Iterator<Item = String> {
    let mut english: Vec<String> =
        speech::english_words().filter(|word| (2..=MAX_WORD_LETTERS).contains(&word.len())).collect();
    english.sort_by_key(String::len);
    english.into_iter().chain((0..).map(invented_word)).enumerate().flat_map(|(index, word)| {
        let mark = [Some(','), None, None, None, Some('.'), None, None, None][index % 8];
        [Some(format!("{SPACE}{word}")), mark.map(|mark| format!("{SPACE}{word}{mark}"))].into_iter().flatten()
    })
}

/// A number, with consonants and vowels in turn for its digits.
fn invented_word(mut number: usize) -> String {
    let mut word = String::new();
    for letters in [&b"bdfgklmnprstvz"[..], b"aeiou"].into_iter().cycle() {
        word.push(letters[number % letters.len()].into());
        number /= letters.len();
        if number == 0 && word.len() > MAX_REPLY_LETTERS {
            break;
        }
    }
    word
}

/// ChatML, with pictures and sounds marked as the architecture's own template marks them.
pub fn chat_template(config: &Value) -> String {
    let picture = match config["model_type"].as_str() {
        Some("qwen3_omni_moe" | "qwen3_vl" | "qwen3_vl_moe") => "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>",
        _ => "<image>",
    };
    [
        "{% for message in messages %}<|im_start|><|{{ message.role }}|>\n",
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}",
        "{% if part.type == 'text' %}{{ part.text }}",
        "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>{% else %}",
        picture,
        "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}",
        "{% if add_generation_prompt %}<|im_start|><|assistant|>\n{% endif %}",
    ]
    .concat()
}

/// Masks that give whatever a random model chooses the shape and length of a spoken answer.
pub struct ForcedReply {
    word: TokenMask,
    /// Words with a comma, and words with a full stop.
    clause_ends: [TokenMask; 2],
    stop: TokenMask,
}

impl ForcedReply {
    /// `tokenizer` is a stand-in.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize) -> Self {
        let is_short_word = |word: &str| {
            (2..=MAX_REPLY_LETTERS).contains(&word.len()) && word.bytes().all(|letter| letter.is_ascii_lowercase())
        };
        let words_with = |mark: &str| {
            let fits = |token: String| Some(is_short_word(token.strip_prefix(SPACE)?.strip_suffix(mark)?));
            TokenMask::new(vocabulary, |id| tokenizer.id_to_token(id).and_then(fits) == Some(true))
        };
        let stop = tokenizer.token_to_id(STOP);
        Self {
            word: words_with(""),
            clause_ends: [",", "."].map(words_with),
            stop: TokenMask::new(vocabulary, |id| Some(id) == stop),
        }
    }

    /// The tokens that may follow this many.
    pub fn mask(&self, written: usize) -> &TokenMask {
        let mut end = 0;
        for (clause, words) in REPLY_CLAUSES.into_iter().enumerate() {
            end += words;
            if written < end {
                return if written + 1 == end { &self.clause_ends[clause % 2] } else { &self.word };
            }
        }
        &self.stop
    }
}

/// Whether a published checkpoint of this `model_type` has a bias in a layer. Decoders have almost none.
pub fn has_bias(model_type: &str, layer: &str) -> bool {
    let is_in_encoder = ["vision_model", "audio_tower", "vpm.", "apm."].iter().any(|encoder| layer.contains(encoder));
    match layer.rsplit('.').next().unwrap_or(layer) {
        "k_proj" => is_in_encoder || model_type == "qwen2",
        "q_proj" | "v_proj" => is_in_encoder || matches!(model_type, "qwen2" | "whisper"),
        "o_proj" | "gate_proj" | "up_proj" | "down_proj" | "gate" | "shared_expert_gate" => false,
        "embed_tokens" | "codec_head" | "conv_out" => false,
        _ => !layer.contains("lm_head") && !layer.contains("modality_projection"),
    }
}

#[cfg(test)]
mod tests;
