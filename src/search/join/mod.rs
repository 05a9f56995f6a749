//! The kNN join: a search for each row of another table.
//!
//! 1. `rewrite` replaces the `LATERAL` join, which DataFusion cannot run, by a `table` that holds
//!    the plan of its left side. A custom logical node would need the session's one query planner.
//! 2. `exec` gathers the left rows into batches, and reads the rows found once for each batch.
//! 3. `batch` ranks the rows for a batch of queries: `exact` in one pass over the vectors,
//!    `indexed` in one pass over the partitions that `probe` picks, or else query by query.

mod batch;
mod exact;
mod exec;
mod indexed;
mod probe;
mod rewrite;
mod table;
mod top_k;

pub(super) use exec::SearchJoinExec;
pub(super) use rewrite::RewriteSearchJoins;
pub(super) use table::plan_input;
