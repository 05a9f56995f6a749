//! The statements that change names, against each other, against writers, and when they are killed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::common::runtime::SpawnedTask;

use super::super::faulty_store::Faulty;
use super::super::scratch::*;
use super::{Outcome, outcome};

const RENAME: &str = "ALTER TABLE s.a RENAME TO b";
const STATEMENTS: [&str; 6] = [
    RENAME,
    "INSERT INTO s.a VALUES (2)",
    "DROP TABLE s.a",
    "CREATE TABLE s.b AS SELECT CAST(4 AS BIGINT) AS n",
    "ALTER TABLE s.a RENAME TO e.c",
    "DROP SCHEMA e",
];

async fn original() -> Faulty {
    let store = Faulty::default();
    let statements = [
        "CREATE SCHEMA s",
        "CREATE SCHEMA e",
        "CREATE TABLE s.a AS SELECT CAST(1 AS BIGINT) AS n",
    ];
    run_all(&store.database().await, &statements).await;
    store
}

/// The rows under each name, and then whether the schema `e` exists.
async fn stored(store: &Faulty) -> Vec<Option<Vec<i64>>> {
    let (context, mut found) = (store.client().database().await, vec![]);
    for name in ["s.a", "s.b", "e.c"] {
        found.push(match context.table_exist(name).unwrap_or(false) {
            true => Some(sorted(
                numbers(&context, &format!("SELECT n FROM {name}")).await,
            )),
            false => None,
        });
    }
    let schema = context.catalog("datafusion").unwrap().schema("e");
    found.push(schema.map(|_| vec![]));
    found
}

/// What the statements leave when they run in this order, if all succeed.
async fn serially(original: &Faulty, statements: &[&str]) -> Option<Vec<Option<Vec<i64>>>> {
    let store = original.fork();
    let context = store.database().await;
    for statement in statements {
        sql(&context, statement).await.ok()?;
    }
    Some(stored(&store).await)
}

/// The numbers of the requests with which `statement` writes.
async fn writes(original: &Faulty, statement: &str) -> Vec<usize> {
    let store = original.fork();
    let context = store.database().await;
    store.fail(0..0, false);
    run_all(&context, &[statement]).await;
    let requests = store.requests().into_iter().enumerate();
    let all = std::env::var("INTERLEAVINGS").is_ok_and(|choice| choice == "all");
    let puts = requests.filter(|(_, request)| all || super::puts_manifest(request));
    // The request after a put is paused with the put in effect.
    puts.flat_map(|(at, _)| [at, at + 1]).collect()
}

#[tokio::test]
async fn statements_on_a_schema_take_effect_in_some_order() {
    let original = original().await;
    let mut serial = HashMap::new();
    for first in STATEMENTS {
        let pauses = writes(&original, first).await;
        assert!(!pauses.is_empty());
        for second in STATEMENTS.into_iter().filter(|second| *second != first) {
            for &pause in &pauses {
                let store = original.fork();
                let (ours, theirs) = (store.database().await, store.client().database().await);
                let trigger = move |number, _: &str| number == pause;
                let both = store.interleave(trigger, sql(&ours, first), sql(&theirs, second));
                let (went, other) = both.await;
                let mut orders = vec![];
                let others =
                    Vec::from_iter(other.as_ref().is_some_and(Result::is_ok).then_some(second));
                if outcome(&went) != Outcome::Acknowledged {
                    orders.push(others.clone());
                }
                if matches!(outcome(&went), Outcome::Acknowledged | Outcome::Unknown) {
                    orders.push([&[first][..], &others].concat());
                    orders.push([&others, &[first][..]].concat());
                }
                let (found, mut fits) = (Some(stored(&store).await), false);
                for order in orders {
                    if !serial.contains_key(&order) {
                        serial.insert(order.clone(), serially(&original, &order).await);
                    }
                    fits |= serial[&order] == found;
                }
                assert!(
                    fits,
                    "{first} paused at {pause} for {second}: {found:?} after {went:?} and {other:?}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_rename_that_is_cut_off_leaves_the_table_under_one_name() {
    let original = original().await;
    let states = [
        serially(&original, &[]).await,
        serially(&original, &[RENAME]).await,
    ];
    let mut seen = [false; 2];
    for pause in 0.. {
        let store = original.fork();
        let context = store.database().await;
        // What others find while it is paused is what it would leave if it were killed there.
        let trigger = move |number, _: &str| number == pause;
        let both = store.interleave(trigger, sql(&context, RENAME), stored(&store));
        let (_, found @ Some(_)) = both.await else {
            break;
        };
        let state = states.iter().position(|state| *state == found);
        seen[state.unwrap_or_else(|| panic!("at {pause}: {found:?}"))] = true;
    }
    assert_eq!(seen, [true; 2]);
}

/// A local folder is moved without a request to pause at, so the writers just race the renames.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn writers_that_race_a_folder_s_rename_lose_and_double_nothing() {
    let table = Scratch::with_ids([0]).await;
    let done = Arc::new(AtomicBool::new(false));
    let mut writers = vec![];
    for writer in 1..=2 {
        let (context, done) = (catalog(&table).await, Arc::clone(&done));
        writers.push(SpawnedTask::spawn(async move {
            let (mut acknowledged, mut id) = (vec![], writer * 1_000_000);
            while !done.load(Ordering::SeqCst) || acknowledged.is_empty() {
                id += 1;
                let name = ["t", "u"][id as usize % 2];
                let result = sql(&context, &format!("INSERT INTO {name} VALUES ({id})")).await;
                assert_ne!(outcome(&result), Outcome::Unknown, "{result:?}");
                acknowledged.extend(result.map(|_| id));
            }
            acknowledged
        }));
    }
    let (context, mut names) = (catalog(&table).await, ["t", "u"]);
    for round in 0..40 {
        tokio::time::sleep(std::time::Duration::from_millis(10 + round * 7 % 50)).await;
        let rename = format!("ALTER TABLE {} RENAME TO {}", names[0], names[1]);
        // A writer that is still clearing up holds the new name for a moment.
        let mut tries = 0;
        while let Err(error) = sql(&context, &rename).await {
            tries += 1;
            assert!(is_conflict(&error) && tries < 100, "{error}");
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        names.reverse();
    }
    done.store(true, Ordering::SeqCst);
    let mut expected = vec![0];
    for writer in writers {
        expected.extend(writer.await.unwrap());
    }
    assert_eq!(sorted(table.column("id").await), sorted(expected));
}
