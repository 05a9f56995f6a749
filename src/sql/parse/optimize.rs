//! What follows the table in `OPTIMIZE t [WHERE ..] [ORDER BY (..) | ZORDER BY (..)] [WITH (..)]`.

use datafusion::sql::sqlparser::ast::{self, OrderByExpr};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{accept, options, parenthesized};
use crate::options::StatementOptions;

pub(in crate::sql) struct Optimize {
    pub(in crate::sql) filter: Option<ast::Expr>,
    pub(in crate::sql) cluster_by: Option<ClusterBy>,
    pub(in crate::sql) options: StatementOptions,
}

pub(in crate::sql) enum ClusterBy {
    Order(Vec<OrderByExpr>),
    ZOrder(Vec<ast::Expr>),
}

pub(super) fn clauses(parser: &mut Parser) -> Result<Optimize, ParserError> {
    let early_options = options(parser)?;
    let filter = accept(parser, "WHERE").then(|| parser.parse_expr());
    let filter = filter.transpose()?;
    let cluster_by = if accept(parser, "ORDER BY") {
        Some(ClusterBy::Order(keys(parser, Parser::parse_order_by_expr)?))
    } else if accept(parser, "ZORDER BY") {
        Some(ClusterBy::ZOrder(keys(parser, Parser::parse_expr)?))
    } else {
        None
    };
    let options = match early_options {
        Some(options) => options,
        None => options(parser)?.unwrap_or_default(),
    };
    Ok(Optimize {
        filter,
        cluster_by,
        options,
    })
}

/// The parentheses are optional.
fn keys<'a, T>(
    parser: &mut Parser<'a>,
    key: impl FnMut(&mut Parser<'a>) -> Result<T, ParserError>,
) -> Result<Vec<T>, ParserError> {
    match parser.peek_token_ref().token {
        Token::LParen => parenthesized(parser, key),
        _ => parser.parse_comma_separated(key),
    }
}
