//! Each stage against `transformers`, on the tiny checkpoint of `tests/fixtures/make_qwen3_omni.py`. Each stage is given
//! what ours made before it, so these are also checks from end to end.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::audio::AudioEncoder;
use super::code2wav::Code2wav;
use super::speech_tests::{ALONE, frames_of, load_talker, script, sound};
use super::talker::Talker;
use super::*;
use crate::compute::twins::{distance, values};
use crate::compute::{Backend, Cpu, Instrument, PageTable, Pages, Precision, SamplingParams};
use crate::media::{MODEL_RATE, Picture, Pixels, read_audio};
use crate::models::batch::{Batch, Model, Sequence, Status};
use crate::models::embeddings::{self, Embeddings};
use crate::models::encoder::tests::alone;
use crate::models::encoder::{Embedder, Slots};
use crate::models::files::Tensors;
use crate::models::files::read_json;
use crate::models::footprint::Footprint;
use crate::models::hub::Checkpoint;
use crate::models::llama::{self, Chat, Llama, Message, Role};
use crate::models::parity::{assert_batches, cpu, cuda, fixture, floats};
use crate::models::qwen3_vl::VisionEncoder;
use crate::models::roles::{Decoder as _, Prompt, VisionEncoder as _};
use crate::models::tokens::TokenBatch;

const CASES: [&str; 5] = ["text", "audio", "brief", "image", "video"];
const MAX_TOKENS: usize = 12;
const FRAMES: usize = 8;

fn expected(name: &str) -> Vec<f32> {
    floats("qwen3-omni/expected.bin", name)
}

fn whole_numbers(name: &str) -> Vec<u32> {
    expected(name).into_iter().map(|value| value as u32).collect()
}

fn pixels(name: &str, width: u32, height: u32) -> Vec<Pixels> {
    let levels: Vec<u8> = expected(name).into_iter().map(|level| level as u8).collect();
    levels
        .chunks((3 * width * height) as usize)
        .map(|rgb| Pixels { width, height, rgb: rgb.into(), slices: Vec::new() })
        .collect()
}

fn speech(name: &str) -> Vec<f32> {
    read_audio(&fixture(&format!("speech/{name}.flac")), MODEL_RATE).unwrap()
}

fn all_rows(media: &[Embeddings]) -> Vec<f32> {
    media.iter().flat_map(|item| (0..item.rows).flat_map(|row| item.row(row))).copied().collect()
}

struct Omni<B: Backend> {
    b: B,
    chat: Chat,
    hearing: AudioEncoder<B>,
    sight: VisionEncoder<B>,
    thinker: Llama<B>,
    talker: Talker<B>,
    code2wav: Code2wav<B>,
    tolerance: f32,
}

impl<B: Backend> Omni<B> {
    fn load(mut b: B, tolerance: f32) -> Self {
        let checkpoint = Checkpoint::open(fixture("qwen3-omni/checkpoint").to_str().unwrap()).unwrap();
        let (json, tensors) = (
            read_json::<Value>(&checkpoint.file("config.json").unwrap()).unwrap(),
            Tensors::open(&checkpoint).unwrap(),
        );
        let thinker = Llama::load(&mut b, &checkpoint, Precision::F32).unwrap();
        let chat = Chat::load(&checkpoint, thinker.config.vocabulary).unwrap();
        Self {
            hearing: AudioEncoder::new(&mut b, &json, &tensors, Precision::F32).unwrap(),
            sight: VisionEncoder::new(&mut b, &json, &tensors, Precision::F32, MAX_TOKENS).unwrap(),
            talker: load_talker(&mut b, false),
            code2wav: Code2wav::new(&mut b, &json, &tensors, Precision::F32).unwrap(),
            b,
            chat,
            thinker,
            tolerance,
        }
    }

    fn assert_close(&self, found: &[f32], name: &str) {
        let error = distance(found, &expected(name));
        println!("{name}: off by {error:.1e}");
        assert!(error < self.tolerance, "{name}: off by {error}");
    }

