//! The clauses of a query and of a `SELECT`.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::common::{not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::sql::sqlparser::ast::{
    Cte, Expr, ExprWithAliasAndOrderBy, GroupByExpr, Ident, LimitClause, NamedWindowDefinition,
    NamedWindowExpr, OrderBy, OrderByExpr, OrderByKind, OrderByOptions, PipeOperator, Query,
    ReplaceSelectElement, Select, SelectFlavor, SelectInto, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, SetOperator, SetQuantifier, Values, Visit, Visitor,
    WildcardAdditionalOptions, WindowSpec, WindowType, With, visit_relations,
};

use super::refuse;
use super::table::{check_alias, check_joins};

pub(super) fn check_query(query: &mut Query) -> Result<()> {
    let Query {
        with,
        body,
        order_by,
        limit_clause,
        fetch: _,
        locks,
        for_clause,
        settings,
        format_clause,
        pipe_operators,
    } = query;
    refuse(&[
        (!locks.is_empty(), "FOR UPDATE or FOR SHARE"),
        (for_clause.is_some(), "FOR XML, FOR JSON or FOR BROWSE"),
        (settings.is_some(), "SETTINGS"),
        (format_clause.is_some(), "FORMAT after a query"),
    ])?;
    match limit_clause {
        None
        | Some(LimitClause::LimitOffset {
            limit: _,
            offset: _,
            limit_by: _,
        })
        | Some(LimitClause::OffsetCommaLimit {
            offset: _,
            limit: _,
        }) => {}
    }
    with.iter().try_for_each(check_with)?;
    check_body(body)?;
    if let Some(order_by) = order_by {
        check_order_by(order_by, body)?;
    }
    pipe_operators.iter_mut().try_for_each(check_pipe_operator)
}

fn check_with(with: &With) -> Result<()> {
    let With {
        with_token: _,
        recursive,
        cte_tables,
    } = with;
    for cte in cte_tables {
        let Cte {
            alias,
            query,
            from,
            materialized: _,
            closing_paren_token: _,
        } = cte;
        check_alias(alias)?;
        refuse(&[(from.is_some(), "FROM after a query of WITH")])?;
        if *recursive {
            check_recursive(&alias.name, query)?;
        }
    }
    Ok(())
}

/// `SqlToRel::recursive_cte` plans the two sides of the union, and nothing around them.
fn check_recursive(name: &Ident, query: &Query) -> Result<()> {
    let SetExpr::SetOperation {
        left: _,
        op: SetOperator::Union,
        set_quantifier,
        right,
    } = &*query.body
    else {
        return Ok(());
    };
    let by_name = matches!(
        set_quantifier,
        SetQuantifier::ByName | SetQuantifier::AllByName | SetQuantifier::DistinctByName
    );
    let recursion = visit_relations(right, |table| {
        match table.0.last().and_then(|part| part.as_ident()) {
            Some(table) if table.value.eq_ignore_ascii_case(&name.value) => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        }
    });
    let around = |clause: &str| format!("{clause} around a UNION in WITH RECURSIVE");
    refuse(&[
        (query.with.is_some(), &around("WITH")),
        (query.limit_clause.is_some(), &around("LIMIT or OFFSET")),
        (query.fetch.is_some(), &around("FETCH")),
        (!query.pipe_operators.is_empty(), &around("a pipe operator")),
        (by_name && recursion.is_break(), "a recursive UNION BY NAME"),
    ])
}

/// A chain of set operations is as deep as it is long, so it is walked in a loop.
fn check_body(body: &SetExpr) -> Result<()> {
    let mut parts = vec![(body, false)];
    while let Some((part, is_operand)) = parts.pop() {
        match part {
            SetExpr::SetOperation {
                left,
                op: _,
                set_quantifier: _,
                right,
            } => parts.extend([(&**left, true), (&**right, true)]),
            SetExpr::Select(select) => refuse(&[(
                is_operand && select.into.is_some(),
                "SELECT INTO in a set operation",
            )])?,
            SetExpr::Values(Values {
                explicit_row: _,
                value_keyword: _,
                rows: _,
            })
            | SetExpr::Query(_)
            | SetExpr::Insert(_)
            | SetExpr::Update(_)
            | SetExpr::Delete(_)
            | SetExpr::Merge(_)
            | SetExpr::Table(_) => {}
        }
    }
    Ok(())
}

