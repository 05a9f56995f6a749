//! Writes a data file of version 2.2, with its flat columns encoded on DataFusion's threads.
//!
//! Lance encodes pages on a pool of its own, which on a small machine is one thread, and spends
//! most of that time hashing values for dictionaries. Here the dictionaries are ours, and so is the
//! choice of when to use one. The compressors, the page layout and the footer are Lance's, and its
//! encoders take every column and page that is not flat.
//!
//! Small pages are held back and then written column by column, so that a reader on an object store
//! gets several pages of a column with one request.

mod column;
mod compressed;
mod dictionary;
mod page;
mod text;

use std::sync::Arc;

use arrow::array::RecordBatch;
use lance::{Error, Result};
use lance_core::datatypes::Schema;
use lance_encoding::buffer::LanceBuffer;
use lance_encoding::compression_config::CompressionParams;
use lance_encoding::decoder::PageEncoding;
use lance_encoding::encoder::{BatchEncoder, EncodeTask, EncodingOptions};
use lance_encoding::format::pb21::PageLayout;
use lance_file::format::pbfile::{self, ColumnMetadata, column_metadata};
use lance_file::version::ConcreteFileVersion;
use lance_file::versions::v2_2;
use lance_file::writer::FileWriterOptions;
use lance_io::traits::Writer;
use lance_table::format::{DataFile, Fragment};
use prost::{Message, Name};

use super::arrays::batch_bytes;
use super::decode::Any;
use column::ColumnEncoder;
pub(crate) use text::RecentSymbols;

/// Lance starts each buffer of a page at a multiple of this.
const BUFFER_ALIGNMENT: usize = 64;
const MAX_PACKED_BYTES: usize = 2 << 20;
/// A page of this size is worth a request of its own, and is written at once.
const LARGE_PAGE_BYTES: usize = 2 << 20;
const MAX_HELD_BYTES: usize = 32 << 20;

/// An encoded page that the metadata lists, though not yet with its offsets.
struct UnwrittenPage {
    column: usize,
    position: usize,
    buffers: Vec<LanceBuffer>,
}

impl UnwrittenPage {
    fn bytes(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.len()).sum()
    }
}

pub(crate) struct FileEncoder {
    file: v2_2::Writer,
    schema: Schema,
    /// One for each top-level field.
    columns: Vec<ColumnEncoder>,
    /// One for each column in the file.
    metadata: Vec<ColumnMetadata>,
    /// Field ids, and their columns in the file.
    field_columns: Vec<(u32, u32)>,
    /// The pages that are being encoded, in the order of their rows.
    in_flight: Vec<EncodeTask>,
    /// The size of the rows in those pages.
    in_flight_bytes: usize,
    held: Vec<UnwrittenPage>,
    held_bytes: usize,
    max_held_bytes: usize,
    written_bytes: usize,
    rows: u64,
}

impl FileEncoder {
    /// Blobs are stored outside their pages, so they are left to Lance's own writer.
    pub(crate) fn supports(schema: &Schema, version: ConcreteFileVersion) -> bool {
        version == ConcreteFileVersion::V2_2
            && !(schema.fields_pre_order()).any(|field| field.is_blob() || field.is_blob_v2())
    }

    /// A column collects up to `page_bytes` before it makes a page.
    pub(crate) fn new(
        output: Box<dyn Writer>,
        schema: &Schema,
        symbols: &[Arc<RecentSymbols>],
        page_bytes: usize,
    ) -> Result<Self> {
        let options = EncodingOptions {
            cache_bytes_per_column: page_bytes as u64,
            ..EncodingOptions::default()
        };
        let strategy = v2_2::encoding_strategy(CompressionParams::default());
        let encoders = BatchEncoder::try_new(schema, strategy.as_ref(), &options)?;
        let (mut columns, mut count) = (vec![], 0);
        let fields = schema.fields.iter().zip(symbols);
        for ((field, symbols), encoder) in fields.zip(encoders.field_encoders) {
            let first = count;
            count += encoder.num_columns();
            columns.push(ColumnEncoder::new(
                field, first, encoder, symbols, page_bytes,
            ));
        }
        Ok(Self {
            file: v2_2::create_lazy_writer(output, FileWriterOptions::default()),
            schema: schema.clone(),
            max_held_bytes: (page_bytes * columns.len() / 4).min(MAX_HELD_BYTES),
            columns,
            metadata: vec![ColumnMetadata::default(); count as usize],
            field_columns: encoders.field_id_to_column_index,
            in_flight: vec![],
            in_flight_bytes: 0,
            held: vec![],
            held_bytes: 0,
            written_bytes: 0,
            rows: 0,
        })
    }