    fn hear(&mut self, case: &str, name: &str) -> Embeddings {
        let sounds = [alone(&self.hearing, &mut self.b, speech(name).into())];
        self.assert_close(&all_rows(&sounds), &format!("{case}.sound"));
        sounds[0].clone()
    }

    fn see(&mut self, case: &str, pairs: &[[&Pixels; 2]]) -> Vec<Embeddings> {
        let (tower, mut slots) = (&self.sight.0, Slots::default());
        let see = |&pair: &[&Pixels; 2]| {
            if pair[0] == pair[1] {
                return alone(&self.sight, &mut self.b, pair[0].clone());
            }
            let patches = tower.patches(pair);
            tower.embeddings(&patches, slots.encode_alone(&mut self.b, tower, &patches, &mut ()))
        };
        let media: Vec<Embeddings> = pairs.iter().map(see).collect();
        self.assert_close(&all_rows(&media), &format!("{case}.sight"));
        media
    }

    fn question(&mut self, case: &str) -> Message {
        let (media, text) = match case {
            "audio" => (vec![self.hear(case, "number")], ""),
            "brief" => (vec![self.hear(case, "no")], ""),
            "image" => (self.see(case, &[[&pixels("image.pixels", 128, 64)[0]; 2]]), "What?"),
            "video" => {
                let (frames, sound) = (pixels("video.pixels", 96, 64), self.hear(case, "france"));
                let frames = self.see(case, &[[&frames[0], &frames[1]], [&frames[2], &frames[3]]]);
                // A pair of frames lasts 0.8 s, and a second has 13 positions.
                (vec![Embeddings::video(&frames, 0.8 * 13.0, &[sound])], "What?")
            }
            _ => (Vec::new(), "What?"),
        };
        Message { media, ..Message::new(Role::User, text) }
    }

    /// Reads the prompt in chunks that cut through its media. Gives the reply too.
    fn think(&mut self, case: &str) -> (Prompt, Vec<u32>) {
        let earlier = [(Role::System, "Hi."), (Role::User, "A"), (Role::Assistant, "B")];
        let mut messages = Vec::from(earlier.map(|(role, text)| Message::new(role, text)));
        messages.push(self.question(case));
        let (prompt, media) = (self.chat.prompt(&messages, 200).unwrap(), messages[3].media.clone());
        let (b, thinker, reference) = (&mut self.b, &self.thinker, whole_numbers(&format!("{case}.tokens")));
        let (mut kv, mut pages, mut table) = (b.kv(thinker.kv_shape(), 8), Pages::new(8), PageTable::default());
        let (mut scratch, mut sampled) = (llama::Scratch::default(), crate::compute::Samples::default());
        let (mut tokens, mut logits, mut states) = (prompt.clone(), Vec::new(), Vec::new());
        while tokens.len() < prompt.len() + 6 {
            let (known, mut step) = (table.len(), TokenBatch::default());
            let rows = (tokens.len() - known).min(37);
            pages.extend(&mut table, rows, |_, _| {}).unwrap();
            step.push(&tokens[..known + rows], rows, &media);
            step.layout.push(rows, &table);
            step.wanted.extend((table.len() == tokens.len()).then_some(rows as u32 - 1));
            thinker.forward(b, &step, &mut kv, &mut scratch);
            states
                .extend(thinker.hidden_states(b, &step, &scratch).into_iter().map(|(row, state)| (known + row, state)));
            if !step.wanted.is_empty() {
                b.sample(&scratch.logits, [SamplingParams::default()].into_iter(), &mut sampled);
                logits.extend(values(b, &scratch.logits));
                tokens.push(sampled[0].token);
            }
        }
        let positions: Vec<f32> = embeddings::positions(&tokens[..tokens.len() - 1], &media).flatten().collect();
        assert!(distance(&positions, &expected(&format!("{case}.positions"))) < 1e-6, "{case}: {positions:?}");
        self.assert_close(&logits, &format!("{case}.logits"));
        let pads = ["<|audio_pad|>", "<|image_pad|>", "<|video_pad|>"].map(|pad| self.chat.encode(pad).unwrap()[0]);
        let masked = |tokens: &[u32]| -> Vec<_> {
            tokens
                .iter()
                .map(|token| (*token < Embeddings::FIRST_TOKEN && !pads.contains(token)).then_some(*token))
                .collect()
        };
        assert_eq!(masked(&tokens), masked(&reference), "{case}");

        let all_states = expected(&format!("{case}.states"));
        assert_eq!(states.len(), masked(&reference).iter().filter(|token| token.is_none()).count());
        for (place, state) in &states {
            assert!(
                distance(state, &all_states[place * state.len()..][..state.len()]) < self.tolerance,
                "{case}, {place}"
            );
        }
        // The reference never reads the last token that its thinker wrote.
        let reply = tokens[prompt.len()..tokens.len() - 1].to_vec();
        (Prompt { tokens: prompt, media, states }, reply)
    }

