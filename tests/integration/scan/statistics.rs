//! Stored statistics: who writes them, and for which versions they hold.

use std::path::Path;

use datafusion_lance::TableVersion;

use super::*;

#[tokio::test]
async fn analyze_reads_only_the_files_that_lack_statistics() {
    let mut stored = Stored::in_fragments(counting(30), 10).await;
    let provider = stored.provider().await;
    assert_eq!(provider.analyze().await.unwrap(), 3);
    run(&stored.plain().await, "INSERT INTO t VALUES (100, 1)").await;
    assert_eq!(provider.analyze().await.unwrap(), 0);
    stored.append(counting(5)).await;
    std::fs::remove_file(stored.data_file(0)).unwrap();
    assert_eq!(provider.analyze().await.unwrap(), 1);
    assert_eq!(provider.dataset().await.unwrap().version_id(), 3);
}

#[tokio::test]
async fn statistics_hold_for_older_versions() {
    let mut stored = Stored::new(counting(10)).await;
    stored.dataset.delete("k = 9").await.unwrap();
    let stored = stored.analyzed().await;
    let older = session_with(
        stored
            .provider()
            .await
            .at_version(TableVersion::Number(1))
            .await
            .unwrap(),
    );
    assert_eq!(rows(&older, "SELECT k FROM t WHERE k >= 9").await, ["9"]);
    assert!(
        run(&older, "SELECT k FROM t WHERE k > 9")
            .await
            .explained()
            .contains("fragments=0/1")
    );
    assert_eq!(
        rows(&stored.installed().await, "SELECT max(k) FROM t").await,
        ["8"]
    );
}

#[tokio::test]
async fn damaged_and_newer_packs_only_cost_the_pruning() {
    let stored = Stored::in_fragments(counting(20), 10)
        .await
        .analyzed()
        .await;
    let pack = stored.files_in("_stats").remove(0);
    let clean = std::fs::read(&pack).unwrap();
    let newer = [&clean[..4], &[2, 0, 0, 0], &clean[8..]].concat();
    for (bytes, packs_after_analyze) in [(&clean[..30], 1), (&[][..], 1), (&newer[..], 2)] {
        stored
            .files_in("_stats")
            .iter()
            .for_each(|pack| std::fs::remove_file(pack).unwrap());
        std::fs::write(&pack, bytes).unwrap();
        let found = run(&stored.plain().await, "SELECT k FROM t WHERE k = 15").await;
        assert_eq!(
            (found.rows[0].as_str(), found.metric("fragments_read")),
            ("15", 2)
        );
        assert_eq!(stored.provider().await.analyze().await.unwrap(), 2);
        assert_eq!(stored.files_in("_stats").len(), packs_after_analyze);
    }
}

/// `tests/data/README.md` tells how the dataset was made.
#[tokio::test]
async fn statistics_of_format_1_still_prune() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/statistics-v1.lance");
    let ctx = session_with(
        LanceTableProvider::open(stored.to_str().unwrap())
            .await
            .unwrap(),
    );
    for (filter, id) in [
        ("id = 2", "2"),
        ("name LIKE 'w%'", "3"),
        ("price < 0", "1"),
        ("day > DATE '2025-01-01'", "4"),
        ("amount IS NULL", "2"),
        ("point.x = 30", "3"),
    ] {
        let found = run(&ctx, &format!("SELECT id FROM t WHERE {filter}")).await;
        assert_eq!(found.rows, [id], "{filter}");
        assert!(found.explained().contains("fragments=1/2"), "{filter}");
    }
    assert!(
        !run(&ctx, "SELECT id FROM t ORDER BY id")
            .await
            .explained()
            .contains("SortExec")
    );
}
