//! Installs the plugin in a [`SessionContext`], and runs SQL through it.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::config::ExecutionOptions;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};
use futures::future::BoxFuture;

use crate::catalog;
use crate::{LanceOptions, LanceTableFactory, corrections, dml, functions, scan, sql};

/// Planning a scan waits for the store, so more tables are planned at once than there are cores.
const MIN_PLANNING_CONCURRENCY: usize = 16;

/// Adds Lance's SQL to a [`SessionContext`].
pub trait SessionContextExt {
    /// Installs the plugin, and turns on `information_schema`. Installing it again does nothing.
    ///
    /// What DataFusion has a hook for then works through [`SessionContext::sql`]: `SET lance.*`,
    /// `CREATE EXTERNAL TABLE` and `COPY` with `STORED AS LANCE`, `FROM 'path/t.lance'`, `DELETE`,
    /// `UPDATE`, `TRUNCATE`, the `lance_*` table functions, `JSON`, `BLOB` and `hash`. Statements
    /// that were prepared before the first call are forgotten.
    ///
    /// It also corrects wrong answers of DataFusion's, on every table: see `docs/correctness.md`.
    /// If `planning_concurrency` has its default, it is raised to at least 16.
    fn install_lance(&self) -> Result<()>;

    /// Makes a folder or bucket prefix the schema `name`, in which `location/t.lance` is the table
    /// `t`. Installs the plugin if that has not been done.
    ///
    /// An existing schema of that name is replaced, so `"public"` makes the folder the default
    /// schema. Each statement sees the tables and columns as they are then. Views and tables of
    /// other formats can be registered beside the datasets, and last as long as the session.
    ///
    /// The folder of the default schema also keeps the schemas that `CREATE SCHEMA` makes.
    fn register_lance_schema<'a>(
        &'a self,
        name: &'a str,
        location: &'a str,
        storage_options: HashMap<String, String>,
    ) -> BoxFuture<'a, Result<()>>;

    /// Runs one statement: any that [`SessionContext::sql`] runs, and those that DataFusion has no
    /// hook for, such as `CREATE TABLE`, `MERGE`, `ALTER TABLE`, `OPTIMIZE` and `VERSION AS OF`.
    /// Installs the plugin if that has not been done.
    ///
    /// As with `sql`, queries, `COPY` and changes to rows run when the frame is collected. Every
    /// other statement has taken effect when this returns.
    fn lance_sql<'a>(&'a self, sql: &'a str) -> BoxFuture<'a, Result<DataFrame>>;

    /// Like [`lance_sql`](Self::lance_sql), but refuses the statements that `options` forbid.
    fn lance_sql_with_options<'a>(
        &'a self,
        sql: &'a str,
        options: SQLOptions,
    ) -> BoxFuture<'a, Result<DataFrame>>;
}

impl SessionContextExt for SessionContext {
    fn install_lance(&self) -> Result<()> {
        install(&mut self.state_ref().write());
        catalog::plan_views_with(self, sql::plan_view);
        Ok(())
    }

    fn register_lance_schema<'a>(
        &'a self,
        name: &'a str,
        location: &'a str,
        storage_options: HashMap<String, String>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            self.install_lance()?;
            catalog::register_schema(&self.state(), name, location, storage_options).await
        })
    }

    fn lance_sql<'a>(&'a self, sql: &'a str) -> BoxFuture<'a, Result<DataFrame>> {
        self.lance_sql_with_options(sql, SQLOptions::new())
    }

    fn lance_sql_with_options<'a>(
        &'a self,
        sql: &'a str,
        options: SQLOptions,
    ) -> BoxFuture<'a, Result<DataFrame>> {
        Box::pin(async move {
            self.install_lance()?;
            sql::run(self, sql, options).await
        })
    }
}

fn install(state: &mut SessionState) {
    if state.config().get_extension::<catalog::Shared>().is_some() {
        // The caller may have replaced the list of catalogs since.
        return catalog::install_list(state);
    }
    let config = state.config_mut();
    config.set_extension(Arc::new(catalog::Shared::default()));
    config.set_extension(Arc::new(sql::DeepDefinitions::default()));
    let options = config.options_mut();
    options.catalog.information_schema = true;
    let concurrency = &mut options.execution.planning_concurrency;
    if *concurrency == ExecutionOptions::default().planning_concurrency {
        *concurrency = MIN_PLANNING_CONCURRENCY.max(*concurrency);
    }
    if options.extensions.get::<LanceOptions>().is_none() {
        options.extensions.insert(LanceOptions::default());
    }

    let builder = scan::install(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_table_factory("LANCE".to_owned(), Arc::new(LanceTableFactory));
    let builder = functions::install(builder);
    *state = sql::install(dml::install(corrections::install(builder))).build();
    catalog::follow_settings(state);
    catalog::enable_paths(state);
    catalog::install_list(state);
}
