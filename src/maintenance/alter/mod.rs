//! Adds, drops, renames and retypes columns, all in one version.
//!
//! The changes are applied to a [`SchemaUpdate`]. Columns that need values get them in one
//! new file per fragment, computed by DataFusion, so that a cast means what it means in a query.
//! The layout and the key are in the metadata of their fields, and follow them.

mod fill;
mod queried;
mod update;

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{Column, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder};
use datafusion::prelude::DataFrame;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance::datatypes::Schema;
use lance_table::format::Fragment;

use super::check::check_files;
use crate::error::Error;
use crate::options::LanceOptions;
use crate::scan::ScanSource;
use crate::stats;
use crate::table::mem_wal::{self, Unsupported};
use crate::transaction::{Change, Dependency, StagedFiles, Target, WriteTransaction};
pub(crate) use update::SchemaUpdate;

pub(crate) async fn commit(state: &SessionState, mut update: SchemaUpdate<'_>) -> Result<()> {
    let dataset = update.dataset;
    update.keep_a_file()?;
    if !update.is_changed() {
        return Ok(());
    }
    let tightened = update.made_required();
    let computes = update.needs_values();
    if computes {
        mem_wal::refuse(dataset, Unsupported::ComputeColumn).await?;
    }
    let reads_rows = computes || !tightened.is_empty();
    let target = Target::for_change(
        Arc::clone(dataset),
        &LanceOptions::of(state.config_options()),
        reads_rows,
    )
    .await?;
    let transaction = WriteTransaction::begin(&target);
    let staged = async {
        if computes && LanceOptions::of(state.config_options()).verify_checksums {
            check_files(dataset, dataset.fragments(), &[]).await?;
        }
        for column in &tightened {
            refuse_nulls(state, dataset, column).await?;
        }
        let new_columns = update.new_columns();
        let fragments = match computes {
            true => {
                let queried = match &update.queried {
                    Some(table) => Some(table.compute(state, &target, &new_columns).await?),
                    None => None,
                };
                let staged = transaction.staged_files();
                Some(fill::write(state, dataset, &new_columns, queried, staged).await?)
            }
            false => None,
        };
        let schema = update.finish(fill::assign_ids(dataset, &new_columns)?)?;
        Ok(NewColumns {
            read: Arc::clone(dataset),
            reads_rows,
            schema,
            fragments,
            adds_fields: !new_columns.is_empty(),
            preserves_nullability: tightened.is_empty()
                && new_columns.iter().all(|new| new.field.is_nullable()),
        })
    };
    let staged = staged.await;
    let (committed, _) = transaction.commit(staged).await?;
    // The change has taken effect, and statistics are only advisory.
    if computes && let Err(error) = stats::analyze(&committed).await {
        log::warn!("no statistics were recorded for the new columns: {error}");
    }
    Ok(())
}

async fn refuse_nulls(state: &SessionState, dataset: &Arc<Dataset>, column: &str) -> Result<()> {
    let whole = ScanSource::new(Arc::clone(dataset)).pinned_to(dataset);
    let nulls = LogicalPlanBuilder::scan("altered", provider_as_source(Arc::new(whole)), None)?
        .filter(Expr::Column(Column::from_name(column)).is_null())?
        .limit(0, Some(1))?;
    if DataFrame::new(state.clone(), nulls.build()?)
        .count()
        .await?
        > 0
    {
        return plan_err!("column '{column}' holds NULLs, so it cannot be NOT NULL");
    }
    Ok(())
}

struct NewColumns {
    read: Arc<Dataset>,
    reads_rows: bool,
    schema: Schema,
    /// The fragments with their new files, if any were written.
    fragments: Option<Vec<Fragment>>,
    adds_fields: bool,
    preserves_nullability: bool,
}

impl Change for NewColumns {
    fn dependency(&self) -> Dependency {
        match self.reads_rows {
            true => Dependency::AllRows,
            false => Dependency::Schema,
        }
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            // The new schema carries the old metadata, and the new fields took the next free ids.
            if latest.schema() != self.read.schema()
                || latest.manifest().max_field_id() > self.read.manifest().max_field_id()
            {
                let reason = "another writer changed the columns after this statement read them; run it again";
                return Err(Error::conflict(self.read.uri(), reason));
            }
            let schema = Schema {
                fields: self.schema.fields.clone(),
                metadata: latest.schema().metadata.clone(),
            };
            let preserves_nullability = self.preserves_nullability;
            if !self.adds_fields {
                return Ok(Some(Operation::Project {
                    schema,
                    preserves_nullability,
                }));
            }
            let mut fragments = self
                .fragments
                .clone()
                .unwrap_or_else(|| latest.fragments().to_vec());
            // Lance refuses a file of which no column is left.
            let live: HashSet<i32> = schema.field_ids().into_iter().collect();
            for fragment in &mut fragments {
                let lineage = fragment.spilled_row_lineage_field_ids();
                fragment.files.retain(|file| {
                    file.fields
                        .iter()
                        .any(|id| live.contains(id) || lineage.contains(id))
                });
            }
            Ok(Some(Operation::Merge {
                fragments,
                schema,
                preserves_nullability,
            }))
        })
    }
}
