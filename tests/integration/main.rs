//! The integration tests: one program, because each further one costs a long link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod group;
#[cfg(feature = "s3")]
mod s3_server;
mod scan;
mod sql;
mod write;
