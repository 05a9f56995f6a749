//! The clauses of whole statements.

use std::collections::HashSet;

use datafusion::common::{not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::parser::{CopyToStatement, CreateExternalTable, ExplainStatement};
use datafusion::sql::sqlparser::ast::{
    Delete, DescribeAlias, FromTable, Insert, Merge, MergeAction, MergeClause, MergeInsertExpr,
    MergeUpdateExpr, Statement, Truncate, TruncateTableTarget, Update,
};

use super::columns::{check_columns, check_datafusion_table, check_sort_key};
use super::definition::check_definition;
use super::refuse;
use super::table::check_target;
use crate::dml;
use crate::sql::parse::{Action, ColumnChange, Command};
use crate::sql::types;

pub(super) fn check_statement(state: &SessionState, statement: &Statement) -> Result<()> {
    match statement {
        Statement::Delete(delete) => check_delete(delete),
        Statement::Update(update) => check_update(update),
        Statement::Merge(merge) => check_merge(merge),
        Statement::Insert(Insert {
            insert_token: _,
            optimizer_hints: _,
            or: _,
            ignore: _,
            into: _,
            table: _,
            table_alias: _,
            columns: _,
            overwrite: _,
            source: _,
            assignments: _,
            partitioned: _,
            after_columns: _,
            has_table_keyword: _,
            on: _,
            returning: _,
            output: _,
            replace_into: _,
            priority: _,
            insert_alias: _,
            settings: _,
            format_clause: _,
            multi_table_insert_type: _,
            multi_table_into_clauses: _,
            multi_table_when_clauses: _,
            multi_table_else_clause: _,
        }) => Ok(()),
        Statement::Truncate(Truncate {
            table_names,
            partitions: _,
            table: _,
            if_exists: _,
            identity: _,
            cascade: _,
            on_cluster: _,
        }) => {
            // No table has descendants, so a `*` after it adds nothing.
            for TruncateTableTarget {
                name: _,
                only: _,
                has_asterisk: _,
            } in table_names
            {}
            Ok(())
        }
        Statement::Prepare {
            name: _,
            data_types,
            statement,
        } => {
            data_types.iter().try_for_each(types::check_sql_type)?;
            match &**statement {
                Statement::Update(update) => dml::check_assignments(state, update),
                _ => Ok(()),
            }
        }
        Statement::Explain {
            describe_alias,
            analyze,
            verbose,
            query_plan,
            estimate,
            statement: _,
            format,
            options,
        } => {
            let describes = !matches!(describe_alias, DescribeAlias::Explain);
            refuse(&[
                (
                    describes && (*analyze || *verbose || format.is_some()),
                    "DESCRIBE with ANALYZE, VERBOSE or FORMAT",
                ),
                (*query_plan, "QUERY PLAN"),
                (*estimate, "ESTIMATE"),
                (
                    options.is_some(),
                    "a list of options in DESCRIBE or EXPLAIN",
                ),
            ])
        }
        Statement::ExplainTable {
            describe_alias: _,
            hive_format,
            has_table_keyword: _,
            table_name: _,
        } => refuse(&[(hive_format.is_some(), "DESCRIBE EXTENDED or FORMATTED")]),
        Statement::Query(_)
        | Statement::Set(_)
        | Statement::Execute {
            name: _,
            parameters: _,
            has_parentheses: _,
            immediate: _,
            into: _,
            using: _,
            output: _,
            default: _,
        }
        | Statement::Deallocate {
            name: _,
            prepare: _,
        }
        | Statement::ShowTables {
            terse: _,
            history: _,
            extended: _,
            full: _,
            external: _,
            show_options: _,
        }
        | Statement::ShowColumns {
            extended: _,
            full: _,
            show_options: _,
        }
        | Statement::ShowCreate {
            obj_type: _,
            obj_name: _,
        }
        | Statement::ShowFunctions { filter: _ }
        | Statement::ShowVariable { variable: _ } => Ok(()),
        // DataFusion plans these, and fails only if their frame is collected.
        Statement::StartTransaction { .. }
        | Statement::Commit { .. }
        | Statement::Rollback { .. } => not_impl_err!(
            "BEGIN, COMMIT and ROLLBACK are not supported: each statement commits on its own"
        ),
        other => check_definition(other).unwrap_or_else(|| unsupported(other)),
    }
}

/// Names only the start of the statement, because the rest may hold credentials.
fn unsupported(statement: &Statement) -> Result<()> {
    let text = statement.to_string();
    let is_keyword = |word: &&str| word.bytes().all(|byte| byte.is_ascii_uppercase());
    let start: Vec<_> = text.split(' ').take_while(is_keyword).take(4).collect();
    not_impl_err!("Unsupported SQL statement: {}", start.join(" "))
}

fn check_delete(delete: &Delete) -> Result<()> {
    let Delete {
        delete_token: _,
        optimizer_hints: _,
        tables: _,
        from: FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from),
        using: _,
        selection: _,
        returning: _,
        output: _,
        order_by: _,
        limit: _,
    } = delete;
    (from.iter()).try_for_each(|table| check_target("DELETE", &table.relation))
}

