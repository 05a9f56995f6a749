//! A Lance dataset as a table: which version a query sees, and how its columns map to SQL.

mod column;
mod registered;
mod schema;
mod sizes;
pub(crate) mod stores;
mod table;

pub(crate) use column::{Location, StoredColumn, struct_leaves};
pub(crate) use schema::{SystemColumn, child_at, is_indivisible, sql_field, to_sql_array};
pub(crate) use sizes::{FragmentSize, fragment_sizes};
pub(crate) use stores::open;
pub(crate) use table::Table;
pub use table::TableVersion;
