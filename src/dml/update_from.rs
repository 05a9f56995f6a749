//! Plans `UPDATE .. FROM` as the MERGE that it stands for.

use datafusion::common::{Result, not_impl_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    Expr, Join, JoinConstraint, JoinOperator, Merge, MergeAction, MergeClause, MergeClauseKind,
    MergeUpdateExpr, TableFactor, TableWithJoins, Update, UpdateTableFromKind, Value,
};

use super::merge::plan_merge;

pub(super) async fn plan_update_from(state: &SessionState, update: Update) -> Result<LogicalPlan> {
    let Update {
        update_token,
        optimizer_hints,
        // `sql::clauses` has refused a join here.
        table,
        assignments,
        from,
        selection,
        returning,
        output,
        or,
        order_by,
        limit,
    } = update;
    let others = [
        (
            returning.is_some() || output.is_some(),
            "RETURNING or OUTPUT",
        ),
        (or.is_some(), "OR"),
        (!order_by.is_empty() || limit.is_some(), "ORDER BY or LIMIT"),
    ];
    if let Some((_, clause)) = others.iter().find(|(is_present, _)| *is_present) {
        return not_impl_err!("UPDATE with {clause} is not supported");
    }
    let mut tables = from.into_iter().flat_map(|from| match from {
        UpdateTableFromKind::BeforeSet(tables) | UpdateTableFromKind::AfterSet(tables) => tables,
    });
    let Some(mut source) = tables.next() else {
        return not_impl_err!("UPDATE .. FROM needs a table");
    };
    source.joins.extend(tables.map(|table| Join {
        relation: as_one_table(table),
        global: false,
        join_operator: JoinOperator::CrossJoin(JoinConstraint::None),
    }));
    let clause = MergeClause {
        when_token: AttachedToken::empty(),
        clause_kind: MergeClauseKind::Matched,
        predicate: None,
        action: MergeAction::Update(MergeUpdateExpr {
            update_token,
            assignments,
            update_predicate: None,
            delete_predicate: None,
        }),
    };
    let merge = Merge {
        merge_token: AttachedToken::empty(),
        optimizer_hints,
        into: true,
        table: table.relation,
        source: as_one_table(source),
        on: Box::new(selection.unwrap_or_else(|| Expr::value(Value::Boolean(true)))),
        clauses: vec![clause],
        output: None,
    };
    Box::pin(plan_merge(state, merge, "UPDATE .. FROM")).await
}

fn as_one_table(table: TableWithJoins) -> TableFactor {
    match table.joins.is_empty() {
        true => table.relation,
        false => TableFactor::NestedJoin {
            table_with_joins: Box::new(table),
            alias: None,
        },
    }
}
