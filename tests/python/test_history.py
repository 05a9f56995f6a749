"""`DESCRIBE HISTORY` and `lance_changes` on the commits of pylance, and on every kind of column."""

from collections import Counter

import column_kinds
import lance
import pyarrow as pa
import pytest
from column_kinds import KINDS


def rows(ids, **columns):
    return pa.table({"id": pa.array(ids, pa.int64()), **columns})


def full_rows(ids):
    return rows(ids, v=[id * 10 for id in ids], s=[f"s{id}" for id in ids])


def bag(found):
    return Counter(tuple(row.get(name) for name in ("id", "v", "s", "twice")) for row in found)


@pytest.fixture(params=[False, True], ids=["addresses", "stable_row_ids"])
def history(request, db):
    """What pylance did to `t`: for each step its last version, and the rows added and removed."""
    uri, steps = db.table("t"), []

    def did(added, removed):
        steps.append((lance.dataset(uri).version, added, removed))

    options = {"max_rows_per_file": 3, "enable_stable_row_ids": request.param}
    lance.write_dataset(full_rows(range(9)), uri, **options)
    did(9, 0)
    t = lance.write_dataset(
        full_rows([9, 10]), uri, mode="append", transaction_properties={"job": "nightly"}
    )
    did(2, 0)
    t.delete("id IN (0, 4)")
    did(0, 2)
    t.update({"v": "v + 1"}, where="id IN (1, 9)")
    did(2, 2)
    upsert = t.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    upsert.execute(rows([2, 11], v=[-1, -2], s=["x", "y"]))
    did(2, 1)
    t.create_scalar_index("id", "BTREE")
    did(0, 0)
    t.optimize.compact_files()
    did(0, 0)
    t.add_columns({"twice": "id * 2"})
    did(0, 0)
    t.update_config({"owner": "them"})
    did(0, 0)
    lance.write_dataset(full_rows([1, 20]), uri, mode="overwrite")
    did(2, 10)
    lance.dataset(uri, version=3).restore()
    did(9, 2)
    return steps


def test_history_describes_the_commits_of_pylance(db, history):
    described = db.sql("DESCRIBE HISTORY t")
    versions = [version["version"] for version in lance.dataset(db.table("t")).versions()]
    assert [row["version"] for row in described] == versions[::-1]
    assert db.sql("DESCRIBE HISTORY t LIMIT 2") == described[:2]
    assert db.sql("DESCRIBE HISTORY t LIMIT 0") == []
    by_version = {row["version"]: row for row in described}
    found = [by_version[version] for version, _, _ in history]
    assert [(row["version"], row["rows_added"], row["rows_removed"]) for row in found] == history
    assert [row["operation"] for row in found] == [
        *["Overwrite", "Append", "Delete", "Update", "Update", "CreateIndex", "Rewrite"],
        *["Merge", "UpdateConfig", "Overwrite", "Restore"],
    ]
    assert by_version[2]["properties"] == {"job": "nightly"}


def check_changes(db, first, last):
    """The changes are exactly the rows that one version has and the other lacks."""
    old, new = (lance.dataset(db.table("t"), version=version) for version in (first, last))
    kept = [name for name in old.schema.names if name in new.schema.names]
    before, after = bag(old.to_table(kept).to_pylist()), bag(new.to_table().to_pylist())
    changes = db.sql(f"SELECT * FROM lance_changes('t', {first}, {last})")
    removed = [row for row in changes if row["_change_type"] in ("delete", "update_preimage")]
    added = [row for row in changes if row not in removed]
    assert (bag(removed), bag(added)) == (before - after, after - before), (first, last)
    return Counter(row["_change_type"] for row in changes)


def test_changes_between_the_commits_of_pylance(db, history):
    versions = [version for version, _, _ in history]
    for first, last in [*zip(versions, versions[1:], strict=False), (1, versions[7]), (5, 2)]:
        check_changes(db, first, last)


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_a_column_that_pylance_rewrote_in_place(db, stable_row_ids):
    options = {"max_rows_per_file": 3, "enable_stable_row_ids": stable_row_ids}
    t = lance.write_dataset(full_rows(range(9)), db.table("t"), **options)
    # With an index on the key, a source that lacks columns rewrites only those that it has.
    t.create_scalar_index("id", "BTREE")
    t.merge_insert("id").when_matched_update_all().execute(rows([1, 2], v=[-1, 20]))
    assert [len(fragment.data_files()) for fragment in t.get_fragments()] == [2, 1, 1]
    kinds = ["update_preimage", "update_postimage"] if stable_row_ids else ["delete", "insert"]
    assert check_changes(db, 1, 3) == Counter(kinds)
    [commit] = db.sql("DESCRIBE HISTORY t LIMIT 1")
    assert commit.get("rows_added") == commit.get("rows_removed") == (2 if stable_row_ids else None)


@pytest.mark.parametrize("make", KINDS, ids=lambda make: make.__name__)
def test_every_kind_of_column_is_compared(db, make):
    version = KINDS[make][-1]
    column_kinds.write(db.table("t"), make(db.path, version), version)
    changes = "SELECT id, _change_type AS kind FROM lance_changes('t', 1)"
    assert db.sql(f"DELETE FROM t WHERE id = 5; {changes}")[-1] == {"id": 5, "kind": "delete"}
    db.sql("OPTIMIZE t")
    if "blob_in_" in make.__name__ and make is not column_kinds.external_blob_in_base:
        assert "cannot compare column" in db.error(changes)
    else:
        assert db.sql(changes) == [{"id": 5, "kind": "delete"}]


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_a_column_that_we_rewrote_in_place(db, stable_row_ids):
    db.sql(
        f"""CREATE TABLE t WITH (max_rows_per_file = 4, enable_stable_row_ids = {stable_row_ids})
              AS SELECT value AS id, value AS v, repeat('s', 500) AS s FROM range(12);
            DELETE FROM t WHERE id = 1; UPDATE t SET v = v * id WHERE id < 8;
            MERGE INTO t USING range(8, 13) ON id = value WHEN MATCHED AND id = 8 THEN DELETE
              WHEN MATCHED THEN UPDATE SET v = -1 WHEN NOT MATCHED THEN INSERT (id) VALUES (value);
            OPTIMIZE t WITH (target_rows_per_fragment = 100)"""
    )
    fragments = lance.dataset(db.table("t"), version=4).get_fragments()
    assert [len(fragment.data_files()) for fragment in fragments] == [2, 2, 2, 1]
    counts = "SELECT rows_added, rows_removed FROM lance_history('t') WHERE version IN (3, 4)"
    found = db.sql(counts + " ORDER BY version")
    assert [tuple(row.values()) for row in found] == [(7, 7), (4, 4)]
    kinds = ["update_preimage", "update_postimage"] if stable_row_ids else ["delete", "insert"]
    assert check_changes(db, 2, 3) == dict.fromkeys(kinds, 6)
    latest = lance.dataset(db.table("t")).version
    for first, last in [(1, 3), (3, 4), (4, 1), (1, latest), (4, latest)]:
        check_changes(db, first, last)
