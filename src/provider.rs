//! A Lance dataset as a DataFusion table.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::plan_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use lance::Dataset;

use crate::forward::forward_async;
use crate::options::LanceOptions;
use crate::scan::{ScanSource, ScanTasks};
use crate::search::{Search, SearchTable};
use crate::table::{Table, TableVersion, stores};
use crate::{physical_plan, stats};

type Plan = Arc<dyn ExecutionPlan>;

/// A Lance dataset as a table: register it, then `SELECT` from it and `INSERT` into it.
///
/// It follows the dataset's latest version unless it is pinned with [`Self::at_version`], and one
/// query sees one version. It keeps the columns that it was made with. Clones share their caches.
#[derive(Clone)]
pub struct LanceTableProvider(ScanSource);

impl LanceTableProvider {
    /// Opens the dataset at a local path or an object store's URL.
    pub async fn open(uri: &str) -> Result<Self> {
        Self::open_with_storage_options(uri, &HashMap::new()).await
    }

    /// Like [`open`](Self::open), with options for the object store, such as `aws_region` and
    /// `aws_endpoint`. They come before the environment's.
    pub async fn open_with_storage_options(
        uri: &str,
        storage_options: &HashMap<String, String>,
    ) -> Result<Self> {
        Self::try_new(stores::open(uri, storage_options, None).await?)
    }

    /// Takes an open dataset, with its store, credentials and commit handler. The table follows the
    /// latest version whichever one `dataset` has checked out.
    pub fn try_new(dataset: Arc<Dataset>) -> Result<Self> {
        Ok(Self(ScanSource::new(dataset)))
    }

    /// The table at `version`, with the columns that it has there. A pinned table is read-only.
    pub async fn at_version(self, version: TableVersion) -> Result<Self> {
        self.0.at_version(version).await.map(Self)
    }

    /// Uses `options` in place of the session's.
    #[must_use]
    pub fn with_options(self, options: LanceOptions) -> Self {
        Self(self.0.with_options(options))
    }

    /// Adds columns that Lance computes, after the table's own: any of `_rowid`, `_rowaddr`,
    /// `_row_created_at_version` and `_row_last_updated_at_version`.
    pub fn with_system_columns(self, names: &[&str]) -> Result<Self> {
        self.0.with_system_columns(names).map(Self)
    }

    /// Scans only the fragments with these ids. Pin the table too: a later version may lack them.
    /// `TRUNCATE` and `INSERT OVERWRITE` scan nothing, so they still empty the whole table.
    #[must_use]
    pub fn with_fragments(self, ids: impl IntoIterator<Item = u64>) -> Self {
        Self(self.0.with_fragments(ids))
    }

    /// The version that a query would see now.
    pub async fn dataset(&self) -> Result<Arc<Dataset>> {
        self.table().latest().await
    }

    /// Stores statistics for the data files that lack them, and returns how many files it read.
    /// It makes no new version.
    pub async fn analyze(&self) -> Result<usize> {
        stats::analyze(&self.table().latest().await?).await
    }

    /// What a scan with these arguments would read, found without opening a data file.
    pub async fn scan_tasks(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<ScanTasks> {
        self.0.scan_tasks(session, projection, filters, limit).await
    }

    /// The result of `search` as a table: this table's columns, then the scores, best row first.
    ///
    /// The search covers the version and the [fragments](Self::with_fragments) that this provider
    /// reads. A filter on the result applies before the best rows are chosen, and for that the
    /// session needs [`install_lance`](crate::SessionContextExt::install_lance).
    pub fn search(&self, search: Search) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(SearchTable::try_new(self.0.clone(), search)?))
    }

    /// A table that a catalog found in a folder or by its path.
    pub(crate) fn in_folder(dataset: Arc<Dataset>) -> Self {
        Self(ScanSource::new(dataset).in_folder())
    }

    pub(crate) async fn branch(&self, name: &str) -> Result<Self> {
        Box::pin(self.0.branch(name)).await.map(Self)
    }

    pub(crate) fn source(&self) -> &ScanSource {
        &self.0
    }

    pub(crate) fn table(&self) -> &Table {
        self.0.table()
    }

    pub(crate) fn with_string_views(self, string_views: bool) -> Self {
        Self(self.0.with_string_views(string_views))
    }
}

impl fmt::Debug for LanceTableProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TableProvider for LanceTableProvider {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        self.0.supports_filters_pushdown(filters)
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
        self.0.plan_scan(session, projection, filters, limit).await
    }

    async fn plan_insert(
        &self,
        session: &dyn Session,
        input: Plan,
        operation: InsertOp,
    ) -> Result<Plan> {
        self.plan_load(session, &[], input, operation).await
    }

    /// An insert that also adds `new_columns` to the table.
    pub(crate) async fn plan_load(
        &self,
        session: &dyn Session,
        new_columns: &[FieldRef],
        input: Plan,
        operation: InsertOp,
    ) -> Result<Plan> {
        if operation == InsertOp::Replace {
            return physical_plan::plan_replace(session, &self.0, new_columns, input).await;
        }
        let (options, overwrite) = (self.0.options(session), operation == InsertOp::Overwrite);
        physical_plan::plan_insert(
            session,
            self.table(),
            &options,
            new_columns,
            input,
            overwrite,
        )
        .await
    }

    async fn refuse_delete(&self, session: &dyn Session, _: Vec<Expr>) -> Result<Plan> {
        Err(not_installed(session, "DELETE"))
    }

    async fn refuse_update(
        &self,
        session: &dyn Session,
        _: Vec<(String, Expr)>,
        _: Vec<Expr>,
    ) -> Result<Plan> {
        Err(not_installed(session, "UPDATE"))
    }

    async fn plan_truncate(&self, session: &dyn Session) -> Result<Plan> {
        physical_plan::plan_truncate(session, self.table(), &self.0.options(session)).await
    }
}

/// The error of the provider's own hooks, which are reached only without the rewrite in `dml`.
fn not_installed(session: &dyn Session, statement: &str) -> DataFusionError {
    if session.config_options().optimizer.max_passes == 0 {
        return plan_datafusion_err!(
            "{statement} on a Lance table needs the optimizer, which datafusion.optimizer.max_passes = 0 turns off"
        );
    }
    plan_datafusion_err!(
        "{statement} on a Lance table needs `install_lance()` on the session: without it DataFusion \
         does not pass on the whole WHERE clause, and the wrong rows could change"
    )
}
