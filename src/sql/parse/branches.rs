//! The grammar of the statements about branches and clones.

use datafusion::sql::sqlparser::ast::{ObjectName, TableVersion};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::maintenance::{name, version};
use super::{accept, accept_any, expect, peek_phrase};

pub(in crate::sql) enum BranchAction {
    Create {
        name: String,
        if_not_exists: bool,
        version: Option<Box<TableVersion>>,
    },
    Drop {
        name: String,
        if_exists: bool,
    },
}

pub(in crate::sql) struct CloneTable {
    pub(in crate::sql) name: ObjectName,
    pub(in crate::sql) if_not_exists: bool,
    pub(in crate::sql) is_shallow: bool,
    pub(in crate::sql) source: ObjectName,
    pub(in crate::sql) version: Option<TableVersion>,
}

/// What follows `ALTER TABLE t`, if that is about a branch.
pub(super) fn alter(
    parser: &mut Parser,
    lower_case: bool,
) -> Result<Option<BranchAction>, ParserError> {
    if accept(parser, "CREATE BRANCH") {
        return Ok(Some(BranchAction::Create {
            if_not_exists: accept(parser, "IF NOT EXISTS"),
            name: name(parser, lower_case)?,
            version: version(parser)?.map(Box::new),
        }));
    }
    // `DROP branch` on its own drops a column of that name.
    let names_something = matches!(
        parser.peek_nth_token_ref(2).token,
        Token::Word(_) | Token::SingleQuotedString(_)
    );
    if names_something && accept(parser, "DROP BRANCH") {
        return Ok(Some(BranchAction::Drop {
            if_exists: accept(parser, "IF EXISTS"),
            name: name(parser, lower_case)?,
        }));
    }
    Ok(None)
}

/// Parses the statement if it makes a clone, and consumes nothing otherwise.
pub(super) fn clone_table(parser: &mut Parser) -> Result<Option<CloneTable>, ParserError> {
    let or_replace = peek_phrase(parser, "CREATE OR REPLACE TABLE");
    if !or_replace && !peek_phrase(parser, "CREATE TABLE") {
        return Ok(None);
    }
    let head = parser.maybe_parse(|parser| {
        accept_any(parser, &["CREATE OR REPLACE TABLE", "CREATE TABLE"]);
        let if_not_exists = accept(parser, "IF NOT EXISTS");
        let name = parser.parse_object_name(false)?;
        let is_shallow = accept(parser, "SHALLOW");
        if !is_shallow {
            accept(parser, "DEEP");
        }
        expect(parser, "CLONE")?;
        Ok((name, if_not_exists, is_shallow))
    })?;
    let Some((name, if_not_exists, is_shallow)) = head else {
        return Ok(None);
    };
    if or_replace {
        let message =
            "a clone has a history of its own, so it cannot replace a table; drop that first";
        return Err(ParserError::ParserError(message.to_owned()));
    }
    Ok(Some(CloneTable {
        name,
        if_not_exists,
        is_shallow,
        source: parser.parse_object_name(false)?,
        version: version(parser)?,
    }))
}