    /// The size of the rows that have been pushed and not yet written.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.collected_bytes() + self.in_flight_bytes + self.held_bytes
    }

    /// The size of the pages that have been written.
    pub(crate) fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    fn collected_bytes(&self) -> usize {
        self.columns.iter().map(ColumnEncoder::buffered_bytes).sum()
    }

    /// Adds rows, which have the schema's columns and types.
    pub(crate) async fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        let collected = self.collected_bytes() + batch_bytes(batch);
        let mut started = vec![];
        for (column, array) in self.columns.iter_mut().zip(batch.columns()) {
            started.extend(column.push(array)?);
        }
        self.rows += batch.num_rows() as u64;
        if started.is_empty() {
            return Ok(());
        }
        self.in_flight_bytes = collected.saturating_sub(self.collected_bytes());
        self.take_pages(started, self.max_held_bytes).await
    }

    /// Writes the rows so far, however few, as pages.
    pub(crate) async fn flush_pages(&mut self) -> Result<()> {
        let mut started = vec![];
        for column in &mut self.columns {
            started.extend(column.flush()?);
        }
        self.take_pages(started, self.max_held_bytes).await?;
        self.in_flight_bytes = 0;
        self.take_pages(vec![], 0).await
    }

    /// Ends the file, and describes it as the file `name` in the base with `base_id`.
    pub(crate) async fn finish(mut self, name: &str, base_id: Option<u32>) -> Result<Fragment> {
        self.flush_pages().await?;
        let mut encodings = vec![];
        for column in &mut self.columns {
            encodings.extend(column.finish().await?);
        }
        for (metadata, encoding) in self.metadata.iter_mut().zip(&encodings) {
            metadata.encoding = Some(direct_encoding(encoding));
        }
        // This pads the last page, so that what follows it is aligned too.
        self.file.write_external_buffer(&[]).await?;
        self.file
            .initialize_with_external_metadata(self.schema, self.metadata, self.rows);
        let size = self.file.finish().await?.size_bytes;

        let signed = |(id, column): &(u32, u32)| (id.cast_signed(), column.cast_signed());
        let (fields, columns) = self.field_columns.iter().map(signed).unzip();
        let (version, size) = (ConcreteFileVersion::V2_2, size.try_into().ok());
        Ok(Fragment {
            files: vec![DataFile::new(name, fields, columns, version, size, base_id)],
            physical_rows: Some(self.rows as usize),
            ..Fragment::new(0)
        })
    }

    /// Takes the pages that were in flight, and writes all that cannot be held in `room` bytes. Those
    /// just `started` are encoded meanwhile.
    async fn take_pages(&mut self, started: Vec<EncodeTask>, room: usize) -> Result<()> {
        let mut due = vec![];
        for task in std::mem::replace(&mut self.in_flight, started) {
            let page = task.await?;
            let column = self.metadata.get_mut(page.column_idx as usize);
            let (PageEncoding::Structural(layout), Some(column)) = (page.description, column)
            else {
                return Err(Error::internal("a page does not belong in its file"));
            };
            column.pages.push(column_metadata::Page {
                encoding: Some(direct_encoding(&PageLayout::try_from(layout)?)),
                length: page.num_rows,
                priority: page.row_number,
                buffer_sizes: page.data.iter().map(|buffer| buffer.len() as u64).collect(),
                buffer_offsets: vec![],
            });
            let unwritten = UnwrittenPage {
                column: page.column_idx as usize,
                position: column.pages.len() - 1,
                buffers: page.data,
            };
            if unwritten.bytes() < LARGE_PAGE_BYTES {
                self.held_bytes += unwritten.bytes();
                self.held.push(unwritten);
            } else {
                // Lance's binary copy needs the pages of a column to lie in the order of their rows.
                for earlier in (self.held).extract_if(.., |held| held.column == unwritten.column) {
                    self.held_bytes -= earlier.bytes();
                    due.push(earlier);
                }
                due.push(unwritten);
            }
        }
        if self.held_bytes >= room {
            self.held.sort_by_key(|page| page.column);
            due.append(&mut self.held);
            self.held_bytes = 0;
        }
        let buffers = Vec::from_iter(due.iter().flat_map(|page| &page.buffers).map(|it| &it[..]));
        let mut offsets = self.write_buffers(&buffers).await?.into_iter();
        for page in due {
            let entry = &mut self.metadata[page.column].pages[page.position];
            (entry.buffer_offsets).extend(offsets.by_ref().take(page.buffers.len()));
        }
        Ok(())
    }

    /// Returns their offsets. Small ones are written as one, since each write hops to another thread.
    async fn write_buffers(&mut self, buffers: &[&[u8]]) -> Result<Vec<u64>> {
        let padded = |buffer: &&[u8]| buffer.len().next_multiple_of(BUFFER_ALIGNMENT);
        let (mut offsets, total) = (vec![], buffers.iter().map(padded).sum::<usize>());
        self.written_bytes += total;
        if buffers.len() < 2 || total > MAX_PACKED_BYTES {
            for buffer in buffers {
                offsets.push(self.file.write_external_buffer(buffer).await?.0);
            }
            return Ok(offsets);
        }
        let mut packed = Vec::with_capacity(total);
        for buffer in buffers {
            packed.resize(packed.len().next_multiple_of(BUFFER_ALIGNMENT), 0);
            offsets.push(packed.len() as u64);
            packed.extend_from_slice(buffer);
        }
        let (start, _) = self.file.write_external_buffer(&packed).await?;
        Ok(offsets.into_iter().map(|offset| start + offset).collect())
    }
}

fn direct_encoding<M: Name>(description: &M) -> pbfile::Encoding {
    let (type_url, value) = (M::type_url(), description.encode_to_vec());
    let encoding = Any { type_url, value }.encode_to_vec();
    let direct = pbfile::DirectEncoding { encoding };
    pbfile::Encoding {
        location: Some(pbfile::encoding::Location::Direct(direct)),
    }
}
