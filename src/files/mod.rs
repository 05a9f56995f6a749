//! Files as tables: `FROM 'file.csv'`, and `FROM read_csv('file.csv', option => value)`.
//!
//! `statement` finds the paths in a statement, and `paths` lists their files. `open` gets each
//! file's columns from `csv`, `json` or `columnar`, and `schema` matches them by name. `table` scans
//! the files, and `convert` gives each batch the table's types. `blobs` reads whole files as values.
//!
//! A text file is read twice: all of it to infer its encoding, layout and types, then again as a
//! stream of batches. So a late value cannot contradict a type inferred from the first rows.

mod blobs;
mod blocks;
mod columnar;
mod convert;
mod copy;
mod csv;
mod format;
mod json;
mod json_lines;
mod json_type;
mod observer;
mod open;
mod options;
mod pandas;
mod paths;
mod schema;
mod skipped;
mod statement;
mod store;
mod table;
mod text;
mod widen;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::prelude::SessionContext;

pub(crate) use self::copy::complete_copy;
pub use self::observer::FileObserver;
pub(crate) use self::statement::{enable, open_calls};

/// Lets a session read CSV, JSON, Parquet and Arrow files by their path.
///
/// ```
/// use datafusion::prelude::SessionContext;
/// use datafusion_lance::{FileTables, SessionContextExt};
///
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("prices.csv");
/// # std::fs::write(&path, "item;price\ntea;3,50\n")?;
/// # let path = path.display();
/// let ctx = SessionContext::new();
/// FileTables::new().install(&ctx);
/// let cheap = ctx.lance_sql(&format!("SELECT * FROM '{path}' WHERE price < 4")).await?;
/// assert_eq!(cheap.count().await?, 1);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct FileTables {
    observer: Arc<dyn FileObserver>,
    storage_options: HashMap<String, String>,
}

impl Default for FileTables {
    fn default() -> Self {
        Self::new()
    }
}

impl FileTables {
    /// Sends notes to the log, and never cancels.
    pub fn new() -> Self {
        Self {
            observer: Arc::new(observer::LogNotes),
            storage_options: HashMap::new(),
        }
    }

    /// Sends notes and progress to `observer`, and lets it cancel.
    #[must_use]
    pub fn with_observer(mut self, observer: Arc<dyn FileObserver>) -> Self {
        self.observer = observer;
        self
    }

    /// Opens object stores with these options. Without any, a store that is registered with the
    /// session is used, or else the credentials in the environment.
    #[must_use]
    pub fn with_storage_options(mut self, storage_options: HashMap<String, String>) -> Self {
        self.storage_options = storage_options;
        self
    }

    /// Makes files readable in the statements that `context` runs through
    /// [`lance_sql`](crate::SessionContextExt::lance_sql). Replaces an earlier installation.
    pub fn install(self, context: &SessionContext) {
        let state = context.state_ref();
        state.write().config_mut().set_extension(Arc::new(self));
    }
}

// The storage options are left out, because they hold credentials.
impl fmt::Debug for FileTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileTables").finish_non_exhaustive()
    }
}
