//! The same on a table that is partitioned by a transform, where a change also moves rows.

use super::*;

const LOADS: [Kind; 4] = [ReplaceWhere, EvolvingMerge, UpdateByValue, Optimize];
const WIDTH: i64 = 25;

#[tokio::test]
async fn loads_and_changes_of_a_partitioned_table() {
    let random = &mut StdRng::seed_from_u64(0);
    let mut faults = vec![];
    for (first, stable_row_ids) in LOADS.into_iter().zip([true, false].into_iter().cycle()) {
        let original = Faulty::default();
        let clause = format!(" PARTITIONED BY (truncate({WIDTH}, v)) AS ");
        let create = model::create(stable_row_ids).replace(" AS ", &clause);
        let context = original.database().await;
        run_all(&context, &[&create]).await;
        run_all(&context, &model::HISTORY).await;
        assert_eq!(fragment_count(&context).await, 5);

        let first = Statement(first, 1);
        let requests = requests(&original, first).await;
        for other in LOADS.map(|kind| [Statement(kind, 2)]) {
            for pause in sample(&requests, 1, random) {
                if let Err(fault) = Box::pin(interleave(&original, first, pause, &other)).await {
                    faults.push(format!(
                        "{first:?} paused at {pause} for {other:?}: {fault}"
                    ));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

async fn fragment_count(context: &datafusion::prelude::SessionContext) -> i64 {
    numbers(context, "SELECT count(*) FROM lance_fragments('t')").await[0]
}
