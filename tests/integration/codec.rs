//! Plans give the same rows after a trip through bytes, in a session that knows no table.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::test_util::batches_to_sort_string;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, collect, common};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_lance::{LanceLogicalCodec, LancePhysicalCodec, SessionContextExt};
use datafusion_proto::bytes::{
    logical_plan_from_bytes_with_extension_codec, logical_plan_to_bytes_with_extension_codec,
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::physical_plan::PhysicalExtensionCodec;
use tempfile::TempDir;

const SECRET: &str = "not-for-the-wire";
const QUERIES: [&str; 10] = [
    "SELECT * FROM t",
    "SELECT id, pair.b FROM t WHERE id >= 250 AND word LIKE '%1' AND pair.a > 3",
    "SELECT id FROM t WHERE id >= 200",
    "SELECT id FROM t WHERE id < 0",
    "SELECT id FROM t LIMIT 3 OFFSET 120",
    "SELECT count(*) FROM t VERSION AS OF 1 a JOIN t b ON a.id = b.id WHERE a.word > 'w2'",
    "SELECT word, max(id) FROM t GROUP BY word",
    "SELECT sum((id::DECIMAL(9, 2) - 1) * (pair.a::DECIMAL(5, 1) + 2)) FROM t",
    "SELECT id, _distance FROM lance_vector_search(t, v, [7.1, 0], k => 3) WHERE id % 2 = 0",
    "SELECT id FROM lance_fts(t, word, 'w3', k => 100)",
];

struct Tables {
    folder: TempDir,
    ctx: SessionContext,
}

impl Tables {
    async fn empty() -> Self {
        let config = SessionConfig::new()
            .with_target_partitions(3)
            .with_batch_size(16);
        let (folder, ctx) = (
            TempDir::new().unwrap(),
            SessionContext::new_with_config(config),
        );
        let options = HashMap::from([("aws_secret_access_key".to_owned(), SECRET.to_owned())]);
        let location = folder.path().to_str().unwrap();
        ctx.register_lance_schema("public", location, options)
            .await
            .unwrap();
        Self { folder, ctx }
    }

    async fn new() -> Self {
        let tables = Self::empty().await;
        let rows = "SELECT value AS id, 'w' || (value % 7) AS word, {a: value % 5, b: 'x'} AS pair, \
                    arrow_cast([value, 0], 'FixedSizeList(2, Float32)') AS v FROM range";
        tables
            .run(&format!("CREATE TABLE t AS {rows}(200) ORDER BY id"))
            .await;
        tables
            .run(&format!("INSERT INTO t {rows}(200, 300) ORDER BY id"))
            .await;
        tables.run("DELETE FROM t WHERE id % 50 = 8").await;
        tables
            .run("CREATE INDEX words ON t (word) USING INVERTED")
            .await;
        tables
    }

    async fn run(&self, sql: &str) -> String {
        text(self.ctx.lance_sql(sql).await.unwrap().collect().await)
    }

    async fn physical(&self, sql: &str) -> Vec<u8> {
        let frame = self.ctx.lance_sql(sql).await.unwrap();
        encode(frame.create_physical_plan().await.unwrap())
    }

    async fn logical(&self, sql: &str) -> LogicalPlan {
        let frame = self.ctx.lance_sql(sql).await.unwrap();
        let (plan, codec) = (
            frame.into_optimized_plan().unwrap(),
            LanceLogicalCodec::default(),
        );
        let bytes = logical_plan_to_bytes_with_extension_codec(&plan, &codec).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(SECRET));
        let elsewhere = SessionContext::new().task_ctx();
        logical_plan_from_bytes_with_extension_codec(&bytes, &elsewhere, &codec).unwrap()
    }
}

fn text(batches: Result<Vec<RecordBatch>>) -> String {
    batches_to_sort_string(&batches.unwrap())
}

fn encode(plan: Arc<dyn ExecutionPlan>) -> Vec<u8> {
    let codec = LancePhysicalCodec::default();
    let bytes = physical_plan_to_bytes_with_extension_codec(plan, &codec).unwrap();
    assert!(!String::from_utf8_lossy(&bytes).contains(SECRET));
    bytes.to_vec()
}

