use std::sync::Arc;

use super::program::Memory;
use super::untrained::TINY;
use super::*;
use crate::compute::{Cpu, Instrument};
use crate::config;
use crate::models::batch::{Limits, Model, run, run_while};
use crate::models::parity::{assert_batches, cpu, cuda, floats};
use crate::models::roles::{Clause, Delivery, Speech, Talker as _, Text, WordMark};
use crate::models::tts::{Codes, Talker};

const MODEL: &str = "onnx-community/Kokoro-82M-v1.0-ONNX";
/// As `tests/fixtures/make_kokoro.py` has them.
const CLAUSES: [(&str, &str); 2] =
    [("short", "hˈI ðˈɛɹ."), ("long", "ðə kˈæpəTᵊl ʌv fɹˈæns ɪz pˈɛɹɪs, ænd ɪt stˈændz ˌɔn ɐ ɹˈɪvəɹ.")];
const WHOLE: Limits = Limits { batch: 8, is_shared: false };

type Models<B> = (Talker<B, Arc<Kokoro<B>>>, Vocoder<B>);

fn recorded(clause: &str, name: &str) -> Vec<f32> {
    floats("kokoro.safetensors", &format!("{clause}.{name}"))
}

/// How far the difference is below what is expected.
fn decibels(what: &str, found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len(), "{what}");
    let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let decibels = 10.0 * (expected.iter().map(|value| value * value).sum::<f32>() / error).log10();
    println!("{what}: the difference is {decibels:.0} dB down");
    decibels
}

#[test]
fn durations_curves_and_sound_equal_those_of_onnxruntime() {
    let (b, folder) = (&mut cpu(), tempfile::tempdir().unwrap());
    let voices = CLAUSES.map(|(clause, _)| {
        let path = folder.path().join(format!("{clause}.bin"));
        std::fs::write(&path, Vec::from_iter(recorded(clause, "style").into_iter().flat_map(f32::to_le_bytes)))
            .unwrap();
        path.to_str().unwrap().into()
    });
    let kokoro = Kokoro::load(b, &Checkpoint::open(MODEL).unwrap(), &voices, Precision::Int16).unwrap();
    let [mut short, long] = [0, 1].map(|voice| {
        let (clause, letters) = CLAUSES[voice];
        let frames = kokoro.frames(b, voice, letters);
        let durations = Vec::from_iter(frames.tokens.chunk_by(|a, b| a == b).map(|own| own.len() as f32));
        assert_eq!(durations, recorded(clause, "durations"));
        for (curve, name) in ["pitch", "energy"].into_iter().enumerate() {
            let found = Vec::from_iter(frames.curves.iter().map(|both| both[curve]));
            assert!(decibels(name, &found, &recorded(clause, name)) > 50.0);
        }
        frames
    });

    let (Decoder { excitation, program, .. }, pitch) = (&kokoro.decoder, recorded("short", "pitch"));
    // onnxruntime adds up phases of thousands of turns in f32.
    assert!(decibels("excitation", &excitation.sound(&pitch, 0.0), &recorded("short", "excitation")) > 40.0);
    short.curves = pitch.into_iter().zip(recorded("short", "energy")).map(Into::into).collect();
    let pass = kokoro.decoder.pass(&short, signal::spectrogram(&recorded("short", "noisy_excitation")));
    assert!(decibels("sound", &signal::sound(&program.run(b, pass)), &recorded("short", "sound")) > 50.0);

    // With nothing pinned, the phases differ.
    let sound = signal::sound(&program.run(b, kokoro.decoder_pass(&long)));
    let loudness = sound.chunks(600).map(|frame| (frame.iter().map(|value| value * value).sum::<f32>() / 600.0).sqrt());
    assert!(decibels("loudness", &Vec::from_iter(loudness), &recorded("long", "loudness")) > 20.0);
}

fn tiny<B: Backend>(b: &mut B) -> Models<B> {
    let kokoro = Arc::new(Kokoro::untrained(b, &TINY, &["af_a".into(), "bm_b".into()], Precision::F32).unwrap());
    (Talker::new(Arc::clone(&kokoro), &config::Talker::default()), Vocoder::new(kokoro, &config::Code2wav::default()))
}

fn reply(text: &str, voice: usize, speed: f32) -> Vec<Text> {
    vec![Text::Start(Delivery { voice, speed }, Arc::default()), Text::Piece(text.into()), Text::End]
}

fn alone<B: Backend, M: Model<B>>(b: &mut B, model: &M, inputs: Vec<M::Input>) -> Vec<M::Output> {
    let memory = &mut model.memory(b, WHOLE);
    run(model, b, (memory, WHOLE), vec![inputs]).unwrap().swap_remove(0)
}

fn samples(speech: &[Speech]) -> Vec<f32> {
    speech.iter().flat_map(|part| if let Speech::Audio(samples) = part { &samples[..] } else { &[] }).copied().collect()
}

fn assert_both_batch<B: Instrument>(b: &mut B, texts: [&str; 8]) {
    let (talker, vocoder) = tiny(b);
    let inputs = |index: usize| reply(texts[index], index % 2, [1.0, 1.0, 2.0][index % 3]);
    let numbers = |Codes { frames, .. }: &Codes<Frames>| {
        let curves = frames.curves.iter().flat_map(|[pitch, energy]| [pitch / 100.0, *energy]);
        Vec::from_iter(curves.chain(frames.text.iter().copied()))
    };
    // A reply with nothing to say has only the last zero.
    assert_batches(b, &talker, inputs, |codes| codes.iter().flat_map(numbers).chain([0.0]).collect(), 0.01);
    let codes = Vec::from_iter((0..8).map(|index| alone(b, &talker, inputs(index))));
    assert_batches(b, &vocoder, |index| codes[index].clone(), |speech| [samples(speech), vec![0.0]].concat(), 0.01);
}

