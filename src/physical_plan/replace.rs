//! REPLACE INTO: an upsert by primary key.
//!
//! The input is read to its end to find the last row of each key, and those rows are staged. The
//! stored rows that they replace are looked up only at commit, in the very version that the commit
//! follows, so concurrent upserts all succeed and leave one row for each key.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, FieldRef, UInt64Type};
use datafusion::catalog::Session;
use datafusion::common::{
    Column, DataFusionError, Result, internal_err, plan_datafusion_err, plan_err,
};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_core::ROW_ADDR;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use super::change_exec::{Action, LanceChangeExec, state_of};
use super::input_order::InputOrder;
use super::insert::check_bounded;
use super::replace_keys::ReplaceKeys;
use super::replaced_rows::ReplacedRows;
use crate::error::without_credentials;
use crate::format::batch_bytes;
use crate::scan::ScanSource;
use crate::table::primary_key;
use crate::transaction::{Change, Dependency, RowChange, StagedFiles, Target, WriteTransaction};
use crate::writer::{
    Converter, FragmentWriter, RowIds, SpillBuffer, WriteMetrics, buffer_size, converted,
    cooperative, run_all,
};

pub(crate) async fn plan_replace(
    session: &dyn Session,
    source: &ScanSource,
    new_columns: &[FieldRef],
    input: Arc<dyn ExecutionPlan>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let (table, state) = (source.table(), state_of(session)?);

    check_bounded(&input)?;
    if source.fragments().is_some() {
        return plan_err!("REPLACE INTO needs the whole table, not some of its fragments");
    }
    let (dataset, reads_target) = table.version_to_change(session).await?;
    let (names, uri) = (
        primary_key(dataset.schema()),
        without_credentials(table.uri()),
    );
    if names.is_empty() {
        return plan_err!("REPLACE INTO needs a table with a PRIMARY KEY, and {uri} has none");
    }
    let target = Target::for_change(dataset, &source.options(session), reads_target).await?;
    let target = target.with_new_columns(new_columns).await?;
    Converter::for_target(&target, &input.schema())?;
    let key = names.iter().map(|name| {
        let nested =
            |_| plan_datafusion_err!("REPLACE INTO cannot use the nested key {name} of {uri}");
        target.schema().index_of(name).map_err(nested)
    });
    let action = Replace {
        key: key.collect::<Result<_>>()?,
        state: state.clone(),
        source: source.clone(),
        target,
    };

    // Which row is last must not depend on how the optimizer deals batches out to threads. So the
    // input is optimized here, without that, and then hidden.
    let mut config = state.config_options().as_ref().clone();
    config.optimizer.enable_round_robin_repartition = false;
    config.optimizer.repartition_file_scans = false;
    let (input, order) = InputOrder::expose(input)?;
    let mut plan: Arc<dyn ExecutionPlan> =
        Arc::new(LanceChangeExec::new(action, Some(input), order));
    for rule in state.physical_optimizers() {
        plan = rule.optimize(plan, &config)?;
    }
    match plan.downcast_ref::<LanceChangeExec>() {
        Some(node) => Ok(Arc::new(node.sealed())),
        None => Ok(plan),
    }
}

struct Replace {
    target: Arc<Target>,
    source: ScanSource,
    state: SessionState,
    /// Positions of the key's columns.
    key: Vec<usize>,
}

/// One partition of the input, buffered until the last row of each key is known.
struct BufferedInput {
    pieces: Vec<Piece>,
    spill: SpillBuffer,
    rows: usize,
}

enum Piece {
    InMemory(RecordBatch),
    Spilled(Range<u64>),
}

impl Action for Replace {
    fn name(&self) -> &'static str {
        "REPLACE"
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn reads_in_order(&self) -> bool {
        true
    }

    fn run<'a>(
        &'a self,
        inputs: Vec<SendableRecordBatchStream>,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> BoxFuture<'a, Result<u64>> {
        Box::pin(async move {
            let keys = Arc::new(Mutex::new(ReplaceKeys::new(&self.key_types(), &context)?));
            let budget = buffer_size(self.target.settings(), &context, inputs.len());
            let buffers = inputs.into_iter().enumerate().map(|(number, input)| {
                let (input, spill) = (
                    converted(&self.target, input),
                    SpillBuffer::new(&context, budget),
                );
                buffer_input(number, input, spill, self.key.clone(), Arc::clone(&keys))
            });
            let buffered = run_all(buffers).await?;
            let count = buffered.iter().map(|buffered| buffered.rows as u64).sum();
            if count == 0 && self.target.spec.new_columns == 0 {
                return Ok(0);
            }
            let winners = keys
                .lock()
                .winners(buffered.iter().map(|buffered| buffered.rows));
            let rows = buffered
                .into_iter()
                .zip(winners)
                .map(|(buffered, winners)| self.replay(buffered, winners));
            let (rows, transaction) = (rows.collect(), WriteTransaction::begin(&self.target));
            let staged = async {
                let files = transaction.staged_files();
                let writer = FragmentWriter::new(&self.target, files, context, metrics).await?;
                Ok(Upsert {
                    replace: self,
                    keys,
                    count,
                    change: RowChange::new(writer.run(rows, RowIds::New).await?, None),
                    replaced: ReplacedRows::default(),
                })
            };
            let staged: Result<Upsert<'_>> = staged.await;
            transaction.commit(staged).await?;
            Ok(count)
        })
    }
}

