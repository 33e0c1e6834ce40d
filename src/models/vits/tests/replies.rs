//! The talker and the vocoder, as a worker drives them.

use std::sync::Arc;
use std::time::Duration;

use super::super::voices::Speaker;
use super::*;
use crate::compute::Instrument;
use crate::config;
use crate::models::batch::{Batch, Limits, Model, Sequence, Status, run};
use crate::models::parity::assert_batches;
use crate::models::roles::{Clause, Delivery, Speech, Talker as _, Text, WordMark};

const WHOLE: Limits = Limits { batch: 8, is_shared: false };
const SHARED: Limits = Limits { batch: 8, is_shared: true };
const GPU_TOLERANCE: f32 = 0.01;
const REPLY: &str = "Well, here it is.\n```\nlet x = 1;\n```\n🙂\nThat was all that I had to say about it. ";

fn models<B: Backend>(voices: Voices<B>) -> (Talker<B>, Vocoder<B>) {
    let mut talker = Talker::new(Arc::clone(&voices), &config::Talker::default());
    talker.options.seed = Some(1);
    (talker, Vocoder::new(voices, &config::Code2wav::default()))
}

fn real(cpu: &mut Cpu, names: &[&str]) -> (Talker<Cpu>, Vocoder<Cpu>) {
    let names: Vec<String> = names.iter().map(|&name| name.into()).collect();
    models(load_voices(cpu, &Checkpoint::open("rhasspy/piper-voices").unwrap(), &names, Precision::F32).unwrap())
}

fn tiny<B: Backend>(b: &mut B) -> (Talker<B>, Vocoder<B>) {
    models([Speaker::new("tiny", Vits::untrained(b, true, Precision::F32).unwrap(), 1.0).unwrap()].into())
}

fn start(voice: usize, speed: f32) -> Text {
    Text::Start(Delivery { voice, speed }, Arc::default())
}

fn reply(text: &str, voice: usize, speed: f32) -> Vec<Text> {
    let pieces = text.split_inclusive(' ').map(|piece| Text::Piece(piece.into()));
    [start(voice, speed)].into_iter().chain(pieces).chain([Text::End]).collect()
}

fn alone<B: Backend, M: Model<B>>(b: &mut B, model: &M, limits: Limits, inputs: Vec<M::Input>) -> Vec<M::Output> {
    let memory = &mut model.memory(b, limits);
    run(model, b, (memory, limits), vec![inputs]).unwrap().swap_remove(0)
}

/// Each clause, with its chunks.
fn by_clause(speech: Vec<Speech>) -> Vec<(Clause, Vec<Vec<f32>>)> {
    let mut clauses = Vec::new();
    for part in speech {
        match part {
            Speech::Clause(clause) => clauses.push((clause, Vec::new())),
            Speech::Audio(samples) => clauses.last_mut().unwrap().1.push(samples),
        }
    }
    clauses
}

#[test]
fn a_replys_clauses_add_up_to_its_text_and_its_chunks_to_their_clauses() {
    let cpu = &mut cpu();
    let (mut talker, vocoder) = real(cpu, &["en_US-ljspeech-medium"]);
    let say = |cpu: &mut Cpu, talker: &Talker<Cpu>| {
        let codes = alone(cpu, talker, SHARED, reply(REPLY, 0, 1.0));
        by_clause(alone(cpu, &vocoder, SHARED, codes))
    };
    let live = say(cpu, &talker);
    assert_eq!(live.iter().map(|(clause, _)| clause.text.as_str()).collect::<String>(), REPLY);
    for (clause, chunks) in &live {
        let is_spoken = ["Well", "here", "That"].iter().any(|word| clause.text.contains(word));
        assert_eq!([clause.words.is_empty(), chunks.is_empty()], [!is_spoken; 2], "{:?}", clause.text);
        assert_eq!(chunks.concat().len(), clause.samples);
        assert!(clause.words.iter().map(|word| word.sample_end).chain([clause.samples]).is_sorted());
    }
    // 320 ms are 28 frames, and 640 ms are 56.
    let last = live.iter().rfind(|(_, chunks)| !chunks.is_empty()).unwrap();
    assert!(live[0].1[0].len() <= 35 * 256 && last.1[0].len() == 56 * 256);

    talker.options.keeps_silence = true;
    let recorded = say(cpu, &talker);
    let (whole, cut) = (recorded[0].1.concat(), live[0].1.concat());
    assert!(whole.len() > cut.len() && whole.ends_with(&cut) && recorded[1..] == live[1..]);

    talker.options.is_one_clause = true;
    let inputs = vec![start(0, 1.0), Text::Piece("One, two. Three.".into()), Text::End];
    assert_eq!(
        alone(cpu, &talker, WHOLE, inputs).iter().map(|codes| codes.clause.words.len()).collect::<Vec<_>>(),
        [3]
    );
}

