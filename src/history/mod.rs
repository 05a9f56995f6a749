//! What each version of a table did, and the rows that differ between two versions.
//!
//! `log` describes versions from their manifests and transactions. The rows that differ are found
//! from the two versions alone, so those in between may have been cleaned up:
//!
//! 1. `columns` pairs the columns of the two versions.
//! 2. `fragments` compares the manifests, and gives the addresses of the rows that may differ.
//! 3. `changes` narrows those down. A compaction moves rows without changing them, so `matching`
//!    pairs the rows of the two sides by their hashes.
//! 4. `exec` reads the rows that are left, through a `reader` for each version.

mod changes;
mod columns;
mod exec;
mod fragments;
mod log;
mod matching;
mod reader;

pub(crate) use changes::{ChangeQuery, can_prune, change_schema};
pub(crate) use log::commits;
