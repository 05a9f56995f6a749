//! Writing, in two phases.
//!
//! Phase one ([`stage`]) converts rows to the table's types, arranges them as its [`layout`] asks
//! and writes data files that no reader sees; a [`ledger`] removes them again if the write fails.
//! Phase two ([`commit`]) publishes them as one version. SQL reaches both through two plan nodes
//! ([`plan`]), and Rust through [`builders`].

mod builders;
mod commit;
mod commit_builder;
mod commit_exec;
mod compaction;
mod convert;
mod cutter;
mod data_file;
mod definition;
mod destination;
mod early_files;
mod encode;
mod fence;
mod grouping;
mod held;
mod history;
mod input_order;
mod insertion;
mod job;
mod layout;
mod ledger;
mod open_or_create;
mod partitions;
mod plan;
mod row_change;
mod settings;
mod spec;
mod spool;
mod stage;
mod sync;
mod target;
mod transaction;
mod types;
mod write_exec;

pub use builders::{InsertBuilder, write_dataset};
pub use commit_builder::CommitBuilder;
pub use destination::Destination;
pub use transaction::Transaction;

pub(crate) use commit::{Change, back_off, commit};
pub(crate) use compaction::compact;
pub(crate) use convert::Converter;
pub(crate) use definition::{TableDefinition, primary_key};
pub(crate) use fence::durable;
pub(crate) use input_order::InputOrder;
pub(crate) use job::{
    COUNT, count_row, decode_node, encode_node, final_properties, needs_own_options, with_config,
};
pub(crate) use layout::Layout;
pub(crate) use ledger::Ledger;
pub(crate) use open_or_create::open_or_create;
pub(crate) use plan::{
    check_bounded, check_writable, plan_insert, plan_write, version_to_change, write_dataframe,
};
pub(crate) use row_change::RowChange;
pub(crate) use settings::{parsed, positive};
pub(crate) use spool::{Spool, batch_bytes, buffer_size};
pub(crate) use stage::{RowIds, Stage, WriteMetrics, converted, cooperative, run_all};
pub(crate) use target::{Target, portable_uri};
pub(crate) use types::{has_narrow_dictionary, storable_field};