async fn buffer_input(
    number: usize,
    input: Result<SendableRecordBatchStream>,
    spill: SpillBuffer,
    key: Vec<usize>,
    keys: Arc<Mutex<ReplaceKeys>>,
) -> Result<BufferedInput> {
    let (mut input, mut buffered) = (
        input?,
        BufferedInput {
            pieces: vec![],
            spill,
            rows: 0,
        },
    );
    while let Some(batch) = input.try_next().await? {
        keys.lock()
            .add(batch.project(&key)?.columns(), (number, buffered.rows))?;
        buffered.rows += batch.num_rows();
        buffered
            .pieces
            .push(match buffered.spill.try_hold(batch_bytes(&batch)) {
                true => Piece::InMemory(batch),
                false => Piece::Spilled(buffered.spill.spill(&[batch])?),
            });
    }
    Ok(buffered)
}

impl Replace {
    fn key_types(&self) -> Vec<DataType> {
        self.key
            .iter()
            .map(|column| self.target.schema().field(*column).data_type().clone())
            .collect()
    }

    /// The rows of `buffered` that are `winners`.
    fn replay(
        &self,
        BufferedInput { pieces, spill, .. }: BufferedInput,
        winners: BooleanArray,
    ) -> SendableRecordBatchStream {
        let batches = futures::stream::iter(pieces).map(move |piece| {
            let batches = match piece {
                Piece::InMemory(batch) => vec![batch],
                Piece::Spilled(range) => spill.read(&range)?,
            };
            Ok::<_, DataFusionError>(futures::stream::iter(batches.into_iter().map(Ok)))
        });
        let mut start = 0;
        let kept = batches
            .try_flatten()
            .map(move |batch: Result<RecordBatch>| {
                let batch = batch?;
                let winners = winners.slice(start, batch.num_rows());
                start += batch.num_rows();
                Ok(filter_record_batch(&batch, &winners)?)
            });
        cooperative(Arc::clone(self.target.schema()), kept)
    }

    /// The addresses of the rows in `fragments` of `dataset` that have one of `keys`.
    async fn stored_rows(
        &self,
        dataset: &Arc<Dataset>,
        fragments: Vec<u64>,
        keys: &Mutex<ReplaceKeys>,
    ) -> Result<RoaringTreemap> {
        let pinned = self.source.pinned_to(dataset).with_fragments(fragments);
        let names = Vec::from_iter(
            self.key
                .iter()
                .map(|column| self.target.schema().field(*column).name().as_str()),
        );
        let column = |name: &str| Expr::Column(Column::new_unqualified(name));
        let Some(first) = names.first() else {
            return internal_err!("a primary key has no columns");
        };
        let filter = keys.lock().filter(
            column(first),
            pinned.table().schema().field_with_name(first)?.data_type(),
        )?;
        let columns = names
            .iter()
            .chain([&ROW_ADDR])
            .map(|name| column(name))
            .collect();
        let pinned = pinned.with_system_columns(&[ROW_ADDR])?;
        let mut batches = pinned.query(&self.state, columns, Some(filter)).await?;
        let (mut found, types) = (RoaringTreemap::new(), self.key_types());
        while let Some(batch) = batches.try_next().await? {
            let stored = batch
                .columns()
                .iter()
                .zip(&types)
                .map(|(column, stored)| cast(column, stored));
            let matches = keys
                .lock()
                .matches(&stored.collect::<Result<Vec<_>, _>>()?)?;
            let addresses = batch.column(types.len()).as_primitive::<UInt64Type>();
            found.extend(matches.into_iter().map(|row| addresses.value(row)));
        }
        Ok(found)
    }
}

struct Upsert<'a> {
    replace: &'a Replace,
    keys: Arc<Mutex<ReplaceKeys>>,
    change: RowChange,
    count: u64,
    replaced: ReplacedRows,
}

impl Change for Upsert<'_> {
    fn dependency(&self) -> Dependency {
        self.replace.target.input_dependency()
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        staged: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            let target = &self.replace.target;
            target.check_columns(latest)?;
            let unsearched = self.replaced.unsearched(latest);
            // Without rows of its own, it only adds columns.
            if self.count > 0 && !unsearched.is_empty() {
                let found = self.replace.stored_rows(latest, unsearched, &self.keys);
                self.replaced.add(latest, found.await?);
            }
            self.change
                .operation(target, self.replaced.addresses(), latest, staged)
                .await
        })
    }
}
