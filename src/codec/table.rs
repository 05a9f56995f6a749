//! A table, or a search of one, on the wire, and the provider that it is decoded to.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{not_impl_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion_expr::dml::InsertOp;
use datafusion_expr::{Expr, TableProviderFilterPushDown, TableType};
use moka::future::Cache;
use prost::Message;
use roaring::RoaringBitmap;

use super::deferred::Plan;
use super::source::Source;
use super::{OptionsMessage, damaged, decode};
use crate::forward::forward_async;
use crate::scan::ScanSource;
use crate::scan::can_push_down;
use crate::search::SearchTable;
use crate::{LanceTableProvider, TableVersion};

/// By the bytes that they were decoded from. Two scans of one table must share one provider, or a
/// query could see two versions of it.
pub(super) type OpenTables = Cache<Arc<[u8]>, Arc<dyn TableProvider>>;

#[derive(Message)]
pub(super) struct TableMessage {
    #[prost(message, required, tag = "1")]
    source: Source,
    /// If not, the table follows the latest version and not the source's.
    #[prost(bool, tag = "2")]
    is_pinned: bool,
    #[prost(bool, tag = "3")]
    string_views: bool,
    #[prost(string, repeated, tag = "4")]
    system_columns: Vec<String>,
    #[prost(message, optional, tag = "5")]
    options: Option<OptionsMessage>,
    /// A Roaring bitmap of fragment ids.
    #[prost(bytes = "vec", optional, tag = "6")]
    fragments: Option<Vec<u8>>,
    /// A search of the table, as JSON.
    #[prost(string, optional, tag = "7")]
    search: Option<String>,
}

impl TableMessage {
    pub(super) fn of_table(provider: &ScanSource) -> Result<Self> {
        let (table, schema) = (provider.table(), provider.schema());
        let system_columns = schema.fields().iter().skip(table.schema().fields().len());
        let fragments = provider.fragments().map(|ids| {
            let mut bytes = Vec::new();
            ids.serialize_into(&mut bytes).map(|()| bytes)
        });
        Ok(Self {
            source: Source::of(table.opened())?,
            is_pinned: table.is_pinned(),
            string_views: table.has_string_views(),
            system_columns: system_columns.map(|field| field.name().clone()).collect(),
            options: provider.own_options().map(OptionsMessage::new),
            fragments: fragments.transpose()?,
            search: None,
        })
    }

    pub(super) fn of_search(search: &SearchTable) -> Result<Self> {
        if search.deferred.is_some() {
            return not_impl_err!("a search whose query is not a constant cannot be serialised");
        }
        if !search.is_bound {
            return not_impl_err!("optimize a plan that has a search before serialising it");
        }
        Ok(Self {
            search: Some(serde_json::to_string(&search.search).map_err(damaged)?),
            ..Self::of_table(&search.table)?
        })
    }

    async fn open(&self, runtime: &RuntimeEnv) -> Result<Arc<dyn TableProvider>> {
        let mut table = if self.is_pinned {
            let table = LanceTableProvider::try_new(self.source.open(runtime).await?)?;
            (table.at_version(TableVersion::Number(self.source.version))).await?
        } else {
            LanceTableProvider::try_new(self.source.open_latest(runtime).await?)?
        };
        table = table.with_string_views(self.string_views);
        if let Some(options) = &self.options {
            table = table.with_options(options.read()?);
        }
        if let Some(bytes) = &self.fragments {
            let ids = RoaringBitmap::deserialize_from(&bytes[..]).map_err(damaged)?;
            table = table.with_fragments(ids.iter().map(u64::from));
        }
        let names: Vec<_> = self.system_columns.iter().map(String::as_str).collect();
        let table = table.with_system_columns(&names)?;
        let Some(search) = &self.search else {
            return Ok(Arc::new(table));
        };
        let search = serde_json::from_str(search).map_err(damaged)?;
        let mut search = SearchTable::try_new(table.source().clone(), search)?;
        search.is_bound = true;
        Ok(Arc::new(search))
    }
}

pub(super) struct DeferredTable {
    /// What it was decoded from.
    pub(super) body: Arc<[u8]>,
    message: TableMessage,
    schema: SchemaRef,
    tables: OpenTables,
}

impl DeferredTable {
    pub(super) fn try_new(body: &[u8], schema: SchemaRef, tables: &OpenTables) -> Result<Self> {
        Ok(Self {
            body: body.into(),
            message: decode(body)?,
            schema,
            tables: tables.clone(),
        })
    }

    /// The real table, and the position in it of each of this one's columns.
    async fn open(&self, session: &dyn Session) -> Result<(Arc<dyn TableProvider>, Vec<usize>)> {
        let open = Box::pin(self.message.open(session.runtime_env()));
        let table = self.tables.try_get_with(Arc::clone(&self.body), open).await;
        let table = table.map_err(DataFusionError::Shared)?;
        let schema = table.schema();
        let position =
            |wanted: &arrow::datatypes::FieldRef| match schema.fields().find(wanted.name()) {
                Some((position, field)) if field.data_type() == wanted.data_type() => Ok(position),
                _ => plan_err!(
                    "column \"{}\" of {} changed after the plan was serialised",
                    wanted.name(),
                    self.message.source.uri
                ),
            };
        let positions = self.schema.fields().iter().map(position);
        Ok((table, positions.collect::<Result<_>>()?))
    }
}

impl fmt::Debug for DeferredTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lance table at {}", self.message.source.uri)
    }
}

impl TableProvider for DeferredTable {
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
        // A search's prefilter is settled, and no other filter may join it.
        let is_search = self.message.search.is_some();
        let support = |filter: &&Expr| match !is_search && can_push_down(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    forward_async!(DeferredTable::plan_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Plan>);

    forward_async!(DeferredTable::plan_insert as insert_into<'a>(
        session: &'a dyn Session,
        input: Plan,
        op: InsertOp,
    ) -> Result<Plan>);
}

impl DeferredTable {
    async fn plan_scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let (table, positions) = self.open(session).await?;
        let projection = match projection {
            Some(columns) => columns
                .iter()
                .filter_map(|at| positions.get(*at))
                .copied()
                .collect(),
            None => positions,
        };
        table.scan(session, Some(&projection), filters, limit).await
    }

    async fn plan_insert(&self, session: &dyn Session, input: Plan, op: InsertOp) -> Result<Plan> {
        let (table, _) = self.open(session).await?;
        table.insert_into(session, input, op).await
    }
}
