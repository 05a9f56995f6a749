//! Keeps a join's filter from making a table look empty.
//!
//! `NULL NOT IN (SELECT k FROM t)` is true only if `t` has no rows, yet DataFusion offers that
//! join's filter like any other. So if a filter of unknown kind removes every row of a scan, one
//! row is returned after all. It failed the filter, so it matches nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::stream::ScanPartition;

/// For each partition, whether it has ended without a row.
#[derive(Debug)]
pub(super) struct NullAwareJoinGuard(Mutex<Vec<bool>>);

impl NullAwareJoinGuard {
    pub(super) fn new(partitions: usize) -> Self {
        Self(Mutex::new(vec![false; partitions]))
    }

    pub(super) fn run(
        self: Arc<Self>,
        partition: usize,
        scan: ScanPartition,
        task: Arc<TaskContext>,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        self.0.lock()[partition] = false;
        let unfiltered = ScanPartition {
            share: Arc::clone(&scan.plan.access),
            worker: None,
            dynamic: Vec::new(),
            key_filters: Vec::new(),
            limit: Some(1),
            ..scan.clone()
        };
        let is_empty = Arc::new(AtomicBool::new(true));
        let marked = Arc::clone(&is_empty);
        let batches = scan
            .run(Arc::clone(&task))
            .inspect(move |_| marked.store(false, Ordering::Relaxed));
        let fallback = async move {
            let mut ended_empty = self.0.lock();
            ended_empty[partition] = is_empty.load(Ordering::Relaxed);
            let all_empty = ended_empty.iter().all(|is_empty| *is_empty);
            if all_empty {
                unfiltered.run(task)
            } else {
                stream::empty().boxed()
            }
        };
        batches.chain(stream::once(fallback).flatten()).boxed()
    }
}
