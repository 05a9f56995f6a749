//! Chooses the version of a dataset that a query reads.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::alias::AliasGenerator;
use datafusion::common::plan_err;
use datafusion::error::Result;
use lance::Dataset;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::schema::sql_field;
use super::stores;
use crate::error::{At, without_credentials};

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
    opened: Arc<Dataset>,
    schema: SchemaRef,
    string_views: bool,
    pinned: bool,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Debug)]
struct Seen {
    /// Refreshing from here spares reading a manifest that has not changed.
    newest: Arc<Dataset>,
    queries: Vec<QueryVersion>,
}

/// DataFusion makes a new alias generator for each query, so its address identifies the query.
#[derive(Debug)]
struct QueryVersion {
    query: Weak<AliasGenerator>,
    dataset: Arc<OnceCell<Arc<Dataset>>>,
}

impl Table {
    pub(crate) fn new(dataset: Arc<Dataset>, pinned: bool, string_views: bool) -> Self {
        let seen = Seen {
            newest: Arc::clone(&dataset),
            queries: Vec::new(),
        };
        let stored = dataset.schema();
        let fields = stored.fields.iter();
        let fields: Vec<_> = fields.map(|field| sql_field(field, string_views)).collect();
        Self {
            schema: Arc::new(Schema::new_with_metadata(fields, stored.metadata.clone())),
            opened: dataset,
            string_views,
            pinned,
            seen: Arc::new(Mutex::new(seen)),
        }
    }

    /// The same dataset at `version`, with the schema that it has there.
    pub(crate) async fn at_version(&self, version: TableVersion) -> Result<Self> {
        let pinned = version != TableVersion::Latest;
        let dataset = match version {
            TableVersion::Latest => self.newest().await?,
            TableVersion::Number(number) => {
                let found = self.opened.checkout_version(number).await;
                Arc::new(found.at(format!("version {number} of {}", self.uri()))?)
            }
            TableVersion::Tag(tag) => {
                let found = self.opened.checkout_version(tag.as_str()).await;
                Arc::new(found.at(self.uri())?)
            }
        };
        let mut table = Self::new(dataset, pinned, self.string_views);
        if !pinned {
            table.seen = Arc::clone(&self.seen);
        }
        Ok(table)
    }

    pub(crate) fn with_string_views(self, string_views: bool) -> Self {
        if string_views == self.string_views {
            return self;
        }
        Self {
            seen: self.seen,
            ..Self::new(self.opened, self.pinned, string_views)
        }
    }

    pub(crate) fn uri(&self) -> &str {
        self.opened.uri()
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

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.pinned {
            let uri = without_credentials(self.uri());
            return plan_err!("{uri} is pinned to a version, so it is read-only");
        }
        Ok(())
    }

    /// The version that the schema was taken from.
    pub(crate) fn opened(&self) -> &Arc<Dataset> {
        &self.opened
    }

    /// The newest version, or the pinned one. It still has every registered column.
    pub(crate) async fn latest(&self) -> Result<Arc<Dataset>> {
        if self.pinned {
            return Ok(Arc::clone(&self.opened));
        }
        let dataset = self.newest().await?;
        self.check_columns(&dataset)?;
        Ok(dataset)
    }

    /// Like [`Self::latest`], but every call made for one query gets the same version.
    pub(crate) async fn snapshot(&self, session: &dyn Session) -> Result<Arc<Dataset>> {
        if self.pinned {
            return Ok(Arc::clone(&self.opened));
        }
        let query = Arc::downgrade(&session.execution_props().alias_generator);
        let cell = {
            let queries = &mut self.seen.lock().queries;
            queries.retain(|known| known.query.strong_count() > 0);
            match queries.iter().find(|known| known.query.ptr_eq(&query)) {
                Some(known) => Arc::clone(&known.dataset),
                None => {
                    let cell = Arc::default();
                    let dataset = Arc::clone(&cell);
                    queries.push(QueryVersion { query, dataset });
                    cell
                }
            }
        };
        let dataset = cell.get_or_try_init(|| self.newest()).await?;
        self.check_columns(dataset)?;
        Ok(Arc::clone(dataset))
    }

    /// Whether the query that `session` plans has taken a snapshot.
    pub(crate) fn was_read(&self, session: &dyn Session) -> bool {
        let query = Arc::downgrade(&session.execution_props().alias_generator);
        let seen = self.seen.lock();
        seen.queries.iter().any(|known| known.query.ptr_eq(&query))
    }

    async fn newest(&self) -> Result<Arc<Dataset>> {
        let known = Arc::clone(&self.seen.lock().newest);
        let dataset = stores::latest(&known).await?;
        if Arc::ptr_eq(&dataset.manifest, &known.manifest) {
            return Ok(known);
        }
        self.seen.lock().newest = Arc::clone(&dataset);
        Ok(dataset)
    }

    fn check_columns(&self, dataset: &Dataset) -> Result<()> {
        if Arc::ptr_eq(&dataset.manifest, &self.opened.manifest) {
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
            return plan_err!(
                "column \"{}\" of {} {change} after the table was registered; register it again",
                registered.name(),
                without_credentials(self.uri())
            );
        }
        Ok(())
    }
}
