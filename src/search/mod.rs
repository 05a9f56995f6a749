//! Vector, full-text and hybrid search on Lance's indexes.
//!
//! A [`Search`] is plain data. [`SearchExec`] runs it in three steps: it collects the rows that
//! the prefilter lets through, ranks them, and reads the best ones. Lance searches its indexes.
//! Our own scan filters and reads, so conditions and values mean the same as in any query.

mod deferred;
mod exec;
mod install;
mod join;
mod limit;
mod nearest;
mod order_by;
mod prefilter;
mod rank;
mod read;
mod table;
mod text;

use std::fmt;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use lance::datatypes::Schema;
use lance::index::vector::utils::{get_vector_dim, get_vector_type};
use lance_linalg::distance::DistanceType;
use serde::{Deserialize, Serialize};

pub(crate) use deferred::{DeferredQuery, marker};
pub(crate) use exec::SearchExec;
pub(crate) use install::install;
pub(crate) use table::SearchTable;
pub(crate) use text::TextOptions;

const DISTANCE: &str = "_distance";
const SCORE: &str = "_score";
const MAX_K: usize = 1_000_000;
const MAX_FACTOR: usize = 1_000;

/// A search for the `k` best rows of a table; see
/// [`LanceTableProvider::search`](crate::LanceTableProvider::search).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Search {
    vector: Option<VectorQuery>,
    text: Option<Query<String>>,
    k: usize,
    /// Whether a `LIMIT` may still raise `k`.
    is_k_open: bool,
    prefilter: bool,
    fast_search: bool,
    use_index: bool,
    distance_type: Option<String>,
    nprobes: Option<usize>,
    refine_factor: Option<usize>,
    /// How many candidates the search of an HNSW graph keeps.
    pub(crate) ef: Option<usize>,
    /// The least distance of a row that is found.
    pub(crate) lower_bound: Option<f32>,
    /// A distance that every row found is below.
    pub(crate) upper_bound: Option<f32>,
    pub(crate) text_options: TextOptions,
    /// The weight of the vector ranking in a hybrid search, from 0 to 1.
    pub(crate) alpha: Option<f32>,
    /// A hybrid search fuses this many times `k` rows of each kind.
    pub(crate) oversample_factor: Option<usize>,
    /// The table as a statement would name it, for errors that suggest one.
    pub(crate) table_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct VectorQuery {
    column: String,
    /// The numbers of every vector. There are several vectors only for a multivector column.
    value: Vec<f64>,
    /// How many of them each vector has.
    dimensions: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Query<T> {
    column: String,
    value: T,
}

impl Search {
    fn new(vector: Option<VectorQuery>, text: Option<Query<String>>) -> Self {
        Self {
            vector,
            text,
            k: 10,
            is_k_open: true,
            prefilter: true,
            fast_search: false,
            use_index: true,
            distance_type: None,
            nprobes: None,
            refine_factor: None,
            ef: None,
            lower_bound: None,
            upper_bound: None,
            text_options: TextOptions::default(),
            alpha: None,
            oversample_factor: None,
            table_name: None,
        }
    }

    /// The rows whose `column` is nearest to `query`, with their `_distance`.
    pub fn vector(column: &str, query: impl IntoIterator<Item = impl Into<f64>>) -> Self {
        let vector = query.into_iter().map(Into::into).collect();
        Self::new(None, None).with_vectors(column, &[vector])
    }

    /// The same search with this vector query.
    pub(crate) fn with_vectors(self, column: &str, vectors: &[Vec<f64>]) -> Self {
        let vector = Some(VectorQuery {
            column: column.to_owned(),
            value: vectors.concat(),
            dimensions: vectors.iter().map(Vec::len).collect(),
        });
        Self { vector, ..self }
    }

    /// The rows whose `column` is nearest to one vector, or to several if it is a multivector.
    pub(crate) fn vectors(column: &str, vectors: &[Vec<f64>]) -> Self {
        Self::new(None, None).with_vectors(column, vectors)
    }

    /// The rows whose `column` best matches the words of `query`, with their BM25 `_score`.
    pub fn text(column: &str, query: &str) -> Self {
        Self::new(
            None,
            Some(Query {
                column: column.to_owned(),
                value: query.to_owned(),
            }),
        )
    }

    /// The best rows of a vector search and a text search together, by reciprocal rank fusion,
    /// with their `_distance`, `_score` and `_hybrid_score`.
    pub fn hybrid(
        vector_column: &str,
        vector: impl IntoIterator<Item = impl Into<f64>>,
        text_column: &str,
        text: &str,
    ) -> Self {
        Self::new(
            Self::vector(vector_column, vector).vector,
            Self::text(text_column, text).text,
        )
    }

    /// How many rows to return. The default is 10, or a larger limit directly above the search.
    pub fn with_k(self, k: usize) -> Self {
        Self {
            k,
            is_k_open: false,
            ..self
        }
    }

    /// Whether a filter on the table's columns applies before the best `k` are chosen, which is
    /// the default, or after.
    pub fn with_prefilter(self, prefilter: bool) -> Self {
        Self { prefilter, ..self }
    }

    /// Whether to leave out the rows that the index does not cover yet.
    pub fn with_fast_search(self, fast_search: bool) -> Self {
        Self {
            fast_search,
            ..self
        }
    }

    /// Whether to use a vector index. Without one, the search is exact.
    pub fn with_use_index(self, use_index: bool) -> Self {
        Self { use_index, ..self }
    }

    /// `l2`, `cosine`, `dot` or `hamming`. The default is that of the index, or else `l2`.
    pub fn with_distance_type(self, distance_type: &str) -> Self {
        Self {
            distance_type: Some(distance_type.to_owned()),
            ..self
        }
    }

    /// How many partitions of the vector index to search.
    pub fn with_nprobes(self, nprobes: usize) -> Self {
        Self {
            nprobes: Some(nprobes),
            ..self
        }
    }

    /// Takes this many times `k` rows from the vector index, and ranks them by exact distance.
    pub fn with_refine_factor(self, refine_factor: usize) -> Self {
        Self {
            refine_factor: Some(refine_factor),
            ..self
        }
    }

    pub(crate) fn prefilters(&self) -> bool {
        self.prefilter
    }

    /// The columns that follow the table's. The last one ranks the rows.
    pub(crate) fn score_fields(&self) -> Vec<FieldRef> {
        let field = |name, nullable| Field::new(name, DataType::Float32, nullable).into();
        match (&self.vector, &self.text) {
            (Some(_), Some(_)) => {
                vec![
                    field(DISTANCE, true),
                    field(SCORE, true),
                    field("_hybrid_score", false),
                ]
            }
            (Some(_), None) => vec![field(DISTANCE, false)],
            (None, _) => vec![field(SCORE, false)],
        }
    }

    fn distance_type(&self) -> Result<Option<DistanceType>> {
        self.distance_type.as_deref().map(distance_type).transpose()
    }

    /// Refuses a search that does not fit a table of this schema, naming what is wrong.
    pub(crate) fn check(&self, schema: &Schema) -> Result<()> {
        for (name, value, max) in [
            ("k", Some(self.k), MAX_K),
            ("nprobes", self.nprobes, u32::MAX as usize),
            ("refine_factor", self.refine_factor, MAX_FACTOR),
            ("ef", self.ef, MAX_K),
            ("oversample_factor", self.oversample_factor, MAX_FACTOR),
        ] {
            if let Some(value) = value.filter(|value| !(1..=max).contains(value)) {
                return plan_err!("{name} must be from 1 to {max}, not {value}");
            }
        }
        if let Some(alpha) = self.alpha.filter(|alpha| !(0.0..=1.0).contains(alpha)) {
            return plan_err!("alpha must be from 0 to 1, not {alpha}");
        }
        if let (Some(lower), Some(upper)) = (self.lower_bound, self.upper_bound)
            && lower > upper
        {
            return plan_err!("lower_bound, {lower}, is above upper_bound, {upper}");
        }
        if self.fast_search && !self.use_index {
            return plan_err!("fast_search reads only the index, so use_index cannot be false");
        }
        if let Some(score) = self
            .score_fields()
            .iter()
            .find(|score| schema.field(score.name()).is_some())
        {
            return plan_err!(
                "the table has a column {}, which the search adds too; rename it",
                score.name()
            );
        }
        if let Some(query) = &self.vector {
            check_vector(schema, query, self.distance_type()?)?;
        }
        if let Some(query) = &self.text {
            self.text_options.queries(schema, query)?;
        }
        Ok(())
    }
}

pub(crate) fn distance_type(name: &str) -> Result<DistanceType> {
    DistanceType::try_from(name).map_err(|_| {
        plan_datafusion_err!("distance_type must be l2, cosine, dot or hamming, not '{name}'")
    })
}

fn column_type(schema: &Schema, column: &str) -> Result<DataType> {
    match schema.field(column) {
        Some(field) => Ok(field.data_type()),
        None => plan_err!("the table has no column '{column}'"),
    }
}

/// The type of the elements of a vector column, and how many each vector has.
pub(crate) fn vector_shape(schema: &Schema, column: &str) -> Result<(DataType, usize)> {
    let found = column_type(schema, column)?;
    match (
        get_vector_type(schema, column),
        get_vector_dim(schema, column),
    ) {
        (Ok((_, element)), Ok(dimension)) => Ok((element, dimension)),
        _ => {
            plan_err!("column '{column}' holds {found}, not vectors of one length such as FLOAT[3]")
        }
    }
}

/// Whether each row of a vector column holds a list of vectors.
pub(crate) fn is_multivector(schema: &Schema, column: &str) -> bool {
    matches!(column_type(schema, column), Ok(DataType::List(_)))
}

/// Refuses a distance that is not defined for vectors of `element`.
pub(crate) fn check_distance(
    column: &str,
    element: &DataType,
    distance: DistanceType,
) -> Result<()> {
    if (distance == DistanceType::Hamming) != (*element == DataType::UInt8) {
        return plan_err!(
            "distance_type {distance} does not apply to column '{column}', whose vectors hold {element}"
        );
    }
    Ok(())
}

fn check_vector(
    schema: &Schema,
    query: &VectorQuery,
    distance: Option<DistanceType>,
) -> Result<()> {
    let (column, value) = (&query.column, &query.value);
    let (element, dimension) = vector_shape(schema, column)?;
    if let Some(given) = query.dimensions.iter().find(|given| **given != dimension) {
        return plan_err!(
            "the query vector has dimension {given}, but column '{column}' has dimension {dimension}"
        );
    }
    if query.dimensions.len() != 1 && !is_multivector(schema, column) {
        return plan_err!(
            "the query has {} vectors, but column '{column}' holds one in each row",
            query.dimensions.len()
        );
    }
    let (range, is_whole) = match element {
        DataType::UInt8 => (0.0..=255.0, true),
        DataType::Int8 => (-128.0..=127.0, true),
        DataType::Float16 => (-65504.0..=65504.0, false),
        DataType::Float32 => (f64::from(f32::MIN)..=f64::from(f32::MAX), false),
        _ => (f64::MIN..=f64::MAX, false),
    };
    let fits = |number: f64| range.contains(&number) && (!is_whole || number.fract() == 0.0);
    if let Some(number) = value.iter().find(|number| !fits(**number)) {
        return plan_err!(
            "the query vector holds {number:?}, which is not a finite {element} as in column '{column}'"
        );
    }
    distance.map_or(Ok(()), |distance| {
        check_distance(column, &element, distance)
    })
}

/// As `EXPLAIN` shows it.
impl fmt::Display for Search {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(query) = &self.vector {
            write!(f, "nearest={}, ", query.column)?;
        }
        if let Some(query) = &self.text {
            write!(f, "match={}:{:?}, ", query.column, query.value)?;
            write!(f, "{}", self.text_options)?;
        }
        write!(f, "k={}", self.k)?;
        if let Some(distance_type) = &self.distance_type {
            write!(f, ", distance_type={distance_type}")?;
        }
        for (name, value) in [
            ("nprobes", self.nprobes),
            ("refine_factor", self.refine_factor),
            ("ef", self.ef),
            ("oversample_factor", self.oversample_factor),
        ] {
            if let Some(value) = value {
                write!(f, ", {name}={value}")?;
            }
        }
        for (name, value) in [
            ("lower_bound", self.lower_bound),
            ("upper_bound", self.upper_bound),
            ("alpha", self.alpha),
        ] {
            if let Some(value) = value {
                write!(f, ", {name}={value}")?;
            }
        }
        if self.fast_search {
            f.write_str(", fast_search=true")?;
        }
        if !self.use_index {
            f.write_str(", use_index=false")?;
        }
        Ok(())
    }
}
