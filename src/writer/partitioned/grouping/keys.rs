//! Finds the groups of each batch, and numbers the distinct keys.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{Field, Schema};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{DataFusionError, Result, ScalarValue, exec_datafusion_err};
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;

use super::order::{CountingSort, Span};

pub(super) struct GroupKeys {
    max_groups: usize,
    index: Option<KeyIndex>,
    /// The key of each group.
    pub(super) values: Vec<Vec<ScalarValue>>,
}

enum KeyIndex {
    Kernels(Box<dyn GroupValues>),
    Scalars(HashMap<Vec<ScalarValue>, usize>),
}

impl GroupKeys {
    pub(super) fn new(max_groups: usize) -> Self {
        Self {
            max_groups,
            index: None,
            values: vec![],
        }
    }

    /// Labels the rows of `keys`, and returns each group that has any, in order of first appearance.
    pub(super) fn find_groups(
        &mut self,
        keys: &[ArrayRef],
        sort: &mut CountingSort,
    ) -> Result<Vec<(usize, Span)>> {
        self.intern(keys, &mut sort.labels)?;
        let spans = sort.spans(self.values.len());
        for span in &spans {
            if self.values[span.label].is_empty() {
                self.values[span.label] = key_at(keys, span.first as usize)?;
            }
        }
        Ok(spans.into_iter().map(|span| (span.label, span)).collect())
    }

    /// Gives each row's group.
    fn intern(&mut self, keys: &[ArrayRef], groups: &mut Vec<usize>) -> Result<()> {
        let index = match &mut self.index {
            Some(index) => index,
            none => none.insert(KeyIndex::for_keys(keys)?),
        };
        groups.clear();
        let count = match index {
            KeyIndex::Kernels(values) => values.intern(keys, groups).map(|()| values.len())?,
            KeyIndex::Scalars(known) => {
                for row in 0..keys.first().map_or(0, |key| key.len()) {
                    let next = known.len();
                    groups.push(*known.entry(key_at(keys, row)?).or_insert(next));
                }
                known.len()
            }
        };
        if count > self.max_groups {
            return Err(too_many_partitions(self.max_groups));
        }
        self.values.resize(count, vec![]);
        Ok(())
    }
}

impl KeyIndex {
    fn for_keys(keys: &[ArrayRef]) -> Result<Self> {
        let types = || keys.iter().map(|key| key.data_type().clone());
        if let Some(slow) =
            types().find(|key| !RowConverter::supports_fields(&[SortField::new(key.clone())]))
        {
            log::info!("partitioning row by row: Arrow's kernels cannot group keys of type {slow}");
            return Ok(Self::Scalars(HashMap::new()));
        }
        let fields: Vec<_> = types().map(|key| Field::new("key", key, true)).collect();
        Ok(Self::Kernels(new_group_values(
            Arc::new(Schema::new(fields)),
            &GroupOrdering::None,
        )?))
    }
}

pub(crate) fn too_many_partitions(limit: usize) -> DataFusionError {
    exec_datafusion_err!(
        "this write has more than {limit} partitions; partition by columns with fewer values, \
         or raise the option max_partitions (SET lance.max_partitions)"
    )
}

fn key_at(keys: &[ArrayRef], row: usize) -> Result<Vec<ScalarValue>> {
    // Compacted, a nested value no longer holds on to its batch.
    let value = |key: &ArrayRef| ScalarValue::try_from_array(key, row).map(ScalarValue::compacted);
    keys.iter().map(value).collect()
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int64Array, UInt64Array};
    use arrow::compute::cast;
    use arrow::datatypes::DataType::{self, *};
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Values around a point at which integers wrap, near together or not. Those that do not fit
    /// `data_type` are NULL.
    fn column(data_type: &DataType, rows: usize, random: &mut StdRng) -> ArrayRef {
        let centres = [0, 2, 125, 1 << 15, 1 << 31, i64::MAX];
        let centre = *centres.choose(random).unwrap();
        let step = *[0, 1, 1, 1, 50, 1 << 14, 1 << 62].choose(random).unwrap();
        let mut value = || centre.wrapping_add(random.random_range(-2..3_i64).wrapping_mul(step));
        let values = Int64Array::from_iter_values((0..=rows).map(|_| value()));
        let values = match data_type {
            UInt64 => Arc::new(UInt64Array::from_unary(&values, i64::cast_unsigned)),
            Date32 => cast(&cast(&values, &Int32).unwrap(), &Date32).unwrap(),
            other => cast(&values, other).unwrap(),
        };
        values.slice(1, rows)
    }

    #[test]
    fn each_key_has_one_group_in_every_batch() {
        let types = [Int8, UInt8, Int16, UInt32, Int64, UInt64, Date32, Date64];
        let mut random = StdRng::seed_from_u64(5);
        for round in 0..120 {
            let types = Vec::from_iter(types.choose_multiple(&mut random, 1 + round % 3));
            let (mut keys, mut sort) = (GroupKeys::new(usize::MAX), CountingSort::default());
            let mut known = HashMap::new();
            for rows in [20, 0, 1, 600, 20] {
                let batch = Vec::from_iter(types.iter().map(|it| column(it, rows, &mut random)));
                let mut groups = vec![usize::MAX; rows];
                let present = keys.find_groups(&batch, &mut sort).unwrap();
                let mut sorted = sort.sorted(present.iter().map(|it| &it.1)).into_iter();
                for (group, span) in present {
                    let rows = sorted.by_ref().take(span.rows as usize);
                    rows.for_each(|row| groups[row as usize] = group);
                }
                for (row, group) in groups.into_iter().enumerate() {
                    let key = key_at(&batch, row).unwrap();
                    assert_eq!(keys.values[group], key);
                    assert_eq!(group, *known.entry(key).or_insert(group));
                }
            }
            assert_eq!(keys.values.len(), known.len());
        }
    }
}
