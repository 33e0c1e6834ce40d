use image::ImageFormat;

use super::*;
use crate::compute::{PageTable, Pages};
use crate::media::picture::tests::drawn;
use crate::models::encoder::tests::alone;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::llama::{self, Chat, Llama, Message};
use crate::models::parity::{cpu, distance, recorded, tokens};
use crate::models::tokens::TokenBatch;

#[test]
fn features_prompt_and_logits_equal_those_of_transformers() {
    let expected = recorded("sight");
    let checkpoint = Checkpoint::open(expected["model"].as_str().unwrap()).unwrap();
    let features: Vec<[f32; 8]> = serde_json::from_value(expected["features"].clone()).unwrap();
    let picture = drawn(512, 512, ImageFormat::Png, |x, y| match x.abs_diff(200).pow(2) + y.abs_diff(300).pow(2) {
        0..14_400 => [230, 20, 20],
        _ => [x / 8, 128 + y / 4, 255 - x / 4].map(|level| level as u8),
    });
    let b = &mut cpu();
    let llama = Llama::load(b, &checkpoint, Precision::F32).unwrap();
    let chat = Chat::load(&checkpoint, llama.config.vocabulary).unwrap();

    for (precision, feature_limit, logit_limit) in [(Precision::F32, 0.005, 0.03), (Precision::Int8, 0.1, 0.4)] {
        let tower = load(b, &checkpoint, precision);
        let seen = alone(&tower, b, picture.framed(tower.framing()).unwrap());
        let pairs = || features.iter().enumerate().flat_map(|(row, wanted)| wanted.iter().zip(seen.row(row)));
        let error = pairs().map(|(wanted, found)| (wanted - found).powi(2)).sum::<f32>();
        let error = (error / pairs().map(|(wanted, _)| wanted * wanted).sum::<f32>()).sqrt();

        let media = vec![seen];
        let message = Message::showing(media.clone(), expected["question"].as_str().unwrap());
        let prompt = chat.prompt(&[message], 128).unwrap();
        let marked: Vec<u32> =
            prompt.iter().map(|&token| if token < Embeddings::FIRST_TOKEN { token } else { 49_190 }).collect();
        assert_eq!(marked, tokens(&expected["prompt"]));

        // In chunks that cut the picture in two.
        let (mut kv, mut pages, mut table) = (b.kv(llama.kv_shape(), 4), Pages::new(4), PageTable::default());
        let mut scratch = llama::Scratch::default();
        for rows in [30, prompt.len() - 30] {
            pages.extend(&mut table, rows, |_, _| {}).unwrap();
            let mut step = TokenBatch::default();
            step.push(&prompt[..table.len()], rows, &media);
            step.layout.push(rows, &table);
            step.wanted.push(rows as u32 - 1);
            llama.forward(b, &step, &mut kv, &mut scratch);
        }
        let distance = distance(b, &scratch.logits, 0, &expected["first"]);
        println!("{precision:?}: features off by {error}, log-probabilities by {distance}");
        assert!(error < feature_limit && distance < logit_limit, "{precision:?}: {error}, {distance}");
    }
}

pub fn load<B: Backend>(b: &mut B, checkpoint: &Checkpoint, precision: Precision) -> Siglip<B> {
    let json = read_json(&checkpoint.file("config.json").unwrap()).unwrap();
    let width = llama::Config::from_json(&json).unwrap().width;
    Siglip::new(b, &json, &Tensors::open(checkpoint).unwrap(), precision, width).unwrap()
}
