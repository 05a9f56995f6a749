//! Lets a `LIMIT` above a search raise a `k` that was not given.
//!
//! DataFusion also pushes a limit through unions and outer joins, so the one that a provider is
//! offered depends on the optimizer. This rule runs before all others, and settles every `k`.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, Limit, LogicalPlan, TableScan};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::table::SearchTable;
use super::{DISTANCE, MAX_K};

#[derive(Debug)]
pub(crate) struct LimitRaisesK;

impl OptimizerRule for LimitRaisesK {
    fn name(&self) -> &str {
        "lance_limit_raises_k"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let mut has_search = false;
        plan.apply_with_subqueries(|node| {
            has_search |=
                matches!(node, LogicalPlan::TableScan(scan) if open_search(scan).is_some());
            Ok(TreeNodeRecursion::Continue)
        })?;
        if !has_search {
            return Ok(Transformed::no(plan));
        }
        plan.transform_down_with_subqueries(|node| match &node {
            LogicalPlan::Limit(limit) if is_above_search(&limit.input, None) => {
                match last_row(limit) {
                    Some(rows) => settle(node, rows).map(Transformed::yes),
                    // A parameter has a value when the plan is optimized again, for EXECUTE.
                    None => Ok(Transformed::new(node, false, TreeNodeRecursion::Jump)),
                }
            }
            LogicalPlan::TableScan(_) => settle(node, 0).map(Transformed::yes),
            _ => Ok(Transformed::no(node)),
        })
    }
}

fn open_search(scan: &TableScan) -> Option<SearchTable> {
    SearchTable::of(scan).filter(|table| table.search.is_k_open)
}

/// `OFFSET` plus `LIMIT`, or 0 without a `LIMIT`. `None` unless both are constants.
fn last_row(limit: &Limit) -> Option<usize> {
    let simplifier = ExprSimplifier::new(SimplifyContext::default());
    let value = |rows: Option<&Expr>| match rows.map(|rows| simplifier.simplify(rows.clone())) {
        None => Some(None),
        Some(Ok(Expr::Literal(ScalarValue::Int64(rows), _))) => {
            Some(rows.and_then(|rows| usize::try_from(rows).ok()))
        }
        Some(_) => None,
    };
    let (skip, fetch) = (
        value(limit.skip.as_deref())?,
        value(limit.fetch.as_deref())?,
    );
    Some(fetch.map_or(0, |fetch| fetch.saturating_add(skip.unwrap_or(0))))
}

/// Whether `plan` gives the rows of one search with an open `k`, best first. `key` is the column
/// that a sort above `plan` starts with, and whether it ascends.
fn is_above_search(mut plan: &LogicalPlan, mut key: Option<(usize, bool)>) -> bool {
    let position = |expr: &Expr, input: &LogicalPlan| match expr.clone().unalias() {
        Expr::Column(column) => input.schema().maybe_index_of_column(&column),
        _ => None,
    };
    loop {
        plan = match plan {
            LogicalPlan::Filter(filter) => &filter.input,
            LogicalPlan::SubqueryAlias(alias) => &alias.input,
            LogicalPlan::Projection(projection) => {
                if let Some((column, _)) = &mut key {
                    let expr = projection.expr.get(*column);
                    match expr.and_then(|expr| position(expr, &projection.input)) {
                        Some(below) => *column = below,
                        None => return false,
                    }
                }
                &projection.input
            }
            LogicalPlan::Sort(sort) if key.is_none() && sort.fetch.is_none() => {
                let first = sort.expr.first();
                key = first.and_then(|by| Some((position(&by.expr, &sort.input)?, by.asc)));
                if key.is_none() {
                    return false;
                }
                &sort.input
            }
            LogicalPlan::TableScan(scan) => {
                let Some(rank) = open_search(scan).and_then(|it| it.search.score_fields().pop())
                else {
                    return false;
                };
                return key.is_none_or(|(column, ascends)| {
                    let field = scan.projected_schema.fields().get(column);
                    field.is_some_and(|field| field.name() == rank.name())
                        && ascends == (rank.name() == DISTANCE)
                });
            }
            _ => return false,
        };
    }
}

/// Fixes the `k` of the search in `plan`, at `rows` or more.
fn settle(plan: LogicalPlan, rows: usize) -> Result<LogicalPlan> {
    let settled = plan.transform_up(|node| {
        let LogicalPlan::TableScan(mut scan) = node else {
            return Ok(Transformed::no(node));
        };
        if let Some(mut table) = open_search(&scan) {
            let k = table.search.k.max(rows.min(MAX_K));
            table.search = table.search.with_k(k);
            scan.source = provider_as_source(Arc::new(table));
        }
        Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
    });
    settled.data()
}
