//! What a checkpoint's `config.json` says of its decoder.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::rotary::Rotary;
use crate::compute::{KvShape, MAX_EXPERTS, QUANT_BLOCK, Routing};
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;

/// The defaults are those of `LlamaConfig` in transformers, which leaves them out of the files that it writes.
#[derive(Debug, Deserialize)]
#[serde(default)]
struct Written {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: String,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    rope_theta: f64,
    rope_scaling: Value,
    rope_parameters: Value,
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: usize,
    use_sliding_window: bool,
    vocab_size: usize,
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: usize,
    norm_topk_prob: bool,
    moe_intermediate_size: usize,
    shared_expert_intermediate_size: usize,
    decoder_sparse_step: usize,
    mlp_only_layers: Option<Vec<usize>>,
}

impl Default for Written {
    fn default() -> Self {
        Self {
            hidden_size: 4096,
            intermediate_size: 11_008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            hidden_act: "silu".into(),
            max_position_embeddings: 2048,
            rms_norm_eps: 1e-6,
            rope_theta: 10_000.0,
            rope_scaling: Value::Null,
            rope_parameters: Value::Null,
            no_rope_layers: None,
            no_rope_layer_interval: 4,
            use_sliding_window: false,
            vocab_size: 32_000,
            num_experts: None,
            num_local_experts: None,
            num_experts_per_tok: 8,
            norm_topk_prob: false,
            moe_intermediate_size: 768,
            shared_expert_intermediate_size: 0,
            decoder_sparse_step: 1,
            mlp_only_layers: None,
        }
    }
}

impl Written {
    /// SmolLM3's. Despite its name, `no_rope_layers` has a 1 for each layer that has rotary positions.
    fn unrotated_layers(&self) -> Result<Vec<usize>> {
        let layers = 0..self.num_hidden_layers;
        let Some(marks) = &self.no_rope_layers else {
            return Ok(layers.filter(|layer| (layer + 1).is_multiple_of(self.no_rope_layer_interval)).collect());
        };
        ensure!(marks.len() >= layers.end, "no_rope_layers covers {} of its {} layers", marks.len(), layers.end);
        Ok(layers.filter(|&layer| marks[layer] == 0).collect())
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    /// What the names of the decoder's tensors start with.
    pub prefix: &'static str,
    /// The name of the layer that makes logits, unless the embeddings do.
    pub head: Option<&'static str>,
    pub width: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Each head's queries and keys have a norm.
    pub norms_heads: bool,
    /// What each half of a layer adds is scaled by channel.
    pub scales_layers: bool,
    /// A talker is given the hidden states of media after this many layers.
    pub hidden_state_layer: Option<usize>,
    pub positions: usize,
    pub epsilon: f32,
    pub rotary: Rotary,
    /// The layers whose queries and keys are given no positions.
    pub unrotated_layers: Vec<usize>,
    pub vocabulary: usize,
    pub experts: Option<Experts>,
}

#[derive(Clone, Debug)]
pub struct Experts {
    pub routing: Routing,
    /// Of each one.
    pub hidden: usize,
    /// The layers that have them in place of a plain feed-forward network.
    pub layers: Vec<usize>,
    /// A layer stores them all in two tensors.
    pub are_fused: bool,
}

impl Config {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        Self::from_json(&read_json(&checkpoint.file("config.json")?)?)
    }

    pub fn from_json(json: &Value) -> Result<Self> {
        let (text, prefix, norms_heads) = match json["model_type"].as_str().unwrap_or_default() {
            "llama" | "qwen2" | "smollm3" => (json, "model", false),
            "qwen3" | "qwen3_moe" => (json, "model", true),
            "qwen3_vl" | "qwen3_vl_moe" => (&json["text_config"], "model.language_model", true),
            "smolvlm" | "idefics3" => (&json["text_config"], "model.text_model", false),
            "qwen3_omni_moe" => (&json["thinker_config"]["text_config"], "thinker.model", true),
            "minicpmo" if json["attention_bias"] == false => (json, "llm.model", true),
            "minicpmo" => bail!("it is an earlier MiniCPM-o than 4.5, whose thinker is a Qwen3"),
            other => bail!("its model_type is {other:?}, which is no Llama"),
        };
        ensure!(
            json["quantization_config"].is_null(),
            "it is quantised ({}), and only weights in bf16, f16 or f32 can be loaded",
            json["quantization_config"]["quant_method"].as_str().unwrap_or("by an unnamed method")
        );
        let head = match prefix {
            "thinker.model" => "thinker.lm_head",
            "llm.model" => "llm.lm_head",
            _ => "lm_head",
        };
        let is_tied = json["tie_word_embeddings"].as_bool().unwrap_or(json["model_type"] == "smollm3");
        let (head, mut decoder) = ((!is_tied).then_some(head), Self::of_decoder(text, prefix)?);
        if let Some(experts) = decoder.experts.as_mut().filter(|_| json["model_type"] == "qwen3_vl_moe") {
            // Its router always renormalises, and transformers 5 no longer writes `norm_topk_prob`.
            (experts.are_fused, experts.routing.renormalises) = (true, true);
        }
        ensure!(
            prefix != "model.language_model" || decoder.rotary.has_sections(),
            "its rotary settings have no mrope_section"
        );
        let hidden_state_layer = json["talker_config"]["accept_hidden_layer"].as_u64().map(|layers| layers as usize);
        ensure!(
            hidden_state_layer.is_none_or(|hidden_state_layer| (1..decoder.layers).contains(&hidden_state_layer)),
            "accept_hidden_layer is out of range"
        );
        Ok(Self { head, norms_heads, hidden_state_layer, ..decoder })
    }

