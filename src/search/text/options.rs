//! How the words of a text search match, and the queries of Lance's that say the same.

use std::fmt;

use arrow::datatypes::DataType;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use lance::datatypes::Schema;
use lance_index::scalar::inverted::DocumentGranularity;
use lance_index::scalar::inverted::query::{
    FtsQuery, FtsQueryNode, MatchQuery, Operator, PhraseQuery,
};
use serde::{Deserialize, Serialize};

use super::{MAX_FUZZINESS, MAX_SLOP, is_boost, json};
use crate::search::{Query, column_type};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TextOptions {
    /// Searched as well as the column of the query.
    pub(crate) other_columns: Vec<String>,
    /// A factor for the scores in each column.
    pub(crate) boosts: Option<Vec<f64>>,
    pub(crate) phrase: bool,
    pub(crate) slop: Option<usize>,
    pub(crate) operator: Option<String>,
    pub(crate) fuzziness: Option<usize>,
    /// Whether the query is in Lance's JSON form, and not plain words.
    pub(crate) json: bool,
}

impl TextOptions {
    /// The queries, each with a factor for its scores. A row has the best of its scores.
    pub(in crate::search) fn queries(
        &self,
        schema: &Schema,
        query: &Query<String>,
    ) -> Result<Vec<(FtsQuery, f32)>> {
        self.check()?;
        let columns = Vec::from_iter([&query.column].into_iter().chain(&self.other_columns));
        let boosts = self.boosts.clone().unwrap_or(vec![1.0; columns.len()]);
        if boosts.len() != columns.len() {
            return plan_err!(
                "boosts must have a number for each of the {} columns, but has {}",
                columns.len(),
                boosts.len()
            );
        }
        let mut queries = Vec::new();
        for (column, boost) in columns.into_iter().zip(boosts) {
            if !is_boost(boost) {
                return plan_err!("a boost must be from 0 to 1000000, not {boost}");
            }
            check_column(schema, column)?;
            let mut query = self.query(&query.value)?;
            complete(&mut query, column);
            for column in query.columns() {
                check_column(schema, &column)?;
            }
            queries.push((query, boost as f32));
        }
        Ok(queries)
    }

    fn check(&self) -> Result<()> {
        let of_words = [
            ("operator", self.operator.is_some()),
            ("fuzziness", self.fuzziness.is_some()),
        ];
        let of_phrase = [("phrase", self.phrase), ("slop", self.slop.is_some())];
        let first = |options: [(&'static str, bool); 2]| {
            (options.into_iter()).find_map(|(name, is_given)| is_given.then_some(name))
        };
        if let Some(name) = first(of_words).or(first(of_phrase)).filter(|_| self.json) {
            return plan_err!("{name} does not apply to a JSON query; say it in the JSON");
        }
        if let Some(name) = first(of_words).filter(|_| self.phrase) {
            return plan_err!("{name} does not apply to a phrase");
        }
        if self.slop.is_some() && !self.phrase {
            return plan_err!("slop applies only to a phrase; add phrase => true");
        }
        for (name, value, max) in [
            ("slop", self.slop, MAX_SLOP),
            ("fuzziness", self.fuzziness, MAX_FUZZINESS),
        ] {
            if let Some(value) = value.filter(|value| *value > max as usize) {
                return plan_err!("{name} must be from 0 to {max}, not {value}");
            }
        }
        Ok(())
    }

    fn query(&self, text: &str) -> Result<FtsQuery> {
        // An empty query finds nothing, in either form.
        if self.json && !text.is_empty() {
            return json::parse(text);
        }
        if self.phrase {
            let slop = self.slop.unwrap_or(0) as u32;
            return Ok(PhraseQuery::new(text.to_owned()).with_slop(slop).into());
        }
        let operator = self.operator.as_deref().unwrap_or("or");
        let operator = Operator::try_from(operator).map_err(|_| {
            plan_datafusion_err!("operator must be 'and' or 'or', not '{operator}'")
        })?;
        let words = MatchQuery::new(text.to_owned()).with_operator(operator);
        let fuzziness = self.fuzziness.unwrap_or(0) as u32;
        Ok(words.with_fuzziness(Some(fuzziness)).into())
    }
}

/// Gives `column` to each part of `query` that names none, and makes each row one document.
fn complete(query: &mut FtsQuery, column: &str) {
    let complete_words = |words: &mut MatchQuery| {
        words.column.get_or_insert_with(|| column.to_owned());
        words.fuzziness.get_or_insert(0);
        words.document_granularity = Some(DocumentGranularity::Row);
    };
    match query {
        FtsQuery::Match(words) => complete_words(words),
        FtsQuery::MultiMatch(any) => any.match_queries.iter_mut().for_each(complete_words),
        FtsQuery::Phrase(phrase) => {
            phrase.column.get_or_insert_with(|| column.to_owned());
            phrase.document_granularity = Some(DocumentGranularity::Row);
        }
        FtsQuery::Boost(boost) => {
            complete(&mut boost.positive, column);
            complete(&mut boost.negative, column);
        }
        FtsQuery::Boolean(parts) => {
            let parts = [&mut parts.must, &mut parts.should, &mut parts.must_not];
            (parts.into_iter().flatten()).for_each(|part| complete(part, column));
        }
        FtsQuery::CombinedFields(_) => {}
    }
}

fn check_column(schema: &Schema, column: &str) -> Result<()> {
    let found = column_type(schema, column)?;
    let text = match &found {
        DataType::List(item) | DataType::LargeList(item) => item.data_type(),
        other => other,
    };
    if !matches!(text, DataType::Utf8 | DataType::LargeUtf8) {
        return plan_err!("column '{column}' holds {found}, not text");
    }
    Ok(())
}

/// The options that were given, each followed by a comma, as `EXPLAIN` shows them.
impl fmt::Display for TextOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let others = Some(self.other_columns.join("|")).filter(|all| !all.is_empty());
        let boosts = (self.boosts.as_ref())
            .map(|boosts| Vec::from_iter(boosts.iter().map(f64::to_string)).join("|"));
        for (name, value) in [
            ("other_columns", others),
            ("boosts", boosts),
            ("phrase", self.phrase.then(|| true.to_string())),
            ("slop", self.slop.map(|slop| slop.to_string())),
            ("operator", self.operator.clone()),
            ("fuzziness", self.fuzziness.map(|edits| edits.to_string())),
            ("json", self.json.then(|| true.to_string())),
        ] {
            if let Some(value) = value {
                write!(f, "{name}={value}, ")?;
            }
        }
        Ok(())
    }
}
