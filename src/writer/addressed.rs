//! Holds new values for stored rows, which arrive in any order, and gives them back by address.
//!
//! The rows are grouped by the zone of their fragment. Past a budget they spill, so reading needs
//! memory for one zone. Each batch here has its rows' addresses as the last column.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Schema, UInt64Type};
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::TaskContext;
use parking_lot::RwLock;
use roaring::RoaringTreemap;

use super::convert::Converter;
use super::memory::buffer_size;
use super::spill::SpillBuffer;
use crate::format::{batch_bytes, without_slack};
use crate::options::Settings;
use crate::stats::ZONE_ROWS;

/// A batch, and a row of it.
type Pick = (usize, usize);

pub(crate) struct AddressedRows {
    converter: Converter,
    contents: RwLock<Contents>,
}

struct Contents {
    spill: SpillBuffer,
    held: Vec<RecordBatch>,
    /// By [`zone_of`].
    zones: HashMap<u64, ZoneRows>,
    addresses: RoaringTreemap,
}

#[derive(Default)]
struct ZoneRows {
    /// In the order of the held batches.
    held: Vec<Pick>,
    spilled: Vec<Range<u64>>,
}

impl AddressedRows {
    /// For the batches that `converter` takes. They are held in its types.
    pub(crate) fn new(converter: Converter, settings: &Settings, context: &TaskContext) -> Self {
        let contents = Contents {
            spill: SpillBuffer::new(context, buffer_size(settings, context, 1)),
            held: vec![],
            zones: HashMap::new(),
            addresses: RoaringTreemap::new(),
        };
        Self {
            converter,
            contents: RwLock::new(contents),
        }
    }

    /// No address may be NULL, or come twice.
    pub(crate) fn push(&self, batch: &RecordBatch) -> Result<()> {
        let converted = convert_addressed(&self.converter, batch, 1)?;
        for rows in converted.iter().filter(|rows| rows.num_rows() > 0) {
            let columns = rows.columns().iter().map(without_slack).collect();
            let rows = RecordBatch::try_new(rows.schema(), columns)?;
            self.contents.write().push(rows)?;
        }
        Ok(())
    }

    pub(crate) fn addresses(&self) -> RoaringTreemap {
        self.contents.read().addresses.clone()
    }

    /// The rows in the zone of `address`, in order. `None` if there are none.
    pub(crate) fn zone(&self, address: u64) -> Result<Option<RecordBatch>> {
        let contents = self.contents.read();
        let Some(zone) = contents.zones.get(&zone_of(address)) else {
            return Ok(None);
        };
        let (mut parts, mut picks) = used_batches(&contents.held, &zone.held);
        for range in &zone.spilled {
            for batch in contents.spill.read(range)? {
                picks.extend((0..batch.num_rows()).map(|row| (parts.len(), row)));
                parts.push(batch);
            }
        }
        let addresses = parts.iter().map(addresses_of).collect::<Result<Vec<_>>>()?;
        picks.sort_unstable_by_key(|(part, row)| addresses[*part][*row]);
        gather(&parts, &picks).map(Some)
    }
}

impl Contents {
    fn push(&mut self, batch: RecordBatch) -> Result<()> {
        let (addresses, mut first) = (addresses_of(&batch)?, 0);
        let follows = |a: &u64, b: &u64| a.wrapping_add(1) == *b && zone_of(*a) == zone_of(*b);
        for run in addresses.chunk_by(follows) {
            let added = self.addresses.insert_range(run[0]..=run[run.len() - 1]);
            if added != run.len() as u64 {
                return internal_err!("a stored row was given two new values");
            }
            let picks = (first..first + run.len()).map(|row| (self.held.len(), row));
            let zone = self.zones.entry(zone_of(run[0])).or_default();
            zone.held.extend(picks);
            first += run.len();
        }
        let bytes = batch_bytes(&batch) + batch.num_rows() * size_of::<Pick>();
        self.held.push(batch);
        if self.spill.try_hold(bytes) {
            return Ok(());
        }
        for zone in self.zones.values_mut().filter(|zone| !zone.held.is_empty()) {
            let (parts, picks) = used_batches(&self.held, &std::mem::take(&mut zone.held));
            let spilled = self.spill.spill(&[gather(&parts, &picks)?])?;
            zone.spilled.push(spilled);
        }
        self.held.clear();
        self.spill.release();
        Ok(())
    }
}

