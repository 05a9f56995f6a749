//! Plans the clauses of OPTIMIZE.

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use datafusion::common::{DFSchema, TableReference, not_impl_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::sql::sqlparser::ast::OrderByExpr;

use super::expressions;
use super::parse::{ClusterBy, Optimize};
use crate::maintenance::{self, Clustering};
use crate::provider::LanceTableProvider;

pub(super) async fn run(
    state: &SessionState,
    name: &TableReference,
    table: &LanceTableProvider,
    statement: Optimize,
) -> Result<RecordBatch> {
    let schema = DFSchema::try_from_qualified_schema(name.clone(), table.table().schema())?;
    let plan = |expr| expressions::plan(state, expr, &schema).map(unnormalize_col);
    let sort_key = |key: OrderByExpr| {
        if key.with_fill.is_some() {
            return not_impl_err!("WITH FILL is not supported");
        }
        let descending = key.options.asc == Some(false);
        let nulls_first = key.options.nulls_first.unwrap_or(descending);
        Ok((plan(key.expr)?, SortOptions::new(descending, nulls_first)))
    };
    let filter = statement.filter.map(plan).transpose()?;
    let clustering = match statement.cluster_by {
        None => None,
        Some(ClusterBy::Order(keys)) => Some(Clustering::Order(
            keys.into_iter().map(sort_key).collect::<Result<_>>()?,
        )),
        Some(ClusterBy::ZOrder(keys)) => Some(Clustering::ZOrder(
            keys.into_iter().map(plan).collect::<Result<_>>()?,
        )),
    };
    let request = maintenance::Optimization {
        filter,
        clustering,
        options: statement.options.into_map(),
    };
    Box::pin(maintenance::optimize(state, table.source(), &request)).await
}
