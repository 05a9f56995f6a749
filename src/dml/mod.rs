//! Statements that change stored rows: DELETE, UPDATE, MERGE, REPLACE, TRUNCATE and OPTIMIZE.
//!
//! DataFusion's `delete_from` and `update` hooks are given filters from the optimized plan, where
//! `WHERE false` and subqueries have vanished, so they cannot be trusted. Instead each statement
//! is rewritten, before optimization, into an ordinary query for the addresses of the rows that go
//! and the values of the rows that come, and that query is inserted into a [`sink`].

mod change_exec;
mod merge;
mod optimize;
mod replace;
mod replace_keys;
mod rewrite;
mod sink;
mod statement;
mod subqueries;
mod truncate;

pub(crate) use optimize::optimize;
pub(crate) use replace::plan_replace;
pub(crate) use rewrite::{install, not_installed};
pub(crate) use statement::plan_statement;
pub(crate) use truncate::plan_truncate;
