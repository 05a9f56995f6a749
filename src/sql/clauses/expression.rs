//! The clauses of function calls, casts and other expressions.

use datafusion::common::{not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::planner::IdentNormalizer;
use datafusion::sql::sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArgumentList, FunctionArguments, TypedString, WindowType,
};

use super::query::check_window;
use super::refuse;
use crate::sql::types;

/// Calls that DataFusion plans like a scalar function, though no function has that name.
const SPECIAL_FORMS: [&str; 2] = ["unnest", "make_map"];
/// The functions that take an Arrow type as a string.
const ARROW_CASTS: [&str; 2] = ["arrow_cast", "arrow_try_cast"];
/// Aggregates whose result depends on duplicates, and whose accumulators never look at `DISTINCT`.
/// So do all that start with `regr_`.
const KEEP_DUPLICATES: [&str; 5] = [
    "approx_percentile_cont",
    "corr",
    "covar_pop",
    "covar_samp",
    "nth_value",
];

pub(super) fn check_expr(state: &SessionState, expr: &Expr) -> Result<()> {
    match expr {
        Expr::Function(call) => check_call(state, call),
        Expr::Cast {
            kind: _,
            expr: _,
            data_type,
            array: _,
            format: _,
        }
        | Expr::TypedString(TypedString {
            data_type,
            value: _,
            uses_odbc_syntax: _,
        }) => types::check_sql_type(data_type),
        Expr::Trim {
            trim_where: _,
            trim_what: _,
            expr: _,
            trim_characters,
        } => refuse(&[(
            trim_characters.as_ref().is_some_and(|sets| sets.len() > 1),
            "TRIM with more than two arguments",
        )]),
        // DataFusion obeys every part of the other kinds, or refuses them.
        _ => Ok(()),
    }
}

fn check_call(state: &SessionState, call: &Function) -> Result<()> {
    let Function {
        name,
        uses_odbc_syntax: _,
        parameters,
        args,
        filter,
        null_treatment,
        over,
        within_group,
    } = call;
    refuse(&[(
        !matches!(parameters, FunctionArguments::None),
        "a second list of arguments",
    )])?;
    let (is_distinct, args, clauses) = match args {
        FunctionArguments::None => (false, &[][..], &[][..]),
        FunctionArguments::Subquery(_) => {
            return not_impl_err!("{name}(SELECT ..) is not supported");
        }
        FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment,
            args,
            clauses,
        }) => (
            matches!(duplicate_treatment, Some(DuplicateTreatment::Distinct)),
            args.as_slice(),
            clauses.as_slice(),
        ),
    };
    let (mut order_by, mut treats_nulls) = (&[][..], null_treatment.is_some());
    for clause in clauses {
        match clause {
            FunctionArgumentClause::OrderBy(keys) => order_by = keys.as_slice(),
            FunctionArgumentClause::IgnoreOrRespectNulls(_) => treats_nulls = true,
            FunctionArgumentClause::Limit(_)
            | FunctionArgumentClause::OnOverflow(_)
            | FunctionArgumentClause::Having(_)
            | FunctionArgumentClause::Separator(_)
            | FunctionArgumentClause::JsonNullClause(_)
            | FunctionArgumentClause::JsonReturningClause(_) => {}
        }
    }
    if let Some(WindowType::WindowSpec(window)) = over {
        check_window(window)?;
    }

    // The name of a function is folded whatever `enable_ident_normalization` says.
    let name = match name.0.as_slice() {
        [part] if let Some(ident) = part.as_ident() => {
            IdentNormalizer::new(true).normalize(ident.clone())
        }
        _ => name.to_string(),
    };
    let name = name.as_str();
    if ARROW_CASTS.contains(&name)
        && let Some(data_type) = args.get(1)
    {
        check_arrow_type(name, data_type)?;
    }
    let aggregate = state.aggregate_functions().get(name);
    let is_scalar = state.scalar_functions().contains_key(name)
        || state.higher_order_functions().contains_key(name)
        || SPECIAL_FORMS.contains(&name);
    // `first_value` and its kin are both, and with OVER they are window functions.
    let is_window = over.is_some() && state.window_functions().contains_key(name);
    let keeps_duplicates = aggregate.is_some_and(|function| {
        KEEP_DUPLICATES.contains(&function.name()) || function.name().starts_with("regr_")
    });
    // In `quantile_cont(x, 0.5 ORDER BY y)`, DataFusion drops `x`.
    let drops_first = aggregate.is_some_and(|function| function.supports_within_group_clause())
        && matches!((args, order_by), ([first, _, ..], [key, ..])
            if !first.to_string().eq_ignore_ascii_case(&key.expr.to_string()));
    let dropped = [
        (
            is_distinct && (is_scalar || is_window || keeps_duplicates),
            "DISTINCT",
        ),
        (filter.is_some() && (is_scalar || is_window), "FILTER"),
        (is_scalar && !order_by.is_empty(), "ORDER BY"),
        (is_scalar && treats_nulls, "IGNORE NULLS or RESPECT NULLS"),
        (is_scalar && over.is_some(), "OVER"),
        (is_scalar && !within_group.is_empty(), "WITHIN GROUP"),
        (drops_first, "ORDER BY on anything but the first argument"),
    ];
    match dropped.iter().find(|(is_present, _)| *is_present) {
        Some((_, clause)) => not_impl_err!("{clause} is not supported in a call of {name}"),
        None => Ok(()),
    }
}

/// DataFusion computes the argument in some places, and the result could be of any depth.
fn check_arrow_type(function: &str, argument: &FunctionArg) -> Result<()> {
    if let FunctionArg::Unnamed(FunctionArgExpr::Expr(given)) = argument {
        let mut given = given;
        while let Expr::Nested(inner) = given {
            given = inner;
        }
        if let Expr::Value(value) = given
            && let Some(text) = value.value.clone().into_string()
        {
            return types::check_arrow_type(&text);
        }
    }
    plan_err!("{function} requires its second argument to be a non-empty constant string")
}
