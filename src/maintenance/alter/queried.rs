//! Computes new columns by a query, for expressions that need more than their own row.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlanBuilder, ident};
use datafusion::prelude::DataFrame;
use futures::TryStreamExt;
use lance_core::ROW_ADDR;

use super::fill::NewColumn;
use crate::scan::ScanSource;
use crate::transaction::Target;
use crate::writer::{AddressedRows, Converter};

/// The table as the values of new columns were planned over it.
pub(super) struct QueriedTable {
    pub(super) name: TableReference,
    pub(super) source: ScanSource,
}

impl QueriedTable {
    /// The values of `columns` for every live row.
    pub(super) async fn compute(
        &self,
        state: &SessionState,
        target: &Target,
        columns: &[NewColumn],
    ) -> Result<Arc<AddressedRows>> {
        let source = self.source.clone().with_system_columns(&[ROW_ADDR])?;
        let source = provider_as_source(Arc::new(source));
        let values = (columns.iter()).map(|new| new.value.clone().alias(new.field.name()));
        let query = LogicalPlanBuilder::scan(self.name.clone(), source, None)?
            .project(Vec::from_iter(values.chain([ident(ROW_ADDR)])))?
            .build()?;
        let frame = DataFrame::new(state.clone(), query);
        let mut batches = Box::pin(frame.execute_stream()).await?;

        let stored = Schema::new(Vec::from_iter(columns.iter().map(|new| new.field.clone())));
        let converter = Converter::new(&batches.schema(), Arc::new(stored), target.file_version)?;
        let rows = AddressedRows::new(converter, target.settings(), &state.task_ctx());
        while let Some(batch) = batches.try_next().await? {
            rows.push(&batch)?;
        }
        Ok(Arc::new(rows))
    }
}
