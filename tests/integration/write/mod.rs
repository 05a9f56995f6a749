//! Writing: from SQL and from Rust, alone and against other writers, on stores that fail.

mod commits;
mod faults;
mod insert;
mod params;
mod partitions;
mod scratch;
mod transactions;
mod types;
mod upsert;
