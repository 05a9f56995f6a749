//! Pauses one statement at a request to the store, runs others to their end, and lets it go on.
//!
//! Whatever was acknowledged must then have taken effect once, in some serial order, and Lance must
//! read the result. Each test takes a seeded sample of the requests. `INTERLEAVINGS=all` takes all
//! of them, `INTERLEAVINGS=7` another sample, and `FIRST=Optimize` pauses only that kind.

mod branches;
mod model;
mod names;
mod partitioned;
mod primary_key;

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray};
use arrow::datatypes::Int64Type;
use datafusion::error::Result;
use datafusion_lance::{Dataset, Error, LanceTableProvider};
use futures::TryStreamExt;
use lance::index::DatasetIndexExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::faulty_store::{Faulty, puts_manifest};
use super::scratch::*;
use model::Kind::*;
use model::{KINDS, Kind, Row, Statement, Table};

#[tokio::test]
async fn another_statement_runs() {
    explore(&KINDS.map(|kind| vec![Statement(kind, 2)]), 1).await;
}

#[tokio::test]
async fn another_statement_an_insert_and_a_vacuum_run() {
    let followed = |kind| {
        vec![
            Statement(kind, 2),
            Statement(Insert, 3),
            Statement(Vacuum, 4),
        ]
    };
    explore(&KINDS.map(followed), 1).await;
}

#[tokio::test]
async fn the_table_is_dropped_and_created() {
    let again = vec![Statement(DropTable, 2), Statement(Create, 3)];
    // With these, the new table has the version that the first statement read.
    let inserts = (4..8).map(|n| Statement(Insert, n));
    explore(
        &[again.clone(), again.into_iter().chain(inserts).collect()],
        6,
    )
    .await;
}

/// Pauses each kind of statement for each of the `sequences`, at `samples` of its requests.
async fn explore(sequences: &[Vec<Statement>], samples: usize) {
    let choice = std::env::var("INTERLEAVINGS").unwrap_or_default();
    let random = &mut StdRng::seed_from_u64(choice.parse().unwrap_or(0));
    let only = std::env::var("FIRST").ok();
    let originals = [original(false).await, original(true).await];
    let (mut outcomes, mut faults) = (BTreeMap::<_, usize>::new(), vec![]);
    for kind in KINDS {
        if only
            .as_ref()
            .is_some_and(|only| *only != format!("{kind:?}"))
        {
            continue;
        }
        let first = Statement(kind, 1);
        let requests = [
            requests(&originals[0], first).await,
            requests(&originals[1], first).await,
        ];
        for others in sequences {
            let stable = random.random_range(0..2);
            let pauses = match choice.as_str() {
                "all" => Vec::from_iter(0..requests[stable].len()),
                _ => sample(&requests[stable], samples, random),
            };
            for pause in pauses {
                match Box::pin(interleave(&originals[stable], first, pause, others)).await {
                    Ok(outcome) => *outcomes.entry(outcome).or_default() += 1,
                    Err(fault) => faults.push(format!(
                        "{kind:?} paused at {pause} ({}) for {others:?}, stable row ids {}: {fault}",
                        requests[stable][pause],
                        stable == 1
                    )),
                }
            }
        }
    }
    println!("{outcomes:?}");
    assert!(
        faults.is_empty(),
        "{} faults:\n{}",
        faults.len(),
        faults.join("\n")
    );
    assert!(outcomes.contains_key(&Outcome::Acknowledged));
}

/// Most requests are reads before the commit, so those that write, and the next ones, weigh more.
fn sample(requests: &[String], count: usize, random: &mut StdRng) -> Vec<usize> {
    let weight = |at: &usize| {
        let nearby = &requests[at.saturating_sub(2)..=*at];
        match requests[*at].split(' ').next() {
            _ if puts_manifest(&requests[*at]) => 20.0,
            _ if nearby.iter().any(|request| puts_manifest(request)) => 5.0,
            Some("put" | "delete") => 3.0,
            _ => 1.0,
        }
    };
    let all = Vec::from_iter(0..requests.len());
    all.choose_multiple_weighted(random, count, weight)
        .unwrap()
        .copied()
        .collect()
}

async fn original(stable_row_ids: bool) -> Faulty {
    let store = Faulty::default();
    let context = store.database().await;
    run_all(&context, &[&model::create(stable_row_ids)]).await;
    run_all(&context, &model::HISTORY).await;
    store
}

async fn requests(original: &Faulty, statement: Statement) -> Vec<String> {
    let store = original.fork();
    let context = store.database().await;
    store.fail(0..0, false);
    run_all(&context, &[&statement.sql()]).await;
    store.requests()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Acknowledged,
    Conflict,
    Unknown,
    /// Such as for a table or a version that is gone.
    Failed,
}

fn outcome<T>(result: &Result<T>) -> Outcome {
    match result.as_ref().map_err(Error::find) {
        Ok(_) => Outcome::Acknowledged,
        Err(Some(Error::Conflict { .. })) => Outcome::Conflict,
        Err(Some(Error::OutcomeUnknown { .. })) => Outcome::Unknown,
        Err(_) => Outcome::Failed,
    }
}

