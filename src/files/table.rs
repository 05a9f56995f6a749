//! Files as a table provider.
//!
//! Parquet files that agree on their types go to DataFusion's parallel scan. Any other files are
//! read one after another, and each batch is converted to the table's schema.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{ScalarValue, plan_err, project_schema};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::{
    RecordBatchReceiverStreamBuilder, RecordBatchStreamAdapter,
};
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::columnar;
use super::open::{OpenFile, OpenFiles, Request, Rows, in_order};
use super::text::TextRows;
use crate::forward::forward_async;

pub(super) struct FileTable {
    request: Request,
    opened: Arc<OpenFiles>,
}

impl FileTable {
    pub(super) async fn open(session: &dyn Session, request: Request) -> Result<Self> {
        let listing = request.source.list(request.format).await?;
        let opened = Arc::new(request.open(session, listing).await?);
        Ok(Self { request, opened })
    }

    async fn plan_scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // A view or a prepared statement keeps this table while its files change.
        let source = &self.request.source;
        let listing = source.list(self.request.format).await?;
        let opened = match listing == self.opened.listing {
            true => Arc::clone(&self.opened),
            false => Arc::new(self.request.open(session, listing).await?),
        };
        let schema = project_schema(&self.opened.schema, projection)?;
        let positions = positions(&opened.schema);
        let mut projection = Vec::new();
        for field in schema.fields() {
            match positions.get(field.name().as_str()) {
                Some(at) if opened.schema.field(*at) == field.as_ref() => projection.push(*at),
                _ => {
                    return plan_err!(
                        "the column {:?} of {source} has changed since the view or statement was \
                         defined; define it again",
                        field.name()
                    );
                }
            }
        }
        match opened.uniform_parquet() {
            Some(reader) => (opened.scan_together(session, reader, &projection, limit)).await,
            None => scan_in_turn(session, Arc::clone(&opened), schema, limit).await,
        }
    }

    async fn plan_insert(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let source = &self.request.source;
        let rows = self.opened.files.first().map(|file| &file.rows);
        let (Some(folder), Some(Rows::Columnar(reader))) = (source.local_folder(), rows) else {
            return plan_err!(
                "{source} is not a local folder of Parquet or Arrow files, so INSERT cannot add \
                 to it; use COPY"
            );
        };
        let table = reader.listing_table(folder, &self.opened.table_schema())?;
        table.insert_into(session, input, operation).await
    }
}

impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.opened.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    forward_async!(FileTable::plan_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);

    forward_async!(FileTable::plan_insert as insert_into<'a>(
        session: &'a dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}

impl fmt::Debug for FileTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FileTable({})", self.request.source)
    }
}

fn positions(schema: &Schema) -> HashMap<&str, usize> {
    let names = schema.fields().iter().map(|field| field.name().as_str());
    names.zip(0..).collect()
}

impl OpenFiles {
    /// The reader, if these are Parquet files whose stored columns need no conversion.
    fn uniform_parquet(&self) -> Option<&columnar::Reader> {
        let positions = positions(&self.schema);
        let is_uniform = |file: &OpenFile| {
            let has_table_type = |field: &Field| {
                let at = positions.get(field.name().as_str());
                at.is_some_and(|at| self.schema.field(*at).data_type() == field.data_type())
            };
            let is_stored = |name: &str| positions.get(name) < Some(&self.stored_columns);
            file.index.is_none()
                && file.schema.fields().iter().all(|f| has_table_type(f))
                && !file.constants.iter().any(|(name, _)| is_stored(name))
        };
        match &self.files.first()?.rows {
            Rows::Columnar(reader) if reader.is_parquet && self.files.iter().all(is_uniform) => {
                Some(reader.as_ref())
            }
            _ => None,
        }
    }

    /// The schema, split into the stored columns and those that come from paths.
    fn table_schema(&self) -> TableSchema {
        let (stored, from_paths) = self.schema.fields().split_at(self.stored_columns);
        TableSchema::new(Arc::new(Schema::new(stored.to_vec())), from_paths.to_vec())
    }

    async fn scan_together(
        &self,
        session: &dyn Session,
        reader: &columnar::Reader,
        projection: &[usize],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema = self.table_schema();
        let mut files = Vec::new();
        for file in &self.files {
            let mut constants = Vec::new();
            for field in schema.table_partition_cols() {
                let value = self.constant(file, field, 1)?;
                constants.push(ScalarValue::try_from_array(&value, 0)?);
            }
            files.push((file.file.meta()?, constants));
        }
        let projection = projection.to_vec();
        (reader.scan_all(session, schema, files, Some(&projection), limit)).await
    }

