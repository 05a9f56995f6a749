//! Maintenance of a table, as functions with no SQL in them.

pub(crate) mod alter;
mod bases;
pub(crate) mod branches;
pub(crate) mod check;
pub(crate) mod clone;
mod cluster;
mod compaction;
mod copy;
mod coverage;
pub(crate) mod detail;
pub(crate) mod drop;
mod dry_run;
mod index_change;
mod index_kinds;
pub(crate) mod indexes;
mod optimize;
pub(crate) mod primary_key;
pub(crate) mod properties;
pub(crate) mod remains;
pub(crate) mod rename;
mod selection;
mod stale_rows;
pub(crate) mod vacuum;
pub(crate) mod versions;

pub(crate) use cluster::Clustering;
pub(crate) use optimize::{Optimization, optimize};
