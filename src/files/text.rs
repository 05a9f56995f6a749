//! A text file as UTF-8, whatever its compression and encoding.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use datafusion::common::exec_datafusion_err;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::error::{DataFusionError, Result};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::files::FileObserver;

/// With fewer bytes outside ASCII than this, the detector's guess is no better than chance.
const MIN_DETECTION_BYTES: usize = 48;
const MAX_DETECTION_BYTES: usize = 1 << 16;

#[derive(Debug, Clone)]
pub(super) struct TextFile {
    path: PathBuf,
    encoding: &'static Encoding,
    observer: Arc<dyn FileObserver>,
}

impl TextFile {
    /// Without an `encoding`, reads the whole file to find one.
    pub(super) fn open(
        path: &Path,
        encoding: Option<&'static Encoding>,
        observer: &Arc<dyn FileObserver>,
    ) -> Result<Self> {
        let mut file = Self {
            path: path.to_owned(),
            encoding: UTF_8,
            observer: Arc::clone(observer),
        };
        file.encoding = match encoding {
            Some(encoding) => encoding,
            None => file.detect_encoding().map_err(|error| file.error(error))?,
        };
        Ok(file)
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
        exec_datafusion_err!("{}: {cause}", self.path.display())
    }

    pub(super) fn error_at(&self, offset: u64, cause: impl fmt::Display) -> DataFusionError {
        match self.line_at(offset) {
            Ok(line) => self.error(format_args!("line {line}: {cause}")),
            Err(_) => self.error(cause),
        }
    }

    /// Reports a guess about this file to the user.
    pub(super) fn note(&self, guess: impl fmt::Display) {
        (self.observer).note(&format!("{}: {guess}", self.path.display()));
    }

    /// How to read this file with `option`, as SQL for a message.
    pub(super) fn with_option(&self, option: &str) -> String {
        let path = self.path.to_string_lossy().replace('\'', "''");
        format!("read_csv('{path}', {option})")
    }

    fn bytes(&self) -> io::Result<impl Read + Send + use<>> {
        let mut file = File::open(&self.path)?;
        let mut magic = Vec::new();
        file.by_ref().take(6).read_to_end(&mut magic)?;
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
        Ok(Cancellable {
            inner: compression.convert_read(file)?,
            observer: Arc::clone(&self.observer),
        })
    }

    fn detect_encoding(&self) -> io::Result<&'static Encoding> {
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

/// Polls for cancellation, because a blocking thread cannot be aborted.
struct Cancellable<R> {
    inner: R,
    observer: Arc<dyn FileObserver>,
}

impl<R: Read> Read for Cancellable<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.observer.is_cancelled() {
            return Err(io::Error::other("cancelled"));
        }
        self.inner.read(buffer)
    }
}
