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
use lance_core::datatypes::format_field_path;
use lance_table::format::Fragment;
use parking_lot::Mutex;

use crate::error::At;
use crate::table::{sql_field, to_sql_array};
use crate::transaction::StagedFiles;
use crate::writer::Converter;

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
        Field::new(
            name,
            column.field.data_type().clone(),
            column.field.is_nullable(),
        )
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

/// Returns the dataset's fragments, each with its new file.
pub(super) async fn write(
    state: &SessionState,
    dataset: &Dataset,
    columns: &[NewColumn],
    staged: &StagedFiles,
) -> Result<Vec<Fragment>> {
    let uri = dataset.uri();
    let values = Arc::new(Values::new(state, dataset, columns)?);
    let inputs: Vec<_> = values
        .inputs
        .fields()
        .iter()
        .map(|field| format_field_path(&[field.name()]))
        .collect();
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
            compute.of(rows).map_err(|error| {
                *failed.lock() = Some(error);
                lance::Error::invalid_input("a value could not be computed")
            })
        };
        let transform = NewColumnTransform::BatchUDF(BatchUDF {
            mapper: Box::new(mapper),
            output_schema: Arc::clone(&values.staged),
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
            staged.adopt(file).await?;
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
