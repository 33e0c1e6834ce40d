//! Times jobs and streams on their real way through the scheduler and the workers.

use std::time::{Duration, Instant};

use actix::Recipient;
use anyhow::{Context as _, Result, bail};
use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use super::{DuplexUnit, Engine, Inbox, Job, JobId, Opening, Progress, Report, Urgency, Utterance};
use crate::media::Pixels;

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

/// The same for conversations with a full-duplex model, which each hear `sound` over and over, and see any `picture`
/// anew with each unit. A frame is timed from when its sound would have come, even if the one before it was late.
pub async fn time_conversations(
    engine: &Engine,
    (opening, period): (&Opening, Duration),
    (sound, picture): (&[f32], Option<&Pixels>),
    [count, frames]: [u32; 2],
) -> Result<Vec<Duration>> {
    let (id, length, mut sessions) = (JobId(0), DuplexUnit::samples_in(period), Vec::new());
    for _ in 0..count {
        let (session, (inbox, mut reports)) = (engine.admit(Default::default()).await?, Inbox::open());
        session.submit(id, Job::Converse { period }, inbox.clone());
        session.feed(
            id,
            DuplexUnit { opening: Some(opening.clone()), samples: vec![0.0; length], ..DuplexUnit::default() },
        );
        while !matches!(next_result(&mut reports).await?, (_, Report::Frame(_))) {}
        sessions.push((session, inbox, reports));
    }
    let began = Instant::now();
    let converse =
        async |(index, (session, inbox, reports)): (u32, &mut (super::SessionHandle, Recipient<Progress>, _))| {
            let (mut sound, mut took) = (sound.iter().copied().cycle(), Vec::new());
            for nth in 0..frames {
                let due = began + period * index / count + period * nth;
                tokio::time::sleep_until(due.into()).await;
                let mut unit = DuplexUnit { samples: sound.by_ref().take(length).collect(), ..DuplexUnit::default() };
                if let Some(picture) = picture {
                    session.submit(
                        JobId(u64::from(nth) + 1),
                        Job::See(picture.clone(), Urgency::Awaited),
                        inbox.clone(),
                    );
                    while unit.pictures.is_empty() {
                        if let (_, Report::Seen(seen)) = next_result(reports).await? {
                            unit.pictures.push(seen);
                        }
                    }
                }
                session.feed(id, unit);
                took.push(next_result(reports).await?.0 - due);
            }
            anyhow::Ok(took)
        };
    Ok(try_join_all((0..).zip(&mut sessions).map(converse)).await?.concat())
}
