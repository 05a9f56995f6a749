//! Writes rows so that each fragment holds one partition and one bucket.
//!
//! Every input is grouped and buffered on a task of its own. Then each partition is written from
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
use super::context::{RowIds, WriteContext};
use super::rolling::{PartitionId, RollingFileWriter};
use super::streams::run_all;

const MAX_WRITERS: usize = 16;

/// Consecutive fragments of one partition.
enum Segment {
    /// Written while the input was read.
    Written(Vec<Fragment>),
    /// Still to be written from these groups, each as (input, group).
    Buffered(Vec<(usize, usize)>),
}

pub(super) async fn write_partitioned(
    context: &Arc<WriteContext>,
    inputs: Vec<SendableRecordBatchStream>,
    row_ids: RowIds,
) -> Result<Vec<Fragment>> {
    let count = inputs.len();
    let readers = inputs
        .into_iter()
        .map(|input| FanoutWriter::new(context, count, row_ids).read(input));
    let mut buffers = run_all(readers).await?;
    let segments = Arc::new(plan_segments(
        &mut buffers,
        context.target.settings().max_partitions,
    )?);
    let (buffers, next) = (Arc::new(buffers), Arc::new(AtomicUsize::new(0)));
    let writers = context
        .task
        .session_config()
        .target_partitions()
        .clamp(1, MAX_WRITERS);
    let written = run_all((0..writers).map(|_| {
        let (buffers, segments, next) = (
            Arc::clone(&buffers),
            Arc::clone(&segments),
            Arc::clone(&next),
        );
        let (mut writer, context) = (
            RollingFileWriter::new(context, writers),
            Arc::clone(context),
        );
        async move {
            loop {
                let position = next.fetch_add(1, Ordering::Relaxed);
                let groups = match segments.get(position) {
                    None => return writer.finish().await,
                    Some(Segment::Written(_)) => continue,
                    Some(Segment::Buffered(groups)) => groups,
                };
                for &(input, group) in groups {
                    let partition =
                        PartitionId::of(&context, &buffers[input].keys[group], position);
                    buffers[input]
                        .write(&buffers[input].groups[group], partition, &mut writer)
                        .await?;
                }
            }
        }
    }));
    let written = written.await?.into_iter().flatten();
    let mut fragments: Vec<_> = written
        .map(|(partition, fragment)| (partition.group, fragment))
        .collect();
    for (position, segment) in segments.iter().enumerate() {
        if let Segment::Written(written) = segment {
            fragments.extend(written.iter().map(|fragment| (position, fragment.clone())));
        }
    }
    fragments.sort_by_key(|(position, _)| *position);
    Ok(fragments
        .into_iter()
        .map(|(_, fragment)| fragment)
        .collect())
}

/// Orders the groups by the first appearance of their key, then by input.
fn plan_segments(buffers: &mut [PartitionBuffer], max_partitions: usize) -> Result<Vec<Segment>> {
    let mut positions: HashMap<&[ScalarValue], usize> = HashMap::new();
    let mut by_key: Vec<Vec<Segment>> = vec![];
    for (input, PartitionBuffer { keys, groups, .. }) in buffers.iter_mut().enumerate() {
        for (number, (key, group)) in keys.iter().zip(groups).enumerate() {
            let position = *positions.entry(key).or_insert(by_key.len());
            by_key.resize_with(positions.len(), Vec::new);
            let segments = &mut by_key[position];
            if !group.written.is_empty() {
                segments.push(Segment::Written(std::mem::take(&mut group.written)));
            }
            match segments.last_mut() {
                _ if group.unwritten_rows == 0 => {}
                Some(Segment::Buffered(earlier)) => earlier.push((input, number)),
                _ => segments.push(Segment::Buffered(vec![(input, number)])),
            }
        }
    }
    if by_key.len() > max_partitions {
        return Err(too_many_partitions(max_partitions));
    }
    Ok(by_key.into_iter().flatten().collect())
}
