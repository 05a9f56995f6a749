//! Sizes the buffers of a write, and counts them in DataFusion's memory pool.
//!
//! Each buffer holds a [`Claim`] on a [`MemoryAccount`], which reserves the sum of its claims as far
//! as the pool has room. A claim never fails. An account that the pool does not cover is overdrawn,
//! and the writers then write out what they buffer. So a write neither fails for lack of memory nor
//! takes the pool past its limit, where the operators that feed it would fail.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use parking_lot::Mutex;

use crate::options::Settings;

/// A quarter of the pool, up to this much, is left for operators that cannot spill, such as a merge.
const MAX_HEADROOM_BYTES: usize = 64 << 20;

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

/// The accounts of one fragment writer. A [`SpillBuffer`](super::SpillBuffer) has its own reservation.
#[derive(Clone)]
pub(super) struct WriteMemory {
    /// Rows on their way to a file: grouping windows, queues and pages. Writing them frees this.
    pub(super) rows: Arc<MemoryAccount>,
    /// What lasts until a file or the write ends: output buffers, row ids and partition keys.
    pub(super) overhead: Arc<MemoryAccount>,
}

impl WriteMemory {
    /// For one of `siblings` that share the limit.
    pub(super) fn new(context: &TaskContext, siblings: usize) -> Self {
        let (pool, share) = (context.memory_pool(), share_of_limit(context, siblings));
        Self {
            // One set of pages fills while another is encoded.
            rows: MemoryAccount::new("LanceWrite[rows]", pool, share.saturating_mul(2)),
            overhead: MemoryAccount::new("LanceWrite[overhead]", pool, share),
        }
    }
}

pub(super) struct MemoryAccount {
    pool: Arc<dyn MemoryPool>,
    reservation: MemoryReservation,
    max_bytes: usize,
    /// The sum of the claims. The reservation changes only under this lock.
    claimed: Mutex<usize>,
}

impl MemoryAccount {
    fn new(name: &str, pool: &Arc<dyn MemoryPool>, max_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            pool: Arc::clone(pool),
            // Not marked as spilling: `FairSpillPool` would shrink every sort's share for it, even
            // while it is empty.
            reservation: MemoryConsumer::new(name).register(pool),
            max_bytes,
            claimed: Mutex::new(0),
        })
    }

    pub(super) fn claim(self: &Arc<Self>, bytes: usize) -> Claim {
        self.update(0, bytes);
        Claim {
            account: Arc::clone(self),
            bytes,
        }
    }

    /// Whether more is claimed than the pool has granted.
    pub(super) fn is_overdrawn(&self) -> bool {
        let claimed = self.claimed.lock();
        *claimed > self.reservation.size()
    }

    /// The most that the account could reserve now. It falls as other consumers grow.
    pub(super) fn capacity(&self) -> usize {
        let MemoryLimit::Finite(limit) = self.pool.memory_limit() else {
            return self.max_bytes;
        };
        let others = self.pool.reserved().saturating_sub(self.reservation.size());
        let usable = limit - (limit / 4).min(MAX_HEADROOM_BYTES);
        usable.saturating_sub(others).min(self.max_bytes)
    }

    fn update(&self, old_bytes: usize, new_bytes: usize) {
        if old_bytes != new_bytes {
            let mut claimed = self.claimed.lock();
            *claimed = *claimed - old_bytes + new_bytes;
            // A refusal leaves the account overdrawn.
            let _ = self.reservation.try_resize(self.capacity().min(*claimed));
        }
    }
}

/// Counts the bytes of one buffer until it is dropped.
pub(super) struct Claim {
    account: Arc<MemoryAccount>,
    bytes: usize,
}

impl Claim {
    pub(super) fn resize(&mut self, bytes: usize) {
        self.account.update(self.bytes, bytes);
        self.bytes = bytes;
    }

    pub(super) fn grow(&mut self, bytes: usize) {
        self.resize(self.bytes + bytes);
    }

    /// Takes over `other`, a claim on the same account, without releasing its bytes in between.
    pub(super) fn merge(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.resize(0);
    }
}
