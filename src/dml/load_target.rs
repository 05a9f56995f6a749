//! The table that an INSERT goes into if it also replaces rows or adds columns.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;

use crate::LanceTableProvider;
use crate::forward::forward_async;
use crate::physical_plan::plan_replace_where;

#[derive(Debug)]
pub(super) struct LoadTarget {
    pub(super) provider: LanceTableProvider,
    /// Of the rows that are inserted.
    pub(super) schema: SchemaRef,
    pub(super) new_columns: Vec<FieldRef>,
    /// The condition of REPLACE WHERE.
    pub(super) replaced: Option<Expr>,
}

impl TableProvider for LoadTarget {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    forward_async!(LoadTarget::refuse_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);

    forward_async!(LoadTarget::plan_load as insert_into<'a>(
        session: &'a dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}

impl LoadTarget {
    async fn refuse_scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!("the target of an INSERT cannot be read")
    }

    async fn plan_load(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (table, new) = (&self.provider, &self.new_columns);
        match &self.replaced {
            Some(condition) => {
                plan_replace_where(session, table.source(), new, condition, input).await
            }
            None => table.plan_load(session, new, input, operation).await,
        }
    }
}
