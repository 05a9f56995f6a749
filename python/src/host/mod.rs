//! A Lance table for datafusion-python, which holds another copy of DataFusion and of Tokio.
//!
//! The host's session is opaque from here, and its threads are not in our runtime. So planning uses
//! a session state of our own, on our threads.

mod insert;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_ffi::proto::logical_extension_codec::FFI_LogicalExtensionCodec;
use datafusion_ffi::table_provider::FFI_TableProvider;
use datafusion_lance::LanceTableProvider;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::from_python;
use crate::runtime::runtime;

/// The host must be DataFusion 54: the layouts of other releases differ, and nothing here can tell.
pub(crate) fn export<'py>(
    table: LanceTableProvider,
    codec: &Bound<'py, PyCapsule>,
) -> PyResult<Bound<'py, PyCapsule>> {
    let pointer = codec.pointer_checked(Some(c"datafusion_logical_extension_codec"))?;
    // SAFETY: in DataFusion 54, a capsule of that name holds this `repr(C)` type. The capsule is
    // borrowed while the value is cloned. There is no safe way to read a capsule.
    #[allow(unsafe_code)]
    let host_codec = unsafe { pointer.cast::<FFI_LogicalExtensionCodec>().as_ref() }.clone();
    let state = SessionStateBuilder::new_with_default_features().build();
    let provider = FFI_TableProvider::new_with_ffi_codec(
        Arc::new(HostTable { table, state }),
        true,
        Some(runtime()?.handle().clone()),
        host_codec,
    );
    let name = c"datafusion_table_provider".to_owned();
    PyCapsule::new(codec.py(), provider, Some(name))
}

/// Starts `work` on our runtime. Dropping the future cancels it.
fn on_runtime<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = runtime().map(|runtime| {
        let _entered = runtime.enter();
        SpawnedTask::spawn(work)
    });
    async {
        let joined = task.map_err(from_python)?.await;
        joined.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    }
}

#[derive(Debug)]
struct HostTable {
    table: LanceTableProvider,
    /// Kept from query to query, because the scans that one state plans together share a version.
    state: SessionState,
}

impl HostTable {
    fn state_like(&self, host: &dyn Session) -> SessionState {
        let mut state = self.state.clone();
        *state.config_mut().options_mut() = host.config_options().clone();
        state
    }
}

#[async_trait]
impl TableProvider for HostTable {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        self.table.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        host: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (table, state) = (self.table.clone(), self.state_like(host));
        let (projection, filters) = (projection.cloned(), filters.to_vec());
        on_runtime(async move { (table.scan(&state, projection.as_ref(), &filters, limit)).await })
            .await
    }

    async fn insert_into(
        &self,
        host: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (table, state) = (self.table.clone(), self.state_like(host));
        on_runtime(insert::plan(table, state, input, operation)).await
    }
}
