//! Rewrites, in the tokens, the clauses that DataFusion's parser refuses.
//!
//! `t VERSION AS OF x` only parses in dialects that differ in much else, and there not with a tag.
//! So it passes through the parser as `t(marker => x)`, and is put back in the syntax tree.

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, TableFactor, TableVersion,
};
use datafusion::sql::sqlparser::keywords::RESERVED_FOR_COLUMN_ALIAS;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{accept, is_word, peek_phrase};
use crate::table::Transform;

// No unquoted word has spaces, so a user's text cannot be mistaken for these.
const VERSION: &str = "VERSION AS OF";
const TIMESTAMP: &str = "TIMESTAMP AS OF";

const SPELLINGS: [(&str, &str); 6] = [
    ("VERSION AS OF", VERSION),
    ("FOR VERSION AS OF", VERSION),
    ("FOR SYSTEM_VERSION AS OF", VERSION),
    ("TIMESTAMP AS OF", TIMESTAMP),
    ("FOR TIMESTAMP AS OF", TIMESTAMP),
    ("FOR SYSTEM_TIME AS OF", TIMESTAMP),
];

/// The parser's tokens, with each version clause rewritten as an argument of its table.
pub(super) fn version_clauses(mut parser: Parser) -> Result<Vec<TokenWithSpan>, ParserError> {
    let mut tokens = Vec::new();
    while parser.peek_token_ref().token != Token::EOF {
        let Some((phrase, marker)) = version_clause(&parser) else {
            tokens.push(parser.next_token());
            continue;
        };
        let span = parser.peek_token_ref().span;
        accept(&mut parser, phrase);
        let start = parser.index();
        parser.parse_expr()?;
        let opening = [Token::LParen, Token::make_word(marker, None), Token::RArrow];
        tokens.extend(opening.map(|token| TokenWithSpan::new(token, span)));
        tokens.extend((start..parser.index()).map(|at| parser.token_at(at).clone()));
        tokens.push(TokenWithSpan::new(Token::RParen, span));
    }
    Ok(tokens)
}

fn version_clause(parser: &Parser) -> Option<(&'static str, &'static str)> {
    let (phrase, marker) = SPELLINGS
        .into_iter()
        .find(|(phrase, _)| peek_phrase(parser, phrase))?;
    // In `SELECT version AS of FROM t`, no value follows.
    let value_follows = match &parser.peek_nth_token_ref(phrase.split(' ').count()).token {
        Token::Word(word) => !RESERVED_FOR_COLUMN_ALIAS.contains(&word.keyword),
        Token::Comma | Token::RParen | Token::SemiColon | Token::EOF => false,
        _ => true,
    };
    value_follows.then_some((phrase, marker))
}

/// Whether `token` is a marker that [`version_clauses`] inserted.
pub(super) fn is_version_marker(token: &TokenWithSpan) -> bool {
    is_word(&token.token, VERSION) || is_word(&token.token, TIMESTAMP)
}

/// Undoes [`version_clauses`] for one table of the parsed statement.
pub(in crate::sql) fn restore_version_clause(table: &mut TableFactor) {
    let TableFactor::Table { args, version, .. } = table else {
        return;
    };
    let (marker, value) = match args.as_ref().map(|args| args.args.as_slice()) {
        Some(
            [
                FunctionArg::Named {
                    name,
                    arg: FunctionArgExpr::Expr(value),
                    ..
                },
            ],
        )
        | Some(
            [
                FunctionArg::ExprNamed {
                    name: Expr::Identifier(name),
                    arg: FunctionArgExpr::Expr(value),
                    ..
                },
            ],
        ) if name.quote_style.is_none() => (name.value.as_str(), value),
        _ => return,
    };
    *version = Some(match marker {
        VERSION => TableVersion::VersionAsOf(value.clone()),
        TIMESTAMP => TableVersion::TimestampAsOf(value.clone()),
        _ => return,
    });
    *args = None;
}

/// Joins each transform of a `PARTITIONED BY` list, such as `day(ts)`, into one word, which DataFusion
/// hands to the table factory as if it were the name of a column.
pub(super) fn transforms(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let opens_list = |three: &[TokenWithSpan]| {
        matches!(three, [partitioned, by, open] if is_word(&partitioned.token, "PARTITIONED")
            && is_word(&by.token, "BY") && open.token == Token::LParen)
    };
    let Some(start) = tokens.windows(3).position(opens_list) else {
        return tokens;
    };
    let mut at = start + 3;
    while tokens
        .get(at)
        .is_some_and(|token| token.token != Token::RParen)
    {
        if let Some([name, open, rest @ ..]) = tokens.get(at..)
            && matches!(&name.token, Token::Word(word) if Transform::is_name(&word.value))
            && open.token == Token::LParen
            && let Some(count) = rest.iter().position(|token| token.token == Token::RParen)
        {
            let arguments = Vec::from_iter(rest.iter().take(count).map(ToString::to_string));
            let word = Token::make_word(&format!("{name}({})", arguments.join(" ")), None);
            let joined = TokenWithSpan::new(word, name.span);
            tokens.splice(at..at + count + 3, [joined]);
        }
        at += 1;
    }
    tokens
}

/// Rewrites a MERGE's `UPDATE SET *` and `INSERT *` with a column named `*`, which the planner of
/// MERGE takes to mean every column.
pub(super) fn merge_wildcards(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let (star, null) = (
        Token::make_word("*", Some('"')),
        Token::make_keyword("NULL"),
    );
    let mut rewritten: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    for token in tokens {
        let follows = |first: &str, second: &str| {
            token.token == Token::Mul
                && matches!(rewritten.as_slice(), [.., a, b] if is_word(&a.token, first) && is_word(&b.token, second))
        };
        let replacement = if follows("UPDATE", "SET") {
            vec![star.clone(), Token::Eq, null.clone()]
        } else if follows("THEN", "INSERT") {
            let (open, close) = (Token::LParen, Token::RParen);
            vec![
                open.clone(),
                star.clone(),
                close.clone(),
                Token::make_keyword("VALUES"),
                open,
                null.clone(),
                close,
            ]
        } else {
            rewritten.push(token);
            continue;
        };
        rewritten.extend(
            replacement
                .into_iter()
                .map(|new| TokenWithSpan::new(new, token.span)),
        );
    }
    rewritten
}
