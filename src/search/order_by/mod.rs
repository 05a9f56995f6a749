//! Turns `ORDER BY array_distance(v, q) LIMIT k` into a search.
//!
//! The sort and the projections below it stay. Only their input is replaced, by a [`NearestExec`]
//! that gives the few rows which can be among the first `k`. So DataFusion still computes the
//! distances that it sorts by and returns, breaks ties and raises errors.
//!
//! This is a physical rule because by then parameters have their values, a scalar subquery is an
//! expression, and the settings are those of the execution and not of `PREPARE`.

mod candidates;
mod equality;
mod exec;
mod key;
mod rows;

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

pub(super) use self::equality::RefuseVectorEquality;
use self::exec::NearestExec;
use self::key::DistanceKey;
use self::rows::{TableRows, replace_columns};
use super::MAX_K;
use super::read::system_column;
use crate::table::SystemColumn;

type Plan = Arc<dyn ExecutionPlan>;

/// Runs first, while the plan has no repartitions and a sort is one node.
#[derive(Debug)]
pub(super) struct OrderByDistance;

impl PhysicalOptimizerRule for OrderByDistance {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(|node| {
            let Some(sort) = node.downcast_ref::<SortExec>() else {
                return Ok(Transformed::no(node));
            };
            let Some(k) = sort.fetch().filter(|k| (1..=MAX_K).contains(k)) else {
                return Ok(Transformed::no(node));
            };
            let first = sort.expr().first();
            let top = TopK {
                k,
                options: first.options,
                config,
            };
            match top.search(sort.input(), &first.expr)? {
                Some(input) => node.with_new_children(vec![input]).map(Transformed::yes),
                None => Ok(Transformed::no(node)),
            }
        })
        .data()
    }

    fn name(&self) -> &str {
        "lance_order_by_distance"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

struct TopK<'a> {
    k: usize,
    options: SortOptions,
    config: &'a ConfigOptions,
}

impl TopK<'_> {
    /// `plan` with a search in place of its table, if `key` is a distance to that table's vectors.
    fn search(&self, plan: &Plan, key: &Arc<dyn PhysicalExpr>) -> Result<Option<Plan>> {
        if let Some(rows) = TableRows::of(plan) {
            return match DistanceKey::of(key, self.options, &rows) {
                Some(key) => self.nearest(&rows, key),
                None => Ok(None),
            };
        }
        let Some(projection) = plan.downcast_ref::<ProjectionExec>() else {
            return Ok(None);
        };
        let key = replace_columns(key, |at| Arc::clone(&projection.expr()[at].expr))?;
        let input = self.search(projection.input(), &key)?;
        let rebuilt = input.map(|input| Arc::clone(plan).with_new_children(vec![input]));
        rebuilt.transpose()
    }

    fn nearest(&self, rows: &TableRows<'_>, key: DistanceKey) -> Result<Option<Plan>> {
        let index = key.matching_index(rows.scan);
        let input = match index {
            Some(_) if rows.is_whole_table() => None,
            Some(_) => Some(vec![system_column(SystemColumn::RowId)]),
            // A plan with our node would run on the client, which would read every vector.
            None if is_on_cluster(self.config) => return Ok(None),
            None => Some(vec![
                key.column.clone(),
                system_column(SystemColumn::RowAddress),
            ]),
        };
        let input = input.map(|columns| rows.with_columns(&columns, self.config));
        let node = NearestExec::new(rows, key, self.k, index, input.transpose()?);
        Ok(Some(Arc::new(node)))
    }
}

fn is_on_cluster(config: &ConfigOptions) -> bool {
    (config.extensions.iter()).any(|(prefix, _)| prefix == "ballista")
}
