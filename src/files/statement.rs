//! Opens the files that one statement names, once each.
//!
//! DataFusion asks the catalog for `FROM 'path'`. Its planner is synchronous, so the calls of
//! `read_csv` and the others are opened before planning starts.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::catalog::{DynamicFileCatalog, TableProvider, UrlTableFactory};
use datafusion::common::{TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::{
    FunctionArg, ObjectName, TableFactor, TableFunctionArgs, Visit, Visitor,
};
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::FileTables;
use super::blobs::BlobTable;
use super::format::Format;
use super::open::Request;
use super::options::{FUNCTIONS, Function, Options};
use super::paths::{self, Source};
use super::table::FileTable;
use crate::forward::forward_async;
use crate::table::stores;
use crate::{LanceTableProvider, catalog};

type Call = (Function, Vec<FunctionArg>);

/// Lets one statement's `state` resolve paths to files, if [`FileTables`] is installed.
pub(crate) fn enable(mut state: SessionState) -> Result<SessionState> {
    let Some(tables) = state.config().get_extension::<FileTables>() else {
        return Ok(state);
    };
    let files = Arc::new(StatementFiles {
        state: state.clone(),
        tables,
        quoted: Mutex::default(),
        paths: Mutex::default(),
        calls: Mutex::default(),
    });
    let catalogs = Arc::clone(state.catalog_list());
    let catalogs = DynamicFileCatalog::new(catalogs, Arc::clone(&files) as _);
    state.register_catalog_list(Arc::new(catalogs));
    state.register_relation_planner(Arc::clone(&files) as _)?;
    state.config_mut().set_extension(files);
    Ok(state)
}

/// Opens the files of each call in `statement`, whose depth has been checked.
pub(crate) async fn open_calls(state: &SessionState, statement: &Statement) -> Result<()> {
    let Some(files) = state.config().get_extension::<StatementFiles>() else {
        return Ok(());
    };
    for call in files.find_calls(statement) {
        if files.calls.lock().contains_key(&call) {
            continue;
        }
        let (function, arguments) = &call;
        let (path, options) = function.bind(&files.state, arguments)?;
        let source = files.resolve(&path).await?;
        if source.is_dataset().await {
            return plan_err!("{source} is a Lance dataset; read it with FROM '{source}'");
        }
        let table = match function.format {
            None => Arc::new(BlobTable::new(source)),
            format => files.open(source, format, options).await?,
        };
        files.calls.lock().insert(call, table);
    }
    Ok(())
}

struct StatementFiles {
    /// The statement's state without this value in it.
    state: SessionState,
    tables: Arc<FileTables>,
    /// The names in single quotes. The catalog is not told how a name was written.
    quoted: Mutex<HashSet<String>>,
    /// Planning may ask for a table several times, and opening one costs a pass over its files.
    paths: Mutex<HashMap<String, Arc<dyn TableProvider>>>,
    calls: Mutex<HashMap<Call, Arc<dyn TableProvider>>>,
}

impl StatementFiles {
    fn find_calls(&self, statement: &Statement) -> Vec<Call> {
        let mut finder = CallFinder {
            files: self,
            calls: Vec::new(),
        };
        let _ = match statement {
            Statement::Statement(statement) => statement.visit(&mut finder),
            Statement::CopyTo(CopyToStatement {
                source: CopyToSource::Query(query),
                ..
            }) => query.visit(&mut finder),
            _ => ControlFlow::Continue(()),
        };
        finder.calls
    }

    /// The function of this name, unless the session has its own.
    fn function(&self, name: &ObjectName) -> Option<Function> {
        let name = name.to_string().to_lowercase();
        let function = FUNCTIONS.into_iter().find(|f| f.name == name)?;
        (!self.state.table_functions().contains_key(&name)).then_some(function)
    }

    async fn resolve(&self, path: &str) -> Result<Source> {
        let options = &self.tables.storage_options;
        Box::pin(Source::resolve(path, options, self.state.runtime_env())).await
    }

    fn open(
        &self,
        source: Source,
        format: Option<Format>,
        options: Options,
    ) -> BoxFuture<'_, Result<Arc<dyn TableProvider>>> {
        let request = Request {
            source,
            format,
            options: Arc::new(options),
            observer: Arc::clone(&self.tables.observer),
        };
        Box::pin(async move {
            let table = FileTable::open(&self.state, request).await?;
            Ok(Arc::new(table) as Arc<dyn TableProvider>)
        })
    }

    async fn open_dataset(&self, path: &str) -> Result<LanceTableProvider> {
        let options = &self.tables.storage_options;
        if path.contains("://") && !options.is_empty() {
            let dataset = stores::open(path, options, Some(self.state.runtime_env())).await?;
            return LanceTableProvider::try_new(dataset);
        }
        // The catalog takes text with a slash for a path, and keeps the dataset open.
        let path = match path.contains('/') {
            true => path.to_owned(),
            false => format!("./{path}"),
        };
        catalog::table_from_text(&self.state, &path).await
    }

    async fn find(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let opened = self.paths.lock().get(name).cloned();
        let is_quoted = self.quoted.lock().contains(name);
        if opened.is_some() || !paths::is_path(name, is_quoted) {
            return Ok(opened);
        }
        let source = self.resolve(name).await?;
        let table: Arc<dyn TableProvider> = if source.is_dataset().await {
            Arc::new(Box::pin(self.open_dataset(name)).await?)
        } else {
            self.open(source, None, Options::default()).await?
        };
        (self.paths.lock()).insert(name.to_owned(), Arc::clone(&table));
        Ok(Some(table))
    }
}

