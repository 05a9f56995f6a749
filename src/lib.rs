//! Lance datasets as DataFusion tables.

mod dataset;
mod decode;
mod error;
mod group;
mod options;
mod provider;
mod scan;
mod stats;

pub use dataset::TableVersion;
pub use error::Error;
pub use group::{BatchStreamGrouper, DataFrameExt};
pub use options::LanceOptions;
pub use provider::LanceTableProvider;
pub use scan::{ScanTask, ScanTasks};