#[test]
fn a_reply_starts_with_its_first_sound_and_its_words_move_up() {
    let (_, vocoder) = tiny(&mut cpu());
    let clause = |sample_end, samples| Clause {
        words: vec![WordMark { text_end: 6, sample_end }],
        samples,
        ..Clause::default()
    };
    let sequence = &mut Sequence::default();
    vocoder.push(sequence, Codes { clause: clause(900, 1000), frames: vec![0.0; 3 * 20], voice: 0, opens_reply: true });
    for chunk in [vec![0.001; 300], [vec![0.0; 128], vec![0.5; 372]].concat(), vec![0.0; 200]] {
        super::super::vocoder::pass_on(sequence, 1, chunk);
    }
    assert_eq!(
        sequence.outputs,
        [Speech::Clause(clause(472, 572)), Speech::Audio(vec![0.5; 372]), Speech::Audio(vec![0.0; 200])]
    );
    assert_eq!(vocoder.status(&sequence.state), Status::Idle);
}

#[test]
fn only_complete_clauses_are_work_and_a_backlog() {
    let cpu = &mut cpu();
    let ((talker, vocoder), talking) = (tiny(cpu), &mut Sequence::default());
    let standing = |state: &_| (talker.status(state), talker.backlog(state));
    talker.push(talking, start(0, 1.0));
    talker.push(talking, Text::Piece("```\ncode\n```\nGood".into()));
    assert!(standing(&talking.state) == (Status::Idle, Duration::ZERO) && !talking.outputs.is_empty());
    talking.outputs.clear();
    talker.push(talking, Text::Piece(" day, and".into()));
    assert_eq!(standing(&talking.state), (Status::NeedsCpu, Duration::from_millis(45) * "\nGood day,".len() as u32));
    talker.prepare(talking);
    let scratch = &mut talker.memory(cpu, WHOLE);
    while talker.status(&talking.state) == Status::Ready {
        talker.step(cpu, Batch { ready: vec![talking], limits: WHOLE }, scratch);
    }
    assert_eq!(standing(&talking.state), (Status::Idle, Duration::ZERO));

    let (codes, sounding) = (talking.outputs.remove(0), &mut Sequence::default());
    let length = Duration::from_secs(codes.clause.samples as u64) / 22_050;
    (0..2).for_each(|_| vocoder.push(sounding, codes.clone()));
    assert!(vocoder.backlog(&sounding.state) == 2 * length && !length.is_zero());
    vocoder.step(cpu, Batch { ready: vec![sounding], limits: WHOLE }, scratch);
    assert_eq!(vocoder.backlog(&sounding.state), length);

    assert!(run(&talker, cpu, (scratch, WHOLE), vec![reply("Hello.", 1, 1.0)]).is_err());
}

#[test]
fn random_voices_read_no_file_and_speak_about_fourteen_letters_a_second() {
    let (cpu, folder) = (&mut cpu(), tempfile::tempdir().unwrap());
    let mut checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    checkpoint.is_random = true;
    let (talker, vocoder) = models(load_voices(cpu, &checkpoint, &["a/b.onnx".into()], Precision::F32).unwrap());
    assert_eq!(talker.voices()[0].name, "b");
    let text = "The capital of France is Paris, and it stands on a river that runs through the middle of the city.";
    let codes = alone(cpu, &talker, WHOLE, reply(text, 0, 1.0));
    let seconds = codes.iter().map(|codes| codes.clause.samples).sum::<usize>() as f32 / 22_050.0;
    let letters = text.matches(char::is_alphabetic).count() as f32 / seconds;
    println!("{letters:.1} letters a second");
    assert!((13.0..15.0).contains(&letters));
    let (clause, chunks) = by_clause(alone(cpu, &vocoder, WHOLE, codes[..1].into())).swap_remove(0);
    assert!(clause == codes[0].clause && chunks.concat().iter().all(|sample| sample.is_finite()));
}

