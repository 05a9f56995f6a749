//! Turns the text of one statement into a [`Command`].
//!
//! The text is tokenized once. Clauses that DataFusion's parser lacks are rewritten in the tokens,
//! statements that it lacks are parsed here, and everything else is left to it.

mod branches;
mod catalog;
mod create;
mod json_arrows;
mod load;
mod maintenance;
mod metadata;
mod optimize;
mod token_rewrite;

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::config::SqlParserOptions;
use datafusion::error::Result;
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{self, ColumnDef, Ident, ObjectName, OrderByExpr};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

pub(super) use branches::{BranchAction, CloneTable};
pub(super) use catalog::{Attach, CatalogCommand, PersistentView};
pub(super) use json_arrows::restore_json_arrow;
pub(super) use metadata::MetadataAction;
pub(super) use optimize::{ClusterBy, Optimize};
pub(super) use token_rewrite::restore_version_clause;

use super::limits;
use crate::options::StatementOptions;
use crate::table::Transform;

/// How much of a long statement is checked for depth before the rest is tokenized.
const PREFIX_BYTES: usize = 256 << 10;

/// One parsed statement.
pub(super) enum Command {
    /// A statement that DataFusion's parser knows.
    DataFusion(Box<Statement>),
    /// `CREATE TABLE` in a Lance schema.
    CreateTable(Box<CreateTable>),
    /// `CREATE TABLE .. CLONE`.
    CloneTable(Box<CloneTable>),
    /// A statement about catalogs, schemas, names or persistent views.
    Catalog(Box<CatalogCommand>),
    /// A statement about one existing Lance table.
    OnTable(ObjectName, Box<Action>),
    /// `DROP INDEX` that does not say on which table.
    DropIndex { name: String, if_exists: bool },
}

pub(super) struct CreateTable {
    pub(super) name: ObjectName,
    pub(super) temporary: bool,
    pub(super) or_replace: bool,
    pub(super) if_not_exists: bool,
    pub(super) columns: Vec<ColumnDef>,
    pub(super) constraints: Vec<ast::TableConstraint>,
    pub(super) partitioned_by: Vec<Partition>,
    pub(super) order: Vec<OrderByExpr>,
    pub(super) options: StatementOptions,
    pub(super) properties: Vec<(String, String)>,
    pub(super) query: Option<Box<ast::Query>>,
}

pub(super) struct Partition {
    pub(super) column: Ident,
    pub(super) transform: Transform,
}

pub(super) enum Action {
    Analyze,
    Check,
    Metadata(MetadataAction),
    Optimize(Box<Optimize>),
    Vacuum(StatementOptions),
    VacuumDryRun(StatementOptions),
    Restore(ast::TableVersion),
    CreateTag {
        name: String,
        if_not_exists: bool,
        version: Option<ast::TableVersion>,
    },
    DropTag {
        name: String,
        if_exists: bool,
    },
    Branch(BranchAction),
    ShowBranches,
    AlterColumns(Vec<ColumnChange>),
    CreateIndex(CreateIndex),
    DropIndex {
        name: String,
        if_exists: bool,
    },
    /// Brings one index, or all, up to date.
    OptimizeIndexes(Option<String>, StatementOptions),
    ShowIndexes,
}

pub(super) enum ColumnChange {
    Add {
        column: ColumnDef,
        if_not_exists: bool,
    },
    Drop {
        column: Ident,
        if_exists: bool,
    },
    Rename {
        column: Ident,
        to: Ident,
    },
    Retype {
        column: Ident,
        to: ast::DataType,
        using: Option<Box<ast::Expr>>,
    },
    SetNullable {
        column: Ident,
        nullable: bool,
    },
}

pub(super) struct CreateIndex {
    pub(super) name: Option<String>,
    pub(super) or_replace: bool,
    pub(super) if_not_exists: bool,
    /// A column, then the fields inside it.
    pub(super) column: Vec<Ident>,
    pub(super) kind: Option<String>,
    pub(super) options: StatementOptions,
}

/// The tokens of a statement that is within the limits on size and depth.
#[derive(Clone)]
pub(super) struct Tokens {
    tokens: Vec<TokenWithSpan>,
    depth: usize,
    /// The text, if it creates a persistent view.
    view_sql: Option<String>,
}

