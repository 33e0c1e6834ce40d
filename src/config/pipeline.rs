//! The settings of the models and of the workers that run them. `configs/default.toml` explains each.

use std::num::NonZeroUsize;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const fn count(n: usize) -> NonZeroUsize {
    NonZeroUsize::new(n).expect("a default count is not zero")
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Compute {
    pub device: Device,
    /// Zero takes every core.
    pub threads: usize,
    /// The threads are divided among this many devices, each of which runs one step at a time.
    pub devices: NonZeroUsize,
    pub weights: Precision,
    /// Keep packed weights on disk, for a quicker start.
    pub weight_cache: bool,
    /// Make every model from its `config.json` alone.
    pub random_weights: bool,
    /// The name of an instruction set, or `auto` for the fastest that this CPU has.
    pub instructions: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(try_from = "String", into = "String")]
pub enum Device {
    /// The first GPU if it is usable, and otherwise the CPU.
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase();
        match (name.as_str(), name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok())) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, ordinal) => {
                ordinal.map(Self::Cuda).ok_or_else(|| format!("{text:?} is none of auto, cpu, cuda and cuda:N"))
            }
        }
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        match device {
            Device::Auto => "auto".into(),
            Device::Cpu => "cpu".into(),
            Device::Cuda(ordinal) => format!("cuda:{ordinal}"),
        }
    }
}

impl TryFrom<String> for Device {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Int8,
    /// A GPU keeps these in f16.
    #[serde(alias = "f16")]
    F32,
    /// To a CPU these two are `F32`.
    Bf16,
    #[serde(rename = "true-f32")]
    TrueF32,
}

impl Default for Compute {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            threads: 0,
            devices: count(1),
            weights: Precision::Int8,
            weight_cache: true,
            random_weights: false,
            instructions: "auto".into(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Hearing {
    pub model: String,
    /// A Whisper, for what Parakeet cannot do. Empty for none.
    pub fallback_model: String,
    /// A language code, or `auto` to detect it.
    pub language: String,
    /// Whisper's shortest encoder window. Shorter is faster, until the model starts to repeat itself.
    pub min_window_s: NonZeroUsize,
    pub gpus: Vec<usize>,
    pub workers: NonZeroUsize,
    /// Zero follows `server.max_sessions`.
    pub mailbox: usize,
    pub batch: NonZeroUsize,
}

impl Default for Hearing {
    fn default() -> Self {
        Self {
            model: "nvidia/parakeet-tdt-0.6b-v3".into(),
            fallback_model: "openai/whisper-base".into(),
            language: "auto".into(),
            min_window_s: count(10),
            gpus: Vec::new(),
            workers: count(1),
            mailbox: 0,
            batch: count(4),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Sight {
    /// Load the thinker's vision tower, if it has one.
    pub enabled: bool,
    /// The most that Qwen3-VL, Qwen3-Omni or MiniCPM-o makes of one picture.
    pub picture_tokens: NonZeroUsize,
    pub gpus: Vec<usize>,
    pub workers: NonZeroUsize,
    /// Zero follows `server.max_sessions`.
    pub mailbox: usize,
}

impl Default for Sight {
    fn default() -> Self {
        Self { enabled: true, picture_tokens: count(256), gpus: Vec::new(), workers: count(1), mailbox: 0 }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Thinker {
    pub enabled: bool,
    pub model: String,
    /// The planner makes its calls, even if it was trained to make its own.
    pub use_planner: bool,
    /// A BERT sentence encoder, for a thinker whose calls the planner makes. Empty for none.
    pub planner_model: String,
    pub context_tokens: NonZeroUsize,
    /// The KV cache of each worker, for all its sessions together. Zero sizes it to the device.
    pub cache_tokens: usize,
    /// The most prompt tokens in one step.
    pub prefill_chunk: NonZeroUsize,
    /// The same, for a prompt that no caller is waiting for.
    pub background_chunk: NonZeroUsize,
    /// Sample as the checkpoint's `generation_config.json` says, where a client does not.
    pub use_generation_config: bool,
    pub gpus: Vec<usize>,
    pub workers: NonZeroUsize,
    /// Zero follows `server.max_sessions`.
    pub mailbox: usize,
    pub batch: NonZeroUsize,
    /// How far ahead of its deadlines it works while callers compete.
    pub lead_ms: u32,
}

impl Default for Thinker {
    fn default() -> Self {
        Self {
            enabled: true,
            model: "HuggingFaceTB/SmolVLM2-500M-Video-Instruct".into(),
            use_planner: false,
            planner_model: "sentence-transformers/all-MiniLM-L6-v2".into(),
            context_tokens: count(4096),
            cache_tokens: 0,
            prefill_chunk: count(64),
            background_chunk: count(16),
            use_generation_config: false,
            gpus: Vec::new(),
            workers: count(1),
            mailbox: 0,
            batch: count(16),
            lead_ms: 1500,
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Talker {
    pub enabled: bool,
    /// The hub id or folder that holds the voices.
    pub model: String,
    /// Piper voice names, paths of `.onnx` files within `model`, or Qwen3-Omni's speakers. The first is the default.
    pub voices: Vec<String>,
    /// Scales the voices' own randomness; zero makes speech repeatable.
    pub noise: f32,
    /// How Qwen3-Omni's talker chooses the first code of a frame, and its code predictor the rest.
    pub temperature: f32,
    pub top_k: NonZeroUsize,
    pub top_p: f32,
    pub repetition_penalty: f32,
    pub predictor_temperature: f32,
    pub predictor_top_k: NonZeroUsize,
    pub predictor_top_p: f32,
    /// Also those of code2wav.
    pub gpus: Vec<usize>,
    pub workers: NonZeroUsize,
    /// Zero follows `server.max_sessions`.
    pub mailbox: usize,
    pub lead_ms: u32,
}

impl Default for Talker {
    fn default() -> Self {
        Self {
            enabled: true,
            model: "rhasspy/piper-voices".into(),
            voices: vec!["en_US-ljspeech-medium".into()],
            noise: 1.0,
            temperature: 0.9,
            top_k: count(50),
            top_p: 1.0,
            repetition_penalty: 1.05,
            predictor_temperature: 1.0,
            predictor_top_k: count(50),
            predictor_top_p: 0.8,
            gpus: Vec::new(),
            workers: count(1),
            mailbox: 0,
            lead_ms: 4000,
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Code2wav {
    /// The length of a reply's first chunk of audio.
    pub first_chunk_ms: NonZeroUsize,
    pub chunk_ms: NonZeroUsize,
    pub workers: NonZeroUsize,
    pub lead_ms: u32,
}

impl Default for Code2wav {
    fn default() -> Self {
        Self { first_chunk_ms: count(320), chunk_ms: count(640), workers: count(1), lead_ms: 4000 }
    }
}
