//! Times jobs and streams on their real way through the scheduler and the workers.

use std::time::{Duration, Instant};

use actix::prelude::*;
use anyhow::{Context as _, Result, bail};
use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use super::{Engine, Job, JobId, Progress, Report, Utterance};

/// Reports are read as soon as they come, so this is never reached.
const MAX_UNREAD: usize = 4096;

/// Passes on a session's reports, each with the time that it came.
pub struct Inbox(mpsc::Sender<(Instant, Progress)>);

impl Inbox {
    pub fn open() -> (Recipient<Progress>, mpsc::Receiver<(Instant, Progress)>) {
        let (sender, reports) = mpsc::channel(MAX_UNREAD);
        (Self(sender).start().recipient(), reports)
    }
}

impl Actor for Inbox {
    type Context = Context<Self>;
}

impl Handler<Progress> for Inbox {
    type Result = ();

    fn handle(&mut self, progress: Progress, _: &mut Context<Self>) {
        self.0.try_send((Instant::now(), progress)).ok();
    }
}

async fn next_result(reports: &mut mpsc::Receiver<(Instant, Progress)>) -> Result<(Instant, Report)> {
    let (at, Progress { report, .. }) = reports.recv().await.context("the engine has stopped")?;
    match report {
        Report::Failed(error) => Err(error.into()),
        Report::Refused(stage) => bail!("the {} has no room", stage.name()),
        Report::Busy(full) => Err(full.into()),
        report => Ok((at, report)),
    }
}

#[derive(Clone, Copy, Default)]
pub struct Lap {
    pub first_audio: Option<Duration>,
    pub samples: usize,
    pub total: Duration,
}

/// One more round comes first, to warm up.
pub async fn time_job(engine: &Engine, job: &Job, rounds: usize) -> Result<Vec<Lap>> {
    let (session, (inbox, mut reports), mut laps) =
        (engine.admit(Default::default()).await?, Inbox::open(), Vec::new());
    for round in 0..=rounds as u64 {
        let (began, mut lap) = (Instant::now(), Lap::default());
        session.submit(JobId(round), job.clone(), inbox.clone());
        loop {
            match next_result(&mut reports).await? {
                (_, Report::Accepted | Report::Text(_) | Report::Clause(_) | Report::Call(_)) => {}
                (at, Report::Audio(samples)) => {
                    lap.first_audio.get_or_insert(at - began);
                    lap.samples += samples.len();
                }
                (at, _) => break laps.push(Lap { total: at - began, ..lap }),
            }
        }
    }
    Ok(laps.split_off(1))
}

/// Opens streams whose phases are spread over one period, and pushes each the same unit in every period. Gives how long
/// each unit took.
pub async fn time_streams(
    engine: &Engine,
    unit: &Utterance,
    period: Duration,
    streams: u32,
    units: u32,
) -> Result<Vec<Duration>> {
    let (id, began) = (JobId(0), Instant::now());
    let stream = async |index: u32| {
        let (session, (inbox, mut reports)) = (engine.admit(Default::default()).await?, Inbox::open());
        let pushed_at = |nth: u32| began + period * index / streams + period * nth;
        session.submit(id, Job::Listen { period }, inbox);
        for nth in 0..units {
            tokio::time::sleep_until(pushed_at(nth).into()).await;
            session.push(id, unit.clone());
        }
        session.close(id);
        let mut took = Vec::new();
        loop {
            match next_result(&mut reports).await? {
                (at, Report::Heard(_)) => took.push(at - pushed_at(took.len() as u32)),
                (_, Report::Finished(_)) => return anyhow::Ok(took),
                _ => {}
            }
        }
    };
    Ok(try_join_all((0..streams).map(stream)).await?.concat())
}
