"""Clustering makes a table prune, and changes nothing else that pylance sees."""

import random
import re
import subprocess

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = 900
INDEXES = {
    "BTREE": ("a", "a < 100"),
    "BITMAP": ("b", "b = 3"),
    "ZONEMAP": ("c", "c < 100"),
    "BLOOM_FILTER": ("d", "d = 5"),
    "NGRAM": ("s", "contains(s, 'word3')"),
    "LABEL_LIST": ("l", "array_has_any(l, [3])"),
}
LINEAGE = ["_rowid", "_row_created_at_version", "_row_last_updated_at_version"]


def insert(start, end):
    return f"""INSERT INTO t SELECT value, value * 7919 % {ROWS}, value % 7, value AS c, value % 11,
        'word' || (value % 13) AS s, 'word' || (value % 13), [value % 5], [value, 0], [0, value],
        value % 3
        FROM range({start}, {end});"""


def by_id(dataset, columns=None, **options):
    return dataset.to_table(columns, **options).sort_by("id")


@pytest.mark.parametrize(
    ("stable", "partitions", "before", "order"),
    [
        (True, "", "", "ORDER BY (a DESC)"),
        (False, "PARTITIONED BY (p)", "", "ZORDER BY (a, s)"),
        (True, "PARTITIONED BY (bucket(2, p))", "", "WHERE p = 1 ZORDER BY (a, s)"),
        (False, "", "OPTIMIZE t WITH (defer_index_remap = true);", "ORDER BY (a DESC)"),
    ],
)
def test_rows_ids_versions_and_indexes_stay(db, stable, partitions, before, order):
    indexes = [f"CREATE INDEX ON t ({it[0]}) USING {kind};" for kind, it in INDEXES.items()]
    db.sql(
        f"""CREATE TABLE t (id BIGINT, a BIGINT, b BIGINT, c BIGINT, d BIGINT, s TEXT, body TEXT,
              l BIGINT[], v FLOAT[2], w FLOAT[2], p BIGINT)
              {partitions} WITH (enable_stable_row_ids = {stable});
            {insert(0, 300)} {insert(300, 600)} {" ".join(indexes)}
            CREATE INDEX ON t (body) USING INVERTED;
            CREATE INDEX ON t (v) USING IVF_FLAT WITH (num_partitions = 2);
            CREATE INDEX ON t (w) USING IVF_HNSW_FLAT WITH (num_partitions = 1);
            {before} {insert(600, ROWS)}
            UPDATE t SET b = 3, body = 'changed', v = [-id, 0] WHERE id % 50 = 1;
            DELETE FROM t WHERE id % 10 = 0"""
    )
    old = lance.dataset(db.table("t"))
    db.sql(f"OPTIMIZE t {order} WITH (target_rows_per_fragment = 200); CHECK TABLE t")
    new = lance.dataset(db.table("t"))
    new.validate()

    columns = new.schema.names + (LINEAGE if stable else [])
    rows = by_id(old, columns)
    assert by_id(new, columns) == rows
    if "ZORDER" not in order:
        assert new.to_table(["a"])["a"].to_pylist() == sorted(rows["a"].to_pylist(), reverse=True)
    if partitions == "PARTITIONED BY (p)":
        assert {len(it.to_table(columns=["p"])["p"].unique()) for it in new.get_fragments()} == {1}
    if stable:
        assert new._take_rows(rows["_rowid"].to_pylist(), ["id"])["id"] == rows["id"]

    assert {index["unindexed_rows"] for index in db.sql("SHOW INDEXES ON t")} == {0}
    for _, condition in INDEXES.values():
        expected = by_id(old, ["id"], filter=condition, use_scalar_index=False)
        assert by_id(new, ["id"], filter=condition) == expected, condition
        assert db.sql(f"SELECT id FROM t WHERE {condition} ORDER BY id") == expected.to_pylist()
    for word in ("word1", "changed"):
        found = by_id(new, ["id", "_score"], full_text_query={"query": word, "columns": ["body"]})
        assert found["id"] == by_id(old, ["id"], filter=f"body = '{word}'")["id"]
    for column, query in [("v", [50.2, 0]), ("w", [0, 50.2])]:
        nearest = {"column": column, "q": query, "k": 5, "nprobes": 2, "ef": 200}
        exact = by_id(old, ["id", "_distance"], nearest={**nearest, "use_index": False})
        assert by_id(new, ["id", "_distance"], nearest=nearest) == exact


