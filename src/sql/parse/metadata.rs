//! The grammar of the statements that describe a table, or change what is said about it.

use datafusion::sql::sqlparser::ast::{Ident, ObjectName, ObjectNamePart};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{accept, accept_any, expect, option, option_key, parenthesized};
use crate::options::COMMENT_KEY;

type Parsed<T> = Result<T, ParserError>;

pub(in crate::sql) enum MetadataAction {
    DescribeHistory {
        limit: Option<u64>,
    },
    DescribeDetail,
    ShowProperties(Option<String>),
    ShowComments,
    SetProperties(Vec<(String, String)>),
    UnsetProperties {
        keys: Vec<String>,
        if_exists: bool,
    },
    Comment {
        /// `None` for the table.
        column: Option<Ident>,
        text: Option<String>,
    },
    AddPrimaryKey(Vec<Ident>),
}

/// Parses the statement if it is one of these, and consumes nothing otherwise.
pub(super) fn parse(parser: &mut Parser) -> Parsed<Option<(ObjectName, MetadataAction)>> {
    // `DESCRIBE history` on its own describes a table of that name.
    let names_table = matches!(
        parser.peek_nth_token_ref(2).token,
        Token::Word(_) | Token::SingleQuotedString(_)
    );
    Ok(Some(
        if names_table && accept_any(parser, &["DESCRIBE HISTORY", "DESC HISTORY"]) {
            let table = parser.parse_object_name(false)?;
            let limit = accept(parser, "LIMIT").then(|| parser.parse_literal_uint());
            let limit = limit.transpose()?;
            (table, MetadataAction::DescribeHistory { limit })
        } else if names_table && accept_any(parser, &["DESCRIBE DETAIL", "DESC DETAIL"]) {
            let table = parser.parse_object_name(false)?;
            (table, MetadataAction::DescribeDetail)
        } else if accept(parser, "SHOW TBLPROPERTIES") {
            let (table, mut key) = (parser.parse_object_name(false)?, None);
            if parser.consume_token(&Token::LParen) {
                key = Some(option_key(parser)?);
                parser.expect_token(&Token::RParen)?;
            }
            (table, MetadataAction::ShowProperties(key))
        } else if accept(parser, "SHOW COMMENTS") {
            if !accept_any(parser, &["FROM", "IN"]) {
                expect(parser, "ON")?;
            }
            let table = parser.parse_object_name(false)?;
            (table, MetadataAction::ShowComments)
        } else if accept(parser, "COMMENT ON") {
            comment(parser)?
        } else {
            return Ok(None);
        },
    ))
}

fn comment(parser: &mut Parser) -> Parsed<(ObjectName, MetadataAction)> {
    let is_column = accept(parser, "COLUMN");
    if !is_column && !accept(parser, "TABLE") {
        return parser.expected_ref("TABLE or COLUMN", parser.peek_token_ref());
    }
    let mut table = parser.parse_object_name(false)?;
    let column = match is_column.then(|| table.0.pop()) {
        None => None,
        Some(Some(ObjectNamePart::Identifier(column))) if !table.0.is_empty() => Some(column),
        Some(_) => {
            let message = "COMMENT ON COLUMN takes table.column";
            return Err(ParserError::ParserError(message.to_owned()));
        }
    };
    expect(parser, "IS")?;
    let text = match accept(parser, "NULL") {
        true => None,
        false => Some(string(parser)?),
    };
    Ok((table, MetadataAction::Comment { column, text }))
}

fn string(parser: &mut Parser) -> Parsed<String> {
    match parser.peek_token_ref().token.clone() {
        Token::Word(_) => parser.expected_ref("a string", parser.peek_token_ref()),
        Token::DollarQuotedString(text) => {
            parser.advance_token();
            Ok(text.value)
        }
        _ => parser.parse_literal_string(),
    }
}

/// What follows `ALTER TABLE name`, if it is one of these.
pub(super) fn alter_table(parser: &mut Parser) -> Parsed<Option<MetadataAction>> {
    if accept(parser, "SET TBLPROPERTIES") {
        let pairs = parenthesized(parser, option)?;
        return Ok(Some(MetadataAction::SetProperties(pairs)));
    }
    if accept(parser, "UNSET TBLPROPERTIES") {
        let if_exists = accept(parser, "IF EXISTS");
        let keys = parenthesized(parser, option_key)?;
        return Ok(Some(MetadataAction::UnsetProperties { keys, if_exists }));
    }
    if accept(parser, "ADD CONSTRAINT") {
        // As in CREATE TABLE, a key has no name to keep.
        parser.parse_identifier()?;
        if !accept(parser, "PRIMARY KEY") {
            let message =
                "ALTER TABLE .. ADD CONSTRAINT is not supported, except for a PRIMARY KEY";
            return Err(ParserError::ParserError(message.to_owned()));
        }
    } else if !accept(parser, "ADD PRIMARY KEY") {
        return Ok(None);
    }
    let columns = parenthesized(parser, Parser::parse_identifier)?;
    accept(parser, "NOT ENFORCED");
    Ok(Some(MetadataAction::AddPrimaryKey(columns)))
}

/// Adds to `properties` what a `COMMENT` or `TBLPROPERTIES` of `CREATE TABLE` says, if one is next.
pub(super) fn table_clause(
    parser: &mut Parser,
    properties: &mut Vec<(String, String)>,
) -> Parsed<bool> {
    if accept(parser, "COMMENT") {
        let _ = parser.consume_token(&Token::Eq);
        properties.push((COMMENT_KEY.to_owned(), string(parser)?));
    } else if accept(parser, "TBLPROPERTIES") {
        properties.extend(parenthesized(parser, option)?);
    } else {
        return Ok(false);
    }
    Ok(true)
}
