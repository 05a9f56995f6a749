"""CHECK TABLE and verifying queries on what pylance writes."""

import pathlib
import subprocess

import lance
import pyarrow as pa
import pytest

VERIFY = "SET lance.verify_checksums = true; "


def failure(db, statements):
    command = ["lance-sql", "-q", "-c", statements]
    done = subprocess.run(command, cwd=db.path, capture_output=True, text=True, timeout=300)
    assert done.returncode != 0, done.stdout
    return done.stderr


def counts(db):
    """For each kind of file, how many there are and how many lack a checksum."""
    rows = db.sql("CHECK TABLE t")
    return {r["file_kind"]: (r["files_checked"], r["files_without_checksum"]) for r in rows}


def flip_first_bit(file):
    data = bytearray(file.read_bytes())
    data[0] ^= 1
    file.write_bytes(data)


def blob_files(db):
    return sorted(pathlib.Path(db.table("t")).rglob("*.blob"))


@pytest.mark.parametrize("managed", ["false", "true"])
def test_blob_files_are_checked_before_and_after_compaction(db, managed):
    fields = [pa.field("id", pa.int64()), lance.blob_field("b")]
    schema = pa.schema(fields, metadata={"lance.blob.managed": managed})
    rows = pa.table([pa.array([1, 2]), lance.blob_array([b"x" * 100_000, None])], schema=schema)
    lance.write_dataset(rows, db.table("t"), data_storage_version="2.2")
    db.sql("ANALYZE TABLE t; INSERT INTO t SELECT id + 2, b FROM t")
    for step in ["SELECT 1", "OPTIMIZE t; VACUUM t WITH (retain_n_versions = 1)"]:
        db.sql(step)
        assert counts(db)["blob"] == (len(blob_files(db)), 0)
        assert blob_files(db)
        for file in blob_files(db):
            flip_first_bit(file)
            assert file.name in failure(db, "CHECK TABLE t")
            assert file.name in failure(db, VERIFY + "SELECT b FROM t")
            flip_first_bit(file)


def test_blobs_inside_structs_and_lists_are_checked(db):
    blobs = lance.blob_array([b"x" * 100_000])
    field = lance.blob_field("b")
    rows = pa.table(
        {
            "pair": pa.StructArray.from_arrays([blobs], fields=[field]),
            "many": pa.ListArray.from_arrays([0, 1], blobs, type=pa.list_(field)),
        }
    )
    for column in rows.column_names:
        db.sql("DROP TABLE IF EXISTS t")
        lance.write_dataset(rows.select([column]), db.table("t"), data_storage_version="2.2")
        assert counts(db)["blob"] == (1, 1)
        [file] = blob_files(db)
        file.unlink()
        assert f"{file} is missing" in failure(db, "CHECK TABLE t")


def test_a_sound_table_with_many_features_passes(db):
    n = 300
    rows = pa.table(
        {
            "id": range(n),
            "text": [f"word{i % 7} more" for i in range(n)],
            "v": pa.array([[i, 1.0] for i in range(n)], pa.list_(pa.float32(), 2)),
        }
    )
    dataset = lance.write_dataset(rows, db.table("t"), max_rows_per_file=100)
    for column, kind in [("id", "BTREE"), ("text", "INVERTED"), ("text", "BITMAP")]:
        dataset.create_scalar_index(column, kind, name=kind)
    dataset.create_index("v", "IVF_FLAT", num_partitions=2)
    dataset.delete("id = 5")
    dataset.optimize.compact_files(defer_index_remap=True)
    dataset.add_columns({"twice": "id * 2"})
    dataset.delete("id = 6")
    assert counts(db)["data"] == (2, 2)
    db.sql("ANALYZE TABLE t")
    found = counts(db)
    assert (found["data"], found["deletion"]) == ((2, 0), (1, 1))
    assert found["index"][0] >= 4
    for query in [
        "SELECT id, twice FROM lance_vector_search(t, v, [5.1, 1], k => 3, refine_factor => 2)",
        "SELECT id FROM lance_fts(t, text, 'word3', k => 100) ORDER BY id",
    ]:
        assert db.sql(VERIFY + query) == db.sql(query) != []

    dataset.create_branch("side")
    branch = f"'{db.table('t')}/tree/side'"
    db.sql(f"CREATE EXTERNAL TABLE side STORED AS LANCE LOCATION {branch}; CHECK TABLE side")


def test_row_ids_in_data_files_do_not_narrow_a_verifying_scan(db):
    rows = pa.table({"id": range(20_000)})
    options = {"max_rows_per_file": 5000, "enable_stable_row_ids": True}
    dataset = lance.write_dataset(rows, db.table("t"), **options)
    spill = {"lance.row_lineage.spill": "true", "lance.row_lineage.inline_max_bytes": "0"}
    dataset.update_config(spill)
    dataset.optimize.compact_files(target_rows_per_fragment=10_000)
    dataset.create_scalar_index("id", "BTREE")
    db.sql("ANALYZE TABLE t")
    fragments = (
        "SET lance.use_statistics = false; "
        "SELECT count(*) AS n FROM lance_fragments('t', filter => 'id = 7')"
    )
    assert db.sql(fragments) == [{"n": 1}]
    assert db.sql(VERIFY + fragments) == [{"n": 2}]
    assert db.sql(VERIFY + "SELECT id FROM t WHERE id = 7") == [{"id": 7}]


@pytest.mark.parametrize("version", ["2.0", "2.2"])
def test_checksums_work_through_an_object_store(db, version):
    db.sql(f"CREATE TABLE t (id BIGINT) WITH (data_storage_version = '{version}')")
    # This scheme makes Lance treat a folder as it does a bucket.
    uri = f"file-object-store://{db.table('t')}"
    far = f"CREATE EXTERNAL TABLE far STORED AS LANCE LOCATION '{uri}';"
    db.sql(far + "INSERT INTO far SELECT * FROM range(20000)")
    assert counts(db)["data"][1] == 0
    query = far + VERIFY + "SELECT sum(id) AS total FROM far"
    assert db.sql(query) == [{"total": sum(range(20_000))}]
    file = next(pathlib.Path(db.table("t"), "data").iterdir())
    flip_first_bit(file)
    assert file.name in failure(db, far + "CHECK TABLE far")
    assert file.name in failure(db, query)
