//! Writes rows so that each fragment holds one partition and one bucket.
//!
//! Every input is grouped on a task of its own and held back. Then each partition is written from
//! all the inputs at once. So however the rows are interleaved, the open files are limited in
//! number, and only a large partition gets more fragments than its rows need.

mod fanout;
mod grouping;
mod open_writers;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::{Result, ScalarValue};
use datafusion::execution::SendableRecordBatchStream;
use lance_table::format::Fragment;

use self::fanout::{FanoutWriter, PartitionBuffer};
use self::grouping::too_many_partitions;
use super::fragment_writer::{FragmentWriter, RowIds, run_all};
use super::rolling::{Label, RollingFileWriter};

const MAX_WRITERS: usize = 16;

/// What goes next in the table.
enum Step {
    Written(Vec<Fragment>),
    /// Groups of one key, as (input, group).
    Write(Vec<(usize, usize)>),
}

pub(super) async fn stage_partitioned(
    stage: &Arc<FragmentWriter>,
    inputs: Vec<SendableRecordBatchStream>,
    row_ids: RowIds,
) -> Result<Vec<Fragment>> {
    let count = inputs.len();
    let holders = inputs
        .into_iter()
        .map(|input| FanoutWriter::new(stage, count, row_ids).read(input));
    let mut held = run_all(holders).await?;
    let steps = Arc::new(plan_steps(
        &mut held,
        stage.target.settings().max_partitions,
    )?);
    let (held, next) = (Arc::new(held), Arc::new(AtomicUsize::new(0)));
    let writers = stage
        .context
        .session_config()
        .target_partitions()
        .clamp(1, MAX_WRITERS);
    let written = run_all((0..writers).map(|_| {
        let (held, steps, next) = (Arc::clone(&held), Arc::clone(&steps), Arc::clone(&next));
        let (mut cutter, stage) = (RollingFileWriter::new(stage, writers), Arc::clone(stage));
        async move {
            loop {
                let position = next.fetch_add(1, Ordering::Relaxed);
                let groups = match steps.get(position) {
                    None => return cutter.finish().await,
                    Some(Step::Written(_)) => continue,
                    Some(Step::Write(groups)) => groups,
                };
                for &(input, group) in groups {
                    let label = Label::of(&stage, &held[input].keys[group], position);
                    held[input]
                        .write(&held[input].groups[group], label, &mut cutter)
                        .await?;
                }
            }
        }
    }));
    let written = written.await?.into_iter().flatten();
    let mut fragments: Vec<_> = written
        .map(|(label, fragment)| (label.group, fragment))
        .collect();
    for (position, step) in steps.iter().enumerate() {
        if let Step::Written(early) = step {
            fragments.extend(early.iter().map(|fragment| (position, fragment.clone())));
        }
    }
    fragments.sort_by_key(|(position, _)| *position);
    Ok(fragments
        .into_iter()
        .map(|(_, fragment)| fragment)
        .collect())
}

/// Orders the groups by the first appearance of their key, then by input.
fn plan_steps(held: &mut [PartitionBuffer], max_partitions: usize) -> Result<Vec<Step>> {
    let mut positions: HashMap<&[ScalarValue], usize> = HashMap::new();
    let mut by_key: Vec<Vec<Step>> = vec![];
    for (input, PartitionBuffer { keys, groups, .. }) in held.iter_mut().enumerate() {
        for (number, (key, group)) in keys.iter().zip(groups).enumerate() {
            let position = *positions.entry(key).or_insert(by_key.len());
            by_key.resize_with(positions.len(), Vec::new);
            let steps = &mut by_key[position];
            if !group.written.is_empty() {
                steps.push(Step::Written(std::mem::take(&mut group.written)));
            }
            match steps.last_mut() {
                _ if group.unwritten_rows == 0 => {}
                Some(Step::Write(earlier)) => earlier.push((input, number)),
                _ => steps.push(Step::Write(vec![(input, number)])),
            }
        }
    }
    if by_key.len() > max_partitions {
        return Err(too_many_partitions(max_partitions));
    }
    Ok(by_key.into_iter().flatten().collect())
}
