//! The bytes of a pack: the statistics of many data files, laid out column by column.
//!
//! A header, a directory, a table of files, then one section for each column index. Each part has
//! its own checksum, so a reader loads only the columns that it needs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::compute::SortOptions;
use prost::Message;

use super::bound::Bound;
use super::collect::FileStats;
use super::column::{Bucket, ColumnStats, FileIdentity};
use super::min_max::MinMax;
use super::order::{SortKey, Sortedness};
use super::zone::{ZONE_ROWS, Zone, zone_rows};

const MAGIC: &[u8; 4] = b"LSTP";
const FORMAT_VERSION: u32 = 1;
const HEADER_BYTES: u64 = 16;
/// Names the function in `bucket.rs`. A bucket made by any other is ignored.
const BUCKET_HASH: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Unreadable {
    Damaged,
    NewerFormat,
}
use Unreadable::Damaged;

/// A checksummed part of a pack.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Section {
    #[prost(uint64, tag = "1")]
    offset: u64,
    #[prost(uint64, tag = "2")]
    length: u64,
    #[prost(fixed32, tag = "3")]
    crc32: u32,
}

/// Its offsets count from its own end.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Directory {
    #[prost(message, required, tag = "1")]
    pub(super) files: Section,
    #[prost(btree_map = "uint32, message", tag = "2")]
    pub(super) columns: BTreeMap<u32, Section>,
}

#[derive(Clone, PartialEq, Message)]
struct FileTable {
    #[prost(message, repeated, tag = "1")]
    files: Vec<FileEntry>,
}

#[derive(Clone, PartialEq, Message)]
struct FileEntry {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(uint32, optional, tag = "2")]
    base: Option<u32>,
    #[prost(uint64, optional, tag = "3")]
    size: Option<u64>,
    #[prost(uint32, tag = "4")]
    rows: u32,
}

#[derive(Clone, PartialEq, Message)]
struct ColumnTable {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<ColumnEntry>,
}

#[derive(Clone, PartialEq, Message)]
struct ColumnEntry {
    #[prost(uint32, tag = "1")]
    file: u32,
    #[prost(string, tag = "2")]
    logical_type: String,
    #[prost(message, repeated, tag = "3")]
    zones: Vec<ZoneEntry>,
    #[prost(uint32, tag = "4")]
    sortedness: u32,
    #[prost(message, repeated, tag = "5")]
    leads: Vec<SortKeyEntry>,
    #[prost(message, optional, tag = "6")]
    bucket: Option<BucketEntry>,
    #[prost(uint64, tag = "7")]
    value_bytes: u64,
}

#[derive(Clone, PartialEq, Message)]
struct ZoneEntry {
    #[prost(uint64, tag = "1")]
    nulls: u64,
    #[prost(bytes, tag = "2")]
    min: Vec<u8>,
    #[prost(bytes, tag = "3")]
    max: Vec<u8>,
    #[prost(bool, tag = "4")]
    shortened: bool,
}

#[derive(Clone, PartialEq, Message)]
struct SortKeyEntry {
    #[prost(uint32, tag = "1")]
    column: u32,
    #[prost(bool, tag = "2")]
    descending: bool,
    #[prost(bool, tag = "3")]
    nulls_first: bool,
}

#[derive(Clone, PartialEq, Message)]
struct BucketEntry {
    #[prost(uint32, tag = "1")]
    hash: u32,
    #[prost(uint32, tag = "2")]
    count: u32,
    #[prost(uint32, tag = "3")]
    value: u32,
}

impl Section {
    pub(super) fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.length)
    }

    fn append(body: &mut Vec<u8>, message: &impl Message) -> Self {
        let bytes = message.encode_to_vec();
        let offset = body.len() as u64;
        body.extend_from_slice(&bytes);
        Self {
            offset,
            length: bytes.len() as u64,
            crc32: crc32fast::hash(&bytes),
        }
    }

    fn parse<M: Message + Default>(&self, bytes: &[u8]) -> Result<M, Unreadable> {
        if crc32fast::hash(bytes) != self.crc32 {
            return Err(Damaged);
        }
        M::decode(bytes).map_err(|_| Damaged)
    }

    /// Where the directory is, from the first bytes of a pack.
    pub(super) fn of_directory(head: &[u8]) -> Result<Self, Unreadable> {
        let ([magic, version, length, crc32, ..], _) = head.as_chunks::<4>() else {
            return Err(Damaged);
        };
        match (magic, u32::from_le_bytes(*version)) {
            (MAGIC, FORMAT_VERSION) => Ok(Self {
                offset: HEADER_BYTES,
                length: u32::from_le_bytes(*length).into(),
                crc32: u32::from_le_bytes(*crc32),
            }),
            (MAGIC, 2..) => Err(Unreadable::NewerFormat),
            _ => Err(Damaged),
        }
    }

    /// The directory, with its offsets made absolute.
    pub(super) fn directory(&self, bytes: &[u8]) -> Result<Directory, Unreadable> {
        let mut directory: Directory = self.parse(bytes)?;
        for section in directory.columns.values_mut().chain([&mut directory.files]) {
            section.offset = section.offset.saturating_add(self.range().end);
        }
        Ok(directory)
    }

    pub(super) fn files(&self, bytes: &[u8]) -> Result<Vec<Arc<FileIdentity>>, Unreadable> {
        let files = self.parse::<FileTable>(bytes)?.files.into_iter();
        let identity = |FileEntry {
                            name,
                            base,
                            size,
                            rows,
                        }| FileIdentity {
            name,
            base,
            size,
            rows,
        };
        Ok(files.map(identity).map(Arc::new).collect())
    }

    pub(super) fn column(
        &self,
        bytes: &[u8],
        files: &[Arc<FileIdentity>],
    ) -> Result<Vec<ColumnStats>, Unreadable> {
        let entries = self.parse::<ColumnTable>(bytes)?.entries.into_iter();
        entries
            .map(|entry| read_column(entry, files).ok_or(Damaged))
            .collect()
    }
}