fn check_order_by(order_by: &OrderBy, body: &SetExpr) -> Result<()> {
    let OrderBy {
        kind,
        interpolate: _,
    } = order_by;
    match kind {
        OrderByKind::All(_) => refuse(&[(
            !matches!(body, SetExpr::Select(_)),
            "ORDER BY ALL after anything but a plain SELECT",
        )]),
        OrderByKind::Expressions(keys) => keys.iter().try_for_each(|key| {
            let OrderByExpr {
                expr,
                options:
                    OrderByOptions {
                        asc: _,
                        nulls_first: _,
                    },
                with_fill: _,
            } = key;
            refuse(&[(names_window(expr), "a named window in ORDER BY")])
        }),
    }
}

fn check_pipe_operator(operator: &mut PipeOperator) -> Result<()> {
    match operator {
        PipeOperator::Select { exprs } | PipeOperator::Extend { exprs } => {
            for item in exprs {
                refuse(&[(names_window(item), "a named window in a pipe operator")])?;
                check_item(item)?;
            }
            Ok(())
        }
        PipeOperator::Aggregate {
            full_table_exprs,
            group_by_expr,
        } => {
            let is_ordered = (full_table_exprs.iter().chain(group_by_expr.iter())).any(
                |ExprWithAliasAndOrderBy { expr: _, order_by }| {
                    order_by.asc.is_some() || order_by.nulls_first.is_some()
                },
            );
            refuse(&[(is_ordered, "ASC, DESC or NULLS in |> AGGREGATE")])
        }
        PipeOperator::Limit { expr: _, offset: _ }
        | PipeOperator::Where { expr: _ }
        | PipeOperator::OrderBy { exprs: _ }
        | PipeOperator::As { alias: _ }
        | PipeOperator::Join(_)
        | PipeOperator::Union {
            set_quantifier: _,
            queries: _,
        }
        | PipeOperator::Intersect {
            set_quantifier: _,
            queries: _,
        }
        | PipeOperator::Except {
            set_quantifier: _,
            queries: _,
        } => Ok(()),
        // DataFusion plans none of these, whatever their fields.
        PipeOperator::Set { .. }
        | PipeOperator::Drop { .. }
        | PipeOperator::TableSample { .. }
        | PipeOperator::Rename { .. }
        | PipeOperator::Call { .. }
        | PipeOperator::Pivot { .. }
        | PipeOperator::Unpivot { .. } => Ok(()),
    }
}

pub(super) fn check_select(select: &mut Select) -> Result<()> {
    let Select {
        select_token: _,
        optimizer_hints: _,
        distinct: _,
        select_modifiers,
        top: _,
        top_before_distinct: _,
        projection,
        exclude,
        // DataFusion's tables are in memory, so they are always temporary and unlogged.
        into:
            None
            | Some(SelectInto {
                temporary: _,
                unlogged: _,
                table: _,
                name: _,
            }),
        from,
        lateral_views: _,
        prewhere,
        selection: _,
        connect_by,
        group_by,
        cluster_by: _,
        distribute_by: _,
        sort_by: _,
        having,
        named_window,
        qualify,
        window_before_qualify: _,
        value_table_mode,
        flavor,
    } = select;
    // The others are MySQL's hints.
    let counts_rows = (select_modifiers.as_ref()).is_some_and(|given| given.sql_calc_found_rows);
    refuse(&[
        (counts_rows, "SQL_CALC_FOUND_ROWS"),
        (exclude.is_some(), "EXCLUDE after the select list"),
        (prewhere.is_some(), "PREWHERE"),
        (!connect_by.is_empty(), "CONNECT BY or START WITH"),
        (value_table_mode.is_some(), "SELECT AS STRUCT or AS VALUE"),
        (names_window(having), "a named window in HAVING"),
        (names_window(qualify), "a named window in QUALIFY"),
    ])?;
    let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = group_by;
    if let Some(modifier) = modifiers.first() {
        return not_impl_err!(
            "{modifier} after the keys of GROUP BY is not supported; write GROUP BY ROLLUP (..), CUBE (..) or GROUPING SETS (..)"
        );
    }
    from.iter().for_each(check_joins);
    crate::sql::functions::check_bare_queries(from)?;
    for NamedWindowDefinition(_, window) in named_window.iter() {
        match window {
            NamedWindowExpr::WindowSpec(window) => check_window(window)?,
            NamedWindowExpr::NamedWindow(_) => {}
        }
    }
    // `FROM t` alone means `SELECT * FROM t`. DataFusion would give rows without columns.
    if matches!(flavor, SelectFlavor::FromFirstNoSelect) && projection.is_empty() {
        projection.push(SelectItem::Wildcard(WildcardAdditionalOptions::default()));
    }
    projection.iter_mut().try_for_each(check_item)
}

