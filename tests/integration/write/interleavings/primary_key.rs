//! `ADD PRIMARY KEY` against other writers. It needs a table without a key, which the model lacks.

use datafusion_lance::LanceTableProvider;

use super::super::faulty_store::{Faulty, puts_manifest};
use super::super::scratch::*;
use super::model::{Kind, Statement};

const ADD_KEY: &str = "ALTER TABLE t ADD PRIMARY KEY (id)";

/// Each statement that races with the key, and whether it leaves rows that a key does not allow.
const OTHERS: [(&str, bool); 6] = [
    ("INSERT INTO t VALUES (1, 0)", true),
    ("INSERT INTO t VALUES (NULL, 0)", true),
    ("UPDATE t SET id = 1 WHERE id = 2", true),
    ("INSERT INTO t VALUES (9, 0)", false),
    ("OPTIMIZE t", false),
    ("COMMENT ON COLUMN t.id IS 'kept'", false),
];

type Trigger = fn(&str) -> bool;

/// Before a statement has read its rows, and after it has checked everything.
const PAUSES: [(&str, Trigger); 2] = [
    ("a data file", |request| request.contains("/data/")),
    ("the manifest", puts_manifest),
];

#[tokio::test]
async fn a_key_is_added_only_on_top_of_rows_that_fit() {
    let original = Faulty::default();
    let create = [
        "CREATE TABLE t (id BIGINT, v BIGINT) AS VALUES (1, 10), (2, 20)",
        "INSERT INTO t VALUES (3, 30)",
    ];
    run_all(&original.database().await, &create).await;
    let mut refusals = 0;
    for (other, breaks_key) in OTHERS {
        for (first, second) in [(ADD_KEY, other), (other, ADD_KEY)] {
            for (pause, trigger) in PAUSES {
                let store = original.fork();
                let (one, two) = (store.database().await, store.client().database().await);
                let trigger = move |_, request: &str| trigger(request);
                let raced = store.interleave(trigger, sql(&one, first), sql(&two, second));
                let (paused, Some(unpaused)) = Box::pin(raced).await else {
                    assert_ne!(first, ADD_KEY, "it made no request for {pause}");
                    continue;
                };
                let (key, other) = match first == ADD_KEY {
                    true => (paused, unpaused),
                    false => (unpaused, paused),
                };
                let case = format!("{first} paused at {pause} for {second}: {key:?}, {other:?}");
                assert!(key.is_ok() || (breaks_key && other.is_ok()), "{case}");
                refusals += usize::from(key.is_err());

                let table = two.table_provider("t").await.unwrap();
                let table = table.downcast_ref::<LanceTableProvider>().unwrap();
                let latest = table.dataset().await.unwrap();
                let id = latest.schema().field("id").unwrap();
                assert_eq!(id.is_unenforced_primary_key(), key.is_ok(), "{case}");
                let is_commented = other.is_ok() && [first, second].concat().contains("COMMENT");
                assert_eq!(id.metadata.contains_key("comment"), is_commented, "{case}");
                // A key is not enforced, so only the version that adds it is sure to fit.
                for version in 3..=latest.version_id() {
                    let dataset = latest.checkout_version(version).await.unwrap();
                    dataset.validate().await.unwrap();
                    if !dataset.schema().unenforced_primary_key().is_empty() {
                        let ids = sorted(integers(&read(&dataset.scan()).await, "id"));
                        assert!(ids.windows(2).all(|pair| pair[0] < pair[1]), "{case}");
                        break;
                    }
                }
            }
        }
    }
    assert!(refusals > 0);
}

/// A vacuum frees the version number that the paused statement is about to take.
#[tokio::test]
async fn a_change_to_metadata_alone_is_not_lost_under_a_freed_version() {
    let original = Faulty::default();
    let create = "CREATE TABLE t (id BIGINT, v BIGINT) AS VALUES (1, 10), (2, 20)";
    run_all(&original.database().await, &[create]).await;
    let others = [
        "ALTER TABLE t SET TBLPROPERTIES ('other' = 'x')",
        "INSERT INTO t VALUES (3, 30)",
        &Statement(Kind::Vacuum, 0).sql(),
    ];
    for (statement, sign) in [
        (ADD_KEY, "PRIMARY KEY"),
        ("COMMENT ON COLUMN t.v IS 'kept'", "'kept'"),
        ("COMMENT ON TABLE t IS 'kept'", "'kept'"),
        (
            "ALTER TABLE t SET TBLPROPERTIES ('note' = 'kept')",
            "'kept'",
        ),
    ] {
        let store = original.fork();
        let (one, two) = (store.database().await, store.client().database().await);
        let trigger = |_, request: &str| puts_manifest(request);
        let raced = store.interleave(trigger, sql(&one, statement), run_all(&two, &others));
        let (paused, others_ran) = Box::pin(raced).await;
        assert!(
            paused.is_ok() && others_ran.is_some(),
            "{statement}: {paused:?}"
        );
        let shown = sql(&two, "SHOW CREATE TABLE t").await.unwrap();
        let shown = format!("{shown:?}");
        assert!(shown.contains(sign), "{statement}: {shown}");
    }
}