pub(super) fn encode(files: &[FileStats]) -> Vec<u8> {
    let mut columns = BTreeMap::<u32, ColumnTable>::new();
    for (position, file) in (0..).zip(files) {
        for (slot, stats) in &file.columns {
            let table = columns.entry(*slot).or_default();
            table.entries.push(column_entry(position, stats));
        }
    }
    let files = files.iter().map(|stats| {
        let FileIdentity {
            name,
            base,
            size,
            rows,
        } = FileIdentity::clone(&stats.file);
        FileEntry {
            name,
            base,
            size,
            rows,
        }
    });
    let mut body = Vec::new();
    let files = Section::append(
        &mut body,
        &FileTable {
            files: files.collect(),
        },
    );
    let columns = columns.iter();
    let columns = columns.map(|(slot, table)| (*slot, Section::append(&mut body, table)));
    let directory = Directory {
        files,
        columns: columns.collect(),
    }
    .encode_to_vec();
    [
        MAGIC.as_slice(),
        &FORMAT_VERSION.to_le_bytes(),
        &(directory.len() as u32).to_le_bytes(),
        &crc32fast::hash(&directory).to_le_bytes(),
        &directory,
        &body,
    ]
    .concat()
}

/// Every column of a whole pack, with its index.
pub(super) fn decode(pack: &[u8]) -> Result<Vec<(u32, ColumnStats)>, Unreadable> {
    decode_columns(pack, |_| true)
}

/// The columns whose index is `wanted`. Damage to the others does not matter.
pub(super) fn decode_columns(
    pack: &[u8],
    wanted: impl Fn(u32) -> bool,
) -> Result<Vec<(u32, ColumnStats)>, Unreadable> {
    let bytes_of = |section: &Section| {
        let Range { start, end } = section.range();
        pack.get(start as usize..end as usize).ok_or(Damaged)
    };
    let header = Section::of_directory(pack)?;
    let directory = header.directory(bytes_of(&header)?)?;
    let files = directory.files.files(bytes_of(&directory.files)?)?;
    let mut columns = Vec::new();
    for (slot, section) in directory.columns.iter().filter(|(slot, _)| wanted(**slot)) {
        let entries = section.column(bytes_of(section)?, &files)?;
        columns.extend(entries.into_iter().map(|stats| (*slot, stats)));
    }
    Ok(columns)
}

fn column_entry(file: u32, stats: &ColumnStats) -> ColumnEntry {
    let zones = stats
        .zones
        .iter()
        .filter_map(|zone| zone.get())
        .map(|zone| {
            let min_max = zone.min_max.as_ref();
            ZoneEntry {
                nulls: zone.nulls,
                min: min_max.map_or_else(Vec::new, |found| bound_bytes(&found.min)),
                max: min_max.map_or_else(Vec::new, |found| bound_bytes(&found.max)),
                shortened: min_max.is_some_and(|found| !found.exact),
            }
        });
    let leads = stats.leads.iter().map(|key| SortKeyEntry {
        column: key.slot,
        descending: key.options.descending,
        nulls_first: key.options.nulls_first,
    });
    ColumnEntry {
        file,
        logical_type: stats.logical_type.clone(),
        zones: zones.collect(),
        sortedness: stats.sortedness.0,
        leads: leads.collect(),
        value_bytes: stats.value_bytes,
        bucket: stats.bucket.map(|Bucket { count, value }| BucketEntry {
            hash: BUCKET_HASH,
            count,
            value,
        }),
    }
}

