//! Reads the rows of some fragments, sorts them, and writes them as new fragments.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::{SortOptions, filter_record_batch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, UInt64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::TableProvider;
use datafusion::common::{DFSchema, DataFusionError, Result, internal_err, plan_err};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream, execute_stream_partitioned};
use futures::{StreamExt, TryStreamExt, stream};
use lance_core::ROW_ADDR;
use lance_table::format::Fragment;
use xxhash_rust::xxh3::xxh3_64;

use super::Clustering;
use super::curve::{Curve, MAX_KEYS, SAMPLE_ROWS, Sample};
use crate::scan::ScanSource;
use crate::table::{fragment_sizes, holds_blobs};
use crate::transaction::{StagedFiles, Target};
use crate::writer::{
    Converter, FragmentWriter, KeptBlobs, RowIds, WriteMetrics, cooperative, sort_streams,
};

/// How many batches must fit in the memory limit.
const BATCHES_IN_MEMORY: usize = 64;

type Key = Arc<dyn PhysicalExpr>;

pub(super) struct SortedRows<'a> {
    state: &'a SessionState,
    /// Has the address of each row as its last column.
    table: ScanSource,
    /// The columns that go through the sort. Blobs are fetched afterwards, by address.
    sorted: Vec<usize>,
    blobs: Vec<FieldRef>,
    keys: Vec<(Expr, SortOptions)>,
    is_curve: bool,
}

impl<'a> SortedRows<'a> {
    /// Refuses keys that the rows of `table`, which is pinned, cannot be clustered by.
    pub(super) fn plan(
        state: &'a SessionState,
        table: ScanSource,
        clustering: &Clustering,
    ) -> Result<Self> {
        let mut options = table.options(state);
        // A sort reserves far more memory for views.
        options.string_views = false;
        if let MemoryLimit::Finite(limit) = state.runtime_env().memory_pool.memory_limit() {
            // What the scan has fetched cannot spill, so it must leave the sort most of the pool.
            options.io_buffer_size = options.io_buffer_size.min(limit / 8).max(1);
            options.batch_size = None;
        }
        let table = table
            .with_options(options)
            .with_system_columns(&[ROW_ADDR])?;
        let (schema, stored) = (table.schema(), &table.table().opened().schema().fields);
        let (blobs, sorted): (Vec<_>, Vec<_>) =
            (0..schema.fields().len()).partition(|at| stored.get(*at).is_some_and(holds_blobs));
        let keys = match clustering {
            Clustering::Order(keys) => keys.clone(),
            Clustering::ZOrder(keys) if keys.len() > MAX_KEYS => {
                return plan_err!("ZORDER BY takes {MAX_KEYS} columns at most");
            }
            Clustering::ZOrder(keys) => {
                let ascending = SortOptions::new(false, false);
                Vec::from_iter(keys.iter().map(|key| (key.clone(), ascending)))
            }
        };
        let rows = Self {
            state,
            sorted,
            blobs: Vec::from_iter(blobs.iter().map(|at| Arc::clone(&schema.fields()[*at]))),
            is_curve: matches!(clustering, Clustering::ZOrder(_)) && keys.len() > 1,
            keys,
            table,
        };
        for ((key, _), planned) in rows.keys.iter().zip(rows.keys_of(&schema)?) {
            if !key.any_column_refs() && !key.is_volatile() {
                return plan_err!("cannot cluster by a constant; name a column");
            }
            let is_read =
                |blob: &&FieldRef| (key.column_refs().iter()).any(|it| it.name == *blob.name());
            if let Some(blob) = rows.blobs.iter().find(is_read) {
                return plan_err!("cannot cluster by \"{}\", which holds blobs", blob.name());
            }
            let data_type = planned.data_type(&schema)?;
            if matches!(data_type, DataType::Map(..))
                || !RowConverter::supports_fields(&[SortField::new(data_type.clone())])
            {
                return plan_err!("cannot cluster by {key}: values of {data_type} have no order");
            }
        }
        Ok(rows)
    }

    /// The columns of the table that the written rows are sorted by.
    pub(super) fn column_order(&self) -> Vec<(usize, SortOptions)> {
        let schema = self.table.table().schema();
        let keys = self.keys.iter().filter(|_| !self.is_curve);
        keys.map_while(|(key, options)| {
            Some((schema.index_of(&key.try_as_col()?.name).ok()?, *options))
        })
        .collect()
    }

