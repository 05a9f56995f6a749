//! Matches a LIKE pattern of several parts, such as `%red%car%`, by searching for each in turn.
//!
//! Arrow 58 does that for one part, and runs a regular expression for more.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::internal_err;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{LikeExpr, Literal};
use memchr::memmem::Finder;

type Expr = Arc<dyn PhysicalExpr>;

/// `expr` with the same results, and such patterns matched here.
pub(super) fn with_multipart_like(expr: Expr, schema: &Schema) -> Result<Expr> {
    let replaced = expr.transform_up(|node| {
        Ok(match MultipartLike::new(&node, schema) {
            Some(like) => Transformed::yes(Arc::new(like) as Expr),
            None => Transformed::no(node),
        })
    })?;
    Ok(replaced.data)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct MultipartLike {
    /// The `LikeExpr` that it stands in for.
    original: Arc<LikeExpr>,
    /// What lies before, between and after the `%` signs.
    parts: Vec<String>,
}

impl MultipartLike {
    fn new(expr: &Expr, schema: &Schema) -> Option<Self> {
        let like = Arc::downcast::<LikeExpr>(Arc::clone(expr) as _).ok()?;
        let pattern = like.pattern().downcast_ref::<Literal>()?.value();
        let pattern = pattern.try_as_str()??;
        let parts = Vec::from_iter(pattern.split('%').map(str::to_owned));
        let fits = !like.case_insensitive()
            && !pattern.contains(['_', '\\'])
            && parts.iter().filter(|part| !part.is_empty()).count() > 1
            && like.expr().data_type(schema).ok()? == DataType::Utf8View;
        fits.then_some(Self {
            original: like,
            parts,
        })
    }
}

impl PhysicalExpr for MultipartLike {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.original.nullable(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let texts = self.original.expr().evaluate(batch)?;
        let texts = texts.into_array(batch.num_rows())?;
        let (Some(texts), [first, between @ .., last]) =
            (texts.as_string_view_opt(), &self.parts[..])
        else {
            return internal_err!("{self} cannot take {}", texts.data_type());
        };
        let finders = Vec::from_iter(between.iter().map(Finder::new));
        let find_parts = |text: &str| {
            let mut rest = text.as_bytes();
            // Comparing with an empty part would still call `memcmp`.
            if !first.is_empty() {
                rest = rest.strip_prefix(first.as_bytes())?;
            }
            if !last.is_empty() {
                rest = rest.strip_suffix(last.as_bytes())?;
            }
            for finder in &finders {
                rest = &rest[finder.find(rest)? + finder.needle().len()..];
            }
            Some(())
        };
        let is_negated = self.original.negated();
        let passes = |text| find_parts(text).is_some() != is_negated;
        let passes = BooleanArray::from_unary(texts, passes);
        Ok(ColumnarValue::Array(Arc::new(passes)))
    }

    fn children(&self) -> Vec<&Expr> {
        self.original.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Expr>) -> Result<Expr> {
        Arc::clone(&self.original).with_new_children(children)
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.original.fmt_sql(f)
    }
}

impl fmt::Display for MultipartLike {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.original.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, StringViewArray};
    use datafusion::common::ScalarValue;
    use datafusion::physical_expr::expressions::{Column, lit};
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn text(random: &mut StdRng, letters: &[char], longest: usize) -> String {
        let length = random.random_range(0..=longest);
        String::from_iter((0..length).map(|_| letters.choose(random).unwrap()))
    }

    #[test]
    fn the_results_are_those_of_datafusion() {
        let mut random = StdRng::seed_from_u64(0);
        let texts = (0..300).map(|row| {
            let text = text(&mut random, &['a', 'a', 'b', 'é', '\n', '%'], 1 + row % 20);
            (row % 11 > 0).then_some(text)
        });
        let texts: ArrayRef = Arc::new(StringViewArray::from_iter(texts));
        let batch = RecordBatch::try_from_iter([("t", texts)]).unwrap();
        let mut replaced = 0;
        for _ in 0..500 {
            let letters = ['a', 'a', 'a', 'b', 'b', 'é', '%', '%', '%', '%', '_', '\\'];
            let pattern = text(&mut random, &letters, 6);
            let theirs: Expr = Arc::new(LikeExpr::new(
                random.random(),
                random.random_bool(0.1),
                Arc::new(Column::new("t", 0)),
                lit(ScalarValue::Utf8View(Some(pattern))),
            ));
            let ours = with_multipart_like(Arc::clone(&theirs), &batch.schema()).unwrap();
            replaced += usize::from(ours.is::<MultipartLike>());
            let result = |expr: &Expr| expr.evaluate(&batch).unwrap().into_array(300).unwrap();
            assert_eq!(&result(&ours), &result(&theirs), "{theirs}");
        }
        assert!(replaced > 30, "{replaced}");
    }
}
