//! Maintenance of a table, as functions with no SQL in them.

mod compaction;
pub(crate) mod index_kinds;
mod optimize;
pub(crate) mod vacuum;

pub(crate) use optimize::optimize;
