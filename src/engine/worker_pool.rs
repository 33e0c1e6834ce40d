//! Starts the workers of each stage, warmed up, and gathers what the scheduler needs to know of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, Addr, Arbiter};
use anyhow::Result;

use super::capacity::Capacity;
use super::devices::Devices;
use super::job::{Stage, Voice};
use super::leases::Leases;
use super::message::{Inlets, WorkerId};
use super::remote::{Endpoint, Remote};
use super::scheduler::{FirstStages, Scheduler, WorkerHandle, Workers};
use super::thinker::Question;
use super::worker::{Convert, Worker, WorkerSpec};
use crate::compute::Backend;
use crate::metrics::METRICS;
use crate::models::batch::{self, Limits, Model, SessionId};
use crate::models::roles::Text;

/// A picture's layers are alike, so its warm-up stops after this many steps.
const PICTURE_STEPS: usize = 6;

/// On a GPU, a warm-up that is quicker than this goes mostly on allocating and on loading kernels. Admission would take
/// that for a caller's cost, so it is run again.
const QUICK_WARM_UP: Duration = Duration::from_secs(1);

/// What is the same for all of a stage's workers. `O` is its model's output, and `N` the input of the next stage.
pub struct StageSpec<O, N: Send + 'static> {
    pub stage: Stage,
    pub mailbox: usize,
    pub batch: usize,
    pub lead_ms: u32,
    pub next: Inlets<N>,
    pub convert: Convert<O, N>,
}

pub struct WorkerPool<B: Backend> {
    pub devices: Devices<B>,
    scheduler: Addr<Scheduler<B>>,
    handles: Vec<WorkerHandle<B>>,
    /// Each worker's stage, and the most jobs that it may hold.
    mailboxes: Vec<(Stage, usize)>,
    capacity: Capacity,
    /// The group of the devices that workers take turns on.
    shared_group: usize,
    leases: Leases,
}

impl<B: Backend> WorkerPool<B> {
    pub fn new(devices: Devices<B>, scheduler: Addr<Scheduler<B>>) -> Self {
        let mut capacity = Capacity::default();
        let shared_group = capacity.add_group(devices.sites[0].len());
        Self {
            devices,
            scheduler,
            handles: Vec::new(),
            mailboxes: Vec::new(),
            capacity,
            shared_group,
            leases: Leases::default(),
        }
    }

    /// Starts this many workers at a site, each warmed up on one sequence of inputs.
    pub fn start<M: Model<B>, N: Send>(
        &mut self,
        spec: &StageSpec<M::Output, N>,
        (site, workers): (usize, usize),
        model: &Arc<M>,
        mut warm_up: impl FnMut(&mut B) -> Result<Vec<M::Input>>,
    ) -> Result<Inlets<M::Input>> {
        let (stage, mut inlets) = (spec.stage, Inlets::new());
        for index in 0..workers {
            let (id, shared) = (WorkerId(self.handles.len()), self.devices.sites[site].len());
            self.devices.device(site).synchronize()?;
            let mut own = self.devices.device(site).new_stream(stage == Stage::Sight)?;
            let limits = Limits { batch: spec.batch, is_shared: own.is_none() };
            let device = own.as_mut().unwrap_or_else(|| self.devices.device(site));
            let mut memory = model.memory(device, limits);
            let mut run = || -> Result<Duration> {
                let inputs = vec![warm_up(device)?];
                let (began, mut steps) =
                    (Instant::now(), 1..if stage == Stage::Sight { PICTURE_STEPS } else { usize::MAX });
                let outcome =
                    batch::run_while(&**model, device, (&mut memory, limits), inputs, |_| steps.next().is_some());
                device.synchronize()?;
                outcome?;
                model.forget(SessionId::default(), &mut memory);
                Ok(began.elapsed())
            };
            let first = run()?;
            let took = if !limits.is_shared && first < QUICK_WARM_UP { run()? } else { first };
            tracing::debug!("the {} warmed up in {took:.0?}", stage.name());

            let group = if limits.is_shared { self.shared_group } else { self.capacity.add_group(1) };
            // A turn has no picture, and takes only one worker of each stage.
            let is_in_turn = stage != Stage::Sight && (index == 0 || !limits.is_shared);
            self.capacity.add_worker(group, spec.batch, if is_in_turn { took } else { Duration::ZERO });
            if limits.is_shared {
                self.leases.enrol(id, stage);
            }
            let is_slot = !limits.is_shared || (index < shared && stage != Stage::AudioEncoder);
            METRICS.stage_slots.of(stage.name()).inc_by(is_slot.into());
            let own_spec = WorkerSpec {
                id,
                stage,
                limits,
                lead: Duration::from_millis(spec.lead_ms.into()),
                device: own,
                next: spec.next.clone(),
                convert: spec.convert,
                updates: self.scheduler.clone().recipient(),
                returns: self.scheduler.clone().recipient(),
            };
            let worker = Worker::new(own_spec, Arc::clone(model), memory);
            let worker = Worker::start_in_arbiter(&Arbiter::new().handle(), |_| worker);
            let lease = limits.is_shared.then(|| worker.clone().recipient());
            self.handles.push(WorkerHandle { control: worker.clone().recipient(), lease });
            self.mailboxes.push((stage, spec.mailbox));
            inlets.push((id, worker.recipient()));
        }
        Ok(inlets)
    }

    pub fn start_remote(&mut self, endpoint: Endpoint, mailbox: usize, talkers: Inlets<Text>) -> Inlets<Question> {
        let (id, updates) = (WorkerId(self.handles.len()), self.scheduler.clone().recipient());
        let remote =
            Remote::start_in_arbiter(&Arbiter::new().handle(), move |_| Remote::new(id, endpoint, talkers, updates));
        let group = self.capacity.add_group(1);
        self.capacity.add_worker(group, 1, Duration::ZERO);
        METRICS.stage_slots.of(Stage::Thinker.name());
        self.handles.push(WorkerHandle { control: remote.clone().recipient(), lease: None });
        self.mailboxes.push((Stage::Thinker, mailbox));
        vec![(id, remote.recipient())]
    }

    pub fn finish(self, first_stages: FirstStages, voices: Vec<Voice>) -> (Workers<B>, Vec<(Stage, usize)>, Capacity) {
        let devices = self.devices.sites.into_iter().flatten().collect();
        (
            Workers { handles: self.handles, first_stages, leases: self.leases, devices, voices },
            self.mailboxes,
            self.capacity,
        )
    }
}
