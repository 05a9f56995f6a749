//! Collects the integer keys of a hash join's build side, for the scans on its probe side.
//!
//! DataFusion's own filter for a join probes the join's hash table, which is then most of a scan's
//! time. A scan uses the [`KeySet`] made here instead, from the moment that it is complete.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::task::{Poll, ready};

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::{Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::key_set::KeySet;

/// One thread makes the bitmap, so it has to be quick.
const MAX_KEYS: usize = 1 << 24;

/// Says that a row whose `column` is not among `keys` can be dropped.
#[derive(Debug, Clone)]
pub(super) struct KeyFilter {
    pub(super) column: usize,
    pub(super) keys: Arc<JoinKeys>,
    /// The id of the join's own dynamic filter, if that tests nothing more.
    pub(super) replaces: Option<u64>,
}

/// The values of one column of a join's build side.
#[derive(Debug)]
pub(super) struct JoinKeys {
    column: usize,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    Collecting(Collected),
    Complete(Arc<KeySet>),
    Unknown,
}

#[derive(Debug, Default)]
struct Collected {
    arrays: Vec<ArrayRef>,
    rows: usize,
    started: HashSet<usize>,
    finished: usize,
}

impl JoinKeys {
    pub(super) fn new(column: usize) -> Self {
        let state = Mutex::new(State::Collecting(Collected::default()));
        Self { column, state }
    }

    /// `None` unless it has every key.
    pub(super) fn get(&self) -> Option<Arc<KeySet>> {
        match &*self.state.lock() {
            State::Complete(keys) => Some(Arc::clone(keys)),
            State::Collecting(_) | State::Unknown => None,
        }
    }

    /// A partition that runs a second time, as in a recursive query, may have other keys.
    fn start(&self, partition: usize) {
        let mut state = self.state.lock();
        let is_first = match &mut *state {
            State::Collecting(collected) => collected.started.insert(partition),
            State::Complete(_) | State::Unknown => false,
        };
        if !is_first {
            *state = State::Unknown;
        }
    }

    /// Takes the next `item` of one of so many `partitions`.
    fn observe(&self, item: Option<&Result<RecordBatch>>, partitions: usize) {
        let mut state = self.state.lock();
        let State::Collecting(collected) = &mut *state else {
            return;
        };
        match item {
            Some(Ok(batch)) if collected.rows + batch.num_rows() <= MAX_KEYS => {
                collected.rows += batch.num_rows();
                collected.arrays.push(Arc::clone(batch.column(self.column)));
            }
            Some(_) => *state = State::Unknown,
            None if collected.finished + 1 < partitions => collected.finished += 1,
            None => {
                let keys = KeySet::of(&collected.arrays);
                *state = keys.map_or(State::Unknown, |keys| State::Complete(Arc::new(keys)));
            }
        }
    }
}

/// Passes on the rows of a join's build side, and shows them to its [`JoinKeys`].
#[derive(Debug)]
pub(crate) struct LanceJoinKeysExec {
    pub(super) input: Arc<dyn ExecutionPlan>,
    pub(super) keys: Vec<Arc<JoinKeys>>,
}

impl DisplayAs for LanceJoinKeysExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !matches!(format, DisplayFormatType::TreeRender) {
            write!(f, "{}: ", self.name())?;
        }
        let schema = self.schema();
        let names = (self.keys.iter()).map(|keys| schema.field(keys.column).name().as_str());
        write!(f, "keys=[{}]", Vec::from_iter(names).join(", "))
    }
}

impl ExecutionPlan for LanceJoinKeysExec {
    fn name(&self) -> &str {
        "LanceJoinKeysExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Ok([input]) = <[_; 1]>::try_from(children) else {
            return internal_err!("{} takes one input", self.name());
        };
        let keys = self.keys.clone();
        Ok(Arc::new(Self { input, keys }))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        self.input.partition_statistics(partition)
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (all, partitions) = (
            self.keys.clone(),
            self.properties().partitioning.partition_count(),
        );
        all.iter().for_each(|keys| keys.start(partition));
        let mut batches = self.input.execute(partition, task)?;
        let observed = stream::poll_fn(move |context| {
            let item = ready!(batches.poll_next_unpin(context));
            all.iter()
                .for_each(|keys| keys.observe(item.as_ref(), partitions));
            Poll::Ready(item)
        });
        // Its end must count once.
        let observed = RecordBatchStreamAdapter::new(self.schema(), observed.fuse());
        Ok(Box::pin(observed))
    }
}
