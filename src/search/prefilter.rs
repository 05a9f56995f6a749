//! Decides which conditions apply before a search chooses its best rows.
//!
//! Unlike on a table, moving a condition into a search changes the result. DataFusion's pushdown
//! would move every one it can, including those it infers from the other side of a join. So this
//! rule runs before all others, moves only what the `WHERE` of the search's own `SELECT` says about
//! the table's columns, and marks the search as bound, after which it accepts no more.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, TableScan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::table::SearchTable;

#[derive(Debug)]
pub(crate) struct BindPrefilters;

impl OptimizerRule for BindPrefilters {
    fn name(&self) -> &str {
        "lance_bind_prefilters"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let mut has_search = false;
        plan.apply_with_subqueries(|node| {
            has_search |= unbound_search(node).is_some();
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        })?;
        if !has_search {
            return Ok(Transformed::no(plan));
        }
        let bound = plan.transform_down_with_subqueries(|node| match node {
            LogicalPlan::Filter(filter) => bind_filter(filter).map(Transformed::yes),
            LogicalPlan::TableScan(_) => bind(node, &mut Vec::new(), None).map(Transformed::yes),
            other => Ok(Transformed::no(other)),
        });
        bound.data().map(Transformed::yes)
    }
}

fn unbound_search(plan: &LogicalPlan) -> Option<SearchTable> {
    let LogicalPlan::TableScan(scan) = plan else {
        return None;
    };
    SearchTable::of(scan).filter(|search| !search.is_bound)
}

fn bind_filter(filter: Filter) -> Result<LogicalPlan> {
    let mut conditions = split_conjunction_owned(filter.predicate);
    let mut input = Arc::unwrap_or_clone(filter.input);
    // A DataFrame stacks one filter for each call.
    while let LogicalPlan::Filter(below) = input {
        conditions.splice(0..0, split_conjunction_owned(below.predicate));
        input = Arc::unwrap_or_clone(below.input);
    }
    let input = bind(input, &mut conditions, None)?;
    match conjunction(conditions) {
        Some(rest) => Filter::try_new(rest, Arc::new(input)).map(LogicalPlan::Filter),
        None => Ok(input),
    }
}

/// Moves those `conditions` that it can into the searches of a `FROM` clause. Under an alias,
/// `aliased` has the names that the conditions use for the columns.
fn bind(
    plan: LogicalPlan,
    conditions: &mut Vec<Expr>,
    aliased: Option<&DFSchema>,
) -> Result<LogicalPlan> {
    let search = unbound_search(&plan);
    match (plan, search) {
        (LogicalPlan::TableScan(scan), Some(search)) => {
            bind_scan(scan, search, conditions, aliased)
        }
        (LogicalPlan::SubqueryAlias(mut alias), _)
            if matches!(
                *alias.input,
                LogicalPlan::TableScan(_) | LogicalPlan::Subquery(_)
            ) =>
        {
            let input = Arc::unwrap_or_clone(alias.input);
            alias.input = Arc::new(bind(input, conditions, Some(&alias.schema))?);
            Ok(LogicalPlan::SubqueryAlias(alias))
        }
        // A LATERAL search that takes its query from the tables before it.
        (LogicalPlan::Subquery(mut lateral), _)
            if matches!(*lateral.subquery, LogicalPlan::TableScan(_)) =>
        {
            let input = Arc::unwrap_or_clone(lateral.subquery);
            lateral.subquery = Arc::new(bind(input, conditions, aliased)?);
            Ok(LogicalPlan::Subquery(lateral))
        }
        (LogicalPlan::Join(mut join), _) => {
            // On the side that an outer join pads with NULLs, a condition also applies to the padding.
            let (left, right) = match join.join_type {
                JoinType::Inner => (true, true),
                JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti => (true, false),
                JoinType::Right | JoinType::RightSemi | JoinType::RightAnti => (false, true),
                _ => (false, false),
            };
            if left {
                join.left = Arc::new(bind(Arc::unwrap_or_clone(join.left), conditions, None)?);
            }
            if right {
                join.right = Arc::new(bind(Arc::unwrap_or_clone(join.right), conditions, None)?);
            }
            Ok(LogicalPlan::Join(join))
        }
        (other, _) => Ok(other),
    }
}

fn bind_scan(
    mut scan: TableScan,
    mut search: SearchTable,
    conditions: &mut Vec<Expr>,
    aliased: Option<&DFSchema>,
) -> Result<LogicalPlan> {
    let visible = aliased.unwrap_or(&scan.projected_schema);
    let applies_before = |condition: &mut Expr| {
        let columns = condition.column_refs();
        columns
            .iter()
            .all(|column| visible.has_column(column) && search.is_stored(column))
            && !condition.is_volatile()
            && !is_correlated(condition)
    };
    for condition in conditions.extract_if(.., applies_before) {
        let renamed = condition.transform(|expr| match expr {
            Expr::Column(column) => Ok(Transformed::yes(Expr::Column(Column::new(
                Some(scan.table_name.clone()),
                column.name,
            )))),
            other => Ok(Transformed::no(other)),
        });
        scan.filters.push(renamed.data()?);
    }
    search.is_bound = true;
    scan.source = provider_as_source(Arc::new(search));
    Ok(LogicalPlan::TableScan(scan))
}

/// Whether the condition, or a subquery of it, refers to a row of another query.
pub(super) fn is_correlated(condition: &Expr) -> bool {
    let found = condition.exists(|expr| {
        let subquery = match expr {
            Expr::OuterReferenceColumn(..) => return Ok(true),
            Expr::Exists(exists) => &exists.subquery,
            Expr::InSubquery(member) => &member.subquery,
            Expr::SetComparison(comparison) => &comparison.subquery,
            Expr::ScalarSubquery(subquery) => subquery,
            _ => return Ok(false),
        };
        Ok(!subquery.outer_ref_columns.is_empty())
    });
    found.unwrap_or(true)
}
