//! Plans the comparison of two versions, and sorts their rows into kinds of change.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{Expr, Operator};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::Count;
use lance::Dataset;
use lance_core::{ROW_ADDR, ROW_ID};

use super::columns::{self, ColumnPair};
use super::exec::LanceChangesExec;
use super::fragments::{FragmentDiff, RowSets};
use super::matching::{Matcher, Matches};
use super::reader::{Read, VersionReader};
use crate::scan::ScanSource;
use crate::table::{QueryGuard, SystemColumn};

const CHANGE_TYPE: &str = "_change_type";

/// The columns of the changes to a table that has `columns`.
pub(crate) fn change_schema(columns: &Fields, with_row_id: bool) -> Result<SchemaRef> {
    if columns.find(CHANGE_TYPE).is_some() {
        return plan_err!("the table has its own column \"{CHANGE_TYPE}\"; rename that first");
    }
    // An old row has NULL in a column that was added.
    let nullable = (columns.iter()).map(|field| Field::clone(field).with_nullable(true));
    let mut fields: Vec<_> = nullable.collect();
    fields.extend(with_row_id.then(|| SystemColumn::RowId.field()));
    fields.push(Field::new(CHANGE_TYPE, DataType::Utf8, false));
    Ok(Arc::new(Schema::new(fields)))
}

/// Whether `filter` may be applied before rows are compared. It then sees rows that turn out not to
/// have changed, so it must be one that cannot fail.
pub(crate) fn can_prune(filter: &Expr) -> bool {
    use Operator::*;
    let is_unfit = filter.exists(|part| {
        Ok(match part {
            Expr::Column(column) => [CHANGE_TYPE, ROW_ID].contains(&column.name()),
            Expr::BinaryExpr(binary) => {
                !matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or)
            }
            Expr::Literal(..)
            | Expr::Not(_)
            | Expr::IsNull(_)
            | Expr::IsNotNull(_)
            | Expr::InList(_)
            | Expr::Between(_) => false,
            _ => true,
        })
    });
    matches!(is_unfit, Ok(false))
}

/// The rows that differ between two versions of a table.
pub(crate) struct ChangeQuery<'a> {
    pub(crate) source: &'a ScanSource,
    /// `None` stands for a version without rows.
    pub(crate) old: Option<Arc<Dataset>>,
    pub(crate) new: Arc<Dataset>,
    /// Keeps `new` the version that the rest of the statement reads, if it is the latest.
    pub(crate) guard: QueryGuard,
    /// The columns to compare, which `new` must have.
    pub(crate) columns: &'a Fields,
    pub(crate) with_row_id: bool,
}

impl ChangeQuery<'_> {
    /// Opens no data file. `filters` must pass [`can_prune`], and have to be applied again.
    pub(crate) async fn plan(
        self,
        state: &SessionState,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if self.source.fragments().is_some() {
            return plan_err!("lance_changes needs the whole table, not some of its fragments");
        }
        let (before, after) = (self.old.as_ref().unwrap_or(&self.new), &self.new);
        // Two branches give out the same ids to different rows.
        let by_row_id = before.manifest.uses_stable_row_ids()
            && after.manifest.uses_stable_row_ids()
            && before.manifest.branch == after.manifest.branch;
        if self.with_row_id && !by_row_id {
            return plan_err!("with_row_id needs two versions of one branch with stable row ids");
        }
        let source = self
            .source
            .clone()
            .with_system_columns(&[ROW_ID, ROW_ADDR])?;
        let (old, new) = (source.pinned_to(before), source.pinned_to(after));
        let pairs = columns::pair(self.columns, old.table(), new.table())?;
        let diff = FragmentDiff::new(self.old.as_ref(), after, &pairs, by_row_id).await?;

        let names_both = |filter: &&Expr| {
            filter.column_refs().iter().all(|column| {
                let found = self.columns.find(column.name());
                found.is_some_and(|(at, _)| pairs[at].keeps_name_and_type())
            })
        };
        let old_names = (pairs.iter()).map(|pair| pair.old.as_ref().map(|old| &*old.field.name));
        let new_names = pairs.iter().map(|pair| Some(&*pair.new.field.name));
        let changes = Changes {
            state: state.clone(),
            old: reader(old, self.columns, old_names),
            new: reader(new, self.columns, new_names),
            versions: (
                self.old.as_ref().map_or(0, |old| old.version_id()),
                after.version_id(),
            ),
            filters: filters.iter().filter(names_both).cloned().collect(),
            diff,
            pairs,
            by_row_id,
            with_row_id: self.with_row_id,
        };
        let schema = change_schema(self.columns, self.with_row_id)?;
        let exec = LanceChangesExec::try_new(changes, &schema, projection, self.guard)?;
        Ok(Arc::new(exec))
    }
}

