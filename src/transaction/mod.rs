//! The write transaction, through which every change to a table becomes a version.
//!
//! 1. A [`Target`] binds the write to the table and the version that it was planned on.
//! 2. [`WriteTransaction::begin`] starts it. Writers stage files that no reader sees, and report
//!    them to its [`StagedFiles`], which removes them unless the transaction commits.
//! 3. [`WriteTransaction::commit`] checks the [`Change`] against the latest manifest (`conflict`),
//!    publishes the next version and no other (`fence`), and confirms that the table's history
//!    goes on from there (`descent`).
//!
//! DROP TABLE and VACUUM make no version. They keep out of each other's way, and out of that of
//! new branches and clones, with a [`Lease`].

mod change;
mod cloned;
mod column_rewrite;
mod combined;
mod commit;
mod conflict;
mod descent;
mod evolution;
mod fence;
mod folder_lock;
mod insertion;
mod lease;
mod metadata_descent;
mod row_change;
pub(crate) mod spec;
mod staged_files;
mod sync;
mod target;
mod write_transaction;

pub(crate) use change::{Change, Dependency};
pub(crate) use cloned::ClonedVersion;
pub(crate) use column_rewrite::{ColumnFile, ColumnRewrite, can_rewrite_columns};
pub(crate) use commit::back_off;
pub(crate) use conflict::{
    check_same_table, deletions_since, files_not_in, fragments_by_id, is_derived,
    latest_of_same_table, same_fields,
};
pub(crate) use folder_lock::FolderLock;
pub(crate) use insertion::{BASES_OWNER_KEY, Insertion, Part, row_count};
pub(crate) use lease::{Activity, LEASES_DIR, Lease, leases};
pub(crate) use row_change::RowChange;
pub(crate) use spec::{Mode, WriteSpec};
pub(crate) use staged_files::{
    Recorder, StagedFile, StagedFiles, cancelled, check_files, locate, remove_files,
    sync_blob_files,
};
pub(crate) use sync::{local_path, sync_file, sync_folders_above};
pub(crate) use target::{
    Request, Target, check_kept_definition, data_folder, data_path, portable_uri,
};
pub(crate) use write_transaction::WriteTransaction;
