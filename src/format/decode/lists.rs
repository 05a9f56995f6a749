//! A mini-block page of lists of flat values.
//!
//! A chunk has one pair of levels for each item, and one for each list that is NULL or empty. The
//! repetition level is 1 where a row starts. The definition level is 0 for a value; above that come
//! a NULL item, a NULL list, an empty list and NULL structs around it, as far as the page has them.
//! A row can go on from one chunk into the next.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, GenericListArray, OffsetSizeTrait};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, FieldRef};
use lance_encoding::format::pb21::{MiniBlockLayout, RepDefLayer};

use super::chunk::Chunk;
use super::file::{Damage, Fetched, damage};
use super::layout::{PageSpec, are_items, integer};
use super::mini_blocks::MiniBlocks;
use super::rows::Picks;
use super::values::ValueSink;

/// For each chunk: how many rows end in it, and how many levels follow the last of them.
const INDEX_ENTRY_BYTES: usize = 16;
/// Levels are searched for the start of a row in groups of this many.
const LEVELS_PER_WORD: usize = 4;

#[derive(Debug)]
pub(super) struct Lists {
    items: MiniBlocks,
    /// The rows that have a level in each chunk.
    rows: Vec<Range<u32>>,
    meaning: Meaning,
}

/// What a page's definition levels stand for.
#[derive(Debug)]
struct Meaning {
    item: FieldRef,
    is_large: bool,
    /// The highest level that comes with an item: 1 if items can be NULL.
    max_item_level: u16,
    empty_level: Option<u16>,
}

impl Meaning {
    fn of(layout: &MiniBlockLayout, data_type: &DataType) -> Option<Self> {
        use RepDefLayer::{
            RepdefAllValidList, RepdefEmptyableList, RepdefNullAndEmptyList, RepdefNullableItem,
            RepdefNullableList,
        };
        let (DataType::List(item) | DataType::LargeList(item)) = data_type else {
            return None;
        };
        let [own, list, structs @ ..] = &layout.layers[..] else {
            return None;
        };
        let has_levels = layout.def_compression.is_some();
        let max_item_level = u16::from(has_levels && *own == i32::from(RepdefNullableItem));
        let empty_level = match RepDefLayer::try_from(*list).ok()? {
            RepdefAllValidList | RepdefNullableList => None,
            RepdefEmptyableList => Some(max_item_level + 1),
            RepdefNullAndEmptyList => Some(max_item_level + 2),
            _ => return None,
        };
        let is_known = are_items(&[*own])
            && are_items(structs)
            && layout.rep_compression.is_some()
            && layout.repetition_index_depth == 1
            && ValueSink::supports(item.data_type());
        is_known.then(|| Self {
            item: Arc::clone(item),
            is_large: matches!(data_type, DataType::LargeList(_)),
            max_item_level,
            empty_level,
        })
    }
}

/// How the items of one chunk fall into rows.
#[derive(Default)]
struct Shape {
    /// The first item of each row, and then the number of items.
    starts: Vec<u32>,
    /// Empty if no list of the page is NULL or empty, and no item is NULL.
    is_valid: Vec<bool>,
    /// The definition level of each item, if items can be NULL.
    item_levels: Vec<[u8; 2]>,
}

impl Shape {
    fn read(&mut self, chunk: &Chunk<'_>, meaning: &Meaning) -> Result<(), Damage> {
        let repetitions = chunk.repetition_levels()?;
        let repetitions = repetitions.as_slice();
        self.starts.clear();
        self.starts.push(0);
        for (word, levels) in repetitions.chunks(LEVELS_PER_WORD).enumerate() {
            if levels != [[0; 2]; LEVELS_PER_WORD] {
                let positions = (word * LEVELS_PER_WORD..).zip(levels);
                let starts = positions.filter(|(at, level)| **level != [0; 2] && *at > 0);
                self.starts.extend(starts.map(|(at, _)| at as u32));
            }
        }
        let mut itemless = 0;
        if let Some(levels) = chunk.definition_levels()? {
            let (levels, max) = (levels.as_slice(), meaning.max_item_level);
            if levels.len() != repetitions.len() || levels.is_empty() {
                return Err(mismatch());
            }
            self.is_valid.clear();
            for start in &mut self.starts {
                let level = u16::from_le_bytes(levels[*start as usize]);
                (self.is_valid).push(level <= max || Some(level) == meaning.empty_level);
                *start -= itemless;
                itemless += u32::from(level > max);
            }
            if max > 0 {
                self.item_levels.clear();
                let of_items = (levels.iter()).filter(|level| u16::from_le_bytes(**level) <= max);
                self.item_levels.extend(of_items);
            }
        }
        self.starts.push(repetitions.len() as u32 - itemless);
        Ok(())
    }
}

impl Lists {
    pub(super) fn supports(layout: &MiniBlockLayout, data_type: &DataType) -> bool {
        Meaning::of(layout, data_type).is_some()
    }

