//! Files as tables: `FROM 'file.csv'`, and `FROM read_csv('file.csv', option => value)`.
//!
//! A text file is read twice: all of it to settle its encoding, layout and types, then again as a
//! stream of batches. So a value far down the file cannot contradict a guess made at its top.

mod csv;
mod files;
mod json;
mod json_shape;
mod pandas;
mod read_csv;
mod streamed;
mod text;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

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
use parking_lot::{Mutex, RwLock};

use self::files::{Files, Format};
use crate::activity::Activity;

/// As many as a table may have. Planning takes time that grows with their square.
const MAX_COLUMNS: usize = 10_000;

/// Makes tables of the names that the catalog does not know and that look like paths.
#[derive(Debug)]
pub(crate) struct FileTables {
    session: Weak<RwLock<SessionState>>,
    activity: Arc<Activity>,
    /// Planning may ask for one name several times, and each answer costs a pass over the file.
    opened: Mutex<HashMap<String, Arc<dyn TableProvider>>>,
}

impl FileTables {
    pub(crate) fn install(ctx: &SessionContext, activity: &Arc<Activity>) -> Result<Arc<Self>> {
        let tables = Arc::new(Self {
            session: ctx.state_weak_ref(),
            activity: Arc::clone(activity),
            opened: Mutex::default(),
        });
        let catalogs = Arc::clone(ctx.state().catalog_list());
        let catalogs = DynamicFileCatalog::new(catalogs, Arc::clone(&tables) as _);
        ctx.register_catalog_list(Arc::new(catalogs));
        ctx.register_relation_planner(Arc::new(read_csv::ReadCsv(Arc::clone(activity))))?;
        Ok(tables)
    }

    /// Call between statements: the files may have changed.
    pub(crate) fn forget(&self) {
        self.opened.lock().clear();
    }

    /// Boxed here, because proving it `Send` inside the trait's method takes the compiler seconds.
    fn find<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn TableProvider>>>> {
        Box::pin(async move {
            if let Some(table) = self.opened.lock().get(name) {
                return Ok(Some(Arc::clone(table)));
            }
            if !files::looks_like_files(name) {
                return Ok(None);
            }
            let table = self.open(Files::find(name)?).await?;
            (self.opened.lock()).insert(name.to_owned(), Arc::clone(&table));
            Ok(Some(table))
        })
    }

    async fn open(&self, files: Files) -> Result<Arc<dyn TableProvider>> {
        let activity = Arc::clone(&self.activity);
        let open_text = match files.format()? {
            Format::Csv => |files: &Files, activity: &Arc<Activity>| {
                csv::open(files, &csv::Options::default(), activity)
            },
            Format::Json => json::open,
            Format::Parquet => return self.open_parquet(&files).await,
            Format::Arrow => return self.open_listing(&files, Arc::new(ArrowFormat)).await,
        };
        let task = SpawnedTask::spawn_blocking(move || open_text(&files, &activity));
        task.await.map_err(|e| exec_datafusion_err!("{e}"))?
    }

    async fn open_parquet(&self, files: &Files) -> Result<Arc<dyn TableProvider>> {
        if let [path] = files.paths()
            && !files.is_folder()
            && let Some(table) = pandas::with_range_index(path)
        {
            return Ok(table);
        }
        let mut options = self.state()?.default_table_options().parquet;
        // Spark's timestamps reach the year 9999, which nanoseconds cannot count to.
        (options.global.coerce_int96).get_or_insert_with(|| "us".to_owned());
        let format = ParquetFormat::new().with_options(options);
        self.open_listing(files, Arc::new(format)).await
    }

    async fn open_listing(
        &self,
        files: &Files,
        format: Arc<dyn FileFormat>,
    ) -> Result<Arc<dyn TableProvider>> {
        let state = self.state()?;
        let options = ListingOptions::new(format)
            .with_file_extension(files.extension_in_folder())
            .with_session_config_options(state.config());
        let mut config =
            ListingTableConfig::new_with_multi_paths(files.urls()?).with_listing_options(options);
        if files.is_folder() {
            config = config.infer_partitions_from_path(&state).await?;
        }
        let config = config.infer_schema(&state).await;
        let config = config.map_err(|error| error.context(format!("reading {files}")))?;
        let table = ListingTable::try_new(config)?;
        check_width(&table.schema())?;
        Ok(Arc::new(table))
    }

    fn state(&self) -> Result<SessionState> {
        match self.session.upgrade() {
            Some(state) => Ok(state.read().clone()),
            None => plan_err!("the session has ended"),
        }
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
impl UrlTableFactory for FileTables {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        self.find(name).await
    }
}
