//! Writes a few columns of stored fragments again, from their new values and their old ones.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch, new_null_array};
use arrow::compute::interleave;
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use roaring::RoaringBitmap;

use super::addressed::{AddressedRows, addresses_of, convert_addressed};
use super::context::WriteContext;
use super::convert::Converter;
use super::rolling::{PartitionId, RollingFileWriter};
use crate::stats::ZONE_ROWS;
use crate::table::FragmentSize;
use crate::transaction::ColumnFile;

/// A fragment in which `rows` get new values.
#[derive(Clone)]
pub(crate) struct UpdatedFragment {
    pub(crate) id: u64,
    pub(crate) size: FragmentSize,
    pub(crate) rows: RoaringBitmap,
}

/// `old` has the other live rows of `fragments` in order, with the address as the last column.
pub(super) async fn write_column_files(
    context: &Arc<WriteContext>,
    fragments: Vec<UpdatedFragment>,
    new: &AddressedRows,
    old: SendableRecordBatchStream,
) -> Result<Vec<ColumnFile>> {
    let mut old = OldRows {
        converter: Converter::for_target(&context.target, &old.schema())?,
        batches: old,
        pending: vec![],
    };
    let mut writer = RollingFileWriter::new(context, context.siblings);
    for (group, fragment) in fragments.iter().enumerate() {
        let (first, mut live) = (fragment.id << 32, 0);
        let (end, mut last_row) = (first + u64::from(fragment.size.rows), None);
        for start in (first..end).step_by(ZONE_ROWS as usize) {
            let zone = start..end.min(start + u64::from(ZONE_ROWS));
            let mut parts = old.take(&zone).await?;
            parts.extend(new.zone(start)?);
            live += parts.iter().map(RecordBatch::num_rows).sum::<usize>();
            if parts.is_empty() {
                // Every row is deleted, so a value has to come from another zone.
                let updated = first + u64::from(fragment.rows.min().unwrap_or(0));
                parts.extend(match last_row.take() {
                    Some(row) => Some(row),
                    None => new.zone(updated)?,
                });
            }
            let rows = whole_zone(&parts, &zone)?;
            last_row = Some(rows.slice(rows.num_rows() - 1, 1));
            let values = rows.columns()[..rows.num_columns() - 1].to_vec();
            let values = RecordBatch::try_new(Arc::clone(&context.target.schema), values)?;
            let partition = PartitionId {
                group,
                bucket: None,
            };
            writer.push(partition, values).await?;
        }
        if live as u64 + u64::from(fragment.size.deleted) != end - first {
            return internal_err!("fragment {} did not give all of its rows", fragment.id);
        }
    }
    let written = writer.finish().await?;
    if written.len() != fragments.len() {
        return exec_err!(
            "the new values of one fragment are too large for one file in this store; \
             make the fragments smaller with OPTIMIZE"
        );
    }
    let files = fragments.into_iter().zip(written);
    let files = files.map(|(fragment, (_, mut written))| match written.files.pop() {
        Some(file) => Ok(ColumnFile {
            fragment: fragment.id,
            file,
            rows: fragment.rows,
        }),
        None => internal_err!("no file was written for fragment {}", fragment.id),
    });
    files.collect()
}

struct OldRows {
    batches: SendableRecordBatchStream,
    converter: Converter,
    /// Converted and not yet taken, the next one last.
    pending: Vec<RecordBatch>,
}

impl OldRows {
    /// The next rows, as long as they are in `zone`.
    async fn take(&mut self, zone: &Range<u64>) -> Result<Vec<RecordBatch>> {
        let mut taken = vec![];
        loop {
            let Some(batch) = self.pending.pop() else {
                let Some(batch) = self.batches.try_next().await? else {
                    return Ok(taken);
                };
                self.pending = convert_addressed(&self.converter, &batch, 1)?;
                self.pending.reverse();
                continue;
            };
            let addresses = addresses_of(&batch)?.iter();
            let inside = addresses.take_while(|at| zone.contains(at)).count();
            taken.extend((inside > 0).then(|| batch.slice(0, inside)));
            if inside < batch.num_rows() {
                let rest = batch.slice(inside, batch.num_rows() - inside);
                self.pending.push(rest);
                return Ok(taken);
            }
        }
    }
}

/// One row for each address of `zone`, from `parts`, none of which is empty. A deleted row repeats
/// its neighbour, which leaves the column's bounds and order as they are.
fn whole_zone(parts: &[RecordBatch], zone: &Range<u64>) -> Result<RecordBatch> {
    let mut picks = vec![None; (zone.end - zone.start) as usize];
    for (part, batch) in parts.iter().enumerate() {
        for (row, address) in addresses_of(batch)?.iter().enumerate() {
            if zone.contains(address) {
                picks[(address - zone.start) as usize] = Some((part, row));
            }
        }
    }
    let schema = match parts {
        [] => return internal_err!("a zone has no values"),
        [only] if picks.iter().all(Option::is_some) => return Ok(only.clone()),
        [first, ..] => first.schema(),
    };
    let mut neighbour = picks.iter().flatten().next().copied().unwrap_or((0, 0));
    let repeated = Vec::from_iter(picks.iter().map(|pick| {
        neighbour = pick.unwrap_or(neighbour);
        neighbour
    }));
    let blanked = Vec::from_iter(picks.iter().map(|pick| pick.unwrap_or((parts.len(), 0))));
    let columns = schema.fields().iter().enumerate().map(|(column, field)| {
        let mut arrays: Vec<&dyn Array> = vec![];
        arrays.extend(parts.iter().map(|part| part.column(column).as_ref()));
        if !is_cheaper_as_null(field) {
            return interleave(&arrays, &repeated);
        }
        let null = new_null_array(field.data_type(), 1);
        interleave(&[&arrays[..], &[null.as_ref()]].concat(), &blanked)
    });
    let columns = columns.collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(schema, columns)?)
}

/// A neighbour of these types may be of any size.
fn is_cheaper_as_null(field: &Field) -> bool {
    use DataType::*;
    let varies = matches!(
        field.data_type(),
        Utf8 | LargeUtf8 | Binary | LargeBinary | List(_) | LargeList(_) | Map(..)
    );
    varies && field.is_nullable()
}
