//! Filters that joins, top-k sorts and aggregates tighten while the query runs.
//!
//! They are optional, and DataFusion 54 hands a scan some that would lose rows:
//! - a join's filter drops NULL keys even where NULL equals NULL, or where `NOT IN` must see them;
//! - on its way down, a filter follows column names, so it can reach another table's column;
//! - `min(a), max(a + 1)` filters for `min(a)` alone.
//!
//! With the plugin installed, `rules::dynamic_filters` checks each against the whole plan.
//! Otherwise a scan uses only those that come from the join or top-k directly above it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::{ScalarValue, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, Column, DynamicFilterPhysicalExpr, IsNullExpr, Literal, lit,
};
use datafusion::physical_expr::{PhysicalExpr, conjunction, split_conjunction};

use super::conjunct::{cannot_fail, is_membership, tests_membership};
use super::spec::{ScanSpec, columns_of, replace_columns};

type Expr = Arc<dyn PhysicalExpr>;
/// Dynamic filters, by their expression id.
pub(super) type SoundFilters = HashMap<u64, Origin>;

/// With more partitions, probing each one's hash table costs more than the join does.
const MAX_PROBED_PARTITIONS: usize = 4;

/// What is known of where a filter comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// A join in which NULL keys match nothing.
    Join,
    TopK,
    Aggregate,
    /// The scan's own parent. It is used only if it is a join's, and then passes NULL keys.
    Parent,
    /// Anything else. It is not used.
    Unknown,
}

#[derive(Debug, Clone)]
pub(super) struct DynamicFilter {
    pub(super) expr: Arc<DynamicFilterPhysicalExpr>,
    pub(super) origin: Origin,
    /// The scan's column for each that the filter can refer to.
    columns: Vec<usize>,
}

/// A filter's conditions at one moment, over the scan's columns.
pub(super) struct Conditions {
    pub(super) for_zones: Expr,
    pub(super) for_rows: Expr,
}

impl DynamicFilter {
    /// `sorted_by` is the first key of a sort that lies directly above the scan.
    pub(super) fn new(expr: &Expr, spec: &ScanSpec, sorted_by: Option<usize>) -> Option<Self> {
        let columns = &spec.output;
        let expr = Arc::downcast::<DynamicFilterPhysicalExpr>(Arc::clone(expr) as _).ok()?;
        // While a scan keeps its filter, `HashJoinExec` (DataFusion 54) takes the minimum and
        // maximum of its keys, which fails on maps. Nested keys prune no zones in any case.
        let is_flat = |key: &&Expr| {
            key.data_type(&spec.schema)
                .is_ok_and(|found| !found.is_nested())
        };
        if !expr.children().iter().all(is_flat) {
            return None;
        }
        let first = expr
            .children()
            .first()
            .and_then(|key| key.downcast_ref::<Column>())
            .map(Column::index);
        let origin = match first.and_then(|first| columns.get(first)) {
            Some(key) if Some(*key) == sorted_by => Origin::TopK,
            _ if expr.remapped_children().is_none() => Origin::Parent,
            _ => Origin::Unknown,
        };
        Some(Self {
            expr,
            origin,
            columns: columns.clone(),
        })
    }

    pub(super) fn generation(&self) -> u64 {
        self.expr.snapshot_generation()
    }

    /// `None` if the filter passes every row, or is not safe to use in its present state.
    pub(super) fn current(&self, schema: &Schema) -> Result<Option<Conditions>> {
        let expr = self.over_scan_columns(&self.expr.current()?, schema)?;
        let columns = columns_of(&expr);
        // The bounds of joins and aggregates do not follow the total order that filters compare by.
        let has_floats = columns
            .iter()
            .any(|column| match schema.field(*column).data_type() {
                DataType::Dictionary(_, values) => values.is_floating(),
                data_type => data_type.is_floating(),
            });
        let is_usable = match self.origin {
            Origin::TopK => true,
            Origin::Join => !has_floats,
            // Only joins test for membership.
            Origin::Parent => !has_floats && tests_membership(&expr),
            // An aggregate that has seen only NULLs so far leaves its condition out.
            Origin::Aggregate => !has_floats && alternatives(&expr) == self.expr.children().len(),
            Origin::Unknown => false,
        };
        let branches = partition_branches(&expr).unwrap_or_else(|| vec![Arc::clone(&expr)]);
        if !is_usable
            || is_literal(&expr, true)
            || !branches.iter().all(|branch| cannot_fail(branch, schema))
        {
            return Ok(None);
        }
        let mut null_keys: Vec<Expr> = Vec::new();
        for key in self
            .expr
            .children()
            .into_iter()
            .filter(|_| self.origin == Origin::Parent)
        {
            let key = self.over_scan_columns(key, schema)?;
            if key.nullable(schema)? {
                null_keys.push(Arc::new(IsNullExpr::new(key)));
            }
        }
        let for_rows = match branches.len() {
            ..=MAX_PROBED_PARTITIONS => any_of(branches.iter().map(without_implied_bounds)),
            _ => expr,
        };
        Ok(Some(Conditions {
            for_zones: any_of(branches.into_iter().chain(null_keys.clone())),
            for_rows: any_of(std::iter::once(for_rows).chain(null_keys)),
        }))
    }

    fn over_scan_columns(&self, expr: &Expr, schema: &Schema) -> Result<Expr> {
        replace_columns(expr, |index| {
            let column = self
                .columns
                .get(index)
                .ok_or_else(|| internal_datafusion_err!("no column {index}"))?;
            Ok(Arc::new(Column::new(schema.field(*column).name(), *column)))
        })
    }
}

fn is_literal(expr: &Expr, value: bool) -> bool {
    expr.downcast_ref::<Literal>()
        .is_some_and(|literal| *literal.value() == ScalarValue::from(value))
}

fn alternatives(expr: &Expr) -> usize {
    match expr.downcast_ref::<BinaryExpr>() {
        Some(binary) if *binary.op() == Operator::Or => {
            alternatives(binary.left()) + alternatives(binary.right())
        }
        _ => 1,
    }
}

/// A partitioned join picks a condition by each row's hash, so a row that passes meets one of them.
fn partition_branches(expr: &Expr) -> Option<Vec<Expr>> {
    let case = expr.downcast_ref::<CaseExpr>()?;
    let branches = case
        .when_then_expr()
        .iter()
        .map(|(_, then)| then)
        .chain(case.else_expr());
    Some(
        branches
            .filter(|branch| !is_literal(branch, false))
            .cloned()
            .collect(),
    )
}

/// Drops the range test beside a membership test, which implies it.
fn without_implied_bounds(expr: &Expr) -> Expr {
    let memberships: Vec<_> = split_conjunction(expr)
        .into_iter()
        .filter(|part| is_membership(part))
        .cloned()
        .collect();
    if memberships.is_empty() {
        Arc::clone(expr)
    } else {
        conjunction(memberships)
    }
}

fn any_of(conditions: impl Iterator<Item = Expr>) -> Expr {
    let any = conditions.reduce(|a, b| Arc::new(BinaryExpr::new(a, Operator::Or, b)));
    any.unwrap_or_else(|| lit(false))
}