    /// The new fragments have the old addresses of their rows in place of row ids.
    pub(super) async fn write(
        &self,
        target: &Arc<Target>,
        fragments: &[Fragment],
        staged: &StagedFiles,
    ) -> Result<Vec<Fragment>> {
        let (mut state, mut inputs) = (self.state.clone(), Vec::new());
        let mut scan = self.scan(&state, fragments, &self.sorted).await?;
        if let MemoryLimit::Finite(limit) = state.runtime_env().memory_pool.memory_limit() {
            fit_batches(&mut state, scan.as_ref(), limit)?;
            // In DataFusion 54, one partition's `ExternalSorter` can take the whole pool to merge its
            // spills, and the others then fail. So there is only one.
            let all = self.scan(&state, fragments, &self.sorted).await?;
            scan = Arc::new(CoalescePartitionsExec::new(all));
        }
        let task = state.task_ctx();
        let (read, keys) = (scan.schema(), self.keys_of(&scan.schema())?);

        // A key that is no plain column is computed into one after the address.
        let (mut fields, mut order, mut computed) = (read.fields().to_vec(), vec![], vec![]);
        let mut add_column = |data_type| {
            let name = format!("cluster.key_{}", fields.len());
            fields.push(Arc::new(Field::new(name, data_type, true)));
            fields.len() - 1
        };
        let mut curve = None;
        if self.is_curve {
            curve = Some(Arc::new(self.curve(fragments).await?));
            order.push((add_column(DataType::UInt64), SortOptions::default()));
            computed = keys;
        } else {
            for (key, (_, options)) in keys.into_iter().zip(&self.keys) {
                if let Some(column) = key.downcast_ref::<Column>() {
                    order.push((column.index(), *options));
                } else {
                    order.push((add_column(key.data_type(&read)?), *options));
                    computed.push(key);
                }
            }
        }
        // Rows with equal keys keep their order.
        order.push((read.index_of(ROW_ADDR)?, SortOptions::default()));

        let schema = Arc::new(Schema::new(fields));
        for input in execute_stream_partitioned(scan, Arc::clone(&task))? {
            let (own, computed, curve) = (Arc::clone(&schema), computed.clone(), curve.clone());
            let batches = input.map(move |batch| {
                let batch = batch?;
                let mut keys = evaluate(&computed, &batch)?;
                if let Some(curve) = &curve {
                    keys = vec![Arc::new(curve.positions(&keys)?)];
                }
                let columns = [batch.columns(), &keys].concat();
                Ok(RecordBatch::try_new(Arc::clone(&own), columns)?)
            });
            inputs.push(cooperative(Arc::clone(&schema), batches));
        }
        let sorted = sort_streams(inputs, &order, &task)?.into_iter();
        let rows = sorted.map(|rows| self.as_stored(target, &read, rows));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let writer = FragmentWriter::new(target, staged, task, WriteMetrics::default()).await?;
        writer.run_sorted(rows, RowIds::Kept).await
    }

    async fn scan(
        &self,
        state: &SessionState,
        fragments: &[Fragment],
        columns: &[usize],
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let table = (self.table.clone()).with_fragments(fragments.iter().map(|it| it.id));
        let columns = columns.to_vec();
        Box::pin(table.plan_scan(state, Some(&columns), &[], None)).await
    }

    fn keys_of(&self, input: &Schema) -> Result<Vec<Key>> {
        let input = DFSchema::try_from(input.clone())?;
        let plan = |(key, _): &(Expr, _)| self.state.create_physical_expr(key.clone(), &input);
        self.keys.iter().map(plan).collect()
    }

