"""LanceDB and we work on one folder. Only requirements-latest.txt installs it."""

import lancedb
import pyarrow as pa
from lancedb.index import FTS, BTree


def ids(query):
    return query.to_arrow()["id"].to_pylist()


def test_lancedb_searches_and_changes_our_table(db):
    db.sql(
        """CREATE TABLE t (id BIGINT PRIMARY KEY, kind TEXT, body TEXT, vector FLOAT[2])
             PARTITIONED BY (kind);
           INSERT INTO t
             SELECT value, 'k' || (value % 2), 'word' || value, [value, 1] FROM range(40);
           CREATE INDEX words ON t (body) USING INVERTED;
           CREATE INDEX near ON t (vector) USING IVF_FLAT WITH (num_partitions = 1);
           UPDATE t SET body = 'whale' WHERE id = 7; DELETE FROM t WHERE id = 39;
           OPTIMIZE t; OPTIMIZE INDEXES ON t; VACUUM t WITH (retain_n_versions = 1)"""
    )
    connection = lancedb.connect(db.path)
    assert connection.list_tables().tables == ["t"]
    table = connection.open_table("t")
    assert table.count_rows() == 39
    assert ids(table.search([40.0, 1.0]).limit(2)) == [38, 37]
    assert ids(table.search("whale", query_type="fts")) == [7]

    rows = [{"id": id, "kind": "k9", "body": "fox", "vector": [0.0, 0.0]} for id in (0, 50)]
    upsert = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    upsert.execute(pa.Table.from_pylist(rows, table.schema))
    table.optimize()
    expected = [{"id": 0}, {"id": 50}]
    assert db.sql("SELECT id FROM t WHERE kind = 'k9' ORDER BY id") == expected
    assert db.sql("SELECT id FROM lance_fts('t', 'body', 'fox') ORDER BY id") == expected


def test_we_search_and_change_the_table_of_lancedb(db):
    rows = [{"id": n, "body": f"word{n}", "vector": [float(n), 1.0]} for n in range(40)]
    table = lancedb.connect(db.path).create_table("t", rows[:20])
    table.add(rows[20:])
    table.create_index("id", config=BTree())
    table.create_index("body", config=FTS())
    assert db.sql("SELECT id FROM lance_fts('t', 'body', 'word3')") == [{"id": 3}]
    query = "SELECT id FROM lance_vector_search('t', 'vector', [5, 1], k => 1)"
    assert db.sql(query) == [{"id": 5}]

    db.sql(
        """INSERT INTO t VALUES (40, 'late', [40, 1]); UPDATE t SET body = 'late' WHERE id = 3;
           DELETE FROM t WHERE id = 4; ALTER TABLE t ADD COLUMN size INT DEFAULT length(body);
           OPTIMIZE t; OPTIMIZE INDEXES ON t"""
    )
    table.checkout_latest()
    assert sorted(ids(table.search("late", query_type="fts"))) == [3, 40]
    assert ids(table.search("word3", query_type="fts")) == []
    assert ids(table.search().where("id < 6 AND size = 4")) == [3]
    assert table.count_rows() == 40
