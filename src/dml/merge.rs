//! Plans MERGE INTO as one join. Each row of the join takes the first clause that applies to it.
//!
//! DataFusion plans every expression, as the select list of a query over what that expression may
//! see: both tables, the source alone, or the target alone.

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion::common::{
    Column, ExprSchema, Result, ScalarValue, TableReference, internal_err, not_impl_err, plan_err,
};
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Case, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, cast, lit};
use datafusion::sql::sqlparser::ast::{
    self, Ident, JoinConstraint, JoinOperator, Merge, MergeAction, MergeClause, MergeClauseKind,
    MergeInsertKind, SelectItem, SetExpr, Statement, TableFactor, TableWithJoins,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

use super::load_clauses::{SCHEMA_EVOLUTION, has};
use super::merge_evolution::{AddedColumns, source_values};
use super::merge_keys::join_keys;
use super::rewrite::{column_of, lance_provider, system_columns, with_addresses};
use super::sink::Sink;
use super::statement::{assigned_columns, column_names, plan_with_datafusion};
use crate::LanceTableProvider;
use crate::physical_plan::{ADDS_ROW, APPLIES, Effects, KEY_PREFIX, Selection};
use crate::transaction::can_rewrite_columns;
use crate::writer::blob_placeholder;

const IN_SOURCE: &str = "change.in_source";
const CLAUSE: &str = "change.clause";
/// The column that the parser puts in place of the star of `UPDATE SET *` and `INSERT *`.
const EVERY_COLUMN: &str = "*";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Both,
    SourceOnly,
    TargetOnly,
}

struct Clause {
    side: Side,
    condition: Option<Expr>,
    /// `None` for DELETE.
    values: Option<Vec<(String, Expr)>>,
}

struct Planner<'a> {
    state: &'a SessionState,
    merge: &'a Merge,
    statement: &'static str,
    target: LogicalPlan,
    source: LogicalPlan,
    provider: LanceTableProvider,
}

/// `sql::clauses` has refused the parts of the syntax that are not read here. `statement` is what
/// the user wrote, for messages.
pub(super) async fn plan_merge(
    state: &SessionState,
    merge: Merge,
    statement: &'static str,
) -> Result<LogicalPlan> {
    if merge.clauses.is_empty() {
        return plan_err!("MERGE needs at least one WHEN clause");
    }
    let (_, target) = select(state, vec![], &merge.table, None).await?;
    let (_, source) = select(state, vec![], &merge.source, None).await?;
    let (name, provider) = target_table(&target, statement)?;
    let planner = Planner {
        state,
        merge: &merge,
        statement,
        target,
        source,
        provider,
    };
    let mut clauses = vec![];
    for clause in &merge.clauses {
        clauses.push(planner.clause(clause).await?);
    }
    let on = planner
        .expressions(Side::Both, vec![(*merge.on).clone()])
        .await?;
    let updates = clauses
        .iter()
        .filter(|clause| clause.side != Side::SourceOnly);
    let updates: Vec<_> = updates
        .filter_map(|clause| clause.values.as_ref())
        .collect();
    let assigned = updates
        .iter()
        .flat_map(|values| values.iter().map(|(name, _)| name.clone()));
    let assigned = Vec::from_iter(assigned);
    let values = clauses
        .iter()
        .flat_map(|clause| clause.values.iter().flatten());
    let added = AddedColumns::among(values, planner.columns());
    let mut effects = Effects {
        new_columns: vec![],
        name: statement,
        inserts: clauses.iter().any(|clause| clause.side == Side::SourceOnly),
        // A commit that adds columns changes no value in place.
        omits_kept: added.names().is_empty()
            && can_rewrite_columns(planner.provider.table().opened(), &assigned),
        updates: (!updates.is_empty()).then_some(assigned),
    };
    let (keys, source_keys) = join_keys(&on, planner.target.schema(), planner.source.schema());
    let selection = Selection {
        keys,
        by_keys_only: clauses.iter().all(|clause| clause.side != Side::TargetOnly),
        ..Selection::default()
    };
    let query = planner.query(on, &clauses, source_keys, &effects, &added)?;
    effects.new_columns = added.fields(state, &query, &planner.source)?;
    Sink::plan(name, planner.provider, effects, selection, query)
}

