"""`LanceTableProvider` in datafusion-python 54. `test_latest.py` has the next major version."""

import datafusion
import datafusion_lance as dl
import lance
import pyarrow as pa
import pyarrow.compute as pc
import pytest


@pytest.fixture
def ctx(db):
    rows = db.sql("SELECT value AS n, 'n' || value AS s FROM range(40000) ORDER BY n")
    dl.write_dataset(rows, "t.lance", max_rows_per_file=10_000)
    ctx = datafusion.SessionContext()
    ctx.register_table("t", dl.LanceTableProvider("t.lance"))
    return ctx


def rows(ctx, sql):
    return [tuple(row.values()) for row in ctx.sql(sql).to_pylist()]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT s FROM t WHERE n BETWEEN 9999 AND 10001 ORDER BY n",
        "SELECT count(*) AS c, min(n) AS a, max(s) AS b FROM t",
        "SELECT n FROM t WHERE upper(s) LIKE 'N3999_' ORDER BY n DESC LIMIT 3",
        "SELECT count(*) FROM t a JOIN t b ON a.n = b.n + 1 WHERE b.n IN (1, 39999)",
        "SELECT s FROM t WHERE n = (SELECT max(n) FROM t)",
        "SELECT n FROM t LIMIT 2",
    ],
)
def test_queries_agree_with_our_engine(ctx, db, sql):
    assert rows(ctx, sql) == db.sql(sql).fetchall()


def test_a_filter_skips_fragments(ctx, tmp_path):
    for fragment in lance.dataset("t.lance").get_fragments()[1:]:
        (tmp_path / "t.lance/data" / fragment.data_files()[0].path).unlink()
    assert rows(ctx, "SELECT s FROM t WHERE n = 7") == [("n7",)]
    with pytest.raises(Exception, match="t.lance"):
        rows(ctx, "SELECT s FROM t WHERE n = 10007")


def test_a_filter_may_call_a_function_of_the_host(ctx):
    twice = datafusion.udf(lambda n: pc.multiply(n, 2), [pa.int64()], pa.int64(), "stable", "twice")
    ctx.register_udf(twice)
    assert rows(ctx, "SELECT n FROM t WHERE twice(n) = 14") == [(7,)]


def test_insert(ctx, db, versions):
    assert rows(ctx, "INSERT INTO t VALUES (-1, 'a')") == [(1,)]
    grouped = "SELECT n % 10 - 20, max(s) FROM t WHERE n >= 0 GROUP BY n % 10"
    assert rows(ctx, f"INSERT INTO t {grouped}") == [(10,)]
    assert rows(ctx, "INSERT INTO t SELECT * FROM t") == [(40011,)]
    with pytest.raises(Exception, match="Divide by zero"):
        rows(ctx, "INSERT INTO t SELECT 1 / (n - 39000), s FROM t")
    rows(ctx, "EXPLAIN INSERT INTO t VALUES (1, 'a')")
    assert (versions("t"), lance.dataset("t.lance").count_rows()) == (4, 80022)
    db.sql("DELETE FROM t WHERE n >= 0")
    assert rows(ctx, "INSERT OVERWRITE t SELECT * FROM t WHERE n = -1") == [(2,)]
    assert rows(ctx, "SELECT * FROM t") == [(-1, "a")] * 2
