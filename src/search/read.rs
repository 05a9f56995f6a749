//! Reads chosen rows through our own scan, so that a search gives the values that a query does.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{Field, FieldRef, Schema, UInt64Type};
use datafusion::common::{exec_datafusion_err, internal_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execute_stream;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::rowids::get_row_id_index;
use roaring::RoaringBitmap;

use crate::LanceOptions;
use crate::error::{At, without_credentials};
use crate::scan::{
    AccessPlan, FragmentRanges, LanceScanExec, ScanCaches, ScanColumn, ScanPlan, ScanSpec,
};
use crate::table::{QueryGuard, SystemColumn};

/// The version of a table that a plan node reads.
#[derive(Clone)]
pub(super) struct RowSource {
    pub(super) dataset: Arc<Dataset>,
    pub(super) caches: Arc<ScanCaches>,
    pub(super) verify_checksums: bool,
    pub(super) query: QueryGuard,
}

impl RowSource {
    pub(super) fn of_scan(scan: &ScanPlan) -> Self {
        Self {
            dataset: Arc::clone(&scan.dataset),
            caches: Arc::clone(scan.caches()),
            verify_checksums: scan.spec.options.verify_checksums,
            query: scan.query.clone(),
        }
    }

    pub(super) async fn open(&self, task: Arc<TaskContext>) -> Result<RowReader> {
        let (mut dataset, mut caches) = (Arc::clone(&self.dataset), Arc::clone(&self.caches));
        if self.verify_checksums {
            // Lance reads data files too, so all reads go through a store that verifies.
            let verifier = caches.checksums.verifier(&dataset).await?;
            (dataset, caches) = (Arc::clone(verifier.dataset().await?), Arc::default());
        }
        Ok(RowReader {
            dataset,
            caches,
            task,
        })
    }
}

pub(super) struct RowReader {
    pub(super) dataset: Arc<Dataset>,
    pub(super) caches: Arc<ScanCaches>,
    pub(super) task: Arc<TaskContext>,
}

impl RowReader {
    /// Where the rows with these ids are stored.
    pub(super) async fn addresses(&self, row_ids: Vec<u64>) -> Result<Vec<u64>> {
        let uri = self.dataset.uri();
        let Some(index) = Box::pin(get_row_id_index(&self.dataset)).await.at(uri)? else {
            return Ok(row_ids);
        };
        let found = index.get_many(&row_ids).at(uri)?.into_iter();
        found
            .map(|address| address.map(u64::from).ok_or_else(|| self.missing_row()))
            .collect()
    }

    /// `columns`, then the address, of the rows at `addresses`, in any order.
    pub(super) async fn scan(
        &self,
        columns: Vec<ScanColumn>,
        mut addresses: Vec<u64>,
    ) -> Result<SendableRecordBatchStream> {
        let spec = spec_with_address(columns);
        let (dataset, caches) = (Arc::clone(&self.dataset), Arc::clone(&self.caches));
        let mut plan = Box::pin(ScanPlan::without_rows(dataset, caches, spec)).await?;

        addresses.sort_unstable();
        addresses.dedup();
        let mut ranges = ranges_by_fragment(&addresses);
        let fragments = self.dataset.fragments().iter().enumerate();
        let fragments = fragments.filter_map(|(position, fragment)| {
            let ranges = ranges.remove(&fragment.id)?;
            Some(FragmentRanges { position, ranges })
        });
        let access = AccessPlan(fragments.collect());
        if !ranges.is_empty() || !plan.has_rows(&access) {
            return Err(self.missing_row());
        }
        plan.access = Arc::new(access);
        self.execute(plan)
    }

    /// `columns`, then the address, of every row of these fragments or else of all, in any order.
    pub(super) async fn scan_fragments(
        &self,
        columns: Vec<ScanColumn>,
        fragments: Option<&RoaringBitmap>,
    ) -> Result<SendableRecordBatchStream> {
        let (dataset, caches) = (Arc::clone(&self.dataset), Arc::clone(&self.caches));
        let plan = ScanPlan::new(dataset, caches, spec_with_address(columns), &[], fragments);
        self.execute(Box::pin(plan).await?)
    }

    /// The column that Lance knows by `name`, which may be a field of a struct.
    pub(super) fn column(&self, name: &str) -> Result<ScanColumn> {
        let schema = self.dataset.schema();
        let field = schema.field(name);
        let path = field.and_then(|field| schema.field_ancestry_by_id(field.id));
        let (Some(field), Some(path)) = (field, path) else {
            return internal_err!("column {name} has gone");
        };
        Ok(ScanColumn {
            path: path.iter().map(|field| field.name.clone()).collect(),
            field: Field::new(name, field.data_type(), true).into(),
        })
    }

    fn execute(&self, plan: ScanPlan) -> Result<SendableRecordBatchStream> {
        let scan = LanceScanExec::new(plan, self.task.session_config().options());
        execute_stream(Arc::new(scan), Arc::clone(&self.task))
    }

    /// The top-level `fields` of the rows at `addresses`, in their order.
    pub(super) async fn take(&self, fields: &[FieldRef], addresses: &[u64]) -> Result<RecordBatch> {
        let columns = fields.iter().map(top_level).collect();
        let batches = self.scan(columns, addresses.to_vec()).await?;
        let schema = batches.schema();
        let batches: Vec<RecordBatch> = batches.try_collect().await?;
        let rows = concat_batches(&schema, &batches)?;

        let positions: HashMap<&u64, u64> = addresses_of(&rows).iter().zip(0..).collect();
        let order = addresses.iter().map(|at| positions.get(at).copied());
        let order: Option<Vec<u64>> = order.collect();
        let order = UInt64Array::from(order.ok_or_else(|| self.missing_row())?);
        Ok(take_record_batch(&rows, &order)?)
    }

    fn missing_row(&self) -> DataFusionError {
        exec_datafusion_err!(
            "an index of {} names a row that the table lacks; create the index again",
            without_credentials(self.dataset.uri())
        )
    }
}

/// The address of each row of a batch that [`RowReader::scan`] gave.
pub(super) fn addresses_of(rows: &RecordBatch) -> &[u64] {
    let last = rows.columns().last();
    let last = last.and_then(|column| column.as_primitive_opt::<UInt64Type>());
    last.map_or(&[][..], |addresses| &addresses.values()[..])
}

fn spec_with_address(mut columns: Vec<ScanColumn>) -> ScanSpec {
    columns.push(system_column(SystemColumn::RowAddress));
    let fields = columns.iter().map(|column| Arc::clone(&column.field));
    ScanSpec {
        schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
        output: (0..columns.len()).collect(),
        columns,
        filters: Vec::new(),
        limit: None,
        options: LanceOptions {
            use_statistics: false,
            ..LanceOptions::default()
        },
    }
}

pub(super) fn system_column(column: SystemColumn) -> ScanColumn {
    top_level(&Arc::new(column.field()))
}

fn top_level(field: &FieldRef) -> ScanColumn {
    ScanColumn {
        path: vec![field.name().clone()],
        field: Arc::clone(field),
    }
}

/// `addresses` ascend. The upper half of one is its fragment's id, the lower its offset there.
fn ranges_by_fragment(addresses: &[u64]) -> BTreeMap<u64, Vec<Range<u32>>> {
    let mut ranges = BTreeMap::<_, Vec<_>>::new();
    for run in addresses.chunk_by(|a, b| a + 1 == *b) {
        let start = run[0] as u32;
        let rows = start..start.saturating_add(run.len() as u32);
        ranges.entry(run[0] >> 32).or_default().push(rows);
    }
    ranges
}
