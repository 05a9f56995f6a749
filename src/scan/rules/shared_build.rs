//! Has a hash join build one table for all partitions, when its probe side is much the larger.
//!
//! DataFusion 54 does so only for a build side below a fixed size. Above it, both sides are
//! repartitioned, which copies every row of the large one, and the join's filter has to look in
//! each partition's table.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::{ConfigOptions, OptimizerOptions};
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};

use super::Plan;

/// The build side becomes one batch, and a `Utf8` column of that holds at most 2 GiB.
const MAX_BUILD_ROWS: f64 = 2e6;
const MAX_BUILD_BYTES: f64 = 128e6;

#[derive(Debug)]
pub(super) struct SharedBuild;

impl PhysicalOptimizerRule for SharedBuild {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        if !has_default_thresholds(config) {
            return Ok(plan);
        }
        let shared = plan.transform_up(|node| match node.downcast_ref::<HashJoinExec>() {
            Some(join) if should_share(join, config)? => {
                let join = join
                    .builder()
                    .with_partition_mode(PartitionMode::CollectLeft);
                join.build_exec().map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        })?;
        Ok(shared.data)
    }

    fn name(&self) -> &str {
        "lance_shared_build"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Whoever has set a threshold, as Ballista does, gets what they asked for.
pub(super) fn has_default_thresholds(config: &ConfigOptions) -> bool {
    let thresholds = |options: &OptimizerOptions| {
        (
            options.hash_join_single_partition_threshold,
            options.hash_join_single_partition_threshold_rows,
        )
    };
    thresholds(&config.optimizer) == thresholds(&OptimizerOptions::default())
}

fn should_share(join: &HashJoinExec, config: &ConfigOptions) -> Result<bool> {
    if *join.partition_mode() != PartitionMode::Partitioned {
        return Ok(false);
    }
    let value = |estimate: Precision<usize>| estimate.get_value().map(|value| *value as f64);
    let build = join.left().partition_statistics(None)?;
    let probe = join.right().partition_statistics(None)?;
    let (Some(build_rows), Some(probe_rows)) = (value(build.num_rows), value(probe.num_rows))
    else {
        return Ok(false);
    };
    let build_bytes = value(build.total_byte_size)
        .or_else(|| Some(build_rows * fixed_width(&join.left().schema())? as f64));
    Ok(build_bytes.is_some_and(|bytes| is_better(build_rows, bytes, probe_rows, config)))
}

/// The bytes that joining batches copies for each row, if that does not depend on the values.
fn fixed_width(schema: &Schema) -> Option<usize> {
    let widths = (schema.fields().iter()).map(|field| match field.data_type() {
        DataType::Boolean => Some(1),
        DataType::Utf8View | DataType::BinaryView => Some(16),
        other => other.primitive_width(),
    });
    widths.sum()
}

/// One thread builds the table, so that has to cost less than a partition's share of the probe side.
pub(super) fn is_better(
    build_rows: f64,
    build_bytes: f64,
    probe_rows: f64,
    config: &ConfigOptions,
) -> bool {
    let (optimizer, partitions) = (&config.optimizer, config.execution.target_partitions);
    let is_small = build_rows <= MAX_BUILD_ROWS && build_bytes <= MAX_BUILD_BYTES;
    !optimizer.repartition_joins
        || partitions <= 1
        || (is_small && build_rows < optimizer.hash_join_single_partition_threshold_rows as f64)
        || (is_small && build_rows * partitions as f64 <= probe_rows)
}
