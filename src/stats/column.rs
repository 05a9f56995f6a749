//! The statistics of one column of one data file.

use std::sync::{Arc, OnceLock};

use arrow::array::Array;
use lance_table::format::DataFile;

use super::order::{SortKey, Sortedness};
use super::zone::{ZONE_ROWS, Zone, zone_rows};
use crate::table::StoredColumn;

/// The hash bucket that every row of a file falls in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub(crate) count: u32,
    pub(crate) value: u32,
}

/// The data file that statistics were taken from.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileIdentity {
    pub(super) name: String,
    pub(super) base: Option<u32>,
    /// Old manifests do not record it.
    pub(super) size: Option<u64>,
    pub(super) rows: u32,
}

impl FileIdentity {
    pub(super) fn new(file: &DataFile, rows: u32) -> Self {
        Self {
            name: file.path.clone(),
            base: file.base_id,
            size: file.file_size_bytes.get().map(u64::from),
            rows,
        }
    }

    fn is(&self, file: &DataFile, rows: u32) -> bool {
        let sizes = self.size.zip(file.file_size_bytes.get());
        (self.name == file.path && self.base == file.base_id && self.rows == rows)
            && sizes.is_none_or(|(recorded, actual)| recorded == actual.get())
    }
}

#[derive(Debug)]
pub(crate) struct ColumnStats {
    pub(super) file: Arc<FileIdentity>,
    /// Lance's name for the column's type.
    pub(super) logical_type: String,
    /// All are set if the statistics are stored; otherwise scans fill them in.
    pub(super) zones: Box<[OnceLock<Zone>]>,
    whole: OnceLock<Zone>,
    pub(super) is_stored: bool,
    pub(crate) sortedness: Sortedness,
    /// An order of several columns that begins with this one.
    pub(crate) leads: Vec<SortKey>,
    pub(crate) bucket: Option<Bucket>,
    /// The size of all strings or binary values before compression. Zero if it is not known.
    pub(crate) value_bytes: u64,
}

impl ColumnStats {
    /// An entry with no zone set, for scans to fill in.
    pub(super) fn blank(file: Arc<FileIdentity>, logical_type: String) -> Self {
        let zones = (0..file.rows.div_ceil(ZONE_ROWS)).map(|_| OnceLock::new());
        Self {
            zones: zones.collect(),
            file,
            logical_type,
            whole: OnceLock::new(),
            is_stored: false,
            sortedness: Sortedness::default(),
            leads: Vec::new(),
            bucket: None,
            value_bytes: 0,
        }
    }

    pub(super) fn complete(
        file: Arc<FileIdentity>,
        logical_type: String,
        zones: Vec<Zone>,
    ) -> Self {
        Self {
            zones: zones.into_iter().map(OnceLock::from).collect(),
            is_stored: true,
            ..Self::blank(file, logical_type)
        }
    }

    /// For a column that was added after the fragment was written.
    pub(super) fn all_null(rows: u32) -> Self {
        let zones = (0..rows.div_ceil(ZONE_ROWS)).map(|zone| {
            let rows = zone_rows(zone, rows).len() as u64;
            Zone {
                rows,
                nulls: rows,
                min_max: None,
            }
        });
        let file = FileIdentity {
            name: String::new(),
            base: None,
            size: None,
            rows,
        };
        let mut stats = Self::complete(Arc::new(file), String::new(), zones.collect());
        stats.sortedness = Sortedness::ALL;
        stats
    }

    pub(super) fn describes(&self, file: &DataFile, rows: u32, column: &StoredColumn) -> bool {
        self.file.is(file, rows) && self.logical_type == column.field.logical_type.to_string()
    }

    pub(crate) fn zone(&self, zone: u32) -> Option<&Zone> {
        self.zones.get(zone as usize)?.get()
    }

    /// The whole file, once every zone is known.
    pub(crate) fn whole(&self) -> Option<&Zone> {
        if let Some(whole) = self.whole.get() {
            return Some(whole);
        }
        let whole = Zone::union(self.zones.iter().map(OnceLock::get))?;
        Some(self.whole.get_or_init(|| whole))
    }

    /// Fills in the zones that `values` cover completely. They are consecutive physical rows that
    /// start at `first_row`.
    pub(crate) fn learn(&self, first_row: u32, values: &dyn Array) {
        for zone in first_row.div_ceil(ZONE_ROWS).. {
            let rows = zone_rows(zone, self.file.rows);
            let offset = rows.start.saturating_sub(first_row) as usize;
            match self.zones.get(zone as usize) {
                Some(known) if offset + rows.len() <= values.len() => {
                    known.get_or_init(|| Zone::of(&values.slice(offset, rows.len())));
                }
                _ => return,
            }
        }
    }
}
