"""Branches and clones, between us and pylance."""

import shutil

import lance
import pyarrow as pa
import pytest

TABLE = """CREATE TABLE t (id BIGINT PRIMARY KEY, body TEXT, v FLOAT[2])
             WITH (enable_stable_row_ids = {stable});
           INSERT INTO t SELECT value, 'word' || value, [value, 1] FROM range(20);
           INSERT INTO t SELECT value, 'word' || value, [value, 1] FROM range(20, 40);
           CREATE INDEX by_id ON t (id); CREATE INDEX words ON t (body) USING INVERTED;
           CREATE INDEX near ON t (v) USING IVF_FLAT WITH (num_partitions = 1);
           DELETE FROM t WHERE id = 39"""
CHANGES = """INSERT INTO {0} VALUES (50, 'late', [50, 1]);
             UPDATE {0} SET body = 'late' WHERE id = 3;
             DELETE FROM {0} WHERE id = 4; OPTIMIZE {0}; OPTIMIZE INDEXES ON {0};
             VACUUM {0} WITH (retain_n_versions = 1)"""
REWRITE = "INSERT OVERWRITE t (id) VALUES (99); VACUUM t WITH (retain_n_versions = 1)"


def ids(dataset, **options):
    return sorted(dataset.to_table(**options)["id"].to_pylist())


def check(dataset, expected):
    dataset.validate()
    assert ids(dataset) == expected
    assert ids(dataset, filter="id < 6") == [id for id in expected if id < 6]
    assert ids(dataset, full_text_query="word7") == [7]
    assert ids(dataset, nearest={"column": "v", "q": [8, 1], "k": 1}) == [8]


@pytest.mark.parametrize("stable", [False, True])
def test_pylance_reads_and_writes_ours(db, stable):
    db.sql(TABLE.format(stable=stable))
    db.sql(
        """ALTER TABLE t CREATE BRANCH b; CREATE TABLE s SHALLOW CLONE t;
           CREATE TABLE d DEEP CLONE t.branch_b"""
    )
    db.sql(REWRITE)
    assert list(lance.dataset(db.table("t")).branches.list()) == ["b"]
    for name, open_it in [
        ("t.branch_b", lambda: lance.dataset(db.table("t")).checkout_version(("b", None))),
        ("s", lambda: lance.dataset(db.table("s"))),
        ("d", lambda: lance.dataset(db.table("d"))),
    ]:
        check(open_it(), list(range(39)))
        db.sql(CHANGES.format(name))
        check(open_it(), [id for id in range(39) if id != 4] + [50])
        open_it().delete("id >= 10")
        assert db.sql(f"SELECT count(*) AS n FROM {name}") == [{"n": 9}]
    lance.dataset(db.table("t")).branches.delete("b")
    assert db.sql("SHOW BRANCHES ON t") == []


@pytest.mark.parametrize("stable", [False, True])
def test_we_read_and_write_those_of_pylance(db, stable):
    db.sql(TABLE.format(stable=stable))
    # Lance's own cleanup would not know this spelling for the table's.
    source = lance.dataset(f"file://{db.table('t')}")
    version = source.version
    source.create_branch("b")
    source.shallow_clone(db.table("s"), version)
    db.sql(REWRITE)
    for name in ["t.branch_b", "s"]:
        kept = f"SELECT * FROM lance_fragments('{name}', filter => 'body < ''word1''')"
        assert len(db.sql(kept)) == 1
        assert db.sql(f"CHECK TABLE {name}")[0]["files_without_checksum"] == 0
        db.sql(f"TRUNCATE {name}; RESTORE TABLE {name} TO VERSION AS OF {version}")
        db.sql(CHANGES.format(name))
    expected = [id for id in range(39) if id != 4] + [50]
    check(lance.dataset(db.table("t")).checkout_version(("b", None)), expected)
    check(lance.dataset(db.table("s")), expected)
    assert "branch 'b'" in db.error("DROP TABLE t")
    db.sql("DROP TABLE s; ALTER TABLE t DROP BRANCH b")
    assert lance.dataset(db.table("t")).branches.list() == {}


def test_the_cleanup_of_pylance_spares_ours(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS id; ALTER TABLE t CREATE BRANCH b")
    db.sql("INSERT OVERWRITE t VALUES (2); CREATE TABLE s SHALLOW CLONE t")
    db.sql("INSERT OVERWRITE t VALUES (3); INSERT OVERWRITE t VALUES (4)")
    source = lance.dataset(db.table("t"))
    removed = source.cleanup_old_versions(retain_versions=1, error_if_tagged_old_versions=False)
    assert removed.data_files_removed == 1
    assert db.sql("SELECT b.id AS b, s.id AS s FROM t.branch_b b, s") == [{"b": 1, "s": 2}]


def test_large_blobs_come_along(db):
    blobs = [b"a" * 10, b"b" * 200_000, b"c" * 5_000_000]
    schema = pa.schema([pa.field("id", pa.int64()), lance.blob_field("data")])
    rows = pa.table({"id": [0, 1, 2], "data": lance.blob_array(blobs)}, schema)
    lance.write_dataset(rows, db.table("t"), data_storage_version="2.2", max_rows_per_file=2)
    db.sql(
        """ANALYZE TABLE t; CREATE TABLE plain DEEP CLONE t; ALTER TABLE t CREATE BRANCH b;
           CREATE TABLE of_branch DEEP CLONE t.branch_b; OPTIMIZE t.branch_b;
           CREATE TABLE compacted DEEP CLONE t.branch_b;
           ALTER TABLE t DROP BRANCH b; DROP TABLE t"""
    )
    for name in ["plain", "of_branch", "compacted"]:
        db.sql(f"INSERT INTO {name} (id) VALUES (3); DELETE FROM {name} WHERE id = 3")
        db.sql(f"VACUUM {name} WITH (retain_n_versions = 1, delete_unverified = true)")
        read = lance.dataset(db.table(name)).take_blobs("data", indices=[0, 1, 2])
        assert [blob.read() for blob in read] == blobs
        checked = db.sql(f"CHECK TABLE {name}")[1]
        assert (checked["files_checked"], checked["files_without_checksum"]) == (2, 0)


def test_a_copy_of_a_clone_does_not_take_its_tag_away(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS id; CREATE TABLE s SHALLOW CLONE t")
    shutil.copytree(db.table("s"), db.table("copy"))
    db.sql("DROP TABLE copy")
    assert "shallow clone" in db.error("DROP TABLE t")
    shutil.move(db.table("s"), db.table("moved"))
    db.sql("DROP TABLE moved; DROP TABLE t")


def test_what_a_killed_statement_left_is_no_branch(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS id; ALTER TABLE t CREATE BRANCH b")
    (db.path / "t.lance/_refs/branches/b.json").unlink()
    assert "has no branch 'b'" in db.error("SELECT * FROM t.branch_b")
    assert "DROP BRANCH IF EXISTS" in db.error("ALTER TABLE t CREATE BRANCH b")
    db.sql("ALTER TABLE t DROP BRANCH IF EXISTS b; ALTER TABLE t CREATE BRANCH b")
    assert db.sql("SELECT * FROM t.branch_b") == [{"id": 1}]
