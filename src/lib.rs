//! Lance datasets as DataFusion tables.

mod catalog;
mod dataset;
mod decode;
mod dml;
mod error;
mod factory;
mod forward;
mod group;
mod options;
mod provider;
mod scan;
mod search;
mod session;
mod sql;
mod stats;
mod write;

pub use dataset::TableVersion;
pub use error::Error;
pub use factory::LanceTableFactory;
pub use group::{BatchStreamGrouper, DataFrameExt};
pub use lance::Dataset;
pub use lance::dataset::{WriteDestination, WriteMode, WriteParams};
pub use options::LanceOptions;
pub use provider::LanceTableProvider;
pub use scan::{ScanTask, ScanTasks};
pub use search::Search;
pub use session::SessionContextExt;
pub use write::{CommitBuilder, InsertBuilder, Transaction, write_dataset};
