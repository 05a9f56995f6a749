//! Turns rows into staged data files.
//!
//! Rows are converted to the table's types, arranged as its layout asks, and written to files that
//! no reader sees until a transaction commits them.

mod convert;
mod data_file;
mod fragment_writer;
mod input_order;
mod partitioned;
mod rolling;
mod spill;

pub(crate) use convert::Converter;
pub(crate) use fragment_writer::{
    FragmentWriter, RowIds, WriteMetrics, converted, cooperative, for_staging, run_all,
};
pub(crate) use input_order::InputOrder;
pub(crate) use spill::{SpillBuffer, buffer_size};