    /// A column that `file` does not store: the value from its path, or else NULL.
    fn constant(&self, file: &OpenFile, field: &Field, rows: usize) -> Result<ArrayRef> {
        match file.constants.iter().find(|(name, _)| name == field.name()) {
            Some((name, value)) => {
                (self.columns).convert(&file.file.name, name, &value.to_array_of_size(rows)?)
            }
            None => Ok(new_null_array(field.data_type(), rows)),
        }
    }

    /// Gives `batch`, which starts at row `first_row` of `file`, the columns of `schema`.
    fn conform(
        &self,
        file: &OpenFile,
        batch: &RecordBatch,
        first_row: usize,
        schema: &SchemaRef,
    ) -> Result<RecordBatch> {
        let (positions, rows) = (positions(batch.schema_ref()), batch.num_rows());
        let mut columns = Vec::new();
        for field in schema.fields() {
            let name = field.name().as_str();
            let convert = |values: &ArrayRef| self.columns.convert(&file.file.name, name, values);
            columns.push(match (positions.get(name), &file.index) {
                (Some(at), _) => convert(batch.column(*at))?,
                (None, Some(index)) if index.name == name => {
                    let values: ArrayRef = Arc::new(index.values(first_row, rows));
                    convert(&values)?
                }
                (None, _) => self.constant(file, field, rows)?,
            });
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let conformed = RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options);
        conformed.map_err(|error| file.file.error(error))
    }
}

async fn scan_in_turn(
    session: &dyn Session,
    opened: Arc<OpenFiles>,
    schema: SchemaRef,
    limit: Option<usize>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let mut inputs = Vec::new();
    for file in &opened.files {
        inputs.push(Input::plan(session, file, &schema).boxed());
    }
    let inputs = in_order(inputs).await?;
    let partition: Arc<dyn PartitionStream> = Arc::new(FilesInTurn {
        opened: Arc::clone(&opened),
        inputs,
        schema: Arc::clone(&schema),
    });
    let scan = StreamingTableExec::try_new(schema, vec![partition], None, None, false, limit)?;
    Ok(Arc::new(scan))
}

/// Where one file's batches come from.
#[derive(Clone)]
enum Input {
    Text(Arc<dyn TextRows>),
    Plan(Arc<dyn ExecutionPlan>),
}

impl Input {
    async fn plan(session: &dyn Session, file: &OpenFile, wanted: &Schema) -> Result<Self> {
        let reader = match &file.rows {
            Rows::Text(rows) => return Ok(Self::Text(Arc::clone(rows))),
            Rows::Columnar(reader) => reader,
        };
        let wanted = positions(wanted);
        let projection: Vec<usize> = (0..file.schema.fields().len())
            .filter(|at| wanted.contains_key(file.schema.field(*at).name().as_str()))
            .collect();
        let plan = reader.scan_one(session, &file.file, &file.schema, projection);
        Ok(Self::Plan(plan.await?))
    }

    fn execute(self, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = match self {
            // A recursive query runs a scan more than once.
            Self::Plan(plan) => return plan.reset_state()?.execute(0, context),
            Self::Text(rows) => rows,
        };
        let batch_size = context.session_config().batch_size();
        let mut stream = RecordBatchReceiverStreamBuilder::new(rows.schema(), 2);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            let mut next_batch = rows.start(batch_size)?;
            while let Some(batch) = next_batch()? {
                if sender.blocking_send(Ok(batch)).is_err() {
                    break;
                }
            }
            Ok(())
        });
        Ok(stream.build())
    }
}

struct FilesInTurn {
    opened: Arc<OpenFiles>,
    /// One for each of the files.
    inputs: Vec<Input>,
    schema: SchemaRef,
}

impl PartitionStream for FilesInTurn {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (opened, schema) = (Arc::clone(&self.opened), Arc::clone(&self.schema));
        let inputs = futures::stream::iter(self.inputs.clone()).enumerate();
        let files = inputs.map(move |(number, input)| -> Result<_> {
            let (opened, schema) = (Arc::clone(&opened), Arc::clone(&schema));
            let is_text = matches!(input, Input::Text(_));
            let mut next_row = 0;
            let batches = input.execute(Arc::clone(&context))?;
            Ok(batches.map(move |batch| -> Result<RecordBatch> {
                let file = &opened.files[number];
                // A text reader's errors name the file already.
                let batch = batch.map_err(|error| match is_text {
                    true => error,
                    false => error.context(format!("reading {}", file.file.name)),
                })?;
                let first_row = next_row;
                next_row += batch.num_rows();
                opened.conform(file, &batch, first_row, &schema)
            }))
        });
        let schema = Arc::clone(&self.schema);
        Box::pin(RecordBatchStreamAdapter::new(schema, files.try_flatten()))
    }
}

impl fmt::Debug for FilesInTurn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows of {} files", self.inputs.len())
    }
}
