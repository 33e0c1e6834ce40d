//! NeMo's `config.json`, and the thinker's own. The defaults are the published model's.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::channels::CLOSE_CALL;
use super::{codec, encoder, mixture, talker, thinker, transducer};
use crate::models::files::read_text;
use crate::models::hub::Checkpoint;
use crate::models::sections::section;

pub const LISTENING: &str = "/model/stt/model";
pub const SPEAKING: &str = "/model/speech_generation/model";

#[derive(Clone)]
pub struct Config {
    pub encoder: encoder::Config,
    pub transducer: transducer::Config,
    pub thinker: thinker::Config,
    /// What the thinker's input takes of the caller's sound, of its last text and of its last function token.
    pub channel_weights: [f32; 3],
    pub talker: talker::Config,
    pub mixture: mixture::Config,
    pub codec: codec::Config,
    pub voice: String,
}

#[derive(Deserialize)]
#[serde(default)]
struct Listening {
    pretrained_llm: String,
    duplex_user_channel_weight: f32,
    duplex_text_channel_weight: f32,
    duplex_function_channel_weight: f32,
}

impl Default for Listening {
    fn default() -> Self {
        Self {
            pretrained_llm: "nvidia/NVIDIA-Nemotron-Nano-9B-v2".into(),
            duplex_user_channel_weight: 1.0,
            duplex_text_channel_weight: 1.0,
            duplex_function_channel_weight: 2.0,
        }
    }
}

fn part<T: DeserializeOwned + Default>(json: &Value, path: &str) -> Result<T> {
    json.pointer(path).map_or(Ok(T::default()), |_| section(json, path))
}

impl Config {
    /// With the checkpoint that has the thinker's config and its tokenizer, whose weights are not needed.
    pub fn load(checkpoint: &Checkpoint, json: &Value) -> Result<(Self, Checkpoint)> {
        let name = part::<Listening>(json, LISTENING)?.pretrained_llm;
        let open = || {
            let base = checkpoint.open_named(&name)?;
            // Python writes this for the limit of Mamba's step, and it is not JSON.
            let text = read_text(&base.file("config.json")?)?.replace("Infinity", "null");
            anyhow::Ok((serde_json::from_str(&text).context("cannot understand config.json")?, base))
        };
        let (thinker, base) = open().with_context(|| format!("its pretrained_llm, {name}"))?;
        Ok((Self::from_json(json, thinker)?, base))
    }

    /// With a full context of this many positions. The codec's rows are a thousandth of it.
    pub fn sequence_bytes(&self, context: usize) -> usize {
        self.encoder.slot_values() * size_of::<f32>()
            + self.thinker.sequence_bytes(context)
            + self.talker.sequence_bytes(context)
    }

    pub fn from_json(json: &Value, thinker: thinker::Config) -> Result<Self> {
        let (own, tts): (Listening, _) = (part(json, LISTENING)?, format!("{SPEAKING}/tts_config"));
        ensure!((CLOSE_CALL as usize + 1..1 << 20).contains(&thinker.vocab_size), "its vocab_size is out of range");
        Ok(Self {
            encoder: part(json, &format!("{LISTENING}/perception/encoder"))?,
            transducer: transducer::Config {
                prediction: part(json, "/_rnnt_merge_info/decoder_config/prednet")?,
                joint: part(json, "/_rnnt_merge_info/joint_config")?,
            },
            thinker,
            channel_weights: [
                own.duplex_user_channel_weight,
                own.duplex_text_channel_weight,
                own.duplex_function_channel_weight,
            ],
            talker: part(json, &format!("{tts}/backbone_config"))?,
            mixture: mixture::Config { codes: part(json, &tts)?, sampling: part(json, SPEAKING)? },
            codec: part(json, &format!("{SPEAKING}/codec_config"))?,
            voice: json["model"]["inference_speaker_name"].as_str().unwrap_or("Aria").into(),
        })
    }
}
