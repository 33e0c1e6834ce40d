//! The append buffer and the session together, in virtual time. A script stands in for the engine, so these tests
//! are about order only; `tests/suites` has the same behaviour through real models.

#[cfg(test)]
mod calls;
#[cfg(test)]
mod captions;
#[cfg(test)]
mod early;
#[cfg(test)]
mod frames;
pub mod fuzzing;
#[cfg(test)]
mod interleavings;
#[cfg(test)]
mod languages;
#[cfg(test)]
mod packets;
#[cfg(test)]
mod transcripts;
#[cfg(test)]
mod turns;

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::buffer::Intake;
use super::dialogue::Dialogue;
use super::input::{Input, Receipt, Unit};
use super::jobs::{Order, without_cancelled};
use super::output::Encoder;
use crate::config;
use crate::engine::{
    self, Capabilities, Clause, Embeddings, Job, JobId, Progress, Report, TimedWord, Transcript, Utterance, Voice,
};
use crate::media::{Encoding, MODEL_RATE, Picture, read_audio};
use crate::models::parity::fixture;
use crate::models::roles::WordMark;
use crate::protocol::*;

const SECOND: usize = MODEL_RATE as usize;
/// Spoken at a word a second.
const REPLY: &str = "one two three four five";

/// A reply to these words is a call.
const CALL: &str = "What is the weather like?";

/// About a second of real speech, so that the real detector finds it.
static SPEECH: LazyLock<Vec<f32>> = LazyLock::new(|| read_audio(&fixture("question.wav"), MODEL_RATE).unwrap());

fn silence(ms: usize) -> Vec<f32> {
    vec![0.0; ms * SECOND / 1000]
}

fn timed(word: &str, start_ms: u32, end_ms: u32) -> TimedWord {
    TimedWord { text: format!(" {word}"), start_ms, end_ms, ..TimedWord::default() }
}

fn openai() -> Settings {
    let output_format = OutputFormat { codec: Codec::Pcm16, rate: None };
    Settings { input_format: InputFormat { codec: Codec::F32, rate: MODEL_RATE }, output_format, ..Settings::default() }
}

#[cfg(test)]
fn manual() -> Settings {
    Settings { turn_detection: None, ..openai() }
}

fn duplex(mode: Mode) -> Settings {
    let wire = Wire {
        dialect: Dialect::Duplex,
        extensions: true,
        server: ServerFacts { unit_ms: 80, ..Default::default() }.into(),
    };
    Settings { mode, input_format: openai().input_format, ..wire.default_settings() }
}

#[derive(Clone, Copy)]
enum Mailbox {
    Engine,
    Buffer,
    Session,
}

const MAILBOXES: [Mailbox; 3] = [Mailbox::Engine, Mailbox::Buffer, Mailbox::Session];

type Listener = fn(&World, &[f32]) -> Vec<TimedWord>;

struct World {
    intake: Intake,
    dialogue: Dialogue,
    encoder: Encoder,
    now: Instant,
    events: Vec<(Event, Stamp)>,
    /// The messages on their way to the session, to the buffer and to the engine.
    inputs: VecDeque<Input>,
    receipts: VecDeque<Receipt>,
    orders: VecDeque<Order>,
    /// If set, it picks which few of those arrive after each step. Otherwise they all do.
    delays: Option<Rng>,
    /// The units that the session has taken.
    taken: Vec<Unit>,
    /// Every job that the engine has accepted, and the reports on their way.
    jobs: Vec<Job>,
    reports: VecDeque<Progress>,
    /// If set, a speculative job waits to be hastened, and a cancel stops a job. Otherwise every job runs at once to
    /// its end, which is the worst case for late results.
    obeys_orders: bool,
    /// The reports that speculative jobs will make once they are hastened.
    held: Vec<Progress>,
    thumbnails: VecDeque<Picture>,
    /// What the engine will hear in any audio.
    words: &'static str,
    language: &'static str,
    /// If set, it gives the words instead.
    listener: Option<Listener>,
    /// The probability that any of it sounds finished.
    intonation: f32,
    is_full: bool,
    is_broken: bool,
}

impl World {
    fn new(settings: Settings) -> Self {
        Self::with_config(settings, config::Session::default())
    }

