//! The fragments that the WHERE of an OPTIMIZE chooses.

use std::collections::HashSet;

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use datafusion::common::{Column, Result, internal_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use futures::TryStreamExt;
use lance_core::ROW_ADDR;
use lance_table::format::Fragment;

use crate::scan::ScanSource;

/// The fragments of `table`, which is pinned, that hold a row for which `filter` is true.
pub(super) async fn selected_fragments(
    state: &SessionState,
    table: ScanSource,
    filter: Option<&Expr>,
) -> Result<Vec<Fragment>> {
    let mut fragments = table.table().opened().fragments().to_vec();
    let Some(filter) = filter else {
        return Ok(fragments);
    };
    let address = vec![Expr::Column(Column::new_unqualified(ROW_ADDR))];
    let table = table.with_system_columns(&[ROW_ADDR])?;
    let mut batches = table.query(state, address, Some(filter.clone())).await?;
    let mut ids = HashSet::new();
    while let Some(batch) = batches.try_next().await? {
        let Some(addresses) = batch.column(0).as_primitive_opt::<UInt64Type>() else {
            return internal_err!("a scan gave no row addresses");
        };
        let runs = addresses.values().chunk_by(|a, b| a >> 32 == b >> 32);
        ids.extend(runs.map(|run| run[0] >> 32));
    }
    fragments.retain(|fragment| ids.contains(&fragment.id));
    Ok(fragments)
}
