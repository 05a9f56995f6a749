//! A table as queries read it. The public provider wraps it and adds the writes, and the layers in
//! between run their own queries on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, plan_datafusion_err, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_plan::ExecutionPlan;
use lance::Dataset;
use lance::dataset::refs::MAIN_BRANCH;
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use super::exec::LanceScanExec;
use super::plan::{ScanCaches, ScanPlan};
use super::spec::{ScanSpec, can_push_down};
use super::tasks::ScanTasks;
use crate::error::{At, without_credentials};
use crate::forward::forward_async;
use crate::options::LanceOptions;
use crate::table::{SystemColumn, Table, TableIdentity, TableVersion, stores};

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Clone)]
pub(crate) struct ScanSource {
    table: Table,
    /// The table's columns, then `system_columns`.
    schema: SchemaRef,
    system_columns: Vec<SystemColumn>,
    options: Option<LanceOptions>,
    fragments: Option<Arc<RoaringBitmap>>,
    caches: Arc<Mutex<(TableIdentity, Arc<ScanCaches>)>>,
    /// Kept open for their caches, and so that a query sees one version of each.
    branches: Arc<Mutex<HashMap<String, Self>>>,
}

impl ScanSource {
    pub(crate) fn new(dataset: Arc<Dataset>) -> Self {
        let table = Table::new(dataset, LanceOptions::default().string_views);
        Self {
            schema: Arc::clone(table.schema()),
            caches: Arc::new(Mutex::new((table.identity(), Arc::default()))),
            table,
            system_columns: Vec::new(),
            options: None,
            fragments: None,
            branches: Arc::default(),
        }
    }

    pub(crate) async fn at_version(self, version: TableVersion) -> Result<Self> {
        let table = self.table.at_version(version).await?;
        Ok(self.with_table(table))
    }

    /// The branch `name` of this table, with the columns that it has now.
    pub(crate) async fn branch(&self, name: &str) -> Result<Self> {
        let known = self.branches.lock().get(name).cloned();
        if let Err(error) = self.table.check_branch(name).await {
            self.branches.lock().remove(name);
            return Err(error);
        }
        let dataset = self.table.opened();
        let branch = match known {
            _ if name == dataset.manifest.branch.as_deref().unwrap_or(MAIN_BRANCH) => {
                return Ok(self.clone());
            }
            Some(branch) => branch,
            None => {
                // It shares the table's session, which may have seen an earlier branch of this name.
                stores::clear_cache(dataset).await;
                let found = Box::pin(dataset.checkout_branch(name)).await;
                let found = Self::new(Arc::new(found.at(dataset.uri())?)).in_folder();
                let mut branches = self.branches.lock();
                branches.entry(name.to_owned()).or_insert(found).clone()
            }
        };
        if let Some(reason) = self.table.read_only_reason() {
            branch.table.forbid_writes(reason);
        }
        let options = self.options.clone();
        let branch = Self { options, ..branch }.at_version(TableVersion::Latest);
        Ok((branch.await?).with_string_views(self.table.has_string_views()))
    }

    /// The same source at `dataset`, a version of its table that the caller has open.
    pub(crate) fn pinned_to(&self, dataset: &Arc<Dataset>) -> Self {
        self.clone().with_table(self.table.pinned_to(dataset))
    }

    pub(crate) fn in_folder(self) -> Self {
        let table = self.table.clone().in_folder();
        Self { table, ..self }
    }

    /// Runs `SELECT columns FROM self WHERE filter`.
    pub(crate) async fn query(
        self,
        state: &SessionState,
        columns: Vec<Expr>,
        filter: Option<Expr>,
    ) -> Result<SendableRecordBatchStream> {
        let mut rows =
            LogicalPlanBuilder::scan("stored", provider_as_source(Arc::new(self)), None)?;
        if let Some(filter) = filter {
            rows = rows.filter(filter)?;
        }
        let frame = DataFrame::new(state.clone(), rows.project(columns)?.build()?);
        Box::pin(frame.execute_stream()).await
    }

    pub(crate) fn with_options(self, options: LanceOptions) -> Self {
        let table = self.table.clone().with_string_views(options.string_views);
        Self {
            options: Some(options),
            ..self
        }
        .with_table(table)
    }

    pub(crate) fn with_system_columns(mut self, names: &[&str]) -> Result<Self> {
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

    pub(crate) fn with_fragments(self, ids: impl IntoIterator<Item = u64>) -> Self {
        let ids = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
        Self {
            fragments: Some(Arc::new(ids.collect())),
            ..self
        }
    }

    pub(crate) async fn scan_tasks(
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

    /// The caches for the table with this `identity`. Those of an earlier table are dropped.
    pub(crate) fn caches(&self, identity: TableIdentity) -> Arc<ScanCaches> {
        let mut caches = self.caches.lock();
        if caches.0 != identity {
            *caches = (identity, Arc::default());
        }
        Arc::clone(&caches.1)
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

    pub(super) async fn plan(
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
        let (snapshot, guard) = self.table.snapshot(session).await?;
        let mut plan = ScanPlan::new(
            snapshot.dataset,
            self.caches(snapshot.identity),
            spec,
            filters,
            self.fragments(),
        )
        .await?;
        plan.is_pinned = self.table.is_pinned();
        plan.query = guard;
        plan.logical_filters = filters.into();
        Ok(plan)
    }

    pub(crate) async fn plan_scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let plan = self.plan(session, projection, filters, limit).await?;
        Ok(Arc::new(LanceScanExec::for_session(plan, session)))
    }
}

/// A `Dataset` prints its store's options, which may hold credentials.
impl fmt::Debug for ScanSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanceTableProvider")
            .field("uri", &without_credentials(self.table.uri()))
            .field("pinned", &self.table.is_pinned())
            .finish_non_exhaustive()
    }
}

impl TableProvider for ScanSource {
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

    forward_async!(ScanSource::plan_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Plan>);
}
