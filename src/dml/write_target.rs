//! Writes a query's rows to a location, as an `INSERT` into a table that may not exist yet. Both
//! `CREATE TABLE` and `COPY` are planned this way, so they run wherever an `INSERT` does.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{GetExt, TableReference, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::file_format::arrow::ArrowFormat;
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory, file_type_to_format};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::dml::{CopyTo, InsertOp};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_plan::ExecutionPlan;
use lance::dataset::WriteMode;

use crate::error::without_credentials;
use crate::forward::forward_async;
use crate::physical_plan;
use crate::table::TableDefinition;
use crate::table::{check_column_count, without_cast_extensions};

/// The target of that `INSERT`.
#[derive(Clone)]
pub(crate) struct WriteTarget {
    pub(crate) uri: String,
    pub(crate) definition: TableDefinition,
    pub(crate) mode: WriteMode,
}

impl WriteTarget {
    pub(crate) fn plan(mut self, rows: LogicalPlan) -> Result<LogicalPlan> {
        self.definition.schema = without_cast_extensions(&self.definition.schema, &rows)?;
        check_column_count(self.definition.schema.fields().len())?;
        let name = TableReference::bare(without_credentials(&self.uri));
        let target = provider_as_source(Arc::new(self));
        LogicalPlanBuilder::insert_into(rows, name, target, InsertOp::Append)?.build()
    }

    async fn refuse_scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!("{self:?} cannot be read")
    }

    async fn plan_insert(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        _: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        physical_plan::plan_write(
            session,
            &self.uri,
            self.definition.clone(),
            self.mode,
            input,
        )
        .await
    }
}

// The options are left out, because they may hold credentials.
impl fmt::Debug for WriteTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "WriteTarget({:?} {})",
            self.mode,
            without_credentials(&self.uri)
        )
    }
}

impl TableProvider for WriteTarget {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.definition.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    forward_async!(WriteTarget::refuse_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);

    forward_async!(WriteTarget::plan_insert as insert_into<'a>(
        session: &'a dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}

/// Makes DataFusion accept `COPY .. STORED AS LANCE`. A dataset is not a file, so [`PlanCopy`]
/// replaces the statement before anything asks for the format.
#[derive(Debug)]
pub(crate) struct LanceFormat;

impl GetExt for LanceFormat {
    fn get_ext(&self) -> String {
        "lance".to_owned()
    }
}

impl FileFormatFactory for LanceFormat {
    fn create(&self, _: &dyn Session, _: &HashMap<String, String>) -> Result<Arc<dyn FileFormat>> {
        plan_err!("a Lance dataset cannot be read or written as a plain file")
    }

    // The trait allows no error here.
    fn default(&self) -> Arc<dyn FileFormat> {
        Arc::new(ArrowFormat)
    }
}

/// Turns `COPY .. STORED AS LANCE` into an insert into a [`WriteTarget`].
#[derive(Debug)]
pub(crate) struct PlanCopy;

impl AnalyzerRule for PlanCopy {
    fn name(&self) -> &str {
        "lance_copy"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_down(|plan| match plan {
            LogicalPlan::Copy(copy) if is_lance_copy(&copy) => {
                plan_copy(copy).map(Transformed::yes)
            }
            other => Ok(Transformed::no(other)),
        });
        rewritten.data()
    }
}

pub(crate) fn is_lance_copy(copy: &CopyTo) -> bool {
    file_type_to_format(&copy.file_type)
        .is_ok_and(|format| format.get_ext() == LanceFormat.get_ext())
}

fn plan_copy(mut copy: CopyTo) -> Result<LogicalPlan> {
    let mode = copy
        .options
        .remove("format.mode")
        .map(|mode| mode.to_ascii_lowercase());
    let mode = match mode.as_deref() {
        None | Some("create") => WriteMode::Create,
        Some("append") => WriteMode::Append,
        Some("overwrite") => WriteMode::Overwrite,
        Some(other) => {
            return plan_err!("option mode must be create, append or overwrite, not '{other}'");
        }
    };
    let mut definition = TableDefinition::new(Arc::clone(copy.input.schema().inner()));
    definition.partition_by(&copy.partition_by)?;
    definition.options = copy.options;
    let target = WriteTarget {
        uri: copy.output_url,
        definition,
        mode,
    };
    target.plan(Arc::unwrap_or_clone(copy.input))
}
