//! Writes rows so that each fragment holds one partition and one bucket.
//!
//! Every input is grouped on a task of its own and held back, spilling when it must. Then each
//! partition is written from all the inputs at once. So however the rows are interleaved, few
//! files are open at a time, and a partition gets no more fragments than its rows need.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use arrow::compute::{concat_batches, interleave_record_batch, is_null};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use lance_table::format::Fragment;

use super::cutter::{Cutter, Label};
use super::grouping::{Grouped, Grouper, too_many_partitions};
use super::spool::{Spool, batch_bytes, buffer_size};
use super::stage::{RowIds, Stage, run_all};
use super::types::has_narrow_dictionary;

const MAX_WRITERS: usize = 16;
/// Short runs of one group are joined into batches of about this size.
const GATHERED_ROWS: usize = 8192;
const GATHERED_BYTES: usize = 16 << 20;
/// Below this average length, copying runs row by row is faster than slicing them.
const SHORT_RUN: usize = 24;

/// One input's rows that have not been written yet.
struct Held {
    /// The key of each group, once the input has ended.
    keys: Vec<Vec<ScalarValue>>,
    groups: Vec<Group>,
    /// Each with its average bytes per row.
    batches: Vec<(RecordBatch, usize)>,
    spool: Spool,
    can_join: bool,
}

/// One input's rows of one key. In order: those written, those spilled, those in memory.
#[derive(Default)]
struct Group {
    written: Vec<Fragment>,
    spilled: Vec<Range<u64>>,
    runs: Vec<Run>,
    unwritten_rows: usize,
}

#[derive(Clone, Copy)]
struct Run {
    batch: u32,
    start: u32,
    rows: u32,
}

/// What goes next in the table.
enum Step {
    Written(Vec<Fragment>),
    /// Groups of one key, as (input, group).
    Write(Vec<(usize, usize)>),
}

