//! Lance's JSON form of a text query.
//!
//! Lance 14.0.2's `inverted::parser::from_json` skips a key that it does not know, and takes the
//! default for a value that it cannot read. So the JSON is checked first.

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use lance_index::scalar::inverted::parser::from_json;
use lance_index::scalar::inverted::query::{FtsQuery, Operator};
use serde_json::Value;

use super::{MAX_FUZZINESS, MAX_SLOP, is_boost};
use crate::error::without_source_positions;

/// Lance plans and runs a query by recursion.
const MAX_DEPTH: usize = 16;

/// What a key holds.
#[derive(Clone, Copy)]
enum Shape {
    Text,
    Texts,
    Count(u32),
    Boost,
    Boosts,
    AndOr,
    Row,
    Query,
    Queries,
    Matches,
}

type Keys = &'static [(&'static str, Shape)];

const MATCH: Keys = &[
    ("column", Shape::Text),
    ("terms", Shape::Text),
    ("boost", Shape::Boost),
    ("operator", Shape::AndOr),
    ("fuzziness", Shape::Count(MAX_FUZZINESS)),
    ("max_expansions", Shape::Count(u32::MAX)),
    ("prefix_length", Shape::Count(u32::MAX)),
    ("document_granularity", Shape::Row),
];

const KINDS: [(&str, Keys); 6] = [
    ("match", MATCH),
    (
        "phrase",
        &[
            ("column", Shape::Text),
            ("terms", Shape::Text),
            ("slop", Shape::Count(MAX_SLOP)),
            ("document_granularity", Shape::Row),
        ],
    ),
    (
        "boolean",
        &[
            ("must", Shape::Queries),
            ("should", Shape::Queries),
            ("must_not", Shape::Queries),
        ],
    ),
    (
        "boost",
        &[
            ("positive", Shape::Query),
            ("negative", Shape::Query),
            ("negative_boost", Shape::Boost),
        ],
    ),
    ("multi_match", &[("match_queries", Shape::Matches)]),
    (
        "combined_fields",
        &[
            ("query", Shape::Text),
            ("columns", Shape::Texts),
            ("boost", Shape::Boosts),
            ("operator", Shape::AndOr),
        ],
    ),
];

pub(super) fn parse(text: &str) -> Result<FtsQuery> {
    let query: Value = serde_json::from_str(text)
        .map_err(|error| plan_datafusion_err!("the query is not JSON: {error}"))?;
    check_query(&query, 1)?;
    from_json(text).map_err(|error| {
        let reason = without_source_positions(&error.to_string());
        plan_datafusion_err!("bad JSON query: {reason}")
    })
}

fn check_query(query: &Value, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return plan_err!("a JSON query may be nested {MAX_DEPTH} deep at most");
    }
    let only = query.as_object().filter(|query| query.len() == 1);
    let found = (KINDS.into_iter()).find_map(|(kind, keys)| Some((kind, keys, only?.get(kind)?)));
    let Some((kind, keys, body)) = found else {
        return plan_err!(
            "a JSON query is an object with one key, which is one of {}",
            KINDS.map(|(kind, _)| kind).join(", ")
        );
    };
    check_keys(kind, keys, body, depth)?;
    let has = |key: &str| body[key].as_array().is_some_and(|parts| !parts.is_empty());
    if kind == "boolean" && !has("must") && !has("should") {
        return plan_err!("a boolean query needs a query in must or in should");
    }
    Ok(())
}

fn check_keys(kind: &str, keys: Keys, body: &Value, depth: usize) -> Result<()> {
    let Some(body) = body.as_object() else {
        return plan_err!("a {kind} query must be a JSON object");
    };
    for (key, value) in body {
        let Some((_, shape)) = keys.iter().find(|(known, _)| known == key) else {
            let known = Vec::from_iter(keys.iter().map(|(known, _)| *known)).join(", ");
            return plan_err!("a {kind} query has no key '{key}'; it has {known}");
        };
        if !value.is_null() && !shape.fits(value, depth)? {
            return plan_err!("'{key}' of a {kind} query must be {}", shape.describe());
        }
    }
    Ok(())
}

impl Shape {
    fn fits(self, value: &Value, depth: usize) -> Result<bool> {
        let each = |fits: &dyn Fn(&Value) -> Result<bool>| -> Result<bool> {
            let mut items = value.as_array().into_iter().flatten();
            items.try_fold(value.is_array(), |all, item| Ok(all && fits(item)?))
        };
        Ok(match self {
            Self::Text => value.is_string(),
            Self::Count(max) => value.as_u64().is_some_and(|count| count <= max.into()),
            Self::Boost => value.as_f64().is_some_and(is_boost),
            Self::AndOr => (value.as_str()).is_some_and(|name| Operator::try_from(name).is_ok()),
            Self::Row => value == "row",
            Self::Query => check_query(value, depth + 1).map(|()| true)?,
            Self::Texts => each(&|item| Self::Text.fits(item, depth))?,
            Self::Boosts => each(&|item| Self::Boost.fits(item, depth))?,
            Self::Queries => each(&|item| Self::Query.fits(item, depth))?,
            Self::Matches => each(&|item| check_keys("match", MATCH, item, depth).map(|()| true))?,
        })
    }

    fn describe(self) -> String {
        match self {
            Self::Count(max) => return format!("a whole number from 0 to {max}"),
            Self::Text => "a string",
            Self::Texts => "a list of strings",
            Self::Boost => "a number from 0 to 1000000",
            Self::Boosts => "a list of numbers from 0 to 1000000",
            Self::AndOr => "\"and\" or \"or\"",
            Self::Row => "\"row\"",
            Self::Query => "a query",
            Self::Queries | Self::Matches => "a list of queries",
        }
        .to_owned()
    }
}
