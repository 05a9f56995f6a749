//! The settings of scans and writes.

use datafusion::common::config::{ConfigExtension, ConfigOptions};
use datafusion::common::extensions_options;

use super::isolation::IsolationLevel;

extensions_options! {
    /// How Lance tables are read and written.
    ///
    /// A session that has these as an option extension accepts `SET lance.<field> = ..`. Options
    /// given to a provider replace the session's for that table.
    pub struct LanceOptions {
        /// Most rows in a batch. By default, `datafusion.execution.batch_size`.
        pub batch_size: Option<usize>, default = None
        /// Bytes that one scan reads ahead, over all its partitions.
        pub io_buffer_size: usize, default = 256 << 20
        /// Read the columns that no filter needs only for the rows that pass.
        pub late_materialization: bool, default = true
        /// Use statistics to skip data and to inform the optimizer.
        pub use_statistics: bool, default = true
        /// Use the dataset's scalar indexes to skip data.
        pub use_scalar_indexes: bool, default = true
        /// Let `ORDER BY` a distance with a `LIMIT` use a vector index, which may miss rows.
        pub approximate_search: bool, default = false
        /// Verify what is read from data files against their checksums, where they have any.
        pub verify_checksums: bool, default = false
        /// Show string columns as `Utf8View`. It is fixed when a table is registered.
        pub string_views: bool, default = true
        /// Sync a write's local files to the disk before it is acknowledged.
        pub sync_writes: bool, default = true
        /// Which concurrent commits make UPDATE, DELETE and MERGE run again.
        pub isolation_level: IsolationLevel, default = IsolationLevel::WriteSerializable
        /// Most partitions that one write may have.
        pub max_partitions: usize, default = 100_000
        /// Bytes of rows that a write holds back before it spills them to a temporary file.
        pub write_buffer_size: usize, default = 256 << 20
    }
}

impl LanceOptions {
    /// The options of a session, or the defaults if it has none.
    pub(crate) fn of(config: &ConfigOptions) -> Self {
        config.extensions.get().cloned().unwrap_or_default()
    }
}

impl ConfigExtension for LanceOptions {
    const PREFIX: &'static str = "lance";
}
