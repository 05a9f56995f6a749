//! Stages the updates of a statement whose query gives only the columns that it sets.
//!
//! The new values are held until the query ends, because only then is it known how many rows of
//! each fragment change. A fragment then either gets a new file for those columns, or its updated
//! rows move to new fragments. Only in the second case are their other columns read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::compute::{filter_record_batch, is_not_null, is_null};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance_core::{ROW_ADDR, ROW_ID};
use lance_table::format::Fragment;
use roaring::{RoaringBitmap, RoaringTreemap};

use crate::scan::{AddressScan, ScanSource};
use crate::table::holds_blobs;
use crate::transaction::{ColumnRewrite, StagedFiles, Target, can_rewrite_columns, row_count};
use crate::writer::{
    AddressLookup, AddressedRows, Converter, FragmentWriter, KeptBlobs, RowIds, UpdatedFragment,
    WriteMetrics, addresses_of, convert_addressed, cooperative, run_all,
};

/// What a statement must save to rewrite columns where it changes a minority of the rows. Rewriting
/// conflicts with every other change to the fragment, and takes it out of those columns' indexes.
const MIN_SAVED_BYTES: u64 = 256 << 10;
/// The size of a blob is not in the data file's. Lance stores larger ones than this outside it.
const ASSUMED_BLOB_BYTES: u64 = 64 << 10;

pub(super) struct ColumnUpdates {
    /// Pinned to `read`, with the system columns.
    source: ScanSource,
    read: Arc<Dataset>,
    target: Arc<Target>,
    /// The target, for the assigned columns alone.
    columns: Arc<Target>,
    /// In the table's order.
    assigned: Vec<String>,
    /// The positions in the input of those columns, and then of the address.
    projection: Vec<usize>,
    projected: Schema,
}

/// What one run of the statement stages with.
pub(super) struct Staging<'a> {
    pub(super) state: &'a SessionState,
    pub(super) files: &'a StagedFiles,
    pub(super) context: Arc<TaskContext>,
    pub(super) metrics: WriteMetrics,
}