fn decode(bytes: &[u8]) -> Arc<dyn ExecutionPlan> {
    let (elsewhere, codec) = (
        SessionContext::new().task_ctx(),
        LancePhysicalCodec::default(),
    );
    physical_plan_from_bytes_with_extension_codec(bytes, &elsewhere, &codec).unwrap()
}

async fn run_physical(bytes: &[u8]) -> Result<Vec<RecordBatch>> {
    collect(decode(bytes), SessionContext::new().task_ctx()).await
}

async fn run_logical(plan: LogicalPlan) -> Result<Vec<RecordBatch>> {
    let frame = SessionContext::new().execute_logical_plan(plan).await?;
    frame.collect().await
}

/// Each partition from a copy of its own, as Ballista runs them.
async fn run_as_tasks(bytes: &[u8]) -> Result<Vec<RecordBatch>> {
    let mut batches = Vec::new();
    for partition in 0..decode(bytes).output_partitioning().partition_count() {
        let rows = decode(bytes).execute(partition, SessionContext::new().task_ctx())?;
        batches.extend(common::collect(rows).await?);
    }
    Ok(batches)
}

#[tokio::test]
async fn queries_survive_both_codecs() {
    let tables = Tables::new().await;
    for sql in QUERIES {
        let expected = tables.run(sql).await;
        // Twice, because a scheduler decodes a plan and encodes it again.
        let bytes = encode(decode(&tables.physical(sql).await));
        assert_eq!(text(run_physical(&bytes).await), expected, "{sql}");
        assert_eq!(
            text(run_logical(tables.logical(sql).await).await),
            expected,
            "{sql}"
        );
    }
}

#[tokio::test]
async fn another_process_verifies_checksums_if_the_query_does() {
    let tables = Tables::new().await;
    let queries = [
        QUERIES[0],
        "SELECT id FROM lance_vector_search(t, v, [7.1, 0])",
    ];
    tables.run("SET lance.verify_checksums = true").await;
    let mut plans = Vec::new();
    for sql in queries {
        let bytes = encode(decode(&tables.physical(sql).await));
        assert_eq!(text(run_as_tasks(&bytes).await), tables.run(sql).await);
        plans.push(bytes);
    }
    for file in std::fs::read_dir(tables.folder.path().join("t.lance/data")).unwrap() {
        let file = file.unwrap().path();
        let mut bytes = std::fs::read(&file).unwrap();
        bytes[0] ^= 1;
        std::fs::write(file, bytes).unwrap();
    }
    for bytes in plans {
        let message = run_as_tasks(&bytes).await.unwrap_err().to_string();
        assert!(message.contains("do not match their checksum"), "{message}");
    }
}

#[tokio::test]
async fn every_task_reads_the_planned_version_and_no_other_table() {
    let tables = Tables::new().await;
    let sql = "SELECT id FROM t WHERE id > 20";
    let (expected, bytes) = (tables.run(sql).await, tables.physical(sql).await);
    assert_eq!(decode(&bytes).output_partitioning().partition_count(), 3);
    let sorted = decode(&tables.physical(&format!("{sql} ORDER BY id")).await);
    let scan = sorted.children()[0];
    assert!(scan.children().is_empty() && scan.output_ordering().is_some());

    tables.run("DELETE FROM t WHERE id < 100").await;
    assert_eq!(text(run_as_tasks(&bytes).await), expected);

    tables.run("DROP TABLE t").await;
    for _ in 0..5 {
        tables
            .run("CREATE OR REPLACE TABLE t AS SELECT value AS id FROM range(300)")
            .await;
    }
    let error = run_as_tasks(&bytes).await.unwrap_err().to_string();
    assert!(
        error.contains("not the table that this query was planned on"),
        "{error}"
    );
}

