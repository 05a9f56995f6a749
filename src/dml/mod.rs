//! Statements that change stored rows: DELETE, UPDATE and MERGE, and the target of COPY.
//!
//! DataFusion's `delete_from` and `update` hooks are given filters from the optimized plan, where
//! `WHERE false` and subqueries have vanished, so they cannot be trusted. Instead each statement
//! is rewritten, before optimization, into an ordinary query for the addresses of the rows to
//! delete and the values of the rows to write. That query is inserted into a [`sink`].

mod merge;
mod merge_keys;
mod rewrite;
mod sink;
mod statement;
mod write_target;

pub(crate) use rewrite::install;
pub(crate) use statement::{check_assignments, plan_statement};
pub(crate) use write_target::{LanceFormat, PlanCopy, WriteTarget, is_lance_copy};
