//! Plans an INSERT that has BY NAME, REPLACE WHERE, WITH SCHEMA EVOLUTION or a nested VALUES.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{
    Column, DFSchema, Result, ScalarValue, internal_err, plan_datafusion_err, plan_err,
};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{
    Cast, DmlStatement, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, WriteOp, lit,
};
use datafusion::sql::planner::IdentNormalizer;
use datafusion::sql::sqlparser::ast::{
    self, ExprWithAlias, Insert, Query, SetExpr, Statement, TableObject, Visit, Visitor,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use lance_arrow::json::ARROW_JSON_EXT_NAME;

use super::load_clauses::{LoadClauses, REPLACE_WHERE, SCHEMA_EVOLUTION};
use super::load_target::LoadTarget;
use super::new_columns::{check_struct_fields, new_columns};
use super::rewrite::lance_provider;
use super::statement::plan_with_datafusion;
use crate::physical_plan::MEETS_CONDITION;
use crate::scan::can_push_down;
use crate::table::json;

pub(super) async fn plan_load(state: &SessionState, mut insert: Insert) -> Result<LogicalPlan> {
    let clauses = LoadClauses::detach(&mut insert);
    let has_list = !insert.columns.is_empty();
    let names_columns = insert.source.as_deref().is_some_and(names_its_columns);
    if clauses.by_name && has_list {
        return plan_err!("an INSERT takes BY NAME or a list of columns, not both");
    }
    if clauses.by_name && !names_columns {
        return plan_err!("BY NAME needs a query: VALUES has no names; list the columns instead");
    }
    let is_planned_alone = clauses.by_name
        || clauses.evolves_schema && (has_list || names_columns)
        || has_nested_values(&insert);
    let (mut load, new_columns) = match is_planned_alone {
        true => Box::pin(plan_with_names(state, insert, &clauses)).await?,
        false => (plan_plain(state, insert).await?, vec![]),
    };
    if !clauses.evolves_schema && clauses.replaced.is_none() {
        return Ok(LogicalPlan::Dml(load));
    }
    let Some(provider) = lance_provider(&load.target) else {
        let clause = match clauses.evolves_schema {
            true => SCHEMA_EVOLUTION,
            false => REPLACE_WHERE,
        };
        return plan_err!("{clause} needs a Lance table");
    };
    let mut replaced = None;
    if let Some(condition) = clauses.replaced {
        if load.op != WriteOp::Insert(InsertOp::Append) {
            return plan_err!("REPLACE WHERE goes with a plain INSERT INTO");
        }
        let stored = provider.table().schema();
        let stored = DFSchema::try_from_qualified_schema(load.table_name.clone(), stored)?;
        let condition = plan_condition(state, condition, &stored)?;
        // Computed by the query, so that it means exactly what it does for the stored rows.
        let meets = with_stored_json(condition.clone(), &stored)?;
        let meets = meets.is_true().alias(MEETS_CONDITION);
        let columns = load.input.schema().columns().into_iter().map(Expr::Column);
        let rows = LogicalPlanBuilder::from(load.input);
        let rows = rows.project(Vec::from_iter(columns.chain([meets])))?;
        load.input = Arc::new(rows.build()?);
        replaced = Some(condition);
    }
    load.target = provider_as_source(Arc::new(LoadTarget {
        provider,
        schema: Arc::clone(load.input.schema().inner()),
        new_columns,
        replaced,
    }));
    Ok(LogicalPlan::Dml(load))
}

fn names_its_columns(query: &Query) -> bool {
    let mut body = &*query.body;
    loop {
        body = match body {
            SetExpr::Query(inner) => &inner.body,
            SetExpr::SetOperation { left, .. } => left,
            other => return !matches!(other, SetExpr::Values(_)),
        };
    }
}

/// Whether the query has a VALUES that is not simply the rows to insert. `insert_to_plan` of
/// DataFusion 54 would cast that too to the types of the table.
pub(crate) fn has_nested_values(insert: &Insert) -> bool {
    struct ValuesCount(usize);

    impl Visitor for ValuesCount {
        type Break = ();

        fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
            let mut bodies = vec![&*query.body];
            while let Some(body) = bodies.pop() {
                match body {
                    SetExpr::SetOperation { left, right, .. } => bodies.extend([&**left, &**right]),
                    SetExpr::Values(_) => self.0 += 1,
                    _ => {}
                }
            }
            ControlFlow::Continue(())
        }
    }

    let Some(query) = insert.source.as_deref() else {
        return false;
    };
    let mut body = &*query.body;
    while let SetExpr::Query(inner) = body {
        body = &inner.body;
    }
    let mut count = ValuesCount(0);
    let _ = query.visit(&mut count);
    count.0 > usize::from(matches!(body, SetExpr::Values(_)))
}

/// `condition` for new rows, whose JSON is not yet spelled as the table will give it back.
fn with_stored_json(condition: Expr, table: &DFSchema) -> Result<Expr> {
    let is_json = |column: &Column| {
        let field = table.qualified_field_from_column(column);
        field.is_ok_and(|(_, field)| field.extension_type_name() == Some(ARROW_JSON_EXT_NAME))
    };
    let condition = condition.transform_up(|part| {
        Ok(match part.try_as_col().is_some_and(is_json) {
            true => {
                let cast = Cast::new_from_field(Box::new(part), Arc::new(json::field("")));
                Transformed::yes(Expr::Cast(cast))
            }
            false => Transformed::no(part),
        })
    });
    Ok(condition?.data)
}

