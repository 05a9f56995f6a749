//! A text file as UTF-8, whatever its compression and encoding.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use datafusion::common::exec_datafusion_err;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::error::{DataFusionError, Result};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;

use super::FileObserver;
use super::options::Options;
use super::paths::{DataFile, Object, local_file};
use super::store::Store;

/// With fewer bytes outside ASCII than this, the detector's guess is no better than chance.
const MIN_DETECTION_BYTES: usize = 48;
const MAX_DETECTION_BYTES: usize = 1 << 16;

/// Reads the next batch, or `None` at the end. It blocks.
pub(super) type NextBatch = Box<dyn FnMut() -> Result<Option<RecordBatch>>>;

/// A text file whose columns have been inferred.
pub(super) trait TextRows: Send + Sync {
    fn schema(&self) -> SchemaRef;

    fn start(&self, batch_size: usize) -> Result<NextBatch>;
}

/// A file's bytes on this machine. One in an object store is downloaded, as it is read many times.
#[derive(Debug, Clone)]
pub(super) struct LocalCopy {
    name: String,
    path: PathBuf,
    /// Removes a download when the last clone is dropped.
    _download: Option<Arc<TempPath>>,
    observer: Arc<dyn FileObserver>,
}

impl LocalCopy {
    pub(super) async fn fetch(
        file: &DataFile,
        store: &Store,
        observer: &Arc<dyn FileObserver>,
    ) -> Result<Self> {
        let (path, download) = match &file.object {
            Object::Local { path, .. } => (path.clone(), None),
            Object::Remote(meta) => {
                let copy = download(store, meta, observer.as_ref()).await;
                let copy = copy.map_err(|error| file.error(error))?;
                (copy.to_path_buf(), Some(Arc::new(copy)))
            }
        };
        Ok(Self {
            name: file.name.clone(),
            path,
            _download: download,
            observer: Arc::clone(observer),
        })
    }

    /// `file`, but pointing at this copy.
    pub(super) fn standing_for(&self, file: &DataFile) -> Result<DataFile> {
        Ok(DataFile {
            object: local_file(&self.path)?.object,
            ..file.clone()
        })
    }
}