impl ColumnUpdates {
    pub(super) fn plan(
        source: &ScanSource,
        read: &Arc<Dataset>,
        target: &Arc<Target>,
        input: &Schema,
        assigned: &[String],
    ) -> Result<Self> {
        let columns = target.for_columns(assigned)?;
        let is_gone = |name: &&String| columns.schema.index_of(name).is_err();
        if let Some(name) = assigned.iter().find(is_gone) {
            let change = format!("it has lost column \"{name}\"");
            return Err(source.table().columns_changed(&change));
        }
        let assigned = Vec::from_iter(columns.schema.fields().iter().map(|f| f.name().clone()));
        let names = assigned.iter().map(String::as_str).chain([ROW_ADDR]);
        let projection = names.map(|name| input.index_of(name));
        let projection = projection.collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            source: (source.pinned_to(read)).with_system_columns(system_columns(read))?,
            read: Arc::clone(read),
            target: Arc::clone(target),
            columns,
            assigned,
            projected: input.project(&projection)?,
            projection,
        })
    }

    /// An empty buffer for [`Self::hold`].
    pub(super) fn buffer(&self, context: &TaskContext) -> Result<Arc<AddressedRows>> {
        let converter = Converter::for_target(&self.columns, &self.projected)?;
        let rows = AddressedRows::new(converter, self.target.settings(), context);
        Ok(Arc::new(rows))
    }

    /// Puts the stored rows of `batch` in `buffer`, and returns the new ones.
    pub(super) fn hold(&self, batch: &RecordBatch, buffer: &AddressedRows) -> Result<RecordBatch> {
        let addresses = batch.column(batch.schema_ref().index_of(ROW_ADDR)?);
        let values = batch.project(&self.projection)?;
        buffer.push(&filter_record_batch(&values, &is_not_null(addresses)?)?)?;
        Ok(filter_record_batch(batch, &is_null(addresses)?)?)
    }

    /// Returns the files for the rows that stay in place, and the fragments of those that move.
    pub(super) async fn stage(
        &self,
        new: &Arc<AddressedRows>,
        staging: &Staging<'_>,
    ) -> Result<(ColumnRewrite, Vec<Fragment>)> {
        let updated = new.addresses();
        if updated.is_empty() {
            return Ok(Default::default());
        }
        let in_place = self.choose(&updated, staging.state).await?;
        let rewrite = self.rewrite_columns(in_place, new, staging).await?;
        let moved = updated - rewrite.addresses();
        Ok((rewrite, self.move_rows(&moved, new, staging).await?))
    }

    /// The fragments in which rewriting the columns takes fewer bytes than moving the rows.
    async fn choose(
        &self,
        updated: &RoaringTreemap,
        state: &SessionState,
    ) -> Result<Vec<UpdatedFragment>> {
        // The table may have been replaced since the statement was planned.
        if !can_rewrite_columns(&self.read, &self.assigned) {
            return Ok(vec![]);
        }
        let fields = &self.read.schema().fields;
        let names = Vec::from_iter(fields.iter().map(|field| field.name.as_str()));
        let scan = AddressScan::new(&self.source, state, &names).await?;
        let updated: HashMap<_, _> = updated.bitmaps().collect();
        let mut kept: HashSet<i32> = self.read.schema().field_ids().into_iter().collect();
        for id in self.columns.spec.schema.field_ids() {
            kept.remove(&id);
        }
        let (mut cheaper, mut saved_on_minorities) = (vec![], 0_u64);
        let fragments = self.read.fragments().iter().zip(scan.sizes());
        for (position, (fragment, &size)) in fragments.enumerate() {
            let Some(&rows) = updated.get(&(fragment.id as u32)) else {
                continue;
            };
            // An overlay would go on hiding the new values. With no file to spare, nothing is saved.
            let mut stored = fragment.files.iter().flat_map(|file| file.fields.iter());
            if !fragment.overlays.is_empty() || !stored.any(|id| kept.contains(id)) {
                continue;
            }
            // Both ways write the new values, so only what each copies counts.
            let (mut in_place, mut moving) = (0_u64, 0_u64);
            let others = u64::from(size.rows).saturating_sub(rows.len());
            for (field, width) in fields.iter().zip(scan.widths(position)) {
                let blob = u64::from(holds_blobs(field)) * ASSUMED_BLOB_BYTES;
                let (bytes, count) = match self.assigned.contains(&field.name) {
                    true => (&mut in_place, others),
                    false => (&mut moving, rows.len()),
                };
                *bytes = bytes.saturating_add(width.max(blob).saturating_mul(count));
            }
            if in_place < moving {
                let is_majority = 2 * rows.len() > u64::from(size.rows - size.deleted);
                if !is_majority {
                    saved_on_minorities = saved_on_minorities.saturating_add(moving - in_place);
                }
                let (id, rows) = (fragment.id, rows.clone());
                cheaper.push((is_majority, UpdatedFragment { id, size, rows }));
            }
        }
        cheaper.retain(|(is_majority, _)| *is_majority || saved_on_minorities >= MIN_SAVED_BYTES);
        Ok(cheaper.into_iter().map(|(_, fragment)| fragment).collect())
    }

    async fn rewrite_columns(
        &self,
        fragments: Vec<UpdatedFragment>,
        new: &Arc<AddressedRows>,
        staging: &Staging<'_>,
    ) -> Result<ColumnRewrite> {
        if fragments.is_empty() {
            return Ok(ColumnRewrite::default());
        }
        let names = Vec::from_iter(self.assigned.iter().map(String::as_str).chain([ROW_ADDR]));
        let scan = AddressScan::new(&self.source, staging.state, &names).await?;
        let threads = staging.state.config().target_partitions().max(1);
        let shares = fragments.chunks(fragments.len().div_ceil(threads));
        let (writers, mut tasks) = (shares.len(), vec![]);
        for (position, share) in shares.enumerate() {
            let others = RoaringTreemap::from_bitmaps(share.iter().map(|fragment| {
                let mut all = RoaringBitmap::new();
                all.insert_range(0..fragment.size.rows);
                (fragment.id as u32, all - &fragment.rows)
            }));
            let old = scan.read(&others, 1, &staging.context)?.pop();
            let old = old.ok_or_else(|| internal_datafusion_err!("a scan has no partition"))?;
            let writer = FragmentWriter::one_of(
                position,
                writers,
                &self.columns,
                staging.files.recorder().clone(),
                Arc::clone(&staging.context),
                staging.metrics.clone(),
            );
            let (writer, share, new) = (writer.await?, share.to_vec(), Arc::clone(new));
            tasks.push(async move { writer.run_columns(share, &new, old).await });
        }
        let files = run_all(tasks.into_iter()).await?;
        Ok(ColumnRewrite {
            fields: self.columns.spec.schema.field_ids(),
            files: files.into_iter().flatten().collect(),
        })
    }

    async fn move_rows(
        &self,
        addresses: &RoaringTreemap,
        new: &Arc<AddressedRows>,
        staging: &Staging<'_>,
    ) -> Result<Vec<Fragment>> {
        if addresses.is_empty() {
            return Ok(vec![]);
        }
        let kept = self.read.schema().fields.iter();
        let kept = kept.filter(|field| !self.assigned.contains(&field.name));
        let (blobs, scanned): (Vec<_>, Vec<_>) = kept.partition(|field| holds_blobs(field));
        let mut names = Vec::from_iter(scanned.iter().map(|field| field.name.as_str()));
        names.extend(system_columns(&self.read));
        let blobs = Vec::from_iter(blobs.iter().map(|field| field.name.as_str()));
        let mover = Arc::new(RowMover::new(self, &blobs, &names)?);

        let scan = AddressScan::new(&self.source, staging.state, &names).await?;
        let threads = staging.state.config().target_partitions();
        let inputs = scan.read(addresses, threads, &staging.context)?;
        let inputs = Vec::from_iter(inputs.into_iter().map(|kept| mover.whole_rows(kept, new)));
        let row_ids = match self.read.manifest.uses_stable_row_ids() {
            true => RowIds::Kept,
            false => RowIds::New,
        };
        let (context, metrics) = (Arc::clone(&staging.context), staging.metrics.clone());
        let writer = FragmentWriter::new(&self.target, staging.files, context, metrics).await?;
        let fragments = writer.run(inputs, row_ids).await?;
        if row_count(&fragments) != addresses.len() {
            return Err(internal_datafusion_err!("an updated row was not found"));
        }
        Ok(fragments)
    }
}