async fn plan_plain(state: &SessionState, insert: Insert) -> Result<DmlStatement> {
    match plan_with_datafusion(state, Statement::Insert(insert)).await? {
        LogicalPlan::Dml(load) => Ok(load),
        other => internal_err!("an INSERT was planned as {}", other.display()),
    }
}

/// Plans the query on its own, and matches its columns to the table's. Returns the new ones too.
async fn plan_with_names(
    state: &SessionState,
    mut insert: Insert,
    clauses: &LoadClauses,
) -> Result<(DmlStatement, Vec<FieldRef>)> {
    let listed = std::mem::take(&mut insert.columns);
    // Given rows that are sure to fit, DataFusion finds the table and checks the other clauses.
    let stand_in = all_rows_of(&insert.table)?;
    let Some(query) = insert.source.replace(stand_in) else {
        return plan_err!("this INSERT needs a query or VALUES");
    };
    let mut load = plan_plain(state, insert).await?;
    let rows = plan_with_datafusion(state, Statement::Query(query)).await?;
    if matches!(rows, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_)) {
        return plan_err!("an INSERT takes a query that changes nothing");
    }

    let (table, given) = (load.target.schema(), rows.schema());
    let own_names = given.fields().iter().map(|field| field.name().clone());
    let names: Vec<String> = if clauses.by_name {
        own_names.collect()
    } else if listed.is_empty() {
        let stored = table.fields().iter().map(|field| field.name().clone());
        stored.chain(own_names.skip(table.fields().len())).collect()
    } else {
        let names = listed.iter().map(|name| column_name(state, name));
        names.collect::<Result<_>>()?
    };
    let (wanted, found) = (names.len(), given.fields().len());
    if wanted != found {
        return plan_err!("this INSERT has {wanted} columns, and its query gives {found}");
    }

    let (mut values, mut new_names) = (vec![None; table.fields().len()], vec![]);
    for (name, (qualifier, field)) in names.into_iter().zip(given.iter()) {
        let value = Expr::Column(Column::from((qualifier, field)));
        let stored = table.column_with_name(&name);
        match stored.and_then(|(at, column)| Some((values.get_mut(at)?, column))) {
            Some((slot @ None, column)) => {
                check_struct_fields(field.data_type(), column)?;
                *slot = Some(value.cast_to(column.data_type(), given)?.alias(name));
            }
            None if !clauses.evolves_schema => {
                return plan_err!(
                    "the table has no column \"{name}\"; leave it out, or add it with INSERT \
                     {SCHEMA_EVOLUTION}"
                );
            }
            None if !new_names.contains(&name) => {
                values.push(Some(value.alias(&name)));
                new_names.push(name);
            }
            _ => return plan_err!("column \"{name}\" is given twice"),
        }
    }
    for (value, column) in values.iter_mut().zip(table.fields()) {
        if value.is_none() {
            let default = load.target.get_column_default(column.name()).cloned();
            let default = default.unwrap_or_else(|| lit(ScalarValue::Null));
            let default = default.cast_to(column.data_type(), &DFSchema::empty())?;
            *value = Some(default.alias(column.name()));
        }
    }
    let rows = LogicalPlanBuilder::from(rows).project(values.into_iter().flatten())?;
    load.input = Arc::new(rows.build()?);
    let new_columns = new_columns(state, &load.input, &new_names)?;
    Ok((load, new_columns))
}

/// `SELECT * FROM table`, put together as syntax.
fn all_rows_of(table: &TableObject) -> Result<Box<Query>> {
    let mut query = Parser::new(&GenericDialect)
        .try_with_sql("SELECT * FROM t")?
        .parse_query()?;
    if let TableObject::TableName(table) = table
        && let SetExpr::Select(select) = &mut *query.body
        && let Some(from) = select.from.first_mut()
        && let ast::TableFactor::Table { name, .. } = &mut from.relation
    {
        name.clone_from(table);
    }
    Ok(query)
}

fn column_name(state: &SessionState, name: &ast::ObjectName) -> Result<String> {
    let folds_case = state.config_options().sql_parser.enable_ident_normalization;
    let column = match name.0.as_slice() {
        [only] => only.as_ident().cloned(),
        _ => None,
    };
    column
        .map(|column| IdentNormalizer::new(folds_case).normalize(column))
        .ok_or_else(|| plan_datafusion_err!("{name} is not the name of a column"))
}

/// The condition is evaluated for the new rows and again for the stored ones, so it may depend on
/// nothing but the row.
fn plan_condition(state: &SessionState, condition: ast::Expr, table: &DFSchema) -> Result<Expr> {
    let refusal = || {
        plan_err!(
            "the condition of REPLACE WHERE cannot have a subquery, an aggregate, a window \
             function, unnest, an unbound parameter or a volatile function"
        )
    };
    let has_subquery = ast::visit_expressions(&condition, |part| match part {
        ast::Expr::Subquery(_) | ast::Expr::InSubquery { .. } | ast::Expr::Exists { .. } => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    });
    if has_subquery.is_break() {
        return refusal();
    }
    let condition = ExprWithAlias {
        expr: condition,
        alias: None,
    };
    let condition = state.create_logical_expr_from_sql_expr(condition, table)?;
    let needs_other_rows = condition.exists(|part| {
        Ok(matches!(
            part,
            Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Unnest(_)
        ))
    })?;
    if needs_other_rows || !can_push_down(&condition) {
        return refusal();
    }
    match condition.get_type(table)? {
        DataType::Boolean | DataType::Null => Ok(unnormalize_col(condition)),
        other => plan_err!("the condition of REPLACE WHERE is of type {other}, not a boolean"),
    }
}
