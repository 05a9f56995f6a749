//! Replaces a `LATERAL` join to a search by a scan of a [`JoinTable`].

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType, ScalarValue, TableReference, not_impl_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{
    Expr, Filter, Join, LogicalPlan, LogicalPlanBuilder, Projection, TableScan,
};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::table::JoinTable;
use crate::search::deferred::split_marker;
use crate::search::prefilter::is_correlated;
use crate::search::table::SearchTable;

/// Runs once the prefilters are bound, and before DataFusion's rules for subqueries.
#[derive(Debug)]
pub(in crate::search) struct RewriteSearchJoins;

impl OptimizerRule for RewriteSearchJoins {
    fn name(&self) -> &str {
        "lance_search_joins"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if !has_correlated_search(&plan)? {
            return Ok(Transformed::no(plan));
        }
        let plan = plan.transform_down_with_subqueries(search_first)?.data;
        let plan = plan.transform_up_with_subqueries(|node| {
            let LogicalPlan::Join(join) = &node else {
                return Ok(Transformed::no(node));
            };
            match lateral_search(&join.right) {
                Some((scan, search)) => rewrite(join, scan, search, config).map(Transformed::yes),
                None => Ok(Transformed::no(node)),
            }
        })?;
        match has_correlated_search(&plan.data)? {
            true => misplaced(),
            false => Ok(plan),
        }
    }
}

fn misplaced<T>() -> Result<T> {
    not_impl_err!(
        "a search can take its query only from a table that it is joined to directly, as in FROM queries q, LATERAL lance_vector_search(.., q.v)"
    )
}

fn has_correlated_search(plan: &LogicalPlan) -> Result<bool> {
    let search = plan.apply_with_subqueries(|node| {
        Ok(match node {
            LogicalPlan::TableScan(scan)
                if SearchTable::of(scan).is_some() && scan.filters.iter().any(is_correlated) =>
            {
                TreeNodeRecursion::Stop
            }
            _ => TreeNodeRecursion::Continue,
        })
    });
    Ok(search? == TreeNodeRecursion::Stop)
}

/// The scan, if `plan` is a search that names columns of the tables before it.
fn lateral_search(plan: &LogicalPlan) -> Option<(&TableScan, SearchTable)> {
    if let LogicalPlan::SubqueryAlias(alias) = plan
        && let LogicalPlan::Subquery(lateral) = alias.input.as_ref()
        && let LogicalPlan::TableScan(scan) = lateral.subquery.as_ref()
    {
        return Some((scan, SearchTable::of(scan)?));
    }
    None
}

/// A comma binds less than `JOIN`, so `q, LATERAL search JOIN t` joins the search to `t` first. This
/// joins it to `q` first, which gives the same rows.
fn search_first(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    fn starts_with_search(join: &Join) -> bool {
        matches!(join.join_type, JoinType::Inner | JoinType::Left)
            && match join.left.as_ref() {
                LogicalPlan::Join(left) => starts_with_search(left),
                left => lateral_search(left).is_some(),
            }
    }
    if let LogicalPlan::Join(comma) = &plan
        && comma.join_type == JoinType::Inner
        && comma.on.is_empty()
        && comma.filter.is_none()
        && let LogicalPlan::Join(last) = comma.right.as_ref()
        && starts_with_search(last)
    {
        let (mut first, mut last) = (comma.clone(), last.clone());
        first.right = last.left;
        last.left = Arc::new(LogicalPlan::Join(first).recompute_schema()?);
        return Ok(Transformed::yes(
            LogicalPlan::Join(last).recompute_schema()?,
        ));
    }
    Ok(Transformed::no(plan))
}

fn rewrite(
    join: &Join,
    scan: &TableScan,
    search: SearchTable,
    config: &dyn OptimizerConfig,
) -> Result<LogicalPlan> {
    let condition = (join.filter.clone())
        .filter(|on| !matches!(on, Expr::Literal(ScalarValue::Boolean(Some(true)), _)));
    let is_outer = match join.join_type {
        _ if !join.on.is_empty() => {
            return not_impl_err!(
                "USING and NATURAL are not supported on a LATERAL search; write ON"
            );
        }
        JoinType::Inner => false,
        JoinType::Left if condition.is_none() => true,
        JoinType::Left => return not_impl_err!("LEFT JOIN LATERAL of a search takes only ON true"),
        other => return not_impl_err!("a {other} join to a LATERAL search is not supported"),
    };
    if names_outer_query(&join.left)? {
        return misplaced();
    }

    // A provider's columns have no qualifiers, so they become part of the names.
    let mut taken = HashSet::new();
    let mut unique = |mut name: String| {
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        name
    };
    let columns = join.schema.columns();
    let names = Vec::from_iter(columns.iter().map(|column| unique(column.flat_name())));
    let left_columns = join.left.schema().fields().len();
    let mut left: Vec<Expr> = (columns.iter().zip(&names).take(left_columns))
        .map(|(column, name)| Expr::Column(column.clone()).alias(name))
        .collect();
    let (queries, prefilter) = split_marker(&scan.filters);
    for query in queries {
        left.push(on_left_rows(query, &join.left)?.alias(unique("query".to_owned())));
    }

    let fields = join.schema.fields().iter().zip(&names);
    let fields = fields.map(|(field, name)| field.as_ref().clone().with_name(name));
    let table = JoinTable {
        left: LogicalPlan::Projection(Projection::try_new(left, Arc::clone(&join.left))?),
        left_columns,
        right: LogicalPlan::TableScan(TableScan {
            filters: prefilter,
            ..scan.clone()
        }),
        search,
        is_outer,
        schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
    };
    let filters = Vec::from_iter(table.parameter_marker()?);
    // `TableScan::eq` of DataFusion 54 compares names and not sources.
    let name = TableReference::bare(config.alias_generator().next("lance_search_join"));
    let source = provider_as_source(Arc::new(table));
    let rows = LogicalPlanBuilder::scan_with_filters(name.clone(), source, None, filters)?;
    // Without an alias, `optimize_projections` drops the columns of a recursive query that only the
    // left plan, which it cannot see, reads.
    let rows = rows.alias(name.clone())?;

    let renamed = columns.into_iter().zip(names).map(|(column, flat)| {
        Expr::Column(Column::new(Some(name.clone()), flat))
            .alias_qualified(column.relation, column.name)
    });
    let rows = Projection::try_new(renamed.collect(), Arc::new(rows.build()?))?;
    let rows = LogicalPlan::Projection(rows);
    match condition {
        Some(on) => Filter::try_new(on, Arc::new(rows)).map(LogicalPlan::Filter),
        None => Ok(rows),
    }
}

fn on_left_rows(query: Expr, left: &LogicalPlan) -> Result<Expr> {
    let rewritten = query.transform(|expr| match expr {
        Expr::OuterReferenceColumn(_, column) if left.schema().has_column(&column) => {
            Ok(Transformed::yes(Expr::Column(column)))
        }
        Expr::OuterReferenceColumn(..) => misplaced(),
        other => Ok(Transformed::no(other)),
    });
    rewritten.data()
}

/// Whether `plan` names a column of a query around it, apart from its own `LATERAL` subqueries.
fn names_outer_query(plan: &LogicalPlan) -> Result<bool> {
    let search = plan.apply(|node| {
        Ok(match node {
            LogicalPlan::Subquery(_) => TreeNodeRecursion::Jump,
            _ if node.contains_outer_reference() => TreeNodeRecursion::Stop,
            _ => TreeNodeRecursion::Continue,
        })
    });
    Ok(search? == TreeNodeRecursion::Stop)
}