fn read_column(entry: ColumnEntry, files: &[Arc<FileIdentity>]) -> Option<ColumnStats> {
    let file = files.get(entry.file as usize)?;
    if entry.zones.len() != file.rows.div_ceil(ZONE_ROWS) as usize {
        return None;
    }
    let zones = (0..).zip(&entry.zones);
    let zones =
        zones.map(|(index, zone)| read_zone(zone, zone_rows(index, file.rows).len() as u64));
    let zones = zones.collect::<Option<_>>()?;
    let mut stats = ColumnStats::complete(Arc::clone(file), entry.logical_type, zones);
    stats.sortedness = Sortedness(entry.sortedness);
    let leads = entry.leads.iter().map(|key| SortKey {
        slot: key.column,
        options: SortOptions::new(key.descending, key.nulls_first),
    });
    stats.leads = leads.collect();
    stats.value_bytes = entry.value_bytes;
    stats.bucket = entry
        .bucket
        .filter(|bucket| bucket.hash == BUCKET_HASH && bucket.value < bucket.count)
        .map(|BucketEntry { count, value, .. }| Bucket { count, value });
    Some(stats)
}

fn read_zone(entry: &ZoneEntry, rows: u64) -> Option<Zone> {
    let min_max = if entry.min.is_empty() {
        None
    } else {
        let (min, max) = (read_bound(&entry.min)?, read_bound(&entry.max)?);
        Some((min <= max).then_some(MinMax {
            min,
            max,
            exact: !entry.shortened,
        })?)
    };
    (entry.nulls <= rows).then_some(Zone {
        rows,
        nulls: entry.nulls,
        min_max,
    })
}

const INT_TAG: u8 = 1;
const BYTES_TAG: u8 = 2;
const TOP_TAG: u8 = 3;

fn bound_bytes(bound: &Bound) -> Vec<u8> {
    match bound {
        Bound::Int(value) => {
            let zigzag = ((value << 1) ^ (value >> 127)).cast_unsigned();
            let used = (u128::BITS - zigzag.leading_zeros()).div_ceil(8) as usize;
            [&[INT_TAG], &zigzag.to_le_bytes()[..used]].concat()
        }
        Bound::Bytes(bytes) => [&[BYTES_TAG], &bytes[..]].concat(),
        Bound::Top => vec![TOP_TAG],
    }
}

fn read_bound(bytes: &[u8]) -> Option<Bound> {
    match bytes.split_first()? {
        (&INT_TAG, low_bytes) => {
            let mut zigzag = [0; 16];
            zigzag
                .get_mut(..low_bytes.len())?
                .copy_from_slice(low_bytes);
            let zigzag = u128::from_le_bytes(zigzag);
            Some(Bound::Int(
                (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed(),
            ))
        }
        (&BYTES_TAG, bytes) => Some(Bound::Bytes(bytes.into())),
        (&TOP_TAG, []) => Some(Bound::Top),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Decimal128Array, StringArray};
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn sample() -> FileStats {
        let name = "a.lance".to_owned();
        let file = Arc::new(FileIdentity {
            name,
            base: Some(2),
            size: Some(99),
            rows: 3,
        });
        let numbers = Zone::of(&Decimal128Array::from(vec![
            Some(i128::MIN),
            None,
            Some(i128::MAX),
        ]));
        let text = Zone::of(&StringArray::from(vec!["", "b", &"z".repeat(100)]));
        let columns = (0..).zip([numbers, text]).map(|(slot, zone)| {
            let mut stats = ColumnStats::complete(Arc::clone(&file), "t".into(), vec![zone]);
            stats.bucket = Some(Bucket { count: 4, value: 3 });
            stats.leads = vec![SortKey {
                slot,
                options: SortOptions::default(),
            }];
            (slot, stats)
        });
        FileStats {
            columns: columns.collect(),
            file,
        }
    }

    #[test]
    fn a_pack_reads_back() {
        let read: BTreeMap<_, _> = decode(&encode(&[sample()])).unwrap().into_iter().collect();
        assert_eq!(format!("{read:?}"), format!("{:?}", sample().columns));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let pack = encode(&[sample()]);
        for bit in 0..pack.len() * 8 {
            let mut damaged = pack.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(&damaged).is_err(), "bit {bit}");
            assert!(decode(&pack[..bit / 8]).is_err());
        }
    }

    #[test]
    fn nonsense_with_a_right_checksum_is_refused_or_consistent() {
        let stats = sample();
        let entries = stats.columns.values().map(|column| column_entry(0, column));
        let clean = ColumnTable {
            entries: entries.collect(),
        }
        .encode_to_vec();
        let mut random = StdRng::seed_from_u64(1);
        let mut refused = 0;
        for _ in 0..20_000 {
            let mut bytes = clean.clone();
            for _ in 0..random.random_range(1..4) {
                bytes[random.random_range(0..clean.len())] = random.random();
            }
            let section = Section {
                offset: 0,
                length: 0,
                crc32: crc32fast::hash(&bytes),
            };
            let Ok(columns) = section.column(&bytes, std::slice::from_ref(&stats.file)) else {
                refused += 1;
                continue;
            };
            for zone in columns.iter().map(|column| column.whole().unwrap()) {
                assert!(zone.rows == 3 && zone.nulls <= 3);
                assert!(zone.min_max.iter().all(|found| found.min <= found.max));
            }
        }
        assert!(refused > 0);
    }
}
