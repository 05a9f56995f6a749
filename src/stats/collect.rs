//! Takes the statistics of one data file from its rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{Field, Schema};
use datafusion::common::{exec_datafusion_err, internal_datafusion_err};
use datafusion::error::Result;
use lance_core::datatypes::Schema as LanceSchema;
use lance_file::version::ConcreteFileVersion;
use lance_table::format::DataFile;

use super::bound::Bound;
use super::column::{Bucket, ColumnStats, FileIdentity};
use super::order::{ColumnOrder, KeyOrder, SortKey, Sortedness};
use super::value_bytes::value_bytes;
use super::zone::{ZONE_ROWS, Zone};
use crate::table::{StoredColumn, child_at, struct_leaves};

/// The statistics of one data file, by column index.
#[derive(Debug)]
pub(crate) struct FileStats {
    pub(super) file: Arc<FileIdentity>,
    pub(super) columns: BTreeMap<u32, ColumnStats>,
}

/// Collects the statistics of one data file. Every physical row must be pushed, in order.
#[derive(Debug)]
pub(crate) struct StatsCollector {
    leaves: Vec<Leaf>,
    rows: u32,
    key_order: Option<KeyOrder>,
}

#[derive(Debug)]
struct Leaf {
    top: usize,
    path: Vec<String>,
    zones: Vec<Zone>,
    order: ColumnOrder,
    bucket: Option<Bucket>,
    under_null_struct: bool,
    value_bytes: u64,
}

impl StatsCollector {
    pub(crate) fn new(schema: &Schema) -> Self {
        let leaves = schema.fields().iter().enumerate().flat_map(|(top, field)| {
            let paths = struct_leaves(field.name(), field.data_type()).into_iter();
            paths.map(move |path| Leaf {
                top,
                path,
                zones: Vec::new(),
                order: ColumnOrder::new(),
                bucket: None,
                under_null_struct: false,
                value_bytes: 0,
            })
        });
        Self {
            leaves: leaves.collect(),
            rows: 0,
            key_order: None,
        }
    }

    /// Also records this order of top-level columns, if the rows turn out to be in it. The order
    /// of each single column is always recorded.
    pub(crate) fn with_order(mut self, order: Vec<(usize, SortOptions)>) -> Self {
        self.key_order = (order.len() > 1).then(|| KeyOrder::new(order));
        self
    }

    /// The caller has verified that every row's `column` hashes to `bucket`.
    pub(crate) fn set_bucket(&mut self, column: usize, bucket: Bucket) {
        if let Some(leaf) = self.leaves.iter_mut().find(|leaf| leaf.is_column(column)) {
            leaf.bucket = Some(bucket);
        }
    }

    pub(crate) fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let rows = u32::try_from(batch.num_rows()).ok();
        self.rows = rows
            .and_then(|rows| self.rows.checked_add(rows))
            .ok_or_else(|| exec_datafusion_err!("a data file holds at most {} rows", u32::MAX))?;
        for leaf in &mut self.leaves {
            let top = batch.columns().get(leaf.top);
            leaf.push(top.ok_or_else(|| internal_datafusion_err!("a batch lacks a column"))?)?;
        }
        self.key_order
            .take_if(|order| !order.push(batch.columns(), batch.num_rows()));
        Ok(())
    }

    /// For rows that were written to `file`, whose field ids are those of `schema`.
    pub(crate) fn finish(mut self, file: &DataFile, schema: &LanceSchema) -> FileStats {
        // Old file versions read some values back as others.
        match file.file_version() {
            Ok(ConcreteFileVersion::V1) | Err(_) => self.leaves.retain(Leaf::survives_legacy_file),
            Ok(ConcreteFileVersion::V2_0) => self.leaves.retain(|leaf| !leaf.under_null_struct),
            Ok(_) => {}
        }
        self.finish_as_read(file, schema)
    }

    /// For rows that were read from `file`.
    pub(super) fn finish_as_read(self, file: &DataFile, schema: &LanceSchema) -> FileStats {
        let identity = Arc::new(FileIdentity::new(file, self.rows));
        let mut columns = BTreeMap::new();
        let mut slots_by_top = BTreeMap::new();
        for mut leaf in self.leaves {
            let Some(column) = StoredColumn::find(schema, &leaf.path) else {
                continue;
            };
            let Some(slot) = column.slot_in(file) else {
                continue;
            };
            if lance_arrow::json::is_json_field(&Field::from(&column.field)) {
                // SQL compares JSON as text, which is not what is stored.
                leaf.forget_values();
            } else if leaf.path.len() == 1 {
                slots_by_top.insert(leaf.top, slot);
            }
            let logical_type = column.field.logical_type.to_string();
            let mut stats = ColumnStats::complete(Arc::clone(&identity), logical_type, leaf.zones);
            stats.sortedness = leaf.order.sortedness;
            stats.bucket = leaf.bucket;
            stats.value_bytes = leaf.value_bytes;
            columns.insert(slot, stats);
        }
        let keys = self.key_order.iter().flat_map(|order| &order.keys);
        let keys: Vec<_> = keys
            .map_while(|(top, options)| {
                Some(SortKey {
                    slot: *slots_by_top.get(top)?,
                    options: *options,
                })
            })
            .collect();
        if let [first, _, ..] = keys[..]
            && let Some(leader) = columns.get_mut(&first.slot)
        {
            leader.leads = keys;
        }
        FileStats {
            file: identity,
            columns,
        }
    }
}

impl Leaf {
    fn is_column(&self, top: usize) -> bool {
        self.top == top && self.path.len() == 1
    }

    fn push(&mut self, top: &ArrayRef) -> Result<()> {
        let mut array = Arc::clone(top);
        for name in self.path[1..].chunks(1) {
            self.under_null_struct |= array.null_count() > 0;
            array = child_at(&array, name)?;
        }
        self.order.push(&array)?;
        self.value_bytes += value_bytes(&array);
        let mut done = 0;
        while done < array.len() {
            let open = self.zones.pop_if(|zone| zone.rows < u64::from(ZONE_ROWS));
            let mut zone = open.unwrap_or_default();
            let rows = (array.len() - done).min(ZONE_ROWS as usize - zone.rows as usize);
            zone.include(&Zone::of(&array.slice(done, rows)));
            self.zones.push(zone);
            done += rows;
        }
        Ok(())
    }

    /// Legacy files turn NULL numbers into zeros, and empty strings into NULLs.
    fn survives_legacy_file(&self) -> bool {
        let empty = Bound::Bytes(Box::default());
        self.zones.iter().all(|zone| {
            zone.nulls == 0 && zone.min_max.as_ref().is_none_or(|found| found.min != empty)
        })
    }

    fn forget_values(&mut self) {
        for zone in &mut self.zones {
            zone.min_max = None;
        }
        self.order.sortedness = Sortedness::default();
        self.bucket = None;
    }
}
