//! A wide web-analytics table with skewed keys and long URLs, and its queries.

use std::sync::Arc;

use arrow::array::*;
use rand::Rng;
use rand::rngs::StdRng;

use crate::compare::Query;
use crate::data::{generated, skewed};
use crate::tpch_data::Batches;

const ROWS: i64 = 2_000_000;
const MICROS_PER_ROW: i64 = 1_200_000;
/// Text columns with few values, and how many each has.
const LABELS: [(&str, u32); 6] = [
    ("country", 200),
    ("city", 20_000),
    ("browser", 40),
    ("os", 12),
    ("language", 90),
    ("campaign", 3000),
];
const NUMBERS: [(&str, u32); 8] = [
    ("site", 5000),
    ("region", 900),
    ("screen_width", 2500),
    ("screen_height", 1500),
    ("load_ms", 60_000),
    ("seconds", 3600),
    ("clicks", 50),
    ("ad", 20),
];

/// Spreads a rank over all 64 bits, as a hashed id is.
fn hashed(rank: u32) -> u64 {
    (u64::from(rank) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// About 130 bytes. A few pages get most of the visits.
fn url(random: &mut StdRng) -> String {
    let page = skewed(random, 1_000_000);
    let (id, host) = (hashed(page), hashed(page) % 3000);
    let section = ["news", "shop", "search", "video", "forum"][page as usize % 5];
    let tracking = "&utm_source=newsletter&utm_medium=email".repeat(page as usize % 4);
    format!("https://www.site-{host}.example/{section}/item-{page}?session={id:016x}{tracking}")
}

/// Four weeks of visits from 2024-01-01, in the order of their time.
pub(crate) fn visits() -> Batches {
    generated(ROWS, |random, ids| {
        let times = ids.clone();
        let times = times.map(|id| 1_704_067_200_000_000 + id * MICROS_PER_ROW);
        let users = ids.clone();
        let users = users.map(|_| hashed(skewed(random, 2_000_000)).cast_signed());
        let mut columns: Vec<(&str, ArrayRef)> = vec![
            (
                "ts",
                Arc::new(TimestampMicrosecondArray::from_iter_values(times)),
            ),
            ("user_id", Arc::new(Int64Array::from_iter_values(users))),
        ];
        let mut texts = |text: &dyn Fn(&mut StdRng) -> Option<String>| -> ArrayRef {
            Arc::new(ids.clone().map(|_| text(random)).collect::<StringArray>())
        };
        columns.push(("url", texts(&|random| Some(url(random)))));
        let referrer = |random: &mut StdRng| random.random_bool(0.6).then(|| url(random));
        columns.push(("referrer", texts(&referrer)));
        let phrase = |random: &mut StdRng| {
            let words = [(); 3].map(|_| format!("word{}", skewed(random, 5000)));
            random.random_bool(0.15).then(|| words.join(" "))
        };
        columns.push(("phrase", texts(&phrase)));
        for (name, count) in LABELS {
            let label = |random: &mut StdRng| Some(format!("{name}-{}", skewed(random, count)));
            columns.push((name, texts(&label)));
        }
        for (name, count) in NUMBERS {
            let numbers = ids.clone().map(|_| skewed(random, count).cast_signed());
            columns.push((name, Arc::new(Int32Array::from_iter_values(numbers))));
        }
        let columns = columns.into_iter().map(|(name, array)| (name, array, true));
        RecordBatch::try_from_iter_with_nullable(columns).unwrap()
    })
}

pub(crate) fn queries() -> Vec<Query> {
    let top = |name: &str, key: &str, value: &str, filter: &str| {
        let sql = format!(
            "SELECT {key} AS k, {value} AS v FROM visits WHERE {filter} \
             GROUP BY k ORDER BY v DESC, k LIMIT 10"
        );
        Query::new(name, &sql)
    };
    vec![
        Query::new("users", "SELECT count(DISTINCT user_id) FROM visits"),
        top("top users", "user_id", "count(*)", "true"),
        top("top URLs", "url", "count(*)", "true"),
        top("top phrases", "phrase", "count(*)", "phrase IS NOT NULL"),
        top("users by city", "city", "count(DISTINCT user_id)", "true"),
        top("URL length by site", "site", "avg(length(url))", "true"),
        top("one site's URLs", "url", "count(*)", "site = 62"),
        top("searches", "country", "count(*)", "url LIKE '%/search/%'"),
        top(
            "referring hosts",
            "split_part(referrer, '/', 3)",
            "count(*)",
            "referrer IS NOT NULL",
        ),
        Query::new(
            "browsers",
            "SELECT browser, os, count(*), sum(seconds), max(load_ms) FROM visits GROUP BY 1, 2",
        ),
        Query::new(
            "hours",
            "SELECT date_trunc('hour', ts), count(*), sum(clicks) FROM visits WHERE ad > 0 GROUP BY 1",
        ),
        // Statistics cannot prune by this filter, and all its rows lie at the start of the table.
        top(
            "first week",
            "split_part(url, '/', 4)",
            "sum(seconds)",
            "date_part('week', ts) = 1",
        ),
    ]
}
