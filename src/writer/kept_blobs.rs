//! Carries blobs over to the rows that UPDATE and MERGE write again.
//!
//! What SQL sees of a blob is not enough for that: the bytes of a blob column do not tell that they
//! are an external object, and a nested blob has no bytes. So the blobs of a column that the
//! statement does not set are taken from the stored row. References stay references and are not
//! fetched; the other blobs are copied. In a column that it does set, a blob keeps its reference if
//! its bytes are the same.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::{cast, filter, interleave, is_not_null};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::{DataFusionError, Result, ScalarValue, plan_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{Expr, lit};
use futures::TryStreamExt;
use lance::Dataset;
use lance_core::ROW_ADDR;
use lance_core::datatypes::Field as LanceField;

use super::convert::convert_column;
use super::stored_blobs::{StoredBlobs, bytes_to_copy, typed};
use super::streams::cooperative;
use crate::table::{holds_blobs, is_reference, write_schema};

/// A batch whose blobs are larger than this is split.
const MAX_BATCH_BYTES: u64 = 64 << 20;

/// What the query of a change gives for a column that it does not set, in place of reading it: NULL
/// if [`KeptBlobs`] fills the column in. `planned` is the table that the query was planned against.
pub(crate) fn blob_placeholder(planned: &Dataset, column: &Field) -> Result<Option<Expr>> {
    if !column_holds_blobs(planned, column.name()) {
        return Ok(None);
    }
    Ok(Some(lit(ScalarValue::try_new_null(column.data_type())?)))
}

fn column_holds_blobs(dataset: &Dataset, name: &str) -> bool {
    let mut fields = dataset.schema().fields.iter();
    fields.any(|field| field.name == name && holds_blobs(field))
}

/// Puts the blobs of the stored rows into the rows of a change, in the form that a writer takes.
pub(crate) struct KeptBlobs {
    stored: StoredBlobs,
    columns: Vec<BlobColumn>,
    address: usize,
    adds_row: Option<usize>,
    schema: SchemaRef,
}

/// Rows of a change.
struct Rows {
    batch: RecordBatch,
    /// NULL, except for stored rows that are written again.
    addresses: UInt64Array,
    /// For each blob column, the values at those addresses.
    stored: Vec<ArrayRef>,
}

struct BlobColumn {
    position: usize,
    stored: LanceField,
    is_assigned: bool,
}

impl KeptBlobs {
    /// For rows of `input`, whose addresses are in `dataset`. `assigned` are the columns that the
    /// statement sets, if it updates rows at all. Column `adds_row` is true for the rows that it
    /// writes; without one, it writes all.
    pub(crate) fn new(
        dataset: &Arc<Dataset>,
        planned: &Dataset,
        input: &Schema,
        assigned: Option<&[String]>,
        adds_row: Option<usize>,
    ) -> Result<Arc<Self>> {
        let (mut fields, mut columns) = (input.fields().to_vec(), vec![]);
        let written = write_schema(dataset.schema());
        for (stored, written) in dataset.schema().fields.iter().zip(written.fields()) {
            let (Some(assigned), Ok(position)) = (assigned, input.index_of(&stored.name)) else {
                continue;
            };
            if !holds_blobs(stored) && column_holds_blobs(planned, &stored.name) {
                // The query has a placeholder for it.
                return plan_err!(
                    "column \"{}\" is no longer a blob column; register the table again",
                    stored.name
                );
            }
            let is_assigned = assigned.contains(&stored.name);
            if stored.is_blob_v2() || (holds_blobs(stored) && !is_assigned) {
                fields[position] = Arc::new(Field::clone(written).with_nullable(true));
                columns.push(BlobColumn {
                    position,
                    stored: stored.clone(),
                    is_assigned,
                });
            }
        }
        Ok(Arc::new(Self {
            stored: StoredBlobs::new(dataset),
            columns,
            address: input.index_of(ROW_ADDR)?,
            adds_row,
            schema: Arc::new(Schema::new(fields)),
        }))
    }

    /// The schema of the rows that [`Self::fill`] gives.
    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub(crate) fn fill(
        self: &Arc<Self>,
        input: SendableRecordBatchStream,
    ) -> SendableRecordBatchStream {
        if self.columns.is_empty() {
            return input;
        }
        let (reader, filler) = (Arc::clone(self), Arc::clone(self));
        let parts = input.and_then(move |batch| {
            let this = Arc::clone(&reader);
            async move {
                let mut parts = vec![];
                this.split(this.read_descriptors(batch).await?, &mut parts);
                let parts = parts.into_iter().map(Ok::<Rows, DataFusionError>);
                Ok(futures::stream::iter(parts))
            }
        });
        let filled = parts.try_flatten().and_then(move |rows| {
            let this = Arc::clone(&filler);
            async move { this.fill_rows(rows).await }
        });
        cooperative(Arc::clone(&self.schema), filled)
    }

