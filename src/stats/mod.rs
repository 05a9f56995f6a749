//! Statistics of data files: collected on write, stored under `_stats/`, used to prune.
//!
//! An entry describes every physical row of one column of one data file. Data files never change,
//! so an entry needs no commit and holds for every version. Statistics are advisory: where they
//! are missing or damaged, a scan reads the data. The checksums of a file are stored with its
//! statistics. `docs/storage.md` describes the format.

mod analyze;
mod bound;
mod cache;
mod checksums;
mod collect;
mod column;
mod compile;
mod coverage;
mod inherited;
mod min_max;
mod order;
mod pack;
mod predicate;
mod store;
mod value_bytes;
mod zone;

pub(crate) use analyze::{analyze, analyze_rewritten};
pub(crate) use bound::Bound;
pub(crate) use cache::{FragmentStats, StatsCache};
pub(crate) use checksums::ChecksumCache;
pub(crate) use collect::{FileStats, StatsCollector};
pub(crate) use column::{Bucket, ColumnStats};
pub(crate) use coverage::covered_fragments;
pub(crate) use inherited::for_copies;
pub(crate) use predicate::{Facts, Outcomes, Predicate};
pub(crate) use store::{record, recorded_files, retain, retain_in};
pub(crate) use zone::{ZONE_ROWS, Zone, zone_rows, zones_of};
