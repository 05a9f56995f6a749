//! A Lance dataset as a DataFusion table.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_plan::ExecutionPlan;
use lance::Dataset;
use roaring::RoaringBitmap;

use crate::dataset::{self, SystemColumn, Table, TableVersion};
use crate::error::without_credentials;
use crate::forward::forward_async;
use crate::options::LanceOptions;
use crate::scan::{LanceScanExec, ScanCaches, ScanPlan, ScanSpec, ScanTasks, can_push_down};
use crate::{dml, stats, write};

type Plan = Arc<dyn ExecutionPlan>;

/// A Lance dataset as a table: register it, then `SELECT` from it and `INSERT` into it.
///
/// It follows the dataset's latest version unless it is pinned with [`Self::at_version`], and one
/// query sees one version. It keeps the columns that it was made with. Clones share their caches.
#[derive(Clone)]
pub struct LanceTableProvider {
    table: Table,
    /// The table's columns, then `system_columns`.
    schema: SchemaRef,
    system_columns: Vec<SystemColumn>,
    options: Option<LanceOptions>,
    fragments: Option<Arc<RoaringBitmap>>,
    caches: Arc<ScanCaches>,
}

impl LanceTableProvider {
    /// Opens the dataset at a local path or an object store's URL.
    pub async fn open(uri: &str) -> Result<Self> {
        Self::try_new(dataset::open(uri, &HashMap::new(), None).await?)
    }

    /// Takes an open dataset, with its store, credentials and commit handler. The table follows the
    /// latest version whichever one `dataset` has checked out.
    pub fn try_new(dataset: Arc<Dataset>) -> Result<Self> {
        let table = Table::new(dataset, false, LanceOptions::default().string_views);
        Ok(Self {
            schema: Arc::clone(table.schema()),
            table,
            system_columns: Vec::new(),
            options: None,
            fragments: None,
            caches: Arc::default(),
        })
    }

    /// The table at `version`, with the columns that it has there. A pinned table is read-only.
    pub async fn at_version(self, version: TableVersion) -> Result<Self> {
        let table = self.table.at_version(version).await?;
        Ok(self.with_table(table))
    }

    /// Uses `options` in place of the session's.
    #[must_use]
    pub fn with_options(self, options: LanceOptions) -> Self {
        let table = self.table.clone().with_string_views(options.string_views);
        Self {
            options: Some(options),
            ..self
        }
        .with_table(table)
    }

    /// Adds columns that Lance computes, after the table's own: any of `_rowid`, `_rowaddr`,
    /// `_row_created_at_version` and `_row_last_updated_at_version`.
    pub fn with_system_columns(mut self, names: &[&str]) -> Result<Self> {
        for name in names {
            let column = SystemColumn::named(name).ok_or_else(|| {
                let known = SystemColumn::ALL.map(SystemColumn::name).join(", ");
                plan_datafusion_err!("\"{name}\" is not a system column; those are {known}")
            })?;
            if self.table.schema().index_of(name).is_ok() {
                return plan_err!("the table has its own column \"{name}\"");
            }
            if !self.system_columns.contains(&column) {
                self.system_columns.push(column);
            }
        }
        let table = self.table.clone();
        Ok(self.with_table(table))
    }

    /// Scans only the fragments with these ids. Pin the table too: a later version may lack them.
    /// `TRUNCATE` and `INSERT OVERWRITE` scan nothing, so they still empty the whole table.
    #[must_use]
    pub fn with_fragments(self, ids: impl IntoIterator<Item = u64>) -> Self {
        let ids = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
        Self {
            fragments: Some(Arc::new(ids.collect())),
            ..self
        }
    }

    /// The version that a query would see now.
    pub async fn dataset(&self) -> Result<Arc<Dataset>> {
        self.table.latest().await
    }

    /// Stores statistics for the data files that lack them, and returns how many files it read.
    /// It makes no new version.
    pub async fn analyze(&self) -> Result<usize> {
        stats::analyze(&self.table.latest().await?).await
    }

