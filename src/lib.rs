//! [Lance](https://lance.org) datasets as DataFusion tables.
//!
//! # Query a table and insert into it
//!
//! [`LanceTableProvider`] works on any `SessionContext`. It follows the dataset's latest version,
//! and skips the fragments and zones that a filter cannot match.
//!
//! ```
//! use std::sync::Arc;
//!
//! use datafusion::prelude::SessionContext;
//! use datafusion_lance::{DataFrameExt, LanceTableProvider};
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! # let uri = &*folder.path().to_string_lossy();
//! let ctx = SessionContext::new();
//! ctx.sql("SELECT 1 AS id").await?.write_lance(uri, None).await?;
//!
//! ctx.register_table("t", Arc::new(LanceTableProvider::open(uri).await?))?;
//! ctx.sql("INSERT INTO t VALUES (2), (3)").await?.collect().await?;
//! assert_eq!(ctx.sql("SELECT * FROM t WHERE id > 1").await?.count().await?, 2);
//! # Ok(())
//! # }
//! ```
//!
//! # Run all of SQL on a folder of tables
//!
//! [`SessionContextExt`] makes a folder or bucket prefix a schema, and adds `CREATE TABLE`,
//! `DELETE`, `UPDATE`, `MERGE`, `ALTER TABLE`, time travel, `OPTIMIZE`, indexes and search.
//!
//! ```
//! use datafusion::prelude::SessionContext;
//! use datafusion_lance::SessionContextExt;
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! # let folder = &*folder.path().to_string_lossy();
//! let ctx = SessionContext::new();
//! ctx.register_lance_schema("public", folder, Default::default()).await?;
//! ctx.lance_sql("CREATE TABLE t AS SELECT * FROM range(10)").await?;
//! ctx.lance_sql("DELETE FROM t WHERE value > 2").await?.collect().await?;
//! assert_eq!(ctx.lance_sql("SELECT * FROM t VERSION AS OF 1").await?.count().await?, 10);
//! # Ok(())
//! # }
//! ```
//!
//! # Other tasks
//!
//! | To | Use |
//! |---|---|
//! | Write batches, a stream or a query | [`write_dataset`], [`InsertBuilder`], [`DataFrameExt::write_lance`] |
//! | Stage rows in many processes and commit them once | [`Transaction`], [`CommitBuilder`] |
//! | Bind parameters | [`SqlStatement`] |
//! | Tell a conflict from other failures | [`Error::find`] |
//! | Read an old version | [`LanceTableProvider::at_version`] |
//! | Walk sorted rows one key at a time | [`DataFrameExt::group_by_stream`] |
//! | Search vectors or text | [`Search`] |
//! | Schedule a scan's work yourself | [`LanceTableProvider::scan_tasks`] |
//! | Tune a scan or a write | [`LanceOptions`], [`WriteParams`] |
//! | Read CSV, JSON and Parquet files, with the `files` feature | `FileTables` |
//! | Run on Ballista, with the `ballista` feature | `with_cluster`, `LancePhysicalCodec`, `LanceLogicalCodec` |

// Proving that a future of Lance's is `Send` comes close to the default limit.
#![recursion_limit = "256"]
// Some accessors serve only the codecs. The lints run with every feature.
#![cfg_attr(not(feature = "ballista"), allow(dead_code, unused_imports))]

// In layers: a module imports only from those above it.
mod error;
mod forward;

mod options;

mod table;

mod format;
mod functions;

mod stats;

mod group;
mod scan;

mod transaction;

mod writer;

mod physical_plan;

mod history;
mod search;

mod maintenance;

mod builders;
mod provider;

mod dataframe;
mod factory;

mod corrections;

mod catalog;
mod dml;

#[cfg(feature = "ballista")]
mod codec;

#[cfg(feature = "ballista")]
mod cluster;

#[cfg(feature = "files")]
mod files;

mod sql;

mod session;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use builders::{CommitBuilder, Destination, InsertBuilder, Transaction, write_dataset};
#[cfg(feature = "ballista")]
pub use cluster::with_cluster;
#[cfg(feature = "ballista")]
pub use codec::{LanceLogicalCodec, LancePhysicalCodec};
pub use dataframe::DataFrameExt;
pub use error::Error;
pub use factory::LanceTableFactory;
#[cfg(feature = "files")]
pub use files::{FileObserver, FileTables};
pub use group::BatchStreamGrouper;
pub use lance::Dataset;
pub use lance::Error as LanceError;
pub use lance::dataset::{AutoCleanupParams, WriteDestination, WriteMode, WriteParams};
pub use lance::session::Session as LanceSession;
pub use lance_datafusion::utils::StreamingWriteSource;
pub use lance_file::version::LanceFileVersion;
pub use lance_io::object_store::{ObjectStoreParams, StorageOptionsAccessor};
pub use lance_table::format::{BasePath, Fragment};
pub use lance_table::io::commit::CommitHandler;
pub use options::{IsolationLevel, LanceOptions};
pub use provider::LanceTableProvider;
pub use scan::{ScanTask, ScanTasks};
pub use search::Search;
pub use session::SessionContextExt;
pub use sql::{SqlOutput, SqlStatement, has_credentials};
pub use table::TableVersion;

/// Has the tests compile the manual's Rust.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust-api.md")]
#[cfg_attr(feature = "ballista", doc = include_str!("../docs/distributed.md"))]
struct Manual;
