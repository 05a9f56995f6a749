//! Plans `TABLESAMPLE`, which DataFusion parses and drops.

use std::sync::Arc;

use datafusion::common::{not_impl_err, plan_datafusion_err, plan_err};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::planner::{RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::sql::sqlparser::ast::{
    Expr, TableFactor, TableSample, TableSampleKind, TableSampleQuantity, TableSampleSeed,
    TableSampleUnit, Value,
};

use super::relations::plan_scan;
use crate::LanceTableProvider;
use crate::error::without_credentials;
use crate::scan::{SampleSize, SampledTable};

/// Plans `relation` if it is a table with a sample, and gives it back otherwise.
pub(super) fn plan(
    mut relation: TableFactor,
    context: &mut dyn RelationPlannerContext,
) -> Result<RelationPlanning> {
    let TableFactor::Table {
        name,
        alias,
        sample,
        ..
    } = &mut relation
    else {
        return Ok(RelationPlanning::Original(Box::new(relation)));
    };
    let Some(TableSampleKind::BeforeTableAlias(sample) | TableSampleKind::AfterTableAlias(sample)) =
        sample.take()
    else {
        return Ok(RelationPlanning::Original(Box::new(relation)));
    };
    let (size, seed) = size_and_seed(&sample)?;
    let name = context.object_name_to_table_reference(name.clone())?;
    let alias = alias.take();

    // The other planners find the table, which may be an old version or be hidden by a CTE.
    let whole = context.plan(relation)?;
    let Some((scan, table)) = lance_scan(&whole) else {
        return not_impl_err!(
            "TABLESAMPLE is supported only on a Lance table, and '{}' is not one",
            without_credentials(&name.to_string())
        );
    };
    let sampled = SampledTable::new(table.source().clone(), size, seed);
    let shown = without_credentials(&scan.table_name.to_string());
    let unique = format!("{shown} TABLESAMPLE ({})", sampled.label());
    plan_scan(provider_as_source(Arc::new(sampled)), unique, name, alias)
}

/// The scan and its table, if `plan` is all of a Lance table and nothing else.
fn lance_scan(plan: &LogicalPlan) -> Option<(&TableScan, LanceTableProvider)> {
    match plan {
        LogicalPlan::SubqueryAlias(named) => lance_scan(&named.input),
        LogicalPlan::TableScan(scan)
            if scan.projection.is_none() && scan.filters.is_empty() && scan.fetch.is_none() =>
        {
            let provider = source_as_provider(&scan.source).ok()?;
            Some((scan, provider.downcast_ref::<LanceTableProvider>()?.clone()))
        }
        _ => None,
    }
}

fn size_and_seed(sample: &TableSample) -> Result<(SampleSize, Option<u64>)> {
    let TableSample {
        modifier: _,
        name: method,
        quantity,
        seed,
        bucket,
        offset,
    } = sample;
    if offset.is_some() {
        return not_impl_err!("OFFSET in TABLESAMPLE is not supported");
    }
    let (Some(quantity), None) = (quantity, bucket) else {
        return not_impl_err!("BUCKET in TABLESAMPLE is not supported");
    };
    let TableSampleQuantity {
        parenthesized: _,
        value,
        unit,
    } = quantity;
    let digits = match value {
        Expr::Value(value) => number(&value.value),
        _ => None,
    };
    // After a method, the standard's unit is the percent. Without one, the dialects disagree.
    let size = match (unit, method) {
        (Some(TableSampleUnit::Rows), _) => {
            let rows = digits.and_then(|digits| digits.parse().ok());
            SampleSize::Rows(rows.ok_or_else(|| {
                plan_datafusion_err!("TABLESAMPLE takes a whole number of ROWS, not {value}")
            })?)
        }
        (Some(TableSampleUnit::Percent), _) | (None, Some(_)) => {
            let percent = digits.and_then(|digits| digits.parse::<f64>().ok());
            let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
            SampleSize::Percent(percent.ok_or_else(|| {
                plan_datafusion_err!("TABLESAMPLE takes a PERCENT from 0 to 100, not {value}")
            })?)
        }
        (None, None) => {
            return plan_err!("write TABLESAMPLE ({value} PERCENT) or TABLESAMPLE ({value} ROWS)");
        }
    };
    let Some(TableSampleSeed { modifier: _, value }) = seed else {
        return Ok((size, None));
    };
    match number(&value.value).and_then(|digits| digits.parse().ok()) {
        Some(seed) => Ok((size, Some(seed))),
        None => plan_err!("the seed of TABLESAMPLE must be a whole number, not {value}"),
    }
}

fn number(value: &Value) -> Option<&str> {
    match value {
        Value::Number(digits, _) => Some(digits),
        _ => None,
    }
}
