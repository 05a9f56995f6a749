//! A search on the wire. Its prefilter is an ordinary child plan.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion_physical_plan::ExecutionPlan;
use datafusion_proto::protobuf;
use futures::future::BoxFuture;
use prost::Message;

use super::deferred::{DeferredExec, Plan, Recipe};
use super::source::{OpenVersions, Source};
use super::{damaged, schema_from_wire, schema_to_wire};
use crate::search::{Search, SearchExec};

#[derive(Message)]
pub(super) struct SearchMessage {
    #[prost(message, required, tag = "1")]
    source: Source,
    /// A [`Search`] as JSON.
    #[prost(string, tag = "2")]
    search: String,
    #[prost(message, required, tag = "3")]
    schema: protobuf::Schema,
    #[prost(bool, tag = "4")]
    verify_checksums: bool,
}

impl SearchMessage {
    pub(super) fn new(node: &SearchExec) -> Result<Self> {
        Ok(Self {
            source: Source::of(&node.dataset)?,
            search: serde_json::to_string(&node.search).map_err(damaged)?,
            schema: schema_to_wire(&node.schema())?,
            verify_checksums: node.verify_checksums,
        })
    }

    pub(super) fn into_node(
        self,
        bytes: &[u8],
        inputs: &[Plan],
        versions: &OpenVersions,
    ) -> Result<DeferredExec> {
        let recipe = SearchRecipe {
            source: self.source,
            search: serde_json::from_str(&self.search).map_err(damaged)?,
            schema: Arc::new(schema_from_wire(&self.schema)?),
            verify_checksums: self.verify_checksums,
            versions: versions.clone(),
        };
        let equivalences = EquivalenceProperties::new(Arc::clone(&recipe.schema));
        Ok(DeferredExec::new(bytes, recipe, inputs, equivalences, 1))
    }
}

struct SearchRecipe {
    source: Source,
    search: Search,
    schema: SchemaRef,
    verify_checksums: bool,
    versions: OpenVersions,
}

impl Recipe for SearchRecipe {
    fn name(&self) -> &'static str {
        "LanceSearchExec"
    }

    fn source(&self) -> &Source {
        &self.source
    }

    fn open<'a>(
        &'a self,
        mut inputs: Vec<Plan>,
        context: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Plan>> {
        Box::pin(async move {
            let (dataset, caches) = self
                .versions
                .get(&self.source, &context.runtime_env())
                .await?;
            self.search.check(dataset.schema())?;
            let (search, schema) = (self.search.clone(), Arc::clone(&self.schema));
            let mut node = SearchExec::new(dataset, caches, search, schema, inputs.pop());
            node.verify_checksums = self.verify_checksums;
            Ok(Arc::new(node) as Plan)
        })
    }
}