    /// The text comes a token at a time, and only when the talker has run out.
    fn talk(&mut self, case: &str) -> Vec<Vec<u32>> {
        let (asked, reply) = self.think(case);
        let Self { b, talker, .. } = self;
        let (mut sequence, mut memory) = (Sequence::default(), talker.memory(b, ALONE));
        let (mut text, mut logits) = (script(asked.into(), &reply).into_iter(), [Vec::<f32>::new(), Vec::new()]);
        while frames_of(&sequence.outputs).len() < FRAMES {
            let before = frames_of(&sequence.outputs).len();
            match talker.status(&sequence.state) {
                Status::Idle => match text.next() {
                    Some(input) => talker.push(&mut sequence, input),
                    None => break,
                },
                Status::NeedsCpu => talker.prepare(&mut sequence),
                Status::Ready => talker.step(b, Batch { ready: vec![&mut sequence], limits: ALONE }, &mut memory),
            }
            if frames_of(&sequence.outputs).len() > before {
                logits[0].extend(&values(b, &memory.logits()[0])[..64]);
                logits[1].extend(values(b, &memory.logits()[1]));
            }
        }
        let frames = frames_of(&sequence.outputs);
        assert_eq!(frames.concat(), whole_numbers(&format!("{case}.codes")), "{case}");
        let first = expected(&format!("{case}.talker_logits"));
        assert!(distance(&logits[0], &first[..first.len() - 64]) < self.tolerance, "{case}");
        self.assert_close(&logits[1], &format!("{case}.predictor_logits"));
        frames
    }

    fn assert_parity(mut self) {
        for case in CASES {
            let frames = self.talk(case);
            let samples = sound(&mut self.b, &self.code2wav, &frames, 3);
            self.b.synchronize().unwrap();
            self.assert_close(&samples, &format!("{case}.waveform"));
        }
    }
}

/// The caches are f16 here too, and the vocoder makes their rounding about ten times larger.
fn on_cpu() -> Omni<Cpu> {
    Omni::load(cpu(), 5e-3)
}

#[test]
fn every_stage_matches_on_the_cpu() {
    on_cpu().assert_parity();
}

#[test]
#[ignore = "needs a CUDA driver; tests/run qwen3-omni has one"]
fn every_stage_matches_on_a_gpu() {
    Omni::load(cuda(), 2e-2).assert_parity();
}

#[test]
fn pictures_and_speech_are_prepared_as_the_processor_prepares_them() {
    let omni = on_cpu();
    assert!(distance(&omni.hearing.0.features(&speech("number")), &expected("audio.mel")) < 1e-3);
    let framing = omni.sight.framing();
    // The processor gives a very narrow picture more tokens than its own limit. Here that one is squeezed.
    let longest = 32 * MAX_TOKENS as u32;
    for &[height, width, fitted_height, fitted_width] in whole_numbers("fitted").as_chunks().0 {
        assert_eq!(framing.fit(width, height), (fitted_width.min(longest), fitted_height.min(longest)));
    }
    let cat = Picture::open(std::fs::read(fixture("qwen3-omni/cat.png")).unwrap()).unwrap().framed(framing).unwrap();
    let reference = &pixels("image.pixels", 128, 64)[0];
    assert_eq!((cat.width, cat.height), (128, 64));
    assert!(cat.rgb.iter().zip(&*reference.rgb).all(|(own, other)| own.abs_diff(*other) <= 1));
}

