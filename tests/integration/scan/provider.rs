//! Which version and columns a provider shows, and its scan tasks.

use arrow::array::StringArray;
use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::prelude::{col, lit};
use datafusion_lance::TableVersion;
use lance::dataset::{ColumnAlteration, NewColumnTransform, UpdateBuilder};

use super::*;

const COUNT: &str = "SELECT count(*) FROM t";

#[tokio::test]
async fn a_table_follows_other_writers_unless_pinned() {
    let mut stored = Stored::new(counting(2)).await;
    stored.dataset.tags().create("first", 1).await.unwrap();
    let latest = LanceTableProvider::try_new(Arc::new(stored.dataset.clone())).unwrap();
    let pin = async |version| latest.clone().at_version(version).await.map(session_with);
    let pinned = [
        pin(TableVersion::Number(1)).await,
        pin(TableVersion::Tag("first".into())).await,
    ];
    stored.append(counting(3)).await;
    assert_eq!(rows(&session_with(latest.clone()), COUNT).await, ["5"]);
    for ctx in pinned.map(Result::unwrap) {
        assert_eq!(rows(&ctx, COUNT).await, ["2"]);
        assert!(
            error(&ctx, "INSERT INTO t VALUES (1, 1)")
                .await
                .contains("read-only")
        );
    }
    assert!(
        pin(TableVersion::Number(9))
            .await
            .err()
            .unwrap()
            .to_string()
            .contains("version 9")
    );
}

#[tokio::test]
async fn one_query_sees_one_version_and_the_next_the_latest() {
    let mut stored = Stored::new(counting(2)).await;
    let (provider, ctx) = (stored.provider().await, session());
    let plan = async |state: &datafusion::execution::SessionState| {
        provider.scan(state, None, &[], None).await.unwrap()
    };
    let count = async |scan: &Arc<dyn datafusion::physical_plan::ExecutionPlan>| {
        let batches = collect(Arc::clone(scan), ctx.task_ctx()).await.unwrap();
        batches.iter().map(RecordBatch::num_rows).sum::<usize>()
    };
    let kept = ctx.state();
    let left = plan(&kept).await;
    stored.append(counting(3)).await;
    let (right, other_query) = (plan(&kept).await, plan(&ctx.state()).await);
    assert_eq!(count(&other_query).await, 5);
    assert_eq!((count(&left).await, count(&right).await), (2, 2));

    // That query has run, so the same state now plans another.
    assert_eq!(count(&plan(&kept).await).await, 5);
    drop(plan(&kept).await);
    stored.append(counting(1)).await;
    assert_eq!(count(&plan(&kept).await).await, 6);
}

#[tokio::test]
async fn a_table_keeps_its_columns() {
    let mut stored = Stored::new(counting(2)).await;
    let ctx = stored.plain().await;
    let added = NewColumnTransform::SqlExpressions(vec![("twice".into(), "k * 2".into())]);
    stored.dataset.add_columns(added, None, None).await.unwrap();
    assert_eq!(rows(&ctx, "SELECT * FROM t").await, ["0 0", "1 7919"]);
    assert_eq!(
        rows(&stored.plain().await, "SELECT * FROM t").await,
        ["0 0 0", "1 7919 2"]
    );

    stored
        .dataset
        .alter_columns(&[ColumnAlteration::new("v".into()).cast_to(DataType::Int32)])
        .await
        .unwrap();
    assert!(
        error(&ctx, "SELECT v FROM t")
            .await
            .contains("column \"v\"")
    );
    let ctx = stored.plain().await;
    stored.dataset.drop_columns(&["twice"]).await.unwrap();
    assert!(
        error(&ctx, "SELECT twice FROM t")
            .await
            .contains("column \"twice\"")
    );
}

#[tokio::test]
async fn strings_are_views_unless_turned_off() {
    let stored = Stored::new(batch([("s", Arc::new(StringArray::from(vec!["a"])))])).await;
    let sql = "SELECT s, arrow_typeof(s) FROM t";
    assert_eq!(rows(&stored.plain().await, sql).await, ["a Utf8View"]);
    let mut options = LanceOptions::default();
    options.string_views = false;
    assert_eq!(
        rows(
            &session_with(stored.provider().await.with_options(options)),
            sql
        )
        .await,
        ["a Utf8"]
    );
}

#[tokio::test]
async fn system_columns_appear_on_request() {
    let names = [
        "_rowid",
        "_rowaddr",
        "_row_created_at_version",
        "_row_last_updated_at_version",
    ];
    for (stable, moved) in [
        (true, "1 4294967296 1 2"),
        (false, "4294967296 4294967296 1 1"),
    ] {
        let stored = Stored::with(
            counting(3),
            WriteParams {
                enable_stable_row_ids: stable,
                ..Default::default()
            },
        )
        .await;
        let update = UpdateBuilder::new(Arc::new(stored.dataset.clone()))
            .update_where("k = 1")
            .unwrap();
        update
            .set("v", "0")
            .unwrap()
            .build()
            .unwrap()
            .execute()
            .await
            .unwrap();
        let ctx = session_with(stored.provider().await.with_system_columns(&names).unwrap());
        let sql = format!(
            "SELECT {} FROM t WHERE _rowid > 0 ORDER BY _rowaddr",
            names.join(", ")
        );
        assert_eq!(rows(&ctx, &sql).await, ["2 2 1 1", moved]);
        assert!(
            stored
                .provider()
                .await
                .with_system_columns(&["_row"])
                .is_err()
        );
    }
}

#[tokio::test]
async fn scan_tasks_are_found_without_data_files_and_can_be_scanned() {
    let mut stored = Stored::in_fragments(counting(6 * ZONE), 2 * ZONE)
        .await
        .analyzed()
        .await;
    stored.dataset.delete("k IN (1, 9000)").await.unwrap();
    let provider = stored.provider().await;
    let (data, hidden) = (
        stored.folder.path().join("data"),
        stored.folder.path().join("hidden"),
    );
    std::fs::rename(&data, &hidden).unwrap();
    let filter = col("k").between(lit(8192), lit(20_000));
    let found = provider
        .scan_tasks(&session().state(), Some(&vec![0]), &[filter], None)
        .await
        .unwrap();
    std::fs::rename(&hidden, &data).unwrap();

    let [first, second] = found.tasks() else {
        panic!("{found:?}")
    };
    assert_eq!(
        (found.version(), first.fragment_id(), second.fragment_id()),
        (2, 0, 1)
    );
    assert_eq!(
        (first.row_ranges(), first.num_rows()),
        (std::slice::from_ref(&(8192..16_384)), 8191)
    );
    assert_eq!(
        second.bounds(),
        [(
            "k".to_owned(),
            ScalarValue::from(16_384_i64),
            ScalarValue::from(24_575_i64)
        )]
    );
    assert_eq!(
        second.num_bytes(),
        std::fs::metadata(stored.data_file(1)).unwrap().len() / 2
    );
    let ctx = session_with(provider.with_fragments([1]));
    assert_eq!(
        rows(&ctx, "SELECT min(k), max(k) FROM t").await,
        ["16384 32767"]
    );
}
