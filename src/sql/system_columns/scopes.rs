//! Finds the tables whose system columns each part of a statement names.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::catalog::TableProvider;
use datafusion::common::{TableReference, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    Expr, FromTable, Ident, JoinConstraint, JoinOperator, Query, Select, SetExpr, Statement,
    TableAlias, TableFactor, TableWithJoins, Visit, VisitMut, Visitor, VisitorMut,
};
use datafusion::sql::sqlparser::tokenizer::{Location, Span};

use super::{name_of, wildcards};
use crate::LanceTableProvider;
use crate::sql::{expressions, functions};
use crate::table::SystemColumn;

/// A system column, and the table that it is qualified by.
type Mention = (Option<String>, SystemColumn);

/// Collects mentions. One in a subquery counts only if it is qualified, and so may be correlated.
struct Mentions<'a> {
    state: &'a SessionState,
    depth: usize,
    found: Vec<Mention>,
    has_any: bool,
}

impl<'a> Mentions<'a> {
    fn of(state: &'a SessionState, tree: &impl Visit) -> Self {
        let mut mentions = Self {
            state,
            depth: 0,
            found: Vec::new(),
            has_any: false,
        };
        let _ = tree.visit(&mut mentions);
        mentions
    }

    fn note(&mut self, table: Option<&Ident>, column: &Ident) {
        if let Some(column) = system_column(self.state, column) {
            self.has_any = true;
            let table = table.map(|table| expressions::name(self.state, table.clone()));
            if table.is_some() || self.depth == 0 {
                self.found.push((table, column));
            }
        }
    }
}

