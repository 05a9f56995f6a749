//! Chooses the version of a dataset that a query reads.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use lance::Dataset;
use lance::dataset::refs::MAIN_BRANCH;
use parking_lot::Mutex;

use super::dependents::read_branch;
use super::query::{Queries, QueryGuard};
use super::schema::sql_field;
use super::snapshot::{Snapshot, TableIdentity};
use super::stores::{Location, check_branch_name};
use crate::error::{At, Error, without_credentials};

/// The version of a dataset that a table shows.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TableVersion {
    /// The newest version when each query is planned.
    #[default]
    Latest,
    /// The version with this number.
    Number(u64),
    /// The version that this tag names now. Moving the tag later does not move the table.
    Tag(String),
}

/// A location, a pin and the schema that the table was registered with.
#[derive(Debug, Clone)]
pub(crate) struct Table {
    opened: Snapshot,
    schema: SchemaRef,
    string_views: bool,
    pinned: bool,
    /// It was looked up in a folder, which gives each statement the current columns.
    from_folder: bool,
    shared: Arc<Shared>,
}

/// What the clones of a table share.
#[derive(Debug)]
struct Shared {
    /// Refreshing from here spares reading a manifest that has not changed.
    newest: Mutex<Snapshot>,
    queries: Queries,
    /// Why its catalog lets nobody here write to it.
    read_only: OnceLock<&'static str>,
}

fn sql_schema(dataset: &Dataset, string_views: bool) -> SchemaRef {
    let stored = dataset.schema();
    let fields = stored.fields.iter();
    let fields: Vec<_> = fields.map(|field| sql_field(field, string_views)).collect();
    Arc::new(Schema::new_with_metadata(fields, stored.metadata.clone()))
}

impl Table {
    pub(crate) fn new(dataset: Arc<Dataset>, string_views: bool) -> Self {
        let opened = Snapshot::new(dataset);
        let shared = Shared {
            newest: Mutex::new(opened.clone()),
            queries: Queries::default(),
            read_only: OnceLock::new(),
        };
        Self {
            schema: sql_schema(&opened.dataset, string_views),
            opened,
            string_views,
            pinned: false,
            from_folder: false,
            shared: Arc::new(shared),
        }
    }

    /// The same dataset at `version`, with the schema that it has there.
    pub(crate) async fn at_version(&self, version: TableVersion) -> Result<Self> {
        let dataset = &self.opened.dataset;
        let found = match version {
            TableVersion::Latest => return Ok(self.reopened(self.newest().await?, false)),
            TableVersion::Number(number) => {
                let found = dataset.checkout_version(number).await;
                found.at(format!("version {number} of {}", self.uri()))?
            }
            TableVersion::Tag(tag) => dataset
                .checkout_version(tag.as_str())
                .await
                .at(self.uri())?,
        };
        Ok(self.reopened(self.opened.checked_out(found).await, true))
    }

    /// Fails unless the table has the branch `name`.
    pub(crate) async fn check_branch(&self, name: &str) -> Result<()> {
        let main = Location::of_main(self.opened()).await?;
        let uri = without_credentials(&main.uri);
        if self.pinned {
            return plan_err!("{uri} is pinned to a version, so it has no branches");
        }
        if name != MAIN_BRANCH {
            check_branch_name(name)?;
            if read_branch(&main, name).await?.is_none() {
                return plan_err!("{uri} has no branch '{name}'; SHOW BRANCHES lists what it has");
            }
        }
        Ok(())
    }

    /// The table pinned to `dataset`, a version of it that the caller has open.
    pub(crate) fn pinned_to(&self, dataset: &Arc<Dataset>) -> Self {
        let snapshot = Snapshot {
            dataset: Arc::clone(dataset),
            identity: self.shared.newest.lock().identity,
        };
        self.reopened(snapshot, true)
    }

    fn reopened(&self, opened: Snapshot, pinned: bool) -> Self {
        Self {
            schema: sql_schema(&opened.dataset, self.string_views),
            opened,
            pinned,
            ..self.clone()
        }
    }

    pub(crate) fn with_string_views(self, string_views: bool) -> Self {
        if string_views == self.string_views {
            return self;
        }
        Self {
            schema: sql_schema(&self.opened.dataset, string_views),
            string_views,
            ..self
        }
    }

