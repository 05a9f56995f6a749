//! Lance datasets as DataFusion tables.

mod error;
mod group;

pub use error::Error;
pub use group::{BatchStreamGrouper, DataFrameExt};