impl UrlTableFactory for StatementFiles {
    forward_async!(StatementFiles::find as try_new<'a>(name: &'a str) -> Result<Option<Arc<dyn TableProvider>>>);
}

impl RelationPlanner for StatementFiles {
    fn plan_relation(
        &self,
        relation: TableFactor,
        _: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let TableFactor::Table {
            name,
            alias,
            args: Some(TableFunctionArgs { args, settings }),
            with_hints,
            version,
            with_ordinality,
            partitions,
            json_path,
            sample,
            index_hints,
        } = &relation
        else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let Some(function) = self.function(name) else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let clauses = [
            ("SETTINGS", settings.is_some()),
            ("hints", !with_hints.is_empty() || !index_hints.is_empty()),
            ("version", version.is_some()),
            ("WITH ORDINALITY", *with_ordinality),
            ("PARTITION", !partitions.is_empty()),
            ("JSON path", json_path.is_some()),
            ("TABLESAMPLE", sample.is_some()),
        ];
        let name = function.name;
        if let Some((clause, _)) = clauses.iter().find(|(_, is_given)| *is_given) {
            return plan_err!("{name} takes no {clause}");
        }
        let calls = self.calls.lock();
        let Some(table) = calls.get(&(function, args.clone())) else {
            return plan_err!("{name} cannot be used in this statement");
        };
        // DataFusion takes scans of one name for the same rows, and runs only one of two subqueries.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(args);
        let unique = TableReference::bare(format!("{name}#{hash:016x}"));
        let mut plan =
            LogicalPlanBuilder::scan(unique, provider_as_source(Arc::clone(table)), None)?;
        if alias.is_none() {
            plan = plan.alias(name)?;
        }
        let planned = PlannedRelation::new(plan.build()?, alias.clone());
        Ok(RelationPlanning::Planned(Box::new(planned)))
    }
}

impl fmt::Debug for StatementFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StatementFiles").finish_non_exhaustive()
    }
}

struct CallFinder<'a> {
    files: &'a StatementFiles,
    calls: Vec<Call>,
}

impl Visitor for CallFinder<'_> {
    type Break = ();

    fn pre_visit_relation(&mut self, name: &ObjectName) -> ControlFlow<()> {
        if let [part] = name.0.as_slice()
            && let Some(ident) = part.as_ident()
            && ident.quote_style == Some('\'')
        {
            self.files.quoted.lock().insert(ident.value.clone());
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, relation: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table {
            name,
            args: Some(arguments),
            ..
        } = relation
            && let Some(function) = self.files.function(name)
        {
            self.calls.push((function, arguments.args.clone()));
        }
        ControlFlow::Continue(())
    }
}
