//! Updates that write only the columns that they set.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Int64Array};
use arrow::datatypes::{Float32Type, Int64Type, UInt64Type};
use datafusion::prelude::SessionContext;
use datafusion_lance::WriteMode;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::scratch::*;

fn stored_bytes(table: &Scratch) -> u64 {
    let files = table.files().into_iter();
    files
        .map(|file| std::fs::metadata(file).unwrap().len())
        .sum()
}

/// A table of 2,000 random vectors of 768 floats, in one fragment.
async fn vectors() -> (Scratch, SessionContext) {
    let (table, random) = (Scratch::new(), &mut StdRng::seed_from_u64(0));
    let rows = (0..2000).map(|_| Some(Vec::from_iter((0..768).map(|_| Some(random.random())))));
    let vectors = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(rows, 768);
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..2000));
    let rows = batch([
        ("id", Arc::clone(&numbers)),
        ("label", numbers),
        ("v", Arc::new(vectors)),
    ]);
    table.write(WriteMode::Create, rows).await.unwrap();
    let context = catalog(&table).await;
    (table, context)
}

#[tokio::test]
async fn setting_an_integer_in_every_row_spares_the_vectors_and_their_index() {
    let (table, context) = vectors().await;
    let data = stored_bytes(&table);
    let index = "CREATE INDEX near ON t (v) USING IVF_FLAT WITH (num_partitions = 1)";
    run_all(&context, &[index]).await;

    let before = stored_bytes(&table);
    run_all(&context, &["UPDATE t SET label = id * 2654435761"]).await;
    let written = stored_bytes(&table) - before;
    println!("wrote {written} bytes to a table of {data}");
    assert!(written * 50 < data, "{written} of {data}");

    let labels = Vec::from_iter((0..2000_i64).map(|id| id * 2654435761));
    assert_eq!(table.column("label").await, labels);
    let indexes = sql(&context, "SHOW INDEXES ON t").await.unwrap();
    let rows = |column: &str| indexes[0][column].as_primitive::<UInt64Type>().value(0);
    assert_eq!((rows("indexed_rows"), rows("unindexed_rows")), (2000, 0));
}

#[tokio::test]
async fn the_bytes_decide_between_columns_and_rows() {
    let (table, context) = vectors().await;
    for (change, fragments) in [
        // A tenth of the vectors is more than all the labels.
        ("SET label = -1 WHERE id % 10 = 0", 1),
        // A few rows save too little.
        ("SET label = -2 WHERE id < 5", 2),
        // The other vectors are more than these rows' numbers.
        ("SET v = NULL WHERE id >= 500", 3),
    ] {
        run_all(&context, &[&format!("UPDATE t {change}")]).await;
        assert_eq!(table.fragments().await.len(), fragments, "{change}");
    }
}

/// By id: the value, the text, the row id, and the versions that created and last changed the row.
type Rows = BTreeMap<i64, (i64, Option<String>, [u64; 3])>;

async fn rows_by_id(table: &Scratch) -> Rows {
    let system = [
        "_rowid",
        "_row_created_at_version",
        "_row_last_updated_at_version",
    ];
    let dataset = table.dataset().await;
    dataset.validate().await.unwrap();
    let columns = [&["id", "v", "s"][..], &system].concat();
    let rows = read(dataset.scan().project(&columns).unwrap()).await;
    let number = |name: &str, row| rows[name].as_primitive::<Int64Type>().value(row);
    let texts = rows["s"].as_string::<i32>().iter().enumerate();
    let by_id = texts.map(|(row, text)| {
        let lineage = system.map(|name| rows[name].as_primitive::<UInt64Type>().value(row));
        let values = (number("v", row), text.map(str::to_owned), lineage);
        (number("id", row), values)
    });
    let by_id: Rows = by_id.collect();
    assert_eq!(by_id.len(), rows.num_rows());
    by_id
}

/// The fragments have several zones, some wholly deleted, and the new values come shuffled and spill.
#[tokio::test]
async fn random_changes_keep_values_row_ids_and_versions() {
    const ROWS: i64 = 40_000;
    let (table, random) = (Scratch::new(), &mut StdRng::seed_from_u64(1));
    let context = catalog(&table).await;
    let create = format!(
        "CREATE TABLE t (id BIGINT NOT NULL, v BIGINT NOT NULL, s TEXT, pad TEXT) \
         WITH (enable_stable_row_ids = true, max_rows_per_file = 30000) AS \
         SELECT value, value AS v, NULL, repeat('x', 100) FROM range({ROWS}) ORDER BY value"
    );
    let thin_out = "DELETE FROM t WHERE id < 8200 OR id BETWEEN 16000 AND 25000 OR id % 97 = 0";
    let spill = "SET lance.write_buffer_size = 100000";
    run_all(&context, &[&create, thin_out, spill]).await;
    let (mut expected, mut files) = (rows_by_id(&table).await, 0);

    for (round, step) in (1..).zip([1, 2, 50, 1, 3, 2]) {
        let (first, end) = (
            random.random_range(0..ROWS / 2),
            random.random_range(30_001..ROWS),
        );
        let matches = |id: i64| (first..end).contains(&id) && id % step == 0;
        let merges = round % 2 == 0;
        let change = match merges {
            false => format!(
                "UPDATE t SET v = v + {round} WHERE id >= {first} AND id < {end} AND id % {step} = 0"
            ),
            true => format!(
                "MERGE INTO t USING (SELECT value * 7919 % {ROWS} AS id FROM range({ROWS})) u \
                 ON t.id = u.id AND u.id >= {first} AND u.id < {end} AND u.id % {step} = 0 \
                 WHEN MATCHED AND t.id % 101 = {round} THEN DELETE \
                 WHEN MATCHED THEN UPDATE SET v = v + {round}, s = 'was ' || v"
            ),
        };
        run_all(&context, &[&change]).await;
        let version = table.version().await;
        expected.retain(|id, _| !(merges && matches(*id) && id % 101 == round));
        for (_, (v, s, lineage)) in expected.iter_mut().filter(|(id, _)| matches(**id)) {
            if merges {
                *s = Some(format!("was {v}"));
            }
            (*v, lineage[2]) = (*v + round, version);
        }
        assert!(rows_by_id(&table).await == expected, "{change}");

        // Statistics prune by the new values.
        let probe = expected.range(first..).next().unwrap().1.0;
        let found = expected.iter().filter(|(_, row)| row.0 == probe);
        let query = format!("SELECT id FROM t WHERE v = {probe}");
        let found = Vec::from_iter(found.map(|(id, _)| *id));
        assert_eq!(numbers(&context, &query).await, found);
        files = files.max(table.dataset().await.fragments()[0].files.len());
    }
    // The first file, and the latest one for each of the two sets of columns.
    assert_eq!(files, 3);
}
