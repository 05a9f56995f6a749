//! Keeps projections above mark joins, which subqueries under OR and in select lists become.
//!
//! `try_pushdown_through_join` of DataFusion 54 assumes that a join returns the columns of both
//! sides, and looks for the mark in the right side. It leaves alone a join that has a projection
//! of its own, so each mark join gets one, of all its columns.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Debug)]
pub(super) struct ProjectMarkJoins;

impl PhysicalOptimizerRule for ProjectMarkJoins {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let rewritten = plan.transform_up(|node| {
            Ok(match with_own_projection(&node)? {
                Some(join) => Transformed::yes(join),
                None => Transformed::no(node),
            })
        });
        Ok(rewritten?.data)
    }

    fn name(&self) -> &str {
        "lance_project_mark_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn with_own_projection(node: &Plan) -> Result<Option<Plan>> {
    let is_mark = |kind: &JoinType| matches!(kind, JoinType::LeftMark | JoinType::RightMark);
    let all = || Some(Vec::from_iter(0..node.schema().fields().len()));
    if let Some(join) = node.downcast_ref::<HashJoinExec>()
        && is_mark(join.join_type())
        && !join.contains_projection()
    {
        return Ok(Some(Arc::new(join.with_projection(all())?)));
    }
    if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>()
        && is_mark(join.join_type())
        && !join.contains_projection()
    {
        return Ok(Some(Arc::new(join.with_projection(all())?)));
    }
    Ok(None)
}
