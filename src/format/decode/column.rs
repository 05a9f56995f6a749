//! The page reader for one column of one data file.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::error::Result;
use futures::future::try_join_all;
use lance_encoding::format::pb21::RepDefLayer;
use tokio::sync::OnceCell;

use super::context::MetadataCache;
use super::file::{Damage, Fetched, FileReader, damage};
use super::layout::{ColumnLayout, PageSpec};
use super::page::{Decoded, Page};
use super::rows::Rows;

pub(super) async fn cached_layout(
    cache: &MetadataCache,
    file: &FileReader,
    slot: u32,
) -> Result<Arc<ColumnLayout>> {
    let key = file.cache_key(slot);
    if let Some(layout) = cache.layouts.get(&key) {
        return Ok(layout);
    }
    let layout = Arc::new(ColumnLayout::read(file, slot).await?);
    cache.layouts.insert(key, Arc::clone(&layout));
    Ok(layout)
}

pub(super) struct PageReader {
    file: Arc<FileReader>,
    slot: u32,
    data_type: DataType,
    layout: Arc<ColumnLayout>,
    pages: Vec<OnceCell<Arc<Page>>>,
}

impl PageReader {
    /// `None` if the column's type or one of its pages is not for this reader.
    pub(super) fn new(
        file: Arc<FileReader>,
        slot: u32,
        layout: Arc<ColumnLayout>,
        data_type: &DataType,
        rows: u32,
    ) -> Result<Option<Self>> {
        let Some(specs) = layout
            .pages
            .as_ref()
            .filter(|pages| pages.iter().all(|page| Page::supports(page, data_type)))
        else {
            return Ok(None);
        };
        if specs.last().map_or(0, |page| page.rows.end) != rows {
            return Err(file.damaged(damage(
                "a column does not have the fragment's number of rows",
            )));
        }
        let pages = specs.iter().map(|_| OnceCell::new()).collect();
        Ok(Some(Self {
            file,
            slot,
            data_type: data_type.clone(),
            layout,
            pages,
        }))
    }

    /// The parts of the file that hold `rows`. Finding them may take a read.
    pub(super) async fn ranges(
        &self,
        rows: &Rows,
        cache: &MetadataCache,
    ) -> Result<Vec<Range<u64>>> {
        let mut loads = Vec::new();
        for (position, spec, _) in self.touched(rows) {
            if !self.pages[position].initialized() {
                loads.push(
                    self.pages[position].get_or_try_init(move || self.load(position, spec, cache)),
                );
            }
        }
        try_join_all(loads).await?;
        let mut ranges = Vec::new();
        for (position, _, rows) in self.touched(rows) {
            self.page(position)?.add_ranges(&rows, &mut ranges);
        }
        Ok(ranges)
    }

    /// Whether the column lies in structs, and none of them is NULL in any row.
    pub(super) fn has_no_null_parent(&self) -> bool {
        let is_list = matches!(self.data_type, DataType::List(_) | DataType::LargeList(_));
        self.layout.pages.iter().flatten().all(|page| {
            let parents = page.layers().get(1 + usize::from(is_list)..);
            let is_valid = |layer: &i32| *layer == i32::from(RepDefLayer::RepdefAllValidItem);
            parents.is_some_and(|parents| !parents.is_empty() && parents.iter().all(is_valid))
        })
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        self.layout.stored_bytes
    }

    /// The first row of each page after the first.
    pub(super) fn page_starts(&self) -> impl Iterator<Item = u32> {
        self.layout
            .pages
            .iter()
            .flatten()
            .skip(1)
            .map(|page| page.rows.start)
    }

    /// `rows` are among those that `fetched` was fetched for.
    pub(super) fn decode(&self, rows: &Rows, fetched: &Fetched) -> Result<Vec<Decoded>> {
        let decode = |(position, _, rows)| {
            let page = self.page(position)?;
            self.catch_panics(|| page.decode(&rows, fetched))
        };
        self.touched(rows).map(decode).collect()
    }

    /// Each page that has some of `rows`, with its position and those rows.
    fn touched<'a>(
        &'a self,
        rows: &'a Rows,
    ) -> impl Iterator<Item = (usize, &'a PageSpec, Rows)> + Send {
        let (specs, span) = (
            self.layout.pages.as_deref().unwrap_or_default(),
            rows.span(),
        );
        let first = specs.partition_point(|page| page.rows.end <= span.start);
        let pages = (first..specs.len()).take_while(move |at| specs[*at].rows.start < span.end);
        pages
            .map(move |at| (at, &specs[at], rows.within(&specs[at].rows)))
            .filter(|(_, _, rows)| !rows.is_empty())
    }

    fn page(&self, position: usize) -> Result<&Arc<Page>> {
        let page = self.pages[position].get();
        page.ok_or_else(|| datafusion::common::internal_datafusion_err!("a page was not fetched"))
    }

    async fn load(
        &self,
        position: usize,
        spec: &PageSpec,
        cache: &MetadataCache,
    ) -> Result<Arc<Page>> {
        let column = self.file.cache_key(self.slot);
        let key = (column, position, self.data_type.clone());
        if let Some(page) = cache.pages.get(&key) {
            return Ok(page);
        }
        let index = self.file.fetch(Page::index_ranges(spec)).await?;
        let page = Arc::new(self.catch_panics(|| Page::new(spec, &index, &self.data_type))?);
        cache.pages.insert(key, Arc::clone(&page));
        Ok(page)
    }

    /// Lance 14's decompressors panic on some damaged input.
    fn catch_panics<T>(&self, decode: impl FnOnce() -> Result<T, Damage>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(decode))
            .unwrap_or_else(|_| Err(damage("a page does not decompress")))
            .map_err(|why| self.file.damaged(why))
    }
}
