//! The order of a worker's steps when it has a device of its own, with a model that only counts.

use std::convert::Infallible;

use super::*;
use crate::compute::Cpu;
use crate::engine::Inbox;
use crate::engine::deadline::Timing;
use crate::engine::job::{JobId, Report};
use crate::models::batch::{Batch, Bound, Sequence, SessionId, Status};
use crate::models::parity::cpu;

/// Takes as many steps as its input says, and gives the size of each. Its 13th step since it was made panics.
struct Counter;

impl Model<Cpu> for Counter {
    type Input = usize;
    type Output = usize;
    type State = usize;
    type Memory = usize;

    fn memory(&self, _: &mut Cpu, _: Limits) -> usize {
        0
    }

    fn status(&self, left: &usize) -> Status {
        if *left == 0 { Status::Idle } else { Status::Ready }
    }

    fn push(&self, sequence: &mut Sequence<usize, usize>, steps: usize) {
        sequence.state = steps;
    }

    fn step(&self, _: &mut Cpu, batch: Batch<usize, usize>, steps: &mut usize) {
        *steps += 1;
        assert!(*steps < 13, "a planted panic");
        let chosen = batch.select(Bound::Memory, |_| true);
        let size = chosen.len();
        for sequence in chosen {
            sequence.state -= 1;
            sequence.outputs.push(size);
        }
    }
}

/// Stands in for the scheduler, and only passes on failures.
struct Failures(tokio::sync::mpsc::Sender<(JobKey, JobError)>);

impl Actor for Failures {
    type Context = Context<Self>;
}

impl Handler<Update> for Failures {
    type Result = ();

    fn handle(&mut self, update: Update, _: &mut Context<Self>) {
        for (key, event) in update.events {
            if let JobEvent::Failed(error) = event {
                self.0.try_send((key, error)).unwrap();
            }
        }
    }
}

impl Handler<Returned<Cpu>> for Failures {
    type Result = ();

    fn handle(&mut self, _: Returned<Cpu>, _: &mut Context<Self>) {
        panic!("it was lent no device");
    }
}

#[test]
fn it_batches_with_no_lease_and_after_a_panic_starts_afresh() {
    System::new().block_on(async {
        let ((sender, mut failures), (inbox, mut reports)) = (tokio::sync::mpsc::channel(8), Inbox::open());
        let scheduler = Failures(sender).start();
        let spec = WorkerSpec::<_, _, Infallible> {
            id: WorkerId(0),
            stage: Stage::Talker,
            limits: Limits { batch: 8, is_shared: false },
            lead: Duration::ZERO,
            device: Some(cpu()),
            next: Inlets::new(),
            convert: |size: usize, _| vec![Item::Report(Report::Odds(size as f32))],
            updates: scheduler.clone().recipient(),
            returns: scheduler.recipient(),
        };
        let worker = Worker::new(spec, Arc::new(Counter), 0).start();
        let submit = |id: u64, steps: usize| {
            let key = JobKey { session: SessionId(id), job: JobId(id) };
            let timing = Timing {
                class: Class::Live,
                is_speculative: false,
                since: Instant::now(),
                allowance: Duration::ZERO,
                is_periodic: false,
            };
            let spec = JobSpec {
                key,
                timing,
                previous: None,
                next: None,
                session: inbox.clone(),
                voice: None,
                sound: None,
                sounds: Vec::new(),
            };
            worker.do_send(Control::Open(spec.into()));
            [Item::Unit(steps), Item::End].into_iter().for_each(|item| worker.do_send(Push(key, item)));
            key
        };
        let mut sizes = async |count: usize| {
            let mut sizes = vec![Vec::new(); 5];
            for _ in 0..count {
                let (_, progress) = reports.recv().await.unwrap();
                let Report::Odds(size) = progress.report else { panic!("{progress:?}") };
                sizes[progress.job.0 as usize].push(size as usize);
            }
            sizes
        };
        let [_, _, cancelled, endless] = [(0, 1), (1, 3), (2, 5), (3, 99)].map(|(id, steps)| submit(id, steps));
        worker.do_send(Control::Cancel(cancelled));
        assert_eq!(sizes(16).await[..4], [&[3][..], &[3, 2, 2], &[], &[3, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1]]);
        assert_eq!(failures.recv().await, Some((endless, JobError::Panicked(Stage::Talker))));
        submit(4, 2);
        assert_eq!(sizes(2).await[4], [1, 1]);
        assert_eq!(crate::metrics::METRICS.worker_restarts.of("talker").get(), 1);
    });
}
