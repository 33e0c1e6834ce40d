//! One worker's part of its stage's metrics.

use std::time::Duration;

use super::job::Stage;
use crate::metrics::METRICS;

pub struct Telemetry {
    stage: &'static str,
    tasks: usize,
    pages: [usize; 3],
}

impl Telemetry {
    pub fn new(stage: Stage) -> Self {
        let stage = stage.name();
        // Each shows as zero from the start.
        METRICS.queue_depth.of(stage);
        METRICS.missed_deadlines.of(stage);
        METRICS.worker_restarts.of(stage);
        Self { stage, tasks: 0, pages: [0; 3] }
    }

    pub fn stepped(&self, took: Duration, batch: usize) {
        tracing::trace!(self.stage, ?took, batch, "step");
        METRICS.step_seconds.of(self.stage).observe(took.as_secs_f64());
        if batch > 0 {
            METRICS.batch_size.of(self.stage).observe(batch as f64);
        }
    }

    pub fn restarted(&self) {
        METRICS.worker_restarts.of(self.stage).inc();
    }

    pub fn holds(&mut self, tasks: usize, pages: [usize; 3]) {
        if tasks != self.tasks {
            METRICS.queue_depth.of(self.stage).inc_by(tasks as i64 - self.tasks as i64);
        }
        if pages != self.pages {
            for (index, holder) in ["sessions", "instructions", "free"].into_iter().enumerate() {
                METRICS.kv_pages.of(holder).inc_by(pages[index] as i64 - self.pages[index] as i64);
            }
        }
        (self.tasks, self.pages) = (tasks, pages);
    }
}
