"""When statements run, and how they fail."""

import os
import re
import uuid
from pathlib import Path

import datafusion_lance as dl
import lance
import pyarrow as pa
import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("change", "count", "rows"),
    [
        ("INSERT INTO t VALUES (3)", 1, [1, 2, 3]),
        ("INSERT OVERWRITE t VALUES (3)", 1, [3]),
        ("UPDATE t SET a = a + 10", 2, [11, 12]),
        ("DELETE FROM t WHERE a = 1", 1, [2]),
        ("TRUNCATE t", 2, []),
        (
            "MERGE INTO t USING (SELECT 3 a) s ON t.a = s.a WHEN NOT MATCHED THEN INSERT *",
            1,
            [1, 2, 3],
        ),
        ("WITH s AS (SELECT 3) INSERT INTO t SELECT * FROM s", 1, [1, 2, 3]),
        ("WITH s AS (SELECT 1 AS a) DELETE FROM t WHERE a IN (SELECT a FROM s)", 1, [2]),
        ("INSERT INTO t REPLACE WHERE a > 1 VALUES (5)", 1, [1, 5]),
        ("INSERT WITH SCHEMA EVOLUTION INTO t BY NAME SELECT 'x' AS b, 3 AS a", 1, [1, 2, 3]),
        ("EXECUTE add(3)", 1, [1, 2, 3]),
        ("EXPLAIN ANALYZE INSERT INTO t VALUES (3)", -1, [1, 2, 3]),
        pytest.param(
            f"INSERT INTO t SELECT max(a){' + 0' * 300} + 1 FROM t", 1, [1, 2, 3], id="deep"
        ),
    ],
)
def test_a_change_takes_effect_at_once_and_once(db, versions, change, count, rows):
    db.sql("CREATE TABLE t AS SELECT * FROM (VALUES (1), (2)) v(a)")
    db.sql("PREPARE add(BIGINT) AS INSERT INTO t VALUES ($1)")
    result = db.sql(change)
    assert (result.rowcount, versions("t")) == (count, 2)
    assert result.fetchall() == result.fetchall() and repr(result) and result.to_arrow()
    assert versions("t") == 2
    assert db.sql("SELECT a FROM t ORDER BY a").fetchall() == [(a,) for a in rows]


