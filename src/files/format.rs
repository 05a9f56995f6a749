//! What a file's extensions say about its format.

use std::path::Path;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Format {
    Csv,
    Json,
    Parquet,
    Arrow,
}

impl Format {
    pub(super) fn of(path: &str) -> Option<Self> {
        Extensions::of(path).format
    }

    /// The word after `STORED AS`.
    pub(super) fn keyword(self) -> &'static str {
        match self {
            Self::Csv => "CSV",
            Self::Json => "JSON",
            Self::Parquet => "PARQUET",
            Self::Arrow => "ARROW",
        }
    }
}

/// Loading takes only the format from these, and detects the rest. Saving follows all of them.
#[derive(Debug, Default)]
pub(super) struct Extensions {
    pub(super) format: Option<Format>,
    pub(super) delimiter: Option<&'static str>,
    /// As DataFusion's `compression` option spells it.
    pub(super) compression: Option<&'static str>,
}

impl Extensions {
    pub(super) fn of(path: &str) -> Self {
        let name = Path::new(path).file_name().unwrap_or_default();
        let name = name.to_string_lossy().to_lowercase();
        let extensions: Vec<_> = name.split('.').skip(1).collect();
        let uncompressed = extensions.iter().rfind(|e| compression(e).is_none());
        let (format, delimiter) = match uncompressed.copied().unwrap_or_default() {
            "csv" | "txt" => (Some(Format::Csv), None),
            "tsv" | "tab" => (Some(Format::Csv), Some("\t")),
            "psv" => (Some(Format::Csv), Some("|")),
            "json" | "jsonl" | "ndjson" => (Some(Format::Json), None),
            "parquet" | "parq" | "pq" => (Some(Format::Parquet), None),
            "arrow" | "feather" | "ipc" => (Some(Format::Arrow), None),
            _ => (None, None),
        };
        Self {
            format,
            delimiter,
            compression: extensions.last().and_then(|last| compression(last)),
        }
    }
}

fn compression(extension: &str) -> Option<&'static str> {
    match extension {
        "gz" | "gzip" => Some("gzip"),
        "zst" => Some("zstd"),
        "bz2" => Some("bzip2"),
        "xz" => Some("xz"),
        _ => None,
    }
}
