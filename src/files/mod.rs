//! Files as tables: `FROM 'file.csv'`, and `FROM read_csv('file.csv', option => value)`.
//!
//! A text file is read twice: all of it to infer its encoding, layout and types, then again as a
//! stream of batches. So a late value cannot contradict a type inferred from the first rows.

mod csv;
mod json;
mod json_type;
mod observer;
mod pandas;
mod paths;
mod read_csv;
mod streamed;
mod text;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::catalog::{DynamicFileCatalog, TableProvider, UrlTableFactory};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{exec_datafusion_err, plan_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::arrow::ArrowFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;
use parking_lot::Mutex;

pub use self::observer::FileObserver;
use self::paths::{Files, Format};

/// The same as a table's limit. Planning time grows with the square of the column count.
const MAX_COLUMNS: usize = 10_000;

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
#[derive(Debug, Clone)]
pub struct FileTables {
    observer: Arc<dyn FileObserver>,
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
        }
    }

    /// Sends notes to `observer`, and lets it cancel.
    #[must_use]
    pub fn with_observer(mut self, observer: Arc<dyn FileObserver>) -> Self {
        self.observer = observer;
        self
    }

    /// Makes files readable in the statements that `context` runs through
    /// [`lance_sql`](crate::SessionContextExt::lance_sql). Replaces an earlier installation.
    pub fn install(self, context: &SessionContext) {
        let state = context.state_ref();
        state.write().config_mut().set_extension(Arc::new(self));
    }
}

/// Lets one statement's `state` resolve paths to files, if [`FileTables`] is installed.
pub(crate) fn enable(mut state: SessionState) -> Result<SessionState> {
    let Some(tables) = state.config().get_extension::<FileTables>() else {
        return Ok(state);
    };
    let observer = Arc::clone(&tables.observer);
    let files = Arc::new(StatementFiles {
        state: state.clone(),
        observer: Arc::clone(&observer),
        opened: Mutex::default(),
    });
    let catalogs = DynamicFileCatalog::new(Arc::clone(state.catalog_list()), files);
    state.register_catalog_list(Arc::new(catalogs));
    state.register_relation_planner(Arc::new(read_csv::ReadCsv(observer)))?;
    Ok(state)
}

/// Opens the names in one statement that the catalog does not know and that look like paths.
#[derive(Debug)]
struct StatementFiles {
    state: SessionState,
    observer: Arc<dyn FileObserver>,
    /// Planning may ask for one name several times, and each answer costs a pass over the file.
    opened: Mutex<HashMap<String, Arc<dyn TableProvider>>>,
}

impl StatementFiles {
    /// Boxed here, because proving it `Send` inside the trait's method takes the compiler seconds.
    fn find<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn TableProvider>>>> {
        Box::pin(async move {
            if let Some(table) = self.opened.lock().get(name) {
                return Ok(Some(Arc::clone(table)));
            }
            if !paths::looks_like_files(name) {
                return Ok(None);
            }
            let table = self.open(Files::find(name)?).await?;
            (self.opened.lock()).insert(name.to_owned(), Arc::clone(&table));
            Ok(Some(table))
        })
    }

    async fn open(&self, files: Files) -> Result<Arc<dyn TableProvider>> {
        let observer = Arc::clone(&self.observer);
        let open_text = match files.format()? {
            Format::Csv => |files: &Files, observer: &Arc<dyn FileObserver>| {
                csv::open(files, &csv::Options::default(), observer)
            },
            Format::Json => json::open,
            Format::Parquet => return self.open_parquet(&files).await,
            Format::Arrow => return self.open_listing(&files, Arc::new(ArrowFormat)).await,
        };
        let task = SpawnedTask::spawn_blocking(move || open_text(&files, &observer));
        task.await.map_err(|e| exec_datafusion_err!("{e}"))?
    }

    async fn open_parquet(&self, files: &Files) -> Result<Arc<dyn TableProvider>> {
        if let [path] = files.paths()
            && !files.is_folder()
            && let Some(table) = pandas::with_range_index(path)
        {
            return Ok(table);
        }
        let mut options = self.state.default_table_options().parquet;
        // Spark's timestamps reach the year 9999, which overflows nanoseconds.
        (options.global.coerce_int96).get_or_insert_with(|| "us".to_owned());
        let format = ParquetFormat::new().with_options(options);
        self.open_listing(files, Arc::new(format)).await
    }

    async fn open_listing(
        &self,
        files: &Files,
        format: Arc<dyn FileFormat>,
    ) -> Result<Arc<dyn TableProvider>> {
        let state = &self.state;
        let options = ListingOptions::new(format)
            .with_file_extension(files.extension_in_folder())
            .with_session_config_options(state.config());
        let mut config =
            ListingTableConfig::new_with_multi_paths(files.urls()?).with_listing_options(options);
        if files.is_folder() {
            config = config.infer_partitions_from_path(state).await?;
        }
        let config = config.infer_schema(state).await;
        let config = config.map_err(|error| error.context(format!("reading {files}")))?;
        let table = ListingTable::try_new(config)?;
        check_width(&table.schema())?;
        Ok(Arc::new(table))
    }
}

fn check_width(schema: &Schema) -> Result<()> {
    match schema.flattened_fields().len() {
        ..=MAX_COLUMNS => Ok(()),
        count => plan_err!(
            "the file has {count} columns, nested ones included; the limit is {MAX_COLUMNS}"
        ),
    }
}

#[async_trait::async_trait]
impl UrlTableFactory for StatementFiles {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        self.find(name).await
    }
}
