//! Everything that depends on the page layout of Lance's files.

mod arrays;
pub(crate) mod decode;
pub(crate) mod encode;

pub(crate) use arrays::{batch_bytes, without_slack, words};
