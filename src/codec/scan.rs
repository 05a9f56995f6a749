//! A scan on the wire: what to read, and the rows that planning left for each partition.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalSortExpr};
use datafusion_physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::PhysicalExtensionCodec;
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use datafusion_proto::protobuf;
use futures::future::BoxFuture;
use prost::Message;

use super::access::ShareMessage;
use super::deferred::{DeferredExec, Plan, Recipe};
use super::source::{OpenVersions, Source};
use super::{OptionsMessage, damaged, schema_from_wire, schema_to_wire};
use crate::scan::{AccessPlan, LanceScanExec, ScanColumn, ScanPlan, ScanSpec};

#[derive(Message)]
pub(super) struct ScanMessage {
    #[prost(message, required, tag = "1")]
    source: Source,
    #[prost(message, required, tag = "2")]
    read_schema: protobuf::Schema,
    /// One for each field of `read_schema`.
    #[prost(message, repeated, tag = "3")]
    paths: Vec<PathMessage>,
    #[prost(message, repeated, tag = "4")]
    filters: Vec<protobuf::PhysicalExprNode>,
    #[prost(uint64, repeated, tag = "5")]
    output: Vec<u64>,
    #[prost(message, required, tag = "6")]
    schema: protobuf::Schema,
    #[prost(uint64, optional, tag = "7")]
    limit: Option<u64>,
    #[prost(message, required, tag = "8")]
    options: OptionsMessage,
    #[prost(message, repeated, tag = "9")]
    shares: Vec<ShareMessage>,
    /// The nodes above were planned to rely on these.
    #[prost(message, repeated, tag = "10")]
    orderings: Vec<OrderingMessage>,
}

#[derive(Message)]
struct PathMessage {
    #[prost(string, repeated, tag = "1")]
    names: Vec<String>,
}

#[derive(Message)]
struct OrderingMessage {
    #[prost(message, repeated, tag = "1")]
    keys: Vec<KeyMessage>,
}

#[derive(Message)]
struct KeyMessage {
    #[prost(uint64, tag = "1")]
    column: u64,
    #[prost(bool, tag = "2")]
    descending: bool,
    #[prost(bool, tag = "3")]
    nulls_first: bool,
}

impl ScanMessage {
    /// Dynamic filters are left out: they only ever save work.
    pub(super) fn new(scan: &LanceScanExec, codec: &dyn PhysicalExtensionCodec) -> Result<Self> {
        let (plan, spec) = (scan.plan(), &scan.plan().spec);
        if plan.sample.is_some() {
            return datafusion::common::not_impl_err!(
                "a scan with TABLESAMPLE cannot be serialised"
            );
        }
        let shares = || scan.shares().iter().map(Arc::as_ref);
        let needs_filters = !plan.all_rows_match || shares().any(ShareMessage::widens);
        let filters = spec.filters.iter().filter(|_| needs_filters);
        let filters = filters.map(|filter| serialize_physical_expr(filter, codec));
        let paths = spec.columns.iter().map(|column| column.path.clone());
        let orderings = scan.properties().eq_properties.oeq_class().iter();
        Ok(Self {
            source: Source::of(scan.dataset())?,
            read_schema: schema_to_wire(&spec.read_schema())?,
            paths: paths.map(|names| PathMessage { names }).collect(),
            filters: filters.collect::<Result<_>>()?,
            output: spec.output.iter().map(|column| *column as u64).collect(),
            schema: schema_to_wire(&spec.schema)?,
            limit: spec.limit.map(|limit| limit as u64),
            options: OptionsMessage::new(&spec.options),
            shares: shares().map(ShareMessage::new).collect(),
            orderings: orderings.map(OrderingMessage::new).collect(),
        })
    }

