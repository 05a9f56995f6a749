//! Turns rows into staged data files.
//!
//! Rows are converted to the table's types, arranged as its layout asks, and written to files that
//! no reader sees until a transaction commits them.

// A module imports only from those above it.
mod packed;
mod stored_blobs;

mod convert;
mod memory;
mod spill;

mod addressed;
mod streams;

mod data_file;
mod kept_blobs;
mod sort;

mod context;

mod rolling;

mod column_files;
mod partitioned;

mod fragment_writer;

pub(crate) use addressed::{AddressLookup, AddressedRows, addresses_of, convert_addressed};
pub(crate) use column_files::UpdatedFragment;
pub(crate) use context::{RowIds, WriteMetrics};
pub(crate) use convert::Converter;
pub(crate) use fragment_writer::FragmentWriter;
pub(crate) use kept_blobs::{KeptBlobs, blob_placeholder};
pub(crate) use memory::buffer_size;
pub(crate) use sort::{ordering, sort_streams, sorted};
pub(crate) use spill::SpillBuffer;
pub(crate) use streams::{converted, cooperative, for_staging, run_all};
