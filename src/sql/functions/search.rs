//! A search as a table, and the three functions that make one.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Column, TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::FutureExt;
use lance_core::ROW_ID;

use super::arguments::Arguments;
use super::session_state;
use crate::error::without_credentials;
use crate::forward::forward_async;
use crate::search::SearchExec;
use crate::{LanceTableProvider, Search, catalog};

/// The tables that a statement searches, by the text that names them. `lance_sql` opens them
/// before planning starts, because a table function cannot wait.
#[derive(Debug, Default)]
pub(in crate::sql) struct SearchedTables(pub(in crate::sql) HashMap<String, LanceTableProvider>);

#[derive(Clone, Copy, Debug)]
pub(super) enum SearchFunction {
    Vector,
    Text,
    Hybrid,
}

impl SearchFunction {
    pub(super) const ALL: [Self; 3] = [Self::Vector, Self::Text, Self::Hybrid];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Vector => "lance_vector_search",
            Self::Text => "lance_fts",
            Self::Hybrid => "lance_hybrid_search",
        }
    }

    fn bind(self, given: &[Expr]) -> Result<Arguments> {
        let for_vectors = ["distance_type", "nprobes", "refine_factor", "use_index"].as_slice();
        let (positional, more): (&[_], _) = match self {
            Self::Vector => (&["table", "column", "query", "k"], for_vectors),
            Self::Text => (&["table", "column", "query", "k"], &[]),
            Self::Hybrid => (
                &[
                    "table",
                    "vector_column",
                    "vector",
                    "text_column",
                    "query",
                    "k",
                ],
                for_vectors,
            ),
        };
        let parameters = [positional, &["prefilter", "fast_search", "fragments"], more].concat();
        Arguments::bind(self.name(), &parameters, positional.len(), given)
    }

    fn search(self, given: &Arguments) -> Result<Search> {
        fn set<T>(search: Search, value: Option<T>, with: fn(Search, T) -> Search) -> Search {
            value.into_iter().fold(search, with)
        }
        let text = |name| given.required_text(name);
        let mut search = match self {
            Self::Vector => Search::vector(&text("column")?, given.required_vector("query")?),
            Self::Text => Search::text(&text("column")?, &text("query")?),
            Self::Hybrid => Search::hybrid(
                &text("vector_column")?,
                given.required_vector("vector")?,
                &text("text_column")?,
                &text("query")?,
            ),
        };
        search = set(search, given.count("k")?, Search::with_k);
        search = set(search, given.flag("prefilter")?, Search::with_prefilter);
        search = set(search, given.flag("fast_search")?, Search::with_fast_search);
        search = set(
            search,
            given.text("distance_type")?.as_deref(),
            Search::with_distance_type,
        );
        search = set(search, given.count("nprobes")?, Search::with_nprobes);
        search = set(
            search,
            given.count("refine_factor")?,
            Search::with_refine_factor,
        );
        Ok(set(
            search,
            given.flag("use_index")?,
            Search::with_use_index,
        ))
    }
}

impl TableFunctionImpl for SearchFunction {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let given = self.bind(call.exprs())?;
        let (name, search) = (given.required_text("table")?, self.search(&given)?);
        let mut table = searched(call.session(), &name)?;
        if let Some(mut ids) = given.ids("fragments")? {
            if let Some(own) = table.fragments() {
                ids.retain(|id| u32::try_from(*id).is_ok_and(|id| own.contains(id)));
            }
            table = table.with_fragments(ids);
        }
        table.search(search)
    }
}

fn searched(session: &dyn Session, name: &str) -> Result<LanceTableProvider> {
    let opened = session.config().get_extension::<SearchedTables>();
    if let Some(table) = opened.as_ref().and_then(|tables| tables.0.get(name)) {
        return Ok(table.clone());
    }
    // A registered provider is found without waiting.
    let state = session_state(session)?;
    let reference = catalog::name_from_text(state, name);
    let found = catalog::is_registered(state, &reference)
        .then(|| catalog::table(state, &reference).now_or_never());
    found.flatten().unwrap_or_else(|| {
        plan_err!(
            "'{}' is not a registered table. To search a path or a table of a folder, give its name as a plain string and run the query through `lance_sql`",
            without_credentials(name)
        )
    })
}

impl LanceTableProvider {
    /// The result of `search` as a table: this table's columns, then the scores, best row first.
    ///
    /// The search covers the version and the [fragments](Self::with_fragments) that this provider
    /// reads. A filter on the result applies before the best rows are chosen, and for that the
    /// session needs [`install_lance`](crate::SessionContextExt::install_lance).
    pub fn search(&self, search: Search) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(SearchTable::try_new(self.clone(), search)?))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct SearchTable {
    pub(crate) table: LanceTableProvider,
    pub(crate) search: Search,
    /// Whether the prefilter is settled: it is the filters of this table's scan, and no others.
    pub(crate) is_bound: bool,
    schema: SchemaRef,
}

impl SearchTable {
    pub(crate) fn try_new(table: LanceTableProvider, search: Search) -> Result<Self> {
        search.check(table.table().opened().schema())?;
        let fields = [table.schema().fields().to_vec(), search.score_fields()].concat();
        let is_bound = !search.prefilters();
        Ok(Self {
            table,
            search,
            is_bound,
            schema: Arc::new(Schema::new(fields)),
        })
    }

    /// Whether `column` belongs to the table, and so has a value before the search.
    pub(super) fn is_stored(&self, column: &Column) -> bool {
        self.table.schema().fields().find(&column.name).is_some()
    }

    async fn plan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let dataset = self.table.table().snapshot(session).await?;
        self.search.check(dataset.schema())?;
        let schema = match projection {
            Some(columns) => Arc::new(self.schema.project(columns)?),
            None => self.schema(),
        };
        let prefilter = self.plan_prefilter(session, filters).await?;
        let (caches, search) = (Arc::clone(self.table.caches()), self.search.clone());
        let node = SearchExec::new(dataset, caches, search, schema, prefilter);
        Ok(Arc::new(node))
    }

    /// Scans for the ids of the rows that may be found, unless all may.
    async fn plan_prefilter(
        &self,
        session: &dyn Session,
        filters: &[Expr],
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        if filters.is_empty() && self.table.fragments().is_none() {
            return Ok(None);
        }
        let table =
            provider_as_source(Arc::new(self.table.clone().with_system_columns(&[ROW_ID])?));

        let mut rows = LogicalPlanBuilder::scan(TableReference::bare("searched"), table, None)?;
        if let Some(filter) = conjunction(filters.iter().cloned()) {
            rows = rows.filter(filter)?;
        }
        let rows = rows.project([Column::from_name(ROW_ID)])?.build()?;
        session.create_physical_plan(&rows).await.map(Some)
    }
}

impl TableProvider for SearchTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    // What the optimizer offers includes conditions that it derived from joins.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let is_prefilter = |filter: &&Expr| {
            filter
                .column_refs()
                .iter()
                .all(|column| self.is_stored(column))
        };
        if !self.is_bound && filters.iter().any(is_prefilter) {
            return plan_err!(
                "filtering a search needs the plugin: call `install_lance` on the session"
            );
        }
        Ok(vec![
            TableProviderFilterPushDown::Unsupported;
            filters.len()
        ])
    }

    forward_async!(SearchTable::plan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}
