//! Everything that depends on the layout of Lance's files: pages, paths and checksums.

mod arrays;
pub(crate) mod blob_files;
pub(crate) mod checksum;
mod decimals;
pub(crate) mod decode;
pub(crate) mod encode;
mod lz4;
pub(crate) mod paths;

pub(crate) use arrays::{batch_bytes, without_slack, words};
