//! What a scan is asked for, apart from any one version of the dataset.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, plan_err};
use datafusion::error::Result;
use datafusion::functions::core::getfield::GetFieldFunc;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr, split_conjunction};
use lance_arrow::FieldExt;

use crate::functions::OctetLength;
use crate::options::LanceOptions;

/// After the name of a blob column, the path of its size. Lance allows no backtick in a name.
pub(super) const BLOB_SIZE: &str = "`octet_length`";

/// A top-level column, a field reached from one through structs, or the size of a blob.
#[derive(Debug, Clone)]
pub(crate) struct ScanColumn {
    pub(crate) path: Vec<String>,
    pub(crate) field: FieldRef,
}

#[derive(Debug, Clone)]
pub(crate) struct ScanSpec {
    /// What `filters` and `output` refer to. One that neither uses is not read.
    pub(crate) columns: Vec<ScanColumn>,
    /// Conditions that every row returned meets.
    pub(crate) filters: Vec<Arc<dyn PhysicalExpr>>,
    pub(crate) output: Vec<usize>,
    pub(crate) schema: SchemaRef,
    /// No partition returns more rows.
    pub(crate) limit: Option<usize>,
    pub(crate) options: LanceOptions,
}

/// Whether the scan can evaluate `filter` on its own.
pub(crate) fn can_push_down(filter: &Expr) -> bool {
    let needs_more = filter.exists(|expr| {
        Ok(match expr {
            Expr::ScalarFunction(call) => call.func.as_async().is_some(),
            Expr::ScalarSubquery(_)
            | Expr::InSubquery(_)
            | Expr::Exists(_)
            | Expr::SetComparison(_)
            | Expr::OuterReferenceColumn(..)
            | Expr::Placeholder(_) => true,
            _ => false,
        })
    });
    !filter.is_volatile() && matches!(needs_more, Ok(false))
}

impl ScanSpec {
    pub(crate) fn new(
        session: &dyn Session,
        table: &Schema,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
        options: LanceOptions,
    ) -> Result<Self> {
        if options.batch_size == Some(0) || options.io_buffer_size == 0 {
            return plan_err!("lance.batch_size and lance.io_buffer_size must be above zero");
        }
        let all = || (0..table.fields().len()).collect();
        let projection: Vec<_> = projection.cloned().unwrap_or_else(all);
        let schema = Arc::new(table.project(&projection)?);
        let mut used = projection.clone();
        for column in filters.iter().flat_map(Expr::column_refs) {
            used.push(table.index_of(column.name())?);
        }
        used.sort_unstable();
        used.dedup();
        let read = table.project(&used)?;
        let columns = read.fields().iter().map(|field| ScanColumn {
            path: vec![field.name().clone()],
            field: Arc::clone(field),
        });
        let mut spec = Self {
            columns: columns.collect(),
            filters: Vec::new(),
            output: projection
                .iter()
                .map(|at| used.partition_point(|used| used < at))
                .collect(),
            schema,
            limit,
            options,
        };
        let read = DFSchema::try_from(read)?;
        for filter in filters {
            let filter = datafusion::logical_expr::expr_rewriter::unnormalize_col(filter.clone());
            let filter = spec.read_fields_alone(session.create_physical_expr(filter, &read)?)?;
            spec.filters
                .extend(split_conjunction(&filter).into_iter().cloned());
        }
        Ok(spec)
    }

    /// The schema of [`Self::columns`].
    pub(crate) fn read_schema(&self) -> Schema {
        Schema::new(
            self.columns
                .iter()
                .map(|column| Arc::clone(&column.field))
                .collect::<Vec<_>>(),
        )
    }

    pub(super) fn column_expr(&self, column: usize) -> Arc<dyn PhysicalExpr> {
        Arc::new(Column::new(self.columns[column].field.name(), column))
    }

    /// Replaces each access to a struct's field or a blob's size in `expr` by a column for it.
    pub(super) fn read_fields_alone(
        &mut self,
        expr: Arc<dyn PhysicalExpr>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        let rewritten = expr.transform_down(|expr| {
            Ok(
                match self.accessed_field(&expr).filter(|_| !expr.is::<Column>()) {
                    Some(column) => {
                        let known = self
                            .columns
                            .iter()
                            .position(|known| known.path == column.path);
                        let position = known.unwrap_or_else(|| {
                            self.columns.push(column);
                            self.columns.len() - 1
                        });
                        Transformed::new(self.column_expr(position), true, TreeNodeRecursion::Jump)
                    }
                    None => Transformed::no(expr),
                },
            )
        })?;
        Ok(rewritten.data)
    }

    fn accessed_field(&self, expr: &Arc<dyn PhysicalExpr>) -> Option<ScanColumn> {
        if let Some(column) = expr.downcast_ref::<Column>() {
            let column = self.columns.get(column.index())?;
            return (!crate::table::is_indivisible(&column.field)).then(|| column.clone());
        }
        if let Some(call) = ScalarFunctionExpr::try_downcast_func::<OctetLength>(expr.as_ref()) {
            return self.blob_size(call.args().first()?);
        }
        let call = ScalarFunctionExpr::try_downcast_func::<GetFieldFunc>(expr.as_ref())?;
        let (parent, names) = call.args().split_first()?;
        let mut column = self.accessed_field(parent)?;
        for name in names {
            let name = name.downcast_ref::<Literal>()?.value().try_as_str()??;
            let DataType::Struct(children) = column.field.data_type() else {
                return None;
            };
            let (_, child) = children
                .find(name)
                .filter(|_| !crate::table::is_indivisible(&column.field))?;
            column.path.push(name.to_owned());
            let nullable = column.field.is_nullable() || child.is_nullable();
            let child = child.as_ref().clone().with_name(column.path.join("."));
            column.field = Arc::new(child.with_nullable(nullable));
        }
        Some(column)
    }

    fn blob_size(&self, blob: &Arc<dyn PhysicalExpr>) -> Option<ScanColumn> {
        let ScanColumn { path, field } =
            self.columns.get(blob.downcast_ref::<Column>()?.index())?;
        let [name] = path.as_slice() else {
            return None;
        };
        let size = Field::new(format!("octet_length({name})"), DataType::Int64, true);
        (field.is_blob() && *field.data_type() == DataType::LargeBinary).then(|| ScanColumn {
            path: vec![name.clone(), BLOB_SIZE.to_owned()],
            field: Arc::new(size),
        })
    }
}

/// `expr` with each column replaced by what `replacement` makes of its index.
pub(super) fn replace_columns(
    expr: &Arc<dyn PhysicalExpr>,
    mut replacement: impl FnMut(usize) -> Result<Arc<dyn PhysicalExpr>>,
) -> Result<Arc<dyn PhysicalExpr>> {
    let replaced = Arc::clone(expr).transform_up(|expr| {
        Ok(match expr.downcast_ref::<Column>() {
            Some(column) => Transformed::yes(replacement(column.index())?),
            None => Transformed::no(expr),
        })
    })?;
    Ok(replaced.data)
}

/// The indexes of the columns in `expr`, in order.
pub(super) fn columns_of(expr: &Arc<dyn PhysicalExpr>) -> Vec<usize> {
    let columns = datafusion::physical_expr::utils::collect_columns(expr);
    let mut columns: Vec<_> = columns.iter().map(Column::index).collect();
    columns.sort_unstable();
    columns.dedup();
    columns
}
