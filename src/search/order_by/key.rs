//! Recognises a sort key that is the distance between a column's vectors and one query vector.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Float64Type, Schema};
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::execution::SessionStateDefaults;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use lance_core::datatypes::format_field_path;
use lance_linalg::distance::DistanceType;

use super::rows::TableRows;
use crate::scan::{ScanColumn, ScanPlan};

/// Beyond this, the rounding errors of a sum of `f32` have no useful bound.
const MAX_DIMENSION: i32 = 1 << 20;

#[derive(Clone, Debug)]
pub(super) struct DistanceKey {
    pub(super) column: ScanColumn,
    /// `Dot` stands for the inner product itself, which is larger for nearer vectors.
    pub(super) distance: DistanceType,
    pub(super) options: SortOptions,
    /// Has the same value for every row.
    query: Arc<dyn PhysicalExpr>,
}

impl DistanceKey {
    pub(super) fn of(
        key: &Arc<dyn PhysicalExpr>,
        options: SortOptions,
        rows: &TableRows<'_>,
    ) -> Option<Self> {
        let call = key.downcast_ref::<ScalarFunctionExpr>()?;
        let distance = match call.fun().name() {
            "array_distance" => DistanceType::L2,
            "cosine_distance" => DistanceType::Cosine,
            "inner_product" => DistanceType::Dot,
            _ => return None,
        };
        let (vectors, query) = match call.args() {
            [vectors, query] | [query, vectors] if is_constant(query) => (vectors, query),
            _ => return None,
        };
        let cast = vectors.downcast_ref::<CastExpr>()?;
        let column = rows.column(cast.expr())?;
        let DataType::FixedSizeList(item, 1..=MAX_DIMENSION) = column.field.data_type() else {
            return None;
        };
        let is_number = item.data_type().is_floating() || item.data_type().is_integer();
        let is_coercion = matches!(cast.cast_type(), DataType::List(to) | DataType::LargeList(to)
            if *to.data_type() == DataType::Float64);
        // A session may have a function of its own under that name.
        let is_built_in = || {
            let functions = SessionStateDefaults::default_scalar_functions();
            functions.iter().any(|function| **function == *call.fun())
        };
        (is_number && is_coercion && is_built_in()).then(|| Self {
            column,
            distance,
            options,
            query: Arc::clone(query),
        })
    }

    /// The column as Lance names it.
    pub(super) fn column_name(&self) -> String {
        format_field_path(&Vec::from_iter(self.column.path.iter().map(String::as_str)))
    }

    /// The name of an index that gives rows in this order, if the session allows using one.
    pub(super) fn matching_index(&self, scan: &ScanPlan) -> Option<String> {
        let is_nearest_first = self.options.descending == (self.distance == DistanceType::Dot);
        let field = scan.dataset.schema().field(&self.column_name())?;
        let mut indexes = scan.vector_indexes.iter();
        let index = indexes.find(|it| it.field_id == field.id && it.distance == self.distance)?;
        is_nearest_first.then(|| index.name.clone())
    }

    /// The query vector, unless it is NULL, holds a NULL, or is not a flat list.
    pub(super) fn query(&self) -> Result<Option<Vec<f64>>> {
        let one_row = RecordBatchOptions::new().with_row_count(Some(1));
        let row = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), vec![], &one_row)?;
        let list = self.query.evaluate(&row)?.into_array(1)?;
        let items = match list.data_type() {
            _ if list.is_null(0) => return Ok(None),
            DataType::List(_) => list.as_list::<i32>().value(0),
            DataType::LargeList(_) => list.as_list::<i64>().value(0),
            _ => return Ok(None),
        };
        let numbers = items.as_primitive_opt::<Float64Type>();
        Ok(numbers.and_then(|numbers| numbers.iter().collect()))
    }
}

fn is_constant(expr: &Arc<dyn PhysicalExpr>) -> bool {
    let varies = expr.exists(|part| Ok(part.is::<Column>() || part.is_volatile_node()));
    matches!(varies, Ok(false))
}
