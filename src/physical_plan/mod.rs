//! The plan nodes that write: rows to files, files to a version, and changes to stored rows.

mod change_exec;
mod column_updates;
mod commit_exec;
mod input_order;
mod insert;
mod read_set;
mod replace;
mod replace_keys;
mod replace_where;
mod replaced_rows;
mod row_changes;
mod table_order;
mod truncate;
mod write_exec;
mod write_state;

pub(crate) use change_exec::{Action, LanceChangeExec, state_of};
pub(crate) use input_order::InputOrder;
pub(crate) use insert::{check_bounded, plan_insert, plan_nodes, plan_write, scanned_version};
pub(crate) use read_set::Selection;
pub(crate) use replace::plan_replace;
pub(crate) use replace_where::{MEETS_CONDITION, plan_replace_where};
pub(crate) use row_changes::{ADDS_ROW, APPLIES, Effects, KEY_PREFIX, RowChanges};
pub(crate) use truncate::plan_truncate;
pub(crate) use write_state::{decode_node, encode_node, needs_own_options};
