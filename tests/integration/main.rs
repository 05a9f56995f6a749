//! The integration tests: one program, because each further one costs a long link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[cfg(feature = "ballista")]
mod codec;
#[cfg(feature = "files")]
mod files;
mod group;
mod layers;
#[cfg(feature = "s3")]
mod s3_server;
mod scan;
#[cfg(feature = "cli")]
mod shell;
mod sql;
mod write;
