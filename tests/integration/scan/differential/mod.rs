//! Random tables, histories and queries give what a `MemTable` of the same rows gives.
//!
//! `SEEDS=100..200` tries other seeds.

mod orders;
mod queries;
mod tables;

use arrow::compute::concat_batches;
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::TableProvider;
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::prelude::DataFrame;
use rand::Rng;
use rand::seq::IndexedRandom;

use self::queries::Queries;
use self::tables::Case;
use super::*;

const QUERIES: usize = 45;

/// The rows as bytes, sorted. Unlike text, these tell the NaNs and the zeros apart.
async fn answer(frame: Result<DataFrame>) -> Result<Vec<Vec<u8>>> {
    let batches = frame?.collect().await?;
    let Some(first) = batches.first() else {
        return Ok(Vec::new());
    };
    let all = concat_batches(first.schema_ref(), &batches)?;
    let fields = all
        .columns()
        .iter()
        .map(|array| SortField::new(array.data_type().clone()));
    let rows = RowConverter::new(fields.collect())?.convert_columns(all.columns())?;
    let mut rows: Vec<_> = rows.iter().map(|row| row.data().to_vec()).collect();
    rows.sort();
    Ok(rows)
}

/// Returns how many queries had rows.
async fn check(seed: u64) -> usize {
    let mut case = Case::new(seed).await;
    for step in 0..5 {
        if step == 2 {
            let column = case.some_column();
            case.index(column).await;
        }
        case.change(step).await;
    }
    case.index_by_seed(seed).await;
    case.change_statistics(seed).await;
    let mut options = LanceOptions::default();
    options.string_views = case.random.random_bool(0.7);
    options.late_materialization = case.random.random_bool(0.8);
    options.io_buffer_size = *[100_000, 256 << 20].choose(&mut case.random).unwrap();
    let provider = case.stored.provider().await.with_options(options);
    let expected = case.expected(&provider.schema()).await;
    let memory = session();
    let table = MemTable::try_new(expected.schema(), vec![vec![expected.clone()]]).unwrap();
    memory.register_table("t", Arc::new(table)).unwrap();
    let sessions = [session_with(provider.clone()), session_with(provider)];
    sessions[1].install_lance().unwrap();

    let (mut with_rows, mut queries) = (
        0,
        Queries {
            random: &mut case.random,
            rows: &expected,
        },
    );
    for number in 0..QUERIES {
        let query = queries.query();
        let Ok(wanted) = answer(query(memory.table("t").await.unwrap())).await else {
            continue;
        };
        let frame = query(sessions[number % 2].table("t").await.unwrap()).unwrap();
        let context = format!(
            "query {number}\n{}\n{}",
            frame.logical_plan(),
            case.history.join("\n")
        );
        let found = answer(Ok(frame))
            .await
            .unwrap_or_else(|error| panic!("{error}\n{context}"));
        assert!(
            found == wanted,
            "{} rows, not these {}: {context}",
            found.len(),
            wanted.len()
        );
        with_rows += usize::from(!found.is_empty());
    }
    with_rows
}

#[tokio::test(flavor = "multi_thread")]
async fn answers_equal_those_from_memory() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..12".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let (mut asked, mut with_rows) = (0, 0);
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        with_rows += check(seed).await;
        asked += QUERIES;
    }
    assert!(
        with_rows * 2 > asked,
        "only {with_rows} of {asked} queries had rows"
    );
}