    fn with_config(settings: Settings, config: config::Session) -> Self {
        Self::with_capabilities(settings, config, |_| {})
    }

    fn with_capabilities(settings: Settings, config: config::Session, change: fn(&mut Capabilities)) -> Self {
        let voice = |name: &str, language: &str, sample_rate| Voice {
            name: name.into(),
            sample_rate,
            language: Some(language.into()),
            is_untimed: false,
        };
        let voices = vec![voice("voice", "en", MODEL_RATE), voice("german", "de", 2 * MODEL_RATE)];
        let mut capabilities = Capabilities {
            languages: ["en", "de", "es", "fr"].map(Into::into).into(),
            thinker_model: Some("script".into()),
            voices,
            max_pictures: 8,
            framing: crate::media::Framing::Square(1),
            ..Default::default()
        };
        change(&mut capabilities);
        let (capabilities, config, now) = (Arc::new(capabilities), Arc::new(config), Instant::now());
        let intake = Intake::new(settings.clone(), Arc::clone(&config), Arc::clone(&capabilities), now);
        let dialogue = Dialogue::new("session".into(), settings, config, capabilities, now);
        Self {
            intake,
            dialogue,
            encoder: Encoder::default(),
            now,
            events: Vec::new(),
            inputs: VecDeque::new(),
            receipts: VecDeque::new(),
            orders: VecDeque::new(),
            delays: None,
            taken: Vec::new(),
            jobs: Vec::new(),
            reports: VecDeque::new(),
            obeys_orders: false,
            held: Vec::new(),
            thumbnails: VecDeque::new(),
            words: "Tell me more.",
            language: "en",
            listener: None,
            intonation: 1.0,
            is_full: false,
            is_broken: false,
        }
    }

    fn send(&mut self, command: Command) {
        self.request(Request { event_id: None, command });
    }

    fn request(&mut self, request: Request) {
        self.inputs.extend(self.intake.push(request, self.now));
        self.inputs.extend(self.intake.next(self.now));
        self.pump();
    }

    fn append(&mut self, samples: &[f32]) {
        self.send(Command::Append(Append { audio: Encoding::F32.encode(samples), ..Append::default() }));
    }

    /// Passes on all of the messages that are on their way or, if there are delays, a random few.
    fn pump(&mut self) {
        let Some(random) = &mut self.delays else { return self.drain() };
        let mailboxes = Vec::from_iter((0..random.usize(..8)).map(|_| MAILBOXES[random.usize(..3)]));
        self.flush();
        for mailbox in mailboxes {
            self.step(mailbox);
        }
    }

    fn drain(&mut self) {
        self.flush();
        while MAILBOXES.into_iter().any(|mailbox| self.step(mailbox)) {}
    }

    /// Has a mailbox's owner handle its next message, and says whether there was one.
    fn step(&mut self, mailbox: Mailbox) -> bool {
        match mailbox {
            Mailbox::Engine => {
                let Some(order) = self.orders.pop_front() else { return false };
                self.carry_out(order);
            }
            Mailbox::Buffer => {
                let Some(receipt) = self.receipts.pop_front() else { return false };
                self.intake.receive(receipt);
                self.inputs.extend(self.intake.next(self.now));
            }
            Mailbox::Session => {
                let Some(input) = self.inputs.pop_front() else { return false };
                let (offered, known) =
                    (if let Input::Units(units) = &input { units.clone() } else { Vec::new() }, self.receipts.len());
                self.dialogue.handle_input(input, self.now);
                self.flush();
                for receipt in self.receipts.range(known..) {
                    if let Receipt::Taken(count) = *receipt {
                        self.taken.extend_from_slice(&offered[..count]);
                    }
                }
            }
        }
        true
    }

    /// Sends what the session has decided, as its actor does.
    fn flush(&mut self) {
        while let Some((emitted, stamp)) = self.dialogue.poll_emitted() {
            self.events.extend(self.encoder.encode(emitted).map(|event| (event, stamp)));
        }
        // Which jobs this leaves out depends on where packets end, and with no delays nothing may.
        let orders = self.dialogue.poll_orders();
        self.orders.extend(if self.delays.is_some() { without_cancelled(orders) } else { orders });
        self.receipts.extend(std::iter::from_fn(|| self.dialogue.poll_receipt()));
    }

