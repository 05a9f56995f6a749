//! The table that a rewritten DELETE, UPDATE or MERGE inserts its rows into. It plans the change,
//! and runs the statement again after a conflict.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::AsArray;
use arrow::datatypes::{SchemaRef, UInt64Type};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::{TableType, provider_as_source, source_as_provider};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{DmlStatement, Expr, LogicalPlan, WriteOp};
use datafusion::physical_plan::{ExecutionPlan, collect};
use futures::future::BoxFuture;
use lance::Dataset;

use crate::LanceTableProvider;
use crate::error::Error;
use crate::forward::forward_async;
use crate::physical_plan::{
    Action, Effects, InputOrder, LanceChangeExec, RowChanges, Selection, check_bounded, state_of,
};
use crate::scan::LanceScanExec;
use crate::search::SearchTable;
use crate::transaction::{Target, back_off, portable_uri};
use crate::writer::WriteMetrics;

/// How often a statement runs again because the table changed beneath it.
const RERUNS: u32 = 10;

#[derive(Debug, Clone)]
pub(super) struct Sink {
    name: TableReference,
    provider: LanceTableProvider,
    effects: Effects,
    /// Without its filters, which the optimizer has yet to push into the scan.
    selection: Selection,
    /// The query as it was written.
    query: Arc<LogicalPlan>,
    has_parameters: bool,
    may_run_again: bool,
}

impl Sink {
    /// The statement that applies the rows of `query` to the table.
    pub(super) fn plan(
        name: TableReference,
        provider: LanceTableProvider,
        effects: Effects,
        mut selection: Selection,
        query: LogicalPlan,
    ) -> Result<LogicalPlan> {
        provider.table().check_writable()?;
        let sources = sources(&query)?;
        let uri = portable_uri(provider.table().uri());
        let reads = sources
            .iter()
            .filter(|source| may_read(source.as_deref(), &uri));
        selection.reads_any_row = reads.count() > 1;
        let sink = Self {
            name,
            provider,
            effects,
            selection,
            has_parameters: !query.get_parameter_names()?.is_empty(),
            may_run_again: sources
                .iter()
                .all(|source| is_repeatable(source.as_deref())),
            query: Arc::new(query),
        };
        Ok(sink.into_plan())
    }

    /// `change` again, if it is a prepared one that has just been given its parameters. It needs
    /// them to run a second time.
    pub(super) fn with_parameters(change: &DmlStatement) -> Result<Option<LogicalPlan>> {
        let target = source_as_provider(&change.target).ok();
        let sink = target
            .as_ref()
            .and_then(|target| target.downcast_ref::<Self>());
        let Some(sink) = sink.filter(|sink| sink.has_parameters) else {
            return Ok(None);
        };
        Ok(change.input.get_parameter_names()?.is_empty().then(|| {
            let bound = Self {
                query: Arc::clone(&change.input),
                has_parameters: false,
                ..sink.clone()
            };
            bound.into_plan()
        }))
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

/// The provider of each scan in `query`, where it has one.
fn sources(query: &LogicalPlan) -> Result<Vec<Option<Arc<dyn TableProvider>>>> {
    let mut sources = vec![];
    query.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            sources.push(source_as_provider(&scan.source).ok());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(sources)
}

/// A source that is not known may be a stream.
fn is_repeatable(source: Option<&dyn TableProvider>) -> bool {
    source.is_some_and(|source| {
        source.is::<LanceTableProvider>() || source.is::<MemTable>() || source.is::<ListingTable>()
    })
}

/// Whether `source` may read the latest version of the table at `uri`.
fn may_read(source: Option<&dyn TableProvider>, uri: &str) -> bool {
    let Some(source) = source else {
        return true;
    };
    let searched = source
        .downcast_ref::<SearchTable>()
        .map(|search| search.table.table());
    match searched.or(source.downcast_ref().map(LanceTableProvider::table)) {
        Some(table) => !table.is_pinned() && portable_uri(table.uri()) == uri,
        None => source.table_type() == TableType::View,
    }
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
        let mut selection = self.selection.clone();
        let read = match self.oldest_scan(&input)? {
            Some((read, filters)) => {
                selection.filters = filters;
                read
            }
            None => self.provider.table().version_to_change(session).await?.0,
        };
        if selection.reads_any_row {
            selection.filters.clear();
        }
        let (state, source, schema) = (state_of(session)?, self.provider.source(), input.schema());
        let changes = RowChanges::plan(state, source, read, &schema, &self.effects, selection);
        let action = Statement {
            changes: changes.await?,
            sink: self.clone(),
        };
        Ok(Arc::new(LanceChangeExec::new(
            action,
            Some(input),
            InputOrder::default(),
        )))
    }

    /// The version and the filters with which `input` scans the table. Its addresses are only
    /// right for that version.
    fn oldest_scan(
        &self,
        input: &Arc<dyn ExecutionPlan>,
    ) -> Result<Option<(Arc<Dataset>, Vec<Expr>)>> {
        let (uri, mut scans) = (self.provider.table().uri(), vec![]);
        input.apply(|node| {
            let scan = node
                .downcast_ref::<LanceScanExec>()
                .map(LanceScanExec::plan);
            let scan = scan.filter(|scan| !scan.is_pinned && scan.dataset.uri() == uri);
            scans.extend(
                scan.map(|scan| (Arc::clone(&scan.dataset), scan.logical_filters.to_vec())),
            );
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(scans
            .into_iter()
            .min_by_key(|(dataset, _)| dataset.version_id()))
    }
}

struct Statement {
    sink: Sink,
    changes: RowChanges,
}

impl Action for Statement {
    fn name(&self) -> &'static str {
        self.sink.effects.name
    }

    fn target(&self) -> &Target {
        &self.changes.target
    }

    fn run<'a>(
        &'a self,
        inputs: Vec<SendableRecordBatchStream>,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> BoxFuture<'a, Result<u64>> {
        Box::pin(async move {
            let mut started = Instant::now();
            let mut result = self
                .changes
                .run(inputs, Arc::clone(&context), metrics)
                .await;
            let may_run_again = self.sink.may_run_again && !self.sink.has_parameters;
            for rerun in 1..=RERUNS {
                if !may_run_again || !result.as_ref().is_err_and(Error::is_conflict) {
                    break;
                }
                back_off(rerun, started.elapsed()).await;
                started = Instant::now();
                // If it cannot be planned any more, the conflict is the cause.
                let Ok(plan) = self.plan_again().await else {
                    break;
                };
                result = count_of(plan, Arc::clone(&context)).await;
            }
            result
        })
    }
}

impl Statement {
    /// Plans the statement as a new query, which sees the latest version.
    async fn plan_again(&self) -> Result<Arc<dyn ExecutionPlan>> {
        let mut state = self.changes.state.clone();
        state.mark_start_execution();
        let sink = Sink {
            may_run_again: false,
            ..self.sink.clone()
        };
        state.create_physical_plan(&sink.into_plan()).await
    }
}

async fn count_of(plan: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<u64> {
    let counts = collect(plan, context).await?;
    let counts = counts
        .iter()
        .flat_map(|batch| batch.column(0).as_primitive_opt::<UInt64Type>());
    Ok(counts.flatten().flatten().sum())
}