    /// What a scan with these arguments would read, found without opening a data file.
    pub async fn scan_tasks(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<ScanTasks> {
        // No optimizer has seen these filters.
        let schema = Arc::new(DFSchema::try_from(Arc::clone(&self.schema))?);
        let context = SimplifyContext::builder()
            .with_schema(Arc::clone(&schema))
            .with_config_options(Arc::new(session.config_options().clone()))
            .with_query_execution_start_time(session.execution_props().query_execution_start_time);
        let simplifier = ExprSimplifier::new(context.build());
        let usable = filters.iter().filter(|filter| can_push_down(filter));
        let usable = usable.map(|filter| {
            simplifier.simplify(simplifier.coerce(unnormalize_col(filter.clone()), &schema)?)
        });
        let usable = usable.collect::<Result<Vec<_>>>()?;
        let limit = limit.filter(|_| usable.len() == filters.len());
        ScanTasks::of(&self.plan(session, projection, &usable, limit).await?).await
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }

    pub(crate) fn caches(&self) -> &Arc<ScanCaches> {
        &self.caches
    }

    pub(crate) fn fragments(&self) -> Option<&RoaringBitmap> {
        self.fragments.as_deref()
    }

    /// This table's own options, or else the session's.
    pub(crate) fn options(&self, session: &dyn Session) -> LanceOptions {
        self.options
            .clone()
            .unwrap_or_else(|| LanceOptions::of(session.config_options()))
    }

    /// What was given to [`Self::with_options`].
    pub(crate) fn own_options(&self) -> Option<&LanceOptions> {
        self.options.as_ref()
    }

    pub(crate) fn with_string_views(self, string_views: bool) -> Self {
        let table = self.table.clone().with_string_views(string_views);
        self.with_table(table)
    }

    fn with_table(self, table: Table) -> Self {
        let stored = table.schema();
        let system = self
            .system_columns
            .iter()
            .map(|column| Arc::new(column.field()));
        let fields: Vec<_> = stored.fields().iter().cloned().chain(system).collect();
        let schema = Arc::new(Schema::new_with_metadata(fields, stored.metadata().clone()));
        Self {
            table,
            schema,
            ..self
        }
    }

    async fn plan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<ScanPlan> {
        let spec = ScanSpec::new(
            session,
            &self.schema,
            projection,
            filters,
            limit,
            self.options(session),
        )?;
        let dataset = self.table.snapshot(session).await?;
        let mut plan = ScanPlan::new(
            dataset,
            Arc::clone(&self.caches),
            spec,
            filters,
            self.fragments(),
        )
        .await?;
        plan.is_pinned = self.table.is_pinned();
        Ok(plan)
    }
}

/// A `Dataset` prints its store's options, which may hold credentials.
impl fmt::Debug for LanceTableProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanceTableProvider")
            .field("uri", &without_credentials(self.table.uri()))
            .field("pinned", &self.table.is_pinned())
            .finish_non_exhaustive()
    }
}

impl TableProvider for LanceTableProvider {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Exact, Unsupported};
        Ok(filters
            .iter()
            .map(|filter| {
                if can_push_down(filter) {
                    Exact
                } else {
                    Unsupported
                }
            })
            .collect())
    }

    forward_async!(LanceTableProvider::plan_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Plan>);

    forward_async!(LanceTableProvider::plan_insert as insert_into<'a>(
        session: &'a dyn Session,
        input: Plan,
        operation: InsertOp,
    ) -> Result<Plan>);

    forward_async!(LanceTableProvider::refuse_delete as delete_from<'a>(
        session: &'a dyn Session,
        filters: Vec<Expr>,
    ) -> Result<Plan>);

    forward_async!(LanceTableProvider::refuse_update as update<'a>(
        session: &'a dyn Session,
        assignments: Vec<(String, Expr)>,
        filters: Vec<Expr>,
    ) -> Result<Plan>);

    forward_async!(LanceTableProvider::plan_truncate as truncate<'a>(
        session: &'a dyn Session,
    ) -> Result<Plan>);
}

impl LanceTableProvider {
    async fn plan_scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let plan = self.plan(session, projection, filters, limit).await?;
        Ok(Arc::new(LanceScanExec::new(plan, session.config_options())))
    }

    async fn plan_insert(
        &self,
        session: &dyn Session,
        input: Plan,
        operation: InsertOp,
    ) -> Result<Plan> {
        if operation == InsertOp::Replace {
            return dml::plan_replace(session, self, input).await;
        }
        let (options, overwrite) = (self.options(session), operation == InsertOp::Overwrite);
        write::plan_insert(session, &self.table, &options, input, overwrite).await
    }

    async fn refuse_delete(&self, _: &dyn Session, _: Vec<Expr>) -> Result<Plan> {
        Err(dml::not_installed("DELETE"))
    }

    async fn refuse_update(
        &self,
        _: &dyn Session,
        _: Vec<(String, Expr)>,
        _: Vec<Expr>,
    ) -> Result<Plan> {
        Err(dml::not_installed("UPDATE"))
    }

    async fn plan_truncate(&self, session: &dyn Session) -> Result<Plan> {
        dml::plan_truncate(session, &self.table, &self.options(session)).await
    }
}
