//! The grammar of the statements about catalogs, schemas, names and persistent views.

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, Ident, ObjectName};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{Command, accept, accept_any, expect, finish, is_word, option_list, peek_phrase};
use crate::options::StatementOptions;

type Parsed<T> = Result<T, ParserError>;

pub(in crate::sql) enum CatalogCommand {
    Attach(Attach),
    Detach {
        name: Ident,
        if_exists: bool,
    },
    ShowSchemas,
    /// Of a schema, a catalog or a quoted location.
    ShowTables(ObjectName),
    Rename {
        from: ObjectName,
        to: ObjectName,
        if_exists: bool,
    },
    CreateView(PersistentView),
}

pub(in crate::sql) struct Attach {
    pub(in crate::sql) location: String,
    pub(in crate::sql) name: Ident,
    pub(in crate::sql) if_not_exists: bool,
    pub(in crate::sql) options: StatementOptions,
}

pub(in crate::sql) struct PersistentView {
    pub(in crate::sql) name: ObjectName,
    pub(in crate::sql) or_replace: bool,
    pub(in crate::sql) if_not_exists: bool,
    /// The statement as it was written.
    pub(in crate::sql) sql: String,
    /// The same as a plain `CREATE VIEW`.
    pub(in crate::sql) plain: Box<Statement>,
}

/// Parses the statement if it is one of these, and consumes nothing otherwise.
pub(super) fn parse(parser: &mut Parser) -> Result<Option<CatalogCommand>> {
    Ok(Some(if accept(parser, "ATTACH") {
        // The parser's own errors quote a token, which may be a secret.
        let parsed = attach(parser).ok().and_then(|it| finish(parser, it).ok());
        let Some(attach) = parsed else {
            let usage = "write ATTACH [IF NOT EXISTS] 'location' AS name (TYPE LANCE [, option 'value', ..]), with each option once";
            return Err(ParserError::ParserError(usage.to_owned()).into());
        };
        CatalogCommand::Attach(attach)
    } else if accept(parser, "DETACH") {
        if matches!(parser.peek_nth_token_ref(1).token, Token::Word(_)) {
            accept(parser, "DATABASE");
        }
        let if_exists = accept(parser, "IF EXISTS");
        let name = parser.parse_identifier()?;
        CatalogCommand::Detach { name, if_exists }
    } else if accept(parser, "SHOW SCHEMAS") {
        CatalogCommand::ShowSchemas
    } else if accept_any(parser, &["SHOW TABLES FROM", "SHOW TABLES IN"]) {
        CatalogCommand::ShowTables(parser.parse_object_name(false)?)
    } else if peek_phrase(parser, "ALTER TABLE")
        && let Some((from, if_exists)) = parser.maybe_parse(rename_head)?
    {
        CatalogCommand::Rename {
            from,
            to: parser.parse_object_name(false)?,
            if_exists,
        }
    } else {
        return Ok(None);
    }))
}

fn attach(parser: &mut Parser) -> Parsed<Attach> {
    accept(parser, "DATABASE");
    let if_not_exists = accept(parser, "IF NOT EXISTS");
    let Token::SingleQuotedString(location) = parser.next_token().token else {
        return Err(ParserError::ParserError("no location".to_owned()));
    };
    expect(parser, "AS")?;
    let name = parser.parse_identifier()?;
    let options = match parser.peek_token_ref().token {
        Token::LParen => option_list(parser)?,
        _ => StatementOptions::default(),
    };
    Ok(Attach {
        location,
        name,
        if_not_exists,
        options,
    })
}

/// `ALTER TABLE [IF EXISTS] name RENAME TO`.
fn rename_head(parser: &mut Parser) -> Parsed<(ObjectName, bool)> {
    expect(parser, "ALTER TABLE")?;
    let if_exists = accept(parser, "IF EXISTS");
    let name = parser.parse_object_name(false)?;
    expect(parser, "RENAME TO")?;
    Ok((name, if_exists))
}

fn has_words(tokens: &[TokenWithSpan], start: usize, phrase: &str) -> bool {
    (start..)
        .zip(phrase.split(' '))
        .all(|(at, word)| tokens.get(at).is_some_and(|t| is_word(&t.token, word)))
}

/// The position of `PERSISTENT`, if the statement creates such a view.
pub(super) fn persistent_at(tokens: &[TokenWithSpan]) -> Option<usize> {
    if has_words(tokens, 0, "CREATE PERSISTENT VIEW") {
        return Some(1);
    }
    has_words(tokens, 0, "CREATE OR REPLACE PERSISTENT VIEW").then_some(3)
}

/// Removes the words that DataFusion does not take. Says whether `IF NOT EXISTS` was among them.
pub(super) fn make_plain_view(tokens: &mut Vec<TokenWithSpan>) -> bool {
    let Some(at) = persistent_at(tokens) else {
        return false;
    };
    let if_not_exists = has_words(tokens, at + 2, "IF NOT EXISTS");
    if if_not_exists {
        tokens.drain(at + 2..at + 5);
    }
    tokens.remove(at);
    if_not_exists
}

/// `plain` was parsed from the tokens of `sql` after [`make_plain_view`].
pub(super) fn persistent_view(plain: Command, sql: String, if_not_exists: bool) -> Result<Command> {
    if let Command::DataFusion(plain) = plain
        && let Statement::Statement(inner) = plain.as_ref()
        && let ast::Statement::CreateView(view) = inner.as_ref()
    {
        let (name, or_replace) = (view.name.clone(), view.or_replace);
        if or_replace && if_not_exists {
            return plan_err!("OR REPLACE and IF NOT EXISTS exclude each other");
        }
        let view = PersistentView {
            name,
            or_replace,
            if_not_exists,
            sql,
            plain,
        };
        return Ok(Command::Catalog(Box::new(CatalogCommand::CreateView(view))));
    }
    plan_err!("write CREATE [OR REPLACE] PERSISTENT VIEW name [(column, ..)] AS query")
}
