//! The grammar of the statements about one existing table, none of which DataFusion can plan.
//! Where Lance's Spark and DuckDB connectors spell a statement differently, both are accepted.

use datafusion::sql::planner::IdentNormalizer;
use datafusion::sql::sqlparser::ast::{ColumnDef, ObjectName, TableVersion};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{
    Action, ColumnChange, Command, CreateIndex, accept, accept_any, expect, metadata, options,
    parenthesized, peek_phrase,
};

type Parsed<T> = Result<T, ParserError>;

/// Parses the statement if it is one of ours, and consumes nothing otherwise.
pub(super) fn parse(parser: &mut Parser, lower_case: bool) -> Parsed<Option<Command>> {
    let (table, action) = if accept(parser, "ANALYZE") {
        let table = table(parser)?;
        accept(parser, "COMPUTE STATISTICS");
        accept(parser, "FOR ALL COLUMNS");
        (table, Action::Analyze)
    } else if let Some((table, action)) = metadata::parse(parser)? {
        (table, Action::Metadata(action))
    } else if accept(parser, "CHECK TABLE") {
        (parser.parse_object_name(false)?, Action::Check)
    } else if accept_any(parser, &["OPTIMIZE INDEXES ON", "OPTIMIZE INDICES ON"]) {
        let table = table(parser)?;
        (
            table,
            Action::OptimizeIndexes(None, options(parser)?.unwrap_or_default()),
        )
    } else if accept(parser, "OPTIMIZE") {
        (
            table(parser)?,
            Action::Optimize(Box::new(super::optimize::clauses(parser)?)),
        )
    } else if accept(parser, "VACUUM") {
        // `VACUUM LANCE t`, unless LANCE is the name of the table or of its schema.
        let names_table = matches!(
            parser.peek_nth_token_ref(1).token,
            Token::Word(_) | Token::SingleQuotedString(_)
        );
        if names_table
            && !peek_phrase(parser, "LANCE WITH")
            && !peek_phrase(parser, "LANCE DRY RUN")
        {
            accept(parser, "LANCE");
        }
        let (table, is_dry) = (table(parser)?, accept(parser, "DRY RUN"));
        let options = options(parser)?.unwrap_or_default();
        match is_dry || accept(parser, "DRY RUN") {
            true => (table, Action::VacuumDryRun(options)),
            false => (table, Action::Vacuum(options)),
        }
    } else if accept(parser, "RESTORE") {
        let table = table(parser)?;
        accept(parser, "TO");
        match version(parser)? {
            Some(version) => (table, Action::Restore(version)),
            None => {
                let expected = "TO VERSION AS OF or TO TIMESTAMP AS OF";
                return parser.expected_ref(expected, parser.peek_token_ref());
            }
        }
    } else if accept(parser, "ALTER TABLE") {
        (table(parser)?, alter_table(parser, lower_case)?)
    } else if accept(parser, "ALTER INDEX") {
        let name = name(parser, lower_case)?;
        expect(parser, "ON")?;
        let table = table(parser)?;
        expect(parser, "OPTIMIZE")?;
        (
            table,
            Action::OptimizeIndexes(Some(name), options(parser)?.unwrap_or_default()),
        )
    } else if accept_any(parser, &["SHOW INDEXES", "SHOW INDEX", "SHOW INDICES"]) {
        if !accept_any(parser, &["FROM", "IN"]) {
            expect(parser, "ON")?;
        }
        (table(parser)?, Action::ShowIndexes)
    } else if accept(parser, "SHOW BRANCHES") {
        if !accept_any(parser, &["FROM", "IN"]) {
            expect(parser, "ON")?;
        }
        (table(parser)?, Action::ShowBranches)
    } else if accept(parser, "DROP INDEX") {
        let if_exists = accept(parser, "IF EXISTS");
        let name = name(parser, lower_case)?;
        if !accept(parser, "ON") {
            return Ok(Some(Command::DropIndex { name, if_exists }));
        }
        (table(parser)?, Action::DropIndex { name, if_exists })
    } else if peek_phrase(parser, "CREATE UNIQUE INDEX") {
        let message = "a Lance index cannot enforce UNIQUE";
        return Err(ParserError::ParserError(message.to_owned()));
    } else if let Some(head) = index_head(parser, lower_case)? {
        expect(parser, "ON")?;
        (table(parser)?, index_body(parser, head)?)
    } else {
        return Ok(None);
    };
    Ok(Some(Command::OnTable(table, Box::new(action))))
}

