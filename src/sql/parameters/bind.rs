//! Replaces the placeholders of a syntax tree.

use std::ops::ControlFlow;

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    Expr, GroupByExpr, Ident, OrderByKind, Query, Select, SelectItem, SetExpr, SetOperator,
    SetQuantifier, Value, VisitMut, VisitorMut, visit_expressions,
};

use super::Parameters;
use crate::sql::limits;

/// For a source other than `VALUES`, which is planned once for each set.
const MAX_REPEATED_QUERIES: usize = 500;

/// Does nothing unless the statement is run with parameters. `tree` must be within the limits on
/// depth.
pub(in crate::sql) fn bind(state: &SessionState, tree: &mut impl VisitMut) -> Result<()> {
    let Some(parameters) = Parameters::of(state) else {
        return Ok(());
    };
    bind_set(&parameters, (parameters.sets.len() == 1).then_some(0), tree)
}

/// Makes the `source` of an `INSERT` give its rows for each set of parameters.
pub(in crate::sql) fn repeat_rows(state: &SessionState, source: &mut Query) -> Result<()> {
    let Some(parameters) = Parameters::of(state).filter(|found| found.sets.len() > 1) else {
        return Ok(());
    };
    limits::check_tree(source)?;
    let sets = 0..parameters.sets.len();
    let has_clauses =
        source.with.is_some() || source.order_by.is_some() || source.limit_clause.is_some();
    if let (SetExpr::Values(values), false) = (&mut *source.body, has_clauses) {
        let template = std::mem::take(&mut values.rows);
        for set in sets {
            let mut rows = template.clone();
            bind_set(&parameters, Some(set), &mut rows)?;
            values.rows.extend(rows);
        }
        return Ok(());
    }
    if sets.len() > MAX_REPEATED_QUERIES {
        return plan_err!(
            "INSERT .. SELECT takes at most {MAX_REPEATED_QUERIES} sets of parameters; INSERT .. VALUES takes any number"
        );
    }
    let mut union = None;
    for set in sets {
        let mut query = Box::new(source.clone());
        bind_set(&parameters, Some(set), &mut query)?;
        let right = Box::new(SetExpr::Query(query));
        union = Some(match union {
            None => right,
            Some(left) => Box::new(SetExpr::SetOperation {
                left,
                op: SetOperator::Union,
                set_quantifier: SetQuantifier::All,
                right,
            }),
        });
    }
    if let Some(body) = union {
        (source.with, source.order_by, source.limit_clause) = (None, None, None);
        source.pipe_operators.clear();
        source.body = body;
    }
    Ok(())
}

fn bind_set(parameters: &Parameters, set: Option<usize>, tree: &mut impl VisitMut) -> Result<()> {
    match tree.visit(&mut Binder { parameters, set }) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(error) => Err(error),
    }
}

struct Binder<'a> {
    parameters: &'a Parameters,
    /// `None` outside the rows of an `INSERT` that has several sets.
    set: Option<usize>,
}

fn placeholder(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(value) => match &value.value {
            Value::Placeholder(name) => Some(name),
            _ => None,
        },
        _ => None,
    }
}

/// A number there would be read as the position of a column, and a name would be a constant.
fn refuse_as_key<'a>(
    clause: &str,
    mut keys: impl Iterator<Item = &'a Expr>,
) -> ControlFlow<DataFusionError> {
    match keys.find_map(placeholder) {
        Some(name) => ControlFlow::Break(plan_datafusion_err!(
            "{clause} {name}: a parameter is a value, and cannot choose a column"
        )),
        None => ControlFlow::Continue(()),
    }
}

impl VisitorMut for Binder<'_> {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        match query.order_by.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(keys)) => {
                refuse_as_key("ORDER BY", keys.iter().map(|key| &key.expr))
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        if let GroupByExpr::Expressions(keys, _) = &select.group_by {
            refuse_as_key("GROUP BY", keys.iter())?;
        }
        // DataFusion would name the column after the value, and refuse two that are equal.
        for item in &mut select.projection {
            let find = |part: &Expr| match placeholder(part) {
                Some(_) => ControlFlow::Break(()),
                None => ControlFlow::Continue(()),
            };
            if let SelectItem::UnnamedExpr(expr) = &*item
                && visit_expressions(expr, find).is_break()
            {
                *item = SelectItem::ExprWithAlias {
                    alias: Ident::with_quote('"', expr.to_string().replace('.', "_")),
                    expr: expr.clone(),
                };
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        let Some(name) = placeholder(expr) else {
            return ControlFlow::Continue(());
        };
        let bound = match self.set {
            Some(set) => self.parameters.syntax(name, set),
            None => plan_err!("with several sets of parameters, {name} must be in the new rows"),
        };
        *expr = bound.map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
        ControlFlow::Continue(())
    }
}
