//! A Lance dataset as a table: its store, its versions, its columns in SQL and its layout.

mod blobs;
mod bucket;
mod column;
mod definition;
pub(crate) mod dependents;
mod field_metadata;
mod handle;
pub(crate) mod json;
mod layout;
pub(crate) mod mem_wal;
mod query;
mod registered_store;
mod schema;
mod sizes;
mod snapshot;
pub(crate) mod stores;
mod transform;
mod types;
mod upload;
mod vector_index;

pub(crate) use blobs::{
    DESCRIPTOR_ONLY, blob_field, holds_blobs, is_blob_descriptor, is_reference, write_schema,
};
pub(crate) use bucket::bucket_of;
pub(crate) use column::{ColumnLocation, StoredColumn, struct_leaves};
pub(crate) use definition::{TableDefinition, check_column_count, primary_key};
pub(crate) use field_metadata::without_cast_extensions;
pub(crate) use handle::Table;
pub use handle::TableVersion;
pub(crate) use layout::{LAYOUT_KEY, Layout, PartitionTerm};
pub(crate) use query::QueryGuard;
pub(crate) use schema::{SystemColumn, child_at, is_indivisible, sql_field, to_sql_array};
pub(crate) use sizes::{FragmentSize, fragment_sizes};
pub(crate) use snapshot::{
    BRANCH_KEY, Lineage, ReadVersion, TABLE_ID_KEY, TableIdentity, table_id,
};
pub(crate) use transform::Transform;
pub(crate) use types::{has_narrow_dictionary, storable_field};
pub(crate) use upload::max_file_bytes;
pub(crate) use vector_index::VectorIndex;
