//! Lets a subquery be NULL when none of its columns is.
//!
//! `Expr::nullable` of DataFusion 54 forgets that a scalar subquery without a row is NULL, and that
//! `x IN (subquery)` is NULL if the subquery has a NULL. `IS NULL` is then folded to false. A
//! `TRY_CAST` to a value's own type makes it nullable, and is dropped from the physical plan.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, try_cast};
use datafusion::optimizer::OptimizerConfig;

use crate::corrections::Rewritten;
use crate::corrections::tree::{
    input_schema, is_subquery, map_conjuncts, map_expressions, mentions,
};

pub(super) fn declare_nullable(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    if !mentions(&node, is_subquery) {
        return Ok(Transformed::no(node));
    }
    let schema = input_schema(&node)?;
    let in_value = |expr: Expr| expr.transform_up(|part| nullable(part, &schema));
    if !matches!(node, LogicalPlan::Filter(_)) {
        return map_expressions(node, in_value)?.map_data(LogicalPlan::recompute_schema);
    }
    // A whole condition is left as it is, for the join that it becomes.
    node.map_expressions(|predicate| {
        map_conjuncts(predicate, |test| match test {
            Expr::InSubquery(_) => test.map_children(in_value),
            _ => in_value(test),
        })
    })
}

fn nullable(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    match expr {
        Expr::ScalarSubquery(mut query) if !always_has_row(&query.subquery) => {
            let rows = Arc::clone(&query.subquery);
            let first = rows.schema().iter().next();
            let Some((table, field)) = first.filter(|(_, field)| !field.is_nullable()) else {
                return Ok(Transformed::no(Expr::ScalarSubquery(query)));
            };
            let column = Expr::Column(Column::from((table, field)));
            let value = try_cast(column, field.data_type().clone()).alias(field.name());
            let projected = LogicalPlanBuilder::from(Arc::clone(&rows)).project([value])?;
            query.subquery = Arc::new(projected.build()?);
            Ok(Transformed::yes(Expr::ScalarSubquery(query)))
        }
        Expr::InSubquery(mut test) => {
            let columns = test.subquery.subquery.schema().fields();
            let has_nulls = columns.iter().any(|field| field.is_nullable());
            if !has_nulls || test.expr.nullable(schema)? {
                return Ok(Transformed::no(Expr::InSubquery(test)));
            }
            let own_type = test.expr.get_type(schema)?;
            *test.expr = try_cast(std::mem::take(&mut *test.expr), own_type);
            Ok(Transformed::yes(Expr::InSubquery(test)))
        }
        other => Ok(Transformed::no(other)),
    }
}

fn always_has_row(mut query: &LogicalPlan) -> bool {
    loop {
        query = match query {
            LogicalPlan::Projection(projection) => &projection.input,
            LogicalPlan::SubqueryAlias(alias) => &alias.input,
            LogicalPlan::Aggregate(aggregate) => return aggregate.group_expr.is_empty(),
            LogicalPlan::EmptyRelation(empty) => return empty.produce_one_row,
            _ => return false,
        };
    }
}
