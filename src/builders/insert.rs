//! Writing from Rust, in the shapes that Lance's own builders have, on the path that SQL takes.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::compute::SortOptions;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use lance::Dataset;
use lance::dataset::{WriteDestination, WriteMode, WriteParams};
use lance_datafusion::utils::StreamingWriteSource;
use lance_table::format::Fragment;

use super::destination::Destination;
use super::transaction::Transaction;
use crate::options::{LanceOptions, TableOptions};
use crate::physical_plan::{plan_nodes, scanned_version};
use crate::table::stores::Location;
use crate::table::{Layout, PartitionTerm, TableDefinition, primary_key};
use crate::transaction::{Insertion, Request, Target, WriteTransaction, latest_of_same_table};
use crate::writer::{FragmentWriter, RowIds, WriteMetrics, cooperative, for_staging};

/// Writes rows to a dataset, with statistics and with every check that SQL's INSERT has.
///
/// The destination is a URI, an object-store path or an `Arc<Dataset>`. Without
/// [`with_params`](Self::with_params) the mode is [`WriteMode::Create`], as in Lance.
#[derive(Clone)]
pub struct InsertBuilder<'a> {
    destination: WriteDestination<'a>,
    params: Option<&'a WriteParams>,
    options: HashMap<String, String>,
    context: Option<Arc<TaskContext>>,
}

impl fmt::Debug for InsertBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Every field may hold credentials.
        f.debug_struct("InsertBuilder").finish_non_exhaustive()
    }
}

impl<'a> InsertBuilder<'a> {
    /// Starts a write to `destination`.
    pub fn new(destination: impl Into<Destination<'a>>) -> Self {
        Self {
            destination: destination.into().0,
            params: None,
            options: HashMap::new(),
            context: None,
        }
    }

    /// Sets the mode, and everything else that Lance's parameters describe.
    pub fn with_params(mut self, params: &'a WriteParams) -> Self {
        self.params = Some(params);
        self
    }

    /// Sets a table option as SQL spells it, such as `partitioned_by`, `order_by` or `sync_writes`.
    pub fn with_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.insert(key.into(), value.into());
        self
    }

    /// Uses the object stores, memory limit and settings of a DataFusion session.
    pub fn with_context(mut self, context: Arc<TaskContext>) -> Self {
        self.context = Some(context);
        self
    }

    /// Writes `batches`, of which there must be at least one, as one new version.
    pub async fn execute(&self, batches: Vec<RecordBatch>) -> Result<Dataset> {
        self.execute_stream(stream_of(batches)?).await
    }

    /// Writes a `RecordBatchReader` or a DataFusion stream as one new version.
    pub async fn execute_stream(&self, source: impl StreamingWriteSource) -> Result<Dataset> {
        Box::pin(self.write(source.into_stream())).await
    }

    /// Stages `batches` without committing them.
    pub async fn execute_uncommitted(&self, batches: Vec<RecordBatch>) -> Result<Transaction> {
        self.execute_uncommitted_stream(stream_of(batches)?).await
    }

    /// Stages a `RecordBatchReader` or a DataFusion stream without committing it.
    pub async fn execute_uncommitted_stream(
        &self,
        source: impl StreamingWriteSource,
    ) -> Result<Transaction> {
        Box::pin(self.write_uncommitted(source.into_stream())).await
    }

    async fn write(&self, rows: SendableRecordBatchStream) -> Result<Dataset> {
        let target = self.plan(rows.schema()).await?;
        let transaction = WriteTransaction::begin(&target);
        let staged = self.stage(&target, &transaction, rows).await;
        let insertion = staged.map(|fragments| Insertion::fresh(&target, fragments));
        let (dataset, _) = transaction.commit(insertion).await?;
        Ok(Arc::unwrap_or_clone(dataset))
    }

    async fn write_uncommitted(&self, rows: SendableRecordBatchStream) -> Result<Transaction> {
        let target = self.plan(rows.schema()).await?;
        let transaction = WriteTransaction::begin(&target);
        let staged = self.stage(&target, &transaction, rows).await;
        let fragments = transaction.hand_over(staged).await?;
        Ok(Transaction::new(target.spec.clone(), fragments))
    }

    async fn plan(&self, schema: SchemaRef) -> Result<Arc<Target>> {
        let context = self.context.clone().unwrap_or_default();
        let params = self.params.cloned().unwrap_or_default();
        plan_target(
            &self.destination,
            &params,
            &self.options,
            schema,
            &context,
            None,
        )
        .await
    }

    async fn stage(
        &self,
        target: &Arc<Target>,
        transaction: &WriteTransaction,
        rows: SendableRecordBatchStream,
    ) -> Result<Vec<Fragment>> {
        let (context, staged) = (
            self.context.clone().unwrap_or_default(),
            transaction.staged_files(),
        );
        let writer = FragmentWriter::new(target, staged, context, WriteMetrics::default()).await?;
        writer
            .run(vec![for_staging(target, rows)?], RowIds::New)
            .await
    }
}

