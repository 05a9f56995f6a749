//! Takes a projection's columns and struct fields into the scan, so a field is read alone.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};

use super::spec::{ScanSpec, columns_of, replace_columns};

/// Replaces `projection` and the scan below it, if the scan can return its columns or fields.
pub(super) fn push_down(
    spec: &ScanSpec,
    projection: &ProjectionExec,
    scan_of: impl FnOnce(ScanSpec) -> Result<Arc<dyn ExecutionPlan>>,
) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let mut narrowed = spec.clone();
    let mut exprs = Vec::new();
    let mut reads_fields = false;
    for item in projection.expr() {
        let whole = replace_columns(&item.expr, |output| {
            Ok(spec.column_expr(spec.output[output]))
        })?;
        let expr = narrowed.read_fields_alone(Arc::clone(&whole))?;
        reads_fields |= !expr.eq(&whole);
        exprs.push(expr);
    }
    let plain = exprs
        .iter()
        .map(|expr| expr.downcast_ref::<Column>().map(Column::index));
    // A projection that repeats a column stays, since a sort above may rely on the copies being equal.
    if let Some(output) = plain.collect::<Option<Vec<_>>>()
        && output.iter().collect::<HashSet<_>>().len() == output.len()
    {
        (narrowed.output, narrowed.schema) = (output, projection.schema());
        return scan_of(narrowed).map(Some);
    }
    if !reads_fields {
        return Ok(None);
    }

    let mut output: Vec<_> = exprs.iter().flat_map(columns_of).collect();
    output.sort_unstable();
    output.dedup();
    let fields: Vec<_> = output
        .iter()
        .map(|column| Arc::clone(&narrowed.columns[*column].field))
        .collect();
    let schema = Arc::new(Schema::new_with_metadata(
        fields,
        spec.schema.metadata().clone(),
    ));
    let mut rest = Vec::new();
    for (expr, item) in exprs.iter().zip(projection.expr()) {
        let expr = replace_columns(expr, |column| {
            let position = output.partition_point(|known| *known < column);
            Ok(Arc::new(Column::new(
                schema.field(position).name(),
                position,
            )))
        })?;
        rest.push(ProjectionExpr::new(expr, &item.alias));
    }
    (narrowed.output, narrowed.schema) = (output, schema);
    Ok(Some(Arc::new(ProjectionExec::try_new(
        rest,
        scan_of(narrowed)?,
    )?)))
}