pub(super) fn check_window(window: &WindowSpec) -> Result<()> {
    let WindowSpec {
        window_name,
        partition_by: _,
        order_by: _,
        window_frame: _,
    } = window;
    match window_name {
        Some(name) => not_impl_err!(
            "a window that builds on the window {name} is not supported; write OVER {name} without parentheses, or spell the window out"
        ),
        None => Ok(()),
    }
}

fn check_item(item: &mut SelectItem) -> Result<()> {
    let (table, options) = match item {
        SelectItem::Wildcard(options) => (Vec::new(), options),
        SelectItem::QualifiedWildcard(
            SelectItemQualifiedWildcardKind::ObjectName(table),
            options,
        ) => {
            let parts = table.0.iter().filter_map(|part| part.as_ident());
            (parts.cloned().collect(), options)
        }
        SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::Expr(_), _)
        | SelectItem::UnnamedExpr(_)
        | SelectItem::ExprWithAlias { expr: _, alias: _ }
        | SelectItem::ExprWithAliases {
            expr: _,
            aliases: _,
        } => return Ok(()),
    };
    let WildcardAdditionalOptions {
        wildcard_token: _,
        opt_ilike,
        opt_exclude: _,
        opt_except: _,
        opt_replace,
        opt_rename: _,
        opt_alias: _,
    } = options;
    refuse(&[(opt_ilike.is_some(), "ILIKE after *")])?;
    let Some(replace) = opt_replace else {
        return Ok(());
    };

    // `replace_columns` skips an item that names no column, and takes the first of two that name
    // one. So a second item `c AS c` changes nothing, but fails if there is no column `c`.
    let (mut names, mut probes) = (HashSet::new(), Vec::new());
    for ReplaceSelectElement {
        expr: _,
        column_name,
        as_keyword: _,
    } in replace.items.iter().map(|item| &**item)
    {
        if !names.insert(&column_name.value) {
            return plan_err!("REPLACE names the column {column_name} twice");
        }
        let column = Ident::with_quote('"', &column_name.value);
        let expr = match table.is_empty() {
            true => Expr::Identifier(column),
            false => Expr::CompoundIdentifier(table.iter().cloned().chain([column]).collect()),
        };
        probes.push(Box::new(ReplaceSelectElement {
            expr,
            column_name: column_name.clone(),
            as_keyword: true,
        }));
    }
    replace.items.extend(probes);
    Ok(())
}

/// Whether `node` has `OVER name` outside its subqueries. DataFusion resolves such names in the
/// select list only, and elsewhere plans the call as a plain aggregate.
fn names_window(node: &impl Visit) -> bool {
    struct Finder {
        subqueries: usize,
    }

    impl Visitor for Finder {
        type Break = ();

        fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            self.subqueries += 1;
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            self.subqueries -= 1;
            ControlFlow::Continue(())
        }

        fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            match expr {
                Expr::Function(call)
                    if self.subqueries == 0
                        && matches!(call.over, Some(WindowType::NamedWindow(_))) =>
                {
                    ControlFlow::Break(())
                }
                _ => ControlFlow::Continue(()),
            }
        }
    }

    node.visit(&mut Finder { subqueries: 0 }).is_break()
}
