//! The distinct keys of a REPLACE, each with the place of its last row in the input.

use std::hash::BuildHasher;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder};
use arrow::datatypes::DataType;
use arrow::row::{Row, RowConverter, Rows, SortField};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Expr, lit};
use hashbrown::{DefaultHashBuilder, HashTable};

/// Up to this many keys are looked up by value, which can use buckets and indexes.
const LISTED_KEYS: usize = 256;

/// An input partition, and a row's position in it.
pub(crate) type Place = (usize, usize);

pub(crate) struct ReplaceKeys {
    converter: RowConverter,
    keys: Rows,
    last: Vec<Place>,
    /// Positions in `keys` and `last`.
    index: HashTable<usize>,
    hasher: DefaultHashBuilder,
    memory: MemoryReservation,
}

impl ReplaceKeys {
    pub(crate) fn new(types: &[DataType], context: &TaskContext) -> Result<Self> {
        let converter = RowConverter::new(types.iter().cloned().map(SortField::new).collect())?;
        Ok(Self {
            keys: converter.empty_rows(0, 0),
            converter,
            last: vec![],
            index: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            memory: MemoryConsumer::new("the keys of a REPLACE").register(context.memory_pool()),
        })
    }

    /// Adds the keys in `columns`, of which the first is at `place`.
    pub(crate) fn add(&mut self, columns: &[ArrayRef], (input, first): Place) -> Result<()> {
        let Self {
            converter,
            keys,
            last,
            index,
            hasher,
            memory,
        } = self;
        for (key, position) in converter.convert_columns(columns)?.iter().zip(first..) {
            let hash = hasher.hash_one(key);
            match index.find(hash, |known| keys.row(*known) == key) {
                Some(known) => last[*known] = last[*known].max((input, position)),
                None => {
                    keys.push(key);
                    index
                        .insert_unique(hash, last.len(), |known| hasher.hash_one(keys.row(*known)));
                    last.push((input, position));
                }
            }
        }
        memory.try_resize(
            keys.size() + last.capacity() * size_of::<Place>() + index.allocation_size(),
        )
    }

    /// For inputs of these `lengths`, which rows are the last of their key.
    pub(crate) fn winners(&self, lengths: impl Iterator<Item = usize>) -> Vec<BooleanArray> {
        let none = |length| {
            let mut bits = BooleanBufferBuilder::new(length);
            bits.append_n(length, false);
            bits
        };
        let mut winners: Vec<_> = lengths.map(none).collect();
        for (input, position) in &self.last {
            winners[*input].set_bit(*position, true);
        }
        winners
            .into_iter()
            .map(|mut bits| bits.finish().into())
            .collect()
    }

    /// The positions in `columns` of the keys that are among these.
    pub(crate) fn matches(&self, columns: &[ArrayRef]) -> Result<Vec<usize>> {
        let known = |key: Row<'_>| {
            self.index.find(self.hasher.hash_one(key), |known| {
                self.keys.row(*known) == key
            })
        };
        let keys = self.converter.convert_columns(columns)?;
        Ok(keys
            .iter()
            .enumerate()
            .filter_map(|(row, key)| known(key).map(|_| row))
            .collect())
    }

    /// A condition that the key's `first` column meets in every row that has one of these keys.
    pub(crate) fn filter(&self, first: Expr, data_type: &DataType) -> Result<Expr> {
        let values = |keys: Vec<Row<'_>>| {
            let columns = self.converter.convert_rows(keys)?;
            let value = |row| {
                ScalarValue::try_from_array(&columns[0], row)?
                    .cast_to(data_type)
                    .map(lit)
            };
            (0..columns[0].len()).map(value).collect::<Result<Vec<_>>>()
        };
        if self.last.len() <= LISTED_KEYS {
            return Ok(first.in_list(values(self.keys.iter().collect())?, false));
        }
        let bounds = values(
            self.keys
                .iter()
                .min()
                .into_iter()
                .chain(self.keys.iter().max())
                .collect(),
        )?;
        Ok(match &bounds[..] {
            [least, greatest] => first.between(least.clone(), greatest.clone()),
            _ => lit(true),
        })
    }
}
