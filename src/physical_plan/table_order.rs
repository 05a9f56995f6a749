//! Expresses a table's `WITH ORDER` on the input of a write, so that the sort is a node of the plan.
//!
//! EXPLAIN then shows the sort, and the optimizer drops it if the input is already in order. Such a
//! sort runs before the rows are converted to the stored types. Where that could give another order
//! or fail, the fragment writer sorts the converted rows instead.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::{LexOrdering, PhysicalExpr};
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::input_order::InputOrder;
use crate::table::has_narrow_dictionary;
use crate::writer::ordering;

/// The order that `input` must have for a table with the schema `stored`, sorted by `table_keys`.
/// The statement's own ORDER BY breaks ties. `None` if there is nothing for the plan to sort.
pub(super) fn planned_order(
    stored: &Schema,
    table_keys: &[(usize, SortOptions)],
    statement_order: &InputOrder,
    input: &Arc<dyn ExecutionPlan>,
) -> Option<LexOrdering> {
    let schema = input.schema();
    let mut fields = schema.flattened_fields().into_iter();
    if table_keys.is_empty()
        || input.output_partitioning().partition_count() == 0
        || !fields.all(|field| can_be_merged(field.data_type()))
    {
        return None;
    }
    let mut keys = vec![];
    for (column, options) in table_keys {
        let key = stored.field(*column);
        // A column that the input lacks is NULL in every row.
        if let Some((index, given)) = schema.column_with_name(key.name()) {
            if !conversion_keeps_order(given.data_type(), key.data_type()) {
                return None;
            }
            keys.push((index, *options));
        }
    }
    keys.extend(statement_order.keys(input));
    ordering(&schema, &keys)
}

/// `input` with plain strings and binaries in place of views. A merged batch of views refers to the
/// buffers of all its sources, and DataFusion 54's `SortPreservingMergeExec` reserves them in full,
/// so that sorting views needs a far higher memory limit.
pub(super) fn without_views(input: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let schema = input.schema();
    let columns = schema.fields().iter().enumerate().map(|(index, field)| {
        let column: Arc<dyn PhysicalExpr> = Arc::new(Column::new(field.name(), index));
        let (large, plain) = match field.data_type() {
            DataType::Utf8View => (DataType::LargeUtf8, DataType::Utf8),
            DataType::BinaryView => (DataType::LargeBinary, DataType::Binary),
            _ => return ProjectionExpr::new(column, field.name()),
        };
        // Arrow 58's direct cast panics past 2 GiB. This one gives an error, and copies only once.
        let large = Arc::new(CastExpr::new(column, large, None));
        ProjectionExpr::new(Arc::new(CastExpr::new(large, plain, None)), field.name())
    });
    Ok(Arc::new(ProjectionExec::try_new(columns, input)?))
}

/// A sort merges batches, which can overflow narrow dictionary keys and run ends.
fn can_be_merged(data_type: &DataType) -> bool {
    use DataType::{LargeListView, ListView, RunEndEncoded};
    !has_narrow_dictionary(data_type)
        && !matches!(
            data_type,
            RunEndEncoded(..) | ListView(_) | LargeListView(_)
        )
}

/// Within one of these kinds a value is either stored unchanged or refused.
fn conversion_keeps_order(given: &DataType, stored: &DataType) -> bool {
    use DataType::{Binary, BinaryView, LargeBinary};
    let kinds: [fn(&DataType) -> bool; 4] = [
        DataType::is_numeric,
        DataType::is_temporal,
        DataType::is_string,
        |data_type| matches!(data_type, Binary | LargeBinary | BinaryView),
    ];
    given == stored
        || kinds
            .iter()
            .any(|is_kind| is_kind(given) && is_kind(stored))
}