def test_blobs_and_json_move_with_their_rows(db):
    ids = [3, 1, 2]
    files = [b"c" * 100_000, None, b"b"]
    documents = pa.array(['{"a":3}', '{"a":[1]}', None], pa.json_())
    rows = pa.table({"id": ids, "file": lance.blob_array(files), "document": documents})
    lance.write_dataset(rows, db.table("t"), data_storage_version="2.2")
    expected = db.sql("SELECT * FROM t ORDER BY id")
    assert "which holds blobs" in db.error("OPTIMIZE t ORDER BY (file)")
    db.sql("OPTIMIZE t ORDER BY (id); VACUUM t WITH (retain_n_versions = 1)")
    assert db.sql("SELECT * FROM t") == expected
    stored = lance.dataset(db.table("t")).take_blobs("file", indices=[1, 2])
    assert [file.read() for file in stored] == [files[2], files[0]]


def test_wide_rows_are_clustered_under_a_memory_limit(db, monkeypatch):
    monkeypatch.setenv("DATAFUSION_EXECUTION_TARGET_PARTITIONS", "2")
    # 24 MB, and all of it would fit one batch of the usual length.
    ids = random.Random(2).sample(range(8000), 8000)
    vectors = pa.array([[id] * 768 for id in ids], pa.list_(pa.float32(), 768))
    rows = pa.table({"id": ids, "v": vectors})
    lance.write_dataset(rows, db.table("t"))
    db.sql("OPTIMIZE t ORDER BY (id)", "--memory-limit=16M")
    assert lance.dataset(db.table("t")).to_table() == rows.sort_by("id")


def worst_share_read(db, lineitem, column):
    """The largest share of the rows that a scan reads for a range with about 1% of them."""
    values = lineitem[column].sort()
    starts = [len(values) * percent // 100 for percent in range(0, 99, 7)]
    ranges = [(values[at], values[at + len(values) // 100]) for at in starts]
    query = f"EXPLAIN ANALYZE SELECT sum(l_quantity) FROM t WHERE {column} BETWEEN"
    plans = db.sql("".join(f"{query} '{low}' AND '{high}';" for low, high in ranges))
    counts = re.findall(r"\brows_read=([\d.]+) ?([KM]?)", str(plans))
    assert len(counts) == len(ranges)
    most = max(float(count) * {"": 1, "K": 1e3, "M": 1e6}[unit] for count, unit in counts)
    print(f"{column}: {most / len(values):.1%}")
    return most / len(values)


def test_shuffled_lineitem_prunes_after_clustering_under_a_memory_limit(db, monkeypatch):
    monkeypatch.setenv("DATAFUSION_EXECUTION_TARGET_PARTITIONS", "2")
    generate = ["tpchgen-cli", "parquet", "--scale-factor", "0.1", "--tables=lineitem"]
    subprocess.run([*generate, f"--output-dir={db.path}"], check=True, capture_output=True)
    keys = ["l_shipdate", "l_partkey"]
    lineitem = pq.read_table(
        db.path / "lineitem.parquet", columns=[*keys, "l_quantity", "l_comment"]
    )
    lineitem = lineitem.set_column(3, "l_comment", lineitem["l_comment"].cast(pa.string()))
    lineitem = lineitem.take(random.Random(1).sample(range(len(lineitem)), len(lineitem)))
    lance.write_dataset(lineitem, db.table("t"), max_rows_per_file=100_000)
    db.sql("ANALYZE t")
    for column in keys:
        assert worst_share_read(db, lineitem, column) > 0.99

    # The rows take about 40 MB.
    db.sql("OPTIMIZE t ORDER BY (l_shipdate)", "--memory-limit=16M")
    assert worst_share_read(db, lineitem, "l_shipdate") <= 0.03
    db.sql("OPTIMIZE t ZORDER BY (l_shipdate, l_partkey)", "--memory-limit=16M")
    for column in keys:
        assert worst_share_read(db, lineitem, column) <= 0.25

    order = [(name, "ascending") for name in lineitem.column_names]
    assert lance.dataset(db.table("t")).to_table().sort_by(order) == lineitem.sort_by(order)
