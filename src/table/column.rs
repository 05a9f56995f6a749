//! Finds where a column's values are stored in a fragment.

use arrow::datatypes::DataType;
use lance_core::datatypes::{Field as LanceField, Schema as LanceSchema};
use lance_table::format::{DataFile, Fragment};

/// A top-level column, or a field reached from one through structs.
#[derive(Debug, Clone)]
pub(crate) struct StoredColumn {
    pub(crate) path: Vec<String>,
    pub(crate) field: LanceField,
    /// The field ids of the whole top-level column.
    pub(crate) family: Vec<i32>,
    /// Whether it can be read without the other fields of the structs around it.
    is_separate: bool,
    /// Whether it is stored as exactly one column of a file, with one value for each row.
    is_leaf: bool,
}

/// Where one fragment keeps a column.
pub(crate) enum ColumnLocation<'a> {
    /// Its values are exactly one column of one data file.
    File { file: &'a DataFile, slot: u32 },
    /// It was added later, so every value is NULL.
    Absent,
    /// It is nested, a blob or changed by an overlay: it has to be assembled.
    Composite,
}

impl StoredColumn {
    pub(crate) fn find(schema: &LanceSchema, path: &[String]) -> Option<Self> {
        let top = schema
            .fields
            .iter()
            .find(|f| Some(&f.name) == path.first())?;
        Self::within(top, path)
    }

    fn within(top: &LanceField, path: &[String]) -> Option<Self> {
        let mut field = top;
        let mut is_separate = true;
        for name in path.iter().skip(1) {
            is_separate &= !field.is_packed_struct() && !field.is_blob();
            field = field.children.iter().find(|child| &child.name == name)?;
        }
        let is_leaf = is_separate
            && field.children.is_empty()
            && !field.is_blob()
            && !field.logical_type.is_struct();
        Some(Self {
            path: path.to_vec(),
            field: field.clone(),
            family: subtree_ids(top),
            is_separate,
            is_leaf,
        })
    }

    /// Every column under `top` that statistics can describe.
    pub(crate) fn leaves(top: &LanceField) -> Vec<Self> {
        let paths = struct_leaves(&top.name, &top.data_type());
        let columns = paths.iter().filter_map(|path| Self::within(top, path));
        columns.filter(|column| column.is_leaf).collect()
    }

    /// The ids of this field and all below it.
    pub(crate) fn field_ids(&self) -> Vec<i32> {
        subtree_ids(&self.field)
    }

    pub(crate) fn locate<'a>(&self, fragment: &'a Fragment) -> ColumnLocation<'a> {
        let mut overlays = fragment.overlays.iter();
        if overlays.any(|overlay| self.has_part_in(&overlay.data_file)) {
            return ColumnLocation::Composite;
        }
        self.locate_under_overlays(fragment)
    }

    /// The one file that all of the column's values come from, and which has them apart from others.
    pub(crate) fn only_file<'a>(&self, fragment: &'a Fragment) -> Option<&'a DataFile> {
        let mut overlays = fragment.overlays.iter();
        let is_overlaid = overlays.any(|overlay| self.has_part_in(&overlay.data_file));
        let mut files = fragment.files.iter().filter(|file| self.has_part_in(file));
        let file = files.next()?;
        (self.is_separate && !is_overlaid && files.next().is_none()).then_some(file)
    }

    pub(crate) fn locate_under_overlays<'a>(&self, fragment: &'a Fragment) -> ColumnLocation<'a> {
        let mut files = fragment.files.iter().filter(|file| self.has_part_in(file));
        match (files.next(), files.next()) {
            (None, _) => ColumnLocation::Absent,
            (Some(file), None) => match self.slot_in(file) {
                Some(slot) => ColumnLocation::File { file, slot },
                None => ColumnLocation::Composite,
            },
            // Any of the files that a struct is spread over can mark the struct as NULL.
            (Some(_), Some(_)) => ColumnLocation::Composite,
        }
    }

    /// The column's index in `file`. Unlike a field id, it never changes or is used again.
    pub(crate) fn slot_in(&self, file: &DataFile) -> Option<u32> {
        self.is_leaf.then(|| Self::slot_of(self.field.id, file))?
    }

    pub(crate) fn slot_of(field_id: i32, file: &DataFile) -> Option<u32> {
        let position = file.fields.iter().position(|id| *id == field_id)?;
        if file.column_indices.is_empty() {
            // Legacy files list no column indexes.
            return u32::try_from(position).ok();
        }
        u32::try_from(*file.column_indices.get(position)?).ok()
    }

    fn has_part_in(&self, file: &DataFile) -> bool {
        self.family.iter().any(|id| file.fields.contains(id))
    }
}

/// The paths of the non-struct fields in `data_type`, descending through structs but not lists.
pub(crate) fn struct_leaves(name: &str, data_type: &DataType) -> Vec<Vec<String>> {
    let DataType::Struct(children) = data_type else {
        return vec![vec![name.to_owned()]];
    };
    let below = children.iter();
    let below = below.flat_map(|child| struct_leaves(child.name(), child.data_type()));
    below
        .map(|path| std::iter::once(name.to_owned()).chain(path).collect())
        .collect()
}

fn subtree_ids(field: &LanceField) -> Vec<i32> {
    let below = field.children.iter().flat_map(subtree_ids);
    std::iter::once(field.id).chain(below).collect()
}
