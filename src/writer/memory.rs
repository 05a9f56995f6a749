//! How much memory the buffers of a write may take.

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;

use crate::options::Settings;

/// Each consumer's share of `write_buffer_size`, in bytes.
pub(crate) fn buffer_size(settings: &Settings, context: &TaskContext, consumers: usize) -> usize {
    const MIN_EFFICIENT_BYTES: usize = 32 << 20;
    let (wanted, consumers) = (settings.write_buffer_size, consumers.max(1));
    let share = (wanted / consumers).max(wanted.min(MIN_EFFICIENT_BYTES));
    share.min(share_of_limit(context, consumers))
}

/// The `consumers` of one kind of buffer share a sixth of the memory limit. A write has several
/// kinds at a time, and its query needs memory too.
pub(super) fn share_of_limit(context: &TaskContext, consumers: usize) -> usize {
    match context.memory_pool().memory_limit() {
        MemoryLimit::Finite(limit) => limit / 6 / consumers.max(1),
        MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
    }
}
