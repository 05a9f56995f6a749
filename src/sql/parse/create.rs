//! The grammar of `CREATE TABLE` in a Lance schema.

use datafusion::sql::sqlparser::ast::ObjectName;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{CreateTable, Partition, accept, accept_any, is_word, options, parenthesized};

/// Parses the statement if it creates a Lance table. Otherwise the parser is left mid-way.
pub(super) fn parse(
    parser: &mut Parser,
    is_lance: impl Fn(&ObjectName) -> bool,
) -> Result<Option<CreateTable>, ParserError> {
    let or_replace = accept(parser, "CREATE OR REPLACE TABLE");
    if !or_replace && !accept(parser, "CREATE TABLE") {
        return Ok(None);
    }
    let if_not_exists = accept(parser, "IF NOT EXISTS");
    let name = parser.parse_object_name(false)?;
    if !is_lance(&name) {
        return Ok(None);
    }
    if or_replace && if_not_exists {
        let message = "OR REPLACE and IF NOT EXISTS exclude each other";
        return Err(ParserError::ParserError(message.to_owned()));
    }
    let (columns, constraints) = parser.parse_columns()?;

    let (mut partitioned_by, mut order, mut settings) = (None, None, None);
    loop {
        if accept_any(parser, &["USING LANCE", "STORED AS LANCE"]) {
            // Every table of a Lance schema is stored that way.
        } else if accept_any(parser, &["PARTITIONED BY", "PARTITION BY"]) {
            let keys = parenthesized(parser, partition)?;
            set_once(&mut partitioned_by, keys, "PARTITIONED BY")?;
        } else if accept(parser, "WITH ORDER") {
            let keys = parenthesized(parser, Parser::parse_order_by_expr)?;
            set_once(&mut order, keys, "WITH ORDER")?;
        } else if let Some(given) = options(parser)? {
            set_once(&mut settings, given, "the list of options")?;
        } else {
            break;
        }
    }
    let query = accept(parser, "AS")
        .then(|| parser.parse_query())
        .transpose()?;
    if columns.is_empty() && query.is_none() {
        return parser.expected_ref(
            "a list of columns, or AS and a query",
            parser.peek_token_ref(),
        );
    }
    Ok(Some(CreateTable {
        name,
        or_replace,
        if_not_exists,
        columns,
        constraints,
        partitioned_by: partitioned_by.unwrap_or_default(),
        order: order.unwrap_or_default(),
        options: settings.unwrap_or_default(),
        query,
    }))
}

/// `column` or `bucket(count, column)`.
fn partition(parser: &mut Parser) -> Result<Partition, ParserError> {
    let is_bucket = is_word(&parser.peek_token_ref().token, "BUCKET")
        && parser.peek_nth_token_ref(1).token == Token::LParen;
    if !is_bucket {
        let column = parser.parse_identifier()?;
        return Ok(Partition {
            column,
            buckets: None,
        });
    }
    parser.advance_token();
    parser.expect_token(&Token::LParen)?;
    let buckets = Some(parser.parse_literal_uint()?);
    parser.expect_token(&Token::Comma)?;
    let column = parser.parse_identifier()?;
    parser.expect_token(&Token::RParen)?;
    Ok(Partition { column, buckets })
}

fn set_once<T>(slot: &mut Option<T>, value: T, clause: &str) -> Result<(), ParserError> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(ParserError::ParserError(format!("{clause} is given twice"))),
    }
}
