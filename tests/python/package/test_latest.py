"""The package beside the LanceDB and the datafusion-python that users install today."""

import datafusion
import datafusion_lance as dl
import lancedb
import pytest


def test_another_major_version_of_datafusion_is_refused(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS a")
    with pytest.raises(Exception, match=r"pip install 'datafusion==54\.\*'"):
        datafusion.SessionContext().register_table("t", dl.LanceTableProvider("t.lance"))


def test_a_lancedb_table_gets_our_scan(db):
    items = lancedb.connect("theirs").create_table("items", [{"id": 1, "vector": [0.0, 1.0]}])
    items.add([{"id": 2, "vector": [1.0, 0.0]}])
    assert "LanceScanExec" in repr(db.sql("EXPLAIN SELECT * FROM items").fetchall())
    nearest = "SELECT id FROM lance_vector_search('items', 'vector', ?, k => 1)"
    assert db.sql(nearest, [[0.9, 0.1]]).fetchall() == [(2,)]
    items.checkout(1)
    assert db.sql("SELECT id FROM items").fetchall() == [(1,)]


def test_a_lancedb_table_in_memory(db):
    db.register("items", lancedb.connect("memory://").create_table("items", [{"id": 1}]))
    assert db.sql("SELECT id FROM items").fetchall() == [(1,)]