/// The address comes last, where the buffer of new values expects it.
fn system_columns(dataset: &Dataset) -> &'static [&'static str] {
    match dataset.manifest.uses_stable_row_ids() {
        true => &[ROW_ID, ROW_ADDR],
        false => &[ROW_ADDR],
    }
}

/// Joins the columns that moving rows keep to their new values.
struct RowMover {
    /// A placeholder for each blob column, and then the scanned columns.
    kept: SchemaRef,
    blobs: Arc<KeptBlobs>,
    converter: Converter,
    system_columns: usize,
    /// Of the rows to stage.
    schema: SchemaRef,
}

impl RowMover {
    fn new(updates: &ColumnUpdates, blobs: &[&str], scanned: &[&str]) -> Result<Self> {
        let (read, target) = (&updates.read, &updates.target);
        let table = updates.source.schema();
        let field = |name: &&str| Ok(table.field_with_name(name)?.clone().with_nullable(true));
        let kept = blobs.iter().chain(scanned).map(field);
        let kept = Arc::new(Schema::new(kept.collect::<Result<Vec<_>>>()?));
        let blobs = KeptBlobs::new(read, read, &kept, Some(&[]), None)?;

        let mut fields = target.schema.fields().to_vec();
        let is_kept = |field: &&FieldRef| !updates.assigned.contains(field.name());
        let stored = Schema::new(Vec::from_iter(fields.iter().filter(is_kept).cloned()));
        if read.manifest.uses_stable_row_ids() {
            fields.push(Arc::new(Field::new(ROW_ID, DataType::UInt64, true)));
        }
        let metadata = target.schema.metadata().clone();
        Ok(Self {
            converter: Converter::new(blobs.schema(), Arc::new(stored), target.file_version)?,
            kept,
            blobs,
            system_columns: system_columns(read).len(),
            schema: Arc::new(Schema::new_with_metadata(fields, metadata)),
        })
    }

    fn whole_rows(
        self: &Arc<Self>,
        scanned: SendableRecordBatchStream,
        new: &Arc<AddressedRows>,
    ) -> SendableRecordBatchStream {
        let this = Arc::clone(self);
        let kept = scanned.map(move |batch| this.with_placeholders(&batch?));
        let kept = self.blobs.fill(cooperative(Arc::clone(&self.kept), kept));
        let (this, mut new) = (Arc::clone(self), AddressLookup::new(new));
        let rows = kept.map(move |batch| {
            let parts = convert_addressed(&this.converter, &batch?, this.system_columns)?;
            let rows = Vec::from_iter(parts.iter().map(|kept| this.join(kept, &mut new)));
            Ok::<_, DataFusionError>(futures::stream::iter(rows))
        });
        cooperative(Arc::clone(&self.schema), rows.try_flatten())
    }

    fn with_placeholders(&self, scanned: &RecordBatch) -> Result<RecordBatch> {
        let blobs = self.kept.fields().len() - scanned.num_columns();
        let blobs = self.kept.fields().iter().take(blobs);
        let nulls = blobs.map(|field| new_null_array(field.data_type(), scanned.num_rows()));
        let columns = nulls.chain(scanned.columns().iter().cloned()).collect();
        Ok(RecordBatch::try_new(Arc::clone(&self.kept), columns)?)
    }

    fn join(&self, kept: &RecordBatch, new: &mut AddressLookup) -> Result<RecordBatch> {
        let new = new.take(addresses_of(kept)?)?;
        // Both have their columns in the table's order, and the row id follows the kept ones.
        let is_next = |name: &str, at: usize| {
            (new.schema_ref().fields().get(at)).is_some_and(|field| field.name() == name)
        };
        let (mut columns, mut from_new) = (vec![], 0);
        for (at, field) in self.schema.fields().iter().enumerate() {
            if is_next(field.name(), from_new) {
                columns.push(Arc::clone(new.column(from_new)));
                from_new += 1;
            } else {
                columns.push(Arc::clone(kept.column(at - from_new)));
            }
        }
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
    }
}
