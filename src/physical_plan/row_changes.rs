//! Applies the rows of a rewritten DELETE, UPDATE or MERGE to the table.
//!
//! Each input row has the address of a stored row, or NULL. If the statement adds rows, it also has
//! the table's columns, and its stable row id where there are any. A MERGE adds the columns named
//! below, whose dot keeps them apart from stored ones. If the rows omit the columns that an update
//! keeps, [`ColumnUpdates`] stages the updated ones.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, UInt64Type};
use datafusion::common::{DataFusionError, Result, exec_err, internal_datafusion_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_core::{ROW_ADDR, ROW_ID};
use lance_table::format::Fragment;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use super::column_updates::{ColumnUpdates, Staging};
use super::read_set::{ReadSet, RowsRead, Selection, hash_keys};
use crate::options::IsolationLevel;
use crate::scan::ScanSource;
use crate::transaction::{
    Change, ColumnRewrite, Dependency, RowChange, StagedFiles, Target, WriteTransaction,
};
use crate::writer::{
    AddressedRows, Converter, FragmentWriter, KeptBlobs, RowIds, WriteMetrics, cooperative, run_all,
};

/// True for the rows that a clause applies to. The others were only read.
pub(crate) const APPLIES: &str = "change.applies";
/// True for the rows that are inserted or updated.
pub(crate) const ADDS_ROW: &str = "change.adds_row";
/// Starts the names of the source's join keys.
pub(crate) const KEY_PREFIX: &str = "change.key_";

/// What a statement can do to rows.
#[derive(Debug, Clone)]
pub(crate) struct Effects {
    /// The columns that it adds to the table.
    pub(crate) new_columns: Vec<FieldRef>,
    pub(crate) name: &'static str,
    pub(crate) inserts: bool,
    /// The columns that it assigns, if it updates.
    pub(crate) updates: Option<Vec<String>>,
    /// An updated row comes with just those columns.
    pub(crate) omits_kept: bool,
}

/// One run of a statement, planned on the version `read`.
pub(crate) struct RowChanges {
    pub(crate) state: SessionState,
    pub(crate) target: Arc<Target>,
    source: ScanSource,
    read: Arc<Dataset>,
    selection: Selection,
    changed_columns: Option<Vec<String>>,
    blobs: Arc<KeptBlobs>,
    splitter: Arc<Splitter>,
}

impl RowChanges {
    pub(crate) async fn plan(
        state: &SessionState,
        source: &ScanSource,
        read: Arc<Dataset>,
        input: &Schema,
        effects: &Effects,
        selection: Selection,
    ) -> Result<Self> {
        let whole_rows = effects.updates.as_deref().filter(|_| !effects.omits_kept);
        let keeps_ids = read.manifest.uses_stable_row_ids() && whole_rows.is_some();
        if effects.updates.is_some() {
            // If an updated row is written whole, what the query does not carry would be lost.
            let known = whole_rows.map_or(&**source.table().schema(), |_| input);
            let columns = read.schema().fields.iter().map(|field| field.name.as_str());
            let mut needed = columns.chain(keeps_ids.then_some(ROW_ID));
            if let Some(name) = needed.find(|name| known.index_of(name).is_err()) {
                let change = format!("it has gained column \"{name}\"");
                return Err(source.table().columns_changed(&change));
            }
        }
        let is_stored =
            |new: &&FieldRef| read.schema().fields.iter().any(|f| f.name == *new.name());
        if let (Some(_), Some(new)) = (&effects.updates, effects.new_columns.iter().find(is_stored))
        {
            // The query takes its stored values to be NULL.
            let change = format!("it has gained column \"{}\"", new.name());
            return Err(source.table().columns_changed(&change));
        }
        let row_ids = match (keeps_ids, effects.inserts) {
            (false, _) => RowIds::New,
            (true, false) => RowIds::Kept,
            (true, true) => RowIds::Mixed,
        };
        let target = Target::for_change(Arc::clone(&read), &source.options(state), true).await?;
        let target = target.with_new_columns(&effects.new_columns).await?;
        let (assigned, adds_row) = (whole_rows, input.index_of(ADDS_ROW).ok());
        let blobs = KeptBlobs::new(&read, source.table().opened(), input, assigned, adds_row)?;
        let mut splitter = Splitter::new(&target, blobs.schema(), effects, row_ids)?;
        if let Some(assigned) = effects.updates.as_deref().filter(|_| effects.omits_kept) {
            let updates = ColumnUpdates::plan(source, &read, &target, input, assigned)?;
            splitter.updates = Some(updates);
        }
        Ok(Self {
            splitter: Arc::new(splitter),
            blobs,
            state: state.clone(),
            target,
            source: source.clone(),
            read,
            selection,
            changed_columns: effects.updates.clone(),
        })
    }

    /// Commits the changes, and returns the number of rows concerned.
    pub(crate) async fn run(
        &self,
        inputs: Vec<SendableRecordBatchStream>,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<u64> {
        let transaction = WriteTransaction::begin(&self.target);
        let seen = Arc::new(Mutex::new(Seen {
            changes: Changes::default(),
            memory: MemoryConsumer::new("the keys of a MERGE").register(context.memory_pool()),
        }));
        let added = self
            .stage(inputs, &seen, transaction.staged_files(), context, metrics)
            .await;
        let changes = std::mem::take(&mut seen.lock().changes);
        let Changes {
            deleted,
            count,
            inserts,
            mut read,
        } = changes;
        read.addresses |= &deleted;
        if added.is_ok() && count == 0 && self.target.spec.new_columns == 0 {
            return Ok(0);
        }
        let staged = added.map(|(added, rewrite)| StagedChanges {
            statement: self,
            deleted: deleted - rewrite.addresses(),
            rewrite,
            change: RowChange::new(added, self.changed_columns.clone()),
            read_set: ReadSet::new(
                &self.source,
                &self.state,
                &self.read,
                &self.selection,
                read,
                inserts,
            ),
        });
        transaction.commit(staged).await?;
        Ok(count)
    }

    async fn stage(
        &self,
        inputs: Vec<SendableRecordBatchStream>,
        seen: &Arc<Mutex<Seen>>,
        staged: &StagedFiles,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<(Vec<Fragment>, ColumnRewrite)> {
        let updates = self.splitter.updates.as_ref();
        let buffer = updates.map(|it| it.buffer(&context)).transpose()?;
        let added = inputs.into_iter().map(|input| {
            let (splitter, seen) = (Arc::clone(&self.splitter), Arc::clone(seen));
            let buffer = buffer.clone();
            let batches = self.blobs.fill(input).map(move |batch| {
                let added = splitter.split(&batch?, &seen, buffer.as_deref())?;
                Ok::<_, DataFusionError>(futures::stream::iter(added.into_iter().map(Ok)))
            });
            cooperative(Arc::clone(&self.splitter.schema), batches.try_flatten())
        });
        let added: Vec<_> = added.collect();
        let added = if self.splitter.converter.is_none() {
            run_all(added.into_iter().map(TryStreamExt::try_collect::<Vec<_>>)).await?;
            vec![]
        } else {
            let (context, metrics) = (Arc::clone(&context), metrics.clone());
            let writer = FragmentWriter::new(&self.target, staged, context, metrics).await?;
            writer.run(added, self.splitter.row_ids).await?
        };
        let (Some(updates), Some(buffer)) = (updates, buffer) else {
            return Ok((added, ColumnRewrite::default()));
        };
        let staging = Staging {
            state: &self.state,
            files: staged,
            context,
            metrics,
        };
        let (rewrite, moved) = Box::pin(updates.stage(&buffer, &staging)).await?;
        Ok(([moved, added].concat(), rewrite))
    }
}

/// What the partitions of the input have held so far.
struct Seen {
    changes: Changes,
    memory: MemoryReservation,
}

#[derive(Default)]
struct Changes {
    deleted: RoaringTreemap,
    count: u64,
    inserts: bool,
    read: RowsRead,
}

/// Takes the rows of a change apart, into addresses to delete and rows to stage.
struct Splitter {
    statement: &'static str,
    updates: Option<ColumnUpdates>,
    address: usize,
    applies: Option<usize>,
    adds_row: Option<usize>,
    keys: Vec<usize>,
    row_id: Option<usize>,
    row_ids: RowIds,
    values: Vec<usize>,
    converter: Option<Converter>,
    /// Of the rows to stage.
    schema: SchemaRef,
}

impl Splitter {
    fn new(target: &Target, input: &Schema, effects: &Effects, row_ids: RowIds) -> Result<Self> {
        let (applies, adds_row) = (input.index_of(APPLIES).ok(), input.index_of(ADDS_ROW).ok());
        let columns =
            (0..input.fields().len()).filter(|at| ![applies, adds_row].contains(&Some(*at)));
        let (keys, values): (Vec<_>, Vec<_>) =
            columns.partition(|at| input.field(*at).name().starts_with(KEY_PREFIX));
        let adds = effects.inserts || effects.updates.is_some() && !effects.omits_kept;
        let row_id = (row_ids != RowIds::New)
            .then(|| input.index_of(ROW_ID))
            .transpose()?;
        let mut fields = target.schema().fields().to_vec();
        fields.extend(row_id.map(|_| Arc::new(Field::new(ROW_ID, DataType::UInt64, true))));
        Ok(Self {
            statement: effects.name,
            updates: None,
            address: input.index_of(ROW_ADDR)?,
            applies,
            adds_row,
            keys,
            row_id,
            row_ids,
            converter: adds
                .then(|| Converter::for_target(target, &input.project(&values)?))
                .transpose()?,
            values,
            schema: Arc::new(Schema::new_with_metadata(
                fields,
                target.schema().metadata().clone(),
            )),
        })
    }

    fn split(
        &self,
        batch: &RecordBatch,
        seen: &Mutex<Seen>,
        buffer: Option<&AddressedRows>,
    ) -> Result<Vec<RecordBatch>> {
        self.record(batch, seen)?;
        let mut batch = match self.adds_row {
            Some(column) => filter_record_batch(batch, flags(batch, column)?)?,
            None => batch.clone(),
        };
        if let (Some(updates), Some(buffer)) = (&self.updates, buffer) {
            batch = updates.hold(&batch, buffer)?;
        }
        let Some(converter) = &self.converter else {
            return Ok(vec![]);
        };
        let mut start = 0;
        let converted = converter
            .convert(&batch.project(&self.values)?)?
            .into_iter();
        let added = converted.map(|rows| {
            let mut columns = rows.columns().to_vec();
            columns.extend(
                self.row_id
                    .map(|ids| batch.column(ids).slice(start, rows.num_rows())),
            );
            start += rows.num_rows();
            Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
        });
        added.collect()
    }

    /// Notes which stored rows and keys the statement reads, and which rows go.
    fn record(&self, batch: &RecordBatch, seen: &Mutex<Seen>) -> Result<()> {
        let addresses = batch.column(self.address).as_primitive_opt::<UInt64Type>();
        let addresses = addresses.ok_or_else(mistyped)?;
        let applies = self
            .applies
            .map(|column| flags(batch, column))
            .transpose()?;
        let keys = Vec::from_iter(self.keys.iter().map(|at| Arc::clone(batch.column(*at))));
        let hashes = applies
            .map(|_| hash_keys(&keys, batch.num_rows()))
            .transpose()?;

        let mut seen = seen.lock();
        let changes = &mut seen.changes;
        for (row, address) in addresses.iter().enumerate() {
            let applies = applies.is_none_or(|applies| applies.value(row));
            let hash = hashes.as_ref().map(|hashes| hashes[row]);
            changes.count += u64::from(applies);
            let Some(address) = address else {
                changes.inserts |= applies;
                changes.read.unmatched_keys.extend(hash);
                continue;
            };
            changes.read.matched_keys.extend(hash);
            if !applies {
                changes.read.addresses.insert(address);
            } else if !changes.deleted.insert(address) {
                return exec_err!(
                    "{} matched one row of the table with more than one row of the source",
                    self.statement
                );
            }
        }
        let held = changes.read.matched_keys.capacity() + changes.read.unmatched_keys.capacity();
        // The keys cannot spill, so the join has to make room for them.
        seen.memory.resize(held * size_of::<u64>());
        Ok(())
    }
}

fn flags(batch: &RecordBatch, column: usize) -> Result<&BooleanArray> {
    batch.column(column).as_boolean_opt().ok_or_else(mistyped)
}

fn mistyped() -> DataFusionError {
    internal_datafusion_err!("the rows of a change have the wrong types")
}

struct StagedChanges<'a> {
    statement: &'a RowChanges,
    deleted: RoaringTreemap,
    change: RowChange,
    rewrite: ColumnRewrite,
    read_set: ReadSet<'a>,
}

impl Change for StagedChanges<'_> {
    fn dependency(&self) -> Dependency {
        let RowChanges { source, state, .. } = self.statement;
        match source.options(state).isolation_level {
            IsolationLevel::WriteSerializable => Dependency::Schema,
            IsolationLevel::Serializable => Dependency::AllRows,
        }
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        staged: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            self.read_set.check(latest).await?;
            let target = &self.statement.target;
            let rest = self.change.operation(target, &self.deleted, latest, staged);
            self.rewrite.join(rest.await?, latest).await
        })
    }
}
