//! Reads one column's list of pages from a data file's footer, and no other column's.

use std::ops::Range;

use datafusion::error::Result;
use lance_encoding::format::pb21::page_layout::Layout;
use lance_encoding::format::pb21::{PageLayout, RepDefLayer};
use lance_file::format::pbfile::encoding::Location;
use lance_file::format::pbfile::{ColumnMetadata, column_metadata};
use prost::Message;

use super::file::{Damage, FileReader, damage};

const FOOTER_BYTES: u64 = 40;
const MAGIC: &[u8] = b"LANC";
/// A position and a length.
const COLUMN_ENTRY_BYTES: u64 = 16;

#[derive(Debug)]
pub(super) struct ColumnLayout {
    /// `None` unless every page has a layout of 2.1 and 2.2 files.
    pub(super) pages: Option<Vec<PageSpec>>,
    pub(super) stored_bytes: u64,
    pub(super) memory_size: usize,
}

#[derive(Debug, Clone)]
pub(super) struct PageSpec {
    pub(super) rows: Range<u32>,
    pub(super) buffers: Vec<Range<u64>>,
    pub(super) layout: Layout,
}

/// `google.protobuf.Any`, which wraps a page's layout.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Any {
    #[prost(string, tag = "1")]
    pub(crate) type_url: String,
    #[prost(bytes, tag = "2")]
    pub(crate) value: Vec<u8>,
}

impl ColumnLayout {
    pub(super) async fn read(file: &FileReader, slot: u32) -> Result<Self> {
        file.load_tail().await?;
        let footer = file
            .read(file.size.saturating_sub(FOOTER_BYTES)..file.size)
            .await?;
        let (entry, has_known_pages) =
            parse_footer(&footer, slot).map_err(|why| file.damaged(why))?;
        let entry = file.read(entry).await?;
        let (start, len) = (integer::<8>(&entry, 0), integer::<8>(&entry, 8));
        let metadata = file.read(start..start.saturating_add(len)).await?;
        Self::parse(&metadata, has_known_pages, file.size).map_err(|why| file.damaged(why))
    }

    fn parse(bytes: &[u8], has_known_pages: bool, file_size: u64) -> Result<Self, Damage> {
        let metadata = ColumnMetadata::decode(bytes)?;
        let sizes = metadata.pages.iter().flat_map(|page| &page.buffer_sizes);
        let stored_bytes = sizes.fold(0, |total: u64, size| total.saturating_add(*size));
        if stored_bytes > file_size {
            return Err(damage("a column is larger than the file"));
        }
        let mut next_row = 0;
        let pages = metadata.pages.iter().map(|page| {
            let spec = PageSpec::parse(page, next_row).filter(|_| has_known_pages)?;
            next_row = spec.rows.end;
            Some(spec)
        });
        let memory_size = 256 + bytes.len() + metadata.pages.len() * 2 * size_of::<PageSpec>();
        Ok(Self {
            pages: pages.collect(),
            stored_bytes,
            memory_size,
        })
    }
}

/// Where the footer lists column `slot`, and whether the file's version is 2.1 or 2.2.
fn parse_footer(footer: &[u8], slot: u32) -> Result<(Range<u64>, bool), Damage> {
    if footer.len() as u64 != FOOTER_BYTES || !footer.ends_with(MAGIC) {
        return Err(damage("it does not end in a Lance footer"));
    }
    if u64::from(slot) >= integer::<4>(footer, 28) {
        return Err(damage("it lacks a column"));
    }
    let entry = integer::<8>(footer, 8).saturating_add(u64::from(slot) * COLUMN_ENTRY_BYTES);
    let version = (integer::<2>(footer, 32), integer::<2>(footer, 34));
    Ok((
        entry..entry.saturating_add(COLUMN_ENTRY_BYTES),
        matches!(version, (2, 1 | 2)),
    ))
}

/// The little-endian integer of `N` bytes at `at`. Bytes past the end count as zero.
pub(crate) fn integer<const N: usize>(bytes: &[u8], at: usize) -> u64 {
    let bytes = bytes.iter().skip(at).take(N);
    bytes
        .rev()
        .fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// Whether each of these layers of a page is a value or a struct, and none is a list.
pub(super) fn are_items(layers: &[i32]) -> bool {
    let items = [
        RepDefLayer::RepdefAllValidItem,
        RepDefLayer::RepdefNullableItem,
    ]
    .map(i32::from);
    layers.iter().all(|layer| items.contains(layer))
}

impl PageSpec {
    fn parse(page: &column_metadata::Page, first_row: u32) -> Option<Self> {
        let Location::Direct(direct) = page.encoding.as_ref()?.location.as_ref()? else {
            return None;
        };
        let wrapped = Any::decode(&direct.encoding[..]).ok()?;
        let buffers = page.buffer_offsets.iter().zip(&page.buffer_sizes);
        Some(Self {
            rows: first_row..first_row.checked_add(page.length.try_into().ok()?)?,
            buffers: buffers
                .map(|(start, len)| *start..start.saturating_add(*len))
                .collect(),
            layout: PageLayout::decode(&wrapped.value[..]).ok()?.layout?,
        })
    }

    /// What the values lie in, from the inside out: themselves, then lists and structs.
    pub(super) fn layers(&self) -> &[i32] {
        match &self.layout {
            Layout::MiniBlockLayout(blocks) => &blocks.layers,
            Layout::ConstantLayout(constant) => &constant.layers,
            Layout::FullZipLayout(zipped) => &zipped.layers,
            Layout::BlobLayout(blobs) => &blobs.layers,
        }
    }

    /// Whether the page has one value for each row, in a layout that we decode.
    pub(super) fn is_flat(&self) -> bool {
        let rows = self.rows.len() as u64;
        let is_known = match &self.layout {
            Layout::MiniBlockLayout(blocks) => {
                blocks.rep_compression.is_none() && blocks.num_items == rows
            }
            Layout::ConstantLayout(constant) => {
                let has_value = constant.inline_value.is_some() || self.buffers.len() % 2 == 1;
                !has_value || constant.def_compression.is_none()
            }
            Layout::FullZipLayout(zipped) => u64::from(zipped.num_items) == rows,
            Layout::BlobLayout(_) => false,
        };
        is_known && are_items(self.layers())
    }
}
