//! Every kind of option: a session's, a table's and a statement's.

mod isolation;
mod properties;
mod session;
mod statement;
mod storage;
mod write;

pub use isolation::IsolationLevel;
pub(crate) use properties::{COMMENT_KEY, Property, properties};
pub use session::LanceOptions;
pub(crate) use statement::StatementOptions;
pub(crate) use storage::check_storage_options;
pub(crate) use write::{BaseRef, Settings, TableOptions, parsed, positive};
