"""pylance opens what each SQL statement leaves behind."""

import lance
import pyarrow as pa
import pytest

CREATE = """
CREATE TABLE t (id BIGINT PRIMARY KEY, kind TEXT, body TEXT, v FLOAT[2]) PARTITIONED BY (kind);
INSERT INTO t SELECT value, 'k' || (value % 2), 'word' || value, [value, 1] FROM range(40);
"""


def opened(db, name="t", **arguments):
    dataset = lance.dataset(db.table(name), **arguments)
    dataset.validate()
    return dataset


def rows(dataset):
    return sorted(dataset.to_table().to_pylist(), key=str)


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE OR REPLACE TABLE t AS SELECT id * 2 AS twice FROM t",
        "COPY (SELECT id + 100 AS id FROM t) TO 't.lance' OPTIONS (mode 'append')",
        "COPY (SELECT body FROM t) TO 't.lance' OPTIONS (mode 'overwrite')",
        "DELETE FROM t WHERE id IN (SELECT id * 2 FROM t)",
        "UPDATE t SET kind = 'k2', v = [0, 0] WHERE id > 30",
        "MERGE INTO t USING range(35, 45) s ON id = value WHEN MATCHED THEN DELETE"
        " WHEN NOT MATCHED THEN INSERT (id) VALUES (value)",
        "TRUNCATE t; INSERT INTO t (id) VALUES (1)",
        "INSERT INTO t (id, kind) VALUES (40, 'k0'); OPTIMIZE t; ANALYZE t",
        "ALTER TABLE t ADD COLUMN empty TEXT",
        "ALTER TABLE t ADD COLUMN size INT NOT NULL DEFAULT length(body)",
        "ALTER TABLE t DROP COLUMN kind",
        "ALTER TABLE t RENAME COLUMN id TO key",
        "ALTER TABLE t ALTER COLUMN id TYPE TEXT",
        "ALTER TABLE t ALTER COLUMN body SET NOT NULL",
        "ALTER TABLE t ALTER COLUMN body TYPE INT USING length(body), DROP COLUMN v",
        "ALTER TABLE t DROP COLUMN body; RESTORE TABLE t TO VERSION AS OF 2",
        "INSERT OVERWRITE t SELECT * FROM t LIMIT 5; VACUUM t WITH (retain_n_versions = 1)",
        "CREATE INDEX i ON t (id); DROP INDEX i",
        "DROP TABLE t; CREATE TABLE t AS SELECT 1 AS a",
    ],
)
def test_pylance_reads_the_same_rows(db, statement):
    db.sql(CREATE + statement)
    ours = db.sql("SELECT * FROM t")
    dataset = opened(db)
    assert ours
    theirs = [
        {k: v for k, v in row.items() if v is not None} for row in dataset.to_table().to_pylist()
    ]
    ours = [{k: v for k, v in row.items() if v is not None} for row in ours]
    assert sorted(theirs, key=str) == sorted(ours, key=str)
    assert dataset.schema.names == [row["column_name"] for row in db.sql("DESCRIBE t")]


def test_tags_are_shared(db):
    db.sql(CREATE + "ALTER TABLE t CREATE TAG empty AS OF VERSION 1")
    assert rows(opened(db, version="empty")) == []
    opened(db).tags.create("full", 2)
    assert db.sql("SELECT count(*) AS n FROM t VERSION AS OF 'full'") == [{"n": 40}]
    db.sql("ALTER TABLE t DROP TAG empty")
    assert list(opened(db).tags.list()) == ["full"]


def test_pylance_uses_our_indexes(db):
    db.sql(
        CREATE
        + """
        CREATE INDEX by_id ON t (id);
        CREATE INDEX words ON t (body) USING INVERTED;
        CREATE INDEX near ON t (v) USING IVF_FLAT WITH (num_partitions = 1);
        INSERT INTO t VALUES (40, 'k0', 'late', [40, 1]);
        OPTIMIZE INDEXES ON t;
        """
    )
    dataset = opened(db)
    by_id = dataset.scanner(columns=["body"], filter="id = 40")
    assert "by_id" in by_id.explain_plan()
    assert by_id.to_table()["body"].to_pylist() == ["late"]
    assert dataset.to_table(full_text_query="late", fast_search=True)["id"].to_pylist() == [40]
    nearest = {"column": "v", "q": [41.0, 1.0], "k": 2}
    assert dataset.to_table(nearest=nearest, fast_search=True)["id"].to_pylist() == [40, 39]


def test_we_search_the_indexes_of_pylance(db):
    vectors = pa.array([[float(n), 1.0] for n in range(40)], pa.list_(pa.float32(), 2))
    table = pa.table(
        {"id": range(40), "body": [f"word{n} " * (n + 1) + "fox" for n in range(40)], "v": vectors}
    )
    dataset = lance.write_dataset(table, db.table("t"))
    dataset.create_scalar_index("body", "INVERTED")
    dataset.create_index("v", "IVF_FLAT", metric="cosine", num_partitions=1)

    theirs = dataset.scanner(full_text_query="fox", limit=3).to_table()
    ours = db.sql(
        "SELECT id, _score FROM lance_fts('t', 'body', 'fox', k => 3, fast_search => true)"
    )
    assert [row["id"] for row in ours] == theirs["id"].to_pylist()
    assert [row["_score"] for row in ours] == pytest.approx(theirs["_score"].to_pylist())
    ours = db.sql(
        "SELECT id FROM lance_vector_search('t', 'v', [20, 10], k => 1, fast_search => true)"
    )
    assert ours == [{"id": 2}]
