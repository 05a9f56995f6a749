//! Statements at each limit run on a thread with the default stack, and those past it are refused.

use datafusion_lance::SessionContextExt;

use super::{Database, error};

fn chain(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}

async fn database() -> Database {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    db
}

fn sum(terms: usize) -> String {
    chain(terms, " + ", |_| "n".to_owned())
}

fn stacked(levels: usize) -> String {
    let ctes = chain(levels, ", ", |at| {
        format!("c{} AS (SELECT n + 1 AS n FROM c{at} LIMIT 5)", at + 1)
    });
    format!("WITH c0 AS (SELECT * FROM t), {ctes} SELECT * FROM c{levels}")
}

fn joins(tables: usize) -> String {
    let joins = chain(tables - 1, " ", |at| {
        format!("LEFT JOIN t t{} ON t{at}.n = t{}.n", at + 1, at + 1)
    });
    format!("SELECT count(*) FROM t t0 {joins}")
}

/// DataFusion's time grows with the square of the depth. 400 levels overflow a default stack.
#[tokio::test(flavor = "multi_thread")]
async fn deep_expressions_run() {
    let db = database().await;
    let at_the_limit = format!(
        "SELECT 1 FROM t WHERE {}",
        chain(999, " OR ", |_| "n > 0".to_owned())
    );
    db.context.lance_sql(&at_the_limit).await.unwrap();

    let view = format!("CREATE VIEW v AS SELECT {} AS s FROM t", sum(400));
    db.rows(&view).await;
    db.rows("CREATE TABLE u AS SELECT * FROM v").await;
    assert_eq!(db.rows("SELECT * FROM u").await, ["400"]);

    let filter = format!("{} < 0", sum(400));
    let fragments =
        format!("SELECT count(*) FROM lance_fragments('t', filter => 'n > 1 AND {filter}')");
    assert_eq!(db.rows(&fragments).await, ["0"]);
}

