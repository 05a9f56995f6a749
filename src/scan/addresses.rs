//! A scan of the rows at given addresses.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;
use roaring::RoaringTreemap;

use super::access::AccessPlan;
use super::exec::LanceScanExec;
use super::source::ScanSource;

impl ScanSource {
    /// Plans a scan of the live rows at `addresses` that pass `filters`. The source must be pinned,
    /// because an address means something only in one version.
    pub(crate) async fn plan_addresses(
        &self,
        session: &dyn Session,
        projection: &Vec<usize>,
        filters: &[Expr],
        addresses: &RoaringTreemap,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let wanted = addresses.bitmaps().map(|(id, rows)| (u64::from(id), rows));
        let wanted: HashMap<_, _> = wanted.collect();
        let source = self.clone().with_fragments(wanted.keys().copied());
        let mut plan = source
            .plan(session, Some(projection), filters, None)
            .await?;
        let mut access = AccessPlan::clone(&plan.access);
        access.narrow(|fragment| {
            let size = plan.sizes[fragment.position];
            match wanted.get(&plan.fragment(fragment.position).id) {
                Some(rows) if rows.len() == u64::from(size.rows) => {}
                Some(rows) => fragment.retain_rows(rows),
                None => fragment.ranges.clear(),
            }
        });
        plan.access = Arc::new(access);
        Ok(Arc::new(LanceScanExec::for_session(plan, session)))
    }
}
