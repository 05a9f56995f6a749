//! The clauses of a table in `FROM`, of its alias and of a join.

use datafusion::error::Result;
use datafusion::sql::sqlparser::ast::{
    FunctionArg, Join, ObjectName, TableAlias, TableAliasColumnDef, TableFactor, TableFunctionArgs,
    TableWithJoins,
};

use super::refuse;
use crate::sql::functions;

/// Checks `table` itself, but not the queries and expressions inside it. The relation planners take
/// care of a version, and of the sample of a table that is not a function.
pub(in crate::sql) fn check_table(table: &TableFactor) -> Result<()> {
    let alias = match table {
        TableFactor::Table {
            name,
            alias,
            args,
            with_hints,
            version: _,
            with_ordinality,
            partitions,
            json_path,
            sample,
            index_hints: _,
        } => {
            if let Some(TableFunctionArgs { args: _, settings }) = args {
                check_function_name(name)?;
                refuse(&[
                    (settings.is_some(), "SETTINGS in a table function"),
                    (sample.is_some(), "TABLESAMPLE of a table function"),
                ])?;
            }
            refuse(&[
                (!with_hints.is_empty(), "WITH (..) after a table"),
                (*with_ordinality, "WITH ORDINALITY"),
                (!partitions.is_empty(), "PARTITION (..) after a table"),
                (json_path.is_some(), "a JSON path after a table"),
            ])?;
            alias
        }
        TableFactor::Derived {
            lateral: _,
            subquery: _,
            alias,
            sample,
        } => {
            refuse(&[(sample.is_some(), "TABLESAMPLE of a subquery")])?;
            alias
        }
        TableFactor::Function {
            lateral: _,
            name,
            args,
            with_ordinality,
            alias,
        } => {
            check_function_name(name)?;
            // DataFusion would pass them by position.
            let has_names = (args.iter()).any(|arg| !matches!(arg, FunctionArg::Unnamed(_)));
            refuse(&[
                (*with_ordinality, "WITH ORDINALITY"),
                (
                    has_names && !functions::is_call(table),
                    "a named argument of a LATERAL function",
                ),
            ])?;
            alias
        }
        TableFactor::NestedJoin {
            table_with_joins,
            alias,
        } => {
            check_joins(table_with_joins);
            alias
        }
        TableFactor::UNNEST {
            alias,
            array_exprs: _,
            with_offset: _,
            with_offset_alias: _,
            with_ordinality: _,
        } => alias,
        // DataFusion plans none of these, whatever their fields.
        TableFactor::TableFunction { .. }
        | TableFactor::JsonTable { .. }
        | TableFactor::OpenJsonTable { .. }
        | TableFactor::Pivot { .. }
        | TableFactor::Unpivot { .. }
        | TableFactor::MatchRecognize { .. }
        | TableFactor::XmlTable { .. }
        | TableFactor::SemanticView { .. } => return Ok(()),
    };
    alias.iter().try_for_each(check_alias)
}

/// DataFusion looks at one part of the name only.
fn check_function_name(name: &ObjectName) -> Result<()> {
    refuse(&[(name.0.len() > 1, "a schema before a table function")])
}

pub(super) fn check_alias(alias: &TableAlias) -> Result<()> {
    let TableAlias {
        explicit: _,
        name: _,
        columns,
        at,
    } = alias;
    let has_types =
        (columns.iter()).any(|TableAliasColumnDef { name: _, data_type }| data_type.is_some());
    refuse(&[
        (has_types, "a column's type in an alias"),
        (at.is_some(), "AT after an alias"),
    ])
}

/// Refuses nothing today: `GLOBAL` is a hint, and DataFusion refuses the operators that it lacks.
/// The patterns are here to break the build when a join gets another field.
pub(super) fn check_joins(TableWithJoins { relation: _, joins }: &TableWithJoins) {
    for join in joins {
        let Join {
            relation: _,
            global: _,
            join_operator: _,
        } = join;
    }
}

/// Checks the table that `statement` changes, of which DataFusion takes only the name.
pub(super) fn check_target(statement: &str, table: &TableFactor) -> Result<()> {
    // `check_table` lists every field, and the planners refuse the other kinds of table.
    let TableFactor::Table {
        alias,
        args,
        sample,
        ..
    } = table
    else {
        return Ok(());
    };
    let on_target = |clause: &str| format!("{clause} on the table that {statement} changes");
    let renames = (alias.as_ref()).is_some_and(|alias| !alias.columns.is_empty());
    refuse(&[
        (sample.is_some(), &on_target("TABLESAMPLE")),
        (args.is_some(), &on_target("a list of arguments")),
        (renames, &on_target("an alias with columns")),
    ])
}
