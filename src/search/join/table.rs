//! A kNN join as a table.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::metadata::ScalarAndMetadata;
use datafusion::common::{Column, ParamValues, internal_err, not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableType,
};
use datafusion::physical_plan::ExecutionPlan;

use super::exec::JoinOutput;
use crate::forward::forward_async;
use crate::scan::can_push_down;
use crate::search::deferred::{marker, split_marker};
use crate::search::table::SearchTable;

#[derive(Debug)]
pub(super) struct JoinTable {
    /// Gives `left_columns` columns, then the queries.
    pub(super) left: LogicalPlan,
    pub(super) left_columns: usize,
    /// The scan of `search`, whose filters are the prefilter.
    pub(super) right: LogicalPlan,
    pub(super) search: SearchTable,
    /// Whether a left row that finds nothing is kept.
    pub(super) is_outer: bool,
    /// The left columns, then those of the search.
    pub(super) schema: SchemaRef,
}

impl JoinTable {
    fn parameters(&self) -> Result<BTreeSet<String>> {
        let left = self.left.get_parameter_names()?.into_iter();
        Ok(left.chain(self.right.get_parameter_names()?).collect())
    }

    /// The filter through which `EXECUTE` reaches the parameters of the two plans.
    pub(super) fn parameter_marker(&self) -> Result<Option<Expr>> {
        let parameters = self.parameters()?.into_iter();
        let parameters: Vec<Expr> = parameters
            .map(|id| Expr::Placeholder(Placeholder::new_with_field(id, None)))
            .collect();
        Ok((!parameters.is_empty()).then(|| marker(parameters)))
    }

    /// The left plan and the prefilter, given the arguments of the parameter marker.
    fn bind(&self, arguments: Vec<Expr>) -> Result<(LogicalPlan, Vec<Expr>)> {
        let (mut left, mut right) = (self.left.clone(), self.right.clone());
        let mut values = HashMap::new();
        for (id, argument) in self.parameters()?.into_iter().zip(arguments) {
            let Expr::Literal(value, metadata) = argument else {
                return plan_err!("parameter {id} was given no value");
            };
            let name: String = id.chars().skip(1).collect();
            values.insert(name, ScalarAndMetadata::new(value, metadata));
        }
        if !values.is_empty() {
            let values = ParamValues::Map(values);
            left = left.replace_params_with_values(&values)?;
            right = right.replace_params_with_values(&values)?;
        }
        match right {
            LogicalPlan::TableScan(scan) => Ok((left, unnormalize_cols(scan.filters))),
            _ => internal_err!("the search of a join is not a scan"),
        }
    }

    async fn plan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let all = || (0..self.schema.fields().len()).collect();
        let projection: Vec<usize> = projection.cloned().unwrap_or_else(all);
        let schema = Arc::new(self.schema.project(&projection)?);
        let (mut from_left, mut from_search, mut columns) = (vec![], vec![], vec![]);
        for at in projection {
            match at.checked_sub(self.left_columns) {
                Some(at) => {
                    columns.push(JoinOutput::Found(from_search.len()));
                    from_search.push(at);
                }
                None => {
                    columns.push(JoinOutput::Left(from_left.len()));
                    from_left.push(at);
                }
            }
        }

        let (parameters, filters) = split_marker(filters);
        let (left, prefilter) = self.bind(parameters)?;
        let fields = left.schema().fields().clone();
        let read = (from_left.iter().copied()).chain(self.left_columns..fields.len());
        let read = Vec::from_iter(read.map(|at| Column::from_name(fields[at].name())));
        let mut left = LogicalPlanBuilder::from(left);
        if let Some(filter) = conjunction(filters) {
            left = left.filter(filter)?;
        }
        let input = plan_input(session, left.project(read)?.build()?).await?;

        // `PREPARE` fixes this table's schema before it knows the types of its parameters.
        for (at, planned) in from_left.iter().zip(input.schema().fields()) {
            let declared = self.schema.field(*at);
            if declared.data_type() != planned.data_type() {
                return plan_err!(
                    "column {} was prepared as {} but holds {}; give it a CAST",
                    declared.name(),
                    declared.data_type(),
                    planned.data_type()
                );
            }
        }
        let node = (self.search).plan_search(session, Some(&from_search), &prefilter);
        let (node, prefilter) = node.await?;
        let join = self.search.join(node, input, prefilter)?;
        Ok(Arc::new(join.with_output(schema, columns, self.is_outer)))
    }
}

/// Plans without the physical optimizer, which will see the whole plan and is not idempotent.
pub(in crate::search) async fn plan_input(
    session: &dyn Session,
    plan: LogicalPlan,
) -> Result<Arc<dyn ExecutionPlan>> {
    let Some(state) = session.as_any().downcast_ref::<SessionState>() else {
        return not_impl_err!("a LATERAL search needs DataFusion's own SessionState");
    };
    let state = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_physical_optimizer_rules(Vec::new())
        .build();
    Session::create_physical_plan(&state, &plan).await
}

impl TableProvider for JoinTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// Like a view, it may read any table.
    fn table_type(&self) -> TableType {
        TableType::View
    }

    /// A condition on the left rows saves their searches.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let is_left = |column: &Column| {
            (self.schema.index_of(&column.name)).is_ok_and(|at| at < self.left_columns)
        };
        let support = filters.iter().map(|filter| {
            match can_push_down(filter) && filter.column_refs().into_iter().all(is_left) {
                true => TableProviderFilterPushDown::Exact,
                false => TableProviderFilterPushDown::Unsupported,
            }
        });
        Ok(support.collect())
    }

    forward_async!(JoinTable::plan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}
