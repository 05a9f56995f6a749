//! Limits the files that partitioned writes keep open while they still read their input.

use lance_io::object_writer::initial_upload_size;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::writer::context::{RowIds, WriteContext};
use crate::writer::data_file::LOCAL_BUFFER_BYTES;
use crate::writer::memory::share_of_limit;

/// For all the writes of a process: half of the lowest common limit on file descriptors.
static LOCAL: Semaphore = Semaphore::const_new(128);
static REMOTE: Semaphore = Semaphore::const_new(16);

/// How many more files one input may open.
pub(super) struct OpenWriterLimit {
    shared: &'static Semaphore,
    left: usize,
}

impl OpenWriterLimit {
    /// For one of `inputs`.
    pub(super) fn new(context: &WriteContext, inputs: usize, row_ids: RowIds) -> Self {
        let (shared, bytes) = match context.writes_locally() {
            true => (&LOCAL, LOCAL_BUFFER_BYTES),
            false => (&REMOTE, initial_upload_size()),
        };
        // Lance's own writer cannot flush its pages on demand, and an open file buffers the stable
        // ids of all its rows. Neither would free the partition buffer.
        let left = match context.target.has_own_encoder() && row_ids == RowIds::New {
            true => share_of_limit(&context.task, inputs) / bytes,
            false => 0,
        };
        Self { shared, left }
    }

    /// Reserves one open file until the permit is dropped.
    pub(super) fn try_acquire(&mut self) -> Option<SemaphorePermit<'static>> {
        let left = self.left.checked_sub(1)?;
        let permit = self.shared.try_acquire().ok()?;
        self.left = left;
        Some(permit)
    }
}