def test_a_query_is_lazy_and_sees_the_latest_version(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS a")
    inverse = db.sql("SELECT 1 / min(a) FROM t")
    assert inverse.fetchall() == [(1,)]
    db.sql("INSERT INTO t VALUES (0)")
    with pytest.raises(dl.DataError, match="Divide by zero"):
        inverse.fetchall()


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/sql/*.md")), ids=lambda page: page.name)
def test_every_statement_of_the_manual_runs(db, tmp_path, page):
    text = page.read_text().replace("/data/", f"{tmp_path}/data/")
    blocks = re.findall(r"```sql\n(.*?)```", text, re.DOTALL)
    statements = re.split(r";(?: *--.*)?\n", "".join(blocks))
    for statement in filter(str.strip, statements):
        result = db.sql(statement)
        assert len(result.fetchall()) == result.to_arrow().num_rows


def test_files_are_tables_and_notes_are_warnings(db):
    Path("sales.csv").write_text("Prices\n\nitem;price\ntea;3,50\n")
    with pytest.warns(dl.Warning, match="sales.csv") as notes:
        db.sql("CREATE TABLE sales AS SELECT * FROM 'sales.csv'")
    assert notes[0].filename == __file__
    db.sql("COPY sales TO 'out.parquet'")
    assert db.sql("SELECT * FROM read_parquet(?)", ["out.parquet"]).fetchall() == [("tea", 3.5)]


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("SELEC 1", dl.ProgrammingError, "syntax error"),
        ("SELECT * FROM missing", dl.ProgrammingError, "not found"),
        ('SELECT price FROM "Sales"', dl.ProgrammingError, 'Did you mean "Price"'),
        ("SELECT * FROM Sales", dl.ProgrammingError, 'Did you mean "Sales"'),
        ("SELECT 1; SELECT 2", dl.ProgrammingError, "one statement"),
        ("INSERT INTO \"Sales\" VALUES ('x')", dl.DataError, "Cannot cast"),
        ('INSERT INTO "Sales" VALUES (NULL)', dl.DataError, "non-nullable"),
        ("SELECT * FROM range(1) FOR UPDATE", dl.NotSupportedError, "not supported"),
        ("ROLLBACK", dl.NotSupportedError, "commits on its own"),
    ],
)
def test_errors_have_classes(db, statement, error, message):
    db.sql('CREATE TABLE "Sales" ("Price" INT NOT NULL)')
    with pytest.raises(error, match=message):
        db.sql(statement)


def test_a_conflict_has_its_own_class(db):
    db.sql("CREATE TABLE t (a BIGINT)")

    def rows():
        db.sql("DROP TABLE t")
        db.sql("CREATE TABLE t (b VARCHAR)")
        yield pa.record_batch({"a": [1]})

    db.register("late", pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), rows()))
    with pytest.raises(dl.ConflictError):
        db.sql("INSERT INTO t SELECT * FROM late")
    assert db.sql("SELECT * FROM t").fetchall() == []


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO t VALUES (2)",
        "DELETE FROM t",
        "EXPLAIN ANALYZE UPDATE t SET a = 2",
        "CREATE TABLE u (a INT)",
        "DROP TABLE t",
        "ALTER TABLE t ADD COLUMN b INT",
        "OPTIMIZE t",
        "VACUUM t",
        "WITH s AS (SELECT 1) INSERT INTO t SELECT * FROM s",
        "CREATE SCHEMA s",
        "CREATE PERSISTENT VIEW v AS SELECT 1",
        "CREATE TABLE c SHALLOW CLONE t",
        "ALTER TABLE t RENAME TO u",
        "ALTER TABLE t CREATE BRANCH b",
        "COMMENT ON TABLE t IS 'x'",
        "COPY t TO 'out.csv'",
    ],
)
def test_read_only(db, tmp_path, statement):
    db.sql("CREATE TABLE t AS SELECT 1 AS a")
    files = sorted(tmp_path.rglob("*"))
    reader = dl.connect(tmp_path, read_only=True)
    with pytest.raises(dl.ProgrammingError, match="read-only"):
        reader.sql(statement)
    assert reader.sql("SELECT * FROM t").fetchall() == [(1,)]
    assert sorted(tmp_path.rglob("*")) == files


def test_the_memory_limit_holds(tmp_path):
    db = dl.connect(tmp_path, memory_limit="1M")
    join = db.sql("SELECT count(*) FROM range(1000000) a JOIN range(1000000) b USING (value)")
    with pytest.raises(dl.OperationalError, match="Resources exhausted"):
        join.fetchall()
    with pytest.raises(dl.ProgrammingError, match="512M"):
        dl.connect(tmp_path, memory_limit="lots")


def test_a_bucket():
    s3 = {name.removeprefix("TEST_S3_"): value for name, value in os.environ.items()}
    options = {
        "aws_endpoint": s3["ENDPOINT"],
        "aws_region": s3["REGION"],
        "aws_access_key_id": s3["ACCESS_KEY"],
        "aws_secret_access_key": s3["SECRET_KEY"],
        "allow_http": "true",
    }
    prefix = f"s3://{s3['BUCKET']}/{uuid.uuid4()}"
    db = dl.connect(prefix, storage_options=options)
    db.sql("CREATE TABLE t AS SELECT 1 AS a")
    uri, row = f"{prefix}/t.lance", pa.table({"a": [2]})
    dl.write_dataset(row, uri, "append", storage_options=options)
    dl.commit(dl.stage(row, uri, "append", storage_options=options), uri, storage_options=options)
    db.register("theirs", lance.dataset(uri, storage_options=options))
    assert db.sql("SELECT sum(a) FROM theirs").fetchall() == [(5,)]
    assert s3["SECRET_KEY"] not in repr(
        db.sql("EXPLAIN VERBOSE SELECT * FROM t, theirs").fetchall()
    )
