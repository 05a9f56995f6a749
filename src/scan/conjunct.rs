//! One condition of a scan's filter, as a rule evaluated with DataFusion's own expression.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::functions::core::r#struct::StructFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal,
    NotExpr, TryCastExpr,
};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_plan::joins::{HashExpr, HashTableLookupExpr};
use parking_lot::Mutex;

use super::dense_keys::{DenseKeyFilterCache, with_null_result};
use super::key_set::KeySet;
use super::like::with_multipart_like;
use super::spec::{columns_of, replace_columns};
use crate::format::decode::{Decoded, FetchedBuffers, FragmentReader, Rows};
use crate::stats::Predicate;

/// A whole dictionary is evaluated if it has at most this many entries for each row to filter.
const ENTRIES_PER_ROW: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// It cannot fail, so it may run at any time and on any value.
    Required,
    /// Like `Required`, but an operator above the scan drops the same rows, so it may be left out.
    Optional,
    /// It runs last, and sees only rows that passed every condition before it.
    MayFail,
}

#[derive(Debug)]
pub(super) struct Conjunct {
    pub(super) role: Role,
    /// The scan's columns that it reads.
    pub(super) columns: Vec<usize>,
    pub(super) predicate: Predicate,
    test: Test,
    last_dictionary: Mutex<Option<Arc<DictionaryMask>>>,
    dense_keys: Option<Mutex<DenseKeyFilterCache>>,
}

#[derive(Debug)]
enum Test {
    /// Over a schema of just the conjunct's columns.
    Expr(Arc<dyn PhysicalExpr>, SchemaRef),
    Among(Arc<KeySet>),
}

/// Which entries of a dictionary pass, and whether NULL does.
#[derive(Debug)]
struct DictionaryMask {
    dictionary: ArrayRef,
    passes: Vec<bool>,
    null_passes: bool,
}

