//! Each correction is still needed: a plain session gets its queries wrong, and ours gets them right.
//!
//! After an upgrade of DataFusion, a failure here names the file that can go. More right answers,
//! on Lance tables, are in `sqllogictest/corrections.slt`.

use arrow::util::display::array_value_to_string;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_lance::SessionContextExt;

use super::Database;

const TABLE: &str = "
    CREATE TABLE t (id INT NOT NULL, a INT, d DECIMAL(4, 1), sec TIMESTAMP(0)) AS VALUES
        (1, 1, 1.5, '2024-01-01 07:08:09'), (2, NULL, NULL, NULL), (6, 6, NULL, NULL)";

/// The values of the result, sorted and separated by spaces.
async fn answer(context: &SessionContext, sql: &str) -> Result<String> {
    let mut values = vec![];
    for batch in context.sql(sql).await?.collect().await? {
        for row in 0..batch.num_rows() {
            values.push(array_value_to_string(batch.column(0), row)?);
        }
    }
    values.sort();
    Ok(values.join(" "))
}

async fn sessions() -> [SessionContext; 2] {
    let sessions = [SessionContext::new(), SessionContext::new()];
    sessions[1].install_lance().unwrap();
    for context in &sessions {
        context.sql(TABLE).await.unwrap();
    }
    sessions
}

/// `cases` are queries and their right answers.
async fn is_needed(file: &str, cases: &[(&str, &str)]) {
    let [plain, corrected] = sessions().await;
    for (sql, right) in cases {
        assert_eq!(answer(&corrected, sql).await.unwrap(), *right, "{sql}");
        assert!(
            !answer(&plain, sql).await.is_ok_and(|given| given == *right),
            "DataFusion now answers `{sql}` rightly. Remove this case, and delete \
             src/corrections/{file} if it was the last."
        );
    }
}

#[tokio::test]
async fn in_subqueries_lose_nulls() {
    let cases = [
        "id NOT IN (SELECT a FROM t) OR id = 9",
        "id NOT IN (SELECT a FROM t) AND id > 0",
        "3 NOT IN (SELECT a FROM t)",
        "a NOT IN (SELECT x.a FROM t x WHERE x.id = t.id)",
    ];
    for condition in cases {
        let sql = format!("SELECT id FROM t WHERE {condition}");
        is_needed("subqueries/in_subquery.rs", &[(&sql, "")]).await;
    }
}

#[tokio::test]
async fn subqueries_are_taken_for_not_null() {
    let sql = "SELECT count(*) FROM t WHERE (SELECT id FROM t WHERE id > 9) IS NULL";
    is_needed("subqueries/nullability.rs", &[(sql, "3")]).await;
}

#[tokio::test]
async fn correlated_aggregates_lose_their_row() {
    let is_in = "SELECT id FROM t WHERE 0 IN (SELECT count(*) FROM t x WHERE x.id = t.a)";
    let having = "SELECT id FROM t
        WHERE 7 = (SELECT 7 FROM t x WHERE x.id = t.a HAVING count(*) = 0)";
    is_needed("subqueries/single_row.rs", &[(is_in, "2"), (having, "2")]).await;
}

#[tokio::test]
async fn correlated_columns_are_confused() {
    let any = "SELECT id FROM t WHERE a > ANY (SELECT a FROM t)";
    let two = "SELECT id FROM t
        WHERE EXISTS (SELECT 1 FROM t x, t y WHERE x.id = t.id AND y.id = t.a + 1)";
    is_needed("subqueries/names.rs", &[(any, "6"), (two, "1")]).await;
}

#[tokio::test]
async fn select_lists_take_no_tests() {
    let sql = "SELECT EXISTS (SELECT 1 FROM t x WHERE x.id = t.a) FROM t";
    is_needed("subqueries/select_list.rs", &[(sql, "false true true")]).await;
}

#[tokio::test]
async fn projections_are_pushed_through_mark_joins() {
    let sql = "SELECT id FROM t WHERE a <= ALL (SELECT id FROM t WHERE false)";
    is_needed("mark_joins.rs", &[(sql, "1 2 6")]).await;
}

#[tokio::test]
async fn some_correlated_subqueries_are_wrong() {
    let cases = [
        (
            "1 IN (SELECT row_number() OVER () FROM t x WHERE x.id = t.id)",
            "1 2 6",
        ),
        ("EXISTS (SELECT 1 FROM t x WHERE x.id = t.id OFFSET 1)", ""),
        (
            "EXISTS (SELECT 1 FROM t x WHERE x.id = t.a GROUP BY ROLLUP (x.d))",
            "1 2 6",
        ),
        (
            "0 = (SELECT max(n) FROM (SELECT count(*) n FROM t x WHERE x.id = t.a))",
            "2",
        ),
    ];
    let [plain, corrected] = sessions().await;
    for (condition, right) in cases {
        let sql = format!("SELECT id FROM t WHERE {condition}");
        let error = answer(&corrected, &sql).await.unwrap_err().to_string();
        assert!(error.contains("write it as a join"), "{sql}: {error}");
        assert!(
            !answer(&plain, &sql).await.is_ok_and(|given| given == right),
            "DataFusion now answers `{sql}` rightly. Delete its refusal from \
             src/corrections/subqueries/unsupported.rs."
        );
    }
}

