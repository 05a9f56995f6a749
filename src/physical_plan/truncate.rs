//! TRUNCATE. It reads no rows, so it empties whatever version is newest when it commits.

use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;

use super::change_exec::{Action, LanceChangeExec};
use super::input_order::InputOrder;
use crate::options::LanceOptions;
use crate::table::mem_wal::{self, Unsupported};
use crate::table::{Table, fragment_sizes};
use crate::transaction::{Change, Dependency, StagedFiles, Target, WriteTransaction};
use crate::writer::WriteMetrics;

pub(crate) async fn plan_truncate(
    session: &dyn Session,
    table: &Table,
    options: &LanceOptions,
) -> Result<Arc<dyn ExecutionPlan>> {
    let (dataset, _) = table.version_to_change(session).await?;
    mem_wal::refuse(&dataset, Unsupported::ReplaceRows).await?;
    let target = Target::for_change(dataset, options, false).await?;
    Ok(Arc::new(LanceChangeExec::new(
        Truncate(target),
        None,
        InputOrder::default(),
    )))
}

struct Truncate(Arc<Target>);

impl Action for Truncate {
    fn name(&self) -> &'static str {
        "TRUNCATE"
    }

    fn target(&self) -> &Target {
        &self.0
    }

    fn run<'a>(
        &'a self,
        _: Vec<SendableRecordBatchStream>,
        _: Arc<TaskContext>,
        _: WriteMetrics,
    ) -> BoxFuture<'a, Result<u64>> {
        Box::pin(async move {
            let transaction = WriteTransaction::begin(&self.0);
            let (_, change) = transaction.commit(Ok(RemoveAll { rows: 0 })).await?;
            Ok(change.rows)
        })
    }
}

struct RemoveAll {
    rows: u64,
}

impl Change for RemoveAll {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            self.rows = 0;
            if latest.fragments().is_empty() {
                return Ok(None);
            }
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
        })
    }
}
