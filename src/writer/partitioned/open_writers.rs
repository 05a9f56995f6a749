//! Limits the files that partitioned writes keep open while they still read their input.

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::writer::fragment_writer::{FragmentWriter, RowIds};
use crate::writer::spill::share_of_limit;

/// For all the writes of a process: half of the lowest common limit on file descriptors.
static LOCAL: Semaphore = Semaphore::const_new(128);
static REMOTE: Semaphore = Semaphore::const_new(16);
/// The most that an open file keeps as its write or upload buffer.
const LOCAL_BYTES: usize = 2 << 20;
const REMOTE_BYTES: usize = 5 << 20;

/// What one input may still open.
pub(super) struct OpenWriterLimit {
    shared: &'static Semaphore,
    left: usize,
}

impl OpenWriterLimit {
    /// For one of `inputs`.
    pub(super) fn new(stage: &FragmentWriter, inputs: usize, row_ids: RowIds) -> Self {
        let (shared, bytes) = match stage.writes_locally() {
            true => (&LOCAL, LOCAL_BYTES),
            false => (&REMOTE, REMOTE_BYTES),
        };
        // Lance's own writer cannot be told to end its pages, and an open file holds on to the ids
        // that its rows keep.
        let left = match stage.target.has_own_encoder() && row_ids == RowIds::New {
            true => share_of_limit(&stage.context, inputs) / bytes,
            false => 0,
        };
        Self { shared, left }
    }

    /// Leave to have one more file open for as long as the permit lives.
    pub(super) fn take(&mut self) -> Option<SemaphorePermit<'static>> {
        let left = self.left.checked_sub(1)?;
        let permit = self.shared.try_acquire().ok()?;
        self.left = left;
        Some(permit)
    }
}
