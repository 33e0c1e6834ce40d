//! The thinker's batching and caching, with a real model.

use super::*;
use crate::compute::{Cpu, Instrument, Precision};
use crate::engine::job::*;
use crate::models::hub::Checkpoint;
use crate::models::llama::Llama;
use crate::models::parity::{assert_batches, cpu, cuda};

const QUESTIONS: [&str; 4] =
    ["What is the capital of Spain?", "Count to ten.", "Name a fruit that is yellow and long.", "Who wrote Hamlet?"];
const LIMITS: Limits = Limits { batch: 16, is_shared: true };

fn thinker<B: Backend>(b: &mut B, checkpoint: &Checkpoint, cache_tokens: usize, chunk: usize) -> Thinker<Llama<B>> {
    let llama = Llama::load(b, checkpoint, Precision::Int8).unwrap();
    let chat = Chat::load(checkpoint, llama.config.vocabulary).unwrap();
    let [context_tokens, prefill_chunk] = [128, chunk].map(|n| n.try_into().unwrap());
    Thinker::new(llama, chat, config::Thinker { context_tokens, cache_tokens, prefill_chunk, ..Default::default() })
}

struct Rig {
    cpu: Cpu,
    thinker: Thinker<Llama<Cpu>>,
    memory: Memory<Cpu, Llama<Cpu>>,
}

impl Rig {
    fn new(cache_tokens: usize) -> Self {
        let (mut cpu, checkpoint) = (cpu(), Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap());
        let thinker = thinker(&mut cpu, &checkpoint, cache_tokens, 16);
        Self { memory: thinker.memory(&mut cpu, LIMITS), thinker, cpu }
    }

    fn open(&self, session: u64, question: Question) -> Thinking {
        let mut sequence = Sequence { session: SessionId(session), ..Sequence::default() };
        Model::<Cpu>::push(&self.thinker, &mut sequence, question);
        Model::<Cpu>::prepare(&self.thinker, &mut sequence);
        sequence
    }

    fn step(&mut self, ready: Vec<&mut Thinking>) {
        self.thinker.step(&mut self.cpu, Batch { ready, limits: LIMITS }, &mut self.memory);
    }

    /// Runs all the questions at once, with a different one the most urgent at each step. Gives each one's text and
    /// last report.
    fn run(&mut self, questions: impl IntoIterator<Item = (u64, Question)>) -> Vec<(String, Report)> {
        let mut all = Vec::from_iter(questions.into_iter().map(|(session, question)| self.open(session, question)));
        for step in 0..2000 {
            let (mut ready, ended): (Vec<_>, Vec<_>) =
                all.iter_mut().partition(|own| matches!(own.state.phase, Phase::Running(_)));
            ended.into_iter().for_each(|own| self.thinker.close(std::mem::take(&mut own.state), &mut self.memory));
            if ready.is_empty() {
                return all.into_iter().map(outcome).collect();
            }
            let first = step % ready.len();
            ready.rotate_left(first);
            self.step(ready);
        }
        panic!("the questions were never all answered");
    }

    fn ask(&mut self, session: u64, turns: &[&str]) -> (String, Usage) {
        match self.run([(session, Question::Reply(completion(turns)))]).remove(0) {
            (text, Report::Finished(ending)) => (text, ending.usage),
            _ => panic!("the reply failed"),
        }
    }
}

fn outcome(mut sequence: Thinking) -> (String, Report) {
    let Some(Item::Report(last)) = sequence.outputs.pop() else { panic!("{:?}", sequence.failure) };
    (text_of(&sequence.outputs), last)
}

fn text_of(items: &[Item<Text>]) -> String {
    items.iter().map(|item| if let Item::Report(Report::Text(text)) = item { text.as_str() } else { "" }).collect()
}

fn completion(turns: &[&str]) -> Completion {
    let roles = [Role::System].into_iter().chain([Role::User, Role::Assistant].into_iter().cycle());
    let messages =
        roles.zip(["Answer in one sentence."].iter().chain(turns)).map(|(role, text)| Message::new(role, *text));
    Completion { messages: messages.collect(), max_tokens: 20, ..Completion::default() }
}

#[test]
fn replies_in_a_batch_equal_replies_alone_even_when_the_cache_cannot_hold_them_all() {
    let mut rig = Rig::new(4096);
    let alone: Vec<_> = (0..).zip(QUESTIONS).map(|(session, question)| rig.ask(session, &[question]).0).collect();
    assert!(alone[0].contains("Madrid"), "{alone:?}");
    for cache_tokens in [4096, 128] {
        let questions =
            (0..).zip(QUESTIONS).map(|(session, question)| (session, Question::Reply(completion(&[question]))));
        let together: Vec<_> = Rig::new(cache_tokens).run(questions).into_iter().map(|(text, _)| text).collect();
        assert_eq!(together, alone, "{cache_tokens}");
    }
}

#[test]
fn a_held_reply_gives_up_its_pages_to_a_younger_one_and_then_goes_on() {
    let (mut rig, long) = (Rig::new(128), "Tell me about the sea. ".repeat(12));
    let [held_alone, younger_alone] =
        [long.as_str(), &long.replace("sea", "sky")].map(|question| rig.ask(9, &[question]).0);
    let mut held = rig.open(1, Question::Reply(completion(&[&long])));
    while held.outputs.is_empty() {
        rig.step(vec![&mut held]);
    }
    assert_eq!(rig.ask(2, &[&long.replace("sea", "sky")]).0, younger_alone);
    assert!(rig.memory.cache.get(held.state.id.unwrap()).tokens.is_empty());
    while held.state.task().is_some() {
        rig.step(vec![&mut held]);
    }
    assert_eq!(outcome(held).0, held_alone);
}