/// Writes `batches` to `destination` as one new version: Lance's `Dataset::write`, with this
/// crate's statistics and checks.
pub async fn write_dataset<'a>(
    batches: impl RecordBatchReader + Send + 'static,
    destination: impl Into<Destination<'a>>,
    params: Option<WriteParams>,
) -> Result<Dataset> {
    let (params, destination) = (params.unwrap_or_default(), destination.into());
    let schema = batches.schema();
    let builder = InsertBuilder::new(destination).with_params(&params);
    builder
        .execute_stream(RecordBatchIterator::new(batches, schema))
        .await
}

/// Runs `frame` and writes its rows.
pub(crate) async fn write_dataframe(
    frame: DataFrame,
    destination: WriteDestination<'_>,
    params: Option<WriteParams>,
) -> Result<Dataset> {
    let context = Arc::new(frame.task_ctx());
    let input = frame.create_physical_plan().await?;
    let (params, options) = (params.unwrap_or_default(), Default::default());
    let target = plan_target(
        &destination,
        &params,
        &options,
        input.schema(),
        &context,
        Some(&input),
    );
    let plan = plan_nodes(target.await?, input, context.memory_pool().as_ref())?;
    let (_, dataset) = plan.run(context).await?;
    Ok(Arc::unwrap_or_clone(dataset))
}

fn stream_of(batches: Vec<RecordBatch>) -> Result<SendableRecordBatchStream> {
    let Some(schema) = batches.first().map(RecordBatch::schema) else {
        return plan_err!("there are no batches to write; an empty batch gives the schema");
    };
    Ok(cooperative(
        schema,
        futures::stream::iter(batches.into_iter().map(Ok)),
    ))
}

/// Opens `destination` at its newest version, if it has any.
pub(super) async fn open_destination(
    destination: &WriteDestination<'_>,
    params: &WriteParams,
    context: &TaskContext,
) -> Result<(Location, Option<Arc<Dataset>>)> {
    match destination {
        WriteDestination::Uri(uri) => {
            let location = Location::for_write(uri, params, Some(&context.runtime_env())).await?;
            let dataset = location.open().await?;
            Ok((location, dataset))
        }
        WriteDestination::Dataset(handle) => {
            let latest = latest_of_same_table(handle).await?;
            let mut location = Location::of(handle).await?;
            location.session = params.session.clone().unwrap_or(location.session);
            Ok((location, Some(latest)))
        }
    }
}

/// Plans a write from Rust of rows of `schema`, which `input` computes if they come from a query.
pub(super) async fn plan_target(
    destination: &WriteDestination<'_>,
    params: &WriteParams,
    options: &HashMap<String, String>,
    schema: SchemaRef,
    context: &TaskContext,
    input: Option<&Arc<dyn ExecutionPlan>>,
) -> Result<Arc<Target>> {
    let parsed = TableOptions::parse(options)?;
    let params = parsed.with_storage(params);
    let (location, dataset) = open_destination(destination, &params, context).await?;
    let mut definition = TableDefinition::new(schema);
    definition.options = options.clone();
    let mut read = None;
    match input {
        Some(input) => read = scanned_version(input, &location).await?,
        None => definition.primary_key = declared_key(&definition.schema),
    }
    if let (WriteMode::Overwrite, Some(replaced)) = (params.mode, &dataset) {
        inherit(&mut definition, replaced, &parsed)?;
    }
    let session = LanceOptions::of(context.session_config().options());
    Target::plan(Request {
        location,
        dataset,
        mode: params.mode.into(),
        definition: &definition,
        session: &session,
        params: Some(&params),
        read,
    })
    .await
}

/// The key that a schema declares in Lance's field metadata.
fn declared_key(schema: &Schema) -> Vec<String> {
    let marked = schema.fields().iter().filter_map(|field| {
        let position = lance_core::datatypes::Field::try_from(&**field)
            .ok()?
            .unenforced_primary_key_position?;
        Some((position == 0, position, field.name().clone()))
    });
    let mut marked: Vec<_> = marked.collect();
    marked.sort_by_key(|(unnumbered, position, _)| (*unnumbered, *position));
    marked.into_iter().map(|(.., name)| name).collect()
}

/// An overwrite keeps the layout and the key of the columns that are still there.
fn inherit(
    definition: &mut TableDefinition,
    replaced: &Dataset,
    options: &TableOptions,
) -> Result<()> {
    let (old, new) = (
        Schema::from(replaced.schema()),
        Arc::clone(&definition.schema),
    );
    let kept = |column: usize| {
        Some(old.field(column).name().clone()).filter(|name| new.index_of(name).is_ok())
    };
    let layout = Layout::of(&old)?;
    if !options.write.contains_key("partitioned_by") {
        let terms = layout.terms().filter_map(|(column, transform)| {
            let column = kept(column)?;
            Some(PartitionTerm { column, transform })
        });
        definition.partitioned_by = terms.collect();
    }
    if !options.write.contains_key("order_by") {
        let named = |(column, sort): &(usize, SortOptions)| Some((kept(*column)?, *sort));
        definition.order = layout.order.iter().map_while(named).collect();
    }
    let key = primary_key(replaced.schema());
    if definition.primary_key.is_empty() && key.iter().all(|name| new.index_of(name).is_ok()) {
        definition.primary_key = key;
    }
    Ok(())
}
