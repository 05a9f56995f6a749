//! The grammar of `CREATE TABLE` in a Lance schema.

use datafusion::sql::sqlparser::ast::ObjectName;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};

use super::{CreateTable, Partition, accept, accept_any, options, parenthesized};
use crate::table::Transform;

/// Parses the statement if it creates a Lance table. Otherwise the parser is left mid-way.
pub(super) fn parse(
    parser: &mut Parser,
    is_lance: impl Fn(&ObjectName) -> bool,
) -> Result<Option<CreateTable>, ParserError> {
    let or_replace = accept(parser, "CREATE OR REPLACE");
    if !or_replace && !accept(parser, "CREATE") {
        return Ok(None);
    }
    let temporary = accept_any(parser, &["TEMP", "TEMPORARY"]);
    if !accept(parser, "TABLE") {
        return Ok(None);
    }
    let if_not_exists = accept(parser, "IF NOT EXISTS");
    let name = parser.parse_object_name(false)?;
    if !temporary && !is_lance(&name) {
        return Ok(None);
    }
    if or_replace && if_not_exists {
        let message = "OR REPLACE and IF NOT EXISTS exclude each other";
        return Err(ParserError::ParserError(message.to_owned()));
    }
    let (columns, constraints) = parser.parse_columns()?;

    let (mut partitioned_by, mut order, mut settings) = (None, None, None);
    let mut properties = Vec::new();
    loop {
        if accept_any(parser, &["USING LANCE", "STORED AS LANCE"]) {
            // Every table of a Lance schema is stored that way.
        } else if accept_any(parser, &["PARTITIONED BY", "PARTITION BY"]) {
            let keys = parenthesized(parser, partition)?;
            set_once(&mut partitioned_by, keys, "PARTITIONED BY")?;
        } else if accept(parser, "WITH ORDER") {
            let keys = parenthesized(parser, Parser::parse_order_by_expr)?;
            set_once(&mut order, keys, "WITH ORDER")?;
        } else if super::metadata::table_clause(parser, &mut properties)? {
            // It has been added to them.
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
        temporary,
        or_replace,
        if_not_exists,
        columns,
        constraints,
        partitioned_by: partitioned_by.unwrap_or_default(),
        order: order.unwrap_or_default(),
        options: settings.unwrap_or_default(),
        properties,
        query,
    }))
}

fn partition(parser: &mut Parser) -> Result<Partition, ParserError> {
    let (transform, column) = Transform::parse(parser)?;
    Ok(Partition { column, transform })
}

fn set_once<T>(slot: &mut Option<T>, value: T, clause: &str) -> Result<(), ParserError> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(ParserError::ParserError(format!("{clause} is given twice"))),
    }
}