    /// After the buffers of the items comes the index of rows.
    pub(super) fn new(
        spec: &PageSpec,
        layout: &MiniBlockLayout,
        buffer: impl Fn(usize) -> Result<Buffer, Damage>,
        data_type: &DataType,
    ) -> Result<Self, Damage> {
        let meaning = Meaning::of(layout, data_type).ok_or_else(mismatch)?;
        let items = MiniBlocks::new(spec, layout, &buffer, meaning.item.data_type())?;
        let index = buffer(2 + usize::from(layout.dictionary.is_some()))?;
        let (mut rows, mut ended) = (Vec::new(), 0_u32);
        for entry in index.chunks_exact(INDEX_ENTRY_BYTES) {
            let first = ended;
            ended = ended.saturating_add(u32::try_from(integer::<8>(entry, 0))?);
            rows.push(first..ended.saturating_add(u32::from(integer::<8>(entry, 8) > 0)));
        }
        if rows.len() != items.chunk_count()
            || rows.iter().any(Range::is_empty)
            || rows.last().map(|rows| (rows.end, ended))
                != Some((spec.rows.len() as u32, spec.rows.len() as u32))
        {
            return Err(mismatch());
        }
        Ok(Self {
            items,
            rows,
            meaning,
        })
    }

    pub(super) fn memory_size(&self) -> usize {
        self.items.memory_size() + size_of_val(&self.rows[..])
    }

    pub(super) fn ranges(&self, picks: &Picks<'_>) -> impl Iterator<Item = Range<u64>> {
        let chunks = self.touched(picks);
        chunks.map(|(chunk, _)| self.items.byte_range(chunk))
    }

    /// The chunks that have a level of some picked row, each with those rows as positions in it.
    fn touched<'a>(&self, picks: &Picks<'a>) -> impl Iterator<Item = (usize, Picks<'a>)> {
        let first = picks.first().unwrap_or(usize::MAX);
        let first = (self.rows).partition_point(|rows| rows.end as usize <= first);
        let end = picks.last().map_or(0, |last| last + 1);
        (first..self.rows.len())
            .take_while(move |chunk| (self.rows[*chunk].start as usize) < end)
            .map(|chunk| (chunk, picks.within(self.rows[chunk].clone())))
            .filter(|(_, picks)| picks.len() > 0)
    }

    pub(super) fn decode(&self, picks: &Picks<'_>, fetched: &Fetched) -> Result<ArrayRef, Damage> {
        let expected = self.touched(picks).map(|(chunk, picks)| {
            self.items.value_count(chunk) as usize * picks.len() / self.rows[chunk].len()
        });
        let mut sink = self.items.sink(expected.sum::<usize>() / 32 * 33)?;
        let has_null_items = self.meaning.max_item_level > 0;
        let mut valid_items = has_null_items.then(|| BooleanBufferBuilder::new(0));
        let (mut lengths, mut valid) = (Vec::<usize>::new(), BooleanBufferBuilder::new(0));
        let (mut shape, mut positions, mut last_row) = (Shape::default(), Vec::new(), None);
        for (at, picks) in self.touched(picks) {
            let (chunk, rows) = (self.items.open(at, fetched)?, &self.rows[at]);
            let count = self.items.value_count(at);
            shape.read(&chunk, &self.meaning)?;
            if shape.starts.len() != rows.len() + 1
                || shape.starts.last() != Some(&count)
                || has_null_items && shape.item_levels.len() != count as usize
            {
                return Err(mismatch());
            }
            for row in picks.iter() {
                let length = (shape.starts[row + 1] - shape.starts[row]) as usize;
                let in_page = Some(rows.start as usize + row);
                let goes_on = std::mem::replace(&mut last_row, in_page) == in_page;
                match lengths.last_mut().filter(|_| goes_on) {
                    Some(so_far) => *so_far += length,
                    None => {
                        lengths.push(length);
                        valid.append(shape.is_valid.get(row) != Some(&false));
                    }
                }
            }
            let items = items_of(&picks, &shape.starts, &mut positions);
            if let Some(valid) = &mut valid_items {
                items.append_validity(&shape.item_levels, valid);
            }
            self.items.append(chunk, &items, &mut sink)?;
        }
        let items = self.items.finish(sink, valid_items)?.into_array()?;
        let nulls = Some(NullBuffer::new(valid.finish())).filter(|nulls| nulls.null_count() > 0);
        match self.meaning.is_large {
            true => lists::<i64>(&self.meaning.item, lengths, items, nulls),
            false => lists::<i32>(&self.meaning.item, lengths, items, nulls),
        }
    }
}

/// The items of the picked `rows` of a chunk, whose items begin at `starts`.
fn items_of<'a>(rows: &Picks<'_>, starts: &[u32], positions: &'a mut Vec<u32>) -> Picks<'a> {
    if let (Some(first), Some(last)) = (rows.first(), rows.last())
        && last - first + 1 == rows.len()
    {
        return Picks::Run(starts[first] as usize..starts[last + 1] as usize);
    }
    positions.clear();
    for row in rows.iter() {
        positions.extend(starts[row]..starts[row + 1]);
    }
    Picks::Picked {
        rows: positions,
        first_row: 0,
    }
}

fn lists<O: OffsetSizeTrait>(
    item: &FieldRef,
    lengths: Vec<usize>,
    items: ArrayRef,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, Damage> {
    O::from_usize(items.len()).ok_or_else(mismatch)?;
    let offsets = OffsetBuffer::<O>::from_lengths(lengths);
    let lists = GenericListArray::try_new(Arc::clone(item), offsets, items, nulls)?;
    Ok(Arc::new(lists))
}

fn mismatch() -> Damage {
    damage("a page's lists do not match their items")
}
