//! Where a rewritten DELETE, UPDATE or MERGE sends its rows.
//!
//! Each row has the address of the stored row that goes, or NULL. If the statement adds rows, it
//! also has the table's columns, and its stable row id where there are any.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{
    DataFusionError, Result, TableReference, exec_err, internal_datafusion_err, plan_err,
};
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::{TableType, provider_as_source, source_as_provider};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{DmlStatement, Expr, LogicalPlan, WriteOp};
use datafusion::physical_plan::{ExecutionPlan, collect};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_core::{ROW_ADDR, ROW_ID};
use lance_table::format::Fragment;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use crate::LanceTableProvider;
use crate::error::Error;
use crate::forward::forward_async;
use crate::physical_plan::{Action, InputOrder, LanceChangeExec, check_bounded, state_of};
use crate::transaction::{Change, RowChange, StagedFiles, Target, back_off, commit};
use crate::writer::{Converter, FragmentWriter, RowIds, WriteMetrics, cooperative, run_all};

/// A column that is false for rows that only delete. The dot keeps it apart from stored columns.
pub(super) const ADDS_ROW: &str = "change.adds_row";
/// How often a statement runs again because the table changed beneath it.
const RERUNS: u32 = 10;

/// What a statement can do to rows.
#[derive(Debug, Clone)]
pub(super) struct Effects {
    pub(super) name: &'static str,
    pub(super) inserts: bool,
    /// The columns that it assigns, if it updates.
    pub(super) updates: Option<Vec<String>>,
}

#[derive(Debug, Clone)]
pub(super) struct Sink {
    name: TableReference,
    provider: LanceTableProvider,
    effects: Effects,
    /// The query as it was written.
    query: Arc<LogicalPlan>,
    may_run_again: bool,
}

impl Sink {
    /// The statement that applies the rows of `query` to the table.
    pub(super) fn plan(
        name: TableReference,
        provider: LanceTableProvider,
        effects: Effects,
        query: LogicalPlan,
    ) -> Result<LogicalPlan> {
        provider.table().check_writable()?;
        let may_run_again = can_run_twice(&query)?;
        Ok(Self {
            name,
            provider,
            effects,
            query: Arc::new(query),
            may_run_again,
        }
        .into_plan())
    }

    fn into_plan(self) -> LogicalPlan {
        let (name, query) = (self.name.clone(), Arc::clone(&self.query));
        let insert = WriteOp::Insert(InsertOp::Append);
        LogicalPlan::Dml(DmlStatement::new(
            name,
            provider_as_source(Arc::new(self)),
            insert,
            query,
        ))
    }
}

/// Parameters are filled in after the rewrite, and a source that is not known may be a stream.
fn can_run_twice(query: &LogicalPlan) -> Result<bool> {
    let mut repeatable = query.get_parameter_names()?.is_empty();
    query.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            repeatable &= source_as_provider(&scan.source).is_ok_and(|source| {
                source.is::<LanceTableProvider>()
                    || source.is::<MemTable>()
                    || source.is::<ListingTable>()
            });
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(repeatable)
}

impl TableProvider for Sink {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.query.schema().inner())
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    forward_async!(Sink::refuse_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);

    forward_async!(Sink::plan_change as insert_into<'a>(
        session: &'a dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}

impl Sink {
    async fn refuse_scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!("the changes to {} cannot be read", self.name)
    }

    async fn plan_change(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        _: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        check_bounded(&input)?;
        let (dataset, given) = (
            self.provider.table().snapshot(session).await?,
            input.schema(),
        );
        let stable_ids = dataset.manifest.uses_stable_row_ids();
        if self.effects.updates.is_some() {
            // An updated row is written whole, so what the query does not carry would be lost.
            let needed = dataset
                .schema()
                .fields
                .iter()
                .map(|field| field.name.as_str());
            if let Some(name) = needed
                .chain(stable_ids.then_some(ROW_ID))
                .find(|name| given.index_of(name).is_err())
            {
                return plan_err!(
                    "{} has gained column \"{name}\" since it was registered; register it again",
                    self.name
                );
            }
        }
        let row_ids = match (
            stable_ids && self.effects.updates.is_some(),
            self.effects.inserts,
        ) {
            (false, _) => RowIds::New,
            (true, false) => RowIds::Kept,
            (true, true) => RowIds::Mixed,
        };
        let target =
            Target::for_change(dataset, &self.provider.source().options(session), true).await?;
        let action = Apply {
            splitter: Arc::new(Splitter::new(&target, &given, &self.effects, row_ids)?),
            sink: self.clone(),
            state: state_of(session)?.clone(),
            target,
            row_ids,
        };
        Ok(Arc::new(LanceChangeExec::new(
            action,
            Some(input),
            InputOrder::default(),
        )))
    }
}

struct Apply {
    sink: Sink,
    state: SessionState,
    target: Arc<Target>,
    splitter: Arc<Splitter>,
    row_ids: RowIds,
}

impl Action for Apply {
    fn name(&self) -> &'static str {
        self.sink.effects.name
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn run<'a>(
        &'a self,
        inputs: Vec<SendableRecordBatchStream>,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> BoxFuture<'a, Result<u64>> {
        Box::pin(async move {
            let mut started = Instant::now();
            let mut result = self.run_once(inputs, Arc::clone(&context), metrics).await;
            for rerun in 1..=RERUNS {
                let conflict = |error: &DataFusionError| {
                    matches!(Error::find(error), Some(Error::Conflict { .. }))
                };
                if !self.sink.may_run_again || !result.as_ref().is_err_and(conflict) {
                    break;
                }
                back_off(rerun, started.elapsed()).await;
                started = Instant::now();
                result = self.run_again(Arc::clone(&context)).await;
            }
            result
        })
    }
}

