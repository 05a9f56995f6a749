//! Installs the plugin in a [`SessionContext`], and runs SQL through it.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::error::Result;
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};

use crate::catalog;
use crate::{LanceOptions, LanceTableFactory, dml, scan, sql};

/// Adds Lance's SQL to a [`SessionContext`].
#[async_trait]
pub trait SessionContextExt {
    /// Installs the plugin, and turns on `information_schema`. Installing it again does nothing.
    ///
    /// What DataFusion has a hook for then works through [`SessionContext::sql`]: `SET lance.*`,
    /// `CREATE EXTERNAL TABLE` and `COPY` with `STORED AS LANCE`, `FROM 'path/t.lance'`, `DELETE`,
    /// `UPDATE`, `TRUNCATE` and the `lance_*` table functions. Statements that were prepared
    /// before the first call are forgotten.
    fn install_lance(&self) -> Result<()>;

    /// Makes a folder or bucket prefix the schema `name`, in which `location/t.lance` is the table
    /// `t`. Installs the plugin if that has not been done.
    ///
    /// An existing schema of that name is replaced, so `"public"` makes the folder the default
    /// schema. Each statement sees the tables and columns as they are then. Views and tables of
    /// other formats can be registered beside the datasets, and last as long as the session.
    async fn register_lance_schema(
        &self,
        name: &str,
        location: &str,
        storage_options: HashMap<String, String>,
    ) -> Result<()>;

    /// Runs one statement: any that [`SessionContext::sql`] runs, and those that DataFusion has no
    /// hook for, such as `CREATE TABLE`, `MERGE`, `ALTER TABLE`, `OPTIMIZE` and `VERSION AS OF`.
    /// Installs the plugin if that has not been done.
    ///
    /// As with `sql`, queries, `COPY` and changes to rows run when the frame is collected. Every
    /// other statement has taken effect when this returns.
    async fn lance_sql(&self, sql: &str) -> Result<DataFrame>;

    /// Like [`lance_sql`](Self::lance_sql), but refuses the statements that `options` forbid.
    async fn lance_sql_with_options(&self, sql: &str, options: SQLOptions) -> Result<DataFrame>;
}

#[async_trait]
impl SessionContextExt for SessionContext {
    fn install_lance(&self) -> Result<()> {
        let state = self.state_ref();
        let mut state = state.write();
        if state.config().get_extension::<catalog::Shared>().is_some() {
            return Ok(());
        }
        let config = state.config_mut();
        config.set_extension(Arc::new(catalog::Shared::default()));
        let options = config.options_mut();
        options.catalog.information_schema = true;
        if options.extensions.get::<LanceOptions>().is_none() {
            options.extensions.insert(LanceOptions::default());
        }

        let builder = scan::install(state.clone())
            .with_session_id(state.session_id().to_owned())
            .with_table_factory("LANCE".to_owned(), Arc::new(LanceTableFactory));
        *state = sql::install(dml::install(builder)).build();
        catalog::follow_settings(&state);
        catalog::enable_paths(&state);
        Ok(())
    }

    async fn register_lance_schema(
        &self,
        name: &str,
        location: &str,
        storage_options: HashMap<String, String>,
    ) -> Result<()> {
        self.install_lance()?;
        catalog::register_schema(&self.state(), name, location, storage_options).await
    }

    async fn lance_sql(&self, sql: &str) -> Result<DataFrame> {
        self.lance_sql_with_options(sql, SQLOptions::new()).await
    }

    async fn lance_sql_with_options(&self, sql: &str, options: SQLOptions) -> Result<DataFrame> {
        self.install_lance()?;
        sql::run(self, sql, options).await
    }
}
