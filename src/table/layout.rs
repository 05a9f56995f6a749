//! How a table's rows are arranged in fragments: by partition, by bucket and in which order.
//!
//! The layout is stored in the metadata of the fields that it concerns, so it follows a column
//! that is renamed and goes with one that is dropped. It guides writers only: readers trust
//! nothing but statistics, so fragments that ignore it are still read correctly.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::sql::planner::IdentNormalizer;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArguments};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use serde::{Deserialize, Serialize};

use super::bucket::{bucket_of, can_bucket};

pub(crate) const LAYOUT_KEY: &str = "datafusion-lance:layout";
const FORMAT_VERSION: u32 = 1;
const EXPECTED_TERM: &str = "give a column, or bucket(n, column) with n above 0";

/// Columns are positions among the table's top-level fields.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) partitions: Vec<usize>,
    /// A column and its number of buckets.
    pub(crate) bucket: Option<(usize, u32)>,
    pub(crate) order: Vec<(usize, SortOptions)>,
}

/// One term of `PARTITIONED BY`: a column, or `bucket(buckets, column)`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PartitionTerm {
    pub(crate) column: String,
    pub(crate) buckets: Option<u64>,
}

impl PartitionTerm {
    pub(crate) fn column(column: String) -> Self {
        let buckets = None;
        Self { column, buckets }
    }

    /// Reads a term that DataFusion passes on as text. The exact name of a column comes first.
    pub(crate) fn from_text(text: &str, schema: &Schema) -> Result<Self> {
        match parse(text, |parser| parser.parse_expr()) {
            Ok(term @ (ast::Expr::Identifier(_) | ast::Expr::Function(_)))
                if schema.index_of(text).is_err() =>
            {
                Self::from_expr(&term)
            }
            _ => Ok(Self::column(text.to_owned())),
        }
    }

    fn from_expr(term: &ast::Expr) -> Result<Self> {
        if let ast::Expr::Identifier(name) = term {
            return Ok(Self::column(normalized(name)));
        }
        if let ast::Expr::Function(function) = term
            && function.name.to_string().eq_ignore_ascii_case("bucket")
            && let FunctionArguments::List(list) = &function.args
            && let [FunctionArg::Unnamed(count), FunctionArg::Unnamed(column)] = &list.args[..]
            && let FunctionArgExpr::Expr(ast::Expr::Identifier(name)) = column
            && let Ok(count) = count.to_string().parse()
        {
            let (column, buckets) = (normalized(name), Some(count));
            return Ok(Self { column, buckets });
        }
        plan_err!("cannot partition by {term}: {EXPECTED_TERM}")
    }

    fn bucket_count(&self) -> Result<Option<u32>> {
        let checked = |count: u64| match i32::try_from(count) {
            Ok(count @ 1..) => Ok(count.unsigned_abs()),
            _ => plan_err!(
                "cannot partition by bucket({count}, {}): {EXPECTED_TERM}",
                self.column
            ),
        };
        self.buckets.map(checked).transpose()
    }
}

/// What one field's metadata stores of the layout.
#[derive(Default, Serialize, Deserialize)]
struct Role {
    version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    partition: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    buckets: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    order: Option<SortRole>,
}

#[derive(Serialize, Deserialize)]
struct SortRole {
    position: usize,
    descending: bool,
    nulls_first: bool,
}

impl Layout {
    /// A layout as a user declares it.
    pub(crate) fn declare(
        schema: &Schema,
        terms: &[PartitionTerm],
        order: &[(String, SortOptions)],
    ) -> Result<Self> {
        let mut layout = Self::default();
        for term in terms {
            let (name, buckets) = (&term.column, term.bucket_count()?);
            let column = column_named(schema, name, "partition by")?;
            let data_type = schema.field(column).data_type();
            match buckets {
                None if layout.partitions.contains(&column) => {
                    return plan_err!("column \"{name}\" is listed twice in PARTITIONED BY");
                }
                None => layout.partitions.push(column),
                Some(_) if layout.bucket.is_some() => {
                    return plan_err!("a table can have only one bucket(..) term");
                }
                Some(_) if !can_bucket(data_type) => {
                    return plan_err!("cannot bucket by column \"{name}\" of type {data_type}");
                }
                Some(count) => layout.bucket = Some((column, count)),
            }
        }
        for (name, options) in order {
            let column = column_named(schema, name, "sort by")?;
            if let DataType::Map(..) = schema.field(column).data_type() {
                return plan_err!("cannot sort by column \"{name}\": maps have no order");
            }
            if layout.order.iter().all(|(other, _)| *other != column) {
                layout.order.push((column, *options));
            }
        }
        Ok(layout)
    }

