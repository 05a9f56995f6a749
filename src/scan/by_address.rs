//! Scans rows that the caller knows by address, as a change does for the columns that it keeps.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::catalog::{Session, TableProvider};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use roaring::RoaringTreemap;

use super::access::AccessPlan;
use super::exec::LanceScanExec;
use super::plan::ScanPlan;
use super::source::ScanSource;
use super::width::stored_width;
use crate::table::FragmentSize;

/// A scan of some columns, whose rows are yet to be chosen.
pub(crate) struct AddressScan {
    plan: ScanPlan,
    config: ConfigOptions,
}

impl AddressScan {
    pub(crate) async fn new(
        source: &ScanSource,
        session: &dyn Session,
        columns: &[&str],
    ) -> Result<Self> {
        let schema = source.schema();
        let projection = columns.iter().map(|name| schema.index_of(name));
        let projection = projection.collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            plan: Box::pin(source.plan(session, Some(&projection), &[], None)).await?,
            config: session.config_options().clone(),
        })
    }

    /// The size of each fragment, in the manifest's order.
    pub(crate) fn sizes(&self) -> &[FragmentSize] {
        &self.plan.sizes
    }

    /// The estimated bytes of one value of each column, in the fragment at `position`.
    pub(crate) fn widths(&self, position: usize) -> impl Iterator<Item = u64> {
        let columns = self.plan.spec.output.iter();
        columns.map(move |column| stored_width(&self.plan, *column, position))
    }

    /// The live rows at `addresses`, in storage order, as up to `partitions` consecutive streams.
    pub(crate) fn read(
        &self,
        addresses: &RoaringTreemap,
        partitions: usize,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<SendableRecordBatchStream>> {
        let wanted: HashMap<_, _> = addresses.bitmaps().collect();
        let rows_of = |position| wanted.get(&(self.plan.fragment(position).id as u32));
        let mut access = AccessPlan::whole(&self.plan.sizes, |at| rows_of(at).is_some());
        access.narrow(|fragment| {
            if let Some(rows) = rows_of(fragment.position) {
                fragment.retain_rows(rows);
            }
        });
        let mut plan = self.plan.clone();
        plan.access = Arc::new(access);
        let mut config = self.config.clone();
        config.execution.target_partitions = partitions;
        let scan: Arc<dyn ExecutionPlan> = Arc::new(LanceScanExec::new(plan, &config));
        (0..scan.output_partitioning().partition_count())
            .map(|partition| scan.execute(partition, Arc::clone(context)))
            .collect()
    }
}
