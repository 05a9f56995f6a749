//! INSERT .. REPLACE WHERE: removes the rows that meet a condition, and adds others that meet it.
//!
//! The new rows are staged first. The stored ones are looked up only at commit, in the very version
//! that the commit follows, so loads that run side by side all succeed, and the last of them wins.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{FieldRef, SchemaRef, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::catalog::Session;
use datafusion::common::{Result, exec_err, internal_err, plan_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, ident};
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_core::ROW_ADDR;
use roaring::RoaringTreemap;

use super::change_exec::{Action, LanceChangeExec, state_of};
use super::input_order::InputOrder;
use super::insert::{check_bounded, scanned_version};
use super::replaced_rows::ReplacedRows;
use crate::scan::ScanSource;
use crate::table::mem_wal::{self, Unsupported};
use crate::table::stores::Location;
use crate::transaction::{
    Change, Dependency, RowChange, StagedFiles, Target, WriteTransaction, row_count,
};
use crate::writer::{Converter, FragmentWriter, RowIds, WriteMetrics, cooperative, for_staging};

/// The last column of the input: whether the row meets the condition.
pub(crate) const MEETS_CONDITION: &str = "change.meets_condition";
/// How much of a value an error shows.
const SHOWN_CHARS: usize = 80;

/// The columns of `condition` have no table name.
pub(crate) async fn plan_replace_where(
    session: &dyn Session,
    source: &ScanSource,
    new_columns: &[FieldRef],
    condition: &Expr,
    input: Arc<dyn ExecutionPlan>,
) -> Result<Arc<dyn ExecutionPlan>> {
    check_bounded(&input)?;
    if source.fragments().is_some() {
        return plan_err!("REPLACE WHERE needs the whole table, not some of its fragments");
    }
    let (dataset, was_read) = source.table().version_to_change(session).await?;
    mem_wal::refuse(&dataset, Unsupported::ReplaceWhere).await?;
    let scanned = scanned_version(&input, &Location::of(&dataset).await?).await?;
    let dependency = match was_read || scanned.is_some() {
        true => Dependency::AllRows,
        false => Dependency::Identity,
    };
    let options = source.options(session);
    // Even where it finds nothing to remove, other writers must not take it for an append.
    let target = Target::for_change(scanned.unwrap_or(dataset), &options, true).await?;
    let target = target.with_new_columns(new_columns).await?;

    let schema = input.schema();
    let values = Vec::from_iter(0..schema.index_of(MEETS_CONDITION)?);
    let rows = Arc::new(schema.project(&values)?);
    Converter::for_target(&target, &rows)?;
    let action = ReplaceWhere {
        target,
        source: source.clone(),
        state: state_of(session)?.clone(),
        condition: Arc::new(condition.clone()),
        dependency,
        rows,
    };
    let (input, order) = InputOrder::expose(input)?;
    Ok(Arc::new(LanceChangeExec::new(action, Some(input), order)))
}

struct ReplaceWhere {
    target: Arc<Target>,
    source: ScanSource,
    state: SessionState,
    condition: Arc<Expr>,
    dependency: Dependency,
    /// The input's schema without [`MEETS_CONDITION`].
    rows: SchemaRef,
}

impl Action for ReplaceWhere {
    fn name(&self) -> &'static str {
        "REPLACE WHERE"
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
            let inputs = inputs.into_iter().map(|input| {
                let condition = Arc::clone(&self.condition);
                let rows = input.map(move |batch| checked(batch?, &condition));
                for_staging(&self.target, cooperative(Arc::clone(&self.rows), rows))
            });
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let transaction = WriteTransaction::begin(&self.target);
            let staged = async {
                let files = transaction.staged_files();
                let writer = FragmentWriter::new(&self.target, files, context, metrics).await?;
                writer.run(inputs, RowIds::New).await
            };
            let staged = staged.await.map(|fragments| Replacement {
                statement: self,
                count: row_count(&fragments),
                change: RowChange::new(fragments, None),
                replaced: ReplacedRows::default(),
            });
            Ok(transaction.commit(staged).await?.1.count)
        })
    }
}

/// `batch` without its last column, or an error for the first row in which that is not true.
fn checked(mut batch: RecordBatch, condition: &Expr) -> Result<RecordBatch> {
    let meets = batch.remove_column(batch.schema_ref().index_of(MEETS_CONDITION)?);
    let Some(meets) = meets.as_boolean_opt() else {
        return internal_err!("the condition of REPLACE WHERE is not a boolean");
    };
    let Some(row) = meets.iter().position(|meets| meets != Some(true)) else {
        return Ok(batch);
    };
    let (used, mut shown) = (condition.column_refs(), vec![]);
    for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        if used.iter().any(|column| column.name == *field.name()) {
            let values = ArrayFormatter::try_new(values, &FormatOptions::new().with_null("NULL"))?;
            let value = values.value(row).try_to_string()?;
            shown.push(format!("{} = {value:.SHOWN_CHARS$}", field.name()));
        }
    }
    let row = match shown.is_empty() {
        true => "a new row".to_owned(),
        false => format!("a new row with {}", shown.join(", ")),
    };
    exec_err!("{row} does not meet the condition of REPLACE WHERE")
}

impl ReplaceWhere {
    /// The addresses of the rows in `fragments` of `dataset` that meet the condition.
    async fn stored_rows(
        &self,
        dataset: &Arc<Dataset>,
        fragments: Vec<u64>,
    ) -> Result<RoaringTreemap> {
        let pinned = self.source.pinned_to(dataset).with_fragments(fragments);
        let pinned = pinned.with_system_columns(&[ROW_ADDR])?;
        let (columns, filter) = (vec![ident(ROW_ADDR)], Expr::clone(&self.condition));
        let mut batches = pinned.query(&self.state, columns, Some(filter)).await?;
        let mut found = RoaringTreemap::new();
        while let Some(batch) = batches.try_next().await? {
            let addresses = batch.column(0).as_primitive::<UInt64Type>();
            found.extend(addresses.values());
        }
        Ok(found)
    }
}

struct Replacement<'a> {
    statement: &'a ReplaceWhere,
    count: u64,
    change: RowChange,
    replaced: ReplacedRows,
}

impl Change for Replacement<'_> {
    fn dependency(&self) -> Dependency {
        self.statement.dependency
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        staged: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            let target = &self.statement.target;
            target.check_columns(latest)?;
            let unsearched = self.replaced.unsearched(latest);
            if !unsearched.is_empty() {
                let found = self.statement.stored_rows(latest, unsearched).await?;
                self.replaced.add(latest, found);
            }
            self.change
                .operation(target, self.replaced.addresses(), latest, staged)
                .await
        })
    }
}
