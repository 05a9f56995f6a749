//! Opens the files of a source, and finds the schema that they share.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{ScalarValue, exec_datafusion_err, plan_err};
use datafusion::error::Result;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::format::Format;
use super::options::Options;
use super::pandas::RangeIndex;
use super::paths::{DataFile, Source};
use super::schema::Columns;
use super::store::Store;
use super::text::{LocalCopy, TextRows};
use super::{FileObserver, columnar, csv, json};

const MAX_CONCURRENT_OPENS: usize = 16;

/// What a statement asks to read.
pub(super) struct Request {
    pub(super) source: Source,
    /// `None` goes by the extensions.
    pub(super) format: Option<Format>,
    pub(super) options: Arc<Options>,
    pub(super) observer: Arc<dyn FileObserver>,
}

/// The files of one listing, as a table.
pub(super) struct OpenFiles {
    pub(super) listing: Vec<DataFile>,
    /// Without the text files that are empty.
    pub(super) files: Vec<OpenFile>,
    pub(super) columns: Columns,
    pub(super) schema: SchemaRef,
    /// The columns after this many come only from the files' paths.
    pub(super) stored_columns: usize,
    /// Keeps the downloads that `files` point at.
    _copies: Vec<LocalCopy>,
}

pub(super) struct OpenFile {
    pub(super) file: DataFile,
    /// The columns that `rows` gives.
    pub(super) schema: SchemaRef,
    pub(super) rows: Rows,
    pub(super) index: Option<RangeIndex>,
    /// The columns that come from the file's path.
    pub(super) constants: Vec<(String, ScalarValue)>,
}

pub(super) enum Rows {
    Text(Arc<dyn TextRows>),
    Columnar(Arc<columnar::Reader>),
}

impl Request {
    pub(super) async fn open(
        &self,
        session: &dyn Session,
        listing: Vec<DataFile>,
    ) -> Result<OpenFiles> {
        let format = match self.format {
            Some(format) => format,
            None => self.source.format_of(&listing)?,
        };
        let mut copies = Vec::new();
        let mut files = match format {
            Format::Csv | Format::Json => self.open_text(format, &listing).await?,
            Format::Parquet => open_columnar(session, format, &self.source.store, &listing).await?,
            Format::Arrow => {
                // DataFusion 54's `infer_stream_schema` fails on the padding that arrow-rs writes.
                copies = self.fetch(&listing).await?;
                let mut local = Vec::new();
                for (copy, file) in copies.iter().zip(&listing) {
                    local.push(copy.standing_for(file)?);
                }
                let store = Store::local(session.runtime_env())?;
                open_columnar(session, format, &store, &local).await?
            }
        };

        let types = &self.options.types;
        let mut columns = Columns::default();
        for file in &files {
            let mut fields = file.schema.fields().to_vec();
            if let Some(index) = &file.index {
                // Last, where pandas puts an index that it stores.
                fields.push(Arc::new(Field::new(&index.name, DataType::Int64, true)));
            }
            columns.add(&file.file.name, &fields.into(), types)?;
        }
        let stored_columns = columns.len();
        for file in &mut files {
            file.constants = self.constants(file)?;
            let fields: Fields = (file.constants.iter())
                .map(|(name, value)| Field::new(name, value.data_type(), true))
                .collect();
            columns.add(&file.file.name, &fields, types)?;
        }
        if let Some(unknown) = types.keys().find(|name| !columns.contains(name)) {
            return plan_err!("{} has no column {unknown:?} for types", self.source);
        }
        if let Some(note) = columns.near_duplicate(files.len()) {
            self.observer.note(&note);
        }
        Ok(OpenFiles {
            schema: columns.schema(files.len())?,
            listing,
            files,
            columns,
            stored_columns,
            _copies: copies,
        })
    }

    async fn fetch(&self, listing: &[DataFile]) -> Result<Vec<LocalCopy>> {
        let mut fetches = Vec::new();
        for file in listing {
            fetches.push(LocalCopy::fetch(file, &self.source.store, &self.observer).boxed());
        }
        in_order(fetches).await
    }

    async fn open_text(&self, format: Format, listing: &[DataFile]) -> Result<Vec<OpenFile>> {
        let copies = self.fetch(listing).await?;
        let (name, options) = (self.source.to_string(), Arc::clone(&self.options));
        let task = SpawnedTask::spawn_blocking(move || match format {
            Format::Json => json::open(&name, copies, &options),
            _ => csv::open(&name, copies, &options),
        });
        let opened = task.await.map_err(|e| exec_datafusion_err!("{e}"))??;
        let files = listing.iter().zip(opened).filter_map(|(file, rows)| {
            let rows = rows?;
            Some(OpenFile {
                file: file.clone(),
                schema: rows.schema(),
                rows: Rows::Text(rows),
                index: None,
                constants: Vec::new(),
            })
        });
        Ok(files.collect())
    }

    /// The values of a file's `column=value` folders, unless it stores them too, and its name.
    fn constants(&self, file: &OpenFile) -> Result<Vec<(String, ScalarValue)>> {
        let mut taken: HashSet<_> = file.schema.fields().iter().map(|f| f.name()).collect();
        taken.extend(file.index.iter().map(|index| &index.name));
        let mut constants = Vec::new();
        for (column, value) in &file.file.partition {
            if taken.insert(column) {
                // The type that DataFusion gives to such columns.
                let (key, value) = (DataType::UInt16, ScalarValue::Utf8(value.clone()));
                let value = ScalarValue::Dictionary(Box::new(key), Box::new(value));
                constants.push((column.clone(), value));
            }
        }
        if let Some(column) = &self.options.filename {
            let name = &file.file.name;
            if taken.contains(column) {
                return plan_err!(
                    "{name} has a column {column:?}; choose another name with filename => 'source'"
                );
            }
            constants.push((column.clone(), ScalarValue::Utf8(Some(name.clone()))));
        }
        Ok(constants)
    }
}

async fn open_columnar(
    session: &dyn Session,
    format: Format,
    store: &Store,
    listing: &[DataFile],
) -> Result<Vec<OpenFile>> {
    let reader = Arc::new(columnar::Reader::new(session, format, store));
    let mut opens = Vec::new();
    for file in listing {
        opens.push(reader.open(session, file).boxed());
    }
    let opened = in_order(opens).await?;
    let files = (listing.iter().zip(opened)).map(|(file, (schema, index))| OpenFile {
        file: file.clone(),
        schema,
        rows: Rows::Columnar(Arc::clone(&reader)),
        index,
        constants: Vec::new(),
    });
    Ok(files.collect())
}

/// Runs a few of `tasks` at a time.
pub(super) fn in_order<'a, T: Send + 'a>(
    tasks: Vec<BoxFuture<'a, Result<T>>>,
) -> BoxFuture<'a, Result<Vec<T>>> {
    let results = futures::stream::iter(tasks).buffered(MAX_CONCURRENT_OPENS);
    Box::pin(results.try_collect::<Vec<T>>())
}