async fn download(
    store: &Store,
    meta: &ObjectMeta,
    observer: &dyn FileObserver,
) -> io::Result<TempPath> {
    let (file, path) = NamedTempFile::new()?.into_parts();
    let mut file = tokio::fs::File::from_std(file);
    let mut chunks = store.objects.get(&meta.location).await?.into_stream();
    while let Some(chunk) = chunks.try_next().await? {
        report(observer, chunk.len())?;
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    Ok(path)
}

#[derive(Debug, Clone)]
pub(super) struct TextFile {
    copy: LocalCopy,
    encoding: &'static Encoding,
}

impl TextFile {
    /// Without an `encoding` among the options, reads the whole file to find one.
    pub(super) fn open(copy: LocalCopy, options: &Options) -> Result<Self> {
        let mut file = Self {
            copy,
            encoding: UTF_8,
        };
        file.encoding = match options.encoding {
            Some(encoding) => encoding,
            None => (file.detect_encoding(options.ignore_errors)).map_err(|e| file.error(e))?,
        };
        Ok(file)
    }

    pub(super) fn name(&self) -> &str {
        &self.copy.name
    }

    /// The text from its start, without a byte-order mark.
    pub(super) fn read(&self) -> Result<impl Read + Send + use<>> {
        let bytes = self.bytes().map_err(|error| self.error(error))?;
        Ok(DecodeReaderBytesBuilder::new()
            .encoding(Some(self.encoding).filter(|encoding| *encoding != UTF_8))
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes))
    }

    /// The text from byte `start` of [`Self::read`].
    pub(super) fn read_from(&self, start: u64) -> Result<impl Read + Send + use<>> {
        let mut text = self.read()?;
        let skipped = io::copy(&mut text.by_ref().take(start), &mut io::sink());
        skipped.map_err(|error| self.error(error))?;
        Ok(text)
    }

    /// The number of the first line with any text at or after byte `offset` of [`Self::read`].
    pub(super) fn line_at(&self, offset: u64) -> Result<u64> {
        let (mut line, mut previous) = (1, 0);
        for (at, byte) in (0..).zip(BufReader::new(self.read()?).bytes()) {
            let byte = byte.map_err(|error| self.error(error))?;
            match byte {
                b'\n' if previous == b'\r' => {}
                b'\r' | b'\n' => line += 1,
                _ if at >= offset => break,
                _ => {}
            }
            previous = byte;
        }
        Ok(line)
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> DataFusionError {
        exec_datafusion_err!("{}: {cause}", self.name())
    }

    pub(super) fn error_at(&self, offset: u64, cause: impl fmt::Display) -> DataFusionError {
        match self.line_at(offset) {
            Ok(line) => self.error(format_args!("line {line}: {cause}")),
            Err(_) => self.error(cause),
        }
    }

    /// Reports a guess about this file to the user.
    pub(super) fn note(&self, guess: impl fmt::Display) {
        (self.copy.observer).note(&format!("{}: {guess}", self.name()));
    }

    /// How to read this file with `option`, as SQL for a message.
    pub(super) fn with_option(&self, option: &str) -> String {
        let path = self.name().replace('\'', "''");
        format!("read_csv('{path}', {option})")
    }

    fn bytes(&self) -> io::Result<impl Read + Send + use<>> {
        let mut file = File::open(&self.copy.path)?;
        let mut magic = Vec::new();
        Read::by_ref(&mut file).take(6).read_to_end(&mut magic)?;
        file.rewind()?;
        let compression = match magic[..] {
            [0x1f, 0x8b, ..] => FileCompressionType::GZIP,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => FileCompressionType::ZSTD,
            [b'B', b'Z', b'h', _, b'1', b'A'] => FileCompressionType::BZIP2,
            [0xfd, b'7', b'z', b'X', b'Z', 0] => FileCompressionType::XZ,
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                let cause = "this is a workbook or a zip archive; save or unpack it as CSV";
                return Err(io::Error::other(cause));
            }
            _ => FileCompressionType::UNCOMPRESSED,
        };
        Ok(Observed {
            inner: compression.convert_read(file)?,
            observer: Arc::clone(&self.copy.observer),
        })
    }

    fn detect_encoding(&self, skips_bad_lines: bool) -> io::Result<&'static Encoding> {
        let mut start = Vec::new();
        self.bytes()?.take(1024).read_to_end(&mut start)?;
        if let Some(encoding) = detect_utf16(&start)? {
            return Ok(encoding);
        }

        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        let (mut valid, mut invalid, mut first_invalid) = (0, 0, None);
        let mut reader = BufReader::with_capacity(1 << 16, self.bytes()?);
        let (mut line, mut number) = (Vec::new(), 0_u64);
        while invalid < MAX_DETECTION_BYTES && reader.read_until(b'\n', &mut line)? > 0 {
            number += 1;
            if !line.is_ascii() {
                let outside_ascii = line.iter().filter(|byte| !byte.is_ascii()).count();
                if std::str::from_utf8(&line).is_ok() {
                    valid += outside_ascii;
                } else {
                    invalid += outside_ascii;
                    first_invalid.get_or_insert(number);
                    detector.feed(&line, false);
                }
            }
            line.clear();
        }
        let Some(line) = first_invalid else {
            return Ok(UTF_8);
        };
        // A line of a legacy encoding is seldom valid UTF-8 by chance.
        if valid * 4 > invalid {
            if skips_bad_lines {
                return Ok(UTF_8);
            }
            let cause = format!("line {line} is not UTF-8, though other lines are; repair it");
            return Err(io::Error::other(cause));
        }
        let encoding = match invalid {
            ..MIN_DETECTION_BYTES => WINDOWS_1252,
            _ => detector.guess(None, Utf8Detection::Deny),
        };
        self.note(format_args!(
            "line {line} is not UTF-8, so the file is read as {} (read_csv's option: encoding)",
            encoding.name()
        ));
        Ok(encoding)
    }
}

/// Detects UTF-16 by its byte-order mark, or by a zero in every other byte.
fn detect_utf16(start: &[u8]) -> io::Result<Option<&'static Encoding>> {
    let mostly_zero = |first| {
        let bytes = start.iter().skip(first).step_by(2);
        bytes.filter(|byte| **byte == 0).count() * 4 > start.len()
    };
    match (start, mostly_zero(0), mostly_zero(1)) {
        (_, true, true) => Err(io::Error::other("this is not UTF-8 or UTF-16 text")),
        ([0xff, 0xfe, ..], ..) | (_, false, true) => Ok(Some(UTF_16LE)),
        ([0xfe, 0xff, ..], ..) | (_, true, false) => Ok(Some(UTF_16BE)),
        _ => Ok(None),
    }
}

/// Reports progress and polls for cancellation, because a blocking thread cannot be aborted.
struct Observed<R> {
    inner: R,
    observer: Arc<dyn FileObserver>,
}

impl<R: Read> Read for Observed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        report(self.observer.as_ref(), length)?;
        Ok(length)
    }
}

fn report(observer: &dyn FileObserver, bytes: usize) -> io::Result<()> {
    observer.progress(bytes as u64);
    match observer.is_cancelled() {
        true => Err(io::Error::other("cancelled")),
        false => Ok(()),
    }
}