impl Conjunct {
    pub(super) fn new(
        expr: &Arc<dyn PhysicalExpr>,
        role: Role,
        read_schema: &Schema,
    ) -> Result<Self> {
        let columns = columns_of(expr);
        let fields = columns
            .iter()
            .map(|column| read_schema.field(*column).clone().with_nullable(true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let own_expr = replace_columns(expr, |column| {
            let position = columns.partition_point(|known| *known < column);
            Ok(Arc::new(Column::new(
                schema.field(position).name(),
                position,
            )))
        })?;
        let is_integer = schema
            .fields()
            .iter()
            .all(|field| DenseKeyFilterCache::supports(field.data_type()));
        Ok(Self {
            dense_keys: (is_integer && tests_membership(expr)).then(Mutex::default),
            role,
            columns,
            predicate: Predicate::of(expr, read_schema),
            test: Test::Expr(with_multipart_like(own_expr, &schema)?, schema),
            last_dictionary: Mutex::default(),
        })
    }

    /// Passes the rows whose `column` is one of a join's `keys`.
    pub(super) fn among(column: usize, keys: Arc<KeySet>) -> Self {
        Self {
            role: Role::Optional,
            columns: vec![column],
            predicate: Predicate::Unknown,
            test: Test::Among(keys),
            last_dictionary: Mutex::default(),
            dense_keys: None,
        }
    }

    /// Calls `emit` with the masks of consecutive parts of `rows`.
    pub(super) fn evaluate(
        &self,
        reader: &FragmentReader,
        rows: &Rows,
        fetched: &FetchedBuffers,
        mut emit: impl FnMut(&BooleanBuffer),
    ) -> Result<()> {
        let (&[column], Role::Required | Role::Optional) = (&self.columns[..], self.role) else {
            let arrays = self
                .columns
                .iter()
                .map(|column| reader.decode(*column, rows, fetched));
            emit(&self.passes(arrays.collect::<Result<_>>()?, rows.len())?);
            return Ok(());
        };
        for page in reader.decode_pages(column, rows, fetched)? {
            if let Decoded::Coded { codes, dictionary } = &page
                && let Some(mask) = self.dictionary_mask(dictionary, codes.len())?
            {
                emit(&mask.look_up(codes));
            } else if let Some(mut cache) = self.dense_keys.as_ref().and_then(Mutex::try_lock) {
                emit(&cache.passes(page.into_array()?, |values| self.values_pass(values))?);
            } else {
                emit(&self.values_pass(page.into_array()?)?);
            }
        }
        Ok(())
    }

    fn dictionary_mask(
        &self,
        dictionary: &ArrayRef,
        rows: usize,
    ) -> Result<Option<Arc<DictionaryMask>>> {
        let known = self.last_dictionary.lock().clone();
        if let Some(known) = known.filter(|known| Arc::ptr_eq(&known.dictionary, dictionary)) {
            return Ok(Some(known));
        }
        if dictionary.is_empty() || dictionary.len() > rows * ENTRIES_PER_ROW {
            return Ok(None);
        }
        let mask = Arc::new(DictionaryMask {
            dictionary: Arc::clone(dictionary),
            passes: self.values_pass(Arc::clone(dictionary))?.iter().collect(),
            null_passes: self
                .values_pass(new_null_array(dictionary.data_type(), 1))?
                .value(0),
        });
        *self.last_dictionary.lock() = Some(Arc::clone(&mask));
        Ok(Some(mask))
    }

    fn values_pass(&self, values: ArrayRef) -> Result<BooleanBuffer> {
        let rows = values.len();
        self.passes(vec![values], rows)
    }

    fn passes(&self, arrays: Vec<ArrayRef>, rows: usize) -> Result<BooleanBuffer> {
        let (expr, schema) = match &self.test {
            Test::Expr(expr, schema) => (expr, schema),
            Test::Among(keys) => return keys.contains(&arrays[0]),
        };
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Arc::clone(schema), arrays, &options)?;
        let result = expr.evaluate(&batch)?.into_array_of_size(rows)?;
        if result.data_type().is_null() {
            return Ok(BooleanBuffer::new_unset(rows));
        }
        let result = result
            .as_boolean_opt()
            .ok_or_else(|| internal_datafusion_err!("a filter is not boolean"))?;
        Ok(match result.nulls() {
            Some(valid) => result.values() & valid.inner(),
            None => result.values().clone(),
        })
    }
}

impl DictionaryMask {
    fn look_up(&self, codes: &UInt32Array) -> BooleanBuffer {
        // The code of a NULL can be anything.
        let (values, last) = (&codes.values()[..], self.passes.len() - 1);
        let passes = BooleanBuffer::collect_bool(values.len(), |row| {
            self.passes[last.min(values[row] as usize)]
        });
        match codes.nulls() {
            Some(valid) => with_null_result(&passes, valid, self.null_passes),
            None => passes,
        }
    }
}

pub(super) fn is_membership(expr: &Arc<dyn PhysicalExpr>) -> bool {
    expr.is::<InListExpr>() || expr.is::<HashTableLookupExpr>()
}

pub(super) fn tests_membership(expr: &Arc<dyn PhysicalExpr>) -> bool {
    matches!(expr.exists(|node| Ok(is_membership(node))), Ok(true))
}

/// Whether `expr` gives a result, and always the same one, for any input.
pub(super) fn cannot_fail(expr: &Arc<dyn PhysicalExpr>, schema: &Schema) -> bool {
    matches!(
        expr.exists(|node| Ok(!is_infallible(node, schema))),
        Ok(false)
    )
}

fn is_infallible(node: &Arc<dyn PhysicalExpr>, schema: &Schema) -> bool {
    use Operator::{And, Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq, Or};
    if let Some(binary) = node.downcast_ref::<BinaryExpr>() {
        matches!(
            binary.op(),
            And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
        )
    } else if let Some(like) = node.downcast_ref::<LikeExpr>() {
        like.pattern().is::<Literal>()
    } else if let Some(cast) = node.downcast_ref::<CastExpr>() {
        cast.expr()
            .data_type(schema)
            .is_ok_and(|from| always_casts(&from, cast.cast_type()))
    } else {
        node.is::<Column>()
            || node.is::<Literal>()
            || node.is::<NotExpr>()
            || node.is::<IsNullExpr>()
            || node.is::<IsNotNullExpr>()
            || node.is::<InListExpr>()
            || node.is::<TryCastExpr>()
            || node.is::<HashTableLookupExpr>()
            || node.is::<HashExpr>()
            || ScalarFunctionExpr::try_downcast_func::<StructFunc>(node.as_ref()).is_some()
    }
}

fn always_casts(from: &DataType, to: &DataType) -> bool {
    match from {
        DataType::Dictionary(_, values) => always_casts(values, to),
        _ => {
            CastExpr::check_bigger_cast(to, from)
                || (from.is_string() && to.is_string())
                || (from.is_numeric() && to.is_floating())
        }
    }
}