impl Visitor for Mentions<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
        let constraints = select.from.iter().flat_map(constraints);
        constraints
            .flat_map(using)
            .for_each(|column| self.note(None, column));
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            Expr::Identifier(column) => self.note(None, column),
            Expr::CompoundIdentifier(parts) => {
                if let [.., table, column] = parts.as_slice() {
                    self.note(Some(table), column);
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

pub(super) fn system_column(state: &SessionState, ident: &Ident) -> Option<SystemColumn> {
    let name = ident.value.starts_with('_').then(|| ident.clone())?;
    SystemColumn::named(&expressions::name(state, name))
}

pub(super) fn names_any(state: &SessionState, tree: &impl Visit) -> bool {
    Mentions::of(state, tree).has_any
}

/// The columns that each table needs, by the span of its name. Takes them out of each `*`.
pub(super) fn resolve(
    state: &SessionState,
    tables: &HashMap<TableReference, LanceTableProvider>,
    tree: &mut impl VisitMut,
) -> Result<HashMap<Span, Vec<SystemColumn>>> {
    let mut resolver = Resolver {
        state,
        tables,
        ctes: Vec::new(),
        wanted: HashMap::new(),
    };
    match tree.visit(&mut resolver) {
        ControlFlow::Continue(()) => Ok(resolver.wanted),
        ControlFlow::Break(error) => Err(error),
    }
}

/// One table, function or subquery of a `FROM` clause.
pub(super) struct Relation {
    /// What its columns are qualified by.
    pub(super) name: Option<Ident>,
    pub(super) added: Vec<SystemColumn>,
}

/// The `WITH` clause of a query that is being visited.
struct Ctes {
    names: Vec<String>,
    is_recursive: bool,
    /// How many of the query's subqueries have been visited. Its CTEs come first.
    visited: usize,
}

struct Resolver<'a> {
    state: &'a SessionState,
    tables: &'a HashMap<TableReference, LanceTableProvider>,
    ctes: Vec<Ctes>,
    wanted: HashMap<Span, Vec<SystemColumn>>,
}

impl Resolver<'_> {
    fn is_cte(&self, table: &TableReference) -> bool {
        let mut visible = self.ctes.iter().flat_map(|with| {
            let count = with.visited + usize::from(with.is_recursive);
            with.names.iter().take(count)
        });
        table.schema().is_none() && visible.any(|name| name == table.table())
    }

    /// Whether `relation` can give `column`, and does not have it already.
    fn offers(&self, relation: &TableFactor, column: SystemColumn) -> bool {
        let normalize = |ident| expressions::name(self.state, ident);
        let TableFactor::Table {
            name, args: None, ..
        } = relation
        else {
            return functions::searched_table(relation, &normalize).is_some();
        };
        let name = expressions::table_name(self.state, name.clone()).ok();
        let table = name.filter(|name| !self.is_cte(name));
        let table = table.and_then(|name| self.tables.get(&name));
        table.is_some_and(|table| table.schema().index_of(column.name()).is_err())
    }

    /// Adds the relations of `factor` to `all`, each with those of `mentions` that it can give.
    fn add(&mut self, factor: &mut TableFactor, mentions: &[Mention], all: &mut Vec<Relation>) {
        let alias = match factor {
            TableFactor::NestedJoin {
                table_with_joins,
                alias: None,
            } => return self.add_joined(table_with_joins, mentions, all),
            TableFactor::Table { alias, .. }
            | TableFactor::Function { alias, .. }
            | TableFactor::Derived { alias, .. }
            | TableFactor::NestedJoin { alias, .. }
            | TableFactor::UNNEST { alias, .. } => alias.clone(),
            _ => None,
        };
        let own = name_of(factor).cloned();
        let renames = alias.as_ref().is_some_and(|it| !it.columns.is_empty());
        let name = alias.map(|alias| alias.name).or(own);
        let folded = name.clone().map(|name| expressions::name(self.state, name));
        let is_mentioned = |column: &SystemColumn| {
            (mentions.iter())
                .any(|(table, it)| it == column && (table.is_none() || *table == folded))
        };
        let mut added = Vec::new();
        if !renames {
            let mentioned = SystemColumn::ALL.into_iter().filter(is_mentioned);
            added.extend(mentioned.filter(|column| self.offers(factor, *column)));
        }
        if let Some(own) = name_of(factor).filter(|_| !added.is_empty()) {
            // Not every name has a span of its own, so each gets one that no text has.
            let place = Location::new(u64::MAX, self.wanted.len() as u64);
            own.span = Span::new(place, place);
            self.wanted.insert(own.span, added.clone());
        }
        // DataFusion gives the columns of its own functions a qualifier that cannot be written.
        let is_nameless = matches!(
            factor,
            TableFactor::Table {
                args: Some(_),
                alias: None,
                ..
            }
        ) && !functions::is_call(factor);
        let name = name.filter(|_| !is_nameless);
        all.push(Relation { name, added });
    }

    fn add_joined(
        &mut self,
        from: &mut TableWithJoins,
        mentions: &[Mention],
        all: &mut Vec<Relation>,
    ) {
        self.add(&mut from.relation, mentions, all);
        for join in &mut from.joins {
            self.add(&mut join.relation, mentions, all);
        }
    }

    fn select(&mut self, select: &mut Select, mut mentions: Vec<Mention>) -> Result<()> {
        mentions.extend(Mentions::of(self.state, select).found);
        let mut relations = Vec::new();
        for from in &mut select.from {
            self.add_joined(from, &mentions, &mut relations);
        }
        let Some(column) = relations.iter().find_map(|it| it.added.first()) else {
            return Ok(());
        };
        let is_natural = |constraint: &JoinConstraint| *constraint == JoinConstraint::Natural;
        if select.from.iter().flat_map(constraints).any(is_natural) {
            let name = column.name();
            return plan_err!("{name} cannot be used with NATURAL JOIN; write USING");
        }
        wildcards::hide(self.state, select, &relations);
        Ok(())
    }

    fn query(&mut self, query: &mut Query) -> Result<()> {
        let with = query.with.as_ref();
        let names = with.iter().flat_map(|with| &with.cte_tables);
        let names = names.map(|cte| expressions::name(self.state, cte.alias.name.clone()));
        let names: Vec<_> = names.collect();
        // The body sees all of the CTEs. They are visited afterwards, and see those before them.
        self.ctes.push(Ctes {
            visited: names.len(),
            is_recursive: with.is_some_and(|with| with.recursive),
            names,
        });
        let mut in_order_by = match *query.body {
            SetExpr::Select(_) => Mentions::of(self.state, &query.order_by).found,
            _ => Vec::new(),
        };
        let mut bodies = vec![&mut *query.body];
        while let Some(body) = bodies.pop() {
            match body {
                SetExpr::Select(select) => self.select(select, std::mem::take(&mut in_order_by))?,
                SetExpr::SetOperation { left, right, .. } => {
                    bodies.extend([&mut **left, &mut **right]);
                }
                _ => {}
            }
        }
        if let Some(own) = self.ctes.last_mut() {
            own.visited = 0;
        }
        Ok(())
    }

    fn change(&mut self, statement: &mut Statement) {
        use Statement::{Delete, Merge, Update};
        if !matches!(statement, Delete(_) | Merge(_) | Update(_)) {
            return;
        }
        let (mentions, mut all) = (Mentions::of(self.state, statement).found, Vec::new());
        match statement {
            Update(update) => {
                use datafusion::sql::sqlparser::ast::UpdateTableFromKind::{AfterSet, BeforeSet};
                self.add_joined(&mut update.table, &mentions, &mut all);
                if let Some(AfterSet(others) | BeforeSet(others)) = &mut update.from {
                    for other in others {
                        self.add_joined(other, &mentions, &mut all);
                    }
                }
            }
            Merge(merge) => {
                self.add(&mut merge.table, &mentions, &mut all);
                self.add(&mut merge.source, &mentions, &mut all);
            }
            Delete(delete) => {
                let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) =
                    &mut delete.from;
                let Some(target) = from.first_mut().map(|from| &mut from.relation) else {
                    return;
                };
                self.add(target, &mentions, &mut all);
                // The table of a DELETE reaches the planners only if it has an alias.
                if let Some(Relation {
                    name: Some(name), ..
                }) = all.pop().filter(|target| !target.added.is_empty())
                    && let TableFactor::Table { alias, .. } = target
                {
                    alias.get_or_insert(TableAlias {
                        explicit: true,
                        name,
                        columns: Vec::new(),
                        at: None,
                    });
                }
            }
            _ => {}
        }
    }
}