fn target_table(
    plan: &LogicalPlan,
    statement: &str,
) -> Result<(TableReference, LanceTableProvider)> {
    let found = match plan {
        LogicalPlan::SubqueryAlias(named) => return target_table(&named.input, statement),
        LogicalPlan::TableScan(scan) => {
            lance_provider(&scan.source).map(|p| (scan.table_name.clone(), p))
        }
        _ => None,
    };
    found.map_or_else(
        || plan_err!("the target of {statement} must be a Lance table"),
        Ok,
    )
}

impl Planner<'_> {
    async fn clause(&self, clause: &MergeClause) -> Result<Clause> {
        let side = match clause.clause_kind {
            MergeClauseKind::Matched => Side::Both,
            MergeClauseKind::NotMatched | MergeClauseKind::NotMatchedByTarget => Side::SourceOnly,
            MergeClauseKind::NotMatchedBySource => Side::TargetOnly,
        };
        let condition = self
            .expressions(side, Vec::from_iter(clause.predicate.clone()))
            .await?
            .pop();
        let table = &self.merge.table;
        let values = match (&clause.action, side) {
            (MergeAction::Delete { .. }, Side::Both | Side::TargetOnly) => None,
            (MergeAction::Update(update), Side::Both | Side::TargetOnly) => {
                let names = assigned_columns(self.state, table, &update.assignments)?;
                let values = update
                    .assignments
                    .iter()
                    .map(|assignment| assignment.value.clone());
                Some(self.values(side, names, Some(values.collect())).await?)
            }
            (MergeAction::Insert(insert), Side::SourceOnly) => {
                let mut names = column_names(self.state, table, insert.columns.iter().collect())?;
                if names.is_empty() {
                    names = self
                        .columns()
                        .iter()
                        .map(|field| field.name().clone())
                        .collect();
                }
                let values = match &insert.kind {
                    MergeInsertKind::Row => None,
                    MergeInsertKind::Values(values) => match &values.rows[..] {
                        [row] => Some(row.content.clone()),
                        _ => return plan_err!("the INSERT of a MERGE takes one row of values"),
                    },
                };
                Some(self.values(side, names, values).await?)
            }
            _ => return not_impl_err!("MERGE cannot run this clause: {clause}"),
        };
        Ok(Clause {
            side,
            condition,
            values,
        })
    }

    /// Pairs `names` with `values`. For `INSERT ROW`, which has none, the source's columns are used.
    async fn values(
        &self,
        side: Side,
        names: Vec<String>,
        values: Option<Vec<ast::Expr>>,
    ) -> Result<Vec<(String, Expr)>> {
        let is_column = |name: &str| self.columns().iter().any(|field| field.name() == name);
        let evolves = has(&self.merge.optimizer_hints, SCHEMA_EVOLUTION);
        if names == [EVERY_COLUMN] && !is_column(EVERY_COLUMN) && side != Side::TargetOnly {
            if evolves {
                return source_values(&self.source, self.columns());
            }
            let named = |field: &FieldRef| {
                Ok((field.name().clone(), column_of(&self.source, field.name())?))
            };
            return self.columns().iter().map(named).collect();
        }
        let may_set = |name: &str| is_column(name) || evolves && name != EVERY_COLUMN;
        if let Some(unknown) = names.iter().find(|name| !may_set(name)) {
            return plan_err!(
                "the target of {} has no column \"{unknown}\"",
                self.statement
            );
        }
        let values = match values {
            Some(values) => self.expressions(side, values).await?,
            None => self
                .source
                .schema()
                .columns()
                .into_iter()
                .map(Expr::Column)
                .collect(),
        };
        if names.len() != values.len() {
            return plan_err!(
                "the INSERT of this MERGE has {} columns and {} values",
                names.len(),
                values.len()
            );
        }
        Ok(names.into_iter().zip(values).collect())
    }

    async fn expressions(&self, side: Side, expressions: Vec<ast::Expr>) -> Result<Vec<Expr>> {
        if expressions.is_empty() {
            return Ok(vec![]);
        }
        let (target, source) = (
            self.target.schema().columns(),
            self.source.schema().columns(),
        );
        let (from, joined, columns) = match side {
            Side::Both => (
                &self.merge.table,
                Some(&self.merge.source),
                [target, source].concat(),
            ),
            Side::SourceOnly => (&self.merge.source, None, source),
            Side::TargetOnly => (&self.merge.table, None, target),
        };
        let (expressions, input) = select(self.state, expressions, from, joined).await?;
        if input.schema().columns() != columns {
            return plan_err!(
                "the clauses of {} cannot use aggregates, window functions or unnest",
                self.statement
            );
        }
        Ok(expressions)
    }

    fn columns(&self) -> &[FieldRef] {
        self.provider.table().schema().fields()
    }

    /// The source column that every clause which writes a row copies to `field`, as in an upsert.
    /// The stored values then need not be read. Its cast must not fail, since it runs on all rows.
    fn copied_column(&self, field: &FieldRef, clauses: &[Clause]) -> Option<Expr> {
        let written = clauses.iter().filter_map(|clause| clause.values.as_ref());
        let mut values = written.map(|values| value_of(values, field.name()));
        let first = values.next()??;
        let source = self.source.schema().field_from_column(first.try_as_col()?);
        let (from, to) = (source.ok()?.data_type(), field.data_type());
        let always_casts = from == to || (from.is_string() && to.is_string());
        (always_casts && values.all(|value| value == Some(first))).then(|| first.clone())
    }

    fn query(
        &self,
        on: Vec<Expr>,
        clauses: &[Clause],
        keys: Vec<Expr>,
        effects: &Effects,
        added: &AddedColumns,
    ) -> Result<LogicalPlan> {
        let target = with_addresses(&self.target, &self.provider)?;
        let identity = system_columns(&self.provider)
            .iter()
            .map(|name| column_of(&target, name));
        let identity = identity.collect::<Result<Vec<_>>>()?;
        let in_target = column_of(&target, lance_core::ROW_ADDR)?.is_not_null();
        let has = |side| clauses.iter().any(|clause| clause.side == side);
        let join_type = match (has(Side::TargetOnly), has(Side::SourceOnly)) {
            (false, false) => JoinType::Inner,
            (true, false) => JoinType::Left,
            (false, true) => JoinType::Right,
            (true, true) => JoinType::Full,
        };
        let (joined, source) = (
            LogicalPlanBuilder::from(target.clone()),
            self.source.clone(),
        );
        let (joined, in_source) = if join_type == JoinType::Inner {
            // As a filter, the condition may hold subqueries and order the joins of the source.
            let on = conjunction(on).unwrap_or(lit(true));
            (joined.cross_join(source)?.filter(on)?, lit(true))
        } else {
            let source = with_column(source, lit(true).alias(IN_SOURCE))?.build()?;
            let in_source = Expr::Column(Column::new_unqualified(IN_SOURCE)).is_not_null();
            (joined.join_on(source, join_type, on)?, in_source)
        };
        let joined = joined.build()?;

        // Nested, so that a condition is evaluated only for the rows that its clause is about.
        let first_of = |side| {
            let numbered = clauses
                .iter()
                .zip(0_u32..)
                .filter(|(clause, _)| clause.side == side);
            let arms = numbered.map(|(it, n)| (it.condition.clone().unwrap_or(lit(true)), lit(n)));
            case(None, arms.collect(), lit(ScalarValue::UInt32(None)))
        };
        let sides = vec![
            (in_target.clone().and(in_source), first_of(Side::Both)),
            (in_target, first_of(Side::TargetOnly)),
        ];
        let chosen = with_column(
            joined,
            case(None, sides, first_of(Side::SourceOnly)).alias(CLAUSE),
        )?;
        let number = Expr::Column(Column::new_unqualified(CLAUSE));

        let mut outputs = vec![];
        let adding = || {
            clauses
                .iter()
                .zip(0_u32..)
                .filter_map(|(clause, n)| Some((clause.values.as_ref()?, n)))
        };
        if adding().next().is_some() {
            for field in self.columns() {
                if let Some(column) = self.copied_column(field, clauses) {
                    outputs.push(cast(column, field.data_type().clone()).alias(field.name()));
                    continue;
                }
                let arms = adding().filter_map(|(values, n)| {
                    let value = value_of(values, field.name())?;
                    Some((lit(n), cast(value.clone(), field.data_type().clone())))
                });
                // A column that is not set keeps its value, which for a new row is NULL.
                let is_set = effects.updates.iter().any(|set| set.contains(field.name()));
                let (arms, is_omitted) = (Vec::from_iter(arms), effects.omits_kept && !is_set);
                if is_omitted && arms.is_empty() && (field.is_nullable() || !effects.inserts) {
                    continue;
                }
                let kept = match blob_placeholder(self.provider.table().opened(), field)? {
                    _ if is_omitted => lit(ScalarValue::try_new_null(field.data_type())?),
                    Some(null) if !is_set => null,
                    _ => column_of(&target, field.name())?,
                };
                outputs.push(case(Some(number.clone()), arms, kept).alias(field.name()));
            }
            for name in added.names() {
                let arms = adding()
                    .filter_map(|(values, n)| Some((lit(n), value_of(values, &name)?.clone())));
                let value = case(Some(number.clone()), arms.collect(), lit(ScalarValue::Null));
                outputs.push(value.alias(name));
            }
            outputs.push(
                number
                    .clone()
                    .in_list(adding().map(|(_, n)| lit(n)).collect(), false)
                    .alias(ADDS_ROW),
            );
        }
        outputs.extend(
            identity
                .into_iter()
                .zip(system_columns(&self.provider))
                .map(|(id, name)| id.alias(*name)),
        );
        // Rows that no clause applies to stay, since the statement depends on them too.
        outputs.push(number.is_not_null().alias(APPLIES));
        let keys = keys.into_iter().enumerate();
        outputs.extend(keys.map(|(n, key)| key.alias(format!("{KEY_PREFIX}{n}"))));
        chosen.project(outputs)?.build()
    }
}

