//! Writing: from SQL and from Rust, alone and against other writers, on stores that fail.

mod backfill;
mod changes;
mod commits;
mod encodings;
mod faults;
mod faulty_store;
mod history;
mod insert;
mod interleavings;
mod isolation;
mod loads;
mod memory;
mod params;
mod partitions;
#[cfg(feature = "cli")]
mod processes;
mod races;
mod remains;
#[cfg(feature = "s3")]
mod s3;
mod scratch;
#[cfg(all(feature = "cli", target_os = "linux", target_env = "gnu"))]
mod sync;
mod transactions;
mod types;
mod upsert;