/// Each of the eight replies has its own speed, and they take the voices in turn.
fn assert_both_batch<B: Instrument>(b: &mut B, (talker, vocoder): (Talker<B>, Vocoder<B>), texts: [&str; 8]) {
    let voices = talker.voices().len();
    let inputs = |index: usize| reply(texts[index], index % voices, 0.8 + 0.1 * index as f32);
    let times = |clause: &Clause| clause.words.iter().map(|word| word.sample_end).chain([clause.samples]).collect();
    let codes: Vec<_> = (0..8).map(|index| alone(b, &talker, WHOLE, inputs(index))).collect();
    // A reply with nothing to say has only the last zero.
    let frames = |codes: &[Codes]| codes.iter().flat_map(|own| &own.frames).copied().chain([0.0]).collect();
    assert_batches(b, &talker, inputs, frames, GPU_TOLERANCE);

    let (memory, all) = (&mut talker.memory(b, WHOLE), (0..8).map(inputs).collect());
    let together = run(&talker, b, (memory, WHOLE), all).unwrap();
    let all_times =
        |codes: &[Vec<Codes>]| codes.iter().flatten().map(|own| times(&own.clause)).collect::<Vec<Vec<_>>>();
    assert_eq!(all_times(&together), all_times(&codes));

    let samples = |speech: &[Speech]| {
        by_clause(speech.into()).into_iter().flat_map(|(_, own)| own.concat()).chain([0.0]).collect()
    };
    assert_batches(b, &vocoder, |index| codes[index].clone(), samples, GPU_TOLERANCE);
}

#[test]
fn a_batch_of_replies_equals_each_alone() {
    let cpu = &mut cpu();
    let models = real(cpu, &["en_US-ljspeech-medium", "en_US-john-medium"]);
    let texts =
        ["Yes.", "No, not now.", "That depends on the weather.", "🙂", "Well, I see.", "Hi!", "Ten. Go.", "Why not?"];
    assert_both_batch(cpu, models, texts);
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn a_batch_of_replies_on_a_gpu_equals_each_alone_and_takes_the_launches_of_one() {
    let gpu = &mut cuda();
    let models = tiny(gpu);
    assert_both_batch(
        gpu,
        models,
        ["Hi.", "That is a fine idea, and I like it a lot.", "Yes.", "Go!", "I see.", "Ah, me.", "Why?", "Eh."],
    );
}

#[test]
fn a_reply_is_unchanged_by_a_neighbour_that_joins_late_and_is_closed_midway() {
    let cpu = &mut cpu();
    let (talker, _) = tiny(cpu);
    // So slow that the noise which was drawn beforehand runs out.
    let inputs = || reply("One, two. Three.", 0, 0.25);
    let (expected, scratch) = (alone(cpu, &talker, WHOLE, inputs()), &mut talker.memory(cpu, WHOLE));
    let [mut own, mut neighbour] = [Sequence::default(), Sequence::default()];
    inputs().into_iter().for_each(|input| talker.push(&mut own, input));
    let mut trips = 0;
    for step in 0.. {
        match step {
            3 => {
                reply("A much longer clause.", 0, 1.0).into_iter().for_each(|input| talker.push(&mut neighbour, input))
            }
            5 => talker.close(std::mem::take(&mut neighbour.state), scratch),
            _ => {}
        }
        trips += usize::from(talker.status(&own.state) == Status::NeedsCpu);
        let mut ready = Vec::from_iter(
            [&mut own, &mut neighbour].into_iter().filter(|one| talker.status(&one.state) != Status::Idle),
        );
        if ready.is_empty() {
            break;
        }
        ready
            .iter_mut()
            .filter(|one| talker.status(&one.state) == Status::NeedsCpu)
            .for_each(|one| talker.prepare(one));
        talker.step(cpu, Batch { ready, limits: WHOLE }, scratch);
    }
    assert!(own.outputs == expected && trips == 2 * expected.len());
}
