//! Maintenance of a table, as functions with no SQL in them.

pub(crate) mod alter;
mod bases;
pub(crate) mod check;
mod compaction;
mod coverage;
pub(crate) mod drop;
mod dry_run;
mod index_change;
mod index_kinds;
pub(crate) mod indexes;
mod optimize;
pub(crate) mod remains;
mod stale_rows;
pub(crate) mod vacuum;
pub(crate) mod versions;

pub(crate) use optimize::optimize;
