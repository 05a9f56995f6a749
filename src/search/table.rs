//! A search as a table.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Column, TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use lance_core::ROW_ID;

use super::Search;
use super::exec::SearchExec;
use crate::forward::forward_async;
use crate::scan::ScanSource;

#[derive(Clone, Debug)]
pub(crate) struct SearchTable {
    pub(crate) table: ScanSource,
    pub(crate) search: Search,
    /// Whether the prefilter is final. It is then exactly the filters of this table's scan.
    pub(crate) is_bound: bool,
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
            schema: Arc::new(Schema::new(fields)),
        })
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
        let (snapshot, query) = self.table.table().snapshot(session).await?;
        self.search.check(snapshot.dataset.schema())?;
        let schema = match projection {
            Some(columns) => Arc::new(self.schema.project(columns)?),
            None => self.schema(),
        };
        let prefilter = self.plan_prefilter(session, filters).await?;
        let (caches, search) = (self.table.caches(snapshot.identity), self.search.clone());
        let mut node = SearchExec::new(snapshot.dataset, caches, search, schema, prefilter);
        node.query = query;
        node.verify_checksums = self.table.options(session).verify_checksums;
        Ok(Arc::new(node))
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
