//! Writing from Rust, on the path that SQL takes.

mod commit;
mod destination;
mod insert;
mod open_or_create;
mod transaction;

pub use commit::CommitBuilder;
pub use destination::Destination;
pub(crate) use insert::write_dataframe;
pub use insert::{InsertBuilder, write_dataset};
pub(crate) use open_or_create::open_or_create;
pub use transaction::Transaction;
