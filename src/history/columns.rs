//! Finds each column of the newer version in the older one.
//!
//! A field id alone proves nothing: an overwrite starts the ids again, and the id of a dropped
//! column can be used again. So a rename counts only if the two versions share a data file that
//! holds the column. Otherwise columns go by name.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::{can_cast_types, cast};
use arrow::datatypes::{DataType, Field, Fields};
use datafusion::common::{exec_err, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use lance::Dataset;
use lance_core::datatypes::Field as LanceField;
use lance_table::format::DataFile;

use crate::table::{StoredColumn, Table};

const SPLIT_AT_NEW_TYPE: &str =
    "ask for the changes before and after the version that changed its type";

pub(super) struct ColumnPair {
    /// `None` for a column that was added, which was NULL before.
    pub(super) old: Option<StoredColumn>,
    pub(super) new: StoredColumn,
}

impl ColumnPair {
    /// Whether a filter on the newer column means the same for the older one.
    pub(super) fn keeps_name_and_type(&self) -> bool {
        (self.old.as_ref()).is_some_and(|old| {
            old.path == self.new.path && old.field.logical_type == self.new.field.logical_type
        })
    }

    /// SQL sees only where such a blob is stored, which says nothing about its bytes.
    pub(super) fn has_nested_blob(&self) -> bool {
        fn has_blob(field: &LanceField) -> bool {
            field.is_blob() || field.children.iter().any(has_blob)
        }
        !self.new.field.is_blob() && has_blob(&self.new.field)
    }
}

/// A pair for each of the `wanted` columns, which `new` must have.
pub(super) fn pair(wanted: &Fields, old: &Table, new: &Table) -> Result<Vec<ColumnPair>> {
    let (before, after) = (old.opened(), new.opened());
    let (from, to) = (before.version_id(), after.version_id());
    let old_files: HashSet<&str> = files(before).map(|file| file.path.as_str()).collect();
    let shared = files(after).filter(|file| old_files.contains(file.path.as_str()));
    let (shared_ids, written_ids) = (field_ids(shared), field_ids(files(before)));
    let find = |dataset: &Dataset, name: &String| {
        StoredColumn::find(dataset.schema(), std::slice::from_ref(name))
    };
    let with_id = |dataset: &Dataset, id: i32| {
        let mut fields = dataset.schema().fields.iter();
        find(dataset, &fields.find(|field| field.id == id)?.name)
    };
    let is_in =
        |ids: &HashSet<i32>, column: &StoredColumn| column.family.iter().any(|id| ids.contains(id));
    let type_in = |table: &Table, name: &str| {
        let field = table.schema().field_with_name(name);
        field.map(|field| field.data_type().clone()).ok()
    };

    let mut pairs = Vec::with_capacity(wanted.len());
    for field in wanted {
        let (name, data_type) = (field.name(), field.data_type());
        let column = find(after, name).filter(|_| type_in(new, name).as_ref() == Some(data_type));
        let column = column.ok_or_else(|| {
            plan_datafusion_err!("version {to} has no column \"{name}\" of type {data_type}")
        })?;
        let same_id = with_id(before, column.field.id);
        let was_renamed = |named: &StoredColumn| {
            is_in(&shared_ids, named) && with_id(after, named.field.id).is_some()
        };
        let earlier = match same_id.clone().filter(|_| is_in(&shared_ids, &column)) {
            Some(same) => Some(same),
            None => find(before, name).filter(|named| !was_renamed(named)),
        };
        if let (None, Some(other)) = (&earlier, &same_id)
            && is_in(&written_ids, other)
            && find(after, &other.field.name).is_none()
            && type_in(old, &other.field.name).as_ref() == Some(data_type)
        {
            return plan_err!(
                "cannot tell whether column \"{}\" of version {from} is \"{name}\" of version {to}, \
                 because they share no data file; ask for the changes before and after the \
                 version that changed the columns",
                other.field.name
            );
        }
        let old_type = (earlier.as_ref()).and_then(|earlier| type_in(old, &earlier.field.name));
        if let Some(old_type) = old_type.filter(|old_type| !is_comparable(old_type, data_type)) {
            return plan_err!(
                "column \"{name}\" is {old_type} in version {from} and {data_type} in version \
                 {to}; {SPLIT_AT_NEW_TYPE}"
            );
        }
        pairs.push(ColumnPair {
            old: earlier,
            new: column,
        });
    }
    Ok(pairs)
}

fn is_comparable(old: &DataType, new: &DataType) -> bool {
    let is_flat = !old.is_nested() && !new.is_nested();
    old == new || (is_flat && can_cast_types(old, new) && can_cast_types(new, old))
}

/// Gives `values` the type of `field`. A cast that loses anything would hide a change, so it fails.
pub(super) fn in_type_of(field: &Field, values: &ArrayRef) -> Result<ArrayRef> {
    let (old, new) = (values.data_type(), field.data_type());
    if old == new {
        return Ok(Arc::clone(values));
    }
    let converted = cast(values, new)?;
    if cast(&converted, old)?.as_ref() != values.as_ref() {
        let name = field.name();
        return exec_err!(
            "column \"{name}\" had {old} values that {new} does not hold exactly; {SPLIT_AT_NEW_TYPE}"
        );
    }
    Ok(converted)
}

fn files(dataset: &Dataset) -> impl Iterator<Item = &DataFile> {
    let fragments = dataset.fragments().iter();
    fragments.flat_map(|fragment| fragment.referenced_lance_files())
}

fn field_ids<'a>(files: impl Iterator<Item = &'a DataFile>) -> HashSet<i32> {
    files.flat_map(|file| file.fields.iter().copied()).collect()
}
