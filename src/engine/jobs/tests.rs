use super::*;
use crate::config;
use crate::engine::admission::Applicant;
use crate::engine::capacity::Capacity;
use crate::engine::job::{Completion, Job, JobId, Utterance};
use crate::engine::message::Member;
use crate::engine::plan::Setting;
use crate::engine::priority::Priority;

const SECOND: Duration = Duration::from_secs(1);
const HEARING: WorkerId = WorkerId(0);
const THINKERS: [WorkerId; 2] = [WorkerId(1), WorkerId(2)];

struct Server {
    jobs: Jobs,
    start: Instant,
}

impl Server {
    /// Each worker holds four jobs, and a job times out after 10 s.
    fn new() -> Self {
        let (mut capacity, workers) = (Capacity::default(), [Stage::Hearing, Stage::Thinker, Stage::Thinker]);
        let group = capacity.add_group(1);
        workers.iter().for_each(|_| capacity.add_worker(group, 16, SECOND / 10));
        let admission = Admission::new(config::Server::default(), capacity);
        Self { jobs: Jobs::new(admission, workers.map(|stage| (stage, 4)).into(), 10), start: Instant::now() }
    }

    fn admit(&mut self) -> SessionId {
        self.jobs.admission.admit(Applicant::default(), self.start).unwrap()
    }

    fn submit(&mut self, key: JobKey, job: Job, seconds: u32) -> Result<Vec<WorkerId>, Rejection> {
        let now = self.start + seconds * SECOND;
        let is_caller = self.jobs.admission.is_caller(key.session, now);
        let setting = Setting { voices: &[], has_audio_encoder: false, is_request: false, is_caller };
        let (plan, _) = Plan::new(job, &setting, self.jobs.first_submitted(key, now)).unwrap();
        self.jobs.place(key, &plan, now)
    }

    fn step(&mut self, worker: WorkerId, key: JobKey, took: Duration) {
        let priority = Priority::new(Class::Live, self.start, false, false, Duration::ZERO);
        let members = vec![Member { key, bound: Bound::Compute, has_begun: false }];
        self.jobs.stepped(worker, &StepRecord { took, priority, members }, self.start);
    }

    fn timed_out(&self, seconds: u32) -> Vec<u64> {
        self.jobs.timed_out(self.start + seconds * SECOND).into_iter().map(|(key, _)| key.job.0).collect()
    }
}

fn key(session: SessionId, job: u64) -> JobKey {
    JobKey { session, job: JobId(job) }
}

fn speech(seconds: usize) -> Utterance {
    Utterance { samples: vec![0.0; 16_000 * seconds].into(), ..Utterance::default() }
}

fn reply() -> Job {
    Job::Reply(Completion::default())
}

#[test]
fn half_of_a_queue_is_kept_for_live_turns() {
    let mut server = Server::new();
    let session = server.admit();
    let jobs = [Job::Upload, Job::Upload, Job::Upload, Job::Hear, Job::Hear, Job::Hear];
    let placed =
        Vec::from_iter((0..).zip(jobs).map(|(id, job)| server.submit(key(session, id), job(speech(1)), 0).is_ok()));
    assert_eq!(placed, [true, true, false, true, true, false]);
    server.jobs.record(HEARING, key(session, 0), JobEvent::Done, server.start);
    assert_eq!(server.submit(key(session, 5), Job::Hear(speech(1)), 0), Ok(vec![HEARING]));
}

#[test]
fn a_refused_job_keeps_its_deadline_and_at_last_fails() {
    let mut server = Server::new();
    let session = server.admit();
    (0..4).for_each(|id| drop(server.submit(key(session, id), Job::Hear(speech(0)), 0)));
    let mut retry = |id, seconds| server.submit(key(session, id), Job::Hear(speech(0)), seconds);
    assert_eq!([retry(8, 1), retry(8, 11), retry(9, 11)], [(); 3].map(|()| Err(Rejection::QueueFull(Stage::Hearing))));
    assert_eq!(retry(8, 12), Err(Rejection::Failed(JobError::TimedOut(10))));

    server.jobs.remove(key(session, 0));
    server.submit(key(session, 9), Job::Hear(speech(0)), 15).unwrap();
    assert_eq!(server.jobs.running(key(session, 9)).unwrap().0.timing.since, server.start + 11 * SECOND);
}

#[test]
fn a_job_times_out_by_its_waiting_alone_and_only_if_somebody_awaits_it() {
    let mut server = Server::new();
    let session = server.admit();
    let speculative = Job::Speculative(Job::Hear(speech(0)).into());
    for (id, job) in (0..).zip([Job::Upload(speech(3)), speculative, reply(), reply()]) {
        server.submit(key(session, id), job, 0).unwrap();
    }
    server.step(THINKERS[0], key(session, 3), 5 * SECOND);
    assert_eq!([10, 11, 16, 41].map(|seconds| server.timed_out(seconds)), [&[][..], &[2], &[2, 3], &[0, 2, 3]]);
}

#[test]
fn a_session_stays_with_its_thinker_and_a_newcomer_gets_the_emptiest() {
    let mut server = Server::new();
    let [first, second, third] = [(); 3].map(|()| server.admit());
    let mut thinker_of = |session, id| server.submit(key(session, id), reply(), 0).unwrap()[0];
    assert_eq!(
        [thinker_of(first, 0), thinker_of(second, 0), thinker_of(second, 1)],
        [0, 1, 1].map(|index| THINKERS[index])
    );
    (0..2).for_each(|id| drop(server.jobs.remove(key(second, id))));
    server.jobs.leave(second);
    assert_eq!(server.submit(key(third, 0), reply(), 0), Ok(vec![THINKERS[1]]));
}

#[test]
fn long_prompts_leave_the_limit_within_a_fifth_even_from_a_client_that_has_spoken() {
    for has_spoken in [false, true] {
        let mut server = Server::new();
        let (session, before) = (server.admit(), server.jobs.admission.talking_limit(server.start));
        if has_spoken {
            server.jobs.admission.heard(session, 5 * SECOND, false, server.start);
        }
        for id in 0..100 {
            server.submit(key(session, id), reply(), 0).unwrap();
            (0..50).for_each(|_| server.step(THINKERS[0], key(session, id), SECOND / 10));
            server.jobs.record(THINKERS[0], key(session, id), JobEvent::Done, server.start);
        }
        let after = server.jobs.admission.talking_limit(server.start);
        assert!(before > 10 && after * 5 >= before * 4, "{before} to {after}");
    }
}
