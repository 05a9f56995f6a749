//! TRUNCATE. It reads no rows, so it empties whatever version is newest when it commits.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use lance::Dataset;
use lance::dataset::transaction::Operation;

use super::change_exec::{Action, LanceChangeExec};
use crate::dataset::{Table, fragment_sizes};
use crate::options::LanceOptions;
use crate::write::{Change, InputOrder, Ledger, Target, WriteMetrics, check_writable, commit};

pub(crate) async fn plan_truncate(
    session: &dyn Session,
    table: &Table,
    options: &LanceOptions,
) -> Result<Arc<dyn ExecutionPlan>> {
    check_writable(table)?;
    let target = Target::for_change(table.snapshot(session).await?, options, false).await?;
    Ok(Arc::new(LanceChangeExec::new(
        Truncate(target),
        None,
        InputOrder::default(),
    )))
}

struct Truncate(Arc<Target>);

#[async_trait]
impl Action for Truncate {
    fn name(&self) -> &'static str {
        "TRUNCATE"
    }

    fn target(&self) -> &Target {
        &self.0
    }

    async fn run(
        &self,
        _: Vec<SendableRecordBatchStream>,
        _: Arc<TaskContext>,
        _: WriteMetrics,
    ) -> Result<u64> {
        let mut change = RemoveAll { rows: 0 };
        commit(&self.0, &mut change, Ledger::new(&self.0)).await?;
        Ok(change.rows)
    }
}

struct RemoveAll {
    rows: u64,
}

#[async_trait]
impl Change for RemoveAll {
    async fn operation(
        &mut self,
        latest: Option<&Arc<Dataset>>,
        _: &Ledger,
    ) -> Result<Option<Operation>> {
        self.rows = 0;
        let Some(latest) = latest.filter(|latest| !latest.fragments().is_empty()) else {
            return Ok(None);
        };
        let sizes = fragment_sizes(latest).await?;
        self.rows = sizes
            .iter()
            .map(|size| u64::from(size.rows - size.deleted))
            .sum();
        Ok(Some(Operation::Delete {
            updated_fragments: vec![],
            deleted_fragment_ids: latest
                .fragments()
                .iter()
                .map(|fragment| fragment.id)
                .collect(),
            predicate: "true".to_owned(),
        }))
    }
}
