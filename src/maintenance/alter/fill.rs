//! Writes the values of added and retyped columns, in one new file for each fragment.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{DFSchema, internal_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use lance::Dataset;
use lance::dataset::{BatchUDF, NewColumnTransform};
use lance::datatypes::Field as LanceField;
use lance_arrow::FieldExt;
use lance_core::ROW_ADDR;
use lance_core::datatypes::format_field_path;
use lance_table::format::Fragment;
use parking_lot::Mutex;

use crate::error::At;
use crate::table::{sql_field, to_sql_array};
use crate::transaction::StagedFiles;
use crate::writer::{AddressLookup, AddressedRows, Converter, addresses_of};

/// Gives the new columns of a batch of stored rows.
type ValuesOf = dyn Fn(&RecordBatch) -> Result<RecordBatch> + Send + Sync;

#[derive(Clone)]
pub(super) struct NewColumn {
    /// As it is stored.
    pub(super) field: Field,
    /// Over the table's columns before the change.
    pub(super) value: Expr,
}

/// The new columns under names that the table does not have: a retyped one is written while the
/// old one is still there. Readers go by field ids, so the names in a file do not matter.
fn staged_schema(dataset: &Dataset, columns: &[NewColumn]) -> SchemaRef {
    let is_taken = |name: &str| {
        dataset
            .schema()
            .fields
            .iter()
            .any(|field| field.name == name)
    };
    let fields = columns.iter().enumerate().map(|(at, column)| {
        let mut name = format!("column_{at}");
        while is_taken(&name) {
            name.push('_');
        }
        let field = &column.field;
        match field.is_blob() {
            // Its metadata chooses the encoding.
            true => field.clone().with_name(name),
            false => Field::new(name, field.data_type().clone(), field.is_nullable()),
        }
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// The fields of the new columns, with the ids that [`write`] gives them.
pub(super) fn assign_ids(dataset: &Dataset, columns: &[NewColumn]) -> Result<Vec<LanceField>> {
    let mut next_id = i64::from(dataset.manifest().max_field_id()) + 1;
    let fields = columns.iter().map(|column| {
        let mut field = LanceField::try_from(&column.field)?;
        field.try_set_id(-1, &mut next_id)?;
        Ok(field)
    });
    fields.collect::<lance::Result<_>>().at(dataset.uri())
}

/// Returns the dataset's fragments, each with its new file. `queried` has the values, if a query
/// has computed them.
pub(super) async fn write(
    state: &SessionState,
    dataset: &Dataset,
    columns: &[NewColumn],
    queried: Option<Arc<AddressedRows>>,
    staged: &StagedFiles,
) -> Result<Vec<Fragment>> {
    let uri = dataset.uri();
    let output = staged_schema(dataset, columns);
    let (inputs, values): (Vec<String>, Arc<ValuesOf>) = match queried {
        Some(rows) => {
            let (rows, output) = (Mutex::new(AddressLookup::new(&rows)), Arc::clone(&output));
            let look_up = move |stored: &RecordBatch| {
                let values = rows.lock().take(addresses_of(stored)?)?.columns().to_vec();
                Ok(RecordBatch::try_new(Arc::clone(&output), values)?)
            };
            (vec![ROW_ADDR.to_owned()], Arc::new(look_up))
        }
        None => {
            let values = Values::new(state, dataset, columns)?;
            let inputs = values.inputs.fields().iter();
            let inputs = Vec::from_iter(inputs.map(|field| format_field_path(&[field.name()])));
            (
                inputs,
                Arc::new(move |stored: &RecordBatch| values.of(stored)),
            )
        }
    };
    let expected: Vec<i32> = assign_ids(dataset, columns)?
        .iter()
        .map(|field| field.id)
        .collect();

    let mut fragments = Vec::new();
    for fragment in dataset.get_fragments() {
        // Lance would turn our error into text.
        let failure = Arc::new(Mutex::new(None));
        let (compute, failed) = (Arc::clone(&values), Arc::clone(&failure));
        let mapper = move |rows: &RecordBatch| {
            compute(rows).map_err(|error| {
                *failed.lock() = Some(error);
                lance::Error::invalid_input("a value could not be computed")
            })
        };
        let transform = NewColumnTransform::BatchUDF(BatchUDF {
            mapper: Box::new(mapper),
            output_schema: Arc::clone(&output),
            result_checkpoint: None,
        });
        let added = Box::pin(fragment.add_columns(transform, Some(inputs.clone()), None)).await;
        let (written, schema) = added
            .at(uri)
            .map_err(|error| failure.lock().take().unwrap_or(error))?;
        for file in written.files.iter().filter(|file| {
            fragment
                .metadata()
                .files
                .iter()
                .all(|old| old.path != file.path)
        }) {
            let path = staged.adopt(file).await?;
            if columns.iter().any(|column| column.field.is_blob_v2()) {
                staged.sync_blobs(file, &path).await?;
            }
        }
        let ids = schema
            .fields
            .iter()
            .skip(dataset.schema().fields.len())
            .map(|field| &field.id);
        if !ids.eq(&expected) {
            return Err(internal_datafusion_err!(
                "Lance gave the new columns unexpected ids"
            ));
        }
        fragments.push(written);
    }
    Ok(fragments)
}

/// Computes the new columns from the old.
struct Values {
    /// The old columns that are needed, as SQL sees them.
    inputs: SchemaRef,
    expressions: Vec<Arc<dyn PhysicalExpr>>,
    computed: SchemaRef,
    converter: Converter,
    staged: SchemaRef,
}

impl Values {
    fn new(state: &SessionState, dataset: &Dataset, columns: &[NewColumn]) -> Result<Self> {
        let needed: BTreeSet<_> = columns
            .iter()
            .flat_map(|new| new.value.column_refs())
            .map(|column| &column.name)
            .collect();
        let needed = dataset
            .schema()
            .fields
            .iter()
            .filter(|field| needed.contains(&field.name));
        if let Some(blob) = needed.clone().find(|field| field.is_blob()) {
            return plan_err!(
                "ALTER TABLE cannot read the blob column '{}'; use CREATE OR REPLACE TABLE",
                blob.name
            );
        }
        let inputs = Arc::new(Schema::new(
            needed
                .map(|field| sql_field(field, true))
                .collect::<Vec<_>>(),
        ));
        let visible = DFSchema::try_from(Arc::clone(&inputs))?;

        let (mut expressions, mut computed) = (Vec::new(), Vec::new());
        for column in columns {
            let expression = state.create_physical_expr(column.value.clone(), &visible)?;
            computed.push(Field::new(
                column.field.name(),
                expression.data_type(&inputs)?,
                true,
            ));
            expressions.push(expression);
        }
        let computed = Arc::new(Schema::new(computed));
        let stored = Schema::new(
            columns
                .iter()
                .map(|column| column.field.clone())
                .collect::<Vec<_>>(),
        );
        let version = dataset.manifest().data_storage_format.lance_file_format();
        let converter = Converter::new(&computed, Arc::new(stored), version)?;
        Ok(Self {
            inputs,
            expressions,
            computed,
            converter,
            staged: staged_schema(dataset, columns),
        })
    }

    fn of(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        let inputs = self.inputs.fields().iter().map(|field| {
            let at = stored.schema_ref().index_of(field.name())?;
            to_sql_array(
                stored.schema_ref().field(at),
                Arc::clone(stored.column(at)),
                field.data_type(),
            )
        });
        let rows = stored.num_rows();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let inputs = RecordBatch::try_new_with_options(
            Arc::clone(&self.inputs),
            inputs.collect::<Result<_>>()?,
            &options,
        )?;

        let values =
            self.expressions
                .iter()
                .zip(self.computed.fields())
                .map(|(expression, field)| {
                    let values = expression
                        .evaluate(&inputs)
                        .and_then(|value| value.into_array(rows));
                    values.map_err(|error| {
                        error.context(format!("cannot compute column '{}'", field.name()))
                    })
                });
        let computed =
            RecordBatch::try_new(Arc::clone(&self.computed), values.collect::<Result<_>>()?)?;
        Ok(concat_batches(
            &self.staged,
            &self.converter.convert(&computed)?,
        )?)
    }
}
