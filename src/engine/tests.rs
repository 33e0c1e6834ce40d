//! The engine whole, with its real threads and models.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::Inbox;
use super::*;
use crate::media::{MODEL_RATE, read_audio};
use crate::metrics::METRICS;
use crate::models::parity::fixture;

const VOICE: Option<Delivery> = Some(Delivery { voice: 0, speed: 1.0 });

/// The tests take turns, since they read the process's metrics.
static ENGINE: LazyLock<Mutex<Engine>> = LazyLock::new(|| {
    let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("configs/tiny.toml");
    Engine::start(&Config::load(Some(&path)).unwrap()).unwrap().into()
});

struct Session {
    handle: SessionHandle,
    inbox: Recipient<Progress>,
    reports: mpsc::Receiver<(Instant, Progress)>,
}

impl Session {
    async fn open(engine: &Engine) -> Self {
        let (inbox, reports) = Inbox::open();
        Self { handle: engine.admit(Applicant::default()).await.unwrap(), inbox, reports }
    }

    fn submit(&self, id: u64, job: Job) {
        self.handle.submit(JobId(id), job, self.inbox.clone());
    }

    /// Passes over the reports that it does not want, but for failures.
    async fn next(&mut self, wanted: fn(&Report) -> bool) -> (Instant, Report) {
        loop {
            match tokio::time::timeout(Duration::from_secs(120), self.reports.recv()).await.unwrap().unwrap() {
                (at, Progress { report, .. }) if wanted(&report) || matches!(report, Report::Failed(_)) => {
                    return (at, report);
                }
                _ => {}
            }
        }
    }

    async fn heard(&mut self) -> (Instant, String) {
        match self.next(|report| matches!(report, Report::Heard(_))).await {
            (at, Report::Heard(transcript)) => (at, transcript.text),
            (_, other) => panic!("{other:?}"),
        }
    }
}

fn with_engine(test: impl AsyncFnOnce(&Engine)) {
    let engine = ENGINE.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    System::new().block_on(test(&engine));
}

fn question(name: &str, times: usize) -> Utterance {
    let samples = read_audio(&fixture(&format!("speech/{name}.flac")), MODEL_RATE).unwrap().repeat(times).into();
    Utterance { samples, ..Utterance::default() }
}

fn steps_of(stage: &str) -> u64 {
    let (text, name) = (METRICS.text(), format!("step_seconds_count{{stage=\"{stage}\"}} "));
    text.lines().find_map(|line| line.split_once(&name)).map_or(0, |(_, count)| count.parse().unwrap())
}

fn is_last(report: &Report) -> bool {
    matches!(report, Report::Finished(_) | Report::Seen(_))
}

#[test]
fn a_speculative_reply_takes_no_steps_after_its_first_sound_until_it_is_wanted() {
    with_engine(async |engine| {
        let mut session = Session::open(engine).await;
        let messages = vec![Message::new(Role::User, "Tell me a long story about a lighthouse.")];
        let story = Completion { messages, max_tokens: 100, delivery: VOICE, ..Completion::default() };
        let steps = || steps_of("thinker");
        let before = steps();
        session.submit(0, Job::Speculative(Job::Reply(story).into()));
        session.next(|report| matches!(report, Report::Audio(_))).await;
        let mut held = None;
        while held.replace(steps()) != Some(steps()) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        session.handle.hasten(JobId(0), Urgency::Awaited);
        let (_, Report::Finished(ending)) = session.next(is_last).await else { panic!("the reply failed") };
        let held = held.unwrap() - before;
        assert!(ending.usage.output_tokens == 100 && held < 50, "{held} steps before it was wanted; {ending:?}");
    });
}

#[test]
fn a_stream_gives_a_result_for_each_unit_in_order_and_ends_when_it_is_closed() {
    with_engine(async |engine| {
        let mut session = Session::open(engine).await;
        session.submit(0, Job::Listen { period: Duration::from_secs(2) });
        session.handle.push(JobId(0), question("france", 1));
        assert!(session.heard().await.1.contains("France"));
        // It stays open while it has nothing to do, and takes a burst.
        ["japan", "italy"].into_iter().for_each(|name| session.handle.push(JobId(0), question(name, 1)));
        session.handle.close(JobId(0));
        assert!(session.heard().await.1.contains("Japan") && session.heard().await.1.contains("Italy"));
        assert!(matches!(session.next(|_| true).await.1, Report::Finished(_)));

        session.submit(1, Job::Listen { period: Duration::from_millis(80) });
        let unit = question("france", 1);
        (0..500).for_each(|_| session.handle.push(JobId(1), unit.clone()));
        assert_eq!(session.next(is_last).await.1, Report::Failed(JobError::Behind(64)));
    });
}

#[test]
fn a_live_turn_overtakes_uploads_that_have_begun_and_they_all_finish() {
    with_engine(async |engine| {
        let (mut uploader, mut caller) = (Session::open(engine).await, Session::open(engine).await);
        let steps = || steps_of("hearing");
        let before = steps();
        (0..3).for_each(|id| uploader.submit(id, Job::Upload(question("italy", 6))));
        while steps() == before {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        caller.submit(0, Job::Hear(question("france", 1)));
        let (live, words) = caller.heard().await;
        assert!(words.contains("France"), "{words}");
        for _ in 0..3 {
            let (upload, words) = uploader.heard().await;
            assert!(live < upload && words.contains("Italy"), "{words}");
        }
    });
}

#[test]
fn a_failure_on_the_cpu_pool_ends_only_its_job() {
    with_engine(async |engine| {
        let mut session = Session::open(engine).await;
        session.submit(0, Job::See(crate::media::Framing::Square(1).blank(), Urgency::Awaited));
        assert!(matches!(session.next(is_last).await.1, Report::Failed(JobError::Model(_))));
        session.submit(1, Job::See(engine.capabilities().framing.blank(), Urgency::Awaited));
        assert!(matches!(session.next(is_last).await.1, Report::Seen(_)));
    });
}
