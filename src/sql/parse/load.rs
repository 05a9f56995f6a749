//! Takes BY NAME, REPLACE WHERE and WITH SCHEMA EVOLUTION out of the tokens of an INSERT or MERGE,
//! so that DataFusion's parser can read the rest.

use std::ops::Range;

use datafusion::sql::sqlparser::parser::{IsOptional, Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{accept, accept_any, peek_phrase};
use crate::dml::{BY_NAME, LoadClauses, REPLACE_WHERE, SCHEMA_EVOLUTION};

const BY_POSITION: &str = "BY POSITION";

pub(super) fn take_clauses(
    mut parser: Parser,
) -> Result<(Vec<TokenWithSpan>, LoadClauses), ParserError> {
    let mut found = Found::default();
    if skip_to_statement(&mut parser) {
        found.parse(&mut parser)?;
    }
    let mut tokens = parser.into_tokens();
    for range in found.tokens.into_iter().rev() {
        tokens.drain(range.start.min(tokens.len())..range.end.min(tokens.len()));
    }
    Ok((tokens, found.clauses))
}

/// Passes over what may come first, such as EXPLAIN or WITH. False if no load follows.
fn skip_to_statement(parser: &mut Parser) -> bool {
    let starts = [
        "INSERT INTO",
        "INSERT OVERWRITE",
        "INSERT OR REPLACE",
        "INSERT WITH SCHEMA",
        "REPLACE INTO",
        "REPLACE WITH SCHEMA",
        "MERGE WITH SCHEMA",
    ];
    let mut depth = 0_usize;
    while depth > 0 || !starts.iter().any(|start| peek_phrase(parser, start)) {
        match parser.peek_token_ref().token {
            Token::EOF => return false,
            Token::LParen => depth += 1,
            Token::RParen => depth = depth.saturating_sub(1),
            _ => {}
        }
        parser.advance_token();
    }
    true
}

#[derive(Default)]
struct Found {
    clauses: LoadClauses,
    by_position: bool,
    /// Where the clauses are, in order.
    tokens: Vec<Range<usize>>,
}

impl Found {
    fn parse(&mut self, parser: &mut Parser) -> Result<(), ParserError> {
        let is_merge = peek_phrase(parser, "MERGE");
        parser.advance_token();
        if peek_phrase(parser, SCHEMA_EVOLUTION) {
            self.clause(parser)?;
        }
        for optional in ["OR REPLACE", "OVERWRITE", "INTO", "TABLE"] {
            accept(parser, optional);
        }
        // If there is no name, DataFusion's parser will say so.
        if is_merge || parser.parse_object_name(false).is_err() {
            return Ok(());
        }
        while self.clause(parser)? {}
        let columns = parser.maybe_parse(|parser| {
            parser.parse_parenthesized_qualified_column_list(IsOptional::Mandatory, false)
        })?;
        while columns.is_some() && self.clause(parser)? {}
        Ok(())
    }

    /// Parses one clause, if one comes next.
    fn clause(&mut self, parser: &mut Parser) -> Result<bool, ParserError> {
        let (start, clauses) = (parser.index(), &mut self.clauses);
        let by_name = peek_phrase(parser, BY_NAME);
        let (is_repeated, name) = if accept(parser, SCHEMA_EVOLUTION) {
            let was_given = std::mem::replace(&mut clauses.evolves_schema, true);
            (was_given, SCHEMA_EVOLUTION)
        } else if accept(parser, REPLACE_WHERE) {
            let earlier = clauses.replaced.replace(parser.parse_expr()?);
            (earlier.is_some(), REPLACE_WHERE)
        } else if accept_any(parser, &[BY_NAME, BY_POSITION]) {
            let was_given = clauses.by_name || self.by_position;
            (clauses.by_name, self.by_position) = (by_name, !by_name);
            (was_given, "BY NAME or BY POSITION")
        } else {
            return Ok(false);
        };
        if is_repeated {
            return Err(ParserError::ParserError(format!("{name} is given twice")));
        }
        self.tokens.push(start..parser.index());
        Ok(true)
    }
}