    async fn read_descriptors(&self, batch: RecordBatch) -> Result<Rows> {
        let mut addresses =
            typed(batch.column(self.address).as_primitive_opt::<UInt64Type>())?.clone();
        if let Some(column) = self.adds_row {
            let rows = addresses
                .iter()
                .zip(typed(batch.column(column).as_boolean_opt())?);
            addresses = rows
                .map(|(address, adds)| address.filter(|_| adds == Some(true)))
                .collect();
        }
        let (wanted, mut stored) = (Vec::from_iter(addresses.iter().flatten()), vec![]);
        for column in &self.columns {
            stored.push(self.stored.take(&column.stored, &wanted).await?);
        }
        Ok(Rows {
            batch,
            addresses,
            stored,
        })
    }

    /// Halves `rows` until the blobs of each part are small enough to hold at once.
    fn split(&self, rows: Rows, parts: &mut Vec<Rows>) {
        let columns = self.columns.iter().zip(&rows.stored);
        let bytes = columns
            .filter(|(column, _)| !column.is_assigned)
            .map(|(column, values)| bytes_to_copy(&column.stored, values))
            .fold(0, u64::saturating_add);
        let count = rows.batch.num_rows();
        if bytes <= MAX_BATCH_BYTES || count <= 1 {
            return parts.push(rows);
        }
        let mut first = 0;
        for half in [0..count / 2, count / 2..count] {
            let batch = rows.batch.slice(half.start, half.len());
            let addresses = rows.addresses.slice(half.start, half.len());
            let length = half.len() - addresses.null_count();
            let stored = rows.stored.iter().map(|values| values.slice(first, length));
            let stored = stored.collect();
            self.split(
                Rows {
                    batch,
                    addresses,
                    stored,
                },
                parts,
            );
            first += length;
        }
    }

    async fn fill_rows(&self, rows: Rows) -> Result<RecordBatch> {
        let Rows {
            batch,
            addresses,
            stored,
        } = rows;
        let is_stored = is_not_null(&addresses)?;
        let addresses = Vec::from_iter(addresses.iter().flatten());
        let mut arrays = batch.columns().to_vec();
        for (column, stored) in self.columns.iter().zip(stored) {
            let given = batch.column(column.position);
            let filled = self.fill_column(column, given, stored, &is_stored, &addresses);
            arrays[column.position] = filled.await?;
        }
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), arrays)?)
    }

    /// `stored` and `addresses` have one value for each row that `is_stored`.
    async fn fill_column(
        &self,
        column: &BlobColumn,
        given: &ArrayRef,
        stored: ArrayRef,
        is_stored: &BooleanArray,
        addresses: &[u64],
    ) -> Result<ArrayRef> {
        let mut kept: Vec<(usize, usize)> = is_stored.values().set_indices().zip(0..).collect();
        let (mut stored, mut addresses) = (stored, addresses.to_vec());
        if column.is_assigned && !kept.is_empty() {
            let bytes = cast(given, &DataType::LargeBinary)?;
            let descriptors = typed(stored.as_struct_opt())?;
            let mut same = vec![];
            for (row, old) in kept.clone() {
                let is_same = bytes.is_valid(row)
                    && is_reference(descriptors, old)
                    && (self.stored.has_bytes(
                        &column.stored,
                        addresses[old],
                        bytes.as_binary::<i64>().value(row),
                    ))
                    .await;
                same.push(is_same);
            }
            let rows = kept.iter().filter(|(_, old)| same[*old]);
            addresses = rows.clone().map(|(_, old)| addresses[*old]).collect();
            kept = rows.map(|(row, _)| *row).zip(0..).collect();
            stored = filter(&stored, &BooleanArray::from(same))?;
        }
        let field = self.schema.field(column.position);
        let given = convert_column(given, field)?;
        if kept.is_empty() {
            return Ok(given);
        }
        let stored = convert_column(
            &self.stored.load(&column.stored, stored, addresses).await?,
            field,
        )?;
        let mut picks: Vec<(usize, usize)> = (0..given.len()).map(|row| (0, row)).collect();
        for (row, old) in kept {
            picks[row] = (1, old);
        }
        Ok(interleave(&[given.as_ref(), stored.as_ref()], &picks)?)
    }
}
