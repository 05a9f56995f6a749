//! Lets a partition that has finished its share take over rows that another has not begun.
//!
//! Rows move only between partitions that are running with the same task context, and only until
//! one is run a second time. So a plan that is run again, or one partition at a time, still returns
//! every row once.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use datafusion::execution::TaskContext;
use parking_lot::Mutex;

use super::access::{AccessPlan, FragmentRanges};

/// The rows that a scan's partitions have yet to read.
#[derive(Default)]
pub(super) struct WorkPool(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    queues: Vec<Queue>,
    /// The task context of the first partition that ran.
    task: Weak<TaskContext>,
    /// A second execution has begun, and the two cannot be told apart.
    is_closed: bool,
}

struct Queue {
    partition: usize,
    fragments: VecDeque<FragmentRanges>,
}

impl Queue {
    fn rows(&self) -> u64 {
        self.fragments.iter().map(FragmentRanges::rows).sum()
    }
}

/// A partition's place in the pool. Dropping it discards the rows that are left there.
pub(super) struct Worker {
    pool: Arc<WorkPool>,
    queue: usize,
}

impl WorkPool {
    /// Puts `share` into the pool. `None` means that the partition has to read it alone.
    pub(super) fn join(
        self: &Arc<Self>,
        partition: usize,
        share: &AccessPlan,
        task: &Arc<TaskContext>,
    ) -> Option<Worker> {
        let (mut pool, task) = (self.0.lock(), Arc::downgrade(task));
        if pool.queues.is_empty() {
            pool.task = task.clone();
        }
        let has_run = pool.queues.iter().any(|it| it.partition == partition);
        if pool.is_closed || has_run || !pool.task.ptr_eq(&task) {
            pool.is_closed = true;
            return None;
        }
        pool.queues.push(Queue {
            partition,
            fragments: share.0.clone().into(),
        });
        Some(Worker {
            pool: Arc::clone(self),
            queue: pool.queues.len() - 1,
        })
    }
}

impl Worker {
    /// The next rows to read, from at most `zones` zones. Once its own are gone, it takes the
    /// later half of the longest queue, if that has `min_rows`.
    pub(super) fn next(&self, zones: usize, min_rows: u64) -> Option<FragmentRanges> {
        let mut pool = self.pool.0.lock();
        if pool.queues[self.queue].fragments.is_empty() && !pool.is_closed {
            let longest = pool.queues.iter_mut().max_by_key(|queue| queue.rows());
            let longest = longest.filter(|queue| queue.rows() >= min_rows)?;
            let rows = AccessPlan(longest.fragments.iter().cloned().collect());
            let [kept, taken] = <[AccessPlan; 2]>::try_from(rows.split(2)).ok()?;
            longest.fragments = kept.0.into();
            pool.queues[self.queue].fragments = taken.0.into();
        }
        let own = &mut pool.queues[self.queue].fragments;
        let front = own.front_mut()?.take_zones(zones);
        own.pop_front_if(|fragment| fragment.ranges.is_empty());
        Some(front)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.pool.0.lock().queues[self.queue].fragments.clear();
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::stats::ZONE_ROWS;
    use crate::table::FragmentSize;

    fn table() -> AccessPlan {
        let sizes = [90_000, 5, 70_000].map(|rows| FragmentSize { rows, deleted: 0 });
        let mut plan = AccessPlan::whole(&sizes, |_| true);
        plan.narrow(|fragment| fragment.retain_zones(|zone| zone % 4 != 1));
        plan
    }

    fn addresses(fragments: &[FragmentRanges]) -> Vec<(usize, u32)> {
        let mut rows = Vec::new();
        for fragment in fragments {
            let offsets = fragment.ranges.iter().cloned().flatten();
            rows.extend(offsets.map(|offset| (fragment.position, offset)));
        }
        rows.sort_unstable();
        rows
    }

    fn drain(worker: &Worker) -> Vec<FragmentRanges> {
        std::iter::from_fn(|| worker.next(2, ZONE_ROWS.into())).collect()
    }

    #[test]
    fn every_row_is_read_once_however_the_workers_take_turns() {
        for seed in 0..5 {
            let (pool, task) = (Arc::<WorkPool>::default(), Arc::default());
            let shares = table().split(3).into_iter().enumerate();
            let mut workers =
                Vec::from_iter(shares.filter_map(|(at, share)| pool.join(at, &share, &task)));
            let (mut random, mut read) = (StdRng::seed_from_u64(seed), Vec::new());
            while !workers.is_empty() {
                // The first worker is much the fastest.
                let turn = random.random_range(0..workers.len() + 6).saturating_sub(6);
                match workers[turn].next(2, ZONE_ROWS.into()) {
                    Some(rows) => read.push(rows),
                    None => drop(workers.remove(turn)),
                }
            }
            assert_eq!(addresses(&read), addresses(&table().0));
        }
    }

    #[test]
    fn an_idle_worker_takes_most_of_a_stalled_share() {
        let (pool, task) = (Arc::<WorkPool>::default(), Arc::default());
        let shares = table().split(2);
        let [idle, stalled] = [0, 1].map(|at| pool.join(at, &shares[at], &task).unwrap());
        drain(&idle);
        assert!(AccessPlan(drain(&stalled)).rows() < ZONE_ROWS.into());
    }

    #[test]
    fn no_rows_move_once_a_second_execution_begins() {
        let (pool, task) = (Arc::<WorkPool>::default(), Arc::default());
        let shares = table().split(2);
        let workers = [0, 1].map(|at| pool.join(at, &shares[at], &task).unwrap());
        assert!(pool.join(0, &shares[0], &task).is_none());
        for (worker, share) in workers.iter().zip(&shares) {
            assert_eq!(addresses(&drain(worker)), addresses(&share.0));
        }
    }

    #[test]
    fn a_partition_of_another_task_reads_alone() {
        let (pool, shares) = (Arc::<WorkPool>::default(), table().split(2));
        let tasks: [Arc<TaskContext>; 2] = Default::default();
        assert!(pool.join(0, &shares[0], &tasks[0]).is_some());
        assert!(pool.join(1, &shares[1], &tasks[1]).is_none());
    }
}
