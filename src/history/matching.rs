//! Pairs the rows of two versions by an id, or by their values.
//!
//! Each row is reduced to a fingerprint: a 128-bit hash of its values, its key, its address and its
//! side. Sorting the fingerprints brings partners together. The sort spills under a memory limit,
//! and what remains in memory is a bitmap of addresses.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt64Array, make_array,
};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, UInt64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use futures::TryStreamExt;
use roaring::RoaringTreemap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::fragments::RowSets;
use super::reader::{Convert, merge};
use crate::writer::sort_streams;

/// The columns of a fingerprint.
const KEY: usize = 0;
const HASH_LOW: usize = 1;
const HASH_HIGH: usize = 2;
const ADDRESS: usize = 3;
const IS_NEW: usize = 4;

pub(super) struct Matcher {
    /// Whether partners share an id. Otherwise they share their values.
    by_id: bool,
    /// Random, so that no rows can be made to collide.
    seed: u64,
    pub(super) schema: SchemaRef,
}

#[derive(Default)]
pub(super) struct Matches {
    /// Rows without a partner.
    pub(super) unmatched: RowSets,
    /// Partners whose values differ.
    pub(super) changed: RowSets,
}

impl Matcher {
    pub(super) fn new(by_id: bool) -> Self {
        let numbers = ["key", "hash_low", "hash_high", "address"];
        let numbers = numbers.map(|name| Field::new(name, DataType::UInt64, true));
        let side = Field::new("is_new", DataType::Boolean, true);
        let fields: Vec<_> = numbers.into_iter().chain([side]).collect();
        Self {
            by_id,
            seed: rand::random(),
            schema: Arc::new(Schema::new(fields)),
        }
    }

    /// Makes fingerprints of the values to compare, which are followed by the id and the address.
    pub(super) fn fingerprints(&self, is_new: bool) -> Convert {
        let (by_id, seed) = (self.by_id, self.seed);
        Arc::new(move |columns: Vec<ArrayRef>, rows: usize| {
            let [values @ .., id, address] = columns.as_slice() else {
                return internal_err!("a row to compare has no address");
            };
            let hashes = hash_rows(values, seed)?;
            let half = |shift: u32| -> ArrayRef {
                let halves = hashes.iter().map(|hash| (hash >> shift) as u64);
                Arc::new(UInt64Array::from_iter_values(halves))
            };
            let (low, high) = (half(0), half(64));
            let key = Arc::clone(if by_id { id } else { &high });
            let side: ArrayRef = Arc::new(BooleanArray::from(vec![is_new; rows]));
            Ok(vec![key, low, high, Arc::clone(address), side])
        })
    }

    pub(super) async fn run(
        &self,
        fingerprints: Vec<SendableRecordBatchStream>,
        context: &Arc<TaskContext>,
    ) -> Result<Matches> {
        let keys = [KEY, HASH_LOW].map(|column| (column, SortOptions::default()));
        let keys = if self.by_id { &keys[..1] } else { &keys[..] };
        // One sort, because each one reserves memory for its merge.
        let merged = merge(&self.schema, fingerprints);
        let (mut matches, mut waiting) = (Matches::default(), Waiting::default());
        for mut sorted in sort_streams(vec![merged], keys, context)? {
            while let Some(batch) = sorted.try_next().await? {
                self.pair(&batch, &mut waiting, &mut matches);
            }
        }
        waiting.give_up(&mut matches.unmatched);
        Ok(matches)
    }

    fn pair(&self, batch: &RecordBatch, waiting: &mut Waiting, matches: &mut Matches) {
        let [keys, low, high, addresses] = [KEY, HASH_LOW, HASH_HIGH, ADDRESS]
            .map(|column| batch.column(column).as_primitive::<UInt64Type>().values());
        let sides = batch.column(IS_NEW).as_boolean();
        for row in 0..batch.num_rows() {
            let (key, hash, is_new) = (keys[row], (high[row], low[row]), sides.value(row));
            let (same_key, same_values) = (key == waiting.key, hash == waiting.hash);
            let is_partner = is_new != waiting.is_new && same_key && (self.by_id || same_values);
            if is_partner && let Some(partner) = waiting.pop() {
                if !same_values {
                    side(&mut matches.changed, is_new).insert(addresses[row]);
                    side(&mut matches.changed, !is_new).insert(partner);
                }
                continue;
            }
            if !(same_key && same_values && is_new == waiting.is_new) {
                waiting.give_up(&mut matches.unmatched);
                (waiting.key, waiting.hash, waiting.is_new) = (key, hash, is_new);
            }
            waiting.push(addresses[row]);
        }
    }
}

/// Equal rows of one side that have no partner yet.
#[derive(Default)]
struct Waiting {
    key: u64,
    hash: (u64, u64),
    is_new: bool,
    /// Nearly always the only one, which spares an allocation for each row.
    first: Option<u64>,
    others: RoaringTreemap,
}

impl Waiting {
    fn push(&mut self, address: u64) {
        if let Some(earlier) = self.first.replace(address) {
            self.others.insert(earlier);
        }
    }

    fn pop(&mut self) -> Option<u64> {
        self.first.take().or_else(|| {
            let address = self.others.max()?;
            self.others.remove(address);
            Some(address)
        })
    }

    fn give_up(&mut self, unmatched: &mut RowSets) {
        let unmatched = side(unmatched, self.is_new);
        while let Some(address) = self.pop() {
            unmatched.insert(address);
        }
    }
}

fn side(rows: &mut RowSets, is_new: bool) -> &mut RoaringTreemap {
    if is_new { &mut rows.new } else { &mut rows.old }
}

/// Equal hashes mean the same bits: NULL equals NULL, NaN equals NaN, and 0.0 is not -0.0.
fn hash_rows(columns: &[ArrayRef], seed: u64) -> Result<Vec<u128>> {
    let sort_field = |column: &ArrayRef| SortField::new(column.data_type().clone());
    let encodable = |column: &ArrayRef| -> Result<ArrayRef> {
        match RowConverter::supports_fields(&[sort_field(column)]) {
            true => Ok(Arc::clone(column)),
            false => Ok(make_array(maps_as_lists(column.to_data())?)),
        }
    };
    let columns = columns.iter().map(encodable).collect::<Result<Vec<_>>>()?;
    let converter = RowConverter::new(columns.iter().map(sort_field).collect())?;
    let rows = converter.convert_columns(&columns)?;
    let hashes = rows.iter().map(|row| xxh3_128_with_seed(row.data(), seed));
    Ok(hashes.collect())
}

/// `RowConverter` of Arrow 58 takes no maps. A map is laid out as a list of its entries.
fn maps_as_lists(data: ArrayData) -> Result<ArrayData> {
    use DataType::*;
    let children = data.child_data().iter().cloned().map(maps_as_lists);
    let children = children.collect::<Result<Vec<_>>>()?;
    let retyped = |field: &FieldRef, child: &ArrayData| {
        Arc::new(Field::clone(field).with_data_type(child.data_type().clone()))
    };
    let data_type = match (data.data_type(), children.as_slice()) {
        (Map(item, _) | List(item), [child]) => List(retyped(item, child)),
        (LargeList(item), [child]) => LargeList(retyped(item, child)),
        (FixedSizeList(item, size), [child]) => FixedSizeList(retyped(item, child), *size),
        (Struct(fields), children) => {
            let fields = fields.iter().zip(children);
            Struct(fields.map(|(field, child)| retyped(field, child)).collect())
        }
        _ => return Ok(data),
    };
    let builder = data.into_builder().data_type(data_type);
    Ok(builder.child_data(children).build()?)
}
