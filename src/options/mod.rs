//! Every kind of option: a session's, a table's and a statement's.

mod session;
mod statement;
mod write;

pub use session::LanceOptions;
pub(crate) use statement::StatementOptions;
pub(crate) use write::{BaseRef, Settings, TableOptions, parsed, positive};
