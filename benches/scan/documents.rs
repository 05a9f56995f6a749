//! Tables of the kinds that Lance's users store, with their queries.

use std::path::Path;
use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::Int64Type;
use rand::Rng;

use crate::compare::Query;
use crate::data::{generated, skewed};
use crate::tpch_data::Batches;

const DOCUMENT_ROWS: i64 = 304_000;
const SALES_ROWS: i64 = 3_000_000;

/// The text of the file at `path`, or of the UTF-8 files under it in the order of their names.
pub(crate) fn read_text(path: &Path) -> String {
    let Ok(entries) = std::fs::read_dir(path) else {
        return std::fs::read_to_string(path).unwrap_or_default();
    };
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.sort();
    paths.iter().map(|path| read_text(path)).collect()
}

/// Each row has the next 1 kB or so of `text`, which starts again when it ends.
pub(crate) fn documents(text: String) -> Batches {
    assert!(text.len() > 1 << 20, "--text needs 1 MiB of text or more");
    let mut at = 0;
    generated(DOCUMENT_ROWS, move |random, ids| {
        let (mut texts, mut tags) = (StringBuilder::new(), ListBuilder::new(StringBuilder::new()));
        for _ in ids.clone() {
            let length = random.random_range(500..1500);
            let start = if at + length > text.len() { 0 } else { at };
            at = text.floor_char_boundary(start + length);
            texts.append_value(&text[start..at]);
            tags.append_value([(); 4].map(|_| Some(format!("tag-{}", skewed(random, 500)))));
        }
        let tokens = ids.clone().map(|_| {
            let token = |_| Some(i64::from(skewed(random, 30_000)));
            Some(Vec::from_iter((0..100).map(token)))
        });
        let tokens = ListArray::from_iter_primitive::<Int64Type, _, _>(Vec::from_iter(tokens));
        let sources = ids
            .clone()
            .map(|_| format!("site-{}.example", skewed(random, 2000)));
        let sources = StringArray::from_iter_values(Vec::from_iter(sources));
        let years =
            Int32Array::from_iter_values(ids.clone().map(|_| random.random_range(1995..2026)));
        let origin = [
            ("source", Arc::new(sources) as ArrayRef),
            ("year", Arc::new(years)),
        ];
        let origin = StructArray::from(RecordBatch::try_from_iter(origin).unwrap());
        let scores = Float64Array::from_iter_values(ids.clone().map(|_| random.random()));
        let columns: [(_, ArrayRef); 6] = [
            ("id", Arc::new(Int64Array::from_iter_values(ids))),
            ("score", Arc::new(scores)),
            ("text", Arc::new(texts.finish())),
            ("tags", Arc::new(tags.finish())),
            ("tokens", Arc::new(tokens)),
            ("origin", Arc::new(origin)),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    })
}

pub(crate) fn document_queries() -> Vec<Query> {
    let queries = [
        (
            "like",
            "SELECT count(*) FROM docs WHERE text LIKE '%exception%'",
        ),
        ("length", "SELECT avg(length(text)) FROM docs"),
        (
            "array_has",
            "SELECT count(*) FROM docs WHERE array_has(tags, 'tag-7')",
        ),
        (
            "unnest tags",
            "SELECT tag, count(*) FROM (SELECT unnest(tags) AS tag FROM docs) GROUP BY tag",
        ),
        (
            "unnest tokens",
            "SELECT sum(token) FROM (SELECT unnest(tokens) AS token FROM docs)",
        ),
        ("struct", "SELECT origin FROM docs"),
        ("1% filter", "SELECT * FROM docs WHERE score < 0.01"),
        ("top-k", "SELECT * FROM docs ORDER BY score DESC LIMIT 10"),
        ("one row", "SELECT * FROM docs WHERE id = 123456"),
    ];
    queries.map(|(name, sql)| Query::new(name, sql)).into()
}

/// Four keys and nine amounts of `DECIMAL(7,2)`, two of which can be negative. 4% are NULL.
pub(crate) fn sales() -> Batches {
    generated(SALES_ROWS, |random, ids| {
        let mut columns: Vec<(String, ArrayRef)> = Vec::new();
        for (name, count) in [
            ("day", 1800),
            ("item", 18_000),
            ("customer", 100_000),
            ("store", 12),
        ] {
            let keys = ids.clone().map(|_| random.random_range(0..count));
            columns.push((
                name.to_owned(),
                Arc::new(Int32Array::from_iter_values(keys)),
            ));
        }
        for number in 0..9 {
            let least = if number < 7 { 0 } else { -10_000 };
            let amount = |_| {
                let cents = random.random_range(least..20_000_i128) * random.random_range(1..=100);
                random.random_bool(0.96).then_some(cents)
            };
            let amounts: Decimal128Array = ids.clone().map(amount).collect();
            let amounts = amounts.with_precision_and_scale(7, 2).unwrap();
            columns.push((format!("amount_{number}"), Arc::new(amounts)));
        }
        RecordBatch::try_from_iter(columns).unwrap()
    })
}

pub(crate) fn sales_queries() -> Vec<Query> {
    let queries = [
        (
            "sums",
            "SELECT sum(amount_0), sum(amount_1), sum(amount_8) FROM sales",
        ),
        (
            "by store",
            "SELECT store, sum(amount_0 - amount_7) FROM sales GROUP BY store",
        ),
        (
            "filter",
            "SELECT count(*) FROM sales WHERE amount_2 > 15000",
        ),
        ("one item", "SELECT * FROM sales WHERE item = 4242"),
        ("everything", "SELECT * FROM sales"),
    ];
    queries.map(|(name, sql)| Query::new(name, sql)).into()
}