    /// Reads the keys of a sample of the rows.
    async fn curve(&self, fragments: &[Fragment]) -> Result<Curve> {
        let (schema, dataset) = (self.table.schema(), self.table.table().opened());
        let names = self.keys.iter().flat_map(|(key, _)| key.column_refs());
        let names: HashSet<&str> = names.map(|it| it.name.as_str()).chain([ROW_ADDR]).collect();
        let mut columns = self.sorted.clone();
        columns.retain(|at| names.contains(schema.field(*at).name().as_str()));

        let ids: HashSet<u64> = fragments.iter().map(|fragment| fragment.id).collect();
        let mut rows = 0;
        let sizes = fragment_sizes(dataset).await?;
        for (fragment, size) in dataset.fragments().iter().zip(sizes) {
            if ids.contains(&fragment.id) {
                rows += u64::from(size.rows - size.deleted);
            }
        }
        let one_in = (rows / SAMPLE_ROWS).max(1);

        let scan = self.scan(self.state, fragments, &columns).await?;
        let (read, mut samples) = (scan.schema(), Vec::new());
        let keys = self.keys_of(&read)?;
        for key in &keys {
            samples.push(Sample::new(key.data_type(&read)?)?);
        }
        let mut batches = execute_stream(scan, self.state.task_ctx())?;
        while let Some(batch) = batches.try_next().await? {
            let addresses = batch.column_by_name(ROW_ADDR);
            let Some(addresses) = addresses.and_then(|it| it.as_primitive_opt::<UInt64Type>())
            else {
                return internal_err!("rows were sampled without their addresses");
            };
            let is_taken = |address: u64| xxh3_64(&address.to_le_bytes()).is_multiple_of(one_in);
            let taken =
                filter_record_batch(&batch, &BooleanArray::from_unary(addresses, is_taken))?;
            for (sample, values) in samples.iter_mut().zip(evaluate(&keys, &taken)?) {
                sample.add(values)?;
            }
        }
        Ok(Curve::new(samples))
    }

    /// `rows`, which start with the columns of `read`, in the stored types and then their address.
    fn as_stored(
        &self,
        target: &Target,
        read: &Schema,
        rows: SendableRecordBatchStream,
    ) -> Result<SendableRecordBatchStream> {
        let (width, address) = (read.fields().len(), read.index_of(ROW_ADDR)?);
        let blobs = (self.blobs.iter()).map(|it| Field::clone(it).with_nullable(true).into());
        let fields: Vec<FieldRef> = read.fields().iter().cloned().chain(blobs).collect();
        let schema = Arc::new(Schema::new(fields));
        let dataset = self.table.table().opened();
        let blobs = KeptBlobs::new(dataset, dataset, &schema, Some(&[]), None)?;
        let with_blobs = cooperative(
            Arc::clone(&schema),
            rows.map(move |batch| {
                let batch = batch?;
                let mut columns = batch.columns()[..width].to_vec();
                let unread = schema.fields()[width..].iter();
                columns.extend(unread.map(|it| new_null_array(it.data_type(), batch.num_rows())));
                Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
            }),
        );

        let converter = Converter::for_target(target, blobs.schema())?;
        let fields = [
            &target.schema().fields()[..],
            &read.fields()[address..=address],
        ]
        .concat();
        let metadata = target.schema().metadata().clone();
        let schema = Arc::new(Schema::new_with_metadata(fields, metadata));
        let own = Arc::clone(&schema);
        let stored = blobs.fill(with_blobs).map(move |batch| {
            let (batch, mut start, mut parts) = (batch?, 0, Vec::new());
            for part in converter.convert(&batch)? {
                let addresses = batch.column(address).slice(start, part.num_rows());
                let columns = [part.columns(), &[addresses]].concat();
                parts.push(Ok(RecordBatch::try_new(Arc::clone(&own), columns)?));
                start += part.num_rows();
            }
            Ok::<_, DataFusionError>(stream::iter(parts))
        });
        Ok(cooperative(schema, stored.try_flatten()))
    }
}

/// Makes batches of wide rows smaller, since a sort has to hold several of them within `limit`.
fn fit_batches(state: &mut SessionState, scan: &dyn ExecutionPlan, limit: usize) -> Result<()> {
    let size = scan.partition_statistics(None)?;
    if let (Some(bytes), Some(rows)) = (size.total_byte_size.get_value(), size.num_rows.get_value())
    {
        let row_bytes = bytes.div_ceil((*rows).max(1)).max(1);
        let batch_size = &mut state.config_mut().options_mut().execution.batch_size;
        *batch_size = (limit / BATCHES_IN_MEMORY / row_bytes)
            .min(*batch_size)
            .max(1);
    }
    Ok(())
}

fn evaluate(keys: &[Key], batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    let values = |key: &Key| key.evaluate(batch)?.into_array(batch.num_rows());
    keys.iter().map(values).collect()
}
