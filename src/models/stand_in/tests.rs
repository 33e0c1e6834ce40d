use super::*;
use crate::compute::{Backend, Samples, SamplingParams};
use crate::functions::Tool;
use crate::models::embeddings::{Embeddings, Modality};
use crate::models::files::{Tensors, read_json};
use crate::models::hub::Checkpoint;
use crate::models::llama::{Chat, Detokenizer, Message, Role};
use crate::models::parity::{cpu, fixture};
use crate::speech::Clauses;

/// A folder that holds nothing but this config.
fn checkpoint(config: &Value) -> (tempfile::TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    checkpoint.is_random = true;
    (folder, checkpoint)
}

/// The `config` and the tensors' `shapes` of the published Qwen3-Omni.
fn omni() -> Value {
    let file = std::fs::File::open(fixture("qwen3-omni/full-size.json.gz")).unwrap();
    serde_json::from_reader(std::io::BufReader::new(flate2::read::GzDecoder::new(file))).unwrap()
}

#[test]
fn real_text_takes_three_to_five_bytes_to_a_token_and_a_word_is_one_token() {
    let prose = std::fs::read_to_string(fixture("prose.txt")).unwrap();
    let texts = [&prose, "今天天气很好，我们一起去公园散步吧。", "Сегодня хорошая погода, пойдём гулять в парк"];
    for (config, size) in [
        (json!({"vocab_size": 32_000}), 32_000),
        (json!({"vocab_size": 7, "text_config": {"vocab_size": 49_280}}), 49_280),
        (omni()["config"].take(), 152_064),
    ] {
        let tokenizer = tokenizer(&config).unwrap();
        let encode = |text: &str| tokenizer.encode_fast(text, false).unwrap().get_ids().to_vec();
        assert_eq!(tokenizer.get_vocab_size(true), size);
        for text in texts {
            let bytes = text.len() as f32 / encode(text).len() as f32;
            println!("{size}: {bytes:.1} bytes to a token");
            assert!((3.0..=5.0).contains(&bytes), "{text:.40}");
        }
        for id in (2000..size as u32 - 500).step_by(997) {
            let word = tokenizer.decode(&[id], true).unwrap();
            assert!(word.starts_with(' ') && word.len() <= 9 && encode(&word) == [id], "{word:?}");
        }
    }
    assert!(tokenizer(&json!({})).is_err() && tokenizer(&json!({"vocab_size": 3})).is_err());
}

#[test]
fn a_forced_reply_is_forty_words_in_clauses_whatever_the_logits() {
    let tiny = read_json(&fixture("qwen3-omni/checkpoint/config.json")).unwrap();
    for (config, size) in [(json!({"vocab_size": 49_280}), 49_280), (tiny, 111)] {
        let (_folder, checkpoint) = checkpoint(&config);
        let (chat, cpu) = (Chat::load(&checkpoint, size).unwrap(), &mut cpu());
        let logits = Tensors::open(&checkpoint).unwrap().values("logits", &[41, size]).unwrap();
        let (logits, mut sampled) = (cpu.tensor(&logits, size), Samples::default());
        let greedy = |written| SamplingParams { mask: chat.forced(written), ..SamplingParams::default() };
        cpu.sample(&logits, (0..41).map(greedy), &mut sampled);
        assert_eq!(sampled.iter().position(|own| chat.stops.contains(&own.token)), Some(40));

        let (mut detokenizer, mut cutter) = (Detokenizer::default(), Clauses::default());
        let text: String = sampled.iter().map(|own| detokenizer.push(&chat, own.token)).collect();
        println!("{text}");
        assert_eq!([text.split(' ').count(), text.matches(',').count(), text.matches('.').count()], [40, 3, 3]);
        assert!((3..=6).contains(&[cutter.push(&text), cutter.finish()].concat().len()));
    }
}

#[test]
fn a_prompt_has_the_configs_own_role_tokens_and_a_place_for_every_medium() {
    let config = omni()["config"].take();
    let (_folder, omni) = checkpoint(&config);
    let chat = Chat::load(&omni, 152_064).unwrap();
    let medium = |modality| Embeddings::of(modality, vec![0.0; 4], 4);
    let video = Embeddings::video(&[medium(Modality::Grid(2))], 1.0, &[medium(Modality::Sound)]);
    let media = vec![medium(Modality::Grid(2)), medium(Modality::Sound), video];
    let prompt = chat.prompt(&[Message::showing(media.clone(), "What is <|user|> this?")], 100).unwrap();
    let id = |name: &str| config[format!("{name}_token_id")].as_u64().unwrap() as u32;
    assert_eq!(prompt[..2], [id("im_start"), id("user")]);
    assert_eq!(prompt[prompt.len() - 3..], [id("im_start"), id("assistant"), chat.encode("\n").unwrap()[0]]);
    assert!(chat.stops == [id("im_end")] && !prompt[2..].contains(&id("user")));
    assert!(media.iter().all(|item| prompt.iter().filter(|&&token| token == item.token).count() == item.rows));

    let (_folder, smolvlm) = checkpoint(&json!({"text_config": {"vocab_size": 49_280}}));
    let (chat, picture) = (Chat::load(&smolvlm, 49_280).unwrap(), medium(Modality::Image));
    let messages = [Message::new(Role::System, "Be brief."), Message::showing(vec![picture.clone()], "And this?")];
    assert!(chat.prompt(&messages, 100).unwrap().contains(&picture.token));
    let tool = Tool::new("f", "", Some(&json!({"properties": {"City": {"type": "string"}}}))).unwrap();
    chat.grammars.check(&[tool]).unwrap();
}

#[test]
fn random_weights_have_biases_where_the_published_ones_do() {
    let omni = omni();
    let (_folder, checkpoint) = checkpoint(&omni["config"]);
    let (tensors, shapes) = (Tensors::open(&checkpoint).unwrap(), omni["shapes"].as_object().unwrap());
    let matrices = shapes.iter().filter(|(_, shape)| shape.as_array().unwrap().len() == 2);
    let layers = matrices.filter_map(|(name, _)| name.strip_suffix(".weight"));
    // Tables of codes and positions are not read as layers.
    for layer in layers.filter(|layer| !layer.contains("embedding") && !layer.ends_with("pos_embed")) {
        let has_bias = tensors.linear(layer, 1, 1).unwrap().bias.is_some();
        assert_eq!(has_bias, shapes.contains_key(&format!("{layer}.bias")), "{layer}");
    }
    let began = std::time::Instant::now();
    let expert = |index| tensors.linear(&format!("{index}.up_proj"), 768, 2048).unwrap().values[1_500_000];
    let values: Vec<f32> = (0..100).map(expert).collect();
    println!("30B values would take {:.0?}", began.elapsed() * 191);
    assert!(values.windows(2).all(|pair| pair[0] != pair[1]));
}