impl VisitorMut for Resolver<'_> {
    type Break = DataFusionError;

    fn pre_visit_statement(&mut self, statement: &mut Statement) -> ControlFlow<Self::Break> {
        self.change(statement);
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        self.query(query)
            .map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Self::Break> {
        self.ctes.pop();
        if let Some(outer) = self.ctes.last_mut() {
            outer.visited += 1;
        }
        ControlFlow::Continue(())
    }
}

/// The operators of the joins in `from`, nested ones included.
pub(super) fn operators(from: &TableWithJoins) -> Vec<&JoinOperator> {
    let mut all: Vec<_> = from.joins.iter().map(|join| &join.join_operator).collect();
    for factor in (from.joins.iter().map(|join| &join.relation)).chain([&from.relation]) {
        if let TableFactor::NestedJoin {
            table_with_joins, ..
        } = factor
        {
            all.extend(operators(table_with_joins));
        }
    }
    all
}

pub(super) fn constraints(from: &TableWithJoins) -> impl Iterator<Item = &JoinConstraint> {
    use JoinOperator::*;
    (operators(from).into_iter()).filter_map(|operator| match operator {
        Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on)
        | FullOuter(on) | CrossJoin(on) | LeftSemi(on) | RightSemi(on) | LeftAnti(on)
        | RightAnti(on) => Some(on),
        // DataFusion refuses the others.
        _ => None,
    })
}

/// The columns of a `USING` clause.
pub(super) fn using(constraint: &JoinConstraint) -> impl Iterator<Item = &Ident> {
    let names = match constraint {
        JoinConstraint::Using(names) => names.as_slice(),
        _ => &[],
    };
    names.iter().filter_map(|name| name.0.last()?.as_ident())
}