/// On either side of the depth at which a statement moves to threads with larger stacks.
#[tokio::test(flavor = "multi_thread")]
async fn a_deep_statement_behaves_like_a_shallow_one() {
    let db = database().await;
    for terms in [135, 170] {
        let sum = sum(terms);
        let sql = format!("SELECT * FROM (SELECT {sum} AS n FROM t) a, t AS b");
        let frame = db.context.lance_sql(&sql).await.unwrap();
        assert_eq!(frame.schema().field_names(), ["a.n", "b.n"]);
        assert_eq!(db.rows(&sql).await, [format!("{terms} 1")]);

        let failure = error(&db.context, &format!("SELECT {sum} / (n - 1) FROM t")).await;
        assert!(failure.contains("Divide by zero"), "{failure}");
        db.rows(&format!(
            "PREPARE p{terms}(BIGINT) AS DELETE FROM t WHERE {sum} = $1"
        ))
        .await;
        assert_eq!(db.rows(&format!("EXECUTE p{terms}(0)")).await, ["0"]);
    }
    for tables in [22, 30] {
        assert_eq!(db.rows(&joins(tables)).await, ["1"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deep_plans_run() {
    let db = database().await;
    assert_eq!(db.rows(&stacked(62)).await, ["63"]);
    assert_eq!(db.rows(&joins(126)).await, ["1"]);
    let union = chain(300, " UNION ALL ", |_| "SELECT 1 AS n".to_owned());
    assert_eq!(
        db.rows(&format!("SELECT sum(n) FROM ({union})")).await,
        ["300"]
    );
}

#[tokio::test]
async fn long_flat_lists_are_not_deep() {
    let db = database().await;
    let list = chain(12_000, ", ", |at| at.to_string());
    let cases = chain(6_000, " ", |at| format!("WHEN {at} THEN {at}"));
    let sql = format!("SELECT CASE n {cases} END AS c, n IN ({list}) AS i FROM t");
    db.context.lance_sql(&sql).await.unwrap();
}

/// Statements on the table `t (n)`, and a part of the error that each must give.
pub(super) fn past_a_limit() -> Vec<(String, &'static str)> {
    let deep = "an expression is too deep; the limit is 1000";
    let repeat = |text: &str, count| text.repeat(count);
    let columns = |suffix: &str| chain(10_001, ", ", |at| format!("c{at}{suffix}"));
    let lists = |depth| format!("{}Int8{}", repeat("List(", depth), repeat(")", depth));
    vec![
        (
            format!("SELECT '{}'", repeat("x", 16 << 20)),
            "the limit is 16777216",
        ),
        (format!("SELECT {} FROM t", sum(1_001)), deep),
        (format!("SELECT {} FROM t", sum(9_000)), deep),
        (format!("SELECT {} FROM t", sum(100_000)), deep),
        (format!("SELECT {} + )", sum(9_000)), "SQL error"),
        (format!("SELECT n{} FROM t", repeat("::INT", 50_000)), deep),
        (
            format!("SELECT n{} FROM t", repeat(" IS NULL", 5_000)),
            deep,
        ),
        (
            format!(
                "SELECT 1{}",
                repeat(" + CASE WHEN true THEN abs(1) END", 30_000)
            ),
            deep,
        ),
        (
            format!("EXPLAIN DELETE FROM t WHERE {} > 0", sum(2_000)),
            deep,
        ),
        (
            format!("CREATE TABLE u AS SELECT {} FROM t", sum(2_000)),
            deep,
        ),
        (
            format!("ALTER TABLE t ADD c INT DEFAULT {}", sum(2_000)),
            deep,
        ),
        (
            format!("SELECT * FROM t VERSION AS OF {}", sum(2_000)),
            deep,
        ),
        (
            format!(
                "SELECT * FROM lance_fragments('t', filter => '{} > 0')",
                sum(9_000)
            ),
            deep,
        ),
        (
            format!("SELECT {}1{}", repeat("(", 1_000), repeat(")", 1_000)),
            "RecursionLimitExceeded",
        ),
        (format!("SELECT {}1", repeat("(", 100_000)), deep),
        (format!("SELECT {}true", repeat("NOT ", 5_000)), "SQL error"),
        (format!("{}SELECT 1", repeat("EXPLAIN ", 15_000)), "EXPLAIN"),
        (
            format!("CREATE TABLE u (c INT{})", repeat("[]", 33)),
            "the limit is 32",
        ),
        (
            format!(
                "CREATE TABLE u (c {}INT{})",
                repeat("ARRAY<", 5_000),
                repeat(" >", 5_000)
            ),
            "limit",
        ),
        (
            chain(2_002, " UNION ", |_| "SELECT 1, 2".to_owned()),
            "the limit is 2000",
        ),
        (
            format!(
                "SELECT 1 FROM {}",
                chain(2_001, ", ", |at| format!("t t{at}"))
            ),
            "the limit is 2000",
        ),
        (stacked(65), "the limit is 128"),
        (
            format!(
                "SELECT 1 FROM t WHERE ({})",
                chain(101, ") AND (", |_| chain(100, " AND ", |_| "true"
                    .to_owned()))
            ),
            "the limit is 10000 levels",
        ),
        (joins(130), "the limit is 128"),
        (
            format!("SELECT {} FROM t", columns("")),
            "the limit is 10000",
        ),
        (
            format!("CREATE TABLE u ({})", columns(" INT")),
            "the limit is 10000",
        ),
        (
            format!("SELECT arrow_cast(NULL, '{}')", lists(33)),
            "the limit is 32",
        ),
        (
            format!("SELECT arrow_cast(NULL, '{}')", lists(100_000)),
            "the limit is 32",
        ),
        (
            format!("SELECT ARROW_TRY_CAST(NULL, ($${}$$))", lists(10_000)),
            "the limit is 32",
        ),
        (
            format!("SELECT arrow_cast(NULL, '{}')", repeat("List(", 10_000)),
            "Unsupported type",
        ),
        (
            format!(
                "SELECT arrow_cast(NULL, '{}Int8{}')",
                repeat("Struct(\")\": ", 5_000),
                repeat(")", 5_000)
            ),
            "the limit is 32",
        ),
        (
            format!(
                "ALTER TABLE t ADD c INT DEFAULT arrow_cast(NULL, '{}')",
                lists(5_000)
            ),
            "the limit is 32",
        ),
        (
            "SELECT * FROM range(arrow_cast(1, repeat('List(', 100000)))".to_owned(),
            "constant string",
        ),
        (
            format!("SELECT CAST(NULL AS ARRAY<INT{0}>{0})", repeat("[]", 20)),
            "the limit is 32",
        ),
    ]
}

/// On a default stack. `capped` runs them under limits on memory and time.
#[tokio::test]
async fn statements_past_a_limit_are_refused() {
    let db = database().await;
    for (sql, refusal) in past_a_limit() {
        let error = error(&db.context, &sql).await;
        assert!(error.contains(refusal), "{sql:.80}: {error:.300}");
    }
}