/// The codec joins scattered ranges, which would add rows to a sample.
#[tokio::test]
async fn a_sample_is_refused() {
    let tables = Tables::new().await;
    let frame = tables
        .ctx
        .lance_sql("SELECT id FROM t TABLESAMPLE (10 PERCENT)")
        .await
        .unwrap();
    let physical = frame.create_physical_plan().await.unwrap();
    let logical = frame.into_optimized_plan().unwrap();
    for bytes in [
        physical_plan_to_bytes_with_extension_codec(physical, &LancePhysicalCodec::default()),
        logical_plan_to_bytes_with_extension_codec(&logical, &LanceLogicalCodec::default()),
    ] {
        let error = bytes.unwrap_err().to_string();
        assert!(error.contains("TABLESAMPLE"), "{error}");
    }
}

#[tokio::test]
async fn a_write_that_runs_twice_commits_once() {
    let tables = Tables::empty().await;
    tables
        .run("CREATE TABLE t AS SELECT value AS id FROM range(100)")
        .await;
    let bytes = tables
        .physical("INSERT INTO t SELECT value FROM range(100, 150)")
        .await;
    for _ in 0..2 {
        assert!(text(run_physical(&bytes).await).contains("| 50 "));
    }
    let check = "SELECT count(id), count(DISTINCT id), (SELECT max(version) FROM lance_versions('t')) FROM t";
    assert_eq!(
        tables.run(check).await.replace(' ', "").lines().nth(3),
        Some("|150|150|2|")
    );
}

#[tokio::test]
async fn writes_survive_the_logical_codec() {
    let tables = Tables::empty().await;
    tables
        .run("CREATE TABLE t AS SELECT value AS id FROM range(10)")
        .await;
    text(run_logical(tables.logical("INSERT INTO t SELECT id + 10 FROM t").await).await);

    let copy = tables.folder.path().join("copy.lance");
    let options = format!("OPTIONS (max_rows_per_file 5, 'aws.secret_access_key' '{SECRET}')");
    let sql = format!("COPY t TO '{}' STORED AS LANCE {options}", copy.display());
    text(run_logical(tables.logical(&sql).await).await);
    let expected = tables.run("SELECT value AS id FROM range(20)").await;
    assert_eq!(tables.run("SELECT * FROM copy").await, expected);
    assert!(
        tables
            .run("SELECT max(num_rows) FROM lance_fragments('copy')")
            .await
            .contains("| 5 ")
    );
}

#[tokio::test]
async fn a_fragment_takes_under_100_bytes_however_scattered_its_rows() {
    let tables = Tables::empty().await;
    let rows = "SELECT value AS id, value * 7919 % 1000 AS k FROM range(40000)";
    tables
        .run(&format!(
            "CREATE TABLE t WITH (max_rows_per_file = 20000) AS {rows} ORDER BY id"
        ))
        .await;
    tables.run("CREATE INDEX k ON t (k)").await;
    let sql = "SELECT id FROM t WHERE k = 5";
    assert!(
        tables
            .run(&format!("EXPLAIN {sql}"))
            .await
            .contains("indexes")
    );
    tables
        .run("SET datafusion.execution.target_partitions = 1")
        .await;

    let (bytes, none) = (
        tables.physical(sql).await,
        tables.physical("SELECT id FROM t WHERE k = -5").await,
    );
    assert!(
        bytes.len() < none.len() + 2 * 100,
        "{} {}",
        bytes.len(),
        none.len()
    );
    assert_eq!(text(run_as_tasks(&bytes).await), tables.run(sql).await);
}

#[tokio::test]
async fn damaged_bytes_never_panic() {
    let tables = Tables::new().await;
    let (codec, context) = (
        LancePhysicalCodec::default(),
        SessionContext::new().task_ctx(),
    );
    let mut bytes = Vec::new();
    let plan = decode(&tables.physical("SELECT id FROM t WHERE id > 150").await);
    let encode_scan = |node: &Arc<dyn ExecutionPlan>| match node.name() {
        "LanceScanExec" => codec
            .try_encode(Arc::clone(node), &mut bytes)
            .map(|()| TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply(encode_scan).unwrap();

    let mut refused = 0;
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x11;
        let run = async {
            collect(
                codec.try_decode(&damaged, &[], &context)?,
                Arc::clone(&context),
            )
            .await
        };
        refused += usize::from(run.await.is_err());
    }
    assert!(refused > bytes.len() / 2);
}
