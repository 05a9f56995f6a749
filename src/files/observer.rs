//! How the program that loads files hears about the work, and stops it.

use std::fmt::Debug;

/// Receives notes and progress about the files that a session reads, and can cancel the reading.
///
/// Its methods are called from any thread, and should return quickly.
pub trait FileObserver: Debug + Send + Sync {
    /// Reports a guess that could surprise the user. The default logs a warning.
    fn note(&self, message: &str) {
        log::warn!("{message}");
    }

    /// Reports that `bytes` more of a text file were downloaded or read. Each pass counts.
    fn progress(&self, bytes: u64) {
        let _ = bytes;
    }

    /// Polled while a text file is read. The statement fails once this returns true.
    fn is_cancelled(&self) -> bool {
        false
    }
}

#[derive(Debug)]
pub(super) struct LogNotes;

impl FileObserver for LogNotes {}
