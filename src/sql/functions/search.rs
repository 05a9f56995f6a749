//! The three table functions that search.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use futures::FutureExt;

use super::arguments::Arguments;
use super::session_state;
use crate::error::without_credentials;
use crate::search::TextOptions;
use crate::{LanceTableProvider, Search, catalog};

const FOR_ALL: &[&str] = &["prefilter", "fast_search", "fragments"];
const FOR_VECTORS: &[&str] = &[
    "distance_type",
    "nprobes",
    "refine_factor",
    "use_index",
    "ef",
    "lower_bound",
    "upper_bound",
];
const FOR_TEXT: &[&str] = &["phrase", "slop", "operator", "fuzziness", "boosts", "json"];

/// The tables that a statement searches, by the text that names them. `lance_sql` opens them
/// before planning starts, because a table function is synchronous.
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

    pub(super) fn bind(self, given: &[Expr]) -> Result<Arguments> {
        let (positional, more): (&[_], &[&[_]]) = match self {
            Self::Vector => (&["table", "column", "query", "k"], &[FOR_VECTORS]),
            Self::Text => (&["table", "column", "query", "k"], &[FOR_TEXT]),
            Self::Hybrid => (
                &[
                    "table",
                    "vector_column",
                    "vector",
                    "text_column",
                    "query",
                    "k",
                ],
                &[FOR_VECTORS, FOR_TEXT, &["alpha", "oversample_factor"]],
            ),
        };
        let parameters = [positional, FOR_ALL, &more.concat()].concat();
        Arguments::bind(self.name(), &parameters, positional.len(), given)
    }

    pub(super) fn search(self, given: &Arguments) -> Result<Search> {
        fn set<T>(search: Search, value: Option<T>, with: fn(Search, T) -> Search) -> Search {
            value.into_iter().fold(search, with)
        }
        let text = |name| given.required_text(name);
        let mut search = match self {
            Self::Vector => Search::vectors(&text("column")?, &given.required_vectors("query")?),
            Self::Text => text_search(given, "column")?,
            Self::Hybrid => text_search(given, "text_column")?
                .with_vectors(&text("vector_column")?, &given.required_vectors("vector")?),
        };
        search.ef = given.count("ef")?;
        search.lower_bound = given.number("lower_bound")?;
        search.upper_bound = given.number("upper_bound")?;
        search.alpha = given.number("alpha")?;
        search.oversample_factor = given.count("oversample_factor")?;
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

/// `columns` is the parameter that names the searched columns.
fn text_search(given: &Arguments, columns: &str) -> Result<Search> {
    let (column, other_columns) = given.required_names(columns)?;
    let mut search = Search::text(&column, &given.required_text("query")?);
    search.text_options = TextOptions {
        other_columns,
        boosts: given.numbers("boosts")?,
        phrase: given.flag("phrase")?.unwrap_or(false),
        slop: given.count("slop")?,
        operator: given.text("operator")?,
        fuzziness: given.count("fuzziness")?,
        json: given.flag("json")?.unwrap_or(false),
    };
    Ok(search)
}

impl TableFunctionImpl for SearchFunction {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let given = self.bind(call.exprs())?;
        let (name, mut search) = (given.required_text("table")?, self.search(&given)?);
        let state = session_state(call.session()).ok();
        let shown = state.map(|state| catalog::name_from_text(state, &without_credentials(&name)));
        search.table_name = shown.map(|name| name.to_quoted_string());
        let mut table = searched(call.session(), &name)?;
        if let Some(mut ids) = given.ids("fragments")? {
            if let Some(own) = table.source().fragments() {
                ids.retain(|id| u32::try_from(*id).is_ok_and(|id| own.contains(id)));
            }
            table = table.with_fragments(ids);
        }
        table.search(search)
    }
}

pub(super) fn searched(session: &dyn Session, name: &str) -> Result<LanceTableProvider> {
    let opened = session.config().get_extension::<SearchedTables>();
    if let Some(table) = opened.as_ref().and_then(|tables| tables.0.get(name)) {
        return Ok(table.clone());
    }
    // The lookup of a registered provider does no I/O, so its future is ready at once.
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
