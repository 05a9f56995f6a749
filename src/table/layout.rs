//! How a table's rows are arranged in fragments: by partition, by bucket and in which order.
//!
//! The layout is stored in the metadata of the fields that it concerns, so it follows a column
//! that is renamed and goes with one that is dropped. It guides writers only: readers trust
//! nothing but statistics, so fragments that ignore it are still read correctly.

use std::collections::HashMap;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::sql::planner::IdentNormalizer;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use serde::{Deserialize, Serialize};

use super::transform::Transform;

pub(crate) const LAYOUT_KEY: &str = "datafusion-lance:layout";
const FORMAT_VERSION: u32 = 1;
/// That of a column with a transform, which a reader of version 1 would partition by its values.
const TRANSFORM_VERSION: u32 = 2;

/// Columns are positions among the table's top-level fields.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    /// The terms other than a bucket.
    pub(crate) partitions: Vec<(usize, Transform)>,
    /// A column and its number of buckets.
    pub(crate) bucket: Option<(usize, u32)>,
    pub(crate) order: Vec<(usize, SortOptions)>,
}

/// One term of `PARTITIONED BY`: a column, or a transform of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PartitionTerm {
    pub(crate) column: String,
    pub(crate) transform: Transform,
}

impl PartitionTerm {
    /// Reads a term that DataFusion passes on as text. The exact name of a column comes first.
    pub(crate) fn from_text(text: &str, schema: &Schema) -> Result<Self> {
        let parsed = parse(text, Self::parse);
        if schema.index_of(text).is_err() && (parsed.is_ok() || text.contains('(')) {
            return parsed;
        }
        Ok(Self {
            column: text.to_owned(),
            transform: Transform::Identity,
        })
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParserError> {
        let (transform, column) = Transform::parse(parser)?;
        let column = normalized(&column);
        Ok(Self { column, transform })
    }
}

/// What one field's metadata stores of the layout.
#[derive(Default, Serialize, Deserialize)]
struct Role {
    version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    partition: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    transform: Option<Transform>,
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
            let name = &term.column;
            let column = column_named(schema, name, "partition by")?;
            let data_type = schema.field(column).data_type();
            let fits = term.transform.accepts(data_type);
            match term.transform {
                Transform::Bucket(_) if layout.bucket.is_some() => {
                    return plan_err!("a table can have only one bucket(..) term");
                }
                Transform::Bucket(_) if !fits => {
                    return plan_err!("cannot bucket by column \"{name}\" of type {data_type}");
                }
                Transform::Bucket(count) => layout.bucket = Some((column, count)),
                transform if !fits => {
                    let term = transform.term(name);
                    return plan_err!(
                        "cannot partition by {term}: its column is of type {data_type}"
                    );
                }
                _ if layout.partitions.iter().any(|(other, _)| *other == column) => {
                    return plan_err!(
                        "column \"{name}\" is listed twice in PARTITIONED BY; keep the finer term"
                    );
                }
                transform => layout.partitions.push((column, transform)),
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
            let is_known = |role: &Role| matches!(role.version, FORMAT_VERSION | TRANSFORM_VERSION);
            let Some(role) = role.filter(is_known) else {
                return plan_err!(
                    "column \"{}\" has a layout that this release cannot write: {text}",
                    field.name()
                );
            };
            // A term lapses if its column is given a type that it cannot take.
            let fits = |transform: Transform| transform.accepts(field.data_type());
            let transform = role.transform.unwrap_or(Transform::Identity);
            let position = role.partition.filter(|_| fits(transform));
            partitions.extend(position.map(|position| (position, (column, transform))));
            order.extend(role.order.map(|sort| {
                let options = SortOptions::new(sort.descending, sort.nulls_first);
                (sort.position, (column, options))
            }));
            if let Some(count) = role.buckets.filter(|count| fits(Transform::Bucket(*count))) {
                bucket = Some((column, count));
            }
        }
        partitions.sort_by_key(|(position, _)| *position);
        order.sort_unstable();
        Ok(Self {
            partitions: partitions.into_iter().map(|(_, term)| term).collect(),
            bucket,
            order: order.into_iter().map(|(_, key)| key).collect(),
        })
    }

    /// Stores this layout in `fields`, in place of any other.
    pub(crate) fn store(&self, fields: &mut [Field]) -> Result<()> {
        let mut roles: HashMap<usize, Role> = HashMap::new();
        for (position, (column, transform)) in self.partitions.iter().enumerate() {
            let role = roles.entry(*column).or_default();
            role.partition = Some(position);
            role.transform = Some(*transform).filter(|it| *it != Transform::Identity);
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
                role.version = role.transform.map_or(FORMAT_VERSION, |_| TRANSFORM_VERSION);
                let text = serde_json::to_string(&role).map_err(|e| plan_datafusion_err!("{e}"))?;
                field.metadata_mut().insert(LAYOUT_KEY.to_owned(), text);
            }
        }
        Ok(())
    }

    /// The terms of `PARTITIONED BY`. The bucket, if there is one, comes last.
    pub(crate) fn terms(&self) -> impl Iterator<Item = (usize, Transform)> {
        self.partitions.iter().copied().chain(self.bucket_term())
    }

    fn bucket_term(&self) -> Option<(usize, Transform)> {
        (self.bucket).map(|(column, count)| (column, Transform::Bucket(count)))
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
                .map(|(column, transform)| (place(*column), *transform))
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
        let terms = (self.bucket_term().into_iter()).chain(self.partitions.iter().copied());
        let keys = terms.map(|(column, transform)| transform.apply(batch.column(column)));
        keys.collect()
    }
}

pub(crate) fn column_named(schema: &Schema, name: &str, purpose: &str) -> Result<usize> {
    let found = schema.index_of(name);
    found.map_err(|_| plan_datafusion_err!("cannot {purpose} \"{name}\": there is no such column"))
}

/// Parses `a, day(ts), bucket(16, id)`.
pub(crate) fn parse_terms(list: &str) -> Result<Vec<PartitionTerm>> {
    parse(list, |parser| {
        parser.parse_comma_separated(PartitionTerm::parse)
    })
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
