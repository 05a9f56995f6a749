//! Keeps a statement's ORDER BY from being optimised away beneath a write.
//!
//! DataFusion keeps an order only for a node that requires it, and can require it only of columns
//! that reach that node. So the sort keys are carried up as extra columns, which the write drops.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{OrderingRequirements, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{Distribution, ExecutionPlan};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

use crate::writer::{cooperative, ordering};

type Plan = Arc<dyn ExecutionPlan>;

/// For each of a plan's last columns, whether it descends and whether its NULLs come first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct InputOrder(Vec<(bool, bool)>);

impl InputOrder {
    /// If `input` ends in an ORDER BY, adds its keys as last columns.
    pub(crate) fn expose(input: Plan) -> Result<(Plan, Self)> {
        let Some((plan, keys)) = sort_keys(&input)? else {
            return Ok((input, Self::default()));
        };
        let options = keys
            .iter()
            .map(|key| (key.options.descending, key.options.nulls_first));
        let order = Self(options.collect());
        let schema = input.schema();
        let columns = schema.fields().iter().enumerate();
        let columns =
            columns.map(|(index, field)| ProjectionExpr::new(column(&schema, index), field.name()));
        Ok((project_with_keys(columns.collect(), &keys, plan)?, order))
    }

    pub(crate) fn distribution(&self) -> Distribution {
        match self.0.is_empty() {
            true => Distribution::UnspecifiedDistribution,
            false => Distribution::SinglePartition,
        }
    }

    pub(crate) fn requirement(&self, input: &Plan) -> Option<OrderingRequirements> {
        ordering(&input.schema(), &self.keys(input)).map(OrderingRequirements::from)
    }

    /// The positions of the keys in `input`, each with its direction.
    pub(super) fn keys(&self, input: &Plan) -> Vec<(usize, SortOptions)> {
        let columns = input.schema().fields().len();
        let keys = (columns.saturating_sub(self.0.len())..columns).zip(&self.0);
        keys.map(|(index, (down, nulls))| (index, SortOptions::new(*down, *nulls)))
            .collect()
    }

    /// The schema of `input` without the keys.
    pub(crate) fn rows_schema(&self, input: &Plan) -> Result<Schema> {
        let count = input.schema().fields().len().saturating_sub(self.0.len());
        Ok(input.schema().project(&Vec::from_iter(0..count))?)
    }

    /// Runs a partition of `input`, and drops the keys.
    pub(crate) fn execute(
        &self,
        input: &Plan,
        partition: usize,
        context: &Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let rows = input.execute(partition, Arc::clone(context))?;
        let rows = named_as(&input.schema(), rows);
        if self.0.is_empty() {
            return Ok(rows);
        }
        let schema = Arc::new(self.rows_schema(input)?);
        let columns = Vec::from_iter(0..schema.fields().len());
        Ok(cooperative(
            schema,
            rows.map(move |batch| Ok(batch?.project(&columns)?)),
        ))
    }
}

/// A UNION of DataFusion 54 passes on the column names of a VALUES, and a write goes by names.
fn named_as(planned: &SchemaRef, rows: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let given = rows.schema();
    let mut pairs = given.fields().iter().zip(planned.fields());
    if pairs.all(|(given, planned)| given.name() == planned.name()) {
        return rows;
    }
    let pairs = given.fields().iter().zip(planned.fields());
    let fields = pairs.map(|(given, planned)| Field::clone(given).with_name(planned.name()));
    let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
    let renamed = Arc::clone(&schema);
    let rows = rows.map(move |batch| {
        let columns = batch?.columns().to_vec();
        Ok(RecordBatch::try_new(Arc::clone(&renamed), columns)?)
    });
    cooperative(schema, rows)
}

/// The sort that `plan` ends in, as expressions over a plan that has `plan`'s columns first.
fn sort_keys(plan: &Plan) -> Result<Option<(Plan, Vec<PhysicalSortExpr>)>> {
    if let Some(sort) = plan.downcast_ref::<SortExec>() {
        return Ok(Some((Arc::clone(plan), sort.expr().to_vec())));
    }
    if let Some(merge) = plan.downcast_ref::<SortPreservingMergeExec>() {
        return Ok(Some((Arc::clone(plan), merge.expr().to_vec())));
    }
    let projection = plan.downcast_ref::<ProjectionExec>();
    let is_limit = plan.is::<GlobalLimitExec>() || plan.is::<LocalLimitExec>();
    let below = match plan.children()[..] {
        [child] if projection.is_some() || is_limit => sort_keys(child)?,
        _ => None,
    };
    let Some((child, keys)) = below else {
        return Ok(None);
    };
    let Some(projection) = projection else {
        return Ok(Some((
            Arc::clone(plan).with_new_children(vec![child])?,
            keys,
        )));
    };
    let widened = project_with_keys(projection.expr().to_vec(), &keys, child)?;
    let (schema, first) = (widened.schema(), projection.expr().len());
    let keys = (first..)
        .zip(keys)
        .map(|(index, key)| PhysicalSortExpr::new(column(&schema, index), key.options));
    Ok(Some((widened, keys.collect())))
}

fn project_with_keys(
    mut columns: Vec<ProjectionExpr>,
    keys: &[PhysicalSortExpr],
    input: Plan,
) -> Result<Plan> {
    // The dot keeps the name apart from any column of a Lance table.
    let named = keys
        .iter()
        .zip(1..)
        .map(|(key, n)| ProjectionExpr::new(Arc::clone(&key.expr), format!("order.{n}")));
    columns.extend(named);
    Ok(Arc::new(ProjectionExec::try_new(columns, input)?))
}

fn column(schema: &Schema, index: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(schema.field(index).name(), index))
}
