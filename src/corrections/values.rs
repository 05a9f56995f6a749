//! Gives the cells of `CREATE TABLE t (columns) AS VALUES` their columns' types.
//!
//! `LogicalPlanBuilder::infer_data` of DataFusion 54 first looks for one type that fits all the
//! cells of a column, and has none for such pairs as a string and a date.

use datafusion::sql::sqlparser::ast::{CastKind, ColumnDef, DataType, Expr, Query, SetExpr, Value};

/// Does nothing unless `query` is a list of values.
pub(crate) fn cast_values(query: &mut Query, columns: &[ColumnDef]) {
    let values = match &mut *query.body {
        SetExpr::Values(values) => values,
        SetExpr::Query(inner) => return cast_values(inner, columns),
        _ => return,
    };
    for row in &mut values.rows {
        for (cell, column) in row.content.iter_mut().zip(columns) {
            // DataFusion knows no `ARROW('..')`. The finished rows are cast to that.
            if matches!(&column.data_type, DataType::Custom(name, _)
                if name.to_string().eq_ignore_ascii_case("arrow"))
            {
                continue;
            }
            let value = std::mem::replace(cell, Expr::value(Value::Null));
            *cell = Expr::Cast {
                kind: CastKind::Cast,
                expr: Box::new(value),
                data_type: column.data_type.clone(),
                array: false,
                format: None,
            };
        }
    }
}