    fn carry_out(&mut self, order: Order) {
        match order {
            Order::Submit(id, job) => self.run(id, job),
            Order::Hasten(id, _) => self.reports.extend(self.held.extract_if(.., |progress| progress.job == id)),
            Order::Cancel(id) if self.obeys_orders => {
                // Up to two of its reports were on their way already.
                let mut sent = 0..id.0 % 3;
                self.reports.retain(|progress| progress.job != id || sent.next().is_some());
                self.held.retain(|progress| progress.job != id);
            }
            Order::Cancel(_) => {}
            Order::Feed(..) => panic!("a cascade feeds no stream"),
            Order::Intonation(draft, _) => self.dialogue.handle_intonation(draft, self.intonation, self.now),
            Order::Thumbnail(picture) => self.thumbnails.push_back(picture),
            Order::Decode(owner, picture, framing) => {
                self.dialogue.handle_decoded(owner, picture.framed(framing), self.now)
            }
            Order::Shrink(picture, side) => self.dialogue.handle_shrunk(picture.shrunk(side), self.now),
        }
        self.flush();
    }

    fn run(&mut self, id: JobId, job: Job) {
        let (job, is_speculative) = if let Job::Speculative(job) = job { (*job, true) } else { (job, false) };
        let mut reports = vec![if self.is_full { Report::Refused(engine::Stage::Hearing) } else { Report::Accepted }];
        match &job {
            _ if self.is_full => {}
            _ if self.is_broken => reports.push(Report::Failed(engine::JobError::Device("broken".into()))),
            Job::Hear(heard) | Job::Upload(heard) | Job::Caption(heard) => {
                reports.push(Report::Heard(self.hear(heard)))
            }
            // Embeddings hold their picture's brightness, and the answer to any question is yes for a bright one.
            Job::See(pixels, _) => reports.push(Report::Seen(Embeddings::new(vec![pixels.rgb[0].into()], 1))),
            Job::Judge(messages) => reports.push(Report::Odds(messages[0].media[0].row(0)[0] / 20.0 - 6.0)),
            Job::Listen { .. } | Job::Converse { .. } => panic!("a cascade opens no stream"),
            Job::Speculative(_) => panic!("a job is doubly speculative"),
            Job::Prefill(_) => reports.push(Report::Finished(Default::default())),
            Job::Say(text, _) => reports.extend([Report::Text(text.clone()), Report::Finished(Default::default())]),
            Job::WeighTurnEnd(_) => reports.push(Report::TurnEnd(0.9)),
            Job::Reply(reply) if reply.messages.last().is_some_and(|last| last.text == CALL) => {
                let pieces = [engine::CallPiece::Name("f".into()), engine::CallPiece::Arguments("{}".into())];
                reports.extend(pieces.map(Report::Call).into_iter().chain([Report::Finished(Default::default())]));
            }
            Job::Reply(engine::Completion { delivery: None, .. }) => {
                reports.extend([Report::Text(REPLY.into()), Report::Finished(Default::default())]);
            }
            Job::Reply(_) => {
                let ends = [3, 7, 13, 18, 23].into_iter().zip(1..);
                let words = ends.map(|(text_end, second)| WordMark { text_end, sample_end: second * SECOND }).collect();
                reports.push(Report::Clause(Clause { text: REPLY.into(), words, samples: 5 * SECOND }));
                reports.extend([
                    Report::Audio(silence(1000)),
                    Report::Audio(silence(4000)),
                    Report::Finished(Default::default()),
                ]);
            }
        }
        let unheld = match job {
            _ if !is_speculative || !self.obeys_orders || self.is_broken => usize::MAX,
            // Some find the engine busy, and yield for as long as they may.
            _ if id.0.is_multiple_of(4) => 1,
            Job::Reply(_) => reports.len().saturating_sub(1).clamp(1, 3),
            _ => usize::MAX,
        };
        self.jobs.extend((!self.is_full).then_some(job));
        let mut reports = reports.into_iter().map(|report| Progress { job: id, report });
        self.reports.extend(reports.by_ref().take(unheld));
        self.held.extend(reports);
    }

