//! Lance datasets as DataFusion tables.

mod error;

pub use error::Error;