/// Reads `columns`, which `source` knows by `names`, and then the row id and the address.
fn reader<'a>(
    source: ScanSource,
    columns: &Fields,
    names: impl Iterator<Item = Option<&'a str>>,
) -> VersionReader {
    let schema = source.schema();
    let system = [SystemColumn::RowId, SystemColumn::RowAddress];
    let system = system.map(|column| (Arc::new(column.field()), Some(column.name())));
    let columns = columns.iter().cloned().zip(names).chain(system);
    let columns = columns.map(|(field, name)| (field, name.and_then(|n| schema.index_of(n).ok())));
    VersionReader {
        columns: columns.collect(),
        source,
    }
}

/// A planned comparison.
pub(super) struct Changes {
    pub(super) state: SessionState,
    pub(super) old: VersionReader,
    pub(super) new: VersionReader,
    pub(super) versions: (u64, u64),
    pub(super) filters: Vec<Expr>,
    pub(super) diff: FragmentDiff,
    pairs: Vec<ColumnPair>,
    by_row_id: bool,
    with_row_id: bool,
}

impl Changes {
    /// The rows that were deleted or inserted, as `unmatched`, and those that were updated.
    pub(super) async fn find(
        &self,
        context: &Arc<TaskContext>,
        compared: &Count,
    ) -> Result<Matches> {
        let all = Vec::from_iter(0..self.pairs.len());
        let (row_id, address) = (all.len(), all.len() + 1);
        let (mut unmatched, mut changed) = (self.diff.unmatched.clone(), RowSets::default());

        // Where only some columns were written again, only those have to be read.
        let rewritten = RowSets {
            old: self.diff.rewritten.clone(),
            new: self.diff.rewritten.clone(),
        };
        let columns = Vec::from_iter(self.diff.rewritten_columns.iter().copied());
        let in_place = self.compare(rewritten, &columns, Some(address), context, compared);
        let in_place = in_place.await?.changed;
        if self.by_row_id {
            let moved = self.compare(unmatched, &all, Some(row_id), context, compared);
            Matches { unmatched, changed } = moved.await?;
            changed.old |= in_place.old;
            changed.new |= in_place.new;
        } else {
            unmatched.old |= in_place.old;
            unmatched.new |= in_place.new;
        }
        // A row that was written again with the same values differs in nothing but its id.
        if !self.with_row_id {
            let by_values = self.compare(unmatched, &all, None, context, compared);
            unmatched = by_values.await?.unmatched;
        }
        Ok(Matches { unmatched, changed })
    }

    /// Pairs `rows` by the column `id`, or else by their values in `columns`.
    async fn compare(
        &self,
        rows: RowSets,
        columns: &[usize],
        id: Option<usize>,
        context: &Arc<TaskContext>,
        compared: &Count,
    ) -> Result<Matches> {
        if rows.old.is_empty() || rows.new.is_empty() {
            let (unmatched, changed) = (rows, RowSets::default());
            return Ok(Matches { unmatched, changed });
        }
        let mut pairs = columns.iter().map(|at| &self.pairs[*at]);
        if let Some(pair) = pairs.find(|pair| pair.has_nested_blob()) {
            return plan_err!(
                "cannot compare column \"{}\": SQL has only the descriptor of a blob inside a \
                 struct or list",
                pair.new.field.name
            );
        }
        compared.add((rows.old.len() + rows.new.len()) as usize);
        let address = self.pairs.len() + 1;
        let columns = [columns, &[id.unwrap_or(address), address]].concat();
        // A filter passes all equal rows or none, but it may pass one half of an update.
        let filters = if id.is_none() { &self.filters[..] } else { &[] };
        let (matcher, mut fingerprints) = (Matcher::new(id.is_some()), Vec::new());
        for (reader, rows, is_new) in [(&self.old, &rows.old, false), (&self.new, &rows.new, true)]
        {
            let read = Read {
                rows,
                columns: &columns,
                filters,
                convert: matcher.fingerprints(is_new),
                schema: &matcher.schema,
            };
            fingerprints.extend(reader.read(&self.state, context, read).await?);
        }
        matcher.run(fingerprints, context).await
    }
}
