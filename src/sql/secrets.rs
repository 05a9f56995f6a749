//! Finds the credentials in a statement, and keeps them out of its plan and its errors.
//!
//! They come as the values of options, or inside a URL: as its password, or as a signature in its
//! query string.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use datafusion::common::TableReference;
use datafusion::common::display::{PlanType, ToStringifiedPlan};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, TableScan};
use datafusion::sql::sqlparser::ast::{Ident, TableAlias, TableFactor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, Whitespace};

use super::limits;
use crate::dml;
use crate::error::without_credentials;

/// Whether `sql` holds credentials, and so should stay out of a log or a history: the value of an
/// option such as `aws_secret_access_key`, or a URL with a password or a signature.
///
/// It goes by the statement's tokens, so the statement need not be valid. A column that is named
/// `token` is no credential. SQL inside a comment or a string is looked at too.
///
/// ```
/// use datafusion_lance::has_credentials;
///
/// assert!(has_credentials("CREATE TABLE t (a INT) WITH (aws_session_token = 'x')"));
/// assert!(!has_credentials("SELECT secret FROM 's3://bucket/t.lance' WHERE token = 'x'"));
/// ```
pub fn has_credentials(sql: &str) -> bool {
    let (code, comments) = tokenize(sql);
    let strings = code.iter().filter_map(string);
    let mut inner = strings.chain(comments.iter().map(String::as_str));
    gives_credentials(&code) || inner.any(|text| gives_credentials(&tokenize(text).0))
}

/// The tokens up to the first error, and the text of the comments among them.
fn tokenize(sql: &str) -> (Vec<Token>, Vec<String>) {
    let (mut all, mut code, mut comments) = (Vec::new(), Vec::new(), Vec::new());
    let _ = Tokenizer::new(&GenericDialect, sql).tokenize_with_location_into_buf(&mut all);
    for token in all {
        match token.token {
            Token::Whitespace(
                Whitespace::SingleLineComment { comment, .. }
                | Whitespace::MultiLineComment(comment),
            ) => comments.push(comment),
            Token::Whitespace(_) => {}
            other => code.push(other),
        }
    }
    (code, comments)
}

fn string(token: &Token) -> Option<&str> {
    match token {
        Token::SingleQuotedString(text)
        | Token::DoubleQuotedString(text)
        | Token::EscapedStringLiteral(text)
        | Token::NationalStringLiteral(text)
        | Token::UnicodeStringLiteral(text) => Some(text),
        Token::DollarQuotedString(text) => Some(&text.value),
        _ => None,
    }
}

/// The text of a word or a string. Either can be a key or a location.
fn text(token: &Token) -> Option<&str> {
    match token {
        Token::Word(word) => Some(&word.value),
        other => string(other),
    }
}

