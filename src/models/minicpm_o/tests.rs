//! Against what `tests/fixtures/make_minicpm_o.py` recorded.

use serde_json::Value;

use super::entry::dialogue;
use super::history::{Cut, History};
use super::{audio, vision};
use crate::compute::twins::values;
use crate::compute::{Backend, Instrument};
use crate::config::{self, Config};
use crate::media::{Framing, Picture, Pixels};
use crate::models::architecture::Source;
use crate::models::batch::{self, Batch, Limits, Model, Sequence, Status};
use crate::models::duplex_checks::{self, assert_batches_of, assert_near, assert_one_step_of, assert_reads_all, list};
use crate::models::embeddings::{Embeddings, Modality};
use crate::models::encoder::MediaEncoder;
use crate::models::files::{Tensors, read_json};
use crate::models::footprint::Footprint;
use crate::models::hub::Checkpoint;
use crate::models::llama::{self, Chat, Llama, Message};
use crate::models::parity::{self, cpu, cuda, fixture, floats};
use crate::models::roles::{DuplexUnit, Opening, Turn, VisionEncoder, Window};
use crate::models::tokens::TokenBatch;

const ARRAYS: &str = "minicpm-o/expected.safetensors";
const LISTS: &str = "minicpm-o/expected.json";
const ONE: Limits = Limits { batch: 1, is_shared: false };

struct Tiny(Checkpoint, Value, Config);

impl Tiny {
    fn new() -> Self {
        let mut config = duplex_checks::settings();
        (config.thinker.context_tokens, config.sight.picture_tokens) =
            (2048.try_into().unwrap(), 18.try_into().unwrap());
        let checkpoint = Checkpoint::open(fixture("minicpm-o").to_str().unwrap()).unwrap();
        Self(checkpoint, read_json(&fixture("minicpm-o/config.json")).unwrap(), config)
    }

    fn source(&self) -> Source<'_> {
        Source { checkpoint: &self.0, json: &self.1, config: &self.2 }
    }

    fn sight<B: Backend>(&self, b: &mut B) -> MediaEncoder<vision::Tower<B>> {
        MediaEncoder(vision::Tower::new(b, self.source(), &Tensors::open(&self.0).unwrap()).unwrap())
    }

    fn hearing<B: Backend>(&self, b: &mut B) -> MediaEncoder<audio::Tower<B>> {
        MediaEncoder(audio::Tower::new(b, self.source(), &Tensors::open(&self.0).unwrap()).unwrap())
    }
}

fn speech(count: usize) -> Vec<f32> {
    let mut samples = duplex_checks::speech(0, count);
    samples.iter_mut().skip(7 * 16_000).for_each(|sample| *sample /= 64.0);
    samples
}

/// A wide picture, and a tall one with two slices, as the reference scaled them.
fn pictures() -> [Pixels; 2] {
    let sizes: Vec<Vec<[u32; 2]>> = list(LISTS, "sizes");
    [0, 1].map(|index| {
        let mut parts = sizes[index].iter().enumerate().map(|(part, &[width, height])| {
            let rgb = floats(ARRAYS, &format!("pixels.{index}.{part}")).into_iter().map(|level| level as u8).collect();
            Pixels { width, height, rgb, slices: Vec::new() }
        });
        let whole = parts.next().unwrap();
        Pixels { slices: parts.map(|own| vec![own]).collect(), ..whole }
    })
}

fn flat(all: &[Embeddings]) -> Vec<f32> {
    all.iter().flat_map(|own| (0..own.rows).flat_map(|row| own.row(row))).copied().collect()
}

fn every_eighth(values: &[f32]) -> Vec<f32> {
    values.iter().step_by(8).copied().collect()
}

fn encode<B: Backend, M: Model<B>>(b: &mut B, model: &M, inputs: Vec<M::Input>) -> Vec<M::Output> {
    let mut memory = model.memory(b, ONE);
    batch::run(model, b, (&mut memory, ONE), vec![inputs]).unwrap().remove(0)
}

/// Of each four, the first has no picture, and the last a sliced one and a mosaic.
fn units<B: Backend>(b: &mut B, tiny: &Tiny, opening: Opening, samples: &[f32]) -> Vec<DuplexUnit> {
    let ([wide, tall], sight) = (pictures(), tiny.sight(b));
    let seen = encode(b, &sight, vec![wide, Pixels { slices: Vec::new(), ..tall.clone() }, tall]);
    let (mut opening, forced) = (Some(opening), list::<Vec<usize>>(LISTS, "forced"));
    let unit = |(index, samples): (usize, &[f32])| DuplexUnit {
        opening: opening.take(),
        samples: samples.into(),
        pictures: [&[][..], &[0], &[1], &[2, 0]][index % 4].iter().map(|&own| seen[own].clone()).collect(),
        must_listen: forced.contains(&index),
        temperature: Some(0.0),
        ..DuplexUnit::default()
    };
    samples.chunks(16_000).enumerate().map(unit).collect()
}