#[test]
fn a_live_turn_takes_the_pages_of_older_bulk_work_and_never_loses_its_own() {
    let (mut rig, long) = (Rig::new(128), "Tell me about the sea. ".repeat(12));
    let mut bulk = Sequence { is_live: false, ..rig.open(1, Question::Reply(completion(&[&long]))) };
    while bulk.outputs.is_empty() {
        rig.step(vec![&mut bulk]);
    }
    let (mut live, mut computed) = (rig.open(2, Question::Reply(completion(&[&long.replace("sea", "sky")]))), 0);
    while live.outputs.is_empty() {
        rig.step(vec![&mut live, &mut bulk]);
        rig.step(
            vec![&mut bulk, &mut live].into_iter().filter(|own| matches!(own.state.phase, Phase::Running(_))).collect(),
        );
        let now = rig.memory.cache.get(live.state.id.unwrap()).tokens.len();
        assert!(now > std::mem::replace(&mut computed, now) && bulk.state.task().is_some());
    }
}

#[test]
fn a_session_keeps_its_cache_and_shares_only_its_instructions() {
    let mut rig = Rig::new(4096);
    let (answer, first) = rig.ask(1, &QUESTIONS[..1]);
    let (_, second) = rig.ask(1, &[QUESTIONS[0], &answer, QUESTIONS[1]]);
    assert_eq!((first.cached_tokens, second.cached_tokens), (0, first.input_tokens + first.output_tokens));

    // A reply that was cut rewinds the cache, and leaves no trace.
    let cut = [QUESTIONS[0], "The capital", QUESTIONS[1]];
    let ((rewound, own), (fresh, stranger)) = (rig.ask(1, &cut), rig.ask(2, &cut));
    assert_eq!(rewound, fresh);
    assert!(
        own.cached_tokens >= first.input_tokens && (5..12).contains(&stranger.cached_tokens),
        "{own:?} {stranger:?}"
    );

    rig.thinker.forget(SessionId(1), &mut rig.memory);
    assert_eq!(rig.ask(1, &cut).1.cached_tokens, stranger.cached_tokens);
}

#[test]
fn a_temperature_samples_and_a_seed_repeats() {
    let question = |seed| Completion {
        sampling: Sampling { temperature: Some(1.5), seed: Some(seed), ..Sampling::default() },
        ..completion(&["Invent a name for a boat."])
    };
    let replies = Rig::new(4096).run([1, 1, 2].map(|seed| (seed, Question::Reply(question(seed)))));
    assert!(replies[0].0 == replies[1].0 && replies[0].0 != replies[2].0);
}

#[test]
fn a_finished_sentence_is_likelier_to_end_the_turn() {
    let questions = ["What is the capital of Spain?", "What is the capital of?"]
        .map(|text| (1, Question::WeighTurnEnd(completion(&[text]))));
    let [(_, Report::TurnEnd(whole)), (_, Report::TurnEnd(half))] = Rig::new(4096).run(questions)[..] else { panic!() };
    assert!(whole > 0.5 && half < 0.02, "{whole} {half}");
}

#[test]
fn weighing_a_turn_prepares_the_cache_for_its_reply_even_when_history_is_cut() {
    let (mut rig, mut turns) = (Rig::new(4096), vec!["Hello there"]);
    for _ in 0..12 {
        rig.run([(1, Question::WeighTurnEnd(completion(&turns)))]);
        let usage = rig.ask(1, &turns).1;
        assert!(usage.input_tokens - usage.cached_tokens < 8, "{usage:?}");
        turns.extend(["Hi.", "Say more"]);
    }
}

/// Six replies, a turn's end and a verdict, with a tiny decoder of random weights.
fn assert_thinker_batches<B: Instrument>(b: &mut B) {
    let folder = tempfile::tempdir().unwrap();
    let config = serde_json::json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 2, "vocab_size": 4096,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    checkpoint.is_random = true;
    let is_cpu = b.driver_calls().is_none();
    let question = |index: usize| {
        let reply = Completion { max_tokens: 6, ..completion(&[QUESTIONS[index % 4]]) };
        vec![match index {
            6 => Question::WeighTurnEnd(reply),
            // Background work takes steps of its own, so it is left out where launches are counted.
            7 if is_cpu => Question::Judge(reply.messages),
            _ => Question::Reply(reply),
        }]
    };
    // Rounding may change a GPU's choice of token, so there only their number is compared.
    let numbers = |items: &[Item<Text>]| {
        let letters = text_of(items).into_bytes().into_iter().filter(|_| is_cpu).map(f32::from);
        letters.chain([items.len() as f32]).collect()
    };
    let thinker = thinker(b, &checkpoint, 1024, 1024);
    assert_batches(b, &thinker, question, numbers, 0.0);
}

#[test]
fn the_thinker_batches() {
    assert_thinker_batches(&mut cpu());
}

#[test]
#[ignore = "needs a CUDA driver; tests/run cuda has one"]
fn the_thinker_batches_on_a_gpu() {
    assert_thinker_batches(&mut cuda());
}
