//! Keeps resident memory from creeping up as calls come and go.

use std::time::{Duration, Instant};

use actix_web::web;

use super::State;
use crate::compute::heap;
use crate::metrics::METRICS;
use crate::pool::{self, Priority};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Trimming holds up other threads' allocations for a moment, so a server that is never idle does it seldom.
const BUSY_TRIM_EVERY: Duration = Duration::from_secs(60);

/// Trims the heap once the models have loaded, and then whenever the last caller has gone.
pub async fn keep_heap_trimmed(state: web::Data<State>) {
    let (mut trimmed_at, mut lines_when_idle) = (Instant::now(), None);
    loop {
        let lines = Some(state.lines_taken());
        let is_idle = METRICS.connections.get() == 0 && METRICS.actors.of("session").get() == 0;
        if lines != lines_when_idle && (is_idle || trimmed_at.elapsed() >= BUSY_TRIM_EVERY) {
            // Not at a low priority, since it holds locks that the models need.
            pool::run(Priority::Live, heap::trim).await.ok();
            (trimmed_at, lines_when_idle) = (Instant::now(), lines.filter(|_| is_idle));
        }
        tokio::time::sleep(CHECK_EVERY).await;
    }
}