fn assert_encoders<B: Instrument>(b: &mut B, tolerance: f32) {
    let tiny = Tiny::new();
    let (sight, hearing) = (tiny.sight(b), tiny.hearing(b));
    for (index, seen) in encode(b, &sight, pictures().into()).into_iter().enumerate() {
        assert_near("a picture", &flat(&[seen]), &floats(ARRAYS, &format!("seen.{index}")), tolerance);
    }
    let heard = flat(&encode(b, &hearing, vec![speech(521_130).into()]));
    assert_near("a recording", &every_eighth(&heard), &floats(ARRAYS, "recording"), tolerance);
    parity::assert_batches(b, &sight, |index| vec![pictures()[index % 2].clone()], flat, tolerance);
    let lengths = [0, 700, 16_000, 16_500, 17_700, 30_001, 9000, 48_000];
    parity::assert_batches(b, &hearing, |index| vec![speech(lengths[index]).into()], flat, tolerance);
}

fn assert_loop<B: Backend>(b: &mut B, tolerance: f32) {
    let (tiny, sizes) = (Tiny::new(), list::<Value>(LISTS, "windows"));
    let size = |name: &str, index: usize| sizes[name][index].as_u64().unwrap() as usize;
    let model = dialogue(b, tiny.source()).unwrap();
    let mut memory = model.memory(b, ONE);
    for (name, window) in [
        ("off", Window::Off),
        ("basic", Window::Basic { high: size("basic", 0), low: size("basic", 1) }),
        ("context", Window::Context { units: size("context", 0), tokens: size("context", 1) }),
    ] {
        let opening = Opening { instructions: list(LISTS, "instructions"), window, ..Opening::default() };
        let (mut own, mut heard, mut logits, mut written) = (Sequence::default(), Vec::new(), Vec::new(), Vec::new());
        for unit in units(b, &tiny, opening, &speech(40 * 16_000)) {
            model.push(&mut own, unit);
            model.prepare(&mut own);
            let mut tokens = Vec::new();
            while model.status(&own.state) == Status::Ready {
                model.step(b, Batch { ready: vec![&mut own], limits: ONE }, &mut memory);
                b.synchronize().unwrap();
                let Some(&token) = own.state.pending.first() else { continue };
                if tokens.is_empty() {
                    heard.extend(values(b, memory.streams.heard()));
                    logits.extend(values(b, &memory.tensors.thinker.logits));
                }
                tokens.push(token);
            }
            written.push(tokens);
        }
        assert_near("the stream", &every_eighth(&heard), &floats(ARRAYS, "heard"), tolerance);
        assert_eq!(written, list::<Vec<Vec<u32>>>(LISTS, name), "with the window {name}");
        assert_near(name, &logits, &floats(ARRAYS, &format!("{name}.logits")), tolerance);
        assert!(own.outputs.iter().all(|frame| frame.turn != Turn::Listening || frame.text.is_empty()));
        model.close(own.state, &mut memory);
    }
}

fn assert_conversations_batch<B: Backend>(b: &mut B, count: usize) {
    let tiny = Tiny::new();
    let (model, all) = (dialogue(b, tiny.source()).unwrap(), units(b, &tiny, Opening::default(), &speech(20 * 16_000)));
    let windows = [Window::Context { units: 2, tokens: 9 }, Window::Basic { high: 150, low: 100 }];
    let inputs = |opening, index: usize| {
        let mut own = all[index..2 * index + count].to_vec();
        own[0].opening = Some(Opening { window: windows[index % 2], ..opening });
        own
    };
    assert_batches_of(b, &model, inputs, 0.0);
}

#[test]
fn the_encoders_agree_with_openbmbs_and_batch() {
    assert_encoders(&mut cpu(), 1e-3);
}

#[test]
fn forty_units_agree_with_the_reference_under_each_window() {
    assert_loop(&mut cpu(), 1e-3);
}

