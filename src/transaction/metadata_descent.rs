//! Whether the next version has the properties, comments and key that a version set.
//!
//! Such a change adds no file, so this is the only sign that `descent` can find of it.

use std::collections::HashMap;

use lance::Dataset;
use lance::dataset::transaction::{Operation, UpdateMap};

use crate::options::COMMENT_KEY;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trace {
    /// All that was changed is there, if anything was.
    Kept,
    /// The next operation may have written over some of it.
    Overwritten,
    /// Something is missing that the next operation did not touch.
    Missing,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entry<'a> {
    Config(&'a str),
    /// By field id.
    Comment(i32),
    Key(i32),
}

/// What `next`, which `operation` made, shows of the change from `parent` to `ours`.
pub(super) fn trace([parent, ours, next]: [&Dataset; 3], operation: &Operation) -> Trace {
    let [before, own, after] = [parent, ours, next].map(entries);
    let changed = (before.keys().chain(own.keys())).filter(|it| before.get(it) != own.get(it));
    let traces = changed.map(|entry| match writes(operation, *entry) {
        true => Trace::Overwritten,
        false if after.get(entry) == own.get(entry) => Trace::Kept,
        false => Trace::Missing,
    });
    traces.max().unwrap_or(Trace::Kept)
}

fn entries(dataset: &Dataset) -> HashMap<Entry<'_>, &str> {
    let config = dataset.config().iter();
    let mut entries: HashMap<_, _> = config
        .map(|(key, value)| (Entry::Config(key), value.as_str()))
        .collect();
    for field in &dataset.schema().fields {
        if let Some(comment) = field.metadata.get(COMMENT_KEY) {
            entries.insert(Entry::Comment(field.id), comment);
        }
        if field.is_unenforced_primary_key() {
            entries.insert(Entry::Key(field.id), "");
        }
    }
    entries
}

fn writes(operation: &Operation, entry: Entry<'_>) -> bool {
    let names = |updates: &UpdateMap, key: &str| {
        updates.replace || updates.update_entries.iter().any(|entry| entry.key == key)
    };
    match (operation, entry) {
        (Operation::UpdateConfig { config_updates, .. }, Entry::Config(key)) => {
            config_updates.as_ref().is_some_and(|it| names(it, key))
        }
        (
            Operation::UpdateConfig {
                field_metadata_updates,
                ..
            },
            Entry::Comment(id) | Entry::Key(id),
        ) => field_metadata_updates.contains_key(&id),
        (Operation::Merge { .. } | Operation::Project { .. }, entry) => {
            !matches!(entry, Entry::Config(_))
        }
        _ => false,
    }
}
