//! A search as a table.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Column, DFSchema, TableReference, internal_err, plan_err};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::projection::ProjectionExec;
use lance_core::ROW_ID;

use super::Search;
use super::deferred::{DeferredQuery, split_marker};
use super::exec::SearchExec;
use super::join::{SearchJoinExec, plan_input};
use crate::forward::forward_async;
use crate::scan::ScanSource;

#[derive(Clone, Debug)]
pub(crate) struct SearchTable {
    pub(crate) table: ScanSource,
    pub(crate) search: Search,
    /// Whether the prefilter is final. It is then exactly the filters of this table's scan.
    pub(crate) is_bound: bool,
    /// Set if the queries in `search` are only examples.
    pub(crate) deferred: Option<DeferredQuery>,
    schema: SchemaRef,
}

impl SearchTable {
    pub(crate) fn try_new(table: ScanSource, search: Search) -> Result<Self> {
        search.check(table.table().opened().schema())?;
        let fields = [table.schema().fields().to_vec(), search.score_fields()].concat();
        let is_bound = !search.prefilters();
        Ok(Self {
            table,
            search,
            is_bound,
            deferred: None,
            schema: Arc::new(Schema::new(fields)),
        })
    }

    /// The search that `scan` reads, if it reads one.
    pub(crate) fn of(scan: &TableScan) -> Option<Self> {
        source_as_provider(&scan.source)
            .ok()?
            .downcast_ref()
            .cloned()
    }

    /// The scan of this table must then have a [`marker`](super::marker) with the queries.
    pub(crate) fn with_deferred_query(self, query: DeferredQuery) -> Self {
        Self {
            deferred: Some(query),
            ..self
        }
    }

    /// A list of numbers, or a list of those for a column with several vectors in a row.
    pub(crate) fn query_vector_type(&self) -> Option<DataType> {
        let column = &self.search.vector.as_ref()?.column;
        let vector = DataType::new_list(DataType::Float64, true);
        match self
            .table
            .table()
            .opened()
            .schema()
            .field(column)?
            .data_type()
        {
            DataType::FixedSizeList(..) => Some(vector),
            _ => Some(DataType::new_list(vector, true)),
        }
    }

    /// Whether `column` belongs to the table, and so has a value before the search.
    pub(super) fn is_stored(&self, column: &Column) -> bool {
        self.table.schema().fields().find(&column.name).is_some()
    }

    async fn plan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (queries, filters) = split_marker(filters);
        let bound = self.with_constant_queries(&queries)?;
        let table = bound.as_ref().unwrap_or(self);
        let (node, prefilter) = table.plan_search(session, projection, &filters).await?;
        if table.deferred.is_none() {
            return Arc::new(node).with_new_children(Vec::from_iter(prefilter));
        }
        // A subquery has no value yet, so this is a join to one row that holds it.
        let row = plan_row(session, queries).await?;
        Ok(Arc::new(self.join(node, row, prefilter)?))
    }

    /// The same search with no deferred query, if all `queries` have become values.
    fn with_constant_queries(&self, queries: &[Expr]) -> Result<Option<Self>> {
        let values = queries.iter().map(|query| query.as_literal().cloned());
        let (Some(query), Some(values)) = (&self.deferred, values.collect::<Option<Vec<_>>>())
        else {
            return Ok(None);
        };
        Ok(query.bind(&self.search, &values)?.map(|search| Self {
            search,
            deferred: None,
            ..self.clone()
        }))
    }

    /// The search without its prefilter, and the plan of that.
    pub(super) async fn plan_search(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
    ) -> Result<(SearchExec, Option<Arc<dyn ExecutionPlan>>)> {
        let (snapshot, query) = self.table.table().snapshot(session).await?;
        self.search.check(snapshot.dataset.schema())?;
        let schema = match projection {
            Some(columns) => Arc::new(self.schema.project(columns)?),
            None => self.schema(),
        };
        let prefilter = self.plan_prefilter(session, filters).await?;
        let (caches, search) = (self.table.caches(snapshot.identity), self.search.clone());
        let mut node = SearchExec::new(snapshot.dataset, caches, search, schema, None);
        node.query = query;
        node.verify_checksums = self.table.options(session).verify_checksums;
        Ok((node, prefilter))
    }

    /// Runs `node` for the queries in each row of `input`.
    pub(super) fn join(
        &self,
        node: SearchExec,
        input: Arc<dyn ExecutionPlan>,
        prefilter: Option<Arc<dyn ExecutionPlan>>,
    ) -> Result<SearchJoinExec> {
        match self.deferred.clone() {
            Some(query) => Ok(SearchJoinExec::new(node, query, input, prefilter)),
            None => internal_err!("a joined search has a constant query"),
        }
    }

    /// A scan for the ids of the candidate rows. `None` if every row is a candidate.
    async fn plan_prefilter(
        &self,
        session: &dyn Session,
        filters: &[Expr],
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        if filters.is_empty() && self.table.fragments().is_none() {
            return Ok(None);
        }
        let table =
            provider_as_source(Arc::new(self.table.clone().with_system_columns(&[ROW_ID])?));

        let mut rows = LogicalPlanBuilder::scan(TableReference::bare("searched"), table, None)?;
        if let Some(filter) = conjunction(filters.iter().cloned()) {
            rows = rows.filter(filter)?;
        }
        let rows = rows.project([Column::from_name(ROW_ID)])?.build()?;
        session.create_physical_plan(&rows).await.map(Some)
    }
}

/// One row with the values of `queries`.
async fn plan_row(session: &dyn Session, queries: Vec<Expr>) -> Result<Arc<dyn ExecutionPlan>> {
    let names = Vec::from_iter((0..queries.len()).map(|at| format!("query_{at}")));
    let options = &session.config_options().optimizer;
    // DataFusion then runs subqueries as joins, which it does not make for the filters of a scan.
    if !options.enable_physical_uncorrelated_scalar_subquery {
        let columns = Vec::from_iter(queries.into_iter().zip(names).map(|(it, to)| it.alias(to)));
        let row = LogicalPlanBuilder::empty(true).project(columns)?.build()?;
        return plan_input(session, row).await;
    }
    let mut columns = Vec::new();
    for (query, name) in queries.iter().zip(names) {
        let query = create_physical_expr(query, &DFSchema::empty(), session.execution_props());
        columns.push((query?, name));
    }
    let row = Arc::new(PlaceholderRowExec::new(Arc::new(Schema::empty())));
    Ok(Arc::new(ProjectionExec::try_new(columns, row)?))
}

impl TableProvider for SearchTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    // Nothing is accepted, because the optimizer also offers conditions that it derived from joins.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let is_prefilter = |filter: &&Expr| {
            filter
                .column_refs()
                .iter()
                .all(|column| self.is_stored(column))
        };
        if !self.is_bound && filters.iter().any(is_prefilter) {
            return plan_err!(
                "filtering a search needs the plugin: call `install_lance` on the session, and keep datafusion.optimizer.max_passes above 0"
            );
        }
        Ok(vec![
            TableProviderFilterPushDown::Unsupported;
            filters.len()
        ])
    }

    forward_async!(SearchTable::plan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}