/// Finds rows by address. It keeps the last zone, so it is quick if the addresses ascend.
pub(crate) struct AddressLookup {
    rows: Arc<AddressedRows>,
    last: Option<(u64, RecordBatch)>,
}

impl AddressLookup {
    pub(crate) fn new(rows: &Arc<AddressedRows>) -> Self {
        Self {
            rows: Arc::clone(rows),
            last: None,
        }
    }

    /// The values at `addresses`, in their order and without the address column.
    pub(crate) fn take(&mut self, addresses: &[u64]) -> Result<RecordBatch> {
        let missing = || internal_datafusion_err!("a stored row has no new value");
        let (mut parts, mut picks) = (vec![], Vec::with_capacity(addresses.len()));
        for run in addresses.chunk_by(|a, b| zone_of(*a) == zone_of(*b)) {
            let zone = match self.last.take() {
                Some((number, zone)) if number == zone_of(run[0]) => zone,
                _ => self.rows.zone(run[0])?.ok_or_else(missing)?,
            };
            let known = addresses_of(&zone)?;
            for address in run {
                let row = known.binary_search(address).map_err(|_| missing())?;
                picks.push((parts.len(), row));
            }
            self.last = Some((zone_of(run[0]), zone.clone()));
            parts.push(zone);
        }
        if picks.is_empty() {
            let schema = Arc::clone(self.rows.converter.schema());
            return Ok(RecordBatch::new_empty(schema));
        }
        let mut rows = gather(&parts, &picks)?;
        rows.remove_column(rows.num_columns() - 1);
        Ok(rows)
    }
}

/// Converts `batch`, and carries its last `system_columns` over as they are.
pub(crate) fn convert_addressed(
    converter: &Converter,
    batch: &RecordBatch,
    system_columns: usize,
) -> Result<Vec<RecordBatch>> {
    let first = batch.num_columns().saturating_sub(system_columns);
    let fields = converter.schema().fields().iter();
    let fields = fields.chain(&batch.schema_ref().fields()[first..]).cloned();
    let (schema, mut start) = (Arc::new(Schema::new(Vec::from_iter(fields))), 0);
    let converted = converter.convert(batch)?.into_iter().map(|rows| {
        let carried = batch.columns()[first..].iter();
        let carried = carried.map(|column| column.slice(start, rows.num_rows()));
        let columns = rows.columns().iter().cloned().chain(carried).collect();
        start += rows.num_rows();
        Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
    });
    converted.collect()
}

/// The last column of `batch`.
pub(crate) fn addresses_of(batch: &RecordBatch) -> Result<&[u64]> {
    let last = batch.columns().last();
    match last.and_then(|column| column.as_primitive_opt::<UInt64Type>()) {
        Some(addresses) => Ok(addresses.values()),
        None => internal_err!("rows came without their addresses"),
    }
}

/// A fragment's first address is a multiple of the zone size, so no zone spans two fragments.
fn zone_of(address: u64) -> u64 {
    address / u64::from(ZONE_ROWS)
}

/// The batches that `picks` name, and the same picks among just those.
fn used_batches(batches: &[RecordBatch], picks: &[Pick]) -> (Vec<RecordBatch>, Vec<Pick>) {
    let (mut used, mut renumbered) = (vec![], Vec::with_capacity(picks.len()));
    for run in picks.chunk_by(|a, b| a.0 == b.0) {
        renumbered.extend(run.iter().map(|(_, row)| (used.len(), *row)));
        used.push(batches[run[0].0].clone());
    }
    (used, renumbered)
}

/// Copies nothing if the rows follow one another in one batch.
fn gather(parts: &[RecordBatch], picks: &[Pick]) -> Result<RecordBatch> {
    let follows = |pair: &[Pick]| pair[1] == (pair[0].0, pair[0].1 + 1);
    match picks.first() {
        Some(&(part, row)) if picks.windows(2).all(follows) => {
            Ok(parts[part].slice(row, picks.len()))
        }
        _ => Ok(interleave_record_batch(&Vec::from_iter(parts), picks)?),
    }
}
