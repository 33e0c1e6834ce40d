//! Kyutai's `config.json`. Moshi is published with none, so the defaults are its values.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::mimi::{self, transformer};
use crate::models::sections::ensure_in_range;

pub const MIMI_FILE: &str = "tokenizer-e351c8d8-checkpoint125.safetensors";

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub model_type: String,
    pub dim: usize,
    pub text_card: usize,
    /// The streams of codes that it reads: its own, and then the caller's.
    pub n_q: usize,
    /// The steps of the depformer that are stored.
    pub dep_q: usize,
    pub card: usize,
    num_heads: usize,
    num_layers: usize,
    hidden_scale: f64,
    context: usize,
    max_period: f64,
    depformer_dim: usize,
    depformer_dim_feedforward: Option<usize>,
    depformer_num_heads: usize,
    depformer_num_layers: usize,
    /// In frames: of the text, and of each stream of codes.
    pub delays: Vec<usize>,
    pub stt_config: Stt,
    pub moshi_name: String,
    pub mimi_name: String,
    mimi_config_name: Option<String>,
    pub tokenizer_name: String,
    #[serde(skip)]
    pub mimi: mimi::Config,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Stt {
    pub audio_delay_seconds: f64,
    pub audio_silence_prefix_seconds: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model_type: String::new(),
            dim: 4096,
            text_card: 32_000,
            n_q: 16,
            dep_q: 8,
            card: 2048,
            num_heads: 32,
            num_layers: 32,
            hidden_scale: 4.125,
            context: 3000,
            max_period: 1e4,
            depformer_dim: 1024,
            depformer_dim_feedforward: None,
            depformer_num_heads: 16,
            depformer_num_layers: 6,
            delays: vec![0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1],
            stt_config: Stt::default(),
            moshi_name: "model.safetensors".into(),
            mimi_name: MIMI_FILE.into(),
            mimi_config_name: None,
            tokenizer_name: "tokenizer_spm_32k_3.model".into(),
            mimi: mimi::Config::default(),
        }
    }
}

impl Config {
    pub fn load(checkpoint: &Checkpoint, json: &Value) -> Result<Self> {
        let mut config = Self::from_json(json)?;
        if let Some(name) = &config.mimi_config_name {
            config.mimi = read_json(&checkpoint.file(name)?)?;
        }
        ensure!(config.card == config.mimi.quantizer.bins, "its card is not the size of the codec's codebooks");
        Ok(config)
    }

    pub fn from_json(json: &Value) -> Result<Self> {
        let mut config: Self = serde_path_to_error::deserialize(json).context("cannot understand config.json")?;
        if config.is_personaplex() {
            // It was trained to predict the caller's codes as well.
            config.dep_q = config.n_q;
        }
        let Stt { audio_delay_seconds: delay, audio_silence_prefix_seconds: prefix } = config.stt_config;
        ensure_in_range("model", &[config.card, config.n_q])?;
        ensure!((4..1 << 20).contains(&config.text_card) && config.n_q <= 64, "its text_card or n_q is out of range");
        ensure!([delay, prefix].iter().all(|own| (0.0..30.0).contains(own)), "its stt_config is out of range");
        ensure!(config.dep_q >= config.spoken() && config.n_q.is_multiple_of(2), "its dep_q does not suit its n_q");
        ensure!(
            config.delays.len() == 1 + config.n_q && config.delays[0] == 0 && config.delays.iter().all(|own| *own <= 1),
            "its delays must be 0 for the text, and 0 or 1 for each stream of codes"
        );
        let is_undelayed = config.delays.iter().all(|delay| *delay == 0);
        ensure!(is_undelayed == (config.spoken() == 0), "its delays do not suit its model_type");
        Ok(config)
    }

    pub fn is_personaplex(&self) -> bool {
        self.model_type == "personaplex"
    }

    /// How many of the streams of codes are its own.
    pub fn spoken(&self) -> usize {
        if self.model_type == "stt" { 0 } else { self.n_q / 2 }
    }

    pub fn transformer(&self) -> transformer::Config {
        let Self { dim: d_model, num_heads, num_layers, context, max_period, .. } = *self;
        let dim_feedforward = (self.hidden_scale * d_model as f64) as usize;
        transformer::Config { d_model, num_heads, num_layers, dim_feedforward, context, max_period }
    }

    pub fn depformer(&self) -> transformer::Config {
        let Self { depformer_dim: d_model, depformer_num_heads: num_heads, depformer_num_layers: num_layers, .. } =
            *self;
        let dim_feedforward = self.depformer_dim_feedforward.unwrap_or((self.hidden_scale * d_model as f64) as usize);
        transformer::Config { d_model, num_heads, num_layers, dim_feedforward, ..self.transformer() }
    }
}
