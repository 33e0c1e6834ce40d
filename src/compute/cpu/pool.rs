//! The threads of one CPU device.
//!
//! A decode step is a few hundred operations of some microseconds each, so helpers spin between operations and
//! sleep only between steps. Tasks are claimed, not assigned: a helper that the system has descheduled, or that
//! is slow to wake, delays nothing it has not started.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

/// Long enough to span any serial work between two operations.
const SPIN: Duration = Duration::from_micros(300);

type Task<'a, T> = dyn Fn(usize, &mut T) + Sync + 'a;

/// Each thread has a `T` of its own as scratch memory.
pub struct Pool<T: 'static> {
    shared: Arc<Shared<T>>,
    wake: Sender<()>,
    threads: usize,
    scratch: T,
}

struct Shared<T: 'static> {
    /// The task and how many times it runs. Written only while nothing is unfinished.
    job: UnsafeCell<Option<(&'static Task<'static, T>, usize)>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    sleepers: AtomicUsize,
    resting: AtomicBool,
    panicked: AtomicBool,
}

// SAFETY: `job` is written by the pool's owner while no task is claimed, and read only after a claim, which
// synchronises with the store that published it. The task itself is `Sync`.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// Runs tasks until none is left to claim, and says whether there were any.
    fn work(&self, scratch: &mut T) -> bool {
        let mut worked = false;
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: our claim keeps `unfinished` above zero, so `run` has neither returned nor replaced the job.
            let (task, count) = unsafe { *self.job.get() }.expect("a claim follows a job");
            if catch_unwind(AssertUnwindSafe(|| task(count - left, scratch))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
            worked = true;
        }
        worked
    }

    fn help(&self, wake: &Receiver<()>, mut scratch: T) {
        loop {
            self.sleepers.fetch_add(1, AcqRel);
            if wake.recv().is_err() {
                return;
            }
            self.sleepers.fetch_sub(1, AcqRel);
            let mut busy_at = Instant::now();
            while busy_at.elapsed() < SPIN && !self.resting.load(Relaxed) {
                if self.work(&mut scratch) {
                    busy_at = Instant::now();
                }
                std::hint::spin_loop();
            }
        }
    }
}

impl<T: Default> Pool<T> {
    /// The thread that calls [`Self::run`] counts as one of `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            job: UnsafeCell::new(None),
            unclaimed: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            sleepers: AtomicUsize::new(0),
            resting: AtomicBool::new(false),
            panicked: AtomicBool::new(false),
        });
        let (wake, woken) = crossbeam_channel::bounded(threads.max(2) - 1);
        for _ in 1..threads {
            let (shared, woken) = (Arc::clone(&shared), woken.clone());
            std::thread::Builder::new().name("compute".into()).spawn(move || shared.help(&woken, T::default()))?;
        }
        Ok(Self { shared, wake, threads: threads.max(1), scratch: T::default() })
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Sends the helpers to sleep now. While they spin no core is idle, and the system may then wake the next step's
    /// thread on a helper's core, where the two would run at half speed.
    pub fn rest(&self) {
        self.shared.resting.store(true, Relaxed);
    }

    /// Calls `task` once with each index below `count`, and returns when all have finished.
    pub fn run(&mut self, count: usize, task: &Task<'_, T>) {
        if count == 1 || self.threads == 1 {
            return (0..count).for_each(|index| task(index, &mut self.scratch));
        }
        let shared = &*self.shared;
        // SAFETY: the last job is finished, so nobody reads `job`. The task's lifetime is erased, but it is used
        // only under a claim, and this function neither returns nor unwinds before every claim is finished.
        unsafe { *shared.job.get() = Some((std::mem::transmute::<&Task<'_, T>, &Task<'static, T>>(task), count)) };
        shared.resting.store(false, Relaxed);
        shared.unfinished.store(count, Relaxed);
        shared.unclaimed.store(count, Release);
        for _ in 0..shared.sleepers.load(Relaxed).min(count.saturating_sub(1)) {
            // A full channel already holds a wake-up for every helper.
            let _ = self.wake.try_send(());
        }
        shared.work(&mut self.scratch);
        let mut spins = 0_u32;
        while shared.unfinished.load(Acquire) > 0 {
            spins = spins.saturating_add(1);
            // The helper may be waiting for this very core.
            if spins > 2000 { std::thread::yield_now() } else { std::hint::spin_loop() }
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a compute task panicked");
    }
}

/// Part `index` of `0..len`, cut into `parts` that are as equal as can be.
pub fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

/// A slice that tasks write different parts of.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out parts, whose callers promise that they do not overlap.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub fn as_ptr(&self) -> *const T {
        self.start
    }

    /// # Safety
    /// No part that overlaps this one may be alive at the same time, on any thread.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "exclusive by the caller's promise")]
    pub unsafe fn part(&self, first: usize, len: usize) -> &mut [T] {
        assert!(first <= self.len && len <= self.len - first);
        // SAFETY: in bounds by the check, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut pool = Pool::<()>::new(4).unwrap();
        for count in (0..40).cycle().take(2000) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &|index, ()| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::<()>::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|index, ()| assert_ne!(index, 5)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.run(8, &|index, ()| _ = sum.fetch_add(index, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
