//! `__manifest`, the dataset in which Lance's directory namespace lists schemas and their tables.
//!
//! `DirectoryNamespace` of Lance 14 changes one row a commit, so it cannot rename. Its checks come
//! before its commits, and it syncs nothing. So each change here rewrites the rows of one version
//! in a write transaction, which fails if another version came in between.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, UInt64Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::collect;
use lance::Dataset;
use lance_namespace_impls::dir::manifest_feature_flags::{ensure_readable, ensure_writable};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::folder::Folder;
use crate::error::{At, Error, without_credentials};
use crate::table::stores::{self, Location};
use crate::table::{ReadVersion, TableDefinition};
use crate::transaction::{Mode, Request, Target, back_off};
use crate::{LanceOptions, physical_plan};

const MANIFEST_DIR: &str = "__manifest";
/// Joins the names of a schema and its table in an id.
pub(super) const DELIMITER: char = '$';
pub(super) const SCHEMA: &str = "namespace";
pub(super) const TABLE: &str = "table";
const ID: &str = "object_id";
const KIND: &str = "object_type";
const LOCATION: &str = "location";
const MAX_TRIES: u32 = 100;

#[derive(Clone, PartialEq)]
pub(super) struct Entry {
    pub(super) kind: String,
    /// A table's folder, relative to the root.
    pub(super) location: Option<String>,
    /// The stored row that has its other columns.
    row: Option<u64>,
}

impl Entry {
    pub(super) fn new(kind: &str, location: Option<String>) -> Self {
        Self {
            kind: kind.to_owned(),
            location,
            row: None,
        }
    }
}

/// By id.
pub(super) type Entries = BTreeMap<String, Entry>;

/// One version of the manifest.
pub(super) struct Contents {
    pub(super) entries: Entries,
    rows: RecordBatch,
    /// `None` while the folder has no manifest.
    dataset: Option<Arc<Dataset>>,
}

#[derive(Default)]
pub(super) struct Manifest {
    location: OnceCell<Location>,
    last_read: Mutex<Option<Arc<Contents>>>,
}

impl Manifest {
    async fn location(&self, folder: &Folder) -> Result<&Location> {
        let locate = || async { folder.tables().locate(&folder.uri_of(MANIFEST_DIR)?).await };
        self.location.get_or_try_init(locate).await
    }

    /// The latest version. Reading it writes nothing.
    pub(super) async fn read(&self, folder: &Folder) -> Result<Arc<Contents>> {
        if (folder.local()).is_some_and(|root| !root.join(MANIFEST_DIR).exists()) {
            return Ok(Arc::new(Contents::absent()));
        }
        let last = self.last_read.lock().clone();
        let known = last.as_ref().and_then(|last| last.dataset.as_ref());
        let latest = match known {
            Some(known) => stores::latest_if_any(known).await?,
            None => self.location(folder).await?.open().await?,
        };
        let Some(latest) = latest else {
            return Ok(Arc::new(Contents::absent()));
        };
        if let (Some(known), Some(last)) = (known, &last) {
            if ReadVersion::of(known).is(&latest) {
                return Ok(Arc::clone(last));
            }
            stores::clear_cache(&latest).await;
        }
        let contents = Arc::new(Box::pin(Contents::of(latest)).await?);
        *self.last_read.lock() = Some(Arc::clone(&contents));
        Ok(contents)
    }

    /// Applies `change` to the latest entries, all at once. It may be called several times.
    pub(super) async fn change<T: Send>(
        &self,
        folder: &Folder,
        change: impl Fn(&mut Entries) -> Result<T> + Send + Sync,
    ) -> Result<T> {
        let mut tries = 0;
        loop {
            let read = self.read(folder).await?;
            let mut entries = read.entries.clone();
            let outcome = change(&mut entries)?;
            if entries == read.entries {
                return Ok(outcome);
            }
            let location = self.location(folder).await?.clone();
            tries += 1;
            match Box::pin(read.replace(location, &entries)).await {
                Err(error) if Error::is_conflict(&error) && tries < MAX_TRIES => {
                    back_off(tries, Duration::from_millis(10)).await;
                }
                written => return written.map(|()| outcome),
            }
        }
    }
}

