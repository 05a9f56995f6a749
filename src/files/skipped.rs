//! The lines that `ignore_errors` leaves out.

use datafusion::error::Result;

use super::text::TextFile;

/// Those of one file.
#[derive(Debug, Default, Clone)]
pub(super) struct Skipped {
    lines: u64,
    /// The offset of the first, and what is wrong with it.
    first: Option<(u64, String)>,
}

impl Skipped {
    pub(super) fn add(&mut self, offset: u64, lines: u64, cause: String) {
        self.lines += lines;
        if self.first.as_ref().is_none_or(|(first, _)| offset < *first) {
            self.first = Some((offset, cause));
        }
    }
}

/// Gives one note for all files, if any line was left out.
pub(super) fn report(files: &[(&TextFile, Skipped)]) -> Result<()> {
    let lines: u64 = files.iter().map(|(_, skipped)| skipped.lines).sum();
    let mut firsts = (files.iter()).filter_map(|(file, s)| Some((file, s.first.as_ref()?)));
    let Some((file, (offset, cause))) = firsts.next() else {
        return Ok(());
    };
    let count = match (lines, firsts.count()) {
        (1, _) => "1 line".to_owned(),
        (_, 0) => format!("{lines} lines"),
        (_, others) => format!("{lines} lines of {} files", others + 1),
    };
    let line = file.line_at(*offset)?;
    file.note(format_args!(
        "ignore_errors left out {count}; the first is line {line}: {cause}"
    ));
    Ok(())
}
