//! Maintenance of a table, as functions with no SQL in them.

pub(crate) mod alter;
pub(crate) mod check;
mod compaction;
mod index_kinds;
pub(crate) mod indexes;
mod optimize;
pub(crate) mod vacuum;
pub(crate) mod versions;

pub(crate) use optimize::optimize;