#[test]
fn a_batch_of_clauses_equals_each_alone() {
    let texts =
        ["Yes.", "No, not now.", "That depends on the weather.", "🙂", "Well, I see.", "Hi!", "Ten. Go.", "Why not?"];
    assert_both_batch(&mut cpu(), texts);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run kokoro has one"]
fn a_batch_of_clauses_on_a_gpu_equals_each_alone_and_takes_the_launches_of_one() {
    assert_both_batch(&mut cuda(), ["Hi.", "I like it a lot.", "Yes.", "Go!", "I see.", "Ah.", "Why?", "Eh."]);
}

#[test]
fn passes_that_pause_within_their_layers_equal_whole_ones() {
    fn in_short_steps<M: Model<Cpu, Memory = Memory<Cpu>>>(
        model: &M,
        inputs: Vec<Vec<M::Input>>,
    ) -> Vec<Vec<M::Output>> {
        let (mut memory, mut steps) = (Memory::default(), 0);
        memory.step_flops = Some(20_000);
        let count = |_: &mut Cpu| {
            steps += 1;
            true
        };
        let outputs = run_while(model, &mut cpu(), (&mut memory, WHOLE), inputs, count).unwrap();
        assert!(steps > 100, "{steps} steps");
        outputs
    }

    let cpu = &mut cpu();
    let (talker, vocoder) = tiny(cpu);
    let replies = vec![reply("One, two. Three.", 0, 1.0), reply("A longer clause.", 1, 1.0)];
    let codes = Vec::from_iter(replies.iter().map(|inputs| alone(cpu, &talker, inputs.clone())));
    assert!(in_short_steps(&talker, replies) == codes);
    let speech = Vec::from_iter(codes.iter().map(|own| alone(cpu, &vocoder, own.clone())));
    assert!(in_short_steps(&vocoder, codes) == speech);
}

#[test]
fn clauses_add_up_to_their_reply_even_those_that_are_said_in_parts() {
    let cpu = &mut cpu();
    let (mut talker, vocoder) = tiny(cpu);
    talker.options.is_one_clause = true;
    let many = "It costs $777,777,777.77, or so. ".repeat(6);
    for (text, speed, words) in [(&many[..], 1.0, 30), (&"7".repeat(150), 1.0, 1), (&"ba".repeat(30), 0.25, 1)] {
        let codes = alone(cpu, &talker, reply(text, 0, speed));
        assert!(codes.len() > 1 && codes.iter().all(|own| own.frames.text.len() <= 512 * TINY.hidden), "{text}");
        let (mut said, mut marks, speech) = (String::new(), 0, alone(cpu, &vocoder, codes));
        for own in speech.chunk_by(|_, next| matches!(next, Speech::Audio(_))) {
            let Speech::Clause(clause) = &own[0] else { panic!("sound comes before its clause") };
            assert!(clause.samples > 0 && clause.samples == samples(own).len());
            assert!(clause.words.iter().map(|word| word.sample_end).chain([clause.samples]).is_sorted());
            assert!(clause.words.iter().all(|word| clause.text.is_char_boundary(word.text_end)));
            (said, marks) = (said + &clause.text, marks + clause.words.len());
        }
        assert_eq!((&said[..], marks), (text, words));
    }
}

#[test]
fn silence_is_cut_to_the_pause_that_a_mark_calls_for() {
    let sound = [vec![0.001; 9000], vec![0.5; 3000], vec![0.0; 12_000]].concat();
    for (mark, pause) in [(Some('.'), 8400), (Some(','), 4800), (None, 720)] {
        let words = [10_000, 20_000].map(|sample_end| WordMark { text_end: 0, sample_end });
        let mut clause = Clause { words: words.into(), ..Clause::default() };
        assert_eq!(vocoder::trim(&mut clause, &sound, mark), &sound[9000 - 360..12_000 + pause]);
        assert_eq!(
            [clause.words[0].sample_end, clause.words[1].sample_end, clause.samples],
            [1360, 3360, 3360 + pause]
        );
    }
}

#[test]
fn a_voice_has_the_language_of_its_first_letter_and_a_style_for_each_length() {
    let language = |name| Speaker::new(name, Vec::new()).map(|speaker| speaker.voice.language.unwrap());
    let names = ["af_heart", "x/bm_george.BIN", "ef_dora", "ff_siwis", "hf_alpha", "if_sara", "pm_alex", "polly.bin"];
    assert_eq!(names.map(|name| language(name).unwrap()), ["en", "en", "es", "fr", "hi", "it", "pt", "en"]);
    assert!(language("zf_xiaoni").unwrap_err().to_string().contains("Mandarin"));
    assert_eq!(tiny(&mut cpu()).0.voices()[1].name, "bm_b");

    let speaker = Speaker::new("a", vec![vec![1.0, 2.0], vec![3.0, 4.0]]).unwrap();
    let styles = [0, 1, 2, 600].map(|letters| speaker.styles(letters)).map(|(a, b)| [a[0], b[0]]);
    assert_eq!(styles, [[1.0, 2.0], [1.0, 2.0], [3.0, 4.0], [3.0, 4.0]]);
}
