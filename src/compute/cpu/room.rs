//! How much more memory this process can take before the system would kill it.

use sysinfo::{CGroupLimits, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// The least that the machine and the process's control group have left. `None` on a system that does not say. Swap
/// does not count, since every step reads the weights.
pub fn free_bytes() -> Option<usize> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let group = system.process(pid).and_then(Process::cgroup_limits);
    (system.total_memory() > 0).then(|| least(system.available_memory(), group) as usize)
}

/// A group's `free_memory` counts the file cache as used, and reading the weights fills that.
fn least(machine: u64, group: Option<CGroupLimits>) -> u64 {
    group.map_or(machine, |group| machine.min(group.total_memory.saturating_sub(group.rss)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts_and_the_file_cache_does_not() {
        let group = || Some(CGroupLimits { total_memory: 5000, free_memory: 10, free_swap: 9000, rss: 1000 });
        assert_eq!([least(8000, None), least(8000, group()), least(3000, group())], [8000, 4000, 3000]);
        assert!(free_bytes().unwrap() > 0);
    }
}