fn table(parser: &mut Parser) -> Parsed<ObjectName> {
    accept(parser, "TABLE");
    parser.parse_object_name(false)
}

/// The name of an index or a branch, which follows the rules for identifiers.
pub(super) fn name(parser: &mut Parser, lower_case: bool) -> Parsed<String> {
    Ok(IdentNormalizer::new(lower_case).normalize(parser.parse_identifier()?))
}

pub(super) fn version(parser: &mut Parser) -> Parsed<Option<TableVersion>> {
    Ok(if accept_any(parser, &["VERSION AS OF", "AS OF VERSION"]) {
        Some(TableVersion::VersionAsOf(parser.parse_expr()?))
    } else if accept_any(parser, &["TIMESTAMP AS OF", "AS OF TIMESTAMP"]) {
        Some(TableVersion::TimestampAsOf(parser.parse_expr()?))
    } else {
        None
    })
}

fn alter_table(parser: &mut Parser, lower_case: bool) -> Parsed<Action> {
    if let Some(action) = super::branches::alter(parser, lower_case)? {
        return Ok(Action::Branch(action));
    }
    // A tag keeps its case, because queries give it as a string.
    if accept(parser, "CREATE TAG") {
        let if_not_exists = accept(parser, "IF NOT EXISTS");
        let name = parser.parse_identifier()?.value;
        return Ok(Action::CreateTag {
            name,
            if_not_exists,
            version: version(parser)?,
        });
    }
    // `DROP tag` on its own drops a column of that name.
    let names_something = matches!(
        parser.peek_nth_token_ref(2).token,
        Token::Word(_) | Token::SingleQuotedString(_)
    );
    if names_something && accept(parser, "DROP TAG") {
        let if_exists = accept(parser, "IF EXISTS");
        return Ok(Action::DropTag {
            name: parser.parse_identifier()?.value,
            if_exists,
        });
    }
    if names_something && accept(parser, "DROP INDEX") {
        let if_exists = accept(parser, "IF EXISTS");
        return Ok(Action::DropIndex {
            name: name(parser, lower_case)?,
            if_exists,
        });
    }
    if let Some(head) = index_head(parser, lower_case)? {
        return index_body(parser, head);
    }
    if let Some(action) = metadata::alter_table(parser)? {
        return Ok(Action::Metadata(action));
    }
    let changes = parser.parse_comma_separated(column_changes)?;
    Ok(Action::AlterColumns(
        changes.into_iter().flatten().collect(),
    ))
}

