//! Rewrites DELETE and UPDATE into queries for the rows that they change.
//!
//! This is the first optimizer rule, not an analyzer rule, because PREPARE runs only the optimizer.

use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result, not_impl_err, plan_err};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{
    DmlStatement, Expr, LogicalPlan, Projection, SubqueryAlias, TableScan, TableSource, WriteOp,
};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use lance_core::{ROW_ADDR, ROW_ID, is_system_column};

use super::sink::Sink;
use crate::LanceTableProvider;
use crate::physical_plan::{Effects, Selection};
use crate::transaction::can_rewrite_columns;
use crate::writer::blob_placeholder;

const RULE_NAME: &str = "lance_changes";

/// Makes DELETE and UPDATE work on Lance tables.
pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let rules = &mut builder.optimizer().get_or_insert_default().rules;
    rules.retain(|rule| rule.name() != RULE_NAME);
    rules.insert(0, Arc::new(RewriteChanges));
    builder
}

#[derive(Debug)]
struct RewriteChanges;

impl OptimizerRule for RewriteChanges {
    fn name(&self) -> &str {
        RULE_NAME
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        rewrite_changes(plan, Assignments::Unchecked)
    }
}

/// Whether the text of an UPDATE's assignments has been checked. DataFusion plans `SET s.x` as
/// `SET x`, and the plan does not show it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Assignments {
    Checked,
    Unchecked,
}

pub(super) fn rewrite_changes(
    plan: LogicalPlan,
    assignments: Assignments,
) -> Result<Transformed<LogicalPlan>> {
    match &plan {
        LogicalPlan::Dml(change) => {
            let rewritten = match (&change.op, lance_provider(&change.target)) {
                (WriteOp::Delete, Some(provider)) => delete(change, provider)?,
                (WriteOp::Update, Some(provider)) => update(change, provider, assignments)?,
                _ => match Sink::with_parameters(change)? {
                    Some(bound) => bound,
                    None => return Ok(Transformed::no(plan)),
                },
            };
            Ok(Transformed::yes(rewritten))
        }
        LogicalPlan::Analyze(_) | LogicalPlan::Explain(_) | LogicalPlan::Statement(_) => {
            plan.map_children(|child| rewrite_changes(child, assignments))
        }
        _ => Ok(Transformed::no(plan)),
    }
}

pub(super) fn lance_provider(source: &Arc<dyn TableSource>) -> Option<LanceTableProvider> {
    source_as_provider(source).ok()?.downcast_ref().cloned()
}

fn delete(change: &DmlStatement, provider: LanceTableProvider) -> Result<LogicalPlan> {
    let rows = with_addresses(&change.input, &provider)?;
    let query = Projection::try_new(vec![column_of(&rows, ROW_ADDR)?], Arc::new(rows))?;
    let effects = Effects {
        new_columns: vec![],
        name: "DELETE",
        inserts: false,
        updates: None,
        omits_kept: false,
    };
    Sink::plan(
        change.table_name.clone(),
        provider,
        effects,
        Selection::default(),
        LogicalPlan::Projection(query),
    )
}

fn update(
    change: &DmlStatement,
    provider: LanceTableProvider,
    assignments: Assignments,
) -> Result<LogicalPlan> {
    let LogicalPlan::Projection(values) = &*change.input else {
        return not_impl_err!("this form of UPDATE cannot be run on a Lance table");
    };
    let (mut columns, mut assigned) = (vec![], vec![]);
    for (value, field) in values.expr.iter().zip(values.schema.fields()) {
        let name = field.name();
        let unchanged =
            matches!(value.clone().unalias(), Expr::Column(column) if column.name == *name);
        if !unchanged && is_system_column(name) {
            return plan_err!("column \"{name}\" is computed by Lance and cannot be set");
        }
        if !unchanged
            && assignments == Assignments::Unchecked
            && has_nested_field(provider.table().schema().fields(), name)
        {
            return plan_err!(
                "\"{name}\" is both a column and a field of a struct, and DataFusion does not say \
                 which this UPDATE sets; run it with `lance_sql`"
            );
        }
        assigned.extend((!unchanged).then(|| name.clone()));
        match blob_placeholder(provider.table().opened(), field)? {
            Some(null) if unchanged => columns.push(null.alias(name)),
            _ => columns.extend((!is_system_column(name)).then(|| value.clone())),
        }
    }
    let omits_kept = can_rewrite_columns(provider.table().opened(), &assigned);
    columns.retain(|column| !omits_kept || assigned.contains(&column.qualified_name().1));
    let rows = with_addresses(&values.input, &provider)?;
    for name in system_columns(&provider) {
        columns.push(column_of(&rows, name)?.alias(*name));
    }
    let query = LogicalPlan::Projection(Projection::try_new(columns, Arc::new(rows))?);
    let effects = Effects {
        new_columns: vec![],
        name: "UPDATE",
        inserts: false,
        updates: Some(assigned),
        omits_kept,
    };
    Sink::plan(
        change.table_name.clone(),
        provider,
        effects,
        Selection::default(),
        query,
    )
}

fn has_nested_field(columns: &Fields, name: &str) -> bool {
    columns.iter().any(|column| match column.data_type() {
        DataType::Struct(fields) => fields.find(name).is_some() || has_nested_field(fields, name),
        _ => false,
    })
}

/// The system columns that identify a stored row.
pub(super) fn system_columns(provider: &LanceTableProvider) -> &'static [&'static str] {
    match provider.table().opened().manifest.uses_stable_row_ids() {
        true => &[ROW_ADDR, ROW_ID],
        false => &[ROW_ADDR],
    }
}

/// `rows`, a selection from the table of `provider`, with [`system_columns`] added to its scan.
pub(super) fn with_addresses(
    rows: &LogicalPlan,
    provider: &LanceTableProvider,
) -> Result<LogicalPlan> {
    let is_target = |scan: &TableScan| {
        let whole = scan.projection.is_none() && scan.filters.is_empty() && scan.fetch.is_none();
        whole
            && lance_provider(&scan.source).is_some_and(|scanned| {
                Arc::ptr_eq(scanned.table().opened(), provider.table().opened())
                    && !scanned.table().is_pinned()
            })
    };
    provider.table().check_writable()?;
    match rows {
        LogicalPlan::TableScan(scan) if is_target(scan) => {
            // The scan may have the system columns that the statement names.
            let scanned = lance_provider(&scan.source).unwrap_or_else(|| provider.clone());
            let source = provider_as_source(Arc::new(
                scanned.with_system_columns(system_columns(provider))?,
            ));
            Ok(LogicalPlan::TableScan(TableScan::try_new(
                scan.table_name.clone(),
                source,
                None,
                vec![],
                None,
            )?))
        }
        LogicalPlan::SubqueryAlias(named) => {
            let input = Arc::new(with_addresses(&named.input, provider)?);
            Ok(LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(
                input,
                named.alias.clone(),
            )?))
        }
        LogicalPlan::Filter(_) | LogicalPlan::Limit(_) => {
            let widen = |input| with_addresses(&input, provider).map(Transformed::yes);
            Ok(rows.clone().map_children(widen)?.data)
        }
        _ => not_impl_err!(
            "a change to a Lance table must name just that table, without a join or a version"
        ),
    }
}

pub(super) fn column_of(plan: &LogicalPlan, name: &str) -> Result<Expr> {
    let found = plan.schema().qualified_field_with_unqualified_name(name)?;
    Ok(Expr::Column(Column::from(found)))
}
