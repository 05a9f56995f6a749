//! Turns a stored view into a table. Its text is planned for each statement, in a session of its own
//! that sees only what the view's catalog stores.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, OnceLock, Weak};

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{CatalogProviderList, MemoryCatalogProviderList, Session, TableProvider};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use parking_lot::{Mutex, RwLock};

use super::schema::{LanceSchema, Mounted};
use super::stored::{Pending, TableId};
use super::view_files::StoredView;
use super::{Shared, list, shared};
use crate::forward::forward_async;

const MAX_NESTED_VIEWS: usize = 32;

/// Plans a view in the session that [`Planner::scope`] made for it.
pub(crate) type PlanView = fn(SessionState, StoredView) -> Pending<'static, Arc<dyn TableProvider>>;

/// A schema is not told which session asks for a table, so it keeps the one that it belongs to.
#[derive(Debug, Default)]
pub(super) struct Planner {
    session: Mutex<Weak<RwLock<SessionState>>>,
    plan: OnceLock<PlanView>,
}

/// Has the persistent views of `context` planned by `plan`, with its functions and settings.
pub(crate) fn plan_views_with(context: &SessionContext, plan: PlanView) {
    let planner = Arc::clone(&shared(&context.state_ref().read()).planner);
    planner.plan.get_or_init(|| plan);
    let mut session = planner.session.lock();
    if session.strong_count() == 0 {
        *session = context.state_weak_ref();
    }
}

/// If `state` plans a persistent view: text that is equal only where names mean the same tables.
pub(crate) fn view_scope(state: &SessionState) -> Option<String> {
    shared(state).view_scope.clone()
}

impl Planner {
    pub(super) async fn plan(
        &self,
        mounted: &Mounted,
        id: TableId<'_>,
        view: StoredView,
    ) -> Result<Arc<dyn TableProvider>> {
        let session = self.session.lock().upgrade();
        let (Some(session), Some(plan)) = (session, self.plan.get()) else {
            return plan_err!("its session has ended");
        };
        let state = session.read().clone();
        plan(Self::scope(state, mounted, id, &view)?, view).await
    }

    /// `state` with no catalog but that of the view, under the names that its author used.
    fn scope(
        mut state: SessionState,
        mounted: &Mounted,
        id: TableId<'_>,
        view: &StoredView,
    ) -> Result<SessionState> {
        let mut within = mounted.within.clone();
        let own = (id.schema.map(str::to_owned), id.name.to_owned());
        if within.contains(&own) {
            return plan_err!("it reads itself");
        }
        if within.len() >= MAX_NESTED_VIEWS {
            return plan_err!("more than {MAX_NESTED_VIEWS} persistent views read one another");
        }
        within.push(own);

        let (header, outer) = (&view.header, shared(&state));
        let place = format!("{:?}", mounted.catalog);
        let meaning = (place, &header.catalog, &header.root, &header.default_schema);
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let config = state.config_mut();
        config.set_extension(Arc::new(Shared {
            string_views: Arc::clone(&outer.string_views),
            planner: Arc::clone(&outer.planner),
            view_scope: Some(format!("{:016x}", hasher.hash_one(meaning))),
            ..Shared::default()
        }));
        let names = &mut config.options_mut().catalog;
        names.default_catalog = header.catalog.clone();
        names.default_schema = header.default_schema.clone();
        names.information_schema = false;
        state.mark_start_execution();
        let empty: Arc<dyn CatalogProviderList> = Arc::new(MemoryCatalogProviderList::new());
        state.register_catalog_list(empty);
        list::install(&mut state);
        let root = LanceSchema::root(Mounted {
            catalog_name: header.catalog.clone(),
            root_name: header.root.clone(),
            paths: None,
            within,
            ..mounted.clone()
        });
        list::attach_root(&state, &root)?;
        Ok(state)
    }
}

/// A view that cannot be planned, say because its table is gone. It fails the statements that read
/// it, and not those that list every table's columns.
#[derive(Debug)]
pub(super) struct BrokenView {
    reason: String,
    sql: Option<String>,
}

impl BrokenView {
    pub(super) fn new(id: TableId<'_>, sql: Option<String>, error: &DataFusionError) -> Self {
        let cause = match error.find_root() {
            DataFusionError::Plan(message) | DataFusionError::Execution(message) => message.clone(),
            _ => error.strip_backtrace(),
        };
        let reason = format!("view '{id}' cannot be read: {cause}");
        Self { reason, sql }
    }

    fn error(&self) -> DataFusionError {
        plan_datafusion_err!("{}", self.reason)
    }

    async fn refuse_scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Err(self.error())
    }
}

/// Fails if `table` is a persistent view that cannot be planned.
pub(crate) fn check_view(table: &dyn TableProvider) -> Result<()> {
    let broken = table.downcast_ref::<BrokenView>();
    broken.map_or(Ok(()), |view| Err(view.error()))
}

impl TableProvider for BrokenView {
    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::empty())
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.sql.as_deref()
    }

    forward_async!(BrokenView::refuse_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}
