//! Recognises a scan with its `WHERE`, and plans the same rows with other columns.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::Plan;
use crate::scan::{LanceScanExec, ScanColumn, ScanPlan};

type Expr = Arc<dyn PhysicalExpr>;

/// A plan that gives some of a table's rows, with their stored values.
pub(super) struct TableRows<'a> {
    pub(super) scan: &'a ScanPlan,
    /// What each column of the plan holds.
    pub(super) columns: Vec<ScanColumn>,
    pub(super) schema: SchemaRef,
    /// The conditions above the scan, lowest first, each with the columns of its input.
    conditions: Vec<(Condition<'a>, Vec<ScanColumn>)>,
}

enum Condition<'a> {
    Filter(&'a FilterExec),
    /// `IN` or `EXISTS`, or a negation of one.
    Subquery(&'a HashJoinExec),
}

impl<'a> TableRows<'a> {
    pub(super) fn of(plan: &'a Plan) -> Option<Self> {
        if plan.fetch().is_some() {
            return None;
        }
        let schema = plan.schema();
        if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
            let scan = scan.plan();
            return scan.spec.limit.is_none().then(|| Self {
                scan,
                columns: scan.output_columns(),
                schema,
                conditions: Vec::new(),
            });
        }
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            let rows = Self::of(projection.input())?;
            let columns = projection.expr().iter().map(|it| rows.column(&it.expr));
            return Some(Self {
                columns: columns.collect::<Option<_>>()?,
                schema,
                ..rows
            });
        }
        let (condition, input) = match plan.downcast_ref::<FilterExec>() {
            Some(filter) if filter.projection().is_none() => {
                (Condition::Filter(filter), filter.input())
            }
            _ => {
                let join = plan.downcast_ref::<HashJoinExec>().filter(|join| {
                    matches!(join.join_type(), JoinType::LeftSemi | JoinType::LeftAnti)
                        && join.filter().is_none()
                        && !join.contains_projection()
                })?;
                (Condition::Subquery(join), join.left())
            }
        };
        let mut rows = Self::of(input)?;
        rows.conditions.push((condition, rows.columns.clone()));
        Some(Self { schema, ..rows })
    }

    /// The stored column that `expr` gives, if it computes nothing.
    pub(super) fn column(&self, expr: &Expr) -> Option<ScanColumn> {
        self.scan.column_of(&self.columns, expr)
    }

    pub(super) fn is_whole_table(&self) -> bool {
        self.conditions.is_empty() && self.scan.gives_every_row()
    }

    /// The same rows, with only the `wanted` columns.
    pub(super) fn with_columns(
        &self,
        wanted: &[ScanColumn],
        config: &ConfigOptions,
    ) -> Result<Plan> {
        let mut read = wanted.to_vec();
        let mut tested = Vec::new();
        for (condition, columns) in &self.conditions {
            let exprs = match condition {
                Condition::Filter(filter) => vec![filter.predicate()],
                Condition::Subquery(join) => join.on().iter().map(|(left, _)| left).collect(),
            };
            let exprs = exprs
                .into_iter()
                .map(|expr| replace_columns(expr, |at| add_column(&mut read, &columns[at])));
            tested.push(exprs.collect::<Result<Vec<_>>>()?);
        }

        let mut plan: Plan = Arc::new(LanceScanExec::new(self.scan.with_output(&read)?, config));
        for ((condition, _), mut exprs) in self.conditions.iter().zip(tested) {
            plan = match condition {
                Condition::Filter(_) => match exprs.pop() {
                    Some(predicate) => Arc::new(FilterExec::try_new(predicate, plan)?),
                    None => return internal_err!("a filter has no predicate"),
                },
                Condition::Subquery(join) => {
                    let right = join.on().iter().map(|(_, right)| Arc::clone(right));
                    join.builder()
                        .with_new_children(vec![plan, Arc::clone(join.right())])?
                        .with_on(exprs.into_iter().zip(right).collect())
                        .recompute_properties()
                        .reset_state()
                        .build_exec()?
                }
            };
        }
        if read.len() == wanted.len() {
            return Ok(plan);
        }
        let kept: Vec<(Expr, String)> = (wanted.iter())
            .map(|column| (add_column(&mut read, column), column.field.name().clone()))
            .collect();
        Ok(Arc::new(ProjectionExec::try_new(kept, plan)?))
    }
}

/// A reference to `column` among `read`, to which it is added if it is new.
fn add_column(read: &mut Vec<ScanColumn>, column: &ScanColumn) -> Expr {
    let at = read.iter().position(|known| known.path == column.path);
    let at = at.unwrap_or_else(|| {
        read.push(column.clone());
        read.len() - 1
    });
    Arc::new(Column::new(read[at].field.name(), at))
}

/// `expr` with each column replaced by what `replacement` makes of its index.
pub(super) fn replace_columns(
    expr: &Expr,
    mut replacement: impl FnMut(usize) -> Expr,
) -> Result<Expr> {
    let replaced = Arc::clone(expr).transform_up(|expr| {
        Ok(match expr.downcast_ref::<Column>() {
            Some(column) => Transformed::yes(replacement(column.index())),
            None => Transformed::no(expr),
        })
    });
    replaced.data()
}