/// Returns how `first` went, or what is wrong.
async fn interleave(
    original: &Faulty,
    first: Statement,
    pause: usize,
    others: &[Statement],
) -> Result<Outcome, String> {
    let store = original.fork();
    let (context, other, text) = (
        store.database().await,
        store.client().database().await,
        first.sql(),
    );
    let run_others = async {
        let mut results = vec![];
        for statement in others {
            results.push(sql(&other, &statement.sql()).await);
        }
        results
    };
    let trigger = move |number, _: &str| number == pause;
    let (result, results) = store
        .interleave(trigger, sql(&context, &text), run_others)
        .await;
    let (went, results) = (outcome(&result), results.unwrap_or_default());
    let errors = std::iter::once(&result).chain(&results);
    let errors =
        Vec::from_iter(errors.map(|result| result.as_ref().err().map(ToString::to_string)));

    let acknowledged = others
        .iter()
        .zip(&results)
        .filter(|(_, result)| result.is_ok());
    let acknowledged = Vec::from_iter(acknowledged.map(|(statement, _)| *statement));
    let mut orders = vec![];
    if went != Outcome::Acknowledged {
        orders.push(acknowledged.clone());
    }
    if matches!(went, Outcome::Acknowledged | Outcome::Unknown) {
        let at_each_place = (0..=acknowledged.len())
            .map(|at| [&acknowledged[..at], &[first], &acknowledged[at..]].concat());
        orders.extend(at_each_place);
    }
    let found = stored(&store)
        .await
        .map_err(|error| format!("{error}, after {errors:?}"))?;
    if !orders
        .iter()
        .any(|order| model::run_serially(order).as_ref() == Ok(&found))
    {
        return Err(format!("no order gives {found:?}, after {errors:?}"));
    }
    if let [second] = others
        && (went == Outcome::Unknown
            || must_both_succeed(first.0, second.0) && errors.iter().any(Option::is_some))
    {
        return Err(format!("one failed: {errors:?}"));
    }
    Ok(went)
}

fn must_both_succeed(first: Kind, second: Kind) -> bool {
    let changes_rows = |kind| {
        matches!(
            kind,
            Insert
                | InsertByName
                | ReplaceWhere
                | Copy
                | Replace
                | UpdateByKey
                | UpdateByValue
                | Backfill
                | BackfillKey
                | Delete
                | Merge
                | Truncate
                | Optimize
                | Cluster
        )
    };
    let appends = |kind| matches!(kind, Insert | InsertByName | EvolvingInsert);
    changes_rows(first) && changes_rows(second) || appends(first) && appends(second)
}

/// The table as Lance reads it.
async fn stored(store: &Faulty) -> Result<Option<Table>, Box<dyn std::error::Error>> {
    let context = store.client().database().await;
    if !context.table_exist("t")? {
        return Ok(None);
    }
    let provider = context.table_provider("t").await?;
    let dataset = provider
        .downcast_ref::<LanceTableProvider>()
        .unwrap()
        .dataset()
        .await?;
    dataset.validate().await?;
    let (rows, indexes) = (rows(&dataset, None).await?, dataset.load_indices().await?);
    for index in indexes.iter() {
        let column = &dataset.schema().field_by_id(index.fields[0]).unwrap().name;
        // The second finds an entry that points to another row.
        for least in [-1000, 5] {
            let mut expected = rows.clone();
            expected.retain(|row| row[column] > least);
            if self::rows(&dataset, Some(&format!("{column} > {least}"))).await? != expected {
                return Err(format!("the index {} is wrong", index.name).into());
            }
        }
    }
    let tags = dataset.tags().list().await?;
    for tag in tags.keys() {
        self::rows(&dataset.checkout_version(tag.as_str()).await?, None).await?;
    }
    Ok(Some(Table {
        rows,
        columns: dataset
            .schema()
            .fields
            .iter()
            .map(|field| field.name.clone())
            .collect(),
        indexes: indexes.iter().map(|index| index.name.clone()).collect(),
        tags: tags.into_keys().collect(),
        properties: (dataset
            .config()
            .keys()
            .filter(|key| key.starts_with("note"))
            .cloned())
        .collect(),
        comment: dataset
            .schema()
            .field("id")
            .unwrap()
            .metadata
            .get("comment")
            .cloned(),
    }))
}

async fn rows(dataset: &Dataset, filter: Option<&str>) -> lance::Result<Vec<Row>> {
    let (mut scanner, mut rows) = (dataset.scan(), vec![]);
    if let Some(filter) = filter {
        scanner.filter(filter)?;
    }
    let mut batches = scanner.try_into_stream().await?;
    while let Some(batch) = batches.try_next().await? {
        rows.extend((0..batch.num_rows()).map(|row| {
            let columns = batch.schema_ref().fields().iter().zip(batch.columns());
            let values = columns.filter(|(_, column)| column.is_valid(row));
            let values = values.map(|(field, column)| {
                (
                    field.name().clone(),
                    column.as_primitive::<Int64Type>().value(row),
                )
            });
            values.collect::<Row>()
        }));
    }
    rows.sort();
    Ok(rows)
}