#[test]
fn conversations_give_together_what_each_gives_alone() {
    assert_conversations_batch(&mut cpu(), 10);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run minicpm-o has one"]
fn on_cuda() {
    let (b, mut tiny) = (&mut cuda(), Tiny::new());
    assert_encoders(b, 3e-3);
    assert_loop(b, 3e-3);
    assert_conversations_batch(b, 4);
    // Each of these units has a picture, and the last moves the window.
    (tiny.2.compute.weights, tiny.2.thinker.background_chunk) = (config::Precision::Int8, 1024.try_into().unwrap());
    let opening = Opening { window: Window::Context { units: 2, tokens: 9 }, ..Opening::default() };
    let (model, all) = (dialogue(b, tiny.source()).unwrap(), units(b, &tiny, opening, &speech(8 * 16_000)));
    let listening = Vec::from_iter(all.into_iter().map(|unit| DuplexUnit { must_listen: true, ..unit }));
    assert_one_step_of(b, &model, &listening, 16);
}

#[test]
fn pictures_are_scaled_and_sliced_as_openbmbs_are() {
    type Slicing = ([u32; 3], [u32; 2], Vec<Vec<[u32; 2]>>);
    let size = |own: &Pixels| [own.width, own.height];
    for ([width, height, slices], whole, parts) in list::<Vec<Slicing>>(LISTS, "slicings") {
        let picture = crate::media::picture::tests::drawn(width, height, image::ImageFormat::Png, |_, _| [0; 3]);
        let found = picture.framed(Framing::Sliced { step: 14, side: 448, slices }).unwrap();
        let found_parts = Vec::from_iter(found.slices.iter().map(|row| Vec::from_iter(row.iter().map(size))));
        assert_eq!((size(&found), found_parts), (whole, parts), "{width} by {height}");
    }
    let picture = Picture::open(std::fs::read(fixture("minicpm-o/tall.png")).unwrap()).unwrap();
    let found = picture.framed(Tiny::new().sight(&mut cpu()).framing()).unwrap();
    let levels = |own: &Pixels| {
        Vec::from_iter(
            [own]
                .into_iter()
                .chain(own.slices.iter().flatten())
                .flat_map(|own| own.rgb.iter().map(|&own| f32::from(own))),
        )
    };
    assert_near("its pixels", &levels(&found), &levels(&pictures()[1]), 2.0 / 255.0);
}

#[test]
fn an_ordinary_prompt_has_its_marks_around_pictures_slices_and_sound() {
    let tiny = Tiny::new();
    let chat = Chat::load(&tiny.0, llama::Config::from_json(&tiny.1).unwrap().vocabulary).unwrap();
    let media = [(Modality::Sliced { each: 2, across: 2 }, 10), (Modality::Sound, 3)]
        .map(|(modality, rows)| Embeddings::of(modality, Vec::from_iter((0..rows).map(|row| row as f32)), rows));
    let prompt = chat.prompt(&[Message::showing(media.to_vec(), "Why <image>?")], 200).unwrap();
    let spell = |&token: &u32| chat.tokenizer().id_to_token(token).unwrap_or("#".into());
    let slices = "<slice>##</slice>".repeat(2);
    assert_eq!(
        String::from_iter(prompt.iter().map(spell)),
        format!(
            "<|im_start|>userĊ<image>##</image>{slices}Ċ{slices}<|audio_start|>###<|audio_end|>WhyĠ<image>?<|im_end|>Ċ\
            <|im_start|>assistantĊ"
        )
    );
    let mut batch = TokenBatch::default();
    batch.push(&prompt, prompt.len(), &media);
    let rows = Vec::from_iter(batch.media_rows().map(|(_, row)| row[0] as u8));
    assert_eq!(rows, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2]);
    let positions = crate::models::embeddings::positions(&prompt, &media);
    assert!(positions.enumerate().all(|(place, own)| own == [place as f32; 3]));
}

#[test]
fn a_window_keeps_within_a_small_context_for_ever_and_without_one_that_fills() {
    let tiny = Tiny::new();
    let vocabulary = dialogue(&mut cpu(), tiny.source()).unwrap().vocabulary;
    let windows = [Window::Off, Window::Basic { high: 8000, low: 6000 }, Window::Context { units: 24, tokens: 500 }];
    let lasted = windows.map(|window| {
        let (mut history, mut len, mut random) = (History::new(vec![1; 30], window), 30, fastrand::Rng::with_seed(1));
        (0..3600).position(|_| {
            let (input, written) = (11 + 66 * random.usize(..3), random.usize(1..=20));
            let Ok(cut) = history.begin_unit(input, 1000, &vocabulary) else { return true };
            if let Some(Cut { first, distance, changed }) = cut {
                assert!(distance > 0 && first < len - 2 && first - distance == changed.end);
                len -= distance;
            }
            history.end_unit(written, Vec::from_iter((1..written).map(|_| random.u32(..99))));
            len += input + written + 1;
            assert!(len <= 1000);
            false
        })
    });
    assert!(matches!(lasted, [Some(5..20), None, None]), "{lasted:?}");
}

/// The list has no tensor of the talker, whose names start with `tts.`.
#[test]
fn at_full_size_every_tensor_of_the_thinker_and_its_encoders_is_read() {
    let tiny = Tiny::new();
    let json: Value = read_json(&fixture("minicpm-o/full-size.json")).unwrap();
    let source = Source { json: &json, config: &Config::default(), ..tiny.source() };
    let mut found = Footprint::of(|b, tensors| {
        audio::Tower::new(b, source, tensors)?;
        vision::Tower::new(b, source, tensors)?;
        Llama::new(b, llama::Config::from_json(&json)?, tensors, source.precision())
    })
    .unwrap();
    // A layer is given a bias if the checkpoint has one.
    let is_unbiased = |name: &str| name.starts_with("llm.") || (name.starts_with("apm.") && name.contains("k_proj"));
    found.shapes.retain(|name, _| !(name.ends_with(".bias") && is_unbiased(name)));
    assert_reads_all(&found, "minicpm-o/tensors.json", &[]);
    println!("its weights take {:.1} GB", found.bytes(true) / 1e9);
}