impl Apply {
    async fn run_once(
        &self,
        inputs: Vec<SendableRecordBatchStream>,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<u64> {
        let (ledger, seen) = (
            StagedFiles::new(&self.target),
            Arc::new(Mutex::new(Seen::default())),
        );
        let added = inputs.into_iter().map(|input| {
            let (splitter, seen) = (Arc::clone(&self.splitter), Arc::clone(&seen));
            let batches = input.map(move |batch| {
                let added = splitter.split(&batch?, &seen)?;
                Ok::<_, DataFusionError>(futures::stream::iter(added.into_iter().map(Ok)))
            });
            cooperative(Arc::clone(&self.splitter.schema), batches.try_flatten())
        });
        let added: Vec<_> = added.collect();
        let staged = async {
            if self.splitter.converter.is_none() {
                run_all(added.into_iter().map(TryStreamExt::try_collect::<Vec<_>>)).await?;
                return Ok(vec![]);
            }
            FragmentWriter::new(&self.target, &ledger, context, metrics)
                .await?
                .run(added, self.row_ids)
                .await
        };
        let added = match staged.await {
            Ok(added) => added,
            Err(error) => return ledger.settle(Err(error)).await,
        };
        let Seen { deleted, rows } = std::mem::take(&mut *seen.lock());
        if rows > 0 {
            commit(
                &self.target,
                &mut Staged {
                    apply: self,
                    deleted,
                    added,
                },
                ledger,
            )
            .await?;
        }
        Ok(rows)
    }

    /// Plans the statement afresh, as a new query that sees the newest version.
    async fn run_again(&self, context: Arc<TaskContext>) -> Result<u64> {
        let mut state = self.state.clone();
        state.mark_start_execution();
        let sink = Sink {
            may_run_again: false,
            ..self.sink.clone()
        };
        let counts = collect(
            state.create_physical_plan(&sink.into_plan()).await?,
            context,
        )
        .await?;
        let counts = counts
            .iter()
            .flat_map(|batch| batch.column(0).as_primitive_opt::<UInt64Type>());
        Ok(counts.flatten().flatten().sum())
    }
}

#[derive(Default)]
struct Seen {
    deleted: RoaringTreemap,
    rows: u64,
}

/// Takes the rows of a change apart, into addresses to delete and rows to stage.
struct Splitter {
    address: usize,
    adds_row: Option<usize>,
    row_id: Option<usize>,
    values: Vec<usize>,
    converter: Option<Converter>,
    /// Of the rows to stage.
    schema: SchemaRef,
}

impl Splitter {
    fn new(target: &Target, input: &Schema, effects: &Effects, row_ids: RowIds) -> Result<Self> {
        let adds_row = input.index_of(ADDS_ROW).ok();
        let values =
            Vec::from_iter((0..input.fields().len()).filter(|column| Some(*column) != adds_row));
        let adds = effects.inserts || effects.updates.is_some();
        let row_id = (row_ids != RowIds::New)
            .then(|| input.index_of(ROW_ID))
            .transpose()?;
        let mut fields = target.schema().fields().to_vec();
        fields.extend(row_id.map(|_| Arc::new(Field::new(ROW_ID, DataType::UInt64, true))));
        Ok(Self {
            address: input.index_of(ROW_ADDR)?,
            adds_row,
            row_id,
            converter: adds
                .then(|| Converter::for_target(target, &input.project(&values)?))
                .transpose()?,
            values,
            schema: Arc::new(Schema::new_with_metadata(
                fields,
                target.schema().metadata().clone(),
            )),
        })
    }

    fn split(&self, batch: &RecordBatch, seen: &Mutex<Seen>) -> Result<Vec<RecordBatch>> {
        let mistyped = || internal_datafusion_err!("the rows of a change have the wrong types");
        let addresses = batch
            .column(self.address)
            .as_primitive_opt::<UInt64Type>()
            .ok_or_else(mistyped)?;
        {
            let mut seen = seen.lock();
            seen.rows += addresses.len() as u64;
            if !addresses
                .iter()
                .flatten()
                .all(|address| seen.deleted.insert(address))
            {
                return exec_err!(
                    "MERGE matched one row of the table with more than one row of the source"
                );
            }
        }
        let Some(converter) = &self.converter else {
            return Ok(vec![]);
        };
        let batch = match self.adds_row {
            Some(flag) => filter_record_batch(
                batch,
                batch.column(flag).as_boolean_opt().ok_or_else(mistyped)?,
            )?,
            None => batch.clone(),
        };
        let mut start = 0;
        let converted = converter
            .convert(&batch.project(&self.values)?)?
            .into_iter();
        let added = converted.map(|rows| {
            let mut columns = rows.columns().to_vec();
            columns.extend(
                self.row_id
                    .map(|ids| batch.column(ids).slice(start, rows.num_rows())),
            );
            start += rows.num_rows();
            Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
        });
        added.collect()
    }
}

struct Staged<'a> {
    apply: &'a Apply,
    deleted: RoaringTreemap,
    added: Vec<Fragment>,
}

impl Change for Staged<'_> {
    fn operation<'a>(
        &'a mut self,
        latest: Option<&'a Arc<Dataset>>,
        ledger: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            let Some(latest) = latest else {
                return Ok(None);
            };
            let change = RowChange {
                deleted: &self.deleted,
                added: &self.added,
                changed_columns: self.apply.sink.effects.updates.as_deref(),
            };
            change.operation(&self.apply.target, latest, ledger).await
        })
    }
}
