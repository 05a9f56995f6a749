"""Tables with a MemWAL: rows that other writers have logged stay valid whatever we run."""

import uuid

import lance
import pyarrow as pa
import pytest

SHARD = str(uuid.UUID(int=1))


@pytest.fixture
def writer(db):
    """Table `t` with rows 1 and 2, and an open writer that has logged row 3."""
    db.sql(
        """CREATE TABLE t (id BIGINT PRIMARY KEY, s TEXT, n BIGINT);
           INSERT INTO t VALUES (1, 'a', 1); INSERT INTO t VALUES (2, 'b', 2);
           CREATE INDEX maintained ON t (id)"""
    )
    dataset = lance.dataset(db.table("t"))
    dataset.initialize_mem_wal(maintained_indexes=["maintained"], unsharded=True)
    writer = dataset.mem_wal_writer(SHARD, durable_write=True)
    writer.put(pa.Table.from_pylist([{"id": 3}], dataset.schema))
    # It is never closed, which would move the row out of the log.
    return writer


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE t ALTER COLUMN s SET NOT NULL",
        "ALTER TABLE t RENAME COLUMN id TO key",
        "ALTER TABLE t ALTER COLUMN n TYPE INT",
        "ALTER TABLE t ALTER COLUMN n TYPE INT USING NULL",
        "ALTER TABLE t ADD COLUMN m INT DEFAULT 1",
        "ALTER TABLE t ADD COLUMN m INT NOT NULL DEFAULT n",
        "INSERT OVERWRITE t VALUES (9, 'z', 9)",
        "CREATE OR REPLACE TABLE t AS SELECT 1 AS id",
        "COPY (SELECT 1 AS id) TO 't.lance' OPTIONS (mode 'overwrite')",
        "INSERT INTO t REPLACE WHERE id > 1 VALUES (9, 'z', 9)",
        "TRUNCATE t",
        "RESTORE TABLE t TO VERSION AS OF 2",
    ],
)
def test_what_would_break_the_log_is_refused(db, writer, statement):
    version = lance.dataset(db.table("t")).version
    assert "MemWAL" in db.error(statement)
    assert lance.dataset(db.table("t")).version == version


@pytest.mark.parametrize(
    "statement, ids",
    [
        ("INSERT INTO t VALUES (4, 'd', 4)", [1, 2, 4]),
        ("INSERT WITH SCHEMA EVOLUTION INTO t (id, m) VALUES (4, 4)", [1, 2, 4]),
        ("REPLACE INTO t VALUES (2, 'd', 4)", [1, 2]),
        ("UPDATE t SET s = 'x' WHERE id = 1", [1, 2]),
        ("DELETE FROM t WHERE id = 1", [2]),
        ("MERGE INTO t USING range(2, 3) ON id = value WHEN MATCHED THEN DELETE", [1]),
        ("ALTER TABLE t ADD COLUMN m INT", [1, 2]),
        ("ALTER TABLE t RENAME COLUMN s TO text", [1, 2]),
        ("ALTER TABLE t ALTER COLUMN id SET NOT NULL", [1, 2]),
        ("ALTER TABLE t DROP COLUMN n", [1, 2]),
        ("CREATE INDEX other ON t (n); OPTIMIZE INDEXES ON t; DROP INDEX maintained", [1, 2]),
        ("OPTIMIZE t; ANALYZE t; VACUUM t WITH (retain_n_versions = 1)", [1, 2]),
    ],
)
def test_the_log_outlives_other_statements(db, writer, statement, ids):
    db.sql(statement)
    assert [row["id"] for row in db.sql("SELECT id FROM t ORDER BY id")] == ids
    dataset = lance.dataset(db.table("t"))
    dataset.validate()
    # A second writer of the shard replays the log, as after a crash.
    with dataset.mem_wal_writer(SHARD) as successor:
        found = successor.lsm_scanner().project(["id"]).to_table()["id"].to_pylist()
    assert sorted(found) == sorted([*ids, 3])


def test_a_key_is_not_added_over_logged_rows(db):
    db.sql("CREATE TABLE t (id BIGINT NOT NULL) AS VALUES (1)")
    lance.dataset(db.table("t")).initialize_mem_wal(unsharded=True)
    assert "MemWAL" in db.error("ALTER TABLE t ADD PRIMARY KEY (id)")
