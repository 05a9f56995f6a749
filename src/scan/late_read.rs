//! Lets an operator above a scan read some columns now, and the others for the rows that it keeps.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;

use super::plan::{ScanCaches, ScanPlan};
use super::spec::{ScanColumn, ScanSpec};

impl ScanPlan {
    pub(crate) fn caches(&self) -> &Arc<ScanCaches> {
        &self.caches
    }

    pub(crate) fn output_columns(&self) -> Vec<ScanColumn> {
        let output = self.spec.output.iter();
        output.map(|at| self.spec.columns[*at].clone()).collect()
    }

    /// Whether the scan gives every row of the table.
    pub(crate) fn gives_every_row(&self) -> bool {
        let live = self.sizes.iter().filter(|size| size.deleted < size.rows);
        self.all_rows_match
            && self.spec.limit.is_none()
            && self.access.rows() == live.map(|size| u64::from(size.rows)).sum::<u64>()
    }

    /// What `expr` reads, if it is one of `columns` or a field of one.
    pub(crate) fn column_of(
        &self,
        columns: &[ScanColumn],
        expr: &Arc<dyn PhysicalExpr>,
    ) -> Option<ScanColumn> {
        let mut spec = ScanSpec {
            columns: columns.to_vec(),
            ..self.spec.clone()
        };
        let read = spec.read_fields_alone(Arc::clone(expr)).ok()?;
        let at = read.downcast_ref::<Column>()?.index();
        spec.columns.get(at).cloned()
    }

    /// The same rows, with these columns.
    pub(crate) fn with_output(&self, columns: &[ScanColumn]) -> Result<Self> {
        let mut spec = self.spec.clone();
        spec.output.clear();
        for column in columns {
            let known = spec.columns.iter().position(|it| it.path == column.path);
            spec.output.push(known.unwrap_or(spec.columns.len()));
            spec.columns.extend(known.is_none().then(|| column.clone()));
        }
        let fields = columns.iter().map(|column| Arc::clone(&column.field));
        spec.schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        self.with_columns_of(spec)
    }
}