pub(super) async fn stage_partitioned(
    stage: &Arc<Stage>,
    inputs: Vec<SendableRecordBatchStream>,
    row_ids: RowIds,
) -> Result<Vec<Fragment>> {
    let count = inputs.len();
    let holders = inputs
        .into_iter()
        .map(|input| hold(Arc::clone(stage), input, count, row_ids));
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
        let (mut cutter, stage) = (Cutter::new(stage, writers), Arc::clone(stage));
        async move {
            loop {
                let position = next.fetch_add(1, Ordering::Relaxed);
                let groups = match steps.get(position) {
                    None => return cutter.finish().await,
                    Some(Step::Written(_)) => continue,
                    Some(Step::Write(groups)) => groups,
                };
                for &(input, group) in groups {
                    let label = label(&stage, &held[input].keys[group], position);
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

/// Reads one of `inputs` to its end. Only groups that fill a whole file are written meanwhile.
async fn hold(
    stage: Arc<Stage>,
    mut input: SendableRecordBatchStream,
    inputs: usize,
    row_ids: RowIds,
) -> Result<Held> {
    let (target, settings) = (&stage.target, stage.target.settings());
    let mut cutter = Cutter::new(&stage, inputs);
    let mut grouper = Grouper::new(settings.max_partitions);
    let mut held = Held {
        keys: vec![],
        groups: vec![],
        batches: vec![],
        spool: Spool::new(
            &stage.context,
            buffer_size(settings, &stage.context, inputs),
        ),
        can_join: !target
            .schema
            .fields()
            .iter()
            .any(|field| has_narrow_dictionary(field.data_type())),
    };
    while let Some(batch) = input.try_next().await? {
        let mut keys = target.layout.keys(&batch)?;
        if let (RowIds::Mixed, Some(ids)) = (row_ids, batch.columns().last()) {
            // Lance numbers the new rows of a fragment only after those that keep their ids.
            keys.push(Arc::new(is_null(ids)?));
        }
        let Grouped { batches, runs } = grouper.split(&batch, &keys)?;
        held.groups
            .resize_with(grouper.keys().len(), Group::default);
        let (first, mut bytes) = (held.batches.len(), 2 * runs.len() * size_of::<Run>());
        for batch in batches {
            let size = batch_bytes(&batch);
            bytes += size;
            held.batches
                .push((batch.clone(), size / batch.num_rows().max(1)));
        }
        for run in runs {
            let mut rows = run.rows;
            while !rows.is_empty() {
                let group = &mut held.groups[run.group];
                let taken = rows
                    .len()
                    .min(settings.max_rows_per_file - group.unwritten_rows);
                let (batch, start) = ((first + run.batch) as u32, rows.start as u32);
                group.runs.push(Run {
                    batch,
                    start,
                    rows: taken as u32,
                });
                group.unwritten_rows += taken;
                rows.start += taken;
                if group.unwritten_rows == settings.max_rows_per_file {
                    let full = std::mem::take(group);
                    let label = label(&stage, &grouper.keys()[run.group], run.group);
                    held.write(&full, label, &mut cutter).await?;
                    cutter.cut().await?;
                }
            }
        }
        if !held.spool.try_hold(bytes) {
            held.spill()?;
        }
    }
    for (label, fragment) in cutter.finish().await? {
        held.groups[label.group].written.push(fragment);
    }
    held.keys = grouper.keys().to_vec();
    Ok(held)
}

/// Orders the groups by the first appearance of their key, then by input.
fn plan_steps(held: &mut [Held], max_partitions: usize) -> Result<Vec<Step>> {
    let mut positions: HashMap<&[ScalarValue], usize> = HashMap::new();
    let mut by_key: Vec<Vec<Step>> = vec![];
    for (input, Held { keys, groups, .. }) in held.iter_mut().enumerate() {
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

fn label(stage: &Stage, key: &[ScalarValue], position: usize) -> Label {
    let bucket = match (stage.target.layout.bucket, key.first()) {
        (Some(_), Some(ScalarValue::UInt32(bucket))) => *bucket,
        _ => None,
    };
    Label {
        group: position,
        bucket,
    }
}

impl Held {
    async fn write(&self, group: &Group, label: Label, cutter: &mut Cutter) -> Result<()> {
        for range in &group.spilled {
            for batch in self.spool.read(range)? {
                cutter.push(label, batch).await?;
            }
        }
        let mut runs = group.runs.as_slice();
        while !runs.is_empty() {
            cutter.push(label, self.gather(&mut runs)?).await?;
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        for number in 0..self.groups.len() {
            let runs = std::mem::take(&mut self.groups[number].runs);
            let mut runs = runs.as_slice();
            while !runs.is_empty() {
                let batch = self.gather(&mut runs)?;
                self.groups[number]
                    .spilled
                    .push(self.spool.spill(&[batch])?);
            }
        }
        self.batches.clear();
        self.spool.release();
        Ok(())
    }

    /// Takes one batch off the front of `runs`. A long run is a slice; short ones are joined.
    fn gather(&self, runs: &mut &[Run]) -> Result<RecordBatch> {
        let (mut count, mut rows, mut bytes) = (0, 0, 0);
        for run in *runs {
            let more = run.rows as usize;
            bytes += more * self.batches[run.batch as usize].1;
            if count > 0
                && (!self.can_join || rows + more > GATHERED_ROWS || bytes > GATHERED_BYTES)
            {
                break;
            }
            (count, rows) = (count + 1, rows + more);
        }
        let (taken, rest) = runs.split_at(count);
        *runs = rest;
        let source = |run: &Run| &self.batches[run.batch as usize].0;
        let slice = |run: &Run| source(run).slice(run.start as usize, run.rows as usize);
        Ok(match taken {
            [run] => slice(run),
            [first, ..] if rows >= count * SHORT_RUN => concat_batches(
                source(first).schema_ref(),
                &Vec::from_iter(taken.iter().map(slice)),
            )?,
            _ => {
                let positions = taken.iter().enumerate().flat_map(|(number, run)| {
                    (run.start..run.start + run.rows).map(move |row| (number, row as usize))
                });
                interleave_record_batch(
                    &Vec::from_iter(taken.iter().map(source)),
                    &Vec::from_iter(positions),
                )?
            }
        })
    }
}
