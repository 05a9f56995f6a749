//! Refuses `ORDER BY v <=> q`. That is pgvector's cosine distance, but DataFusion's equality, so
//! the query would return arbitrary rows.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DFSchema, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{Distinct, Expr, ExprSchemable, LogicalPlan, Operator, SortExpr};
use datafusion::optimizer::AnalyzerRule;

#[derive(Debug)]
pub(in crate::search) struct RefuseVectorEquality;

impl AnalyzerRule for RefuseVectorEquality {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::Sort(sort) => check(&sort.expr, &sort.input)?,
                LogicalPlan::Distinct(Distinct::On(distinct)) => {
                    check(
                        distinct.sort_expr.as_deref().unwrap_or(&[]),
                        &distinct.input,
                    )?;
                }
                LogicalPlan::Window(window) => {
                    for expr in &window.window_expr {
                        if let Expr::WindowFunction(call) = expr.clone().unalias() {
                            check(&call.params.order_by, &window.input)?;
                        }
                    }
                }
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(plan)
    }

    fn name(&self) -> &str {
        "lance_vector_equality"
    }
}

fn check(keys: &[SortExpr], input: &LogicalPlan) -> Result<()> {
    if keys.iter().any(|key| compares_vectors(&key.expr, input)) {
        return plan_err!(
            "<=> means IS NOT DISTINCT FROM here, not a distance. To order by nearness, write cosine_distance(a, b) or array_distance(a, b); to order by equality, (a <=> b) IS TRUE"
        );
    }
    Ok(())
}

/// Whether `key`, an expression on the rows of `input`, is `<=>` on a list of numbers.
fn compares_vectors(key: &Expr, input: &LogicalPlan) -> bool {
    match key {
        Expr::Alias(alias) => compares_vectors(&alias.expr, input),
        Expr::BinaryExpr(binary) if binary.op == Operator::IsNotDistinctFrom => {
            is_vector(&binary.left, input.schema()) || is_vector(&binary.right, input.schema())
        }
        Expr::Column(column) => (input.schema().maybe_index_of_column(column))
            .is_some_and(|at| column_compares_vectors(at, input)),
        _ => false,
    }
}

fn column_compares_vectors(at: usize, plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => {
            (projection.expr.get(at)).is_some_and(|expr| compares_vectors(expr, &projection.input))
        }
        LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Union(_)
        | LogicalPlan::Distinct(Distinct::All(_)) => {
            let mut inputs = plan.inputs().into_iter();
            inputs.any(|input| column_compares_vectors(at, input))
        }
        _ => false,
    }
}

fn is_vector(expr: &Expr, schema: &DFSchema) -> bool {
    use DataType::{FixedSizeList, LargeList, List};
    matches!(expr.get_type(schema), Ok(List(item) | LargeList(item) | FixedSizeList(item, _))
        if item.data_type().is_numeric())
}
