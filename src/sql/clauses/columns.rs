//! The clauses of the columns, keys and order that define a table.

use datafusion::common::{not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::sql::sqlparser::ast::{
    ColumnDef, ColumnOption, ColumnOptionDef, ConstraintCharacteristics, IndexColumn,
    NullsDistinctOption, OrderByExpr, OrderByOptions, PrimaryKeyConstraint, TableConstraint,
    UniqueConstraint,
};

use super::refuse;
use crate::sql::types;

/// For a table that DataFusion plans, which drops the options of a column that it does not know.
pub(super) fn check_datafusion_table(
    columns: &[ColumnDef],
    constraints: &[TableConstraint],
) -> Result<()> {
    for column in columns {
        for ColumnOptionDef { name: _, option } in &column.options {
            let is_known = matches!(
                option,
                ColumnOption::Null
                    | ColumnOption::NotNull
                    | ColumnOption::Default(_)
                    | ColumnOption::PrimaryKey(_)
                    | ColumnOption::Unique(_)
                    | ColumnOption::ForeignKey(_)
                    | ColumnOption::Check(_)
            );
            if !is_known {
                return not_impl_err!("column {}: {option} is not supported", column.name);
            }
        }
    }
    check_columns(columns, constraints)
}

/// The checks that every table needs. Our own statements refuse the options that they do not know.
pub(super) fn check_columns(columns: &[ColumnDef], constraints: &[TableConstraint]) -> Result<()> {
    types::check_sql_row(columns.iter().map(|column| &column.data_type))?;
    for column in columns {
        let ColumnDef {
            name,
            data_type: _,
            options,
        } = column;
        let (mut is_null, mut is_required, mut defaults) = (false, false, 0);
        for ColumnOptionDef { name: _, option } in options {
            match option {
                ColumnOption::Null => is_null = true,
                ColumnOption::NotNull => is_required = true,
                ColumnOption::Default(_) => defaults += 1,
                ColumnOption::PrimaryKey(key) => check_primary_key(key)?,
                ColumnOption::Unique(key) => check_unique(key)?,
                _ => {}
            }
        }
        if is_null && is_required {
            return plan_err!("column {name} cannot be both NULL and NOT NULL");
        }
        if defaults > 1 {
            return plan_err!("column {name} has more than one DEFAULT");
        }
    }
    (constraints.iter()).try_for_each(|constraint| match constraint {
        TableConstraint::PrimaryKey(key) => check_primary_key(key),
        TableConstraint::Unique(key) => check_unique(key),
        // No table takes the other kinds.
        _ => Ok(()),
    })
}

fn check_primary_key(key: &PrimaryKeyConstraint) -> Result<()> {
    let PrimaryKeyConstraint {
        name: _,
        index_name,
        index_type,
        columns,
        index_options,
        characteristics,
    } = key;
    let has_index = index_name.is_some() || index_type.is_some() || !index_options.is_empty();
    check_key(has_index, columns, characteristics.as_ref())
}

fn check_unique(key: &UniqueConstraint) -> Result<()> {
    let UniqueConstraint {
        name: _,
        index_name,
        index_type_display: _,
        index_type,
        columns,
        index_options,
        characteristics,
        nulls_distinct,
    } = key;
    refuse(&[(
        matches!(nulls_distinct, NullsDistinctOption::NotDistinct),
        "NULLS NOT DISTINCT",
    )])?;
    let has_index = index_name.is_some() || index_type.is_some() || !index_options.is_empty();
    check_key(has_index, columns, characteristics.as_ref())
}

fn check_key(
    has_index: bool,
    columns: &[IndexColumn],
    characteristics: Option<&ConstraintCharacteristics>,
) -> Result<()> {
    refuse(&[(has_index, "an index in the definition of a key")])?;
    for IndexColumn {
        column,
        operator_class,
    } in columns
    {
        check_sort_key(column)?;
        let OrderByOptions { asc, nulls_first } = column.options;
        refuse(&[
            (operator_class.is_some(), "an operator class in a key"),
            (
                asc == Some(false) || nulls_first.is_some(),
                "DESC or NULLS in a key",
            ),
        ])?;
    }
    let Some(ConstraintCharacteristics {
        deferrable,
        initially,
        enforced,
    }) = characteristics
    else {
        return Ok(());
    };
    refuse(&[
        (*deferrable == Some(true), "a DEFERRABLE key"),
        (initially.is_some(), "INITIALLY after a key"),
        (*enforced == Some(true), "an ENFORCED key"),
    ])
}

pub(super) fn check_sort_key(key: &OrderByExpr) -> Result<()> {
    let OrderByExpr {
        expr: _,
        options: _,
        with_fill,
    } = key;
    refuse(&[(with_fill.is_some(), "WITH FILL")])
}