fn check_update(update: &Update) -> Result<()> {
    let Update {
        update_token: _,
        optimizer_hints: _,
        table,
        assignments: _,
        from: _,
        selection: _,
        returning: _,
        output: _,
        or: _,
        order_by: _,
        limit: _,
    } = update;
    if !table.joins.is_empty() {
        return not_impl_err!(
            "the UPDATE of a table must name just that table, without a join; use MERGE"
        );
    }
    check_target("UPDATE", &table.relation)
}

fn check_merge(merge: &Merge) -> Result<()> {
    let Merge {
        merge_token: _,
        optimizer_hints: _,
        into: _,
        table,
        source: _,
        on: _,
        clauses,
        output,
    } = merge;
    refuse(&[(output.is_some(), "MERGE with OUTPUT or RETURNING")])?;
    for clause in clauses {
        let MergeClause {
            when_token: _,
            clause_kind: _,
            predicate: _,
            action,
        } = clause;
        let has_where = match action {
            MergeAction::Insert(MergeInsertExpr {
                insert_token: _,
                columns: _,
                kind_token: _,
                kind: _,
                insert_predicate,
            }) => insert_predicate.is_some(),
            MergeAction::Update(MergeUpdateExpr {
                update_token: _,
                assignments: _,
                update_predicate,
                delete_predicate,
            }) => update_predicate.is_some() || delete_predicate.is_some(),
            MergeAction::Delete { delete_token: _ } => false,
        };
        if has_where {
            return not_impl_err!(
                "WHERE after an action of MERGE is not supported; write WHEN .. AND condition"
            );
        }
    }
    check_target("MERGE", table)
}

pub(in crate::sql) fn check_explain(explain: &ExplainStatement) -> Result<()> {
    let ExplainStatement {
        analyze,
        verbose,
        format,
        statement: _,
    } = explain;
    // DataFusion refuses these too, but it does not plan the EXPLAIN of a change.
    refuse(&[
        (*verbose && format.is_some(), "EXPLAIN VERBOSE with FORMAT"),
        (*analyze && format.is_some(), "EXPLAIN ANALYZE with FORMAT"),
    ])
}

pub(in crate::sql) fn check_copy(state: &SessionState, copy: &CopyToStatement) -> Result<()> {
    let CopyToStatement {
        source: _,
        target: _,
        partitioned_by: _,
        stored_as,
        options,
    } = copy;
    // DataFusion would go by the target's extension instead.
    if let Some(format) = stored_as
        && state.get_file_format_factory(format).is_none()
    {
        return plan_err!("COPY cannot write STORED AS {format}: there is no such format");
    }
    check_option_keys(options.iter().map(|(key, _)| key.as_str()))
}

pub(in crate::sql) fn check_external_table(table: &CreateExternalTable) -> Result<()> {
    let CreateExternalTable {
        name: _,
        columns,
        file_type: _,
        location: _,
        table_partition_cols: _,
        order_exprs: _,
        if_not_exists: _,
        or_replace: _,
        temporary: _,
        unbounded: _,
        options,
        constraints,
    } = table;
    check_datafusion_table(columns, constraints)?;
    check_option_keys(options.iter().map(|(key, _)| key.as_str()))
}

/// Of two values for one key, DataFusion keeps the last.
fn check_option_keys<'a>(keys: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    for key in keys {
        let folded = key.to_lowercase();
        if !seen.insert(folded.strip_prefix("format.").unwrap_or(&folded).to_owned()) {
            return plan_err!("option {key} is given twice");
        }
    }
    Ok(())
}

/// Our own grammar accepts only what is obeyed, but it uses sqlparser for columns and sort keys.
pub(in crate::sql) fn check_command(command: &Command) -> Result<()> {
    match command {
        Command::CreateTable(table) => {
            check_columns(&table.columns, &table.constraints)?;
            table.order.iter().try_for_each(check_sort_key)
        }
        Command::OnTable(_, action) if let Action::AlterColumns(changes) = &**action => {
            changes.iter().try_for_each(|change| match change {
                ColumnChange::Add { column, .. } => {
                    check_columns(std::slice::from_ref(column), &[])
                }
                ColumnChange::Retype { to, .. } => types::check_sql_type(to),
                _ => Ok(()),
            })
        }
        _ => Ok(()),
    }
}
