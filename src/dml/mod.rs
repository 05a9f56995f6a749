//! Statements that change stored rows: DELETE, UPDATE, MERGE and loads, and the target of COPY.
//!
//! DataFusion's `delete_from` and `update` hooks are given filters from the optimized plan, where
//! `WHERE false` and subqueries have vanished, so they cannot be trusted. Instead each statement
//! is rewritten, before optimization, into an ordinary query for the addresses of the rows to
//! delete and the values of the rows to write. That query is inserted into a [`sink`].

mod load;
mod load_clauses;
mod load_target;
mod merge;
mod merge_evolution;
mod merge_keys;
mod new_columns;
mod rewrite;
mod sink;
mod statement;
mod update_from;
mod write_target;

pub(crate) use load::has_nested_values;
pub(crate) use load_clauses::{BY_NAME, LoadClauses, REPLACE_WHERE, SCHEMA_EVOLUTION};
pub(crate) use rewrite::install;
pub(crate) use statement::{check_assignments, plan_statement};
pub(crate) use write_target::{LanceFormat, PlanCopy, WriteTarget, is_lance_copy};