fn column_changes(parser: &mut Parser) -> Parsed<Vec<ColumnChange>> {
    if peek_phrase(parser, "ADD PRIMARY KEY") || peek_phrase(parser, "ADD CONSTRAINT") {
        let message = "a key is added by an ALTER TABLE of its own";
        return Err(ParserError::ParserError(message.to_owned()));
    }
    if peek_phrase(parser, "RENAME TO") {
        let message = "RENAME TO cannot be combined with other changes";
        return Err(ParserError::ParserError(message.to_owned()));
    }
    if peek_phrase(parser, "DROP PRIMARY KEY") {
        let message = "ALTER TABLE .. DROP PRIMARY KEY is not supported".to_owned();
        return Err(ParserError::ParserError(message));
    }
    if accept(parser, "ADD") {
        accept_any(parser, &["COLUMN", "COLUMNS"]);
        let if_not_exists = accept(parser, "IF NOT EXISTS");
        let columns: Vec<ColumnDef> = one_or_list(parser, Parser::parse_column_def)?;
        let add = |column| ColumnChange::Add {
            column,
            if_not_exists,
        };
        return Ok(columns.into_iter().map(add).collect());
    }
    if accept(parser, "DROP") {
        accept_any(parser, &["COLUMN", "COLUMNS"]);
        let if_exists = accept(parser, "IF EXISTS");
        let columns = one_or_list(parser, Parser::parse_identifier)?;
        let drop = |column| ColumnChange::Drop { column, if_exists };
        return Ok(columns.into_iter().map(drop).collect());
    }
    if accept(parser, "RENAME") {
        accept(parser, "COLUMN");
        let column = parser.parse_identifier()?;
        expect(parser, "TO")?;
        return Ok(vec![ColumnChange::Rename {
            column,
            to: parser.parse_identifier()?,
        }]);
    }
    if !accept(parser, "ALTER") {
        let expected = "ADD, DROP, RENAME, ALTER, SET TBLPROPERTIES, CREATE TAG, CREATE BRANCH or CREATE INDEX";
        return parser.expected_ref(expected, parser.peek_token_ref());
    }
    accept(parser, "COLUMN");
    let column = parser.parse_identifier()?;
    Ok(vec![if accept(parser, "SET NOT NULL") {
        ColumnChange::SetNullable {
            column,
            nullable: false,
        }
    } else if accept(parser, "DROP NOT NULL") {
        ColumnChange::SetNullable {
            column,
            nullable: true,
        }
    } else if accept_any(parser, &["TYPE", "SET DATA TYPE"]) {
        let to = parser.parse_data_type()?;
        let using = accept(parser, "USING")
            .then(|| parser.parse_expr())
            .transpose()?;
        ColumnChange::Retype {
            column,
            to,
            using: using.map(Box::new),
        }
    } else {
        let expected = "TYPE, SET NOT NULL or DROP NOT NULL";
        return parser.expected_ref(expected, parser.peek_token_ref());
    }])
}

fn one_or_list<'a, T>(
    parser: &mut Parser<'a>,
    mut item: impl FnMut(&mut Parser<'a>) -> Parsed<T>,
) -> Parsed<Vec<T>> {
    if parser.peek_token_ref().token == Token::LParen {
        return parenthesized(parser, item);
    }
    Ok(vec![item(parser)?])
}

/// `CREATE [OR REPLACE] INDEX [IF NOT EXISTS] [name]`, if that comes next.
fn index_head(parser: &mut Parser, lower_case: bool) -> Parsed<Option<CreateIndex>> {
    let or_replace = accept(parser, "CREATE OR REPLACE INDEX");
    if !or_replace && !accept(parser, "CREATE INDEX") {
        return Ok(None);
    }
    let if_not_exists = accept(parser, "IF NOT EXISTS");
    if or_replace && if_not_exists {
        let message = "OR REPLACE and IF NOT EXISTS exclude each other";
        return Err(ParserError::ParserError(message.to_owned()));
    }
    let is_named = !peek_phrase(parser, "ON");
    Ok(Some(CreateIndex {
        name: is_named.then(|| name(parser, lower_case)).transpose()?,
        or_replace,
        if_not_exists,
        column: Vec::new(),
        kind: None,
        options: Default::default(),
    }))
}

/// `(column)`, with `USING kind` before or after it, then the options.
fn index_body(parser: &mut Parser, mut index: CreateIndex) -> Parsed<Action> {
    let kind = |parser: &mut Parser| {
        let kind = accept(parser, "USING").then(|| parser.parse_identifier());
        Ok::<_, ParserError>(
            kind.transpose()?
                .map(|kind| kind.value.to_ascii_uppercase()),
        )
    };
    index.kind = kind(parser)?;
    parser.expect_token(&Token::LParen)?;
    index.column.push(parser.parse_identifier()?);
    while parser.consume_token(&Token::Period) {
        index.column.push(parser.parse_identifier()?);
    }
    if parser.consume_token(&Token::Comma) {
        let message = "a Lance index covers one column; create one for each";
        return Err(ParserError::ParserError(message.to_owned()));
    }
    parser.expect_token(&Token::RParen)?;
    if index.kind.is_none() {
        index.kind = kind(parser)?;
    }
    index.options = options(parser)?.unwrap_or_default();
    Ok(Action::CreateIndex(index))
}