impl Tokens {
    pub(super) fn new(sql: &str, options: &SqlParserOptions) -> Result<Self> {
        limits::check_size(sql)?;
        let dialect = dialect(options)?;
        let tokenize = |text: &str| {
            let mut tokens = Vec::new();
            let outcome =
                Tokenizer::new(dialect.as_ref(), text).tokenize_with_location_into_buf(&mut tokens);
            tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
            (tokens, outcome)
        };
        // Tokens take up to 90 times the memory of their text, so check a prefix of a long statement
        // first. The prefix may end inside a token, so its tokenizer error is ignored.
        if sql.len() > PREFIX_BYTES {
            limits::check_tokens(&tokenize(&sql[..sql.floor_char_boundary(PREFIX_BYTES)]).0)?;
        }
        let (tokens, outcome) = tokenize(sql);
        outcome.map_err(ParserError::from)?;
        let tokens = json_arrows::rewrite(tokens, dialect.as_ref())?;
        let depth = limits::check_tokens(&tokens)?;
        let view_sql = catalog::persistent_at(&tokens).map(|_| sql.trim().to_owned());
        Ok(Self {
            tokens,
            depth,
            view_sql,
        })
    }

    /// An upper bound on the depth of the statement's syntax tree.
    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// Whether the first token is this word, or this bracket.
    pub(super) fn starts_with(&self, text: &str) -> bool {
        let mut tokens = self.tokens.iter().map(|token| &token.token);
        let first = tokens.find(|token| **token != Token::SemiColon);
        first.is_some_and(|first| first.to_string().eq_ignore_ascii_case(text))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Token> {
        self.tokens.iter_mut().map(|token| &mut token.token)
    }

    /// Parses one statement. `is_lance` says whether a new table of that name would be a dataset.
    pub(super) fn parse(
        mut self,
        options: &SqlParserOptions,
        is_lance: impl Fn(&ObjectName) -> bool,
    ) -> Result<Command> {
        if let Some(sql) = self.view_sql.take() {
            if (self.tokens.iter()).any(|token| matches!(token.token, Token::Placeholder(_))) {
                return plan_err!("a persistent view cannot have parameters");
            }
            let if_not_exists = catalog::make_plain_view(&mut self.tokens);
            return catalog::persistent_view(self.parse(options, is_lance)?, sql, if_not_exists);
        }
        let dialect = dialect(options)?;
        let parser = |tokens| {
            Parser::new(dialect.as_ref())
                .with_recursion_limit(options.recursion_limit)
                .with_tokens_with_locations(tokens)
        };

        let mut ours = parser(self.tokens);
        if let Some(command) = catalog::parse(&mut ours)? {
            return finish(&mut ours, Command::Catalog(Box::new(command)));
        }
        if let Some(command) = maintenance::parse(&mut ours, options.enable_ident_normalization)? {
            return finish(&mut ours, command);
        }
        if let Some(clone) = branches::clone_table(&mut ours)? {
            return finish(&mut ours, Command::CloneTable(Box::new(clone)));
        }
        let mut ours = parser(token_rewrite::version_clauses(parser(ours.into_tokens()))?);
        if let Some(table) = create::parse(&mut ours, is_lance)? {
            return finish(&mut ours, Command::CreateTable(Box::new(table)));
        }

        let (tokens, clauses) = load::take_clauses(parser(ours.into_tokens()))?;
        let mut tokens = token_rewrite::transforms(tokens);
        if tokens.iter().any(|token| is_word(&token.token, "MERGE")) {
            tokens = token_rewrite::merge_wildcards(tokens);
        }
        let has_version_clause = tokens.iter().any(token_rewrite::is_version_marker);
        let statements = DFParserBuilder::new(tokens)
            .with_dialect(dialect.as_ref())
            .with_recursion_limit(options.recursion_limit)
            .build()?
            .parse_statements();
        let mut statements = match statements {
            // That `=>` comes from the token rewrite, and would puzzle the user.
            Err(error) if has_version_clause && error.to_string().contains("found: =>") => {
                return plan_err!(
                    "a version clause follows the name of a table that is read, before any alias"
                );
            }
            other => other?,
        };
        match (statements.pop_front(), statements.is_empty()) {
            (Some(mut statement), true) => {
                clauses.attach_to(&mut statement)?;
                Ok(Command::DataFusion(Box::new(statement)))
            }
            (Some(_), false) => plan_err!("lance_sql runs one statement at a time"),
            (None, _) => plan_err!("there is no SQL statement to run"),
        }
    }

    /// Parses one expression.
    pub(super) fn parse_expr(self, options: &SqlParserOptions) -> Result<ast::Expr> {
        let dialect = dialect(options)?;
        let mut parser = Parser::new(dialect.as_ref())
            .with_recursion_limit(options.recursion_limit)
            .with_tokens_with_locations(self.tokens);
        let expr = parser.parse_expr()?;
        finish(&mut parser, expr)
    }
}

fn dialect(options: &SqlParserOptions) -> Result<Box<dyn Dialect>> {
    dialect_from_str(options.dialect)
        .ok_or_else(|| plan_datafusion_err!("unknown SQL dialect {}", options.dialect))
}

fn finish<T>(parser: &mut Parser, parsed: T) -> Result<T> {
    while parser.consume_token(&Token::SemiColon) {}
    match parser.peek_token_ref() {
        end if end.token == Token::EOF => Ok(parsed),
        more => Ok(parser.expected_ref("the end of the statement", more)?),
    }
}

fn is_word(token: &Token, expected: &str) -> bool {
    matches!(token, Token::Word(word)
        if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected))
}