#[tokio::test]
async fn set_operations_do_not_count_duplicates() {
    let cases = [
        ("VALUES (1), (1) EXCEPT ALL VALUES (1)", "1"),
        ("VALUES (1), (1) INTERSECT ALL VALUES (1)", "1"),
    ];
    is_needed("set_operations.rs", &cases).await;
}

#[tokio::test]
async fn joins_mix_up_the_two_equalities() {
    let tree = "SELECT count(*) FROM t x JOIN t y ON x.a IS NOT DISTINCT FROM y.a
        JOIN t z ON y.id = z.id";
    let keys = "SELECT count(*) FROM (
        SELECT x.d AS p, y.d AS q FROM t x JOIN t y ON x.a IS NOT DISTINCT FROM y.a) WHERE p = q";
    is_needed("null_equal_joins.rs", &[(tree, "3"), (keys, "1")]).await;
}

#[tokio::test]
async fn comparisons_take_the_coarser_unit() {
    let timestamp = "SELECT id FROM t WHERE sec >= TIMESTAMP '2024-01-01 07:08:09.5'";
    let time = "SELECT arrow_cast('07:08:09', 'Time32(Second)') >= '07:08:09.5'";
    is_needed("time_units.rs", &[(timestamp, ""), (time, "false")]).await;
}

#[tokio::test]
async fn casts_are_unwrapped_with_loss() {
    let cases = [
        ("SELECT id FROM t WHERE sec = '2024-01-01 07:08:09.5'", ""),
        ("SELECT id FROM t WHERE CAST(d AS INT) = 1", "1"),
        (
            "SELECT id FROM t WHERE TRY_CAST(id * 100 AS TINYINT) > 0",
            "1",
        ),
    ];
    is_needed("simplifier/casts.rs", &cases).await;
}

#[tokio::test]
async fn corrected_comparisons_still_prune() {
    let db = Database::new().await;
    db.rows("CREATE TABLE e (sec TIMESTAMP(0), d DECIMAL(4, 1))")
        .await;
    for n in 1..=3 {
        db.rows(&format!(
            "INSERT INTO e VALUES ('2024-01-01 00:00:0{n}', {n}.5)"
        ))
        .await;
    }
    for condition in [
        "sec >= TIMESTAMP '2024-01-01 00:00:02.5'",
        "'2024-01-01 00:00:01.5' > sec",
        "sec IN (TIMESTAMP '2024-01-01 00:00:01.5', TIMESTAMP '2024-01-01 00:00:02')",
        "sec BETWEEN '2024-01-01 00:00:01.5' AND TIMESTAMP '2024-01-01 00:00:02.5'",
        "CAST(d AS INT) = 2",
    ] {
        let query = format!("SELECT d FROM e WHERE {condition}");
        assert_eq!(db.rows(&query).await.len(), 1, "{query}");
        let plan = db.rows(&format!("EXPLAIN {query}")).await.concat();
        assert!(plan.contains("fragments=1/3"), "{plan}");
    }
}

#[tokio::test]
async fn in_lists_are_merged_with_loss() {
    let sql = "SELECT id FROM t WHERE NOT (a IN (1, 2) AND a IN (3, 4))";
    is_needed("simplifier/in_lists.rs", &[(sql, "1 6")]).await;
}

#[tokio::test]
async fn false_identities_are_applied() {
    let cases = [
        ("SELECT -id & id FROM t", "1 2 2"),
        ("SELECT count(a ^ a) FROM t", "2"),
        ("SELECT count(power(a, 0)) FROM t", "2"),
        ("SELECT count(CAST(a AS VARCHAR) ~ '.*') FROM t", "2"),
    ];
    is_needed("simplifier/identities.rs", &cases).await;
}

#[tokio::test]
async fn values_need_one_type() {
    let values = "VALUES ('2024-01-01'), (DATE '2024-01-02')";
    assert!(
        answer(&SessionContext::new(), values).await.is_err(),
        "DataFusion now finds a type for `{values}`. Delete src/corrections/values.rs."
    );
}

#[tokio::test]
async fn similar_to_is_a_regular_expression() {
    let cases = [
        ("SELECT 'abc' SIMILAR TO 'b'", "false"),
        ("SELECT 'abc' SIMILAR TO '%(b|d)_'", "true"),
        ("SELECT 'abc' NOT SIMILAR TO 'a.c'", "true"),
        ("SELECT '5%' SIMILAR TO '[0-9_]+#%' ESCAPE '#'", "true"),
    ];
    is_needed("similar_to.rs", &cases).await;
}
