//! The codec for table providers.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use ballista_core::serde::BallistaLogicalExtensionCodec;
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::file_format::FileFormatFactory;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion_expr::{AggregateUDF, Extension, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF};
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::table::{DeferredTable, OpenTables, TableMessage};
use super::{damaged, frame, kind, source, unframe};
use crate::dml::WriteTarget;
use crate::search::SearchTable;
use crate::table::{PartitionTerm, TableDefinition};
use crate::transaction::portable_uri;
use crate::{LanceTableProvider, WriteMode};

/// Serialises Lance tables, searches of them, and the targets of `CREATE TABLE AS` and `COPY`.
///
/// A decoded table is opened when a plan first uses it, with the object stores that the session has
/// or else the credentials in the environment. It is pinned if the original was, and otherwise
/// follows the latest version. The default passes everything else to Ballista's codec.
#[derive(Clone)]
pub struct LanceLogicalCodec {
    inner: Arc<dyn LogicalExtensionCodec>,
    tables: OpenTables,
}

impl LanceLogicalCodec {
    /// A codec that passes other providers, and all nodes, formats and functions, to `inner`.
    pub fn new(inner: Arc<dyn LogicalExtensionCodec>) -> Self {
        let tables = source::cache();
        Self { inner, tables }
    }
}

impl Default for LanceLogicalCodec {
    fn default() -> Self {
        Self::new(Arc::new(BallistaLogicalExtensionCodec::default()))
    }
}

impl fmt::Debug for LanceLogicalCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LanceLogicalCodec")
            .field(&self.inner)
            .finish()
    }
}

impl LogicalExtensionCodec for LanceLogicalCodec {
    fn try_encode_table_provider(
        &self,
        name: &TableReference,
        table: Arc<dyn TableProvider>,
        buf: &mut Vec<u8>,
    ) -> Result<()> {
        buf.extend(
            if let Some(table) = table.downcast_ref::<LanceTableProvider>() {
                frame(
                    kind::TABLE,
                    &TableMessage::of_table(table.source())?.encode_to_vec(),
                )
            } else if let Some(search) = table.downcast_ref::<SearchTable>() {
                frame(
                    kind::TABLE,
                    &TableMessage::of_search(search)?.encode_to_vec(),
                )
            } else if let Some(deferred) = table.downcast_ref::<DeferredTable>() {
                frame(kind::TABLE, &deferred.body)
            } else if let Some(target) = table.downcast_ref::<WriteTarget>() {
                let body = serde_json::to_vec(&TargetMessage::new(target)?);
                frame(kind::WRITE_TARGET, &body.map_err(damaged)?)
            } else if table.is::<crate::scan::SampledTable>() {
                return datafusion::common::not_impl_err!(
                    "a table with TABLESAMPLE cannot be serialised"
                );
            } else {
                return self.inner.try_encode_table_provider(name, table, buf);
            },
        );
        Ok(())
    }

    fn try_decode_table_provider(
        &self,
        buf: &[u8],
        name: &TableReference,
        schema: SchemaRef,
        ctx: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        Ok(match unframe(buf)? {
            None => self
                .inner
                .try_decode_table_provider(buf, name, schema, ctx)?,
            Some((kind::TABLE, body)) => {
                Arc::new(DeferredTable::try_new(body, schema, &self.tables)?)
            }
            Some((kind::WRITE_TARGET, body)) => {
                let message: TargetMessage = serde_json::from_slice(body).map_err(damaged)?;
                Arc::new(message.into_target(schema)?)
            }
            Some(_) => return Err(damaged("it is no table")),
        })
    }

    fn try_encode(&self, node: &Extension, buf: &mut Vec<u8>) -> Result<()> {
        self.inner.try_encode(node, buf)
    }

    fn try_decode(
        &self,
        buf: &[u8],
        inputs: &[LogicalPlan],
        ctx: &TaskContext,
    ) -> Result<Extension> {
        self.inner.try_decode(buf, inputs, ctx)
    }

    fn try_encode_file_format(
        &self,
        buf: &mut Vec<u8>,
        format: Arc<dyn FileFormatFactory>,
    ) -> Result<()> {
        self.inner.try_encode_file_format(buf, format)
    }

    fn try_decode_file_format(
        &self,
        buf: &[u8],
        ctx: &TaskContext,
    ) -> Result<Arc<dyn FileFormatFactory>> {
        self.inner.try_decode_file_format(buf, ctx)
    }

    super::pass_functions_to_inner!();
    super::pass_functions_to_inner!(
        try_encode_higher_order_function,
        try_decode_higher_order_function,
        HigherOrderUDF
    );
}

/// A [`WriteTarget`] without its schema, which travels beside it, or its storage options.
#[derive(Serialize, Deserialize)]
struct TargetMessage {
    uri: String,
    mode: String,
    primary_key: Vec<String>,
    partitioned_by: Vec<PartitionTerm>,
    /// A column, whether it descends, and whether its NULLs come first.
    order: Vec<(String, bool, bool)>,
    options: HashMap<String, String>,
}

impl TargetMessage {
    fn new(target: &WriteTarget) -> Result<Self> {
        let definition = &target.definition;
        let order = definition.order.iter();
        let order = order.map(|(column, by)| (column.clone(), by.descending, by.nulls_first));
        Ok(Self {
            uri: portable_uri(&target.uri),
            mode: format!("{:?}", target.mode),
            primary_key: definition.primary_key.clone(),
            partitioned_by: definition.partitioned_by.clone(),
            order: order.collect(),
            options: definition.options_without_storage()?,
        })
    }

    fn into_target(self, schema: SchemaRef) -> Result<WriteTarget> {
        let order = self.order.into_iter();
        let order = order.map(|(column, down, nulls)| (column, SortOptions::new(down, nulls)));
        let mut definition = TableDefinition::new(schema);
        definition.primary_key = self.primary_key;
        definition.partitioned_by = self.partitioned_by;
        definition.order = order.collect();
        definition.options = self.options;
        Ok(WriteTarget {
            uri: self.uri,
            mode: WriteMode::try_from(self.mode.as_str()).map_err(damaged)?,
            definition,
        })
    }
}
