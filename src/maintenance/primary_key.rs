//! `ADD PRIMARY KEY`: checks the rows of the very version that the key is committed on top of.

use std::sync::Arc;

use arrow::array::Array;
use arrow::util::display::array_value_to_string;
use datafusion::common::{Column, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, lit};
use datafusion::prelude::DataFrame;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::fragment::FragReadConfig;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::{
    LANCE_UNENFORCED_PRIMARY_KEY, LANCE_UNENFORCED_PRIMARY_KEY_POSITION, Schema,
};

use crate::error::{At, Error};
use crate::scan::ScanSource;
use crate::table::primary_key;
use crate::transaction::{Change, Dependency, StagedFiles, Target, WriteTransaction};

/// How often the rows are checked, if other writers keep changing them.
const MAX_CHECKS: u32 = 4;
/// No column can have this name, because of its dot.
const ROW_COUNT: &str = "key.rows";
const BATCH_ROWS: u32 = 8192;

/// `source` must have been opened at its latest version.
pub(crate) async fn add(
    state: &SessionState,
    source: &ScanSource,
    columns: Vec<String>,
) -> Result<()> {
    let dataset = Arc::clone(source.table().opened());
    let target = Target::for_change(dataset, &source.options(state), true).await?;
    let change = AddKey {
        state,
        source,
        target: &target,
        columns,
        checked: None,
        checks: 0,
    };
    let committed = WriteTransaction::begin(&target).commit(Ok(change)).await;
    committed.map(|_| ())
}

struct AddKey<'a> {
    state: &'a SessionState,
    source: &'a ScanSource,
    target: &'a Target,
    columns: Vec<String>,
    /// The last version whose rows were found to fit.
    checked: Option<Arc<Dataset>>,
    checks: u32,
}

impl AddKey<'_> {
    async fn on_top_of(&mut self, latest: &Arc<Dataset>) -> Result<Option<Operation>> {
        let schema = with_key(latest.schema(), &self.columns)?;
        let is_checked = self.checked.as_ref().is_some_and(|checked| {
            checked.fragments() == latest.fragments() && checked.schema() == latest.schema()
        });
        if !is_checked {
            if self.checks == MAX_CHECKS {
                let reason = "other writers kept changing the rows that this statement checks";
                return Err(Error::conflict(self.target.uri(), reason));
            }
            self.checks += 1;
            check_rows(self.state, self.source.pinned_to(latest), &self.columns).await?;
            Box::pin(check_deleted_rows(latest, &self.columns)).await?;
            self.checked = Some(Arc::clone(latest));
        }
        let mut fields = schema.fields.iter().zip(&latest.schema().fields);
        let preserves_nullability = fields.all(|(new, old)| new.nullable == old.nullable);
        Ok(Some(Operation::Project {
            schema,
            preserves_nullability,
        }))
    }
}

impl Change for AddKey<'_> {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(self.on_top_of(latest))
    }
}

fn with_key(schema: &Schema, columns: &[String]) -> Result<Schema> {
    let existing = primary_key(schema);
    if !existing.is_empty() {
        let existing = existing.join(", ");
        return plan_err!("the table already has the PRIMARY KEY ({existing})");
    }
    let mut schema = schema.clone();
    for (position, name) in (1_u32..).zip(columns) {
        let Some(field) = schema.fields.iter_mut().find(|field| field.name == *name) else {
            return plan_err!("cannot make a key of \"{name}\": there is no such column");
        };
        let data_type = field.data_type();
        if field.is_unenforced_primary_key() {
            return plan_err!("column \"{name}\" is listed twice in the PRIMARY KEY");
        } else if field.is_blob() {
            return plan_err!("cannot make a key of column \"{name}\", which holds blobs");
        } else if data_type.is_nested() || data_type.is_null() {
            return plan_err!("cannot make a key of column \"{name}\" of type {data_type}");
        }
        field.nullable = false;
        field.unenforced_primary_key_position = Some(position);
        field.metadata.extend([
            (LANCE_UNENFORCED_PRIMARY_KEY.to_owned(), "true".to_owned()),
            (
                LANCE_UNENFORCED_PRIMARY_KEY_POSITION.to_owned(),
                position.to_string(),
            ),
        ]);
    }
    Ok(schema)
}

/// Fails if a key has a NULL, or more than one row.
async fn check_rows(state: &SessionState, source: ScanSource, columns: &[String]) -> Result<()> {
    if source.fragments().is_some() {
        return plan_err!("ADD PRIMARY KEY needs the whole table, not some of its fragments");
    }
    let column = |name: &str| Expr::Column(Column::from_name(name));
    let key: Vec<Expr> = columns.iter().map(|name| column(name)).collect();
    let is_repeated = column(ROW_COUNT).gt(lit(1_i64));
    let has_null = key.iter().cloned().map(Expr::is_null).reduce(Expr::or);
    let unfit = LogicalPlanBuilder::scan("keyed", provider_as_source(Arc::new(source)), None)?
        .aggregate(key, [count_all().unalias().alias(ROW_COUNT)])?
        .filter(has_null.into_iter().fold(is_repeated, Expr::or))?
        .limit(0, Some(1))?;
    let unfit = Box::pin(DataFrame::new(state.clone(), unfit.build()?).collect()).await?;
    let Some(row) = unfit.iter().find(|batch| batch.num_rows() > 0) else {
        return Ok(());
    };
    let mut values = Vec::new();
    for (name, value) in columns.iter().zip(row.columns()) {
        if value.logical_null_count() > 0 {
            return plan_err!("column '{name}' holds NULLs, so it cannot be in a PRIMARY KEY");
        }
        values.push(format!(
            "{name} = {:.100}",
            array_value_to_string(value, 0)?
        ));
    }
    let values = values.join(", ");
    plan_err!("cannot add the PRIMARY KEY: more than one row has {values}")
}

/// Lance 15 cannot compact a fragment whose deleted rows hold a NULL in a NOT NULL column.
async fn check_deleted_rows(dataset: &Dataset, columns: &[String]) -> Result<()> {
    let (uri, mut tightened) = (dataset.uri(), dataset.schema().clone());
    (tightened.fields).retain(|field| field.nullable && columns.contains(&field.name));
    for fragment in dataset.get_fragments() {
        if tightened.fields.is_empty() || fragment.metadata().deletion_file.is_none() {
            continue;
        }
        let config = FragReadConfig::default().with_ignore_deletions(true);
        let reader = Box::pin(fragment.open(&tightened, config)).await.at(uri)?;
        let mut batches = reader.read_all(BATCH_ROWS).await.at(uri)?.buffered(2);
        while let Some(batch) = batches.try_next().await.at(uri)? {
            if (batch.columns().iter()).any(|values| values.logical_null_count() > 0) {
                return plan_err!(
                    "deleted rows still hold NULLs in the key; remove them first, with \
                     OPTIMIZE .. WITH (materialize_deletions_threshold = 0)"
                );
            }
        }
    }
    Ok(())
}