fn keyword(token: &Token) -> Keyword {
    match token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

fn gives_credentials(tokens: &[Token]) -> bool {
    let mut statements = tokens.split(|token| *token == Token::SemiColon);
    tokens.iter().filter_map(text).any(is_secret_location) || statements.any(sets_secret)
}

/// Whether one statement gives a value to a secret key.
fn sets_secret(tokens: &[Token]) -> bool {
    // In these, `key = value` is not a comparison or the change of a column.
    let first = tokens.first().map(keyword);
    let is_set = matches!(first, Some(Keyword::SET | Keyword::ATTACH));
    let mut in_options = false;
    for (at, token) in tokens.iter().enumerate() {
        let Some(next) = tokens.get(at + 1) else {
            break;
        };
        let opens_options = matches!(
            keyword(token),
            Keyword::WITH | Keyword::OPTIONS | Keyword::TBLPROPERTIES
        );
        in_options &= *token != Token::RParen;
        in_options |= opens_options && *next == Token::LParen;
        let has_value = match next {
            Token::Comma | Token::RParen | Token::Period => false,
            Token::RArrow => true,
            next => is_set || in_options || string(next).is_some(),
        };
        if has_value && text(token).is_some_and(is_secret_key) {
            return true;
        }
    }
    false
}

/// Goes by the last words of a key, so that every prefix and spelling of it counts.
fn is_secret_key(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let words: Vec<_> = key.split(['_', '.', '-']).collect();
    matches!(
        words.as_slice(),
        [
            ..,
            "secret"
                | "password"
                | "token"
                | "key"
                | "credential"
                | "credentials"
                | "authorization"
        ] | [.., "key", "id" | "base64"]
            | [.., "key", "as", "hex"]
            | [.., "service", "account"]
            | [.., "connection", "string"]
    )
}

/// Whether `location` is a URL with a password or a signature.
fn is_secret_location(location: &str) -> bool {
    if !location.contains("://") {
        return false;
    }
    let (path, query) = location.split_once('?').unwrap_or((location, ""));
    let signs = |parameter: &str| {
        let name = parameter.split('=').next().unwrap_or_default();
        let name = name.to_ascii_lowercase();
        name == "sig" || name.ends_with("signature") || is_secret_key(&name)
    };
    without_credentials(location) != path || query.split('&').any(signs)
}

/// Gives a table whose path holds credentials an alias without them. DataFusion puts a table's name
/// before each of its columns, in plans, in errors and in the names of results.
pub(super) fn alias_path(table: &mut TableFactor) {
    if let TableFactor::Table {
        name,
        alias: alias @ None,
        args: None,
        ..
    } = table
        && let Some(path) = name.0.last().and_then(|part| part.as_ident())
        && is_secret_location(&path.value)
    {
        *alias = Some(TableAlias {
            explicit: true,
            name: Ident::with_quote('"', without_credentials(&path.value)),
            columns: Vec::new(),
            at: None,
        });
    }
}

/// `plan` with no credentials in what it displays. Its tables must have been through [`alias_path`].
pub(super) fn hide_in_plan(state: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Explain(mut explain) => {
            let mut shown = hide_in_plan(state, Arc::unwrap_or_clone(explain.plan))?;
            // It never runs, and a file format needs no key to be planned.
            if let LogicalPlan::Copy(copy) = &mut shown {
                copy.options.retain(|key, _| !is_secret_key(key));
            }
            explain.stringified_plans = vec![shown.to_stringified(PlanType::InitialLogicalPlan)];
            explain.plan = Arc::new(shown);
            Ok(LogicalPlan::Explain(explain))
        }
        LogicalPlan::Analyze(mut analyze) => {
            analyze.input = Arc::new(hide_in_plan(state, Arc::unwrap_or_clone(analyze.input))?);
            Ok(LogicalPlan::Analyze(analyze))
        }
        LogicalPlan::Copy(mut copy) => {
            copy.input = Arc::new(hide_in_names(Arc::unwrap_or_clone(copy.input))?);
            let is_secret = |(key, value): (&String, &String)| {
                is_secret_key(key) || key.contains("storage.") || is_secret_location(value)
            };
            let has_secret =
                is_secret_location(&copy.output_url) || copy.options.iter().any(is_secret);
            if has_secret && dml::is_lance_copy(&copy) {
                // The analyzer turns it into an insert, which displays no options.
                limits::check_plan(&copy.input)?;
                let (plan, options) = (LogicalPlan::Copy(copy), state.config_options());
                return state.analyzer().execute_and_check(plan, options, |_, _| {});
            }
            // DataFusion finds a store by its scheme and host, and ignores the rest.
            if is_secret_location(&copy.output_url) {
                copy.output_url = without_credentials(&copy.output_url);
            }
            Ok(LogicalPlan::Copy(copy))
        }
        LogicalPlan::Ddl(DdlStatement::CreateView(mut view)) => {
            view.input = Arc::new(hide_in_names(Arc::unwrap_or_clone(view.input))?);
            view.definition = view.definition.map(|sql| hide_locations(sql.clone(), &sql));
            Ok(LogicalPlan::Ddl(DdlStatement::CreateView(view)))
        }
        LogicalPlan::Ddl(DdlStatement::CreateExternalTable(mut table)) => {
            let shown = without_credentials(&table.location);
            if is_secret_location(&table.location) {
                table.definition =
                    (table.definition).map(|sql| sql.replace(&table.location, &shown));
            }
            Ok(LogicalPlan::Ddl(DdlStatement::CreateExternalTable(table)))
        }
        // A prepared DELETE has lost its alias, so its columns go by the name of the scan.
        LogicalPlan::Statement(_) => Ok(plan),
        other => hide_in_names(other),
    }
}

/// Renames the scans and the targets of changes. No column goes by those names.
fn hide_in_names(plan: LogicalPlan) -> Result<LogicalPlan> {
    // Scans of one name are taken for the same rows. A keyed hash keeps them apart, and tells nothing.
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let shown = |name: &TableReference| {
        let (path, hash) = (without_credentials(name.table()), HASHER.hash_one(name));
        TableReference::bare(format!("{path}#{hash:016x}"))
    };
    let is_secret = |node: &LogicalPlan| match node {
        LogicalPlan::TableScan(scan) => is_secret_location(scan.table_name.table()),
        LogicalPlan::Dml(change) => is_secret_location(change.table_name.table()),
        _ => false,
    };
    let search = plan.apply_with_subqueries(|node| match is_secret(node) {
        true => Ok(TreeNodeRecursion::Stop),
        false => Ok(TreeNodeRecursion::Continue),
    })?;
    if search != TreeNodeRecursion::Stop {
        return Ok(plan);
    }
    let renamed = plan.transform_up_with_subqueries(|node| {
        Ok(match (is_secret(&node), node) {
            (true, LogicalPlan::TableScan(scan)) => {
                let name = shown(&scan.table_name);
                let scan = TableScan::try_new(
                    name,
                    scan.source,
                    scan.projection,
                    scan.filters,
                    scan.fetch,
                );
                Transformed::yes(LogicalPlan::TableScan(scan?))
            }
            (true, LogicalPlan::Dml(mut change)) => {
                change.table_name = shown(&change.table_name);
                Transformed::yes(LogicalPlan::Dml(change))
            }
            (_, other) => Transformed::no(other),
        })
    })?;
    Ok(renamed.data)
}

/// `error` without the credentials of the locations that `sql` names. DataFusion quotes a location
/// that it cannot find or open.
pub(super) fn hide_in_error(error: DataFusionError, sql: &str) -> DataFusionError {
    let message = error.strip_backtrace();
    if !message.contains("://") {
        return error;
    }
    let hidden = hide_locations(message.clone(), sql);
    match hidden == message {
        true => error,
        false => DataFusionError::External(hidden.into()),
    }
}

fn hide_locations(message: String, sql: &str) -> String {
    let (tokens, _) = tokenize(sql);
    let locations = tokens.iter().filter_map(text);
    (locations.filter(|text| is_secret_location(text))).fold(message, |message, location| {
        message.replace(location, &without_credentials(location))
    })
}
