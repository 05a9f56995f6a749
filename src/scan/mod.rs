//! The scan: from a version, columns and filters to record batches.
//!
//! 1. `spec` says what is wanted, and `plan` narrows the rows to read with statistics, indexes and
//!    the limit. The result, an access plan, is plain data.
//! 2. `exec` splits that among partitions and answers the optimizer, helped by `rules`.
//! 3. Each partition cuts its share into `morsels`, `filter`s them, and `stream`s what is left.
//!    Where order does not matter, one that is done early goes on by `stealing` from another.

mod access;
mod addresses;
mod by_address;
mod conjunct;
mod dense_keys;
mod dynamic;
mod exec;
mod explain;
mod filter;
mod index;
mod join_keys;
mod key_set;
mod late_read;
mod like;
mod metrics;
mod morsels;
mod null_aware_join;
mod ordering;
mod plan;
mod prefetch;
mod projection;
mod row_ids;
mod rules;
mod runs;
mod sample;
mod source;
mod spec;
mod statistics;
mod stealing;
mod stream;
mod tasks;
mod width;

pub(crate) use access::{AccessPlan, FragmentRanges};
pub(crate) use by_address::AddressScan;
pub(crate) use exec::LanceScanExec;
#[cfg(feature = "ballista")]
pub(crate) use join_keys::LanceJoinKeysExec;
pub(crate) use plan::{ScanCaches, ScanPlan};
pub(crate) use rules::install;
pub(crate) use sample::{SampleSize, SampledTable};
pub(crate) use source::ScanSource;
pub(crate) use spec::{ScanColumn, ScanSpec, can_push_down};
pub use tasks::{ScanTask, ScanTasks};