fn value_of<'a>(values: &'a [(String, Expr)], column: &str) -> Option<&'a Expr> {
    let (_, value) = values.iter().find(|(name, _)| name == column)?;
    Some(value)
}

fn case(subject: Option<Expr>, arms: Vec<(Expr, Expr)>, otherwise: Expr) -> Expr {
    if arms.is_empty() {
        return otherwise;
    }
    let arms = arms
        .into_iter()
        .map(|(when, then)| (Box::new(when), Box::new(then)));
    Expr::Case(Case::new(
        subject.map(Box::new),
        arms.collect(),
        Some(Box::new(otherwise)),
    ))
}

fn with_column(plan: LogicalPlan, column: Expr) -> Result<LogicalPlanBuilder> {
    let columns = plan.schema().columns().into_iter().map(Expr::Column);
    LogicalPlanBuilder::from(plan).project(Vec::from_iter(columns.chain([column])))
}

/// Plans `SELECT expressions FROM from [CROSS JOIN joined]`, and returns the planned expressions
/// and what they are computed from. The query is put together as syntax, never as text.
pub(super) async fn select(
    state: &SessionState,
    expressions: Vec<ast::Expr>,
    from: &TableFactor,
    joined: Option<&TableFactor>,
) -> Result<(Vec<Expr>, LogicalPlan)> {
    let mut query = Parser::new(&GenericDialect)
        .try_with_sql("SELECT 1")?
        .parse_query()?;
    let SetExpr::Select(body) = &mut *query.body else {
        return internal_err!("a SELECT did not parse as one");
    };
    if !expressions.is_empty() {
        let named = expressions
            .into_iter()
            .zip(1..)
            .map(|(expr, n)| SelectItem::ExprWithAlias {
                expr,
                alias: Ident::with_quote('"', format!("change.{n}")),
            });
        body.projection = named.collect();
    }
    let join = joined.map(|relation| ast::Join {
        relation: relation.clone(),
        global: false,
        join_operator: JoinOperator::CrossJoin(JoinConstraint::None),
    });
    body.from = vec![TableWithJoins {
        relation: from.clone(),
        joins: Vec::from_iter(join),
    }];
    match plan_with_datafusion(state, Statement::Query(query)).await? {
        LogicalPlan::Projection(planned) => {
            let expressions = planned.expr.into_iter().map(Expr::unalias).collect();
            Ok((expressions, Arc::unwrap_or_clone(planned.input)))
        }
        _ => not_impl_err!("MERGE cannot use {from} in this way"),
    }
}
