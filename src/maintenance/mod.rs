//! Maintenance of a table, as functions with no SQL in them.

pub(crate) mod check;
mod compaction;
pub(crate) mod index_kinds;
mod optimize;
pub(crate) mod vacuum;

pub(crate) use optimize::optimize;
