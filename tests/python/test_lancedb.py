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


def test_lancedb_reads_our_branches_and_clones(db):
    db.sql(
        """CREATE TABLE t AS SELECT value AS id FROM range(3); ALTER TABLE t CREATE BRANCH b;
           INSERT INTO t.branch_b VALUES (3); CREATE TABLE s SHALLOW CLONE t.branch_b;
           CREATE TABLE d DEEP CLONE s; DELETE FROM s WHERE id = 0"""
    )
    connection = lancedb.connect(db.path)
    assert sorted(connection.list_tables().tables) == ["d", "s", "t"]
    assert ids(connection.open_table("t").search()) == [0, 1, 2]
    assert ids(connection.open_table("t", branch="b").search()) == [0, 1, 2, 3]
    assert ids(connection.open_table("s").search()) == [1, 2, 3]
    assert ids(connection.open_table("d").search()) == [0, 1, 2, 3]


def test_lancedb_reads_comments_properties_and_an_added_key(db):
    db.sql(
        """CREATE TABLE t AS SELECT value AS id, 'old' AS body FROM range(3);
           ALTER TABLE t ADD PRIMARY KEY (id); COMMENT ON COLUMN t.body IS 'the text';
           COMMENT ON TABLE t IS 'notes'; ALTER TABLE t SET TBLPROPERTIES (owner = 'us')"""
    )
    table = lancedb.connect(db.path).open_table("t")
    assert table.schema.field("body").metadata == {b"comment": b"the text"}
    assert not table.schema.field("id").nullable
    table.update("id = 1", {"body": "new"})
    assert db.sql("DESCRIBE HISTORY t LIMIT 1")[0]["operation"] == "Update"
    changes = db.sql("SELECT body, _change_type FROM lance_changes('t', 1) ORDER BY body")
    assert [tuple(row.values()) for row in changes] == [("new", "insert"), ("old", "delete")]
    assert db.sql("SHOW TBLPROPERTIES t (owner)") == [{"key": "owner", "value": "us"}]


def test_lancedb_sees_our_schemas(db):
    db.sql(
        """CREATE SCHEMA sales; CREATE SCHEMA gone; DROP SCHEMA gone;
           CREATE TABLE sales.new AS SELECT 1 AS id; ALTER TABLE sales.new RENAME TO orders;
           CREATE TABLE sales."Größe" AS SELECT 2 AS id; CREATE TABLE t AS SELECT 3 AS id;
           CREATE PERSISTENT VIEW v AS SELECT * FROM sales.orders"""
    )
    connection = lancedb.connect(db.path)
    assert list(connection.list_namespaces().namespaces) == ["sales"]
    assert list(connection.list_tables().tables) == ["t"]
    assert list(connection.list_tables(["sales"]).tables) == ["Größe", "orders"]

    connection.open_table("orders", namespace_path=["sales"]).add([{"id": 4}])
    connection.create_table("more", [{"id": 5}], namespace_path=["sales"])
    connection.drop_table("Größe", namespace_path=["sales"])
    assert db.sql("SELECT sum(id) AS s FROM (SELECT * FROM v UNION SELECT * FROM sales.more)") == [
        {"s": 10}
    ]
    db.sql("DROP SCHEMA sales CASCADE")
    assert list(connection.list_namespaces().namespaces) == []
    assert {path.name for path in db.path.iterdir()} == {"__manifest", "_views", "t.lance"}


def test_we_see_the_namespaces_of_lancedb(db):
    connection = lancedb.connect_namespace("dir", {"root": str(db.path)})
    connection.create_namespace(["sales"], properties={"owner": "ada"})
    connection.create_namespace(["sales", "nested"])
    connection.create_table("orders", [{"id": 1}], namespace_path=["sales"])
    for name in ("old", "dropped"):
        connection.create_table(name, [{"id": 2}])

    files = set(db.path.rglob("*"))
    listed = db.sql("SHOW TABLES FROM datafusion")
    assert [(row["table_schema"], row["table_name"]) for row in listed] == [
        ("public", "dropped"),
        ("public", "old"),
        ("sales", "orders"),
    ]
    assert db.sql("SELECT * FROM sales.orders") == [{"id": 1}]
    assert set(db.path.rglob("*")) == files

    db.sql(
        """INSERT INTO sales.orders VALUES (3); ALTER TABLE sales.orders RENAME TO sold;
           ALTER TABLE old RENAME TO new; DROP TABLE dropped"""
    )
    assert "holds namespaces" in db.error("DROP SCHEMA sales CASCADE")
    assert connection.describe_namespace(["sales"]).properties == {"owner": "ada"}
    assert ids(connection.open_table("sold", namespace_path=["sales"])) == [1, 3]
    connection.drop_table("new")
    for name in ("old", "dropped"):
        connection.create_table(name, [{"id": 4}])
    assert db.sql("SELECT old.id FROM old JOIN dropped USING (id)") == [{"id": 4}]