/// Whether the space-separated `phrase` comes next. Not all of our words are sqlparser keywords.
fn peek_phrase(parser: &Parser, phrase: &str) -> bool {
    let mut words = phrase.split(' ').enumerate();
    words.all(|(at, word)| is_word(&parser.peek_nth_token_ref(at).token, word))
}

/// Consumes `phrase` if it comes next.
fn accept(parser: &mut Parser, phrase: &str) -> bool {
    let found = peek_phrase(parser, phrase);
    if found {
        phrase.split(' ').for_each(|_| parser.advance_token());
    }
    found
}

fn accept_any(parser: &mut Parser, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| accept(parser, phrase))
}

fn expect(parser: &mut Parser, phrase: &str) -> Result<(), ParserError> {
    if accept(parser, phrase) {
        return Ok(());
    }
    parser.expected_ref(phrase, parser.peek_token_ref())
}

fn parenthesized<'a, T>(
    parser: &mut Parser<'a>,
    item: impl FnMut(&mut Parser<'a>) -> Result<T, ParserError>,
) -> Result<Vec<T>, ParserError> {
    parser.expect_token(&Token::LParen)?;
    let items = parser.parse_comma_separated(item)?;
    parser.expect_token(&Token::RParen)?;
    Ok(items)
}

/// Parses `WITH (key = value, ..)` or its synonyms, if that comes next. The `=` is optional, as in
/// DataFusion's `OPTIONS`.
fn options(parser: &mut Parser) -> Result<Option<StatementOptions>, ParserError> {
    let keywords = [Keyword::WITH, Keyword::OPTIONS, Keyword::TBLPROPERTIES];
    if parser.parse_one_of_keywords(&keywords).is_none() {
        return Ok(None);
    }
    option_list(parser).map(Some)
}

fn option_list(parser: &mut Parser) -> Result<StatementOptions, ParserError> {
    let pairs = parenthesized(parser, option)?.into_iter();
    let pairs = pairs.map(|(key, value)| (key.to_lowercase(), value));
    StatementOptions::new(pairs.collect())
}

/// One `key = value`, with the key in the case in which it is written.
fn option(parser: &mut Parser) -> Result<(String, String), ParserError> {
    let key = option_key(parser)?;
    let _ = parser.consume_token(&Token::Eq) || parser.consume_token(&Token::RArrow);
    let sign = if parser.consume_token(&Token::Minus) {
        "-"
    } else {
        ""
    };
    let value = match parser.next_token().token {
        Token::Word(word) => word.value,
        Token::Number(text, _)
        | Token::SingleQuotedString(text)
        | Token::DoubleQuotedString(text) => text,
        // The token is not shown: it may be part of a secret.
        _ => {
            return Err(ParserError::ParserError(format!(
                "option {key} needs a value"
            )));
        }
    };
    Ok((key, format!("{sign}{value}")))
}

fn option_key(parser: &mut Parser) -> Result<String, ParserError> {
    let mut key = parser.parse_identifier()?.value;
    while parser.consume_token(&Token::Period) {
        key = format!("{key}.{}", parser.parse_identifier()?.value);
    }
    Ok(key)
}