    /// With no head, and no norms of heads, which a config does not mention.
    pub fn of_decoder(json: &Value, prefix: &'static str) -> Result<Self> {
        let written: Written = serde_path_to_error::deserialize(json).context("cannot understand config.json")?;
        ensure!(written.hidden_act == "silu", "the activation {:?} is not supported", written.hidden_act);
        ensure!(!written.use_sliding_window, "attention over a sliding window is not supported");
        let Written { hidden_size: width, intermediate_size: hidden, num_attention_heads: heads, .. } = written;
        let (layers, vocabulary) = (written.num_hidden_layers, written.vocab_size);
        let kv_heads = written.num_key_value_heads.unwrap_or(heads);
        let head_dim = written.head_dim.unwrap_or(width / heads.max(1));
        ensure!(
            [width, hidden, vocabulary, written.moe_intermediate_size].iter().all(|size| (1..1 << 20).contains(size))
                && [layers, heads, kv_heads, head_dim].iter().all(|size| (1..=512).contains(size)),
            "config.json has a size that is out of range"
        );
        ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} KV heads");
        let rope = if written.rope_scaling.is_null() { &written.rope_parameters } else { &written.rope_scaling };
        let theta = written.rope_parameters["rope_theta"].as_f64().unwrap_or(written.rope_theta);
        Ok(Self {
            prefix,
            head: None,
            width,
            hidden,
            layers,
            heads,
            kv_heads,
            head_dim,
            norms_heads: false,
            scales_layers: false,
            hidden_state_layer: None,
            positions: written.max_position_embeddings,
            epsilon: written.rms_norm_eps,
            rotary: Rotary::new(head_dim, theta, rope)?,
            unrotated_layers: if json["model_type"] == "smollm3" { written.unrotated_layers()? } else { Vec::new() },
            vocabulary,
            experts: Experts::new(&written)?,
        })
    }

    pub fn kv_shape(&self) -> KvShape {
        KvShape { layers: self.layers, heads: self.kv_heads, head_dim: self.head_dim }
    }
}

impl Experts {
    fn new(written: &Written) -> Result<Option<Self>> {
        let Some(experts) = written.num_experts.or(written.num_local_experts).filter(|&count| count > 0) else {
            return Ok(None);
        };
        let Written { num_experts_per_tok: chosen, moe_intermediate_size: hidden, hidden_size: width, .. } = *written;
        let shared = written.shared_expert_intermediate_size / hidden;
        ensure!(
            shared * hidden == written.shared_expert_intermediate_size,
            "its shared expert is not a whole number of the others"
        );
        ensure!(
            experts.saturating_add(shared) <= MAX_EXPERTS,
            "it has {experts} experts, and {MAX_EXPERTS} is the most"
        );
        ensure!((1..=experts).contains(&chosen), "a token cannot choose {chosen} of {experts} experts");
        ensure!(
            [width, hidden].iter().all(|size| size.is_multiple_of(QUANT_BLOCK)),
            "its experts are {width} by {hidden}, and both must be multiples of {QUANT_BLOCK}"
        );
        let is_sparse = |layer: &usize| {
            (layer + 1).is_multiple_of(written.decoder_sparse_step)
                && !written.mlp_only_layers.iter().flatten().any(|plain| plain == layer)
        };
        let routing = Routing { experts, chosen, renormalises: written.norm_topk_prob, shared };
        Ok(Some(Self {
            routing,
            hidden,
            layers: (0..written.num_hidden_layers).filter(is_sparse).collect(),
            are_fused: false,
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn smollm3_by_default_ties_its_head_and_leaves_every_fourth_layer_unrotated() {
        let config = Config::from_json(&json!({"model_type": "smollm3", "num_hidden_layers": 9})).unwrap();
        assert_eq!((config.head, config.unrotated_layers), (None, vec![3, 7]));
    }

    #[test]
    fn what_cannot_run_is_refused_by_name() {
        let stretch = |factor| json!({"rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64});
        for (json, cause) in [
            (json!({"model_type": "whisper"}), "\"whisper\""),
            (json!({"model_type": "minicpmo", "version": 2.6}), "earlier MiniCPM-o"),
            (json!({"model_type": "llama", "hidden_act": "gelu"}), "\"gelu\""),
            (json!({"model_type": "llama", "rope_scaling": {"rope_type": "yarn"}}), "\"yarn\""),
            (json!({"model_type": "llama", "rope_scaling": {"rope_type": "llama3"}}), "factor"),
            (json!({"model_type": "llama", "rope_scaling": stretch(0)}), "out of range"),
            (json!({"model_type": "llama", "num_attention_heads": 0}), "out of range"),
            (json!({"model_type": "llama", "num_key_value_heads": 5}), "5 KV heads"),
            (json!({"model_type": "llama", "hidden_size": "wide"}), "hidden_size"),
            (json!({"model_type": "smollm3", "no_rope_layers": [1, 0]}), "2 of its 32 layers"),
            (json!({"model_type": "qwen3_vl", "text_config": {}}), "mrope_section"),
            (json!({"model_type": "qwen2", "use_sliding_window": true}), "sliding window"),
            (json!({"model_type": "qwen3", "quantization_config": {"quant_method": "fp8"}}), "(fp8)"),
            (json!({"model_type": "qwen3_moe", "num_experts": 4}), "8 of 4"),
            (json!({"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 100}), "multiples of 64"),
        ] {
            let error = format!("{:#}", Config::from_json(&json).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
