//! Threads for work that needs no device, and would hold up a model's thread or one that serves sockets.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use crossbeam_channel::Sender;
use tokio::sync::{Semaphore, oneshot};

/// A session has one task in a queue for each worker, so only a config with limits past this could fill a queue.
const QUEUE: usize = 8192;
/// A task may only be waiting for espeak-ng or ffmpeg, so a small machine has more threads than cores.
const MIN_THREADS: usize = 4;
/// A message that holds a second of audio is parsed in less time than another thread takes to wake.
const INLINE_BYTES: usize = 96 << 10;
const LIVE_BYTES: usize = 2 << 20;

#[cfg(target_os = "linux")]
const BULK_NICENESS: i32 = 10;

type Task = Box<dyn FnOnce() + Send>;

/// Each has threads of its own, so that bulk work never makes a live task wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// A few milliseconds of a live turn.
    Live,
    /// Gets about a tenth of a core that the models or the sockets also want.
    Bulk,
    /// The same, for whole files, which may keep a thread for minutes.
    File,
}

#[derive(Debug, thiserror::Error)]
#[error("a task on the CPU pool panicked")]
pub struct Panicked;

struct Pool {
    queue: Sender<Task>,
    /// The threads that [`run`] may occupy. The rest are kept for [`spawn`].
    share: Semaphore,
}

static POOLS: LazyLock<[Pool; 3]> = LazyLock::new(|| [Priority::Live, Priority::Bulk, Priority::File].map(Pool::start));

impl Pool {
    fn start(priority: Priority) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get).max(MIN_THREADS);
        let (queue, tasks) = crossbeam_channel::bounded::<Task>(QUEUE);
        let name = ["pool-live", "pool-bulk", "pool-file"][priority as usize];
        for _ in 0..threads {
            let tasks = tasks.clone();
            let work = move || {
                if priority != Priority::Live {
                    lower_priority();
                }
                tasks.into_iter().for_each(|task| drop(catch_unwind(AssertUnwindSafe(task))));
            };
            std::thread::Builder::new().name(name.into()).spawn(work).expect("the CPU pool's threads start");
        }
        Self { queue, share: Semaphore::new(threads / 2) }
    }
}

/// Gives this thread, and the programs that it starts, a lower priority. Only Linux keeps one for each thread.
fn lower_priority() {
    #[cfg(target_os = "linux")]
    if let Err(cause) = rustix::process::nice(BULK_NICENESS) {
        tracing::warn!("bulk work will compete with the models, since its priority cannot be lowered: {cause}");
    }
}

/// Blocks while the queue is full.
pub fn spawn(priority: Priority, task: impl FnOnce() + Send + 'static) {
    POOLS[priority as usize].queue.send(Box::new(task)).expect("the CPU pool's threads never end");
}

/// Awaits a task's result. Callers take turns at half of the threads, which bounds the memory of what is being
/// decoded. A task whose future is dropped before its turn never runs.
pub async fn run<T: Send + 'static>(
    priority: Priority,
    task: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Panicked> {
    let turn = POOLS[priority as usize].share.acquire().await;
    let (sender, result) = oneshot::channel();
    spawn(priority, move || {
        let _turn = turn;
        sender.send(task()).ok();
    });
    result.await.map_err(|_| Panicked)
}

/// Where a few passes over this many bytes belong. `None` if they are too short to be worth another thread.
pub fn priority_for(bytes: usize) -> Option<Priority> {
    (bytes > INLINE_BYTES).then_some(if bytes > LIVE_BYTES { Priority::Bulk } else { Priority::Live })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_panic_costs_neither_a_thread_nor_a_turn() {
        for _ in 0..std::thread::available_parallelism().unwrap().get() + MIN_THREADS {
            assert!(run(Priority::Live, || std::panic::resume_unwind(Box::new(()))).await.is_err());
        }
        assert_eq!(run(Priority::Live, || 7).await.unwrap(), 7);
    }

    #[tokio::test]
    async fn awaited_bulk_tasks_leave_threads_for_all_other_work() {
        let (release, gate) = crossbeam_channel::bounded::<()>(0);
        let stuck = |gate: crossbeam_channel::Receiver<()>| Box::pin(run(Priority::Bulk, move || gate.recv()));
        let mut tasks = Vec::from_iter((0..1000).map(|_| stuck(gate.clone())));
        assert!(tasks.iter_mut().all(|task| task.now_or_never().is_none()));
        let (sender, spawned) = oneshot::channel();
        spawn(Priority::Bulk, move || sender.send(()).unwrap());
        spawned.await.unwrap();
        run(Priority::Live, || ()).await.unwrap();
        drop(release);
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn only_bulk_threads_have_a_low_priority() {
        let niceness = || rustix::process::getpriority_process(None).unwrap();
        let usual = niceness();
        assert_eq!(run(Priority::Bulk, niceness).await.unwrap(), (usual + BULK_NICENESS).min(19));
        assert_eq!([run(Priority::Live, niceness).await.unwrap(), niceness()], [usual; 2]);
    }
}
