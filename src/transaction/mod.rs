//! The commit protocol: how staged files become one version of a table.

mod commit;
mod fence;
mod history;
mod insertion;
mod row_change;
pub(crate) mod spec;
mod staged_files;
mod sync;
mod target;

pub(crate) use commit::{Change, back_off, commit, newest, publish};
pub(crate) use fence::durable;
pub(crate) use history::{check_same_table, same_fields};
pub(crate) use insertion::{Insertion, Part, check_files, locate, row_count};
pub(crate) use row_change::RowChange;
pub(crate) use spec::{Mode, ReadVersion, WriteSpec};
pub(crate) use staged_files::{
    Recorder, StagedFile, StagedFiles, cancelled, remove_files, sidecars_of,
};
pub(crate) use sync::{sync_contents, sync_file};
pub(crate) use target::{
    Request, Target, check_kept_definition, data_folder, data_path, portable_uri,
};