#[test]
fn a_tokenizer_is_built_from_the_parts_that_are_published() {
    let folder = fixture("qwen3-omni/tokenizer");
    let tokenizer =
        crate::models::tokenizer::read_tokenizer(&Checkpoint::open(folder.to_str().unwrap()).unwrap()).unwrap();
    let expected: Value = read_json(&folder.join("expected.json")).unwrap();
    let found = tokenizer.encode(expected["text"].as_str().unwrap(), false).unwrap();
    assert_eq!(found.get_ids(), crate::models::parity::tokens(&expected["tokens"]));
    assert_eq!(tokenizer.decode(found.get_ids(), true).unwrap(), expected["decoded"]);
}

#[test]
fn replies_that_share_steps_say_what_they_would_alone() {
    assert_batched_equals_alone(on_cpu());
}

#[test]
#[ignore = "needs a CUDA driver; tests/run qwen3-omni has one"]
fn replies_that_share_steps_on_a_gpu_say_what_they_would_alone() {
    assert_batched_equals_alone(Omni::load(cuda(), 2e-2));
}

/// Their prompts have pictures and sounds, and their codes are drawn by chance.
fn assert_batched_equals_alone<B: Instrument>(mut omni: Omni<B>) {
    let replies = CASES.map(|case| omni.think(case)).map(|(asked, reply)| (Arc::new(asked), reply));
    let mut talker = load_talker(&mut omni.b, true);
    talker.settings.sampling.iter_mut().for_each(|sampling| sampling.temperature = 0.9);
    talker.settings.prefill_chunk = 1024;
    let inputs = |index: usize| {
        let (asked, reply) = &replies[index % CASES.len()];
        script(Arc::clone(asked), &reply[..5 - index % 3])
    };
    let codes = |chunks: &[_]| frames_of(chunks).concat().into_iter().map(|code| code as f32).collect();
    assert_batches(&mut omni.b, &talker, inputs, codes, 0.0);
}

#[test]
fn the_tensors_that_are_loaded_are_those_of_the_full_size_model() {
    let file = std::fs::File::open(fixture("qwen3-omni/full-size.json.gz")).unwrap();
    let mut listing: Value =
        serde_json::from_reader(std::io::BufReader::new(flate2::read::GzDecoder::new(file))).unwrap();
    let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(listing["shapes"].take()).unwrap();
    let json = &listing["config"];
    let footprint = |precision| {
        Footprint::of(|b, tensors| {
            AudioEncoder::new(b, json, tensors, precision)?;
            VisionEncoder::new(b, json, tensors, precision, 256)?;
            Llama::new(b, llama::Config::from_json(json)?, tensors, precision)?;
            let settings = talker::Settings { voices: Vec::new(), ..trial::talker_settings("") };
            Talker::new(b, json, tensors, precision, settings, Arc::new(|_| Ok(Vec::new())))?;
            Code2wav::new(b, json, tensors, Precision::F32)
        })
        .unwrap()
    };
    let mut loaded = footprint(Precision::Int8).shapes;
    // A linear layer's bias is loaded if there is one.
    loaded.retain(|name, _| shapes.contains_key(name) || !name.ends_with(".bias"));
    let differing = loaded.iter().chain(&shapes).find(|(name, _)| loaded.get(*name) != shapes.get(*name));
    assert_eq!((differing, shapes.len()), (None, 28_010));
    let gigabytes =
        [Precision::Int8, Precision::F32].map(|precision| (footprint(precision).bytes(true) / 1e8).round() / 10.0);
    assert_eq!(gigabytes, [37.3, 71.4]);
}