    pub(super) fn into_node(
        self,
        bytes: &[u8],
        context: &TaskContext,
        codec: &dyn PhysicalExtensionCodec,
        versions: &OpenVersions,
    ) -> Result<DeferredExec> {
        let spec = self.spec(context, codec)?;
        let mut equivalences = EquivalenceProperties::new(Arc::clone(&spec.schema));
        for ordering in &self.orderings {
            equivalences.add_ordering(ordering.read(&spec)?);
        }
        let shares = self.shares.iter().map(ShareMessage::read);
        let recipe = ScanRecipe {
            shares: shares.collect::<Result<_>>()?,
            source: self.source,
            spec,
            versions: versions.clone(),
        };
        let partitions = recipe.shares.len();
        Ok(DeferredExec::new(
            bytes,
            recipe,
            &[],
            equivalences,
            partitions,
        ))
    }

    fn spec(&self, context: &TaskContext, codec: &dyn PhysicalExtensionCodec) -> Result<ScanSpec> {
        let read = schema_from_wire(&self.read_schema)?;
        let columns = self.paths.iter().zip(read.fields());
        let columns = columns.map(|(path, field)| ScanColumn {
            path: path.names.clone(),
            field: Arc::clone(field),
        });
        let filters = (self.filters.iter()).map(|f| parse_physical_expr(f, context, &read, codec));
        let mut spec = ScanSpec {
            columns: columns.collect(),
            filters: filters.collect::<Result<_>>()?,
            output: self.output.iter().map(|column| *column as usize).collect(),
            schema: Arc::new(schema_from_wire(&self.schema)?),
            limit: self.limit.map(|limit| limit as usize),
            options: self.options.read()?,
        };
        // Pruning was done when the scan was planned.
        spec.options.use_statistics = false;

        let filtered = spec.filters.iter().flat_map(collect_columns);
        let mut used = (filtered.map(|column| column.index())).chain(spec.output.iter().copied());
        if used.any(|column| column >= spec.columns.len())
            || spec.output.len() != spec.schema.fields().len()
        {
            return Err(damaged("it uses a column that it does not read"));
        }
        Ok(spec)
    }
}

impl OrderingMessage {
    fn new(ordering: &LexOrdering) -> Self {
        let keys = ordering.iter().map_while(|key| {
            Some(KeyMessage {
                column: key.expr.downcast_ref::<Column>()?.index() as u64,
                descending: key.options.descending,
                nulls_first: key.options.nulls_first,
            })
        });
        let keys = keys.collect();
        Self { keys }
    }

    fn read(&self, spec: &ScanSpec) -> Result<Vec<PhysicalSortExpr>> {
        let key = |key: &KeyMessage| {
            let field = spec.schema.fields().get(key.column as usize);
            let field = field.ok_or_else(|| damaged("it is sorted by a column that it lacks"))?;
            let column = Arc::new(Column::new(field.name(), key.column as usize));
            let options = SortOptions::new(key.descending, key.nulls_first);
            Ok(PhysicalSortExpr::new(column, options))
        };
        self.keys.iter().map(key).collect()
    }
}

struct ScanRecipe {
    source: Source,
    spec: ScanSpec,
    shares: Vec<AccessPlan>,
    versions: OpenVersions,
}

impl Recipe for ScanRecipe {
    fn name(&self) -> &'static str {
        "LanceScanExec"
    }

    fn source(&self) -> &Source {
        &self.source
    }

    fn open<'a>(&'a self, _: Vec<Plan>, context: &'a TaskContext) -> BoxFuture<'a, Result<Plan>> {
        Box::pin(async move {
            let (dataset, caches) = self
                .versions
                .get(&self.source, &context.runtime_env())
                .await?;
            let mut plan = ScanPlan::without_rows(dataset, caches, self.spec.clone()).await?;
            let access = AccessPlan(
                self.shares
                    .iter()
                    .flat_map(|share| share.0.clone())
                    .collect(),
            );
            if !plan.has_rows(&access) {
                return Err(damaged("it names rows that the table lacks"));
            }
            plan.access = Arc::new(access);
            Ok(Arc::new(LanceScanExec::with_shares(plan, self.shares.clone())) as Plan)
        })
    }
}