impl Contents {
    fn absent() -> Self {
        let item = Field::new(ID, DataType::Utf8, true);
        let schema = Schema::new(vec![
            Field::new(ID, DataType::Utf8, false),
            Field::new(KIND, DataType::Utf8, false),
            Field::new(LOCATION, DataType::Utf8, true),
            Field::new("metadata", DataType::Utf8, true),
            Field::new_list("base_objects", item, true),
        ]);
        Self {
            entries: Entries::new(),
            rows: RecordBatch::new_empty(Arc::new(schema)),
            dataset: None,
        }
    }

    async fn of(dataset: Arc<Dataset>) -> Result<Self> {
        let uri = without_credentials(dataset.uri());
        ensure_readable(dataset.metadata()).at(&uri)?;
        let rows = Box::pin(dataset.scan().try_into_batch()).await.at(&uri)?;
        let column = |name: &str| {
            let found = rows.column_by_name(name);
            let found = found.and_then(|column| column.as_string_opt::<i32>());
            found.ok_or_else(|| exec_datafusion_err!("{uri} has no string column {name}"))
        };
        let objects = column(ID)?.iter().zip(column(KIND)?).zip(column(LOCATION)?);
        let mut entries = Entries::new();
        for (row, ((id, kind), location)) in (0..).zip(objects) {
            let entry = Entry {
                row: Some(row),
                ..Entry::new(kind.unwrap_or_default(), location.map(str::to_owned))
            };
            let id = id.unwrap_or_default();
            if entries.insert(id.to_owned(), entry).is_some() {
                return exec_err!("{uri} lists '{id}' twice");
            }
        }
        Ok(Self {
            entries,
            rows,
            dataset: Some(dataset),
        })
    }

    /// `entries` as rows, each with what else was stored for it.
    fn rows_of(&self, entries: &Entries) -> Result<RecordBatch> {
        let stored = UInt64Array::from_iter(entries.values().map(|entry| entry.row));
        let schema = self.rows.schema();
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (field, column) in schema.fields().iter().zip(self.rows.columns()) {
            let values = entries.values();
            columns.push(match field.name().as_str() {
                ID => Arc::new(StringArray::from_iter_values(entries.keys())),
                KIND => Arc::new(StringArray::from_iter_values(values.map(|e| &e.kind))),
                LOCATION => Arc::new(StringArray::from_iter(
                    values.map(|e| e.location.as_deref()),
                )),
                _ if column.is_empty() => {
                    arrow::array::new_null_array(field.data_type(), entries.len())
                }
                _ => take(column, &stored, None)?,
            });
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }

    /// Commits `entries` as the next version. A conflict if this one is no longer the latest.
    async fn replace(&self, location: Location, entries: &Entries) -> Result<()> {
        let rows = self.rows_of(entries)?;
        let mut definition = TableDefinition::new(rows.schema());
        let mode = match &self.dataset {
            Some(dataset) => {
                ensure_writable(dataset.metadata()).at(dataset.uri())?;
                Mode::Overwrite
            }
            None => {
                definition.primary_key = vec![ID.to_owned()];
                Mode::Create
            }
        };
        let options = LanceOptions::default();
        let target = Target::plan(Request {
            location,
            dataset: self.dataset.clone(),
            read: self.dataset.clone(),
            mode,
            definition: &definition,
            session: &options,
            params: None,
        });
        let target = target.await?;
        let schema = rows.schema();
        let input = MemorySourceConfig::try_new_exec(&[vec![rows]], schema, None)?;
        let context = Arc::new(TaskContext::default());
        let plan = physical_plan::plan_nodes(target, input, context.memory_pool().as_ref())?;
        collect(Arc::new(plan), context).await.map(drop)
    }
}