    fn hear(&self, utterance: &Utterance) -> Transcript {
        let texts = Vec::from_iter(self.words.split_whitespace());
        let time = |word: usize| (utterance.samples.len() * 1000 / SECOND * word / texts.len()) as u32;
        let spread = (0..texts.len()).map(|at| timed(texts[at], time(at), time(at + 1)));
        let mut words = self.listener.map_or_else(|| spread.collect(), |listen| listen(self, &utterance.samples));
        let text = words.iter().map(|word| word.text.as_str()).collect::<String>().trim_start().into();
        words.retain(|_| utterance.needs_times);
        Transcript { text, language: self.language.into(), confidence: 0.9, words, ..Transcript::default() }
    }

    fn deliver(&mut self, count: usize) {
        for _ in 0..count {
            if let Some(picture) = self.thumbnails.pop_front() {
                self.dialogue.handle_thumbnail(picture.thumbnail(), self.now);
            } else {
                let Some(progress) = self.reports.pop_front() else { return };
                self.dialogue.handle_progress(progress, self.now);
            }
            self.pump();
        }
    }

    /// Delivers reports one at a time, until the story has this event.
    fn deliver_until(&mut self, event: &str) {
        while !self.story().contains(event) {
            assert!(!self.reports.is_empty(), "nothing was {event}");
            self.deliver(1);
        }
    }

    fn finish_jobs(&mut self) {
        self.deliver(usize::MAX);
    }

    fn wait(&mut self, ms: u64) {
        let until = self.now + Duration::from_millis(ms);
        while let Some(due) =
            self.intake.deadline().into_iter().chain(self.dialogue.poll_timeout()).min().filter(|due| *due <= until)
        {
            self.now = self.now.max(due);
            self.dialogue.handle_timeout(self.now);
            self.inputs.extend(self.intake.next(self.now));
            self.drain();
        }
        self.now = until;
    }

    /// Speaks, pauses for long enough to end a turn, and lets the engine finish.
    fn say(&mut self, words: &'static str) {
        self.words = words;
        self.append(&[&SPEECH[..], &silence(700)].concat());
        self.finish_jobs();
    }

    /// The kinds of the events since the last call, without deltas and acknowledgements.
    fn story(&mut self) -> String {
        let name = |(event, _): (Event, Stamp)| {
            Some(match event {
                Event::SpeechStarted { .. } => "started".into(),
                Event::Committed(committed) if committed.outcome == CommitOutcome::Taken => "committed".into(),
                Event::Committed(committed) => format!("{:?}", committed.outcome).split(' ').next()?.to_lowercase(),
                Event::ResponseOpened(_) => "opened".into(),
                Event::ResponseDone(response) => format!("{:?}", response.status).split('(').next()?.to_lowercase(),
                Event::CallOpened(_) => "call".into(),
                Event::ReplyCut { heard, .. } => format!("cut[{heard}]"),
                Event::Listen(_) => "listen".into(),
                Event::InputSettled { .. } => "settled".into(),
                Event::IdleTimeout { .. } => "idle".into(),
                Event::Error(error) => format!("{:?}", error.code),
                _ => return None,
            })
        };
        self.events.drain(..).filter_map(name).collect::<Vec<String>>().join(" ")
    }

    /// What the thinker was last asked to answer, without the instructions.
    fn prompt(&self) -> Vec<&str> {
        let reply = self.jobs.iter().rev().find_map(|job| if let Job::Reply(reply) = job { Some(reply) } else { None });
        reply.unwrap().messages[1..].iter().map(|message| message.text.as_str()).collect()
    }

    fn latest_item(&self) -> String {
        let opened = self
            .events
            .iter()
            .rev()
            .find_map(|(event, _)| if let Event::ResponseOpened(r) = event { Some(r) } else { None });
        opened.unwrap().item.id.clone()
    }
}

fn commit() -> Command {
    Command::Commit(Commit::default())
}

fn respond() -> Command {
    Command::CreateResponse(Box::default())
}

fn cancel() -> Command {
    Command::CancelResponse { response_id: None }
}