    pub(crate) fn in_folder(self) -> Self {
        Self {
            from_folder: true,
            ..self
        }
    }

    pub(crate) fn uri(&self) -> &str {
        self.opened.dataset.uri()
    }

    /// The columns as SQL sees them.
    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub(crate) fn has_string_views(&self) -> bool {
        self.string_views
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned
    }

    pub(crate) fn forbid_writes(&self, reason: &'static str) {
        self.shared.read_only.get_or_init(|| reason);
    }

    pub(crate) fn read_only_reason(&self) -> Option<&'static str> {
        self.shared.read_only.get().copied()
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if let Some(reason) = self.read_only_reason() {
            let uri = without_credentials(self.uri());
            return plan_err!("{uri} is read-only here: {reason}");
        }
        if self.pinned {
            let uri = without_credentials(self.uri());
            return plan_err!("{uri} is pinned to a version, so it is read-only");
        }
        Ok(())
    }

    /// The version that the schema was taken from.
    pub(crate) fn opened(&self) -> &Arc<Dataset> {
        &self.opened.dataset
    }

    /// The identity of the table that the schema was taken from.
    pub(crate) fn identity(&self) -> TableIdentity {
        self.opened.identity
    }

    /// The newest version, or the pinned one. It still has every registered column.
    pub(crate) async fn latest(&self) -> Result<Arc<Dataset>> {
        if self.pinned {
            return Ok(Arc::clone(self.opened()));
        }
        let dataset = self.newest().await?.dataset;
        self.check_columns(&dataset)?;
        Ok(dataset)
    }

    /// Like [`Self::latest`], but every scan of one query gets the same version. The scan's plan
    /// node has to keep the guard.
    pub(crate) async fn snapshot(&self, session: &dyn Session) -> Result<(Snapshot, QueryGuard)> {
        if self.pinned {
            return Ok((self.opened.clone(), QueryGuard::default()));
        }
        let latest = Box::pin(self.newest());
        let (snapshot, guard) = self.shared.queries.snapshot(session, latest).await?;
        self.check_columns(&snapshot.dataset)?;
        Ok((snapshot, guard))
    }

    /// The version that a statement writes to, and whether its query has read it.
    pub(crate) async fn version_to_change(
        &self,
        session: &dyn Session,
    ) -> Result<(Arc<Dataset>, bool)> {
        self.check_writable()?;
        match self.shared.queries.taken(session) {
            Some(Snapshot { dataset, .. }) => {
                self.check_columns(&dataset).map(|()| (dataset, true))
            }
            None => Ok((self.latest().await?, false)),
        }
    }

    async fn newest(&self) -> Result<Snapshot> {
        let known = self.shared.newest.lock().clone();
        let newest = known.refresh().await?;
        *self.shared.newest.lock() = newest.clone();
        Ok(newest)
    }

    /// The error for a `change` to the columns since this table took its schema.
    pub(crate) fn columns_changed(&self, change: &str) -> DataFusionError {
        if self.from_folder {
            let reason = format!(
                "{change} since this statement, or a view that it reads, was planned; run the \
                 statement or create the view again"
            );
            return Error::conflict(self.uri(), reason);
        }
        let uri = without_credentials(self.uri());
        plan_datafusion_err!("{uri}: {change} since the table was registered; register it again")
    }

    fn check_columns(&self, dataset: &Dataset) -> Result<()> {
        if Arc::ptr_eq(&dataset.manifest, &self.opened().manifest) {
            return Ok(());
        }
        let stored = dataset.schema().fields.iter();
        let stored: HashMap<_, _> = stored.map(|field| (field.name.as_str(), field)).collect();
        for registered in self.schema.fields() {
            let now = stored.get(registered.name().as_str());
            let change = match now.map(|field| sql_field(field, self.string_views)) {
                None => "was dropped".to_owned(),
                Some(now) if now.data_type() != registered.data_type() => {
                    format!(
                        "changed from {} to {}",
                        registered.data_type(),
                        now.data_type()
                    )
                }
                Some(now) if now.is_nullable() && !registered.is_nullable() => {
                    "became nullable".to_owned()
                }
                Some(_) => continue,
            };
            let name = registered.name();
            return Err(self.columns_changed(&format!("column \"{name}\" {change}")));
        }
        Ok(())
    }
}