    /// The layout stored in a table's schema.
    pub(crate) fn of(schema: &Schema) -> Result<Self> {
        let (mut partitions, mut order, mut bucket) = (vec![], vec![], None);
        for (column, field) in schema.fields().iter().enumerate() {
            let Some(text) = field.metadata().get(LAYOUT_KEY) else {
                continue;
            };
            let role = serde_json::from_str::<Role>(text).ok();
            let Some(role) = role.filter(|role| role.version == FORMAT_VERSION) else {
                return plan_err!(
                    "column \"{}\" has a layout that this release cannot write: {text}",
                    field.name()
                );
            };
            partitions.extend(role.partition.map(|position| (position, column)));
            order.extend(role.order.map(|sort| {
                let options = SortOptions::new(sort.descending, sort.nulls_first);
                (sort.position, (column, options))
            }));
            let count = role.buckets.filter(|count| *count > 0);
            if let Some(count) = count.filter(|_| can_bucket(field.data_type())) {
                bucket = Some((column, count));
            }
        }
        partitions.sort_unstable();
        order.sort_unstable();
        Ok(Self {
            partitions: partitions.into_iter().map(|(_, column)| column).collect(),
            bucket,
            order: order.into_iter().map(|(_, key)| key).collect(),
        })
    }

    /// Stores this layout in `fields`, in place of any other.
    pub(crate) fn store(&self, fields: &mut [Field]) -> Result<()> {
        let mut roles: HashMap<usize, Role> = HashMap::new();
        for (position, column) in self.partitions.iter().enumerate() {
            roles.entry(*column).or_default().partition = Some(position);
        }
        if let Some((column, count)) = self.bucket {
            roles.entry(column).or_default().buckets = Some(count);
        }
        for (position, (column, options)) in self.order.iter().enumerate() {
            roles.entry(*column).or_default().order = Some(SortRole {
                position,
                descending: options.descending,
                nulls_first: options.nulls_first,
            });
        }
        for (column, field) in fields.iter_mut().enumerate() {
            field.metadata_mut().remove(LAYOUT_KEY);
            if let Some(mut role) = roles.remove(&column) {
                role.version = FORMAT_VERSION;
                let text = serde_json::to_string(&role).map_err(|e| plan_datafusion_err!("{e}"))?;
                field.metadata_mut().insert(LAYOUT_KEY.to_owned(), text);
            }
        }
        Ok(())
    }

    pub(crate) fn is_partitioned(&self) -> bool {
        !self.partitions.is_empty() || self.bucket.is_some()
    }

    /// Whether the table is neither partitioned nor sorted, so inputs can be written independently.
    pub(crate) fn is_free(&self) -> bool {
        !self.is_partitioned() && self.order.is_empty()
    }

    /// The columns that the layout uses, and the layout of a batch that has just those.
    pub(crate) fn projected(&self) -> (Self, Vec<usize>) {
        let mut columns = vec![];
        let mut place = |column: usize| {
            columns
                .iter()
                .position(|known| *known == column)
                .unwrap_or_else(|| {
                    columns.push(column);
                    columns.len() - 1
                })
        };
        let layout = Self {
            partitions: self
                .partitions
                .iter()
                .map(|column| place(*column))
                .collect(),
            bucket: self.bucket.map(|(column, count)| (place(column), count)),
            order: self
                .order
                .iter()
                .map(|(column, sort)| (place(*column), *sort))
                .collect(),
        };
        (layout, columns)
    }

    /// The values that rows of one fragment share. The bucket, if there is one, comes first.
    pub(crate) fn keys(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let mut keys: Vec<ArrayRef> = Vec::with_capacity(self.partitions.len() + 1);
        if let Some((column, count)) = self.bucket {
            keys.push(Arc::new(bucket_of(batch.column(column), count)?));
        }
        keys.extend(self.partitions.iter().map(|c| Arc::clone(batch.column(*c))));
        Ok(keys)
    }
}

pub(crate) fn column_named(schema: &Schema, name: &str, purpose: &str) -> Result<usize> {
    let found = schema.index_of(name);
    found.map_err(|_| plan_datafusion_err!("cannot {purpose} \"{name}\": there is no such column"))
}

/// Parses `a, bucket(16, id)`.
pub(crate) fn parse_terms(list: &str) -> Result<Vec<PartitionTerm>> {
    let terms = parse(list, |parser| {
        parser.parse_comma_separated(Parser::parse_expr)
    })?;
    terms.iter().map(PartitionTerm::from_expr).collect()
}

/// Parses `a, b DESC NULLS LAST`, with SQL's defaults for NULLs.
pub(crate) fn parse_order(list: &str) -> Result<Vec<(String, SortOptions)>> {
    let keys = parse(list, |p| {
        p.parse_comma_separated(Parser::parse_order_by_expr)
    })?;
    let keys = keys.iter().map(|key| {
        let ast::Expr::Identifier(name) = &key.expr else {
            return plan_err!("a table is sorted by columns, not by {}", key.expr);
        };
        let descending = key.options.asc == Some(false);
        let nulls_first = key.options.nulls_first.unwrap_or(descending);
        Ok((normalized(name), SortOptions::new(descending, nulls_first)))
    });
    keys.collect()
}

fn parse<T>(text: &str, rule: impl Fn(&mut Parser) -> Result<T, ParserError>) -> Result<T> {
    let parsed = Parser::new(&GenericDialect).try_with_sql(text);
    let parsed = parsed.and_then(|mut parser| {
        let parsed = rule(&mut parser)?;
        parser.expect_token(&Token::EOF).map(|_| parsed)
    });
    parsed.map_err(|error| plan_datafusion_err!("cannot read '{text}': {error}"))
}

fn normalized(name: &ast::Ident) -> String {
    IdentNormalizer::new(true).normalize(name.clone())
}
