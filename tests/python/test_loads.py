"""pylance, and LanceDB where it is installed, read and change what a load leaves."""

import datetime
import importlib.util
import json

import lance
import pyarrow as pa
import pytest

LAYOUT = b"datafusion-lance:layout"
CREATE = """
    CREATE TABLE t (id BIGINT, ts TIMESTAMP) PARTITIONED BY (day(ts))
      WITH (enable_stable_row_ids = {});
    INSERT INTO t SELECT value, to_timestamp_seconds(value * 43200) FROM range(6);
    CREATE INDEX by_id ON t (id)"""
# Each statement, and the ids and values of the column `note` that it leaves.
LOADS = [
    ("UPDATE t SET ts = ts + INTERVAL '1 day' WHERE id = 1", range(6), {}),
    ("INSERT INTO t BY NAME SELECT '1970-01-09' AS ts, 9 AS id", [*range(6), 9], {}),
    (
        "INSERT INTO t REPLACE WHERE ts < '1970-01-02 12:00:00' VALUES (9, '1970-01-01')",
        [3, 4, 5, 9],
        {},
    ),
    (
        "INSERT WITH SCHEMA EVOLUTION INTO t BY NAME SELECT 9 AS id, 'new' AS note",
        [*range(6), 9],
        {9: "new"},
    ),
    (
        "INSERT WITH SCHEMA EVOLUTION INTO t (id, note) REPLACE WHERE id < 3 VALUES (1, 'new')",
        [1, 3, 4, 5],
        {1: "new"},
    ),
    (
        """MERGE WITH SCHEMA EVOLUTION INTO t
           USING (VALUES (0, 'a'), (1, 'b'), (2, 'c'), (9, 'd')) AS s (id, note) ON t.id = s.id
           WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *""",
        [*range(6), 9],
        {0: "a", 1: "b", 2: "c", 9: "d"},
    ),
]


def notes(table):
    return sorted((row["id"], row.get("note")) for row in table.to_pylist())


@pytest.mark.parametrize("stable_row_ids", ["false", "true"])
@pytest.mark.parametrize("statement, ids, noted", LOADS)
def test_other_tools_read_and_compact_a_load(db, stable_row_ids, statement, ids, noted):
    db.sql(f"{CREATE.format(stable_row_ids)}; {statement}")
    expected = [(id, noted.get(id)) for id in ids]
    dataset = lance.dataset(db.table("t"))
    dataset.validate()
    assert dataset.version == 4
    assert notes(dataset.to_table()) == expected
    assert "by_id" in dataset.scanner(filter="id >= 0").explain_plan()
    assert notes(dataset.to_table(filter="id >= 0")) == expected
    for fragment in dataset.get_fragments():
        assert len({ts and ts.date() for ts in fragment.to_table()["ts"].to_pylist()}) == 1
    if importlib.util.find_spec("lancedb"):
        table = importlib.import_module("lancedb").connect(db.path).open_table("t")
        assert notes(table.search().where("id >= 0").to_arrow()) == expected

    dataset.insert(pa.table({"id": [20]}))
    dataset.optimize.compact_files()
    dataset.optimize.optimize_indices()
    rows = db.sql("SELECT * FROM t ORDER BY id")
    assert [(row["id"], row.get("note")) for row in rows] == [*expected, (20, None)]


def test_a_merge_that_adds_a_column_keeps_row_ids_and_their_versions(db):
    db.sql(f"{CREATE.format('true')}; {LOADS[-1][0]}")
    dataset = lance.dataset(db.table("t"))
    dataset.insert(pa.table({"id": [20]}))
    columns = ["id", "_rowid", "_row_created_at_version", "_row_last_updated_at_version"]
    rows = dataset.to_table(columns=columns).to_pylist()
    assert sorted(tuple(row[name] for name in columns) for row in rows) == [
        *[(id, id, 2, 4) for id in range(3)],
        *[(id, id, 2, 2) for id in range(3, 6)],
        (9, 6, 4, 4),
        (20, 7, 5, 5),
    ]


def test_a_change_of_columns_that_missed_the_load_does_not_undo_it(db):
    db.sql(CREATE.format("false"))
    stale = lance.dataset(db.table("t"))
    db.sql(LOADS[-1][0])
    with pytest.raises(Exception, match="(?i)conflict"):
        stale.drop_columns(["ts"])
    assert lance.dataset(db.table("t")).schema.names == ["id", "ts", "note"]


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT WITH SCHEMA EVOLUTION INTO t BY NAME SELECT * FROM s",
        "MERGE WITH SCHEMA EVOLUTION INTO t USING s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *",
    ],
)
def test_new_json_and_blob_columns_keep_their_kind(db, statement):
    schema = pa.schema([("id", pa.int64()), ("doc", pa.json_()), lance.blob_field("data")])
    columns = [[1], pa.array(['{"a":1}'], pa.json_()), lance.blob_array([b"bytes"])]
    lance.write_dataset(pa.table(columns, schema), db.table("s"), data_storage_version="2.2")
    db.sql(f"CREATE TABLE t AS SELECT value AS id FROM range(2); {statement}")
    dataset = lance.dataset(db.table("t"))
    dataset.validate()
    kinds = [kind.extension_name for kind in dataset.schema.types[1:]]
    assert kinds == ["arrow.json", "lance.blob.v2"]
    query = (
        "SELECT doc, CAST(data AS TEXT) AS data FROM t WHERE doc IS NOT NULL OR data IS NOT NULL"
    )
    assert db.sql(query) == [{"doc": '{"a":1}', "data": "bytes"}]


def test_only_a_transform_needs_version_2_of_the_layout(db):
    stored = {
        "id": {"version": 1, "buckets": 1},
        "kind": {"version": 1, "partition": 0},
        "ts": {"version": 2, "partition": 1, "transform": "day"},
        "n": {"version": 2, "partition": 2, "transform": {"truncate": 10}},
    }
    db.sql(
        """CREATE TABLE ours (id INT, kind TEXT, ts DATE, n INT)
           PARTITIONED BY (kind, day(ts), truncate(10, n), bucket(1, id))"""
    )
    schema = lance.dataset(db.table("ours")).schema
    assert {field.name: json.loads(field.metadata[LAYOUT]) for field in schema} == stored

    # As an earlier release stored it, each time is a partition of its own.
    old = pa.field("ts", pa.timestamp("s"), metadata={LAYOUT: '{"version":1,"partition":0}'})
    lance.write_dataset(
        pa.table([[datetime.datetime(2026, 1, 1)]], pa.schema([old])), db.table("t")
    )
    db.sql("INSERT INTO t VALUES ('2026-01-02 01:00:00'), ('2026-01-02 02:00:00')")
    assert len(lance.dataset(db.table("t")).get_fragments()) == 3
