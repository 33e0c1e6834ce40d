//! What the process counts and times, for `/metrics`. Nothing decides anything by these.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    registry: Registry,
    resident_bytes: Gauge,
    pub connections: Gauge,
    pub sessions: Gauge,
    pub sessions_talking: Gauge,
    pub talking_limit: Gauge,
    pub actors: By<Gauge>,
    pub jobs: Gauge,
    pub stage_slots: By<Gauge>,
    pub queue_depth: By<Gauge>,
    pub batch_size: By<Histogram>,
    pub step_seconds: By<Histogram>,
    pub missed_deadlines: By<Counter>,
    pub worker_restarts: By<Counter>,
    pub playback_stalls: Counter,
    pub kv_pages: By<Gauge>,
    pub latency_seconds: By<Histogram>,
    pub responses: By<Counter>,
    pub refusals: By<Counter>,
    pub recordings: By<Counter>,
}

/// A metric for each value of one label. The values are ours and never a client's, so there are few.
pub struct By<M> {
    label: &'static str,
    family: Family<[(&'static str, &'static str); 1], M>,
}

impl<M: Clone> By<M> {
    pub fn of(&self, value: &'static str) -> M {
        self.family.get_or_create(&[(self.label, value)]).clone()
    }
}

/// Counts as one in a gauge for as long as it lives.
pub struct Counted(Gauge);

impl Counted {
    pub fn among(gauge: Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

struct Enrolment(Registry);

impl Enrolment {
    fn one<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.0.register(format!("antiphon_{name}"), help, metric.clone());
        metric
    }

    fn by<M>(&mut self, name: &str, label: &'static str, help: &str, new: fn() -> M) -> By<M>
    where
        Family<[(&'static str, &'static str); 1], M>: Metric + Clone,
    {
        let family = Family::new_with_constructor(new);
        self.0.register(format!("antiphon_{name}"), help, family.clone());
        By { label, family }
    }
}

impl Metrics {
    fn new() -> Self {
        let (mut all, resident_bytes) = (Enrolment(Registry::default()), Gauge::default());
        all.0.register("process_resident_memory_bytes", "Resident memory", resident_bytes.clone());
        let (gauge, counter) = (Gauge::default, Counter::default);
        let sizes = || Histogram::new(exponential_buckets(1.0, 2.0, 8));
        let steps = || Histogram::new(exponential_buckets(0.00025, 2.0, 13));
        let waits = || Histogram::new([0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0]);
        Self {
            resident_bytes,
            connections: all
                .one("connections", "Open WebSockets and calls, and requests for a model that are under way"),
            sessions: all.one("sessions", "Sessions that hold a place"),
            sessions_talking: all.one("sessions_talking", "Sessions that have had a turn in the last 15 s"),
            talking_limit: all.one("talking_limit", "The most sessions that may now be talking"),
            actors: all.by("actors", "kind", "Living actors that belong to a session", gauge),
            jobs: all.one("jobs", "Jobs that the scheduler holds"),
            stage_slots: all.by("stage_slots", "stage", "How many steps of a stage can run at once", gauge),
            queue_depth: all.by("queue_depth", "stage", "Tasks that are waiting for a stage or running at it", gauge),
            batch_size: all.by("batch_size", "stage", "Tasks that shared a step", sizes),
            step_seconds: all.by("step_seconds", "stage", "How long a step held its device", steps),
            missed_deadlines: all.by("missed_deadlines", "stage", "Results that a caller got late", counter),
            worker_restarts: all.by("worker_restarts", "stage", "Workers that failed and were rebuilt", counter),
            playback_stalls: all.one("playback_stalls", "Chunks of sound that came after playback had run dry"),
            kv_pages: all.by("kv_pages", "holder", "Pages of the thinkers' caches", gauge),
            latency_seconds: all.by("latency_seconds", "until", "From a turn's end or a request", waits),
            responses: all.by("responses", "status", "Responses that have ended", counter),
            refusals: all.by("refusals", "reason", "Callers that were turned away or cut off", counter),
            recordings: all.by("recordings", "status", "Recordings that have ended", counter),
            registry: all.0,
        }
    }

    /// In the OpenMetrics text format.
    pub fn text(&self) -> String {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kilobytes = status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
        self.resident_bytes.set(kilobytes.unwrap_or(0_i64) << 10);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("writing to memory cannot fail");
        text
    }
}
